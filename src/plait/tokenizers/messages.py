"""A row's cells, checked and put into the form that chat templates take. A bad cell raises ValueError."""

from __future__ import annotations

import json
from typing import Any

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")
_CALL = "function_call"
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", _CALL], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
    "system": "system",
}
# These would change what apply_chat_template does, and are no variables for the template to read.
_OPTIONS = (
    *("messages", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("truncation", "padding", "sanitize_control_tokens"),
)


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


def with_system(system: Any, messages: list[Message]) -> list[Message]:
    """Puts the prompt from a row's "system" column before its messages."""
    if not isinstance(system, str | list) or not system:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if _whole_text(system) != _whole_text(messages[0].get("content")):
        raise ValueError(
            "its 'system' column and its first message are two different system prompts. "
            "Remove one of them, or give the column another name with rename_columns"
        )
    return messages


def tools_of(column: str | None, value: Any) -> list[dict[str, Any]] | None:
    tools = parsed(value)
    if isinstance(tools, list):
        tools = list(map(parsed, tools))
    if tools is None or (isinstance(tools, list) and all(name_key(function_of(tool)) for tool in tools)):
        return tools
    raise ValueError(
        f"{column!r} must be a list of tools' JSON schemas, each with a name, or such a list as JSON text, "
        f"not {value!r:.80}. If the column holds something else, pass tools=None"
    )


def variables_of(column: str | None, value: Any) -> dict[str, Any]:
    variables = parsed(value)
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


def text_of(part: Any) -> str | None:
    """The text of one part of a message's content, or None if it is something else, such as a picture."""
    if isinstance(part, dict) and part.get("type") in (None, "text", "input_text", "output_text"):
        part = part.get("value") if part.get("text") is None and part.get("type") else part.get("text")
    return part if isinstance(part, str) else None


def function_of(entry: Any) -> dict[str, Any]:
    """The part of a call or a tool that has its name, which OpenAI's layout keeps under "function"."""
    if not isinstance(entry, dict):
        return {}
    function = entry.get("function")
    return function if isinstance(function, dict) else entry


def name_key(function: dict[str, Any]) -> str | None:
    """A built-in tool is named by its type, and a bare JSON schema by its title."""
    return next((key for key in ("name", "title", "type") if isinstance(function.get(key), str)), None)


def _whole_text(content: Any) -> str:
    return "".join(text_of(part) or "" for part in (content if isinstance(content, list) else [content])).strip()


def _message(value: Any) -> Message:
    # As in transformers, a message's own null keys are left out. Deeper nulls, as in a call's arguments, stay.
    message = {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if message.get(_CALL) and not message.get("tool_calls"):  # OpenAI's older layout
        message["tool_calls"] = [{"type": "function", "function": parsed(message[_CALL])}]
    if "tool_calls" in message:
        message["tool_calls"] = parsed(message["tool_calls"]) or []
        if not isinstance(message["tool_calls"], list):
            raise ValueError("needs 'tool_calls' that are a list, or one as JSON text")
    if isinstance(refusal := message.get("refusal"), str) and refusal and not message.get("content"):  # OpenAI's
        message["content"] = message.pop("refusal")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"has the 'weight' {message['weight']!r:.20}. Make it 1 to train on the message, or 0 not to")
    if not isinstance(message.get("role"), str) or not ("content" in message or "tool_calls" in message):
        raise ValueError("needs a 'role' and a 'content', or a 'from' and a 'value'")
    if isinstance(content := message.get("content"), dict) and content.get("type") and text_of(content) is not None:
        message["content"] = [content]
    if keys := [key for key in REASONING if key in message]:  # templates read reasoning under different names
        thought = next(filter(None, map(message.get, keys)), message[keys[0]])
        return message | dict.fromkeys(["thinking", "reasoning_content"], thought)
    return message


def _from_sharegpt(turn: Message) -> Message:
    speaker = str(turn.pop("from")).replace("-", "_")
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(f"must be 'from' one of {', '.join(_SHAREGPT_ROLES)}")
    message: Message = {"role": _SHAREGPT_ROLES[speaker]}
    if speaker == _CALL:
        calls = parsed(turn.pop("value", None))
        calls = calls if isinstance(calls, list) and calls else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise ValueError("needs a 'value' that is the JSON of one or more calls, each with a 'name'")
        message.update(content="", tool_calls=[{"type": "function", "function": call} for call in calls])
    elif "value" in turn:
        message["content"] = turn.pop("value")
    return message | turn


def parsed(value: Any) -> Any:
    """JSON text as its value, and blank text as None. Anything else is left for the caller to check."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except ValueError:
        return value
