"""Bad records are named or skipped, and limits refuse quickly."""

import gzip
import sys

import pytest
from checker import check, column
from support.files import batches, jsonl, output, rows, sample, start, write

import plait
from plait.sources.opening import open_files

BAD_LINES = {
    b'{"id": 0, "text": "\\ud800"}': "lone surrogate",
    b'{"id": 0, "text": "\\udc00"}': "lone surrogate",
    b'{"id": 0, "text": "\xff"}': "not valid UTF-8",
    b'{"id": 0, "\xff": 1}': "not valid UTF-8",
    b'{"id": 0} trailing': "extra data",
    b'{"id": 0} {"id": 1}': "extra data",
    b'{"id": 0, "text": "cut': "ends inside a string",
    b'{"id": 0,': "ends inside an object",
    b'{"id": 0,}': "not valid JSON",
    b"[1, 2]": "must be a JSON object",
    b"null": "must be a JSON object",
    b"\0\0\0\0": "not valid JSON",
    b'{"id": ' + b"[" * 128 + b"]" * 128 + b"}": "deeper than max_depth=128",
    b'{"id": ' + b"[" * 200_000 + b"]" * 200_000 + b"}": "deeper than max_depth=128",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=range(len(BAD_LINES)))
@pytest.mark.slow
def test_a_bad_line_is_named_or_skipped(tmp_path, line):
    path = write(tmp_path / "a.jsonl", jsonl(sample(1200)) + b"\n" + line + b"\n" + jsonl(sample(3, 1200)))
    for _ in "scanned", "cached":
        with pytest.raises(plait.DataError, match=rf'a\.jsonl, line 1202: .*{BAD_LINES[line]}.*on_error="skip"'):
            plait.read(path, columns=["id"])
        with pytest.warns(UserWarning, match=r"Skipping 1 bad record in .*\n.*a\.jsonl, line 1202"):
            assert rows(path, on_error="skip") == sample(1203)


def test_an_object_over_two_lines_is_not_hidden_by_two_on_one(tmp_path):
    with pytest.raises(plait.DataError, match="line 3: the line ends inside an object"):
        plait.read(write(tmp_path / "a.jsonl", '{"a": 0}\n{"a": 0}\n{"a":\n1}\n{"a": 2}{"a": 3}\n'))


@pytest.mark.parametrize(
    ("name", "content", "line", "good"),
    [
        ("a.txt", b"a\n\xc3\nb\n", 2, ["a", "b"]),
        ("a.txt", "\ufeffa\n\ud800\nb\n".encode("utf-16-le", "surrogatepass"), 2, ["a", "b"]),
        ("a.csv", b'text,n\n"a\nb",1\nshort\nc,2\n', 4, ["a\nb", "c"]),
        ("a.csv", b'text,n\na,1\n"x"y,1\nc,2\n', 3, ["a", "c"]),
        ("a.csv", b"text,n\na,1\ncaf\xe9,1\n", 3, ["a"]),
        ("a.csv", b"text,n\r\na,1\r\ntext,n\r\nb,2\r\n", 3, ["a", "b"]),
        ("a.csv", b'text,n\na,1\nb,"cut', 3, ["a"]),
        ("a.json", b'[\n{"text": "a"},\n\n{"text":\n oops},\n{"text": "b"}]', 4, ["a", "b"]),
        ("a.json", b'[{"text": "a"},\n{"text": "raw\nbreak"}\n]', 2, ["a"]),
    ],
)
def test_every_text_format_names_or_skips_a_bad_record(tmp_path, name, content, line, good):
    path = write(tmp_path / name, content)
    with pytest.raises(plait.DataError, match=f"{name}, line {line}: "):
        plait.read(path)
    with pytest.warns(UserWarning, match=f"line {line}"):
        assert [row["text"] for row in rows(path, on_error="skip")] == good


