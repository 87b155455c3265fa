"""The exporter that `gpuwatch run` keeps as its child."""

import asyncio
import ctypes
import logging
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

log = logging.getLogger(__name__)

_PUSH_EVERY = 5000
_RESTART_AFTER = 5  # seconds
_PR_SET_PDEATHSIG = 1


async def keep_exporter_running(analyzer_url: str, token: str, state_dir: Path) -> None:
    # Any free port leaves 9400 to dcgm-exporter. `-P` keeps the working directory off the import path.
    argv = [sys.executable, "-P", "-m", "gpuwatch", "exporter", "--address", "127.0.0.1:0"]
    argv += ["--otlp-endpoint", analyzer_url, "-c", str(_PUSH_EVERY), "--state-dir", str(state_dir)]
    # The user's own OpenTelemetry and proxy settings would send our telemetry, and the token, elsewhere.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    environment |= {
        "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization={quote(f'Bearer {token}')}",
        "no_proxy": "*",
    }
    end_with_us = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    while True:
        process = await asyncio.create_subprocess_exec(
            *argv, env=environment, start_new_session=True, preexec_fn=end_with_us
        )
        try:
            code = await process.wait()
        finally:
            await _stop(process)
        log.error("the exporter ended with status %d; starting it again in %d s", code, _RESTART_AFTER)
        await asyncio.sleep(_RESTART_AFTER)


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError, TimeoutError):
        process.terminate()
        await asyncio.wait_for(process.wait(), 5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
