import gc
import logging
import os
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from checker import check, column, documents, loaders, numbered

import plait

TABLE = pa.table(
    {
        "number": pa.array([1, 2, 3], pa.int16()),
        "flag": [True, False, True],
        "text": ["a", "", "ü" * 20],
        "input_ids": pa.array([[1, 2], [], [3]], pa.list_(pa.int32())),
        "pair": pa.array([[0.5, 1], [2, 3], [4, 5]], pa.list_(pa.float32(), 2)),
        "gap": [1, 2**60, None],
        "nested": [{"tags": ["x"]}, None, {"tags": []}],
    }
)


def plait_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("plait")}


def test_numpy_batches_have_arrays_lists_of_arrays_and_lists_of_strings():
    first, second = plait.Loader(plait.from_rows(TABLE), 2)
    assert list(first) == TABLE.column_names
    assert (first["number"].dtype, first["flag"].tolist(), first["text"]) == (np.int16, [True, False], ["a", ""])
    assert [(ids.dtype, ids.tolist()) for ids in first["input_ids"]] == [(np.int32, [1, 2]), (np.int32, [])]
    assert (first["pair"].shape, first["pair"].dtype) == ((2, 2), np.float32)
    assert (first["gap"].tolist(), second["gap"]) == ([1, 2**60], [None])
    assert first["nested"] == [{"tags": ["x"]}, None]


def test_python_and_arrow_batches_hold_the_table_s_values():
    dataset = plait.from_rows(TABLE)
    assert list(plait.Loader(dataset, 3, format="python")) == [TABLE.to_pydict()]
    assert pa.concat_tables(plait.Loader(dataset, 2, format="arrow")) == TABLE


@pytest.mark.slow
def test_torch_batches_have_token_ids_as_int64():
    import torch

    (batch,) = plait.Loader(plait.from_rows(TABLE), 3, format="torch")
    assert (batch["number"].dtype, batch["input_ids"][0].dtype) == (torch.int16, torch.int64)
    (batch,) = plait.Loader(plait.from_rows(TABLE).tokenize("bytes").pack(20, boundaries=True), 2, format="torch")
    assert [(values.dtype, values.shape) for values in batch.values()] == [(torch.int64, (2, 20))] * 3


def test_writing_into_a_batch_changes_no_other():
    for batch in plait.Loader(documents([2]).repeat(), 1, steps=20):
        assert (batch["id"].tolist(), batch["input_ids"][0].tolist()) == ([0], [1000, 1001])
        batch["id"][:] = batch["input_ids"][0][:] = -1


def test_batches_outlive_their_loader_and_files(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"ids": [{number}]}}\n' for number in range(5000)))
    batches = list(plait.Loader(plait.read(tmp_path), 100))
    (tmp_path / "a.jsonl").unlink()
    gc.collect()
    assert np.concatenate(column(batches, "ids")).tolist() == list(range(5000))


def test_collate_runs_last_off_the_training_thread_and_may_return_anything():
    def collate(batch):
        return None if batch["id"][0] else threading.current_thread()

    first, second = plait.Loader(numbered(4), 2, collate=collate)
    assert (first is threading.current_thread(), second) == (False, None)
    with pytest.raises(plait.PlaitError, match=r"collate .* at step 0: StopIteration"):
        list(plait.Loader(numbered(4), 2, collate=lambda batch: next(iter(()))))


def test_a_newcomer_s_slips_are_told_what_to_write():
    data = numbered(4)
    with pytest.raises(plait.ConfigError, match=r"collate=plait\.Pad\(pad_id\)"):
        plait.Loader(data, 2, collate=plait.Pad)
    with pytest.raises(plait.ConfigError, match=r'such as \{"web": web, "code": code\}, not list\.$'):
        plait.mix([data, data])
    with pytest.raises(plait.StateError, match="read it with json first"):
        plait.Loader(data, 2).load_state_dict("state.json")


@pytest.mark.parametrize("files", [1, 10])
def test_any_number_of_files_on_4_ranks_gives_each_row_once_in_equal_steps(tmp_path, files):
    for file in range(files):
        (tmp_path / f"{file}.jsonl").write_text("".join(f'{{"id": {row}}}\n' for row in range(file, 101, files)))
    assert sorted(column(check(plait.read(tmp_path).shuffle(), 24, worlds=(4,)))) == list(range(101))


@pytest.mark.parametrize("dataset", [numbered(11).shuffle(), numbered(11).filter(bool)])
def test_an_evaluation_of_11_rows_on_4_ranks_counts_exactly_11(dataset):
    kept = [[len(batch["id"]) for batch in loader] for loader in loaders(dataset, 8, 4, last="keep")]
    assert kept == [[2, 0], [2, 1], [2, 1], [2, 1]]
    first, last = check(dataset, 8, last="pad")
    assert (first["_valid"], last["_valid"]) == ([True] * 8, [True] * 3 + [False] * 5)
    assert last["id"][3:] == last["id"][:1] * 5
    assert sorted(first["id"] + last["id"][:3]) == list(range(11))
    assert check(dataset, 8, last="drop") == [{"id": first["id"]}]

    padded, dropped = (plait.Loader(dataset, 8, last=last) for last in ("pad", "drop"))
    assert len([*padded, *dropped]) == 3
    assert (padded.stats()["rows"], padded.stats()["padded"]["rows"]) == (11, 5)
    assert (dropped.stats()["rows"], dropped.stats()["dropped"]["last_batch_rows"]) == (8, 3)


