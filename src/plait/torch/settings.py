"""The settings with which a trainer would prepare, order or load a dataset. A Loader does all that by itself.

So each of them must ask for nothing, or for what the loader does anyway. Any other value is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from plait.core import Op, RowWise
from plait.errors import ConfigError
from plait.loader.loader import Loader
from plait.ops.chat import ApplyChat
from plait.ops.group_by_length import GroupByLength
from plait.ops.pack import Pack
from plait.ops.tokenize import Tokenize
from plait.plan.form import Form
from plait.tools.flatten import Flatten
from plait.tools.pad import Pad
from plait.torch.hosting import settings_of

LABELS = ("label", "labels", "score", "scores")  # the columns that sentence-transformers does not take for text


class _Pipeline:
    """What can be told of a loader without reading a row. Each method says whether it meets a setting's value."""

    def __init__(self, loader: Loader, use: str, pairs: bool) -> None:
        self._loader, self._use, self._form = loader, use, Form(loader._request.pipeline)
        self._traits = self._form.root.traits
        self._collate = getattr(loader._collate, "__wrapped__", loader._collate)  # to_device wraps one
        self._ids = ("chosen_input_ids", "rejected_input_ids") if pairs else ("input_ids",)

    def _makers(self, *columns: str) -> Iterator[Op | None]:
        """For each source, the last op that may have changed each of these columns."""
        for path in self._form.sources:
            lineage = self._form.lineage(path)
            for column in columns:
                yield _maker(lineage, column)

    def has_seed(self, seed: int) -> bool:
        return self._loader._request.seed == seed

    def has_one_rank(self, _: object) -> bool:
        return settings_of(self._loader).world_size == 1

    def drops_last(self, _: object) -> bool:
        return settings_of(self._loader).last == "drop"

    def copies_ahead(self, _: object) -> bool:
        return getattr(self._loader._collate, "__module__", None) == "plait.torch.device"

    def is_shuffled(self, _: object) -> bool:
        return self._traits.shuffled

    def is_grouped(self, _: object) -> bool:
        return bool(self._form.every(GroupByLength))

    def is_grouped_by(self, column: str) -> bool:
        return {op.name for op in self._form.every(GroupByLength)} == {column}

    def has_order(self, strategy: str) -> bool:
        if strategy == "sequential":
            return not self._traits.shuffled and not self.is_grouped(True)
        return strategy == "group_by_length" and self.is_grouped(True)

    def is_packed(self, wanted: bool) -> bool:
        return self._traits.packed == wanted or (self._use == "train" and not wanted)  # eval_packing=False

    def is_packed_as(self, strategy: str) -> bool:
        wanted = {"wrapped": ("concat", "split"), "bfd_split": ("best_fit", "split")}.get(strategy)
        return {(op.method, op.packer.overflow) for op in self._form.every(Pack)} == {wanted}

    def is_flattened(self, _: object) -> bool:
        return isinstance(self._collate, Flatten)

    def pads_to(self, multiple: int) -> bool:
        if not isinstance(self._collate, Pad):
            return False
        width = self._collate.length or self._collate.multiple
        return isinstance(width, int) and width % multiple == 0

    def is_no_longer(self, limit: int) -> bool:
        if isinstance(self._collate, Pad) and isinstance(self._collate.length, int):
            return self._collate.length <= limit
        return all((_longest(op) or limit + 1) <= limit for op in self._makers(*self._ids))

    def keeps_ends(self, _: object) -> bool:
        return all(isinstance(op, ApplyChat) and op.tokenizer._truncate == "left" for op in self._makers(*self._ids))

    def labels_responses(self, wanted: bool) -> bool:
        return wanted and all(isinstance(op, ApplyChat) for op in self._makers("labels"))

    def tokenizes(self, column: str) -> bool:
        return {op.text for op in self._form.every(Tokenize)} == {column}

    def samples_as(self, sampler: object) -> bool:
        distinct = self._loader._request.rules.distinct
        if sampler not in ("no_duplicates", "no_duplicates_hashed") or not distinct:
            return False
        texts = (name for name in self._traits.columns or () if not is_mix_label(self._form, name))
        return distinct is True or {*texts} <= {*distinct, *LABELS}

    def alternates_as(self, sampler: object) -> bool:
        if (mix := self._form.mixes.get(())) is None:
            return True  # as in the library, it has no effect on one dataset
        is_equal = not mix.weighing.by_size and all(len(set(weights.values())) == 1 for _, weights in mix.phases)
        in_turn = mix.options.per == "batch" and mix.options.method == "exact" and is_equal
        return sampler == "round_robin" and in_turn and (mix.options.until == "first" or mix.traits.endless)


