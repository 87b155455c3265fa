"""Scrapes dcgm-exporters, or our own, for the live analyzer."""

import asyncio
import logging
from pathlib import Path

import aiohttp
import polars as pl

from gpuwatch.ingest.assembly import Assembler
from gpuwatch.ingest.download import TooLarge, read_body
from gpuwatch.ingest.formats import exposition
from gpuwatch.ingest.intake import Intake
from gpuwatch.ingest.polled import assemble_poll
from gpuwatch.ingest.readings import Readings, normalise
from gpuwatch.ingest.targets import TargetFile
from gpuwatch.model.telemetry import Telemetry
from gpuwatch.model.time import SECOND

log = logging.getLogger(__name__)

MAX_PAGE = 2**23
_LONGEST_WAIT = 10 * SECOND
# Few enough for the usual limit of 1,024 open files.
_CONNECTIONS = 512
_PAGES_A_CALL = 256


class Scraper:
    def __init__(self, scrape_file: Path, interval: int) -> None:
        self._file = TargetFile(scrape_file)
        self._intake, self._assembler = Intake(), Assembler()
        self._session: aiohttp.ClientSession | None = None
        self._failing: set[str] = set()
        self.lag = min(interval, _LONGEST_WAIT)
        self.dropped = self._intake.dropped

    async def poll(self, now: int) -> Telemetry:
        """Every sample is stamped `now`, so a node's wrong clock does no harm."""
        self._session = session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self.lag / SECOND, sock_connect=self.lag / SECOND / 3),
        )
        targets = await asyncio.to_thread(self._file.targets)
        self._failing &= targets.keys()
        # Targets that are known to hang go last, so that they cannot use up the connections.
        urls = sorted(targets, key=self._failing.__contains__)
        bodies = await asyncio.gather(*(self._fetch(session, url) for url in urls))
        pages = pl.DataFrame(
            [(url, targets[url], body) for url, body in zip(urls, bodies, strict=True) if body is not None],
            dict.fromkeys(("url", "scraped", "line"), pl.String),
            orient="row",
        )
        return await asyncio.to_thread(self._assemble, pages, now)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _fetch(self, session: aiohttp.ClientSession, url: str) -> str | None:
        try:
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return (await read_body(response, MAX_PAGE)).decode(errors="replace")
                self._fail(url, f"HTTP {response.status}")
        except (aiohttp.ClientError, TimeoutError, TooLarge, ValueError) as error:
            self._fail(url, str(error) or "no answer in time")
        return None

    def _assemble(self, pages: pl.DataFrame, now: int) -> Telemetry:
        readings = [self._read(some, now) for some in pages.iter_slices(_PAGES_A_CALL)]
        return assemble_poll(self._assembler, readings)

    def _read(self, pages: pl.DataFrame, now: int) -> Readings:
        table = exposition.parse(pages.with_columns(pl.col("line").str.split("\n")).explode("line"))
        # With no value to read as text, and a GPU label always there, no page can make the others fail.
        table = table.with_columns(
            pl.col("value").cast(pl.Float64, strict=False),
            gpu=pl.coalesce(pl.col("^gpu$"), pl.lit(None, pl.String)),
            time=pl.lit(now, pl.Datetime("ms", "UTC")),
            instance="scraped",
        )
        answered = set(table.drop_nulls("value")["url"].unique())
        for url in pages["url"]:
            if url not in answered:
                self._fail(url, "it has no GPU metrics")
            elif url in self._failing:
                self._failing.remove(url)
                log.info("Scraping %s again", url)
        return normalise(table, "scrape", self._intake)

    def _fail(self, url: str, reason: str) -> None:
        self._intake.drop("failed scrapes", 1)
        if url not in self._failing:
            self._failing.add(url)
            log.warning("Cannot scrape %s: %s", url, reason)
