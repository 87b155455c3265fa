"""Owner labels on samples, as intervals."""

import polars as pl

from gpuwatch.model.telemetry import ALLOCATIONS


class Ownership:
    """A job holds a GPU from its first sample there until the GPU's next sample without it."""

    def __init__(self) -> None:
        self._open = ALLOCATIONS.to_frame()

    def advance(self, seen: pl.DataFrame) -> pl.DataFrame:
        """Take the next `time`, `gpu` and `job` (null for nobody), and give the intervals open during them."""
        carried = self._open.select(pl.col("start").alias("time"), "gpu", "job")
        if carried.is_empty() and not seen["job"].count():
            return self._open
        # What is carried over comes before every new sample, whenever each job began.
        moment = pl.col("time").max().over("gpu")
        rows = pl.concat(
            [
                carried.with_columns(moment=moment),
                seen.select("time", "gpu", "job", moment="time"),
            ]
        ).sort("moment")
        turn = pl.col("moment").rle_id().over("gpu")
        following = pl.when(pl.col("moment") != pl.col("moment").shift(-1)).then(pl.col("moment").shift(-1))
        held = rows.with_columns(turn=turn, end=following.backward_fill().over("gpu")).drop_nulls("job")
        intervals = (
            held.with_columns(spell=(pl.col("turn") - pl.col("turn").rle_id()).over("gpu", "job"))
            .group_by("gpu", "job", "spell")
            .agg(start=pl.col("time").min(), end=pl.col("end").last())
            .select("gpu", "job", pl.lit(0, pl.Int32).alias("attempt"), "start", "end")
            .sort("start", "gpu", "job")
        )
        self._open = intervals.filter(pl.col("end").is_null())
        return intervals
