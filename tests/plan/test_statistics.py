"""What the order must be like, for every way to arrange rows: no early repeat, no trend, and ranks that are alike."""

from functools import cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import plait

COUNT, LANES, LENGTH = 3000, 16, 1024


@cache
def lengths_of(number, mean=4):
    return np.random.default_rng(number).lognormal(mean, 1, COUNT).astype(int) + 1


def source(number=0, mean=4):
    """Every token is its document's number, from 1."""
    lengths, ids = lengths_of(number, mean), np.arange(COUNT, dtype=np.int32) + 1 + number * COUNT
    tokens = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), ids.repeat(lengths))
    return plait.from_rows(pa.table({"id": ids, "input_ids": tokens}))


def endless(number=0, mean=4, **shuffle):
    return source(number, mean).shuffle(**shuffle).repeat()


def two(by="rows", mean=4):
    """Each source ends its pass when the other does."""
    weights = (
        {"a": int(lengths_of(0).sum()), "b": int(lengths_of(1, mean).sum())} if by == "tokens" else {"a": 1, "b": 1}
    )
    return plait.mix({"a": endless(), "b": endless(1, mean)}, weights, by=by)


def same(row):
    return row


def shorter_by_chance(row, rng):
    return {"input_ids": row["input_ids"][: len(row["input_ids"]) - int(rng.integers(2))]}


ARRANGED = {
    "concat": lambda: endless().pack(LENGTH),
    "concat, in windows": lambda: endless(window=1000).pack(LENGTH),
    "concat, after a map": lambda: endless().map(same).pack(LENGTH),
    "concat, after a buffer": lambda: source().shuffle().shuffle_buffer(160).repeat().pack(LENGTH),
    "concat, between buffers": lambda: endless().shuffle_buffer(1000).pack(LENGTH).shuffle_buffer(100),
    "concat, truncated": lambda: endless().pack(2 * LENGTH, overflow="truncate"),
    "concat, filtered": lambda: endless().pack(LENGTH).filter(bool),
    "concat, by chance": lambda: endless().map(shorter_by_chance, with_rng=True).pack(LENGTH),
    "best fit": lambda: endless().pack(LENGTH, method="best_fit"),
    "best fit, in windows": lambda: endless(window=1000).pack(LENGTH, method="best_fit"),
    "best fit, side by side": lambda: endless().map(same).pack(LENGTH, method="best_fit"),
    "best fit, indexed": lambda: source().index().shuffle().repeat().pack(LENGTH, method="best_fit"),
    "grouped": lambda: endless().group_by_length(),
    "filtered": lambda: endless().filter(lambda row: row["id"] % 7),
    "mixed by tokens": lambda: two("tokens"),
    "mixed, filtered": lambda: two().filter(lambda row: row["id"] % 7),
    "mixed, concat": lambda: two().map(same).pack(LENGTH),
    "mixed with books, concat": lambda: two(mean=6).pack(LENGTH),
    "mixed, best fit": lambda: two().pack(LENGTH, method="best_fit"),
    "mixed by tokens, concat": lambda: two("tokens").pack(LENGTH),
}


def rows_of(dataset, size=LANES, **options):
    with plait.Loader(dataset, size, **options) as loader:
        for batch in loader:
            yield from (row[row > 0] for row in map(np.asarray, batch["input_ids"]))


