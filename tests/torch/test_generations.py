"""TRL's own GRPOTrainer and RLOOTrainer, given the same prompts as a dataset, are the reference."""

import dataclasses
import io
import json
import warnings
from collections import Counter
from unittest.mock import ANY

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from PIL import Image
from support.ranks import on_ranks, side_by_side

import plait
from plait.torch import Trainer

pytestmark = pytest.mark.slow

KINDS = ("GRPO", "RLOO")


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, initializer_range=0.5, **sizes))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    made.add_special_tokens({"additional_special_tokens": ["w5"]})
    made.chat_template = (
        "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} w5 {% endfor %}"
        "{{ 'w4 ' if add_generation_prompt }}"
    )
    return made


def rows(count):
    return [{"prompt": f"w{30 + n} " * (1 + n % 2), "n": n} for n in range(count)]


def loader(data, size, **options):
    data = plait.from_rows(rows(data)) if isinstance(data, int) else data
    return plait.Loader(data, size, **{"world_size": 1, "last": "drop"} | options)


def trainer(folder, data, kind="GRPO", more=(), **options):
    """With a Loader it is plait's, and with a list of rows TRL's own. `sampled` has each generation's prompts."""
    usual = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 2, "num_train_epochs": 1}
    usual |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": [], "save_strategy": "no", "beta": 0}
    usual |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "activation_checkpointing": False}
    base, sampled = getattr(trl, f"{kind}Trainer"), []
    if isinstance(data, list):
        data, usual = (
            datasets.Dataset.from_list(data),
            usual | {"shuffle_dataset": False, "dataloader_pin_memory": False},
        )
    else:
        base = type("Mine", (Trainer, base), {})

    def reward(completion_ids, n, **_):
        sampled.append(n)
        return [float(sum(ids) % 5) for ids in completion_ids]

    args = getattr(trl, f"{kind}Config")(str(folder), **usual | options)
    more = {"reward_funcs": reward, "processing_class": tokenizer(), **dict(more)}
    made = base(llama(), args=args, train_dataset=data, **more)
    made.sampled = sampled
    return made


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()])


def twice(*generations):
    return [[n for n in each for _ in range(2)] for each in generations]


def orders(folder):
    cases = [
        (2, {}),
        (3, {"steps_per_generation": 3, "num_iterations": 2}),
        (4, {"gradient_accumulation_steps": 2, "num_iterations": 3}),
        (8, {"generation_batch_size": 24, "gradient_accumulation_steps": 5}),
    ]
    for (repeats, options), kind in zip(cases, KINDS * 2, strict=True):
        theirs = trainer(folder, rows(29), kind, num_generations=repeats, **options)
        size = theirs.args.generation_batch_size // repeats
        ours = trainer(folder, loader(29, size), kind, num_generations=repeats, **options).get_train_dataloader()
        wanted = list(theirs.get_train_dataloader())
        assert len(ours) == len(wanted) > 1 and list(ours) == wanted


