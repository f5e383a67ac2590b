"""Chats in; token ids out, with labels that train on the assistant's responses only."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, RowError, import_extra, one_of, whole_number
from plait.rows.conventions import IGNORED
from plait.tokenizers.backends import Encoded, IntArray
from plait.tokenizers.fingerprint import digest
from plait.tokenizers.messages import Message, messages_of, tools_of, variables_of
from plait.tokenizers.resolve import resolve
from plait.tokenizers.tokenizer import token_lists

_CHATS_AT_ONCE = 256  # in one call to the tokenizer, which bounds the memory in flight
_TOOLS, _VARIABLES, _SHAREGPT = "tools", "chat_template_kwargs", "conversations"  # the usual names of columns

_CUT_OFF = "max_length cuts off all its labels. Raise max_length, change truncate=, or filter such chats out"
_NO_LABELS = "it has no labels, since its responses are empty or have weight 0. Filter such chats out"
_NO_STOP = (
    "a response's labels end with no special token, so it does not teach the model to stop. "
    "Pass a template= that writes the stop token with each response, and inside any {% generation %} tags"
)
_NO_TOOLS = "its tools are left out, since the chat template takes none. Pass another template=, or tools=None"
_ODD_WEIGHT = "a response's 'weight' is neither 0 nor 1. It is trained on as if it were 1"


class EncodedChats(NamedTuple):
    ids: pa.LargeListArray
    labels: pa.LargeListArray
    cut: IntArray  # the tokens that each row lost to max_length
    unlabeled: list[bool]  # whether each row is left without a label
    warnings: dict[str, int]  # each with the first row that it is true of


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
        specials = sorted(self._backend.specials, key=len, reverse=True)
        self._template = Template(source, resolved.text, tuple(specials))
        self._tool_template = Template(sources.get("tool_use", source), resolved.text, tuple(specials))
        self._endings = tuple(specials)
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._special_ids = np.array(list(self._backend.specials.values()), np.int64)

    @functools.cached_property
    def fingerprint(self) -> str:
        template = self._template.source, self._template.tokens
        # The usual columns of tools and variables add nothing, so that states from before they were read still load.
        named = [] if (self._tools, self._variables) == (_TOOLS, _VARIABLES) else [self._tools, self._variables]
        return digest(self._backend.fingerprint, template, self._columns, self._max_length, self._truncate, *named)

    def columns(self, present: Container[str]) -> list[str]:
        """The columns to read, given those that are there. Any of them that is not there is an error."""
        names = list(self._columns)
        if names == ["messages"] and _SHAREGPT in present:
            names = [name for name in ("messages", _SHAREGPT) if name in present]
        extras = (self._tools, _TOOLS), (self._variables, _VARIABLES)
        return names + [name for name, usual in extras if name is not None and (name != usual or name in present)]

    def encode(self, columns: dict[str, list[Any]]) -> EncodedChats:
        """Raises RowError for a bad row. It changes nothing on the Chat, so threads may call it at once."""
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        ids: list[IntArray] = [np.zeros(0, np.int32)]  # an empty first row gives the offsets their leading 0
        labels, cut, unlabeled = ids.copy(), [], []
        warnings: dict[str, int] = {}
        for first in range(0, len(rows), _CHATS_AT_ONCE):
            chats = [
                self._render(i, row, warnings) for i, row in enumerate(rows[first : first + _CHATS_AT_ONCE], first)
            ]
            for index, (whole, is_response) in enumerate(self._tokenize(chats), first):
                extra = max(0, len(whole) - (self._max_length or len(whole)))
                kept = slice(extra, None) if self._truncate == "left" else slice(len(whole) - extra)
                ids.append(whole[kept])
                labels.append(np.where(is_response[kept], whole[kept], IGNORED))
                cut.append(extra)
                unlabeled.append(not is_response[kept].any())
                if unlabeled[-1]:
                    warnings.setdefault(_CUT_OFF if is_response.any() else _NO_LABELS, index)
        offsets = np.cumsum([len(each) for each in ids], dtype=np.int64)
        lists = (token_lists(np.concatenate(each), offsets) for each in (ids, labels))
        return EncodedChats(next(lists), next(lists), np.array(cut, np.int64), unlabeled, warnings)

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(ids)

    def _render(self, index: int, row: dict[Any, Any], warnings: dict[str, int]) -> tuple[str, list[tuple[int, int]]]:
        try:
            prompt, rest = self._messages(row)
            variables, tools = variables_of(self._variables, row.get(self._variables)), row.get(self._tools)
            if self._tool_template.takes_tools:
                variables.setdefault("tools", tools_of(self._tools, tools))
            elif tools not in (None, [], "", "[]"):
                warnings.setdefault(_NO_TOOLS, index)
        except ValueError as error:
            raise RowError(index, str(error)) from None
        messages = prompt + rest
        weights = {at: each.get("weight", 1) for at, each in enumerate(messages) if each["role"] == "assistant"}
        masked = {at for at, weight in weights.items() if weight == 0 or at < len(prompt)}
        template = self._template if variables.get("tools") is None else self._tool_template
        try:
            text, spans = template.apply(messages, variables, masked)
        except Exception as error:
            raise RowError(index, f"the chat template fails on it: {type(error).__name__}: {error}") from None
        if not spans and max(masked, default=-1) < len(prompt):
            seen = ", ".join(sorted({repr(message["role"]) for message in rest}))
            raise RowError(index, f"it has no 'assistant' response to train on (its roles: {seen}). Filter it out")
        if any(weight not in (0, 1) for weight in weights.values()):
            warnings.setdefault(_ODD_WEIGHT, index)
        starts = {start for start, _ in spans}  # a response may be tagged in several parts
        if not all(stop in starts or text[start:stop].rstrip().endswith(self._endings) for start, stop in spans):
            warnings.setdefault(_NO_STOP, index)
        return text, spans

    def _messages(self, row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        """Those that are only context, and the rest."""
        if len(self._columns) == 2:
            prompt, response = self._columns
            return messages_of(prompt, row[prompt], "user"), messages_of(response, row[response], "assistant")
        name = _SHAREGPT if row.get(self._columns[0]) is None and _SHAREGPT in row else self._columns[0]
        return [], messages_of(name, row[name])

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


def _by_name(templates: Any) -> dict[str, Any]:
    """A tokenizer may carry several templates."""
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return templates if isinstance(templates, dict) else {"default": templates}
