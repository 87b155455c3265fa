"""Gives each GPU a small integer, which is far cheaper to sort and join on than its name."""

import polars as pl

from gpuwatch.model.finding import Gpu
from gpuwatch.model.telemetry import GPUS

INVENTORY = pl.Schema({"id": pl.UInt32(), **GPUS})


def register(known: pl.DataFrame, gpus: pl.DataFrame) -> pl.DataFrame:
    """A GPU's id is its row number, and never changes. The latest description of it wins."""
    if gpus.is_empty():
        return known
    described = pl.concat([known.drop("id"), gpus.select(GPUS.names()).cast(GPUS)])
    merged = described.group_by("gpu", maintain_order=True).agg(pl.all().last(ignore_nulls=True))
    return merged.with_row_index("id")


def number(rows: pl.DataFrame, inventory: pl.DataFrame) -> pl.DataFrame:
    return rows.join(inventory.select("gpu", "id"), on="gpu").drop("gpu")


def describe(inventory: pl.DataFrame, ids: set[int]) -> dict[int, Gpu]:
    rows = inventory.filter(pl.col("id").is_in(ids)).select("id", "node", "index", "uuid").iter_rows()
    return {id: Gpu(*gpu) for id, *gpu in rows}


def look_up(inventory: pl.DataFrame, column: str) -> pl.Expr:
    return pl.lit(inventory[column]).gather(pl.col("id")).alias(column)
