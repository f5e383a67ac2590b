import copy
import json
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import checker
import pyarrow.compute as pc
import pytest
import xxhash
from checker import column, cursors_of, documents, history_of, numbered, run, saved

import plait
from plait.loader.state import merge_states, read_state

SAMPLES = Path(__file__).parents[1] / "samples"
# Measured, the filters below would need no cursors.
check, loaders, resumed = (partial(each, measure=False) for each in (checker.check, checker.loaders, checker.resumed))


def sources(kind):
    """Sources whose rows say their source: id // 10,000 is 0, 1 or 2."""
    rows = {name: numbered(2000, 10_000 * at).shuffle().repeat() for at, name in enumerate("abc")}
    streaming = {"indexed": "", "streaming": "abc", "added": "c", "retired": "b"}[kind]
    return {name: each.filter(bool) if name in streaming else each for name, each in rows.items()}


def mixed(kind, options=(), **weights):
    return plait.mix({name: sources(kind)[name] for name in weights}, weights, **dict(options))


def after(dataset, count, world_size=2, batch_size=24, state=None, **options):
    """The batches of so many steps, and all ranks' states after them."""
    if state is None:
        ranks = loaders(dataset, batch_size, world_size, **options)
    else:
        ranks = resumed(state, dataset, batch_size, world_size, **options)
    return run(ranks, count), saved(ranks)


