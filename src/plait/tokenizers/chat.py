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
from plait.rows.conventions import IGNORED
from plait.runtime.executor import parallel_map
from plait.tokenizers.backends import IntArray
from plait.tokenizers.fingerprint import digest
from plait.tokenizers.messages import Message, messages_of, tools_of, variables_of
from plait.tokenizers.resolve import resolve
from plait.tokenizers.spans import Span, SpanEncoder
from plait.tokenizers.tokenizer import token_lists
from plait.tokenizers.vocabulary import Vocabulary

_CHATS_AT_ONCE = 32  # in one call to the tokenizer; few, so that even one batch gives work to two threads
_TOOLS, _VARIABLES, _SHAREGPT = "tools", "chat_template_kwargs", "conversations"  # the usual names of columns

_CUT_OFF = "max_length cuts off all its labels. Raise max_length, change truncate=, or filter such chats out"
_NO_LABELS = "it has no labels, since its responses are empty or have weight 0. Filter such chats out"
_NO_STOP = (
    "a response's labels end with no special token, so it does not teach the model to stop. "
    "Pass a template= that writes the stop token with each response, and inside any {% generation %} tags"
)
_NO_TOOLS = "its tools are left out, since the chat template takes none. Pass another template=, or tools=None"
_NOT_TOOLS = (
    "its 'tools' are left out, since they are not a list of JSON schemas or such a list as JSON text. "
    "Correct them, or pass tools=None if the column holds something else"
)
_ODD_WEIGHT = "a response's 'weight' is neither 0 nor 1. It is trained on as if it were 1"


class EncodedChats(NamedTuple):
    ids: pa.LargeListArray
    labels: pa.LargeListArray
    cut: IntArray  # the tokens that each row lost to max_length
    unlabeled: list[bool]  # whether each row is left without a label
    warnings: dict[str, int]  # each with the first row that it is true of


class _Rendered(NamedTuple):
    text: str
    spans: list[Span]  # the characters of its responses
    warnings: list[str]


