"""What the docs refer to exists: pages, anchors, commands, flags and the messages that they quote."""

import ast
import re
import shlex

import pytest
import typer

from baton.config.vllm import flags as vllm_flags
from baton.config.vllm import reading as vllm_reading
from baton.deploy.cli.app import app
from baton.deploy.cli.arguments.command import StartCommand
from tests.docs.pages import PAGES, ROOT, anchors, code_blocks, prose

COMMANDS = typer.main.get_command(app).commands
VLLM_FLAGS = {*vllm_flags.SHORT, *("--" + name.replace("_", "-") for name in vllm_reading.NAMES)}
SOURCE_FOLDERS = "baton", "router", "ctx_worker", "gen_worker", "deploy"

# A command line starts a line or a code span, or follows a prompt, a folder or `kubectl exec ... --`.
COMMAND_LINE = re.compile(r"(?:^|\$ |bin/|-- )baton +([^|&;>\n]+)", re.MULTILINE)


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", text):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def command_lines(page):
    """Return the words after `baton` of each command line, in a code block or in a sentence."""
    scripts = [block.code.replace("\\\n", " ") for block in code_blocks(page) if block.language in ("sh", "console")]
    spans = [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose(page))]
    return [shlex.split(line, comments=True) for text in scripts + spans for line in COMMAND_LINE.findall(text)]


def unknown_words(words):
    name, *arguments = words
    if name in ("--version", "--help"):
        return []
    if name not in COMMANDS:
        return [name]
    command = COMMANDS[name]
    known = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
    if isinstance(command, StartCommand):
        known |= VLLM_FLAGS
    flags = [word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)]
    return [flag for flag in flags if flag not in known]


def strings_in_the_source():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    return "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


# The changelog is left out, because it names flags that have been removed.
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_command_line_names_a_command_and_flags_that_exist(page):
    assert [(words, unknown) for words in command_lines(page) if (unknown := unknown_words(words))] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")} - {"README.md"}


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    """A quoted message is a line that starts with `>`. An ellipsis stands for a part that is filled in or left out."""
    quoted = re.findall(r"^> `+ ?(.+?) ?`+$", prose(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    parts = [part.strip() for message in quoted for part in message.split("…")]
    source = strings_in_the_source()
    assert len(quoted) > 30
    assert [part for part in parts if part not in source] == []


def test_the_checks_notice_mistakes(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`!\n"
        "[good](#a-title), [no anchor](page.md#title), [no page](gone.md). Run `baton\nscale --workers 2`.\n"
        "```sh\n# A comment\nbaton serve -tp 2 \\\n  --prot=1  # --comment\n.venv/bin/baton srve\n```\n"
        "[a comment is no heading](#a-comment)\n"
    )
    assert broken_links(page) == ["page.md#title", "gone.md", "#a-comment"]
    assert [unknown_words(words) for words in command_lines(page)] == [["--prot"], ["srve"], ["--workers"]]
