"""Caches on a real S3 server."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from checker import numbered
from support.caches import command, contents, corpus

import plait
from plait.prepare import folder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* was cached with ")]


def test_a_remote_cache_has_the_bytes_and_the_order_of_a_local_one(bucket, tmp_path):
    data = plait.read(corpus(tmp_path / "web", 900)).tokenize("bytes").pack(64)
    here, there = data.cache(tmp_path / "out"), data.cache(f"{bucket.url}/out", storage_options=bucket.options)
    assert bucket.contents("out/") == contents(tmp_path / "out")
    assert list(here.shuffle()) == list(there.shuffle())
    loaders = [plait.Loader(each, 600) for each in (data, there)]
    assert all(next(iter(loader)) for loader in loaders) and loaders[0].trace() == loaders[1].trace()
    bucket.client.delete_object(Bucket=bucket.name, Key="out/00001-0.arrow")
    with pytest.warns(UserWarning, match="Writing 00001-0"):
        data.cache(f"{bucket.url}/out/", storage_options=bucket.options)
    assert bucket.contents("out/") == contents(tmp_path / "out")


def test_a_remote_cache_keeps_objects_as_written(bucket):
    rows = [{"call": {"b": 0.5, "a": "x"}}, {"call": {"a": None, "b": 3}}]
    there = plait.from_rows(rows).cache(f"{bucket.url}/out", storage_options=bucket.options)
    clashing = plait.from_rows([{"call": {"a": 1}}])  # makes the mix JSON-valued, so that its rows show the originals
    assert sorted(map(repr, plait.mix({"a": there, "b": clashing}))) == sorted(map(repr, [*rows, *clashing]))


def test_a_missing_bucket_and_foreign_objects_are_refused(bucket):
    with pytest.raises(plait.ConfigError, match="Cannot write to s3://no-such-bucket"):
        numbered(3).cache("s3://no-such-bucket/out", storage_options=bucket.options)
    bucket.put("out/a.jsonl", b"{}")
    with pytest.raises(plait.ConfigError, match=r"holds a\.jsonl"):
        numbered(3).cache(f"{bucket.url}/out", storage_options=bucket.options)


SCRIPT = """
import os, sys, plait
plait.from_rows({"id": range(900)}).map(lambda row: print(row["id"]) or row).cache(sys.argv[1], version=1)
"""


def test_of_many_machines_one_writes(bucket, tmp_path):
    machines = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, f"{bucket.url}/out"],
            env=os.environ | bucket.env | {"PLAIT_CACHE": str(tmp_path / name)},
            stdout=subprocess.PIPE,
        )
        for name in "abc"
    ]
    assert sorted(len(machine.communicate()[0].split()) for machine in machines) == [0, 0, 900]
    assert [machine.returncode for machine in machines] == [0, 0, 0]


def test_another_machines_lock_holds_while_it_is_renewed(bucket, monkeypatch):
    monkeypatch.setattr(folder, "LEASE_SECONDS", 2.0)
    writer = threading.Thread(
        target=numbered(3).cache, args=[f"{bucket.url}/out"], kwargs={"storage_options": bucket.options}
    )
    for beat in range(15):
        bucket.put("out/.lock", b"elsewhere\n%d" % beat)
        if not beat:
            writer.start()
        time.sleep(0.2)
    assert list(bucket.contents("out/")) == [".lock"]
    writer.join()
    assert list(bucket.contents("out/")) == ["00000-0.arrow", "_cache.json", "_places/00000-0.places"]


def test_prepare_goes_from_s3_to_s3_and_on_after_a_kill(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in contents(corpus("web", 1500)).items():
        bucket.put(f"web/{name}", data)
    steps = "[{watched: {folder: ., fatal_row: 1200, victim: command}}, {tokenize: bytes}, {pack: 64}]"
    Path("r.yaml").write_text(f"global_batch_size: 4\nsource: {bucket.url}/web\nsteps: {steps}")
    arguments = "prepare", "r.yaml", "--out", f"{bucket.url}/out", "--import", Path(__file__).with_name("steps.py")
    command(*arguments, "--workers", 2, env=bucket.env, status=-signal.SIGKILL)
    command(*arguments, "--workers", 2, env=bucket.env)
    assert len(Path("rows").read_text().splitlines()) <= 1500 + 2 * 512 + 1000  # and the check's sample
    plait.read(f"{bucket.url}/web", storage_options=bucket.options).map(dict).tokenize("bytes").pack(64).cache("python")
    assert bucket.contents("out/data/") == contents("python")
    assert f"path: {bucket.url}/out/data".encode() in bucket.contents("out/")["recipe.yaml"]
