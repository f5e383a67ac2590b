"""Other ways to write the same chat. Templates differ in which they take, and few say so when given another."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

from plait.tokenizers.messages import Message, function_of, parsed, text_of
from plait.tokenizers.template import Template, Variables


def forms_of(messages: list[Message], variables: Variables, template: Template) -> Iterator[list[Message]]:
    """The forms to try in turn. A chat that the template takes as it is written stays so."""
    for form in _contents(messages, template):
        if not any("tool_calls" in message for message in form):
            yield form
            continue
        objects = _with_arguments(form, _as_object)
        if objects == form:
            yield form
            yield _with_arguments(form, _as_text)
            continue
        # A template that knows JSON text writes it as it writes the object. Any other would quote it a second time.
        written = template.attempt(objects, variables)
        knows_text = written == template.attempt(_with_arguments(objects, _as_text), variables)
        yield from (form, objects) if knows_text else (objects, _with_arguments(form, _as_text))


def _contents(messages: list[Message], template: Template) -> Iterator[list[Message]]:
    yield messages
    strings = [{**message, "content": _as_string(message.get("content", ""))} for message in messages]
    yield strings
    if any("tool_calls" in message for message in messages):  # some write calls only where the content is None
        yield [{**each, "content": each["content"] or None} if each.get("tool_calls") else each for each in strings]
    if not template.takes_strings or any(isinstance(message["content"], list) for message in strings):
        yield [{**message, "content": _as_parts(message.get("content", ""), template)} for message in messages]


def _as_string(content: Any) -> Any:
    if isinstance(content, list) and None not in (texts := list(map(text_of, content))):
        return "".join(filter(None, texts))
    return str(content) if type(content) in (int, float) else content


def _as_parts(content: Any, template: Template) -> Any:
    if isinstance(content, str) and not template.takes_strings:
        content = [content]
    if not isinstance(content, list):
        return content
    return [part if (text := text_of(part)) is None else {"type": "text", "text": text} for part in content]


def _with_arguments(messages: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    def converted(call: Any) -> Any:
        function = function_of(call)
        if "arguments" not in function:
            return call
        changed = {**function, "arguments": convert(function["arguments"])}
        return changed if function is call else {**call, "function": changed}

    return [
        {**message, "tool_calls": list(map(converted, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _as_object(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    value = parsed(arguments)
    return {} if value is None else value if isinstance(value, dict) else arguments


def _as_text(arguments: Any) -> Any:
    return json.dumps(arguments, ensure_ascii=False, default=str) if isinstance(arguments, dict) else arguments
