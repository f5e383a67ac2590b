"""Loaders in the Hugging Face Trainer, which would otherwise split them again and resume by replay."""

from __future__ import annotations

import json
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from accelerate.utils import recursively_apply  # type: ignore[import-untyped, unused-ignore]

from plait.dataset import Dataset
from plait.errors import ConfigError, StateError
from plait.loader.loader import Loader
from plait.tools.documents import VARLEN
from plait.tools.microbatches import microbatches
from plait.torch import prompts, sentence_transformers, trl
from plait.torch.agreement import check_batches, check_context_parallel, check_loader, peers_of
from plait.torch.compatibility import positional_names, require
from plait.torch.distributed import merge_across_ranks
from plait.torch.epochs import TrainingBatches, epochs_trained, progress_in, updates_in_epochs
from plait.torch.evaluation import EvaluationBatches
from plait.torch.generations import (
    Generations,
    Pass,
    Progress,
    PromptEvaluation,
    check_prompts_loader,
    check_ranks_agree,
)
from plait.torch.hosting import last_batch, rows_in_epoch, settings_of
from plait.torch.inputs import check_has_labels, model_inputs
from plait.torch.weights import Share, items_in, own_count, shares_of, weighed

_STATE_FILE = "plait.json"
_PROGRESS_FILE = "plait_generation.json"

_State = tuple[dict[str, Any], Progress | None]

# What this class overrides or calls, beyond the Trainer's documented methods.
_HOOKS = (
    "_finalize_training",
    "_get_num_items_in_batch",
    "_init_training_state",
    "_inner_training_loop",
    "_prepare_context_parallel_inputs",
    "_run_epoch",
    "_save_optimizer_and_scheduler",
    "_set_signature_columns_if_needed",
    "_track_num_input_tokens",
    "_validate_args",
    "get_batch_samples",
    "get_cp_size",
    "get_resumed_dataloader",
    "get_tp_size",
    "loss_is_scaled_for_ga",
    "set_initial_training_values",
)

_Base: Any = transformers.Trainer  # its methods are only partly typed


