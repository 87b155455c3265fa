"""Classifies each sample: is the GPU working, spinning, barely active or quiet?

Utilisation alone cannot say. A GPU that waits in a collective reads 100%, and one that works in bursts
reads 0% at most instants.
"""

import polars as pl

from gpuwatch.analysis.counters import growth, rate
from gpuwatch.analysis.timeline import GPU, TENURE, Timeline
from gpuwatch.model.time import MINUTE, SECOND

WORKING_PERCENT = 10  # a rank that copies out a checkpoint reads up to 8%
PINNED_PERCENT = 98
_SHORTEST_PAUSE = 15 * SECOND
_LONGEST_START = 15 * MINUTE
_LONG_LULL = 5 * MINUTE
_COLLECTION_LAG = 35 * SECOND  # dcgm-exporter reads every 30 s, whenever it is scraped
_MOST_WATTS_SPINNING = 350
_POWER_SCALE = 10_000  # above any GPU's watts

time, power = pl.col("time"), pl.col("power")


def add_load(timeline: Timeline) -> None:
    """Add `load`, the best measure of utilisation that the source gives."""
    instant = pl.coalesce("utilization", pl.col("engine_active") * 100)
    counted = pl.when(instant.is_not_null()).then((rate("busy_seconds") * 100).clip(upper_bound=100))
    timeline.add(instant_load=instant, load=pl.coalesce(counted, instant))


def add_activity(timeline: Timeline) -> None:
    """Add `spin` (the share of the sample spent so), `working` and `active`, and what follows from them."""
    _add_spin(timeline)
    useful = pl.max_horizontal(
        pl.col("load") - 100 * pl.col("spin"), "encoder_utilization", "decoder_utilization"
    )
    readable = pl.col("load").is_not_null() & ~pl.col("dead")
    timeline.add(
        readable=readable,
        working=readable & (useful >= WORKING_PERCENT) & (pl.col("spin") < 0.8),
        active=readable & ((useful > 0) | (pl.col("spin") > 0) | _worked_between_samples()),
    )
    _add_pauses(timeline)


def _worked_between_samples() -> pl.Expr:
    before = GPU.previous(power)
    same_memory = pl.col("memory_used").eq_missing(GPU.previous(pl.col("memory_used")))
    return pl.any_horizontal(
        pl.col("instant_load") > 0,
        pl.col("engine_active") > 0.005,
        pl.col("dram_active") > 0.01,
        growth("energy") > (1.1 * pl.max_horizontal(power, before) + 3) * (pl.col("gap") + _COLLECTION_LAG),
        same_memory & (power > before + 60),
    ).fill_null(False)


def _add_spin(timeline: Timeline) -> None:
    busy, pinned = pl.col("instant_load") >= 50, pl.col("instant_load") >= PINNED_PERCENT
    traffic = pl.any_horizontal(
        pl.col("copy_utilization") > 0,
        pl.col("dram_active") > 0.01,
        pl.col("tensor_active") > 0.01,
        pl.col("sm_active") > 0.5,
        pl.col("nvlink_tx") > 1e9,
    ).fill_null(False)
    sees_traffic = pl.any_horizontal(pl.col("copy_utilization", "dram_active").is_not_null())
    timeline.add(traffic=traffic, no_traffic=sees_traffic & ~traffic)

    # Baselines are learned, so that a GPU model never seen before needs no table.
    timeline.accumulate(
        TENURE.peak,
        peak_power=pl.when(busy).then(power),
        peak_power_with_traffic=pl.when(pl.col("traffic")).then(power),
    )
    timeline.accumulate(
        GPU.peak, rest_headroom=pl.when(pl.col("instant_load") == 0).then(_POWER_SCALE - power)
    )
    timeline.accumulate(
        TENURE.latest, resting_power=pl.when((pl.col("instant_load") == 0) & pl.col("holding")).then(power)
    )
    empty_power = pl.when(pl.col("rest_headroom") > 0).then(_POWER_SCALE - pl.col("rest_headroom"))
    near_rest = pl.any_horizontal(
        power < 0.6 * pl.col("peak_power"),
        power < pl.col("peak_power_with_traffic"),
        power < 2.2 * empty_power,
        power < 1.5 * pl.col("resting_power"),
        power < 0.3 * pl.col("power_limit"),
        (pl.col("sm_active") < 0.3) & (pl.col("tensor_active") < 0.001),
    ) & (power < _MOST_WATTS_SPINNING)
    timeline.add(
        spins=(pinned & pl.col("no_traffic") & near_rest).fill_null(False),
        low_power=(
            pinned
            & ~sees_traffic
            & ~pl.col("traffic")
            & (
                (power < 0.5 * pl.col("peak_power"))
                | (power < pl.min_horizontal(0.7 * pl.col("peak_power"), 1.35 * pl.col("resting_power")))
                & pl.col("resting_power").is_not_null()
            )
        ).fill_null(False),
    )

    # With power as the only witness, count how flat it is: light kernels draw as little, but unevenly.
    # It is still settling over the first two samples.
    timeline.add(settling=pl.col("low_power") & TENURE.previous(pl.col("low_power")))
    pair = pl.col("settling") & TENURE.previous(pl.col("settling"))
    flat = (power - TENURE.previous(power)).abs() <= pl.max_horizontal(2.5, 0.02 * power)
    timeline.accumulate(TENURE.total, low_pairs=pair.cast(pl.Int64), flat_pairs=(pair & flat).cast(pl.Int64))

    spins = pl.col("spins") | pl.col("low_power")

    # The exporter's counter sees pauses between samples, but takes arithmetic with no traffic for one.
    computes = (pinned & pl.col("no_traffic") & ~spins) | (pl.col("sm_active") > 0.9).fill_null(False)
    counted = pl.when(~computes).then(rate("spinning_seconds").clip(upper_bound=1))
    timeline.add(spin=pl.coalesce(counted, spins.cast(pl.Float64)))


