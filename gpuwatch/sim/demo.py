"""The fleet that `gpuwatch demo` shows."""

from gpuwatch.model.time import HOUR, MINUTE, SECOND
from gpuwatch.sim.behaviours import Checkpoint, DataParallel, Hang, Idle, Unused
from gpuwatch.sim.faults import OffBus, Overheating, PoorCooling
from gpuwatch.sim.fleet import Fleet
from gpuwatch.sim.job import Job
from gpuwatch.sim.sensors import FULL
from gpuwatch.sim.workloads import DDP, INFERENCE, PIPELINE, POWER_CAPPED

_HISTORY = 2 * HOUR


def demo_fleet(now: int) -> Fleet:
    """Most jobs are well. Several troubles are open at `now`, and a job hangs a minute later."""
    checkpoints = Checkpoint(30 * MINUTE, every=30 * MINUTE, lasts=40 * SECOND)
    jobs = [
        Job("llama-70b-pretrain", range(24), PIPELINE, [checkpoints], loading=5 * MINUTE, memory=0.9),
        Job("sdxl-finetune", range(24, 32), DDP, [Overheating(85 * MINUTE, ranks=[5], clock=0.6)]),
        Job("chat-serving", range(32, 38), INFERENCE, memory=0.88),
        Job("jupyter-maria", range(38, 40), DDP, [Idle(35 * MINUTE)], memory=0.3),
        Job("protein-fold-sweep", range(40, 44), POWER_CAPPED, start=10 * MINUTE),
        Job("resnet-baseline", range(44, 48), DDP, [DataParallel(62 * MINUTE)], start=HOUR),
        Job("whisper-distil", range(48, 52), DDP, [OffBus(102 * MINUTE, ranks=[3])], memory=0.55),
        Job("reward-model", range(52, 56), DDP, [Hang(_HISTORY + MINUTE, ranks=[2])], start=5 * MINUTE),
        Job("embedding-backfill", range(56, 60), DDP, [PoorCooling(20 * MINUTE, ranks=[3], factor=1.6)]),
        Job("bert-ablation", range(60, 62), DDP, [Unused(ranks=[1])], start=15 * MINUTE, end=80 * MINUTE),
        Job("vit-eval", range(60, 63), POWER_CAPPED, start=95 * MINUTE, memory=0.4),
    ]
    start = (now - _HISTORY) // MINUTE * MINUTE
    return Fleet(jobs, size=64, step=10 * SECOND, signals=FULL, start=start, prefix="sim-")
