"""Random files against Python's own readers."""

import csv
import gzip
import io
import json
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import encoded, rows, write

import plait
from plait.formats import records
from plait.io.file import File
from plait.sources.opening import open_files

awkward_text = st.text(st.sampled_from('ab 1,;\t"\\\n\r[]{}:é\u2028😀\ufeff'), max_size=12)
leaves = [st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), awkward_text]
# A strategy of strategies: each draws the values of one column, so that its types can be joined.
columns = st.recursive(
    st.sampled_from(leaves).map(st.none().__or__),
    lambda inner: (
        inner.map(lambda each: st.none() | st.lists(each, max_size=3))
        | st.dictionaries(st.sampled_from("xy"), inner, min_size=1).map(lambda d: st.none() | st.fixed_dictionaries(d))
    ),
    max_leaves=3,
)
tables = st.dictionaries(st.sampled_from(["a", "b", "é"]), columns, min_size=1).flatmap(
    lambda table: st.lists(st.fixed_dictionaries(table), min_size=1, max_size=9)
)


def read(name, content, chunk=7, **options):
    """The rows, and all that the scan decided, with tiny units and with the bytes arriving a few at a time."""

    def chunks(file):
        yield from (file.read(offset, chunk) for offset in range(0, file.size, chunk))

    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(),
        mock.patch.object(File, "chunks", chunks),
        mock.patch.multiple(records, UNIT_RECORDS=3, unit_bytes=lambda offset: 40),
    ):
        warnings.simplefilter("ignore")
        path = write(Path(folder, name), content)
        source = open_files(path, **options)
        lines = [place.line for place in source.places(range(source.block_rows.sum()))]
        bad = [each.place.line for each in source.bad_records()]
        return rows(path, **options), lines, bad, source.fingerprint


@settings(max_examples=40)
@given(tables, st.sampled_from(["\n", "\r\n", "\n \n"]), st.booleans(), st.integers(1, 50))
@pytest.mark.slow
def test_json_lines_equal_pythons_however_the_bytes_arrive(table, newline, ascii, chunk):
    text = newline.join(json.dumps(row, ensure_ascii=ascii) for row in table)
    found = read("a.jsonl", text, chunk)
    assert json.dumps(found[0], sort_keys=True) == json.dumps(table, sort_keys=True)
    assert found[1] == [1 + index * newline.count("\n") for index in range(len(table))]
    assert found == read("a.jsonl", text, 10**6)


@settings(max_examples=40)
@given(tables, st.sampled_from([None, 0, 2]), st.integers(1, 50))
@pytest.mark.slow
def test_json_arrays_equal_pythons_however_the_bytes_arrive(table, indent, chunk):
    text = json.dumps(table, indent=indent, ensure_ascii=False)
    found = read("a.json", text, chunk)
    assert json.dumps(found[0], sort_keys=True) == json.dumps(table, sort_keys=True)
    assert found == read("a.json", text, 10**6)


@settings(max_examples=40)
@given(st.lists(st.tuples(awkward_text, awkward_text), max_size=9), st.sampled_from(",;\t"), st.integers(1, 50))
@pytest.mark.slow
def test_tables_equal_pythons_however_the_bytes_arrive(cells, separator, chunk):
    table = [{"left": f"{left}x", "right": f"{right}y"} for left, right in cells]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("left", "right"), *(row.values() for row in table)])
    found = read("a.csv", text.getvalue(), chunk)
    assert found[0] == table
    assert found == read("a.csv", text.getvalue(), 10**6)


@settings(max_examples=40)
@given(awkward_text, awkward_text, st.integers(1, 9))
def test_lines_are_split_at_line_feeds_only(first, second, chunk):
    text = f"start\n{first}\n{second}".replace("\r", "\r\n")
    expected = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    assert [row["text"] for row in read("a.txt", text, chunk, format="text")[0]] == expected


@settings(max_examples=150)
@given(st.integers(0, 59), st.integers(0, 3), st.lists(st.sampled_from(b'{}[]",:\\ 0-.en\n\0\xff'), max_size=2))
@pytest.mark.slow
def test_a_damaged_line_is_kept_exactly_if_python_reads_it(at, cut, junk):
    line = b'{"id": 1, "more": {"s": "a\\"b", "l": [1.5, null], "t": true}}'
    lines = (b'{"id": 0}\n' + line[:at] + bytes(junk) + line[at + cut :] + b'\n{"id": 2}').split(b"\n")
    good, bad = {}, []
    for number, each in enumerate(lines, 1):
        try:
            good[number] = {"id": json.loads(each.decode()).get("id")}
        except (ValueError, AttributeError):
            bad += [number] * bool(each.strip())
    if all(isinstance(row["id"], int | float | None) for row in good.values()):
        found = read("a.jsonl", b"\n".join(lines), on_error="skip", columns=["id"])
        assert found[:3] == (list(good.values()), list(good), bad)


@settings(max_examples=40)
@given(
    st.lists(st.fixed_dictionaries({"id": st.integers(0, 9), "text": awkward_text}), min_size=1, max_size=4),
    st.sampled_from(["jsonl", "json", "parquet", "arrow", "arrows"]),
    st.sampled_from([bytes, gzip.compress, zstandard.compress]),
    st.sampled_from(["", ".json", ".JSONL", ".csv", ".txt", ".parquet", ".arrow", ".gz", ".xyz"]),
)
def test_a_format_is_detected_under_any_suffix(table, kind, compress, suffix):
    assert read(f"a{suffix}", compress(encoded(table, kind)), 10**6)[0] == table


@settings(max_examples=200)
@given(
    st.sampled_from(["jsonl", "json", "csv", "parquet", "arrow", "arrows", "feather"]),
    st.floats(0, 1),
    st.binary(max_size=4),
    st.integers(0, 4),
)
@pytest.mark.slow
def test_any_damage_gives_rows_or_an_error_that_names_the_file(kind, where, junk, cut):
    data = encoded([{"id": i, "text": f'a "{i}",\n'} for i in range(5)], kind)
    at = int(where * len(data))
    try:
        found, lines, *_ = read(f"a.{kind}", data[:at] + junk + data[at + cut :], 10**6)
    except plait.DataError as error:
        assert f"a.{kind}" in str(error)
    else:
        assert len(found) == len(lines)
