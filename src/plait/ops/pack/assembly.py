"""Packed rows that are planned over references, and made of their documents only by the rank that serves them."""

from __future__ import annotations

import numpy as np

from plait.core import Context, Late, Transform
from plait.core.references import OWNER, PLACE, by_owner, references, values_of
from plait.ops.index import check_lengths
from plait.ops.pack.layout import Layout
from plait.ops.pack.packer import Packer
from plait.order.grouping import inverse
from plait.order.hashing import Ints, Keys, hashes
from plait.rows import Origins, Rows


class Assembly:
    def __init__(
        self, pack: Transform, packer: Packer, late: Late, context: Context, is_costly: bool, rows_in_hand: int = 0
    ) -> None:
        """`late` fetches the documents, whose references have their lengths as `packer.measure`.

        `rows_in_hand` says over how many of this rank's rows the pieces of one document may be spread.
        """
        assert packer.measure is not None
        self._pack, self._packer, self._measure, self._late, self._context = pack, packer, packer.measure, late, context
        # The documents that the last calls used only a part of. A long one would else be tokenized for every chunk.
        made_from = pack, context.seed, context.epoch
        self._in_hand = context.runtime.remembered((context.path, "documents"), made_from, dict[int, tuple[Rows, int]])
        self._is_costly, self._fewest, self._tokens = is_costly, 2 * context.lanes + 16, rows_in_hand * packer.length

    def references(self, layout: Layout) -> Rows:
        lengths = np.full(len(layout.bounds) - 1, self._packer.length)
        return references(layout.origins(), layout, dict.fromkeys(self._context.measures, lengths))

    def fetch(self, planned: Rows) -> Rows:
        layouts, places = values_of(planned, OWNER), values_of(planned, PLACE)
        asked = by_owner(planned)
        parts = [layouts[where[0]].take(places[where]).without_unused(self._packer.labels) for where in asked]
        layout = Layout.concat(parts).take(inverse(np.concatenate(asked)))
        if len(parts) > 1 and self._is_costly:  # they may share a document
            _, firsts, same = np.unique(_keys_of(layout.documents.origins), return_index=True, return_inverse=True)
            layout = layout.over(layout.documents.take(np.sort(firsts)), inverse(firsts.argsort())[same])
        return self.rows(layout)

    def rows(self, layout: Layout) -> Rows:
        """The rows of a layout whose documents are references, each to another document."""
        wanted = layout.documents
        if not self._is_costly:
            return self._packer.rows(layout._replace(documents=self._made(wanted)))
        keys, in_hand = _keys_of(wanted.origins), self._in_hand.copy()
        is_held = np.isin(keys, np.array(list(in_hand), np.uint64), kind="sort")  # NumPy 2.0's table overflows
        new, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        made = [self._made(wanted.take(new))] if len(new) else []
        documents = Rows.concat([*made, *(in_hand[key][0] for key in keys[held].tolist())])
        places = inverse(np.concatenate([new, held]))
        lengths = self._packer.lengths(wanted)[0]
        unfinished = np.flatnonzero(np.bincount(layout.which, layout.sizes, len(wanted)) < lengths)
        for index in unfinished[self._too_many(lengths[unfinished]) :].tolist():
            key, place = int(keys[index]), int(places[index])
            self._in_hand.pop(key, None)  # so that it becomes the newest
            self._in_hand[key] = in_hand.get(key) or (documents.slice(place, place + 1).compact(), int(lengths[index]))
        in_hand = self._in_hand.copy()
        for key in list(in_hand)[: self._too_many(np.array([length for _, length in in_hand.values()], np.int64))]:
            self._in_hand.pop(key, None)  # another lane may have been quicker
        return self._packer.rows(layout.over(documents, places))

    def _too_many(self, lengths: Ints) -> int:
        """How many of the earliest of these documents there is no room for."""
        fitting = int(lengths[::-1].cumsum().searchsorted(self._tokens, "right"))
        return max(0, len(lengths) - max(self._fewest, fitting))

    def _made(self, wanted: Rows) -> Rows:
        documents = self._packer.documents(self._pack, self._context, self._late(wanted))
        check_lengths(self._pack, documents, self._packer.tokens, values_of(wanted, self._measure), self._context)
        return documents


def _keys_of(origins: Origins) -> Keys:
    return hashes(hashes(hashes(0, origins.source), origins.pass_), origins.row)
