"""The two ways to make a window of batches, from the rows that wait and as many new ones as it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from plait.core import Context
from plait.core.passes import PassStarts
from plait.core.references import values_of
from plait.errors import RowError
from plait.ops.batches.measures import COST, KEY, SHAPE
from plait.ops.batches.rules import Budget
from plait.order.batching import FirstFit, by_cost
from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints, hashes, key_of, permutation
from plait.rows import Origins, Rows

Peek = Callable[[int], Rows]  # gives so many of the new rows, or fewer at the end

# All of these are part of the order.
_BUDGETS = 128  # that are sorted together, unless that is more than _SORTED_ROWS. Batches are then over 96% full.
_SORTED_ROWS, _FEWEST_BUDGETS, _MOST_ROWS = 2**17, 8, 2**22
_FITTED_ROWS, _FITTED_BATCHES = 2**13, (4, 64)  # in one window
_MOST_LAYERS = 64
MOST_WAITING = 2**14  # rows, beyond one batch for each bucket


class Window(NamedTuple):
    rows: Rows  # those that waited, and then those that it has taken
    batches: list[Ints]  # any rows that are in none go on waiting
    sizes: list[int]  # that each would have if it were full
    is_short: bool = False  # they are the short batches that end finite data


class Buckets(NamedTuple):
    """Rows of different buckets never share a batch. A bucket is a shape, or a source of a mix by batch, or both."""

    context: Context
    by_source: bool

    def names(self) -> list[str]:
        """For each of the context's sources, its name in the mix."""
        return [path[0] if self.by_source else "" for path, _ in self.context.sources]

    def of(self, rows: Rows) -> Ints:
        labels = np.unique(self.names(), return_inverse=True)[1][rows.origins.firsts().source]
        return labels << 40 | values_of(rows, SHAPE).astype(np.int64) if SHAPE in rows.columns else labels


