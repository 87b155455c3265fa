"""The second stage: sums classified samples into whole minutes.

Minutes put GPUs that are sampled at different instants and steps side by side. They hold durations of
each class of sample, not averages of readings, so a short pause is not blurred away.
"""

import polars as pl

from gpuwatch.analysis.activity import SHORTEST_PAUSE
from gpuwatch.analysis.counters import growth
from gpuwatch.analysis.health import HARDWARE_THERMAL, POWER_BRAKE, POWER_CAP, SOFTWARE_THERMAL, clock_reason
from gpuwatch.analysis.runs import changes
from gpuwatch.model.time import MINUTE

MEANS = ("copy_utilization", "power", "temperature", "memory_temperature", "sm_clock")
_HOST_MEANS = ("cpu_cores", "write_rate", "network_rate")
_MOST_COUNTED = 10**9  # so that no sum overflows
_LAST = (
    "job",
    "attempt",
    "shared",
    "occupied",
    "holding",
    "step",
    "memory_used",
    "memory_when_found",
    "power_limit",
    "spanning_processes",
    "begun",
    "active_at",
    "quiet_at",
    "stopped_at",
    "longest_spin",
    "spun_for",
    "lanes",
    "sound_pace",
    "sound_samples",
)

time, start, span = pl.col("time"), pl.col("start"), pl.col("span")


def _shares() -> dict[str, pl.Expr]:
    """What a sample's time counts towards. The first five exclude one another."""
    down, readable, occupied = pl.col("down"), pl.col("readable"), pl.col("occupied")
    owned = ~down & readable & occupied
    running = owned & pl.col("begun")
    return {
        "down": down,
        "blank": ~down & ~readable,
        "vacant": ~down & readable & ~occupied,
        "starting": owned & ~pl.col("begun"),
        "running": running,
        "active": owned & pl.col("active"),
        "working": (owned & pl.col("working")) * (1 - pl.col("spin")),
        "spinning": owned * pl.col("spin"),
        "paused": running & pl.col("paused"),
        "flagged": pl.col("standing") >= 0,
        "capped": clock_reason(POWER_CAP),
        "heat_limited": clock_reason(SOFTWARE_THERMAL | HARDWARE_THERMAL),
        "heat_halved": clock_reason(HARDWARE_THERMAL),
        "braked": clock_reason(POWER_BRAKE),
        "narrowed": pl.col("narrowed"),
        "port_down": pl.col("network_ports_active") < pl.col("most_ports"),
    }


def _counts() -> dict[str, pl.Expr]:
    """What happened at a sample's own instant."""
    long_enough = pl.col("ended_pause") >= pl.max_horizontal(SHORTEST_PAUSE, 1.5 * pl.col("step"))
    silent_pause = long_enough & ~pl.col("ended_spin")
    return {
        "samples": pl.col("informative"),
        "silent_pauses": silent_pause,
        "silent_pause_time": pl.when(silent_pause).then("ended_pause"),
        "nvlink_errors": pl.col("nvlink_errors"),
        **{name: growth(name) for name in ("pcie_replays", "network_errors", "ecc_corrected")},
    }


def summarise(samples: pl.DataFrame, opened: int, closed: int) -> pl.DataFrame:
    """A row for each GPU, tenure and minute from `opened` to `closed`."""
    shares, counts = _shares(), _counts()
    live = ~pl.col("dead")
    means = {
        "utilization": pl.when(live).then("load"),
        "busy_clock": pl.when("working").then("sm_clock"),
        **{name: pl.col(name) for name in (*MEANS, *_HOST_MEANS)},
    }
    stop = pl.min_horizontal("next_time", time + pl.col("hold"), closed)
    minute = pl.col("minute") * MINUTE
    pieces = (
        samples.lazy()
        .select(
            "id",
            "time",
            "tenure",
            "clock",
            "informative",
            *_LAST,
            **shares,
            **counts,
            **means,
            start=time.clip(lower_bound=opened),
            stop=stop,
        )
        .filter(start < pl.col("stop"))
        .with_columns(minute=pl.int_ranges(start // MINUTE, (pl.col("stop") - 1) // MINUTE + 1))
        .explode("minute")
        .with_columns(start=pl.max_horizontal(start, minute), stop=pl.min_horizontal("stop", minute + MINUTE))
        .with_columns(span=pl.col("stop") - start, row=changes("id", "tenure", "minute").cum_sum())
        .with_columns(
            *((pl.col(name) * span).cast(pl.Int64) for name in shares),
            *(
                pl.col(name).cast(pl.Int64, strict=False).clip(0, _MOST_COUNTED) * (start == time)
                for name in counts
            ),
            *(pl.col(name) * span for name in means),
            *((pl.col(name).is_not_null() * span).alias(f"{name}_span") for name in means),
            clock_from=pl.col("clock") + (start - time) * pl.col("informative"),
            clock_to=pl.col("clock") + (pl.col("stop") - time) * pl.col("informative"),
        )
    )
    return (
        pieces.set_sorted("row")
        .group_by("row", maintain_order=True)
        .agg(
            pl.col("id", "tenure", "minute", "start", "clock_from").first(),
            pl.col(*_LAST, "clock_to").last(),
            pl.col("span", *shares, *counts, *means, *(f"{name}_span" for name in means)).sum(),
        )
        .with_columns(
            *((pl.col(name) / pl.col(f"{name}_span")).fill_nan(None).round(3) for name in means),
            time=minute,
            end=(minute + MINUTE).clip(upper_bound=closed),
        )
        .rename({"span": "seen"})
        .drop("row", "minute", *(f"{name}_span" for name in means))
        .collect(engine="in-memory")
    )
