"""The Trainer's pass over a loader for evaluation, in which every row counts once and padding never."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped, unused-ignore]

from plait.errors import ConfigError
from plait.loader.loader import Loader
from plait.rows.conventions import IGNORED, VALID
from plait.tools.documents import VARLEN
from plait.torch.hosting import FromStart, last_batch, settings_of


class EvaluationBatches(FromStart):
    """`valid` tells which of the model's rows in the current batch are real, and which are padding."""

    def __init__(
        self,
        loader: Loader,
        inputs: Callable[[Any], dict[str, Any]],
        accelerator: Any,
        sides: int,
        peers: int,
        is_opaque: bool,
    ) -> None:
        """`is_opaque` says that the inputs have no padding rows, and that their shapes do not show their rows."""
        super().__init__(loader)
        self._inputs, self._accelerator, self.is_opaque = inputs, accelerator, is_opaque
        self._counts = accelerator.process_index % peers == 0  # one of the ranks that run the same rows
        self.sides = sides  # the model's rows for each of the loader's: 2 for preference pairs
        self.valid = self._all_valid = torch.ones(0, dtype=torch.bool)
        self.rows = 0
        # For each metric, its sum over the targets, and their number.
        self._sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def __iter__(self) -> Iterator[Any]:
        device = self._accelerator.device
        for batch in super().__iter__():
            inputs = self._inputs(batch)
            valid = self._real_rows(batch, inputs)
            flattened = "position_ids" in inputs and len(inputs.get("input_ids", ())) == 1
            if flattened and valid.any() and not valid.all():
                _check_padding_has_no_loss(inputs)
            self.valid = valid.any()[None] if flattened else valid.repeat(self.sides)
            self._all_valid = self._accelerator.gather((self.valid & self._counts).to(device, torch.int32)).bool()
            self.rows += int(self._accelerator.reduce((valid & self._counts).sum().to(device), "sum"))
            yield inputs

    def _real_rows(self, batch: Mapping[str, Any], inputs: Mapping[str, Any]) -> torch.Tensor:
        """For each of the loader's rows, whether it is real. A flattened batch shows only its documents."""
        if self.is_opaque:
            rows, _ = last_batch(self.loader)
            return torch.arange(len(batch[VALID]) if settings_of(self.loader).last == "pad" else rows) < rows
        if settings_of(self.loader).last == "pad":
            if VALID not in batch:
                raise ConfigError(f"collate must keep the column {VALID!r}, which marks the padding.")
            return torch.as_tensor(batch[VALID])
        size = next(len(value) for value in inputs.values() if isinstance(value, torch.Tensor))
        documents = size == 1 and VARLEN[0] in batch
        return torch.ones(len(batch[VARLEN[0]]) - 1 if documents else size // self.sides, dtype=torch.bool)

    def gather(self, tensors: Any) -> Any:
        ours = recursively_apply(lambda tensor: tensor[: len(self.valid)], tensors)
        return recursively_apply(lambda tensor: tensor[self._all_valid], self._accelerator.gather(ours))

    def add(self, metric: str, mean: float, targets: float) -> None:
        self._sums[metric] += torch.tensor([mean * targets if targets else 0, targets], dtype=torch.float64)

    def means(self) -> dict[str, float]:
        ours = {name: self._sums[name].float().to(self._accelerator.device) for name in sorted(self._sums)}
        return {name: float(total / count) for name, (total, count) in self._accelerator.reduce(ours, "sum").items()}


def _check_padding_has_no_loss(flattened: Mapping[str, Any]) -> None:
    """The rows that last="pad" adds cannot be taken out of a joined row. They are its last documents."""
    start = -1 - int(flattened["position_ids"].flatten()[-1])
    if "labels" in flattened and flattened["labels"][0, start:].ne(IGNORED).any():
        raise ConfigError('This collate gives labels to the rows that last="pad" adds. Use plait.Flatten().')
