"""Simulates 1,024 ranks on 10 TB, by running single ranks of that job over a synthetic catalog.

    python -m benchmarks.scale [--write]

The store is a stand-in for S3 that lists 78,125 objects and answers for each from one real file, after a delay.
--write puts the table into docs/scale.md.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import fsspec
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

import plait
from plait.formats.base import ScanOptions
from plait.io.remote_file import RemoteFile
from plait.prepare import manifest as manifests
from plait.prepare.cache import read_cache
from plait.prepare.folder import Folder
from plait.prepare.shards import write_shard
from plait.sources import catalog_file
from plait.sources.opening import open_files

FILES, BLOCKS, BLOCK_BYTES = 78_125, 32, 4_000_000
DOCUMENT_BYTES, LENGTH = 4_000, 4_096
WORLD, BATCH, STEPS, RANKS = 1_024, 2_048, 4_000, (0, 1_023)
LATENCY, PAGE = 0.03, 1_000  # seconds a request; names in one page of a listing
JOBS = {"raw": "Parquet, tokenized online", "prepared": "prepared tokens"}
DOCS = Path(__file__).parents[1] / "docs" / "scale.md"


def name_of(job, number):
    return f"{number:05}-0.{'parquet' if job == 'raw' else 'arrow'}"


class Store(fsspec.AbstractFileSystem):
    """sim://JOB/ holds the data. Other names are files in `folder`."""

    protocol, folder, requests = "sim", None, []

    @classmethod
    def serve(cls, folder):
        cls.folder = Path(folder)
        fsspec.register_implementation(cls.protocol, cls)

    def real(self, path):
        job, _, name = path.partition("/")
        return self.folder / (f"{job}.data" if name[:1].isdigit() else name)

    def info(self, path, **_):
        if path in JOBS:
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": self.real(path).stat().st_size, "ETag": "1"}

    def ls(self, path, detail=True, **_):
        for _ in range(0, FILES, PAGE):
            self.wait(0)
        entry = self.info(f"{path}/0")
        return [entry | {"name": f"{path}/{name_of(path, number)}"} for number in range(FILES)]

    def cat_file(self, path, start=0, end=None, **_):
        with self.real(path).open("rb") as file:
            file.seek(start)
            data = file.read(-1 if end is None else end - start)
        self.wait(len(data))
        return data

    def wait(self, size):
        self.requests.append(size)
        time.sleep(LATENCY)


def build(folder):
    """One real file for each job, and a catalog that says there are many."""
    Store.serve(folder)
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in library).encode("ascii", "ignore").decode()
    text *= -(-BLOCK_BYTES // len(text))
    block = pa.table({"text": [text[at : at + DOCUMENT_BYTES] for at in range(0, BLOCK_BYTES, DOCUMENT_BYTES)]})
    pq.write_table(pa.concat_tables([block] * BLOCKS), folder / "raw.data", len(block), use_dictionary=False)
    (scan,) = open_files(folder / "raw.data")._scans
    scan.stamp = RemoteFile("", "sim://raw", None, Store().info("raw/0")).stamp  # as if it was scanned there
    scans = [msgspec.structs.replace(scan, url=name_of("raw", each)) for each in range(FILES)]
    (folder / "catalog").write_bytes(catalog_file.encode(ScanOptions(), scans))

    packed = plait.from_rows(block).tokenize("bytes").pack(LENGTH)
    (tokens,) = next(iter(plait.Loader(packed, BLOCK_BYTES // (4 * LENGTH), format="arrow"))).to_batches()
    shard = write_shard(str(folder / "prepared.data"), "", [tokens] * BLOCKS, tokens.schema)
    shards = [msgspec.structs.replace(shard, name=name_of("prepared", each)) for each in range(FILES)]
    manifests.Manifest(manifests.FORMAT, {}, {}, shards, packed=True).save(Folder.at(folder, None))


def run_rank(folder, job, rank):
    Store.serve(folder)
    began = time.perf_counter()
    if job == "raw":
        data = plait.read("sim://raw", catalog="sim://raw/catalog").shuffle().repeat().tokenize("bytes").pack(LENGTH)
    else:
        data = plait.Dataset(read_cache("sim://prepared", None, None)).shuffle().repeat()
    opened, listed = time.perf_counter(), len(Store.requests)
    options = {"lanes": WORLD, "rank": int(rank), "world_size": WORLD}
    with plait.Loader(data, BATCH, **options) as loader:
        batches = iter(loader)
        assert next(batches)["input_ids"].shape == (BATCH // WORLD, LENGTH)
        first = time.perf_counter()
        for _ in range(STEPS - 1):
            next(batches)
        state = json.dumps(loader.state_dict())
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    figures = {
        "open": opened - began,
        "first": first - opened,
        "peak": int(status["VmHWM"].split()[0]) * 1024,
        "start_requests": listed,
        "start_bytes": sum(Store.requests[:listed]),
        "requests": len(Store.requests[listed:]) * 1000 / STEPS,
        "bytes": sum(Store.requests[listed:]) * 1000 / STEPS,
        "state": len(state),
    }
    print(json.dumps(figures))


def measure(folder, job):
    """The worst of the ranks, each in a fresh process."""
    commands = [[sys.executable, __file__, "--rank", folder, job, str(rank)] for rank in RANKS]
    ranks = [json.loads(subprocess.check_output(command)) for command in commands]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


ROWS = {
    "**One rank, measured**": lambda _: "",
    "opening the source": lambda each: f"{each['open']:.1f} s",
    "from there to the first batch": lambda each: f"{each['first']:.1f} s",
    "peak memory": lambda each: f"{each['peak'] / 1e9:.2f} GB",
    "requests to open": lambda each: f"{each['start_requests']:,}",
    "bytes to open": lambda each: f"{each['start_bytes'] / 1e6:,.0f} MB",
    "requests in 1,000 steps": lambda each: f"{each['requests']:.1f}",
    "bytes in 1,000 steps": lambda each: f"{each['bytes'] / 1e6:.1f} MB",
    "state": lambda each: f"{each['state']:,} bytes",
    "**The job, multiplied out**": lambda _: "",
    "memory on a machine of 8 ranks": lambda each: f"{8 * each['peak'] / 1e9:.1f} GB",
    "requests to start": lambda each: f"{WORLD * each['start_requests']:,}",
    "bytes to start": lambda each: f"{WORLD * each['start_bytes'] / 1e9:,.0f} GB",
    "requests a second, at a step a second": lambda each: f"{WORLD * each['requests'] / 1000:.1f}",
    "bytes a second, at a step a second": lambda each: f"{WORLD * each['bytes'] / 1e9:,.0f} MB",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--rank", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        return run_rank(*arguments.rank)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PLAIT_CACHE"] = f"{folder}/cache"
        build(Path(folder))
        jobs = [measure(folder, job) for job in JOBS]
    lines = [["", *JOBS.values()], ["---", "---:", "---:"], *([row, *map(cell, jobs)] for row, cell in ROWS.items())]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    print(table)
    if arguments.write:
        DOCS.write_text(re.sub(r"(?s)(<!-- scale.py -->\n).*?(<!-- end -->)", rf"\1{table}\2", DOCS.read_text()))


if __name__ == "__main__":
    main()