def lane_rows(batches, source, lane, lanes):
    rows = [batch["id"][len(batch["id"]) // lanes * lane :][: len(batch["id"]) // lanes] for batch in batches]
    return [row for part in rows for row in part if row // 10_000 == source]


@pytest.mark.slow
def test_a_state_saved_at_every_position_loads_in_a_fresh_process():
    source = "plait.Loader(plait.from_rows({'id': range(30)}).shuffle().filter(bool).shuffle_buffer(7), 2)"
    script = f"""
import json, sys, plait
for state in json.load(sys.stdin):
    loader = {source}
    loader.load_state_dict(state)
    print([row for batch in loader for row in batch["id"].tolist()])
"""
    loader = plait.Loader(numbered(30).shuffle().filter(bool).shuffle_buffer(7), 2, format="python")
    rows, states = [], [loader.state_dict()]
    for batch in loader:
        rows += batch["id"]
        states.append(loader.state_dict())
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(states), capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(rows[2 * step :]) for step in range(16)]


@pytest.mark.parametrize("kind", ["indexed", "streaming"])
def test_resumes_in_a_row_on_other_world_sizes_give_the_uninterrupted_stream(kind):
    dataset, state, served = mixed(kind, a=1, b=2), None, []
    for world_size, steps in (4, 3), (2, 0), (8, 2), (3, 4):
        batches, state = after(dataset, steps, world_size, state=state)
        served += batches
    assert served == after(dataset, 9, 1)[0]


@pytest.mark.parametrize("dataset", [numbered(30).shuffle(), numbered(30).shuffle().filter(bool)])
@pytest.mark.slow
def test_no_epoch_is_lost_or_replayed_around_its_end(dataset):
    assert len(check(dataset, 10, epochs=3, count=12)) == 9


def test_100_rows_resumed_at_90_give_10_and_then_100():
    first, second = (plait.Loader(numbered(100), 10) for _ in range(2))
    list(islice(first, 9))
    second.load_state_dict(first.state_dict())
    assert (column(second), column(second)) == (list(range(90, 100)), list(range(100)))


def test_a_finished_run_can_be_given_more_steps():
    dataset = mixed("streaming", a=1, b=1)
    batches, state = after(dataset, 9, steps=3)
    assert batches[:3] + after(dataset, 2, state=state, steps=5)[0] == after(dataset, 5)[0]


def test_states_are_small_and_an_indexed_one_is_whole_on_every_rank():
    _, states = after(mixed("indexed", a=1, b=2, c=3), 5, 8)
    assert all(state == states[0] for state in states)
    assert len(json.dumps(states[0])) < 2000

    packed = {name: documents([900] * 40).shuffle().repeat().filter(bool).pack(64) for name in "abc"}
    _, (state,) = after(plait.mix(packed, dict.fromkeys(packed, 1)), 5, 1)
    assert len(json.dumps(state)) < 100 * 12 * 3


def test_changing_a_state_does_not_change_the_loader():
    loader = plait.Loader(mixed("streaming", a=1, b=1), 4)
    loader.set_epoch(2)
    before = copy.deepcopy(loader.state_dict())

    def empty(value):
        if isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                empty(each)
            value.clear()

    empty(loader.state_dict())
    assert loader.state_dict() == before


def test_a_rank_needs_only_its_own_state_on_the_same_world_size():
    dataset = mixed("streaming", a=1, b=1)
    ranks = loaders(dataset, 24, 4)
    run(ranks, 3)
    again = loaders(dataset, 24, 4)
    for loader, state in zip(again, saved(ranks)[::-1], strict=True):
        loader.load_state_dict(state)
    merged = resumed(merge_states(saved(ranks)), dataset, 24, 3)
    assert run(again, 3) == run(merged, 3) == run(ranks, 3)


def forged(state, cursors=None, **changes):
    """With other cursors or another history, and the checksum that goes with them."""

    def text(value):
        return json.dumps(value, separators=(",", ":"))

    setup, cursors = text({**history_of(state), **changes}), cursors or cursors_of(state)
    position = text([state["step"], state["epoch"], state["epoch_start"], 0, cursors])
    checksum = xxhash.xxh3_64_hexdigest(position.encode(), xxhash.xxh3_64_intdigest(setup.encode()))
    return {**state, "setup": setup, "lanes": text([0, cursors, checksum])}


def test_a_state_is_flat_and_has_the_same_keys_whatever_has_happened():
    loader = plait.Loader(mixed("streaming", a=1, b=1), 4)
    loader.set_epoch(2)
    loader.skip(3)
    loader.set_weights({"a": 3, "b": 1})
    for state in plait.Loader(numbered(3), 1).state_dict(), loader.state_dict():
        assert json.loads(json.dumps(state)) == state
        assert list(state) == ["format", "step", "epoch", "epoch_start", "setup", "lanes"]
        assert list(map(type, state.values())) == [int, int, int, int, str, str]


def test_ranks_differ_in_one_value_however_their_weights_are_spelled():
    ranks = loaders(mixed("streaming", a=1, b=1), 24, 2)
    ranks[0].set_weights({"a": 3, "b": 0})
    ranks[1].set_weights({"b": 0.0, "a": 3.0})
    run(ranks, 2)
    first, second = saved(ranks)
    assert [key for key in first if first[key] != second[key]] == ["lanes"]


def test_a_list_that_lacks_ranks_holds_the_lanes_that_it_has():
    dataset = mixed("streaming", a=1, b=1)
    _, states = after(dataset, 3, 4, lanes=8)
    whole, merged = read_state(states).lanes, merge_states([states[0], states[2]])
    assert read_state(merged).lanes == {lane: whole[lane] for lane in (2, 3, 6, 7)}
    assert merge_states([merged, states[1], states[3]]) == merge_states(states)


@pytest.mark.parametrize("name", json.loads((SAMPLES / "loader-v1.json").read_text()))
def test_states_of_format_1_are_verified_and_mix_with_those_of_format_2(name):
    first, second = json.loads((SAMPLES / "loader-v1.json").read_text())[name]["states"]
    assert read_state([merge_states([first]), second]) == read_state([first, second])
    for edited in {"step": 4}, {"first_lane": 99}, {"setup": {**first["setup"], "seed": 8}}:
        with pytest.raises(plait.StateError, match="checksum"):
            read_state({**first, **edited})


def test_stored_states_of_format_2_say_what_those_of_format_1_do():
    """Both are from step 3 of the same run."""
    old = json.loads((SAMPLES / "training-v1.json").read_text())["plait.json"]
    assert read_state(json.loads((SAMPLES / "state-v2.json").read_text())) == read_state(old)


def test_a_name_in_the_pipeline_need_not_be_utf_8():
    check(numbered(9).rename_columns({"id": "é caf\udce9"}), 4)


def test_bad_states_are_refused_and_leave_the_loader_as_it_was():
    dataset = mixed("streaming", a=1, b=1)
    (_, states), (_, later) = after(dataset, 3, 4), after(dataset, 4, 4)
    whole = merge_states(states)
    history, cursors = history_of(whole), cursors_of(whole)
    moved = [[value + 1 for value in cursor] for cursor in cursors]
    assert forged(whole) == whole
    deep = []
    for _ in range(100_000):
        deep = [deep]
    bad = [
        ([whole, forged(whole, cursors=moved)], "lane 0 at different places"),
        ([later[0], *states[1:]], "different steps"),
        ([after(dataset, 3, 4, seed=1)[1][0], *states[1:]], "different runs"),
        ([], "empty"),
        (None, "not a state"),
        ({"model": 1}, "not a state"),
        (json.dumps(whole), "not a state"),
        ({**whole, "format": 3}, "upgrade"),
        ({**whole, "step": 4}, "checksum"),
        ({**whole, "step": "3"}, "damaged"),
        ({**whole, "lanes": forged(whole, cursors=moved)["lanes"][:-20] + whole["lanes"][-20:]}, "checksum"),
        ({**whole, "setup": json.dumps({**history, "batch_sizes": [[0, 48]]})}, "checksum"),
        ({**forged(whole, order=3, new=1), "newer": 1}, "order 3.*upgrade"),
        (forged(whole, order=2, new=1), "unknown field `new`"),
        (forged({**whole, "step": -1}), "damaged"),
        *((forged(whole, cursors=each), "damaged") for each in [[[1]], 2 * cursors, [[2**63] * len(cursors[0])]]),
        *((forged(whole, **each), "damaged") for each in [{"lanes": 0}, {"batch_sizes": []}, {"fields": "9.offset"}]),
        (forged(whole, chains=[{**each, "weights": [[0, "AAAA"]]} for each in history["chains"]]), "damaged"),
        *(({**whole, key: value}, "state") for key in whole for value in [deep, "[" * 100_000, None, 10**5000]),
        ([deep], "not a state"),
        ({**whole, "unknown": 1}, "unknown"),
        *(({key: value for key, value in whole.items() if key != lost}, "state") for lost in whole),
    ]
    (loader,) = loaders(dataset, 24, 1, prefetch=2)
    expected = after(dataset, len(bad))[0]
    for (state, message), batch in zip(bad, expected, strict=True):
        with pytest.raises(plait.StateError, match=message):
            loader.load_state_dict(state)
        assert next(iter(loader)) == batch


def test_whatever_else_changes_the_order_is_refused_with_both_values():
    def pipeline(rows=50, window=10, length=8, eos=True):
        texts = plait.from_rows({"text": ["abc"] * rows})
        return texts.shuffle(window=window).repeat().tokenize("bytes", eos=eos).pack(length)

    state = plait.Loader(pipeline(), 8, seed=1).state_dict()
    changes = [
        (pipeline(), {"seed": 2}, "seed=1.*seed=2"),
        (pipeline(), {"lanes": 2}, "lanes=8.*lanes=2"),
        (pipeline(), {"global_batch_size": 12}, "8 lanes.*12"),
        (pipeline(rows=51), {}, "50 rows.*51 rows"),
        (pipeline(window=11), {}, "window=10.*window=11"),
        (pipeline(length=9), {}, r"pack\(8\).*pack\(9\)"),
        (pipeline(eos=False), {}, "tokenize.*tokenize"),
        (pipeline().map(dict), {}, "then:.*now:.*map"),
        (plait.mix({"a": pipeline()}), {}, "shares no source"),
    ]
    for dataset, options, message in changes:
        with pytest.raises(plait.StateError, match=f"(?s){message}"):
            plait.Loader(dataset, **{"global_batch_size": 8, "seed": 1, **options}).load_state_dict(state)


def test_data_copied_elsewhere_resumes_and_edited_data_does_not(tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/a.jsonl").write_text("".join(f'{{"id": {row}}}\n' for row in range(100, 200)))
    batches, state = after(plait.read(tmp_path / "here").shuffle(), 2)
    copied = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert sorted(column(batches + after(plait.read(copied).shuffle(), 9, state=state)[0])) == list(range(100, 200))
    (copied / "a.jsonl").write_text((copied / "a.jsonl").read_text().replace("150", "999"))
    with pytest.raises(plait.StateError, match="has changed"):
        resumed(state, plait.read(copied).shuffle(), 24, 1)


@pytest.mark.parametrize("options", [{}, {"method": "random"}, {"per": "batch"}], ids=str)
@pytest.mark.parametrize("kind", ["indexed", "streaming", "added", "retired"])
@pytest.mark.slow
def test_sources_go_on_where_they_stopped_through_every_kind_of_change(kind, options):
    stages = [
        ({"a": 1, "b": 1}, 24, 2),
        ({"a": 3, "b": 1}, 24, 3),  # new weights
        ({"a": 1, "b": 1, "c": 2}, 24, 1),  # an added source
        ({"a": 1, "c": 1}, 48, 4),  # a retired one, and another batch size
        ({"a": 1, "b": 5, "c": 0}, 8, 2),  # it comes back
    ]
    served, state = [], None
    for weights, batch_size, world_size in stages:
        dataset = mixed(kind, options, **weights)
        if state and not options:
            check(dataset, batch_size, state=state, count=2, worlds=(3,))
        batches, state = after(dataset, 5, world_size, batch_size, state, **({} if state else {"lanes": 4}))
        counts = Counter("abc"[row // 10_000] for row in column(batches))
        for name in "abc":
            due = weights.get(name, 0) / sum(weights.values()) * 5 * batch_size
            assert abs(counts[name] - due) <= (0 if not due else 100 if options else 3)
        served += batches

    for at, name in enumerate("abc"):
        alone = after(mixed(kind, options, **{name: 1}), 30, 1, lanes=4)[0]
        for lane in range(4):
            rows = lane_rows(served, at, lane, 4)
            assert rows == lane_rows(alone, at, lane, 4)[: len(rows)]

    (loader,) = resumed(state, dataset, 8, 1)
    for step in 17, 3, 12, 24:
        loader.seek(step)
        assert next(iter(loader)) == served[step]
    loader.seek(2)
    assert after(dataset, 23, 2, 8, loader.state_dict())[0] == served[2:]


@pytest.mark.parametrize("kind", ["indexed", "streaming"])
def test_a_seek_to_a_retired_source_s_rows_says_how_to_get_them(kind):
    (loader,) = resumed(after(mixed(kind, a=1, b=1), 3)[1], mixed(kind, a=1), 24, 1)
    with pytest.raises(plait.StateError, match=r"'b'.*weight of 0"):
        loader.seek(1)
        next(iter(loader))


def test_a_retired_source_s_data_under_a_new_name_is_refused():
    rows = sources("indexed")
    with pytest.raises(plait.StateError, match=r'"new".*retired source "b"'):
        resumed(after(mixed("indexed", a=1, b=1), 3)[1], plait.mix({"a": rows["a"], "new": rows["b"]}), 24, 1)


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: rows.filter(bool)])
@pytest.mark.parametrize("per", ["row", "batch"])
@pytest.mark.slow
def test_a_finite_mix_still_gives_each_row_once_after_a_change(wrap, per):
    wrap = wrap if per == "row" else (lambda rows: rows)
    rows = {
        name: wrap(numbered(size, 100 * at).shuffle())
        for at, (name, size) in enumerate([("a", 9), ("b", 70), ("c", 30)])
    }
    before, state = after(plait.mix({"a": rows["a"], "b": rows["b"]}, {"a": 1, "b": 1}, per=per), 4, batch_size=8)
    changed = plait.mix(rows, {"a": 1, "b": 1, "c": 9}, per=per)
    rest = check(changed, 16, state=state, count=20, worlds=(3,))
    assert sorted(column(before + rest)) == [*range(9), *range(100, 170), *range(200, 230)]


def test_weights_of_an_inner_mix_can_change():
    def nested(**weights):
        return plait.mix({"inner": mixed("indexed", **weights), "c": sources("indexed")["c"]}, {"inner": 1, "c": 1})

    before, state = after(nested(a=1, b=1), 4)
    rest = column(check(nested(a=0, b=1), 24, state=state))
    assert {row // 10_000 for row in rest} == {1, 2}
    assert len({*column(before), *rest}) == 12 * 24


def test_new_weights_for_a_finite_inner_mix_are_refused_with_advice_that_works():
    a, b, c = (numbered(200, 10_000 * at) for at in range(3))

    def nested(weight):
        return plait.mix({"inner": plait.mix({"a": a, "b": b}, {"a": 1, "b": weight}), "c": c})

    def flat(weight):
        return plait.mix({"a": a, "b": b, "c": c}, {"a": 1, "b": weight, "c": 2})

    with pytest.raises(plait.StateError, match="put all the sources in one"):
        resumed(after(nested(1), 2, 1)[1], nested(2), 24, 1)
    before, state = after(flat(1), 2, 1)
    assert sorted(column(before + list(resumed(state, flat(2), 24, 1)[0]))) == [row["id"] for row in (*a, *b, *c)]


def test_new_weights_are_refused_when_packing_follows_the_mix():
    def packed(weight):
        rows = {"a": documents([5] * 9).repeat(), "b": documents([3] * 9, 100).repeat()}
        return plait.mix(rows, {"a": 1, "b": weight}).pack(4)

    with pytest.raises(plait.StateError, match="pack first"):
        resumed(after(packed(1), 2)[1], packed(2), 24, 1)


@pytest.mark.parametrize("per", ["row", "batch"])
def test_a_source_added_to_a_random_mix_leaves_the_past_as_it_was(per):
    options = {"method": "random", "per": per}
    before, state = after(mixed("indexed", options, b=1, c=1), 30)
    (loader,) = resumed(state, mixed("indexed", options, a=1, b=1, c=1), 24, 1)
    assert len(set(column([*before, *islice(loader, 20)]))) == 50 * 24
    loader.seek(0)
    assert list(islice(loader, 30)) == before


def test_a_streaming_source_added_before_a_buffer_loses_no_row():
    rows = {name: numbered(99, 100 * at).repeat() for at, name in enumerate("abc")}
    rows["c"] = rows["c"].filter(bool)
    before, state = after(plait.mix({"a": rows["a"], "b": rows["b"]}).shuffle_buffer(8), 2, batch_size=2, lanes=1)
    served = sorted(column(before + after(plait.mix(rows).shuffle_buffer(8), 14, batch_size=2, state=state)[0]))
    counts = Counter(row // 100 for row in served)
    assert served == [100 * source + row for source in range(3) for row in range(counts[source])]
    with pytest.raises(plait.StateError, match="weight of 0"):
        resumed(state, plait.mix({"a": rows["a"]}).shuffle_buffer(8), 2, 1)


def test_a_change_at_an_epoch_s_edge_leaves_the_epoch_before_as_it_was():
    first = plait.Loader(numbered(10), 4, last="drop", format="python")
    served = list(first)
    second = plait.Loader(numbered(10), 2, last="drop", format="python")
    second.load_state_dict(first.state_dict())
    served += second
    second.seek(0)
    assert [*second, *second] == served
    schedule = plait.Schedule({0: {"a": 1, "b": 0}, 4: {"a": 1, "b": 1}})
    check(plait.mix({"a": numbered(4), "b": numbered(6, 100)}, schedule), 2, epochs=3, count=11, worlds=())


def test_a_change_deep_in_a_filter_s_set_of_values_is_refused():
    def loader(middle):
        return plait.Loader(numbered(9).filter(pc.field("id").isin([*range(50), middle, *range(51, 99)])), 2)

    loader(50).load_state_dict(loader(50).state_dict())
    with pytest.raises(plait.StateError, match="operations"):
        loader(500).load_state_dict(loader(50).state_dict())


def test_seek_crosses_a_million_epochs_at_once():
    far, near = (plait.Loader(numbered(10).shuffle(), 4, format="python") for _ in range(2))
    far.seek(3 * 10**6 + 1)
    near.set_epoch(10**6)
    assert (far.epoch, list(far)) == (10**6, list(near)[1:])
