"""The types seen in a column, and how they widen without changing a value.

Null and `[]` give way to any later type. Integers past int64 become uint64, or a decimal of up to 38 digits.
"""

from __future__ import annotations

from typing import Any

import msgspec
import pyarrow as pa

EXACT = 2**53  # a float holds every integer up to here
MAX_KEYS = 10_000

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
CELL_TYPES = {name: pa.type_for_alias(name) for name in ("string", "bool", "float32", "float64", *_INTEGERS)}
_PLAIN = {"null": pa.null(), "float": pa.float64(), **CELL_TYPES}
_NOUNS = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a float",
    "string": "a string",
    "list": "a list",
    "struct": "an object",
}


class InferredType(msgspec.Struct, omit_defaults=True):
    """A type, and where it was first seen.

    Kinds: those of JSON; "arrow", a type that a file declares; "clash", two children that cannot be joined;
    "crowd", an object with too many keys; "json", a column that the user has declared JSON-valued; a key of
    `CELL_TYPES`, a table's column that the user has given that type. A column's own clash is an error, but only when
    the column is read. One within its values makes it JSON-valued.
    """

    kind: str = "null"
    line: int = 0
    children: dict[str, InferredType] = {}  # a struct's fields; a list's "item"
    low: int = 0  # an int's range, rounded outward by `rank`
    high: int = 0
    cell: bool = False  # it comes from a CSV cell, so it can fall back to the text
    file: str = ""  # these two are set once files are joined, and never stored
    type: Any = None

    def __str__(self) -> str:
        noun = str(self.type) if self.kind == "arrow" else _NOUNS.get(self.kind, self.kind)
        noun += " too large for a float" if self.is_wide() else ""
        return f"{noun} in {self.file}" + (f", line {self.line}" if self.line else "")

    def has_crowd(self) -> bool:
        children = self.children.values()
        return self.kind == "crowd" or len(children) > MAX_KEYS or any(each.has_crowd() for each in children)

    def is_wide(self) -> bool:
        return max(-self.low, self.high) > 1


def rank(value: int) -> int:
    """Signed: 1 if a float holds the integer, 2 if int64, 3 if uint64, 4 if a decimal, else 5."""
    if value < 0:
        return -1 if value >= -EXACT else -2 if value >= -(2**63) else -4 if value > -(10**38) else -5
    return 1 if value <= EXACT else 2 if value < 2**63 else 3 if value < 2**64 else 4 if value < 10**38 else 5


def integers(low: int, high: int, line: int, cell: bool = False) -> InferredType:
    return InferredType("int", line, low=min(0, rank(low)), high=max(0, rank(high)), cell=cell)


def declared(dtype: pa.DataType, file: str) -> InferredType:
    if pa.types.is_null(dtype):
        return InferredType()
    if pa.types.is_dictionary(dtype):
        return declared(dtype.value_type, file)
    if pa.types.is_struct(dtype):
        return InferredType("struct", 0, {field.name: declared(field.type, file) for field in dtype}, file=file)
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return InferredType("list", 0, {"item": declared(dtype.value_type, file)}, file=file)
    return InferredType("arrow", file=file, type=pa.string() if pa.types.is_string_view(dtype) else dtype)


def in_file(inferred: InferredType, file: str) -> InferredType:
    """A copy that knows its file."""
    children = {name: in_file(child, file) for name, child in inferred.children.items()}
    return msgspec.structs.replace(inferred, children=children, file=file)


def join(a: InferredType, b: InferredType) -> InferredType:
    """The narrowest type that holds both. It may reuse, and change, either."""
    if a.kind in ("clash", "crowd") or (b.kind == "null" and (a.kind != "null" or a.cell)):
        return a
    if a.kind == "null" or b.kind in ("clash", "crowd"):
        return b
    if a.kind == b.kind != "arrow":
        for name, child in b.children.items():
            a.children[name] = capped(join(a.children[name], child) if name in a.children else child)
        if b.is_wide() and not a.is_wide():
            a.line, a.file = b.line, b.file
        a.low, a.high, a.cell = min(a.low, b.low), max(a.high, b.high), a.cell and b.cell
        return a
    if {a.kind, b.kind} == {"int", "float"} and not (a.is_wide() or b.is_wide()):
        return msgspec.structs.replace(a if a.kind == "float" else b, cell=a.cell and b.cell)
    if "arrow" in (a.kind, b.kind) and (dtype := _promote(a, b)) is not None:
        return InferredType("arrow", a.line, file=a.file, type=dtype)
    for cell, other in (a, b), (b, a):
        if cell.cell and (other.kind == "string" or other.type in (pa.string(), pa.large_string())):
            return other
    if a.cell and b.cell:
        return InferredType("string", a.line, cell=True, file=a.file)
    return InferredType("clash", a.line, {"first": a, "second": b})


def capped(inferred: InferredType) -> InferredType:
    """Stops following an object that is used as a map, or it would get a field for every key in the source."""
    return InferredType("crowd", inferred.line, file=inferred.file) if len(inferred.children) > MAX_KEYS else inferred


def _promote(a: InferredType, b: InferredType) -> pa.DataType | None:
    if a.children or b.children:
        return None
    types = [arrow_type(a, ""), arrow_type(b, "")]
    if types[0] == types[1]:
        return types[0]
    families = {_family(dtype) for dtype in types}
    if families == {"int", "float"}:
        return None if a.is_wide() or b.is_wide() else pa.float64()
    if len(families) > 1:  # Arrow would turn text into bytes, and decimals into floats
        return None
    if pa.uint64() in types and any(map(pa.types.is_signed_integer, types)):
        return pa.decimal128(38, 0)
    try:
        schemas = [pa.schema([("", dtype)]) for dtype in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _family(dtype: pa.DataType) -> str:
    if pa.types.is_integer(dtype):
        return "int"
    if pa.types.is_floating(dtype):
        return "float"
    return "text" if dtype in (pa.string(), pa.large_string()) else "other"


def arrow_type(inferred: InferredType, path: str) -> pa.DataType:
    """The Arrow type to read a column as, or a TypeError with a sentence on the column at `path`."""
    if inferred.kind == "clash":
        raise TypeError(f"Column {path!r} is {inferred.children['first']} but {inferred.children['second']}.")
    if inferred.kind == "crowd":
        raise TypeError(
            f"Column {path!r} has over {MAX_KEYS:,} different keys ({inferred.file}, line {inferred.line})."
        )
    if inferred.kind == "struct":
        return pa.struct([(name, arrow_type(child, f"{path}.{name}")) for name, child in inferred.children.items()])
    if inferred.kind == "list":
        return pa.list_(arrow_type(inferred.children["item"], f"{path}[]"))
    if inferred.kind == "int":
        if max(-inferred.low, inferred.high) <= 2:
            return pa.int64()
        if max(-inferred.low, inferred.high) == 5:
            raise TypeError(f"Column {path!r} has an integer of over 38 digits in {inferred.file}.")
        return pa.uint64() if (inferred.low, inferred.high) == (0, 3) else pa.decimal128(38, 0)
    if inferred.kind == "null" and inferred.cell:
        return pa.string()
    return inferred.type if inferred.kind == "arrow" else _PLAIN[inferred.kind]
