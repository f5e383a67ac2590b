"""S3, in more depth than the suite that all filesystems share."""

import gzip
import itertools
import json
import uuid

import pytest
from checker import check, column
from support.files import batches, encoded, jsonl, large_catalog_files, noise, output, sample, start, state_of, write

import plait

pytestmark = pytest.mark.slow


class Bucket:
    def __init__(self, proxy, client):
        self.proxy, self.client, self.name = proxy, client, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def read(self, path="", **options):
        return plait.read(f"{self.url}/{path}", storage_options=self.proxy.options, **options)


@pytest.fixture
def bucket(server):
    server[0].reset()
    return Bucket(*server)


def test_remote_data_gives_the_batches_and_state_of_its_local_copy(bucket, tmp_path):
    kinds = ["jsonl", "json", "csv", "parquet", "arrow", "arrows", "feather"]
    files = {f"d[1]/part-{i * 2}.{kind}": encoded(noise(600, 600 * i), kind, 200) for i, kind in enumerate(kinds)}
    files["d[1]/sub/more.jsonl.gz"] = gzip.compress(jsonl(noise(10, 5000)))
    for name, data in {**files, "d[1]/_SUCCESS": b"", "d[1]/README.md": b"Hello"}.items():
        bucket.put(name, data)
        write(tmp_path / name, data)
    bucket.put("d[1]/", b"")
    here, there = plait.read(tmp_path / "d[1]").shuffle(), bucket.read("d[1]").shuffle()
    assert len(there) == 4210
    assert batches(there) == batches(here)
    assert state_of(there) == state_of(here)
    assert list(bucket.read("d[1]/*.parquet")) == list(bucket.read("d[1]/part-6.parquet")) == noise(600, 1800)
    assert list(bucket.read("**/*.gz")) == noise(10, 5000)


def test_remote_data_keeps_the_promise(bucket):
    bucket.put("a.parquet", encoded(sample(60), "parquet", 30))
    check(bucket.read().shuffle(), 24, count=2, worlds=(3,))


def test_one_rank_of_8_downloads_about_an_eighth_and_only_its_columns(bucket):
    files = [encoded(noise(4000, 4000 * i, 1000), "parquet", 100) for i in range(2)]
    for index, data in enumerate(files):
        bucket.put(f"{index}.parquet", data)
    data = bucket.read()
    assert bucket.proxy.sent < sum(map(len, files)) * 0.06
    bucket.proxy.reset()
    served = batches(data.shuffle(window=1600), rank=3, world_size=8, last="drop")
    assert len(column(served)) == 1000
    assert bucket.proxy.sent < sum(map(len, files)) * 0.16
    bucket.proxy.reset()
    assert column(batches(bucket.read(columns=["id"]))) == list(range(8000))
    assert bucket.proxy.sent < sum(map(len, files)) * 0.05


def test_files_are_scanned_with_one_request_each_and_fetched_concurrently(bucket):
    for index in range(48):
        bucket.put(f"{index}.parquet", encoded(sample(10, 10 * index), "parquet"))
    bucket.proxy.delay = 0.1
    data = bucket.read("*.parquet")
    assert (len(bucket.proxy.requests), bucket.proxy.most_in_flight > 8) == (49, True)
    bucket.proxy.most_in_flight = 0
    assert len(column(batches(data.shuffle()))) == 480
    assert bucket.proxy.most_in_flight > 8
    bucket.proxy.reset()
    bucket.read("*.parquet")
    assert len(bucket.proxy.requests) == 1


def test_passing_failures_are_retried_and_never_skipped_as_bad_data(bucket):
    bucket.put("1.jsonl", jsonl(noise(600)))
    bucket.put("2.jsonl.gz", gzip.compress(jsonl(noise(600, 600))))
    bucket.put("3.parquet", encoded(noise(600, 1200), "parquet", 300))
    faults = itertools.cycle(["cut", (503, "SlowDown"), (500, "InternalError"), "drop", (400, "RequestTimeout")])
    tries = {}

    def fault(request):
        key = request.command, request.path, request.headers["Range"]
        tries[key] = tries.get(key, 0) + 1
        return next(faults) if tries[key] % 3 and request.command == "GET" else None

    bucket.proxy.fault = fault
    assert list(bucket.read(on_error="skip")) == noise(600) + noise(600, 600) + noise(600, 1200)


@pytest.mark.parametrize(
    ("fault", "requests", "message"),
    [((403, "AccessDenied"), 1, "is denied"), ((404, "NoSuchKey"), 1, "no longer there"), ("cut", 10, "10 times")],
)
def test_retries_have_a_limit_and_spare_denied_or_missing_objects(bucket, fault, requests, message):
    bucket.put("a.jsonl", jsonl(sample(5)))
    data = bucket.read(on_error="skip")
    bucket.proxy.reset()
    bucket.proxy.fault = lambda request: fault
    with pytest.raises(plait.DataError, match=rf"s3://{bucket.name}/a\.jsonl .*{message}"):
        batches(data)
    assert len(bucket.proxy.requests) == requests