@pytest.mark.parametrize("lanes", [None, LANES])
@pytest.mark.parametrize("name", ARRANGED)
def test_a_passs_worth_of_tokens_has_hardly_a_repeat(name, lanes):
    mean = 6 if "books" in name else 4
    lengths = np.concatenate([[0], lengths_of(0), lengths_of(1, mean) if "mixed" in name else []]).astype(int)
    if name.endswith("filtered") and "concat" not in name:
        lengths[::7] = 0
    total, served = int(lengths.sum()), []
    if "chance" in name:
        total -= COUNT // 2
    for row in rows_of(ARRANGED[name](), lanes=lanes):
        served.append(row[:total])
        total -= len(row)
        if total <= 0:
            break
    repeats = (np.bincount(np.concatenate(served), minlength=len(lengths)) - lengths).clip(0).sum()
    one_each = LANES * max(LENGTH // 4 if "concat" in name or "best fit" in name else 0, lengths.mean())
    assert repeats <= max(0.002 * lengths.sum(), one_each)


def test_unmeasured_lanes_would_fail_that():
    served = np.concatenate(list(islice(rows_of(endless().pack(LENGTH), measure=False), lengths_of(0).sum() // LENGTH)))
    assert (np.bincount(served, minlength=COUNT + 1)[1:] - lengths_of(0)).clip(0).sum() > LANES * LENGTH // 4


def documents_in(rows):
    return np.array([np.count_nonzero(np.diff(row, prepend=0)) for row in rows])


def strongest_cycle(values):
    """The greatest power of any frequency, over the mean power. Noise stays under about 12."""
    power = np.abs(np.fft.rfft(values - values.mean()))[1:] ** 2
    return power.max() / power.mean()


@pytest.mark.parametrize("measure", [True, False])
@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("name", ["concat", "best fit", "mixed, best fit"])
def test_the_documents_in_a_row_show_no_trend_or_cycle(name, lanes, measure):
    rows = islice(rows_of(ARRANGED[name](), 4, lanes=lanes, measure=measure), 3072)
    by_step = documents_in(rows).reshape(-1, 4).mean(axis=1)
    assert strongest_cycle(by_step) < 15


def test_the_rows_of_best_fit_in_file_order_would_fail_that():
    rows = islice(rows_of(source().repeat().pack(LENGTH, method="best_fit"), 4), 3072)
    assert strongest_cycle(documents_in(rows).reshape(-1, 4).mean(axis=1)) > 30


@pytest.mark.parametrize("measure", [True, False])
@pytest.mark.parametrize("count", [7, 300, COUNT])
def test_best_fit_begins_no_pass_before_it_has_served_the_last(count, measure):
    data = source().take(count).shuffle().repeat().pack(4096, method="best_fit", boundaries=True)
    loader, seen = plait.Loader(data, 1, measure=measure), []
    while len(seen) < 3 * count:
        next(iter(loader))
        row = [piece["row"] for piece in loader.trace()]
        assert len(set(row)) == len(row)
        seen += row
    assert all(sorted(seen[start : start + count]) == list(range(count)) for start in (0, count, 2 * count))


def test_best_fit_stays_full_beside_a_tiny_source():
    mixed = plait.mix({"a": endless(), "tiny": source(1).take(40).shuffle().repeat()}, {"a": 9, "tiny": 1})
    rows = list(islice(rows_of(mixed.pack(LENGTH, method="best_fit")), 800))
    assert sum(map(len, rows)) > 0.98 * 800 * LENGTH


@pytest.mark.parametrize("measure", [True, False])
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_passes_count_what_was_served(method, measure):
    loader = plait.Loader(endless().pack(LENGTH, method=method), LANES, measure=measure)
    for _ in range(8):
        list(islice(loader, 4))
        stats = loader.stats()
        assert stats["sources"]["data"]["passes"] == pytest.approx(stats["tokens"] / lengths_of(0).sum(), abs=0.04)


@pytest.mark.parametrize("measure", [True, False])
def test_grouping_puts_no_row_beside_its_own_repeat(measure):
    loader = plait.Loader(source().take(320).shuffle().repeat().group_by_length(), 16, measure=measure)
    ids = np.array([batch["id"] for batch in islice(loader, 60)]).reshape(3, 320)
    assert (np.sort(ids) == np.arange(1, 321)).all()


@pytest.mark.parametrize("name", ["grouped", "best fit", "concat", "mixed by tokens"])
def test_all_ranks_get_rows_of_like_length(name):
    rows = list(islice(rows_of(ARRANGED[name](), 64), 64 * 250))
    sizes = documents_in(rows) if name in ("best fit", "concat") else np.array(list(map(len, rows)))
    by_step = sizes.reshape(-1, 8, 8).sum(axis=2)
    by_rank = (by_step / by_step.mean(axis=1, keepdims=True)).mean(axis=0)
    assert by_rank.max() < 1.12 * by_rank.min()
    assert (by_step[:, 0] > by_step[:, -1]).mean() < 0.6


def test_no_lane_that_is_dealt_tokens_is_said_to_be_ahead_because_its_documents_are_short():
    with plait.Loader(endless(mean=6).pack(LENGTH, method="best_fit"), LANES, lanes=LANES, steps=100) as loader:
        tokens = sum(np.count_nonzero(batch["input_ids"]) for batch in loader)
        stats = loader.stats()["sources"]["data"]
    assert stats["fastest_lane_passes"] == stats["passes"] == pytest.approx(tokens / lengths_of(0, 6).sum(), abs=0.1)


def test_a_repeated_mix_that_ends_with_its_first_source_counts_part_of_a_pass_for_the_others():
    rows = plait.from_rows({"n": list(range(100))})
    mixed = plait.mix({"a": rows.filter(bool), "b": rows.take(10)}, {"a": 1, "b": 1}, until="first")
    with plait.Loader(mixed.repeat(5), 2, steps=45, measure=False) as loader:
        list(loader)
        a, b = loader.stats()["sources"].values()
    assert (a["passes"], b["passes"]) == pytest.approx((a["rows"] / 100, b["rows"] / 10), abs=0.05)