class _Tokenized(NamedTuple):
    ids: IntArray
    labels: IntArray
    cut: int
    unlabeled: bool
    warnings: list[str]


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
        for name, column in ("tools", tools), ("variables", variables):
            if not isinstance(column, str | None):
                raise ConfigError(f"{name} must be a column's name or None, not {column!r:.80}. Add one with map.")
        self._max_length = None if max_length is None else whole_number("max_length", max_length)
        self._truncate = one_of("truncate", truncate, ["right", "left"])
        if max_length is None and truncate != "right":
            raise ConfigError(f"truncate={truncate!r} needs a max_length.")
        import_extra("jinja2", "tokenizers")
        from plait.tokenizers.template import Template

        resolved = resolve(tokenizer)
        self.name, self._backend = resolved.name, resolved.backend
        sources = _by_name(resolved.setting("chat_template")) if template is None else {"default": template}
        source = sources.get("default")
        if source is None:
            raise ConfigError(f"{self.name} has no chat template. Use an instruction-tuned model's, or pass template=.")
        if not isinstance(source, str):
            raise ConfigError(f"template must be Jinja text, not {source!r}.")
        self._endings = tuple(self._backend.specials)
        self._template = Template(source, resolved.text, self._endings)
        self._tool_template = self._template
        if "tool_use" in sources:
            self._tool_template = Template(sources["tool_use"], resolved.text, self._endings)
        self._encoder = SpanEncoder(self._backend)

    @functools.cached_property
    def fingerprint(self) -> str:
        template = self._template.source, self._template.tokens
        # The usual columns of tools and variables add nothing, so that states from before they were read still load.
        named = [] if (self._tools, self._variables) == (_TOOLS, _VARIABLES) else [self._tools, self._variables]
        return digest(self._backend.fingerprint, template, self._columns, self._max_length, self._truncate, *named)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.name, self._backend.vocabulary_digests)

    def describe(self, present: Container[str]) -> str:
        """The fingerprint, with that of a separate template for tools if there is a column of them."""
        if self._tool_template is self._template or self._tools is None or self._tools not in present:
            return self.fingerprint
        return digest(self.fingerprint, self._tool_template.source, self._tool_template.tokens)

    def columns(self, present: Container[str]) -> list[str]:
        """The columns to read, given those that are there. Any of them that is not there is an error."""
        names = list(self._columns)
        if names == ["messages"] and _SHAREGPT in present:
            names = [name for name in ("messages", _SHAREGPT) if name in present]
        extras = (self._tools, _TOOLS), (self._variables, _VARIABLES)
        return names + [name for name, usual in extras if name is not None and (name != usual or name in present)]

    def encode(self, columns: dict[str, list[Any]], threads: int = 1) -> EncodedChats:
        """Raises RowError for a bad row. It changes nothing on the Chat, so threads may call it at once."""
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

        def some(first: int) -> list[_Tokenized]:
            return self._tokenize([self._render(i, rows[i]) for i in range(len(rows))[first : first + _CHATS_AT_ONCE]])

        chats = list(itertools.chain(*parallel_map(some, range(0, len(rows), _CHATS_AT_ONCE), threads)))
        offsets, empty = offsets_of(np.array([len(chat.ids) for chat in chats], np.int64)), np.zeros(0, np.int32)
        return EncodedChats(
            token_lists(np.concatenate([empty, *(chat.ids for chat in chats)]), offsets),
            token_lists(np.concatenate([empty, *(chat.labels for chat in chats)]), offsets),
            np.array([chat.cut for chat in chats], np.int64),
            [chat.unlabeled for chat in chats],
            {warning: row for row in reversed(range(len(chats))) for warning in chats[row].warnings},
        )

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(ids)

    def _render(self, index: int, row: dict[Any, Any]) -> _Rendered:
        warnings: list[str] = []
        try:
            prompt, rest = self._messages(row)
            variables = {
                "tools": self._tools_in(row, warnings),
                **variables_of(self._variables, row.get(self._variables)),
            }
        except ValueError as error:
            raise RowError(index, str(error)) from None
        messages = prompt + rest
        weights = {at: each.get("weight", 1) for at, each in enumerate(messages) if each["role"] == "assistant"}
        masked = {at for at, weight in weights.items() if weight == 0 or at < len(prompt)}
        template = self._template if variables["tools"] is None else self._tool_template
        try:
            text, spans = template.apply(messages, variables, masked)
        except Exception as error:
            raise RowError(index, f"the chat template fails on it: {type(error).__name__}: {error}") from None
        if not spans and max(masked, default=-1) < len(prompt):
            seen = ", ".join(sorted({repr(message["role"]) for message in rest}))
            raise RowError(index, f"it has no 'assistant' response to train on (its roles: {seen}). Filter it out")
        if any(weight not in (0, 1) for weight in weights.values()):
            warnings.append(_ODD_WEIGHT)
        starts = {start for start, _ in spans}  # a response may be tagged in several parts
        if not all(stop in starts or text[start:stop].rstrip().endswith(self._endings) for start, stop in spans):
            warnings.append(_NO_STOP)
        return _Rendered(text, spans, warnings)

    def _tools_in(self, row: dict[Any, Any], warnings: list[str]) -> list[dict[str, Any]] | None:
        try:
            tools = tools_of(self._tools, row.get(self._tools))
        except ValueError:
            if self._tools != _TOOLS:
                raise
            warnings.append(_NOT_TOOLS)  # nobody asked for this column, and it may well mean something else
            return None
        if tools and not self._tool_template.takes_tools:
            warnings.append(_NO_TOOLS)
        return tools

    def _messages(self, row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        """Those that are only context, and the rest."""
        if len(self._columns) == 2:
            prompt, response = self._columns
            return messages_of(prompt, row[prompt], "user"), messages_of(response, row[response], "assistant")
        name = _SHAREGPT if row.get(self._columns[0]) is None and _SHAREGPT in row else self._columns[0]
        return [], messages_of(name, row[name])

    def _tokenize(self, chats: list[_Rendered]) -> list[_Tokenized]:
        found = self._encoder.encode([(chat.text, chat.spans) for chat in chats])
        return [self._labeled(ids, spans, chat.warnings) for (ids, spans), chat in zip(found, chats, strict=True)]

    def _labeled(self, ids: IntArray, spans: list[Span], warnings: list[str]) -> _Tokenized:
        labels = np.full(len(ids), IGNORED, np.int32)
        for start, stop in spans:
            labels[start:stop] = ids[start:stop]
        cut = max(0, len(ids) - (self._max_length or len(ids)))
        first, last = (cut, len(ids)) if self._truncate == "left" else (0, len(ids) - cut)
        unlabeled = not any(max(start, first) < min(stop, last) for start, stop in spans)
        if unlabeled:
            warnings = [*warnings, _CUT_OFF if any(start < stop for start, stop in spans) else _NO_LABELS]
        return _Tokenized(ids[first:last], labels[first:last], cut, unlabeled, warnings)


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
