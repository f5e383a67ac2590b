"""Cards, Delta tables and media folders give the same rows behind a URL as on a disk."""

import pyarrow as pa
import pytest
from support import places
from support.files import rows, sample, write
from support.shards import pictures

pytestmark = [pytest.mark.slow, places.on("s3", "hf")]


def upload(place, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            place.put(path.relative_to(folder).as_posix(), path.read_bytes())


def test_a_card_chooses_the_files_and_their_options(place, tmp_path):
    configs = "[{config_name: default, data_dir: a, sep: ':'}, {config_name: other, data_files: b/*}]"
    write(tmp_path / "README.md", f"---\nconfigs: {configs}\n---\n")
    write(tmp_path / "a/0.csv", "x:y\n1:2\n"), write(tmp_path / "b/0.csv", sample(2))
    upload(place, tmp_path)
    assert (list(place.read()), list(place.read(config="other"))) == ([{"x": 1, "y": 2}], sample(2))


def test_a_delta_table_gives_its_live_rows(place, tmp_path):
    import deltalake

    table = pa.table({"id": range(6), "lang": ["en", "de"] * 3})
    deltalake.write_deltalake(tmp_path, table, partition_by=["lang"])
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    deltalake.DeltaTable(tmp_path).delete("id < 2")
    upload(place, tmp_path)
    assert sorted(place.read(), key=repr) == table.to_pylist()[2:]
    assert list(place.read("lang=en")) == list(place.read("*=en/*.parquet")) == table.to_pylist()[2::2]


def test_a_media_folder_has_its_classes_and_fields(place, tmp_path):
    pictures(tmp_path, ["train/_none/0.jpg", "train/bee/0.jpg", "train/cow/0.jpg", "test/cow/0.jpg"])
    write(tmp_path / "test/cow/0.txt", "Moo.")
    upload(place, tmp_path)
    assert list(place.read("test")) == rows(tmp_path / "test")
    assert [(row["label"], row["txt"]) for row in place.read(split="test")] == [(2, "Moo.")]
