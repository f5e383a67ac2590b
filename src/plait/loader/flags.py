"""A setting for the model that travels in a batch of tensors. Only such batches import this file."""

from __future__ import annotations

import torch


class Flags(torch.Tensor):
    """It has a value for each row, so that it is moved, cut and joined like any column. A model reads it as one."""

    @staticmethod
    def off(rows: int) -> Flags:
        return torch.zeros(rows, dtype=torch.bool).as_subclass(Flags)

    def __bool__(self) -> bool:
        return bool(self.any().item())
