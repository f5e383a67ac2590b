"""However the batches of an optimizer step differ, its gradient is that of one plain call on all their rows."""

import itertools
import logging

import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from support.chats import TAGGED, tokenizer_in
from support.ranks import on_ranks
from torch.nn.functional import cross_entropy

import plait
from plait import Budget

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(deprecated|pin_memory)")]

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.5, "pad_token_id": 0}
BERT = {**SIZES, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


class ByRow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 1)

    def forward(self, input_ids):
        return {"loss": self.table(input_ids[:, :2]).square().mean()}


class OwnLoss(plait.torch.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class SFT(plait.torch.Trainer, trl.SFTTrainer):
    pass


class DPO(plait.torch.Trainer, trl.DPOTrainer):
    pass


def summed(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def classifier():
    return transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**SIZES))


def masked_lm():
    return transformers.BertForMaskedLM(transformers.BertConfig(**BERT))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


# The classifier and BERT take num_items_in_batch and ignore it. Short rows have no target for BERT.
CASES = {
    "causal": (llama, list, plait.torch.Trainer, {}),
    "gpt2": (gpt2, list, plait.torch.Trainer, {}),
    "compute_loss": (llama, list, OwnLoss, {}),
    "compute_loss_func": (llama, list, plait.torch.Trainer, {"compute_loss_func": summed}),
    "sft": (llama, list, SFT, {}),
    "classifier": (classifier, lambda ids: ids[0] % 2, plait.torch.Trainer, {}),
    "masked": (masked_lm, lambda ids: [*[-100] * 6, *ids[6:]][: len(ids)], plait.torch.Trainer, {}),
    "rows": (ByRow, None, plait.torch.Trainer, {}),
}


def rows_of(labels, count=22):
    ids = [[1 + (row + 7 * place) % 31 for place in range(2 + row * 5 % 11)] for row in range(count)]
    return [{"input_ids": each, **({"labels": labels(each)} if labels else {})} for each in ids]


def loader_of(kind, rows, **options):
    options = {"format": "torch", "collate": plait.Pad(0), "last": "drop", **options}
    if kind == "budget":
        return plait.Loader(plait.from_rows(rows).shuffle(), Budget(48), lanes=2, **options)
    if kind == "distinct":
        keyed = plait.from_rows([{**row, "key": str(min(at, 18))} for at, row in enumerate(rows)])
        return plait.Loader(keyed, 8, distinct=True, **options | {"last": "keep"})
    mixed = plait.mix({"a": plait.from_rows(rows[:12]), "b": plait.from_rows(rows[12:])}, per="batch")
    return plait.Loader(mixed, {"a": 12, "b": 2}, **options)


