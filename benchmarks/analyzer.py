"""The live side's figures in docs/analyzer.md. From the repository's root: python -m benchmarks.analyzer"""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from gpuwatch.analysis.detectors import Detectors
from gpuwatch.analysis.engine import EngineState, step
from gpuwatch.ingest.live import ReorderBuffer
from gpuwatch.model.time import MINUTE, SECOND
from gpuwatch.server.analyzer import TICK
from gpuwatch.sim.fleet import Fleet
from gpuwatch.sim.job import Job
from gpuwatch.sim.workloads import DDP
from tests.support.fake_nvml import FakeNvml
from tests.support.node import Host, eventually
from tests.support.processes import Server, run_gpuwatch


def seconds_for(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def show(name: str, seconds: list[float]) -> None:
    print(f"{name:<44} median {median(seconds):.2f} s, worst {max(seconds):.2f} s of {len(seconds)}")


def demo_and_status(folder: Path) -> None:
    waits = []
    for _ in range(3):
        began = time.perf_counter()
        with Server(folder, "demo") as demo:
            assert {finding["kind"] for finding in demo.findings()} >= {"fault", "idle", "imbalance"}
            waits.append(time.perf_counter() - began)
            eventually(lambda: demo.metric("gpuwatch_findings", kind="anomaly"))  # the demo is then at rest
            statuses = [
                seconds_for(lambda: run_gpuwatch(folder, "status", "--url", demo.url)) for _ in range(9)
            ]
    show("demo, from start to its findings", waits)
    show("status", statuses)


def one_machine(folder: Path) -> None:
    nvml, host = FakeNvml(folder / "nvml", gpus=8), Host(folder / "host")
    with Server(folder, "run", env=nvml.env | {"GPUWATCH_KMSG": str(host.kmsg)}) as run:
        eventually(lambda: run.metric("gpuwatch_gpus_reporting") == 8)
        analyzer = psutil.Process(run.process.pid)
        load, memory = analyzer.cpu_percent(120), analyzer.memory_info().rss
        print(f"the analyzer of `run`, with 8 GPUs: {load:.1f}% of a core, {memory / 1e6:.0f} MB")

        def raise_fault(index: int) -> None:
            nvml.xid(index, 79)
            eventually(lambda: any(gpu["index"] == index for each in run.findings() for gpu in each["gpus"]))

        waits = []
        for index in range(8):
            time.sleep(1.3)  # so that each lands elsewhere in the tick
            waits.append(seconds_for(lambda index=index: raise_fault(index)))
    show("an Xid, from NVML to a finding on the API", waits)


def ticks(size: int) -> None:
    """The reorder buffer and the engine, without HTTP or decoding."""
    jobs = [Job(f"job{first}", range(first, first + 64), DDP) for first in range(0, size, 64)]
    fleet, tick = Fleet(jobs, size=size, step=15 * SECOND), round(TICK * SECOND)
    buffer, state, detectors, costs = ReorderBuffer(fleet.start), EngineState(), Detectors(), []
    for now in range(fleet.start + tick, fleet.start + 3 * MINUTE, tick):
        telemetry, began = fleet.telemetry(now - tick, now), time.perf_counter()
        buffer.add(telemetry, 0, now)
        state, _ = step(state, buffer.release(now - 10 * SECOND), buffer.until, detectors)
        costs.append(time.perf_counter() - began)
    show(f"a tick with {size:,} GPUs", costs)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        demo_and_status(Path(scratch))
        one_machine(Path(scratch))
    for size in (64, 4096):
        ticks(size)
