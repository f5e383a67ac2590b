"""No setting of a trainer is ignored: it works as usual, or the loader does what it asks, or it is refused."""

import dataclasses
from types import SimpleNamespace

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from support.pipelines import expected, loader_of, numbered
from support.ranks import on_ranks, side_by_side
from transformers.trainer_pt_utils import AcceleratorConfig

import plait
from plait.torch import Trainer, to_device
from plait.torch.settings import TRANSFORMERS, TRL

pytestmark = pytest.mark.slow

# These concern the model, the optimizer, the loss, the logs or the checkpoints.
NOT_OF_DATA = """activation_checkpointing activation_checkpointing_kwargs activation_offloading adam_beta1 adam_beta2
adam_epsilon beta bf16 bf16_full_eval ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters
ddp_static_graph ddp_timeout debug disable_dropout disable_tqdm discopop_tau do_eval do_predict do_train eval_delay
eval_on_start eval_steps eval_strategy f_alpha_divergence_coef f_divergence_type fp16 fp16_full_eval fsdp fsdp_config
full_determinism generation_config generation_max_length generation_num_beams gradient_checkpointing
gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy
hub_token label_smoothing label_smoothing_factor ld_alpha learning_rate liger_kernel_config load_best_model_at_end
local_rank log_level log_level_replica log_on_each_node logging_first_step logging_nan_inf_filter logging_steps
logging_strategy loss_type loss_weights lr_scheduler_kwargs lr_scheduler_type max_grad_norm metric_for_best_model
model_init_kwargs neftune_noise_alpha optim optim_args optim_target_modules output_dir project push_to_hub
ref_model_mixup_alpha ref_model_sync_steps report_to restore_callback_states_from_checkpoint router_aux_loss_coef
run_name save_steps save_strategy save_total_limit skip_memory_metrics sync_ref_model tf32 torch_compile
torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id trackio_space_id
trackio_static_space_id trust_remote_code use_cache use_cpu use_liger_kernel use_weighting warmup_steps weight_decay
accelerator_config.use_configured_state parallelism_config.cp_backend parallelism_config.cp_handler
parallelism_config.sp_backend parallelism_config.sp_handler parallelism_config.tp_handler"""

# These have their usual effect on a Loader's batches, or the loader is checked against them.
HONOURED = """accelerator_config average_tokens_across_devices deepspeed enable_jit_checkpoint eval_accumulation_steps
eval_do_concat_batches gradient_accumulation_steps ignore_data_skip include_for_metrics include_num_input_tokens_seen
label_names max_steps num_train_epochs parallelism_config per_device_eval_batch_size per_device_train_batch_size
predict_with_generate prediction_loss_only remove_unused_columns resume_from_checkpoint save_on_each_node
save_only_model accelerator_config.gradient_accumulation_kwargs accelerator_config.split_batches
parallelism_config.cp_size parallelism_config.dp_replicate_size parallelism_config.dp_shard_size
parallelism_config.tp_size"""

# No value of these asks for other batches: a Loader's are in order, seeded by its own seed, prepared and never
# filled with repeated rows. Pinning only speeds up copies that do not block, and those are in the table.
ALWAYS_MET = """dataloader_in_order dataloader_pin_memory dataset_kwargs seed accelerator_config.even_batches
accelerator_config.use_seedable_sampler"""


def test_every_setting_is_known():
    configs = [("", each) for each in (transformers.Seq2SeqTrainingArguments, trl.SFTConfig, trl.DPOConfig)]
    configs += [("accelerator_config.", AcceleratorConfig), ("parallelism_config.", accelerate.ParallelismConfig)]
    fields = {prefix + field.name for prefix, config in configs for field in dataclasses.fields(config)}
    checked = {name for name in TRANSFORMERS | TRL if not name.startswith(("deepspeed.", "distributed_config."))}
    known = [*checked - {"data_collator", "formatting_func"}, *f"{NOT_OF_DATA} {HONOURED} {ALWAYS_MET}".split()]
    assert sorted(fields) == sorted(known)


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, input_ids, labels=None, id=None, position_ids=None, attention_mask=None):
        self.seen.append(None if id is None else id.tolist())
        return {"loss": self.weight.sum(), "logits": input_ids[:, :1]}


def trainer_of(folder, train, more=(), **options):
    usual = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6, "max_steps": 2, "save_strategy": "no"}
    args = transformers.Seq2SeqTrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **usual | options)
    return Trainer(Recorder(), args, train_dataset=train, **dict(more))


def over(data, **options):
    return plait.Loader(data, 6, **{"format": "torch", "collate": plait.Pad(0), **options})


def test_settings_pass_where_the_loader_does_what_they_ask_and_are_refused_elsewhere(tmp_path):
    rows = numbered(24)
    grouped = over(rows.group_by_length(column="id"))
    cases = [
        ("accelerator_config", {"non_blocking": True}, over(rows, collate=to_device("cpu", collate=plait.Pad(0)))),
        ("auto_find_batch_size", True, None),
        ("batch_eval_metrics", True, None),
        ("data_seed", 7, over(rows.shuffle(), seed=7)),
        ("dataloader_drop_last", True, over(rows, last="drop")),
        ("dataloader_multiprocessing_context", "spawn", None),
        ("dataloader_num_workers", 2, None),
        ("dataloader_persistent_workers", True, None),
        ("eval_use_gather_object", True, None),
        ("length_column_name", "id", grouped),
        ("sortish_sampler", True, grouped),
        ("train_sampling_strategy", "batch_rebalance", None),
        ("train_sampling_strategy", "group_by_length", grouped),
        ("train_sampling_strategy", "sequential", over(rows)),
    ]
    evaluating = {"more": {"eval_dataset": over(rows, last="drop")}, "eval_strategy": "steps"}
    for name, value, sound in cases:
        trainer = trainer_of(tmp_path, over(rows.shuffle()), **evaluating, **{name: value})
        with pytest.raises(plait.ConfigError, match=f"^{name}.* cannot work with a Loader"):
            trainer.train()
        assert trainer.model.seen == []
        if sound is not None:
            assert trainer_of(tmp_path, sound, **evaluating, **{name: value}).train().global_step == 2


