"""Joins by row and by key."""

import gzip
import json
import random
from collections import UserList
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from checker import check, column, loaders, numbered, resumed, run, saved

import plait
from plait.io import disk_cache
from plait.ops.join import side as sides
from plait.sources import keys
from plait.sources.files import FileSource

pytestmark = pytest.mark.filterwarnings("ignore:Skipping . bad record")

FEW = {"count": 3, "worlds": (3,)}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, row_group_size=7)
    else:
        text = "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()
        Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    return name


def read(name, rows, **options):
    return plait.read(write(name, rows), **options)


def docs(count=40):
    return [{"id": n, "text": f"document {n}" + "." * (n % 5)} for n in range(count)]


def scores(count=40):
    return [{"id": n, "score": n % 10} for n in range(count)]


def both(numbers):
    return [docs(n + 1)[n] | {"score": n % 10} for n in numbers]


def mixed_up(rows):
    return random.Random(0).sample(rows, len(rows))


def joined(on):
    return read("docs.jsonl", docs()).join(read("scores.parquet", mixed_up(scores()) if on else scores()), on=on)


@pytest.fixture
def decoded(monkeypatch):
    """The name and the number of each block of a file that is decoded."""
    found, decode = [], FileSource.decode
    monkeypatch.setattr(FileSource, "decode", lambda self, at: found.append((self.name, at)) or decode(self, at))
    return found


@pytest.fixture(params=["held", "paged"])
def either_size(request, monkeypatch):
    if request.param == "paged":
        monkeypatch.setattr(sides, "_SMALL_BYTES", 0)
        monkeypatch.setattr(sides, "_PAGE_BYTES", 100)


@pytest.mark.parametrize("on", [None, "id"])
def test_a_join_gives_the_batches_of_the_same_columns_in_one_file(on):
    def pipeline(data):
        return data.shuffle(window=16).filter(pc.field("score") > 2).repeat()

    assert list(joined(on)) == both(range(40)) and len(joined(on)) == 40
    whole = read("whole.jsonl", both(range(40)))
    assert joined(on).schema == whole.schema
    assert check(pipeline(joined(on)), 6, **FEW) == run(loaders(pipeline(whole), 6, 1), 3)


@pytest.mark.parametrize("on", [None, "id"])
@pytest.mark.parametrize(
    "options",
    [
        {"global_batch_size": plait.Budget(24, by="score")},
        {"global_batch_size": 4, "balance": "score", "lanes": 2},
        {"global_batch_size": 4, "distinct": "score"},
    ],
    ids=["budget", "balance", "distinct"],
)
def test_batches_go_by_a_joined_column(on, options):
    data = joined(on), read("whole.jsonl", both(range(40)))
    ours, whole = (list(plait.Loader(each.shuffle(), format="python", last="keep", **options)) for each in data)
    assert ours == whole and sorted(column(ours)) == list(range(40))


@pytest.mark.parametrize("on", [None, "id"])
def test_the_result_indexes_packs_caches_and_traces_as_one_source(on):
    data = joined(on)
    kept = data.filter(pc.field("score") > 7)
    assert list(kept.index().skip(1)) == list(kept.cache("cache"))[1:] == both([9, 18, 19, 28, 29, 38, 39])
    check(kept.tokenize("bytes").index().shuffle().repeat().pack(8), 6, **FEW)
    assert data.select_columns("score").head(2) == [{"score": 0}, {"score": 1}]
    assert data.select_columns("text").head(1) == [{"text": "document 0"}]
    assert list(data.exclude(rows={"docs.jsonl": range(39)})) == both([39])
    loader = plait.Loader(kept, 2)
    next(iter(loader))
    assert [(each["file"], each["row"]) for each in loader.trace()] == [("docs.jsonl", 8), ("docs.jsonl", 9)]


