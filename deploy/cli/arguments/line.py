"""Turn a command line, Baton's or vLLM's, into words that typer takes.

Typer would stop at the first word that it cannot read. Here such a word goes into the findings and is left out, and
the reading goes on. There are three steps: split the line into flags, find the model, and judge each flag.
"""

import difflib
import json
import os
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_origin

import typer

from baton.config import keys
from baton.config.files.reading import names_a_model
from baton.config.findings import Findings
from baton.config.objects import merge, nest, parse_object
from baton.config.options import without_none
from baton.config.vllm import flags as vllm
from baton.config.vllm.reading import EMPTY_VALUES, NAMES, TAKE_A_VALUE, read_flag

_FLAG = re.compile(r"--?[A-Za-z_]")
_DASHES = re.compile(r"[\N{EN DASH}\N{EM DASH}][\N{EN DASH}-]?[a-z]")  # what a word processor makes of a flag's start
_LONG_FLAG = re.compile(r"--[a-z][a-z0-9_-]*([.=]|$)")
_HUB_NAME_OR_PATH = re.compile(r"[\w.-]+(/[\w.-]+)+/?|[./~][^=]*")
_BASE64_KEY = re.compile(r"[A-Za-z0-9+/]{32,}=*")  # as from `openssl rand -base64 24`, whose slashes make no path
_LONGEST_SHORT_FLAG = 5
_BOOLEANS = {"true": True, "false": False}
_NOT_TO_BE_REPEATED = ("admin_key", "config")  # the last value would win, and the first would be lost without a word


@dataclass
class _Flag:
    written: str  # without its value and its path
    name: str  # with underscores, and without `no_`
    path: str = ""  # what follows the dot in `--speculative-config.method`
    is_negated: bool = False
    values: list[str] = field(default_factory=list)
    num_sure_values: int = 1  # any further word could also be the model


def translate(words: list[str], context: Any, findings: Findings) -> list[str]:
    """`context` is typer's, and has the command."""
    line = _Line(context, findings)
    flags, models = line.split(words)
    if line.takes_model and not models:
        models = _take_model_from_a_list(flags, findings)
    for flag in _with_objects_joined(flags, findings):
        if flag.name == "tokenizer" and models and flag.values == models:
            findings.note(flag.written, "it names the model's own tokenizer")
        else:
            line.judge(flag)
    if len(models) > line.takes_model:
        expected = "one model" if line.takes_model else "none"
        findings.refuse(f"{len(models)} of the words follow no flag that takes them, and this command takes {expected}")
        models = list(filter(_looks_like_a_model, models)) or models  # a stray key must not be looked up on the hub
    return [*line.words, "--", *models[: line.takes_model]]


