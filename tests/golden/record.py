"""The file of golden replies, and the command that adds to it: `make golden`, or `make golden ARGS=CASE`.

The command records the cases that have no record for this kind of processor, or whose inputs have changed. It never
replaces the replies to unchanged inputs until `ARITHMETIC_VERSION` has been raised, and then it drops all old records.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from baton.version import ARITHMETIC_VERSION
from tests.golden.cases import CASES, answer

FILE = Path(__file__).with_name("replies.json")
FORMAT_VERSION = 1


def read_records(file=FILE):
    """Return the records of the current arithmetic, by case and then by kind of processor."""
    if not file.exists():
        return {}
    content = json.loads(file.read_text())
    if content["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{file} has format {content['format_version']}, and this code reads format {FORMAT_VERSION}")
    return content["cases"] if content["arithmetic_version"] == ARITHMETIC_VERSION else {}


def write_records(records, file=FILE):
    content = {"format_version": FORMAT_VERSION, "arithmetic_version": ARITHMETIC_VERSION, "cases": records}
    indented = json.dumps(content, indent=1)
    # A list of numbers goes on one line, which keeps the file short.
    file.write_text(re.sub(r"\[\n[-+.\de,\s]+\]", lambda found: json.dumps(json.loads(found[0])), indented) + "\n")


def add_record(records, name, kind, answered):
    """Add one case's replies unless that would hide a change of bits. Return what happened, in words."""
    known = records.setdefault(name, {}).get(kind)
    if known == answered:
        return "unchanged"
    if known and known["inputs"] == answered["inputs"]:
        raise SystemExit(f"{name}: the bits have changed. Undo that, or raise ARITHMETIC_VERSION in baton/version.py")
    records[name][kind] = answered
    return "recorded"


def main(names, file=FILE):
    if unknown := [name for name in names if name not in CASES]:
        raise SystemExit(f"there is no case {unknown[0]!r}; there are {', '.join(map(repr, CASES))}")
    records = {name: by_kind for name, by_kind in read_records(file).items() if name in CASES}
    for name in names or CASES:
        if kind := CASES[name].processor_kind():
            with tempfile.TemporaryDirectory() as folder:
                outcome = add_record(records, name, kind, answer(CASES[name], Path(folder)))
            print(f"{name}, on {kind}: {outcome}", flush=True)
        else:
            records.setdefault(name, {})  # its test then skips on other processors, until one of them records it
            print(f"{name}: this processor cannot run it", flush=True)
        write_records(records, file)


if __name__ == "__main__":
    main(sys.argv[1:])
