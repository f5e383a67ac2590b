"""In a media folder, a class keeps its number, and a sample is whole."""

import re
from pathlib import Path

import pytest
from support.files import batches, rows, state_of, write
from support.shards import bytes_read, pictures, tar

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels(path, **options):
    dataset = plait.read(path, **options)
    by_bytes = {file.read_bytes(): file.parent.name for file in Path().rglob("*.jpg")}
    return {by_bytes[row["image"]["bytes"]]: row.get("label") for row in dataset}


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training/images", "Testing/images"), ("s_train/s_train", "s_test/s_test")]
)
def test_a_class_has_one_number_in_all_splits_however_they_are_read(train, test):
    pictures("d", [*(f"{train}/{name}/0.jpg" for name in ("ant", "bee", "cow")), f"{test}/ant/0.jpg"], 50)
    pictures("d", [f"{test}/cow/0.jpg", f"{test}/doe/0.jpg", f"{train}/.hidden/0.jpg"])
    write(Path(f"d/{train}/a_note/0.xml"), "<a/>")
    assert labels("d", split="train") == labels(f"d/{train}") == {"ant": 0, "bee": 1, "cow": 2}
    expected = {"ant": 0, "cow": 2, "doe": 3}
    assert labels("d", split="test") == labels(f"d/{test}/") == labels(f"d/{test}/*/*.jpg") == expected
    assert labels(Path(f"d/{test}").rglob("*.jpg")) == expected
    assert labels([f"d/{test}/ant", f"d/{test}/cow"]) == {"ant": 0, "cow": 1}


def test_a_split_of_one_class_has_labels_and_a_split_without_classes_has_none():
    pictures(
        "d",
        ["a/train/ant/0.jpg", "a/val/bee/0.jpg", "a/train/bee/0.jpg", "a/test/0.jpg", "b/train/0.jpg", "b/test/0.jpg"],
    )
    assert labels("d/a", split="validation") == labels("d/a/val") == {"bee": 1}
    assert labels("d/a", split="test") == labels("d/b", split="test") == labels("d/b/test") == {"test": None}


@pytest.mark.parametrize("unlabelled", ["test/images", "test/test", "test/0", "val/images"])
def test_a_split_that_shares_no_class_does_not_count(unlabelled):
    pictures("d", [f"{folder}/0.jpg" for folder in ("train/cat", "train/dog", "train/zebra", unlabelled)])
    assert labels("d/train") == labels("d", split="train") == {"cat": 0, "dog": 1, "zebra": 2}


def test_splits_that_are_named_unlike_or_linked_by_a_third_share_their_numbers():
    classes = {"train_images": ["ant", "bee"], "valid_set": ["bee", "cow"], "test": ["cow", "doe"]}
    pictures("d", [f"{split}/{name}/0.jpg" for split, names in classes.items() for name in names])
    found = [labels(f"d/{split}") for split in classes]
    assert found == [{"ant": 0, "bee": 1}, {"bee": 1, "cow": 2}, {"cow": 2, "doe": 3}]
    assert labels("d", split="test") == found[2]


def test_a_folder_of_held_out_pictures_is_no_class():
    pictures("d", ["images/0.jpg", "test_images/0.jpg"])
    with pytest.raises(plait.ConfigError, match=r"test_images/0\.jpg is named as held-out"):
        plait.read("d")


