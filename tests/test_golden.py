"""Orders and states that users have stored. A failure here is a break of the format, not a test to update.

A new pipeline gets its sample with `python tests/test_golden.py`, which never rewrites one that exists.
"""

import json
from collections import UserList
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from checker import documents, loaders, numbered, resumed, run, saved

import plait

FOLDER = Path(__file__).parent / "samples"
SAMPLES = FOLDER / "loader-v1.json"  # runs of order 1, which 0.1 and 0.2 began
NEW_SAMPLES = FOLDER / "loader-v2.json"
LENGTHS = [3, 0, 9, 1, 20, 5, 7, 2] * 40

pytestmark = pytest.mark.filterwarnings("ignore:Skipping 1 bad record", "ignore:.*Another row takes its place")


def rows(start=0):
    return numbered(5000, start).shuffle(window=300).repeat()


def packed(start=0, **options):
    return documents(LENGTHS, start).shuffle().repeat().pack(6, **options)


def indexed(lengths, start=0):
    return documents(lengths, start).index().shuffle(window=3000)


def finite(**options):
    return plait.mix({"a": numbered(19), "b": numbered(30, 100)}, {"a": 3, "b": 1}, **options).shuffle()


def texts():
    return plait.from_rows({"text": [f"{number} é" for number in range(50)]})


def kept(start=0):
    return rows(start).filter(lambda row: row["id"] % 3)


def summed(dataset):
    """One number for each row of tokens, which keeps the samples small."""

    def total(row):
        return {"sum": sum(at * int(token) for name in sorted(row) for at, token in enumerate(row[name], 1))}

    return dataset.map(total)


def costly(start=0):
    return plait.from_rows({"id": range(start, start + 96), "cost": [n * n % 23 for n in range(96)]}).shuffle(
        window=None
    )


def chats():
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }};{% endfor %}"
    pairs = texts().map(lambda row: {"ask": row["text"], "say": row["text"] * 2})
    tokens = pairs.shuffle().chat("bytes", prompt="ask", response="say", template=template, max_length=30)
    return summed(tokens.select_columns(["input_ids", "labels"]))


def tokens(name, **options):
    return summed(plait.read_tokens(FOLDER / "tokens" / name, **options).shuffle(window=64))


def files(**options):
    paths = sorted((FOLDER / "reading" / "more").iterdir())
    return plait.read(paths, columns=["text"], on_error="skip", **options).shuffle(window=8)


def crops():
    """Each pixel says where it lies. An enlarged crop keeps its corner pixels exactly, whatever a resizer rounds."""
    from support.media import encoded

    y, x = np.mgrid[:60, :80].astype(np.uint8)
    pictures = plait.from_rows({"image": [encoded(np.dstack([y, x, x]))] * 20}).repeat()
    enlarged = pictures.decode_images("image", size=160, crop="random", flip=True)
    return enlarged.map(lambda row: {"corners": row["image"][[0, -1], [0, -1], :2].ravel()})


def shared_crops():
    """Each pixel of the mask, which has half the picture's size, says where it lies."""
    from support.media import encoded

    places = np.arange(30 * 40, dtype=np.uint16).reshape(30, 40)
    rows = plait.from_rows({"image": [encoded(np.zeros((60, 80), np.uint8))] * 20, "mask": [encoded(places)] * 20})
    cropped = rows.repeat().decode_images("image", masks="mask", size=8, crop="random", scale=(0.2, 0.6), flip=True)
    return cropped.map(lambda row: {"corners": row["mask"][[0, -1], [0, -1]]})


def recordings():
    from support.media import recorded

    files = [recorded(np.full(2 * number, number, np.int16)) for number in range(1, 30)]
    samples = plait.from_rows({"audio": files}).shuffle().repeat().decode_audio("audio")
    return samples.map(lambda row: {"sum": int(row["audio"].sum() * 2**15)})


def media(name, column, window):
    return plait.read(FOLDER / "media" / name, columns=[column]).shuffle(window=window)


def without_some(size):
    return numbered(size).exclude(rows={"from_rows": [*range(0, size, 3), *range(10, 20)]})


def tokens_without_some():
    return documents(LENGTHS).exclude(rows={"from_rows": range(0, 320, 3)})


def three_packs(rows, length):
    inputs = {"concat": rows, "best_fit": rows, "indexed": rows.index()}
    packs = {
        name: each.shuffle().repeat().pack(length, method=name.replace("indexed", "concat"))
        for name, each in inputs.items()
    }
    return summed(plait.mix(packs, dict.fromkeys(packs, 1)))


def halved_by_chance(row, rng):
    return {"input_ids": row["input_ids"][:: 1 + rng.bit_generator.random_raw() % 2]}


