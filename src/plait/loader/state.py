"""A loader's state as plain JSON: writing it quickly, and reading one rank's or all ranks' back."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import xxhash

from plait.errors import StateError
from plait.loader.history import History

FORMAT = 1  # the keys and their meaning
ORDER = 1  # everything that decides which row comes when

Cursor = list[int | str]


class State(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int
    order: int
    step: int
    epoch: int
    epoch_start: int  # the tick at which this epoch began
    first_lane: int
    cursors: list[Cursor]  # for each lane from the first; none in an indexed pipeline
    history: History = msgspec.field(name="setup")
    checksum: str

    @property
    def tick(self) -> int:
        """An epoch may begin among the batches that are skipped before this step."""
        return max(self.history.tick_at(self.step), self.epoch_start)


class StateWriter:
    def __init__(self, history: History) -> None:
        text = json.dumps(msgspec.to_builtins(history), sort_keys=True, separators=(",", ":")).encode()
        self._history, self._digest = json.loads(text), xxhash.xxh3_64_intdigest(text)
        self._mixes = [index for index, chain in enumerate(history.chains) if chain.weights]
        self._other_lists = [  # by the index of their chain, if they are in one
            (index, name)
            for index, owner in [(None, self._history), *enumerate(self._history["chains"])]
            for name, value in owner.items()
            if type(value) is list and name not in ("batch_sizes", "chains", "path", "weights")
        ]

    def write(self, step: int, epoch: int, epoch_start: int, first_lane: int, cursors: list[Cursor]) -> dict[str, Any]:
        moving = msgspec.json.encode((step, epoch, epoch_start, first_lane, cursors))
        return {
            "format": FORMAT,
            "order": ORDER,
            "step": step,
            "epoch": epoch,
            "epoch_start": epoch_start,
            "first_lane": first_lane,
            "cursors": cursors,
            "setup": self._copy_of_history(),
            "checksum": xxhash.xxh3_64_hexdigest(moving, self._digest),
        }

    def _copy_of_history(self) -> dict[str, Any]:
        """A deep copy that shares the strings. With hundreds of sources, any general one would slow each step."""
        history: dict[str, Any] = self._history.copy()
        history["batch_sizes"] = [[*pair] for pair in history["batch_sizes"]]
        history["chains"] = chains = [{**chain, "path": [*chain["path"]]} for chain in history["chains"]]
        for index in self._mixes:
            phases = chains[index]["weights"]
            chains[index]["weights"] = [[at, each if type(each) is str else each.copy()] for at, each in phases]
        for chain, name in self._other_lists:
            owner = history if chain is None else chains[chain]
            owner[name] = _copied(owner[name])
        return history

    def rewrite(self, state: State) -> dict[str, Any]:
        return self.write(state.step, state.epoch, state.epoch_start, state.first_lane, state.cursors)


def _copied(value: Any) -> Any:
    if type(value) is list:
        return [each if type(each) is int else _copied(each) for each in value]
    return value.copy() if type(value) is dict else value


def read_state(given: Any) -> State:
    """One rank's state, or the list of all ranks' states as one."""
    if not isinstance(given, list | tuple):
        return _read_one(given)
    if not given:
        raise StateError("The list of states is empty.")
    states = [_read_one(each) for each in given]
    first = states[0]
    lanes: dict[int, Cursor] = {}
    for state in states:
        if (state.step, state.epoch, state.epoch_start) != (first.step, first.epoch, first.epoch_start):
            raise StateError(
                f"These states are from different steps: step {first.step} of epoch {first.epoch}, and step "
                f"{state.step} of epoch {state.epoch}. Save all ranks at the same step."
            )
        if state.history != first.history:
            raise StateError(
                "These states are from different runs: their seeds, lanes or pipelines differ, or the ranks did not "
                "all make the same calls of set_weights and skip at the same steps."
            )
        lanes.update(enumerate(state.cursors, state.first_lane))
    if first.history.fields and (missing := [lane for lane in range(first.history.lanes) if lane not in lanes]):
        raise StateError(f"No state in the list has the lanes {missing}. Pass the state of every rank.")
    return msgspec.structs.replace(first, first_lane=0, cursors=[lanes[lane] for lane in sorted(lanes)])


def merge_states(states: Sequence[Any]) -> dict[str, Any]:
    """All ranks' states as one, which loads on any number of ranks."""
    state = read_state(list(states))
    return StateWriter(state.history).rewrite(state)


def _read_one(given: Any) -> State:
    if not isinstance(given, Mapping) or "format" not in given:
        advice = "\nIf it is JSON or a file's name, read it with json first." if isinstance(given, str | bytes) else ""
        raise StateError(f"This is not a state of a plait Loader: {given!r:.80}{advice}")
    try:
        given = msgspec.to_builtins(given, enc_hook=_plain)
    except (TypeError, AttributeError, RecursionError) as error:
        raise StateError(f"This state is damaged or partial: {error}") from None
    versions = given["format"], given.get("order", ORDER)
    if versions != (FORMAT, ORDER):
        raise StateError(
            f"This state has format {versions[0]!r} and order {versions[1]!r}; this plait reads format {FORMAT} "
            f"and order {ORDER}. If a newer plait saved it, upgrade."
        )
    try:
        state = msgspec.convert(given, State)
        intact = StateWriter(state.history).rewrite(state)["checksum"] == state.checksum
    except (msgspec.MsgspecError, ValueError, OverflowError) as error:
        raise StateError(f"This state is damaged or partial: {error}") from None
    if not intact:
        advice = (
            " It holds only some lanes, so a distributed checkpoint may have put it together from several ranks' "
            "states. Save plait.torch.WholeState(loader) there."
        ) * (0 < len(state.cursors) < state.history.lanes)
        raise StateError(f"This state is damaged or has been edited: its checksum does not match.{advice}")
    return state


def _plain(value: Any) -> Any:
    """Some checkpoint libraries give numbers back as NumPy's, or as tensors."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()
