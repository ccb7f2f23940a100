"""How a command shows its help, and how those that start a cluster read vLLM's flags."""

import textwrap
from typing import Any

from typer.core import TyperCommand

from baton.config.findings import Findings
from baton.deploy.cli.arguments.line import translate

FINDINGS = "baton.findings"  # the key in a context's `meta`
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
    """It takes vLLM's flags too. What is wrong with the line waits in the context, so that all is named at once."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        findings = ctx.meta[FINDINGS] = Findings()
        return super().parse_args(ctx, translate(args, ctx, findings))
