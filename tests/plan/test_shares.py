"""A mix gives the shares that it asks for."""

from collections import Counter
from itertools import islice

import pytest
from checker import check, documents, numbered

import plait


def shares(dataset, steps=100, unit="rows", **options):
    loader = plait.Loader(dataset, 16, **options)
    list(islice(loader, steps))
    counts = {name: source[unit] for name, source in loader.stats()["sources"].items()}
    return {name: count / sum(counts.values()) for name, count in counts.items()}


def small(**options):
    return plait.mix({"a": numbered(34), "b": numbered(66, 100)}, {"a": 0.9, "b": 0.1}, **options)


REPEATED = {
    "plain": lambda: small().repeat(),
    "after row-wise ops": lambda: small().shuffle().map(dict).filter(bool).repeat(),
    "after a buffer": lambda: small().shuffle_buffer(32).repeat(),
    "by batch": lambda: small(per="batch").repeat(),
    "at random": lambda: small(method="random").repeat(),
    "one source is repeated already": lambda: plait.mix(
        {"a": numbered(34), "b": numbered(66, 100).repeat()}, {"a": 0.9, "b": 0.1}
    ).repeat(),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_repeated_mix_of_finite_sources_keeps_its_weights(name):
    assert shares(REPEATED[name]())["a"] == pytest.approx(0.9, abs=0.02)
    assert Counter(row["id"] < 100 for row in islice(REPEATED[name](), 1000))[True] == pytest.approx(900, abs=25)
    check(REPEATED[name](), 24, count=4, worlds=(3,))


def test_a_weighted_mix_within_a_repeated_one_keeps_its_weights():
    outer = plait.mix({"inner": small(), "c": numbered(100, 200)}).repeat()
    assert shares(outer) == pytest.approx({"c": 0.5, "inner/a": 0.45, "inner/b": 0.05}, abs=0.01)


@pytest.mark.parametrize("weights", [None, {"a": 34, "b": 66}])
def test_a_repeated_mix_in_proportion_gives_every_row_once_a_pass(weights):
    rows = plait.mix({"a": numbered(34), "b": numbered(66, 100)}, weights).shuffle().repeat()
    assert all(len({row["id"] for row in rows.head(300)[start : start + 100]}) == 100 for start in (0, 100, 200))


def equal_tokens(**pack):
    sources = {"short": documents([5] * 780), "books": documents([195] * 20, 1000)}
    return {name: rows.shuffle().repeat().pack(20, **pack) for name, rows in sources.items()}


@pytest.mark.parametrize("pack", [{}, {"method": "best_fit"}])
def test_packed_sources_without_weights_go_by_their_tokens(pack):
    assert shares(plait.mix(equal_tokens(**pack)), unit="tokens")["books"] == pytest.approx(0.5, abs=0.01)


def test_filtered_sources_without_weights_go_by_their_kept_rows():
    few = numbered(1000).filter(lambda row: row["id"] < 100).repeat()
    assert shares(plait.mix({"few": few, "all": numbered(100).repeat()}))["few"] == pytest.approx(0.5, abs=0.01)


def test_a_mix_without_weights_is_refused_if_its_sources_rows_are_unknown():
    with pytest.raises(plait.ConfigError, match=r"how many 'books' gives.*weights=\{'books': 20.0, 'short': 780.0\}"):
        shares(plait.mix(equal_tokens()), measure=False)


def test_the_share_of_tokens_is_told_apart_from_that_of_documents():
    sources = {"books": documents([205] * 20).repeat(), "web": documents([5] * 900, 100).repeat()}
    data = plait.mix(sources, {"books": 0.1, "web": 0.9}).pack(64)
    assert "books: 10% of the documents" in data.explain()
    loader = plait.Loader(data, 16)
    list(islice(loader, 100))
    books = loader.stats()["sources"]["books"]
    assert (books["served_share"], books["token_share"]) == pytest.approx((0.1, 0.82), abs=0.01)


def test_explain_says_that_a_finite_sources_share_ends_with_it():
    assert "a: 90% of the rows, for as long as it lasts" in small().explain()
    assert "a: 90% of the rows\n" in small().repeat().explain()


def test_a_second_shuffle_with_other_settings_is_refused():
    once = numbered(50).shuffle(window=10)
    assert once.shuffle().head(50) == once.shuffle(window=10).head(50) == once.head(50)
    for settings in {"window": 20}, {"unit": "file"}:
        with pytest.raises(plait.ConfigError, match=r"shuffle\(window=10\) already.*leave out the later"):
            plait.mix({"a": once, "b": numbered(9)}).shuffle(**settings)


def finite(weights, names="ab"):
    sources = {"a": numbered(34).shuffle(), "b": numbered(66, 100).shuffle(), "c": numbered(20, 200)}
    return plait.mix({name: sources[name] for name in names}, weights).repeat()


def half_repeated(weights):
    return plait.mix({"a": numbered(34).repeat(), "b": numbered(66, 100)}, weights).repeat()


def ids(loader, steps):
    return [batch["id"].tolist() for batch in islice(loader, steps)]


@pytest.mark.parametrize(
    ("before", "after", "share_of_a"),
    [
        (finite({"a": 1, "b": 1}), finite({"a": 34, "b": 66}), 0.34),
        (finite({"a": 1, "b": 1}), finite({"a": 1, "b": 0}), 1),
        (finite({"a": 1, "b": 1}), finite({"a": 1}, "a"), 1),
        (finite({"a": 1, "b": 1}), finite({"a": 1, "b": 1, "c": 2}, "abc"), 0.25),
        (half_repeated({"a": 1, "b": 0}), half_repeated({"a": 1, "b": 3}), 0.25),
        (half_repeated({"a": 1, "b": 1}), half_repeated({"a": 1, "b": 0}), 1),
    ],
)
def test_a_repeated_mix_takes_new_weights_and_keeps_its_past(before, after, share_of_a):
    first, second = plait.Loader(before, 8), plait.Loader(after, 8)
    past = ids(first, 50)
    second.load_state_dict(first.state_dict())
    assert sum(id < 100 for batch in ids(second, 100) for id in batch) / 800 == pytest.approx(share_of_a, abs=0.02)
    if "b" in second.stats()["sources"]:
        second.seek(0)
        assert ids(second, 50) == past


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (finite(None), finite({"a": 9, "b": 1})),
        (
            half_repeated({"a": 1, "b": 1}),
            plait.mix({"a": numbered(34).repeat(), "b": numbered(66, 100)}, {"a": 1, "b": 1}),
        ),
    ],
)
def test_a_change_of_what_is_repeated_is_refused(before, after):
    ids(first := plait.Loader(before, 8), 50)
    with pytest.raises(plait.StateError, match="repeat"):
        plait.Loader(after, 8).load_state_dict(first.state_dict())


def test_finite_filtered_sources_are_measured_for_their_weights():
    few, all_ = numbered(1000).filter(lambda row: row["id"] % 10 == 0), numbered(100, 1000).filter(bool)
    assert shares(plait.mix({"a": few, "b": all_}, until="first"), 10)["a"] == pytest.approx(0.5, abs=0.01)
