"""The live loop: intake, engine, and then the board, the receivers and the playbooks."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from gpuwatch.analysis.anomaly import AnomalyWatch
from gpuwatch.analysis.detectors import Detectors
from gpuwatch.analysis.engine import EngineState, step
from gpuwatch.audit import explained
from gpuwatch.control.controller import Controller
from gpuwatch.model.finding import Finding
from gpuwatch.notify.notifier import Notifier
from gpuwatch.server import clock
from gpuwatch.server.board import Board
from gpuwatch.server.intake import Intake
from gpuwatch.server.present import at_present

log = logging.getLogger(__name__)

TICK = 2.0  # seconds
SHORTEST_TICK = 0.1  # however many events arrive


@dataclass
class Analyzer:
    detectors: Detectors
    intake: Intake
    notifier: Notifier
    controller: Controller
    simulated: bool = False
    board: Board = field(default_factory=Board)
    _state: EngineState = field(default_factory=EngineState, init=False)
    _minutes: asyncio.Queue[pl.DataFrame] = field(default_factory=asyncio.Queue, init=False)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.intake.poll_forever())
            tasks.create_task(self._tick_forever())
            tasks.create_task(self._watch_for_anomalies())

    async def _tick_forever(self) -> None:
        while True:
            try:
                await self._tick()
            except Exception:
                # The engine is pure, so its state is intact, and one odd batch must not end the watch.
                log.exception("a tick failed, and its telemetry is lost")
            await asyncio.sleep(SHORTEST_TICK)
            await self.intake.wait(TICK - SHORTEST_TICK)

    async def _tick(self) -> None:
        telemetry, buffer = await self.intake.take(), self.intake.buffer
        self._state, outcome = await asyncio.to_thread(
            step, self._state, telemetry, buffer.until, self.detectors
        )
        self._publish(outcome.findings)
        self.board.book(outcome.accounts)
        self.board.gpus_known, self.board.gpus_reporting = self._state.gpus.height, self._state.reporting()
        self.board.ticked_at = clock.now()
        if outcome.minutes.height:
            self._minutes.put_nowait(outcome.minutes)
        present = await asyncio.to_thread(at_present, list(self.board.open.values()), self._state, buffer)
        await self.controller.review(present, buffer.reporting_nodes())

    async def _watch_for_anomalies(self) -> None:
        """Apart from the tick, because fitting a model takes seconds."""
        watch = AnomalyWatch(self.detectors.anomaly)
        while True:
            minutes = await self._minutes.get()
            gpus, open_findings = self._state.gpus, list(self.board.open.values())
            try:
                watch.add(minutes, gpus)
                muted = await asyncio.to_thread(explained, open_findings, gpus)
                self._publish(await asyncio.to_thread(watch.evaluate, muted))
            except Exception:
                log.exception("the search for anomalies failed")

    def _publish(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            if finding.resolved_at is not None:
                log.info("resolved: %s: %s", finding.kind, finding.summary)
            elif finding.id not in self.board.open:
                log.info("%s: %s: %s", finding.severity, finding.kind, finding.summary)
        self.board.post(findings)
        self.notifier.tell(findings)
