"""trace through a cache names the user's documents."""

import shutil
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import xxhash
from checker import documents
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.caches import contents, corpus

import plait
from plait.prepare import shards
from plait.prepare.cache import cached

pytestmark = pytest.mark.filterwarnings("ignore:.* was cached with ", "ignore:Skipping")

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(autouse=True)
def web(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus("web", 600)


def traced(data, batch_size=250):
    loader = plait.Loader(data, batch_size, lanes=1, format="python", measure=False)  # as cache() orders them
    pieces = [piece for _ in loader for piece in loader.trace()]
    return [{**piece, "source": None, "file": piece["file"].removeprefix(f"{Path.cwd()}/")} for piece in pieces]


def in_two_stages(data, folder):
    return plait.Dataset(cached(data._op, folder, engine=map))


def odd_files():
    Path("odd").mkdir()
    Path("odd/a.jsonl").write_text('\n{"text": "one"}\n{"text": \n\n{"text": "two"}\n')
    Path("odd/b.csv").write_text('id,text\n1,"three\nlines\nlong"\n2,four\n')
    Path("odd/c.json").write_text('[{"text": "five"}, {"text": "six"},\n\n{"text": "seven"}]')
    pq.write_table(pa.table({"text": ["eight", "nine"]}), "odd/d.parquet")
    return plait.read("odd", columns="text", on_error="skip")


def tokens():
    return plait.read("web").filter(pc.field("id") != 7).tokenize("bytes").select_columns("input_ids")


PIPELINES = {
    "text": lambda: plait.read("web").skip(50),
    "documents": lambda: tokens().shuffle(),
    "packed": lambda: tokens().pack(32),
    "best fit": lambda: tokens().pack(48, method="best_fit").shuffle_buffer(50),
    "mix": lambda: plait.mix({"plain": tokens(), "packed": tokens().pack(64), "rows": documents([3, 0, 4])}),
    "iterable": lambda: plait.from_iterable(lambda: ({"id": id} for id in range(300))),
    "odd files": odd_files,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_cache_and_a_cache_of_it_trace_as_the_pipeline_did_once_its_files_are_gone(name, monkeypatch):
    monkeypatch.setattr(shards, "_BLOCK_ROWS", 50)
    monkeypatch.setattr(shards, "_FILE_BYTES", 20_000)
    data = PIPELINES[name]()
    expected, stored = traced(data), data.cache("first")
    shutil.rmtree("web")
    assert traced(stored) == expected
    stored.cache("second")
    shutil.rmtree("first")
    assert traced(plait.read(shutil.move("second", "moved"))) == expected


def test_lines_are_those_of_the_files():
    found = [(Path(piece["file"]).stem, piece["row"], piece["line"]) for piece in traced(odd_files().cache("out"))]
    assert found[:7] == [("a", 0, 2), ("a", 1, 5), ("b", 0, 2), ("b", 1, 5), ("c", 0, 1), ("c", 1, 1), ("c", 2, 3)]
    assert found[7:] == [("d", 0, None), ("d", 1, None)]


@settings(max_examples=25)
@example([], [(2, "concat"), (3, "concat"), (1, "concat")])  # padding in the middle of a row
@given(
    st.lists(st.integers(0, 30), max_size=30),
    st.lists(st.tuples(st.integers(1, 16), st.sampled_from(["concat", "best_fit"])), min_size=1, max_size=3),
)
@pytest.mark.slow
def test_token_ranges_compose_through_any_packing_of_caches(tmp_path_factory, lengths, packs):
    data = documents([3, *lengths]).cache(tmp_path_factory.mktemp("documents"))
    for length, method in packs:
        packed, (one, two) = data.shuffle().pack(length, method=method, pad_id=0), map(tmp_path_factory.mktemp, "ab")
        for each in packed, packed.cache(one).shuffle():
            loader = plait.Loader(each, 16, format="python")
            for batch in loader:
                rebuilt = [[] for _ in batch["input_ids"]]
                for piece in loader.trace():
                    rebuilt[piece["slot"]] += [
                        1000 * (piece["row"] + 1) + at for at in range(piece["start"], piece["stop"])
                    ]
                assert rebuilt == [[token for token in row if token] for row in batch["input_ids"]]
        data = in_two_stages(packed, two)
        assert contents(one) == contents(two)


def test_errors_and_counts_still_go_by_the_caches_rows():
    stored = tokens().pack(32).cache("out")
    loader = plait.Loader(stored, 10)
    next(iter(loader))
    assert loader.stats()["sources"]["data"]["documents"] == 10 < len(loader.trace())
    with pytest.raises(plait.PlaitError, match=r"00000-0\.arrow, row 1"):
        stored.map(lambda row: 1 / 0).head()


def test_a_piece_takes_a_few_bytes():
    shutil.rmtree("web")
    corpus("web", 6000)
    pieces = len(traced(tokens().pack(1024).cache("out")))
    assert sum(map(len, contents("out/_places").values())) < 3 * pieces


def framed(value):
    return (data := msgspec.msgpack.encode(value)) + xxhash.xxh3_64_digest(data)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-20], "is damaged"),
        (lambda data: data.replace(b"part-0", b"part-1"), "is damaged"),
        (lambda data: framed([]), "is damaged"),
        (lambda data: framed({"format": 2}), "has format 2.*Upgrade"),
        (lambda data: Path("out/_places/00001-0.places").read_bytes(), "belongs to another shard"),
    ],
)
def test_a_damaged_side_file_fails_only_a_trace(harm, message):
    data, file = tokens().pack(32), Path("out/_places/00000-0.places")
    expected = traced(data.cache("out"))
    file.write_bytes(harm(file.read_bytes()))
    for stored in data.cache("out"), data.cache("out").cache("again"):
        loader = plait.Loader(stored, 4, format="python")
        assert next(iter(loader))["input_ids"] == [row["input_ids"] for row in data.head(4)]
        with pytest.raises(plait.DataError, match=f"{file} {message}"):
            loader.trace()
        assert len(list(loader)) == len(loader) - 1
    Path("out/00000-0.arrow").unlink()
    with pytest.warns(UserWarning, match="Writing 00000-0"):
        assert traced(data.cache("out")) == expected