@pytest.mark.parametrize("format", ["numpy", "arrow"])
def test_an_empty_part_has_its_columns_and_shapes(format):
    dataset = documents([4]).pack(4).map(dict)
    (batch,) = plait.Loader(dataset, 2, rank=0, world_size=2, last="keep", format=format)
    assert batch["input_ids"].shape == (0, 4) if format == "numpy" else batch.shape == (0, 1)


def test_several_ranks_must_choose_what_becomes_of_a_short_batch():
    ranks = {"rank": 0, "world_size": 2}
    for dataset in (
        numbered(11),
        numbered(12).filter(bool),
        plait.mix({"a": numbered(6), "b": numbered(6)}, per="batch"),
    ):
        with pytest.raises(plait.ConfigError, match='last="keep"'):
            plait.Loader(dataset, 4, **ranks)
    assert len(plait.Loader(numbered(12), 4, **ranks)) == 3
    assert len(plait.Loader(numbered(11), 4, steps=2, **ranks)) == 2


def test_a_world_size_that_does_not_divide_the_batch_needs_uneven():
    dataset = numbered(100).shuffle().repeat()
    with pytest.raises(plait.ConfigError, match="uneven=True"):
        plait.Loader(dataset, 16, rank=0, world_size=3)
    assert [len(next(iter(loader))["id"]) for loader in loaders(dataset, 16, 3)] == [5, 5, 6]
    check(dataset.filter(bool), 16, worlds=(3, 5, 7, 24))


def test_the_rank_comes_from_the_environment_and_is_logged(monkeypatch, caplog):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with caplog.at_level(logging.INFO, "plait"):
        assert column(plait.Loader(numbered(8), 4)) == [2, 3, 6, 7]
    assert "rank 1 of 2, from RANK and WORLD_SIZE" in caplog.text
    assert len(column(plait.Loader(numbered(8), 4, world_size=1))) == 8
    monkeypatch.delenv("RANK")
    with pytest.raises(plait.ConfigError, match="RANK"):
        plait.Loader(numbered(8), 4)


def test_more_ranks_than_lanes_is_warned_of_with_the_lanes_to_use():
    with pytest.warns(UserWarning, match="lanes=32"):
        plait.Loader(numbered(99).shuffle().repeat(), 64, rank=0, world_size=32)


def test_the_length_is_exact_or_a_type_error():
    assert [len(plait.Loader(numbered(10), 4, last=last)) for last in ("keep", "drop", "pad")] == [3, 2, 3]
    assert len(plait.Loader(numbered(10).repeat().filter(bool), 4, steps=7)) == 7
    for loader in plait.Loader(numbered(10).repeat(), 4), plait.Loader(numbered(10).filter(bool), 4, steps=7):
        assert loader
        with pytest.raises(TypeError):
            len(loader)


def test_a_break_carries_on_and_the_end_starts_the_next_epoch():
    loader = plait.Loader(numbered(12).shuffle(), 4, format="python")
    first = column(islice(loader, 2))
    loader.set_epoch(0)
    first += column(loader)
    assert (sorted(first), loader.epoch, loader.step) == (list(range(12)), 1, 3)
    assert column(loader) != first
    loader.set_epoch(0)
    assert column(loader) == first


