"""`format_options`, and the messages that lead to them. Each piece of advice is followed to the letter."""

import ast
import gzip
import json
import re

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from checker import check
from hypothesis import given
from hypothesis import strategies as st
from support.files import encoded, rows, sample, state_of, write

import plait
from plait.formats import registry
from plait.io import file as files

pytestmark = pytest.mark.filterwarnings("error")


def offers(message):
    """The arguments that a message spells out, in order."""
    found = re.findall(r'\b(format_options|format)=(\{.*?\}+(?=[. ]|$)|"\w+")', str(message))
    return [{name: ast.literal_eval(value)} for name, value in found]


def complaint(path, **options):
    with pytest.raises((plait.DataError, plait.ConfigError, UserWarning)) as raised:
        plait.read(path, **options)
    return raised.value


def table(names, *cells):
    return [dict(zip(names.split(), row, strict=True)) for row in cells]


STRAY = table("text label", ('"Never again', "neg"), ("fine", "pos"), ('a screen of 15"', "pos"))
STRAY_TSV = "text\tlabel\n" + "".join(f"{row['text']}\t{row['label']}\n" for row in STRAY)
JOINED = table("text label", ("Never again\tneg\nfine\tpos\na screen of 15", "pos"))
SST = table("column_1 column_2", ("a fine film", 1), ("dull, long", 0), ("so so", 0))
SST_TSV = "a fine film\t1\ndull, long\t0\nso so\t0\n"
CAFE = table("text", ["tea"], ["café “noir”"])
SQUAD = {"version": 1, "data": sample(3)}
WARNS, RAISES = UserWarning, plait.PlaitError

# The file, the arguments, what they meet with, and the rows that each offer then gives.
ADVICE = {
    "stray quotes": ("a.tsv", STRAY_TSV, {}, WARNS, [STRAY, JOINED]),
    "stray quotes, bars": ("a.csv", STRAY_TSV.replace("\t", "|"), {}, WARNS, [STRAY]),
    "open quote": ("a.csv", 'a|b\n"x|y\nz|w\n', {}, RAISES, [table("a b", ('"x', "y"), ("z", "w"))]),
    "closed quote": ("a.csv", 'a,b\n"x" y,z\n', {}, RAISES, [table("a b", ('"x" y', "z"))]),
    "quotes hide cells": ("a.tsv", 'a\tb\n"x\ty\nz\tw"\n', {}, RAISES, [table("a b", ('"x', "y"), ("z", 'w"'))]),
    "no header": ("a.tsv", SST_TSV, {}, RAISES, [SST]),
    "no header, format": ("a.tsv", SST_TSV, {"format": "tsv"}, WARNS, [SST]),
    "no header, other suffix": ("a.csv", SST_TSV, {}, RAISES, [SST]),
    "no header, equal cells": ("a.csv", "x,x\ny,z\n", {}, RAISES, [table("column_1 column_2", "xx", "yz")]),
    "two separators": ("a.csv", "a;b,c\nd;e,f\n", {}, RAISES, [[{"a;b": "d;e", "c": "f"}], [{"a": "d", "b,c": "e,f"}]]),
    "title or header": ("a.csv", "text\nc;d\ne;f\n", {}, RAISES, [table("c d", "ef"), table("text", ["c;d"], ["e;f"])]),
    "title, commas": ("a.csv", "text\nc,d\ne,f\n", {}, RAISES, [table("c d", "ef"), table("text", ["c,d"], ["e,f"])]),
    "Title": ("a.csv", "Text\nls|wc\nc|d\n", {}, WARNS, [table("ls wc", "cd"), table("Text", ["ls|wc"], ["c|d"])]),
    "bare commas": ("a.csv", "text\nah, yes\nah, no\n", {}, RAISES, [table("text", ["ah, yes"], ["ah, no"])]),
    "spaces": ("a.csv", "a, b\nx, y\n", {}, RAISES, [[{"a": "x", "b": " y"}]]),
    "cp1252 header": ("a.csv", "café\nx\n".encode("cp1252"), {}, RAISES, [[{"café": "x"}]]),
    "cp1252 text": ("a.txt", "tea\r\ncafé “noir”\r\n".encode("cp1252"), {}, RAISES, [CAFE]),
    **{
        f"cp1252 {kind}{how}": (f"a.{kind}", encoded(CAFE, kind).decode().encode("cp1252"), options, kind_of, [CAFE])
        for kind in ("csv", "tsv", "json", "jsonl")
        for how, options, kind_of in (("", {}, RAISES), (", skipping", {"on_error": "skip"}, WARNS))
    },
    "cp1252 gzip": ("a.csv.gz", gzip.compress("text\ntea\ncafé “noir”".encode("cp1252")), {}, RAISES, [CAFE]),
    "UTF-16 unmarked": ("a.csv", "text\ntea\ncafé “noir”\n".encode("utf-16-le"), {}, RAISES, [CAFE]),
    "wrapped": ("a.json", json.dumps(SQUAD), {}, RAISES, [sample(3), [SQUAD]]),
    "wrapped, format": ("a.json", json.dumps(SQUAD), {"format": "json"}, RAISES, [sample(3), [SQUAD]]),
    "wrapped, no suffix": ("a", json.dumps(SQUAD), {}, RAISES, [sample(3), [SQUAD]]),
    "wrapped, indented": ("a.json", json.dumps(SQUAD, indent=2), {}, RAISES, [sample(3)]),
    "wrapped, by hand": ("a.json", json.dumps(SQUAD).replace(" ", "\n", 3), {}, RAISES, [sample(3)]),
    "wrapped strings": ("a.json", '{"lines": ["a", "b"]}', {}, RAISES, [table("text", "a", "b")]),
    "two arrays": (
        "a.json",
        json.dumps({"a": sample(1), "b": sample(2)}, indent=1),
        {},
        RAISES,
        [sample(1), sample(2)],
    ),
    "table as .txt": (
        "a.txt",
        "x:y\n",
        {"format_options": {"separator": ":", "names": ["a", "b"]}},
        RAISES,
        [table("a b", "xy")],
    ),
}


