"""A file that holds one JSON object is a row, unless it may be a wrapper around rows or a note on the data."""

import gzip
import json

import pytest
from checker import check
from support.files import rows, sample, state_of, write

import plait

pytestmark = pytest.mark.filterwarnings("error")

CHAT = [{"role": "user", "content": "Two\nlines"}]
DOCUMENTS = [{"id": id, "tags": ["a"], "meta": {"n": id or 0.5}, "messages": CHAT} for id in range(8)]
WRAPPED = {"version": 1, "data": sample(3)}


def one_each(folder, objects, indent=2):
    for index, each in enumerate(objects):
        write(folder / f"{index}.json", json.dumps(each, indent=indent))
    return folder


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_a_folder_of_objects_gives_a_row_for_each(tmp_path, indent):
    folder = one_each(tmp_path / "data", DOCUMENTS[:6], indent)
    write(folder / "6.json", b"\xef\xbb\xbf" + json.dumps(DOCUMENTS[6], indent=1).replace("\n", "\r\n").encode())
    write(folder / "7.json.gz", gzip.compress(f"\n{json.dumps(DOCUMENTS[7], indent=4)}\n\n".encode()))
    assert rows(folder) == list(plait.read(folder).cache(tmp_path / "cache")) == DOCUMENTS
    assert rows(folder, columns=["id"]) == [{"id": id} for id in range(8)]
    check(plait.read(folder).shuffle(), 4, count=2, worlds=(2,))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("count", [1, 2])
def test_wrappers_are_refused_and_each_way_that_is_named_works(tmp_path, indent, count):
    one_each(tmp_path, [WRAPPED] * count, indent)
    for _ in "scanned", "cached":
        with pytest.raises(plait.DataError, match=r'0.json is one JSON .*{"field": "data"}.*format="jsonl"'):
            plait.read(tmp_path)
    assert rows(tmp_path, format_options={"field": "data"}) == sample(3) * count
    assert rows(tmp_path, format="jsonl") == [WRAPPED] * count


def test_saying_that_the_object_is_one_row_keeps_its_state(tmp_path):
    named, lines = (write(tmp_path / name, json.dumps(WRAPPED)) for name in ("a.json", "a.jsonl"))
    assert state_of(plait.read(named, format="jsonl")) == state_of(plait.read(lines))


def test_an_object_beside_other_data_is_a_row_only_if_it_has_their_columns(tmp_path):
    write(tmp_path / "a.json", [WRAPPED] * 2)
    write(tmp_path / "b.json", json.dumps(WRAPPED, indent=2))
    assert rows(tmp_path) == [WRAPPED] * 3
    write(tmp_path / "b.json", json.dumps({"version": 2, "license": "MIT"}, indent=2))
    with pytest.raises(plait.ConfigError, match=r"b.json is one JSON object, and has the key 'license'"):
        plait.read(tmp_path)
    assert len(rows([tmp_path / "a.json", tmp_path / "b.json"])) == 3


@pytest.mark.parametrize(("name", "note"), [("notes.json", {"count": 2}), ("manifest.json", {"id": 9, "count": 2})])
def test_a_note_among_objects_is_no_row(tmp_path, name, note):
    write(one_each(tmp_path, DOCUMENTS[:2]) / name, json.dumps(note, indent=2))
    with pytest.raises(plait.ConfigError, match=f"{name} is one JSON object, and has the key 'count'"):
        plait.read(tmp_path)
    assert rows(tmp_path / "?.json") == DOCUMENTS[:2]
    assert len(rows(sorted(tmp_path.iterdir()))) == 3


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value", [{"1.jpg": "a cat", "2.jpg": "a dog"}, {"a" * n: n for n in range(1, 60)}, {"n": 1, "result": WRAPPED}]
)
def test_rows_by_key_or_deep_within_are_not_one_row(tmp_path, value, indent):
    with pytest.raises(plait.DataError, match=r'may hold many rows .* JSON Lines.*format="jsonl"'):
        plait.read(one_each(tmp_path, [value], indent))
    assert rows(tmp_path, format="jsonl") == [value]


def test_objects_that_share_numbered_keys_are_rows(tmp_path):
    pairs = [{"sentence1": "a", "sentence2": text} for text in "bc"]
    assert rows(one_each(tmp_path, pairs)) == pairs


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{\n "a": 1,\n "b": tru\n}', "not valid JSON at line 3"),
        ("a.json", '{\n "a": 1,\n "b": [', "never closed"),
        ("a.json", '{\n "a": 1\n}\n{\n "a": 2\n}', "more data after its first object"),
        ("a.jsonl", json.dumps(WRAPPED, indent=2), "spans several lines.*field"),
    ],
)
def test_an_indented_object_that_is_no_row_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(plait.DataError, match=f"{name}.*{message}"):
        plait.read(write(tmp_path / name, content))
