"""Small recordings written minute by minute."""

import random
from collections.abc import Callable, Iterable

import polars as pl

from gpuwatch.model.telemetry import ALLOCATIONS, EVENTS, GPUS, Telemetry
from gpuwatch.model.time import MINUTE, SECOND

START = 1_800_000_000_000

BUSY = {"utilization": 95, "copy_utilization": 40, "power": 500, "memory_used": 60_000}
SPINNING = BUSY | {"utilization": 100, "copy_utilization": 0, "power": 155}
LOADED = BUSY | {"utilization": 0, "copy_utilization": 0, "power": 120}
EMPTY = LOADED | {"power": 70, "memory_used": 0}


def at(minute: float) -> int:
    return START + round(minute * MINUTE)


def record(
    minutes: int,
    reading: Callable[[float, int], dict | None],
    *,
    gpus: int = 2,
    per_node: int = 8,
    step: int = 15 * SECOND,
    jobs: Iterable[tuple[str, int, float, float | None]] | None = None,
    xids: Iterable[tuple[float, int | None, int]] = (),
) -> tuple[Telemetry, int]:
    """`jobs` are (name, GPU, from, to), by default one on all. An Xid with no GPU is a fatal switch error."""
    noise, rows = random.Random(0), []
    for time in range(START, at(minutes), step):
        for gpu in range(gpus):
            if row := reading((time - START) / MINUTE, gpu):
                power = {"power": row["power"] + noise.random()} if isinstance(row.get("power"), int) else {}
                rows.append({"time": time, "gpu": f"g{gpu}", **row, **power})
    samples = pl.DataFrame(rows, infer_schema_length=None)
    held = [("job", gpu, 0, None) for gpu in range(gpus)] if jobs is None else jobs
    events = [
        (
            at(minute),
            "n1",
            None if gpu is None else f"g{gpu}",
            xid,
            gpu is None,
            gpu is None or None,
            f"log {xid}",
        )
        for minute, gpu, xid in xids
    ]
    telemetry = Telemetry(
        pl.DataFrame(
            [(f"g{gpu}", f"n{gpu // per_node + 1}", gpu, None, "X1") for gpu in range(gpus)],
            GPUS,
            orient="row",
        ),
        samples.with_columns(pl.exclude("time", "gpu").cast(pl.Float64)),
        pl.DataFrame(events, EVENTS, orient="row"),
        pl.DataFrame(
            [(f"g{gpu}", job, 0, at(start), end and at(end)) for job, gpu, start, end in held],
            ALLOCATIONS,
            orient="row",
        ),
    )
    return telemetry, at(minutes)


def told(findings) -> list[tuple[str, list[int]]]:
    return [(f"{found.kind}/{found.cause}", [gpu.index for gpu in found.gpus]) for found in findings]
