"""Loaders in the Hugging Face Trainer, which would otherwise split them again and resume by replay."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply  # type: ignore[import-untyped, unused-ignore]

from plait.errors import ConfigError, StateError
from plait.loader.loader import Loader
from plait.rows.conventions import IGNORED, VALID
from plait.tools.microbatches import microbatches
from plait.torch.distributed import gather_state
from plait.torch.hosting import FromStart, check_ranks, rest_of_epoch, settings_of

_STATE_FILE = "plait.json"

# Settings that act on a DataLoader, and so could only be ignored: each one's default, and what to do instead.
_REFUSED = {
    "auto_find_batch_size": (False, "Choose the Loader's global_batch_size."),
    "batch_eval_metrics": (False, "Shrink the logits with preprocess_logits_for_metrics."),
    "dataloader_num_workers": (0, "A Loader has threads of its own; see also map(processes=)."),
    "train_sampling_strategy": ("random", "The dataset decides the order; see shuffle and group_by_length."),
}

_Base: Any = transformers.Trainer  # its methods are only partly typed


class Trainer(_Base):  # type: ignore[misc]
    """transformers' Trainer, which also takes a `plait.Loader` wherever it takes a dataset.

    Each of the loader's batches is one forward pass. Its state is saved in each checkpoint, as plait.json.
    """

    gather_function: Callable[[Any], Any]

    def __init__(self, model: Any = None, args: Any = None, data_collator: Any = None, *rest: Any, **more: Any) -> None:
        if not hasattr(_Base, "get_resumed_dataloader"):
            raise ConfigError(f"transformers {transformers.__version__} is too old for this. Upgrade to 5.27.")
        super().__init__(model, args, data_collator, *rest, **more)
        self._has_collator = data_collator is not None
        self._first_state: tuple[Loader, dict[str, Any]] | None = None
        self._evaluation: _EvaluationBatches | None = None

    def get_train_dataloader(self) -> Any:
        loader, args = self.train_dataset, self.args
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        self._check(loader, "train", args.train_batch_size, "drop")
        stop = settings_of(loader).steps
        if stop is not None:
            by_steps = args.max_steps * args.gradient_accumulation_steps
            wanted = by_steps if args.max_steps > 0 else args.num_train_epochs * len(loader)
            if wanted > stop:
                raise ConfigError(
                    f"The Trainer plans for {wanted:g} batches, but the loader ends at steps={stop}. Leave "
                    "steps= out, and set max_steps."
                )
        # The Trainer counts from 0 in each call of train(), so each starts from the same place.
        if self._first_state is None or self._first_state[0] is not loader:
            self._first_state = loader, loader.state_dict()
        return _TrainingBatches(loader, self._inputs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._first_state is not None and self._first_state[0] is self.train_dataset:
            self.train_dataset.load_state_dict(self._first_state[1])
        return super().train(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _TrainingBatches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if isinstance(self.train_dataset, Loader):
            state = gather_state(self.train_dataset)
            if self.args.should_save:
                Path(output_dir, _STATE_FILE).write_text(json.dumps(state))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(self.train_dataset, Loader) and checkpoint and not self.args.ignore_data_skip:
            path = Path(checkpoint, _STATE_FILE)
            try:
                state = json.loads(path.read_bytes())
            except (OSError, ValueError) as error:
                raise StateError(
                    f"Cannot read the loader's state, {path}: {error}. Resume from another checkpoint, or set "
                    "ignore_data_skip=True to start the data anew."
                ) from None
            self.train_dataset.load_state_dict(state)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return (
            self.get_test_dataloader(chosen)
            if isinstance(chosen, Loader)
            else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        if test_dataset is self.train_dataset:
            raise ConfigError("Evaluating would move the training loader. Make a second Loader for it.")
        if settings_of(test_dataset).endless:
            raise ConfigError("An evaluation of this loader would never end. Leave out repeat(), or pass steps=.")
        self._check(test_dataset, "eval", self.args.eval_batch_size, "pad")
        return _EvaluationBatches(test_dataset, self._inputs, self.accelerator)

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
        if not isinstance(dataloader, _EvaluationBatches):
            return super().evaluation_loop(dataloader, *options)
        usual = self.gather_function
        self._evaluation, self.gather_function = dataloader, dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *options)
        finally:
            self._evaluation, self.gather_function = None, usual
        if f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = dataloader.mean_loss()
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        evaluation = self._evaluation
        if evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        # A rank that has only padding runs one row of it, since sharded models need every rank in each pass.
        real, size = int(evaluation.valid.sum()), len(evaluation.valid)
        rows = inputs if real == size else microbatches(inputs, max(real, 1))[0]
        loss, *outputs = super().prediction_step(model, rows, *args, **kwargs)
        if loss is not None and real:
            evaluation.add_loss(float(loss), self._targets(rows) if "labels" in rows else real)
        if real < size:  # gathering needs as many rows on every rank
            padded = torch.arange(size) * evaluation.valid.cpu()
            outputs = recursively_apply(lambda tensor: tensor[padded], outputs)
        return loss, *outputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._evaluation is None:
            return super()._get_num_items_in_batch(batch_samples, device)
        # In evaluation each rank's loss stays its own mean, to be weighed later. A model takes the mean by itself.
        if self.compute_loss_func is None or "labels" not in batch_samples[0]:
            return None
        scale = self.args.world_size // self.get_tp_size() if self.args.average_tokens_across_devices else 1
        return torch.tensor(self._targets(batch_samples[0]) * scale, device=device)  # compute_loss multiplies by it

    def _targets(self, batch: Mapping[str, Any]) -> int:
        labels = batch["labels"][..., 1:] if self._loss_shifts_labels else batch["labels"]
        return int(labels.ne(IGNORED).sum())

    def _check(self, loader: Loader, use: str, rows: int, last: str) -> None:
        args, ours = self.args, settings_of(loader)
        peers = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        ranks = args.world_size // peers
        advice = "Make it after the TrainingArguments; with a mesh, see data_parallel."
        check_ranks(loader, ranks, args.process_index if peers == 1 else None, advice)
        if ours.batch_size != rows * ranks:
            raise ConfigError(
                f"The loader's global batch has {ours.batch_size} rows, but per_device_{use}_batch_size makes "
                f"it {rows * ranks} on {ranks} rank(s). Make them agree; gradient accumulation comes on top."
            )
        dropping = args.dataloader_drop_last and ours.last != "drop"
        if dropping or (ours.last == "keep" and ranks > 1) or (ours.last == "pad" and use == "train"):
            why = "dataloader_drop_last is set" if dropping else f'The Trainer cannot {use} on last="{ours.last}"'
            raise ConfigError(f'{why} here. Give the Loader last="{"drop" if dropping else last}".')
        if self._has_collator:
            raise ConfigError("A Loader's batches are whole already. Give it collate= in place of data_collator.")
        for name, (default, instead) in _REFUSED.items():
            if getattr(args, name) != default:
                raise ConfigError(f"{name}={getattr(args, name)!r} cannot work with a Loader. {instead}")

    def _inputs(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise ConfigError(f"The Trainer needs each batch as a dict, not {type(batch).__name__}.")
        self._set_signature_columns_if_needed()
        wanted = self._signature_columns if self.args.remove_unused_columns else batch
        inputs = {name: value for name, value in batch.items() if name in wanted and name != VALID}
        if not any(isinstance(value, torch.Tensor) for value in inputs.values()):
            raise ConfigError(
                f'None of {list(batch)} is a tensor that the model takes. Give the Loader format="torch" '
                "and, unless the rows are packed, collate=plait.Pad(pad_id)."
            )
        return inputs


class _TrainingBatches:
    """The epochs end to end: the Trainer counts out each one's batches itself."""

    def __init__(self, loader: Loader, inputs: Callable[[Any], dict[str, Any]]) -> None:
        self._loader, self._inputs = loader, inputs

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = None
        while step != self._loader.step:
            step = self._loader.step
            yield from map(self._inputs, rest_of_epoch(self._loader))


