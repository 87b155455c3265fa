"""Follows Xids, whether they come as log records or as changes in dcgm-exporter's gauge.

A record raises its finding at once. It then waits for its GPU's next sample, from which on the
samples say whether the fault still stands.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import polars as pl

from gpuwatch.analysis.inventory import look_up, number
from gpuwatch.analysis.runs import Runs, changes
from gpuwatch.analysis.spells import Spell
from gpuwatch.model.finding import Severity
from gpuwatch.model.time import DAY, MINUTE
from gpuwatch.model.xids import FATAL_SXIDS, FATAL_XIDS, FIRST_SXID, OFF_BUS, SIDE_EFFECTS, XIDS

RECURRING = " recurring"
RECORDS = pl.Schema(
    {"id": pl.UInt32, "time": pl.Int64, "xid": pl.Int32, "fatal": pl.Boolean, "text": pl.String}
)

_ALWAYS_FATAL = FATAL_XIDS | FATAL_SXIDS
_RECURRING_JOBS, _RECURRING_WITHIN = 3, 7 * DAY
_DEBUGGING_RUN = 5 * MINUTE  # someone who is fixing a bug crashes one short run after another

xid = pl.col("xid")


class Crash(NamedTuple):
    time: int
    id: int
    job: str


def records(events: pl.DataFrame, inventory: pl.DataFrame) -> pl.DataFrame:
    """The events that matter, by GPU. A fatal switch error concerns every GPU of its node."""
    events = events.with_columns(fatal=xid.is_in(_ALWAYS_FATAL) | pl.col("fatal").fill_null(False))
    own = number(events.filter(~xid.is_in(SIDE_EFFECTS)), inventory)
    switches = events.filter(pl.col("switch") & pl.col("fatal")).join(
        inventory.select("node", "id"), on="node"
    )
    return pl.concat(rows.select(RECORDS.names()).cast(RECORDS) for rows in (own, switches))


def with_signs(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `sign`, `cause` and `severity` to rows of `xid` and `fatal`."""
    switch = xid >= FIRST_SXID
    known = xid.replace_strict({code: entry.cause for code, entry in XIDS.items()}, default="application")
    cause = pl.when(switch).then(pl.lit("link")).otherwise(known)
    level = (
        pl.when(cause == "application")
        .then(pl.lit(Severity.INFO.value))
        .when("fatal")
        .then(pl.lit(Severity.CRITICAL.value))
        .otherwise(pl.lit(Severity.WARNING.value))
    )
    name = pl.when(switch).then(pl.lit("SXid")).otherwise(pl.lit("Xid"))
    return rows.with_columns(sign=pl.format("{} {}", name, xid), cause=cause, severity=level)


def raised_at_once(logged: pl.DataFrame) -> Iterator[Spell]:
    """`logged` has each record's job."""
    for row in with_signs(logged).iter_rows(named=True):
        yield Spell(
            detector="fault",
            id=row["id"],
            sign=row["sign"],
            cause=row["cause"],
            severity=Severity(row["severity"]),
            since=row["time"],
            confirmed_at=row["time"],
            job=row["allocated_job"],
            log_line=row["text"] or row["sign"],
        )


def attach(waiting: pl.DataFrame, samples: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """The records that still wait; those that met a sample, at its time; and the samples, marked."""
    if waiting.is_empty():
        return (
            waiting,
            waiting,
            samples.with_columns(logged_off_bus=False, logged_fatal=pl.lit(None, pl.Int32)),
        )
    arrivals = samples.select("id", "time", met="time").sort("time")
    joined = waiting.sort("time").join_asof(
        arrivals, on="time", by="id", strategy="forward", check_sortedness=False
    )
    met = joined.drop_nulls("met").with_columns(time="met").drop("met")
    hardware = pl.col("fatal") & (xid != OFF_BUS) & (xid.is_in(list(XIDS)) | (xid >= FIRST_SXID))
    marks = met.group_by("id", "time").agg(
        logged_off_bus=(xid == OFF_BUS).any(), logged_fatal=xid.filter(hardware).min()
    )
    unmet = joined.filter(pl.col("met").is_null()).drop("met").unique(["id", "xid", "fatal"], keep="last")
    return unmet, met, samples.join(marks, on=["id", "time"], how="left")


def new_xids(
    samples: pl.DataFrame,
    met: pl.DataFrame,
    crashes: Mapping[str, tuple[Crash, ...]],
    inventory: pl.DataFrame,
) -> tuple[Mapping[str, tuple[Crash, ...]], pl.DataFrame]:
    """Each node's last few application crashes, and the sign of every Xid that is new at a sample."""
    gauge = samples.select("id", "time", "carried", xid="new_xid").filter(
        ~pl.col("carried") & ~xid.is_in(SIDE_EFFECTS)
    )
    columns = ("id", "time", "xid", "fatal")
    rows = pl.concat(
        [gauge.with_columns(fatal=xid.is_in(_ALWAYS_FATAL)).select(columns), met.select(columns)]
    )
    rows = with_signs(rows.group_by("id", "time", "xid").agg(pl.col("fatal").any()))
    if rows.is_empty():
        return crashes, rows

    # The job that crashed may be gone by the sample that shows it.
    gpu = Runs(changes("id"))
    ran_long = pl.col("time") - pl.col("tenure") >= _DEBUGGING_RUN
    victims = samples.select("id", "time", job=gpu.previous(pl.when(ran_long).then("job")))
    suspects = (
        rows.filter(pl.col("cause") == "application").join(victims, on=["id", "time"]).drop_nulls("job")
    )
    crashes, recurring = dict(crashes), []
    named = suspects.with_columns(look_up(inventory, "node"), look_up(inventory, "gpu"))
    for row in named.sort("time", "gpu", "xid").iter_rows(named=True):
        crash, earlier = Crash(row["time"], row["id"], row["job"]), crashes.get(row["node"], ())
        if any((other.id, other.job) == (crash.id, crash.job) for other in earlier):
            continue
        latest = crashes[row["node"]] = (*earlier, crash)[-_RECURRING_JOBS:]
        if (
            sum(other.id == crash.id and crash.time - other.time < _RECURRING_WITHIN for other in latest)
            == _RECURRING_JOBS
        ):
            recurring.append(
                row | {"sign": row["sign"] + RECURRING, "cause": "driver", "severity": Severity.WARNING.value}
            )
    return crashes, pl.concat([rows, pl.DataFrame(recurring, schema=rows.schema)])
