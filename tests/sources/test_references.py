"""What tar shards and media folders share: their rows are references, and every tool works on them."""

import shutil
from itertools import islice
from pathlib import Path

import pytest
from checker import check
from support import s3
from support.commands import cli  # noqa: F401
from support.files import batches, rows, write
from support.shards import bytes_read, classes, pictures, shards

import plait

SIZE = 80_000

pytestmark = pytest.mark.slow  # webdataset imports torch


def described(folder, count=60, size=40):
    cells = pictures(folder, [f"x/{number}.jpg" for number in range(count)], size)[::-1]
    write(Path(folder, "metadata.jsonl"), [{"file_name": cell["path"], "n": n} for n, cell in enumerate(cells)])
    return [{"image": cell, "n": n} for n, cell in enumerate(cells)]


def sharded(folder, count=60, size=40):
    return shards(folder, 3, count // 3, size)


@pytest.fixture(params=[sharded, classes, described])
def make(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def number(row):
    return row.get("cls", row.get("n", row.get("label")))


def test_the_promise_holds(make):
    expected = make("d")
    assert rows("d") == expected
    source = plait.read("d")
    check(source.shuffle(window=16).repeat(), 24, count=4)
    mixed = plait.mix({"a": source.filter(number), "b": source}).shuffle().repeat().shuffle_buffer(30)
    check(mixed, 24, count=3, worlds=(3,))


@pytest.mark.parametrize("format", ["numpy", "python", "arrow"])
def test_batches_hold_the_bytes(make, format):
    expected, dataset = make("d", 6), plait.read("d")
    (batch,) = plait.Loader(dataset, 6, lanes=1, format=format)
    columns = batch.to_pydict() if format == "arrow" else {name: list(values) for name, values in batch.items()}
    assert columns == {name: [row[name] for row in expected] for name in expected[0]}
    assert format != "arrow" or batch.schema == dataset.schema


def test_trace_names_what_exclude_takes_through_a_cache_too(make):
    expected = make("d")
    for source in plait.read("d"), plait.read("d").cache("cached"):
        with plait.Loader(source.shuffle(), 4, format="python") as loader:
            batch, place = next(iter(loader)), loader.trace()[0]
        left = list(source.exclude(rows={place["file"]: [place["row"]]}))
        assert left == [row for row in expected if row != {name: values[0] for name, values in batch.items()}]
        assert len(left) == 59


def test_an_index_and_a_catalog_give_the_same_rows(make):
    expected = make("d")
    kept = plait.read("d").filter(number).index()
    assert (len(kept), list(kept)) == (len(wanted := list(filter(number, expected))), wanted)
    plait.read("d").save_catalog("saved")
    assert rows(shutil.copytree("d", "copy"), catalog="saved") == expected


def test_the_commands_know_them(make, cli):  # noqa: F811
    expected = make("job/d")
    summary = cli("inspect job/d --json").json
    formats = {sharded: {"tar": 3}, classes: {"images": 60}, described: {"jsonl": 1, "images": 60}}
    assert (summary["formats"], summary["rows"], summary["advice"]) == (formats[make], 60, [])
    assert list(summary["schema"]) == list(expected[0])
    path = "d/s-{000..002}.tar" if make is sharded else "d"
    write(Path("job/r.yaml"), f"global_batch_size: 4\nsource: {{path: '{path}', catalog: saved}}\nsteps: [shuffle]\n")
    for command in "index --workers 1", "verify --steps 4", "plan --steps 5", "peek", "trace --step 1":
        assert (result := cli(f"{command} job/r.yaml")).code == 0, result.err
    assert "job/d/" in result.out
    assert sum(1 for _ in plait.load("job/r.yaml")) == 15


def test_a_rank_reads_its_share_and_no_other_column(make, monkeypatch):
    (first, *_), read = make("d", 240, SIZE), bytes_read(monkeypatch)
    dataset = plait.read("d")
    assert sum(read) < 0.05 * 240 * SIZE
    for pipeline in dataset.shuffle(), dataset.shuffle(window=32).map(dict):
        read.clear()
        assert len(batches(pipeline, 16, rank=3, world_size=8)) == 15
        assert 30 * SIZE <= sum(read) < 1.05 * 30 * SIZE
    read.clear()
    assert len(batches(dataset.select_columns(list(first)[1]), 16)) == 15
    assert sum(read) < 1000


def test_reading_ahead_goes_by_the_size_of_the_files(make, monkeypatch):
    make("d", 24, 2**20)
    dataset, read = plait.read("d").shuffle().repeat(), bytes_read(monkeypatch)
    with plait.Loader(dataset, 4, prefetch=0) as loader:
        for step, _ in enumerate(islice(loader, 60), 1):
            assert sum(read) < (4 * step + 9) * 2**20


@pytest.fixture(scope="module")
def server():
    yield from s3.serve()


def test_on_s3_a_rank_fetches_its_share_by_range_many_at_once(make, server, plait_cache):
    (proxy, client), bucket = server, make.__name__
    make("d", 96, SIZE)
    client.create_bucket(Bucket=bucket)
    for path in filter(Path.is_file, Path("d").rglob("*")):
        client.put_object(Bucket=bucket, Key=path.as_posix(), Body=path.read_bytes())
    url = f"s3://{bucket}/d" + "/s-{000..002}.tar" * (make is sharded)
    proxy.reset()
    dataset = plait.read(url, storage_options=proxy.options)
    assert len(proxy.requests) < 60
    proxy.reset()
    proxy.delay, options = 0.5, {"size": 96, "rank": 3, "world_size": 8}
    assert batches(dataset.shuffle(), **options) == batches(plait.read("d").shuffle(), **options)
    assert 12 * SIZE <= proxy.sent < 1.05 * 12 * SIZE
    assert proxy.most_in_flight >= 6
    assert sum(path.stat().st_size for path in plait_cache.glob("*.plait")) < 10_000

    plait.read("d").save_catalog("saved")
    proxy.reset()
    assert batches(plait.read(url, storage_options=proxy.options, catalog="saved").shuffle(), **options)
    assert proxy.sent < 24 * SIZE
    if make is sharded:
        data = bytearray(Path("d/s-000.tar").read_bytes())
        data[2000] ^= 1
        client.put_object(Bucket=bucket, Key="d/s-000.tar", Body=bytes(data))
        with pytest.raises(plait.DataError, match=r"s-000\.tar has changed"):
            plait.read(url, storage_options=proxy.options, catalog="saved").head(1)
