"""Tar shards: their rows, their names and their faults."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
from itertools import groupby
from pathlib import Path
from random import Random

import pyarrow as pa
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import batches, rows, write
from support.shards import picture, tar

import plait
from plait.formats import registry

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
TWO = [("a.txt", b"one"), ("a.bin", b"x" * 600), ("é" * 70 + ".txt", b"two")]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shard(members, name="s.tar", **options):
    return write(Path(name), tar(members, **options))


def special(name, kind, target="a.txt"):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


@pytest.mark.slow
def test_rows_are_those_of_webdataset():
    import webdataset

    with webdataset.ShardWriter("s-%02d.tar", maxcount=7, verbose=0) as writer:
        for n in range(20):
            sample = {"__key__": f"a/b.c/{'é' * 9 * n}{n}", "seg.PNG": picture(n), "cls": n, "txt": f"line\r\n{n} é"}
            sample |= {"b.txt.gz": f"é {n}", "json.gz": [n], "bin.gz": picture(n)}
            writer.write(sample | ({"json": {"n": [n, "x", None], "f": 1.0}} if n % 3 else {}))
    theirs = []
    for path in sorted(Path().glob("*.tar")):
        with path.open("rb") as stream:
            members = webdataset.tariterators.tar_file_expander([{"url": str(path), "stream": stream}])
            theirs += map(webdataset.autodecode.Decoder([]), webdataset.tariterators.group_by_keys(members))
    names = ["__key__", "cls", "seg.png", "txt", "json", "b.txt.gz", "json.gz", "bin.gz"]
    assert len(theirs) == 20
    assert rows("s-{00..02}.tar") == [{name: sample.get(name) for name in names} for sample in theirs]


def test_the_last_extension_gives_the_type_and_no_pickle_is_loaded():
    fields = {
        "a.TEXT": b"\xef\xbb\xbft",
        "id": b" -7\n",
        "jsn": b"[3, 3.0]",
        "txt.gz": gzip.compress(b"z"),
        "pkl": pickle.dumps(1),
    }
    dataset = plait.read(shard([*((f"x.{name}", data) for name, data in fields.items()), ("y.transcript", b"")]))
    first = {"__key__": "x", "a.text": "t", "id": -7, "jsn": [3, 3.0], "txt.gz": "z", "pkl": pickle.dumps(1)}
    expected = [first | {"transcript": None}, dict.fromkeys(first) | {"__key__": "y", "transcript": ""}]
    assert list(dataset) == list(dataset.cache("cached")) == expected
    assert [table.schema for table in plait.Loader(dataset, 1, format="arrow")] == [dataset.schema] * 2


def test_only_files_with_a_key_count_and_nothing_is_extracted():
    kinds = tarfile.DIRTYPE, tarfile.FIFOTYPE
    ignored = [(name, b"no") for name in ("README", "._a.txt", "d/.e.txt", "d.e/f", "__meta__/a.txt", "__a.b__")]
    members = [TWO[0], *(special("b.txt", kind) for kind in kinds), *ignored, ("a.cls", b"1"), ("../up.txt", b"2")]
    expected = [{"__key__": "a", "txt": "one", "cls": 1}, {"__key__": "../up", "txt": "2", "cls": None}]
    assert rows(shard(members, "in/s.tar")) == expected
    assert sorted(map(str, Path().rglob("*"))) == ["in", "in/s.tar"]
    assert not Path("../up.txt").exists()


def test_shards_may_differ_in_fields():
    shard([("a.txt", b"1")], "d/0.tar"), shard([], "d/1.tar"), shard([("b.cls", b"2")], "d/2.tar")
    expected = [{"__key__": "a", "txt": "1", "cls": None}, {"__key__": "b", "txt": None, "cls": 2}]
    assert rows("d") == list(plait.read("d").cache("cached")) == expected
    write(Path("e.jsonl"), [{"cls": 3}])
    assert rows(["d", "e.jsonl"], columns=["cls"]) == [{"cls": None}, {"cls": 2}, {"cls": 3}]


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("s.tar.gz", gzip.compress),
        ("s.tgz", gzip.compress),
        ("s.tar.zst", zstandard.compress),
        ("s.tar.bz2", bz2.compress),
        ("s.TAR.XZ", lzma.compress),
        ("gzip.tar", gzip.compress),
        ("no-suffix", bytes),
    ],
)
def test_a_compressed_or_renamed_shard_gives_the_same_batches(name, compress):
    plain = shard([(f"{n}.bin", picture(n)) for n in range(1100)])
    other = write(Path(name), compress(plain.read_bytes()))
    assert batches(plait.read(other).shuffle(window=50)) == batches(plait.read(plain).shuffle(window=50))


def test_what_was_read_under_the_name_of_a_tar_still_is():
    assert rows(write(Path("lines.tar"), b'{"n": 1}\n')) == [{"n": 1}]
    with pytest.raises(plait.DataError, match="damaged at its start"):
        plait.read(write(Path("page.tar"), "<html>Not found</html>"))


def test_a_registered_format_keeps_its_tars_and_their_neighbours():
    class Mine(plait.Format):
        name, suffixes, magic = "mine", (".tar",), (b"a.txt",)

        def read(self, file):
            yield pa.table({"n": [len(tarfile.open(fileobj=file).getnames())]})  # noqa: SIM115

    shard(TWO, "d/s.tar"), write(Path("d/s.parquet"), [{"n": 9}])
    plait.register_format(Mine)
    try:
        assert rows("d") == [{"n": 9}, {"n": 3}]
        assert rows(shard(TWO, "no-suffix")) == [{"n": 3}]
    finally:
        del registry.REGISTERED["mine"]


@pytest.mark.parametrize("path", ["d", "d/*", ["d/s.parquet", "d/s.tar"]])
def test_the_notes_of_other_tools_are_not_samples(path):
    expected = rows(shard(TWO, "d/s.tar"))
    for name in "s.tar.idx", "s.idx", "s_stats.json", ".nv-meta/info.json":
        write(Path("d", name), '{"count": 1}')
    assert len(rows(write(Path("d/s.parquet"), [{"status": "failed"}]))) == 1
    assert rows(path) == expected


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{08..10}", ["08", "09", "10"]),
        ("{10..8}", ["10", "9", "8"]),
        ("{b,a}/{0..1}", ["b/0", "b/1", "a/0", "a/1"]),
        ("{x}/{0,1}", ["{x}/0", "{x}/1"]),
        ("{0..1}", ["{0..1}"]),
        ("{a,b}/*", ["{a,b}/0"]),
    ],
)
def test_braces_list_files_unless_the_name_exists_as_written(pattern, names):
    for name in [*names, "0", "1"]:
        write(Path(f"{name}.jsonl"), [{"name": name}])
    assert [row["name"] for row in rows(f"{pattern}.jsonl")] == names


def test_a_gap_in_a_list_is_named():
    shard(TWO, "d/s-000.tar"), shard(TWO, "d/s-001.tar")
    with pytest.raises(plait.ConfigError, match=r"Nothing matches d/s-002\.tar"):
        plait.read("d/s-{000..002}.tar")
    with pytest.raises(plait.ConfigError, match="over 1,000,000 paths"):
        plait.read("d/s-{0..99999999999}.tar")


def test_a_repeated_field_is_a_bad_record():
    shard([TWO[0], ("b.jpg", b"1"), ("b.JPG", b"2"), ("c.txt", b"3"), ("d.__key__", b"")])
    with pytest.raises(plait.DataError, match=r"s\.tar, row 2: the sample 'b' has the field 'jpg' twice"):
        plait.read("s.tar")
    with pytest.warns(match="Skipping 2 bad records"):
        assert rows("s.tar", on_error="skip") == [{"__key__": "a", "txt": "one"}, {"__key__": "c", "txt": "3"}]


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("gz", b"no"),
        ("txt.gz", gzip.compress(b"cut", mtime=0)[:-9]),
        ("cls", b"cat"),
        ("cls", b""),
        ("cls", b"1_0"),
        ("id", b"9" * 30),
        ("txt", b"\xff"),
        ("json", b"{"),
    ],
)
def test_a_bad_value_is_named_by_shard_and_key(field, data):
    dataset = plait.read(shard([("a.bin", b""), (f"b.{field}", data)]))
    with pytest.raises(plait.DataError, match=rf"s\.tar, key 'b': the field '{field}' cannot be read"):
        batches(dataset)
    assert len(list(dataset.exclude(rows={"s.tar": [1]}))) == 1
    assert len(rows("s.tar", columns=["bin"])) == 2


def test_an_error_in_a_step_names_the_key():
    with pytest.raises(plait.PlaitError, match=r"s\.tar, row 2 \(key 'b'\)"):
        list(plait.read(shard([("a.cls", b"1"), ("b.cls", b"0")])).map(lambda row: {"n": 1 / row["cls"]}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:1600], "cut short or damaged within 'a.bin'"),
        (lambda data: data[:1024], "cut short or damaged after 'a.txt'"),
        (lambda data: data[:1030] + b"?" + data[1031:], "cut short or damaged after 'a.txt'"),
        (lambda data: data[:1024] + bytes(512) + data[1536:], "goes on after the end of its tar, after 'a.txt'"),
        (lambda data: data * 2, "goes on after the end"),
        (lambda data: gzip.compress(data)[:-20], "gzip file that is cut short"),
        (lambda _: tar([special("a.bin", tarfile.GNUTYPE_SPARSE)], tarfile.GNU_FORMAT), "'a.bin' as a sparse file"),
        (lambda _: tar([("\udce9.txt", b"")], tarfile.GNU_FORMAT), "is not UTF-8"),
        (lambda _: tar([(f"img.{n}.jpg", b"") for n in range(1001)]), "over 1,000 fields"),
    ],
)
def test_damage_is_never_skipped(damage, cause):
    with pytest.raises(plait.DataError, match=rf"s\.tar .*{cause}"):
        plait.read(write(Path("s.tar"), damage(tar(TWO))), on_error="skip")


def test_the_advice_for_text_named_like_a_tar_gives_its_lines():
    path = write(Path("s.tar"), b"one\ntwo\n")
    with pytest.raises(plait.DataError, match='format="text"'):
        plait.read(path)
    assert list(plait.read(path, format="text")) == [{"text": "one"}, {"text": "two"}]


WHOLE = [{"__key__": f"{n:04}", "cls": n, "txt": f"text {n}"} for n in range(1100)]
IN_ORDER = [(f"{row['__key__']}.{field}", str(row[field]).encode()) for row in WHOLE for field in ("cls", "txt")]
UNSORTED = Random(0).sample(IN_ORDER, len(IN_ORDER))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_members_that_lie_apart_make_whole_samples_however_the_shard_is_read(compress):
    path = write(Path("s.tar"), compress(tar(UNSORTED, tarfile.USTAR_FORMAT)))
    for dataset in plait.read(path), plait.read([path, write(Path("e.jsonl"), WHOLE[:1])]).take(1100):
        assert sorted(dataset, key=lambda row: row["cls"]) == WHOLE
    keys = [key for batch in batches(plait.read(path).shuffle(unit="file")) for key in batch["__key__"]]
    assert sorted(keys) == [row["__key__"] for row in WHOLE]


def test_a_key_may_come_again_for_another_whole_sample():
    assert rows(shard(IN_ORDER[:4] + IN_ORDER[:2])) == [*WHOLE[:2], WHOLE[0]]
    shard(IN_ORDER[:4], "d/0.tar"), shard(IN_ORDER[:4], "d/1.tar")
    assert rows("d") == WHOLE[:2] * 2
    with pytest.raises(plait.DataError, match=r'row 1: the sample .0000. lies in parts.*"adjacent": True'):
        plait.read(shard(IN_ORDER[:4] + IN_ORDER[:1]))
    assert rows("s.tar", format_options={"adjacent": True}) == [*WHOLE[:2], {**WHOLE[0], "txt": None}]


@pytest.mark.parametrize(
    "members", [IN_ORDER[:202], IN_ORDER[:202:2] + IN_ORDER[1:202:2], Random(0).sample(IN_ORDER[:202], 202)]
)
def test_a_sample_that_lies_in_two_shards_is_refused(members):
    shard(members[:101], "d/0.tar"), shard(members[101:], "d/1.tar")
    with pytest.raises(plait.DataError, match=r'has its .* in d/0\.tar and its .* in d/1\.tar.*"adjacent": True'):
        plait.read("d")
    assert sum(len(row) - 1 for row in present("d", format_options={"adjacent": True})) == 202


def test_fields_in_folders_of_their_own_are_not_half_rows():
    shard([(name, b"x") for name in ("images/a.jpg", "images/b.jpg", "captions/a.txt", "captions/b.txt")])
    with pytest.raises(plait.DataError, match=r"'images/a' and 'captions/a' .* one folder.*\"adjacent\": True"):
        plait.read("s.tar")
    assert len(rows("s.tar", format_options={"adjacent": True})) == 4
    assert len(rows(shard([(name, b"x") for name in ("cat/1.jpg", "cat/2.jpg", "dog/1.png", "dog/2.jpg")]))) == 4


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_link_gives_the_content_that_tarfile_finds(format):
    long = "blobs/" + "x" * 120
    members = [
        special("./d/first.txt", tarfile.SYMTYPE, "b.txt"),
        ("./d/a.txt", b"one"),
        (long, b"two"),
        ("./d/b.cls", b"1"),
        special("./d/b.txt", tarfile.LNKTYPE, "./d/a.txt"),
        special("./d/c.txt", tarfile.LNKTYPE, long),
        special("./e/d.txt", tarfile.SYMTYPE, f"../{long}"),
    ]
    path = shard([*members, special("v.1", tarfile.SYMTYPE, "d")], format=format)
    with tarfile.open(path) as file:
        texts = [(each.name[:-4], file.extractfile(each).read().decode()) for each in file if ".txt" in each.name]
    assert [(row["__key__"], row["txt"]) for row in rows(path)] == texts
    assert rows(shard([TWO[0], TWO[2], special("a.txt", tarfile.LNKTYPE)])) == rows(shard([TWO[0], TWO[2]], "t.tar"))


def test_links_reach_across_a_compressed_shard_of_several_blocks():
    links = [each for n in range(1100) for each in (IN_ORDER[2 * n], special(f"{n:04}.txt", tarfile.LNKTYPE))]
    dataset = plait.read(write(Path("s.tgz"), gzip.compress(tar([TWO[0], *links], tarfile.USTAR_FORMAT), 1)))
    assert {text for batch in batches(dataset.shuffle(unit="file")) for text in batch["txt"]} == {"one"}


@pytest.mark.parametrize("target", ["/data/b.txt", "../b.txt", "c.txt"])
def test_a_link_to_nothing_is_a_bad_record(target):
    shard(
        [TWO[0], ("b.cls", b"1"), special("b.txt", tarfile.SYMTYPE, target), special("c.txt", tarfile.SYMTYPE, "b.txt")]
    )
    with pytest.raises(plait.DataError, match=r'row 2: .* not in the tar.*--dereference.*"adjacent": True'):
        plait.read("s.tar")
    assert present("s.tar", format_options={"adjacent": True})[1:] == [{"__key__": "b", "cls": 1}]


def test_a_member_may_not_unpack_past_the_limit():
    shard([("a.txt.gz", gzip.compress(b"x" * 5000))])
    with pytest.raises(plait.DataError, match="unpacks to more than max_line_bytes=4,999"):
        rows("s.tar", max_line_bytes=4999)
    assert rows("s.tar", max_line_bytes=5000)[0]["txt.gz"] == "x" * 5000


def test_a_shard_that_changes_is_refused():
    dataset = plait.read(shard(TWO))
    shard(TWO * 9)
    with pytest.raises(plait.DataError, match=r"s\.tar has changed"):
        list(dataset)


def test_a_size_may_be_binary_or_stand_in_a_pax_header():
    binary = bytearray(tar(TWO[:1], tarfile.GNU_FORMAT))
    binary[124:136], binary[148:156] = b"\x80" + (3).to_bytes(11, "big"), b" " * 8
    binary[148:156] = b"%06o\0 " % sum(binary[:512])
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"size": "3"}
    pax = tarfile.TarInfo.create_pax_global_header({"comment": "x"}) + info.tobuf() + b"one".ljust(1536, b"\0")
    for name, data in {"binary.tar": bytes(binary), "pax.tar": pax}.items():
        assert rows(write(Path(name), data)) == [{"__key__": "a", "txt": "one"}]


PARTS = st.text("aé \n=", min_size=1, max_size=20)
CONTENTS = st.sampled_from([b"", b"x", bytes(512), bytes(1025), b"y" * 511, tar(TWO)])
SAMPLES = st.dictionaries(
    st.lists(PARTS, min_size=1, max_size=5).map("/".join),
    st.dictionaries(st.sampled_from(["jpg", "seg.png", "npy"]), CONTENTS, min_size=1),
    max_size=5,
)


def archive(samples, format):
    members = [special("folder", tarfile.DIRTYPE)]
    for key, fields in samples.items():
        members += [*((f"{key}.{name}", data) for name, data in fields.items()), special("l.n", tarfile.FIFOTYPE)]
    return tar(members, format)


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as file:
        members = [(*each.name.split(".", 1), file.extractfile(each).read()) for each in file if each.isreg()]
    return [{"__key__": key, **{name: data for _, name, data in run}} for key, run in groupby(members, lambda m: m[0])]


def present(path, **options):
    return [{name: value for name, value in row.items() if value is not None} for row in rows(path, **options)]


@settings(max_examples=60)
@given(SAMPLES, st.sampled_from(FORMATS))
def test_members_are_those_that_tarfile_finds(samples, format):
    data = archive(samples, format)
    assert present(write(Path("s.tar"), data)) == by_tarfile(data)


@settings(max_examples=100)
@given(SAMPLES.filter(bool), st.sampled_from(FORMATS), st.randoms(use_true_random=True), st.booleans())
def test_a_cut_or_a_changed_header_is_an_error_or_loses_nothing(samples, format, random, cut):
    data = archive(samples, format)
    with tarfile.open(fileobj=io.BytesIO(data)) as file:
        headers, end = [member.offset for member in file], file.offset
    if cut:
        at = random.choice([random.randrange(512, end + 512), random.choice([*headers[1:], end])])
        with pytest.raises(plait.DataError, match="cut short"):
            plait.read(write(Path("s.tar"), data[:at]))
    else:
        at = random.choice(headers) + random.randrange(512)
        try:
            found = present(write(Path("s.tar"), data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]))
        except plait.DataError as error:
            assert "damaged" in str(error)
        else:
            assert found == by_tarfile(data)


@pytest.mark.filterwarnings("ignore:.*no special token")
def test_json_reaches_a_chat_template_as_written():
    messages = [{"role": "user", "content": {"b": 3, "a": 1.0}}, {"role": "assistant", "content": "k"}]
    dataset = plait.read(shard([("a.json", json.dumps(messages).encode())])).rename_columns({"json": "messages"})
    assert rows("s.tar")[0]["json"] == messages
    (row,) = dataset.chat("bytes", template="{% for m in messages %}{{ m.content }};{% endfor %}")
    assert len(row["input_ids"]) == len("{'b': 3, 'a': 1.0};k;")
