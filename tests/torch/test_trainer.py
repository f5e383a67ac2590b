import json
import signal
from itertools import chain

import pytest
import torch
import torch.distributed as dist
import transformers
from support.pipelines import PIPELINES, STORED, UNEQUAL, Watched, expected, loader_of, numbered
from support.ranks import on_ranks, side_by_side

import plait
from plait.torch import Trainer

pytestmark = pytest.mark.slow


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": self.weight.sum() * id.float().mean()}


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes))


def arguments(folder, **options):
    rows = 6 // (dist.get_world_size() if dist.is_initialized() else 1)
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    quiet = {"disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    return transformers.TrainingArguments(str(folder), use_cpu=True, **{**sizes, **quiet, **options})


def train(loader, folder, resume=None, **options):
    model = Recorder()
    Trainer(model, arguments(folder, **options), train_dataset=loader).train(resume and f"{folder}/checkpoint-{resume}")
    return model.seen


EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("kind", PIPELINES)
def test_a_resume_within_or_between_epochs_trains_on_the_rest(kind, accumulation, tmp_path):
    options, whole = {"max_steps": 6, "gradient_accumulation_steps": accumulation}, expected(kind, 6 * accumulation)
    assert train(loader_of(kind), tmp_path, **options, **EVERY_STEP) == whole
    for step in (1, 2, 4, 5):
        assert train(loader_of(kind), tmp_path, step, **options) == whole[step * accumulation :]


def interrupted(kind, folder, hook, step, **options):
    """Trains until a SIGTERM, whose wait ends just before the Trainer's JIT checkpointing is called at `hook`."""
    args = arguments(folder, enable_jit_checkpoint=True, **options)
    handler = signal.getsignal(signal.SIGTERM)
    trainer = Trainer(Recorder(), args, train_dataset=loader_of(kind))
    [jit] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
    usual = getattr(jit, hook)

    def requested(args, state, control, **more):
        jit.jit_manager.is_checkpoint_requested = state.global_step == step
        usual(args, state, control, **more)

    setattr(jit, hook, requested)
    trainer.train()
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize("kind", PIPELINES)
def test_a_checkpoint_from_within_a_step_resumes_at_the_start_of_that_step(kind, tmp_path):
    options, whole = {"max_steps": 4, "gradient_accumulation_steps": 2}, expected(kind, 8)
    for hook, step in ("on_step_begin", 0), ("on_step_begin", 2), ("on_pre_optimizer_step", 1), ("on_step_end", 3):
        # Saving by epoch saves once more, after the Trainer has broken off the step.
        interrupted(kind, tmp_path, hook, step, save_strategy="epoch", **options)
        assert train(loader_of(kind), tmp_path, str(step), **options) == whole[2 * step :], hook


def test_a_batch_size_on_a_schedule_is_followed_through_a_resume(tmp_path):
    def loader():
        return plait.Loader(PIPELINES["endless"](), plait.Schedule({0: 6, 2: 12}), format="torch")

    seen = train(loader(), tmp_path, max_steps=4, **EVERY_STEP)
    assert list(map(len, seen)) == [6, 6, 12, 12] and train(loader(), tmp_path, 3, max_steps=4) == seen[3:]


def whole_epochs(loader, count):
    return [[batch["id"].tolist() for batch in loader] for _ in range(count)]


@pytest.mark.parametrize(("kind", "accumulation"), [("shorter", 1), ("longer", 3), ("ever longer", 3)])
def test_epochs_of_unequal_length_are_trained_exactly_and_resume_at_every_step(kind, accumulation, tmp_path):
    epochs = whole_epochs(UNEQUAL[kind](), 3)
    assert len(set(map(len, epochs))) > 1
    updates = [epoch[at : at + accumulation] for epoch in epochs for at in range(0, len(epoch), accumulation)]
    for name, length in ("epochs", {"num_train_epochs": 3}), ("steps", {"max_steps": len(updates)}):
        folder, options = tmp_path / name, {**length, "gradient_accumulation_steps": accumulation}
        assert train(UNEQUAL[kind](), folder, **options, **EVERY_STEP) == list(chain(*epochs))
        last = json.loads((folder / f"checkpoint-{len(updates)}" / "trainer_state.json").read_text())
        assert (last["max_steps"], last["epoch"]) == (len(updates), 3)
        for step in range(1, len(updates) + 1):
            assert train(UNEQUAL[kind](), folder, step, **options) == list(chain(*updates[step:])), step


def test_a_fraction_of_an_epoch_is_one_of_that_epoch(tmp_path):
    first, second = whole_epochs(UNEQUAL["longer"](), 2)
    assert train(UNEQUAL["longer"](), tmp_path, num_train_epochs=1.5, **EVERY_STEP) == first + second[:2]
    assert train(UNEQUAL["longer"](), tmp_path, len(first) + 1, num_train_epochs=1.5) == second[1:2]
    assert train(UNEQUAL["longer"](), tmp_path, len(first) + 2, num_train_epochs=1.5) == []


def test_a_skip_during_training_shortens_its_epoch_alone(tmp_path):
    class Skip(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            loader.skip(2 if state.global_step == 1 else 0)

    loader, model, whole = loader_of("sized"), Recorder(), expected("sized", 8)
    Trainer(
        model, arguments(tmp_path, num_train_epochs=2, **EVERY_STEP), train_dataset=loader, callbacks=[Skip]
    ).train()
    assert model.seen == whole[:1] + whole[3:]
    for step in range(1, 6):
        assert train(loader_of("sized"), tmp_path, step, num_train_epochs=2) == model.seen[step:]


def test_a_resume_loads_the_state_before_it_asks_for_the_length(tmp_path):
    train(loader_of("sized"), tmp_path, max_steps=2, **EVERY_STEP)
    loader = Watched()
    assert train(loader, tmp_path, 2, num_train_epochs=1) == expected("sized", 4)[2:]
    assert loader.calls[:2] == ["load_state_dict", "len"]


def test_a_loader_without_batches_or_without_a_length_for_its_epochs_is_refused(tmp_path):
    with pytest.raises(plait.ConfigError, match="Set max_steps"):
        train(loader_of("endless"), tmp_path, num_train_epochs=1)
    with pytest.raises(plait.ConfigError, match="no batch in this epoch"):
        train(plait.Loader(numbered(3), 6, last="drop", format="torch"), tmp_path, max_steps=1)


def test_epochs_end_with_the_data_even_within_an_accumulation(tmp_path):
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": 3}
    assert train(loader_of("sized"), tmp_path, **options, **EVERY_STEP) == expected("sized", 12)
    assert train(loader_of("sized"), tmp_path, 3, **options) == expected("sized", 12)[7:]


def test_a_resume_reads_no_earlier_row(tmp_path):
    read = []
    data = numbered(600).map(lambda row: read.append(row["id"]) or row)
    train(plait.Loader(data, 6, format="torch"), tmp_path, max_steps=20, save_strategy="steps", save_steps=20)
    read.clear()
    train(plait.Loader(data, 6, format="torch"), tmp_path, 20, max_steps=22)
    assert min(read) == 120


def test_a_checkpoint_without_the_state_is_refused_unless_the_data_may_start_anew(tmp_path):
    train(loader_of("endless"), tmp_path, max_steps=1, **EVERY_STEP)
    file = tmp_path / "checkpoint-1" / "plait.json"
    assert json.loads(file.read_text())["step"] == 1
    file.unlink()
    with pytest.raises(plait.StateError, match=r"plait\.json"):
        train(loader_of("endless"), tmp_path, 1, max_steps=2)
    assert train(loader_of("endless"), tmp_path, 1, max_steps=2, ignore_data_skip=True)[0] == expected("endless", 1)[0]


def test_a_stored_state_of_format_1_goes_on_with_the_same_batches(tmp_path):
    train(loader_of("sized"), tmp_path, max_steps=3, **EVERY_STEP)
    (tmp_path / "checkpoint-3" / "plait.json").write_text(json.dumps(STORED["plait.json"]))
    assert train(loader_of("endless"), tmp_path, 3, max_steps=5) == STORED["after"]


def test_each_call_of_train_starts_from_the_same_place(tmp_path):
    model = Recorder()
    trainer = Trainer(model, arguments(tmp_path, max_steps=3), train_dataset=loader_of("sized"))
    trainer.train()
    trainer.train()
    assert model.seen == 2 * expected("sized", 3)


def test_other_datasets_work_as_in_any_trainer(tmp_path):
    seen = train([{"id": row} for row in range(12)], tmp_path, num_train_epochs=1)
    assert sorted(row for batch in seen for row in batch) == list(range(12))


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        ({}, {"per_device_train_batch_size": 8}, "per_device_train_batch_size"),
        ({"rank": 0, "world_size": 2}, {}, "rank 0 of 2"),
        ({"last": "pad"}, {}, 'last="drop"'),
        ({"steps": 5}, {}, "plans for 3 epochs"),
        ({"steps": 5}, {"max_steps": 6}, "plans for 6 batches"),
        ({"format": "numpy"}, {}, 'format="torch"'),
        ({"collate": list}, {}, "as a dict"),
    ],
)
def test_what_cannot_work_is_refused_before_a_step(loader, options, message, tmp_path):
    with pytest.raises(plait.ConfigError, match=message):
        train(loader_of("sized", **loader), tmp_path, **options)


