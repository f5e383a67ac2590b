"""What a loader's batches must be like, beyond a number of rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from plait.errors import is_number, wrong


@dataclass(frozen=True)
class Budget:
    """A global batch size in tokens, seconds or any other cost: each batch has as many rows as fit.

    Rows of like cost come together, and each counts as much as the largest in its batch, as it does once it is padded.
    A batch's rows are a multiple of the Loader's `lanes`, which a new run on several ranks must give.

    Args:
        amount: The most that a global batch may cost. No row may cost more than `amount / lanes`.
        by: A column of numbers, or of lists for their lengths.

    Example:
        >>> clips = plait.from_rows({"seconds": [1, 4, 1, 1, 4, 1]})
        >>> sorted(batch["seconds"].tolist() for batch in plait.Loader(clips, plait.Budget(8, by="seconds")))
        [[1, 1, 1, 1], [4, 4]]
    """

    amount: float
    _: KW_ONLY
    by: str = "input_ids"

    def __post_init__(self) -> None:
        if not is_number(self.amount) or not 0 < self.amount < 2**53:
            raise wrong("amount", f"A Budget's amount must be a number above 0, not {self.amount!r}.")
        if not isinstance(self.by, str):
            raise wrong("by", f"by must be a column's name, not {self.by!r}.")


@dataclass(frozen=True)
class Rules:
    size: int | Mapping[str, int] | Budget  # a Schedule's first, where there is one
    distinct: tuple[str, ...] | Literal[True] = ()
    balance: str | None = None
    by_shape: bool = False  # some pictures are decoded to one of several sizes

    @property
    def budget(self) -> Budget | None:
        return self.size if isinstance(self.size, Budget) else None

    @property
    def chooses_rows(self) -> bool:
        """Whether they decide which rows a batch has, and not only their order within it."""
        return not isinstance(self.size, int) or bool(self.distinct) or self.by_shape

    def describe(self) -> str:
        """All that decides which rows a batch has. Saved states hold this text."""
        if isinstance(self.size, Budget):
            size = f"Budget({float(self.size.amount)!r}, by={self.size.by})"
        elif isinstance(self.size, Mapping):
            size = "rows by source"  # a state has the sizes with their sources, which may come and go
        else:
            size = f"{self.size} rows"
        distinct = "all text" if self.distinct is True else "+".join(sorted(self.distinct))
        return (f"{size}, distinct={distinct}" if distinct else size) if self.chooses_rows else ""