def test_a_shard_without_a_side_file_traces_to_itself():
    stored = tokens().cache("out")
    expected = traced(stored, 600)
    Path("out/_places/00001-0.places").unlink()
    pieces, shard = traced(stored, 600), "out/00001-0.arrow"
    first, count = (len(plait.read(f"out/0000{task}-0.arrow")) for task in range(2))
    expected[first : first + count] = [
        {**piece, "file": shard, "row": row, "line": None} for row, piece in enumerate(expected[first : first + count])
    ]
    assert pieces == expected


def test_documents_that_were_staged_without_side_files_are_not_named():
    """That is how the first release left a packed cache when it was killed."""

    def pipeline(fn):
        return plait.read("web").map(fn).tokenize("bytes").pack(32)

    with pytest.raises(plait.PlaitError):
        in_two_stages(pipeline(lambda row: row if row["id"] < 500 else None), "out")
    shutil.rmtree("out/_work/documents/_places")
    files = [piece["file"] for piece in traced(pipeline(dict).cache("out"))]
    assert files[0].endswith("out/00000-0.arrow") and files[-1] == "web/part-2.jsonl"
    assert all(Path(file).exists() for file in set(files))


def test_a_killed_tasks_side_file_is_removed():
    Path("out/_places").mkdir(parents=True)
    Path("out/_places/00009-3.places").touch()
    plait.read("web").take(5).cache("out")
    assert list(contents("out/_places")) == ["00000-0.places"]


def test_the_saved_sample_of_format_1_still_traces():
    """It was made from notes.jsonl: "hello", a blank line, "a" and "plaited", tokenized as bytes and packed to 8."""
    pieces = traced(plait.read(SAMPLES / "cache-v1-places"))
    assert {piece["file"] for piece in pieces} == {"memory:///notes.jsonl"}
    assert [[piece[key] for key in ("slot", "row", "line", "start", "stop")] for piece in pieces] == [
        [0, 0, 1, 0, 7],
        [0, 1, 3, 0, 1],
        [1, 1, 3, 1, 3],
        [1, 2, 4, 0, 6],
        [2, 2, 4, 6, 9],
    ]
    old = traced(plait.read(SAMPLES / "cache-v1"))
    assert {(Path(piece["file"]).name, piece["start"], piece["stop"]) for piece in old} == {("00000-0.arrow", 0, 16)}
