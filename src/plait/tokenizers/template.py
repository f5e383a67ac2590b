"""Renders a chat as transformers does, and finds the assistant's responses in the text."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Set
from typing import Any

from plait.errors import ConfigError
from plait.rows.prefixes import common_prefix_length
from plait.tokenizers.jinja import EDGE, compiled, literals_in, variables_in
from plait.tokenizers.messages import Message
from plait.tokenizers.spans import Span

Variables = dict[str, Any]  # what a row gives the template beside its messages

_STAND_IN = "\ufdd0plait-response\ufdd0"  # is written in place of a response, and found again
_QUESTION, _ANSWER = {"role": "user", "content": "plait-question"}, {"role": "assistant", "content": _STAND_IN}


class Template:
    def __init__(self, source: str, token: Callable[[str], str | None], specials: tuple[str, ...]) -> None:
        """`token` gives the text for a variable such as "eos_token"; any of `specials` can end a turn."""
        used = variables_in(source)
        if "messages" not in used:
            raise ConfigError(f"A chat template is Jinja text that uses `messages`, which {source!r:.80} does not.")
        found = {role: token(role) for role in sorted(used)}
        if found.get("eos_token", "") is None:
            raise ConfigError("The chat template uses eos_token, but the tokenizer names none. Write it out instead.")
        self.source = source
        self.tokens = {role: text for role, text in found.items() if text is not None}
        self.literals = literals_in(source)
        self._specials = specials
        self._tagged = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source) is not None
        self._prompts = "add_generation_prompt" in used

    def apply(self, messages: list[Message], variables: Variables, masked: Set[int]) -> tuple[str, list[Span]]:
        """The chat's text, and where the responses are in it, apart from the messages whose indices are `masked`."""
        text, spans = self._find_responses(messages, variables, masked)
        # A model must learn to stop. Where a response has no special token at its end, it takes the one that follows.
        starts = {start for start, _ in spans}  # a response may be tagged in several parts
        for at, (start, stop) in enumerate(spans):
            if start < stop and stop not in starts and not text[start:stop].rstrip().endswith(self._specials):
                if not text[stop:].strip():
                    text += self._next_openers["tool" if messages[-1].get("tool_calls") else "user"]
                spans[at] = start, self._past_special(text, stop)
        return text, spans

    def attempt_with_tags(self, messages: list[Message], variables: Variables) -> tuple[str, str] | None:
        """Like `attempt`, with the part that is inside {% generation %} tags. Without any, that is all of it."""
        try:
            parts = self._render(messages, variables).split(EDGE)
        except Exception:
            return None
        return "".join(parts), "".join(parts[1::2] if self._tagged else parts)

    @functools.cached_property
    def takes_strings(self) -> bool:
        """Whether a message's content may be a string. Some templates for pictures take only lists of parts."""
        text = self.attempt([_QUESTION, _ANSWER], {}) or ""
        return _QUESTION["content"] in text and _STAND_IN in text

    @functools.cached_property
    def trains_earlier_turns(self) -> bool:
        """False if its tags are around the last response alone."""
        found = self.attempt_with_tags([_QUESTION, _ANSWER] * 2, {})
        return found is None or found[1].count(_STAND_IN) != 1

    @functools.cached_property
    def _next_openers(self) -> dict[str, str]:
        """For each role, the special token with which its turn would begin after a response, or nothing."""
        text, openers = self.attempt([_QUESTION, _ANSWER], {}) or "", {}
        for role in "user", "tool":
            longer = self.attempt([_QUESTION, _ANSWER, {**_QUESTION, "role": role}], {}) or ""
            ending, rest = text.partition(_STAND_IN)[2], longer.partition(_STAND_IN)[2]
            openers[role] = rest[len(ending) : self._past_special(rest, len(ending))] if rest.startswith(ending) else ""
        return openers

    def _find_responses(
        self, messages: list[Message], variables: Variables, masked: Set[int]
    ) -> tuple[str, list[Span]]:
        marked = self._render(messages, variables)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not self._tagged:
            return marked, [self._response(messages, variables, each, marked) for each in turns if each not in masked]
        parts = marked.split(EDGE)
        edges = list(itertools.accumulate(map(len, parts[:-1])))
        text, spans = "".join(parts), list(zip(edges[::2], edges[1::2], strict=True))
        if len(spans) == len(turns):
            return text, [span for span, turn in zip(spans, turns, strict=True) if turn not in masked]
        for turn in masked:  # a turn may have several tagged parts, or none
            start, stop = self._response(messages, variables, turn, text)
            spans = [span for span in spans if span[1] <= start or stop <= span[0]]
        return text, spans

    def _response(self, messages: list[Message], variables: Variables, index: int, text: str) -> Span:
        """A response is what the model would write: from the prompt for its turn to the end of that turn."""
        before = self._prefix(messages[:index], variables, text, prompt=True) if self._prompts and index else None
        through = len(text) if index == len(messages) - 1 else self._prefix(messages[: index + 1], variables, text)
        if through is not None and self._open_ended:
            through = self._past_special(text, through)
        if before is None or through is None:
            start, stop = self._by_stand_in(messages, variables, index, text)
            before, through = start if before is None else before, stop if through is None else through
        turn = text[before:through].rstrip()  # the line break after an end-of-turn token is not the model's
        return before, before + len(turn) if turn.endswith(self._specials) else through

    @functools.cached_property
    def _open_ended(self) -> bool:
        """Whether it writes nothing after a response. The next role's token then ends the turn, as in GLM."""
        text = self.attempt([_QUESTION, _ANSWER], {})
        return text is not None and text.rstrip().endswith(_STAND_IN)

    def _past_special(self, text: str, at: int) -> int:
        """The end of the special token that comes next, after any whitespace, or `at` if none does."""
        rest = text[at:].lstrip()
        ending = max(filter(rest.startswith, self._specials), key=len, default="")
        return len(text) - len(rest) + len(ending) if ending else at

    def _prefix(self, messages: list[Message], variables: Variables, text: str, prompt: bool = False) -> int | None:
        """The length of a shorter chat, or None if the template does not write it as the start of `text`."""
        part = self.attempt(messages, variables, prompt)
        return len(part) if part is not None and text.startswith(part) else None

    def _by_stand_in(self, messages: list[Message], variables: Variables, index: int, text: str) -> Span:
        """For templates that rewrite earlier turns: swaps a response for a marker, and sees what changes."""
        for content in _STAND_IN, [{"type": "text", "text": _STAND_IN}]:  # some templates take only a list of parts
            swapped = [*messages[:index], {"role": "assistant", "content": content}, *messages[index + 1 :]]
            head, found, tail = (self.attempt(swapped, variables) or "").partition(_STAND_IN)
            if found:
                break
        else:
            return self._by_omission(messages, variables, index, text)
        start = common_prefix_length(text, head)
        stop = len(text) - common_prefix_length(text[start:][::-1], tail[::-1])
        return start, self._past_special(text, len(text) - len(text[stop:].lstrip()))

    def _by_omission(self, messages: list[Message], variables: Variables, index: int, text: str) -> Span:
        """For templates that refuse text in place of a tool call, as Mistral's do.

        It takes the response from the chat cut after it, and finds it where the chat without it first differs.
        """
        through, rest = messages[: index + 1], messages[index + 1 :]
        cut, without = self.attempt(through, variables), self.attempt(messages[:index] + rest, variables)
        if cut and without and rest and rest[0] != messages[index]:  # twins could not be told apart
            response = cut[slice(*self._response(through, variables, index, cut))]
            start = text.rfind(response, 0, common_prefix_length(text, without) + len(response))
            if response and start >= 0 and text[:start] + text[start + len(response) :] == without:
                return start, start + len(response)
        raise ValueError(f"it does not print message {index + 1}; mark responses with {{% generation %}}")

    def attempt(self, messages: list[Message], variables: Variables, prompt: bool = False) -> str | None:
        """Renders a chat that plait made up. The template may fail on it in any way, and still take the user's."""
        try:
            return self._render(messages, variables, prompt).replace(EDGE, "")
        except Exception:
            return None

    def _render(self, messages: list[Message], variables: Variables, prompt: bool = False) -> str:
        given = {"tools": None, "documents": None, **self.tokens, **variables}
        return compiled(self.source).render(given, messages=messages, add_generation_prompt=prompt)