def arguments(folder, kind=transformers.TrainingArguments, **options):
    usual = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no", "logging_steps": 1}
    return kind(str(folder), **usual | quiet | {"gradient_checkpointing": False} | options)


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def check_one_step(name, kind, folder):
    make, labels, trainer_class, more = CASES[name]
    torch.manual_seed(0)
    model, rows = make(), rows_of(labels)
    [whole] = plait.Loader(plait.from_rows(rows), len(rows), format="torch", collate=plait.Pad(0), world_size=1)
    loss = (model(whole["input_ids"]) if name == "rows" else model(**whole))["loss"]
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    if trainer_class is SFT:
        more = {"processing_class": transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")}
    config = trl.SFTConfig if trainer_class is SFT else transformers.TrainingArguments
    args = arguments(folder, config, num_train_epochs=1, gradient_accumulation_steps=99, eval_on_start=True)
    loaders = {"train_dataset": loader_of(kind, rows), "eval_dataset": loader_of(kind, rows, last="pad")}
    trainer, before = trainer_class(model, args=args, **loaders, **more), weights_of(model)
    trainer.label_names, trainer.can_return_loss = ["labels"] if labels else [], True
    trainer.train()
    evaluated, trained = trainer.state.log_history[:2]
    assert (evaluated["eval_loss"], trained["loss"]) == pytest.approx([loss.item()] * 2, 1e-4), (name, kind)
    torch.testing.assert_close(before - weights_of(model), gradient, atol=1e-4, rtol=1e-3, msg=f"{name}, {kind}")


def check_all(folder, kinds):
    for name, kind in zip(CASES, itertools.cycle(kinds)):
        check_one_step(name, kind, folder)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    tokenizer_in(tmp_path / "tokenizer", TAGGED, eos_token="<end>", pad_token="<stop>")
    return tmp_path


def test_a_step_has_the_gradient_and_an_evaluation_the_loss_of_one_big_batch(folder):
    check_all(folder, ["budget", "by source", "distinct"])


def test_the_same_on_two_ranks(folder):
    on_ranks(2, check_all, folder, ["budget", "by source"])


def test_each_preference_pair_weighs_the_same(folder):
    sides = zip(rows_of(list, 6), rows_of(list, 12)[6:], strict=True)
    pairs = [
        {f"{side}_{name}": row[name] for side, row in zip(("chosen", "rejected"), pair, strict=True) for name in row}
        for pair in sides
    ]
    mixed = plait.mix({"a": plait.from_rows(pairs[:5]), "b": plait.from_rows(pairs[5:])}, per="batch")

    def trained(data, size):
        torch.manual_seed(0)
        args = arguments(
            folder, trl.DPOConfig, max_steps=1, gradient_accumulation_steps=2, per_device_train_batch_size=6
        )
        loader = plait.Loader(data, size, format="torch", collate=plait.Pad(0))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
        DPO(model := llama(), llama(), args, train_dataset=loader, processing_class=tokenizer).train()
        return weights_of(model)

    torch.testing.assert_close(trained(mixed, {"a": 5, "b": 1}), trained(plait.from_rows(pairs), 6))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_budget_of_audio_has_the_ctc_loss_of_one_big_batch(reduction, tmp_path):
    sizes = {"conv_dim": [4], "conv_kernel": [2], "conv_stride": [2], "num_conv_pos_embeddings": 2}
    config = transformers.Wav2Vec2Config(**SIZES, **sizes, ctc_loss_reduction=reduction, apply_spec_augment=False)
    config.update({name: 0.0 for name in vars(config) if "drop" in name})
    model = transformers.Wav2Vec2ForCTC(config)
    rows = [
        {"input_values": torch.randn(16).tolist(), "labels": [1, 2, 3][: 1 + n % 3], "cost": 1 + n} for n in range(6)
    ]

    def collate(batch):
        labels = torch.nn.utils.rnn.pad_sequence(batch["labels"], batch_first=True, padding_value=-100)
        return {"input_values": torch.stack(batch["input_values"]).float(), "labels": labels}

    [whole] = plait.Loader(plait.from_rows(rows), 6, format="torch", collate=collate)
    loader = plait.Loader(plait.from_rows(rows), Budget(9, by="cost"), format="torch", collate=collate)
    loss, args = model(**whole).loss.item(), arguments(tmp_path, max_steps=1, gradient_accumulation_steps=9)
    assert plait.torch.Trainer(model, args, train_dataset=loader).train().training_loss == pytest.approx(loss, 1e-4)


@pytest.mark.parametrize("norm", ["layer", "group"])
def test_a_speech_model_gets_the_mask_that_its_own_processor_would_give(norm, tmp_path):
    sizes = {"conv_dim": [4], "conv_kernel": [2], "conv_stride": [2], "num_conv_pos_embeddings": 2}
    config = transformers.Wav2Vec2Config(**SIZES, **sizes, feat_extract_norm=norm, apply_spec_augment=False)
    config.update({name: 0.0 for name in vars(config) if "drop" in name})
    model, clips = transformers.Wav2Vec2ForCTC(config), [torch.randn(size).numpy() for size in (16, 64)]
    processor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=norm == "layer")
    theirs = processor(clips, sampling_rate=16_000, padding=True, return_tensors="pt")
    loss = model(**theirs, labels=torch.tensor([[1, 2]] * 2)).loss.item()

    def train(name, **options):
        rows = plait.from_rows({name: clips, "labels": [[1, 2]] * 2})
        loader = plait.Loader(rows, 2, collate=plait.Pad(), **options)
        args = arguments(tmp_path, max_steps=1, per_device_train_batch_size=2)
        return plait.torch.Trainer(model, args, train_dataset=loader).train().training_loss

    assert train("input_values", format="torch") == pytest.approx(loss, 1e-4)
    with pytest.raises(plait.ConfigError, match="needs 'input_values'"):
        train("audio", format="torch")


def counted(folder):
    rows, samples = rows_of(list), []
    usual = transformers.trainer.speed_metrics
    transformers.trainer.speed_metrics = lambda *args, **more: (
        samples.append(more["num_samples"]) or usual(*args, **more)
    )
    try:
        args = arguments(folder, num_train_epochs=2, gradient_accumulation_steps=2, learning_rate=0)
        trainer = plait.torch.Trainer(llama(), args, train_dataset=loader_of("budget", rows))
        trainer.compute_metrics = lambda output: {"firsts": sorted(output.label_ids[:, 0].tolist())}
        trainer.train()
        trainer.args.per_device_eval_batch_size = 1
        firsts = trainer.evaluate(loader_of("budget", rows[:21], last="pad"))["eval_firsts"]
    finally:
        transformers.trainer.speed_metrics = usual
    assert (samples, trainer.state.epoch) == (pytest.approx([44, 21]), 2)
    assert firsts == sorted(row["labels"][0] for row in rows[:21])
    if dist.is_initialized():
        with pytest.raises(plait.ConfigError, match="3 rows do not divide"):
            mixed = plait.mix({"a": plait.from_rows(rows)}, per="batch")
            trainer.evaluate(plait.Loader(mixed, {"a": 3}, uneven=True, last="drop"))


def test_the_counts_of_samples_and_epochs_are_true(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(transformers.trainer.logger, "info", logging.getLogger("trainer").warning)
    counted(tmp_path)
    assert "Num examples = 22\n" in caplog.text and "accumulation) = not known in advance" in caplog.text
    on_ranks(2, counted, tmp_path)
