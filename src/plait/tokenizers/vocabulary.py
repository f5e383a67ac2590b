"""Whose tokens some ids are, so that the ids of two tokenizers are not mixed."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple

from plait.tokenizers.fingerprint import digest

_BRACKETED = re.compile(r"<.+>|\[.+\]")


class Vocabulary(NamedTuple):
    """What the ids of ordinary text stand for. Compare two with `agrees_with`, since `==` asks for more."""

    name: str  # for people
    digests: tuple[str, str]

    def agrees_with(self, other: Vocabulary) -> bool:
        """Whether the two differ at most in their added and special tokens, as a model and its tuned version do."""
        return any(ours == theirs for ours, theirs in zip(self.digests, other.digests, strict=True))


def digests_of(tokens: dict[str, int], added: Container[str]) -> tuple[str, str]:
    """One digest leaves out the added tokens, and the other those in brackets.

    The second is for a tuned model that makes added tokens of some that its base has as ordinary ones, such as
    "<unused7>" under a new name, or "!" for padding.
    """
    pairs = sorted((token_id, token) for token, token_id in tokens.items())
    return (
        digest([pair for pair in pairs if pair[1] not in added]),
        digest([pair for pair in pairs if not _BRACKETED.fullmatch(pair[1])]),
    )
