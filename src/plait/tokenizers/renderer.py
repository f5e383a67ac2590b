"""A chat to text that holds all of it."""

from __future__ import annotations

from collections.abc import Set

from plait.tokenizers.check import Loss, TextCheck
from plait.tokenizers.forms import forms_of
from plait.tokenizers.messages import Message
from plait.tokenizers.resolve import ResolvedTokenizer
from plait.tokenizers.sanitize import Sanitizer
from plait.tokenizers.spans import Span
from plait.tokenizers.template import Template, Variables


class Renderer:
    def __init__(self, source: str, tokenizer: ResolvedTokenizer) -> None:
        self._template = Template(source, tokenizer.text, tuple(tokenizer.backend.specials))
        self._check = TextCheck(self._template)
        self.sanitizer = None
        if tokenizer.setting("sanitize_control_tokens"):
            listed = tokenizer.setting("chat_control_tokens")
            self.sanitizer = Sanitizer(tokenizer.backend, self._template.literals, listed)

    def describe(self) -> tuple[object, ...]:
        return self._template.source, self._template.tokens, *([self.sanitizer.tokens] if self.sanitizer else [])

    def render(self, messages: list[Message], variables: Variables, masked: Set[int]) -> tuple[str, list[Span]]:
        """The text and its responses, from the first form of the chat that loses nothing. Raises ValueError."""
        losses, failure = [], None
        for form in forms_of(messages, variables, self._template):
            try:
                made = self._check.apply(form, variables, masked)
                if not isinstance(made, Loss):
                    return self._sanitized(form, variables, masked) or made
                losses.append(made)
            except Exception as error:
                failure = failure or f"the chat template fails on it: {type(error).__name__}: {error}"
        raise ValueError(min(losses, key=lambda loss: loss.pieces).reason if losses else failure)

    def _sanitized(
        self, messages: list[Message], variables: Variables, masked: Set[int]
    ) -> tuple[str, list[Span]] | None:
        """None unless there is a control token to mark."""
        if self.sanitizer and (marked := self.sanitizer.mark([messages, variables])) != [messages, variables]:
            return self._template.apply(marked[0], marked[1], masked)
        return None
