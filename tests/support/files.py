"""Writing files of every format, and reading them back."""

import csv
import io
import json
import os
import random
import subprocess
import sys
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq

import plait


def sample(count, start=0, width=20):
    return [{"id": i, "text": f"row {i} é " + "x" * (i % width)} for i in range(start, start + count)]


def noise(count, start=0, size=500):
    """Rows that do not compress."""
    draw = random.Random(start)
    return [{"id": i, "text": draw.randbytes(size // 2).hex()} for i in range(start, start + count)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def encoded(rows, kind, block=1000):
    if kind == "jsonl":
        return jsonl(rows)
    if kind == "json":
        return json.dumps(rows, ensure_ascii=False, indent=1).encode()
    if kind in ("csv", "tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), delimiter=",\t"[kind == "tsv"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    table, sink = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=block)
    else:
        options = pa.ipc.IpcWriteOptions(compression="zstd" if kind == "feather" else None)
        with (pa.ipc.new_stream if kind == "arrows" else pa.ipc.new_file)(sink, table.schema, options=options) as out:
            out.write_table(table, block)
    return sink.getvalue().to_pybytes()


def large_catalog_files():
    """`sample(80)` in 40 files, by name. A scan holds its file's schema, so a note in that makes a catalog of 10 MB."""
    schema = pa.schema([pa.field("id", pa.int64(), metadata={"note": "x" * 250_000}), pa.field("text", pa.string())])
    return {f"{i}.arrow": encoded(pa.Table.from_pylist(sample(2, 2 * i), schema), "arrow", 1) for i in range(40)}


def write(path, content, block=1000):
    """Bytes and text as they are; rows in the format of the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, bytes | str):
        content = encoded(content, path.suffix[1:], block)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows(paths, **options):
    return list(plait.read(paths, **options))


def batches(dataset, size=64, **options):
    with plait.Loader(dataset, size, format="python", **options) as loader:
        return list(loader)


def state_of(dataset):
    return plait.Loader(dataset, 8).state_dict()


def start(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env={**os.environ, **environment}, text=True, **pipes)


def output(process):
    try:
        out, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out.strip()


def calls(monkeypatch, owner, name):
    """The arguments of each call from now on."""
    seen, original = [], getattr(owner, name)

    def counted(*arguments, **options):
        seen.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return seen
