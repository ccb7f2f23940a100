"""How a command fails: one line, and a non-zero exit."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from baton.errors import BatonError


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (BatonError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