@pytest.mark.parametrize("on", [None, "id"])
@pytest.mark.parametrize(
    ("before", "numbers"),
    [
        (lambda data: data.shuffle().shuffle_buffer(8).repeat(1), range(40)),
        (lambda data: data.filter(lambda row: row["id"] % 3 == 0).map(dict), range(0, 40, 3)),
        (lambda data: data.filter(pc.field("id") > 29).index().skip(5), range(35, 40)),
        (lambda data: data.skip(30).take(4), range(30, 34)),
        (lambda data: data.exclude(rows={"docs.jsonl": range(38)}), [38, 39]),
    ],
)
def test_rows_keep_their_partners_whatever_comes_before_the_join(on, before, numbers):
    data = before(read("docs.jsonl", docs())).join(read("scores.parquet", scores()), on=on)
    assert sorted(data, key=lambda row: row["id"]) == both(numbers)


def test_token_files_with_a_joined_column_still_know_their_lengths():
    np.array([5, 2, 6, 7, 2], "uint16").tofile("tokens.bin")
    tokens = plait.read_tokens("tokens.bin", dtype="uint16", eos=2)
    mixes = [
        plait.mix({"a": each.pack(2), "b": tokens.pack(2)}, "tokens") for each in (tokens, tokens.join(numbered(2)))
    ]
    assert len(mixes[1]) == 4 and list(mixes[0]) == list(mixes[1])


def test_ranges_of_one_length_pair_up_from_their_starts():
    data = numbered(9).skip(2).take(3).join(numbered(20).skip(10).take(3).rename_columns({"id": "n"}))
    assert list(data.skip(1)) == [{"id": 3, "n": 11}, {"id": 4, "n": 12}]


@pytest.mark.parametrize("on", [None, "id"])
def test_the_other_dataset_may_have_operations_of_its_own(on):
    other = read("scores.jsonl", [{"key": n, "value": n % 5, "more": 1} for n in range(40)])
    other = other.select_columns(["key", "value"]).rename_columns({"key": "id"})
    other = other.join(plait.from_rows({"value": range(5), "twice": range(0, 10, 2)}), on="value")
    data = plait.from_rows(UserList(docs())).join(other.map(lambda row: {"id": row["id"], "n": row["twice"]}), on=on)
    assert list(data) == [row | {"n": row["id"] % 5 * 2} for row in docs()]


def test_by_key_either_side_may_be_shuffled_or_filtered_and_this_one_mixed_or_iterable():
    other = plait.from_rows(scores()).shuffle().filter(lambda row: row["score"] > 0)
    data = plait.mix({"a": numbered(2), "b": plait.from_iterable(lambda: [{"id": 13}])}, {"a": 1, "b": 1})
    for each in other, other.index():
        rows = sorted(data.join(each, on="id", missing="null"), key=lambda row: row["id"])
        assert rows == [{"id": 0, "score": None}, {"id": 1, "score": 1}, {"id": 13, "score": 3}]


@pytest.mark.parametrize("file", ["side.jsonl", "side.parquet"])
def test_lists_of_keys_give_lists_and_missing_keys_nulls(file, either_size):
    side = [{"key": f"k{n}", "text": f"t{n}", "ids": [n, n], "meta": {"n": n}} for n in range(30)]
    other, names = read(file, side), ["text", "ids", "meta"]
    wanted = [["k29", "k3", "k29"], [], None, ["k0", "gone", None]]

    def of(key, name):
        return next((row[name] for row in side if row["key"] == key), None)

    data = plait.from_rows({"k": wanted}).join(other, on=("k", "key"), missing="null")
    expected = [{"k": row} | {name: row and [of(key, name) for key in row] for name in names} for row in wanted]
    assert list(data) == expected and data.schema.field("text").type == pa.list_(pa.string())
    nulls = plait.from_rows({"k": pa.nulls(1, pa.list_(pa.string()))}).join(other, on=("k", "key"), missing="null")
    assert next(iter(plait.Loader(nulls, 1, format="arrow"))).schema == data.schema
    for size in 1, 4:
        tables = list(plait.Loader(data, size, format="arrow"))
        assert pa.concat_tables(map(pa.table, tables)).to_pylist() == expected
    single = ["gone", None, "k8"]
    data = plait.from_rows({"k": single}).join(other, on=("k", "key"), missing="null")
    expected = [{"k": key} | {name: of(key, name) for name in names} for key in single]
    assert list(data) == list(data.cache("cache")) == expected