class _Line:
    """It knows one command's options, and gathers the words for them."""

    def __init__(self, context: Any, findings: Findings) -> None:
        parameters = context.command.get_params(context)
        self.takes_model = any(each.param_type_name == "argument" for each in parameters)
        self.words: list[str] = []
        self._context = context
        self._findings = findings
        options = [each for each in parameters if each.param_type_name == "option"]
        self._options = {_name_of(each.opts[0]): each for each in options}
        self._short = vllm.SHORT | {short: _name_of(each.opts[0]) for each in options for short in each.opts[1:]}
        self._names = {*self._options, *NAMES, *(["model"] if self.takes_model else [])}
        self._first: dict[str, tuple[str, str]] = {}  # by option: the flag that set it, and the value

    def split(self, words: list[str]) -> tuple[list[_Flag], list[str]]:
        """Return each flag with its values, and the words that belong to none."""
        flags: list[_Flag] = []
        models: list[str] = []
        remaining = deque(words)
        while remaining and (word := remaining.popleft()) != "--":
            if not _is_flag(word):
                models.append(word)
                continue
            flag = self._flag_of(word)
            self._take_values(flag, remaining)
            if flag.name == "model" and flag.values and self.takes_model:
                models += flag.values
            else:
                flags.append(flag)
        return flags, [*dict.fromkeys([*models, *remaining])]

    def _flag_of(self, word: str) -> _Flag:
        if level := re.fullmatch(r"-O=?(\d)", word):
            return _Flag("-O", "optimization_level", values=[level[1]])
        if word[:2] in ("-c", "-o") and word[:2] in self._short and not re.match(r"-(.(=|$)|cc([.=]|$))", word):
            word = f"{word[:2]}={word[2:]}"  # as in -cFILE
        start, equals, value = word.partition("=")
        written, _, path = start.partition(".")
        name = _name_of(written) if written.startswith("--") else self._short.get(written, written)
        is_negated = name.startswith("no_") and name[3:] in self._names and not self._needs_a_value(name[3:])
        return _Flag(written, name[3:] if is_negated else name, path, is_negated, [value] if equals else [])

    def _take_values(self, flag: _Flag, remaining: deque[str]) -> None:
        is_switch = flag.name in vllm.NOTED_SWITCHES or (flag.name in self._options and self._is_switch(flag.name))
        if is_switch or flag.is_negated:
            if not flag.values and remaining and remaining[0].lower() in _BOOLEANS:
                flag.values.append(remaining.popleft())
            return
        if flag.values and flag.name != "lora_modules":  # as in vLLM, `--flag=value` has just that value
            return
        asks_nothing = bool(remaining) and remaining[0].lower() in EMPTY_VALUES
        is_sure_to_have_one = self._needs_a_value(flag.name) or bool(flag.path) or asks_nothing
        if is_sure_to_have_one and not flag.values and not self._lacks_its_value(flag, remaining):
            flag.values.append(remaining.popleft())
        if not is_sure_to_have_one:  # a refused flag may be a switch
            flag.num_sure_values = 0
        if flag.num_sure_values == 0 or flag.name in vllm.TAKE_SEVERAL or _container_of(flag.name) is tuple:
            while remaining and remaining[0] != "--" and not _is_flag(remaining[0]):
                flag.values.append(remaining.popleft())

    def _lacks_its_value(self, flag: _Flag, remaining: deque[str]) -> bool:
        """Whether the next flag follows at once, as in `--served-model-name $UNSET --api-key KEY`.

        A prompt may look like a flag. So may a name at the end of the line, where it cannot swallow a flag's value.
        """
        if not remaining:
            return True
        word = remaining[0]
        if flag.name == "prompt" or (flag.name == "served_model_name" and len(remaining) == 1 and "=" not in word):
            return False
        return bool(_LONG_FLAG.match(word)) or (_is_flag(word) and self._flag_of(word).name in self._names)

    def _is_switch(self, name: str) -> bool:
        return bool(self._options[name].is_flag)

    def _needs_a_value(self, name: str) -> bool:
        return not self._is_switch(name) if name in self._options else name in TAKE_A_VALUE or name == "model"

    def judge(self, flag: _Flag) -> None:
        if flag.name not in self._names:
            self._findings.refuse(self._unknown(flag))
        elif not self._needs_a_value(flag.name):
            text = flag.values[0] if flag.values else "true"
            is_on = _BOOLEANS.get(text.lower())
            self._judge_value(flag, text if is_on is None else is_on != flag.is_negated)
        elif not flag.values:
            self._findings.refuse(f"{flag.written} needs a value")
        else:
            for value in flag.values:
                self._judge_value(flag, value)

    def _unknown(self, flag: _Flag) -> str:
        """Say that a flag is unknown, and quote no part of the word that could be a key."""
        start, *rest = re.split(r"[\s:]", flag.written)
        if rest:  # as in a list of arguments in YAML, where no shell splits the words
            return f"{start} has more in the same word: give the flag and its value as two words, or join them with ="
        swapped = [name for name in sorted(self._names) if sorted(name) == sorted(flag.name)]  # as in --prot
        nearest = swapped or difflib.get_close_matches(flag.name, sorted(self._names), n=1, cutoff=0.85)
        if nearest:
            return f"{start} is not a flag of Baton's; the nearest is {_flag_for(nearest[0])}"
        if len(start) > _LONGEST_SHORT_FLAG and not (start.startswith("--") or start.islower()):
            return f"{start[:3]}... is not a flag of Baton's: a value that starts with a dash goes after --flag="
        return f"{start} is not a flag of Baton's"

    def _judge_value(self, flag: _Flag, value: str | bool) -> None:
        is_the_commands_own = flag.name in self._options and flag.name not in keys.OPTIONS  # as `baton plan --seed` is
        reading = None if is_the_commands_own else read_flag(flag.name, value)
        if reading is None:
            renamed = keys.RENAMED_VALUES.get((flag.name, str(value).lower()))
            self._set(flag, flag.name, renamed or value)
            return
        self._findings.has_vllm_flags = True
        if reading.stored_format:
            self._findings.stored_format = reading.stored_format
        if reading.note:
            self._findings.note(flag.written, reading.note)
        for problem in reading.problems:
            self._findings.refuse(f"{flag.written} {problem}")
        for name, text in reading.options.items():
            if text is None:
                self._findings.unset.add(name)
            elif self._is_switch(name):
                self._set(flag, name, _BOOLEANS[text])
            else:
                self._set(flag, name, text)

    def _set(self, flag: _Flag, name: str, value: str | bool) -> None:
        """Add the word that gives one of the command's options a value, if typer will take it."""
        option = self._options[name]
        if isinstance(value, bool):
            self.words += option.opts[:1] if value else option.secondary_opts[:1]
        elif option.is_flag:
            self._findings.refuse(f"{flag.written} takes no value but true or false")
        elif problem := self._problem_with(flag, name, value):
            self._findings.refuse(f"{flag.written} {problem}")
        else:
            self.words += [f"{option.opts[0]}={_adapter_of(value) if name == 'lora_modules' else value}"]

    def _problem_with(self, flag: _Flag, name: str, value: str) -> str | None:
        option = self._options[name]
        first_name, first_value = self._first.setdefault(name, (flag.name, value))
        if first_name != flag.name and first_value != value:
            return f"disagrees with {_flag_for(first_name)}"
        if name in _NOT_TO_BE_REPEATED and first_value != value:
            return "is given twice, and takes only one value"
        try:
            option.process_value(self._context, [value] if option.multiple else value)
        except typer.BadParameter as error:
            meant = "" if name == flag.name else f" for {option.opts[0]}"
            return f"has a bad value{meant}: {error.message.removeprefix('Value error, ').rstrip('.'):.200}"
        return None


