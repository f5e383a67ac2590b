"""Lanes that get equal documents and spend equal tokens repeat some documents early, and say so."""

import warnings
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import plait
from plait.errors import EarlyRepeatWarning

pytestmark = pytest.mark.filterwarnings("error::plait.errors.EarlyRepeatWarning", "ignore:.* was cached with ")


def lognormal(count):
    """Each token is its place in the whole source."""
    offsets = np.append(0, np.random.default_rng(0).lognormal(4, 1, count).astype(int).clip(1).cumsum())
    return plait.from_rows(pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, np.arange(offsets[-1]))}))


def passes(loader, name="data"):
    source = loader.stats()["sources"][name]
    return source["passes"], source["fastest_lane_passes"]


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "repeated", "fastest"), [(16, 0.014, 1.04), (1024, 0.089, 1.8)])
def test_one_pass_of_tokens_repeats_some_and_the_fastest_lane_shows_it(lanes, repeated, fastest):
    rows = lognormal(28_000)
    tokens = rows.skip(27_999).head()[0]["input_ids"][-1] + 1
    loader = plait.Loader(rows.shuffle().repeat().pack(64), 1024, lanes=lanes, steps=round(tokens / 64 / 1024))
    with pytest.warns(EarlyRepeatWarning, match=r"'data'.*repeated early.*index\(\) before shuffle") as caught:
        served = np.concatenate([batch["input_ids"].ravel() for batch in loader])
    assert [each.filename for each in caught] == [__file__]
    assert 1 - len(np.unique(served)) / len(served) == pytest.approx(repeated, abs=0.003)
    assert passes(loader)[0] == pytest.approx(1, abs=0.03) and passes(loader)[1] > fastest


PIPELINES = {
    "packed": lambda rows: rows.repeat().pack(64),
    "repeated after packing": lambda rows: rows.pack(64).repeat(),
    "best fit": lambda rows: rows.repeat().pack(64, method="best_fit"),
    "by tokens": lambda rows: plait.mix({"data": rows.repeat()}, {"data": 1}, by="tokens"),
}


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_warning_comes_once_with_the_first_batch_of_a_second_pass(name, prefetch):
    """Unshuffled and on one rank of many, a lane gives no token twice before its second pass."""
    loader = plait.Loader(PIPELINES[name](lognormal(803)), 4, lanes=4, rank=1, world_size=4, prefetch=prefetch)
    with pytest.warns(EarlyRepeatWarning) as caught:
        lane = []
        for _ in loader:
            if caught:
                break
            lane += [piece["row"] for piece in loader.trace() if not piece["start"]]
        first = loader.step - 1
        assert f"step {first:,}," in str(caught[0].message)
        assert len(set(lane)) == len(lane) <= 201 and max(lane) - min(lane) <= 200
        again = [piece["row"] for piece in loader.trace()]
        assert any(row in lane[:200] or not min(lane) <= row <= min(lane) + 200 for row in again)
        list(islice(loader, 600))
        loader.seek(first)
        next(iter(loader))
    assert len(caught) == 1


def test_each_source_has_a_warning_and_a_fastest_lane_of_its_own():
    sources = {"a": lognormal(200).shuffle().repeat(), "b": lognormal(400).shuffle().repeat(2).filter(bool).repeat()}
    data = plait.mix({**sources, "c": lognormal(5000).repeat()}, dict.fromkeys("abc", 1)).pack(64)
    ranks = [plait.Loader(data, 8, steps=600, rank=rank, world_size=8) for rank in range(8)]
    whole = plait.Loader(data, 8, steps=600)
    with pytest.warns(EarlyRepeatWarning) as caught:
        list(whole)
    assert [str(each.message).split("'")[1] for each in caught] == ["a", "b"]
    with pytest.warns(EarlyRepeatWarning):
        assert [len(list(rank)) for rank in ranks] == [600] * 8
    for name in "abc":
        each = [passes(rank, name) for rank in ranks]
        assert all(mean == fastest for mean, fastest in each)
        assert passes(whole, name)[0] < passes(whole, name)[1] == max(each)[0]


def test_lanes_that_cannot_drift_far_give_no_warning(tmp_path):
    rows = lognormal(100)
    stored = rows.pack(64).cache(tmp_path).shuffle().repeat()
    for data, lanes in [
        (rows.shuffle().repeat(), 4),
        (rows.shuffle().repeat().pack(64), 1),
        (stored.shuffle_buffer(8), 4),
        (stored.pack(32), 4),
        (plait.mix({"data": stored}, {"data": 1}, by="tokens"), 4),
    ]:
        loader = plait.Loader(data, 400, lanes=lanes, steps=2)
        list(loader)
        assert 1 < passes(loader)[0] == passes(loader)[1]
    loader = plait.Loader(lognormal(20_000).shuffle().repeat().pack(4096), 100, lanes=2, steps=6)
    assert len(list(loader)) == 6 and passes(loader)[1] > 1


def test_a_warning_that_is_raised_as_an_error_loses_no_batch():
    data = lognormal(40).shuffle().repeat().pack(64)
    loader, served = plait.Loader(data, 4, steps=30, format="python"), []
    with pytest.raises(EarlyRepeatWarning):
        served.extend(loader)
    served.extend(loader)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert served == list(plait.Loader(data, 4, steps=30, format="python"))


def test_rows_excluded_from_an_indexed_pack_under_way_get_a_warning_whose_advice_works():
    def loader(excluded):
        return plait.Loader(lognormal(400).exclude(rows=excluded).index().shuffle().repeat().pack(64), 8, steps=200)

    first, later = loader({}), loader({"from_rows": range(100)})
    first.seek(2)
    later.load_state_dict(first.state_dict())
    with pytest.warns(EarlyRepeatWarning, match="the same exclude.. from the start"):
        list(later)
    assert len(list(loader({"from_rows": range(100)}))) == 200
