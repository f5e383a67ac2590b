"""JSON lines are parsed after the shuffle and the rank's slice, unless a rank serves all of a large source's blocks."""

import json
import math
import os
import threading
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from checker import check, column
from support.files import batches, calls, sample, write

import plait
from plait.formats.json_decoder import JsonDecoder

ROWS = [{"id": i, "text": f'row "{i}"\né', "tags": ["a"] * (i % 3), "input_ids": [i] * (i % 7)} for i in range(3000)]


@pytest.fixture
def parsed(monkeypatch):
    """Counts the lines that have been parsed."""
    seen = calls(monkeypatch, JsonDecoder, "decode")
    return lambda: sum(len(records) for _, records, *_ in seen)


@pytest.mark.parametrize("format", ["numpy", "python", "arrow"])
@pytest.mark.parametrize("columns", [["text"], None])
@pytest.mark.parametrize(
    "steps",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle_buffer(64),
        lambda rows: plait.mix({"a": rows, "b": rows}, label="source").rename_columns({"text": "words"}),
    ],
    ids=["indexed", "streaming", "mixed"],
)
def test_a_rank_parses_only_its_own_rows_and_each_once(tmp_path, parsed, steps, columns, format):
    rows = plait.read(write(tmp_path / "a.jsonl", ROWS), columns=columns).shuffle().repeat()
    assert len(list(plait.Loader(steps(rows), 64, lanes=8, rank=3, world_size=8, steps=20, format=format))) == 20
    assert parsed() == 20 * 8


@pytest.mark.parametrize(
    "step",
    [
        lambda rows: rows.map(dict),
        lambda rows: rows.filter(lambda row: row["id"] % 2),
        lambda rows: rows.filter(pc.field("id") > 5),
        lambda rows: rows.tokenize("bytes"),
        lambda rows: rows.pack(8),
        lambda rows: rows.group_by_length(batches=4),
        lambda rows: plait.mix({"a": rows}, {"a": 1}, by="tokens"),
    ],
    ids=["map", "filter", "expression", "tokenize", "pack", "group_by_length", "mix by tokens"],
)
def test_a_step_that_needs_values_parses_each_line_once_and_gives_what_parquet_gives(tmp_path, parsed, step):
    lines, table = (step(plait.read(write(tmp_path / name, ROWS))) for name in ("a.jsonl", "a.parquet"))
    assert batches(lines, measure=False) == batches(table, measure=False) and parsed() == len(ROWS)
    assert batches(lines) == batches(table)


def test_encoded_rows_mix_with_other_schemas_and_formats(tmp_path):
    sources = {
        "ints": write(tmp_path / "a.jsonl", [{"text": "a", "n": i} for i in range(30)]),
        "floats": write(tmp_path / "b.jsonl", [{"n": i + 0.5, "more": [i]} for i in range(30)]),
        "table": write(tmp_path / "c.parquet", pa.table({"text": pa.array(["c"] * 30, pa.large_string())})),
    }
    late = {name: plait.read(path) for name, path in sources.items()}
    early = {name: plait.from_rows(pa.Table.from_pylist(list(rows), rows.schema)) for name, rows in late.items()}
    assert check(plait.mix(late).repeat(), 24, count=4) == batches(plait.mix(early).repeat(), 24, steps=4)


@pytest.mark.parametrize("odd", ['{"s": "x", "other": NaN}', '{"s": 1, "s": "x"}', '\ufeff{"s": "x"}', '{"s": "x"}\r'])
@pytest.mark.parametrize("name", ["s", 'a "quoted" name'])
def test_lines_that_the_fast_parsers_refuse_change_no_value(tmp_path, odd, name):
    lines = ['{"s": "a", "f": -0}', odd, '{"f": 0.5}', '{"s": null}', '{"s": "no line break"}']
    path = write(tmp_path / "a.jsonl", "\n".join(lines).replace('"s"', json.dumps(name)))
    texts = column(batches(plait.read(path, columns=[name]).repeat(2), 10), name)
    assert texts == ["a", "x", None, None, "no line break"] * 2
    for size in 1, 5:  # alone, and beside the odd line
        assert math.copysign(1, batches(plait.read(path, columns=["f"]), size)[0]["f"][0]) == -1


def test_rows_in_a_window_survive_their_file_being_cut(tmp_path):
    path = write(tmp_path / "a.jsonl", sample(900, width=200))
    with plait.Loader(plait.read(path).shuffle(), 10, prefetch=0, format="python") as loader:
        served = list(islice(loader, 1))
        os.truncate(path, 0)
        served += loader
    assert sorted(column(served, "text")) == sorted(row["text"] for row in sample(900, width=200))


def test_a_window_does_not_hold_large_fields_that_are_not_read(tmp_path, monkeypatch):
    rows = [{"html": "<p>" * 2000, **row} for row in ROWS[:900]]
    del rows[5]["text"]
    seen = calls(monkeypatch, JsonDecoder, "decode")
    served = batches(plait.read(write(tmp_path / "a.jsonl", rows), columns=["tags", "text"]), 900)
    assert served == [{name: [row.get(name) for row in rows] for name in ("tags", "text")}]
    assert sum(records.nbytes for _, records, *_ in seen) < 900 * 60


def test_a_cache_s_bytes_do_not_depend_on_which_lines_are_read_together(tmp_path, parsed):
    path = write(tmp_path / "a.jsonl", '{"m": {"a": 1}, "f": 1.5}\n{"m": null, "f": 2.5}\n{"m": {"a": 2}, "f": NaN}')
    stored = plait.read(path).take(2).cache(tmp_path / "cache")
    assert parsed() == 0 and list(stored) == [{"m": {"a": 1}, "f": 1.5}, {"m": None, "f": 2.5}]


def test_a_function_over_json_lines_stays_on_one_thread(tmp_path):
    threads, rows = set(), plait.read(write(tmp_path / "a.jsonl", ROWS)).shuffle().repeat()
    kept = rows.filter(lambda row: not threads.add(threading.current_thread()))
    assert len(batches(kept, 16, steps=50, measure=False)) == 50
    assert len(threads) == 1


def test_ranks_that_serve_whole_blocks_parse_them_whole_and_get_the_same_rows(tmp_path, parsed):
    rows = ({"id": i, "text": "é" * (300 + i % 9), "f": "NaN" if i % 700 == 1 else "-0"} for i in range(9000))
    lines = ('{{"id": {id}, "text": "{text}", "f": {f}}}\n'.format(**row) for row in rows)
    data = plait.read(write(tmp_path / "a.jsonl", "".join(lines) + '{"f": 0.5}')).shuffle(window=2000)

    def served(world_size):
        options = {"lanes": 2, "steps": 20, "world_size": world_size, "format": "python"}
        steps = zip(*(plait.Loader(data, 60, rank=rank, **options) for rank in range(world_size)), strict=True)
        parts = list(chain.from_iterable(steps))
        return [list(map(repr, column(parts, name))) for name in ("id", "text", "f")]

    assert (whole := served(1)) == served(2) and parsed() == 0
    assert served(3) == whole and parsed() == 20 * 60
    assert whole[1] == [repr("é" * (300 + int(i) % 9)) for i in whole[0]] and "-0.0" in whole[2]


def test_long_text_that_is_not_utf8_is_named_by_its_row(tmp_path):
    texts = pa.array([b"a" * 900] * 5 + [b"\xff" * 900]).view(pa.string())
    with pytest.raises(plait.DataError, match=r"a\.parquet, row 6: its text is not UTF-8"):
        batches(plait.read(write(tmp_path / "a.parquet", pa.table({"text": texts}))), 2)