class Counting:
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield {"id": self.at}

    def state_dict(self):
        return {"at": self.at, "note": 'é"\n'}

    def load_state_dict(self, state):
        self.at = state["at"]


PIPELINES = {
    "file order": lambda: numbered(5000).skip(990).take(43),
    "pooled": lambda: numbered(13).shuffle().repeat(),
    "windows": rows,
    "mix": lambda: plait.mix({"a": rows(), "b": rows(5000), "c": rows(10_000)}, {"a": 0.6, "b": 0.3, "c": 0.1}),
    "random": lambda: plait.mix({"a": rows(), "b": rows(5000)}, {"a": 2, "b": 1}, method="random"),
    "temperature": lambda: plait.mix({"a": rows(), "b": numbered(70, 5000).repeat()}, temperature=3),
    "finite": finite,
    "finite, repeated": lambda: finite().repeat(),
    "until first": lambda: finite(until="first"),
    "per batch": lambda: finite(per="batch"),
    "filter": lambda: numbered(60).shuffle().filter(pc.field("id") > 9).filter(lambda row: row["id"] % 3).repeat(),
    "rng": lambda: rows().map(lambda row, rng: {"id": rng.bit_generator.random_raw() >> 40}, with_rng=True),
    "bytes": lambda: texts().shuffle().repeat().tokenize("bytes").pack(3).rename_columns({"input_ids": "ids"}),
    "schedule": lambda: plait.mix(
        {"a": packed(), "b": packed(500)}, plait.Schedule({0: {"a": 1, "b": 1}, 4: {"a": 1, "b": 4}})
    ),
    "tokens": lambda: plait.mix(
        {"a": documents(LENGTHS).repeat(), "b": documents([30] * 9, 500).repeat()}, {"a": 1, "b": 2}, by="tokens"
    ).select_columns("id"),
    "best fit": lambda: packed(method="best_fit", overflow="truncate").shuffle_buffer(50),
    "by length": lambda: documents(LENGTHS).shuffle().group_by_length(batches=4).select_columns("id"),
    "iterable": lambda: plait.from_iterable(lambda: ({"id": number} for number in range(50))).shuffle_buffer(9),
    "iterable with a state": lambda: plait.from_iterable(Counting).skip(250),
    "map-style": lambda: plait.from_rows(UserList({"id": number} for number in range(50))).shuffle(window=None),
    "expression": lambda: rows().filter(~pc.field("id").isin(range(0, 5000, 2)) & (pc.field("id") / 2 > 0.5)),
    "padded": lambda: summed(documents(LENGTHS[:40]).pack(7, pad_id=0, boundaries=True)),
    "best fit, split": lambda: summed(packed(method="best_fit", pad_id=1, boundaries=True)),
    "best fit, dropped": lambda: summed(packed(method="best_fit", overflow="drop")),
    "chat": chats,
    "streaming, random": lambda: plait.mix({"a": kept(), "b": rows(5000)}, {"a": 2, "b": 1}, method="random"),
    "streaming, per batch": lambda: plait.mix({"a": kept(), "b": rows(5000)}, {"a": 2, "b": 1}, per="batch"),
    "streaming, finite": lambda: plait.mix({"a": numbered(19).filter(bool), "b": numbered(30, 100)}).repeat(2),
    "nested": lambda: plait.mix({"é": finite(method="random").repeat(), "b": rows(200)}, label="from"),
    "indexed schedule": lambda: plait.mix(
        {"a": rows(), "b": rows(5000)}, plait.Schedule({0: {"a": 1, "b": 0}, 2: {"a": 1, "b": 1}, 6: {"a": 0, "b": 1}})
    ),
    "second epoch": lambda: numbered(21).shuffle(),
    "set_epoch": kept,
    "changed": lambda: plait.mix({"a": rows(), "c": rows(10_000)}, {"a": 1, "c": 2}),
    "streaming, changed": lambda: plait.mix({"a": kept(), "c": kept(10_000)}, {"a": 1, "c": 2}),
    "parquet, arrow, gzip": lambda: plait.read(FOLDER / "reading" / "data", columns=["id"]).shuffle(window=8),
    "other formats": files,
    "index": lambda: numbered(5000).filter(lambda row: row["id"] % 3).index().shuffle(window=300).repeat(),
    "split": lambda: rows().split({"a": 0.3, "b": 0.7})["a"].split({"c": 0.5, "d": 0.5}, key="id")["d"],
    "split by text": lambda: texts().split({"a": 0.4, "b": 0.6}, key="text")["b"].shuffle(),
    "next labels": lambda: summed(packed(labels="next", boundaries=True)),
    "next labels, best fit": lambda: summed(packed(labels="next", method="best_fit")),
    "indexed pack": lambda: summed(indexed(LENGTHS * 16).repeat().pack(6, labels="next")),
    "indexed pack, finite": lambda: summed(indexed(LENGTHS[:24]).repeat(2).pack(7, pad_id=0, boundaries=True)),
    "indexed pack, tiny": lambda: summed(indexed(LENGTHS[:4]).repeat().pack(6, overflow="truncate")),
    "budget": lambda: summed(
        plait.mix(
            {"a": indexed(LENGTHS).repeat().pack(6), "b": indexed([9] * 20, 500).repeat().pack(6)},
            "tokens",
            temperature=5,
            budget=3000,
            max_passes=3.5,
        )
    ),
    "tokens, megatron": lambda: tokens("megatron"),
    "tokens, datatrove": lambda: tokens("datatrove.ds"),
    "tokens, olmo": lambda: tokens("olmo.npy", dtype="uint16"),
    "tokens, eos": lambda: tokens("raw.bin", dtype="uint8", eos=0),
    "tokens, bos": lambda: tokens("llmc.bin", bos=9),
    "tokens, length": lambda: tokens("raw.bin", dtype="uint8", length=2),
    "tokens, 2-D": lambda: tokens("rows.npy"),
    "replace": lambda: plait.mix({"a": rows(), "b": numbered(9, 5000).repeat()}, {"a": 1, "b": 1}).map(
        lambda row: {"id": row["id"] + 0 // (row["id"] - 5004)}, on_error="replace"
    ),
    "random crops": crops,
    "audio": recordings,
    "by number": lambda: numbered(200).shuffle().group_by_length(column="id", batches=2),
    "tar shards": lambda: media("s-{0..1}.tar.xz", "__key__", 1500),
    "tar shards, large members": lambda: media("large.tar.xz", "__key__", 2).repeat(),
    "image folder": lambda: media("classes", "image", 16).map(lambda row: {"path": row["image"]["path"]}).repeat(),
    "image folder, metadata": lambda: media("described", "n", 16).repeat(),
    "carry": lambda: (
        documents(LENGTHS)
        .shuffle()
        .repeat()
        .pack(12, method="best_fit", overflow="drop", carry="id")
        .select_columns("id")
    ),
    "by file": lambda: plait.read(FOLDER / "media" / "s-{0..1}.tar.xz", columns=["__key__"]).shuffle(
        window=9, unit="file"
    ),
    "by file, indexed pack": lambda: summed(
        plait.read_tokens([FOLDER / "tokens" / "llmc.bin"] * 3, bos=9).shuffle(window=4, unit="file").repeat().pack(6)
    ),
    "window in bytes": lambda: media("s-{0..1}.tar.xz", "__key__", "2MB"),
    "excluded": lambda: without_some(5000).shuffle(window=300).repeat(),
    "excluded, finite": lambda: without_some(60).shuffle(),
    "excluded, indexed pack": lambda: summed(tokens_without_some().index().shuffle().repeat().pack(6)),
    "excluded later, finite": lambda: without_some(90).shuffle(),
    "excluded later, packs": lambda: three_packs(tokens_without_some(), 6),
    "longer": lambda: three_packs(documents(LENGTHS), plait.Schedule({0: 6, 2: 13, 200: 30}, unit="tokens")),
    "steered": lambda: plait.mix({"a": kept(), "b": rows(5000)}, {"a": 3, "b": 1}),
    "label through pack": lambda: summed(
        plait.mix({"a": documents(LENGTHS), "b": documents([9] * 40)}, label="n").pack(6, columns=["input_ids", "n"])
    ),
    "cache": lambda: summed(plait.read(FOLDER / "cache-v1").shuffle().repeat()),
}
RELEASED = list(PIPELINES)
# A new run of these has a better order than the stored one: because it measures its sources, or in any case.
MEASURED = [
    "filter",
    "bytes",
    "schedule",
    "tokens",
    "expression",
    "streaming, random",
    "streaming, per batch",
    "set_epoch",
]
MEASURED += ["streaming, changed", "split", "next labels", "steered"]
REORDERED = [
    "finite, repeated",
    "best fit",
    "by length",
    "best fit, split",
    "best fit, dropped",
    "next labels, best fit",
]
REORDERED += ["by number", "carry", "excluded later, packs", "longer"]
PIPELINES |= {
    "shared crops": shared_crops,
    "mds": lambda: plait.read([FOLDER / "mds" / name for name in ("plain", "merged", "br")]).shuffle(window=32),
    "dealt by tokens": lambda: summed(packed(overflow="truncate")),
    "dealt by tokens, in windows": lambda: summed(indexed(LENGTHS * 16).repeat().pack(3, method="best_fit")),
    "partition": lambda: plait.mix(
        numbered(5000).map(lambda row: {**row, "k": row["id"] % 7 // 3 or None}).partition("k"), {1: 1, 2: 3, None: 2}
    ).shuffle(window=1500),
    "partition by folders": lambda: plait.mix(
        plait.read(FOLDER / "hive" / "data").shuffle().partition("lang")
    ).repeat(),
    "dealt by bulk": lambda: summed(documents(LENGTHS).shuffle().repeat().map(halved_by_chance, with_rng=True).pack(6)),
    "dealt after a mix": lambda: summed(
        plait.mix({"a": documents(LENGTHS), "b": documents([30] * 9, 500)}, {"a": 9, "b": 1}).shuffle().repeat().pack(6)
    ),
    "one stream, filtered": lambda: plait.mix({"a": rows(), "b": rows(5000)}).filter(lambda row: row["id"] % 3),
    "best fit, side by side": lambda: summed(documents(LENGTHS * 8).shuffle().map(dict).pack(4, method="best_fit")),
    "best fit, short passes": lambda: summed(documents(LENGTHS[:13]).shuffle().repeat().pack(24, method="best_fit")),
    "by length, short passes": lambda: numbered(21).shuffle().repeat().group_by_length(column="id", batches=4),
    "weighed by rows": lambda: summed(plait.mix({"a": packed(), "b": documents([90] * 9, 500).repeat().pack(6)})),
    "cut anew": lambda: summed(tokens_without_some().shuffle().pack(plait.Schedule({0: 6, 4: 9}), labels="next")),
    "listed files": lambda: (
        plait.read(FOLDER / "media/described/metadata.jsonl")
        .shuffle()
        .load_files("file_name")
        .map(lambda row: {"n": row["n"], "bytes": len(row["file_name"]["bytes"])})
    ),
    "segments": lambda: (
        plait.from_rows({"audio": ["ramp.wav"] * 40, "at": np.arange(40) / 1000, "for": np.arange(1, 41) / 2000})
        .load_files("audio", root=FOLDER / "segments")
        .shuffle()
        .decode_audio("audio", offset="at", duration="for")
        .map(lambda row: {"first": round(row["audio"][0] * 2**15), "samples": len(row["audio"])})
    ),
    "joined": lambda: (
        numbered(40)
        .shuffle()
        .join(plait.from_rows({"id": range(40), "key": [7 * row % 12 for row in range(40)]}))
        .join(plait.from_rows({"key": list(map(str, range(10))), "n": range(10, 20)}), on="key", missing="null")
        .filter(pc.field("n") > 11)
        .repeat()
    ),
    "switched": lambda: plait.mix({"a": without_some(90).repeat(), "b": rows(5000)}, {"a": 1, "b": 1}).shuffle_buffer(
        20
    ),
}
PIPELINES |= {
    "within a budget": lambda: plait.mix({"a": costly(), "b": costly(500)}, {"a": 3, "b": 1}).repeat(),
    "balanced": costly,
    "distinct": costly,
    "sizes by source": lambda: plait.mix({"a": costly(), "b": numbered(30, 500)}, per="batch").shuffle(),
}
SIZES = {"within a budget": plait.Budget(90, by="cost"), "sizes by source": {"a": 8, "b": 4}}  # all others have 8 rows
DECODED = ("random crops", "shared crops", "audio", "segments")  # the core tests run without the decoders
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in DECODED)) for name in PIPELINES]
OPTIONS = {
    "second epoch": {"last": "drop"},
    "within a budget": {"lanes": 4},
    "balanced": {"balance": "cost"},
    "distinct": {"distinct": ["cost"]},
}
# What ran before, for two steps of twice the size. Its "b" is retired since, or rows are excluded.
EARLIER = {
    "changed": lambda: plait.mix({"a": rows(), "b": rows(5000)}, {"a": 3, "b": 1}),
    "streaming, changed": lambda: plait.mix({"a": kept(), "b": kept(5000)}, {"a": 3, "b": 1}),
    "excluded later, finite": lambda: numbered(90).shuffle(),
    "excluded later, packs": lambda: three_packs(documents(LENGTHS), 6),
}


