"""A row's cells, checked and put into the form that chat templates take. A bad cell raises ValueError."""

from __future__ import annotations

import json
from typing import Any

Message = dict[str, Any]

_REASONING = ("reasoning_content", "thinking", "reasoning")
_CALL = "function_call"
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", _CALL], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
    "system": "system",
}
# These would change what apply_chat_template does, and are no variables for the template to read.
_OPTIONS = ("messages", "chat_template", "add_generation_prompt", "continue_final_message", "truncation", "padding")


def messages_of(column: str, value: Any, role: str | None = None) -> list[Message]:
    """A prompt or a response, which has a `role`, may be plain text."""
    if role is not None and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not value:
        raise ValueError(f"{column!r} must be {'text or ' if role else ''}a list of messages, not {value!r:.80}")
    messages: list[Message] = []
    try:
        messages.extend(map(_message, value))
    except ValueError as error:
        raise ValueError(f"message {len(messages) + 1} of {column!r} {error}: {value[len(messages)]!r:.80}") from None
    return messages


def tools_of(column: str | None, value: Any) -> list[dict[str, Any]] | None:
    tools = _parsed(value)
    if tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        return tools
    raise ValueError(f"{column!r} must be a list of tools' JSON schemas, or one as JSON text, not {value!r:.80}")


def variables_of(column: str | None, value: Any) -> dict[str, Any]:
    variables = _parsed(value)
    if variables is None:
        return {}
    if not isinstance(variables, dict):
        raise ValueError(
            f"{column!r} must be a dict of the template's variables, or one as JSON text, not {value!r:.80}. "
            "If the column holds something else, pass variables=None"
        )
    if name := next(filter(variables.get, _OPTIONS), None):
        raise ValueError(f"{column!r} sets {name!r}, which a row cannot choose. Remove it, or pass variables=None")
    return {name: each for name, each in variables.items() if name not in _OPTIONS}


def _message(value: Any) -> Message:
    # As in transformers, a message's own null keys are left out. Deeper nulls, as in a call's arguments, stay.
    message = {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str) or not ("content" in message or "tool_calls" in message):
        raise ValueError("needs a 'role' and a 'content', or a 'from' and a 'value'")
    for key in _REASONING:
        if key in message:  # templates read a model's reasoning under different names
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _from_sharegpt(turn: Message) -> Message:
    speaker = str(turn.pop("from")).replace("-", "_")
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(f"must be 'from' one of {', '.join(_SHAREGPT_ROLES)}")
    message: Message = {"role": _SHAREGPT_ROLES[speaker]}
    if speaker == _CALL:
        calls = _parsed(turn.pop("value", None))
        calls = calls if isinstance(calls, list) and calls else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise ValueError("needs a 'value' that is the JSON of one or more calls, each with a 'name'")
        message.update(content="", tool_calls=[{"type": "function", "function": call} for call in calls])
    elif "value" in turn:
        message["content"] = turn.pop("value")
    return message | turn


def _parsed(value: Any) -> Any:
    """JSON text as its value, and blank text as None. Anything else is left for the caller to check."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except ValueError:
        return value
