"""The tools of a Responses request. The model knows only functions, each under a name of its own."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from baton.chat import FUNCTION_NAME, MAX_TOOLS, function_name
from baton.checks import FieldError, boolean, ignored, many
from baton.params import JSON_SCHEMA
from baton.router.http.dialects.content import history_text
from baton.router.http.dialects.custom_tools import parameters_of
from baton.router.http.dialects.requests import any_text, by_type, function_tool, label, open_record, schema_under
from baton.router.http.replies import Json

TOOL_SEARCH = "tool_search"  # the type of that tool, and the name of its function
_MAX_PURPOSE = 1024  # characters of a namespace's description, which each of its qualified tools repeats

Key = tuple[str, str]  # a tool's namespace, which may be empty, and its name

_function = open_record(
    {"name": function_name, "description": history_text, "strict": boolean, **schema_under("parameters")}, "name"
)
_input_format = open_record({"type": label, "syntax": label, "definition": any_text}, "type")
_custom = open_record({"name": function_name, "description": history_text, "format": _input_format}, "name")
_CALLABLE = {"function": _function, "custom": _custom}
_namespace = open_record(
    {"name": label, "description": history_text, "tools": many(by_type(_CALLABLE, others=ignored), MAX_TOOLS)},
    "name",
    "tools",
)
_search = open_record({"execution": label, "description": history_text, "parameters": JSON_SCHEMA})
TOOL = by_type({**_CALLABLE, "namespace": _namespace, TOOL_SEARCH: _search}, others=ignored)
TOOLS = many(TOOL, MAX_TOOLS)
REFERENCE = open_record({"type": label, "name": label, "namespace": label}, "type")


def _callable(tools: Iterable[Json]) -> Iterator[tuple[Key, Json]]:
    """Yield the tools that the client runs for the model. Hosted tools are left out, since Baton runs none."""
    for tool in tools:
        if tool["type"] == "namespace":
            for (_, name), member in _callable(tool["tools"]):
                yield (tool["name"], name), member | {"namespace": tool["name"]}
        elif tool["type"] in _CALLABLE:
            yield ("", tool["name"]), tool
        elif tool["type"] == TOOL_SEARCH and tool.get("execution") == "client":
            yield ("", TOOL_SEARCH), tool


class ToolChanges:
    """Follows the request's tools through a history whose items add and remove some."""

    def __init__(self, tools: tuple[Json, ...]) -> None:
        counts = Counter(key for key, _ in _callable(tools))
        if twice := [name for (_, name), count in counts.items() if count > 1]:
            raise FieldError(f"tools has two functions of one name, {twice[0]}", "tools")
        self._defined: dict[str, dict[str, Json]] = {}  # by namespace and name
        self._descriptions: dict[str, str] = {}  # by namespace
        # Each key has the time of its last change, and whether that turned it on. The later of a tool's change and its
        # namespace's counts, so switching a whole namespace costs no more than switching one tool.
        # In a key, the empty name stands for the whole namespace.
        self._switches: dict[Key, tuple[int, bool]] = {}
        self._time = 0
        self._cleared_at = 0
        self.define(tools)

    def define(self, tools: Iterable[Json]) -> None:
        for tool in tools:
            if tool["type"] == "namespace":
                self._descriptions[tool["name"]] = tool.get("description", "")[:_MAX_PURPOSE]
            for (namespace, name), member in _callable([tool]):
                self._defined.setdefault(namespace, {})[name] = member
                self._switch((namespace, name), is_on=True)

    def switch(self, reference: Json, is_on: bool) -> None:
        """Offer or withdraw a tool, or a namespace, that was defined before."""
        name: str = reference.get("name") or reference["type"]
        is_namespace = reference["type"] == "namespace"
        self._switch((name, "") if is_namespace else (reference.get("namespace", ""), name), is_on)

    def withdraw_all(self) -> None:
        self._cleared_at = self._time

    def toolbox(self) -> "Toolbox":
        offered = {
            (namespace, name): tool
            for namespace, members in self._defined.items()
            for name, tool in members.items()
            if self._is_offered(namespace, name)
        }
        if len(offered) > MAX_TOOLS:
            raise FieldError(f"the request may offer {MAX_TOOLS} tools in all, not {len(offered)}", "tools")
        return Toolbox(offered, self._descriptions)

    def _switch(self, key: Key, is_on: bool) -> None:
        self._time += 1
        self._switches[key] = self._time, is_on

    def _is_offered(self, namespace: str, name: str) -> bool:
        time, is_on = max(self._switches[namespace, name], self._switches.get((namespace, ""), (0, False)))
        return is_on and time > self._cleared_at