def within_budget(budget: Budget, parts: int, buckets: Buckets, waiting: Rows, peek: Peek, key: int) -> Window:
    """Each bucket's last few rows wait, so that every batch is a multiple of `parts`."""
    # More than those few wait only after rows were excluded. They are then a window of their own.
    has_own = len(waiting) and max(len(rows) for _, rows in groups(buckets.of(waiting))) >= parts
    rows = waiting if has_own else Rows.concat([waiting, _sorted_together(budget.amount, peek)])
    if not len(rows):
        return Window(rows, [], [], True)
    by_bucket = [places for _, places in groups(buckets.of(rows))]
    if len(rows) == len(waiting) and not has_own:
        return Window(rows, by_bucket, [parts] * len(by_bucket), True)

    def rows_for(largest: float) -> int:
        return max(1, int(min(budget.amount // (largest * parts), len(rows)))) * parts if largest else len(rows) + parts

    first, others, layers = list[Ints](), list[Ints](), _layers(rows.origins, 0 if has_own else len(waiting))
    for places in by_bucket:
        places = places[: len(places) - len(places) % parts]
        # Those that have waited may be the last of a pass. They join the dearest batch, which is served first.
        costs, has_waited = values_of(rows, COST)[places], (places < len(waiting)) & (not has_own)
        costs[has_waited] = costs.max(initial=0)
        cut, rest = list[Ints](), places[:0]
        # A small source may be gone over several times in a window, and sorting would put a row beside its repeats.
        for _, layer in groups(layers[places]) if len(places) else ():
            layer = np.append(rest, layer)
            order, sizes, rest = by_cost(costs[layer], rows_for, key)
            cut, rest = cut + np.split(layer[order], offsets_of(sizes)[1:]), layer[rest]
        for batch in (places[each] for each in (*cut, rest) if len(each)):
            (first if batch[0] < len(waiting) and not has_own else others).append(batch)
    batches = first + [others[at] for at in permutation(key_of(key), len(others))]
    # Within a batch they are shuffled too, or the first rank would always get the dearest rows.
    keys = hashes(key, np.arange(len(rows)))
    return Window(rows, [batch[keys[batch].argsort()] for batch in batches], list(map(len, batches)))


def _layers(origins: Origins, waited: int) -> Ints:
    """For each row, how many passes its source has begun before it, among the rows that have not `waited`."""
    layers, new = np.zeros(len(origins), np.int64), origins.slice(waited, len(origins))
    for _, places in groups(new.source) if len(new) and new.pass_.any() else ():
        layers[waited + places] = new.pass_[places] - new.pass_[places].min()
    return layers * _MOST_LAYERS // max(_MOST_LAYERS, 1 + layers.max())


def _sorted_together(amount: float, peek: Peek) -> Rows:
    """A window's new rows. It ends where a pass does, unless a batch has room for more than that."""
    count = 1024
    while True:
        if not len(rows := peek(count)):
            return rows
        spent = values_of(rows, COST).cumsum() / amount
        most = max(_SORTED_ROWS, 1 + int(spent.searchsorted(_FEWEST_BUDGETS)))
        if (stop := min(1 + int(spent.searchsorted(_BUDGETS)), most, _MOST_ROWS)) <= count or len(rows) < count:
            break
        count = min(int(count * np.clip(1.05 * _BUDGETS / max(spent[-1], 1), 1.05, 4)), _MOST_ROWS)
    rows = rows.slice(0, stop)
    if len(cuts := PassStarts(rows.origins).cuts(0, len(rows))):
        return rows.slice(0, int(cuts[max(0, int(spent[cuts - 1].searchsorted(1, "right")) - 1)]))
    return rows


def without_clashes(size: int | Mapping[str, int], buckets: Buckets, waiting: Rows, peek: Peek) -> Window:
    """Full batches, in which no value comes twice. Once the data has ended and none can be filled, short ones."""
    sizes = np.array([size if isinstance(size, int) else size[name] for name in buckets.names()])
    fitting = FirstFit(int(np.clip(_FITTED_ROWS // sizes.max(), *_FITTED_BATCHES)))
    labels = set[int]()

    def add(rows: Rows) -> None:
        if len(rows):
            keys = [values_of(rows, name).tolist() for name in rows.columns if name.startswith(KEY)]
            labels.update(own := buckets.of(rows).tolist())
            fitting.add(own, sizes[rows.origins.source].tolist(), zip(*keys, strict=True) if keys else [()] * len(rows))

    add(waiting)
    taken = 0
    while not fitting.is_done and len(new := peek(taken + 2048).slice(taken, taken + 2048)):
        add(new)
        taken = fitting.rows - len(waiting)
        if fitting.rows - sum(map(len, fitting.full)) > MOST_WAITING + len(labels) * int(sizes.max()) + 2048:
            _refuse_more_waiting(Rows.concat([waiting, peek(taken)]), fitting, buckets.context)
    rows, batches = Rows.concat([waiting, peek(taken)]), fitting.full or fitting.short()
    wanted = [int(sizes[rows.origins.source[batch[0]]]) for batch in batches]
    return Window(rows, list(map(np.array, batches)), wanted, not fitting.full)


def _refuse_more_waiting(rows: Rows, fitting: FirstFit, context: Context) -> NoReturn:
    rows = rows.take(np.delete(np.arange(len(rows)), [row for batch in fitting.full for row in batch]))
    keys = np.stack([values_of(rows, name) for name in rows.columns if name.startswith(KEY)], axis=1)
    values, counts = np.unique(keys[keys > 0], return_counts=True)
    with context.locate_errors(rows):
        raise RowError(
            int((keys == values[counts.argmax()]).any(axis=1).argmax()),
            f"over {MOST_WAITING:,} rows wait for a batch that has none of their values, and {counts.max():,} share "
            "one with this row. Shuffle the data with a larger window, use smaller batches, or filter out such rows.",
        )
