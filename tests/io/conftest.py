import socket
from contextlib import nullcontext

import pytest
from support import places, s3

from plait.io import remote


@pytest.fixture(scope="session")
def server():
    yield from s3.serve()


@pytest.fixture(autouse=True)
def quick_retries_on_loopback(monkeypatch):
    """A client that looks for any other host fails the test."""
    asked, look_up = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            asked.append(host)
            raise socket.gaierror(f"{host} is not for tests")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr(remote, "FIRST_WAIT", 0.0001)
    yield
    assert not asked


@pytest.fixture
def place(request, tmp_path):
    """Choose the filesystems with `places.on`."""
    kind = request.param
    opened = {
        "s3": lambda: nullcontext(places.s3_bucket(*request.getfixturevalue("server"))),
        **dict.fromkeys(["gs", "az"], lambda: places.cloud(kind)),
        "hf": places.repository,
        "http": places.web,
        "ftp": lambda: places.ftp(tmp_path / "ftp"),
        **dict.fromkeys(["tar", "zip"], lambda: places.archive(kind, tmp_path / f"archive.{kind}")),
        "memory": places.memory,
    }
    with opened[kind]() as place:
        place.kind = kind
        yield place
