"""Running values over stretches of consecutive rows.

The frames are sorted by GPU and time, so these work on whole columns with no grouping, and cost the
same for one GPU over a year as for a fleet over one tick. Sums are integers, and so are exact.
"""

from dataclasses import dataclass

import polars as pl

_PEAK_LIMIT = 2**32
_ROW = pl.int_range(pl.len())


def changes(*columns: str) -> pl.Expr:
    """True on the first row, and wherever one of the columns differs from the row above."""
    differs = [pl.col(name).ne_missing(pl.col(name).shift()) for name in columns]
    return pl.any_horizontal(_ROW == 0, *differs)


@dataclass(frozen=True)
class Runs:
    starts: pl.Expr
    """True on the first row of each run."""

    def previous(self, value: pl.Expr) -> pl.Expr:
        return pl.when(~self.starts).then(value.shift())

    def next(self, value: pl.Expr) -> pl.Expr:
        return pl.when(~self.starts.shift(-1)).then(value.shift(-1))

    @property
    def first_row(self) -> pl.Expr:
        return (_ROW * self.starts).cum_max()

    def first(self, value: pl.Expr) -> pl.Expr:
        return value.gather(self.first_row)

    def latest(self, value: pl.Expr) -> pl.Expr:
        """The last value so far that is not null."""
        present = value.is_not_null()
        return pl.when(pl.when(self.starts | present).then(present).forward_fill()).then(value.forward_fill())

    def total(self, value: pl.Expr, rows: int | None = None) -> pl.Expr:
        """The sum so far, or that of the last `rows` rows."""
        whole = value.cast(pl.Int64).fill_null(0)
        running = whole.cum_sum()
        start = self.first_row if rows is None else pl.max_horizontal(self.first_row, _ROW - (rows - 1))
        return running - running.shift(fill_value=0).gather(start)

    def peak(self, value: pl.Expr) -> pl.Expr:
        """The largest so far, of whole numbers from 0 to 2**32."""
        floor = self.starts.cast(pl.Int64).cum_sum() * _PEAK_LIMIT
        return (value.cast(pl.Int64).fill_null(0).clip(0, _PEAK_LIMIT - 1) + floor).cum_max() - floor
