"""Gathers what the sources send between ticks."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from gpuwatch.ingest.live import ReorderBuffer
from gpuwatch.ingest.otlp import OtlpDecoder
from gpuwatch.ingest.watermark import Watermark
from gpuwatch.model.telemetry import Telemetry
from gpuwatch.model.time import SECOND
from gpuwatch.server import clock

log = logging.getLogger(__name__)

_OTLP = 0  # our own exporter knows the most, so it is the first source


class Polled(Protocol):
    @property
    def lag(self) -> int:
        """How far behind the clock its samples may be."""

    @property
    def dropped(self) -> Counter[str]: ...

    async def poll(self, now: int) -> Telemetry: ...

    async def close(self) -> None: ...


class Intake:
    """`polled` is in order of preference. `history` is an instant and the telemetry since then."""

    def __init__(
        self,
        reorder: int,
        polled: Sequence[Polled] = (),
        interval: int = SECOND,
        history: tuple[int, Telemetry] | None = None,
    ) -> None:
        self.otlp = OtlpDecoder()
        self.urgent = asyncio.Event()
        self._reorder = reorder
        self._polled = polled
        self._interval = interval
        self._watermark = Watermark()
        self._unfinished_polls: dict[int, int] = {}
        self._inbox = [(history[1], _OTLP + 1)] if history else []
        self.buffer = ReorderBuffer(history[0] if history else clock.now() - self.lag)

    @property
    def lag(self) -> int:
        return self._reorder + max((source.lag for source in self._polled), default=0)

    def dropped(self) -> Counter[str]:
        counts = self.buffer.dropped.copy()
        for source in self._polled:
            counts.update(dict(source.dropped))  # a copy, since a thread may be adding to it
        return counts

    async def wait(self, seconds: float) -> None:
        """Until the next tick, or until an event arrives."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.urgent.wait()
        self.urgent.clear()

    async def take(self) -> Telemetry:
        """What is due. `buffer.until` follows the clock, not the data, so that silence is noticed."""
        inbox, self._inbox = self._inbox, []
        return await asyncio.to_thread(self._order, inbox, list(self._unfinished_polls.values()), clock.now())

    async def poll_forever(self) -> None:
        await asyncio.gather(*(self._poll(*pair) for pair in enumerate(self._polled, start=_OTLP + 1)))

    def _order(self, inbox: list[tuple[Telemetry, int]], polls: list[int], now: int) -> Telemetry:
        pushed = self.otlp.drain()
        self._watermark.note_pushed(pushed)
        for telemetry, number in [*inbox, (pushed, _OTLP)]:
            self.buffer.add(telemetry, number, now)
        return self.buffer.release(self._watermark.complete_until(now - self.lag, polls))

    async def _poll(self, number: int, source: Polled) -> None:
        try:
            while True:
                began = clock.now()
                self._unfinished_polls[number] = began - source.lag
                try:
                    telemetry = await source.poll(began)
                except Exception:
                    log.exception("a poll failed")
                    telemetry = Telemetry()
                self._inbox.append((telemetry, number))
                del self._unfinished_polls[number]
                if telemetry.events.height:
                    self.urgent.set()
                await asyncio.sleep(min(began + self._interval - clock.now(), self._interval) / SECOND)
        finally:
            await source.close()