def _is_flag(word: str) -> bool:
    return bool(_FLAG.match(word) or _DASHES.match(word))


def _name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def _container_of(name: str) -> Any:
    return get_origin(without_none(keys.OPTIONS.get(name)))


def _adapter_of(value: str) -> str:
    """Return an adapter as NAME=PATH. vLLM also takes one as JSON."""
    adapter = parse_object(value)
    if adapter and adapter.keys() - {"base_model_name"} == {"name", "path"}:
        return f"{adapter['name']}={adapter['path']}"
    return value


def _take_model_from_a_list(flags: list[_Flag], findings: Findings) -> list[str]:
    """Find the model on a line such as `--api-key KEY org/model`, where it follows a flag that takes several words.

    A word there is the model only if it is a folder or looks like a name on the hub. Such a word after
    `--served-model-name` stays a name if the config file has a model.
    """
    file_has_model = any(names_a_model(Path(flag.values[0])) for flag in flags if flag.name == "config" and flag.values)
    for flag in reversed(flags):
        is_refused = flag.num_sure_values == 0
        if len(flag.values) <= flag.num_sure_values:
            continue
        if file_has_model and flag.name == "served_model_name" and _looks_like_a_model(flag.values[-1]):
            findings.note(flag.written, "its last word is taken for a name, and the config file's model is served")
            continue
        if file_has_model and is_refused:
            continue
        if is_refused and flag.name in vllm.ADVICE and len(flag.values) == 1:  # as in `--tokenizer org/model`
            continue
        if _looks_like_a_model(flag.values[-1]):
            return [flag.values.pop()]
    for flag in flags:
        if flag.name in ("api_key", "served_model_name") and len(flag.values) > 1 and not file_has_model:
            findings.note(flag.written, "no word after it is taken for the model; to name one, write it first")
    return []


def _looks_like_a_model(word: str) -> bool:
    return os.path.isdir(word) or bool(_HUB_NAME_OR_PATH.fullmatch(word) and not _BASE64_KEY.fullmatch(word))


def _with_objects_joined(flags: list[_Flag], findings: Findings) -> list[_Flag]:
    """Make one flag with JSON out of all that give parts of an object, such as `--a.b 1 --a.c 2`."""
    objects: dict[str, tuple[_Flag, dict[str, Any]]] = {}
    joined = []
    for flag in flags:
        if flag.name in vllm.SPECULATION_SHORTHANDS:
            flag.path = vllm.SPECULATION_SHORTHANDS[flag.name]
            flag.name = "speculative_config"
        is_object = _container_of(flag.name) is dict or flag.name == "speculative_config"
        if not (flag.values and (flag.path or is_object)):
            joined.append(flag)
        elif flag.path and flag.name in keys.OPTIONS and not is_object:
            findings.refuse(f"{flag.written} takes no keys after a dot")
        elif (part := nest(flag.path, flag.values[0]) if flag.path else parse_object(flag.values[0])) is None:
            findings.refuse(f"""{flag.written} must be a JSON object in quotes, such as '{{"key": true}}'""")
        else:
            merge(objects.setdefault(flag.name, (flag, {}))[1], part)
    return joined + [_Flag(flag.written, name, values=[json.dumps(whole)]) for name, (flag, whole) in objects.items()]