def test_skipping_is_counted_listed_and_resumes_exactly(tmp_path):
    lines = [b"{broken\n" if row["id"] % 7 == 3 else jsonl([row]) for row in sample(70)]
    path = write(tmp_path / "a.jsonl", b"".join(lines))
    with pytest.warns(UserWarning, match="Skipping 10 bad records") as warned:
        data = plait.read(path, on_error="skip")
        bad = list(open_files(path, on_error="skip").bad_records())
    assert warned[0].filename == __file__
    assert [each.place.line for each in bad] == list(range(4, 71, 7))
    assert len(data) == 60
    assert sorted(column(check(data.shuffle(), 24, count=4))) == [i for i in range(70) if i % 7 != 3]
    assert plait.Loader(data, 8).stats()["dropped"]["bad_records"] == 10


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", b'{"id": 0}\n\nbad\n' * 700 + b'{"id": 1}\n', "line 2101"),
        ("a.jsonl.gz", gzip.compress(b'\n{"id": 0}\n{"id": 1}\n', mtime=0), "line 3"),
        ("a.csv", b"Title\nid,text\n" + b'0,"a\nb"\n\n' * 700 + b"1,c\n", "line 2103"),
        ("a.json", b'\n[\n{\n"id": 0\n},\n\n{\n"id": 1}]', "line 7"),
        ("a.parquet", [{"id": 0}] * 1500 + [{"id": 1}], "row 1501"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failing_function_is_told_the_rows_true_place(tmp_path, name, content, place):
    data = plait.read([write(tmp_path / "0.jsonl", [{"id": 0}]), write(tmp_path / name, content)], on_error="skip")
    with pytest.raises(plait.PlaitError, match=rf"{name}, {place}\b"):
        list(data.shuffle().map(lambda row: {"x": 1 / (1 - row["id"])}))


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
def test_the_line_limit_is_adjustable_and_never_skipped(tmp_path, kind):
    path = write(tmp_path / f"a.{kind}", [{"text": "a"}, {"text": "b" * 5000}])
    assert len(rows(path, max_line_bytes=6000)) == 2
    line = {"jsonl": 2, "json": 5, "csv": 3}[kind]
    with pytest.raises(plait.DataError, match=f"line {line}: the record is longer than max_line_bytes=4,000"):
        plait.read(path, max_line_bytes=4000, on_error="skip")


def test_the_depth_limit_is_adjustable_and_ignores_brackets_in_strings(tmp_path):
    value = "[" * 20_000
    for _ in range(199):
        value = [value]
    path = write(tmp_path / "a.jsonl", [{"x": value}])
    assert batches(plait.read(path, max_depth=200), memory=0) == [{"x": [value]}]
    with pytest.raises(plait.DataError, match="max_depth=199"):
        plait.read(path, max_depth=199)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_an_endless_line_is_refused_in_bounded_memory_and_disk(tmp_path, plait_cache):
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(b'{"text": "') + gzip.compress(b"a" * 2**24) * 1000)
    code = """
        import re, sys, plait
        try:
            plait.read(sys.argv[1], max_line_bytes=2**25)
        except plait.DataError as error:
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], error)
    """
    peak, message = output(start(code, path)).split(" ", 1)
    assert "line 1: the record is longer" in message
    assert int(peak) < 300_000  # kB; the line has 16 GB
    assert sum(file.stat().st_size for file in plait_cache.iterdir()) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"format": "xml"},
        {"on_error": "ignore"},
        {"columns": []},
        {"columns": ["id", "id"]},
        {"max_line_bytes": 0},
        {"max_line_bytes": 2**31},
        {"max_depth": 1.5},
        {"max_depth": 10_000},
        {"storage_options": "profile"},
        {"catalog": 3},
        {"catalog": "no such catalog"},
    ],
    ids=str,
)
def test_wrong_arguments_are_refused_when_given(tmp_path, options):
    with pytest.raises(plait.ConfigError, match=next(iter(options))):
        plait.read(write(tmp_path / "a.jsonl", sample(1)), **options)