def test_numbers_match_their_digits_and_nothing_else_is_guessed():
    texts = read("texts.jsonl", [{"id": "7", "n": 1}, {"id": "008", "n": 2}, {"id": None, "n": 3}, {"n": 4}])
    assert list(numbered(1, 7).join(texts, on="id")) == [{"id": 7, "n": 1}]
    assert list(texts.take(1).join(plait.from_rows(scores()), on="id")) == [{"id": "7", "n": 1, "score": 7}]
    made = numbered(1).map(lambda _: {"id": np.array([7.0])})
    assert list(made.join(texts, on="id")) == [{"id": [7.0], "n": [1]}]
    for missing in "raise", "null":
        with pytest.raises(plait.DataError, match=r"row 1: 'id' is 8, and texts.jsonl, line 2 has '008'.* with map"):
            list(numbered(1, 8).join(texts, on="id", missing=missing))
    assert numbered(1, 8).map(lambda row: {"id": f"{row['id']:03}"}).join(texts, on="id").head()[0]["n"] == 2
    with pytest.raises(plait.DataError, match=r"row 2: 'id' is 0\.5, and a key must be text or a whole number"):
        numbered(1).join(plait.from_rows({"id": [0, 0.5]}), on="id")


def test_keys_that_share_a_hash_are_told_apart(monkeypatch):
    monkeypatch.setattr(keys, "_SORTED_ROWS", 16)
    monkeypatch.setattr(keys, "_BUCKET_ROWS", 2)
    names = [f"{'0' * zeros}{n}" for n in range(1, 60) for zeros in range(3)]
    other = read("side.parquet", [{"id": name, "n": at} for at, name in enumerate(names)])
    assert [row["n"] for row in plait.from_rows({"id": names[::-1]}).join(other, on="id")] == list(range(177))[::-1]


@pytest.mark.parametrize(
    ("on", "side", "message"),
    [
        (None, scores(39), r"docs.jsonl has 40 rows, but side.jsonl has 39"),
        (None, scores()[::-1], r"docs.jsonl, line 1: 'id' is 0 here, but 39 in its partner, side.jsonl, line 1.*on="),
        ("id", scores(39), r"docs.jsonl, line 40: 'id' has 39, which no row of side.jsonl has as its 'id'"),
        ("id", [*scores(), {"id": 5}], r"side.jsonl, line 6 and side.jsonl, line 41 both have 5 as their 'id'"),
        ("id", [{"id": n, "text": "x"} for n in range(40)], r"line 1: 'text' is .* side.jsonl, line 1.* prefix="),
    ],
)
def test_bad_input_names_both_places_each_time(on, side, message):
    for _ in range(2):
        with pytest.raises(plait.DataError, match=message):
            list(read("docs.jsonl", docs()).join(read("side.jsonl", side), on=on))


def test_a_null_key_is_a_missing_one():
    with pytest.raises(plait.DataError, match=r"row 2: 'id' has None, which no row .* missing=\"null\""):
        list(plait.from_rows({"id": [1, None]}).join(numbered(3), on="id"))


def test_a_prefix_keeps_both_columns_but_ids_must_still_agree():
    data = plait.from_rows({"id": [1, 2], "x": [float("nan"), 1]})
    assert list(data.join(data.map(lambda row: row | {"id": str(row["id"])})))[1] == {"id": 2, "x": 1}
    assert list(data.join(plait.from_rows({"id": [1, 2], "x": [3, 4]}), prefix="b_"))[1]["b_x"] == 4
    with pytest.raises(plait.DataError, match="'id' is 1 here, but 2"):
        list(data.join(plait.from_rows({"id": [2, 1]}), prefix="b_"))


