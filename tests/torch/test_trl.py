"""TRL's own trainers, given the same rows as a dataset, are the reference."""

import warnings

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
from plait.torch.settings import TRL

pytestmark = pytest.mark.slow


class SFT(Trainer, trl.SFTTrainer):
    pass


class DPO(Trainer, trl.DPOTrainer):
    pass


KINDS = ("padded", "flattened", "pairs")
PADDED = {"format": "torch", "collate": plait.Pad(0)}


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


def pair(number):
    return chat(number, "chosen", "chosen_") | chat(number, "rejected", "rejected_")


def loader(kind, count, last):
    data = plait.from_rows(list(map(pair if kind == "pairs" else chat, range(count))))
    collate = plait.Flatten() if kind == "flattened" else plait.Pad(0)
    return plait.Loader(data, 6, format="torch", last=last, collate=collate)


def config(kind, folder, **options):
    rows = 6 // (dist.get_world_size() if dist.is_initialized() else 1)
    usual = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "save_strategy": "no"}
    usual |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
    usual |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 4}
    return (trl.DPOConfig if kind == "pairs" else trl.SFTConfig)(str(folder), **usual | options)


def trainer(kind, folder, data=None, more=(), **options):
    data = loader(kind, 24, "drop") if data is None else data
    more = {"processing_class": tokenizer(), "train_dataset": data, **dict(more)}
    args = config(kind, folder, **options)
    return DPO(llama(0), llama(1), args, **more) if kind == "pairs" else SFT(llama(0), args, **more)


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
    class Custom(trl.DPOTrainer):
        def __init__(self, *args, note=None, **kwargs):
            super().__init__(*args, **kwargs)

    class Mine(Trainer, Custom):
        pass

    model, frozen, args, data = llama(0), llama(1), config("pairs", tmp_path), loader("pairs", 6, "drop")
    more = {"processing_class": tokenizer()}
    for ours in (
        DPO(model=model, ref_model=frozen, args=args, train_dataset=data, **more),
        DPO(model, frozen, args, None, data, **more),
        DPO(model, frozen, args=args, train_dataset=data, **more),
        Mine(model, frozen, args, None, data, note="", **more),
    ):
        assert (ours.model, ours.ref_model, ours.args, ours.train_dataset) == (model, frozen, args, data)


def test_trl_s_settings_pass_where_the_loader_does_what_they_ask_and_are_refused_elsewhere(tmp_path):
    rows = plait.from_rows([{"prompt": turns("user", 1), "completion": turns("assistant", 2), "body": "w3"}] * 12)
    options = {"prompt": "prompt", "response": "completion", "max_length": 16}
    chats = rows.chat(chat_tokenizer(), **options).select_columns(["input_ids", "labels"])
    pack = {"columns": ["input_ids", "labels"], "boundaries": True, "overflow": "split"}
    packed = chats.pack(16, method="best_fit", **pack)

    def over(data, collate=None):
        return plait.Loader(data, 6, format="torch", collate=collate or plait.Pad(0))

    cases = [
        ("assistant_only_loss", True, over(packed), "labels"),
        ("chat_template_path", "template.jinja", None, "chat_template"),
        ("completion_only_loss", True, over(chats), "labels"),
        ("completion_only_loss", False, None, "labels"),
        ("dataset_num_proc", 2, None, "processes"),
        ("dataset_text_field", "body", over(rows.tokenize("bytes", column="body")), "tokenize"),
        ("eos_token", "w3", None, "eos_token"),
        ("eval_packing", True, over(packed), "best_fit"),
        ("max_length", 16, over(chats), "chat"),
        ("max_length", 1024, over(packed), "chat"),
        ("max_length", 8, over(chats, plait.Pad(0, length=8, truncate="right")), "chat"),
        ("packing", True, over(packed), "best_fit"),
        ("packing_strategy", "wrapped", over(chats.pack(16, method="concat", **pack)), "pack"),
        ("pad_to_multiple_of", 8, over(chats, plait.Pad(0, multiple=16)), "multiple="),
        ("pad_token", "w3", None, "Pad"),
        ("padding_free", True, over(chats, plait.Flatten()), "Flatten"),
        ("precompute_ref_batch_size", 2, None, "reference model"),
        ("precompute_ref_log_probs", True, None, "reference model"),
        ("shuffle_dataset", True, over(chats.shuffle()), r"shuffle\("),
        ("truncation_mode", "keep_end", over(rows.chat(chat_tokenizer(), **options, truncate="left")), "truncate="),
    ]
    assert {name for name, *_ in cases} == set(TRL) - {"formatting_func"}
    changed = over(chats.map(dict))  # plait cannot tell what a function does to the chats
    with pytest.raises(plait.ConfigError, match="max_length=15"):
        trainer("padded", tmp_path, over(chats), max_length=15)
    for name, value, sound, advice in cases:
        kind = "pairs" if name.startswith("precompute") else "padded"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # TRL has deprecated some
            with pytest.raises(plait.ConfigError, match=f"{name}={value!r} cannot work with a Loader.*{advice}"):
                trainer(kind, tmp_path, changed, **{name: value})
            if sound is not None:
                more = {"processing_class": chat_tokenizer()}
                trainer(kind, tmp_path, sound, more, **{name: value}).get_train_dataloader()


