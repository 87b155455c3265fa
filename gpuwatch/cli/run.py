import secrets
from functools import partial

from gpuwatch.cli.server_options import DEFAULT_LISTEN, ConfigFile, Listen, StateDir
from gpuwatch.model.errors import UserError
from gpuwatch.model.time import SECOND


def command(
    listen: Listen = DEFAULT_LISTEN, config_file: ConfigFile = None, state_dir: StateDir = None
) -> None:
    """Watch this machine's GPUs: exporter, analyzer and page together. No config is needed."""
    from gpuwatch.config import load
    from gpuwatch.exporter import driver_problem
    from gpuwatch.server.access import decide_access
    from gpuwatch.server.intake import Intake
    from gpuwatch.server.listener import listen_on
    from gpuwatch.server.local_exporter import keep_exporter_running
    from gpuwatch.server.process import serve
    from gpuwatch.server.state_dir import default_state_dir

    config, listener = load(config_file), listen_on(listen)
    access = decide_access(listener.on_loopback, config, own_token=secrets.token_hex(24))
    if problem := driver_problem():
        raise UserError(f"{problem}\nTo see gpuwatch at work without a GPU, try `gpuwatch demo`.")
    assert access.token
    folder = state_dir or default_state_dir()
    exporter = partial(keep_exporter_running, listener.url, access.token, folder / "exporter")
    serve(listener, access, config, folder, Intake(reorder=5 * SECOND), [exporter])
