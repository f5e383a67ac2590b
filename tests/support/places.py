"""An empty folder on each filesystem that the manual names, with one interface."""

import io
import itertools
import logging
import os
import tarfile
import threading
import uuid
import zipfile
from contextlib import contextmanager

import fsspec
import pytest
from support import clouds, hub, servers
from support.files import write

import plait


class Place:
    """`put(name, data)` stores a file, and `put(name, None)` deletes it. `server` is a `servers.Server`, or None."""

    def __init__(self, root, put, options=None, server=None, chain=""):
        self.root, self.put, self.options, self.server, self.chain = root, put, options or {}, server, chain

    def url(self, path=""):
        return f"{self.root}/{path}{self.chain}"

    def read(self, path="", **options):
        return plait.read(self.url(path), storage_options=self.options, **options)


def s3_bucket(proxy, client):
    name = uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})

    def put(key, data):
        if data is None:
            return client.delete_object(Bucket=name, Key=key)
        return client.put_object(Bucket=name, Key=key, Body=data)["VersionId"]

    proxy.reset()
    return Place(f"s3://{name}", put, proxy.options, proxy)


@contextmanager
def cloud(kind):
    with {"gs": clouds.Gcs, "az": clouds.Azure}[kind]() as server:
        put = lambda key, data: server.latest.pop(key) if data is None else server.put(key, data)  # noqa: E731
        yield Place(f"{kind}://bucket", put, server.options, server)


@contextmanager
def web():
    with servers.Web() as server:
        yield Place(f"{server.address}/top", lambda name, data: server.files.update({f"top/{name}": data}), {}, server)


@contextmanager
def repository():
    with hub.Hub() as server:
        server.commit("me/data", {})
        put = lambda name, data: server.commit("me/data", {name: data})  # noqa: E731
        yield Place("hf://datasets/me/data", put, server.options, server)


@contextmanager
def memory():
    root, fs = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    yield Place(
        root, lambda name, data: fs.rm_file(f"{root}/{name}") if data is None else fs.pipe_file(f"{root}/{name}", data)
    )


@contextmanager
def ftp(folder):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

    def put(name, data):  # FTP gives times in whole seconds
        (folder / name).unlink() if data is None else os.utime(write(folder / name, data), (0, next(seconds)))

    def serve():
        while not stop.is_set():
            server.serve_forever(timeout=0.02, blocking=False, handle_exit=False)
        server.close_all()

    folder.mkdir()
    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    Handler.authorizer.add_user("me", "secret", str(folder))
    server, stop, seconds = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event(), itertools.count(10**9)
    (thread := threading.Thread(target=serve)).start()
    place = Place(f"ftp://127.0.0.1:{server.address[1]}", put, {"username": "me", "password": "secret"})
    place.ftp, place.folder = server, folder
    try:
        yield place
    finally:
        stop.set()
        thread.join()


def archived(kind, files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") if kind == "zip" else tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.writestr(name, data) if kind == "zip" else archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


@contextmanager
def archive(kind, path):
    files, seconds = {}, itertools.count(10**9)

    def put(name, data):
        files.pop(f"top/{name}") if data is None else files.update({f"top/{name}": data})
        os.utime(write(path, archived(kind, files)), (0, next(seconds)))

    yield Place(f"{kind}://top", put, chain=f"::{path}")


def on(*kinds):
    """Runs a test with the fixture `place` on each of these filesystems."""
    marked = [pytest.param(kind, marks=[pytest.mark.cloud] * (kind in ("gs", "az"))) for kind in kinds]
    return pytest.mark.parametrize("place", marked, indirect=True)