@pytest.mark.parametrize("column", ["label", "txt"])
def test_a_state_and_a_store_notice_other_class_numbers_and_edited_captions(column, monkeypatch):
    pictures("d", ["train/ant/0.jpg", "train/cow/0.jpg", "test/ant/0.jpg", "test/cow/0.jpg"])
    write(Path("d/test/ant/0.txt"), "An ant.")

    def stores(prefix):
        return [
            lambda: plait.read("d/test").cache(f"{prefix} cache"),
            lambda: plait.read("d/test").filter(lambda row: True).index(f"{prefix} index"),
        ]

    def joined():
        return plait.from_rows({"n": [0, 1]}).join(plait.read("d/test"))

    states = {make: state_of(make()) for make in (lambda: plait.read("d/test"), joined)}
    before = [list(make()) for make in stores("new")]
    with monkeypatch.context() as patch:  # 0.2 noted no such digests
        patch.setattr("plait.loader.changes.column_digests", lambda op: {})
        patch.setattr("plait.prepare.manifest.column_digests", lambda op: {})
        old, _ = state_of(plait.read("d/test")), [make() for make in stores("old")]
    assert [list(make()) for make in stores("old")] == before

    pictures("d", ["train/bee/0.jpg"]) if column == "label" else write(Path("d/test/ant/0.txt"), "An elk.")
    for make, state in states.items():
        with pytest.raises(plait.StateError, match=f"The column '{column}' of the pipeline has changed"):
            plait.Loader(make(), 8).load_state_dict(state)
    for make in stores("new"):
        with pytest.raises(plait.ConfigError, match=f"values of '{column}' then"):
            make()
    with plait.Loader(plait.read("d/test"), 8, format="python") as loader:
        loader.load_state_dict(old)
        assert next(iter(loader))[column] == {"label": [0, 2], "txt": ["An elk.", None]}[column]


def test_lists_of_files_are_not_the_rows_of_a_split():
    for name in "no/a.wav", "no/b.wav", "yes/a.wav":
        write(Path("d", name), name)
    write(Path("d/testing_list.txt"), "no/b.wav\n"), write(Path("d/validation_list.txt"), "yes/a.wav\n")
    for options in {}, {"split": "test"}, {"split": "test", "format": "audio"}:
        with pytest.raises(plait.ConfigError, match=r'may list the files.*load_files.*format="audio" and split="all"'):
            plait.read("d", **options)
    assert [row["text"]["bytes"] for row in plait.read("d/testing_list.txt").load_files("text")] == [b"no/b.wav"]
    assert rows("d", format="audio") == rows("d", format="audio", split="all")
    assert [row["label"] for row in rows("d", format="audio")] == [0, 0, 1]


def test_tables_are_not_fields_of_their_plots():
    pictures("d", ["code.png", "web.png"])
    for name in "code", "web":
        write(Path(f"d/{name}.parquet"), [{"text": name}])
    with pytest.raises(plait.DataError, match=r'together with d/code\.parquet. Pass format="images".*glob'):
        plait.read("d")
    assert rows("d/*.parquet") == [{"text": "code"}, {"text": "web"}]
    assert list(rows("d", format="images")[0]) == ["image", "parquet"]


@pytest.mark.parametrize("names", [["bullet_train", "test_tube"], ["ant", "bee", "test_tube"], ["ant", "bee", "train"]])
def test_classes_are_not_splits(names):
    pictures("d", [f"{split}/{name}/0.jpg" for split in ("train", "val") for name in names])
    expected = {name: label for label, name in enumerate(names)}
    assert labels("d", split="train") == labels("d", split="val") == labels("d/train") == expected
    with pytest.raises(plait.ConfigError, match=r"holds the splits train, validation\."):
        plait.read("d")
    pictures("flat", [f"{name}/0.jpg" for name in (*names, "zebra")], 50)
    assert labels("flat") == {**expected, "zebra": len(names)}
    for path in "flat", "d/train":
        with pytest.raises(plait.ConfigError, match="show no splits"):
            plait.read(path, split="train")


@pytest.mark.parametrize("path", ["d", "d/*", "d/*/*.jpg", "d/**/*.jpg"])
def test_only_two_underscores_or_a_dot_hide_a_class(path):
    pictures("d", ["_background_/0.jpg", "cat/0.jpg", "dog/_0.jpg", "__MACOSX/0.jpg", ".thumbnails/0.jpg"])
    assert labels(path) == {"_background_": 0, "cat": 1, "dog": 2}
    assert labels(path, format_options={"skip_folders": "_*"}) == {"cat": 0, "dog": 1}


