"""The progress bar."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait.redact import visible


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
