"""What a row gives `chat` beside plain messages: tools, variables, weights and ShareGPT's layout."""

import json
import shutil
from pathlib import Path

import pytest
from checker import check
from support.chats import PLAIN, TAGGED, assistant, by_transformers, responses, tokenizer_in, user, write

import plait

pytestmark = pytest.mark.filterwarnings("error:.*Other such chats")

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds two numbers"}}]
CHAT = [user("Hi"), assistant("One"), user("More"), assistant("Two")]
SAMPLE = Path(__file__).parents[1] / "samples" / "chat-v1"


@pytest.fixture
def folder(tmp_path):
    return tokenizer_in(tmp_path / "tokenizer", PLAIN)


def ids(data):
    return [row["input_ids"] for row in data]


@pytest.mark.transformers
@pytest.mark.slow
@pytest.mark.parametrize("stored", [lambda value: value, json.dumps], ids=["objects", "JSON text"])
def test_each_rows_tools_and_variables_reach_the_template(tmp_path, folder, stored):
    extras = [(TOOLS, None), (None, {"mood": "calm"}), (None, None), ([], {"mood": "wry"}), (TOOLS, {"mood": "calm"})]
    expected = [by_transformers(folder, CHAT, tools=tools, **variables or {}) for tools, variables in extras]
    assert len(set(map(tuple, expected))) == len(extras)
    rows = [{"messages": CHAT, "tools": stored(tools), "chat_template_kwargs": stored(each)} for tools, each in extras]
    data = plait.read(write(tmp_path, rows))
    assert ids(data.chat(folder)) == expected
    assert ids(data.chat(folder, tools=None, variables=None)) == [expected[2]] * len(rows)
    renamed = data.rename_columns({"tools": "t", "chat_template_kwargs": "v"})
    assert ids(renamed.chat(folder, tools="t", variables="v")) == expected


def test_a_recipe_names_the_columns(tmp_path, folder):
    write(tmp_path, [{"messages": CHAT, "t": TOOLS, "v": {"mood": "calm"}}])
    recipe = (
        "global_batch_size: 1\nsource: chats.jsonl\nsteps: [{chat: {tokenizer: tokenizer, tools: %s, variables: v}}]"
    )
    for tools, written in ("t", json.dumps(TOOLS)), ("null", ""):
        (tmp_path / "recipe.yaml").write_text(recipe % tools)
        [batch] = plait.load(tmp_path / "recipe.yaml", format="python")
        [row] = plait.from_rows([{"messages": CHAT}]).chat(
            folder, template=f"{{% raw %}}{written}{{% endraw %}}calm" + PLAIN
        )
        assert batch["input_ids"] == [row["input_ids"]]


@pytest.mark.transformers
@pytest.mark.slow
@pytest.mark.parametrize("kept", ["in files", "in the config"])
def test_a_row_with_tools_gets_the_tokenizers_template_for_tools(tmp_path, folder, kept):
    def set_template(text):
        if kept == "in files":
            (folder / "additional_chat_templates").mkdir(exist_ok=True)
            (folder / "additional_chat_templates" / "tool_use.jinja").write_text(text)
        else:
            named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": text}]
            tokenizer_in(folder, None, chat_template=named)

    set_template("Use:" + PLAIN)
    data = plait.read(write(tmp_path, [{"messages": CHAT, "tools": TOOLS}, {"messages": CHAT}]))
    assert ids(data.chat(folder)) == [by_transformers(folder, CHAT, tools=each) for each in (TOOLS, None)]
    state = plait.Loader(data.chat(folder), 1).state_dict()
    set_template("Call:" + PLAIN)
    with pytest.raises(plait.StateError):
        plait.Loader(data.chat(folder), 1).load_state_dict(state)


@pytest.mark.transformers
@pytest.mark.slow
def test_sharegpt_is_the_same_chat_as_its_messages(tmp_path, folder):
    call = {"name": "add", "arguments": {"a": 1, "b": 2.5}}
    turns = {
        "system": "Be brief",
        "human": "Sum",
        "function_call": json.dumps(call),
        "observation": "3.5",
        "gpt": "Done",
    }
    calling = assistant("", tool_calls=[{"type": "function", "function": call}])
    system, result = {"role": "system", "content": "Be brief"}, {"role": "tool", "content": "3.5"}
    expected = by_transformers(folder, [system, user("Sum"), calling, result, assistant("Done")], tools=TOOLS)
    for column in "conversations", "messages":
        row = {column: [{"from": key, "value": value} for key, value in turns.items()], "tools": json.dumps(TOOLS)}
        [made] = plait.read(write(tmp_path / column, [row])).chat(folder)
        assert made["input_ids"] == expected
        assert responses(made) == [json.dumps(calling["tool_calls"]) + "<end>", "Done<end>"]


