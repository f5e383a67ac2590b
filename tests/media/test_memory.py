"""Reading ahead goes by what rows weigh once they are decoded. Each picture here grows from 100 bytes to 3 MB."""

import io
import threading
import weakref

import numpy as np
import pytest
from PIL import Image
from support.media import encoded

import plait
from plait.media import images

FILE = encoded(Image.new("1", (1000, 1000)))


class Alive:
    """Counts decoded pictures. They are not really decoded, so that the tests are quick and a failure is harmless."""

    def __init__(self):
        self.now, self.most, self.lock = set(), 0, threading.Lock()

    def add(self, picture):
        with self.lock:
            self.now.add(weakref.ref(token := _Token(), self.now.discard))
            self.most = max(self.most, len(self.now))
        picture.token = token
        return picture


class _Token:
    pass


class _Pixels(np.ndarray):
    pass


@pytest.fixture
def alive(monkeypatch):
    alive = Alive()
    monkeypatch.setattr(
        images, "decode", lambda *_: alive.add(np.broadcast_to(np.uint8(0), (1000, 1000, 3)).view(_Pixels))
    )
    return alive


def files():
    return plait.from_rows({"id": range(1500), "image": [FILE] * 1500})


def decoded():
    return files().decode_images("image")


def small(row):
    return {"id": row["id"]}


@pytest.mark.parametrize(
    ("build", "batch_size"),
    [
        (decoded, 2),
        (lambda: decoded().map(small), 300),
        (lambda: decoded().rename_columns({"image": "x"}).map(small, threads=2), 300),
        (lambda: plait.mix({"a": decoded()}).map(small), 2),
        (lambda: decoded().filter(lambda row: row["id"] % 300 == 0), 2),
    ],
    ids=["served", "made small", "made small later", "mixed and made small", "filtered"],
)
def test_a_loader_holds_few_decoded_pictures(alive, build, batch_size):
    assert sum(1 for _ in plait.Loader(build(), batch_size))
    assert 0 < alive.most < 100


@pytest.mark.parametrize(
    "work", [list, plait.Dataset.index, lambda rows: rows.cache("kept")], ids=["list", "index", "cache"]
)
def test_so_does_work_without_a_loader(alive, work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(work(decoded().map(small))) == 1500
    assert 0 < alive.most < 100


def test_a_pillow_image_from_a_function_weighs_its_pixels(alive):
    rows = files().map(lambda row: {"image": alive.add(Image.open(io.BytesIO(row["image"])))})
    assert sum(1 for _ in plait.Loader(rows, 2)) == 750
    assert 0 < alive.most < 100
