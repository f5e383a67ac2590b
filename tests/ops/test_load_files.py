"""`load_files` on this machine. The tests of remote files are in io/, and those with decoders in media/."""

import ast
import json
import os
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from checker import check
from support.files import jsonl, write
from support.manifests import manifest, opened_files

import plait
from plait.prepare import samples

opened = pytest.fixture(opened_files, name="opened")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def clips(folder="d", count=48):
    for n in range(count):
        write(Path(folder, f"clips/{n}.bin"), f"{folder} {n}".encode())
    rows = [{"id": n, "file": f"clips/{n}.bin", "text": f"text {n}", "duration": 1 + n % 5} for n in range(count)]
    return manifest(f"{folder}/m.jsonl", rows)


def naming(*paths):
    return manifest("d/m.jsonl", [{"file": path} for path in paths])


def contents(dataset):
    return [row["file"] and row["file"]["bytes"].decode() for row in dataset]


def test_paths_and_lists_of_them_become_files_and_none_stays():
    write(Path("d/é 1.bin"), b"1")
    write(Path("d/sub/2.bin"), b"")
    rows = [{"one": "é 1.bin", "many": ["sub\\2.bin", "./é 1.bin"]}, {"many": []}, {"one": ""}]
    data = manifest("d/m.jsonl", rows).load_files("one").load_files("many")
    os.chdir("d/sub")
    many = [{"bytes": b"", "path": "sub\\2.bin"}, {"bytes": b"1", "path": "./é 1.bin"}]
    expected = {"one": [{"bytes": b"1", "path": "é 1.bin"}, None, None], "many": [many, [], None]}
    for format in "numpy", "python":
        assert next(iter(plait.Loader(data, 3, format=format))) == expected
    table = next(iter(plait.Loader(data, 3, format="arrow")))
    assert table.to_pydict() == expected and table.schema == data.schema
    assert data.schema.field("one").type == pa.struct({"bytes": pa.binary(), "path": pa.string()})


def test_a_row_may_have_one_path_or_a_list_or_a_cell_of_hugging_face_s():
    clips(count=2)
    write(Path("d/both.jsonl"), jsonl([{"file": "clips/0.bin"}, {"file": ["clips/1.bin"]}]))
    found = [row["file"] for row in plait.read("d/both.jsonl", format_options={"json": ["file"]}).load_files("file")]
    assert found == [{"bytes": b"d 0", "path": "clips/0.bin"}, [{"bytes": b"d 1", "path": "clips/1.bin"}]]
    cells = [{"bytes": None, "path": "clips/1.bin"}, {"bytes": b"own", "path": "gone"}]
    assert contents(plait.from_rows({"file": cells}).load_files("file", root="d")) == ["d 1", "own"]
    assert contents(naming("0").map(lambda row: {"file": Path("clips/0.bin")}).load_files("file")) == ["d 0"]


def test_what_is_no_path_is_refused():
    with pytest.raises(plait.ConfigError, match="needs paths or lists of them, but 'id' holds int64"):
        clips(count=1).load_files("id")
    with pytest.raises(plait.DataError, match="line 1: 'id' must hold a path or a list of them, not 0"):
        clips(count=1).map(dict).load_files("id").head()
    with pytest.raises(plait.ConfigError, match="root must be a path or a URL"):
        clips(count=1).load_files("file", root=3)


@pytest.mark.slow
def test_batches_are_the_same_on_any_ranks_and_after_any_resume():
    assert check(clips().load_files("file").shuffle().repeat(), 24, count=3, worlds=(3, 8))
    mixed = plait.mix({"a": clips("a").load_files("file"), "b": clips("b").load_files("file")})
    assert check(mixed.filter(lambda row: row["id"] % 3).shuffle(), 24, count=2, worlds=(3,))


def test_each_row_s_paths_start_at_its_own_file_after_a_mix_a_cache_or_an_index():
    a, b, expected = clips("a", 2), clips("b", 2), ["a 0", "a 1", "b 0", "b 1"]
    both = plait.read(["a/m.jsonl", "b/m.jsonl"])
    for data in both, plait.mix({"a": a, "b": b}), both.index(), both.shuffle().cache("c"), plait.read("c"):
        assert sorted(contents(data.load_files("file"))) == expected
    words = plait.from_rows({"text": ["no file"]})
    assert set(contents(plait.mix({"a": a, "words": words}).load_files("file"))) == {"a 0", "a 1", None}


