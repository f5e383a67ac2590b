"""Folders of pictures and recordings, and the Image and Audio columns of Hugging Face datasets."""

import shutil
import wave
from pathlib import Path
from unittest.mock import patch

import pytest
from support.files import batches, calls, rows, state_of, write
from support.shards import classes, picture, pictures

import plait
from plait.io.store import LocalStore


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recording(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames))
    return {"bytes": path.read_bytes(), "path": path.relative_to("d").as_posix()}


def contents(value):
    """With each file's bytes in place of its cell."""
    if isinstance(value, list):
        return list(map(contents, value))
    if isinstance(value, dict) and "path" in value:
        return value["bytes"] or Path(value["path"]).read_bytes()
    return {name: contents(each) for name, each in value.items()} if isinstance(value, dict) else value


def by_datasets():
    import datasets

    with patch.multiple(datasets.config, HF_HUB_OFFLINE=True, HF_UPDATE_DOWNLOAD_COUNTS=False):
        loaded = datasets.load_dataset("imagefolder", data_dir="d", split="train", cache_dir="hf")
    return contents(loaded.data.to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["Zebra/0.jpg", "c10/_DSC1.JPG", "c10/b.PNG", "c9/0.webp"],
        ["a/x/0.jpg", "a/y/1.jpg", "b/x/2.jpg"],
        ["a/0.jpg", "b/c/1.jpg"],
        ["a/0.jpg", "a/1.jpg"],
    ],
)
def test_labels_are_those_of_datasets(names):
    pictures("d", names)
    write(Path("d/a/notes.xml"), "<a/>"), write(Path("d/a/._0.jpg"), picture(9))
    ours = contents(rows("d"))
    assert len(ours) == len(names)
    assert sorted(ours, key=repr) == sorted(by_datasets(), key=repr)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_metadata_gives_the_rows_of_datasets(suffix):
    pictures("d", ["x/0.jpg", "x/1.jpg", "2.jpg", "unused.jpg"])
    table = [{"file_name": name, "text": "é", "mask_file_name": "2.jpg"} for name in ("x/1.jpg", "./x/0.jpg")]
    table = table if suffix == "csv" else [row | {"file_names": ["2.jpg", "x/0.jpg"]} for row in table]
    write(Path(f"d/metadata.{suffix}"), table)
    assert contents(rows("d")) == by_datasets()
    assert rows("d")[1]["image"] == {"bytes": picture(0), "path": "x/0.jpg"}


def test_recordings_have_the_column_audio():
    cells = [recording(Path(f"d/{name}/0.WAV"), frames) for frames, name in enumerate(["no", "yes"])]
    assert rows("d") == [{"audio": cell, "label": label} for label, cell in enumerate(cells)]
    (cover,) = pictures("d", ["cover.jpg"])
    with pytest.raises(plait.ConfigError, match='Pass format="images" or format="audio"'):
        plait.read("d")
    assert rows("d", format="images") == [{"image": cover}]
    write(Path("d/metadata.jsonl"), [{"file_names": ["yes\\0.WAV"]}, {"file_names": []}, {"file_names": None}])
    assert rows("d", format="audio") == [{"audios": [cells[1]]}, {"audios": []}, {"audios": None}]


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["Image", "Audio"])
def test_image_and_audio_columns_give_their_cells(feature):
    import datasets
    import pyarrow as pa

    cells = [*pictures("d", ["0.jpg", "1.jpg"]), {"bytes": None, "path": str(Path("d/0.jpg").resolve())}, None]
    saved = datasets.Dataset(pa.table({"x": cells})).cast_column("x", getattr(datasets, feature)(decode=False))
    saved.to_parquet("x.parquet"), saved.save_to_disk("arrow")
    for path, theirs in ("x.parquet", saved), ("arrow", datasets.load_from_disk("arrow")):
        assert rows(path) == theirs.data.to_pylist()
        assert contents(batches(plait.read(path))[0]["x"]) == contents(cells)


