"""Each GPU's samples in order, with running values that continue from one call to the next."""

from collections.abc import Callable, Iterable

import polars as pl

from gpuwatch.analysis.runs import Runs, changes

_TIME_LIMIT = 2**42  # the year 2109; one key sorts far faster than two

CARRIED = pl.col("carried")
GPU = Runs(pl.col("gpu_starts"))
TENURE = Runs(pl.col("tenure_starts"))


class Timeline:
    """New samples, behind the few rows that were carried over from the last call.

    A carried row keeps the values that it was given then, and every running value resumes from it.
    That is why it makes no difference where the input is cut.
    """

    def __init__(self, carried: pl.DataFrame, samples: pl.DataFrame, signals: Iterable[str]) -> None:
        """Any of `signals` that the samples lack is there as nulls."""
        self._resumes = not carried.is_empty()
        rows = samples.with_columns(carried=False)
        blank = dict.fromkeys(signals, pl.Float64()) | carried.schema
        if self._resumes:
            # Columns with nothing in them are put back after the sort, which would only shuffle nulls.
            filled = carried.select(column.name for column in carried if column.null_count() < len(column))
            rows = pl.concat([filled.with_columns(carried=True), rows], how="diagonal_relaxed", rechunk=True)
        order = rows.select(
            (pl.col("id").cast(pl.Int64) * _TIME_LIMIT + pl.col("time")).arg_sort()
        ).to_series()
        self._rows = (
            rows[order]
            .with_columns(
                pl.lit(None, dtype).alias(name) for name, dtype in blank.items() if name not in rows
            )
            .lazy()
            .with_columns(gpu_starts=changes("id") | CARRIED)
        )

    def add(self, **columns: pl.Expr) -> None:
        self._rows = self._rows.with_columns(self._resume(name, value) for name, value in columns.items())

    def accumulate(self, running: Callable[[pl.Expr], pl.Expr], **columns: pl.Expr) -> None:
        """Add running values, such as `GPU.latest` or `TENURE.total` of each expression."""
        self.add(**columns)
        self._rows = self._rows.with_columns(running(pl.col(name)).alias(name) for name in columns)

    def start_tenures(self, where: pl.Expr) -> None:
        self._rows = self._rows.with_columns(tenure_starts=GPU.starts | where.fill_null(False))

    def collect(self) -> pl.DataFrame:
        return self._rows.collect(engine="in-memory")

    def _resume(self, name: str, value: pl.Expr) -> pl.Expr:
        return (pl.when(CARRIED).then(name).otherwise(value) if self._resumes else value).alias(name)