class _EvaluationBatches(FromStart):
    """One pass over a loader. `valid` tells which rows of the current batch are real, and which are padding."""

    def __init__(self, loader: Loader, inputs: Callable[[Any], dict[str, Any]], accelerator: Any) -> None:
        super().__init__(loader)
        self._inputs, self._accelerator = inputs, accelerator
        self.valid = self._all_valid = torch.ones(0, dtype=torch.bool)
        self.rows = 0
        self._sums = torch.zeros(2, dtype=torch.float64)  # the loss summed over the targets, and their number

    def __iter__(self) -> Iterator[dict[str, Any]]:
        padded = settings_of(self.loader).last == "pad"
        for batch in super().__iter__():
            inputs = self._inputs(batch)
            if padded and VALID not in batch:
                raise ConfigError(f"collate must keep the column {VALID!r}, which marks the padding.")
            size = next(len(value) for value in inputs.values() if isinstance(value, torch.Tensor))
            self.valid = torch.as_tensor(batch[VALID]) if padded else torch.ones(size, dtype=torch.bool)
            self._all_valid = self._accelerator.gather(self.valid.to(self._accelerator.device, torch.int32)).bool()
            self.rows += int(self._all_valid.sum())
            yield inputs

    def gather(self, tensors: Any) -> Any:
        valid = self._all_valid
        return recursively_apply(lambda tensor: tensor[: len(valid)][valid], self._accelerator.gather(tensors))

    def add_loss(self, mean: float, targets: int) -> None:
        if targets:
            self._sums += torch.tensor([mean * targets, targets], dtype=torch.float64)

    def mean_loss(self) -> float:
        loss, targets = self._accelerator.reduce(self._sums.float().to(self._accelerator.device), "sum")
        return float(loss / targets)
