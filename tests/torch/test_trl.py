"""TRL's own trainers, given the same rows as a dataset, are the reference."""

import datasets
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from support.ranks import on_ranks, side_by_side
from trl.trainer.dpo_trainer import DataCollatorForPreference

import plait
from plait.torch import Trainer

pytestmark = pytest.mark.slow


class SFT(Trainer, trl.SFTTrainer):
    pass


class DPO(Trainer, trl.DPOTrainer):
    pass


KINDS = ("padded", "flattened", "pairs")


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, initializer_range=0.5, **sizes))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def example(number):
    """Its first token tells which it is."""
    chosen, rejected = ([3 + (number * step + n) % 7 for n in range(1 + number * step % 8)] for step in (3, 5))
    return {"prompt_ids": [10 + number] * (1 + number % 3), "chosen_ids": chosen, "rejected_ids": [1, *rejected]}


def chat(number, side="chosen", prefix=""):
    prompt, response = example(number)["prompt_ids"], example(number)[f"{side}_ids"]
    return {f"{prefix}input_ids": prompt + response, f"{prefix}labels": [-100] * len(prompt) + response}


def loader(kind, count, last):
    pairs = [chat(n, "chosen", "chosen_") | chat(n, "rejected", "rejected_") for n in range(count)]
    data = plait.from_rows(pairs if kind == "pairs" else list(map(chat, range(count))))
    collate = plait.Flatten() if kind == "flattened" else plait.Pad(0)
    return plait.Loader(data, 6, format="torch", last=last, collate=collate)


def config(kind, folder, **options):
    rows = 6 // (dist.get_world_size() if dist.is_initialized() else 1)
    usual = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "save_strategy": "no"}
    usual |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True, "report_to": []}
    usual |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 4}
    return (trl.DPOConfig if kind == "pairs" else trl.SFTConfig)(str(folder), **usual | options)


def trainer(kind, folder, data=None, more=(), **options):
    more = {"processing_class": tokenizer(), "train_dataset": data or loader(kind, 24, "drop"), **dict(more)}
    args = config(kind, folder, **options)
    return DPO(llama(0), args, ref_model=llama(1), **more) if kind == "pairs" else SFT(llama(0), args, **more)


class TokenizedDPO(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


def reference(kind, folder, count, **options):
    """TRL alone, which evaluates all rows in one batch, so that its means are exact."""
    data = datasets.Dataset.from_list(list(map(example if kind == "pairs" else chat, range(count))))
    args = config(kind, folder, per_device_eval_batch_size=count, train_sampling_strategy="sequential", **options)
    more = {"args": args, "train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
    return TokenizedDPO(llama(0), llama(1), **more) if kind == "pairs" else trl.SFTTrainer(llama(0), **more)


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()])


def scores(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "second"))}


def run(folder, resume):
    """For each kind: the evaluation before training, the examples of each step, and the weights at the end."""
    results = {}
    for kind in KINDS:
        evaluation = trainer(kind, folder).evaluate(loader(kind, 7, "pad"))
        options = {} if resume else {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}
        ours, seen = trainer(kind, folder / kind, **options), []
        ours.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids, seen=seen: seen.append(sorted({id - 10 for id in ids[0].flatten().tolist() if id >= 10}))
        )
        ours.train(resume)
        results[kind] = scores(evaluation), seen, weights(ours)
    return results


