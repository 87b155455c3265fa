"""A text file, plain or compressed, read once in blocks."""

from collections.abc import Iterator
from typing import IO

import polars as pl

from gpuwatch.model.errors import UserError

BLOCK = 2**24
MAX_LINE = 2**20
_HEAD = 2**16


class Text:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self.head = stream.read(_HEAD)
        """Enough of the start to tell the format by."""

    def pieces(self) -> Iterator[str]:
        """The whole text, cut anywhere."""
        yield self.head + self._stream.read(BLOCK)
        while piece := self._stream.read(BLOCK):
            yield piece

    def blocks(self) -> Iterator[str]:
        """The whole text, cut between lines."""
        for piece in self.pieces():
            rest = self._stream.readline(MAX_LINE)
            if len(rest) == MAX_LINE:
                raise UserError(f"a line is longer than {MAX_LINE:,} characters")
            yield piece + rest


def lines(block: str) -> pl.Series:
    return pl.Series("line", [block]).str.split("\n").explode()
