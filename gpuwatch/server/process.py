"""Starts an analyzer, and stops it cleanly on SIGINT or SIGTERM."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from pathlib import Path

from aiohttp import web

from gpuwatch.config import Config
from gpuwatch.control.controller import Controller
from gpuwatch.control.ledger import Ledger
from gpuwatch.notify.notifier import Notifier
from gpuwatch.server import clock
from gpuwatch.server.access import Access
from gpuwatch.server.analyzer import Analyzer
from gpuwatch.server.app import build_app
from gpuwatch.server.intake import Intake
from gpuwatch.server.listener import Listener
from gpuwatch.server.logs import log_to_terminal
from gpuwatch.server.state_dir import claim, default_state_dir

log = logging.getLogger(__name__)

GRACE = 3.0  # seconds for commands, messages and requests that are under way at the end

Companion = Callable[[], Coroutine[None, None, None]]


def serve(
    listener: Listener,
    access: Access,
    config: Config,
    state_dir: Path | None,
    intake: Intake,
    companions: Sequence[Companion] = (),
    simulated: bool = False,
) -> None:
    """`companions` run for as long as the analyzer does."""
    folder = state_dir or default_state_dir()
    with claim(folder), closing(Ledger(folder / "ledger.db")) as ledger:
        log_to_terminal(simulated)
        notifier, controller = Notifier(config.receivers, simulated), Controller(config, ledger, clock.now)
        analyzer = Analyzer(config.detectors, intake, notifier, controller, simulated)
        asyncio.run(_run_until_signalled(analyzer, listener, access, companions))


async def _run_until_signalled(
    analyzer: Analyzer, listener: Listener, access: Access, companions: Sequence[Companion]
) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    runner = web.AppRunner(build_app(analyzer, access), access_log=None, shutdown_timeout=GRACE)
    await runner.setup()
    await web.SockSite(runner, listener.socket, backlog=1024).start()
    log.info("the page is at %s", listener.url)

    async with asyncio.TaskGroup() as tasks:
        outboxes = analyzer.notifier.outboxes
        senders = [tasks.create_task(outbox.run()) for outbox in outboxes]
        workers = [tasks.create_task(work()) for work in (analyzer.run, *companions)]
        await signalled.wait()
        for task in workers:
            task.cancel()
        await asyncio.wait(workers)
        await runner.cleanup()
        await asyncio.gather(analyzer.controller.close(GRACE), *(outbox.flush(GRACE) for outbox in outboxes))
        for task in senders:
            task.cancel()
