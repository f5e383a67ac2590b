"""Renders a chat as transformers does, and finds the assistant's responses in the text."""

from __future__ import annotations

import bisect
import datetime
import functools
import json
import re
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from plait.errors import ConfigError

Message = dict[str, Any]
Span = tuple[int, int]  # characters

# Markers that are written into the text and found again. Unicode reserves U+FDD0 for such private use.
_EDGE, _STAND_IN = "\ufdd0plait-edge\ufdd0", "\ufdd0plait-response\ufdd0"
_REASONING = ("reasoning_content", "thinking", "reasoning")
# Templates that print today's date get this one, or a resumed run would see other tokens.
_TODAY = datetime.datetime(2025, 1, 1)


class Template:
    def __init__(self, source: str, token: Callable[[str], str | None], specials: tuple[str, ...]) -> None:
        """`token` gives the text for a variable such as "eos_token"; any of `specials` can end a turn."""
        try:
            used = jinja2.meta.find_undeclared_variables(_environment().parse(source))
            _compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"The chat template is wrong at line {error.lineno}: {error.message}") from error
        if "messages" not in used:
            raise ConfigError(f"A chat template is Jinja text that uses `messages`, which {source!r:.80} does not.")
        found = {role: token(role) for role in sorted(used) if role.endswith("_token")}
        if found.get("eos_token", "") is None:
            raise ConfigError("The chat template uses eos_token, but the tokenizer names none. Write it out instead.")
        self.source = source
        self.tokens = {role: text for role, text in found.items() if text is not None}
        self._specials = specials
        self._tagged = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source) is not None
        self._prompts = "add_generation_prompt" in used

    def apply(self, messages: list[Message]) -> tuple[str, list[Span]]:
        """The chat's text, and where the responses are in it."""
        messages = [_with_reasoning_aliases(message) for message in messages]
        text = self._render(messages)
        if self._tagged:
            parts, edges = text.split(_EDGE), [0]
            for part in parts[:-1]:
                edges.append(edges[-1] + len(part))
            return "".join(parts), list(zip(edges[1::2], edges[2::2], strict=True))
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        return text, [self._response(messages, index, text) for index in turns]

    def _response(self, messages: list[Message], index: int, text: str) -> Span:
        """A response is what the model would write: from the prompt for its turn to the end of that turn."""
        before = self._prefix(messages[:index], text, prompt=True) if self._prompts and index else None
        through = len(text) if index == len(messages) - 1 else self._prefix(messages[: index + 1], text)
        if before is None or through is None:
            start, stop = self._by_stand_in(messages, index, text)
            before, through = start if before is None else before, stop if through is None else through
        turn = text[before:through].rstrip()  # the line break after an end-of-turn token is not the model's
        return before, before + len(turn) if turn.endswith(self._specials) else through

    def _prefix(self, messages: list[Message], text: str, prompt: bool = False) -> int | None:
        """The length of a shorter chat, or None if the template does not write it as the start of `text`."""
        try:
            part = self._render(messages, prompt)
        except jinja2.TemplateError:
            return None
        return len(part) if text.startswith(part) else None

    def _by_stand_in(self, messages: list[Message], index: int, text: str) -> Span:
        """For templates that rewrite earlier turns: swaps a response for a marker, and sees what changes."""
        swapped = [*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]]
        head, found, tail = self._render(swapped).partition(_STAND_IN)
        if not found:
            raise ValueError(f"it does not print message {index + 1}; mark responses with {{% generation %}}")
        start = _common_prefix_length(text, head)
        stop = len(text) - _common_prefix_length(text[start:][::-1], tail[::-1])
        rest = text[stop:].lstrip()
        ending = max((token for token in self._specials if rest.startswith(token)), key=len, default="")
        return start, len(text) - len(rest) + len(ending)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return _compile(self.source).render(
            messages=messages, tools=None, documents=None, add_generation_prompt=prompt, **self.tokens
        )


def _common_prefix_length(one: str, other: str) -> int:
    most = min(len(one), len(other))
    return bisect.bisect_left(range(1, most + 1), True, key=lambda size: one[:size] != other[:size])


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read a model's reasoning under different names."""
    for key in _REASONING:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


class _Generation(jinja2.ext.Extension):
    """Writes a marker at both edges of {% generation %} ... {% endgeneration %}."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("mark"), [], [], body, lineno=line)

    def mark(self, caller: Callable[[], str]) -> str:
        return _EDGE + caller().replace(_EDGE, "") + _EDGE


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.cache
def _environment() -> jinja2.Environment:
    """Sandboxed, since templates are downloaded. The options and names are those that templates expect."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: _TODAY.strftime(form))
    return environment


@functools.lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    """Kept here, not on a Template, since compiled templates cannot be pickled."""
    return _environment().from_string(source)
