"""Reads the project's Markdown: its pages, their code blocks, their prose and their anchors."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

_CODE_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class CodeBlock:
    note: str  # the HTML comment on the line above, which a reader of the rendered page does not see
    language: str
    code: str


def code_blocks(page):
    return [CodeBlock(*parts) for parts in _CODE_BLOCK.findall(page.read_text())]


def prose(page):
    """Return the page without its code blocks."""
    return _CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives the page's headings: in lower case, with dashes, and without punctuation."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