def test_one_file_may_hold_both_layouts(tmp_path, folder):
    turns = [
        {"from": "human", "value": "Hi"},
        {"from": "gpt", "value": "Bad", "weight": 0},
        {"from": "gpt", "value": "Yo"},
    ]
    rows = plait.read(write(tmp_path, [{"conversations": turns}, {"messages": CHAT}])).chat(folder)
    assert [responses(row) for row in rows] == [["Yo<end>"], ["One<end>", "Two<end>"]]


IN_TWO_PARTS = TAGGED.replace("<end>{% endgeneration %}", "{% endgeneration %}{% generation %}<end>{% endgeneration %}")


@pytest.mark.parametrize("template", [PLAIN, TAGGED, IN_TWO_PARTS], ids=["plain", "tagged", "in two parts"])
def test_a_turn_of_weight_0_is_context_with_no_labels(tmp_path, folder, template):
    weights = [(None, None), (0, 1), (1, 0), (0, None)]
    chats = [[user("Hi"), assistant("One", weight=a), user("More"), assistant("Two", weight=b)] for a, b in weights]
    rows = list(plait.read(write(tmp_path, [{"messages": chat} for chat in chats])).chat(folder, template=template))
    expected = [["One<end>", "Two<end>"], ["Two<end>"], ["One<end>"], ["Two<end>"]]
    assert [responses(row) for row in rows] == expected
    assert ids(rows) == ids(rows[:1]) * 4
    [row] = plait.from_rows([{"q": CHAT[:3], "a": CHAT[3:]}]).chat(folder, prompt="q", response="a", template=template)
    assert responses(row) == ["Two<end>"]


@pytest.mark.parametrize("then", ["nothing", "filter", "pack"])
def test_chats_that_are_cut_to_no_labels_are_counted_and_one_is_named(tmp_path, folder, then):
    chats = [[user("x" * (90 if n in (41, 42, 99) else 1)), assistant("y")] for n in range(100)]
    data = plait.read(write(tmp_path, [{"messages": chat} for chat in chats])).chat(folder, max_length=50)
    data = data.select_columns(["input_ids", "labels"])
    data = data.filter(bool) if then == "filter" else data
    data = data.pack(32, method="concat", pad_id=0) if then == "pack" else data
    loader = plait.Loader(data, 1)
    line = "(42|43|100)" if then == "pack" else "42"  # a pack's source is measured on several threads
    with pytest.warns(UserWarning, match=rf"chats.jsonl, line {line}: max_length cuts off all its labels") as warned:
        list(loader)
    if then != "pack":  # there, measuring and serving may each name one
        assert len({str(each.message) for each in warned}) == 1  # which Python shows once
    assert loader.stats()["unlabeled_chats"] == 3


OPEN_ENDED = PLAIN.replace("<end>", "")
END_UNTAGGED = TAGGED.replace("<end>{% endgeneration %}", "{% endgeneration %}<end>")


@pytest.mark.parametrize(
    ("template", "chat", "expected"),
    [
        (OPEN_ENDED, CHAT, ["One<user>", "Two<user>"]),
        (OPEN_ENDED, [*CHAT, user("")], ["One<user>", "Two<user>"]),
        (OPEN_ENDED, [user("Hi"), assistant("One<stop>")], ["One<stop>"]),
        (OPEN_ENDED, [user("Hi"), assistant("", tool_calls=[{"name": "add"}])], ['[{"name": "add"}]<tool>']),
        (END_UNTAGGED, CHAT, ["One<end>", "Two<end>"]),
    ],
)
def test_a_response_without_a_stop_token_takes_the_one_that_follows(folder, template, chat, expected):
    [made] = plait.from_rows([{"messages": chat}]).chat(folder, template=template)
    assert responses(made) == expected
    assert made["labels"][-1] == made["input_ids"][-1]