def test_each_metadata_file_speaks_of_its_own_folder():
    cells = pictures("d", ["a/0.jpg", "b/0.jpg", "b/_more/1.jpg"])
    write(Path("d/a/metadata.csv"), "file_name,n\n0.jpg,1\n,2\n")
    write(Path("d/b/Metadata.CSV"), "file_name,n\n0.jpg,3\n_more/../_more/1.jpg,4\n")
    assert [row["image"] for row in contents(rows("d"))] == [picture(0), None, *contents(cells[1:])]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        *((path, "leads out of the folder") for path in ("../out.jpg", "x/../../out.jpg", "..\\out.jpg", "C:\\0.jpg")),
        *((path, "leads out of the folder") for path in ("{here}/out.jpg", "file://{here}/out.jpg", "zip::0.jpg")),
        ("1.jpg", r"the file d/1\.jpg is missing"),
        (".", "is missing"),
        ("\0", "is not a path"),
    ],
)
def test_a_bad_path_is_named_with_its_line(path, cause, tmp_path):
    pictures(".", ["d/0.jpg", "out.jpg"])
    write(Path("d/metadata.jsonl"), [{"file_name": "0.jpg"}, {"file_name": path.format(here=tmp_path)}])
    with pytest.raises(plait.DataError, match=rf"d/metadata\.jsonl, line 2: .*{cause}"):
        plait.read("d", on_error="skip")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"name": "0.jpg"}, "no column file_name"),
        ({"file_name": "0.jpg", "image": 1}, "taken"),
        ({"file_name": 0}, "not a path"),
    ],
)
def test_metadata_must_name_its_files(row, cause):
    pictures("d", ["0.jpg"]), write(Path("d/metadata.jsonl"), [row])
    with pytest.raises(plait.DataError, match=cause):
        plait.read("d")


def test_bad_lines_of_metadata_can_be_skipped():
    pictures("d", ["0.jpg"]), write(Path("d/metadata.jsonl"), '{"file\n{"file_name": "0.jpg"}\n')
    with pytest.raises(plait.DataError, match="line 1"):
        plait.read("d")
    with pytest.warns(match="Skipping 1 bad record"):
        assert plait.Loader(plait.read("d", on_error="skip"), 1).stats()["dropped"]["bad_records"] == 1


def test_a_file_that_goes_missing_is_named():
    classes("d", 3)
    dataset = plait.read("d")
    Path("d/b/1.jpg").unlink()
    with pytest.raises(plait.DataError, match=r"d/b/1\.jpg cannot be read"):
        batches(dataset)
    assert len(list(dataset.exclude(files=["b/1.jpg"]))) == 2


def test_a_table_beside_hidden_or_empty_pictures_is_a_table():
    table = [{"file_name": "_pictures/0.jpg"}]
    write(Path("d/metadata.jsonl"), table), write(Path("d/empty.png"), b"")
    pictures("d", ["_pictures/0.jpg", "_logo.png"])
    assert rows("d") == table
    assert contents(rows("d", format="images")) == [{"image": picture(0)}]
    pictures("d", ["1.jpg"])
    assert rows("d/*.jsonl") == rows("d/metadata.jsonl") == table


def test_a_picture_is_known_by_its_suffix_even_if_it_is_all_text():
    path = write(Path("d/0.pgm"), "P2\n1 1\n255\n7\n")
    assert rows("d") == [{"image": {"bytes": path.read_bytes(), "path": "0.pgm"}}]
    assert rows("d", format="text")[0] == {"text": "P2"}


def test_each_folder_is_listed_once(monkeypatch):
    pictures("d", ["cat/1.jpg", "dog/_DSC1.jpg"])
    listed = calls(monkeypatch, LocalStore, "list")
    assert (len(plait.read("d")), sorted(folder for _, folder in listed)) == (2, ["d", "d/cat", "d/dog"])


def test_other_data_among_pictures_is_never_left_out_in_silence():
    expected = classes("d", 3)
    for name in "captions.txt", "annotations.json", "rows.jsonl":
        write(Path("d", name), '{"n": 1}')
        with pytest.raises(plait.DataError, match=rf'together with d/{name}\. Pass format="images"'):
            plait.read("d")
        assert rows("d", format="images") == expected
        Path("d", name).unlink()


def test_videos_are_refused_as_videos():
    for number in range(2):
        write(Path(f"d/cat/{number}.MP4"), b"\0\0\0\x18ftypmp42" + bytes(40))
    with pytest.raises(plait.DataError, match=r"0\.MP4 is a video"):
        plait.read("d")
    (cover,) = pictures("d", ["cover.jpg"])
    with pytest.raises(plait.DataError, match=r"together with d/cat/0\.MP4"):
        plait.read("d")
    assert rows("d", format="images") == [{"image": cover}]


