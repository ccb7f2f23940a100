"""The commands that talk to a running server as its clients."""

import asyncio
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Option

from baton.chat import Message
from baton.client import API_KEY_VARIABLE, DEFAULT_ADDRESS, AsyncClient, Client, Messages
from baton.concurrency import DEFAULT_CONCURRENCY
from baton.deploy.cli.reporting import one_line_errors
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.params import FIELD_NAMES, SamplingParams
from baton.transport.images.local import read_image

Address = Annotated[str, Option(help="The server's gRPC address; grpcs://HOST:PORT for TLS.")]
ApiKey = Annotated[str | None, Option(help=f"By default, {API_KEY_VARIABLE}.")]
TlsCa = Annotated[Path | None, Option(help="Turn TLS on, and trust the authorities in this file.")]
MaxTokens = Annotated[int | None, Option(help="By default, the room left.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. By default, the server's.")]
TopK = Annotated[int | None, Option(help="0 is no limit.")]
Stop = Annotated[list[str] | None, Option(help="End at this text; can be repeated.")]

Server = tuple[str, str | None, Path | None]  # its address, a key, and whom to trust

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_REPORTS = 10  # of progress, where there is no terminal to draw a bar on


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The sampling flags that were given. They are checked before anything is sent."""
    given = {name: value for name, value in flags.items() if name in FIELD_NAMES and value is not None}
    SamplingParams(**given)
    return given


@contextmanager
def _reaching(address: str) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(f"no answer from {address}; is `baton serve` running? ({error})") from error


def _show(text: str, thoughts: bool = False) -> None:
    """A terminal would obey the control characters in a model's text."""
    stream = sys.stderr if thoughts else sys.stdout
    if stream.isatty():
        text = typer.style(_CONTROLS.sub("", text), dim=True) if thoughts else _CONTROLS.sub("", text)
    stream.write(text)
    stream.flush()


