"""Tar shards and media folders, read and then decoded."""

from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from checker import check, column
from support.files import write
from support.media import encoded, flat, number_in, pixels, recorded, tone
from support.servers import Web
from support.shards import tar

import plait

COUNT, BAD = 24, (5, 17)
pytestmark = pytest.mark.filterwarnings("ignore:.*Another row takes its place")


def sharded(pictures):
    """Gives the column of pictures and the place of each, as `foldered` does."""
    for shard in 0, 1:
        numbers = range(12 * shard, 12 * shard + 12)
        members = [each for n in numbers for each in ((f"k{n}.png", pictures[n]), (f"k{n}.cls", b"%d" % n))]
        write(Path(f"d/s-{shard}.tar"), tar(members))
    return "png", [rf"d/s-{n // 12}\.tar, row {n % 12 + 1} \(key 'k{n}'\)" for n in range(COUNT)]


def foldered(pictures):
    for n, picture in enumerate(pictures):
        write(Path(f"d/{n:02}/{n}.png"), picture)
    return "image", [rf"d/{n:02}/{n}\.png" for n in range(COUNT)]


@pytest.fixture(params=[sharded, foldered])
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def damaged(pictures):
    return [picture[:40] if number in BAD else picture for number, picture in enumerate(pictures)]


def labels(batches):
    return column(batches, "cls" if "cls" in batches[0] else "label")


@pytest.mark.slow
def test_random_crops_and_stand_ins_are_the_same_on_any_ranks_and_after_a_resume(store):
    name, _ = store(damaged([encoded(pixels(seed=n)) for n in range(COUNT)]))
    data = plait.read("d").shuffle().repeat().decode_images(name, size=4, crop="random", on_error="replace")
    batches = check(data, 8, count=6, worlds=(2, 3, 8))
    assert set(labels(batches)) == set(range(COUNT)) - set(BAD)
    assert len({str(crop) for crop in column(batches, name)}) > COUNT  # each pass crops anew


def test_a_stand_in_brings_its_own_label_and_trace_names_it(store):
    name, places = store(damaged(list(map(flat, range(COUNT)))))
    loader = plait.Loader(plait.read("d").shuffle().decode_images(name, size=4, on_error="replace"), COUNT)
    with pytest.warns(UserWarning, match="Another row takes its place") as warned:
        batch = next(iter(loader))
    assert list(map(number_in, batch[name])) == labels([batch])
    assert len(warned) == loader.stats()["replaced_rows"] == len(BAD)
    for piece, number in zip(loader.trace(), labels([batch]), strict=True):
        assert places[number].replace("\\", "").startswith(piece["file"]) and piece["row"] in (0, number % 12)


def test_an_error_names_the_shard_and_key_or_the_file(store):
    name, places = store(damaged(list(map(flat, range(COUNT)))))
    with pytest.raises(plait.DataError, match=rf"^{places[5]}.*: cannot decode '{name}'"):
        list(plait.Loader(plait.read("d").take(12).shuffle().decode_images(name, size=4), 4))


def test_a_recipe_gives_the_batches_of_the_same_calls(store):
    name, _ = store(damaged([encoded(pixels(seed=n)) for n in range(COUNT)]))
    options = {"size": [4, 6], "crop": "random", "flip": True, "on_error": "replace"}
    steps = ["shuffle", "repeat", {"decode_images": {"column": name, **options}}]
    Path("r.yaml").write_text(yaml.safe_dump({"global_batch_size": 8, "source": "d", "steps": steps}))
    called = plait.Loader(plait.read("d").shuffle().repeat().decode_images(name, **options), 8)
    written, expected = (np.stack([b[name] for b in islice(each, 6)]) for each in (plait.load("r.yaml"), called))
    assert written.shape == (6, 8, 4, 6, 3) and (written == expected).all()


