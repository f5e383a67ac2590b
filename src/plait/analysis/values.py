"""A row's values as the commands show them: a few words in place of a file's bytes, pixels or samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.analysis.wording import byte_size
from plait.media.headers import header_of

_LONGEST_ID = 16  # bytes, as in a UUID
_LONGEST_VECTOR = 4096  # floats, as in an embedding


class Summary(str):
    """It stands for a value, and so has no quotes when it is printed inside a list or a dict."""

    array: Any = None  # what it stands for, if that is an array

    def __repr__(self) -> str:
        return str(self)


def shown_row(row: Mapping[str, Any], rates: Mapping[str, int | None]) -> dict[str, Any]:
    """`rates` names the columns of decoded audio. Where a rate is None, the row has it."""
    ids = row.get("input_ids")
    longest = max(_LONGEST_VECTOR, len(ids) if isinstance(ids, list | np.ndarray) else 0)  # a number for each token
    return {
        name: _recordings(value, rates[name] or row.get(f"{name}_sample_rate")) or _shown(value, longest)
        if name in rates
        else _shown(value, longest)
        for name, value in row.items()
    }


def summaries_in(value: Any) -> list[Summary]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [summary for part in parts for summary in summaries_in(part)]
    return [value] if isinstance(value, Summary) else []


def _shown(value: Any, longest: int) -> Any:
    if isinstance(value, bytes | bytearray) and len(value) > _LONGEST_ID:
        return Summary(f"<{', '.join(filter(None, (header_of(bytes(value)), byte_size(len(value)))))}>")
    if isinstance(value, dict):
        return {key: _shown(each, longest) for key, each in value.items()}
    if getattr(value, "ndim", 0) > 1 or (_is_floats(value) and len(value) > longest):
        return _summary(value)
    if isinstance(value, list | tuple):
        return [_shown(each, longest) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _recordings(value: Any, rate: Any) -> Any:
    """One recording or a list of them. None for anything else, which a later op may have put in its place."""
    if _is_floats(value):
        known = isinstance(rate, int | np.integer) and rate > 0
        return _summary(np.asarray(value, np.float32), f" ({len(value) / rate:,.2f} s at {rate:,} Hz)" if known else "")
    if isinstance(value, list) and all(map(_is_floats, value)):
        rates = rate if np.shape(rate) == (len(value),) else [rate] * len(value)
        return list(map(_recordings, value, rates))
    return None


def _is_floats(value: Any) -> bool:
    """A batch in which some row has no value keeps its other rows as lists."""
    if isinstance(value, list):
        return set(map(type, value)) == {float}
    return getattr(value, "ndim", 0) == 1 and "float" in str(value.dtype)


def _summary(value: Any, note: str = "") -> Summary:
    array = np.asarray(value) if isinstance(value, list) else value
    summary = Summary(f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}{note}")
    summary.array = array
    return summary
