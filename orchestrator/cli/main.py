"""The `twinpool` command.

Each subcommand imports its heavy code inside its function, which keeps `--help` quick.
"""

import os
import sys
from typing import Annotated

import typer

from orchestrator.cli.bench import bench
from orchestrator.cli.clients.commands import chat, drain, status
from orchestrator.cli.flags import HintingCommand
from orchestrator.cli.plan import plan
from orchestrator.cli.route import route
from orchestrator.cli.serve import serve
from orchestrator.cli.worker import worker
from wire_protocol.errors import StartupError

app = typer.Typer(
    help="Serve an LLM from a prefill pool and a decode pool.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _server in (serve, worker, route):
    app.command(cls=HintingCommand)(_server)
for _tool in (bench, plan, status, drain, chat):
    app.command()(_tool)


def _show_version(asked: bool) -> None:
    if asked:
        from orchestrator.version import version

        print("twinpool", version())
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    exit_code = 0
    try:
        app(prog_name="twinpool")
    except StartupError as error:
        print("twinpool:", *str(error).splitlines(), file=sys.stderr)
        exit_code = 1
    except SystemExit as ending:
        exit_code = int(ending.code or 0)
    # A normal exit would wait for the threads of an interrupted download.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)