@pytest.mark.parametrize("path", ["s.tar", "clips"])
def test_recordings_are_decoded_too(path, tmp_path):
    clips = [(f"{n}.wav", recorded(tone(0.01 * n)) if n != 3 else b"RIFF" * 9) for n in range(1, 9)]
    write(tmp_path / "s.tar", tar(clips))
    for name, data in clips:
        write(tmp_path / "clips" / name, data)
    name = "wav" if path == "s.tar" else "audio"
    data = plait.read(tmp_path / path).shuffle().repeat().decode_audio(name, sample_rate=1000, on_error="replace")
    assert set(map(len, column(check(data, 4, count=2, worlds=(2,)), name))) == {10, 20, 40, 50, 60, 70, 80}


@pytest.mark.parametrize("then", [lambda rows: rows, lambda rows: rows.select_columns(["jpg", "cls"])])
def test_shards_of_two_suffixes_get_advice_that_gives_every_picture(tmp_path, then):
    for suffix, numbers in ("jpg", (0, 1)), ("png", (2, 3)):
        members = [each for n in numbers for each in ((f"{n}.{suffix}", flat(n)), (f"{n}.cls", b"%d" % n))]
        write(tmp_path / f"{suffix}.tar", tar(members))
    rows = plait.read(tmp_path)
    with pytest.raises(plait.DataError, match=r"""key '2'.* decode the column "jpg;png"\.$"""):
        list(then(rows.decode_images("jpg")))
    for dataset in rows, rows.map(dict):
        (batch,) = plait.Loader(then(dataset.shuffle().decode_images("jpg;png;webp", size=2)), 4)
        assert "png" not in batch and list(map(number_in, batch["jpg"])) == batch["cls"].tolist()
    kept = rows.decode_images("png;jpg").filter(lambda row: number_in(row["png"]) % 2).index()
    assert [row["cls"] for row in kept] == [1, 3]
    with pytest.raises(plait.ConfigError, match="needs a column 'gif'"):
        rows.decode_images("gif;webp")


def test_a_recording_may_be_under_either_suffix_and_the_first_wins(tmp_path):
    short, long = recorded(tone(0.1)), recorded(tone(0.2), format="FLAC")
    write(tmp_path / "a.tar", tar([("0.wav", short), ("1.flac", long), ("2.wav", short), ("2.flac", long)]))
    with pytest.raises(plait.DataError, match='"wav;flac"'):
        list(plait.read(tmp_path).decode_audio("wav"))
    (batch,) = plait.Loader(plait.read(tmp_path).decode_audio("wav;flac"), 3)
    assert list(map(len, batch["wav"])) == [800, 1600, 800] and list(batch) == ["__key__", "wav", "wav_sample_rate"]


def test_remote_data_never_names_a_local_file(tmp_path):
    write(mine := tmp_path / "mine.png", flat(7))
    cell = {"bytes": None, "path": str(mine)}
    pq.write_table(pa.table({"image": [cell], "images": [[cell]], "input_ids": [[1]]}), tmp_path / "a.parquet")
    local = plait.read(tmp_path / "a.parquet")
    with Web() as web:
        web.files["a.parquet"] = (tmp_path / "a.parquet").read_bytes()
        remote = plait.read(f"{web.address}/a.parquet")
        both = plait.mix({"a": local, "b": remote})
        for dataset in (
            remote.decode_images("image"),
            remote.decode_audio("images"),
            remote.map(dict).decode_images("image"),
            remote.cache(tmp_path / "kept").decode_images("image"),
            plait.read(tmp_path / "kept").decode_images("image"),
            both.decode_images("image"),
            plait.from_rows({"n": [0]}).join(remote).decode_images("image"),
            plait.from_rows({"n": [0]}).join(remote).map(dict).decode_images("image"),
            both.pack(2, method="best_fit", overflow="drop", pad_id=0, carry="images").decode_images("images"),
        ):
            with pytest.raises(plait.DataError, match="remote data may not name a file on this machine"):
                list(dataset)
        trusted = remote.map(lambda row: {"image": {"path": Path(row["image"]["path"])}})
        for dataset in local, local.cache(tmp_path / "own"), trusted, local.join(remote, prefix="far_"):
            assert [number_in(row["image"]) for row in dataset.decode_images("image")] == [7]