def test_other_things_that_cannot_work_are_refused(tmp_path, monkeypatch):
    class Reward(Trainer, trl.RewardTrainer):
        pass

    class Distiller(trl.SFTTrainer):
        __module__ = "trl.experimental"

    with pytest.raises(plait.ConfigError, match="Give Distiller a dataset"):
        type("Mine", (Trainer, Distiller), {})(llama(0), train_dataset=loader("padded", 6, "drop"))
    with pytest.raises(plait.ConfigError, match=r"formatting_func.*map\("):
        trainer("padded", tmp_path, more={"formatting_func": str})
    with pytest.raises(plait.ConfigError, match="collate="):
        trainer("padded", tmp_path, more={"data_collator": dict}).train()
    with pytest.raises(plait.ConfigError, match="The model needs labels"):
        trainer("padded", tmp_path, plait.Loader(plait.from_rows({"input_ids": [[3]] * 6}), 6, **PADDED)).train()
    with pytest.raises(plait.ConfigError, match=r"DPOTrainer needs.*chosen_input_ids"):
        trainer("pairs", tmp_path, loader("padded", 6, "drop")).train()
    row = pair(0) | {"position_ids": [0]}
    with pytest.raises(plait.ConfigError, match=r"model takes \['position_ids'\]"):
        trainer("pairs", tmp_path, plait.Loader(plait.from_rows([row] * 6), 6, **PADDED)).train()
    with pytest.raises(plait.ConfigError, match="Give RewardTrainer a dataset"):
        Reward(llama(0), train_dataset=loader("pairs", 6, "drop"))
    monkeypatch.delattr(trl.SFTTrainer, "_prepare_dataset")
    with pytest.raises(plait.ConfigError, match=r"no _prepare_dataset\. It is tested with trl 1"):
        trainer("padded", tmp_path)


def test_long_rows_stay_whole_by_default_and_are_refused_under_a_max_length_that_was_set(tmp_path):
    def long():
        return plait.Loader(plait.from_rows({"input_ids": [[3] * 1025], "labels": [[3] * 1025]}), 6, **PADDED)

    ours = trainer("padded", tmp_path, long(), max_steps=1)
    ours.train()
    assert ours.state.log_history[-1]["num_tokens"] == 1025
    others = datasets.Dataset.from_list([chat(0)])
    with pytest.raises(plait.ConfigError, match="max_length=1024 cannot cut a Loader's row of 1025"):
        trainer("padded", tmp_path, others, max_length=1024).evaluate(long())


