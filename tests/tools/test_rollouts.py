import dataclasses
import importlib
import json
import os
import subprocess
import sys
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from checker import check, column
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import RolloutStore

SAMPLE = Path(__file__).parents[1] / "samples" / "rollouts-v1.plait"


@dataclasses.dataclass(slots=True)
class Element:
    query: object
    response: object
    logprobs: object
    reward: float


def store_of(rows, *arguments, **options):
    store = RolloutStore(*arguments, **options)
    store.push(rows)
    return store


def numbered(n):
    return [{"id": i, "response": np.arange(i % 3 + 1, dtype=np.int32)} for i in range(n)]


def ids(store):
    return [rollout["id"] for rollout in store]


def described(value):
    """Type, dtype, shape and content, in a form that compares with ==."""
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    if hasattr(value, "dtype"):
        return type(value), str(value.dtype), tuple(value.shape), repr(value.tolist())
    return type(value), repr(value)


def test_a_new_store_is_empty_and_can_be_saved(tmp_path):
    RolloutStore().save(tmp_path / "new" / "store")
    store = RolloutStore.load(tmp_path / "new" / "store")
    assert (len(store), list(store), store.capacity) == (0, [], None)
    assert list(plait.Loader(store.dataset(), 4)) == []
    with pytest.raises(IndexError):
        store[0]


@pytest.mark.parametrize("library", ["numpy", "torch", "ml_dtypes"])
@pytest.mark.slow
def test_values_keep_their_type_dtype_and_shape_through_push_index_save_and_load(library, tmp_path):
    module = importlib.import_module(library)
    rollout = {"plain": [1, 2.0, True, None, "é", b"\xff", 2**64 - 1, float("nan"), (1, [2]), {"a": {}}]}
    if library == "torch":
        grid = module.linspace(0, 100, 6).reshape(2, 3)
        arrays = [grid.to(getattr(module, name)) for name in ("bfloat16", "half", "int64", "uint8", "bool")]
    else:
        dtypes = [module.bfloat16] if library == "ml_dtypes" else ["f2", "f8", "i1", "u8", "?"]
        arrays = [np.linspace(0, 100, 6).reshape(2, 3).astype(dtype) for dtype in dtypes]
    rollout["arrays"] = [(each, each.T, each[:, 1], each[:0], each[0, 1], each[0, 1, ...]) for each in arrays]
    store = store_of([rollout])
    store.save(tmp_path / "store")
    assert described(store[0]) == described(RolloutStore.load(tmp_path / "store")[-1]) == described(rollout)


def test_the_store_shares_no_memory_or_graph_with_the_caller():
    rollout = {"array": np.zeros(2), "tensor": torch.zeros(2, requires_grad=True) * 2, "list": [[0]]}
    store = store_of([rollout])
    for each in (rollout, store[0]):
        each["array"] += 1
        each["tensor"] += 1
        each["list"][0].append(1)
    assert described(store[0]) == described({"array": np.zeros(2), "tensor": torch.zeros(2), "list": [[0]]})


def test_past_the_capacity_the_oldest_go_first():
    store = RolloutStore(3)
    assert [store.push(numbered(7)[start:stop]) for start, stop in ((0, 2), (2, 7))] == [0, 4]
    assert ids(store) == [4, 5, 6]


@given(st.lists(st.lists(st.integers(0, 4), max_size=4), max_size=8), st.integers(1, 8))
def test_eviction_takes_the_oldest_rollouts_whole_group(pushes, capacity):
    store, held = RolloutStore(capacity, group="prompt"), []
    for number, prompts in enumerate(pushes):
        rows = [{"id": [number, at], "prompt": prompt} for at, prompt in enumerate(prompts)]
        if any(size > capacity for size in Counter(row["prompt"] for row in held + rows).values()):
            with pytest.raises(plait.ConfigError, match="same 'prompt'"):
                store.push(rows)
        else:
            store.push(rows)
            held += rows
            while len(held) > capacity:
                held = [row for row in held if row["prompt"] != held[0]["prompt"]]
        assert list(store) == held


def test_a_group_is_known_by_value_and_survives_a_restart(tmp_path):
    prompts = [[1, 2], [3], np.array([1, 2], np.int16)]
    store_of([{"id": i, "query": each} for i, each in enumerate(prompts)], 3, group="query").save(tmp_path / "s")
    store = RolloutStore.load(tmp_path / "s")
    assert store.push([{"id": 3, "query": [4]}]) == 2
    assert ids(store) == [1, 3]