def test_they_evaluate_exactly_and_train_as_trl_does_on_2_ranks_and_then_on_3(tmp_path):
    first, second = on_ranks(2, run, tmp_path, None), on_ranks(3, run, tmp_path, True)
    for kind in KINDS:
        wanted = scores(reference(kind, tmp_path, 7).evaluate())
        assert {"eval_loss", "eval_entropy", "eval_mean_token_accuracy"} <= set(wanted)
        for rank in first + second:
            assert rank[kind][0] == pytest.approx(wanted, rel=1e-4, abs=1e-6)
        steps = [step for ranks in (first, second) for step in side_by_side(rank[kind][1] for rank in ranks)]
        assert steps == [list(range(start, start + 6)) for start in (0, 6, 12, 18)]
        whole = reference(kind, tmp_path, 24)
        before = weights(whole)
        whole.train()
        assert not torch.allclose(weights(whole), before, atol=1e-3)
        torch.testing.assert_close(second[0][kind][2], weights(whole), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_gradient_accumulation_and_evaluations_within_training_give_trl_s_numbers(kind, tmp_path):
    options = {"gradient_accumulation_steps": 2, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    ours = trainer(kind, tmp_path, more={"eval_dataset": loader(kind, 24, None)}, **options)
    theirs = reference(kind, tmp_path, 24, **options)
    ours.train(), theirs.train()
    for mine, wanted in zip(ours.state.log_history[:2], theirs.state.log_history[:2], strict=True):
        assert scores(mine) == pytest.approx(scores(wanted), rel=1e-4, abs=1e-6)


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
@pytest.mark.parametrize(("kind", "rows"), [("padded", range(7)), ("pairs", [*range(6), *range(6), 6, 6])])
def test_compute_metrics_sees_no_padding(kind, rows, tmp_path):
    def firsts(output):
        return {"firsts": output.inputs[:, 0].tolist(), "rows": [len(output.predictions), len(output.losses)]}

    ours = trainer(kind, tmp_path, more={"compute_metrics": firsts}, include_for_metrics=["inputs", "loss"])
    metrics = ours.evaluate(loader(kind, 7, "pad"))
    assert (metrics["eval_firsts"], metrics["eval_rows"]) == ([10 + row for row in rows], [len(rows)] * 2)


def test_trl_s_own_collator_makes_pairs_too(tmp_path):
    def collate(batch):
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        return {**DataCollatorForPreference(0)(rows), "_valid": batch["_valid"]}

    pairs = plait.Loader(plait.from_rows(list(map(example, range(7)))), 6, format="python", last="pad", collate=collate)
    wanted = scores(reference("pairs", tmp_path, 7).evaluate())
    assert scores(trainer("pairs", tmp_path).evaluate(pairs)) == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def test_arguments_reach_their_own_parameters(tmp_path):
    model, frozen, args, data = llama(0), llama(1), config("pairs", tmp_path), loader("pairs", 6, "drop")
    more = {"processing_class": tokenizer()}
    for ours in (
        DPO(model=model, ref_model=frozen, args=args, train_dataset=data, **more),
        DPO(model, args, None, data, ref_model=frozen, **more),
        DPO(model, frozen, args, None, data, **more),
    ):
        assert (ours.model, ours.ref_model, ours.args, ours.train_dataset) == (model, frozen, args, data)


@pytest.mark.parametrize(
    ("kind", "name", "value", "advice"),
    [
        ("padded", "packing", True, "best_fit"),
        ("padded", "eval_packing", True, "best_fit"),
        ("padded", "packing_strategy", "wrapped", "pack"),
        ("padded", "padding_free", True, "Flatten"),
        ("padded", "max_length", 512, "chat"),
        ("padded", "assistant_only_loss", True, "labels"),
        ("padded", "completion_only_loss", False, "labels"),
        ("padded", "chat_template_path", "template.jinja", "chat_template"),
        ("padded", "dataset_text_field", "body", "tokenize"),
        ("padded", "shuffle_dataset", True, r"shuffle\("),
        ("pairs", "dataset_num_proc", 2, "processes"),
        ("pairs", "pad_to_multiple_of", 8, "Pad"),
        ("pairs", "max_length", 512, "chat"),
        ("pairs", "precompute_ref_log_probs", True, "reference model"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_with_plait_s_way(kind, name, value, advice, tmp_path):
    with pytest.raises(plait.ConfigError, match=f"{name}={value!r} cannot work with a Loader.*{advice}"):
        trainer(kind, tmp_path, **{name: value})


def test_other_things_that_cannot_work_are_refused(tmp_path, monkeypatch):
    class Reward(Trainer, trl.RewardTrainer):
        pass

    with pytest.raises(plait.ConfigError, match=r"formatting_func.*map\("):
        trainer("padded", tmp_path, more={"formatting_func": str})
    with pytest.raises(plait.ConfigError, match="collate="):
        trainer("padded", tmp_path, more={"data_collator": dict}).train()
    with pytest.raises(plait.ConfigError, match="SFTTrainer needs labels"):
        trainer("padded", tmp_path, plait.Loader(plait.from_rows({"input_ids": [[3]] * 6}), 6, **PADDED)).train()
    with pytest.raises(plait.ConfigError, match="DPOTrainer needs.*chosen_input_ids"):
        trainer("pairs", tmp_path, loader("padded", 6, "drop")).train()
    with pytest.raises(plait.ConfigError, match="Give RewardTrainer a dataset"):
        Reward(llama(0), train_dataset=loader("pairs", 6, "drop"))
    monkeypatch.delattr(trl.SFTTrainer, "_prepare_dataset")
    with pytest.raises(plait.ConfigError, match=r"no _prepare_dataset\. It is tested with trl 1"):
        trainer("padded", tmp_path)


PADDED = {"format": "torch", "collate": plait.Pad(0)}


def test_rows_over_trl_s_default_length_are_not_cut_and_a_warning_says_so(tmp_path):
    data = plait.Loader(plait.from_rows({"input_ids": [[3] * 1025], "labels": [[3] * 1025]}), 6, **PADDED)
    ours = trainer("padded", tmp_path, data, max_steps=1)
    with pytest.warns(UserWarning, match="max_length=1024 does not cut"):
        ours.train()
    assert ours.state.log_history[-1]["num_tokens"] == 1025


def test_trl_s_settings_keep_their_effect_on_other_datasets(tmp_path):
    data = datasets.Dataset.from_list(list(map(chat, range(7))))
    ours = trainer("padded", tmp_path, data, max_length=4)
    assert max(map(len, ours.train_dataset["input_ids"])) == 4
    ours.train()
    skipping = trainer("padded", tmp_path, dataset_kwargs={"skip_prepare_dataset": True})
    wanted = reference("padded", tmp_path, 7).evaluate()["eval_loss"]
    assert skipping.evaluate(loader("padded", 7, "pad"))["eval_loss"] == pytest.approx(wanted, 1e-5)