def _add_pauses(timeline: Timeline) -> None:
    working, active, spin = pl.col("working"), pl.col("active"), pl.col("spin")
    restarts = TENURE.starts | pl.col("resumed") | ~pl.col("readable")
    settled_in = active & (time - pl.col("tenure") > _LONGEST_START)
    timeline.accumulate(
        TENURE.latest,
        begun_at=pl.when(working | settled_in).then(time),
        active_at=pl.when(active).then(time),
        spun_at=pl.when(spin > 0).then(time),
        stopped_at=pl.when(restarts | working | TENURE.previous(working)).then(time),
        working_from=pl.when(working & ~TENURE.previous(working).fill_null(False)).then(time),
        quiet_at=pl.when(restarts | active | TENURE.previous(active)).then(time),
    )
    begun = pl.col("begun_at").is_not_null()
    stopped_at = TENURE.previous(pl.col("stopped_at"))
    ends_pause = working & ~restarts & TENURE.previous(begun & ~working)
    # Zeros among short bursts are how point samples see a light job. After steady work they are a pause.
    shortest = pl.max_horizontal(_SHORTEST_PAUSE, 1.5 * pl.col("step"))
    timeline.add(
        was_steady=pl.col("stopped_at") - pl.col("working_from")
        >= pl.max_horizontal(2 * _SHORTEST_PAUSE, 4 * pl.col("step"))
    )
    just_stopped = pl.col("was_steady") & (time - pl.col("stopped_at") < _LONG_LULL)
    long_enough = (time - pl.col("stopped_at") + pl.col("step") >= _SHORTEST_PAUSE) & (
        pl.col("step") <= MINUTE
    )
    lasting = ~active & (time - pl.col("quiet_at") >= pl.max_horizontal(_LONG_LULL, 2 * pl.col("step")))
    timeline.add(
        begun=begun,
        paused=begun & ~working & (spin == 0) & ((just_stopped & long_enough) | lasting).fill_null(False),
        ended_full_stop=ends_pause & TENURE.previous(pl.col("was_steady")) & (time - stopped_at >= shortest),
        burst=active & (~TENURE.previous(active) | (pl.col("load") < 50)),
        ended_pause=pl.when(ends_pause).then(time - stopped_at),
        ended_spin=ends_pause & (TENURE.previous(pl.col("spun_at")) >= stopped_at).fill_null(False),
    )
    timeline.accumulate(
        TENURE.peak,
        longest_pause=pl.col("ended_pause"),
        longest_spin=pl.when("ended_spin").then("ended_pause"),
    )
    since_last = pl.when(~restarts).then("observed")
    timeline.accumulate(
        TENURE.total, spun_for=(spin * since_last).cast(pl.Int64), worked_for=working * since_last
    )
    timeline.accumulate(TENURE.latest, spun_before=pl.when(working).then("spun_for"))