def test_files_of_the_same_names_must_pair_up_even_if_the_totals_agree():
    rows = [{"n": n} for n in range(9)]
    for folder, cut in ("docs", 4), ("side", 5):
        files = write(f"{folder}/a.jsonl", rows[:cut]), write(f"{folder}/b.jsonl", rows[cut:])
    with pytest.raises(plait.DataError, match=r"docs/a.jsonl has 4 rows, but side/a.jsonl has 5"):
        plait.read("docs").join(plait.read("side"))
    with pytest.raises(plait.DataError, match=r"docs/a.jsonl comes in the place of side/b.jsonl"):
        plait.read("docs").join(plait.read(files[::-1]))
    assert list(plait.read("docs").join(read("cut otherwise.parquet", rows))) == rows


def test_skipped_records_never_let_rows_slip():
    def with_bad(name, at):
        return read(f"{name}.jsonl", ["{" if n == at else {name: n} for n in range(6)], on_error="skip")

    assert list(with_bad("a", 2).join(with_bad("b", 2))) == [{"a": n, "b": n} for n in (0, 1, 3, 4, 5)]
    assert list(with_bad("a", 0).join(plait.from_rows({"a": range(1, 6)}))) == [{"a": n} for n in range(1, 6)]
    for ours, theirs, place in [
        (with_bad("a", 2), with_bad("b", 4), "a.jsonl, line 3"),
        (with_bad("c", None), with_bad("d", 1), "d.jsonl, line 2"),
        (with_bad("e", 1).take(3), with_bad("f", None).take(3), "e.jsonl, line 2"),
    ]:
        with pytest.raises(plait.DataError, match=f"{place} is skipped .* on="):
            ours.join(theirs)
    data = with_bad("a", 2).join(with_bad("b", 4).map(lambda row: row | {"n": row["b"]}), on=("a", "b"), missing="null")
    assert [row["n"] for row in data] == [0, 1, 3, None, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.join([1]), "takes a Dataset"),
        (lambda d: d.join(d.shuffle()), "Shuffle the result"),
        (lambda d: d.join(d.filter(bool)), "Filter or split after the join"),
        (lambda d: d.join(d.filter(pc.field("id") > 0).index()), "Filter or split after the join"),
        (lambda d: d.join(d.repeat(), on="id"), r"Put repeat\(\) after the join"),
        (lambda d: d.join(plait.mix({"a": d}), on="id"), r"cache\(\) it first"),
        (lambda d: d.join(d.map(lambda row, rng: row, with_rng=True)), "Put it after the join"),
        (lambda d: d.join(d.exclude(rows={"from_rows": [0]})), "exclude on this side"),
        (lambda d: plait.mix({"a": d}).join(d), "Join each source and then mix"),
        (lambda d: d.tokenize("bytes").pack(4).join(d), "Put it before that operation"),
        (lambda d: d.join(d, missing="null"), "missing is for a join by key"),
        (lambda d: d.join(d, on="ID"), "no column 'ID' to join on"),
        (lambda d: d.join(d, on=["a", "b", "c"]), "make one key of them with map"),
        (lambda d: d.join(d, on=["text", "id"]), "make one key of them with map"),
        (lambda d: plait.from_rows({"k": [[1]], "text": [""]}).join(d, on=("k", "id")), "pass prefix="),
    ],
)
def test_what_cannot_work_is_refused_at_once(call, message):
    with pytest.raises(plait.ConfigError, match=message):
        call(plait.from_rows(docs(3)))


