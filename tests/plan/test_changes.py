"""Random pipelines and random changes: each change is refused at once, or else the run goes on to its end."""

from functools import cache

import pytest
from checker import documents, loaders, resumed, run, saved
from hypothesis import given, settings
from hypothesis import strategies as st

import plait

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This run began on little data")]

NAMES, DOCUMENTS, EPOCHS = "abc", 40, 3


@cache
def source(name):
    number = NAMES.index(name)
    return documents([(row * 7 + number) % 11 + 20 * (row % 17 == 0) for row in range(DOCUMENTS)], number * DOCUMENTS)


def kept(row):
    return len(row["input_ids"]) % 4


def doubled_by_chance(row, rng):
    return {**row, "input_ids": list(row["input_ids"]) * int(rng.integers(1, 3))}


OPS = {
    "shuffle": lambda rows, length: rows.shuffle(),
    "index": lambda rows, length: rows.index(),
    "filter": lambda rows, length: rows.filter(kept),
    "chance": lambda rows, length: rows.map(doubled_by_chance, with_rng=True),
    "repeat": lambda rows, length: rows.repeat(),
    "twice": lambda rows, length: rows.repeat(2),
    "buffer": lambda rows, length: rows.shuffle_buffer(12),
    "concat": lambda rows, length: rows.pack(length, pad_id=0, labels="next"),
    "best fit": lambda rows, length: rows.pack(length, method="best_fit"),
    "group": lambda rows, length: rows.group_by_length(batches=3),
}


def some(*choices):
    """For each tuple of ops, one of them or none."""
    picks = (st.sampled_from([*names, None]) for names in choices)
    return st.tuples(*picks).map(lambda picked: list(filter(None, picked)))


REPEAT, PACK = ("repeat", "repeat", "twice"), ("concat", "best fit")
SOURCE_OPS = some(("shuffle", "shuffle"), ("filter", "index"), ("chance", None, None), REPEAT, ("buffer", None), PACK)
LAST_OPS = some(("filter", None, None), ("repeat", None), (*PACK, None, None), ("buffer", "buffer", "group"))
WEIGHTS = st.lists(st.sampled_from([0, 1, 3]), min_size=3, max_size=3).map(
    lambda each: dict(zip(NAMES, each, strict=True))
)
ROWS = st.lists(st.integers(0, DOCUMENTS - 1), max_size=6) | st.sampled_from([range(10), range(20), range(9, 38)])
CHANGES = st.one_of(
    st.tuples(st.just("skip"), st.sampled_from([1, 4, 30])),
    st.tuples(st.just("set_weights"), WEIGHTS),
    st.tuples(st.just("names"), st.sampled_from(["a", "ab", "ac", "bc", "abc"])),
    st.tuples(st.just("excluded"), st.tuples(st.sampled_from(NAMES), ROWS)),
    st.tuples(st.just("length"), st.sampled_from([5, 9, 15])),
    st.tuples(st.just("size"), st.sampled_from([4, 8])),
)


class Recipe(dict):
    def dataset(self):
        def applied(rows, names):
            for name in names:
                rows = OPS[name](rows, plait.Schedule(self["lengths"]))
            return rows

        sources = {
            name: applied(source(name).exclude(rows={"from_rows": self["excluded"].get(name, ())}), self["ops"])
            for name in self["names"]
        }
        if self["by"] is None:
            return applied(sources["a"], self["last"])
        return applied(plait.mix(sources, dict(zip(sources, [2, 1, 1], strict=False)), by=self["by"]), self["last"])

    def changed(self, kind, value, step):
        if kind == "excluded":
            name, rows = value
            return Recipe(self, excluded={**self["excluded"], name: {*self["excluded"].get(name, ()), *rows}})
        if kind == "length":
            earlier = {at: length for at, length in self["lengths"].items() if at < step}
            return Recipe(self, lengths=earlier | {step: value})
        return Recipe(self, **{kind: value}) if self["by"] or kind != "names" else self


@settings(max_examples=60)
@given(
    ops=SOURCE_OPS,
    by=st.sampled_from([None, "rows", "rows", "tokens"]),
    last=LAST_OPS,
    options=st.fixed_dictionaries({"lanes": st.sampled_from([None, 4]), "measure": st.booleans()}),
    script=st.lists(st.tuples(st.integers(0, 4), CHANGES, st.integers(0, 2)), min_size=1, max_size=5),
)
def test_every_accepted_change_runs_to_the_end_from_any_ranks_state(ops, by, last, options, script):
    recipe = Recipe(ops=ops, by=by, last=last, names="ab", excluded={}, lengths={0: 5}, size=4)
    try:
        ranks = loaders(recipe.dataset(), 4, 2, **options)
    except plait.ConfigError:
        return
    for steps, (kind, value), rank in script:
        run(ranks, steps, EPOCHS)
        states = saved(ranks)
        try:
            if kind in ("skip", "set_weights"):
                for loader in ranks:
                    getattr(loader, kind)(value if kind == "skip" else {name: value[name] for name in recipe["names"]})
            else:
                changed = recipe.changed(kind, value, ranks[0].step)
                ranks, recipe = resumed(states, changed.dataset(), changed["size"], 1 + rank, **options), changed
        except (plait.ConfigError, plait.StateError):
            assert kind != "skip"
    states = saved(ranks)
    whole = resumed(states, recipe.dataset(), recipe["size"], 1, **options)
    expected = run(ranks, 25, EPOCHS)
    assert run(whole, 25, EPOCHS) == expected
    try:
        from_one = resumed(states[-1], recipe.dataset(), recipe["size"], 3, **options)
    except plait.StateError as error:  # it needs a retired source, whose lengths or whose end decided the order
        assert "Put it back with a weight of 0" in str(error)
        assert by == "tokens" or "repeat" not in ops
    else:
        assert run(from_one, 25, EPOCHS) == expected