class Toolbox:
    """Names the tools for the model, and maps its calls back.

    A tool keeps its name unless another has the same. Then `save` in the namespace `notes` becomes `notes__save`.
    """

    def __init__(self, tools: dict[Key, Json], descriptions: dict[str, str]) -> None:
        self._descriptions = descriptions
        self._num_named = Counter(name for _, name in tools)
        self._names: dict[Key, str] = {}
        self.by_name: dict[str, Json] = {}  # the tools as the client gave them, by the names that the model sees
        for (namespace, name), tool in tools.items():
            is_shared = bool(namespace) and self._num_named[name] > 1
            shown = self._qualified(namespace, name) if is_shared else name
            self._names[namespace, name] = shown
            self.by_name[shown] = tool

    def functions(self) -> list[Json]:
        return [self._function(name, tool) for name, tool in self.by_name.items()]

    def name_of(self, reference: Json) -> str:
        """Give the model's name for the tool that a call names. The tool need not be offered any more."""
        namespace = reference.get("namespace", "")
        name: str = reference["name"]
        if (namespace, name) in self._names:
            return self._names[namespace, name]
        return self._qualified(namespace, name) if namespace and self._num_named[name] > 1 else name

    def names_in(self, tools: Iterable[Json]) -> list[str]:
        return [self.name_of({"namespace": namespace, "name": name}) for (namespace, name), _ in _callable(tools)]

    def chosen(self, reference: Json) -> str:
        """Give the model's name for the offered tool that a choice names. A unique name needs no namespace."""
        namespace = reference.get("namespace", "")
        name: str = reference["name"]
        if (namespace, name) in self._names:
            return self._names[namespace, name]
        if namespace or not self._num_named[name]:
            where = f"the namespace {namespace}" if namespace else "tools"
            raise FieldError(f"tool_choice names no function in {where}: {name}", "tool_choice")
        if self._num_named[name] > 1:
            raise FieldError(f"tool_choice names {name}, which several namespaces have: add namespace", "tool_choice")
        return name

    def allowed_by(self, entry: Json) -> list[str]:
        """Give the model's names for the tools that one entry of `allowed_tools` allows. A hosted tool has none."""
        if entry["type"] in _CALLABLE:
            return [self.chosen(entry)]
        if "tools" in entry:  # a namespace that lists some of its members
            return [self.chosen(member) for _, member in _callable([entry])]
        if entry["type"] == "namespace":
            return [shown for (namespace, _), shown in self._names.items() if namespace == entry["name"]]
        return [shown for shown, tool in self.by_name.items() if tool["type"] == entry["type"]]

    def _qualified(self, namespace: str, name: str) -> str:
        qualified = f"{namespace}__{name}"
        is_taken = qualified in self._num_named or qualified in self.by_name
        if FUNCTION_NAME.fullmatch(qualified) and not is_taken:
            return qualified
        digest = hashlib.blake2b(repr((namespace, name)).encode(), digest_size=6).hexdigest()
        return f"{re.sub('[^A-Za-z0-9_-]', '_', qualified)[-100:]}_{digest}"

    def _function(self, name: str, tool: Json) -> Json:
        described: dict[str, Any] = tool | {"name": name}
        # What a namespace is for tells the model which of two namesakes to call.
        if name != tool.get("name", name) and (purpose := self._descriptions.get(tool["namespace"])):
            described["description"] = f"{purpose}\n{tool.get('description', '')}".rstrip()
        parameters = parameters_of(tool.get("format", {})) if tool["type"] == "custom" else tool.get("parameters")
        return function_tool(described, parameters)
