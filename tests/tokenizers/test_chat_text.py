"""All of a chat's text reaches the model, and its answers are trained on. Otherwise the chat is refused."""

import json

import pytest
from support.chats import PLAIN, TAGGED, TOKENS, assistant, responses, tokenizer_in, user, write

import plait
from plait.cli import main


def writing(body="{{ m.content }}", head=""):
    turns = "{% for m in messages %}<{{ m.role }}>" + body + "<end>{% endfor %}"
    return head + turns + "{{ '<assistant>' if add_generation_prompt }}"


def calling(arguments, **more):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": arguments}}], **more)


def each_call(body):
    return writing("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}" + body + "{% endfor %}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tokenizer_in(tmp_path_factory.mktemp("tokenizer"), PLAIN)


HI = [user("Hi"), assistant("Yo")]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"first": {}}}}}]
RESULT = {"role": "tool", "content": "4"}
FORGETS = writing("{{ m.content.split('</think>')[-1] }}")
ONLY_STRINGS = writing("{{ m.content if m.content is string }}")
ONLY_PARTS = writing("{% for part in m.content %}{{ part.text }}{% endfor %}")
NO_TOOL_ROLE = PLAIN.replace("m in messages", "m in messages if m.role != 'tool'")
CALLS_UNTAGGED = TAGGED.replace("{{ m.tool_calls | tojson if m.tool_calls }}", "").replace(
    "{% generation %}", "{{ m.tool_calls | tojson if m.tool_calls }}{% generation %}"
)
PICTURE = [{"type": "image"}, *parts("Who?")]

# Most of what is lost here also occurs elsewhere in its chat.
LOST = {
    "system": (writing("{{ m.content if m.role != 'system' }}"), [{"role": "system", "content": "Hi"}, *HI], "text of"),
    "unknown role": (
        NO_TOOL_ROLE.replace("'tool'", "'critic'"),
        [*HI, {"role": "critic", "content": "Yo"}],
        "'critic'",
    ),
    "result": (NO_TOOL_ROLE, [user("2 + 2"), calling({}), RESULT, assistant("4")], "text of message 3 .*'4'"),
    "call": (writing(), [user("add"), calling({})], "tool call of message 2 .*'add'"),
    "older call": (writing(), [user("add"), assistant("", function_call={"name": "add"})], "tool call of message 2"),
    "arguments": (each_call(""), [user("a 2"), calling({"a": 2})], "tool call of message 2 .*'a'"),
    "values": (each_call("{{ c.function.arguments | list }}"), [user("2"), calling({"a": 2})], "tool call .*'2'"),
    "think": (FORGETS, [user("Hi"), assistant("<think>Yo</think>Yo")], "reasoning of message 2"),
    "reasoning": (PLAIN, [user("Hi"), assistant("Yo", reasoning_content="Yo")], "reasoning of message 2"),
    "thinking": (PLAIN, [user("Hi"), calling({}, thinking="Hm"), RESULT], "reasoning of message 2"),
    "beside a picture": (ONLY_STRINGS, [user(PICTURE), HI[1]], "text of message 1 .*Who"),
    "printed by Python": (writing(), [user(PICTURE), HI[1]], "text of message 1 .*Who"),
    "cut short": (writing("{{ m.content[:20] }}"), [user("one two three four five six"), HI[1]], "text of message 1"),
    "cut at a word": (writing("{{ m.content.split('###')[0] }}"), [HI[0], assistant("A ### B")], "text of message 2"),
    "untrained": (CALLS_UNTAGGED, [user("Hi"), calling({}), RESULT, assistant("add")], "call of message 2 outside"),
}


@pytest.mark.parametrize(("template", "chat", "lost"), LOST.values(), ids=LOST)
def test_what_is_lost_is_named_with_its_file_and_line(tmp_path, folder, template, chat, lost):
    data = plait.read(write(tmp_path, [{"messages": HI}, {"messages": chat}])).chat(folder, template=template)
    with pytest.raises(plait.DataError, match=f"chats.jsonl, line 2: the chat template .*{lost}.* Pass a template="):
        list(data)


@pytest.mark.parametrize(("head", "lost"), [("", "add"), ("{{ tools[0].function.name if tools }}", "first")])
def test_tools_that_the_template_leaves_out_are_refused(folder, head, lost):
    data = plait.from_rows([{"messages": [user("add first"), HI[1]], "tools": TOOLS}])
    with pytest.raises(plait.DataError, match=f"leaves out a tool: '{lost}'.* tools=None"):
        list(data.chat(folder, template=writing(head=head)))
    assert list(map(responses, data.chat(folder, template=writing(head=head), tools=None))) == [["Yo<end>"]]


AS_JSON = each_call("{{ c.function.arguments | tojson }}")
AS_IT_IS = each_call("{{ c.function.arguments }}")
EITHER = each_call("{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}")
BY_KEY = each_call("{% for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}")
LAST_ONLY = writing(
    "{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
)

