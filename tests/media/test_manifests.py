"""Pictures and recordings that a manifest names, decoded after `load_files`."""

import json
from pathlib import Path

import pytest
from support.files import write
from support.manifests import manifest, opened_files
from support.media import flat, number_in, recorded, tone

import plait

opened = pytest.fixture(opened_files, name="opened")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def speech(folder="d", count=24):
    rows = [{"audio": f"{n}.wav", "duration": (1 + n % 4) / 100, "text": str(n)} for n in range(count)]
    for row in rows:
        write(Path(folder, row["audio"]), recorded(tone(row["duration"])))
    return manifest(f"{folder}/manifest.json", rows)


def test_common_voice_names_files_in_its_folder_of_clips():
    write(Path("cv/clips/a.mp3"), recorded(tone(1, 16_000), 16_000, "MP3"))
    Path("cv/train.tsv").write_text("client_id\tpath\tsentence\tup_votes\nabc\ta.mp3\tHello.\t2\n")
    with pytest.raises(
        plait.DataError, match=r"train\.tsv, line 2: cannot decode 'path': 'a\.mp3': .*cv/a\.mp3 is missing"
    ):
        plait.read("cv/train.tsv").load_files("path").decode_audio("path").head()
    assert (
        len(plait.read("cv/train.tsv").load_files("path", root="cv/clips").decode_audio("path").head()[0]["path"])
        == 16_000
    )


def test_llava_s_rows_without_a_picture_pass_through_maps_and_caches():
    write(Path("images/coco/7.png"), flat(7))
    Path("llava.json").write_text(json.dumps([{"id": "a", "image": "coco/7.png"}, {"id": "b"}]))
    loaded = plait.read("llava.json").load_files("image", root="images")
    for data in loaded, loaded.map(dict), loaded.cache("kept"), plait.read("kept"):
        assert [row["image"] and number_in(row["image"]) for row in data.decode_images("image")] == [7, None]
    silent = plait.from_rows({"audio": [None], "offset": [1]}).load_files("audio", root=".")
    assert silent.decode_audio("audio", offset="offset").head() == [
        {"audio": None, "offset": 1, "audio_sample_rate": None}
    ]


@pytest.mark.parametrize("mixed", [False, True])
def test_the_decoder_replaces_a_row_whose_file_is_missing(mixed):
    data = speech(count=4).load_files("audio")
    Path("d/2.wav").unlink()
    if mixed:
        other = plait.from_rows([{"audio": {"bytes": recorded(tone()), "path": "own"}, "text": "own"}])
        data = plait.mix({"a": data, "b": other})
    with pytest.warns(UserWarning, match=r"manifest\.json, line 3: .*d/2\.wav is missing"):
        (batch,) = plait.Loader(data.decode_audio("audio", on_error="replace"), 4 + mixed)
    assert len(batch["text"]) == 4 + mixed and "2" not in batch["text"]


@pytest.mark.parametrize(
    "finish", [lambda data: data, lambda data: data.tokenize("bytes"), lambda data: data.map(dict)]
)
def test_a_budget_of_seconds_reads_no_file_to_plan(finish, opened):
    data = finish(speech(count=200).load_files("audio").decode_audio("audio", duration="duration"))
    assert len(plait.Loader(data.shuffle(), plait.Budget(0.2, by="duration"))) > 20
    assert len(opened) <= 32  # which show what a function does to the columns


def test_measured_headers_are_read_again_once_a_file_has_changed():
    def longest():
        loader = plait.Loader(data, plait.Budget(1000, by="audio"))
        return max(len(batch["audio"]) * max(map(len, batch["audio"])) for batch in loader)

    data = speech().load_files("audio").decode_audio("audio")
    assert longest() <= 1000
    write(Path("d/0.wav"), recorded(tone(0.12)))
    assert longest() <= 1000


def test_a_column_of_paths_is_sent_to_load_files():
    with pytest.raises(plait.ConfigError, match=r"call load_files\('audio'\) first"):
        speech(count=1).decode_audio("audio")