@pytest.mark.parametrize("system", ["Be brief", [{"type": "text", "text": "Be brief"}]], ids=["text", "parts"])
def test_a_system_column_is_the_system_prompt(tmp_path, folder, system):
    first = {"role": "system", "content": "Be brief"}
    wanted, without = (
        ids(plait.from_rows([{"messages": each}]).chat(folder)) for each in ([first, *CHAT[:2]], CHAT[:2])
    )
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "One"}]
    rows = [{"conversations": turns}, {"messages": CHAT[:2]}, {"messages": [first, *CHAT[:2]]}]
    rows = [row | {"system": system} for row in rows] + [
        {"conversations": turns, "system": each} for each in (system[:0], None)
    ]
    data = plait.read(write(tmp_path, rows))
    assert ids(data.chat(folder)) == ids(data.chat(folder).index()) == wanted * 3 + without * 2
    assert ids(data.rename_columns({"system": "other"}).chat(folder))[:2] == without * 2
    pairs = plait.from_rows([{"q": "Hi", "a": "One", "system": system}]).chat(folder, prompt="q", response="a")
    assert ids(pairs) == wanted
    assert list(map(responses, pairs)) == [["One<end>"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"from": "narrator", "value": "Hi"}]}, "message 1 of 'messages' must be 'from' one of human"),
        ({"messages": [user("Hi"), {"from": "gpt"}]}, "message 2 of 'messages' needs .* a 'value'"),
        ({"messages": [{"from": "function_call", "value": "add(1)"}]}, "JSON of one or more calls"),
        ({"messages": [user("Hi"), None]}, "message 2 of 'messages' needs"),
        ({"messages": [user("Hi"), assistant("One", weight=0.5)]}, "message 2 of 'messages' has the 'weight' 0.5"),
        ({"messages": [user("Hi"), assistant("One", weight=0)]}, "nothing to train on"),
        ({"messages": [user("Hi"), assistant("", tool_calls="add(1)")]}, "'tool_calls' that are a list"),
        ({"messages": [{"role": "system", "content": "A"}, *CHAT], "system": "B"}, "two different system prompts"),
        ({"t": "hammer"}, "'t' must be a list of tools' JSON schemas"),
        ({"chat_template_kwargs": "[1]"}, "must be a dict of the template's variables"),
        ({"chat_template_kwargs": '{"add_generation_prompt": true}'}, "sets 'add_generation_prompt'"),
        ({"chat_template_kwargs": '{"mood": "refuse"}'}, "TemplateError: Not so"),
    ],
)
def test_the_first_bad_row_is_named_by_file_and_line(tmp_path, folder, row, message):
    rows = [{"messages": CHAT, "t": None} | (row if line in (70, 71, 100) else {}) for line in range(1, 129)]
    template = "{% if mood == 'refuse' %}{{ raise_exception('Not so') }}{% endif %}" + PLAIN
    with pytest.raises(plait.DataError, match=f"chats.jsonl, line 70.*{message}"):
        list(plait.Loader(plait.read(write(tmp_path, rows)).chat(folder, template=template, tools="t"), 128))


@pytest.mark.parametrize("tools", [["hammer"], '[{"name": ', [{"weight": 3}], 2])
def test_a_tools_column_that_holds_no_schemas_is_refused(tmp_path, folder, tools):
    data = plait.read(write(tmp_path, [{"messages": CHAT}, {"messages": CHAT, "tools": tools}]))
    with pytest.raises(plait.DataError, match=r"line 2: 'tools' must be .* pass tools=None"):
        list(data.chat(folder))
    assert ids(data.chat(folder, tools=None)) == ids(plait.from_rows([{"messages": CHAT}] * 2).chat(folder))


@pytest.mark.parametrize("option", ["tools", "variables"])
def test_a_column_that_is_named_must_exist(folder, option):
    data = plait.from_rows([{"messages": CHAT}])
    with pytest.raises(plait.ConfigError, match="'absent'"):
        data.chat(folder, **{option: "absent"})
    with pytest.raises(plait.ConfigError, match=f"{option} must be a column's name"):
        data.chat(folder, **{option: TOOLS})


@pytest.mark.slow
def test_such_chats_are_the_same_on_any_world_size_and_after_any_resume(tmp_path, folder):
    chats = [[user(str(n)), assistant("a", weight=n % 2), user("b"), assistant("c")] for n in range(72)]
    rows = [{"messages": chat, "tools": TOOLS[: n % 3]} for n, chat in enumerate(chats)]
    check(plait.read(write(tmp_path, rows)).shuffle().chat(folder).select_columns(["input_ids", "labels"]), 24)


def test_a_state_and_a_cache_of_the_first_release_go_on_with_the_same_batches(tmp_path, folder):
    sample = Path(shutil.copytree(SAMPLE, tmp_path / "sample"))
    saved = json.loads((sample / "state.json").read_text())
    data = plait.read(sample / "chats.jsonl").chat(folder, max_length=60).select_columns(["input_ids", "labels"])
    loader = plait.Loader(data.shuffle().pack(16, columns=["input_ids", "labels"]), 2, format="python")
    loader.load_state_dict(saved["state"])
    assert list(loader) == saved["batches"]
    shards = {path: path.stat().st_mtime_ns for path in (sample / "cache").glob("*.arrow")}
    assert list(data.cache(sample / "cache")) == list(data)
    assert shards and all(path.stat().st_mtime_ns == time for path, time in shards.items())