@pytest.mark.parametrize("case", ADVICE)
def test_following_the_advice_gives_the_right_rows_without_a_warning(tmp_path, case):
    name, content, options, kind, results = ADVICE[case]
    path = write(tmp_path / name, content)
    for _ in "scanned", "cached":
        message = complaint(path, **options)
        assert isinstance(message, kind)
        assert str(path) in str(message)
    for offer, expected in zip(offers(message)[: len(results)], results, strict=True):
        assert rows(path, **{**options, **offer}) == expected


def test_a_file_that_is_only_warned_of_keeps_its_rows(tmp_path):
    for name, content, options, expected in [
        ("a.tsv", STRAY_TSV, {}, JOINED),
        ("a.csv", "land,2020\nx,5\n", {"format": "csv"}, [{"land": "x", "2020": 5}]),
    ]:
        with pytest.warns(UserWarning, match=name) as warned:
            assert list(plait.read(write(tmp_path / name, content), **options)) == expected
        assert warned[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", [{"a": "two\nlines", "b": "x"}, {"a": "y", "b": 'a "tab"\there'}]),
        ("a.csv", [{"a": "x", "b": "two\nlines, one comma"}]),
        ("a.jsonl", [SQUAD]),
        ("a.json", [SQUAD]),
    ],
)
def test_sound_files_that_look_like_those_get_no_warning(tmp_path, name, content):
    assert rows(write(tmp_path / name, content)) == content


@pytest.mark.slow
@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_a_frame_that_pandas_saved_whole_is_told_the_orient(tmp_path, orient, indent):
    import pandas as pd

    frame, path = pd.DataFrame(sample(3)), tmp_path / "a.json"
    frame.to_json(path, orient=orient, indent=indent)
    assert 'to_json(orient="records", lines=True)' in str(complaint(path))
    frame.to_json(path, orient="records", lines=True)
    assert rows(path) == sample(3)