def test_a_state_and_a_catalog_from_before_such_a_class_counted_load_as_the_error_says():
    pictures("d", ["train/cat/0.jpg", "train/dog/0.jpg", "test/cat/0.jpg"])
    before = plait.read("d", split="train")
    before.save_catalog("saved")
    pictures("d", ["train/_background_/0.jpg"])
    with pytest.raises(plait.StateError, match=re.escape('format_options={"skip_folders": "_*"}')):
        plait.Loader(plait.read("d", split="train", catalog="saved"), 8).load_state_dict(state_of(before))
    again = plait.read("d", split="train", catalog="saved", format_options={"skip_folders": "_*"})
    assert (state_of(again), list(again)) == (state_of(before), list(before))


def test_files_with_a_picture_s_stem_are_the_fields_that_a_tar_gives():
    cells = pictures("d", ["1.png", "2.png", "3.png"])
    before = state_of(plait.read("d"))
    members = {"1.TXT": "\ufeffé\n".encode(), "1.cls": b"7", "1.seg.json": b'{"a": [1]}', "3.npy": b"\0", "3.txt": b""}
    for name, data in members.items():
        write(Path("d", name), data)
    shard = write(Path("s.tar"), tar(sorted({**members, "2.png": b""}.items())))
    names = ["cls", "npy", "seg.json", "txt"]
    expected = [{"image": cell, **row} for cell, row in zip(cells, rows(shard, columns=names), strict=True)]
    assert rows("d") == rows("d/*") == rows(sorted(Path("d").iterdir())) == expected
    assert list(plait.read("d").cache("cached")) == expected
    assert expected[0]["txt"] == "é\n"
    plait.Loader(plait.read("d"), 8).load_state_dict(before)
    assert list(rows("d", format_options={"fields": ["txt"]})[0]) == ["image", "txt"]
    assert rows("d/*.png") == [{"image": cell} for cell in cells]


def test_a_rank_reads_only_the_fields_of_its_rows_that_are_wanted(monkeypatch):
    pictures("d", [f"a.b.{number}.jpg" for number in range(32)])
    for number in range(32):
        write(Path(f"d/a.b.{number}.txt"), f"{number:3}"), write(Path(f"d/a.b.{number}.npy"), bytes(9))
    dataset = plait.read("d", columns=["txt"])
    lengths = bytes_read(monkeypatch)
    assert batches(dataset, 32, rank=1, world_size=4) == [{"txt": [f"{number:3}" for number in range(8, 16)]}]
    assert lengths == [3] * 8


def test_a_field_that_cannot_be_read_is_named():
    pictures("d", ["1.jpg"]), write(Path("d/1.cls"), "cat")
    with pytest.raises(plait.DataError, match=r"d/1\.cls.*is not an integer"):
        rows("d")
    with pytest.raises(plait.ConfigError, match=r"no image has a field 'cl'\. Did you mean 'cls'"):
        plait.read("d", format_options={"fields": ["cl"]})
    write(Path("d/1.label"), "cat")
    with pytest.raises(plait.DataError, match="'label' has the name of a column"):
        plait.read("d")


def test_a_mask_is_a_field_and_a_picture_of_the_same_stem_must_be_called_one_or_a_row():
    first, mask, second, other = pictures("d", ["1.jpg", "1.mask.png", "2.jpg", "2.mask.png"])
    assert rows("d") == [{"image": first, "mask.png": mask["bytes"]}, {"image": second, "mask.png": other["bytes"]}]
    assert len(rows("d", format_options={"fields": []})) == 4

    first, second = pictures("e", ["1.jpg", "1.png"])
    with pytest.raises(plait.ConfigError, match=r'{"fields": \["png"\]}.*{"fields": \[\]}'):
        plait.read("e")
    assert rows("e", format_options={"fields": ["png"]}) == [{"image": first, "png": second["bytes"]}]
    assert rows("e", format_options={"fields": []}) == [{"image": first}, {"image": second}]
    pictures("e", ["1.2.jpg", "2.2.jpg", "2.jpg", "2.old.jpg"])
    assert len(rows("e")) == 6