@pytest.mark.parametrize("on", [None, "id"])
def test_a_state_an_index_and_a_cache_notice_a_changed_side(on):
    def pipeline(rows):
        return read("docs.jsonl", docs()).join(read("side.jsonl", rows), on=on).filter(pc.field("score") > 0)

    state = saved(loaders(pipeline(scores()).index("index").shuffle(), 4, 1, measure=False))
    pipeline(scores()).cache("cache")
    changed = pipeline([*scores(39), {"id": 39, "score": 8}])
    for store in changed.index, changed.cache:
        with pytest.raises(plait.ConfigError, match="made from another pipeline"):
            store(store.__name__)
    with pytest.raises(plait.StateError, match="changed since this state was saved"):
        resumed(state, changed.index().shuffle(), 4, 1)


def test_a_change_to_a_side_that_its_fingerprint_misses_is_noticed_too():
    def pipeline(changed):
        values = np.ones(200_000, np.int64)
        values[54_321] -= changed
        with pa.ipc.new_file("side.arrow", pa.schema({"score": pa.int64()})) as writer:
            writer.write_table(pa.table({"score": values}), 20_000)
        return numbered(200_000).join(plait.read("side.arrow")).filter(pc.field("score") > 0)

    before = pipeline(0)
    assert len(before.index("index")) == len(before.index()) == 200_000
    after = pipeline(1)
    assert after._op.upstream.describe() == before._op.upstream.describe(), "the fingerprint must miss this change"
    assert len(after.index()) == 199_999
    with pytest.raises(plait.ConfigError, match=r"side\.arrow has changed"):
        after.index("index")


def test_a_rank_runs_the_other_side_only_for_its_own_rows():
    seen = []
    other = plait.from_rows(scores()).map(lambda row: seen.append(row["id"]) or row)
    (batch,) = plait.Loader(numbered(40).shuffle().join(other), 40, rank=1, world_size=4, format="python")
    assert sorted(seen) == sorted(batch["id"])


def test_each_block_of_a_large_side_is_decoded_once_however_it_is_looked_up(monkeypatch, decoded):
    monkeypatch.setattr(sides, "_SMALL_BYTES", 0)
    data = plait.from_rows({"id": mixed_up(list(range(40)) * 3)}).join(read("side.parquet", scores()), on="id")
    decoded.clear()
    assert all(row["score"] == row["id"] % 10 for _ in range(2) for row in data)
    assert sorted(decoded) == [("side.parquet", block) for block in range(6)]
    monkeypatch.setenv("PLAIT_CACHE_LIMIT", "100")
    disk_cache.clear()
    with pytest.warns(UserWarning, match=r"side\.parquet decodes to about .* Raise PLAIT_CACHE_LIMIT") as warned:
        assert all(row["score"] == row["id"] % 10 for row in data.head(9))
    assert len(warned) == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: bytes(len(data)), None])
def test_lookups_outlive_a_damaged_or_cleared_cache(damage, either_size):
    data = joined("id")
    assert list(data) == both(range(40))
    for entry in disk_cache.contents():
        if damage and entry.kind in ("catalog", "decoded"):
            entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert damage or disk_cache.clear()
    assert list(data) == both(range(40))


def test_a_stored_key_index_opens():
    folder = Path(__file__).parents[1] / "samples" / "keys-v1"
    other = plait.from_rows({"key": ["7", "007", "é", None, "", "-1"], "n": range(6)})
    data = plait.from_rows({"key": ["-1", "é", "007", ""]}).join(other, on="key", index=folder)
    assert [row["n"] for row in data] == [5, 2, 1, 4]


def advised(path):
    """The dataset that the refusal to read a folder tells of."""
    with pytest.raises(plait.ConfigError, match="To join them") as refused:
        plait.read(path)
    return eval(refused.value.args[-1])


