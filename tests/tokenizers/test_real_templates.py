"""Every chat template that TRL ships, with transformers as the oracle."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import huggingface_hub as hub
import pytest
from support.chats import assistant, user

import plait
from plait.errors import RowError
from plait.tokenizers.chat import Chat

pytestmark = [pytest.mark.network, pytest.mark.transformers, pytest.mark.slow]

# The models' own tokenizers are large or gated, so a small one is given their control tokens.
CONTROL = r"<\|[\w\u2581]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]|</s>|</assistant>"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "askT", "parameters": CITY}}]


def call(*cities):
    functions = [{"name": "weather", "arguments": {"city": city, "days": 3}} for city in cities]
    calls = [{"id": f"abcdefgh{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    results = [{"role": "tool", "name": "weather", "tool_call_id": each["id"], "content": "askR"} for each in calls]
    return [assistant("", tool_calls=calls), *results]


# The words that begin with "say" are the model's to learn, and those that begin with "ask" are not.
# Only sayX, which is an earlier turn's reasoning, may be left out.
AWKWARD = ' "quoted" it\'s <b>&amp; é 中文 😀 \\n {a: [1]}\n\n\tmore \r\n'
THINK = "<think>\nsay%s\n</think>\n\nsay%s"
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
    "awkward": [user(f" askA{AWKWARD}"), assistant(f"\nsayA{AWKWARD}"), user("4"), assistant("sayB 4")],
    "awkward call": [user("askA"), call(f"sayA{AWKWARD}")[0], {**call("")[1], "content": f"askR{AWKWARD}"}],
    "flags": [{"role": "system", "content": "askS /no_think askU"}, user("askA /think"), assistant("sayA")],
    "think": [user("askA"), assistant(THINK % ("X", "A")), user("askB"), assistant(THINK % ("Y", "B"))],
    "thought before": [user("askA"), assistant(THINK % ("X", "A")), user("askB"), assistant("sayB")],
    "text and call": [user("askA"), {**call("sayA")[0], "content": "sayT"}],
}


def as_parts(chat):
    return [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in chat]


@pytest.fixture(scope="module")
def templates():
    files = sorted(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    assert len(files) > 50
    # transformers prints today's date, and plait a fixed one.
    return {file.stem: re.sub(r"strftime_now\([^)]*\)", "'2025-01-01'", file.read_text("utf-8")) for file in files}


@pytest.fixture(scope="module")
def tokenizer(templates, tmp_path_factory):
    """Its `name_or_path` is a folder, which plait opens faster than the object."""
    import transformers

    file = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    made = transformers.PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<|endoftext|>", eos_token="<|im_end|>")
    made.add_tokens(sorted(set(re.findall(CONTROL, "".join(templates.values())))), special_tokens=True)
    made.name_or_path = str(tmp_path_factory.mktemp("tokenizer"))
    made.save_pretrained(made.name_or_path)
    return made


def by_transformers(tokenizer, template, row):
    """The ids, with labels if the template has tags. None if the template refuses the chat."""
    options = {"return_assistant_tokens_mask": "endgeneration" in template, **row["chat_template_kwargs"]}
    try:
        made = tokenizer.apply_chat_template(row["messages"], row["tools"], chat_template=template, **options)
    except Exception:
        return None
    pairs = zip(made["input_ids"], made.get("assistant_masks", ()), strict=False)
    return {"input_ids": made["input_ids"], "labels": [token if kept else -100 for token, kept in pairs]}


def by_plait(tokenizer, template, rows):
    numbers = plait.from_rows({"n": list(range(len(rows)))})
    return list(numbers.map(lambda row: rows[row["n"]]).chat(tokenizer.name_or_path, template=template))


def trained(tokenizer, labels):
    """The text of each run of labels."""
    return [tokenizer.decode(list(run)) for kept, run in itertools.groupby(labels, lambda label: label != -100) if kept]


def words(text):
    return set(re.findall("(?:say|ask)[A-WYZ]", text))


def encoded(chat, row):
    """None if the chat is refused."""
    try:
        made = chat.encode({name: [value] for name, value in row.items()})
    except RowError:
        return None
    return {"input_ids": made.ids[0].as_py(), "labels": made.labels[0].as_py()}


def faults(tokenizer, name, row, made, expected):
    """A chat is sound if transformers writes all its words. Any other must be refused, or else be served whole."""
    needed = words(json.dumps(row))
    sound = expected and needed <= words(tokenizer.decode(expected["input_ids"]))
    if made is None:
        return [f"{name} refuses {row}"] if sound else []
    runs, text = trained(tokenizer, made["labels"]), tokenizer.decode(made["input_ids"])
    checks = {"whole": needed <= words(text)}
    if sound:
        added = made["input_ids"][len(expected["input_ids"]) :]  # GLM writes no stop token after the last response
        checks["ids"] = made["input_ids"] == expected["input_ids"] + added[: name.startswith("glm")]
    if sound and expected["labels"] and not any("weight" in message for message in row["messages"]):
        checks["mask"] = made["labels"] == expected["labels"]
    elif not name.endswith("training"):
        checks["words"] = re.findall("(?:say|ask)[A-Z]", "".join(runs)) == re.findall("say[A-Z]", text)
        checks["stop"] = all(re.search(rf"(?:{CONTROL})\s*$", run) for run in runs)
    return [f"{name}, {check}: {runs} in {text[-300:]!r}" for check, holds in checks.items() if not holds]


def with_text_arguments(chat):
    chat = json.loads(json.dumps(chat))
    for each in itertools.chain(*(message.get("tool_calls", ()) for message in chat)):
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return chat


def test_sound_chats_get_transformers_ids_and_no_chat_loses_text(tokenizer, templates):
    rows = [{"messages": chat, "tools": None, "chat_template_kwargs": {}} for chat in CHATS.values()]
    with_tools = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    rows += [{"messages": CHATS[each], **with_tools} for each in ("one turn", "reasoning", "calls", "weighted call")]
    wrong = []
    for name, template in templates.items():
        chat = Chat(tokenizer.name_or_path, template=template)
        made = dict(zip([*CHATS, 1, 2, 3, 4], (encoded(chat, row) for row in rows), strict=True))
        assert made["several"], name
        for row, each in zip(rows, made.values(), strict=True):
            wrong += faults(tokenizer, name, row, each, by_transformers(tokenizer, template, row))
        for key, form in ("several", as_parts), ("call", with_text_arguments):
            if encoded(chat, {"messages": form(CHATS[key])}) != made[key]:
                wrong.append(f"{name} writes another chat {form.__name__}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma3", ["sayA<end_of_turn>", "sayB<end_of_turn>"]),
        ("glm4_7", ["sayA<|user|>", "sayB<|user|>"]),
        ("gptoss", ["<|channel|>final<|message|>sayA<|end|>", "<|channel|>final<|message|>sayB<|return|>"]),
        ("llama3_1", ["sayA<|eot_id|>", "sayB<|eot_id|>"]),
        ("qwen2_5", ["sayA<|im_end|>", "sayB<|im_end|>"]),
        ("qwen3", ["sayA<|im_end|>", "<think>\n\n</think>\n\nsayB<|im_end|>"]),
    ],
)
def test_a_response_runs_from_the_generation_prompt_through_the_stop_token(tokenizer, templates, name, expected):
    [made] = by_plait(tokenizer, templates[name], [{"messages": CHATS["system"]}])
    assert trained(tokenizer, made["labels"]) == expected


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_calls_get_whole_labels_where_a_template_takes_no_text_in_their_place(tokenizer, templates, name):
    twice = [user("askA"), *call("sayA"), *call("sayA"), assistant("sayB"), user("askB"), assistant("sayC")]
    chats = [{"messages": chat, "tools": TOOLS} for chat in (CHATS["call"], twice)]
    [alone], among = (trained(tokenizer, made["labels"]) for made in by_plait(tokenizer, templates[name], chats))
    assert alone.startswith("[TOOL_CALLS]") and alone.endswith("<|im_end|>")
    assert [run.strip() for run in among] == [alone, alone, "sayB<|im_end|>", "sayC<|im_end|>"]

    twins = [user("askA"), call("sayA")[0], *call("sayA"), assistant("sayB")]
    with pytest.raises(plait.DataError, match="does not print message 2; mark responses"):
        by_plait(tokenizer, templates[name], [{"messages": twins}])