def test_a_named_format_is_not_taken_for_another(tmp_path):
    for separator in "|;\t":
        cells = [f"ls{separator}wc", f"cat{separator}grep"]
        path = write(tmp_path / "a.csv", "\n".join(["Text", *cells]))
        with pytest.warns(UserWarning, match="is read as one column"):
            assert list(plait.read(path, format="csv")) == [{"Text": cell} for cell in cells]
        assert rows(path, format="csv", format_options={"separator": ","}) == [{"Text": cell} for cell in cells]
    assert rows(write(tmp_path / "b.csv", "Report\nname;n\na;1\n"), format="csv") == [{"name": "a", "n": 1}]
    for line in '{"a": 1}', '[{"a": 1}]', "PAR1", "a,b":
        path = write(tmp_path / "a.parquet", f"{line}\n{line}\n")
        assert rows(path, format="text") == [{"text": line}] * 2
        assert rows(path, format="tsv", format_options={"names": ["v"]}) == [{"v": line}] * 2


@pytest.mark.parametrize("lead", ["", "\ufeff", "sep=\t\n", "\n"])
def test_with_names_every_line_is_a_row(tmp_path, lead):
    path = write(tmp_path / "a.tsv", lead + "only text\t\n" + SST_TSV)
    assert rows(path, format_options={"names": ["column_1", "column_2"]}) == [
        {"column_1": "only text", "column_2": None},
        *SST,
    ]


def test_names_that_do_not_fit_the_file_are_refused(tmp_path):
    path = write(tmp_path / "a.csv", "a:b\nx:y\n")
    message = complaint(path, format_options={"names": ["a", "b"]})
    assert re.search("line 1: the table has 2 columns but this row has 1.*separator", str(message))
    assert 'leave "names" out' in str(complaint(path, format_options={"names": ["a", "b"], "separator": ":"}))
    assert rows(path, format_options={"separator": ":"}) == [{"a": "x", "b": "y"}]


def test_a_comma_in_one_row_does_not_become_the_separator(tmp_path):
    path = write(tmp_path / "a.tsv", SST_TSV.replace("\n", "\t\n"))
    assert re.search("this row has 3.*one for each column", str(complaint(path, format_options={"names": ["a", "b"]})))


def test_a_line_above_an_array_is_to_be_removed_and_not_skipped(tmp_path):
    assert "remove this line" in str(complaint(write(tmp_path / "a.json", b"// notes\n" + encoded(sample(2), "json"))))


def test_quoting_is_obeyed_either_way(tmp_path):
    path = write(tmp_path / "a.tsv", '"a"\tb\n"Great"\t"x" y\n')
    assert rows(path, format_options={"quoting": False}) == [{'"a"': '"Great"', "b": '"x" y'}]
    assert "line 2: a quoted cell goes on" in str(complaint(path, format_options={"quoting": True}))


@pytest.mark.parametrize("cells", [["3.800", "2.5"], ["4", "0.00001"]])
def test_a_filter_that_takes_text_for_a_number_is_told_the_type(tmp_path, cells):
    path = write(tmp_path / "a.csv", [{"tag": "a", "score": cell} for cell in cells])
    test = (pc.field("score") > 3) & (pc.field("tag") == "a")
    with pytest.raises(plait.ConfigError) as raised:
        plait.read(path).filter(test)
    (offer,) = offers(raised.value)
    assert list(plait.read(path, **offer).filter(test)) == [{"tag": "a", "score": float(cells[0])}]


