"""`load_files` on other machines: what is fetched, and where credentials go."""

import numpy as np
import pytest
from support.files import jsonl
from support.media import by_ffmpeg, encoded, recorded
from support.places import on
from support.servers import Web

import plait

pytestmark = pytest.mark.slow


def noise(seconds, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(16_000 * seconds)).astype(np.float32)


def contents(dataset):
    return [row["file"]["bytes"] for row in dataset]


@on("s3", "gs", "az", "hf", "http", "ftp", "tar", "zip", "memory")
def test_files_beside_a_manifest_are_read_with_its_options(place, tmp_path):
    place.put("d/clips/a b%.bin", b"one")
    place.put("other/b.bin", b"two")
    paths = ["clips/a b%.bin", place.url("d/clips/a%20b%25.bin" if place.kind == "http" else "d/clips/a b%.bin")]
    paths += ["../other/b.bin", "gone.bin", str(tmp_path)]
    place.put("d/m.jsonl", jsonl({"file": path} for path in paths))
    rows = place.read("d/m.jsonl")
    assert contents(rows.take(2).load_files("file").cache(tmp_path / "kept")) == [b"one", b"one"]
    assert len(rows.take(2).load_files("file").cache(tmp_path / "kept")) == 2
    for row, message in (2, "b.bin.* lies outside"), (3, "d/gone.bin.* is missing"), (4, "lies outside"):
        with pytest.raises(plait.DataError, match=f"line {row + 1}: cannot load 'file': .*{message}"):
            rows.skip(row).load_files("file").head(1)
    assert contents(rows.skip(1).take(2).load_files("file", root=place.url())) == [b"one", b"two"]
    place.put("d/clips/a b%.bin", b"One")
    with pytest.raises(plait.ConfigError, match=r"bin.* has changed since"):
        place.read("d/m.jsonl").take(2).load_files("file").cache(tmp_path / "kept")


def test_the_source_s_credentials_go_to_no_other_host():
    with Web() as own, Web() as other:
        seen = {own: [], other: []}
        for server, requests in seen.items():
            server.files["d/a.bin"] = server.address.encode()
            server.fault = lambda request, to=requests: to.append(f"{request.path} {request.headers}")
        paths = ["a.bin", f"{other.address}/d/a.bin", f"{own.address}/d/%2e%2e/a.bin", "%2e%2e/a.bin"]
        own.files |= {"d/m.jsonl": jsonl({"file": path} for path in paths), "a.bin": b"secret"}
        url = own.address.replace("://", "://me:hunter2@") + "/d/m.jsonl?token=hunter3"
        rows = plait.read(url, storage_options={"headers": {"X-Key": "hunter4"}})
        assert contents(rows.take(1).load_files("file")) == [own.address.encode()]
        assert all(each in seen[own][-1] for each in ("Basic ", "hunter3", "hunter4"))
        for row, message in (1, f"root='{other.address}'"), (2, "lies outside"), (3, "is missing"):
            with pytest.raises(plait.DataError, match=message) as caught:
                rows.skip(row).load_files("file").head(1)
            assert "hunter" not in str(caught.value)
        assert not seen[other]

        both = rows.take(2).load_files("file", root=[f"{own.address}/d", other.address])
        assert contents(both) == [own.address.encode(), other.address.encode()]
        assert "hunter" not in seen[other][0] and "Basic" not in seen[other][0] and "hunter4" in seen[own][-1]
        list(rows.take(1).load_files("file", root=f"{other.address}/d", storage_options={"headers": {"X-Own": "1"}}))
        assert "X-Own" in seen[other][-1] and "hunter" not in seen[other][-1]


@on("s3")
def test_a_cache_that_is_remote_or_of_remote_rows_needs_a_root(place, tmp_path):
    place.put("m.jsonl", jsonl([{"file": "a.bin"}]))
    (tmp_path / "m.jsonl").write_bytes(jsonl([{"file": "m.jsonl"}]))
    remote = plait.read(tmp_path / "m.jsonl").cache(place.url("kept"), storage_options=place.options)
    for data in remote, place.read("m.jsonl").cache(tmp_path / "kept"):
        with pytest.raises(plait.ConfigError, match="needs root="):
            data.load_files("file").head()