def is_mix_label(form: Form, column: str, values: Sequence[Any] = ("",)) -> bool:
    """Whether a column has the sources' names, also if it was renamed. A function may have made numbers of them."""
    for path, mix in form.mixes.items():
        name = column
        for op in reversed(form.lineage(path)):
            name = (op.source_of(name) if isinstance(op, RowWise) else None) or name
        if name == mix.label:
            return isinstance(values[0], str)
    return False


def _maker(lineage: list[Op], column: str) -> Op | None:
    for op in reversed(lineage):
        if isinstance(op, Pack) and (column != "labels" or column not in op.packer.names + op.packer.if_present):
            return op
        if isinstance(op, RowWise):
            if (earlier := op.source_of(column)) is None:
                return op
            column = earlier
    return None


def _longest(op: Op | None) -> int | None:
    if isinstance(op, Pack):
        return max(length for _, length in op.lengths.values) if op.lengths else op.packer.length
    return op.tokenizer._max_length if isinstance(op, ApplyChat) else None


class _Rule(NamedTuple):
    use: str  # the loaders that it concerns: "train", "eval" or "both"
    default: Any  # this value asks for nothing, and so does None
    is_met: Callable[[_Pipeline, Any], bool] | None
    instead: str


_THREADS = "A Loader has threads of its own; see its prefetch=, and map(processes=)."
_ORDER = "The dataset decides the order; see shuffle and group_by_length."
_DROP = 'Give the Loader last="drop".'
_SEQUENCES = "Sequence parallelism would train each batch several times. Set it to 1, and use cp_size for long rows."
_PACK = 'Leave it out. To pack whole documents, call pack(length, method="best_fit") on the dataset.'
_LABELS = "Leave it out: the batches' labels decide, and chat() labels only the responses."

# A dot leads into the accelerator_config, the parallelism_config, DeepSpeed's config or the model's distributed_config.
TRANSFORMERS = {
    "accelerator_config.dispatch_batches": _Rule("both", False, _Pipeline.has_one_rank, "Set it to False."),
    "accelerator_config.non_blocking": _Rule("train", False, _Pipeline.copies_ahead, "See plait.torch.to_device."),
    "auto_find_batch_size": _Rule("train", False, None, "Choose the Loader's global_batch_size."),
    "batch_eval_metrics": _Rule("both", False, None, "Shrink the logits with preprocess_logits_for_metrics."),
    "data_collator": _Rule("both", None, None, "Its batches are whole already, so give it collate= instead."),
    "data_seed": _Rule("train", None, _Pipeline.has_seed, "Leave it out, or give the Loader the same seed=."),
    "dataloader_drop_last": _Rule("both", False, _Pipeline.drops_last, _DROP),
    "dataloader_multiprocessing_context": _Rule("both", None, None, _THREADS),
    "dataloader_num_workers": _Rule("both", 0, None, _THREADS),
    "dataloader_persistent_workers": _Rule("both", False, None, _THREADS),
    "dataloader_prefetch_factor": _Rule("both", None, None, _THREADS),
    "deepspeed.curriculum_learning.enabled": _Rule("train", False, None, "Give pack a Schedule of lengths."),
    "deepspeed.data_efficiency.data_sampling.enabled": _Rule("train", False, None, _ORDER),
    "deepspeed.dataloader_drop_last": _Rule("train", False, _Pipeline.drops_last, _DROP),
    "deepspeed.sequence_parallel_size": _Rule("both", 1, None, _SEQUENCES),
    "distributed_config.pp_size": _Rule("both", 1, None, "The Trainer would give each stage other rows. Set it to 1."),
    "eval_use_gather_object": _Rule("eval", False, None, "Return tensors from preprocess_logits_for_metrics."),
    "length_column_name": _Rule("train", "length", _Pipeline.is_grouped_by, "Use group_by_length(column=)."),
    "parallelism_config.sp_size": _Rule("both", 1, None, _SEQUENCES),
    "sortish_sampler": _Rule("train", False, _Pipeline.is_grouped, _ORDER),
    "train_sampling_strategy": _Rule("train", "random", _Pipeline.has_order, _ORDER),
}