EARLIER["cut anew"] = lambda: summed(documents(LENGTHS).shuffle().pack(6, labels="next"))
EARLIER["switched"] = lambda: plait.mix({"a": numbered(90).repeat(), "b": rows(5000)}, {"a": 1, "b": 1}).shuffle_buffer(
    20
)


def sample_of(name, **options):
    ranks = loaders(PIPELINES[name](), SIZES.get(name, 8), 2, seed=7, **OPTIONS.get(name, {}), **options)
    if name == "set_epoch":
        for loader in ranks:
            loader.seek(2)
            loader.set_epoch(1)
    if name == "steered":
        for loader in ranks:
            loader.seek(2)
            loader.set_weights({"a": 0.1, "b": 0.7})
            loader.skip(5)
    if name in EARLIER:
        size, lanes = (4, None) if name == "cut anew" else (16, 4)
        earlier = loaders(EARLIER[name](), size, 2, seed=7, lanes=lanes, **options)
        run(earlier, 2)
        ranks = resumed(saved(earlier), PIPELINES[name](), 8, 2, seed=7, **options)
    if name == "switched":
        run(ranks, 1)
        for loader in ranks:
            loader.set_weights({"a": 1, "b": 5})
    before, states = run(ranks, 3, epochs=2), saved(ranks)
    return {"before": before, "states": states, "after": run(ranks, 6, epochs=2)}


