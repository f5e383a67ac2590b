"""What a column means travels with the pipeline, so that `pack` and `mix` do the right thing or refuse."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from checker import check, column, resumed, run
from support.chats import TAGGED, TOKENS, assistant, tokenizer_in, user, write

import plait

SAMPLES = Path(__file__).parents[1] / "samples" / "chat-v1"
USER, ASSISTANT, END = (TOKENS.index(each) for each in ("<user>", "<assistant>", "<end>"))


@pytest.fixture
def tokenizer(tmp_path):
    return tokenizer_in(tmp_path / "tokenizer", TAGGED, eos_token="<end>")


def chats(folder, tokenizer, lengths):
    """Chat n has 5 tokens more than lengths[n]."""
    rows = [{"messages": [user(chr(65 + n % 50)), assistant("a" * size)]} for n, size in enumerate(lengths)]
    return plait.read(write(folder / "chats", rows)).chat(tokenizer)


def documents_in(rows):
    """Each as its tokens and labels."""
    return sorted(
        tuple(
            tuple(np.array(row[name])[np.array(row["segment_ids"]) == n].tolist()) for name in ("input_ids", "labels")
        )
        for row in rows
        for n in range(1, max(row["segment_ids"]) + 1)
    )


BETWEEN = {
    "nothing": lambda data, folder: data,
    "map": lambda data, folder: data.map(dict),
    "select": lambda data, folder: data.map(dict).select_columns(["labels", "input_ids"]),
    "filter": lambda data, folder: data.filter(bool).shuffle(),
    "index": lambda data, folder: data.index(),
    "mix": lambda data, folder: plait.mix({"a": data.take(9), "b": data.skip(9).map(dict)}),
    "cache": lambda data, folder: data.cache(folder / "cache"),
    "stored": lambda data, folder: data.cache(folder / "cache") and plait.read(folder / "cache"),
    "listed": lambda data, folder: data.cache(folder / "cache") and plait.read([folder / "cache"]),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_chats_are_packed_whole_with_their_labels_and_boundaries(between, tokenizer, tmp_path):
    data = chats(tmp_path, tokenizer, [1 + n * 7 % 19 for n in range(30)])
    packed = BETWEEN[between](data, tmp_path).pack(32)
    expected = sorted((tuple(row["input_ids"]), tuple(row["labels"])) for row in data)
    assert documents_in(packed) == expected
    loader = plait.Loader(packed, 1, format="python")
    assert documents_in({name: batch[name][0] for name in batch} for batch in loader) == expected


def test_packed_chats_keep_the_promise_alone_and_beside_text(tokenizer, tmp_path):
    data = chats(tmp_path, tokenizer, [1 + n * 7 % 19 for n in range(60)]).shuffle().repeat()
    texts = plait.from_rows({"text": ["b" * n for n in range(1, 40)]}).tokenize(tokenizer).shuffle().repeat()
    check(data.pack(32), 4, count=4, worlds=(2, 3))
    check(
        plait.mix({"chats": data.pack(32), "texts": texts.pack(32)}, {"chats": 1, "texts": 1}), 4, count=4, worlds=[2]
    )


@pytest.mark.parametrize("measure", [True, False])
def test_a_chat_that_does_not_fit_is_named_and_each_advice_works(measure, tokenizer, tmp_path):
    data = chats(tmp_path, tokenizer, [3] * 500 + [40] + [3] * 9 + [50])
    loader = plait.Loader(data.pack(32), 1, measure=measure)
    with pytest.raises(plait.DataError, match=r"chats.jsonl, line 501: its 45 tokens .*max_length=32.* overflow="):
        next(iter(loader)) if measure else list(loader)  # once it is measured, that is known before the first batch

    cut = plait.read(tmp_path / "chats").chat(tokenizer, max_length=32)
    for packed, count in (cut.pack(32), 511), (data.pack(32, overflow="drop"), 509), (data.pack(55), 511):
        batches = plait.Loader(packed, 1, measure=measure)
        assert sum(int((batch["input_ids"] == USER).sum()) for batch in batches) == count


def test_an_index_shows_a_chat_that_does_not_fit_before_the_first_batch(tokenizer, tmp_path):
    loader = plait.Loader(chats(tmp_path, tokenizer, [3] * 3000 + [40]).index().pack(8), 1)
    with pytest.raises(plait.DataError, match="line 3001: its 45 tokens"):
        next(iter(loader))


def test_an_excluded_chat_need_not_fit(tokenizer, tmp_path):
    chats(tmp_path, tokenizer, [3, 40, 3])
    data = plait.read(tmp_path / "chats").exclude(rows={"chats.jsonl": [1]}).chat(tokenizer).index()
    assert len(list(plait.Loader(data.pack(16), 1))) == 1


def test_with_boundaries_no_document_is_trained_to_predict_the_next():
    data = plait.from_rows({"input_ids": [np.uint16([1, 2, 3]), np.uint16([4, 5])]})
    labelled = data.map(lambda row: {**row, "labels": row["input_ids"]})
    assert column([next(iter(labelled.pack(6, method="best_fit")))], "labels") == [-100, 2, 3, -100, 5, -100]
    assert [row["labels"] for row in labelled.pack(2, boundaries=True)] == [[-100, 2], [-100, -100]]
    assert [row["labels"] for row in labelled.pack(5)] == [[1, 2, 3, 4, 5]]
    shifted = data.map(lambda row: {"input_ids": row["input_ids"][:-1], "labels": row["input_ids"][1:]})
    assert [row["labels"][:2] for row in shifted.pack(3, method="best_fit")] == [[2, 3]]


@pytest.mark.parametrize("indexed", [False, True])
def test_a_loss_mask_is_kept_and_shifted_with_the_labels(indexed):
    data = plait.from_rows({"input_ids": [[1, 2, 3], [4, 5, 6]], "loss_mask": [[0, 0, 1], [0, 1, 1]]})
    data = data.index() if indexed else data
    assert [row["loss_mask"] for row in data.pack(2)] == [[0, 0], [1, 0], [1, 1]]
    rows = list(data.pack(2, labels="next"))
    assert [row["labels"] for row in rows] == [[-100, 3], [-100, 5], [6, -100]]
    assert [row["loss_mask"] for row in rows] == [[0, 1], [0, 1], [1, 0]]
    [batch] = plait.Loader(data, 2, collate=plait.Flatten())
    assert batch["labels"].tolist() == [[-100, -100, 3, -100, 5, 6]]


@pytest.mark.parametrize("labels", [[0, 1], ["good", "bad"], [[3], [1, 4, 9, 9]]])
def test_labels_that_are_not_those_of_the_tokens_are_left_out(labels):
    data = plait.from_rows({"text": ["a", "b"], "labels": labels})
    for each in data, data.map(dict):
        assert list(each.tokenize("bytes").pack(6)) == list(data.select_columns("text").tokenize("bytes").pack(6))
    if not isinstance(labels[0], list):
        assert list(data.tokenize("bytes").map(dict).pack(6).head(1)[0]) == ["input_ids"]


def test_labels_of_other_lengths_are_refused_with_the_way_out():
    data = plait.from_rows({"input_ids": [[1, 2], [3, 4]], "labels": [[1, 2], [7]]})
    with pytest.raises(plait.DataError, match=r"row 2: .* columns=\["):
        list(data.pack(4))
    assert list(data.pack(4, columns=["input_ids"])) == [{"input_ids": [1, 2, 3, 4]}]


@pytest.mark.parametrize("between", BETWEEN)
def test_shifted_labels_say_so_to_a_collate(between, tmp_path):
    packed = plait.from_rows({"input_ids": [[7] * 40]}).pack(4, labels="next")
    if between == "mix":
        packed = plait.mix({"a": packed.map(dict)})
    elif between not in ("filter", "index"):
        packed = BETWEEN[between](packed, tmp_path)
    batch = next(iter(plait.Loader(packed, 2, collate=plait.Pad(0))))
    assert batch["shift_labels"] is batch["labels"] and batch["labels"].tolist() == [[7] * 4] * 2
    assert plait.microbatches(batch, 1, shift=True).targets == [4, 4]
    assert "shift_labels" not in next(iter(plait.Loader(packed, 2)))


def test_text_beside_chats_is_trained_whole(tokenizer, tmp_path):
    data, texts = chats(tmp_path, tokenizer, [1]), plait.from_rows({"text": ["bc"]}).tokenize(tokenizer)
    chat, text = [-100] * 4 + [97, END], [98, 99, END]
    assert sorted(row["labels"] for row in plait.mix({"chats": data, "texts": texts})) == [chat, text]
    assert [row["labels"] for row in plait.mix({"chats": data, "texts": texts}).pack(9)] == [[*chat, -100, *text[1:]]]
    for packed, labels in (texts.repeat(2).pack(6), text * 2), (texts.pack(6, method="best_fit"), [-100, 99, END]):
        rows = {row["labels"][2]: row for row in plait.mix({"chats": data.pack(6), "texts": packed})}
        assert rows[-100]["labels"] == chat and rows[END]["labels"] == (labels + [-100] * 3)[:6]
        assert rows[END]["position_ids"][:3] == [0, 1, 2]


def test_a_source_without_a_loss_mask_is_trained_whole():
    masked, plain = (
        plait.from_rows({"input_ids": [[1, 2]], "loss_mask": [[1, 0]]}),
        plait.from_rows({"input_ids": [[3, 4]]}),
    )
    assert [row["loss_mask"] for row in plait.mix({"a": masked, "b": plain}).pack(4)] == [[1, 0, 1, 1]]


def test_a_mix_refuses_labels_that_do_not_go_together(tokenizer, tmp_path):
    data, texts = chats(tmp_path, tokenizer, [1]), plait.from_rows({"text": ["bc"]}).tokenize(tokenizer)
    for other in data.pack(6), texts.pack(6):
        with pytest.raises(plait.ConfigError, match="pack 'b' with that too"):
            plait.mix({"a": texts.pack(6, labels="next"), "b": other})
    with pytest.raises(plait.ConfigError, match="nothing marks its padding"):
        plait.mix({"a": data.pack(6), "b": texts.pack(6, pad_id=0)})
    both = plait.mix({"a": data.pack(6, labels="next"), "b": texts.pack(6, pad_id=0, labels="next")})
    assert [row["labels"] for row in both] == [[-100, -100, -100, 97, END, -100], [99, END, -100, -100, -100, -100]]


@pytest.mark.parametrize("between", BETWEEN)
def test_a_mix_refuses_the_tokens_of_two_tokenizers(between, tokenizer, tmp_path):
    data, texts = BETWEEN[between](chats(tmp_path, tokenizer, [1] * 10), tmp_path), plait.from_rows({"text": ["a"]})
    with pytest.raises(plait.ConfigError, match=r"'a' has the tokens of .*tokenizer.* and 'b' those of bytes"):
        plait.mix({"a": data, "b": texts.tokenize("bytes").pack(2)})
    plait.mix({"a": data, "b": texts.tokenize(tokenizer / "tokenizer.json", eos=False)})
    plait.mix({"a": data, "b": texts.tokenize("bytes").select_columns("text")})


@pytest.mark.parametrize("format", ["python", "numpy", "arrow"])
@pytest.mark.parametrize("per", ["row", "batch"])
def test_a_mix_keeps_the_order_of_the_columns(per, format):
    def triplets(start):
        rows = plait.from_rows({"n": range(start, start + 8)})
        return rows.map(lambda row: {"anchor": row["n"], "positive": row["n"], "negative": -row["n"]})

    typed = plait.from_rows([{"anchor": 1, "positive": 1, "negative": -1}] * 8)
    for other in triplets(8), typed:
        for batch in plait.Loader(plait.mix({"a": triplets(0), "b": other}, per=per), 4, format=format):
            assert (batch.column_names if format == "arrow" else list(batch)) == ["anchor", "positive", "negative"]


def earlier_chats():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    pairs = plait.from_rows([{"ask": f"{n}?", "say": "ha" * (n % 9) + "!"} for n in range(60)])
    return pairs.chat("bytes", prompt="ask", response="say", template=template)


def earlier_pipelines():
    """Those of packed.json, which 0.2 wrote."""
    data = earlier_chats()
    return {
        "concat": data.shuffle().repeat().pack(16),
        "best fit": data.shuffle().repeat().pack(32, method="best_fit"),
        "next": data.shuffle().pack(16, labels="next"),
        "weighed by size": plait.mix({"a": data.take(20).index().pack(16), "b": data.skip(20).index().pack(16)}),
    }


@pytest.mark.parametrize("name", ["concat", "best fit", "next", "weighed by size"])
def test_a_run_that_began_with_other_defaults_keeps_its_rows_and_gains_their_labels(name):
    sample = json.loads((SAMPLES / "packed.json").read_text())[name]
    batches = run(resumed(sample["state"], earlier_pipelines()[name], 4, 2), 5)
    assert [batch["input_ids"] for batch in batches] == sample["after"]
    assert list(batches[0]) == ["input_ids", "labels"]
    assert 0.1 < np.mean(np.array(column(batches, "labels")) != -100) < 0.6


def test_a_cache_that_was_packed_with_other_defaults_opens_and_is_repaired_with_them(tmp_path):
    folder = shutil.copytree(SAMPLES / "packed-cache", tmp_path / "old")
    packed, stored = earlier_chats().take(9).pack(48, method="best_fit", labels="next"), list(plait.read(folder))
    assert list(packed.cache(folder)) == stored and list(stored[0]) == ["input_ids", "labels"]
    (folder / "00000-0.arrow").unlink()
    with pytest.warns(UserWarning, match="again"):
        assert list(packed.cache(folder)) == stored
    assert "segment_ids" in packed.cache(tmp_path / "new").schema.names


def test_an_earlier_cache_still_says_what_its_labels_are():
    assert "best_fit" in plait.read(SAMPLES / "cache").pack(4096).explain()
    with pytest.raises(plait.ConfigError, match="shifted already"):
        plait.read(SAMPLES / "packed-cache").pack(96, labels="next")


def test_a_cache_remembers_whose_tokens_it_has(tokenizer, tmp_path):
    texts = plait.from_rows({"text": ["ab", "ba"]})
    texts.tokenize(tokenizer).cache(tmp_path / "cache")
    stored = plait.read(tmp_path / "cache")
    assert len(plait.mix({"a": stored, "b": texts.tokenize(tokenizer)})) == 4
    with pytest.raises(plait.ConfigError, match="one id would mean two things"):
        plait.mix({"a": stored, "b": texts.tokenize("bytes")})


GIVEN = plait.from_rows([{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}] * 4)
PLAIN = plait.from_rows({"input_ids": [[1, 2, 3, 4]] * 4})


@pytest.mark.parametrize("given", [GIVEN.pack(4), GIVEN.map(dict).pack(4), GIVEN.map(dict)])
def test_labels_from_files_cannot_be_mixed_with_shifted_ones(given):
    shifted = PLAIN.pack(4, labels="next")
    with pytest.raises(plait.ConfigError, match="pack 'given' with that too"):
        list(plait.mix({"given": given, "plain": shifted}))
    by_hand = GIVEN.map(lambda row: {**row, "labels": [*row["labels"][1:], -100]})
    for right in GIVEN.pack(4, labels="next"), by_hand:
        assert [-100, 7, 8, -100] in [row["labels"] for row in plait.mix({"given": right, "plain": shifted})]


def test_caches_whose_labels_differ_cannot_be_read_as_one(tmp_path):
    GIVEN.pack(4).cache(tmp_path / "given"), GIVEN.pack(4, labels="next").cache(tmp_path / "next")
    with pytest.raises(plait.ConfigError, match=r'next. is packed with labels="next"'):
        plait.read(tmp_path)
    assert "shift_labels" in next(
        iter(plait.Loader(plait.read(tmp_path / "next" / "*.arrow"), 1, collate=plait.Pad(0)))
    )


@pytest.mark.parametrize("packed_first", [False, True])
def test_a_mix_in_which_only_some_sources_have_labels_is_refused_at_once(packed_first):
    def mixed(plain):
        if packed_first:
            return plait.mix({"given": GIVEN.pack(4), "plain": plain.pack(4)})
        return plait.mix({"given": GIVEN, "plain": plain}).pack(4)

    with pytest.raises(plait.ConfigError, match="'given' has labels and 'plain' has none"):
        mixed(PLAIN)
    rows = mixed(PLAIN.map(lambda row: {**row, "labels": row["input_ids"]}))
    assert {tuple(row["labels"]) for row in rows} == {(-100, -100, 7, 8), (1, 2, 3, 4)}


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
def test_a_mask_under_another_name_is_not_lost(name):
    data = plait.from_rows([{"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1]}])
    for wrong in (
        lambda: data.pack(4),
        lambda: data.map(dict).pack(4),
        lambda: plait.Loader(data, 1, collate=plait.Flatten()),
    ):
        with pytest.raises(plait.ConfigError, match=f"{name}.: .loss_mask"):
            list(wrong())
    [row] = data.rename_columns({name: "loss_mask"}).pack(4, labels="next")
    assert row["labels"] == [-100, 7, 8, -100]
