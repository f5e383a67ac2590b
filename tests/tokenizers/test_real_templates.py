"""Every chat template that TRL ships, with transformers as the oracle."""

import importlib.util
import itertools
import re
from pathlib import Path

import huggingface_hub as hub
import pytest
from support.chats import assistant, user

import plait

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


def faults(tokenizer, name, row, made, expected):
    runs, text = trained(tokenizer, made["labels"]), tokenizer.decode(expected["input_ids"])
    checks = {"ids": made["input_ids"] == expected["input_ids"]}
    if expected["labels"] and not any("weight" in message for message in row["messages"]):
        checks["mask"] = made["labels"] == expected["labels"]
    else:
        checks["words"] = re.findall("(?:say|ask)[A-Z]", "".join(runs)) == re.findall("say[A-Z]", text)
    if not expected["labels"]:
        ended = runs[:-1] if name.startswith("glm") else runs  # GLM writes nothing after the last response
        checks["stop"] = all(re.search(rf"(?:{CONTROL})\s*$", run) for run in ended)
    return [f"{name}, {check}: {runs} in {text[-300:]!r}" for check, holds in checks.items() if not holds]


@pytest.mark.filterwarnings("ignore:.*Other such chats")
def test_ids_are_transformers_and_labels_are_the_responses(tokenizer, templates):
    wrong = []
    for name, template in templates.items():
        # A template for images may take nothing but lists of parts.
        for form in list, as_parts:
            rows = [
                {"messages": form(chat), "tools": tools, "chat_template_kwargs": variables}
                for chat in CHATS.values()
                for tools, variables in [(None, {}), (TOOLS, {"enable_thinking": False})]
            ]
            cases = [(row, expected) for row in rows if (expected := by_transformers(tokenizer, template, row))]
            if any("sayA" in tokenizer.decode(expected["input_ids"]) for _, expected in cases[:1]):
                break
        assert cases, name
        for (row, expected), made in zip(cases, by_plait(tokenizer, template, [row for row, _ in cases]), strict=True):
            wrong += faults(tokenizer, name, row, made, expected)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma3", ["sayA<end_of_turn>", "sayB<end_of_turn>"]),
        ("glm4_7", ["sayA<|user|>", "sayB"]),
        ("gptoss", ["<|channel|>final<|message|>sayA<|end|>", "<|channel|>final<|message|>sayB<|return|>"]),
        ("llama3_1", ["sayA<|eot_id|>", "sayB<|eot_id|>"]),
        ("qwen2_5", ["sayA<|im_end|>", "sayB<|im_end|>"]),
        ("qwen3", ["sayA<|im_end|>", "<think>\n\n</think>\n\nsayB<|im_end|>"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*teach the model to stop")
def test_a_response_runs_from_the_generation_prompt_through_the_stop_token(tokenizer, templates, name, expected):
    [made] = by_plait(tokenizer, templates[name], [{"messages": CHATS["system"]}])
    assert trained(tokenizer, made["labels"]) == expected


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_calls_get_whole_labels_where_a_template_takes_no_text_in_their_place(tokenizer, templates, name):
    twice = [SYSTEM, user("askA"), *call("sayA"), *call("sayA"), assistant("sayB"), user("askB"), assistant("sayC")]
    chats = [{"messages": chat, "tools": TOOLS} for chat in (CHATS["call"], twice)]
    [alone], among = (trained(tokenizer, made["labels"]) for made in by_plait(tokenizer, templates[name], chats))
    assert alone.startswith("[TOOL_CALLS]") and alone.endswith("<|im_end|>")
    assert [run.strip() for run in among] == [alone, alone, "sayB<|im_end|>", "sayC<|im_end|>"]

    twins = [user("askA"), call("sayA")[0], *call("sayA"), assistant("sayB")]
    with pytest.raises(plait.DataError, match="does not print message 2; mark responses"):
        by_plait(tokenizer, templates[name], [{"messages": twins}])