def test_trl_s_settings_keep_their_effect_on_other_datasets(tmp_path):
    data = datasets.Dataset.from_list(list(map(chat, range(7))))
    ours = trainer("padded", tmp_path, data, max_length=4)
    assert max(map(len, ours.train_dataset["input_ids"])) == 4
    ours.train()
    skipping = trainer("padded", tmp_path, dataset_kwargs={"skip_prepare_dataset": True})
    wanted = reference("padded", tmp_path, 7).evaluate()["eval_loss"]
    assert skipping.evaluate(loader("padded", 7, "pad"))["eval_loss"] == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize("kind", ["padded", "pairs"])
def test_loaders_of_unknown_length_train_and_evaluate(kind, tmp_path):
    def filtered(count, last):
        rows = [chat(n) if kind == "padded" else pair(n) for n in range(count)]
        return plait.Loader(plait.from_rows(rows).filter(bool), 6, last=last, **PADDED)

    ours = trainer(kind, tmp_path, filtered(24, "drop"), {"eval_dataset": filtered(7, "pad")})
    assert ours.evaluate()["eval_loss"] == pytest.approx(reference(kind, tmp_path, 7).evaluate()["eval_loss"], 1e-5)
    assert ours.train().global_step == 4


TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}w3 {{ m.content }} w5 {% else %}"
    "w4 {% generation %}{{ m.content }} w5{% endgeneration %} {% endif %}{% endfor %}"
    "{{ 'w4 ' if add_generation_prompt }}"
)


def chat_tokenizer():
    chatting = tokenizer()
    chatting.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    chatting.add_special_tokens({"additional_special_tokens": ["w5"]})
    chatting.chat_template = TEMPLATE
    return chatting


def turns(role, *numbers):
    return [{"role": role, "content": " ".join(f"w{10 + n}" for n in numbers)}]


def test_chats_give_the_loss_and_the_stop_tokens_that_trl_gives_for_the_same_rows(tmp_path):
    rows = [{"prompt": turns("user", n), "completion": turns("assistant", *range(n + 1))} for n in range(6)]
    chats = plait.from_rows(rows).chat(chat_tokenizer(), prompt="prompt", response="completion")
    data, dataset = plait.Loader(chats, 6, format="torch", collate=plait.Flatten()), datasets.Dataset.from_list(rows)
    ours, theirs = (
        kind(llama(0), config("padded", tmp_path, max_steps=1), None, each, processing_class=chat_tokenizer())
        for kind, each in ((SFT, data), (trl.SFTTrainer, dataset))
    )
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, 1e-5)
    assert ours.model.generation_config.eos_token_id == theirs.model.generation_config.eos_token_id == [2, 5]


def test_pairs_made_with_chat_give_the_numbers_that_trl_gives_for_the_same_rows(tmp_path):
    history = turns("user", 1) + turns("assistant", 2) + turns("user", 3)
    rows = [
        {"prompt": history, "chosen": turns("assistant", n), "rejected": turns("assistant", *range(n + 2))}
        for n in range(6)
    ]
    pairs, dataset = plait.from_rows(rows), datasets.Dataset.from_list(rows)
    for side in "chosen", "rejected":
        pairs = pairs.chat(chat_tokenizer(), prompt="prompt", response=side)
        pairs = pairs.rename_columns({"input_ids": f"{side}_input_ids", "labels": f"{side}_labels"})
    ours, theirs = (
        kind(llama(0), llama(1), config("pairs", tmp_path), None, dataset, each, chat_tokenizer()).evaluate()
        for kind, each in ((DPO, plait.Loader(pairs, 6, **PADDED)), (trl.DPOTrainer, dataset))
    )
    assert scores(ours) == pytest.approx(scores(theirs), rel=1e-4, abs=1e-6)


def test_plait_s_trainer_must_come_before_trl_s():
    with pytest.raises(plait.ConfigError, match=r"class Mine\(plait.torch.Trainer, SFTTrainer\)"):
        type("Mine", (trl.SFTTrainer, plait.torch.Trainer), {})
