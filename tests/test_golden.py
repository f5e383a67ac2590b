"""Orders and states that users have stored. A failure here is a break of the format, not a test to update.

A new pipeline gets its sample with `python tests/test_golden.py`, which never rewrites one that exists.
"""

import json
from pathlib import Path

import pyarrow.compute as pc
import pytest
from checker import documents, loaders, numbered, resumed, run, saved

import plait

SAMPLES = Path(__file__).parent / "samples" / "loader-v1.json"
LENGTHS = [3, 0, 9, 1, 20, 5, 7, 2] * 40


def rows(start=0):
    return numbered(5000, start).shuffle(window=300).repeat()


def packed(start=0, **options):
    return documents(LENGTHS, start).shuffle().repeat().pack(6, **options)


def finite(**options):
    return plait.mix({"a": numbered(19), "b": numbered(30, 100)}, {"a": 3, "b": 1}, **options).shuffle()


def texts():
    return plait.from_rows({"text": [f"{number} é" for number in range(50)]})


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
}


def sample_of(name):
    ranks = loaders(PIPELINES[name](), 8, 2, seed=7)
    before, states = run(ranks, 3, epochs=2), saved(ranks)
    return {"before": before, "states": states, "after": run(ranks, 6, epochs=2)}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_order_and_the_state_are_as_released(name):
    assert sample_of(name) == json.loads(SAMPLES.read_text())[name]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_stored_state_goes_on_with_the_same_batches(name):
    sample = json.loads(SAMPLES.read_text())[name]
    assert run(resumed(sample["states"], PIPELINES[name](), 8, 4, seed=7), 6, epochs=2) == sample["after"]


if __name__ == "__main__":
    samples = json.loads(SAMPLES.read_text()) if SAMPLES.exists() else {}
    samples |= {name: sample_of(name) for name in PIPELINES if name not in samples}
    lines = (f"{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}" for name, each in samples.items())
    SAMPLES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
