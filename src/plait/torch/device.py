"""Copying batches to a device before the training loop asks for them."""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch

from plait.errors import ConfigError

Move = Callable[[torch.Tensor], torch.Tensor]


def to_device(device: torch.device | str | int, *, collate: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """A Loader's `collate` that copies each batch's tensors to a device.

    It runs on the loader's thread, so batches are there when asked for and the state is the loader's own.

    Args:
        device: As torch names it. On CUDA, it copies from pinned memory on a stream of its own, for use on the stream
            that is current at this call.
        collate: Your own, which gets each batch first.

    Example:
        >>> data = plait.from_rows({"n": [1, 2]})
        >>> list(plait.Loader(data, 2, format="torch", collate=plait.torch.to_device("cpu")))
        [{'n': tensor([1, 2])}]
    """
    if collate is not None and not callable(collate):
        raise ConfigError(f"collate must be a function, not {collate!r}.")
    try:
        # This also pins "cuda" to the caller's current device, which the loader's thread would not know.
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ConfigError(f"The device {device!r} cannot be used: {error}") from None
    move: Move = partial(torch.Tensor.to, device=target)
    if target.type == "cuda":
        move = partial(_to_cuda, torch.cuda.Stream(target), torch.cuda.current_stream(target))  # type: ignore[no-untyped-call]

    caller = threading.current_thread()

    def to_device(batch: Any) -> Any:
        if target.type == "cuda" and threading.current_thread() is not caller:
            torch.cuda.set_device(target)  # a new thread starts on device 0, and every rank would make a context there
        tensors: list[torch.Tensor] = []
        moved = _moved(batch if collate is None else collate(batch), move, tensors)
        if not tensors:
            raise ConfigError('The batch holds no tensors to copy. Give the Loader format="torch".')
        return moved

    if collate is not None:
        to_device.__wrapped__ = collate  # type: ignore[attr-defined]
    return to_device


def _to_cuda(copying: torch.cuda.Stream, training: torch.cuda.Stream, tensor: torch.Tensor) -> torch.Tensor:
    with torch.cuda.stream(copying):
        moved = (tensor.pin_memory() if tensor.is_cpu else tensor).to(copying.device, non_blocking=True)
    copying.synchronize()  # only the loader's thread waits
    moved.record_stream(training)  # or its memory could be reused while kernels still read it
    return moved


def _moved(node: Any, move: Move, seen: list[torch.Tensor]) -> Any:
    if isinstance(node, torch.Tensor):
        seen.append(node)
        return move(node)
    if isinstance(node, MutableMapping):
        mapping = copy.copy(node)
        mapping.update({key: _moved(value, move, seen) for key, value in node.items()})
        return mapping
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        record = copy.copy(node)
        for field in dataclasses.fields(node):
            object.__setattr__(record, field.name, _moved(getattr(node, field.name), move, seen))
        return record
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))([_moved(value, move, seen) for value in node])
    return node
