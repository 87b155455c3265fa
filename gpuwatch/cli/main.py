"""The `gpuwatch` command."""

import sys
from importlib import import_module

import typer

from gpuwatch.model.errors import UserError

# Each is a module beside this one, with a function named `command` and perhaps its own `Command` parser.
COMMANDS = ("run", "demo", "analyze", "status", "exporter", "analyzer", "doctor")


def build(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def describe() -> None:
        """Find the GPUs that are not doing useful work, why, and what it costs."""

    for name in names:
        module = import_module(f"gpuwatch.cli.{name}")
        app.command(name, cls=getattr(module, "Command", None))(module.command)
    return app


def main() -> None:
    # Loading only the command that was asked for keeps the exporter small.
    asked = tuple(name for name in COMMANDS if [name] == sys.argv[1:2])
    try:
        build(asked or COMMANDS)(prog_name="gpuwatch")
    except UserError as error:
        sys.exit(f"gpuwatch: {error}")
