"""What holds on every filesystem that the manual names."""

import gzip
import json
import os
import pickle
import tarfile
import time
import warnings

import pytest
from checker import column
from support import places
from support.files import batches, encoded, jsonl, noise, output, sample, start, state_of, write
from support.places import on
from upath import UPath

import plait

pytestmark = pytest.mark.slow

BUCKETS = ["s3", "gs", "az"]
OVER_HTTP = [*BUCKETS, "hf", "http"]
ALL = [*OVER_HTTP, "ftp", "tar", "zip", "memory"]


@on(*ALL)
def test_a_folder_gives_the_batches_and_state_of_its_local_copy(place, tmp_path):
    kinds = ["jsonl", "csv", "parquet", "arrow"]
    files = {f"d/part-{i * 4}.{kind}": encoded(noise(600, 600 * i), kind, 200) for i, kind in enumerate(kinds)}
    files["d/sub/é and more.jsonl.gz"] = gzip.compress(jsonl(noise(10, 5000)))
    beside = {"d/empty.jsonl": b"", "d/_SUCCESS": b"", "d/README.md": b"Hello", "d2/a.jsonl": jsonl(noise(1))}
    for name, data in {**files, **beside}.items():
        place.put(name, data)
        write(tmp_path / name, data)
    here = plait.read(tmp_path / "d").shuffle()
    there = pickle.loads(pickle.dumps(place.read("d").shuffle()))
    assert batches(there) == batches(here)
    assert state_of(there) == state_of(place.read("d/").shuffle()) == state_of(here)
    assert list(place.read("d/*.parquet")) == list(place.read("d/part-8.parquet")) == noise(600, 1200)
    assert list(place.read("**/*.gz")) == noise(10, 5000)
    for missing in "nothing", "d/*.tsv", "nothing/a.jsonl":
        with pytest.raises(plait.ConfigError, match="Nothing matches"):
            place.read(missing)


@on(*ALL)
def test_many_threads_read_at_once(place):
    for index in range(12):
        place.put(f"{index}.jsonl", jsonl(noise(500, 500 * index)))
    served = batches(place.read().shuffle())
    assert sorted(column(served)) == list(range(6000))
    assert sorted(column(served, "text")) == sorted(row["text"] for i in range(12) for row in noise(500, 500 * i))


@on(*ALL)
def test_a_new_read_sees_what_was_added_replaced_and_deleted(place):
    place.put("1.jsonl", jsonl(noise(3, 10)))
    place.put("2.jsonl", jsonl(noise(3, 20)))
    assert list(place.read()) == noise(3, 10) + noise(3, 20)
    place.put("1.jsonl", jsonl(noise(3, 40)))  # of the same size
    place.put("2.jsonl", None)
    place.put("3.jsonl", jsonl(noise(3, 30)))
    assert list(place.read()) == noise(3, 40) + noise(3, 30)


@on(*ALL)
@pytest.mark.parametrize("later", [noise(3, 20), noise(1), None], ids=["same size", "shorter", "deleted"])
def test_a_run_never_gets_the_rows_of_a_later_version(place, later):
    place.put("other.jsonl", jsonl(noise(1)))
    place.put("a.arrow", encoded(noise(3, 10), "arrow"))
    data = place.read("a.arrow", on_error="skip")
    place.put("a.arrow", later and encoded(later, "arrow"))
    if place.kind == "hf":
        assert list(data) == noise(3, 10)
    else:
        with pytest.raises(plait.DataError, match=r"a\.arrow\S* " + ("has changed" if later else "is no longer there")):
            list(data)


@on(*(kind for kind in ALL if kind != "memory"))
def test_a_forked_child_reads_beside_its_parent(place):
    place.put("a.parquet", encoded(noise(900), "parquet", 100))
    code = """
        import json, os, sys, plait
        data = plait.read(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        before = list(data)
        if not os.fork():
            os._exit(0 if list(data) == before else 1)
        print(list(data) == before, os.wait()[1], len(before))
    """
    assert output(start(code, place.url("a.parquet"), json.dumps(place.options))) == "True 0 900"


@on(*OVER_HTTP)
def test_a_file_is_fetched_about_once_and_scanned_once(place):
    place.put("a.parquet", stored := encoded(noise(20_000, size=1000), "parquet", 500))
    assert len(stored) > 20e6
    assert len(column(batches(place.read("a.parquet")))) == 20_000
    assert len(stored) < place.server.sent < 1.05 * len(stored)
    place.server.reset()
    place.read("a.parquet")
    assert place.server.sent < 10_000


