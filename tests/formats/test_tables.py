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
        (["2.5E-01", "1E+05", "1.0E10", "1.000000000000000056e-01", "3"], [0.25, 1e5, 1e10, 0.1, 3.0]),
        (["9007199254740993", "1"], [2**53 + 1, 1]),
        *[
            (cells, cells)
            for cells in (
                ["00501", "12"],
                ["1.10", "1.1"],
                ["+1", "2"],
                ["1e5", "2"],
                ["1E+999", "2"],
                ["1.2345678901234567890123E+05", "2"],
                ["0,25", "2"],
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


@pytest.mark.parametrize(
    "text",
    [
        *(f"a good film\t1\nbad one\t0\nmeh\t{label}\n" for label in ("", "1e-05", ".5", "NA")),
        "a good film\t1\n",
        "ann\t\t3\nbob\t4\t5\n",
        "ann\t2001\nbob\t42\n",
        "x\t2001\t2002\ny\t1999\t2004\n",
        "A good film, all in all\tpos\nbad one\tneg\nfine\tpos\n",
        "good\tpos\nbad\tneg\nfine\tpos\nnice\tpos\n",
        "ham\tGo until jurong point\nham\tOk lar\nspam\tFree entry now\n",
        "2024-01-02\train\n2024-01-03\tsun\n",
        "LJ001-0001\tPrinting\nLJ001-0002\tis modern\n",
        "Go.\tVa !\nRun!\tCours !\n",
        "\t".join("123456789") + "\n" + "\t".join("987654321") + "\n",
    ],
)
@pytest.mark.parametrize("format", [None, "tsv"])
def test_a_first_line_that_looks_like_data_is_refused_until_it_is_said_what_it_is(tmp_path, text, format):
    path, lines = write(tmp_path / "a.tsv", text), text.count("\n")
    with pytest.raises(plait.DataError, match=r'line 1 looks like data.*("names"|"header": False).*"header": True'):
        plait.read(path, format=format)
    assert len(rows(path, format=format, format_options={"header": True})) == lines - 1
    without = rows(path, format=format, format_options={"header": False})
    assert len(without) == lines and str(without[0]["column_1"]) == text.partition("\t")[0]


@pytest.mark.parametrize(
    "text",
    [
        "land,2020,2021\nx,5,2020\n",
        "2021,2020\n1,2\n",
        "land,2020\nx,5.5\n",
        "land,2020-01-01\nx,5\n",
        ",0,1\n0,5,6\n",
        "text,spam\nwin a prize,spam\nsee you,ham\nbuy now,spam\n",
        "word,kind\nthe,article\nword,noun\n",
        "Name,Any comments?\nann,None at all.\n",
    ],
)
def test_a_header_of_years_or_labels_is_read_as_one(tmp_path, text):
    found = rows(write(tmp_path / "a.csv", text))
    assert len(found) == text.count("\n") - 1
    assert list(found[0])[1:] == text.partition("\n")[0].split(",")[1:]


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize(
    ("cells", "line"),
    [
        (['"Wait', "late", 'left."'], 2),
        (["x"] * 1500 + ['"Wait', 'left."'], 1502),
        (['"Great"', *["x"] * 1500, 'a 5" nail'], 2),
    ],
)
def test_quotes_that_may_be_plain_characters_are_refused_even_when_skipping(tmp_path, separator, cells, line):
    path = write(tmp_path / "a.tsv", "".join(f"{a}{separator}{b}\n" for a, b in [("a", "b"), *((c, 2) for c in cells)]))
    with pytest.raises(plait.DataError, match=rf'line {line}: .*"quoting": False.*"quoting": True'):
        plait.read(path, on_error="skip")
    assert rows(path, format_options={"quoting": False}) == [{"a": cell, "b": 2} for cell in cells]


@pytest.mark.parametrize("text", ['"Wait\t2\nlate\t2\nleft."\t2\n', '"a\tb\nx\ty\n', '"a,b\nx,y\n'])
def test_a_stray_quote_does_not_draw_rows_into_the_header(tmp_path, text):
    path = write(tmp_path / ("a.csv" if "," in text else "a.tsv"), text)
    with pytest.raises(plait.DataError, match=r'quotes join its lines.*"quoting": False'):
        plait.read(path)
    assert len(rows(path, format_options={"quoting": False, "header": False})) == text.count("\n")


@pytest.mark.parametrize(
    "cells", [["x\ty\nz", 'a "b"'], ["x\ty\nz", "two\nlines", "a\ttab"]], ids=["doubled quotes", "needed quotes"]
)
def test_a_file_that_shows_its_quoting_elsewhere_is_read(tmp_path, cells):
    table = [{"a": cell, "b": "end"} for cell in cells]
    assert rows(write(tmp_path / "a.tsv", table)) == table


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["0,25", "-12,50", "3", "", "2,5E-01"], {}, [0.25, -12.5, 3.0, None, 0.25]),
        (["0,5"] + ["1,234"] * 1500, {}, [0.5] + [1.234] * 1500),
        (["0.5", "2"], {}, [0.5, 2.0]),
        (["1,234", "12"], {"decimal": ","}, [1.234, 12.0]),
        (["0,25", "", " 4"], {"types": {"n": "float32"}}, [0.25, None, 4.0]),
        (["3.800"], {"types": {"n": "float"}}, [3.8]),
        (["0,25"], {"decimal": "."}, None),
        (["1.234"], {"decimal": ","}, None),
        (["1,234", "12"], {}, None),
        (["0,5"] * 1500 + ["1.234"], {}, None),
        (["1.234,5"], {}, None),
        (["1,2,3"], {}, None),
        (["007,5"], {}, None),
        (["0,12345678901234567890"], {}, None),
    ],
)
def test_a_table_with_semicolons_may_have_decimal_commas(tmp_path, cells, options, expected):
    path = write(tmp_path / "a.csv", "k;n;x\n" + "".join(f"k;{cell};1.5\n" for cell in cells))
    assert repr([row["n"] for row in rows(path, format_options=options)]) == repr(expected or cells)


def test_other_columns_show_which_mark_groups_thousands(tmp_path):
    assert rows(write(tmp_path / "a.csv", "a;b;c\n0,25;1,234;1.234\n")) == [{"a": 0.25, "b": 1.234, "c": "1.234"}]
    assert rows(write(tmp_path / "b.csv", "a;b;c\n0.25;1,234;1.234\n")) == [{"a": 0.25, "b": "1,234", "c": 1.234}]
    assert rows(write(tmp_path / "c.csv", "a;c\nx;1.234\n")) == [{"a": "x", "c": 1.234}]


@pytest.mark.parametrize(("text", "number"), [("k;n\na;1,234\n", 1.234), ("k\tn\na\t0,25\n", 0.25)])
def test_a_float_with_a_doubtful_comma_is_told_the_decimal_mark(tmp_path, text, number):
    path, options = write(tmp_path / "a.csv", text), {"types": {"n": "float"}}
    with pytest.raises(plait.DataError, match='add "decimal": ","'):
        plait.read(path, format_options=options)
    assert rows(path, format_options={**options, "decimal": ","}) == [{"k": "a", "n": number}]


def test_spaces_are_dropped_only_where_a_cell_begins(tmp_path):
    path = write(tmp_path / "a.csv", 'a, "b", n\nx y,  " p, ""q"", \n r", 1\n z, , \n')
    expected = [{"a": "x y", "b": ' p, "q", \n r', "n": 1}, {"a": "z", "b": "", "n": None}]
    assert rows(path, format_options={"skip_spaces": True}) == expected
