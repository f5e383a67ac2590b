"""The progress bar, and the escaping that keeps users' text from controlling a terminal."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Control characters but the line feed, those that reorder text, and halves of surrogate pairs.
_HIDDEN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    """The text, with every character that a terminal would act on written as its escape code."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], str(text))


@contextmanager
def progress(description: str, total: float | None = None, *, in_bytes: bool = False) -> Iterator[Callable[..., None]]:
    """Draws a bar on standard error, if that is a terminal. Yields `advance(amount, note)` for any thread to call."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda amount, note="": None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TextColumn

    _, *columns = Progress.get_default_columns()  # the first would read the description as markup
    if in_bytes:
        columns.append(DownloadColumn())
    title = TextColumn("{task.description}", markup=False)
    with Progress(title, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(visible(description), total=total)
        yield lambda amount, note="": bar.update(task, advance=amount, description=visible(description + note))