def test_what_orders_another_dataset_does_not_keep_a_loader_from_being_evaluated(tmp_path):
    trainer = trainer_of(tmp_path, [{"input_ids": [1]}], data_seed=7, train_sampling_strategy="sequential")
    trainer.evaluate(loader_of("sized"))
    assert trainer.model.seen == expected("sized", 4)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"sequence_parallel_size": 2}, "sequence_parallel_size=2"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning.enabled=True"),
        ({"data_efficiency": {"data_sampling": {"enabled": True}}}, "data_sampling.enabled=True"),
        ({"dataloader_drop_last": True}, "dataloader_drop_last=True"),
    ],
)
def test_what_deepspeed_would_do_to_the_data_is_refused(config, name, tmp_path, monkeypatch):
    trainer = trainer_of(tmp_path, over(numbered(24)))
    monkeypatch.setattr(type(trainer.accelerator.state), "deepspeed_plugin", SimpleNamespace(deepspeed_config=config))
    with pytest.raises(plait.ConfigError, match=f"{name} cannot work"):
        trainer.get_train_dataloader()


def test_sequence_and_pipeline_parallelism_are_refused(tmp_path, monkeypatch):
    trainer = trainer_of(tmp_path, loader_of("sized"))
    trainer.model.config = SimpleNamespace(distributed_config=transformers.DistributedConfig(pp_size=2))
    with pytest.raises(plait.ConfigError, match="pp_size=2 cannot work"):
        trainer.get_train_dataloader()
    del trainer.model.config
    monkeypatch.setattr(accelerate.Accelerator, "parallelism_config", accelerate.ParallelismConfig(sp_size=2))
    with pytest.raises(plait.ConfigError, match=r"sp_size=2 cannot work.*each batch several times"):
        trainer.get_train_dataloader()


def with_peers(folder):
    """Two pairs of ranks, of which the Trainer is told that each holds one model."""
    rank, ranks = dist.get_rank(), {"world_size": 2, "last": "pad"}
    data = numbered(7).map(lambda row: {**row, "labels": row["id"]})
    more = {"compute_metrics": lambda output: {"ids": output.label_ids.tolist()}}
    trainer = trainer_of(folder, None, more, per_device_eval_batch_size=3)
    trainer.model._tp_size = 2
    with pytest.raises(plait.ConfigError, match=f"this process is rank {rank // 2} of 2"):
        trainer.evaluate(over(data, rank=1 - rank // 2, **ranks))
    output = trainer.evaluation_loop(trainer.get_test_dataloader(over(data, rank=rank // 2, **ranks)), "Evaluation")
    return output.metrics["eval_ids"], output.num_samples


def test_ranks_that_share_a_model_must_share_their_rows_and_an_evaluation_counts_those_once(tmp_path):
    assert on_ranks(4, with_peers, tmp_path) == 4 * [(list(range(7)), 7)]


def with_accelerator_config(folder):
    trainer = trainer_of(folder, loader_of("sized"), accelerator_config={"split_batches": True})
    trainer.train()
    with pytest.raises(plait.ConfigError, match="dispatch_batches=True cannot work"):
        trainer_of(folder, loader_of("sized"), accelerator_config={"dispatch_batches": True}).train()
    return trainer.model.seen


def test_split_batches_makes_the_trainers_batch_size_the_global_one(tmp_path):
    assert side_by_side(on_ranks(2, with_accelerator_config, tmp_path)) == expected("sized", 2)


def test_context_parallelism_is_refused_for_rows_that_need_their_attention_mask(tmp_path):
    rows = plait.from_rows({"input_ids": [[1] * (1 + n % 3) for n in range(24)]})

    def first_batch(loader):
        trainer = trainer_of(tmp_path, loader)
        batches = trainer.get_train_dataloader()
        trainer.get_cp_size = lambda: 2
        return next(iter(batches))

    for sound in over(rows), over(rows.pack(8, boundaries=False)):
        assert len(first_batch(sound)["input_ids"]) == 6
    for loader in (
        over(rows, collate=plait.Flatten()),
        over(rows.pack(8, boundaries=True)),
        over(rows, collate=plait.Pad(0, side="left")),
    ):
        with pytest.raises(plait.ConfigError, match="With context parallelism"):
            first_batch(loader)


def test_tokens_seen_leave_out_the_padding_and_nothing_else(tmp_path):
    rows = plait.from_rows({"input_ids": [[1, 2, 1]] * 6})
    packed = rows.pack(8, method="best_fit", boundaries=True)
    for loader in over(rows), over(rows, collate=plait.Flatten()), over(packed, collate=None):
        trainer = trainer_of(tmp_path, loader, max_steps=1, include_num_input_tokens_seen="non_padding")
        trainer.processing_class = SimpleNamespace(pad_token_id=2)
        trainer.train()
        assert trainer.state.num_input_tokens_seen == 18
