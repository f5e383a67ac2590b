"""The locks of cache() and index(), on stores and disks that do less than they might."""

import errno
import fcntl
import os
from itertools import count

import pytest
from support.files import rows, sample, write
from support.places import on
from upath import UPath

import plait
from plait.prepare import folder

pytestmark = pytest.mark.slow


def build(place, name="out", fail=False, step="cache"):
    calls = count()  # an index computes all these rows twice, as its sample, before it takes the lock
    data = plait.from_rows(sample(20)).map(lambda row: 1 / 0 if fail and next(calls) >= 40 * (step == "index") else row)
    return list(getattr(data, step)(place.url(name), storage_options=place.options))


@on("s3", "gs", "az")
@pytest.mark.parametrize("step", ["cache", "index"])
def test_a_build_goes_on_after_a_failure_though_its_path_looks_like_a_glob(place, step):
    place.put("runs/out1/.lock", b"elsewhere")
    with pytest.raises(plait.PlaitError, match="division"):
        build(place, "runs/out[1]", fail=True, step=step)
    assert build(place, "runs/out[1]", step=step) == sample(20)
    root = UPath(place.url(), **place.options)
    left = [name for name in root.fs.find(root.path) if "_work" in name or ".lock" in name]
    assert [name.partition("/")[2] for name in left] == ["runs/out1/.lock"]


@on("s3", "gs", "az")
@pytest.mark.parametrize("step", ["cache", "index"])
def test_without_the_right_to_delete_another_machine_goes_on(place, step, monkeypatch, tmp_path):
    place.server.fault = lambda request: (403, "AccessDenied") if request.command == "DELETE" else None
    with pytest.warns(UserWarning, match="do not allow deleting"), pytest.raises(plait.PlaitError, match="division"):
        build(place, fail=True, step=step)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    place.server.requests.clear()
    with pytest.warns(UserWarning, match="do not allow deleting"):
        assert build(place, step=step) == sample(20)
    assert len([request for request in place.server.requests if ".lock" in request]) < 12  # it has not waited
    assert build(place, step=step) == sample(20)
    if step == "cache":
        assert list(place.read("out")) == sample(20)
        with pytest.raises(plait.DataError, match="may not delete _work, delete it yourself"):
            place.read("out", on_error="skip")
        work = UPath(place.url("out/_work"), **place.options)
        for name in work.fs.find(work.path):
            place.put(name.partition("/")[2], None)
        assert list(place.read("out", on_error="skip")) == sample(20)


@on("s3", "gs", "az")
@pytest.mark.parametrize("lease", [b"", b"elsewhere\n1"])
def test_a_lock_that_nobody_renews_is_taken_over(place, lease, monkeypatch):
    monkeypatch.setattr(folder, "LEASE_SECONDS", 0.3)
    place.put("out/.lock", lease)
    assert build(place) == sample(20)
    assert not UPath(place.url("out/.lock"), **place.options).exists()


@on("s3")
@pytest.mark.parametrize("answer", [(409, "ConditionalRequestConflict"), (412, "PreconditionFailed"), (412, "")])
def test_a_conflict_over_the_lock_means_that_it_is_held(place, answer, monkeypatch):
    monkeypatch.setattr(folder, "LEASE_SECONDS", 6.0)
    answers = iter([answer] * 2)
    place.server.fault = lambda request: next(answers, None) if request.headers["If-None-Match"] == "*" else None
    assert build(place) == sample(20)
    assert next(answers, None) is None


@on("s3")
def test_a_server_without_conditional_writes_takes_a_cache(place):
    place.server.fault = lambda request: (501, "NotImplemented") if request.headers["If-None-Match"] else None
    assert build(place) == sample(20)


def test_a_disk_without_locks_is_no_reason_to_hang(plait_cache, tmp_path, monkeypatch):
    def flock(descriptor, operation):
        if "nfs" in os.readlink(f"/proc/self/fd/{descriptor}").split("/"):
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        real(descriptor, operation)

    real, path = fcntl.flock, write(tmp_path / "a.jsonl", sample(3))
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "nfs"))
    with pytest.warns(UserWarning, match="No locks available.*Set PLAIT_CACHE to a folder on a local disk"):
        assert rows(path) == sample(3)
    monkeypatch.setenv("PLAIT_CACHE", str(plait_cache))
    with pytest.raises(plait.ConfigError, match=r"No locks available.*on a filesystem with locks"):
        plait.read(path).cache(tmp_path / "nfs/out")
    assert list(plait.read(path).cache(tmp_path / "out")) == sample(3)
