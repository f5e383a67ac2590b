"""Chats in; token ids out, with labels that train on the assistant's responses only."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, RowError, import_extra, one_of, whole_number
from plait.order.grouping import offsets_of
from plait.rows.buffers import to_arrow
from plait.rows.conventions import IGNORED
from plait.tokenizers.backends import IntArray
from plait.tokenizers.fingerprint import digest
from plait.tokenizers.messages import Message, messages_of, tools_of, variables_of, with_system
from plait.tokenizers.resolve import resolve
from plait.tokenizers.spans import Span, SpanEncoder
from plait.tokenizers.vocabulary import Vocabulary

_CHATS_AT_ONCE = 64  # in one call to the tokenizer; few, so that it has work while the rest are rendered
# The usual names of columns.
_TOOLS, _VARIABLES, _SHAREGPT, _SYSTEM = "tools", "chat_template_kwargs", "conversations", "system"


class EncodedChats(NamedTuple):
    ids: pa.LargeListArray
    labels: pa.LargeListArray
    cut: IntArray  # the tokens that each row lost to max_length
    unlabeled: list[bool]  # whether each row lost all its labels to max_length


class _Tokenized(NamedTuple):
    ids: IntArray
    labels: IntArray
    cut: int
    unlabeled: bool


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
        tools: str | None = _TOOLS,
        variables: str | None = _VARIABLES,
    ) -> None:
        self._columns = _columns(messages, prompt, response)
        self._tools, self._variables = tools, variables
        self._named = (*self._columns, tools, variables)
        for name, column in ("tools", tools), ("variables", variables):
            if not isinstance(column, str | None):
                raise ConfigError(f"{name} must be a column's name or None, not {column!r:.80}. Add one with map.")
        self._max_length = None if max_length is None else whole_number("max_length", max_length)
        self._truncate = one_of("truncate", truncate, ["right", "left"])
        if max_length is None and truncate != "right":
            raise ConfigError(f"truncate={truncate!r} needs a max_length.")
        import_extra("jinja2", "tokenizers")
        from plait.tokenizers.renderer import Renderer

        resolved = resolve(tokenizer)
        self.name, self._backend = resolved.name, resolved.backend
        sources = _by_name(resolved.setting("chat_template")) if template is None else {"default": template}
        source = sources.get("default")
        if source is None:
            raise ConfigError(f"{self.name} has no chat template. Use an instruction-tuned model's, or pass template=.")
        if not isinstance(source, str):
            raise ConfigError(f"template must be Jinja text, not {source!r}.")
        self._renderer = self._tool_renderer = Renderer(source, resolved)
        if "tool_use" in sources:
            self._tool_renderer = Renderer(sources["tool_use"], resolved)
        sanitizer = self._renderer.sanitizer
        self._encoder = SpanEncoder(self._backend, sanitizer.encode if sanitizer else self._backend.encode_chats)

    @functools.cached_property
    def fingerprint(self) -> str:
        template = self._renderer.describe()
        # The usual columns of tools and variables add nothing, so that states from before they were read still load.
        named = [] if (self._tools, self._variables) == (_TOOLS, _VARIABLES) else [self._tools, self._variables]
        return digest(self._backend.fingerprint, template, self._columns, self._max_length, self._truncate, *named)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.name, self._backend.vocabulary_digests)

    def describe(self, present: Container[str]) -> str:
        """The fingerprint, with that of a separate template for tools if there is a column of them."""
        if self._tool_renderer is self._renderer or self._tools is None or self._tools not in present:
            return self.fingerprint
        return digest(self.fingerprint, *self._tool_renderer.describe())

    def columns(self, present: Container[str]) -> list[str]:
        """The columns to read, given those that are there. Any of them that is not there is an error."""
        names = list(self._columns)
        if names == ["messages"] and _SHAREGPT in present:
            names = [name for name in ("messages", _SHAREGPT) if name in present]
        if _SYSTEM in present and _SYSTEM not in self._named:
            names.append(_SYSTEM)
        extras = (self._tools, _TOOLS), (self._variables, _VARIABLES)
        return names + [name for name, usual in extras if name is not None and (name != usual or name in present)]

    def encode(self, columns: dict[str, list[Any]], threads: int = 1) -> EncodedChats:
        """Raises RowError for a bad row. It changes nothing on the Chat, so threads may call it at once."""
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

        def rendered(first: int) -> list[tuple[str, list[Span]]]:
            return [self._render(at, rows[at]) for at in range(len(rows))[first : first + _CHATS_AT_ONCE]]

        firsts = range(0, len(rows), _CHATS_AT_ONCE)
        encoded = self._encoder.encode(map(rendered, firsts), min(threads, len(firsts)))
        chats = list(itertools.starmap(self._labeled, encoded))
        offsets, empty = (
            to_arrow(offsets_of(np.array([len(chat.ids) for chat in chats], np.int64))),
            np.zeros(0, np.int32),
        )
        return EncodedChats(
            pa.LargeListArray.from_arrays(offsets, to_arrow(np.concatenate([empty, *(chat.ids for chat in chats)]))),
            pa.LargeListArray.from_arrays(offsets, to_arrow(np.concatenate([empty, *(chat.labels for chat in chats)]))),
            np.array([chat.cut for chat in chats], np.int64),
            [chat.unlabeled for chat in chats],
        )

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(ids)

    def _render(self, index: int, row: dict[Any, Any]) -> tuple[str, list[Span]]:
        try:
            prompt, rest = self._messages(row)
            messages = with_system(None if _SYSTEM in self._named else row.get(_SYSTEM), prompt + rest)
            variables = {
                "tools": tools_of(self._tools, row.get(self._tools)),
                **variables_of(self._variables, row.get(self._variables)),
            }
            first = len(messages) - len(rest)
            turns = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
            masked = {at for at in turns if at < first or messages[at].get("weight") == 0}
            renderer = self._renderer if variables["tools"] is None else self._tool_renderer
            text, spans = renderer.render(messages, variables, masked)
        except ValueError as error:
            raise RowError(index, str(error)) from None
        if any(start < stop for start, stop in spans):
            return text, spans
        if max(turns, default=-1) >= first:
            raise RowError(index, "it has nothing to train on: its responses are empty or have weight 0. Filter it out")
        seen = ", ".join(sorted({repr(message["role"]) for message in rest}))
        raise RowError(index, f"it has no 'assistant' response to train on (its roles: {seen}). Filter it out")

    def _messages(self, row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        """Those that are only context, and the rest."""
        if len(self._columns) == 2:
            prompt, response = self._columns
            return messages_of(prompt, row[prompt], "user"), messages_of(response, row[response], "assistant")
        name = _SHAREGPT if row.get(self._columns[0]) is None and _SHAREGPT in row else self._columns[0]
        return [], messages_of(name, row[name])

    def _labeled(self, ids: IntArray, spans: list[Span]) -> _Tokenized:
        labels = np.full(len(ids), IGNORED, np.int32)
        for start, stop in spans:
            labels[start:stop] = ids[start:stop]
        cut = max(0, len(ids) - (self._max_length or len(ids)))
        first, last = (cut, len(ids)) if self._truncate == "left" else (0, len(ids) - cut)
        unlabeled = not any(max(start, first) < min(stop, last) for start, stop in spans)
        return _Tokenized(ids[first:last], labels[first:last], cut, unlabeled)


def _columns(messages: Any, prompt: Any, response: Any) -> tuple[str, ...]:
    if prompt is None and response is None:
        names: tuple[Any, ...] = (messages,)
    elif prompt is None or response is None or messages != "messages":
        raise ConfigError("Pass either messages=, or both prompt= and response=.")
    else:
        names = (prompt, response)
    for name in names:
        if not isinstance(name, str):
            raise ConfigError(
                f"messages, prompt and response each name one column, not {name!r}. Join several with map."
            )
    if len(set(names)) < len(names):
        raise ConfigError(f"prompt and response must name different columns, but both are {prompt!r}.")
    return names


def _by_name(templates: Any) -> dict[str, Any]:
    """A tokenizer may carry several templates."""
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return templates if isinstance(templates, dict) else {"default": templates}