def test_types_hold_across_files_and_empty_cells(tmp_path):
    write(tmp_path / "1.csv", "zip,n,ok,x\n12345,007,true,\n")
    write(tmp_path / "2.csv", "zip,n,ok\n1,,False\n")
    data = plait.read(tmp_path, format_options={"types": {"zip": "str", "n": "uint8", "ok": "bool", "x": "float"}})
    assert data.schema == pa.schema({"zip": pa.string(), "n": pa.uint8(), "ok": pa.bool_(), "x": pa.float64()})
    assert list(data) == table("zip n ok x", ("12345", 7, True, None), ("1", None, False, None))


@pytest.mark.parametrize("cell", ["NA", "1.5", "300"])
def test_a_cell_that_cannot_have_its_type_is_a_bad_record(tmp_path, cell):
    path, options = write(tmp_path / "a.csv", f'k,n\n"a\nb",1\nc,{cell}\nshort\nd,2\n'), {"types": {"n": "int8"}}
    assert f"line 4: the cell '{cell}' in column 'n' is not of type int8" in str(
        complaint(path, format_options=options)
    )
    with pytest.warns(UserWarning, match="Skipping 2"):
        assert [row["n"] for row in rows(path, format_options=options, on_error="skip")] == [1, 2]


def test_an_encoding_goes_straight_to_the_codec(tmp_path):
    path = write(tmp_path / "a.txt", b"\xff\xfeab\n")
    assert rows(path, format_options={"encoding": "latin-1"}) == [{"text": "ÿþab"}]
    text = ["表示する" * 9] * 3000  # the second byte of its first letter is a backslash
    path = write(tmp_path / "a.json", json.dumps({"data": text}, ensure_ascii=False).encode("shift_jis"))
    assert rows(path, format_options={"encoding": "sjis", "field": "data"}) == [{"text": each} for each in text]
    path = write(tmp_path / "b.txt", b"a\n" * 40_000 + b"\x81\n")
    assert "not valid CP1252 at line 40001" in str(complaint(path, format_options={"encoding": "cp1252"}))


def test_an_array_of_strings_gives_text(tmp_path):
    texts = [None, "one", 'a "b", [c]\n', "", *map(str, range(2500))]
    for indent in None, 1:
        path = write(tmp_path / "a.json", json.dumps(texts, indent=indent))
        assert rows(path) == rows(path, format_options={"json": ["text"]}) == [{"text": text} for text in texts]
    assert "line 2: an array of strings cannot hold '3'" in str(complaint(write(path, '["a",\n3]')))
    with pytest.warns(UserWarning, match="Skipping 1"):
        assert rows(write(path, '["a", {"id": 1}]'), on_error="skip") == [{"id": 1}]
    assert "save each as an object" in str(complaint(write(path, "[[1], [2]]")))


TRICKY = st.text('"\\[]{},:\n a', max_size=6)
VALUES = st.recursive(TRICKY | st.integers(), lambda each: st.lists(each) | st.dictionaries(TRICKY, each), max_leaves=5)