def test_what_cannot_be_a_folder_of_pictures_is_refused():
    write(Path("d/0.jpg"), "version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(plait.DataError, match="git lfs pull"):
        plait.read("d")
    pictures("d", ["0.jpg"])
    with pytest.raises(plait.ConfigError, match="has no audio files"):
        plait.read("d", format="audio")
    with pytest.raises(plait.ConfigError, match="no metadata file, so the option 'json'"):
        plait.read("d", format_options={"json": ["a"]})


def test_a_state_follows_the_files_and_not_their_place():
    classes("d", 6)
    copy = shutil.copytree("d", "e/copy")
    assert (state_of(plait.read(copy)), rows(copy)) == (state_of(plait.read("d")), rows("d/*/*.jpg"))
    for change in lambda: write(Path("d/a/0.jpg"), picture(99)), lambda: Path("d/a/0.jpg").rename("d/b/0.jpg"):
        state = state_of(plait.read("d"))
        change()
        with pytest.raises(plait.StateError):
            plait.Loader(plait.read("d"), 8).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*no special token")
def test_metadata_reaches_a_chat_template_as_written():
    values = [{"b": 3, "a": None}, {"a": 1, "b": 0.5}]
    chats = [[{"role": "user", "content": "", "x": x}, {"role": "assistant", "content": "k"}] for x in values]
    pictures("d", ["0.jpg"])
    write(Path("d/metadata.jsonl"), [{"file_name": "0.jpg", "messages": each} for each in chats])
    template = "{% for m in messages %}{{ m.x }}{{ m.content }}{% endfor %}"
    for dataset in plait.read("d"), plait.read("d").cache("cached"):
        lengths = [len(row["input_ids"]) for row in dataset.chat("bytes", template=template)]
        assert lengths == [len(f"{value}k") for value in values]


def test_a_class_whose_pictures_all_start_with_an_underscore_keeps_its_rows_and_its_label():
    pictures("d", ["train/cat/1.jpg", "train/dog/_DSC1.jpg", "train/emu/1.jpg", "test/dog/_DSC2.jpg"])
    found = [(row["image"]["path"], row["label"]) for row in rows("d", split="train")]
    assert found == [("train/cat/1.jpg", 0), ("train/dog/_DSC1.jpg", 1), ("train/emu/1.jpg", 2)]
    with pytest.raises(plait.ConfigError, match=r"a glob such as _\*"):
        plait.read("d/test")
    assert len(rows("d/test/**/_*")) == 1


def test_a_path_starts_from_the_folder_that_was_given():
    pictures("d", ["cat/1.jpg", "cat/2.jpg"])
    for folder in "d", "d/", "./d", Path("d").absolute():
        assert [row["image"]["path"] for row in rows(folder)] == ["cat/1.jpg", "cat/2.jpg"]


@pytest.mark.parametrize("names", [["train/a.jpg", "test/a.jpg"], ["train_1.jpg", "test_1.jpg"]])
def test_a_split_does_not_drop_the_metadata_above_it(names):
    pictures("d", names)
    Path("d/metadata.csv").write_text("file_name,label\n" + "".join(f"{name},7\n" for name in names))
    with pytest.raises(plait.ConfigError, match=r"metadata\.csv lies above the splits"):
        plait.read("d", split="train")
    assert [row["label"] for row in rows("d", split="all")] == [7, 7]


def test_metadata_is_read_as_it_stands_and_only_in_the_columns_that_are_wanted():
    pictures("d", ["1.jpg", "2.jpg"])
    Path("d/metadata.csv").write_text("file_name, text\n1.jpg, a dog\n")
    assert [row["text"] for row in rows("d")] == [" a dog"]
    Path("d/metadata.csv").unlink()
    write(Path("d/metadata.jsonl"), '{"file_name": "1.jpg", "n": 1, "t": "a"}\n{"file_name": "2.jpg", "n": "n/a"}\n')
    with pytest.raises(plait.DataError, match="out with columns="):
        plait.read("d")
    assert [(row["image"]["path"], row["t"]) for row in rows("d", columns=["image", "t"])] == [
        ("1.jpg", "a"),
        ("2.jpg", None),
    ]
