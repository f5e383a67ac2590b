"""Registered formats: sidecars, options, the bytes that they are given, and names shared with built-in ones."""

import gzip
import json
import pickle
import shutil
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from checker import check, column
from support import s3
from support.files import batches, encoded, output, rows, sample, start, state_of, write
from support.formats import Bytes, Ids, ids_files

import plait
from plait.formats.base import FileFormat, FileLayout, Unit
from plait.formats.ranges import full_digest
from plait.formats.registry import BUILT_IN, REGISTERED
from plait.sources.opening import list_files, open_files

TWO = {**ids_files("a", range(30), tag="first"), **ids_files("b", range(30, 60))}
ROWS = [{"id": i, "tag": "first" if i < 30 else None} for i in range(60)]
LOOKALIKES = [b"\xff\xfea\0b\0", b"\x1f\x8b\1\2\3\4", b"a\rb\rc\r", b"PAR1\0\0", gzip.compress(b"ab", mtime=0) * 2]


@pytest.fixture(autouse=True)
def registered():
    plait.register_format(Ids)
    plait.register_format(Bytes)
    yield
    REGISTERED.clear()


def register(base, **attributes):
    return plait.register_format(type("Custom", (base,), attributes))


def folder_of(folder, files):
    for name, data in files.items():
        write(folder / name, data)
    return folder


def values(source, name="id"):
    return [value for block in range(len(source.block_rows)) for value in source.decode(block)[name].to_pylist()]


def bytes_read(path, **options):
    return bytes(row["byte"] for row in rows(path, **options))


def test_sidecars_are_found_and_are_not_data(tmp_path):
    folder_of(tmp_path, TWO)
    for paths in tmp_path, tmp_path / "*", tmp_path / "*.ids", [tmp_path / "a.ids", tmp_path / "b.ids"]:
        assert rows(paths) == rows(paths, format="ids") == ROWS
    assert rows(sorted(tmp_path.iterdir())) == ROWS
    assert sorted(column(check(plait.read(tmp_path).shuffle(), 24, count=3))) == list(range(60))


def test_a_suffix_outweighs_what_a_binary_file_happens_to_begin_with(tmp_path):
    register(Ids, name="signed", suffixes=(), magic=(b"\7\0",))
    folder_of(tmp_path, ids_files("a", [7, 8]))
    assert open_files(tmp_path).files()[0].format == "ids"


def test_a_missing_sidecar_is_named(tmp_path):
    plait.read(folder_of(tmp_path / "data", TWO)).save_catalog(tmp_path / "saved")
    (tmp_path / "data" / "b.ends").unlink()
    with pytest.raises(plait.DataError, match=r"b\.ids needs b\.ends"):
        plait.read(tmp_path / "data")
    with pytest.raises(plait.DataError, match=r"it has b\.ends .* where they have no file"):
        plait.read(tmp_path / "data", catalog=tmp_path / "saved")


def test_a_format_with_sidecars_that_is_known_only_by_its_signature_asks_for_format(tmp_path):
    register(Ids, name="signed", suffixes=(), magic=(b"\7\0",))
    folder_of(tmp_path, ids_files("a", [7, 8]))
    path = (tmp_path / "a.ids").rename(tmp_path / "a.data")
    with pytest.raises(plait.DataError, match='Pass format="signed"'):
        plait.read(path)
    plait.read(path, format="signed").save_catalog(tmp_path / "_saved")
    assert [row["id"] for row in rows(tmp_path, catalog=tmp_path / "_saved")] == [7, 8]


def test_a_changed_sidecar_is_scanned_again_and_refuses_old_states(tmp_path):
    state = state_of(plait.read(folder_of(tmp_path, TWO)))
    write(tmp_path / "a.tag", "other")
    with pytest.raises(plait.StateError):
        plait.Loader(plait.read(tmp_path), 8).load_state_dict(state)
    folder_of(tmp_path, ids_files("b", range(30, 60), block=15))
    assert open_files(tmp_path).block_rows.tolist() == [10, 10, 10, 15, 15]


def test_a_saved_catalog_serves_a_copy_unless_a_sidecar_differs(tmp_path):
    original = plait.read(folder_of(tmp_path / "data", TWO))
    original.save_catalog(tmp_path / "saved")
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    moved = plait.read(copy, catalog=tmp_path / "saved")
    assert (list(moved), state_of(moved)) == (ROWS, state_of(original))
    write(copy / "a.tag", "other")
    with pytest.raises(plait.DataError, match=r"a\.ids or .*a\.tag has changed"):
        rows(copy, catalog=tmp_path / "saved")


