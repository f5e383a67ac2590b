"""What a pipeline's columns mean, where their names and types do not say it. It is one of an op's traits."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from plait.tokenizers.vocabulary import Vocabulary

Labels = Literal["given", "before", "chat", "next"]


class TokenMaker(Protocol):
    @property
    def vocabulary(self) -> Vocabulary:
        """It may take a moment, so it is asked for only where two makers meet."""


@dataclass(frozen=True)
class Meaning:
    """A user's function is taken to keep what the columns mean."""

    maker: TokenMaker | None = None  # of the tokens
    # What `labels` holds, if there is such a column: whatever it was "given", something from "before" the text was
    # tokenized, the responses of a "chat", or the "next" token of each.
    labels: Labels = "given"
    boundaries: bool | None = False  # they mark the documents in a row; None if a user's function may have added them
    padded: bool = False  # a row may end in padding

    def within(self, columns: Collection[str] | None) -> Meaning:
        """What still holds of rows that have these columns. They are None after a user's function."""
        if columns is None:
            labels = "given" if self.labels == "before" else self.labels
            return replace(self, labels=labels, boundaries=self.boundaries or None)
        has_tokens = any(name.endswith("input_ids") for name in columns)
        return Meaning(
            self.maker if has_tokens else None,
            self.labels if "labels" in columns or self.labels == "before" else "given",
            self.boundaries and "position_ids" in columns,
            self.padded,
        )
