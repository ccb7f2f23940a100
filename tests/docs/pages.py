"""Reads the project's Markdown: its pages, their code blocks, their prose and their anchors."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

_CODE_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


@dataclass(frozen=True)
class CodeBlock:
    note: str  # the HTML comment on the line above, which a reader of the rendered page does not see
    language: str
    code: str


def code_blocks(page):
    return [CodeBlock(*parts) for parts in _CODE_BLOCK.findall(page.read_text())]


def code_blocks_under(page, heading):
    """Return the code blocks between a heading, such as `### Stop`, and the next heading."""
    after = page.read_text().split(f"\n{heading}\n")[1]
    return [CodeBlock(*parts) for parts in _CODE_BLOCK.findall(after.partition("\n##")[0])]


def matches(shown, printed, varies):
    """Tell whether a command has printed what the page shows."""

    def normalized(text):
        if varies:
            text = re.sub(_NUMBER, "0", re.sub(_QUOTED, "''", text))
        return "".join(text.split())

    pattern = ".*".join(map(re.escape, normalized(shown).split("...")))
    return re.fullmatch(pattern, normalized(printed)) is not None


def prose(page):
    """Return the page without its code blocks."""
    return _CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives the page's headings: in lower case, with dashes, and without punctuation."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