@pytest.mark.parametrize("name", NAMES)
def test_a_new_run_has_the_released_order_and_state(name):
    assert sample_of(name) == json.loads(NEW_SAMPLES.read_text())[name]


@pytest.mark.parametrize("name", [name for name in RELEASED if name not in REORDERED])
def test_an_order_that_was_right_is_the_same_for_a_new_run(name):
    """The first test holds new runs to their samples, so only those that measuring changes need be run again."""
    old, new = (json.loads(path.read_text())[name] for path in (SAMPLES, NEW_SAMPLES))
    new = sample_of(name, measure=False) if name in MEASURED else new
    assert (new["before"], new["after"]) == (old["before"], old["after"])


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_state_goes_on_with_the_same_batches(name):
    for path in [SAMPLES, NEW_SAMPLES] if name in RELEASED else [NEW_SAMPLES]:
        sample, options = json.loads(path.read_text())[name], {"seed": 7, **OPTIONS.get(name, {})}
        for state, world_size in (sample["states"], 4), (sample["states"][0], 1):
            ranks = resumed(state, PIPELINES[name](), SIZES.get(name, 8), world_size, **options)
            assert run(ranks, 6, epochs=2) == sample["after"]


@pytest.mark.parametrize(
    "name", [name for name in MEASURED + REORDERED if name not in [*EARLIER, "set_epoch", "steered"]]
)
def test_a_run_of_order_1_keeps_that_order_from_its_start_and_is_never_measured(name):
    sample = json.loads(SAMPLES.read_text())[name]
    ranks = resumed(sample["states"], PIPELINES[name](), 8, 2, seed=7)
    for loader in ranks:
        loader.seek(0)
    ranks = resumed(saved(ranks), PIPELINES[name](), 8, 1, seed=7)
    assert run(ranks, 9, epochs=2) == sample["before"] + sample["after"]
    assert "measured" not in ranks[0].state_dict()["setup"]


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("changed", [4563, 4268, 6675, 6316, 3991, 3914, 1980, 1932]),
        ("streaming, changed", [4409, 4118, 6575, 6338, 3560, 1001, 1813, 335]),
    ],
)
def test_a_retired_source_in_a_stored_state_comes_back_where_it_stopped(name, batch):
    states = json.loads(SAMPLES.read_text())[name]["states"]
    assert run(resumed(states, EARLIER[name](), 8, 1, seed=7), 1) == [{"id": batch}]


def test_a_stored_state_goes_on_over_a_stored_catalog():
    sample = json.loads(SAMPLES.read_text())["other formats"]
    dataset = files(catalog=FOLDER / "reading" / "more-v1.catalog")
    assert run(resumed(sample["states"], dataset, 8, 4, seed=7), 6, epochs=2) == sample["after"]


def test_a_stored_state_goes_on_over_a_stored_catalog_of_tar_shards():
    sample, folder = json.loads(SAMPLES.read_text())["tar shards"], FOLDER / "media"
    dataset = plait.read(folder / "s-{0..1}.tar.xz", columns=["__key__"], catalog=folder / "shards-v1.catalog")
    assert run(resumed(sample["states"], dataset.shuffle(window=1500), 8, 4, seed=7), 6, epochs=2) == sample["after"]


if __name__ == "__main__":
    samples = json.loads(NEW_SAMPLES.read_text()) if NEW_SAMPLES.exists() else {}
    samples |= {name: sample_of(name) for name in PIPELINES if name not in samples}
    lines = (f"{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}" for name, each in samples.items())
    NEW_SAMPLES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