def test_a_data_collator_is_not_ignored(tmp_path):
    trainer = Trainer(Recorder(), arguments(tmp_path), data_collator=dict, train_dataset=loader_of("sized"))
    with pytest.raises(plait.ConfigError, match="collate="):
        trainer.train()


def distributed_train(folder, resume):
    options = {"max_steps": 7} if resume else {"max_steps": 3, **EVERY_STEP}
    return {kind: train(loader_of(kind), folder / kind, resume, **options) for kind in PIPELINES}


def test_the_data_is_split_once_and_a_checkpoint_of_2_ranks_goes_on_with_3(tmp_path):
    runs = on_ranks(2, distributed_train, tmp_path, None), on_ranks(3, distributed_train, tmp_path, 3)
    for kind in PIPELINES:
        assert [batch for ranks in runs for batch in side_by_side(r[kind] for r in ranks)] == expected(kind, 7)


def documents(count):
    ids = [[(row + 7 * place) % 32 for place in range(2 + row * 5 % 11)] for row in range(count)]
    return plait.from_rows({"input_ids": ids, "labels": ids})


def loss_one_by_one(model, data):
    rows = [torch.tensor([row["input_ids"]]) for row in data]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return total / sum(ids.numel() - 1 for ids in rows)


def own_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def evaluation(folder, last):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    loader = plait.Loader(documents(11), 8, format="torch", last=last, collate=plait.Pad(0))
    trainer = Trainer(
        tiny_llama(),
        arguments(folder, per_device_eval_batch_size=8 // ranks),
        eval_dataset={"held_out": loader},
        compute_metrics=lambda output: {"rows": len(output.predictions)},
    )
    first = trainer.evaluate()
    trainer.compute_loss_func = own_loss
    return first, trainer.evaluate(), trainer.predict(loader).label_ids[:, 0].tolist()


@pytest.mark.parametrize(("ranks", "last"), [(1, None), (1, "pad"), (4, "pad")])
def test_an_evaluation_of_11_rows_counts_exactly_11(ranks, last, tmp_path):
    results = on_ranks(ranks, evaluation, tmp_path, last) if ranks > 1 else [evaluation(tmp_path, last)]
    loss = loss_one_by_one(tiny_llama(), documents(11))
    for *passes, firsts in results:
        assert firsts == list(range(11))
        for metrics in passes:
            assert (metrics["eval_held_out_rows"], metrics["eval_held_out_loss"]) == (11, pytest.approx(loss, 1e-5))


def test_an_evaluation_that_is_endless_or_would_move_the_training_loader_is_refused(tmp_path):
    trainer = Trainer(Recorder(), arguments(tmp_path), train_dataset=loader_of("sized"))
    for loader, message in (loader_of("endless"), "never end"), (trainer.train_dataset, "second Loader"):
        with pytest.raises(plait.ConfigError, match=message):
            trainer.evaluate(loader)


def test_it_combines_with_another_subclass_of_the_trainer(tmp_path):
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    args = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    loader = plait.Loader(documents(11), 8, format="torch", last="pad", collate=plait.Pad(0))
    loss = loss_one_by_one(tiny_llama(), documents(11))
    assert Both(tiny_llama(), args).evaluate(loader)["eval_loss"] == pytest.approx(loss, 1e-5)


def within_documents(batch):
    """No token is a target of the document before it."""
    batch["labels"][batch["position_ids"] == 0] = -100
    return batch


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_packed_rows_with_boundaries_give_the_loss_of_the_documents_one_by_one(method, tmp_path):
    model, data = tiny_llama(), documents(11)
    length = 32 if method == "best_fit" else 96  # no document is cut
    packed = data.pack(length, method=method, columns=["input_ids", "labels"], boundaries=True, pad_id=0)
    loader = plait.Loader(packed, 6, format="torch", collate=within_documents)
    [batch] = loader
    loss = loss_one_by_one(model, data)
    assert model(**batch).loss.item() == pytest.approx(loss, 1e-5)
    assert Trainer(model, arguments(tmp_path)).evaluate(loader)["eval_loss"] == pytest.approx(loss, 1e-5)
    del batch["position_ids"]
    assert model(**batch).loss.item() != pytest.approx(loss, 1e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_flattened_batch_gives_the_loss_of_the_documents_one_by_one(packed, attention):
    model, data = tiny_llama(), documents(11)
    model.set_attn_implementation(attention)
    rows = data.pack(32, method="best_fit", boundaries=True) if packed else data
    [batch] = plait.Loader(rows, 16, format="torch", last="pad", collate=plait.Flatten())
    loss = loss_one_by_one(model, data)
    assert model(**batch).loss.item() == pytest.approx(loss, 1e-5)
    del batch["position_ids"]
    assert model(**batch).loss.item() != pytest.approx(loss, 1e-3)


def flattened_evaluation(folder):
    model, keys = tiny_llama(), set()
    model.register_forward_pre_hook(lambda _, args, kwargs: keys.update(kwargs), with_kwargs=True)
    loader = plait.Loader(documents(7), 6, format="torch", last="pad", collate=plait.Flatten())
    count = {"compute_metrics": lambda output: {"targets": int((output.label_ids != -100).sum())}}
    return Trainer(model, arguments(folder), **count).evaluate(loader), keys


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_evaluation_of_flattened_batches_is_exact(ranks, tmp_path):
    results = on_ranks(ranks, flattened_evaluation, tmp_path) if ranks > 1 else [flattened_evaluation(tmp_path)]
    for metrics, keys in results:
        assert metrics["eval_loss"] == pytest.approx(loss_one_by_one(tiny_llama(), documents(7)), 1e-5)
        assert metrics["eval_targets"] == sum(len(row["labels"]) - 1 for row in documents(7))
        assert {"cu_seq_lens_q", "max_length_k"} <= keys


def test_a_flattening_collator_that_labels_the_padding_rows_is_refused(tmp_path):
    def theirs(batch):
        rows = [{"input_ids": ids} for ids in batch["input_ids"]]
        return {**transformers.DataCollatorWithFlattening()(rows), "_valid": batch["_valid"]}

    loader = plait.Loader(documents(7), 6, format="python", last="pad", collate=theirs)
    with pytest.raises(plait.ConfigError, match='labels to the rows that last="pad" adds'):
        Trainer(tiny_llama(), arguments(tmp_path)).evaluate(loader)


def test_arguments_may_come_by_position(tmp_path):
    class Distiller(transformers.Trainer):
        def __init__(self, teacher, *args, **kwargs):
            super().__init__(*args, **kwargs)

    class Both(Trainer, Distiller):
        pass

    given = Recorder(), arguments(tmp_path), None, loader_of("sized"), loader_of("sized")
    for each in Trainer(*given), Both("teacher", *given):
        assert (each.model, each.args, None, each.train_dataset, each.eval_dataset) == given
    with pytest.raises(TypeError, match="train_dataset"):
        Trainer(*given, train_dataset=given[3])


def test_a_transformers_without_a_method_that_is_overridden_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(plait.ConfigError, match=r"no _run_epoch\. It is tested with transformers 5"):
        Trainer(Recorder(), arguments(tmp_path))