def test_rows_from_no_file_need_a_root():
    clips(count=1)
    rows = plait.from_rows({"file": ["clips/0.bin"]})
    for data in rows, rows.cache("c"), plait.from_iterable(lambda: iter(rows)), plait.mix({"a": rows, "b": clips("b")}):
        with pytest.raises(plait.ConfigError, match="needs root="):
            list(data.load_files("file"))
        assert set(contents(data.filter(lambda row: row["file"] == "clips/0.bin").load_files("file", root="d"))) == {
            "d 0"
        }


def test_files_go_with_their_documents_through_pack():
    def packed(data):
        return data.tokenize("bytes").pack(32, method="best_fit", overflow="drop", carry="file")

    rows = clips(count=4)
    before, after = packed(rows.load_files("file")), packed(rows).load_files("file")
    assert [cell["bytes"] for cell in before.head(1)[0]["file"]] == [b"d 0", b"d 1", b"d 2", b"d 3"]
    assert list(before) == list(after)
    with pytest.raises(plait.ConfigError, match="documents from several folders"):
        packed(plait.mix({"a": clips("a", 2), "b": clips("b", 2)})).load_files("file").head()


@pytest.mark.parametrize("root", [None, "d/clips"])
@pytest.mark.parametrize("path", ["../../x", "{}/x", "file://{}/x", "../../dd/x", "link/../../../x", "..\\..\\x"])
def test_a_path_outside_is_refused_and_each_root_in_the_message_allows_it(path, root, tmp_path):
    Path("top").mkdir()
    os.chdir("top")
    for folder in "..", "../dd", ".", "dd":
        write(Path(folder, "x"), os.path.abspath(folder).encode())
    write(Path("d/clips/near"), b"near")
    path, near = path.format(tmp_path), "near" if root else "clips/near"
    rows = naming(near, path)
    with pytest.raises(plait.DataError, match=r"m\.jsonl, line 2: cannot load 'file': .* lies outside") as caught:
        list(rows.load_files("file", root=root))
    assert repr(path) in str(caught.value)
    meant = Path(re.search(r": (\S+) lies outside", str(caught.value))[1]).read_text()
    *single, several = map(ast.literal_eval, re.findall(r"root=('.*?'|\[.*?\])", str(caught.value)))
    assert contents(rows.load_files("file", root=several)) == ["near", meant]
    assert single or root
    for each in single:
        assert contents(rows.skip(1).load_files("file", root=each)) == [meant]


@pytest.mark.parametrize("path", ["s3://bucket/a", "http://127.0.0.1:1/a", "zip://a::d/b.zip"])
def test_local_data_never_names_a_url_by_itself(path):
    with pytest.raises(plait.DataError, match="lies outside the root"):
        naming(path).load_files("file").head()


def test_absolute_paths_inside_work_however_the_root_is_spelled(tmp_path):
    clips(count=1)
    os.symlink("d", "link")
    naming(f"{tmp_path}/d/clips/0.bin", f"{tmp_path}/link/clips/0.bin", "../d/clips/0.bin")
    for folder in "d", "link":
        assert contents(plait.read(f"{folder}/m.jsonl").load_files("file")) == ["d 0"] * 3


def test_links_are_followed_as_in_a_hugging_face_cache_but_are_no_way_to_climb():
    write(Path("blobs/1"), b"sound")
    write(Path("blobs/2"), b'{"file": "a.wav"}\n{"file": "all/../secret"}\n')
    write(Path("secret"), b"secret")
    Path("snapshots/abc").mkdir(parents=True)
    for name, target in {"a.wav": "1", "m.jsonl": "2", "all": ""}.items():
        os.symlink(f"../../blobs/{target}", f"snapshots/abc/{name}")
    data = plait.read("snapshots/abc/m.jsonl").load_files("file")
    assert contents(data.take(1)) == ["sound"]
    with pytest.raises(plait.DataError, match="abc/secret is missing"):
        list(data)


@pytest.mark.parametrize("path", ["gone.bin", "clips", "pipe", "a\0b", "x" * 5000, "clips/0.bin/more"], ids=range(6))
def test_a_missing_file_is_named_with_its_row_or_replaced_by_the_map_that_follows(path):
    clips(count=1)
    os.mkfifo("d/pipe")
    data = naming("clips/0.bin", path).load_files("file")
    loader = iter(plait.Loader(data, 1))
    assert next(loader)["file"][0]["bytes"] == b"d 0"
    with pytest.raises(plait.DataError, match=r"m\.jsonl, line 2: cannot load 'file': .*(is missing|a pipe)"):
        next(loader)
    with pytest.warns(UserWarning, match="line 2: cannot load 'file'"):
        assert contents(data.map(dict, on_error="replace")) == ["d 0", "d 0"]
    assert contents(data.filter(lambda row: row["file"]["path"] != path)) == ["d 0"]


