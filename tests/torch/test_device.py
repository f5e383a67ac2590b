"""The "meta" device stands in for an accelerator, except in the one test that needs CUDA."""

import threading
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from support.pipelines import expected, loader_of
from transformers import BatchEncoding

import plait
from plait.torch import to_device

pytestmark = pytest.mark.slow


class Pair(NamedTuple):
    tensor: torch.Tensor
    text: str


@dataclass(frozen=True, slots=True)
class Record:
    parts: list


def test_batches_are_copied_ahead_and_the_state_is_of_those_handed_over():
    copied = threading.Semaphore(0)

    def with_ids(batch):
        copied.release()
        return {**batch, "plain": batch["id"].tolist()}

    loader = loader_of("endless", collate=to_device("meta", collate=with_ids))
    batches = list(islice(loader, 2))
    assert all(copied.acquire(timeout=60) for _ in range(3))
    assert all(batch["id"].is_meta and batch["input_ids"][0].is_meta for batch in batches)
    resumed = loader_of("endless")
    resumed.load_state_dict(loader.state_dict())
    assert [batch["plain"] for batch in batches] + [next(iter(resumed))["id"].tolist()] == expected("endless", 3)


def test_every_kind_of_batch_keeps_its_type_and_the_original_stays_put():
    ones = torch.ones(2)
    batch = (BatchEncoding({"input_ids": ones}), Record([Pair(ones, "text")]), None)
    encoding, record, nothing = to_device("meta")(batch)
    assert (type(encoding), type(record), type(record.parts[0]), nothing) == (BatchEncoding, Record, Pair, None)
    assert encoding["input_ids"].is_meta and record.parts[0].tensor.is_meta and record.parts[0].text == "text"
    assert batch[0]["input_ids"] is batch[1].parts[0].tensor is ones


def test_a_batch_without_tensors_is_an_error():
    with pytest.raises(plait.ConfigError, match='format="torch"'):
        next(iter(loader_of("sized", format="numpy", collate=to_device("meta"))))


@pytest.mark.parametrize(("device", "collate"), [("gpu", None), ("cuda:99", None), (1.5, None), ("cpu", "pad")])
def test_wrong_arguments_are_refused_when_given(device, collate):
    with pytest.raises(plait.ConfigError):
        to_device(device, collate=collate)


def test_the_loaders_thread_takes_the_cuda_device_before_anything_runs_on_it(monkeypatch):
    """CUDA is faked here, so this shows only the order of the calls."""
    calls, device = [], torch.device("cuda:3")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda *_, **__: SimpleNamespace(device=device))
        patch.setattr(torch.cuda, "Stream", str)
        patch.setattr(torch.cuda, "current_stream", str)
        patch.setattr("plait.torch.device._to_cuda", lambda *args: args[-1])
        collate = to_device(device, collate=lambda batch: calls.append(("collate", threading.get_ident())) or batch)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: calls.append((device, threading.get_ident())))
    assert len(list(loader_of("sized", collate=collate))) == 4
    firsts = {thread: call for call, thread in reversed(calls) if thread != threading.get_ident()}
    assert set(firsts.values()) == {device}
    assert (device, threading.get_ident()) not in calls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_batches_reach_a_cuda_device_intact():
    batches = list(islice(loader_of("endless", collate=to_device("cuda", collate=plait.Pad(0))), 200))
    assert all(batch["input_ids"].is_cuda for batch in batches)
    assert [batch["id"].tolist() for batch in batches] == expected("endless", 200)
