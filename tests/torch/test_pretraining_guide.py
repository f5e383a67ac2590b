"""The adapters of docs/adapters.md, as they are written there, with torchtitan's and Megatron's own classes."""

import os
import re
import sys
import tempfile
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from support.docs import ROOT, WITHOUT_TRITON, samples
from support.ranks import on_ranks, side_by_side

import plait

pytestmark = pytest.mark.slow

ROWS, LENGTH, LANES, STEPS, EOS = 12, 16, 6, 2, 2


def guide(folder, *adapter):
    """The names that the guide defines. Each caller has its own copy of the guide's files."""
    os.chdir(tempfile.mkdtemp(dir=folder))
    code = samples(ROOT / "docs/pretraining.md", "Two small sources", "Read and split")
    code += samples(ROOT / "docs/adapters.md", "The data", *adapter)
    names = {"torch": torch, "LANES": LANES}
    exec("\n".join(code), names)
    return SimpleNamespace(**names)


def pairs(ids, labels):
    return list(zip(ids.tolist(), labels.tolist(), strict=True))


def document_starts(ids):
    return torch.nn.functional.pad(ids[:, :-1], (1, 0), value=EOS) == EOS


def global_batches(data, steps, rows=ROWS, **options):
    loader = plait.Loader(data, rows, lanes=LANES, steps=steps, **options)
    return [pairs(batch["input_ids"], batch["labels"]) for batch in loader]