@pytest.mark.parametrize("dataset", [numbered(10).shuffle(), numbered(10).shuffle().filter(bool)])
def test_steps_count_on_through_epochs_and_end_the_run(dataset):
    loader = plait.Loader(dataset, 4, steps=7, format="python")
    epochs = [list(loader) for _ in range(3)]
    assert [len(epoch) for epoch in epochs] == [3, 3, 1]
    with pytest.warns(UserWarning, match="steps=7"):
        assert list(loader) == []
    for step in 4, 0, 6, 3:
        loader.seek(step)
        assert (next(iter(loader)), loader.epoch) == (epochs[step // 3][step % 3], step // 3)


def test_a_seek_back_follows_the_epochs_that_were_set():
    loader = plait.Loader(numbered(12).shuffle(), 4, format="python")
    served = list(islice(loader, 2))
    loader.set_epoch(7)
    served += [*loader, *loader]
    for step in 6, 1, 2:
        loader.seek(step)
        assert next(iter(loader)) == served[step]
    loader.seek(0)
    assert [*loader, *loader, *loader] == served


def test_an_empty_dataset_has_empty_epochs():
    for dataset in numbered(0).shuffle(), plait.from_rows([]), numbered(3).filter(lambda row: False):
        assert check(dataset, 4, epochs=2) == []


def test_the_trace_names_the_documents_of_the_live_batch(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abc"}\n\n{"text": "left out"}\n{"text": "defghi"}\n')
    packed = plait.read(tmp_path).filter(lambda row: " " not in row["text"]).tokenize("bytes").pack(4)
    loader = plait.Loader(plait.mix({"web": packed}), 2, rank=1, world_size=2, last="drop")
    next(iter(loader))
    common = {"slot": 1, "source": "web", "file": str(tmp_path / "a.jsonl")}
    assert loader.trace() == [
        {**common, "row": 0, "line": 1, "start": 4, "stop": 5},
        {**common, "row": 2, "line": 4, "start": 0, "stop": 3},
    ]


def test_stats_count_what_was_handed_over_not_what_was_read_ahead():
    loader = plait.Loader(documents([3] * 1000).shuffle().repeat(), 10)
    list(islice(loader, 150))
    stats = loader.stats()
    assert (stats["step"], stats["rows"], stats["tokens"]) == (150, 1500, 4500)
    assert stats["sources"]["data"]["passes"] == 1.5
    assert stats["wait_seconds"] > 0


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: rows.filter(bool)])
def test_passes_add_up_over_epochs_and_survive_a_resume(wrap):
    sources = {"a": wrap(numbered(40)), "b": numbered(80), "paused": numbered(5)}
    dataset = plait.mix(sources, {"a": 1, "b": 1, "paused": 0}, until="first")
    first, second = (plait.Loader(dataset, 8) for _ in range(2))
    assert len([*first, *first, *islice(first, 5)]) > 20
    second.load_state_dict(first.state_dict())
    passes = [source["passes"] for source in first.stats()["sources"].values()]
    assert passes == pytest.approx([2.5, 1.25, 0], rel=0.1)
    assert [second.stats()["sources"][name]["passes"] for name in ("a", "paused")] == passes[::2]


def test_passes_count_inner_repeats_and_epochs_that_were_left():
    loader = plait.Loader(numbered(10).repeat(3).filter(bool).repeat(), 5)
    list(islice(loader, 13))
    loader.set_epoch(1)
    assert loader.stats()["sources"]["data"]["passes"] == 6.5


@pytest.mark.parametrize(
    "options",
    [
        {"global_batch_size": 0},
        {"global_batch_size": 2.0},
        {"seed": -1},
        {"rank": 2, "world_size": 2},
        {"rank": 1},
        {"world_size": 2},
        {"lanes": 3},
        {"steps": -1},
        {"last": "trim"},
        {"uneven": "yes"},
        {"format": "pandas"},
        {"collate": "pad"},
        {"prefetch": -1},
        {"memory": "1GB"},
        {"dataset": [1, 2]},
    ],
    ids=str,
)
def test_wrong_arguments_are_refused_at_once(options):
    with pytest.raises(plait.ConfigError):
        plait.Loader(**{"dataset": numbered(8), "global_batch_size": 4, **options})


def test_threads_end_when_a_loader_is_closed_dropped_or_used_up():
    before = plait_threads()
    with plait.Loader(numbered(9).repeat(), 2) as loader:
        next(iter(loader))
        assert plait_threads() - before
    assert not plait_threads() - before
    assert next(iter(loader))["id"].tolist() == [2, 3]
    del loader
    assert not plait_threads() - before
    finite = plait.Loader(numbered(9), 2)
    list(finite)
    assert not plait_threads() - before


@pytest.mark.slow
def test_a_script_that_takes_one_batch_exits_at_once_and_imports_no_extra():
    script = """
import sys, time, plait
assert not {"torch", "tokenizers", "s3fs", "ray", "fsspec", "rich", "pandas"} & set(sys.modules)
def slow(row):
    time.sleep(0.2 if row["id"] > 1 else 0)
    return row
batches = iter(plait.Loader(plait.from_rows({"id": range(10_000)}).map(slow), 2))
print(next(batches)["id"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0 1]\n", "")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_goes_on_in_a_forked_child():
    loader = plait.Loader(numbered(100), 2)
    batches = iter(loader)
    next(batches)
    if (child := os.fork()) == 0:
        try:
            os._exit(column(batches) != list(range(2, 100)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("format", ["numpy", "python", "arrow"])
def test_long_stretches_of_empty_or_missing_values_change_no_others(format):
    rows = range(4000)
    columns = {
        "text": ["a" * (row % 700 == 699) for row in rows],
        "flags": [[True, False, row % 2 == 0] * (row > 3000) for row in rows],
        "gaps": [None if row == 1500 else [row] for row in rows],
    }
    batches = list(plait.Loader(plait.from_rows(columns), 2, format=format))
    for name, expected in columns.items():
        values = column([batch.to_pydict() if format == "arrow" else batch for batch in batches], name)
        assert [each.tolist() if isinstance(each, np.ndarray) else each for each in values] == expected
