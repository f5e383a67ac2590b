"""A loader's state as plain JSON: writing it quickly, and reading back that of one rank or of several.

torch.distributed.checkpoint takes dicts apart, keeps any one rank's value for each key, and loads only the keys that a
fresh state has. So a state is flat and always has the same keys, and all that differs between ranks is in one string.
"""

from __future__ import annotations

import itertools
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import xxhash

from plait.core.context import ORDER
from plait.errors import MOST, StateError
from plait.loader.history import History
from plait.ops.mix.retired import UNKNOWN

FORMAT = 2  # the keys and their meaning
_MOST_VALUES = 2**21
_MOST_IN = {"used": 2**31, "offset": 2**62}  # by a cursor's field. A resume makes the used rows of a group again.
_NESTED = (dict, list, tuple)

Cursor = list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | str]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Natural = Annotated[int, msgspec.Meta(ge=0)]


class State(msgspec.Struct, frozen=True):
    step: int
    epoch: int
    epoch_start: int  # the tick at which this epoch began
    lanes: dict[int, Cursor]  # those that it holds; none in an indexed pipeline
    history: History

    @property
    def tick(self) -> int:
        """An epoch may begin among the batches that are skipped before this step."""
        return max(self.history.tick_at(self.step), self.epoch_start)


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    format: int
    step: _Count
    epoch: _Natural
    epoch_start: _Count


class _Format1(_Stored):
    order: int
    first_lane: _Count
    cursors: list[Cursor]
    setup: History
    checksum: str


class _Format2(_Stored):
    setup: str  # the JSON of a History
    lanes: str  # the JSON of [first lane, a cursor or null for each lane from there, checksum]


class StateWriter:
    def __init__(self, history: History) -> None:
        try:
            text = msgspec.json.encode(history, order="sorted")
        except UnicodeEncodeError:  # a name in the pipeline holds a lone surrogate
            text = _ascii_json(history).encode()
        self._setup, self._digest = text.decode(), xxhash.xxh3_64_intdigest(text)

    def write(
        self, step: int, epoch: int, epoch_start: int, first_lane: int, cursors: Sequence[Cursor | None]
    ) -> dict[str, Any]:
        encoded = msgspec.Raw(msgspec.json.encode(cursors))
        checksum = _checksum(self._digest, step, epoch, epoch_start, first_lane, encoded)
        return {
            "format": FORMAT,
            "step": step,
            "epoch": epoch,
            "epoch_start": epoch_start,
            "setup": self._setup,
            "lanes": msgspec.json.encode((first_lane, encoded, checksum)).decode(),
        }


def _ascii_json(history: History) -> str:
    return json.dumps(msgspec.to_builtins(history), sort_keys=True, separators=(",", ":"))


def _checksum(history_digest: int, *position: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(position), history_digest)


def read_state(given: Any) -> State:
    """One rank's state, or a list of several ranks' states as one."""
    if not isinstance(given, list | tuple):
        return _read_one(given)
    if not given:
        raise StateError("The list of states is empty.")
    first = _read_one(given[0])
    lanes = dict(first.lanes)
    for state in map(_read_one, given[1:]):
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
        if disputed := [lane for lane, cursor in state.lanes.items() if lanes.get(lane, cursor) != cursor]:
            raise StateError(
                f"Two of these states have lane {disputed[0]} at different places. They are from different runs, or "
                "a function in the pipeline gave the ranks different rows."
            )
        lanes.update(state.lanes)
    return msgspec.structs.replace(first, lanes=lanes)


def merge_states(states: Sequence[Any]) -> dict[str, Any]:
    """One state with all the lanes that these hold."""
    state = read_state(list(states))
    span = range(min(state.lanes, default=0), max(state.lanes, default=-1) + 1)
    cursors = [state.lanes.get(lane) for lane in span]
    return StateWriter(state.history).write(state.step, state.epoch, state.epoch_start, span.start, cursors)


def _read_one(given: Any) -> State:
    try:
        if not isinstance(given, Mapping) or "format" not in given:
            advice = (
                ["If it is JSON or a file's name, read it with json first."] if isinstance(given, str | bytes) else []
            )
            raise StateError(f"This is not a state of a plait Loader: {reprlib.repr(given):.80}", *advice)
        _check_size(given)
        given = msgspec.to_builtins(given, enc_hook=_plain)
        if given["format"] not in (1, FORMAT):
            raise _too_new("format", given["format"], FORMAT)
        state = _read_format_1(given) if given["format"] == 1 else _read_format_2(given)
        _check_parts(state)
    except StateError:
        raise
    except Exception as error:  # whatever it holds, and however deeply nested
        raise StateError(f"This state is damaged or partial: {error!s:.200}") from None
    return state