def with_torchtitan(folder, local_batch_size):
    exec(WITHOUT_TRITON, {})
    from torchtitan.components.checkpoint import CheckpointManager
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.config import JobConfig

    config, rank, world_size = JobConfig(), torch.distributed.get_rank(), torch.distributed.get_world_size()
    config.checkpoint.enable, config.checkpoint.interval = True, STEPS
    training = config.training
    training.seq_len, training.global_batch_size, training.local_batch_size = LENGTH, ROWS, local_batch_size
    build_dataloader_fn = guide(folder, "torchtitan").TitanLoader
    loader = build_dataloader_fn(dp_world_size=world_size, dp_rank=rank, tokenizer=None, job_config=config)
    model = torch.nn.Embedding(260, 260)
    checkpoints = CheckpointManager(loader, [model], {}, {}, {}, config.checkpoint, None, str(folder))
    first = STEPS if checkpoints.load() else 0

    microbatches, steps = iter(loader), []
    for step in range(first, first + STEPS):
        steps.append([])
        for inputs, labels in islice(microbatches, ROWS // world_size // local_batch_size):
            assert cross_entropy_loss(model(inputs["input"]), labels).isfinite()
            steps[-1] += pairs(inputs["input"], labels)
        checkpoints.save(step + 1)
    checkpoints.close()
    return steps


def test_torchtitan_checkpoints_on_2_ranks_and_resumes_on_3_with_other_micro_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, after = on_ranks(2, with_torchtitan, tmp_path, 3), on_ranks(3, with_torchtitan, tmp_path, 1)
    assert side_by_side(before) + side_by_side(after) == global_batches(guide(tmp_path).mixture(LENGTH), 2 * STEPS)


def test_torchtitan_0_4_gets_positions_that_restart_with_each_document(tmp_path, monkeypatch):
    class BaseDataLoader:
        class Config:
            max_num_documents, num_mtp_layers = None, 0

    theirs = SimpleNamespace(BaseDataLoader=BaseDataLoader, TokenizedTrainingMicrobatch=SimpleNamespace)
    for module in "loader", "types":
        monkeypatch.setitem(sys.modules, f"torchtitan.components.data.{module}", theirs)
    monkeypatch.chdir(tmp_path)
    names = guide(tmp_path)
    [code] = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/adapters.md").read_text(), re.DOTALL | re.MULTILINE)
    exec(code, vars(names))
    loader = names.TitanLoader(names.TitanLoader.Config(rows=ROWS), 1, 0, None, LENGTH, 3 * LENGTH)
    rows = []
    for each in islice(loader, STEPS * ROWS // 3):
        ids = each.input.view(3, LENGTH)
        assert torch.equal(each.positions == 0, document_starts(ids).flatten())
        assert (each.labels[each.input == EOS] == -100).all()
        assert not each.padding_mask.any() and each.routing_token_counts == 3 * LENGTH
        rows += pairs(ids, each.labels.view(3, LENGTH))
    assert rows == [row for batch in global_batches(names.mixture(LENGTH), STEPS) for row in batch]


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Megatron asks for device="cuda" by name."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()})


def with_megatron(folder, consumed, tensor_size):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.core.tensor_parallel import get_cuda_rng_tracker
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=tensor_size)
    args = SimpleNamespace(global_batch_size=ROWS, micro_batch_size=2, seq_length=LENGTH, seed=7)
    args.eval_global_batch_size, args.eval_micro_batch_size, args.dataloader_inter_document_masking = 6, 1, True
    args.step_batch_size_schedule = args.decrease_batch_size_if_needed = args.full_validation = None
    train, val, _ = guide(folder, "Megatron").iterators(args, consumed)

    def forward(iterator, model):
        batch = next(iterator)
        # pretrain_gpt.py broadcasts these into tensors of exactly this shape and these types.
        dtypes = dict.fromkeys(["tokens", "labels", "position_ids"], torch.int64) | {"loss_mask": torch.float32}
        ends, longest = batch.pop("cu_seqlens"), batch.pop("max_seqlen")
        assert ends.dtype == longest.dtype == torch.int32 and torch.equal(ends.diff().amax(1), longest)
        starts = document_starts(batch["tokens"])
        assert torch.equal(batch["position_ids"] == 0, starts)
        for row, wanted in zip(ends.tolist(), (each.nonzero().flatten().tolist() for each in starts), strict=True):
            assert row == wanted + [LENGTH] * (LENGTH + 1 - len(wanted))
        assert {key: each.dtype for key, each in batch.items()} == dtypes
        assert all(each.shape == (len(ends), LENGTH) and each.is_contiguous() for each in batch.values())
        losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        loss = (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
        return loss, lambda loss: (loss, {"loss": loss.item(), "rows": pairs(batch["tokens"], batch["labels"])})

    def step(iterator, global_rows, rows):
        count = global_rows // rows // parallel_state.get_data_parallel_world_size()
        sizes = {"num_microbatches": count, "seq_length": LENGTH, "micro_batch_size": rows}
        done = get_forward_backward_func()(forward_step_func=forward, data_iterator=iterator, model=model, **sizes)
        assert all(each["loss"] == pytest.approx(5.56, abs=0.2) for each in done)  # ln 260, as it has learnt nothing
        return [row for each in done for row in each["rows"]]

    with OnTheCpu(), patch("torch.cuda.current_device", lambda: "cpu"), patch.object(get_cuda_rng_tracker(), "fork"):
        config = TransformerConfig(
            num_layers=1,
            hidden_size=8,
            num_attention_heads=2,
            use_cpu_initialization=True,
            tensor_model_parallel_size=tensor_size,
        )
        model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=260, max_sequence_length=LENGTH)
        train = RerunDataIterator(train)
        return [step(train, ROWS, 2) for _ in range(STEPS)], [step(RerunDataIterator(val), 6, 1)]


def test_megatron_trains_on_2_ranks_and_resumes_on_a_tensor_parallel_pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, val = zip(*on_ranks(2, with_megatron, tmp_path, 0, 1), strict=True)
    after, peer = on_ranks(2, with_megatron, tmp_path, STEPS * ROWS, 2)
    assert after == peer
    names = guide(tmp_path)
    assert side_by_side(before) + after[0] == global_batches(names.mixture(LENGTH), 2 * STEPS, seed=7)
    assert side_by_side(val) == after[1] == global_batches(names.packed(names.web_val, LENGTH), 1, 6, seed=7)