@given(st.dictionaries(TRICKY, VALUES, max_size=3), TRICKY, st.lists(TRICKY, max_size=3), VALUES, st.integers(1, 9))
@pytest.mark.slow
def test_a_field_is_found_wherever_the_chunks_end(tmp_path_factory, before, key, texts, after, chunk):
    document = {"padding": "x" * (files.HEAD_BYTES - 20), **before, key: [{"text": t} for t in texts], "after": after}
    path = write(tmp_path_factory.mktemp("field") / "a.json", json.dumps(document, indent=1 if chunk % 2 else None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files.File, "chunk_bytes", chunk)
        assert rows(path, format_options={"field": key}) == document[key]


def test_a_field_has_true_lines_small_blocks_and_no_limit_on_its_neighbours(tmp_path):
    text = json.dumps(
        {"info": {"data": [1]}, "big": ["x" * 99] * 3000, "data": sample(2500), "more": sample(900)}, indent=0
    )
    options = {"format_options": {"field": "data"}, "max_line_bytes": 1000}
    data = plait.read(write(tmp_path / "a.json.gz", gzip.compress(text.encode())), **options)
    assert list(data) == sample(2500)
    check(data.shuffle(), 24, count=2)
    line = text[: text.index('"id": 2000')].count("\n")
    assert f"line {line}: not valid JSON" in str(
        complaint(write(tmp_path / "b.json", text.replace('"id": 2000', "id")), **options)
    )


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.json", json.dumps(SQUAD), {"field": "date"}, "no array under the key 'date'. Did you mean 'data'"),
        ("a.json", json.dumps(SQUAD)[:-1], {"field": "data"}, "cut short"),
        ("a.json", (json.dumps(SQUAD) + "\n") * 2, {"field": "data"}, "more data after its first object"),
        ("a.json", "[{}]", {"field": "data"}, "not a JSON object"),
        ("a.json", json.dumps(SQUAD), {"feild": "data"}, "Did you mean 'field'"),
        ("a.json", json.dumps(SQUAD), {"field": 1}, "must be the key"),
        ("a.csv", "a\n", {"seperator": ";"}, "Did you mean 'separator'"),
        ("a.csv", "a\n", {"separator": "::"}, "one ASCII character"),
        ("a.csv", "a\n", {"names": ["a", "a"]}, "different column names"),
        ("a.csv", "a\n", {"quoting": 3}, "True or False"),
        ("a.csv", "a\n", {"types": {"a": "flaot64"}}, "Did you mean 'float64'"),
        ("a.csv", "score\n", {"types": {"scor": "int"}}, "Did you mean 'score'"),
        ("a.csv", "a\n", {"types": ["int"]}, "must be a dict"),
        *[("a.txt", "a\n", {"encoding": each}, "text encodings") for each in ("ansi!", "bz2", 8, None)],
        ("a.parquet", sample(1), {"encoding": "cp1252"}, "no option 'encoding'"),
    ],
    ids=lambda value: "",
)
def test_a_wrong_option_is_refused(tmp_path, name, content, options, message):
    assert message in str(complaint(write(tmp_path / name, content), format_options=options))


def test_options_are_kept_by_a_saved_catalog_and_tell_states_apart(tmp_path):
    path = write(tmp_path / "a.csv", '"é";1.50\n'.encode("cp1252"))
    options = {"names": ["a", "b"], "separator": ";", "quoting": False, "types": {"b": "float32"}, "encoding": "cp1252"}
    data = plait.read(path, format_options=options)
    data.save_catalog(tmp_path / "catalog")
    saved = plait.read(write(tmp_path / "copy/a.csv", path.read_bytes()), catalog=tmp_path / "catalog")
    assert (list(saved), state_of(saved)) == ([{"a": '"é"', "b": 1.5}], state_of(data))
    with pytest.raises(plait.StateError):
        plait.Loader(plait.read(path, format_options={**options, "quoting": True}), 8).load_state_dict(state_of(data))


def test_a_registered_format_gets_its_own_options(tmp_path):
    class Pieces(plait.Format):
        name, suffixes, option_names = "pieces", (".pieces",), ("separator", "encoding")

        def read(self, file, separator=" ", encoding="ascii"):
            yield pa.table({"text": file.read().decode(encoding).split(separator)})

    path = write(tmp_path / "a.pieces", "é--b c".encode("cp1252"))
    try:
        plait.register_format(Pieces)
        assert rows(path, format_options={"separator": "--", "encoding": "cp1252"}) == table("text", "é", ["b c"])
        assert rows(path, format_options={"encoding": "cp1252"}) == table("text", ["é--b"], "c")
        assert "Did you mean 'separator'" in str(complaint(path, format_options={"sepparator": "-"}))
    finally:
        registry.REGISTERED.pop("pieces")


def test_unmarked_big_endian_text_is_offered_its_encoding(tmp_path):
    path = write(tmp_path / "a.csv", "text\ntea\ncafé “noir”\n".encode("utf-16-be"))
    assert rows(path, **offers(complaint(path))[1]) == CAFE
