from pathlib import Path
from typing import Annotated

import typer

from gpuwatch.cli.server_options import DEFAULT_LISTEN, ConfigFile, Listen


def command(
    listen: Listen = DEFAULT_LISTEN,
    config_file: ConfigFile = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to make the demo's temporary folder.")
    ] = None,
) -> None:
    """Watch a simulated fleet. It needs no GPU, runs no playbook for real, and keeps nothing."""
    from gpuwatch.config import load
    from gpuwatch.server.access import decide_access
    from gpuwatch.server.demo import demo_intake, rehearsal
    from gpuwatch.server.listener import listen_on
    from gpuwatch.server.process import serve
    from gpuwatch.server.state_dir import scratch_in

    config, listener = rehearsal(load(config_file)), listen_on(listen)
    access = decide_access(listener.on_loopback, config)
    with scratch_in(state_dir) as scratch:
        typer.echo(f"This is a simulated fleet, not real GPUs. Open {listener.url}, and stop with Ctrl-C.")
        serve(listener, access, config, Path(scratch), demo_intake(), simulated=True)
