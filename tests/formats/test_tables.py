"""CSV and TSV."""

import pyarrow as pa
import pytest
from support.files import rows, write

import plait

CLEAN = [{"name": "a b", "note": 'two\nlines, "quoted"', "n": 1}, {"name": "c", "note": "", "n": None}]
BODY = 'name,note,n\na b,"two\nlines, ""quoted""",1\nc,,\n'


def separated(separator):
    return BODY.replace(",", separator).replace(f"{separator} ", ", ")


@pytest.mark.parametrize(
    "text",
    [
        *map(separated, ",;\t|"),
        "sep=:\n" + separated(":"),
        "Sales report\n" + BODY,
        "Sales report,,\n,,\n" + BODY,
        "Sales, by region\n\n" + BODY,
        "Report\n" + separated(";"),
        BODY.replace("\nc", "\n,,\n\n c".replace(" ", "")) + ",,\n",
        BODY.replace("n\na", "n,\na").replace("1\n", "1,\n").replace(",,\n", ",,,\n"),
        BODY.replace("name,note,n", '"name",note ,"n"'),
        BODY.replace("n\na", "n\ra").replace("1\n", "1\r").replace(",,\n", ",,\r"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_tables_saved_another_way_give_the_clean_rows(tmp_path, text):
    assert rows(write(tmp_path / "a.csv", text)) == CLEAN


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-20", ""], [1, -20, None]),
        (["1", "0.25", "1e-05", "Infinity"], [1.0, 0.25, 1e-05, float("inf")]),
        (["9007199254740993", "1"], [2**53 + 1, 1]),
        *[
            (cells, cells)
            for cells in (
                ["00501", "12"],
                ["1.10", "1.1"],
                ["+1", "2"],
                ["1e5", "2"],
                ["9007199254740993", "0.5"],
                ["123456789012345678901234", "1"],
                ["0.12345678901234567890", "1"],
                ["2024-01-02", "2024-01-03"],
                ["true", "NA", "null", ""],
                ["", ""],
                ["1"] * 2500 + ["x"],
            )
        ],
    ],
)
def test_a_column_is_a_number_only_where_that_loses_nothing(tmp_path, cells, expected):
    path = write(tmp_path / "a.csv", [{"key": "k", "value": cell} for cell in cells])
    assert repr([row["value"] for row in rows(path)]) == repr(expected)


def test_numbers_in_one_shard_stay_text_if_another_has_text(tmp_path):
    write(tmp_path / "1.csv", "zip,n\n12345,1\n")
    write(tmp_path / "2.csv", "n,zip\n0.5,00501\n")
    assert plait.read(tmp_path).schema == pa.schema({"zip": pa.string(), "n": pa.float64()})
    assert rows(tmp_path) == [{"zip": "12345", "n": 1.0}, {"zip": "00501", "n": 0.5}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b,c\nd;e,f\n", "',' and ';' both fit"),
        ("ann,31\nbob,42\n", "looks like data, not like a header"),
        ("a,b\nx,y,z\nx,y,z\n", "could be a title or the header"),
        ("text\nwell, yes\nwell, no\n", "could be a title or the header"),
        ("text\nc;d\ne;f\n", "could be a title or the header of one column"),
        ("a, b\nx, y\n", "a space follows each separator"),
        ("Left,,Right,\na,b,c,d\n1,2,3,4\n", "both look like headers"),
        ("a,a\nx,y\n", "2 columns named 'a'"),
        ('a,b\nx,"open\ny,z\nw,v\n', "line 2: a quote opens here and never closes"),
    ],
)
def test_an_ambiguous_table_gets_a_message_that_names_the_ambiguity(tmp_path, text, message):
    with pytest.raises(plait.DataError, match=message):
        plait.read(write(tmp_path / "a.csv", text), on_error="skip")


@pytest.mark.filterwarnings("error")
def test_naming_the_format_takes_a_table_as_it_stands(tmp_path):
    assert rows(write(tmp_path / "a.csv", "a;b,c\nd;e,f\n"), format="csv") == [{"a;b": "d;e", "c": "f"}]
    assert rows(write(tmp_path / "c.csv", "text\nc;d\ne;f\n"), format="csv") == [{"text": "c;d"}, {"text": "e;f"}]


def test_a_quote_inside_a_bare_cell_is_a_character(tmp_path):
    assert rows(write(tmp_path / "a.csv", 'a,b\n5" nail,x\n6" nail,y\n'))[1] == {"a": '6" nail', "b": "y"}


@pytest.mark.parametrize("cell", ['"Hi," she said', '"never closed'])
def test_a_tsv_that_does_not_quote_keeps_its_quotes(tmp_path, cell):
    text = "a\tb\n" + "x\ty\n" * 1500 + f"{cell}\ty\nlast\tz\n"
    assert [row["a"] for row in rows(write(tmp_path / "a.tsv", text))] == ["x"] * 1500 + [cell, "last"]


def test_one_column_and_an_unnamed_index(tmp_path):
    assert rows(write(tmp_path / "a.csv", 'text\n"a, b"\n""\nc; d\n')) == [{"text": t} for t in ("a, b", "", "c; d")]
    assert rows(write(tmp_path / "b.csv", ",text\n0,a\n")) == [{"column_1": 0, "text": "a"}]


def test_a_word_that_may_be_a_title_or_a_header_gets_a_warning_whose_advice_works(tmp_path):
    (path := tmp_path / "a.csv").write_text("Report\nname;city\nAl;Rome\n")
    with pytest.warns(UserWarning, match='read as one column, but line 1 could be a title.*"separator": ";"'):
        assert len(plait.read(path, format="csv")) == 2
    assert list(plait.read(path, format="csv", format_options={"separator": ";"})) == [{"name": "Al", "city": "Rome"}]


@pytest.mark.parametrize("label", ["", "1e-05", ".5"])
def test_a_first_row_that_is_taken_for_the_header_gets_a_warning_despite_gaps_and_other_numbers(tmp_path, label):
    (path := tmp_path / "a.tsv").write_text(f"a good film\t1\nbad one\t0\nmeh\t{label}\n")
    with pytest.warns(UserWarning, match="line 1 as its header, but that looks like data"):
        plait.read(path)
