"""The commands on tar shards, media folders and Parquet files of pictures."""

import base64
import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image
from support.files import write
from support.media import by_ffmpeg, encoded, flat, number_in, pixels, recorded, run_with_room, tone
from support.servers import Web
from support.shards import tar

import plait

COUNT, BAD = 40, (0, 7, 8, 39)
PAGE = b"<svg onload=alert(1)>There is no such picture.</svg>"


def pictures(bad=()):
    return [PAGE if number in bad else flat(number) for number in range(COUNT)]


def shards(files, changed=()):
    """Like the next two, it writes `d`, and gives the column of pictures and each one's file, row and key."""
    for shard in 0, 1:
        members = {}
        for n in range(20 * shard, 20 * shard + 20):
            members |= {f"k{n}.png": files[n], f"k{n}.cls": b"%d" % n, f"k{n}.json": b'{"n": 1}'}
        members |= {name: data for name, data in dict(changed).items() if name in members}
        write(Path(f"d/s-{shard}.tar"), tar(members.items()))
    return "png", [(f"d/s-{n // 20}.tar", n % 20, f"k{n}") for n in range(COUNT)]


def folder(files):
    for number, data in enumerate(files):
        write(Path(f"d/{number}.png"), data)
    return "image", [(f"d/{n}.png", 0, None) for n in range(COUNT)]


def parquet(files):
    Path("d").mkdir()
    cells = [{"bytes": data, "path": f"{number}.png"} for number, data in enumerate(files)]
    pq.write_table(pa.table({"image": cells}), "d/a.parquet", row_group_size=16)
    return "image", [("d/a.parquet", n, None) for n in range(COUNT)]


stores = pytest.mark.parametrize("store", [shards, folder, parquet])


def recipe(*steps, source="d"):
    Path("r.yaml").write_text(yaml.safe_dump({"global_batch_size": 8, "source": source, "steps": list(steps)}))


def decoding(name, **options):
    return {"decode_images": {"column": name, "size": 4, **options}}


def places(result):
    return [(bad["file"], bad["row"], bad["key"]) for bad in result.json["bad_records"]]


@stores
def test_verify_lists_every_picture_that_cannot_be_decoded(cli, store):
    name, where = store(pictures(BAD))
    recipe("shuffle", "repeat", decoding(name))
    result = cli("verify r.yaml --json")
    assert result.code == 1 and places(result) == [where[n] for n in BAD]
    assert all("does not start as a picture" in bad["cause"] for bad in result.json["bad_records"])


@stores
@pytest.mark.slow
def test_pictures_that_the_recipe_replaces_are_listed_and_pass(cli, store):
    name, where = store(pictures(BAD))
    recipe("shuffle", "repeat", decoding(name, crop="random", on_error="replace"))
    result = cli("verify r.yaml --steps 6 --json")
    assert (result.code, result.err, places(result)) == (0, "", [where[n] for n in BAD])
    assert all(bad["skipped"] for bad in result.json["bad_records"])
    assert list(result.json["checks"].values()) == [True] * 4


def test_more_failures_than_a_run_would_replace_do_not_pass(cli):
    shards(pictures(range(25)))
    recipe(decoding("png", on_error="replace"))
    result = cli("verify r.yaml")
    assert result.code == 1 and result.out.count("(replaced)") == 25
    assert "d/s-1.tar, row 5 (key 'k24'): cannot decode 'png'" in result.out
    assert "fails on 25 of 40 rows" in result.out


def test_a_cut_shard_and_unreadable_values_hide_no_other_fault(cli):
    _, where = shards(pictures([2, 30]), {"k1.cls": b"cat", "k3.json": b"{", "k4.cls": b"1.5"})
    write(Path("d/s-0b.tar"), Path("d/s-1.tar").read_bytes()[:2100])
    recipe("shuffle", decoding("png", on_error="replace"))
    result = cli("verify r.yaml --json")
    cut, *others = result.json["bad_records"]
    assert result.code == 1 and "d/s-0b.tar" in cut["cause"]
    assert places(result)[1:] == [where[n] for n in (1, 2, 3, 4, 30)]
    assert [bad["skipped"] for bad in others] == [False, True, False, False, True]
    assert others[2]["cause"].startswith("the field 'json' cannot be read")


def test_every_missing_file_of_a_folder_is_listed_once_and_the_rest_are_decoded(cli):
    folder(pictures([7]))
    names = ["0.png", "gone.png", "7.png", "../out.png", "1.png"]
    Path("d/metadata.jsonl").write_text("".join(json.dumps({"file_name": name}) + "\n" for name in names))
    recipe(decoding("image"))
    found = cli("verify r.yaml --json").json["bad_records"]
    assert [(bad["file"], bad["line"]) for bad in found] == [("d/metadata.jsonl", line) for line in (2, 4, 3)]
    for bad, words in zip(found, ["d/gone.png is missing", "leads out", "'7.png': it does not start"], strict=True):
        assert words in bad["cause"]


