"""`sanitize_control_tokens`: a control token's text in a message is ordinary text. The ids are transformers'."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from plait.tokenizers.backends import Backend, Encoded, from_lists

# These go around each such token before the template sees it, so that its own tokens can be told from the row's.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"


class Sanitizer:
    def __init__(self, backend: Backend, written: str, listed: Collection[str] | None) -> None:
        """Control tokens are the special ones, and the added ones that are `listed` or else `written` by a template."""
        if listed is None:
            listed = [token for token in backend.added if token in written and not token.isspace()]
        self.tokens = sorted({*backend.specials, *(token for token in listed if token in backend.added)})
        self._backend, self._literal = backend, backend.literal(backend.added)
        self._control = re.compile(any_of(self.tokens))
        self._marked = re.compile(f"{_OPEN}({any_of(backend.added)}){_CLOSE}|[{_OPEN}{_CLOSE}]")

    def mark(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(rf"{_OPEN}\g<0>{_CLOSE}", value.replace(_OPEN, "").replace(_CLOSE, ""))
        if isinstance(value, dict):
            return {key: self.mark(each) for key, each in value.items()}
        return list(map(self.mark, value)) if isinstance(value, list) else value

    def encode(self, texts: list[str]) -> Encoded:
        if not any(_OPEN in text or _CLOSE in text for text in texts):
            return self._backend.encode_chats(texts)
        return from_lists(map(self._encode, texts))

    def _encode(self, text: str) -> list[int]:
        first, *rest = self._marked.split(text)  # the rest are a marked token and other text by turns
        ids: list[int] = self._backend.encode_chats([first])[0].tolist()
        line_break = self._backend.encode(["\n"])[0].tolist()
        for at, piece in enumerate(rest):
            if piece:
                # A piece follows a line break, where it can, so that it gets no space as the start of a text would.
                encode = self._backend.encode_chats if at % 2 else self._literal.encode
                after = encode(["\n" + piece])[0].tolist()
                ids += (
                    after[len(line_break) :] if after[: len(line_break)] == line_break else encode([piece])[0].tolist()
                )
        return ids


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that matches the longest of them."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
