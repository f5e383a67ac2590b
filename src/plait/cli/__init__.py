"""The `plait` command. It parses arguments and prints results, and leaves the work to the layers below."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from plait.cli.checks import bench, demo, plan, report, verify
from plait.cli.history import peek, state, trace
from plait.cli.storage import cache, index, inspect, prepare
from plait.cli.terminal import complain, say
from plait.errors import PlaitError
from plait.redact import message_line

COMMANDS = demo, inspect, plan, peek, trace, verify, bench, report, state, index, prepare, cache


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):  # a usage error, which quotes the command line
                vars(error)["message"] = message_line(vars(error)["message"])
            raise


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"plait {version('plait')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version, and exit.")] = False,
) -> None:
    pass


def application() -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        help="See what a run will train on, and what it did.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        callback=_options,
    )
    for command in COMMANDS:
        # Without short_help, the list of commands cuts each line off at the edge.
        app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    app = application()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("Warning", message, "yellow")
            app(arguments, prog_name="plait")
    except (PlaitError, OSError) as error:
        complain(type(error).__name__, error, "red")
        sys.exit(1)
