"""Where each piece of each row came from. A plain row is one piece, and a packed row has one for each document."""

from __future__ import annotations

import numpy as np

from plait.order.hashing import Ints
from plait.rows.ragged import RaggedArray

_NAMES = ("source", "pass_", "row", "start", "stop", "cut", "unlabeled", "replaced")


class _Field:
    def __set_name__(self, owner: type, name: str) -> None:
        self._index = _NAMES.index(name)

    def __get__(self, origins: Origins, owner: type) -> Ints:
        return origins.fields[0][:, self._index]


class Origins(RaggedArray):
    """The fields lie side by side in one array, so that moving rows takes one call. Each has a value for each piece."""

    __slots__ = ()

    source = _Field()  # its index in `Context.sources`
    pass_ = _Field()
    row = _Field()  # its number in the source
    start = _Field()  # with `stop`, a packed piece's tokens in its document; both are -1 in a plain row
    stop = _Field()
    cut = _Field()  # the tokens that the document lost to a chat's max_length
    unlabeled = _Field()  # 1 for a chat that has no label to train on
    replaced = _Field()  # 1 for a row that stands in for one that failed

    @staticmethod
    def of(source: int, passes: Ints | int, rows: Ints) -> Origins:
        origins = Origins([np.full((len(rows), len(_NAMES)), -1)])
        origins.source[:], origins.pass_[:], origins.row[:] = source, passes, rows
        origins.cut[:] = origins.unlabeled[:] = origins.replaced[:] = 0
        return origins

    def copy(self) -> Origins:
        return Origins([self.fields[0].copy()], self.bounds)

    def losses(self) -> dict[str, int]:
        """By counter: what `chat` took from these rows, and how many are stand-ins."""
        return {
            "dropped_tokens": int(self.cut.sum()),
            "unlabeled_chats": int(self.unlabeled.sum()),
            "replaced_rows": int(self.replaced.sum()),
        }

    def firsts(self) -> Origins:
        """Each row's first piece."""
        return self if self.bounds is None else Origins([self.fields[0][self.bounds[:-1]]])