def test_later_steps_are_verified_on_the_rows_that_decode(cli):
    def check(row):
        if number_in(row["png"]) == 9:
            raise ValueError("too dark")
        return row

    plait.register("checked")(lambda dataset: dataset.map(check))
    _, where = shards(pictures(BAD))
    recipe({"filter": "cls > 0"}, decoding("png", on_error="replace"), "checked")
    result = cli("verify r.yaml --json")
    assert places(result) == [where[n] for n in (7, 8, 9, 39)]
    assert [bad["skipped"] for bad in result.json["bad_records"]] == [True, True, False, True]


@pytest.mark.slow
def test_a_mix_of_pictures_and_recordings_is_verified(cli):
    shards(pictures([7]))
    for number in range(9):
        write(Path(f"clips/{number}.wav"), recorded(tone())[: 100 if number == 4 else None])
    Path("both.py").write_text(
        "import plait\n"
        "plait.register('silent')(lambda data: data.map(lambda row: {'image': row['png'], 'audio': None}))\n"
        "plait.register('dark')(lambda data: data.map(lambda row: {'image': None, 'audio': row['audio']}))\n"
    )
    audio = {"decode_audio": {"column": "audio", "sample_rate": 4000, "on_error": "replace"}}
    sources = {
        "a": {"path": "d", "steps": [decoding("png", on_error="replace"), "silent"]},
        "b": {"path": "clips", "steps": [audio, "dark"]},
    }
    Path("r.yaml").write_text(yaml.safe_dump({"global_batch_size": 8, "sources": sources}))
    result = cli("verify r.yaml --steps 4 --import both.py --json")
    assert result.code == 0 and places(result) == [("d/s-0.tar", 7, "k7"), ("clips/4.wav", 0, None)]
    rows = [row["columns"] for row in cli("peek r.yaml --import both.py --json").lines]
    assert {(row["image"], row["audio"]) for row in rows} == {
        ("uint8[4, 4, 3]", None),
        (None, "float32[400] (0.10 s at 4,000 Hz)"),
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_verify_holds_few_decoded_pictures_at_a_time(tmp_path):
    large = encoded(np.zeros((1500, 1500, 3), np.uint8), "JPEG")  # 160 of them take a gigabyte
    write(tmp_path / "s.tar", tar((f"{n}.jpg", large if n < 159 else PAGE) for n in range(160)))
    (tmp_path / "r.yaml").write_text("global_batch_size: 8\nsource: s.tar\nsteps: [{decode_images: jpg}, small]\n")
    setup = (
        "import plait, plait.cli, plait.media.images\n"
        "plait.register('small')(lambda data: data.map(lambda row: {'n': row['jpg'].size}))"
    )
    code = "try: plait.cli.main(['verify', 'r.yaml'])\nexcept SystemExit: pass"
    assert "(key '159'): cannot decode" in run_with_room(setup, code, 400, tmp_path)


def test_verify_reads_no_local_file_that_remote_data_names(cli):
    write(Path("mine.png"), flat(1))
    pq.write_table(pa.table({"image": [{"bytes": None, "path": "mine.png"}]}), "a.parquet")
    with Web() as web:
        web.files["a.parquet"] = Path("a.parquet").read_bytes()
        recipe(decoding("image"), source=f"{web.address}/a.parquet")
        assert places(cli("verify r.yaml --json")) == [(f"{web.address}/a.parquet", 0, None)]


@stores
def test_inspect_gives_a_pictures_format_and_size_in_place_of_its_bytes(cli, store):
    photo = encoded(pixels(48, 64), "JPEG")
    name, _ = store([photo, PAGE, *pictures()[2:]])
    expected = [f"<JPEG 64 x 48, {len(photo):,} bytes>", f"<{len(PAGE)} bytes>"]
    cells = [row[name] for row in cli("inspect d --rows 2 --json").json["sample"]]
    assert [cell if store is shards else cell["bytes"] for cell in cells] == expected
    out = cli("inspect d").out
    assert all(each in out for each in expected) and "b'" not in out


def test_inspect_gives_a_recordings_length_and_without_the_libraries_its_size(cli, monkeypatch):
    write(Path("d/a.wav"), recorded(np.zeros((12_000, 2))))
    assert "audio: {'bytes': <WAV 1.50 s at 8,000 Hz, stereo, 48.0 kB>, 'path': 'a.wav'}" in cli("inspect d").out
    write(Path("e/a.m4a"), by_ffmpeg(tone(1, 16_000), "ipod", "alac"))
    write(Path("e/b.mp3"), recorded(tone(1), format="MP3") * 2)
    assert all(each in cli("inspect e").out for each in ("<ALAC 1.00 s at 16,000 Hz, mono", "<MP3 2.00 s at 8,000 Hz"))
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "{'bytes': <48.0 kB>" in cli("inspect d").out


@pytest.mark.parametrize(
    ("steps", "shown"),
    [
        ([decoding("png", size=[4, 5])], "uint8[4, 5, 3]"),
        ([decoding("png", size=None)], "uint8[6, 8, 3]"),
        ([decoding("png", size=None), {"cache": "cached"}], "uint8[6, 8, 3]"),
        ([], f"<PNG 8 x 6, {len(flat(0))} bytes>"),
    ],
    ids=["resized", "whole", "cached", "undecoded"],
)
def test_peek_prints_no_pixels(cli, steps, shown):
    shards(pictures())
    recipe(*steps)
    assert cli("peek r.yaml --json").lines[0]["columns"] == {"__key__": "k0", "png": shown, "cls": 0, "json": {"n": 1}}
    assert f"  png: {shown}\n" in cli("peek r.yaml").out
    if Path("cached").exists():
        assert f"  png: {shown}\n" in cli("inspect cached").out


@pytest.mark.parametrize(
    ("rate", "shown"), [(None, "float32[2000] (0.25 s at 8,000"), (400, "float32[100] (0.25 s at")]
)
def test_peek_and_report_give_a_recordings_duration(cli, rate, shown):
    write(Path("d/a.wav"), recorded(tone(0.25)))
    recipe({"decode_audio": {"column": "audio", "sample_rate": rate}})
    assert f"audio: {shown}" in cli("peek r.yaml").out
    assert cli("report r.yaml --steps 1").code == 0 and f"audio: {shown}" in Path("report.html").read_text()


def test_the_report_has_a_few_small_thumbnails_made_from_pixels(cli):
    picture = Image.new("RGB", (600, 300), (200, 30, 90))
    data = encoded(picture, "JPEG", comment=PAGE)
    Path("d").mkdir()
    pq.write_table(pa.table({"pages": [[data] * 6] * 8, "text": [PAGE.decode()] * 8}), "d/a.parquet")
    recipe(decoding("pages", size=None), {"tokenize": "bytes"})
    assert cli("report r.yaml --steps 1").code == 0
    html = Path("report.html").read_text()
    sources = re.findall(r'<img src="data:image/jpeg;base64,([^"]*)"', html)
    assert len(sources) == html.count("<img") == 2 * 4
    for file in map(base64.b64decode, sources):
        thumbnail = Image.open(io.BytesIO(file))
        assert PAGE not in file and thumbnail.size == (128, 64)
        assert thumbnail.getpixel((9, 9)) == pytest.approx((200, 30, 90), abs=4)
    assert "uint8[300, 600, 3]" in html and "&lt;svg onload" in html and PAGE.decode() not in html


@stores
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_plan_report_and_bench_go_past_replaced_rows(cli, store, streaming):
    name, _ = store(pictures(BAD))
    recipe("shuffle", "repeat", *[{"shuffle_buffer": 8}] * streaming, decoding(name, on_error="replace"))
    source = cli("plan r.yaml --steps 1000 --json").lines[0]["sources"]["data"]
    assert (source["rows"], source["passes"]) == pytest.approx((8000, 200))
    assert cli("report r.yaml --steps 1000 --json").lines[0]["steps_read"] == 250  # decoding is slow, so it stops early
    steps = [each["step"] for each in cli("bench r.yaml --seconds 0.1 --json").lines[0]["steps"]]
    assert f"decode_images({name}, size=4x4, crop=center)" in steps


@pytest.mark.parametrize(("store", "held"), [(shards, False), (folder, False), (parquet, True)])
def test_plan_counts_the_pictures_in_a_window_only_where_it_holds_them(cli, store, held):
    store([encoded(pixels(60, 60, seed), "BMP") for seed in range(COUNT)])
    recipe("shuffle")
    source = cli("plan r.yaml --steps 5 --world-size 4 --json").lines[0]["sources"]["data"]
    assert (source["memory_bytes"] > COUNT * 10_000, source["read_overhead"]) == (held, 4 if held else 1)
    assert held or source["memory_bytes"] < COUNT * 100


def test_trace_gives_each_samples_key(cli):
    shards(pictures())
    recipe("shuffle", decoding("png"))
    keys = [row["columns"]["__key__"] for row in cli("peek r.yaml --step 2 --json").lines]
    heading, _, *rows = filter(str.strip, cli("trace r.yaml --step 2").out.splitlines())
    assert [line.split()[-1] for line in (heading, *rows)] == ["key", *keys]


def test_verify_names_the_document_of_a_bad_picture_that_is_decoded_after_packing(cli):
    column, where = shards(pictures(BAD))
    pack = {"length": 32, "method": "best_fit", "overflow": "drop", "carry": [column]}
    recipe({"tokenize": {"tokenizer": "bytes", "column": "__key__"}}, {"pack": pack}, decoding(column))
    assert places(cli("verify r.yaml --json")) == [where[number] for number in BAD]
