"""Fixtures for the tests of the commands and of their analysis."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from plait.cli import main
from plait.recipe import registry


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, as if on rank 3 of 4, which no command may heed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # restores sys.path afterwards

    def run(line):
        with monkeypatch.context() as inner, pytest.raises(SystemExit) as ended:
            inner.setenv("RANK", "3")
            inner.setenv("WORLD_SIZE", "4")
            main(line.split())
        return Result(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def texts(cli):
    """Writes web/*.jsonl and code.parquet, and gives each file's documents."""
    rng = random.Random(0)
    sizes = {"web/0.jsonl": (300, 30), "web/1.jsonl": (200, 30), "code.parquet": (120, 90)}
    found = {
        file: [f"{file} {row} " + "x" * rng.randrange(longest) for row in range(rows)]
        for file, (rows, longest) in sizes.items()
    }
    Path("web").mkdir()
    for file, documents in found.items():
        rows = [{"text": text, "n": row} for row, text in enumerate(documents)]
        if file.endswith(".jsonl"):
            Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=25)
    return found


@pytest.fixture
def recipe(texts):
    """Writes r.yaml: a filtered, packed mix, with any keys replaced."""

    def write(**keys):
        defaults = {
            "global_batch_size": 8,
            "sources": {"web": {"path": "web", "weight": 3}, "code": {"path": "code.parquet", "weight": 1}},
            "steps": ["shuffle", "repeat", {"filter": "n >= 20"}, {"tokenize": "bytes"}, {"pack": 64}],
        }
        chosen = {key: value for key, value in {**defaults, **keys}.items() if value is not None}
        Path("r.yaml").write_text(yaml.safe_dump(chosen))

    write()
    return write