def test_stale_and_filtered_groups_go_whole():
    versions, rewards = [1, 2, 2, 2, np.int64(2), 3], [0, 1, 1, 1, 0, 1]
    rows = [{"id": i, "prompt": i // 2, "version": versions[i], "reward": rewards[i]} for i in range(6)]
    store = store_of(rows, group="prompt")
    assert store.drop_older_than(-1) == 0
    assert (store.drop_older_than(2), ids(store)) == (2, [2, 3, 4, 5])
    assert (store.filter(lambda group: len({each["reward"] for each in group}) > 1), ids(store)) == (
        2,
        [4, 5],
    )

    store = store_of(rows)
    assert (store.drop_older_than(1, field="reward"), ids(store)) == (2, [1, 2, 3, 5])


def test_each_group_that_is_dropped_or_evicted_is_reported_whole():
    rows, gone = [{"id": i, "prompt": i % 4, "version": i} for i in range(8)], []
    store = store_of(rows, 8, group="prompt")
    assert store.drop_older_than(2, on_drop=gone.append) == 4
    assert store.filter(lambda group: group[0]["prompt"] == 2, on_drop=gone.append) == 2
    assert store.push([{"prompt": 9}] * 7, on_drop=gone.append) == 2
    assert gone == [rows[prompt::4] for prompt in (0, 1, 3, 2)]
    with pytest.raises(plait.ConfigError, match="on_drop"):
        store.filter(lambda group: False, on_drop=gone)
    assert len(store) == 7


def test_an_on_drop_that_fails_for_one_group_still_hears_of_the_others():
    pool = plait.PromptPool(plait.from_rows({"text": list("abcd")}))
    store = store_of([{"ticket": row["_ticket"], "version": 0} for row in pool.take(3)], group="ticket")
    pool.done([0])
    with pytest.raises(plait.ConfigError, match="Ticket 0 is done already"):
        store.drop_older_than(1, on_drop=lambda group: pool.requeue([group[0]["ticket"]]))
    assert [row["_ticket"] for row in pool.take(3)] == [1, 2, 3] and not len(store)


@given(st.lists(st.lists(st.integers(0, 5), max_size=5) | st.integers(1, 4), max_size=12))
def test_pop_takes_the_oldest_groups_whole_or_nothing(calls):
    store, held = RolloutStore(group="prompt"), []
    for number, call in enumerate(calls):
        if isinstance(call, list):
            store.push(rows := [{"id": [number, at], "prompt": prompt} for at, prompt in enumerate(call)])
            held += rows
        elif len(oldest := list(dict.fromkeys(row["prompt"] for row in held))[:call]) < call:
            assert store.pop(call) is None
        else:
            taken = store.pop(call)
            assert list(taken) == [row for row in held if row["prompt"] in oldest]
            assert taken.pop(call + 1) is None and len(taken.pop(call)) and not len(taken)
            held = [row for row in held if row["prompt"] not in oldest]
        assert list(store) == held


def saved_apart(folder, *prompts):
    for number, each in enumerate(prompts):
        rows = [{"prompt": prompt, "id": np.array([number, at], np.int8)} for at, prompt in enumerate(each)]
        store_of(rows, 3, group="prompt").save(folder / str(number))
    return [folder / str(number) for number in range(len(prompts))]


def test_several_files_load_as_one_store_with_room_for_all(tmp_path):
    store = RolloutStore.load(iter(saved_apart(tmp_path, "aba", "", "ccd")))
    assert ([row["prompt"] for row in store], store.capacity) == (list("abaccd"), 9)
    assert [row["prompt"] for row in store.pop(1)] == ["a", "a"]
    assert len(RolloutStore.load([SAMPLE, *saved_apart(tmp_path, "xy")])) == 5


def test_a_group_id_in_two_files_is_refused_until_its_meaning_is_given(tmp_path):
    paths = saved_apart(tmp_path, [7, 7, 8], [7])
    with pytest.raises(plait.ConfigError, match=r"0 and .*1 both have .*'prompt' is 7.*join.*rename"):
        RolloutStore.load(paths)
    assert [row["prompt"] for row in RolloutStore.load(paths, shared_ids="join").pop(1)] == [7, 7, 7]

    RolloutStore.load(paths, shared_ids="rename").save(tmp_path / "all")
    store = RolloutStore.load(tmp_path / "all")
    assert described(store[-1]) == described({"prompt": "1/7", "id": np.array([1, 0], np.int8)})
    assert [[row["prompt"] for row in store.pop(1)] for _ in range(3)] == [["0/7", "0/7"], ["0/8"], ["1/7"]]


def test_files_that_do_not_go_together_are_refused(tmp_path):
    (first,) = saved_apart(tmp_path, "a")
    store_of(numbered(2)).save(tmp_path / "plain")
    for paths, message in ([], "empty"), ([first, str(first)], "2 times"), ([first, tmp_path / "plain"], "group=None"):
        with pytest.raises(plait.ConfigError, match=message):
            RolloutStore.load(paths)
    with pytest.raises(plait.StateError, match="missing"):
        RolloutStore.load([first, tmp_path / "missing"])


def test_a_drop_that_fails_changes_nothing():
    store = store_of([{"id": 0, "version": 0}, {"id": 1, "versoin": 0}])
    with pytest.raises(plait.DataError, match=r"no 'version'.*'versoin'"):
        store.drop_older_than(1)
    assert ids(store) == [0, 1]


def test_a_dataset_is_a_snapshot():
    store = store_of(numbered(3))
    data = store.dataset()
    store.clear()
    store.push(numbered(1))
    assert ([row["id"] for row in data], len(store)) == ([0, 1, 2], 1)


def test_a_dataset_gives_the_same_batches_on_any_world_size_and_after_a_resume():
    assert sorted(column(check(store_of(numbered(50)).dataset().shuffle(), 24))) == list(range(50))


def test_ppo_batches_pad_queries_on_the_left_and_the_rest_on_the_right():
    logprobs = torch.tensor([-0.1, -3e30], dtype=torch.bfloat16)
    store = store_of(
        [
            Element(torch.tensor([1]), torch.tensor([2, 3]), logprobs, 1.0),
            Element(torch.tensor([4, 5]), torch.tensor([6]), logprobs[:1], 0.5),
        ]
    )
    [batch] = plait.Loader(store.dataset(), 2, format="torch", collate=plait.Pad(9, side={"query": "left"}))
    assert {name: each.tolist() for name, each in batch.items()} == {
        "query": [[9, 1], [4, 5]],
        "query_mask": [[0, 1], [1, 1]],
        "response": [[2, 3], [6, 9]],
        "response_mask": [[1, 1], [1, 0]],
        "logprobs": [logprobs.tolist(), [logprobs[0].item(), 0]],
        "reward": [1.0, 0.5],
    }
    assert batch["logprobs"].dtype == torch.float32


def test_a_dataset_keeps_dtypes_where_rollouts_agree_and_values_where_they_do_not():
    first = {
        "half": np.ones(1, "f2"),
        "grid": np.ones((2, 1), "i1"),
        "mixed": np.ones(1, "i1"),
        "n": np.float32(1),
    }
    second = {
        "half": np.ones(0, "f2"),
        "grid": np.ones((1, 2), "i1"),
        "mixed": [0.5],
        "n": 0.1,
        "new": {"a": "b"},
    }
    [table] = plait.Loader(store_of([first, second]).dataset(), 2, format="arrow")
    assert table.to_pylist() == [
        {"half": [1], "grid": [[1], [1]], "mixed": [1], "n": 1, "new": None},
        {"half": [], "grid": [[1, 1]], "mixed": [0.5], "n": 0.1, "new": {"a": "b"}},
    ]
    assert table["half"].type.value_type == "float16"
    assert table["grid"].type.value_type.value_type == "int8"


@pytest.mark.parametrize("values", [(1, "a"), ([1], 1), (np.ones(2), np.ones((2, 2))), (2**53 + 1, 0.5)])
def test_a_field_that_fits_no_column_is_named(values):
    with pytest.raises(plait.DataError, match="'answer'"):
        store_of([{"answer": value} for value in values]).dataset()


@pytest.mark.slow
def test_after_twelve_are_made_and_four_trained_on_a_restart_trains_on_the_other_eight(tmp_path):
    store = store_of(numbered(12))
    with plait.Loader(store.dataset().shuffle(), 4, seed=1) as loader:
        trained = next(iter(loader))["id"].tolist()
        (tmp_path / "loader.json").write_text(json.dumps(loader.state_dict()))
    store.save(tmp_path / "store")
    restart = """
import json, plait
loader = plait.Loader(plait.RolloutStore.load("store").dataset().shuffle(), 4, seed=1)
loader.load_state_dict(json.load(open("loader.json")))
print([int(each) for batch in loader for each in batch["id"]])
"""
    rest = json.loads(subprocess.check_output([sys.executable, "-c", restart], cwd=tmp_path))
    assert len(rest) == 8 and sorted(trained + rest) == list(range(12))


def test_a_loaders_state_is_refused_on_other_rollouts():
    state = plait.Loader(store_of(numbered(4)).dataset(), 2).state_dict()
    with pytest.raises(plait.StateError):
        plait.Loader(store_of(numbered(5)[1:]).dataset(), 2).load_state_dict(state)


def test_threads_may_push_while_another_drops_pops_and_clears():
    store, taken = RolloutStore(group="prompt"), []

    def generate(worker):
        for turn in range(200):
            store.push([{"prompt": f"{worker}/{turn}", "version": 1}] * 3)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            workers = [pool.submit(generate, worker) for worker in range(4)]
            while not all(worker.done() for worker in workers):
                store.drop_older_than(1)
                taken += [store.pop(2) or [], store.clear()]
    finally:
        sys.setswitchinterval(interval)
    sizes = [size for each in [*taken, store] for size in Counter(row["prompt"] for row in each).values()]
    assert sizes == [3] * 800


def test_an_export_is_json_that_plait_reads_too(tmp_path):
    store = store_of([{"ids": np.eye(2, dtype=int), "reward": np.float16(0.5), "text": "é\n", "raw": b"a"}] * 2)
    expected = [{"ids": [[1, 0], [0, 1]], "reward": 0.5, "text": "é\n", "raw": "YQ=="}] * 2
    store.export(tmp_path / "rollouts.json")
    store.export(tmp_path / "rollouts.jsonl")
    assert json.loads((tmp_path / "rollouts.json").read_bytes()) == expected
    [table] = plait.Loader(plait.read(tmp_path / "rollouts.jsonl"), 2, format="arrow")
    assert table.to_pylist() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_save_that_fails_midway_leaves_the_last_one_whole(tmp_path):
    import resource

    store = store_of(numbered(2))
    store.save(tmp_path / "store")
    store.push([{"id": 2, "response": np.zeros(2**21)}])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            store.save(tmp_path / "store")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ids(RolloutStore.load(tmp_path / "store")) == [0, 1]
    assert os.listdir(tmp_path) == ["store"]


def test_a_file_cut_or_changed_at_any_byte_is_refused(tmp_path):
    store_of(numbered(2), 5).save(path := tmp_path / "store")
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(plait.StateError, match="store"):
                RolloutStore.load(path)


def test_a_later_format_or_a_missing_file_is_refused_as_such(tmp_path):
    (tmp_path / "later").write_bytes(SAMPLE.read_bytes().replace(b"version 1", b"version 2", 1))
    with pytest.raises(plait.StateError, match="format version 2"):
        RolloutStore.load(tmp_path / "later")
    with pytest.raises(plait.StateError, match="No such file"):
        RolloutStore.load(tmp_path / "missing")


def test_a_store_saved_in_format_one_still_loads():
    store = RolloutStore.load(SAMPLE)
    assert [row["logprobs"] for row in store.dataset()] == [pytest.approx([-0.5, -1.25], abs=0)] * 3
    assert described(store[2]) == described(
        {
            "prompt": "b",
            "version": 2,
            "response": np.array([[5, 6, 7]], np.int32),
            "logprobs": torch.tensor([-0.5, -1.25], dtype=torch.bfloat16),
            "reward": np.float32(0.25),
            "info": {"span": (0, 2), "raw": b"\xff", "note": None},
        }
    )
    assert (store.capacity, store.push([{"prompt": "c"}])) == (3, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("text", r"rows\[1\] is a str"),
        ({"prompt": 1, "info": {"tools": [1, {2}]}}, r"rows\[1\]\['info'\]\['tools'\]\[1\] is a set"),
        ({"prompt": 1, 2: 3}, "keys that are not strings"),
        ({"prompt": 1, "words": np.array([object()])}, "dtype object"),
        ({"prompt": 2**64}, "cannot be stored"),
        ({"prompt": "\ud800"}, "cannot be stored"),
        ({"promt": 1}, r"rows\[1\] has no 'prompt'"),
    ],
)
def test_a_bad_rollout_is_named_and_nothing_of_its_push_is_kept(row, message):
    store = RolloutStore(group="prompt")
    with pytest.raises(plait.DataError, match=message):
        store.push([{"prompt": 0}, row])
    assert len(store) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: RolloutStore(0),
        lambda: RolloutStore(2.5),
        lambda: RolloutStore(group=3),
        lambda: RolloutStore().push({"id": [1, 2]}),
        lambda: RolloutStore().push(Element(1, 2, 3, 4)),
        lambda: RolloutStore().drop_older_than("3"),
        lambda: RolloutStore().pop(0),
        lambda: RolloutStore.load(SAMPLE, shared_ids="merge"),
        lambda: RolloutStore().save("memory://store"),
    ],
)
def test_wrong_arguments_are_refused_at_once(call):
    with pytest.raises(plait.ConfigError):
        call()


def test_a_slice_gives_a_list_of_rollouts():
    store = RolloutStore()
    store.push({"n": n} for n in range(5))
    assert store[-2:] == [{"n": 3}, {"n": 4}]


def test_slips_are_refused_and_change_nothing(tmp_path):
    store = RolloutStore()
    with pytest.raises(plait.DataError, match=r"rows\[1\] has no fields"):
        store.push([{"n": 0}, {}])
    with pytest.raises(plait.ConfigError, match="a list of rollouts"):
        store.push(namedtuple("Pair", "chosen rejected")({"n": 0}, {"n": 1}))
    with pytest.raises(plait.ConfigError, match="takes a function"):
        store.filter("reward")
    with pytest.raises(plait.ConfigError, match="is a folder"):
        store.save(tmp_path)
    assert len(store) == 0