def test_the_advice_for_dolma_gives_documents_with_their_attributes():
    files = {"cc/0.json.gz": range(3), "wiki/0.json.gz": range(2)}  # an id is unique only within its source
    for file, ids in files.items():
        heads = [{"id": str(n), "source": file[:2]} for n in ids]
        write(f"dolma/documents/{file}", [head | {"text": file + head["id"]} for head in heads])
        for name in "quality", "toxicity":
            rows = [head | {"attributes": {name: [[0, 5, int(head["id"]) / 2]]}} for head in heads]
            write(f"dolma/attributes/{name}/{file}", rows)
    toxicity = plait.read("dolma/attributes/toxicity")
    data = advised("dolma").join(toxicity)
    assert [row["text"] for row in data] == [f"{file}{n}" for file, ids in files.items() for n in ids]
    spans = [[0, 5, 0.5]]
    last = {"quality": {"quality": spans}, "attributes": {"toxicity": spans}}
    assert list(data)[4] == {"id": "1", "source": "wi", "text": "wiki/0.json.gz1", **last}
    with pytest.raises(plait.DataError, match=r"'attributes' is .* pass prefix="):
        data.join(plait.read("dolma/attributes/quality")).head(1)


def test_the_advice_for_beir_gives_queries_with_their_passages():
    write("beir/corpus.jsonl", [{"_id": str(n), "title": "", "text": f"passage {n}"} for n in range(5)])
    write("beir/queries.jsonl", [{"_id": f"q{n}", "text": f"query {n}"} for n in range(2)])
    write("beir/qrels/train.tsv", ["query-id\tcorpus-id\tscore", "q1\t4\t1", "q0\t2\t1"])
    assert list(advised("beir")) == [
        {
            "query-id": f"q{q}",
            "corpus-id": p,
            "score": 1,
            "query_text": f"query {q}",
            "title": "",
            "text": f"passage {p}",
        }
        for q, p in ((1, 4), (0, 2))
    ]


def test_the_advice_for_lhotse_gives_segments_with_their_recordings():
    write("ami/supervisions.jsonl.gz", [{"id": "s", "recording_id": "b", "duration": 2}])
    write("ami/recordings.jsonl.gz", [{"id": "a", "duration": 8}, {"id": "b", "duration": 9}])
    assert list(advised("ami")) == [{"id": "s", "recording_id": "b", "duration": 2, "recording_duration": 9}]
    for shard in range(2):
        write(f"shar/cuts.00000{shard}.jsonl.gz", [{"id": f"c{shard}"}])
        write(f"shar/words.00000{shard}.jsonl.gz", [{"cut_id": f"c{shard}", "words": shard}])
    assert list(advised("shar")) == [{"id": f"c{n}", "cut_id": f"c{n}", "words": n} for n in range(2)]


def test_a_shuffled_pass_decodes_each_block_of_a_side_about_once(decoded, monkeypatch):
    monkeypatch.setattr("plait.runtime.blocks._SMALL_SOURCES", 0)
    data = read("docs.parquet", docs(700)).shuffle(window=70).join(read("side.parquet", scores(700)))
    decoded.clear()
    assert sum(row["score"] for row in data) == 70 * 45
    assert 100 <= sum(name == "side.parquet" for name, _ in decoded) <= 110


def test_an_index_of_a_joined_column_reads_only_the_columns_that_the_join_needs(monkeypatch):
    data = read("docs.parquet", docs()).join(read("side.parquet", scores())).filter(pc.field("score") > 8)
    columns, decode = set(), FileSource.decode
    monkeypatch.setattr(FileSource, "decode", lambda self, at: columns.update(self.schema.names) or decode(self, at))
    assert len(data.select_columns("id").index()) == 4 and columns == {"id", "score"}


def test_a_stored_key_index_notices_a_changed_function():
    def pipeline(more):
        return numbered(3, 5).join(numbered(9).map(lambda row: {"id": row["id"] + more}), on="id", index="keys")

    assert len(list(pipeline(0))) == 3
    with pytest.raises(plait.ConfigError, match=r"row 1: this row now has another.* Delete"):
        pipeline(1)