# Kept apart, since a subclass of TrainingArguments may have a max_length of its own, with another meaning.
TRL = {
    "assistant_only_loss": _Rule("train", False, _Pipeline.labels_responses, _LABELS),
    "chat_template_path": _Rule("train", None, None, "Set the tokenizer's chat_template, before chat()."),
    "completion_only_loss": _Rule("train", None, _Pipeline.labels_responses, _LABELS),
    "dataset_num_proc": _Rule("train", None, None, _THREADS),
    "dataset_text_field": _Rule("train", "text", _Pipeline.tokenizes, "Use tokenize(column=)."),
    "eos_token": _Rule("train", None, None, "Set the tokenizer's eos_token, before chat() or tokenize()."),
    "eval_packing": _Rule("both", None, _Pipeline.is_packed, _PACK),
    "formatting_func": _Rule("train", None, None, "Format the rows with map(), before tokenize() or chat()."),
    "max_length": _Rule("train", None, _Pipeline.is_no_longer, "Set it to None, or cut with chat(max_length=)."),
    "packing": _Rule("train", False, _Pipeline.is_packed, _PACK),
    "packing_strategy": _Rule("train", "bfd", _Pipeline.is_packed_as, _PACK),
    "pad_to_multiple_of": _Rule("train", "auto", _Pipeline.pads_to, "Use collate=plait.Pad(pad_id, multiple=)."),
    "pad_token": _Rule("train", None, None, "Use collate=plait.Pad(pad_id)."),
    "padding_free": _Rule("train", False, _Pipeline.is_flattened, "For SFTTrainer, use collate=plait.Flatten()."),
    "precompute_ref_batch_size": _Rule("train", None, None, "The reference model runs on each batch."),
    "precompute_ref_log_probs": _Rule("both", False, None, "The reference model runs on each batch."),
    "shuffle_dataset": _Rule("train", False, _Pipeline.is_shuffled, "Use shuffle()."),
    "truncation_mode": _Rule("train", "keep_start", _Pipeline.keeps_ends, 'Use chat(truncate="left").'),
}

_SAMPLER = "For no_duplicates, give it distinct=True. A Loader has no other sampler; see shuffle and plait.Budget."
_TURNS = 'Use mix(per="batch") with weights. For round_robin, make them equal and pass until="first".'

SENTENCE_TRANSFORMERS = {
    "batch_sampler": _Rule("both", "batch_sampler", _Pipeline.samples_as, _SAMPLER),
    "multi_dataset_batch_sampler": _Rule("train", "proportional", _Pipeline.alternates_as, _TURNS),
}


def check_settings(rules: Mapping[str, _Rule], given: Mapping[str, Any], loader: Loader, use: str, pairs: bool) -> None:
    pipeline = _Pipeline(loader, use, pairs)
    for name, rule in rules.items():
        value: Any = given
        for key in name.split("."):
            value = value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
        if rule.use not in (use, "both") or value is None or value == rule.default:
            continue
        if rule.is_met is None or not rule.is_met(pipeline, value):
            that = "" if rule.is_met is None else " that is not known to do the same"
            raise ConfigError(f"{name}={value!r:.80} cannot work with a Loader{that}. {rule.instead}")
