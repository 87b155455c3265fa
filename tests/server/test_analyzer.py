"""The live loop, on a clock that the test moves."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest

from gpuwatch.config import Config
from gpuwatch.control.controller import Controller
from gpuwatch.control.ledger import Ledger
from gpuwatch.model.finding import Kind
from gpuwatch.model.states import State
from gpuwatch.model.telemetry import Telemetry
from gpuwatch.model.time import MINUTE, SECOND
from gpuwatch.notify import outbox
from gpuwatch.notify.notifier import Notifier
from gpuwatch.server import analyzer as analyzer_module
from gpuwatch.server import clock
from gpuwatch.server.analyzer import Analyzer
from gpuwatch.server.board import RESOLVED_KEPT, Board
from gpuwatch.server.intake import Intake
from gpuwatch.sim.fleet import Fleet
from gpuwatch.sim.job import Job
from gpuwatch.sim.workloads import DDP
from tests.support.findings import a_finding
from tests.support.http_stub import HttpStub
from tests.support.otlp_json import xid_record

FLEET = Fleet([Job("train", range(8), DDP)], step=10 * SECOND)


class Source:
    lag = 0

    def __init__(self):
        self.dropped, self.silent, self.sent_until = Counter(), False, FLEET.start

    async def poll(self, now):
        start, self.sent_until = self.sent_until, now
        return Telemetry() if self.silent or start == now else FLEET.telemetry(start, now)

    async def close(self):
        pass


class Site:
    def __init__(self, ledger, webhook):
        self.now, self.webhook, self._ledger = FLEET.start, webhook, ledger
        self.sources = [Source(), Source()]

    def play(self, story):
        config = Config(receivers=[{"name": "chat", "url": self.webhook.url}])
        intake = Intake(2 * MINUTE, self.sources, interval=20)
        controller = Controller(config, self._ledger, clock.now)
        self.analyzer = Analyzer(config.detectors, intake, Notifier(config.receivers), controller)
        self.board = self.analyzer.board

        async def run():
            tasks = [
                asyncio.create_task(each.run()) for each in (self.analyzer, *self.analyzer.notifier.outboxes)
            ]
            await self.until(lambda: self.board.ticked_at)
            await story()
            await self.analyzer.notifier.outboxes[0].flush(120)
            assert not any(task.done() for task in tasks)

        asyncio.run(run())

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.01)

    async def advance(self, minutes):
        for _ in range(minutes):
            self.now += MINUTE
            await self.until(lambda: all(source.sent_until == self.now for source in self.sources))
            await self.tick()

    async def tick(self):
        self.analyzer.intake.urgent.set()
        await self.until(lambda: self.board.ticked_at == self.now)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(analyzer_module, "TICK", 3600)
    monkeypatch.setattr(analyzer_module, "SHORTEST_TICK", 0)
    monkeypatch.setattr(outbox, "PAUSE", 0)
    with closing(Ledger(tmp_path / "ledger.db")) as ledger, HttpStub() as webhook:
        site = Site(ledger, webhook)
        monkeypatch.setattr(clock, "now", lambda: site.now)
        yield site


def test_silence_becomes_blindness_which_is_announced_and_resolves(site):
    async def story():
        await site.advance(3)
        assert site.board.gpus_reporting == 8
        for source in site.sources:
            source.silent = True
        await site.advance(6)
        assert [finding.kind for finding in site.board.open.values()] == [Kind.BLIND]
        assert site.board.gpus_reporting == 0
        site.sources[1].silent = False
        await site.advance(4)
        assert not site.board.open

    site.play(story)
    assert [text.split(" (")[0] for text in site.webhook.texts()] == ["WARNING: blind", "RESOLVED: blind"]


def test_two_sources_for_a_gpu_do_not_double_its_time(site):
    site.play(lambda: site.advance(12))
    assert site.board.time_in[State.PRODUCTIVE] > 0
    assert site.board.time_in.total() <= 8 * 10 * MINUTE
    assert site.analyzer.intake.dropped()["second_source"] == 8 * 60


def test_a_failed_tick_does_not_end_the_watch(site, monkeypatch, caplog):
    async def story():
        with monkeypatch.context() as broken:
            broken.setattr(analyzer_module, "step", None)
            site.analyzer.intake.urgent.set()
            await site.until(lambda: "a tick failed" in caplog.text)
        site.analyzer.intake.otlp.add_logs(xid_record("n1", 79), "application/json")
        await site.advance(1)

    site.play(story)
    assert [finding.cause for finding in site.board.open.values()] == ["off_bus"]


def test_a_poll_that_outlasts_the_reorder_delay_loses_nothing(site):
    async def story():
        await site.advance(3)
        arrived = asyncio.Event()

        async def slow_poll(now, poll=site.sources[0].poll):
            await arrived.wait()
            return await poll(now)

        site.sources[0].poll = slow_poll
        await asyncio.sleep(0.1)
        site.now += 2 * MINUTE + 30 * SECOND
        await site.tick()
        arrived.set()
        await site.advance(1)

    site.play(story)
    assert site.analyzer.intake.dropped()["late"] == 0


def test_only_the_latest_resolved_findings_are_kept():
    board = Board()
    board.post(a_finding(id=str(number), resolved_at=number) for number in range(RESOLVED_KEPT + 5))
    assert [finding.resolved_at for finding in board.resolved] == list(range(RESOLVED_KEPT + 4, 4, -1))