class Trainer(_Base):  # type: ignore[misc]
    """transformers' Trainer, which also takes a `plait.Loader` wherever it takes a dataset.

    Each of the loader's batches is one forward pass, so its `global_batch_size` is the per-device size times the
    data-parallel ranks. Its state is saved in each checkpoint, as plait.json. It combines with TRL's SFTTrainer and
    DPOTrainer, and with the trainers of sentence-transformers: `class Mine(plait.torch.Trainer, trl.SFTTrainer)`. With
    GRPOTrainer and RLOOTrainer, a batch is one generation's prompts, and the Loader has world_size=1.

    With `split_batches`, `global_batch_size` is the per-device size. Of a Schedule of sizes, only the first must agree.
    A column named `label` becomes `labels`. `num_items_in_batch` counts the one batch, and the mean loss that results
    is weighed by its share of the step. A subclass that weighs its own loss sets `loss_is_scaled_for_ga = True`, and
    gets the whole step's count.

    With `Flatten`, `compute_metrics` gets one row for each rank's batch, in which the labels of the rows that
    `last="pad"` adds are -100. Under context parallelism, an evaluation runs whole rows on each rank.

    Args:
        *args: Those of transformers' Trainer, or of the subclass that it is combined with.
        **kwargs: Likewise. `train_dataset` and `eval_dataset` may be Loaders.

    Example:
        >>> size = args.per_device_train_batch_size * args.world_size  # doctest: +SKIP
        >>> loader = plait.Loader(chats, size, last="drop", format="torch", collate=plait.Pad(0))  # doctest: +SKIP
        >>> plait.torch.Trainer(model, args, train_dataset=loader).train()  # doctest: +SKIP
    """

    gather_function: Callable[[Any], Any]
    train_dataset: Any
    _signature_columns: list[str] | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if theirs := [each for each in cls.__mro__[: cls.__mro__.index(Trainer)] if each.__module__.startswith("trl.")]:
            raise ConfigError(f"Put plait's first: class {cls.__name__}(plait.torch.Trainer, {theirs[0].__name__}).")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require("transformers", _Base, _HOOKS)
        self._trl = trl.trl_base(self)
        self._on_pairs = self._trl is not None and self._trl.__name__ == "DPOTrainer"
        self._generates = trl.generates(self._trl)
        self._embeds = sentence_transformers.is_base_of(self)
        bases = type(self).__mro__
        names = positional_names(bases[bases.index(Trainer) + 1 :])
        if (self._trl or self._embeds) and len(args) <= len(names):
            args, kwargs = (), dict(**dict(zip(names, args, strict=False)), **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        for name in "train_dataset", "eval_dataset":
            if isinstance(given.get(name), Dataset):
                raise ConfigError(f"{name} is a plait dataset. Give the Trainer a plait.Loader of it.")
        self._preparers = {name: given.get(name) for name in ("data_collator", "formatting_func")}
        self._first_state: tuple[Loader, dict[str, Any]] | None = None
        self._checkpoint: Any = None  # the TrainerState that this call of train() resumes from
        self._step_begun: tuple[int, _State] | None = None  # global_step, and the state before its batches
        self._generations: Generations | None = None  # of the latest call of train()
        self._evaluation: EvaluationBatches | None = None
        self._shares: deque[Share] = deque()  # of this optimizer step's batches that are still to be trained on
        self._rows_trained = 0  # by this rank, in this call of train()
        self._eval_names: dict[Loader, str] = {}  # their keys in a dict of loaders

        loaders = {name: each for name, each in kwargs.items() if self._trl and isinstance(each, Loader)}
        for name, loader in loaders.items():  # before TRL acts on its settings
            trl.check(self._trl, given.get("args"), self._preparers, loader, name.removesuffix("_dataset"))
        multiple = getattr(given.get("args"), "pad_to_multiple_of", None)
        self._stand_in = None
        if loaders:
            self._stand_in = prompts.stand_in(loaders.get("train_dataset")) if self._generates else trl.stand_in()
        withheld = sentence_transformers.withheld(kwargs) if self._embeds else {}
        super().__init__(*args, **kwargs | dict.fromkeys(loaders, self._stand_in) | withheld)
        for name in withheld:
            setattr(self, name, self.preprocess_dataset(kwargs[name], name.removesuffix("_dataset")))
        for name, loader in loaders.items():
            setattr(self, name, loader)
        if "train_dataset" in loaders and not self._generates:
            self.args.pad_to_multiple_of = multiple  # TRL has turned "auto" into a number, which nobody asked for
        require("transformers", self, ("_loss_shifts_labels", "_signature_columns"))

    def _validate_args(self) -> None:
        """It would ask for the length, which may measure the data. A checkpoint's state must be loaded before that."""
        dataset = self.train_dataset
        self.train_dataset = None if isinstance(dataset, Loader) else dataset
        super()._validate_args()
        self.train_dataset = dataset

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL calls this to tokenize each dataset, which a Loader's pipeline has done."""
        if isinstance(dataset, Loader) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is self._stand_in:
            raise ConfigError("precompute_ref_log_probs=True cannot work with a Loader. Set it to False.")
        return super()._precompute_ref_logps(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: Mapping[str, Any], *args: Any) -> None:
        """SFTTrainer reads each dataset's columns here. A Loader's are checked in each batch."""
        others = {name: each for name, each in datasets.items() if not isinstance(each, Loader)}
        super()._reject_skip_prepare_without_labels(others, *args)

    def preprocess_dataset(self, dataset: Any = None, dataset_name: str | None = None) -> Any:
        """sentence-transformers calls this to give the rows of each dataset in a dict their key."""
        if isinstance(dataset, Loader):
            return dataset
        if not sentence_transformers.has_loader(dataset):
            return super().preprocess_dataset(dataset, dataset_name)
        self._eval_names.update({each: name for name, each in dataset.items() if isinstance(each, Loader)})
        others = {name: each for name, each in dataset.items() if not isinstance(each, Loader)}
        return {**dataset, **super().preprocess_dataset(sentence_transformers.as_datasets(others), dataset_name)}

    def get_train_dataloader(self) -> Any:
        loader, args = self.train_dataset, self.args
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        inputs = self._checked(loader, "train")
        if args.eval_strategy != "no":  # now, and not after hours of training
            for each in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
                if isinstance(each, Loader):
                    self._checked(each, "eval")
                    each._begun()  # it is measured, which finds a chat that is too long
        if self._generates:
            batches: TrainingBatches = Generations(self, loader)
            if self.is_in_train and self._generations is not None:
                batches = self._generations
        else:
            batches = TrainingBatches(loader, inputs if self._embeds else lambda b: check_has_labels(self, inputs(b)))
        stop = settings_of(loader).steps
        wanted = math.ceil(args.max_steps * args.gradient_accumulation_steps / batches.passes)
        if stop is not None and wanted > stop:
            raise ConfigError(
                f"The Trainer plans for {wanted} batches, but the loader ends at steps={stop}. Leave steps= out."
            )
        return batches

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None = None, **kwargs: Any) -> Any:
        loader, folder = self.train_dataset, resume_from_checkpoint
        self._shares, self._rows_trained, self._generations = deque(), 0, None
        if isinstance(loader, Loader):
            self._step_begun = None
            self._checkpoint = folder and transformers.TrainerState.load_from_json(f"{folder}/trainer_state.json")
            # The Trainer counts from 0 in each call of train(), so each starts from the same place.
            state = self._first_state[1] if self._first_state and self._first_state[0] is loader else None
            if state is None:
                self._first_state = loader, loader.state_dict()
            progress = None
            if folder and not self.args.ignore_data_skip:
                state = _read(Path(folder, _STATE_FILE), Any)
                progress = _read(Path(folder, _PROGRESS_FILE), Progress) if self._generates else None
            if state is not None:
                loader.load_state_dict(state)
            if self._generates:
                self._checked(loader, "train")
                check_ranks_agree(loader)
                self._generations = Generations(self, loader, progress)
        return super()._inner_training_loop(*args, resume_from_checkpoint=folder, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The Trainer's own take every epoch to be as long as the first."""
        ours = isinstance(dataloader, TrainingBatches)
        if ours and not dataloader.sized and args.max_steps <= 0:
            raise ConfigError("This loader has no length, so num_train_epochs cannot be planned. Set max_steps.")
        values = super().set_initial_training_values(args, dataloader)
        epochs, updates, examples, samples, step_rows, batches, max_steps = values
        if ours:  # these two are only logged
            examples = self.num_examples(dataloader)
            step_rows = step_rows if settings_of(dataloader.loader).batch_size else _Unknown()
        if ours and args.max_steps <= 0:
            max_steps = updates_in_epochs(dataloader, args, self._checkpoint)
        elif ours:
            epochs = sys.maxsize  # as for data without a length: max_steps ends the run
        return epochs, updates, examples, samples, step_rows, batches, max_steps

    def num_examples(self, dataloader: Any) -> Any:
        if not isinstance(dataloader, TrainingBatches | EvaluationBatches):
            return super().num_examples(dataloader)
        return rows_in_epoch(dataloader.loader) or _Unknown()

    def _finalize_training(self, trial: Any, num_train_samples: float, start_time: float) -> Any:
        """For the samples in a second, it takes the part of `num_train_samples` that this call's steps stand for."""
        if isinstance(self.train_dataset, Loader):
            rows = int(self.accelerator.reduce(torch.tensor(self._rows_trained, device=self.args.device), "sum"))
            steps = self.state.global_step - self._initial_global_step
            num_train_samples = rows / peers_of(self) * self.state.max_steps / max(steps, 1)
        self._shares.clear()
        return super()._finalize_training(trial, num_train_samples, start_time)

    def _init_training_state(self, max_steps: int, updates_per_epoch: int, *args: Any) -> Any:
        trained, loader = super()._init_training_state(max_steps, updates_per_epoch, *args), self.train_dataset
        if not isinstance(loader, Loader):
            return trained
        batches = TrainingBatches(loader, dict) if self._generations is None else self._generations
        if not batches.sized:
            return trained
        if self.args.max_steps > 0:  # what the progress bar shows
            self.state.num_train_epochs = math.ceil(max_steps / updates_per_epoch)
        return epochs_trained(batches, self.args, self._checkpoint), 0  # _run_epoch finds the place in the epoch

    def _run_epoch(self, **given: Any) -> None:
        batches = given["train_dataloader"]
        if isinstance(batches, TrainingBatches) and batches.sized:
            steps, step = next(batches.epochs_ahead(), None), batches.step
            if steps is None or self.state.global_step >= self.state.max_steps:
                self.control.should_training_stop = True
                return
            if given["resume_from_checkpoint"] is None or given["epoch"] != given["epochs_trained"]:
                steps = range(step, steps.stop)  # only after a resume can the Trainer begin within an epoch
            accumulation = self.args.gradient_accumulation_steps
            done, given["num_update_steps_per_epoch"], given["steps_in_epoch"] = progress_in(steps, step, accumulation)
            given["steps_trained_in_current_epoch"] = done * accumulation
        super()._run_epoch(**given)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingBatches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Takes all the batches of an optimizer step. Until that step is done, a checkpoint must not count them."""
        if not isinstance(self.train_dataset, Loader):
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        before, rows = self._step_begun, []

        def counted() -> Iterator[Any]:
            for batch in epoch_iterator:
                rows.append(last_batch(self.train_dataset)[0])
                yield batch

        self._step_begun = self.state.global_step, self._trained_state()
        batches, items = super().get_batch_samples(counted(), *args, **kwargs)
        if not batches:
            self._step_begun = before
        if self._generates:  # TRL weighs these losses itself, and its samples are the completions
            self._shares = deque(Share(self.args.train_batch_size, 0, 1) for _ in batches)
        else:
            self._shares = deque(shares_of(self, batches, rows[: len(batches)]))
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._generations is not None:
            with self._generations.buffer.at(inputs.number) if isinstance(inputs, Pass) else nullcontext():
                return super().training_step(model, inputs, num_items_in_batch)
        if not self._shares or self.loss_is_scaled_for_ga:  # with that, a subclass says that it weighs its loss itself
            return super().training_step(model, inputs, num_items_in_batch)
        with weighed(self, self._shares[0]):
            return super().training_step(model, inputs, own_count(self._shares[0], num_items_in_batch))

    def _trained_state(self) -> _State:
        """The loader's state as of the last finished optimizer step."""
        if self._step_begun and self._step_begun[0] == self.state.global_step:
            return self._step_begun[1]
        return (self.train_dataset.state_dict(), None) if self._generations is None else self._generations.state()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if isinstance(self.train_dataset, Loader):
            state, progress = self._trained_state()
            files = {_STATE_FILE: merge_across_ranks(state)}
            if progress is not None:
                files[_PROGRESS_FILE] = msgspec.to_builtins(progress.of_all_ranks())
            if self.args.should_save:
                for name, content in files.items():
                    Path(output_dir, name).write_text(json.dumps(content))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(name := chosen, str) and isinstance(chosen := self.eval_dataset[name], Loader):
            self._eval_names[chosen] = name
        return (
            self.get_test_dataloader(chosen)
            if isinstance(chosen, Loader)
            else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        inputs, sides = self._checked(test_dataset, "eval"), 2 if self._on_pairs else 1
        if self._generates:
            return PromptEvaluation(self, test_dataset)
        return EvaluationBatches(test_dataset, inputs, self.accelerator, sides, peers_of(self), self._embeds)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """With a Loader, every row counts once and the loss is the mean over all target tokens."""
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, *options)
        usual = self.gather_function
        self._evaluation, self.gather_function = dataloader, dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *options)
        finally:
            self._evaluation, self.gather_function = None, usual
        means = dataloader.means()
        if "loss" in means:
            output.metrics[f"{metric_key_prefix}_loss"] = means.pop("loss")
        if self._trl:  # its log() reports these
            self._metrics["eval"].update({name: [mean] for name, mean in means.items()})
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        evaluation = self._evaluation
        if evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        if isinstance(evaluation, PromptEvaluation):
            return evaluation.score(partial(super().prediction_step, model, inputs, *args, **kwargs))
        # A rank that has only padding runs one row of it, since sharded models need every rank in each pass.
        real, run = int(evaluation.valid.sum()), evaluation.valid.cpu().clone()
        run.view(evaluation.sides, -1)[:, 0] = True
        if run.all() or evaluation.is_opaque:
            rows = inputs
        elif self._on_pairs:
            rows = {name: value[run] for name, value in inputs.items()}
        else:
            rows = microbatches(inputs, int(run.sum()))[0]
        with trl.rank_by_rank(self.accelerator) if self._trl else nullcontext():
            loss, *outputs = super().prediction_step(model, rows, *args, **kwargs)
        means = {} if loss is None else {"loss": float(loss)}
        if self._trl:  # it has noted this batch's metrics; num_tokens is a count of the training so far
            noted = self._metrics["eval"]
            means |= {name: noted.pop(name)[-1] for name in list(noted) if name != "num_tokens"}
        for name, mean in means.items():
            evaluation.add(name, mean, self._weight(name, rows, real) if real else 0)
        if not run.all():  # gathering needs as many rows on every rank
            outputs = recursively_apply(lambda tensor: tensor[run.cumsum(0) - 1], outputs)
        # The loop gathers the loss once for each row, but repeats it only per_device_eval_batch_size times.
        return None if loss is None else loss.repeat(len(run)), *outputs

    def _weight(self, metric: str, batch: Mapping[str, Any], rows: int) -> int:
        if self._on_pairs:
            return trl.pair_weight(metric, batch)
        return items_in(self, batch, rows)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._evaluation is None:  # it would take the first batch's columns for those of all
            labeled = [batch for batch in batch_samples if "labels" in batch]
            return super()._get_num_items_in_batch(labeled or batch_samples, device)
        # In evaluation each rank's loss stays its own mean, to be weighed later. A model takes the mean by itself.
        if self.compute_loss_func is None or "labels" not in batch_samples[0]:
            return None
        scale = self.args.world_size // self.get_tp_size() if self.args.average_tokens_across_devices else 1
        items = items_in(self, batch_samples[0], len(batch_samples[0]["labels"]))
        return torch.tensor(items * scale, device=device)  # compute_loss multiplies by it

    def _prepare_context_parallel_inputs(self, model: Any, inputs: Any) -> Any:
        """An evaluation runs whole rows, since the loss and the logits of a rank's share are not those of the rows."""
        if self._evaluation is not None:
            return nullcontext, inputs
        return super()._prepare_context_parallel_inputs(model, inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """The loop calls this once for each batch that it has trained on."""
        self._rows_trained += self._shares.popleft().rows if self._shares else 0
        real = getattr(inputs, "real_tokens", None)
        super()._track_num_input_tokens(inputs if real is None else {**inputs, "attention_mask": real})

    def _checked(self, loader: Loader, use: str) -> Callable[[Any], dict[str, Any]]:
        """Refuses a loader that cannot work, or gives the function that makes the model's inputs of its batches."""
        check_loader(self, loader, use)
        (check_prompts_loader if self._generates else check_batches)(self, loader, use)
        if self._embeds:
            return sentence_transformers.Features(self, loader, use, self._eval_names.get(loader))
        if self._trl:
            trl.check(self._trl, self.args, self._preparers, loader, use)
            require("trl", self, ("_metrics",))
        return partial(self._inputs, loader)

    def _inputs(self, loader: Loader, batch: Any) -> dict[str, Any]:
        inputs = model_inputs(self, loader, batch)
        if self._trl:
            trl.check_length(inputs, self.args)
        if self.get_cp_size() > 1:
            check_context_parallel(inputs)
        if self.args.include_num_input_tokens_seen == "non_padding":
            return _MarkedInputs.of(inputs, batch)
        return inputs


class _Unknown(int):
    """Stands in the Trainer's log for a count that it would make up."""

    def __format__(self, _: str) -> str:
        return "not known in advance"


class _MarkedInputs(dict[str, Any]):
    """Packed and flattened rows have no mask. The Trainer would then count by the tokenizer's pad_token."""

    real_tokens: torch.Tensor | None = None

    @classmethod
    def of(cls, inputs: Mapping[str, Any], batch: Mapping[str, Any]) -> _MarkedInputs:
        marked = cls(inputs)
        if "segment_ids" in batch and "position_ids" in batch:  # from pack; BERT has segment_ids of another kind
            marked.real_tokens = batch["segment_ids"] != 0
        elif VARLEN[0] in batch:
            marked.real_tokens = torch.ones_like(batch["input_ids"])
        return marked


def _read(path: Path, kind: Any) -> Any:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StateError(
            f"Cannot read the loader's state, {path}: {error}. Resume from another checkpoint, or set "
            "ignore_data_skip=True to start the data anew."
        ) from None
