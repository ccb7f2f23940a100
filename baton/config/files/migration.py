"""Turn a config file of version 1 into one of today's version. Only the reader of files calls this module.

A file without a `version` has version 1. It may name options that have since been deleted, and it may spell out
values that were the defaults when it was written.
"""

from pathlib import Path
from typing import Any

from baton.config.files.document import Entry
from baton.config.findings import Findings

VERSION = 2

_DELETED = {"stream_tool_calls": "this option is gone, and tool calls always stream"}
_EARLIER_DEFAULTS = {"speculation": "none", "max_draft_len": 7}


class Migration:
    def __init__(self, entries: list[Entry]) -> None:
        """`entries` are the keys at the top of the file."""
        self._version = 1
        for entry in entries:
            if entry.names == ("version",):
                self._version = entry.read(int, Path())
                if not 1 <= self._version <= VERSION:
                    raise entry.mistake(f"is {self._version}, and this release of Baton reads versions 1 to {VERSION}")

    def current_entries(self, entries: list[Entry], findings: Findings) -> list[Entry]:
        """Leave out `version`, and each deleted option with a note."""
        current = []
        for entry in entries:
            name = entry.names[0]
            if self._version == 1 and name in _DELETED:
                findings.note(entry.key, _DELETED[name])
            elif name != "version":
                current.append(entry)
        return current

    def current_engine(self, values: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
        """Leave the earlier defaults out of one role's `values`, where today they would be refused as without effect.

        Everywhere else they still mean what they say, so `speculation: none` keeps drafts off.
        """
        settled = values | flags
        if self._version > 1:
            return values
        if settled.get("backend") == "tensorrt_llm":
            idle = _EARLIER_DEFAULTS
        elif settled.get("speculation") == "none":
            idle = {"max_draft_len": _EARLIER_DEFAULTS["max_draft_len"]}
        else:
            return values
        return {name: value for name, value in values.items() if (name, value) not in idle.items()}
