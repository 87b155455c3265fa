"""Gathers what the engine says about a recording."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import polars as pl

from gpuwatch.analysis.crews import INFERRED_PREFIX
from gpuwatch.analysis.engine import Outcome
from gpuwatch.model.finding import Finding
from gpuwatch.model.states import State
from gpuwatch.model.telemetry import GPUS
from gpuwatch.model.time import HOUR, MINUTE
from gpuwatch.report.timeline import CHARTED, Overview, Scenes, spread
from gpuwatch.report.wording import HOURS_LOST, LOST, SEVERITIES


class Audit:
    def __init__(self, *, charts: bool = True) -> None:
        """Without `charts`, nothing is kept that only the HTML page needs."""
        self.findings: dict[str, Finding] = {}
        self.notes: list[str] = []
        self.gpus = GPUS.to_frame()
        self.span: tuple[int, int] | None = None
        self.states, self.signals, self.scenes = Overview("state"), Overview(), Scenes()
        self._charts = charts
        self._time_by_job: dict[str | None, Counter[State]] = defaultdict(Counter)

    def add(self, outcome: Outcome, gpus: pl.DataFrame) -> None:
        self.gpus = gpus
        self.findings.update((finding.id, finding) for finding in outcome.findings)
        if not outcome.accounts.is_empty():
            self._add_accounts(outcome.accounts)
        if self._charts:
            self._add_minutes(outcome.minutes)
            self.scenes.add(outcome.minutes, outcome.findings, gpus)

    def _add_accounts(self, accounts: pl.DataFrame) -> None:
        ends = pl.col("time") + pl.col("duration").clip(MINUTE)
        start, end = accounts.select(start=pl.min("time"), end=ends.max()).row(0)
        self.span = (min(start, self.span[0]), max(end, self.span[1])) if self.span else (start, end)
        for job, state, duration in accounts.group_by("job", "state").agg(pl.sum("duration")).rows():
            self._time_by_job[job][State(state)] += duration
        if self._charts:
            self.states.cover(start, end, self.gpus.height)
            self.states.add(spread(accounts, self.states.width), pl.sum("duration"))

    def _add_minutes(self, minutes: pl.DataFrame) -> None:
        if not minutes.is_empty():
            start, end = minutes.select(start=pl.min("time"), end=pl.max("time") + MINUTE).row(0)
            charted = pl.col(CHARTED)
            self.signals.cover(start, end, self.gpus.height)
            self.signals.add(minutes, charted.sum(), charted.count().name.suffix(" count"))

    def gpu_hours(self) -> dict[State, float]:
        return _hours(self._time_by_job.values())

    def costliest_jobs(self, count: int) -> list[tuple[str, dict[State, float]]]:
        """The named jobs that lost the most GPU-hours, and their hours. A loss under 1% is left out."""
        lost: Counter[str] = Counter()
        for job in sorted(job for job in self._time_by_job if job and not job.startswith(INFERRED_PREFIX)):
            times = self._time_by_job[job]
            if (loss := sum(times[state] for state in LOST)) > times.total() / 100:
                lost[job] = loss
        return [(job, _hours([self._time_by_job[job]])) for job, _ in lost.most_common(count)]

    def end_of(self, finding: Finding) -> int:
        return finding.resolved_at or max(finding.detected_at, self.span[1] if self.span else 0)

    def worst_first(self) -> list[Finding]:
        def rank(finding: Finding) -> tuple[int, float, int, str]:
            lost = finding.evidence.get(HOURS_LOST, 0)
            return SEVERITIES.index(finding.severity), -lost, finding.since, finding.id

        return sorted(self.findings.values(), key=rank)

    def to_json(self) -> dict[str, Any]:
        findings = sorted(self.findings.values(), key=lambda finding: (finding.detected_at, finding.id))
        return {
            "findings": [finding.to_json() for finding in findings],
            "gpu_hours": {state.value: round(hours, 4) for state, hours in self.gpu_hours().items()},
            "notes": self.notes,
        }


def _hours(jobs: Iterable[Counter[State]]) -> dict[State, float]:
    total: Counter[State] = Counter()
    for times in jobs:
        total.update(times)
    return {state: total[state] / HOUR for state in State}
