import math

import polars as pl

from gpuwatch.analysis.context import across_job
from gpuwatch.analysis.detectors.base import Facts, MinuteDetector, Symptom, Words, first_of
from gpuwatch.model.finding import Kind
from gpuwatch.model.settings import Duration
from gpuwatch.model.states import State
from gpuwatch.model.time import MINUTE, SECOND

WRITING = 1  # MB a second: a checkpoint, not a log
_COINCIDENCE = 0.001
_TRANSFERRING = 100  # MB a second
_CORES_PER_WAITING_RANK = 2.5  # NCCL's own threads spin on one or two


class Hang(MinuteDetector):
    """No GPU of the job works, and some spin: 100% busy, with no memory traffic, at little over idle power.

    A blocking checkpoint looks exactly the same, so the job gets half as long again as its longest
    pause so far, and longer while its host computes or its network is busy. A job that writes is not hung.
    Light kernels draw as little power, but move memory. A dead GPU stops its peers too, and is a fault.
    """

    kind = Kind.HANG
    state = State.HUNG
    costs_whole_job = True

    after: Duration = 150 * SECOND
    clear_after: Duration = 0
    busy_host_after: Duration = 10 * MINUTE
    """The wait while the job's CPUs or its node's network are busy."""
    longest_wait: Duration = 30 * MINUTE
    """The most that a job's own pauses can lengthen the wait to."""

    def symptom(self) -> Symptom:
        spins = pl.col("spinning") > 0
        stuck = (
            pl.col("judged")
            & ~pl.col("shared")
            & ~pl.col("job_blank")
            & (pl.col("job_working") == 0)
            & (pl.col("job_spinning") > 0)
            & ~across_job((pl.col("written_mb_per_s") > WRITING).any())
            # A lone GPU may be a rank of a larger job, if it has a label and used to do real work.
            & ((pl.col("ranks") > 1) | (~pl.col("inferred") & (pl.col("worked_for") > 0)))
        )
        stopped = pl.col("member") & ~spins
        longest_pause = across_job(pl.col("longest_spin").max())
        # Samples of a job that often pauses can fall in one pause after another by chance.
        step, spun = pl.col("step"), pl.col("spun_before").fill_null(0)
        pause_share = across_job(((spun + step / 2) / (spun + pl.col("worked_for") + step)).max())
        beyond_chance = step * math.log(_COINCIDENCE) / pause_share.log()
        computing = pl.col("cpu_cores") > _CORES_PER_WAITING_RANK * pl.min_horizontal("ranks", "node_size")
        busy_host = across_job((computing | (pl.col("network_mb_per_s") > _TRANSFERRING)).any())
        return Symptom(
            cause=first_of(rank_stopped=stuck & stopped, unknown=stuck & spins & ~across_job(stopped.any())),
            after=pl.max_horizontal(
                self.after,
                pl.max_horizontal(1.5 * longest_pause, beyond_chance).clip(upper_bound=self.longest_wait),
                pl.when(busy_host).then(self.busy_host_after),
            ),
            onset=across_job(pl.col("stopped_at").max()),
            evidence={
                "job_gpus": pl.col("ranks"),
                "waiting_gpus": across_job(spins.sum()),
                "waiting_power_w": across_job(pl.when(spins).then("power").mean()),
                "utilization_percent": pl.col("utilization"),
                "longest_earlier_pause_s": longest_pause / SECOND,
            },
        )

    def explain(self, facts: Facts) -> Words:
        at_power = facts.say(" at {waiting_power_w:.0f} W")
        if facts.cause == "rank_stopped":
            return Words(
                f"{facts.where} stopped, and the rest of {facts.whose} waits for {facts.verb('it', 'them')}, "
                f"reading 100% busy{at_power}.",
                "See where the stopped rank is stuck (`py-spy dump --pid`): usually an exception, a data "
                "loader or a file system. Then restart the job from its last checkpoint.",
            )
        return Words(
            f"{facts.where} of {facts.whose} {facts.verb('reads', 'read')} 100% busy{at_power} with no work "
            "done. No rank stands out.",
            "Suspect mismatched collectives or the network. Dump the ranks' stacks or NCCL's flight "
            "recorder, then restart the job from its last checkpoint.",
        )
