"""`plait demo`."""

from __future__ import annotations

import ast
import gzip
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import typer

from plait.analysis.batches import batches, world
from plait.cli.options import Json
from plait.cli.terminal import emit, progress, say, size, table
from plait.dataset import Dataset, mix, read
from plait.errors import PlaitError
from plait.loader.loader import Loader

_FILES = {"code": "code.jsonl.gz", "docstrings": "docstrings.parquet", "topics": "topics.arrow"}
_WEIGHTS = {"code": 0.6, "docstrings": 0.3, "topics": 0.1}
_BATCH, _LENGTH, _LANES = 24, 256, 6
_STEPS, _STOP, _TIMED_STEPS = 100, 37, 10_000


def demo(as_json: Json = False) -> None:
    """Mix and pack Python's own code and docs, stop on 2 ranks, resume on 3, and compare."""
    with _scratch() as folder, progress("Running the demo"):
        _write_sources(folder)
        sources = {name: read(folder / file) for name, file in _FILES.items()}
        data = mix({name: _sequences(source) for name, source in sources.items()}, _WEIGHTS)
        make = partial(Loader, data, _BATCH, lanes=_LANES)

        with world(make, 1) as one:
            expected = list(one.run(_STEPS))
        with world(make, 2) as two:
            got, state = list(two.run(_STOP)), two.state()
        with world(make, 3, state) as three:
            got += three.run(_STEPS - _STOP)
        same = sum(a == b for a, b in zip(expected, got, strict=True))

        with make(rank=0, world_size=1) as loader:
            began = time.perf_counter()
            for _ in batches(loader, _TIMED_STEPS):
                pass
            seconds, stats, piece = time.perf_counter() - began, loader.stats(), loader.trace()[0]

    speed = stats["tokens"] / seconds
    if as_json:
        shares = {name: source["served_share"] for name, source in stats["sources"].items()}
        emit({"steps": _STEPS, "same": same, "shares": shares, "state_bytes": len(state), "tokens_per_second": speed})
    else:
        say("Three sources in three formats, from this Python's standard library:", "bold")
        table(
            ["source", "file", ">documents", ">asked", ">served"],
            (
                [name, _FILES[name], len(sources[name]), f"{each['asked_share']:.1%}", f"{each['served_share']:.1%}"]
                for name, each in stats["sources"].items()
            ),
        )
        say(f"Each is shuffled, tokenized and packed; a step is {_BATCH} rows of {_LENGTH} tokens.\n")
        say(f"  1. Ran {_STEPS} steps on 1 rank.")
        say(f"  2. Ran again on 2 ranks, and stopped at step {_STOP}. The state is {size(len(state))} of JSON.")
        say("  3. Resumed from that state on 3 ranks.\n")
        say(f"{same} of {_STEPS} global batches are identical.", "bold green" if same == _STEPS else "bold red")
        say(f"Speed: {speed / 1e6:,.1f} million tokens a second, over {_TIMED_STEPS:,} steps.")
        say(
            f"Step {_TIMED_STEPS - 1:,} began with tokens {piece['start']}:{piece['stop']} of "
            f"{Path(piece['file']).name}, row {piece['row']}."
        )
    if same != _STEPS:
        raise typer.Exit(1)


def _sequences(source: Dataset) -> Dataset:
    return source.shuffle().repeat().tokenize("bytes").pack(_LENGTH)


@contextmanager
def _scratch() -> Iterator[Path]:
    """A temporary folder that holds the cache too, so that nothing is left behind."""
    before = os.environ.get("PLAIT_CACHE")
    with tempfile.TemporaryDirectory(prefix="plait-demo-", ignore_cleanup_errors=True) as folder:
        os.environ["PLAIT_CACHE"] = os.path.join(folder, "cache")
        try:
            yield Path(folder)
        finally:
            del os.environ["PLAIT_CACHE"]
            os.environ.update({} if before is None else {"PLAIT_CACHE": before})


def _write_sources(folder: Path) -> None:
    from pydoc_data.topics import topics

    import pyarrow.parquet

    modules = [file.read_text("utf-8", "replace") for file in sorted(Path(os.__file__).parent.glob("[a-z]*.py"))[:60]]
    if not modules:
        raise PlaitError("The demo reads the standard library's source files, and this Python has none.")
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    nodes = (node for text in modules for node in ast.walk(ast.parse(text)) if isinstance(node, kinds))
    docstrings = [text for node in nodes if (text := ast.get_docstring(node))]

    with gzip.open(folder / _FILES["code"], "wt", compresslevel=1, encoding="utf-8") as lines:
        lines.writelines(json.dumps({"text": text}) + "\n" for text in modules)
    pyarrow.parquet.write_table(pa.table({"text": docstrings}), folder / _FILES["docstrings"], row_group_size=256)
    rows = pa.table({"text": list(topics.values())})
    with pa.ipc.new_file(str(folder / _FILES["topics"]), rows.schema) as writer:
        writer.write_table(rows)
