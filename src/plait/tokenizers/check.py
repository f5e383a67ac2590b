"""Makes sure that a chat's text reaches what a template writes, and that its answers are among the trained tokens.

It knows no template, and looks twice. The chat's *skeleton* has a number of its own in place of each piece of text. It
shows what a template leaves out of any chat of that shape, even a "4" that also occurs elsewhere. Most chats share a
few skeletons, so few are rendered. Each piece is then looked for in the real text, which shows what a template cuts
from this chat alone.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from plait.tokenizers.messages import REASONING, Message, function_of, name_key, parsed, text_of
from plait.tokenizers.spans import Span
from plait.tokenizers.template import Template, Variables

_FIRST = 7391_000_000  # the numbers in a skeleton count from here. Digits come through any escaping.
_NUMBER = re.compile(r"7391\d{6}")
_SKELETONS = 4096  # that are remembered
_REASONING_TAG = re.compile(r"([<\[][^<>\[\]\s]{0,8}(?i:think|thought|reason|channel)[^<>\[\]\s]{0,8}[>\]])")
_TEXT_KEYS = frozenset(["text", "value", "content", "refusal", "name", "input", "arguments", "output", *REASONING])
_MEDIA = re.compile("image|audio|video|file")
_WORD = re.compile(r"\w+")

_TEXT, _THOUGHT, _CALL, _TOOL = "the text", "the reasoning", "a tool call", "a tool"
_ADVICE = {
    _TEXT: "Pass a template= that writes it, change the message with map, or filter such chats out",
    _THOUGHT: "Pass a template= that writes reasoning, or remove the reasoning with map",
    _CALL: "Pass a template= that writes tool calls, or filter such chats out",
    _TOOL: "Pass a template= that writes tools, or tools=None to train without them",
}


class Loss(NamedTuple):
    """What a template does not write, or does not train on."""

    pieces: int  # how many
    reason: str  # about the first


class _Piece(NamedTuple):
    text: str
    kind: str
    message: int | None  # its index; a tool belongs to none


class _Seen(NamedTuple):
    """The pieces of a skeleton that a template writes, by their places in its list."""

    written: Set[int]
    trained: Set[int]


class TextCheck:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._own_words = frozenset(_words_in(template.literals))
        self._seen: dict[int, _Seen | None] = {}

    def apply(self, messages: list[Message], variables: Variables, masked: Set[int]) -> tuple[str, list[Span]] | Loss:
        """What `Template.apply` gives, unless something is lost."""
        skeleton = _Skeleton(messages, variables)
        pieces = skeleton.pieces
        answers = {at for at, message in enumerate(messages) if message["role"] == "assistant"} - masked
        if not self._template.trains_earlier_turns:
            answers &= {len(messages) - 1}

        def is_taught(piece: _Piece) -> bool:
            return piece.message in answers and piece.kind is not _THOUGHT  # tags may leave reasoning out on purpose

        if seen := self._look_at(skeleton):
            if lost := [piece for at, piece in enumerate(pieces) if at not in seen.written]:
                return _left_out(lost, messages)
            if lost := [piece for at, piece in enumerate(pieces) if at not in seen.trained and is_taught(piece)]:
                return _untrained(lost)

        text, spans = self._template.apply(messages, variables, masked)
        trained = "".join([text[start:stop] for start, stop in spans])
        if doubtful := [piece for piece in pieces if piece.text not in (trained if is_taught(piece) else text)]:
            if lost := self._missing(doubtful, text):
                return _left_out(lost, messages)
            if lost := self._missing(list(filter(is_taught, doubtful)), trained):
                return _untrained(lost)
        return text, spans

    def _look_at(self, skeleton: _Skeleton) -> _Seen | None:
        """None if the template fails on it, which it may do and still take the real chat."""
        key = hash(repr((skeleton.messages, skeleton.variables)))
        try:
            return self._seen[key]
        except KeyError:
            if len(self._seen) >= _SKELETONS:
                self._seen.clear()
        seen = None
        if rendered := self._template.attempt_with_tags(skeleton.messages, skeleton.variables):
            text, tagged = rendered
            for misprint in skeleton.misprints():
                text = text.replace(misprint, "")
            seen = _Seen(*({int(number) - _FIRST for number in _NUMBER.findall(each)} for each in (text, tagged)))
        self._seen[key] = seen
        return seen

    def _missing(self, pieces: list[_Piece], text: str) -> list[_Piece]:
        """Those whose words are not all there, in order. So a template may trim, indent or escape a piece.

        The template's own words do not count, since it may take a flag such as "/no_think" out of the text.
        """
        escaped = _escaped(text)

        def is_there(piece: _Piece) -> bool:
            at = 0
            for word in _words_in(piece.text):
                if word not in self._own_words:
                    if (at := escaped.find(word, at)) < 0:
                        return False
                    at += len(word)
            return True

        return [piece for piece in pieces if not is_there(piece)]


class _Skeleton:
    """A chat with a number in place of each piece of text that must be written."""

    def __init__(self, messages: list[Message], variables: Variables) -> None:
        self.pieces: list[_Piece] = []
        self._structures: list[Any] = []  # the lists of parts and the calls' arguments
        self._at: int | None = None
        # Only the last answer's reasoning must be written.
        self._last = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=None)
        self.messages = [self._message(at, message) for at, message in enumerate(messages)]
        self._at, tools = None, variables.get("tools")
        self.variables = {**variables, "tools": list(map(self._tool, tools))} if isinstance(tools, list) else variables

    def misprints(self) -> Iterator[str]:
        """What a template makes of a list or a dict where it wants a string. The text in these does not count."""
        for structure in self._structures:
            yield repr(structure)
            if isinstance(structure, list) and None not in map(text_of, structure):
                yield json.dumps(structure, default=str)

    def _message(self, at: int, message: Message) -> Message:
        self._at, made = at, dict(message)
        if "reasoning_content" in message:
            made |= dict.fromkeys(message.keys() & REASONING, self._thought(message["reasoning_content"]))
        if "content" in message:
            made["content"] = self._content(message["content"], message["role"])
        if "tool_calls" in message:
            made["tool_calls"] = list(map(self._call, message["tool_calls"]))
        if "function_calls" in message:  # OLMo's
            made["function_calls"] = self._values(message["function_calls"], _CALL)
        return made

    def _content(self, content: Any, role: str) -> Any:
        if isinstance(content, str):
            return self._answer(content) if role == "assistant" else self._number(content, _TEXT)
        if isinstance(content, list):
            parts = [self._content(part, role) for part in content]
            if any(isinstance(part, dict) and text_of(part) for part in content):
                self._structures.append(parts)
            return parts
        if not isinstance(content, dict) or (role == "tool" and "type" not in content):
            return self._values(content, _TEXT)
        kind = str(content.get("type"))
        if _MEDIA.search(kind):
            return dict.fromkeys(content, "") | {"type": kind}
        texts = {key: each for key, each in content.items() if key in _TEXT_KEYS}
        if kind in REASONING:
            return content | {key: self._thought(each) for key, each in texts.items()}
        return content | {key: self._content(each, role) for key, each in texts.items()}

    def _answer(self, text: str) -> str:
        """Templates cut an answer at tags such as </think>. What comes before the last of them is reasoning."""
        if "<" not in text and "[" not in text:
            return self._number(text, _TEXT)
        *reasoning, answer = _REASONING_TAG.split(text)
        reasoning[::2] = map(self._thought, reasoning[::2])
        return "".join(reasoning) + self._number(answer, _TEXT)

    def _thought(self, thought: Any) -> Any:
        if self._at == self._last:
            return self._values(thought, _THOUGHT)
        return "earlier" if isinstance(thought, str) and thought.strip() else thought

    def _call(self, call: Any) -> Any:
        function = function_of(call)
        if "name" not in function:
            return self._values(call, _CALL)
        made = {**function, "name": self._values(function["name"], _CALL)}
        for key in function.keys() & {"arguments", "parameters"}:
            arguments = parsed(function[key])
            if not isinstance(arguments, dict):
                made[key] = self._values(function[key], _CALL)
            elif arguments:
                numbered = self._values(arguments, _CALL, keys=True)
                self._structures.append(numbered)
                made[key] = numbered if arguments is function[key] else json.dumps(numbered, default=str)
        return made if function is call else {**call, "function": made}

    def _tool(self, tool: Any) -> Any:
        """Its name, description and parameters' names. Templates choose how much more of a schema they write."""
        if not (function := function_of(tool)):
            return tool
        keys = [key for key in (name_key(function), "description") if key and key in function]
        made = function | {key: self._values(function[key], _TOOL) for key in keys}
        schema = function.get("parameters")
        if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
            properties = {self._values(key, _TOOL): each for key, each in properties.items() if each is not None}
            made["parameters"] = {**schema, "properties": properties}
        return made if function is tool else {**tool, "function": made}

    def _values(self, value: Any, kind: str, keys: bool = False) -> Any:
        if isinstance(value, str):
            return self._number(value, kind)
        if isinstance(value, list):
            return [self._values(each, kind, keys) for each in value]
        if isinstance(value, dict):
            return {
                self._values(key, kind) if keys and each is not None else key: self._values(each, kind, keys)
                for key, each in value.items()
            }
        return int(self._number(str(value), kind)) if type(value) in (int, float) else value

    def _number(self, text: str, kind: str) -> str:
        if not (stripped := text.strip()):
            return text
        self.pieces.append(_Piece(stripped, kind, self._at))
        return str(_FIRST + len(self.pieces) - 1)


def _escaped(text: str) -> str:
    """A form in which a word is the same whether or not a template has escaped it for JSON."""
    return json.dumps(text)[1:-1].replace("\\", "").lower()


def _words_in(text: str) -> list[str]:
    return _escaped(" ".join(_WORD.findall(text))).split()


def _left_out(lost: list[_Piece], messages: list[Message]) -> Loss:
    text, kind, at = lost[0]
    what = kind if at is None else f"{kind} of message {at + 1} (role {messages[at]['role']!r})"
    return Loss(len(lost), f"the chat template leaves out {what}: {text!r:.60}. {_ADVICE[kind]}")


def _untrained(lost: list[_Piece]) -> Loss:
    text, kind, at = lost[0]
    assert at is not None
    return Loss(
        len(lost),
        f"the chat template writes {kind} of message {at + 1} outside the response, so it is not trained on: "
        f"{text!r:.60}. Pass a template= with {{% generation %}} tags around it, or give the message a 'weight' of 0",
    )