@on(*BUCKETS)
def test_a_range_takes_one_request_which_also_checks_the_version(place):
    place.put("d/a.jsonl", jsonl(noise(3, 10)))
    for path in "d", "d/a.jsonl":
        data = place.read(path)
        place.server.reset()
        assert list(data) == noise(3, 10) and len(place.server.requests) == 1
    place.put("d/a.jsonl", jsonl(noise(3, 10)) + b"\n")  # the range itself is as it was
    place.server.reset()
    with pytest.raises(plait.DataError, match="has changed"):
        list(data)
    assert len(place.server.requests) == 1


@on("gs")
def test_a_bucket_that_refuses_that_request_is_read_in_its_library_s_way(place):
    place.put("a.jsonl", jsonl(sample(5)))
    place.server.fault = lambda request: (400, "Zonal") if "ifGenerationMatch" in request.query else None
    assert list(place.read()) == sample(5)


@on(*OVER_HTTP)
@pytest.mark.parametrize("status", [401, 403])
def test_denied_access_is_an_error_at_once(place, status):
    place.put("d/a.jsonl", jsonl(sample(5)))
    data = place.read("d", on_error="skip")
    for denied in lambda: list(data), lambda: place.read("d"), lambda: place.read("d/*.jsonl"):
        place.server.reset()
        place.server.fault = lambda request: (status, "AccessDenied")
        with pytest.raises(plait.DataError, match="is denied"):
            denied()
        assert len(place.server.requests) < 6


@on(*OVER_HTTP)
def test_a_passing_failure_is_tried_again(place):
    place.put("a.jsonl", jsonl(sample(50)))
    faults = iter([(429, "SlowDown")])
    place.server.fault = lambda request: next(faults, None)
    data = place.read("a.jsonl", on_error="skip")
    waits_itself = place.kind in ("gs", "az")  # these clients try again too, after many seconds
    faults = iter([(429, "SlowDown")] if waits_itself else ["drop", "cut", (500, "InternalError"), "drop"])
    assert list(data) == sample(50)
    assert next(faults, None) is None


@on(*(kind for kind in ALL if kind not in ("tar", "ftp", "zip")))
def test_a_upath_brings_its_storage_options(place):
    place.put("d/a.jsonl", jsonl(sample(5)))
    path = UPath(place.url("d"), **place.options)
    assert list(plait.read(path)) == list(plait.read([path / "a.jsonl"])) == sample(5)
    assert state_of(plait.read(path)) == state_of(place.read("d"))


@on(*BUCKETS, "memory")
def test_caches_indexes_and_catalogs_are_written_there(place):
    place.put("d/a.jsonl", jsonl(sample(50)))
    data, root = place.read("d"), UPath(place.url(), **place.options)
    assert list(data.cache(root / "runs/out[1]")) == list(place.read("runs/out[1]")) == sample(50)
    assert len(data.filter(lambda row: row["id"] < 7).index(root / "index")) == 7
    plait.read(root / "d").save_catalog(root / "catalog")
    assert list(plait.read(root / "d", catalog=root / "catalog")) == sample(50)
    assert not [name for name in root.fs.find(root.path) if "_work" in name or ".lock" in name]


@on(*BUCKETS)
def test_a_url_that_names_a_version_gives_that_version(place):
    first = place.put("a.csv", b"a,b\n1,2\n")
    assert list(place.read("a.csv")) == [{"a": 1, "b": 2}]
    place.put("a.csv", b"a,b\n3,4\n")
    for mark in {"s3": ["?versionId="], "gs": ["#", "?generation="], "az": ["?versionid="]}[place.kind]:
        data = place.read(f"a.csv{mark}{first}")
        place.put("a.csv", b"a,b\n5,6\n7,8\n")
        assert list(data) == [{"a": 1, "b": 2}]
    assert len(place.read("a.csv")) == 2


@on(*BUCKETS)
@pytest.mark.parametrize("marker", ["top/d", "top/d/"])
def test_an_empty_object_of_a_folder_s_name_hides_nothing(place, marker):
    place.put(marker, b"")
    place.put("top/d/a.jsonl", jsonl(sample(5)))
    for path in "top/d", "top/d/", "top", "top/d/*", "top/*/a.jsonl", "**/*.jsonl":
        assert list(place.read(path)) == sample(5), path


@on(*BUCKETS)
def test_a_name_that_is_a_file_and_a_folder_is_refused_with_the_way_to_each(place):
    place.put("top/d", jsonl(sample(2)))
    place.put("top/d/a.jsonl", jsonl(sample(3, 2)))
    with pytest.raises(plait.ConfigError, match=r"a file and a folder\. Name the file, or the folder as \S+top/d/\."):
        place.read("top")
    assert list(plait.read([place.url("top/d"), place.url("top/d/")], storage_options=place.options)) == sample(5)


