"""How far the engine can go without leaving a slow sender's samples behind."""

from collections.abc import Iterable

import polars as pl

from gpuwatch.model.telemetry import Telemetry
from gpuwatch.model.time import MINUTE

# The longest that one sender can hold up the rest.
PATIENCE = MINUTE


class Watermark:
    """A node pushes in order, so waiting at its last sample covers a retry or a clock that is behind."""

    def __init__(self) -> None:
        self._next: dict[str, int] = {}

    def note_pushed(self, telemetry: Telemetry) -> None:
        last = telemetry.samples.select("gpu", "time").join(telemetry.gpus, on="gpu")
        self._next.update(last.group_by("node").agg(pl.col("time").max() + 1).iter_rows())

    def complete_until(self, due: int, polls: Iterable[int]) -> int:
        """`due` or less. `polls` has the earliest time that each unfinished poll may yet bring."""
        self._next = {node: time for node, time in self._next.items() if time > due - PATIENCE}
        return min([due, *self._next.values(), *(max(time, due - PATIENCE) for time in polls)])
