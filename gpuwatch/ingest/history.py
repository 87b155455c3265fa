"""Pages through a Prometheus's history."""

import asyncio
from collections.abc import Iterator

import polars as pl

from gpuwatch.ingest.download import TooLarge
from gpuwatch.ingest.intake import Intake
from gpuwatch.ingest.prometheus import Prometheus, Unavailable
from gpuwatch.model.errors import UserError
from gpuwatch.model.time import DAY, MINUTE, SECOND, format_instant

_POINTS_A_PAGE = 2_000_000
_FIRST_PAGE, _SHORTEST_PAGE, _LONGEST_PAGE = 5 * MINUTE, 5 * SECOND, DAY
_TIMEOUT = 3 * MINUTE
_RETRY_WAITS = (0.5, 2)


def pages(
    prometheus: Prometheus, start: int, end: int, intake: Intake
) -> Iterator[tuple[int, list[pl.DataFrame]]]:
    """The time that each page covers, and its tables. Newest first, since that shows the fleet's size."""
    length, ceiling = _FIRST_PAGE, _LONGEST_PAGE
    asked, found = f"from {format_instant(start)} to {format_instant(end)}", False
    with asyncio.Runner() as runner:
        try:
            while end > start:
                length = min(length, end - start)
                try:
                    tables = runner.run(_page(prometheus, end - length, end, intake))
                except TooLarge as error:
                    if length <= _SHORTEST_PAGE:
                        raise UserError(
                            f"{prometheus.name} cannot give even a few seconds of samples: {error}; "
                            "ask for fewer GPUs with --match"
                        ) from error
                    length = ceiling = max(length // 2, _SHORTEST_PAGE)
                    continue
                yield length, tables
                end, found = end - length, found or bool(tables)
                fitting = length * _POINTS_A_PAGE // max(sum(map(len, tables)), 1)
                length = max(min(fitting, 4 * length, ceiling), _SHORTEST_PAGE)
        finally:
            runner.run(prometheus.close())
    if not found:
        raise UserError(f"{prometheus.name} has no GPU metrics {asked}; check --last, --until and --match")


async def _page(prometheus: Prometheus, start: int, end: int, intake: Intake) -> list[pl.DataFrame]:
    for wait in _RETRY_WAITS:
        try:
            return list(await prometheus.samples(start, end, _TIMEOUT, intake))
        except Unavailable:
            await asyncio.sleep(wait)
    return list(await prometheus.samples(start, end, _TIMEOUT, intake))