@on("s3")
@pytest.mark.parametrize("times", [None, {}, {"duration": "duration"}], ids=["bytes", "decoded", "segments"])
def test_one_rank_of_eight_fetches_its_share_side_by_side(place, times):
    file = recorded(noise(1), 16_000, "FLAC")
    for n in range(32):
        place.put(f"{n}.flac", file)
    place.put("m.jsonl", jsonl({"file": f"{n}.flac", "duration": 1.0} for n in range(32)))
    data = place.read("m.jsonl").load_files("file").shuffle()
    place.server.reset()
    place.server.delay = 0.1
    loader = plait.Loader(data if times is None else data.decode_audio("file", **times), 32, rank=3, world_size=8)
    assert [len(batch["file"]) for batch in loader] == [4]
    assert 4 * len(file) <= place.server.sent < 1.1 * 4 * len(file) and place.server.most_in_flight > 2


@on("s3")
def test_a_cache_checks_a_folder_of_many_files_by_one_listing(place, tmp_path):
    for n in range(40):
        place.put(f"clips/{n}", b"old")
    place.put("m.jsonl", jsonl({"file": f"clips/{n}"} for n in range(40)))
    data = place.read("m.jsonl").load_files("file")
    data.cache(tmp_path / "kept")
    place.put("clips/7", b"new")
    place.server.reset()
    with pytest.raises(plait.ConfigError, match="clips/7 has changed"):
        data.cache(tmp_path / "kept")
    assert len(place.server.requests) < 6


@on("s3")
@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG"])
def test_a_segment_of_a_long_recording_is_fetched_by_range(place, format):
    file = by_ffmpeg(noise(120), "ogg", "libopus") if format == "OGG" else recorded(noise(120), 16_000, format)
    place.put("long", file)
    place.put("m.jsonl", jsonl([{"file": "long", "offset": 70, "duration": 3}]))
    data = place.read("m.jsonl").load_files("file")
    (whole,) = plait.Loader(data.decode_audio("file"), 1)
    place.server.reset()
    (part,) = plait.Loader(data.decode_audio("file", offset="offset", duration="duration"), 1)
    np.testing.assert_allclose(part["file"][0], whole["file"][0][70 * 16_000 : 73 * 16_000], atol=1e-5)
    assert place.server.sent < len(file) / (3 if format == "OGG" else 15) and len(place.server.requests) < 20


def after_the_header(request):
    """So that it is a read within the decoding library that fails."""
    is_spared = "flac" not in request.path or request.command == "HEAD" or "=0-" in (request.headers["Range"] or "")
    return None if is_spared else (503, "Busy")


@on("http")
def test_a_failure_on_the_way_is_tried_again_and_never_taken_for_a_bad_row(place):
    place.put("long.flac", recorded(noise(20), 16_000, "FLAC"))
    place.put("m.jsonl", jsonl([{"file": "long.flac", "offset": 9, "duration": 1}]))
    loaded = place.read("m.jsonl").load_files("file")
    for times in {}, {"offset": "offset", "duration": "duration"}:
        data, faults = loaded.decode_audio("file", on_error="replace", **times), iter([None, "cut", (503, "Busy")] * 2)
        place.server.reset()
        expected = data.head()
        place.server.fault = lambda request, faults=faults: next(faults, None) if "flac" in request.path else None
        assert data.head() == expected
        place.server.fault = after_the_header
        with pytest.raises(plait.DataError, match=r"m\.jsonl, line 1: cannot load 'file': .* failed 10 times"):
            data.head()


@on("http")
@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "jpeg", "png"])
def test_measuring_lengths_or_shapes_fetches_headers_only(place, kind):
    is_picture = kind in ("jpeg", "png")
    pixels = np.random.default_rng(0).integers(0, 256, (400, 600, 3), np.uint8)
    file = encoded(pixels, kind) if is_picture else recorded(noise(30), 16_000, kind)
    place.put("a", file)
    place.put("m.jsonl", jsonl([{"file": "a"}] * 2))
    data = place.read("m.jsonl").load_files("file")
    if is_picture:
        loader = plait.Loader(data.decode_images("file", size=[(8, 8), (8, 12)]), 2)
    else:
        loader = plait.Loader(data.decode_audio("file"), plait.Budget(2 * 30 * 16_000, by="file"))
    place.server.reset()
    assert len(loader) == 1 and place.server.sent <= 6 * 8192 + 1000 < len(file)  # each row is sampled twice as well
    assert np.shape(next(iter(loader))["file"]) == ((2, 8, 12, 3) if is_picture else (2, 30 * 16_000))
