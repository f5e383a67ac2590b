"""A rollout as MessagePack bytes: a copy that nobody can change, and that is saved as it is.

Arrays, tensors, NumPy scalars and tuples are extension types, so each comes back as what it was.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from msgspec import msgpack

from plait.errors import ConfigError, DataError

TUPLE, ARRAY, SCALAR, TENSOR = 1, 2, 3, 4  # extension codes, part of the saved format
PLAIN = (type(None), bool, int, float, str, bytes)
DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}

# Makes a value from an extension code, a dtype's name and the array; bfloat16 arrives as its int16 bits.
Builder = Callable[[int, str, npt.NDArray[Any]], Any]


def encode(rollout: Any, place: str) -> bytes:
    """`place` names the rollout in errors."""
    if not _fields(rollout):
        what = f"is a {type(rollout).__name__}" if _fields(rollout) is None else "has no fields"
        raise DataError(f"{place} {what}. A rollout is a dict or a dataclass.")
    try:
        return msgpack.encode(_encodable(rollout, place))
    except (OverflowError, UnicodeError, RecursionError) as error:
        raise DataError(f"{place} cannot be stored: {error}.") from None


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else None


def _encodable(value: Any, place: str) -> Any:
    if type(value) in PLAIN:
        return value
    if (fields := _fields(value)) is not None:
        if not all(type(name) is str for name in fields):
            raise DataError(f"{place} has keys that are not strings: {list(fields)}.")
        return {name: _encodable(each, f"{place}[{name!r}]") for name, each in fields.items()}
    if isinstance(value, tuple):
        return msgpack.Ext(TUPLE, msgpack.encode(_encodable(list(value), place)))
    if isinstance(value, list):
        if set(map(type, value)).issubset(PLAIN):
            return value
        return [_encodable(each, f"{place}[{index}]") for index, each in enumerate(value)]
    if isinstance(value, np.str_):
        return str(value)
    if not hasattr(value, "__array__"):
        raise DataError(
            f"{place} is a {type(value).__name__}. A rollout holds tensors, arrays, numbers, strings, bytes "
            "and None, in lists, tuples, dicts and dataclasses."
        )
    code = TENSOR if hasattr(value, "detach") else SCALAR if isinstance(value, np.generic) else ARRAY
    dtype = str(value.dtype).removeprefix("torch.") if code == TENSOR else np.asarray(value).dtype.name
    if dtype not in DTYPES:
        raise DataError(f"{place} has dtype {dtype}. Make it a list, or one of: {', '.join(sorted(DTYPES))}.")
    if dtype == "bfloat16":
        bits = sys.modules["torch"].int16 if code == TENSOR else np.int16
        value = (value.detach() if code == TENSOR else np.asarray(value)).view(bits)
    array = value.numpy(force=True) if code == TENSOR else np.asarray(value)
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return msgpack.Ext(code, msgpack.encode((dtype, array.shape, data)))


def decode(encoded: bytes | memoryview, build: Builder) -> Any:
    def extension(code: int, payload: memoryview) -> Any:
        if code == TUPLE:
            return tuple(decode(payload, build))
        dtype, shape, data = msgpack.decode(payload, type=tuple[str, list[int], bytearray])
        if dtype not in DTYPES or code not in (ARRAY, SCALAR, TENSOR):
            raise ValueError(f"unknown type of value {code}, {dtype!r}")
        stored = np.dtype("int16" if dtype == "bfloat16" else dtype).newbyteorder("<")
        return build(code, dtype, np.frombuffer(data, stored).reshape(shape))

    return msgpack.decode(encoded, ext_hook=extension)


def as_pushed(code: int, dtype: str, array: npt.NDArray[Any]) -> Any:
    if code == TENSOR:
        torch = _imported("torch")
        return torch.from_numpy(array).view(getattr(torch, dtype))
    if dtype == "bfloat16":
        array = array.view(_imported("ml_dtypes").bfloat16)
    return array[()] if code == SCALAR else array


def as_numpy(code: int, dtype: str, array: npt.NDArray[Any]) -> Any:
    """Makes values that Arrow takes. Arrow has no bfloat16, so those become float32, which holds them exactly."""
    if dtype == "bfloat16":
        array = np.asarray(array.astype(np.int32) << 16).view(np.float32)
    return [as_numpy(code, "", row) for row in array] if array.ndim > 1 else array[()]


def as_python(code: int, dtype: str, array: npt.NDArray[Any]) -> Any:
    return as_numpy(code, dtype, array.ravel()).reshape(array.shape).tolist()


def _imported(module: str) -> Any:
    if module not in sys.modules:
        raise ConfigError(f"This rollout's values need {module}. Import {module} before reading it.")
    return sys.modules[module]


def to_table(encoded: Sequence[bytes]) -> pa.Table:
    """One row a rollout. A field that some lack is null there."""
    rollouts = [decode(each, as_numpy) for each in encoded]
    plain = None
    columns = {}
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout):
        values = [rollout.get(name) for rollout in rollouts]
        if not _uniform(values):  # Arrow would refuse mixed dtypes, or round them to the first
            plain = plain or [decode(each, as_python) for each in encoded]
            values = [rollout.get(name) for rollout in plain]
        try:
            columns[name] = pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(f"The rollouts' values of {name!r} do not fit one column: {error}.") from None
    return pa.table(columns)


def _uniform(values: list[Any]) -> bool:
    """Whether the values are of one type and dtype, at every depth."""
    values = [value for value in values if value is not None]
    types = set(map(type, values))
    if types == {dict}:
        return all(_uniform([each.get(key) for each in values]) for key in set().union(*values))
    if types and types <= {list, tuple}:
        return _uniform([item for each in values for item in each])
    return len({value.dtype for value in values} if types == {np.ndarray} else types) <= 1
