"""Chats in; token ids out, with labels that train on the assistant's responses only."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, RowError, import_extra, one_of, whole_number
from plait.rows.conventions import IGNORED
from plait.tokenizers.backends import Encoded, IntArray
from plait.tokenizers.fingerprint import digest
from plait.tokenizers.resolve import resolve
from plait.tokenizers.tokenizer import token_lists

_CHATS_AT_ONCE = 256  # in one call to the tokenizer, which bounds the memory in flight


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        *,
        messages: str = "messages",
        prompt: str | None = None,
        response: str | None = None,
        max_length: int | None = None,
        truncate: str = "right",
        template: str | None = None,
    ) -> None:
        self.columns = _columns(messages, prompt, response)
        self._max_length = None if max_length is None else whole_number("max_length", max_length)
        self._truncate = one_of("truncate", truncate, ["right", "left"])
        if max_length is None and truncate != "right":
            raise ConfigError(f"truncate={truncate!r} needs a max_length.")
        import_extra("jinja2", "tokenizers")
        from plait.tokenizers.template import Template

        resolved = resolve(tokenizer)
        self.name, self._backend = resolved.name, resolved.backend
        source = _default(resolved.setting("chat_template")) if template is None else template
        if source is None:
            raise ConfigError(f"{self.name} has no chat template. Use an instruction-tuned model's, or pass template=.")
        if not isinstance(source, str):
            raise ConfigError(f"template must be Jinja text, not {source!r}.")
        specials = sorted(self._backend.specials, key=len, reverse=True)
        self._template = Template(source, resolved.text, tuple(specials))
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._special_ids = np.array(list(self._backend.specials.values()), np.int64)

    @functools.cached_property
    def fingerprint(self) -> str:
        template = self._template.source, self._template.tokens
        return digest(self._backend.fingerprint, template, self.columns, self._max_length, self._truncate)

    def encode(self, columns: dict[str, list[Any]]) -> tuple[pa.LargeListArray, pa.LargeListArray, IntArray]:
        """input_ids, labels, and the number of tokens cut from each row. Raises RowError for a bad row.

        It changes nothing on the Chat or its template, so threads may call it at once.
        """
        rows = list(zip(*(columns[name] for name in self.columns), strict=True))
        ids: list[IntArray] = [np.zeros(0, np.int32)]  # an empty first row gives the offsets their leading 0
        labels, cut = ids.copy(), []
        for first in range(0, len(rows), _CHATS_AT_ONCE):
            chats = [self._render(index, row) for index, row in enumerate(rows[first : first + _CHATS_AT_ONCE], first)]
            for whole, is_response in self._tokenize(chats):
                extra = max(0, len(whole) - (self._max_length or len(whole)))
                kept = slice(extra, None) if self._truncate == "left" else slice(len(whole) - extra)
                ids.append(whole[kept])
                labels.append(np.where(is_response[kept], whole[kept], IGNORED))
                cut.append(extra)
        offsets = np.cumsum([len(each) for each in ids], dtype=np.int64)
        return (
            token_lists(np.concatenate(ids), offsets),
            token_lists(np.concatenate(labels), offsets),
            np.array(cut, np.int64),
        )

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(ids)

    def _render(self, index: int, row: tuple[Any, ...]) -> tuple[str, list[tuple[int, int]]]:
        try:
            if len(row) == 1:
                prompt, rest = [], _messages(self.columns[0], row[0], None)
            else:
                prompt, rest = map(_messages, self.columns, row, ("user", "assistant"))
        except ValueError as error:
            raise RowError(index, str(error)) from None
        try:
            text, spans = self._template.apply(prompt + rest)
        except Exception as error:
            raise RowError(index, f"the chat template fails on it: {type(error).__name__}: {error}") from None
        if any(message["role"] == "assistant" for message in prompt):  # those turns are only context
            spans = spans[::-1][: sum(message["role"] == "assistant" for message in rest)][::-1]
        if not spans:
            seen = ", ".join(sorted({repr(message["role"]) for message in rest}))
            raise RowError(index, f"it has no 'assistant' response to train on (its roles: {seen}). Filter it out")
        return text, spans

    def _tokenize(self, chats: list[tuple[str, list[tuple[int, int]]]]) -> Iterable[tuple[IntArray, Any]]:
        """Each chat's ids, and which of them overlap a response.

        tokenizers 1.0 gives no offsets. So for each edge of a response, the text that leads up to it (its "lead")
        is encoded too. The edge lies where the lead's ids stop agreeing with those of the whole chat.
        """
        wholes = _split(self._backend.encode_chats([text for text, _ in chats]))
        anchors, leads = [], []
        for (text, spans), whole in zip(chats, wholes, strict=True):
            characters, tokens = self._anchors(text, whole)
            for edge in (edge for span in spans for edge in span):
                nearest = bisect.bisect_right(characters, edge) - 1
                anchors.append(tokens[nearest])
                leads.append(text[characters[nearest] : edge])
        edges = zip(anchors, _split(self._backend.encode_chats(leads)), strict=True)
        for (_, spans), whole in zip(chats, wholes, strict=True):
            is_response = np.zeros(len(whole), bool)
            for first, last in spans:
                start, _ = _agreement(whole, *next(edges))
                stop, straddles = _agreement(whole, *next(edges))
                is_response[start : stop + straddles] |= first < last
            yield whole, is_response

    def _anchors(self, text: str, whole: IntArray) -> tuple[list[int], list[int]]:
        """Where special tokens start, in characters and in tokens.

        A tokenizer starts afresh at each, so a lead can start at the nearest one. That keeps a long chat's cost linear.
        """
        found = list(self._special.finditer(text))
        tokens = np.flatnonzero(np.isin(whole, self._special_ids))
        if whole[tokens].tolist() != [self._backend.specials[match[0]] for match in found]:
            return [0], [0]
        return [0, *(match.start() for match in found)], [0, *tokens.tolist()]


def _agreement(whole: IntArray, anchor: int, lead: IntArray) -> tuple[int, bool]:
    """The first token that is not wholly before an edge, and whether it begins before the edge."""
    there = whole[anchor : anchor + len(lead)]
    differ = np.flatnonzero(there != lead[: len(there)])
    return (anchor + int(differ[0]), True) if len(differ) else (anchor + len(there), False)


def _split(encoded: Encoded) -> list[IntArray]:
    ids, lengths = encoded[0].astype(np.int32), encoded[1].tolist()
    return [ids[stop - length : stop] for stop, length in zip(np.cumsum(lengths), lengths, strict=True)]


def _columns(messages: Any, prompt: Any, response: Any) -> tuple[str, ...]:
    if prompt is None and response is None:
        names: tuple[Any, ...] = (messages,)
    elif prompt is None or response is None or messages != "messages":
        raise ConfigError("Pass either messages=, or both prompt= and response=.")
    else:
        names = (prompt, response)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ConfigError(f"messages, prompt and response name different columns, which {names!r} do not.")
    return names


def _default(templates: Any) -> Any:
    """A tokenizer may carry several templates, by name."""
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    return templates.get("default") if isinstance(templates, dict) else templates


def _messages(column: str, value: Any, role: str | None) -> list[dict[str, Any]]:
    """One cell as messages. A prompt or a response, which has a `role`, may be plain text."""
    if role is not None and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not value:
        raise ValueError(f"{column!r} must be {'text or ' if role else ''}a list of messages, not {value!r:.80}")
    for number, message in enumerate(value, 1):
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not has_role or not ("content" in message or "tool_calls" in message):
            raise ValueError(f"message {number} of {column!r} needs a 'role' and a 'content': {message!r:.80}")
    return value