@pytest.mark.slow
def test_a_process_that_registered_nothing_can_scan_and_decode(tmp_path, request):
    code = (
        "import pickle, sys; task, item = pickle.load(open(sys.argv[1], 'rb')); print(pickle.dumps(task(item)).hex())"
    )

    def elsewhere(task, items):
        for item in items:
            job = write(tmp_path / "job", pickle.dumps((task, item)))
            yield pickle.loads(
                bytes.fromhex(output(start(f"import sys; sys.path += [sys.argv[2]]; {code}", job, tests)))
            )

    tests = request.path.parents[1]
    source = list_files(folder_of(tmp_path / "data", TWO) / "a.ids").open(elsewhere)
    assert [block.to_pylist() for block in elsewhere(source.decode, [1])] == [ROWS[10:20]]


@pytest.fixture(scope="module")
def server():
    yield from s3.serve()


@pytest.mark.slow
def test_sidecars_on_s3_come_from_the_listing(server):
    (proxy, client), bucket = server, uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    for name, data in TWO.items():
        client.put_object(Bucket=bucket, Key=f"data/{name}", Body=data)

    def read(path, **options):
        return plait.read(f"s3://{bucket}/{path}", storage_options=proxy.options, **options)

    assert list(read("data")) == list(read("data/*.ids")) == ROWS
    assert list(read("data/a.ids")) + list(read("data/b.ids")) == ROWS
    read("data").save_catalog(f"s3://{bucket}/saved")
    assert list(read("data", catalog=f"s3://{bucket}/saved")) == ROWS
    proxy.reset()
    read("data/*.ids")
    assert len([each for each in proxy.requests if "README.md" not in each]) == 1  # a card may lie above
    client.put_object(Bucket=bucket, Key="data/a.tag", Body=b"other")
    assert next(iter(read("data/*.ids")))["tag"] == "other"
    client.delete_object(Bucket=bucket, Key="data/a.ends")
    with pytest.raises(plait.DataError, match=r"a\.ids needs a\.ends"):
        read("data/a.ids")


def test_options_reach_the_format_and_are_part_of_catalogs_and_fingerprints(tmp_path):
    data, saved = folder_of(tmp_path / "data", ids_files("a", [1, 2])), tmp_path / "saved"
    given = [None, {"offset": 5}, {"offset": 5, "scale": 10}]
    sources = [open_files(data, format_options=options) for options in given]
    assert list(map(values, sources)) == [[1, 2], [6, 7], [15, 25]]
    assert len({source.fingerprint for source in sources}) == 3
    assert open_files(data, format_options={}).fingerprint == sources[0].fingerprint
    assert open_files(data / "*", format_options={"scale": 10, "offset": 5}).fingerprint == sources[2].fingerprint
    sources[2].save_catalog(saved)
    assert values(open_files(shutil.copytree(data, tmp_path / "copy"), catalog=saved)) == [15, 25]
    with pytest.raises(plait.ConfigError, match="was made with format_options"):
        open_files(data, catalog=saved, format_options=given[1])