def test_a_denied_or_missing_folder_is_not_taken_for_an_empty_one(bucket):
    bucket.put("open/a.jsonl", jsonl(sample(1)))
    bucket.put("secret/a.jsonl", jsonl(sample(1)))
    for path in "nothing", "*.csv":
        with pytest.raises(plait.ConfigError, match="Nothing matches"):
            bucket.read(path)
    bucket.proxy.fault = lambda request: (403, "AccessDenied") if "secret" in request.path else None
    for path in "", "*/*.jsonl", "secret/a.jsonl":
        with pytest.raises(plait.DataError, match="is denied"):
            bucket.read(path)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("count", [1, 300])
def test_an_object_that_changes_mid_run_is_an_error(bucket, kind, count):
    bucket.put("a", encoded(sample(300, 100), kind))
    data = bucket.read(on_error="skip")
    bucket.put("a", encoded(sample(count, 200), kind))
    with pytest.raises(plait.DataError, match="/a has changed"):
        list(data)
    assert list(bucket.read()) == sample(count, 200)


def test_a_profile_is_used_and_its_rotated_credentials_are_picked_up(bucket, tmp_path, monkeypatch):
    def rotate(key):
        write(tmp_path / "credentials", f"[team]\naws_access_key_id = {key}\naws_secret_access_key = secret\n")
        valid = f"Credential={key}/"
        bucket.proxy.fault = lambda it: None if valid in it.headers["Authorization"] else (400, "ExpiredToken")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    bucket.put("a.jsonl", jsonl(sample(5)))
    rotate("FIRST")
    data = plait.read(bucket.url, storage_options={**bucket.proxy.options, "profile": "team"})
    rotate("SECOND")
    assert list(data) == sample(5)
    for wrong in {"profile": "nobody"}, {"porfile": "team"}:
        with pytest.raises(plait.ConfigError, match=r"nobody|porfile"):
            plait.read(bucket.url, storage_options={**bucket.proxy.options, **wrong})


def test_a_source_survives_a_fork_and_a_pickle_after_listing(bucket):
    bucket.put("a.parquet", encoded(sample(50), "parquet", 10))
    code = """
        import json, os, pickle, sys, plait
        data = plait.read(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        before = list(data)
        if not os.fork():
            os._exit(0 if list(data) == before else 1)
        print(os.wait()[1], list(pickle.loads(pickle.dumps(data))) == before, len(before))
    """
    assert output(start(code, bucket.url, json.dumps(bucket.proxy.options))) == "0 True 50"


def test_a_rank_fetches_of_a_large_catalog_the_head_and_the_scans_of_its_own_files(bucket):
    for name, content in large_catalog_files().items():
        bucket.put(f"data/{name}", content)
    scanned, saved = bucket.read("data"), f"{bucket.url}/saved"
    scanned.save_catalog(saved)
    options = {"rank": 3, "world_size": 8, "lanes": 8}
    expected = batches(scanned.shuffle(window=2), 8, **options)
    bucket.proxy.reset()
    data, unread = bucket.read("data", catalog=saved), bucket.read("data", catalog=saved)
    assert bucket.proxy.sent < 600_000
    bucket.proxy.reset()
    assert (len(data), state_of(data), bucket.proxy.requests) == (80, state_of(scanned), [])
    assert batches(data.shuffle(window=2), 8, **options) == expected
    files = {path for path in bucket.proxy.requests if "/data/" in path}
    assert sum(path.endswith("/saved") for path in bucket.proxy.requests) == len(files) <= 10

    bucket.read("data/1*").save_catalog(saved)
    with pytest.raises(plait.DataError, match=f"The catalog {saved} has changed"):
        list(unread)
    bucket.client.delete_object(Bucket=bucket.name, Key="saved")
    with pytest.raises(plait.DataError, match=f"The catalog {saved} has been removed"):
        list(unread)
    scanned.save_catalog(saved)
    assert list(unread) == sample(80)


def test_opening_an_index_that_is_vouched_for_fetches_its_table_once_and_none_of_its_rows(tmp_path, bucket):
    data = plait.read(write(tmp_path / "a.arrow", sample(4000), 4)).tokenize("bytes")
    data.index(f"{bucket.url}/index", storage_options=bucket.proxy.options)
    bucket.proxy.reset()
    assert len(data.index(f"{bucket.url}/index", version=1, storage_options=bucket.proxy.options)) == 4000
    assert 16_000 < bucket.proxy.sent < 24_000  # the table has 16,000 bytes, and so have the rows' lengths


def test_a_catalog_and_blt_shards_can_lie_on_s3(bucket):
    shard = "done/web/model/web.chunk.00.jsonl.shard_00.arrow"
    for key, data in {
        "raw/web.chunk.00.jsonl": b"",
        shard: encoded(sample(5), "arrow"),
        f"{shard}.complete": b"",
    }.items():
        bucket.put(key, data)
    places = {"preprocess_dir": f"{bucket.url}/done", "entropy_model": "model"}
    assert list(plait.read_blt(f"{bucket.url}/raw", **places, storage_options=bucket.proxy.options)) == sample(5)
    bucket.read("done").save_catalog(f"{bucket.url}/catalog")
    assert list(bucket.read("done", catalog=f"{bucket.url}/catalog")) == sample(5)
