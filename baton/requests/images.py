"""Where a prompt has its images.

An image is one or more *tiles*, each of which the vision tower reads alone. A tile takes consecutive tokens of the
prompt, its *span*. A request carries only the spans. A worker that has to encode a tile asks the router for its pixels.
"""

from typing import NamedTuple, Protocol


class ImageSpan(NamedTuple):
    """One tile's tokens in a prompt. They stand for a grid, row by row."""

    start: int
    num_rows: int
    num_columns: int
    digest: bytes  # the SHA-256 of the tile's size and pixels

    @property
    def num_tokens(self) -> int:
        return self.num_rows * self.num_columns

    @property
    def stop(self) -> int:
        return self.start + self.num_tokens


class PixelSource(Protocol):
    async def read(self, digest: bytes) -> bytes:
        """Return a tile of the request as [height, width, 3] of RGB bytes, or raise a `BatonError`.

        Its height and width are its span's rows and columns, times the tower's `token_side`.
        """
