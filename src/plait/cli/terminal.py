"""What the commands print. Users' text stays text: it is never markup, and never an escape sequence."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from plait.errors import ConfigError
from plait.io.atomic import write_whole
from plait.redact import message_line, visible


def say(text: object = "", style: str = "", *, stderr: bool = False) -> None:
    """Prints one line, whatever the text holds."""
    Console(stderr=stderr).print(Text(visible(text), style), soft_wrap=True)


def complain(kind: str, message: object, style: str) -> None:
    """Prints an error or a warning. Its later lines are indented, so that none can pass for a command's own."""
    first, *rest = map(message_line, str(message).split("\n"))
    for line in f"{kind}: {first}", *(f"  {each.lstrip()}" for each in rest):
        say(line, style, stderr=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" has its column aligned right. Integers get separators."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        grid.add_column(heading.lstrip(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(cell(value)) for value in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a file or a pipe has no edge to fold at
    console.print("", grid, "", sep="")


def cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if type(value) is int else visible(value)


def emit(value: Any) -> None:
    """One line of strict JSON."""
    print(json.dumps(_strict(value), default=str))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def save(file: Path, text: str) -> None:
    try:
        write_whole(file, [text.encode()])
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {error.strerror}.") from None
