from pathlib import Path
from typing import Annotated

import typer

from gpuwatch.cli import prometheus_options
from gpuwatch.cli.server_options import DEFAULT_LISTEN, ConfigFile, Listen, StateDir
from gpuwatch.model.time import SECOND


def command(
    listen: Listen = DEFAULT_LISTEN,
    config_file: ConfigFile = None,
    state_dir: StateDir = None,
    scrape_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Scrape the targets in this Prometheus file_sd file."
        ),
    ] = None,
    interval: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0.1, max=600, help="Between scrapes or Prometheus queries."),
    ] = 15,
    reorder: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, max=600, help="How late a sample may arrive.")
    ] = 10,
    url: prometheus_options.Url = None,
    match: prometheus_options.Match = None,
    token_file: prometheus_options.TokenFile = None,
    user: prometheus_options.User = None,
    tenant: prometheus_options.Tenant = None,
) -> None:
    """Watch a fleet: take OTLP from exporters, scrape them, or follow a Prometheus."""
    from gpuwatch.config import load
    from gpuwatch.ingest.follow import Follower
    from gpuwatch.ingest.scrape import Scraper
    from gpuwatch.server.access import decide_access
    from gpuwatch.server.intake import Intake, Polled
    from gpuwatch.server.listener import listen_on
    from gpuwatch.server.process import serve

    config, every = load(config_file), round(interval * SECOND)
    polled: list[Polled] = [Scraper(scrape_file, every)] if scrape_file else []
    if prometheus := prometheus_options.connect(url, match, token_file, user, tenant):
        polled.append(Follower(prometheus, every))
    listener = listen_on(listen)
    access = decide_access(listener.on_loopback, config)
    serve(listener, access, config, state_dir, Intake(round(reorder * SECOND), polled, every))
