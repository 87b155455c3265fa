"""Each GPU's samples in order, with running values that continue from one call to the next."""

from collections.abc import Callable, Iterable

import polars as pl

from gpuwatch.analysis.runs import Runs, by_gpu_and, changes

CARRIED = pl.col("carried")
GPU = Runs(pl.col("gpu_starts"))
TENURE = Runs(pl.col("tenure_starts"))


class Timeline:
    """A recipe for columns over new samples, which stand behind a few rows carried over from the last call.

    A carried row keeps the values that it was given then, and every running value resumes from it.
    That is why it makes no difference where the input is cut.
    """

    def __init__(self, resumes: bool) -> None:
        self._resumes = resumes
        self._steps = [[(changes("id") | CARRIED).alias("gpu_starts")]]

    def add(self, **columns: pl.Expr) -> None:
        self._steps.append([self._resume(name, value) for name, value in columns.items()])

    def accumulate(self, running: Callable[[pl.Expr], pl.Expr], **columns: pl.Expr) -> None:
        """Add running values, such as `GPU.latest` or `TENURE.total` of each expression."""
        self.add(**columns)
        self._steps.append([running(pl.col(name)).alias(name) for name in columns])

    def start_tenures(self, where: pl.Expr) -> None:
        self._steps.append([(GPU.starts | where.fill_null(False)).alias("tenure_starts")])

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        frame = rows.lazy()
        for columns in self._steps:
            frame = frame.with_columns(columns)
        return frame.collect(engine="in-memory")

    def _resume(self, name: str, value: pl.Expr) -> pl.Expr:
        return (pl.when(CARRIED).then(name).otherwise(value) if self._resumes else value).alias(name)


def in_order(carried: pl.DataFrame, samples: pl.DataFrame, signals: Iterable[str]) -> pl.DataFrame:
    """Carried rows and new samples by GPU and time. Any of `signals` that both lack is there as nulls."""
    common = carried.select(name for name in samples.columns if name in carried).with_columns(carried=True)
    rows = samples.with_columns(carried=False)
    if not carried.is_empty():
        rows = pl.concat([common, rows], how="diagonal_relaxed", rechunk=True)
    rows = by_gpu_and(rows, "time")

    # The many columns that only carried rows have go in after the sort, which would only shuffle nulls.
    places, present = rows["carried"].arg_true(), set(rows.columns)
    types = dict.fromkeys(signals, pl.Float64()) | carried.schema
    rows = rows.with_columns(
        pl.lit(None, dtype).alias(name) for name, dtype in types.items() if name not in present
    )
    filled = {
        column.name: column
        for column in carried
        if column.name not in present and column.null_count() < len(column)
    }
    return pl.DataFrame(
        [column.scatter(places, filled[column.name]) if column.name in filled else column for column in rows]
    )
