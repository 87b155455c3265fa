"""The options that `run`, `demo` and `analyzer` share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_LISTEN = "127.0.0.1:9401"

Listen = Annotated[
    str,
    typer.Option(
        metavar="HOST:PORT", help="Where to serve the page and the API. Off loopback, set GPUWATCH_TOKEN."
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", readable=False, help="Detectors, receivers and playbooks."),
]
StateDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where the ledger is kept.", show_default="~/.local/state/gpuwatch"),
]
