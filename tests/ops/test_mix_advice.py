"""A mix warns when it will not serve the shares that it seems to ask for, and serves the same batches."""

import warnings

import pytest
from checker import column, documents, numbered

import plait

UNWEIGHTED, RUNS_OUT = "has no weights", "until a source runs out"


def labels(data, rows):
    return column(plait.Loader(data, rows, steps=1, format="python"), "source")


def test_packed_sources_without_weights_keep_their_shares_by_documents():
    sources = {"short": documents([2] * 3900).repeat().pack(8), "long": documents([78] * 100).repeat().pack(8)}
    with pytest.warns(UserWarning, match=f"{UNWEIGHTED}.*'long', 'short'.*Give weights.*index.*\"tokens\"") as caught:
        data = plait.mix(sources, label="source")
    assert [each.filename for each in caught] == [__file__]
    assert labels(data, 1000).count("short") == 975


def test_a_source_that_runs_out_under_weights_still_drops_out():
    sources = {"rare": numbered(10).repeat(2), "web": numbered(100).repeat()}
    with pytest.warns(UserWarning, match=f"{RUNS_OUT}, as 'rare' can.*without a count.*until=\"first\""):
        served = labels(plait.mix(sources, {"rare": 1, "web": 1}, label="source"), 100)
    assert served[:40].count("rare") == served.count("rare") == 20


SMALL, LARGE = documents([3] * 100), documents([5] * 300)
EVEN = {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        (SMALL.filter(bool).repeat(), LARGE.repeat(), {}, [UNWEIGHTED]),
        (SMALL.pack(4), LARGE.pack(4), {"until": "first"}, [UNWEIGHTED]),
        (SMALL.repeat().pack(4).shuffle_buffer(4), LARGE.repeat(), {"temperature": 2}, [UNWEIGHTED]),
        (plait.mix({"c": SMALL.repeat().pack(4)}), LARGE.repeat(), {}, [UNWEIGHTED]),
        (SMALL.pack(4), LARGE.repeat().pack(4), {}, [UNWEIGHTED, RUNS_OUT]),
        (SMALL, LARGE, {"weights": EVEN}, [RUNS_OUT]),
        (SMALL, LARGE, {"temperature": 5}, [RUNS_OUT]),
        (SMALL.repeat(2).pack(4), LARGE.pack(4), {"weights": EVEN}, [RUNS_OUT]),
        (SMALL, LARGE.repeat(), {"weights": EVEN, "by": "tokens"}, [RUNS_OUT]),
        (SMALL, LARGE.repeat(), {"weights": plait.Schedule({0: {"a": 0, "b": 1}, 9: EVEN})}, [RUNS_OUT]),
        (SMALL, LARGE.repeat(), {"weights": plait.Schedule({0: EVEN, 9: {"a": 0, "b": 1}})}, []),
        (SMALL.pack(4), LARGE.filter(bool), {}, []),
        (SMALL.repeat(), LARGE.repeat().shuffle_buffer(4), {"temperature": 2}, []),
        (SMALL.repeat().pack(4), LARGE.repeat().pack(4), {"weights": EVEN}, []),
        (SMALL.repeat(2), LARGE.repeat(), {"weights": EVEN, "until": "first"}, []),
        (SMALL.repeat(3), LARGE, {"weights": EVEN}, []),
        (SMALL, LARGE.repeat(), {"weights": {"a": 0, "b": 1}}, []),
    ],
    ids=lambda value: "" if isinstance(value, plait.Dataset) else None,
)
def test_only_a_surprise_gets_a_warning(a, b, options, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plait.mix({"a": a, "b": b}, **options)
    assert [kind for each in caught for kind in (UNWEIGHTED, RUNS_OUT) if kind in str(each.message)] == expected
