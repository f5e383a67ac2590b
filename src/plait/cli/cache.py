"""`plait cache`."""

from __future__ import annotations

from typing import Annotated

import typer

from plait.cli.options import Json
from plait.cli.terminal import emit, say, size, table
from plait.errors import one_of
from plait.io import disk_cache as stored


def cache(action: Annotated[str, typer.Argument(metavar="[show|clear]")] = "show", as_json: Json = False) -> None:
    """Show or clear plait's cache. Clearing it changes no batch."""
    clearing = one_of("The action", action, ("show", "clear")) == "clear"
    freed = stored.clear() if clearing else 0
    entries, folder, limit = stored.contents(), stored.folder(), stored.limit()
    sizes = {kind: [entry.size for entry in entries if entry.kind == kind] for kind in stored.KINDS}
    total = sum(entry.size for entry in entries)
    if as_json:
        kinds = {kind: {"files": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        return emit({"folder": str(folder), "bytes": total, "limit": limit, "freed": freed, "kinds": kinds})
    say(f"{folder} holds {size(total)}, of at most {size(limit)}.", "bold")
    if clearing:
        say(f"Freed {size(freed)}.{' What is left is in use.' * bool(entries)}")
    else:
        table(["kind", ">files", ">size"], ([kind, len(each), size(sum(each))] for kind, each in sizes.items()))