def trainings(folder):
    """The epochs end on a short optimizer step, and optimizer steps span generations."""
    options = {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 1.5}
    for kind, more in (("GRPO", {}), ("RLOO", {}), ("GRPO", {"loss_type": "grpo", "num_iterations": 2})):
        results = []
        for data in loader(19, 6), rows(19):
            made = trainer(folder, data, kind, per_device_train_batch_size=4 // ranks(), **options | more)
            results.append((made.train().global_step, made.state.max_steps, made.state.epoch, made.sampled))
            results.append(weights(made))
        assert results[0] == results[2]
        assert torch.equal(results[1], results[3])
        assert not torch.allclose(results[1], torch.cat([each.flatten() for each in llama().parameters()]), atol=1e-3)


def evaluation(folder):
    """On 2 ranks, the last prompt's 3 completions do not divide."""

    def number(n, **_):
        return list(map(float, n))

    def of_some(n, **_):
        return [float(each) if each in (0, 1, 2, 6) else None for each in n]

    sets = {"short": loader(7, 2, last=None), "padded": loader(7, 5, last="pad")}
    more = {"reward_funcs": [number, of_some], "eval_dataset": sets}
    for kind in KINDS:
        ours = trainer(folder, loader(8, 2 * ranks()), kind, more, num_generations_eval=3, per_device_eval_batch_size=6)
        metrics = ours.evaluate()
        for name in sets:
            means = [metrics[f"eval_{name}_{key}"] for key in ("rewards/number/mean", "rewards/of_some/mean", "reward")]
            assert means == pytest.approx([3, 9 / 4, 30 / 7]) and f"eval_{name}_loss" in metrics
            batches = ours.get_eval_dataloader(name)
            assert len(batches) == len(sizes := [len(batch) for batch in batches]) and max(sizes) <= 6


def cut_short(folder):
    """A generation of 6 prompts has 2 optimizer steps, and this stops within the second."""
    options = {"per_device_train_batch_size": 3, "generation_batch_size": 12, "save_strategy": "steps", "save_steps": 3}
    ours = trainer(folder, loader(20, 6), max_steps=3, **options)
    steps = Steps(ours)
    ours.train()
    return ours.sampled, steps.counts()


def on_two_ranks(folder):
    for check in orders, trainings, evaluation:
        check(folder / "unsaved")
    with pytest.raises(plait.ConfigError, match=r"split over 2 ranks.*world_size=1"):
        trainer(folder, loader(8, 4, world_size=None)).train()
    with pytest.raises(plait.ConfigError, match="same seed="):
        trainer(folder, loader(8, 4, seed=dist.get_rank())).train()
    with pytest.raises(plait.ConfigError, match="split_batches"):
        trainer(folder, loader(8, 4), accelerator_config={"split_batches": True}).train()
    return cut_short(folder)


@pytest.mark.parametrize("check", [orders, trainings, evaluation])
def test_on_one_rank_they_do_as_trl_does(check, tmp_path):
    check(tmp_path)


def test_on_2_ranks_they_do_as_trl_does_and_resume_within_a_generation_on_1(tmp_path):
    sampled, counts = zip(*on_ranks(2, on_two_ranks, tmp_path), strict=True)
    assert side_by_side(sampled) == twice(range(6), range(6, 12))
    options = {"per_device_train_batch_size": 3, "generation_batch_size": 12, "gradient_accumulation_steps": 2}
    ours = trainer(tmp_path, loader(20, 6), **options)
    steps = Steps(ours)
    assert (ours.train(True).global_step, ours.state.max_steps, ours.state.epoch) == (6, 6, 1)
    assert ours.sampled == twice(range(6, 12), range(12, 18))
    assert sum(counts, steps.counts()) == dict.fromkeys(range(18), 2)


class Steps(transformers.TrainerCallback):
    """Notes the prompts that each optimizer step trains on, and calls `then` after it."""

    def __init__(self, trainer, then=lambda step, control: None):
        self.prompts, self._seen, self._then = {}, [], then
        trainer.add_callback(self)
        compute_loss = trainer.compute_loss

        def noting(model, inputs, **options):
            self._seen += (inputs["prompt_ids"][:, -1] - 30).tolist() if model.training else []
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = noting

    def counts(self):
        return Counter(n for each in self.prompts.values() for n in each)

    def on_step_end(self, args, state, control, **_):
        self.prompts[state.global_step], self._seen = self._seen, []
        self._then(state.global_step, control)


@pytest.mark.parametrize(("kind", "streams"), [("GRPO", False), ("RLOO", True)])
def test_a_resume_trains_each_step_on_the_same_generations(kind, streams, tmp_path):
    """An epoch has 9 passes in 5 steps, after which TRL's own resume miscounts. A generation is 2 prompts."""

    def run(checkpoint, **more):
        data = plait.from_rows(rows(7))
        options = {"per_device_train_batch_size": 4, "steps_per_generation": 1, "num_iterations": 3} | more
        options |= {"max_steps": 9} if streams else {"num_train_epochs": 2}
        ours = trainer(tmp_path, loader(data.filter(bool) if streams else data, 2), kind, **options, **accumulating)
        steps = Steps(ours)
        ours.train(checkpoint)
        return {step: sorted(each) for step, each in steps.prompts.items()}, ours.sampled, ours.state.epoch

    accumulating = {"gradient_accumulation_steps": 2}
    whole, sampled, epoch = run(None, save_strategy="steps", save_steps=1)
    assert sampled == twice([0, 1], [2, 3], [4, 5]) * 2
    assert Counter(n for each in whole.values() for n in each) == dict.fromkeys(range(6), 12)
    for step in 1, 3, 5, 7:
        rest, again, end = run(str(tmp_path / f"checkpoint-{step}"))
        assert rest == {each: whole[each] for each in whole if each > step} and end == epoch
        passes = sum(len(whole[each]) for each in range(1, step + 1)) // 4
        assert again == sampled[passes // 3 :]


def test_after_resumes_within_a_generation_each_prompt_has_been_trained_on_equally(tmp_path):
    trained = Counter()
    for stop in 1, 3, 5, 8:
        options = {"steps_per_generation": 4, "num_iterations": 2, "save_strategy": "steps"}
        ours = trainer(tmp_path, loader(12, 8), max_steps=stop, **options)
        steps = Steps(ours)
        ours.train(stop > 1)
        assert ours.sampled == twice(range(8))
        trained += steps.counts()
    assert trained == dict.fromkeys(range(8), 4)


def test_a_checkpoint_s_place_in_its_generation_is_checked_or_ignored(tmp_path):
    trainer(tmp_path / "ours", loader(12, 6), steps_per_generation=3, max_steps=2, save_strategy="steps").train()
    saved = json.loads((path := tmp_path / "ours/checkpoint-2/plait_generation.json").read_text())
    assert len(saved["trained"]) == 8
    assert saved == {"version": 1, "passes": 2, "steps_per_generation": 3, "generation_batch_size": 12, "trained": ANY}
    path.write_text(json.dumps(saved | {"passes": -1}))
    with pytest.raises(plait.StateError, match=r"plait_generation\.json.*ignore_data_skip"):
        trainer(tmp_path / "ours", loader(12, 6), steps_per_generation=3).train(True)
    anew = trainer(tmp_path / "ours", loader(12, 6), steps_per_generation=3, max_steps=5, ignore_data_skip=True)
    anew.train(True)
    assert anew.sampled == twice(range(6))


def test_weights_that_are_set_within_a_generation_survive_a_resume(tmp_path):
    def run(checkpoint):
        parts = {"a": plait.from_rows(rows(8)).repeat(), "b": plait.from_rows(rows(16)[8:]).repeat()}
        mixed = loader(plait.mix(parts, weights={"a": 1, "b": 0}), 4)
        ours = trainer(tmp_path, mixed, steps_per_generation=2, max_steps=4, save_strategy="steps", save_steps=1)
        Steps(ours, lambda step, _: step == 1 and mixed.set_weights({"a": 0, "b": 1}))
        ours.train(checkpoint)
        return [sorted(each) for each in ours.sampled]

    assert run(None) == run(str(tmp_path / "checkpoint-1")) == twice(range(4), range(8, 12))


def test_an_evaluation_an_early_end_of_an_epoch_and_a_second_run_leave_generations_whole(tmp_path):
    options = {"steps_per_generation": 2, "max_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    more = {"eval_dataset": loader(plait.from_rows(rows(21)[20:]), 4, last=None)}
    ours = trainer(tmp_path, loader(8, 4), more=more, **options, eval_on_start=True)
    steps = Steps(ours, lambda step, control: setattr(control, "should_epoch_stop", step == 1))
    for _ in range(2):
        ours.sampled.clear()
        ours.train()
        assert ours.sampled == twice([20], range(4), range(4, 8), [20])
        assert sorted(steps.prompts[1] + steps.prompts[2]) == twice(range(4))[0]


@pytest.mark.parametrize("format", ["numpy", "torch", "python", "arrow"])
def test_chats_columns_and_pictures_arrive_as_from_datasets(format, tmp_path):
    def picture(n):
        Image.new("RGB", (3 + n, 2), (n, 9, 200)).save(file := io.BytesIO(), "png")
        return file.getvalue()

    more = {"score": 0.5, "ok": True, "ids": [1, 2], "grid": [[1], [2, 3]], "tests": {"in": [1], "out": "a"}}
    chats = [{"prompt": [{"role": "user", "content": "w9"}], "n": n, "maybe": n or None, **more} for n in range(2)]
    ours, theirs = trainer(tmp_path, loader(plait.from_rows(chats), 2, format=format)), trainer(tmp_path, chats)
    [batch] = ours.get_train_dataloader()
    assert [repr(batch)] == list(map(repr, theirs.get_train_dataloader()))
    assert batch[0]["ids"] is not batch[1]["ids"]
    assert ours.eos_token_ids == theirs.eos_token_ids == [2, 5]

    files = plait.from_rows([chats[n] | {"image": picture(n), "images": [picture(n)] * 2} for n in range(2)])
    for size, widths in (None, [3, 3, 4, 4]), (2, [2] * 4):
        decoded = files.decode_images("image", size=size).decode_images("images", size=size)
        ours = trainer(tmp_path, loader(decoded, 2, format=format), remove_unused_columns=True)
        [batch] = ours.get_train_dataloader()
        assert [row["image"].size for row in batch] == [(width, 2) for width in widths]
        assert set(batch[3]) == {"prompt", "image", "images"}
        assert [each.getpixel((0, 0)) for each in batch[3]["images"]] == [(1, 9, 200)] * 2
    with pytest.raises(plait.ConfigError, match=r"decode_images\('image'\)"):
        list(trainer(tmp_path, loader(files, 2, format=format)).get_train_dataloader())


def test_what_cannot_work_is_refused_with_the_way_to_say_it(tmp_path):
    data, chat = plait.from_rows(rows(5)), [{"role": "user", "content": "w9"}]
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "w9"}\n{"prompt": null}\n')
    cases = [
        (data, {}, "a plait.Loader of it"),
        (loader(data, 4), {}, "global_batch_size=2, and not 4"),
        (loader(data, plait.Schedule({0: 2, 3: 4})), {}, "and not 2, 4"),
        (loader(data, 2, last=None), {}, 'last="drop"'),
        (loader(data, 2, last="pad"), {}, 'last="drop"'),
        (loader(data.filter(bool), 2, last=None), {"max_steps": 1}, 'last="drop"'),
        (loader(data.filter(bool), 2), {}, "Set max_steps"),
        (loader(data, 2, collate=dict), {}, "no collate"),
        (loader(data, 2, steps=2), {"max_steps": 5, "num_iterations": 2}, "plans for 3 batches"),
        (loader(data.rename_columns({"prompt": "question"}), 2), {}, "'question'.*rename_columns"),
        (loader(data.map(lambda row: row | {"image": np.zeros((3, 4, 4))}), 2), {}, "float64 arrays"),
        (loader(plait.read(path), 2), {}, r"prompts\.jsonl, row 1: The prompt None"),
        (loader(data.map(lambda row: {"prompt": chat if row["n"] else "w9"}), 2), {}, "both texts and chats"),
        (loader(data, 2), {"data_seed": 3}, "same seed="),
        (loader(data, 2), {"dataloader_num_workers": 2}, "prefetch="),
    ]
    for each, options, advice in cases:
        with pytest.raises(plait.PlaitError, match=advice):
            trainer(tmp_path, each, **options).train()
    with pytest.raises(plait.ConfigError, match="num_generations_eval"):
        trainer(tmp_path, loader(data, 2), per_device_eval_batch_size=3).evaluate(loader(data, 2))
    for sound in data.take(4), data.repeat():
        ours = trainer(tmp_path, loader(sound, 2, last=None, seed=3), data_seed=3, pad_to_multiple_of=4, max_steps=1)
        assert ours.train().global_step == 1


def test_trl_s_experimental_trainers_work_or_are_refused(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from trl.experimental.gmpo import GMPOConfig, GMPOTrainer
        from trl.experimental.sdpo import SDPOTrainer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trl, "GMPOTrainer", GMPOTrainer, raising=False)
        patch.setattr(trl, "GMPOConfig", GMPOConfig, raising=False)
        results = [(made := trainer(tmp_path, each, "GMPO"), made.train()) for each in (loader(4, 2), rows(4))]
    assert torch.equal(weights(results[0][0]), weights(results[1][0]))
    with pytest.raises(plait.ConfigError, match="Give SDPOTrainer a dataset"):
        type("Mine", (Trainer, SDPOTrainer), {})(llama(), train_dataset=loader(4, 2))


# These concern the model, the sampling of completions, the loss or the logs.
NOT_OF_PROMPTS = """beta cache_implementation cast_lm_head_to_fp32 chat_template_kwargs delta disable_dropout ds3_
entropy_ epsilon generation_kwargs importance_sampling_level log_ loss_type mask_truncated_completions
max_completion_length max_tool_calling_iterations min_p model_init_kwargs multi_objective_aggregation
normalize_advantages num_completions_to_print off_policy_mask_threshold pad_to_multiple_of ref_model_
repetition_penalty reward_ router_aux_loss_coef sapo_ scale_rewards sync_ref_model temperature top_ transformers_
trust_remote_code use_ vespo_ vllm_"""


def test_every_setting_that_concerns_the_prompts_is_known():
    own = {field.name for config in (trl.GRPOConfig, trl.RLOOConfig) for field in dataclasses.fields(config)}
    own -= {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    known = "generation_batch_size num_generations num_generations_eval num_iterations shuffle_dataset"
    assert sorted(name for name in own if not name.startswith(tuple(NOT_OF_PROMPTS.split()))) == [
        *known.split(),
        "steps_per_generation",
    ]