@on(*BUCKETS)
def test_keys_with_two_slashes_are_refused_with_the_ways_out(place):
    keys = ["d/1.jsonl", "d//2.jsonl", "d/sub//3.jsonl"]
    for index, key in enumerate(keys):
        place.put(key, jsonl(sample(1, index)))
    place.put("d//_SUCCESS", b"")
    for path, key in ("d", keys[1]), ("d/*.jsonl", keys[1]), ("**/*.jsonl", keys[1]), ("d/sub", keys[2]):
        with pytest.raises(plait.ConfigError, match=f"{key} has two slashes"):
            place.read(path)
    assert list(place.read("d/1*.jsonl")) == sample(1)
    assert list(plait.read(list(map(place.url, keys)), storage_options=place.options)) == sample(3)
    for index in 1, 2:
        place.put(keys[index].replace("//", "/"), jsonl(sample(1, index)))
        place.put(keys[index], None)
    assert list(place.read("d")) == sample(3)


@on("s3")
def test_the_requester_pays_for_every_request(place):
    place.put("d/a.jsonl", jsonl(sample(5)))
    place.server.fault = lambda request: None if request.headers["x-amz-request-payer"] else (403, "AccessDenied")
    with pytest.raises(plait.DataError, match="is denied"):
        place.read("d")
    place.options = {**place.options, "requester_pays": True}
    assert list(place.read("d").cache(place.url("out"), storage_options=place.options)) == sample(5)


@on("gs")
def test_new_metadata_is_no_change_of_content(place):
    place.put("a.jsonl", jsonl(sample(5)))
    data = place.read()
    place.server.metageneration += 1
    assert list(data) == sample(5)


@on("http")
def test_a_server_without_ranges_gives_the_right_rows_and_a_warning(place, tmp_path):
    place.put("a.parquet", stored := encoded(noise(3000), "parquet", 1000))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert list(place.read("a.parquet?download=1")) == noise(3000)
    place.server.ranges = False
    with pytest.warns(UserWarning, match="ignores ranges.*read the copies"):
        assert list(place.read("a.parquet")) == noise(3000)
    assert state_of(plait.read(write(tmp_path / "a.parquet", stored))) == state_of(place.read("a.parquet"))


@on("http")
def test_a_server_that_is_down_is_not_taken_for_a_missing_file(place):
    place.server.fault = lambda request: "drop"
    with pytest.raises(plait.DataError, match="failed 10 times"):
        place.read("a.jsonl")


@on("ftp")
def test_a_closed_connection_is_opened_again_and_a_refusal_is_no_empty_folder(place):
    place.put("open/a.jsonl", jsonl(sample(5)))
    place.put("secret/a.jsonl", jsonl(sample(5)))
    place.ftp.handler.timeout = 0.2
    data = place.read("open")
    while len(place.ftp.ioloop.socket_map) > 1:
        time.sleep(0.05)
    assert list(data) == sample(5)
    place.ftp.handler.authorizer.override_perm("me", str(place.folder / "secret"), "")
    with pytest.raises(plait.DataError, match=f"Access to {place.root}/secret is denied"):
        place.read()
    with pytest.raises(plait.DataError, match="is denied"):
        plait.read(place.url("open"), storage_options={"username": "me", "password": "wrong"})


@on("s3", "http")
@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_may_be_remote_itself(place, kind):
    url, options = f"{kind}://*.jsonl::{place.url('a')}", {place.kind: place.options}
    for first in 10, 20:
        place.put("a", places.archived(kind, {"a.jsonl": jsonl(noise(3, first))}))
        assert list(plait.read(url, storage_options=options)) == noise(3, first)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_damaged_or_missing_archive_is_an_error_at_once(kind, tmp_path):
    with pytest.raises(plait.ConfigError, match="Nothing matches"):
        plait.read(f"{kind}://a.jsonl::{tmp_path / 'a'}")
    with pytest.raises(plait.DataError, match="cannot be reached"):
        plait.read(f"{kind}://a.jsonl::{write(tmp_path / 'a', 'Not an archive. ' * 100)}")


def test_a_link_in_a_tar_is_read_or_refused_but_never_empty(tmp_path):
    os.link(write(tmp_path / "d/1.jsonl", sample(2)), tmp_path / "d/2.jsonl")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "d", ".")
    url = f"tar://./{{}}::{tmp_path}/a.tar.gz".format
    try:
        assert list(plait.read(url("*.jsonl"))) == 2 * sample(2)
    except plait.DataError as error:  # older releases of fsspec give no size for a link
        assert "is a link or a device. Name the file that it stands for" in str(error)
    assert list(plait.read(url("1.jsonl"))) == sample(2)
