"""Which files a path means, and in what order."""

import os

import pytest
from support.files import rows, write

import plait


def shards(folder, *names):
    return [write(folder / name, f'{{"name": "{name}"}}\n') for name in names]


def names(paths):
    return [row["name"] for row in rows(paths)]


def test_files_come_in_natural_order_and_a_list_as_given(tmp_path, monkeypatch):
    expected = ["a/part-1.jsonl", "a/z/0.jsonl", "part-2.jsonl", "part-10.jsonl"]
    paths = shards(tmp_path, *expected)
    for listdir in os.listdir, lambda folder, real=os.listdir: real(folder)[::-1]:
        monkeypatch.setattr(os, "listdir", listdir)
        for path in tmp_path, f"{tmp_path}/", tmp_path / "**" / "*.jsonl", f"file://{tmp_path}", set(paths):
            assert names(path) == expected
    assert names(tmp_path.rglob("*.jsonl")) == expected
    assert names([paths[3], tmp_path / "a", paths[3]]) == [expected[3], *expected[:2], expected[3]]
    assert names(tmp_path / "part-?.jsonl") == ["part-2.jsonl"]
    assert names(tmp_path / "[ab]" / "*.jsonl") == ["a/part-1.jsonl"]


def test_a_relative_path_outlives_a_change_of_directory(tmp_path, monkeypatch):
    shards(tmp_path, "data/a.jsonl")
    monkeypatch.chdir(tmp_path)
    datasets = [plait.read(path) for path in ("data", "*/*.jsonl", "./data/../data/*", ".")]
    monkeypatch.chdir("/")
    assert [list(each) for each in datasets] == [[{"name": "data/a.jsonl"}]] * 4


@pytest.mark.parametrize("pattern", ["", "*", "*.json*", "**/*"])
def test_markers_and_notes_are_not_data(tmp_path, pattern):
    shards(tmp_path, "a.jsonl")
    clutter = ["_SUCCESS", "a.jsonl.crc", ".a.crc", "._a.jsonl", "README.md", "readme", "LICENSE", "a.jsonl.complete"]
    for name in [*clutter, "state.json", "dataset_info.json", ".git/config", "_temporary/b.jsonl"]:
        write(tmp_path / name, '{"name": "clutter"}')
    assert names(tmp_path / pattern) == ["a.jsonl"]


def test_a_file_named_outright_is_always_read(tmp_path):
    assert names(shards(tmp_path, "_a.jsonl", "state.json")) == ["_a.jsonl", "state.json"]
    assert names(tmp_path / "_*") == ["_a.jsonl"]


def test_brackets_in_names_are_read(tmp_path):
    shards(tmp_path, "set[1]/a[2].jsonl", "set1/a2.jsonl")
    for path in "set[1]", "set[1]/a[2].jsonl", "set[1]/*.jsonl", "set[1]/a[2]*":
        assert names(tmp_path / path) == ["set[1]/a[2].jsonl"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    shards(tmp_path, "blobs/0", "more/b.jsonl")
    (tmp_path / "data").mkdir()
    for name, target in {"a.jsonl": "blobs/0", "more": "more", "self": "data"}.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    (tmp_path / "more" / "back").symlink_to(tmp_path / "data")
    assert names(tmp_path / "data") == ["blobs/0", "more/b.jsonl"]
    (tmp_path / "blobs" / "0").unlink()
    with pytest.raises(plait.DataError, match=r"a\.jsonl cannot be read"):
        plait.read(tmp_path / "data")


def test_a_stray_script_does_not_become_rows(tmp_path):
    shards(tmp_path, "a.jsonl")
    write(tmp_path / "load.py", "import this\n")
    with pytest.raises(plait.ConfigError, match=r"load\.py is plain text, unlike .*a\.jsonl"):
        plait.read(tmp_path)


def test_a_path_that_matches_nothing_is_refused(tmp_path):
    (path,) = shards(tmp_path, "train.jsonl")
    (tmp_path / "empty").mkdir()
    wrong = {"trian.jsonl": "Did you mean 'train.jsonl'", "*.csv": "Nothing matches", "empty": "no data files"}
    for name, message in wrong.items():
        with pytest.raises(plait.ConfigError, match=message):
            plait.read([path, tmp_path / name])
    for paths in [], None, 3, "", [path, None], {"train": path}, "nosuchscheme://a":
        with pytest.raises(plait.ConfigError):
            plait.read(paths)


@pytest.mark.parametrize("sign", ["state.json", "dataset_info.json"])
def test_globs_leave_out_what_folders_do(tmp_path, sign):
    for name in "data-0.arrow", "cache-1f.arrow":
        write(tmp_path / "saved" / name, [{"name": name}])
    assert names(tmp_path / "saved/*.arrow") == ["cache-1f.arrow", "data-0.arrow"]
    write(tmp_path / "saved" / sign, "{}")
    for pattern in "saved", "saved/*", "saved/*.arrow", "**/*.arrow":
        assert names(tmp_path / pattern) == ["data-0.arrow"]
    assert names(tmp_path / "saved/cache-*") == ["cache-1f.arrow"]

    shards(tmp_path, "books/a.txt", "books/README.txt", "books/LICENSE.txt")
    assert names(tmp_path / "books/*.txt") == ["books/a.txt"]
    assert names(tmp_path / "*/README.txt") == ["books/README.txt"]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_a_manifest_among_the_shards_is_not_taken_for_a_row(tmp_path, kind):
    paths = [write(tmp_path / f"a.{kind}", [{"name": "a"}]), write(tmp_path / "b.json", [{"name": "b", "more": 1}])]
    assert names(tmp_path) == ["a", "b"]
    paths.append(write(tmp_path / "manifest.json", '{"shards": 2}'))
    with pytest.raises(plait.ConfigError, match=r"manifest\.json shares no column"):
        plait.read(tmp_path, columns=["name"])
    assert names(paths) == ["a", "b", None]


def test_an_open_file_is_not_taken_for_a_list_of_paths(tmp_path):
    with shards(tmp_path, "a.jsonl")[0].open() as file, pytest.raises(plait.ConfigError, match="must be a path"):
        plait.read(file)


def test_a_cache_inside_a_folder_neither_repeats_nor_loses_rows(tmp_path):
    data = plait.read(shards(tmp_path / "data", "a.jsonl"))
    data.cache(tmp_path / "data" / "_tokens")
    assert names(tmp_path / "data") == ["a.jsonl"]
    data.cache(tmp_path / "data" / "tokens")
    with pytest.raises(plait.ConfigError, match="tokens beside other data"):
        plait.read(tmp_path / "data")

    for name in "one", "two":
        data.cache(tmp_path / "caches" / name)
    assert names(tmp_path / "caches") == ["a.jsonl"] * 2
    (tmp_path / "caches" / "two" / "_work").mkdir()
    for paths in tmp_path / "caches", [tmp_path / "caches" / "two"]:
        with pytest.raises(plait.DataError, match="two is unfinished"):
            plait.read(paths)
