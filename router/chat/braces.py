"""The grammar of a call's arguments as Gemma 4 writes them. They are not JSON, so llguidance cannot read the schema."""

from typing import Any

from baton.requests.replies.forms import BracedCall
from baton.requests.replies.parameters import TYPE_NAMES, Schema, listed_values, resolve, type_names
from baton.requests.replies.shapes.braces import BARE_KEY
from baton.router.chat.lark import Rules, json_value, not_enforced, quoted
from baton.router.chat.schemas import is_merged

_ANY: Schema = {}
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# A strict tool may not have these keywords. The grammar of any other tool ignores them, or takes `oneOf` as `anyOf`.
_UNENFORCED = {
    *("oneOf", "not", "if", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "contains"),
    *("patternProperties", "propertyNames", "unevaluatedProperties", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_REASON = "this model does not write arguments as JSON"


class BracedGrammar:
    """Writes one rule for each schema in one tool's parameters. A reference names a rule, so schemas may recur."""

    def __init__(self, rules: Rules, form: BracedCall, root: Schema, strict: bool) -> None:
        self._rules = rules
        self._form = form
        self._root = root
        self._strict = strict
        self._names: dict[int, str] = {}  # by a schema's id()
        self._unwritten: list[Schema] = []

    def arguments(self) -> str:
        """Return the expression for the object of all arguments."""
        expression = self._rule_of(self._root)
        while self._unwritten:
            schema = self._unwritten.pop()
            self._rules.bodies[self._rule_of(schema)] = " | ".join(self._alternatives(schema))
        return expression

    def _rule_of(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else _ANY
        if id(schema) not in self._names:
            self._names[id(schema)] = self._add_rule("")
            self._unwritten.append(schema)
        return self._names[id(schema)]

    def _add_rule(self, body: str) -> str:
        name = f"braced_{len(self._rules.bodies)}"
        self._rules.bodies[name] = body
        return name

    def _alternatives(self, schema: Schema) -> list[str]:
        if asked := schema.keys() & _UNENFORCED:
            self._skip(min(asked))
        if values := listed_values(schema):
            return [self._rules.literal(self._form.spell_value(value)) for value in values]
        if is_merged(schema):
            self._skip("combination of schemas")
        elif "$ref" in schema:
            target = resolve(self._root, schema["$ref"])
            if target is None:
                self._skip("$ref")
            return [self._rule_of(target)]
        elif branches := next((schema[key] for key in ("anyOf", "oneOf", "allOf") if key in schema), None):
            if schema.get("required"):
                self._skip("combination of schemas")
            return list(map(self._rule_of, branches if isinstance(branches, list) else [_ANY]))
        known = set(TYPE_NAMES.values())
        return [self._of_type(name, schema) for name in sorted(type_names(schema) & known or known)]

    def _skip(self, keyword: str) -> None:
        if self._strict:
            raise not_enforced(keyword, _REASON)

    def _of_type(self, name: str, schema: Schema) -> str:
        if name == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if name == "array":
            return f'"[" {self._items(schema)} "]"'
        if name == "string":
            quote = self._form.quote
            return f"{self._rules.literal(quote)} {self._rules.unescaped_string(schema, quote, self._strict)}"
        return json_value({"type": name} | {key: schema[key] for key in _OF_NUMBERS if key in schema})

    def _items(self, schema: Schema) -> str:
        least, most = (schema[key] if type(schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        if most == 0 or schema.get("items") is False:
            return ""
        item = self._rule_of(schema.get("items"))
        num_more = f"{max((least or 0) - 1, 0)},{'' if most is None else most - 1}"
        items = item if most == 1 else f'{item} ("," {item}){{{num_more}}}'
        return items if least else f"({items})?"

    def _members(self, schema: Schema) -> str:
        """Return the expression for an object's members. They are sorted by key, as the model's template sorts them."""
        others = schema.get("additionalProperties")
        required = set(map(str, schema["required"])) if isinstance(schema.get("required"), list) else set()
        listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        properties = dict.fromkeys(sorted(required), others) | listed
        if not properties:
            member = f"/[a-zA-Z0-9_-]+:/ {self._rule_of(others)}"
            return "" if others is False else f'({member} ("," {member})*)?'

        # Only the first member has no comma before it, and any member up to the first required one may be first.
        firsts: list[str] = []
        later = ""  # the members after this one
        for key in sorted(properties, key=str.lower)[::-1]:
            member = f"{self._key(key)} {self._rule_of(properties[key])}"
            if key in required:
                firsts.clear()
            firsts.append(f"{member} {later}")
            later = self._add_rule(f'("," {member}){"" if key in required else "?"} {later}')
        return f"({' | '.join(firsts)}){'' if required else '?'}"

    def _key(self, key: str) -> str:
        if key and key == key.strip() and BARE_KEY.fullmatch(key):
            return quoted(f"{key}:")
        return self._rules.literal(f"{self._form.spell_value(key)}:")