def generate(
    prompt: Annotated[str | None, Argument(help="The text to continue.")] = None,
    input_file: Annotated[Path | None, Option("--input", help="A JSONL file with a request on each line.")] = None,
    output: Annotated[Path | None, Option(help="For the replies to --input; by default standard output.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an --output that cannot be resumed.")] = False,
    concurrency: Annotated[
        int | None, Option(help="Rows under way at once.", min=1, show_default=str(DEFAULT_CONCURRENCY))
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Stop = None,
    ignore_eos: bool | None = None,
) -> None:
    """Stream a completion from a running server, or answer a file of requests."""
    flags = dict(locals())
    server = (address, api_key, tls_ca)
    with one_line_errors():
        settings = _settings(flags)
        if (prompt is None) == (input_file is None):
            raise InvalidRequestError("give either a prompt or --input FILE.jsonl")
        if overwrite and not output:
            raise InvalidRequestError("--overwrite needs --output")
        if input_file:
            concurrency = concurrency or DEFAULT_CONCURRENCY
            _answer_file(server, input_file, output, settings=settings, concurrency=concurrency, overwrite=overwrite)
        elif output or concurrency:
            raise InvalidRequestError("--output and --concurrency need --input")
        else:
            with Client(*server) as client, _reaching(address):
                for news in client.stream(str(prompt), **settings):
                    _show("".join(each.text for each in news.outputs))
            _show("\n")


def _read_rows(source: Path) -> list[tuple[int, str]]:
    from baton.deploy.cli.batch import numbered_rows

    with source.open(encoding="utf-8", errors="surrogateescape") as lines:  # a bad byte spoils only its row
        rows = list(numbered_rows(lines))
    if not rows:
        raise InvalidRequestError(f"{source} has no rows")
    if rows[0][1] == "[" or re.match(r'\[\s*[{"]', rows[0][1]):
        raise InvalidRequestError(f"{source} is one JSON array, not JSONL: write each request on a line of its own")
    return rows


def _answer_file(
    server: Server, source: Path, target: Path | None, *, settings: dict[str, Any], concurrency: int, overwrite: bool
) -> None:
    from baton.deploy.cli.batch import BatchRunner
    from baton.deploy.cli.resuming import ReplyFile, Run, ServerWatch, line_of

    rows = _read_rows(source)
    if target and target.exists() and target.samefile(source):
        raise InvalidRequestError("--output would overwrite --input")

    async def answer(client: AsyncClient, stack: ExitStack) -> str | None:
        """Return what went wrong, if any row failed."""
        with _reaching(server[0]):
            run = Run(rows, settings, await client.model_info())
        file = stack.enter_context(ReplyFile(target, run, overwrite)) if target else None
        pending = [rows[index] for index in file.pending] if file else rows
        if num_done := len(rows) - len(pending):
            typer.echo(f"resuming after {num_done} of {len(rows)} rows; to start anew, delete {target}", err=True)
        report = stack.enter_context(_progress(num_done, len(rows), draw=bool(target) or not sys.stdout.isatty()))
        num_failed = file.num_failed if file else 0
        num_transient = 0
        runner = BatchRunner(client, settings, concurrency, check_server=ServerWatch(client, run).check)
        async for each in runner.run(pending):
            if file:
                file.write(each)
            else:
                sys.stdout.buffer.write(line_of(each))
                sys.stdout.buffer.flush()
            num_failed += each.complaint is not None
            num_transient += each.transient
            report(each.complaint and f"{source}, {each.complaint}")
        failure = f"{num_failed} of {len(rows)} rows failed"
        if num_transient and file and file.has_marker:
            return f"{failure}; run the command again to retry the {num_transient} that the server could not answer"
        return failure if num_failed else None

    async def connected() -> str | None:
        async with AsyncClient(*server) as client:
            with ExitStack() as stack:
                return await answer(client, stack)

    if failure := asyncio.run(connected()):
        raise BatonError(failure)


@contextmanager
def _progress(num_done: int, total: int, draw: bool) -> Iterator[Callable[[str | None], None]]:
    """Yields a function that counts a row, and prints its complaint."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not (draw and console.is_terminal), redirect_stdout=False) as bar:
        task = bar.add_task("rows", total=total, completed=num_done)

        def report(complaint: str | None) -> None:
            bar.advance(task)
            done = int(bar.tasks[0].completed)
            if complaint:
                console.print(_CONTROLS.sub("", complaint))
            if not console.is_terminal and done * _REPORTS // total > (done - 1) * _REPORTS // total:
                console.print(f"{done} of {total} rows")

        yield report


def chat(
    message: Annotated[str | None, Argument(help="Answer this alone, and leave.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    images: Annotated[
        list[Path] | None, Option("--image", help="An image file to send with the first message; can be repeated.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Stop = None,
) -> None:
    """Talk to a running server. Ctrl-C stops an answer, /reset forgets the conversation, and Ctrl-D leaves."""
    flags = dict(locals())
    with one_line_errors(), Client(address, api_key, tls_ca) as client:
        settings = _settings(flags)
        start: list[Mapping[str, Any]] = [Message(role="system", content=system)] if system else []
        shown = [read_image(f"--image {path}", path) for path in images or ()]
        with _reaching(address):
            model = client.model_info().model
        interactive = message is None and sys.stdin.isatty()
        if interactive:
            typer.echo(f"Talking to {model}. /reset forgets the conversation, and Ctrl-D leaves.")
        history = start
        for line in _typed_lines() if interactive else sys.stdin if message is None else [message]:
            if line.strip() == "/reset":
                history = start
            elif line.strip():
                content = [*shown, line.strip()] if shown and history is start else line.strip()
                asked = [*history, {"role": "user", "content": content}]
                try:
                    history = [*asked, _answer(client, asked, settings)]
                except (BatonError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    typer.echo(f"\n(this turn is forgotten: {str(error) or 'stopped'})", err=True)


def _typed_lines() -> Iterable[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and a history)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")
    typer.echo()


def _answer(client: Client, messages: Messages, settings: dict[str, Any]) -> Message:
    content = ""
    thinking = False
    with closing(client.stream_chat(messages, **settings)) as stream:
        for news in (output.message for each in stream for output in each.outputs):
            if thoughts := news.get("reasoning_content"):
                _show(thoughts, thoughts=True)
                thinking = True
            if thinking and news["content"] and not content:
                _show("\n\n", thoughts=True)
            _show(news["content"])
            content += news["content"]
    _show("\n")
    return Message(role="assistant", content=content)