@pytest.mark.parametrize(
    ("options", "message"), [({"ofset": 1}, "Did you mean 'offset'"), ({"offset": len}, "plain JSON"), ("x", "a dict")]
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(plait.ConfigError, match=message):
        open_files(folder_of(tmp_path, TWO), format_options=options)


class Mapped(FileFormat):
    name, suffixes = "mapped", (".i64",)

    def scan(self, file, options):
        schema = pa.schema({"id": pa.int64()}).serialize().to_pybytes()
        return FileLayout(full_digest(file), FileLayout.pack([Unit(file.size // 8, 0, file.size)]), schema)

    def is_zero_copy(self, layout):
        return True

    def decode(self, file, layout, unit, schema):
        ids = pa.Array.from_buffers(pa.int64(), unit.rows, [None, file.map(unit.offset, unit.length)])
        yield pa.record_batch({"id": ids})


def test_giant_units_are_read_by_range_or_mapped_with_no_copy_in_the_cache(tmp_path, plait_cache):
    register(Mapped, sliced_units="giant")
    folder_of(tmp_path, {**ids_files("a", range(40_000), block=40_000), "b.i64": np.arange(40_000).tobytes()})
    for name in "a.ids", "b.i64":
        assert column(batches(plait.read(tmp_path / name), 4096)) == list(range(40_000))
    assert open_files(tmp_path / "b.i64").is_zero_copy(9)
    assert {path.name.partition("-")[0] for path in plait_cache.iterdir()} == {"catalog"}


@pytest.mark.parametrize("data", LOOKALIKES)
def test_a_registered_format_gets_its_bytes_as_they_are(tmp_path, data):
    for format in None, "bytes":
        assert bytes_read(write(tmp_path / "a.raw", data), format=format) == data
        assert bytes_read(write(tmp_path / "a.raw.gz", gzip.compress(data)), format=format) == data
    ids = np.frombuffer(data, "<u2").tolist()
    assert values(open_files(folder_of(tmp_path, ids_files("b", ids)) / "b.ids")) == ids


def test_a_file_that_lacks_its_formats_signature_is_decompressed_under_any_name(tmp_path):
    assert rows(write(tmp_path / "a", gzip.compress(encoded(sample(3), "parquet"))), format="parquet") == sample(3)


def test_a_run_on_a_file_that_0_2_converted_goes_on_with_its_catalog_or_with_the_converted_file(tmp_path):
    stored = Path(__file__).parents[1] / "samples" / "reading" / "converted"
    state = json.loads((stored / "state.json").read_text())
    with pytest.raises(plait.StateError):
        plait.Loader(plait.read(stored / "a.raw").shuffle(), 2).load_state_dict(state)
    converted = write(tmp_path / "a.raw", (stored / "a.raw").read_text("utf-16"))
    for data in plait.read(stored / "a.raw", catalog=stored / "v2.catalog"), plait.read(converted):
        with plait.Loader(data.shuffle(), 2, format="python") as loader:
            loader.load_state_dict(state)
            assert bytes(column(list(loader), "byte")) == b"efda"


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "arrow"])
def test_a_registered_name_or_suffix_wins_over_a_built_in_one(tmp_path, kind):
    path, data = write(tmp_path / f"a.{kind}", sample(3)), encoded(sample(3), kind)
    assert rows(path) == rows(path, format=kind) == sample(3)
    register(Bytes, name=kind, suffixes=())
    assert (rows(path), bytes_read(path, format=kind)) == (sample(3), data)
    register(Bytes, name="mine", suffixes=(f".{kind}",))
    assert bytes_read(path) == data


def test_a_saved_catalog_is_never_decoded_by_another_format_of_the_same_name(tmp_path):
    path = write(tmp_path / "a.csv", sample(3))
    plait.read(path).save_catalog(tmp_path / "built-in")
    register(Bytes, name="csv", suffixes=(".csv",))
    with pytest.raises(plait.ConfigError, match="made with the built-in format 'csv'"):
        plait.read(path, catalog=tmp_path / "built-in")
    plait.read(path).save_catalog(tmp_path / "mine")
    assert bytes_read(path, catalog=tmp_path / "mine") == path.read_bytes()
    del REGISTERED["csv"]
    assert rows(path) == sample(3)
    with pytest.raises(plait.ConfigError, match="needs the format 'csv'"):
        plait.read(path, catalog=tmp_path / "mine")


def test_a_saved_catalog_outlives_a_new_built_in_format_of_its_name(tmp_path, monkeypatch):
    path = write(tmp_path / "a.raw", b"12345678")
    plait.read(path).save_catalog(tmp_path / "saved")
    monkeypatch.setitem(BUILT_IN, "bytes", type("New", (Mapped,), {"name": "bytes", "suffixes": (".raw",)})())
    assert bytes_read(path, catalog=tmp_path / "saved") == b"12345678"
    del REGISTERED["bytes"]
    with pytest.raises(plait.ConfigError, match="Register it first"):
        plait.read(path, catalog=tmp_path / "saved")
    plait.read(path).save_catalog(tmp_path / "new")
    assert rows(path, catalog=tmp_path / "new") == [{"id": int.from_bytes(b"12345678", "little")}]


def test_caches_and_blt_shards_stay_arrow_when_a_user_has_taken_that_name(tmp_path):
    register(Bytes, name="arrow", suffixes=(".arrow",))
    assert list(plait.from_rows(sample(5)).cache(tmp_path / "cache")) == rows(tmp_path / "cache") == sample(5)
    shard = write(tmp_path / "done/web/model/web.chunk.00.jsonl.shard_00.arrow", sample(5))
    write(shard.with_suffix(".arrow.complete"), b"")
    blt = plait.read_blt(tmp_path / "web.chunk.00.jsonl", preprocess_dir=tmp_path / "done", entropy_model="model")
    assert list(blt) == sample(5)