def test_a_filter_that_looks_at_the_bytes_gets_them():
    data = clips(count=3).load_files("file").filter(lambda row: dict(row["file"])["bytes"] != b"d 1")
    assert contents(data) == ["d 0", "d 2"]


def short(row):
    return row["duration"] < 4


@pytest.mark.parametrize(
    ("steps", "size", "options"),
    [
        (lambda data: data, 8, {}),
        (lambda data: data.filter(short), 8, {}),
        (lambda data: data.filter(short), 8, {"measure": False}),
        (lambda data: data.filter(short).index(), 8, {}),
        (lambda data: data.filter(pc.field("duration") < 4).tokenize("bytes").index("index"), 8, {}),
        (lambda data: data.split({"a": 0.5, "b": 0.5}, key="text")["a"], 8, {}),
        (lambda data: data.shuffle_buffer(40), 8, {}),
        (lambda data: data.repeat().group_by_length(column="duration", batches=4), 8, {}),
        (lambda data: data.rename_columns({"text": "words"}), plait.Budget(40, by="duration"), {}),
        (lambda data: data, 8, {"balance": "duration", "distinct": "text"}),
        (lambda data: plait.mix({"a": data, "b": plait.from_rows({"id": range(48)})}), 8, {}),
    ],
)
def test_only_the_files_of_a_rank_s_own_rows_are_read(steps, size, options, opened):
    data = steps(clips().shuffle().load_files("file")).repeat()
    with plait.Loader(data, size, rank=1, world_size=4, lanes=4, steps=3, prefetch=0, **options) as loader:
        served = [Path(cell["path"]).name for batch in loader for cell in batch["file"] if cell]
    assert served and sorted(opened) == sorted(served)


def test_a_column_that_is_dropped_is_never_read(opened):
    assert len(list(clips().load_files("file").select_columns("id"))) == 48 and not opened


def test_a_state_goes_on_after_the_files_have_moved():
    first = plait.Loader(clips().shuffle().load_files("file"), 8)
    batches = iter(first)
    next(batches)
    state, expected = json.loads(json.dumps(first.state_dict())), next(batches)
    first.close()
    shutil.move("d/clips", "moved/clips")
    second = plait.Loader(plait.read("d/m.jsonl").shuffle().load_files("file", root="moved"), 8)
    second.load_state_dict(state)
    assert next(iter(second))["file"] == expected["file"]


def measured(row):
    return {"input_ids": list(row["file"]["bytes"])}


@pytest.mark.parametrize("store", ["cache", "index"])
def test_a_store_is_refused_once_any_listed_file_has_changed_but_not_for_a_copy(store):
    def stored(root="d", **options):
        return getattr(plait.read("d/m.jsonl").load_files("file", root=root).map(measured), store)("kept", **options)

    clips(count=6)
    expected = list(stored())
    shutil.copytree("d/clips", "copy/clips", copy_function=shutil.copy)
    assert list(stored("copy")) == expected
    write(Path("d/clips/3.bin"), b"D 3")  # of the same length, which is all that the index holds
    with pytest.raises(plait.ConfigError, match=r"d/clips/3\.bin has changed since .*kept was made .* version="):
        stored()
    Path("copy/clips/2.bin").unlink()
    with pytest.raises(plait.ConfigError, match=r"copy/clips/2\.bin has gone"):
        stored("copy")
    assert len(stored(version=1)) == 6


def test_the_saved_sample_of_listed_files_is_checked():
    shutil.copytree(Path(__file__).parents[1] / "samples" / "listed-v1", "old")
    data = clips(count=3).load_files("file")
    assert contents(data.cache("old")) == ["d 0", "d 1", "d 2"]
    write(Path("d/clips/1.bin"), b"D 1")
    with pytest.raises(plait.ConfigError, match=r"d/clips/1\.bin has changed"):
        data.cache("old")
    write(Path("old/_listed"), b"?")
    with pytest.raises(plait.DataError, match="_listed is damaged"):
        data.cache("old")


def test_an_index_in_the_cache_is_made_again_once_a_listed_file_has_changed(monkeypatch):
    monkeypatch.setattr(samples, "ROWS", 1)  # so that the sample misses the row, as it would in large data
    data = clips(count=6).load_files("file").map(measured)
    before = len(data.index().pack(1))
    write(Path("d/clips/5.bin"), b"long")
    assert len(data.index().pack(1)) == before + 1
