"""The demo: a mix of Python's own code and docs, read on 1 rank and again across a resume from 2 ranks to 3."""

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
from typing import Any

import pyarrow as pa

from plait.analysis.batches import batches, simulate
from plait.dataset import mix, read
from plait.errors import PlaitError
from plait.io.progress import progress
from plait.loader.loader import Loader

FILES = {"code": "code.jsonl.gz", "docstrings": "docstrings.parquet", "topics": "topics.arrow"}
_WEIGHTS = {"code": 0.6, "docstrings": 0.3, "topics": 0.1}
BATCH, LENGTH, _LANES = 24, 256, 6
STEPS, STOP, TIMED_STEPS = 100, 37, 10_000


def demonstrate() -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Returns a summary, each source's statistics, and the first piece in the trace of the last step."""
    with _scratch() as folder:
        with progress("Writing the sources"):
            _write_sources(folder)
        sources = {name: read(folder / file).tokenize("bytes").index() for name, file in FILES.items()}
        sequences = {name: each.shuffle().repeat().pack(LENGTH, labels="next") for name, each in sources.items()}
        make = partial(Loader, mix(sequences, _WEIGHTS), BATCH, lanes=_LANES)

        expected, _ = simulate(make, 1, steps=STEPS)
        before, states = simulate(make, 2, steps=STOP)
        state = json.dumps(json.loads(states)[0], separators=(",", ":"))  # one rank's is enough
        after, _ = simulate(make, 3, steps=STEPS - STOP, state=state)

        with make(rank=0, world_size=1) as loader, progress("Measuring the speed"):
            began = time.perf_counter()
            for _ in batches(loader, TIMED_STEPS):
                pass
            seconds, stats, piece = time.perf_counter() - began, loader.stats(), loader.trace()[0]

    summary = {
        "steps": STEPS,
        "same": sum(a == b for a, b in zip(expected, before + after, strict=True)),
        "shares": {name: source["served_share"] for name, source in stats["sources"].items()},
        "state_bytes": len(state),
        "tokens_per_second": stats["tokens"] / seconds,
    }
    return summary, {name: {**each, "stored": len(sources[name])} for name, each in stats["sources"].items()}, piece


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
    documented = ast.Module, ast.ClassDef, ast.FunctionDef
    nodes = (node for text in modules for node in ast.walk(ast.parse(text)) if isinstance(node, documented))
    docstrings = [text for node in nodes if (text := ast.get_docstring(node))]

    with gzip.open(folder / FILES["code"], "wt", compresslevel=1, encoding="utf-8") as lines:
        lines.writelines(json.dumps({"text": text}) + "\n" for text in modules)
    pyarrow.parquet.write_table(pa.table({"text": docstrings}), folder / FILES["docstrings"], row_group_size=256)
    rows = pa.table({"text": list(topics.values())})
    with pa.ipc.new_file(str(folder / FILES["topics"]), rows.schema) as writer:
        writer.write_table(rows)