def test_by_row_a_part_of_a_partition_counts_as_filtered():
    whole, half = plait.from_rows({"n": range(8), "odd": [0, 1] * 4}), plait.from_rows({"m": [1, 3, 5, 7]})
    odd = whole.partition("odd")[1]
    assert [row["id"] for row in odd.partition("n")[3].join(numbered(8))] == [3]
    assert [row["m"] for row in whole.skip(4).partition("odd")[1].join(half)] == [3, 7]
    with pytest.raises(plait.DataError, match=r"has 8 rows, but .* has 4.* before any filter"):
        odd.join(half)
    with pytest.raises(plait.ConfigError, match="needs every row of the other"):
        half.join(odd)


def test_by_row_a_shuffled_cache_is_refused_unless_its_order_is_vouched_for():
    cached = numbered(9).shuffle().cache("cache")
    side = plait.from_rows({"n": [row["id"] for row in cached]})
    for one, other in (cached, side), (side, plait.read("cache")):
        with pytest.raises(plait.ConfigError, match=r"cached after a shuffle.*cache/\*\.arrow"):
            one.join(other)
    assert [row["id"] - row["n"] for row in plait.read("cache/*.arrow").join(side)] == [0] * 9
    with pytest.raises(plait.ConfigError, match="cached after a shuffle"):
        numbered(9).shuffle_buffer(4).cache("buffered").join(side)
    assert len(numbered(9).rename_columns({"id": "shuffled"}).cache("plain").join(side)) == 9
    assert list(cached.join(side.rename_columns({"n": "id"}))) == list(cached)


def test_joined_paths_are_never_looked_for_beside_the_wrong_manifest():
    rows = [{"id": 0, "file": "a.bin"}]
    ours, beside, theirs = read("one/a.jsonl", docs(1)), read("one/b.jsonl", rows), read("two/b.jsonl", rows)
    for folder in "one", "two":
        Path(folder, "a.bin").write_text(folder)
    joined = ours.join(theirs, on="id")
    for data in joined, ours.join(theirs).filter(pc.field("id") == 0), plait.mix({"a": joined, "b": joined}):
        with pytest.raises(plait.ConfigError, match="load_files on the other dataset before the join, or pass root="):
            data.load_files("file")
    sound = (
        ours.join(theirs.load_files("file"), on="id"),
        joined.load_files("file", root="two"),
        theirs.join(ours).load_files("file"),
        ours.join(beside).load_files("file"),
    )
    assert [data.head()[0]["file"]["bytes"] for data in sound] == [b"two", b"two", b"two", b"one"]


@pytest.mark.parametrize("store", ["cache", "index"])
@pytest.mark.parametrize("maps_the_side", [False, True])
def test_a_store_notices_a_changed_file_that_the_other_side_loads(store, maps_the_side):
    def tokens(row):
        return {"id": row["id"], "input_ids": list(row["file"]["bytes"])}

    def stored():
        ours, side = plait.read("docs.jsonl"), plait.read("side.jsonl").load_files("file")
        data = ours.join(side.map(tokens), on="id") if maps_the_side else ours.join(side, on="id").map(tokens)
        return getattr(data, store)("store")

    write("docs.jsonl", docs(3)), write("side.jsonl", [{"id": n, "file": write(f"{n}.bin", ["a"])} for n in range(3)])
    assert list(stored()) == list(stored())
    write("1.bin", ["b"])
    with pytest.raises(plait.ConfigError, match=r"1\.bin has changed"):
        stored()


def test_whole_decimals_are_keys_and_nan_is_a_missing_one():
    side = read("side.parquet", [{"id": Decimal(n), "score": n} for n in range(3)])
    data = plait.from_rows({"id": [2.0, float("nan"), 0.0]}).join(side, on="id", missing="null")
    assert [row["score"] for row in data] == [2, None, 0]


def test_files_of_one_name_pair_up_by_their_folders():
    for folder in "docs/cc", "docs/wiki", "scores/wiki", "scores/zines":
        write(f"{folder}/0.jsonl", [{folder.partition("/")[0]: 1}])
    with pytest.raises(plait.DataError, match=r"docs/cc/0.jsonl comes in the place of scores/wiki/0.jsonl"):
        plait.read("docs").join(plait.read("scores"))
