"""Runs the engine over a recording, as a live analyzer would have run."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl

from gpuwatch.analysis.anomaly import AnomalyWatch
from gpuwatch.analysis.coverage import gaps
from gpuwatch.analysis.detectors import Detectors
from gpuwatch.analysis.engine import EngineState, flush, step
from gpuwatch.ingest.recording import Recording
from gpuwatch.model.finding import Finding, Gpu
from gpuwatch.report.audit import Audit

# The anomaly model sees most recordings whole, and longer ones in parts, which bounds its memory.
_GPU_MINUTES_A_PART = 5_000_000
_CAUSES_OF_ODD_READINGS = ("thermal", "clock", "power", "off_bus")


def run_audit(recording: Recording, detectors: Detectors, *, charts: bool = False) -> Audit:
    audit, watch, state = Audit(charts=charts), AnomalyWatch(detectors.anomaly), EngineState()

    def with_anomalies(findings: list[Finding]) -> list[Finding]:
        return [*findings, *watch.evaluate(explained([*audit.findings.values(), *findings], state.gpus))]

    waiting = 0
    for telemetry, until in recording:
        state, outcome = step(state, telemetry, until, detectors)
        watch.add(outcome.minutes, state.gpus)
        waiting += len(outcome.minutes)
        if waiting >= _GPU_MINUTES_A_PART:
            outcome, waiting = replace(outcome, findings=with_anomalies(outcome.findings)), 0
        audit.add(outcome, state.gpus)
    outcome = flush(state, detectors)
    watch.add(outcome.minutes, state.gpus)
    audit.add(replace(outcome, findings=with_anomalies(outcome.findings)), state.gpus)

    audit.notes += recording.notes
    if recording.has_samples:
        span = recording.end - recording.start
        audit.notes += gaps(recording.signals, span, recording.has_allocations, detectors)
    return audit


def explained(findings: Iterable[Finding], gpus: pl.DataFrame) -> set[str]:
    """The keys of the GPUs whose odd readings a rule already accounts for."""
    blamed = {gpu for finding in findings if finding.cause in _CAUSES_OF_ODD_READINGS for gpu in finding.gpus}
    return {key for key, *gpu in gpus.select("gpu", "node", "index", "uuid").rows() if Gpu(*gpu) in blamed}
