"""Owner labels on samples, as intervals."""

import polars as pl

from gpuwatch.model.telemetry import ALLOCATIONS


class Ownership:
    """A job holds a GPU from its first sample there until the GPU's next sample without it."""

    def __init__(self) -> None:
        self._open = ALLOCATIONS.to_frame()

    def advance(self, seen: pl.DataFrame) -> pl.DataFrame:
        """Take the next `time`, `gpu`, `job` (null for nobody) and `attempt`, sorted by time.

        Gives every interval that was open during them.
        """
        if self._open.is_empty() and not seen["job"].count():
            return self._open
        # Open intervals stand in for the last sample before these.
        carried = self._open.select("gpu", "job", "attempt", "start", time=pl.lit(-1, pl.Int64))
        rows = pl.concat([carried, seen.select("gpu", "job", "attempt", start="time", time="time")])
        rows = rows.with_columns(turn=pl.col("time").rle_id().over("gpu"))
        held = rows.drop_nulls("job")
        if held["attempt"].max():
            # Only one of a sample's series may know the attempt.
            held = held.with_columns(pl.col("attempt").max().over("gpu", "job", "turn"))
        turn = pl.col("turn")
        spells = (
            held.with_columns(spell=(turn - turn.rle_id()).over("gpu", "job", "attempt"))
            .group_by("gpu", "job", "attempt", "spell")
            .agg(pl.col("start").min(), turn=turn.max() + 1)
        )
        ends = rows.select("gpu", "turn", end="time").join(spells, on=["gpu", "turn"], how="semi").unique()
        intervals = spells.join(ends, on=["gpu", "turn"], how="left").select(ALLOCATIONS.names())
        self._open = intervals.filter(pl.col("end").is_null())
        return intervals.sort("start", "gpu", "job")
