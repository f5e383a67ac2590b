"""`Dataset.join`: checking that two datasets can be joined, and indexing the other one's keys."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any

from plait.core import Context, Op
from plait.errors import ConfigError, DataError, one_of, suggest, wrong
from plait.ops.decode import DecodeImages
from plait.ops.join import Join
from plait.ops.join.lookup import Lookup
from plait.ops.join.pairing import offset_between
from plait.ops.join.side import Side
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.ops.replace import Fallible
from plait.prepare.build import Engine
from plait.prepare.index import _unshuffled, key_index
from plait.prepare.source import CacheSource
from plait.prepare.splitting import is_divisible
from plait.runtime.runtime import Runtime
from plait.sources.keys import KeyTable


def joined(
    op: Op,
    side: Op,
    on: Any = None,
    prefix: Any = "",
    missing: Any = "raise",
    index: Any = None,
    storage_options: Any = None,
    engine: Engine | None = None,
) -> Join:
    """`engine` works like `map`, and may run the tasks of the key index anywhere."""
    if not isinstance(prefix, str):
        raise wrong("prefix", f"prefix must be text, not {prefix!r:.80}.")
    allows_missing = one_of("missing", missing, ("raise", "null")) == "null"
    _refuse_other_ops(side)
    if on is None:
        if allows_missing or index is not None or storage_options is not None:
            name = "missing" if allows_missing else "index" if index is not None else "storage_options"
            raise wrong(name, f"{name} is for a join by key. Name the key with on=, or leave {name} out.")
        _refuse_shuffled_caches(op, side)
        return Join(op, side, prefix, offset_between(op, side))
    if index is None and storage_options is not None:
        raise wrong(
            "storage_options", "The storage_options of join() are for its index=. Give that, or leave them out."
        )
    ours, theirs = _keys(op, side, on, prefix)
    side = _unshuffled(side)
    table = KeyTable(key_index(side, theirs, index, storage_options, engine))
    if not table.index.rows:
        raise DataError(f"{table.index.source.name} has no rows to join. Check its files and its filters.")
    lookup = Lookup(ours, theirs, allows_missing, table)
    with closing(Runtime()) as runtime:
        table.make(partial(lookup.refuse_repeats, Side(side.project({theirs}), Context(runtime), 0)))
    return Join(op, side, prefix, lookup)


def _refuse_other_ops(side: Op) -> None:
    """Each of its rows must follow from its number alone."""
    for op in side.chain():
        if not is_divisible(op):
            advice = "Put repeat() after the join." if isinstance(op, Repeat) else "cache() it first."
            raise wrong("other", f"The other dataset of a join cannot have {op.explain()}. {advice}")
        if isinstance(op, Read) and op.excluded:
            raise wrong(
                "other", "The other dataset of a join cannot exclude rows. Use filter, or exclude on this side."
            )
        by_chance = getattr(op, "with_rng", False) or (isinstance(op, Fallible) and op.replaces)
        if by_chance or (isinstance(op, DecodeImages) and len(op.sizes) > 1):
            raise wrong("other", f"The other dataset of a join cannot have this {op.explain()}. Put it after the join.")


def _refuse_shuffled_caches(*sides: Op) -> None:
    """The other side may follow the cache's order or that of its source. Only ids would show a wrong guess."""
    has_ids = all("id" in (each.traits.columns or ()) for each in sides)
    for source in (getattr(each.chain()[0], "source", None) for each in sides):
        if isinstance(source, CacheSource) and source.shuffled and not has_ids:
            raise ConfigError(
                f"{source.name} was cached after a shuffle, so a join by row may pair the wrong rows. Join before "
                f"cache(), or pass on=. If the other rows are in the cache's order, read {source.name}/*.arrow."
            )


def _keys(op: Op, side: Op, on: Any, prefix: str) -> tuple[str, str]:
    names = (on, on) if isinstance(on, str) else on
    if not (isinstance(names, list | tuple) and len(names) == 2 and all(isinstance(each, str) for each in names)):
        raise wrong("on", f"on must be a column's name, or this side's and the other's, not {on!r:.80}. {_SEVERAL}")
    known = op.traits.columns, side.traits.columns
    for name, columns, whose in zip(names, known, ("This dataset", "The other dataset"), strict=True):
        if columns is not None and name not in columns:
            advice = "" if names[0] != names[1] else " Where the names differ, pass on=(this side's, the other's)."
            raise wrong("on", f"{whose} has no column {name!r} to join on. {suggest(name, columns)}{advice}")
    if names[0] != names[1] and not prefix and all(name in (columns or ()) for name in names for columns in known):
        raise ConfigError(
            f"on={on!r} would look up {names[0]!r} among the other side's {names[1]!r}, but both sides have both. If "
            f"you mean that, pass prefix=. {_SEVERAL}"
        )
    return names[0], names[1]


_SEVERAL = "To join on several columns, make one key of them with map."
