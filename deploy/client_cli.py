"""The commands that talk to a running server as its clients."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Argument, Option

from baton.client import DEFAULT_ADDRESS, Client
from baton.errors import UnavailableError
from baton.params import FIELD_NAMES, SamplingParams
from deploy.reporting import one_line_errors


def generate(
    prompt: Annotated[str, Argument(help="The text to continue.")],
    address: Annotated[str, Option(help="The server's gRPC address.")] = DEFAULT_ADDRESS,
    max_tokens: Annotated[int | None, Option(help="By default, the room left.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = SamplingParams.temperature,
    top_k: Annotated[int, Option(help="0 is no limit.")] = SamplingParams.top_k,
    top_p: float = SamplingParams.top_p,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="End at this text; can be repeated.")] = None,
    ignore_eos: bool = False,
) -> None:
    """Stream a completion from a running server."""
    given = dict(locals())
    with one_line_errors():
        print_stream(address, prompt, SamplingParams(**{name: given[name] for name in FIELD_NAMES & given.keys()}))


def print_stream(address: str, prompt: str, params: SamplingParams) -> None:
    with Client(address) as client:
        try:
            for news in client.stream(prompt, params):
                typer.echo("".join(output.text for output in news.outputs), nl=False)
        except UnavailableError as error:
            raise UnavailableError(f"no answer from {address}; is `baton serve` running? ({error})") from error
    typer.echo()


COMMANDS: list[Callable[..., None]] = [generate]