# Each has the last message of its chat, and what is trained.
SERVED = {
    "parts, dropped": (ONLY_STRINGS, assistant(parts("A", "hoy")), "Ahoy"),
    "parts, printed": (writing(), assistant(parts("Ahoy")), "Ahoy"),
    "parts, as JSON": (
        writing("{{ m.content if m.content is string else m.content | tojson }}"),
        assistant(parts("A")),
        "A",
    ),
    "parts, failing": (writing("{{ '' + m.content }}"), assistant(parts("Ahoy")), "Ahoy"),
    "parts with values": (ONLY_STRINGS, assistant([{"type": "text", "text": None, "value": "Ahoy"}]), "Ahoy"),
    "parts, taken": (ONLY_PARTS.replace("text }}", "text }};"), assistant(parts("A", "hoy")), "A;hoy;"),
    "string": (ONLY_PARTS, assistant("Ahoy"), "Ahoy"),
    "number": (ONLY_STRINGS, assistant(42), "42"),
    "text to object": (AS_JSON, calling('{"a":2}'), 'add{"a": 2}'),
    "blank to object": (AS_JSON, calling(""), "add{}"),
    "text to keys": (BY_KEY, calling('{"a":2}'), "add a=2"),
    "object to text": (AS_IT_IS, calling({"a": "b"}), 'add{"a": "b"}'),
    "text as it is": (AS_IT_IS, calling('{"a":2}'), 'add{"a":2}'),
    "text, taken": (EITHER, calling('{"a":2}'), 'add{"a":2}'),
    "calls as text": (AS_JSON, assistant("", tool_calls=json.dumps(calling({})["tool_calls"])), "add{}"),
    "older call": (AS_JSON, assistant(None, function_call={"name": "add", "arguments": '{"a":2}'}), 'add{"a": 2}'),
    "trimmed": (writing("{{ m.content | trim }}"), assistant(" A\n"), "A"),
    "indented": (writing("{{ m.content | indent(1) }}"), assistant("A\nB"), "A\n B"),
    "escaped": (writing("{{ m.content | tojson(ensure_ascii=True) }}"), assistant('É\n"'), r'"\u00c9\n\""'),
    "a flag": (writing("{{ m.content | replace('/brief', '') }}"), assistant("A /brief B"), "A  B"),
}


@pytest.mark.parametrize(("template", "answer", "trained"), SERVED.values(), ids=SERVED)
def test_a_template_gets_the_form_that_it_needs_and_may_reshape_text(folder, template, answer, trained):
    [row] = plait.from_rows([{"messages": [user("Hi"), answer]}]).chat(folder, template=template)
    assert responses(row) == [trained + "<end>"]
    assert "Hi" in "".join(TOKENS[each] for each in row["input_ids"])


def test_earlier_reasoning_may_be_dropped_and_earlier_answers_left_untagged(folder):
    data = plait.from_rows([{"messages": [user("Hi"), assistant("<think>Hm</think>One", thinking="So"), *HI]}])
    assert list(map(responses, data.chat(folder, template=FORGETS))) == [["One<end>", "Yo<end>"]]
    assert list(map(responses, data.chat(folder, template=LAST_ONLY))) == [["Yo<end>"]]


def test_verify_lists_every_such_chat(tmp_path, folder, capsys):
    bad = {
        3: {"messages": [user("Hi"), assistant("Yo", thinking="Hm")]},
        4: {"messages": [user("Hi"), assistant("Yo", weight=0.5)]},
        40: {"messages": HI, "tools": ["hammer"]},
        70: {"messages": [user(PICTURE), HI[1]]},
    }
    write(tmp_path, [bad.get(line, {"messages": HI}) for line in range(1, 71)])
    recipe = {"global_batch_size": 2, "source": "chats.jsonl", "steps": [{"chat": {"tokenizer": str(folder)}}]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with pytest.raises(SystemExit, match="1"):
        main(["verify", str(tmp_path / "recipe.yaml")])
    listed = [line for line in capsys.readouterr().out.splitlines() if "chats.jsonl, line" in line]
    assert len(listed) == len(bad)
    assert all(f"line {number}:" in line for number, line in zip(bad, listed, strict=True))


def test_the_last_answer_keeps_its_reasoning_when_a_question_follows(folder):
    chat = [user("Hi"), assistant("<think>Hm</think>Yo"), user("Thanks")]
    with pytest.raises(plait.DataError, match="leaves out the reasoning of message 2"):
        plait.from_rows([{"messages": chat}]).chat(folder, template=FORGETS).head(1)


@pytest.mark.parametrize(
    "answer",
    [
        assistant(None, refusal="Yo"),
        assistant(parts("Yo")[0]),
        assistant("o", reasoning_content="", thinking="Y"),
    ],
)
def test_an_answer_is_found_wherever_an_api_puts_it(folder, answer):
    template = writing("{{ m.reasoning_content }}{{ m.content }}")
    rows = [plait.from_rows([{"messages": chat}]).chat(folder, template=template) for chat in ([HI[0], answer], HI)]
    assert rows[0].head(1)[0]["labels"] == rows[1].head(1)[0]["labels"]
