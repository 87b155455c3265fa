"""An external sort by time, so that memory does not depend on an input's span or order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from gpuwatch.model.errors import UserError

_STRIDE = 1024


@dataclass(frozen=True)
class _Run:
    """A file of rows sorted by time."""

    path: Path
    marks: pl.Series
    """The time of one row in every _STRIDE."""
    last: int

    def between(self, start: int, end: int) -> pl.DataFrame:
        first = max(self.marks.search_sorted(start, "left") - 1, 0)
        strides = self.marks.search_sorted(end, "left") - first
        rows = pl.scan_ipc(self.path, glob=False).slice(first * _STRIDE, strides * _STRIDE).collect()
        return rows[rows["time"].search_sorted(start, "left") : rows["time"].search_sorted(end, "left")]


class Spill:
    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._folder = TemporaryDirectory(prefix="gpuwatch-", ignore_cleanup_errors=True)
        self._runs: list[_Run] = []
        self._waiting: list[pl.DataFrame] = []
        self._waiting_rows = 0

    def add(self, rows: pl.DataFrame) -> None:
        self._waiting.append(rows)
        self._waiting_rows += len(rows)
        if self._waiting_rows >= self._batch:
            self._write()

    def windows(self) -> Iterator[pl.DataFrame]:
        """Every row, sorted, about a batch at a time. The rows of one instant stay together."""
        self._write()
        if not self._runs:
            return
        marks = pl.concat(run.marks for run in self._runs).sort()
        starts = marks.gather_every(max(self._batch // _STRIDE, 1)).unique(maintain_order=True)
        for start, end in pairwise([*starts, max(run.last for run in self._runs) + 1]):
            parts = [
                run.between(start, end) for run in self._runs if run.marks[0] < end and run.last >= start
            ]
            yield _sorted(parts)

    def close(self) -> None:
        self._folder.cleanup()

    def _write(self) -> None:
        if not self._waiting_rows:
            return
        rows, path = _sorted(self._waiting), Path(self._folder.name, f"{len(self._runs)}.arrow")
        self._waiting, self._waiting_rows = [], 0
        try:
            rows.write_ipc(path, compression="lz4", record_batch_size=16 * _STRIDE)
        except OSError as error:
            raise UserError(f"cannot sort the input in {path.parent}: {error}; set TMPDIR") from error
        self._runs.append(_Run(path, rows["time"].gather_every(_STRIDE), rows["time"][-1]))


def _sorted(parts: list[pl.DataFrame]) -> pl.DataFrame:
    rows = pl.concat(parts, how="diagonal")
    return rows if rows["time"].is_sorted() else rows.sort("time")
