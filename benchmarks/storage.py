"""Memory, scanning and remote reading: `python -m benchmarks.storage`. Needs Linux, and s3fs for S3.

The text is the standard library's. Each figure comes from a fresh process with an empty cache. The S3 server
is a small one on loopback, since moto's would be the bottleneck.
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import re
import sysconfig
import tempfile
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

import plait
from benchmarks import photos
from benchmarks.job import Job

ROW_CHARS, FILE_ROWS, BLOCK_ROWS = 3_000, 16_000, 1_000
LATENCY = 0.05
SPAWN = multiprocessing.get_context("spawn")


def write_corpus(folder):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text("utf-8", "replace") for path in sources)
    documents = itertools.cycle(text[at : at + ROW_CHARS] for at in range(0, len(text), ROW_CHARS))
    table = pa.table({"id": range(FILE_ROWS), "text": list(itertools.islice(documents, FILE_ROWS))})
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    pq.write_table(table, folder / "a.parquet", row_group_size=BLOCK_ROWS, compression="zstd")
    pq.write_table(table.slice(0, 20), folder / "small.parquet", compression="zstd")
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, BLOCK_ROWS)


def peak_memory(path, copies):
    """Megabytes, over one shuffled pass."""
    for _ in plait.Loader(plait.read([path] * copies).shuffle(window=8_192), 256, lanes=4):
        pass
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def scan_speed(path):
    """Megabytes per CPU second."""
    links = [path.with_name(f"link-{index}.jsonl") for index in range(11)]
    for link in links:
        os.link(path, link)
    plait.read(links[0])  # imports
    start = time.process_time()
    for link in links[1:]:
        plait.read(link)
    return 10 * path.stat().st_size / 1e6 / (time.process_time() - start)


def first_batch(options):
    """Seconds to list, scan and fetch."""
    start = time.perf_counter()
    next(iter(plait.Loader(plait.read("s3://many/*.parquet", storage_options=options).shuffle(), 256)))
    return time.perf_counter() - start


def steady_speed(options):
    """Rows a second over the middle of a pass."""
    data = plait.read("s3://large/*.parquet", storage_options=options).shuffle()
    return rate(plait.Loader(data, 256))


def picture_speed(options):
    """The same for pictures from tar shards."""
    data = plait.read("s3://pictures/*.tar", storage_options=options).shuffle()
    return rate(plait.Loader(data.decode_images("jpg", size=224, crop="random"), 256))


def rate(loader):
    times = [time.perf_counter() for _ in loader]
    first, last = len(times) // 5, len(times) * 4 // 5
    return 256 * (last - first) / (times[last] - times[first])


def serve_s3(buckets, latency, ports):
    """`buckets` gives each bucket's number of objects, and the one file that all of them hold."""
    contents = {name: (count, path.read_bytes()) for name, (count, path) in buckets.items()}

    def answer(target, headers):
        url = urlsplit(target)
        bucket, _, key = url.path.strip("/").partition("/")
        count, data = contents[bucket]
        if key:
            start, end = map(int, re.search(r"range: bytes=(\d+)-(\d+)", headers.lower()).groups())
            return "206 Partial Content", memoryview(data)[start : end + 1]
        first = int(parse_qs(url.query).get("continuation-token", [0])[0])
        last = min(first + 1000, count)
        entry = '<Contents><Key>{}{}</Key><ETag>"1"</ETag><Size>{}</Size></Contents>'
        page = "".join(entry.format(index, buckets[bucket][1].suffix, len(data)) for index in range(first, last))
        if last < count:
            page += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{last}</NextContinuationToken>"
        return "200 OK", f"<ListBucketResult>{page}</ListBucketResult>".encode()

    async def talk(reader, writer):
        while True:
            try:
                request = (await reader.readuntil(b"\r\n\r\n")).decode()
            except (asyncio.IncompleteReadError, ConnectionError):
                return
            await asyncio.sleep(latency)
            status, body = answer(request.split()[1], request)
            writer.write(f'HTTP/1.1 {status}\r\nETag: "1"\r\nContent-Length: {len(body)}\r\n\r\n'.encode())
            writer.write(body)

    async def run():
        server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=1024)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(run())


def fresh(function, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PLAIT_CACHE"] = cache
        with SPAWN.Pool(1) as pool:
            return pool.apply(function, arguments)


def on_s3(function, folder, latency):
    ports = SPAWN.Queue()
    buckets = {"many": (4_000, folder / "small.parquet"), "large": (40, folder / "a.parquet")}
    buckets["pictures"] = 16, Path(Job("images-tar").files("photos")[0])
    server = SPAWN.Process(target=serve_s3, args=(buckets, latency, ports), daemon=True)
    server.start()
    try:
        url = f"http://127.0.0.1:{ports.get(timeout=60)}"
        return fresh(function, {"endpoint_url": url, "key": "benchmark", "secret": "benchmark"})
    finally:
        server.kill()


def show(what, figure, target):
    print(f"{what:<52}{figure:<44}{target}", flush=True)


def main():
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder)
        photos.ensure()
        show("measure", "result", "target")
        for kind in "arrow", "parquet", "jsonl":
            small, large = (fresh(peak_memory, folder / f"a.{kind}", copies) for copies in (8, 80))
            show(
                f"peak memory at 10 times the data, {kind}",
                f"{large / small:.2f}x ({small:.0f} to {large:.0f} MB)",
                "1.2x at most",
            )
        show("scanning JSONL", f"{fresh(scan_speed, folder / 'a.jsonl'):.0f} MB/s per core", "300 or more")
        show(
            "first batch from 4,000 Parquet files at 50 ms",
            f"{on_s3(first_batch, folder, LATENCY):.1f} s",
            "15 s at most",
        )
        for what, function, target in ("reading", steady_speed, 70), ("decoding from tar", picture_speed, 80):
            near, far = (on_s3(function, folder, latency) for latency in (0, LATENCY))
            show(
                f"steady {what} at 50 ms, against none",
                f"{far / near:.0%} ({far:,.0f} of {near:,.0f} rows/s)",
                f"{target}% or more",
            )


if __name__ == "__main__":
    main()
