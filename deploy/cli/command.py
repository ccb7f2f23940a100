"""How a command shows its help, and how those that start a cluster read vLLM's flags."""

import json
import os
import re
import textwrap
from pathlib import Path
from typing import Any, get_origin

from typer.core import TyperCommand

from baton.config import keys, vllm
from baton.config.file import names_a_model
from baton.config.objects import nest
from baton.config.options import without_none
from baton.deploy.cli.reporting import one_line_errors
from baton.errors import StartupError

_SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-c": "config",
}
_INDENT = " " * 6


class Command(TyperCommand):
    """Its help has each flag whole on a line of its own, at any width. A table would cut them off."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[str]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default = "Arguments" if parameter.param_type_name == "argument" else "Options"
                lines = panels.setdefault(getattr(parameter, "rich_help_panel", None) or default, [])
                flags, text = record
                lines += _wrap(flags, formatter.width, "  ") + _wrap(text, formatter.width, _INDENT)
        for title, lines in panels.items():
            formatter.write("\n".join(["", f"{title}:", *lines, ""]))


def _wrap(text: str, width: int, indent: str) -> list[str]:
    return textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


class StartCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if each.param_type_name == "option"]
        takes_value = {flag for each in options for flag in each.opts if not getattr(each, "is_flag", False)}
        takes_model = any(each.name == "model" for each in self.params)
        with one_line_errors():
            translated = _translate(args, takes_value, takes_model)
        return super().parse_args(ctx, translated)


def _translate(words: list[str], takes_value: set[str], takes_model: bool) -> list[str]:
    ours: list[str] = []
    further: list[tuple[int, str, str]] = []  # each word after a list's first value: its place, the flag, the word
    has_model = False
    file = None
    list_flag = None
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            ours += [word, *remaining]
            has_model = ours[-1] != word
            break
        if not word.startswith("-"):
            if list_flag:
                further.append((len(ours), list_flag, word))
            has_model = has_model or not list_flag
            ours.append(f"{list_flag}={word}" if list_flag else word)
            continue
        list_flag = None
        written, equals, value = word.partition("=")
        written, _, path = written.partition(".")
        if not (written in _SHORT_FLAGS or re.fullmatch(r"--\w[\w-]*", written)):
            ours.append(word)
            continue
        name = _SHORT_FLAGS.get(written) or written[2:].replace("-", "_")
        if name == "pipeline_parallel_size" and (value or next(remaining, "")) == "1":
            continue
        if name in vllm.ADVICE:
            raise StartupError(f"{written} is vLLM's: {vllm.ADVICE[name]}")
        if name.removeprefix("no_") in vllm.ALWAYS_ON:
            if name not in vllm.ALWAYS_ON or value.lower() not in ("", "true"):
                raise StartupError(f"{word} is vLLM's: leave it out, since Baton has no such switch")
            continue
        name = vllm.RENAMED.get(name, name)
        flag = "--" + name.replace("_", "-")
        container = get_origin(without_none(keys.OPTIONS.get(name)))
        if not equals and (flag in takes_value or name == "model"):
            equals, value = ("=", following) if (following := next(remaining, None)) is not None else ("", "")
        if path and container is not dict:
            ours.append(word)
        elif name == "model" and equals:
            has_model = True
            ours.append(value)
        else:
            value = json.dumps(nest(path, value)) if path else keys.RENAMED_VALUES.get((name, value), value)
            ours.append(flag + equals + value)
            list_flag = flag if container is tuple else None
            file = Path(value) if name == "config" else file
    if takes_model and not has_model:
        for place, flag, word in reversed(further):
            is_alias = flag == "--served-model-name" and file is not None and names_a_model(file)
            if not is_alias and (os.path.isdir(word) or re.fullmatch(r"[\w.-]+/[\w.-]+|[./~][^=]*", word)):
                ours[place] = word
                break
    return ours
