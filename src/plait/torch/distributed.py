"""A loader among ranks: which rows are this rank's, and one state or one rollout store for them all."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from plait.errors import ConfigError, StateError, one_of
from plait.loader.loader import Loader
from plait.loader.state import merge_states
from plait.tools.rollouts import RolloutStore


def data_parallel(ranks: dist.ProcessGroup | DeviceMesh, /, *dimensions: str) -> dict[str, int]:
    """A dict of `rank` and `world_size` for a Loader, where some processes must get the same rows.

    Args:
        ranks: The data-parallel process group, or a device mesh.
        *dimensions: The names of the mesh's data-parallel dimensions, unless it has only one. Ranks that differ only
            along the others get the same rows.

    Example:
        >>> ranks = plait.torch.data_parallel(mesh, "dp_replicate", "dp_shard")  # doctest: +SKIP
        >>> loader = plait.Loader(data, 512, **ranks)  # doctest: +SKIP
    """
    if isinstance(ranks, dist.ProcessGroup):
        if dimensions:
            raise ConfigError(f"A process group has no dimensions, so {dimensions} can name none.")
        return {"rank": ranks.rank(), "world_size": ranks.size()}
    if not isinstance(ranks, DeviceMesh):
        raise ConfigError(f"data_parallel takes a group or mesh that this rank is in, not {ranks!r:.80}.")
    names, place = ranks.mesh_dim_names or (), ranks.get_coordinate()
    if place is None:
        raise ConfigError(f"Rank {dist.get_rank()} is not in the mesh {ranks}.")
    if len(set(dimensions)) < len(dimensions) or (not dimensions and ranks.ndim > 1):
        raise ConfigError(
            f"Name each data-parallel dimension of this mesh once, as in data_parallel(mesh, 'dp'). It has "
            f"{names or 'no mesh_dim_names'}."
        )
    rank, size = 0, 1
    for axis in sorted(names.index(one_of("A dimension", name, names)) for name in dimensions) or [0]:
        rank, size = rank * ranks.size(axis) + place[axis], size * ranks.size(axis)
    return {"rank": rank, "world_size": size}


def gather_state(loader: Loader, *, group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """All ranks' states as one, in plain JSON, so that no rank has to catch up after a load.

    Every rank must call it at the same step. With NCCL, call `torch.cuda.set_device` first.

    Args:
        loader: This rank's Loader.
        group: The process group of the ranks that have a loader; by default all.

    Example:
        >>> loader = plait.Loader(plait.from_rows({"n": range(8)}), 2)
        >>> loader.load_state_dict(plait.torch.gather_state(loader))
    """
    return merge_across_ranks(require_loader("gather_state", loader).state_dict(), group)


def gather_store(
    store: RolloutStore, *, group: dist.ProcessGroup | None = None, shared_ids: str = "raise"
) -> RolloutStore:
    """A new store with all ranks' rollouts, in the order of the ranks and with all their capacity.

    Args:
        store: This rank's RolloutStore, if only an empty one.
        group: The process group, every rank of which must call it; by default all ranks.
        shared_ids: What a group id on several ranks means: "raise", "join" or "rename", as in `RolloutStore.load`.

    Example:
        >>> store = plait.RolloutStore()
        >>> dropped = store.push([{"reward": 1}])
        >>> list(plait.torch.gather_store(store))
        [{'reward': 1}]
    """
    if isinstance(group, str):
        raise ConfigError(f"Here group= is a process group. Leave out {group!r}: the store keeps its own field.")
    # A rank that has no store still takes part, so that all raise the error and none is left waiting.
    own = store._saved() if isinstance(store, RolloutStore) else type(store).__name__
    ranks, parts = [0], [own]
    if dist.is_initialized():
        if dist.get_rank(group) < 0:
            raise ConfigError(f"gather_store takes a group that this rank is in, and {dist.get_rank()} is not.")
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        parts *= len(ranks)
        dist.all_gather_object(parts, own, group)
    stores = {}
    for rank, part in zip(ranks, parts, strict=True):
        if isinstance(part, str):
            raise ConfigError(f"gather_store takes a RolloutStore, if only an empty one, but rank {rank} gave {part}.")
        stores[f"rank {rank}"] = part
    return RolloutStore._joined(stores, shared_ids)


class WholeState:
    """Stands in for a loader in code that calls `state_dict` itself, and gives it what `gather_state` does.

    Args:
        loader: This rank's Loader.
        group: The process group, every rank of which must take part in saving and loading; by default all ranks.

    Example:
        >>> accelerator.register_for_checkpointing(plait.torch.WholeState(loader))  # doctest: +SKIP
    """

    def __init__(self, loader: Loader, *, group: dist.ProcessGroup | None = None) -> None:
        self._loader, self._group = require_loader("WholeState", loader), group

    def state_dict(self) -> dict[str, str]:
        """All ranks' states, as JSON text under one key. Every rank must call it at the same step.

        Example:
            >>> list(plait.torch.WholeState(plait.Loader(plait.from_rows({"n": range(8)}), 2)).state_dict())
            ['json']
        """
        # A distributed checkpoint loads only the keys that a fresh state has, and stored ones have this key.
        return {"json": json.dumps(gather_state(self._loader, group=self._group))}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        """Has the loader go on from a saved state, on any number of ranks.

        Args:
            state: The `state_dict()` of a WholeState, and not that of a Loader.

        Example:
            >>> whole = plait.torch.WholeState(plait.Loader(plait.from_rows({"n": range(8)}), 2))
            >>> whole.load_state_dict(whole.state_dict())
        """
        try:
            whole = json.loads(state["json"])
        except (KeyError, TypeError, ValueError):
            raise StateError(f"This state is damaged, or is not a WholeState's: {state!r:.80}") from None
        self._loader.load_state_dict(whole)


def merge_across_ranks(state: dict[str, Any], group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    if not dist.is_initialized():
        return merge_states([state])
    states = [state] * dist.get_world_size(group)
    dist.all_gather_object(states, state, group)
    return merge_states(states)


def require_loader(name: str, loader: Any) -> Loader:
    if not isinstance(loader, Loader):
        raise ConfigError(f"{name} takes a plait.Loader, not {type(loader).__name__}.")
    return loader
