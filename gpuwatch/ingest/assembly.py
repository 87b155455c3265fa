"""Readings as samples: one row for each GPU and instant."""

import polars as pl

from gpuwatch.ingest.ownership import Ownership
from gpuwatch.model.signals import SIGNALS

_SUMMED_OVER_SLICES = {"memory_used", "memory_free", "memory_reserved", "memory_total", "processes"}


class Assembler:
    """Takes readings in time order."""

    def __init__(self) -> None:
        self._ownership = Ownership()

    def assemble(self, rows: pl.DataFrame, sources: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The samples and allocations in these rows, whose sources are identified."""
        labels = sources.select("source", "gpu", "slice", "job", "tells_owner")
        rows = rows.join(labels, on="source", maintain_order="left")
        allocations = self._ownership.advance(rows.select("time", "gpu", "job").filter(rows["tells_owner"]))
        return merge(rows), allocations


def merge(rows: pl.DataFrame) -> pl.DataFrame:
    """Join the parts of each reading, and fold its copies (one for each job) and MIG instances into it."""
    signals = [name for name in SIGNALS if name in rows.columns]
    if not rows["slice"].count():
        samples = rows.select("time", "gpu", *signals)
        if samples.select("time", "gpu").hash_rows().n_unique() == len(samples):
            return samples
        return samples.group_by("time", "gpu", maintain_order=True).max()

    parts = rows.group_by("time", "gpu", "slice", maintain_order=True).agg(pl.col(signals).max())
    whole = pl.col("slice").is_null()
    samples = parts.group_by("time", "gpu", maintain_order=True).agg(
        *(pl.coalesce(pl.col(name).filter(whole).max(), _over_slices(name)) for name in signals),
        sliced=~whole.all(),
    )
    sliced = pl.col("sliced")
    if "utilization" in signals:
        samples = samples.with_columns(utilization=pl.when(~sliced).then("utilization"))
    mig = pl.when(sliced).then(1.0).otherwise(pl.col("mig") if "mig" in signals else 0.0)
    return samples.with_columns(mig=mig).drop("sliced")


def _over_slices(name: str) -> pl.Expr:
    values = pl.col(name)
    if name in _SUMMED_OVER_SLICES:
        return pl.when(values.count() > 0).then(values.sum())
    # Power, heat, clocks and errors belong to the whole GPU, and each instance repeats them.
    return values.mean() if SIGNALS[name].unit == "ratio" else values.max()