def _check_size(given: Mapping[str, Any]) -> None:
    """In what a checkpoint library gives back, a list may stand many times in another, and that in a third."""
    level: list[Any] = [dict(given)]
    left = _MOST_VALUES
    while level := [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, _NESTED)]:
        if (left := left - sum(map(len, level))) < 0:
            raise ValueError(f"it holds over {_MOST_VALUES:,} values.")
        level = list(itertools.chain.from_iterable(level))


def _read_format_2(given: dict[str, Any]) -> State:
    setup = json.loads(given.get("setup", "{}"))
    if (order := setup.get("order", 1)) > ORDER:  # first, since a later order may come with unknown fields
        raise _too_new("order", order, ORDER)
    stored = msgspec.convert(given, _Format2)
    first_lane, encoded, checksum = msgspec.json.decode(stored.lanes, type=tuple[_Count, msgspec.Raw, str])
    _verify(checksum, stored.setup, stored, first_lane, encoded)
    cursors = msgspec.json.decode(encoded, type=list[Cursor | None])
    lanes = {lane: cursor for lane, cursor in enumerate(cursors, first_lane) if cursor is not None}
    return State(stored.step, stored.epoch, stored.epoch_start, lanes, msgspec.convert(setup, History))


def _read_format_1(given: dict[str, Any]) -> State:
    """What 0.1 and 0.2 wrote: the history is a nested dict."""
    if given.get("order", 1) != 1:
        raise _too_new("order", given["order"], 1)
    if isinstance(given.get("setup"), str):  # a partial load has put some of its keys into a fresh state
        raise StateError(
            "Only a part of this state was loaded from a distributed checkpoint of plait 0.1 or 0.2. "
            "The changelog shows how to load it."
        )
    stored = msgspec.convert(given, _Format1)
    _verify(stored.checksum, _ascii_json(stored.setup), stored, stored.first_lane, stored.cursors)
    lanes = dict(enumerate(stored.cursors, stored.first_lane))
    return State(stored.step, stored.epoch, stored.epoch_start, lanes, stored.setup)


def _verify(checksum: str, history_text: str, stored: _Stored, first_lane: int, cursors: object) -> None:
    digest = xxhash.xxh3_64_intdigest(history_text.encode())
    if checksum != _checksum(digest, stored.step, stored.epoch, stored.epoch_start, first_lane, cursors):
        raise StateError("This state is damaged or has been edited: its checksum does not match.")


def _check_parts(state: State) -> None:
    """Anyone can compute a checksum, so a state that has the right one may still make no sense."""
    history = state.history
    if not history.chains or history.lanes < 1 or min((size for _, size in history.batch_sizes), default=0) < 1:
        raise ValueError("it has no source, no lane or no batch size.")
    fields = [name for _, name in history.cursor_fields()]
    if any(lane >= history.lanes or len(cursor) != len(fields) for lane, cursor in state.lanes.items()):
        raise ValueError("its cursors do not fit its lanes and fields.")
    places = (pair for cursor in state.lanes.values() for pair in zip(fields, cursor, strict=True))
    if not _is_possible(history) or not all(
        UNKNOWN <= value <= _MOST_IN[name] for name, value in places if name in _MOST_IN and isinstance(value, int)
    ):
        raise ValueError("it holds a number that no run can have.")


def _is_possible(history: History) -> bool:
    pairs = [*history.batch_sizes, *history.lengths, *history.skips, *((tick, 0) for tick, _ in history.jumps)]
    for chain in history.chains:
        chain.all_excluded()  # this and `phases` decode the text that it holds
        pairs += [(tick, 0) for tick, _ in (*chain.weights, *chain.excluded)]
        if not all(0 <= weight < math.inf for _, weights in chain.phases() for weight in weights.values()):
            return False
    in_range = all(0 <= number < 2**63 for pair in pairs for number in pair)
    return in_range and history.lanes <= MOST["lanes"] and history.batch_sizes[0][0] == 0


def _too_new(name: str, found: object, highest: int) -> StateError:
    return StateError(
        f"This state has {name} {reprlib.repr(found)}, and this plait reads up to {name} {highest}. "
        "If a newer plait saved it, upgrade."
    )


def _plain(value: Any) -> Any:
    """Some checkpoint libraries give numbers back as NumPy's, or as tensors."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()
