"""Every chat template that TRL ships, with transformers as the oracle."""

import itertools
import re
import warnings
from pathlib import Path

import huggingface_hub as hub
import pytest

import plait

pytestmark = [pytest.mark.network, pytest.mark.transformers, pytest.mark.slow]

# The models' own tokenizers are large or gated, so a small one is given their control tokens.
CONTROL = r"<\|[\w\u2581]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]|</s>|</assistant>"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "askT", "parameters": CITY}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(*cities):
    functions = [{"name": "weather", "arguments": {"city": city, "days": 3}} for city in cities]
    calls = [{"id": f"abcdefgh{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    results = [{"role": "tool", "name": "weather", "tool_call_id": each["id"], "content": "askR"} for each in calls]
    return [assistant("", tool_calls=calls), *results]


# The words that begin with "say" are the model's to learn, and those that begin with "ask" are not.
SYSTEM = {"role": "system", "content": "askS"}
CHATS = {
    "one turn": [user("askA"), assistant("sayA")],
    "several": [user("askA"), assistant("sayA"), user("askB"), assistant("sayB\n"), user("askC"), assistant("sayC")],
    "system": [SYSTEM, user("askA"), assistant("sayA"), user("askB"), assistant("sayB")],
    "reasoning": [user("askA"), assistant("sayA", thinking="sayX"), user("askB"), assistant("sayB", thinking="sayY")],
    "call": [user("askA"), call("sayA")[0]],
    "calls": [SYSTEM, user("askA"), *call("sayA"), assistant("sayB"), user("askB"), *call("sayC"), assistant("sayD")],
    "parallel": [user("askA"), *call("sayA", "sayB"), *call("sayC"), assistant("sayD")],
    "weights": [user("askA"), assistant("askW", weight=0), user("askB"), assistant("sayB", weight=1)],
    "weighted call": [user("askA"), {**call("askW")[0], "weight": 0}, call("")[1], assistant("sayB")],
}


def as_parts(chat):
    return [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in chat]


@pytest.fixture(scope="module")
def templates():
    import trl

    files = sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
    # transformers prints today's date, and plait a fixed one.
    return {file.stem: re.sub(r"strftime_now\([^)]*\)", "'2025-01-01'", file.read_text("utf-8")) for file in files}


@pytest.fixture(scope="module")
def tokenizer(templates):
    import transformers

    folder = Path(hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).parent
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(sorted(set(re.findall(CONTROL, "".join(templates.values())))), special_tokens=True)
    return tokenizer


def faults(tokenizer, template, chat, tools, variables):
    """What is wrong with plait's row. None if transformers cannot render the chat, and plait refuses it too."""
    row = {"messages": chat, "tools": tools, "chat_template_kwargs": variables}
    data = plait.from_rows([{"n": 0}]).map(lambda _: row).chat(tokenizer, template=template)
    try:
        ids = tokenizer.apply_chat_template(chat, tools, chat_template=template, **variables)["input_ids"]
    except Exception:
        with pytest.raises(plait.DataError, match="the chat template fails on it"):
            list(data)
        return None
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            [made] = data
        except plait.DataError as error:
            return [str(error)]
    runs = itertools.groupby(zip(ids, made["labels"], strict=False), lambda pair: pair[1] != -100)
    trained = [tokenizer.decode([label for _, label in run]) for labelled, run in runs if labelled]
    said = re.findall("say[A-Z]", tokenizer.decode(ids))
    stops = all(re.search(rf"(?:{CONTROL})\s*$", run) for run in trained)
    checks = {
        "ids": made["input_ids"] == ids,
        "words": re.findall("(?:say|ask)[A-Z]", "".join(trained)) == said,
        "stop": stops != any("stop" in str(each.message) for each in warned),
    }
    if not stops: print("NOSTOP", trained)
    return [f"{name}: {trained} IN {tokenizer.decode(ids)[-330:]!r}" for name, holds in checks.items() if not holds]
