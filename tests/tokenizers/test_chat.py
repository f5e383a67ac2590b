import json
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import huggingface_hub as hub
import pytest
import tiktoken
from checker import check
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.tokenizers.chat import Chat

pytestmark = pytest.mark.network

SMOL, GPT2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}" + PROMPT
)
PLAIN = TAGGED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
# Like reasoning models' templates, it keeps the thoughts of the last turn only.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}" + PROMPT
)
# The system prompt moves to the last question, and nothing announces a response.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
NO_END_TOKEN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if 'tool_calls' in m %}"
    "{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}" + PROMPT
)


def talk(*contents, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


CHAT = talk("Hi", "Hello there.", "2 + 2?", "Four 😀")


def tiny_tiktoken():
    ranks = {bytes([byte]): byte for byte in range(256)}
    return tiktoken.Encoding("tiny", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 300})


def encode(*chats, tokenizer=SMOL, **options):
    rows = plait.from_rows({"messages": list(chats)}).chat(tokenizer, **options)
    return [(list(row["input_ids"]), list(row["labels"])) for row in rows]


def responses(chat, tokenizer=SMOL, **options):
    """The text of each run of tokens that has labels."""
    [(ids, labels)] = encode(chat, tokenizer=tokenizer, **options)
    runs = [[]]
    for token, label in zip(ids, labels, strict=True):
        assert label in (token, -100)
        runs.append([]) if label == -100 else runs[-1].append(token)
    return [Chat(tokenizer, **options).decode(run) for run in runs if run]


@pytest.fixture(scope="module")
def reference():
    """Gives transformers' tokenizer for a name."""
    import transformers

    return lambda name: transformers.AutoTokenizer.from_pretrained(
        hub.hf_hub_download(name, "tokenizer.json").removesuffix("tokenizer.json")
    )


@pytest.mark.parametrize("template", [None, PLAIN, TAGGED])
def test_labels_are_the_responses_and_their_end_tokens(template):
    # This tokenizer pads with <|im_end|>, which must keep its label all the same.
    assert responses(CHAT, template=template) == ["Hello there.<|im_end|>", "Four 😀<|im_end|>"]


def test_ids_labels_and_fingerprint_are_the_same_on_every_version():
    [(ids, labels)] = encode(talk("Hi", "Hello", system="Be kind"))
    assert ids == [
        1,
        9690,
        198,
        6077,
        1942,
        2,
        198,
        1,
        4093,
        198,
        26843,
        2,
        198,
        1,
        520,
        9531,
        198,
        19556,
        2,
        198,
    ]
    assert labels == [-100] * (len(ids) - 3) + [ids[-3], 2, -100]
    assert Chat(SMOL).fingerprint == "cd338cdd38f4bf5b"


@pytest.mark.parametrize("template", [None, PLAIN, TAGGED, FORGETFUL, MOVING, NO_END_TOKEN, TOOLS])
@pytest.mark.transformers
@pytest.mark.slow
def test_ids_are_those_of_apply_chat_template(reference, template):
    tokenizer = reference(SMOL)
    chats = [CHAT, talk("é\n", "\n\n1. a\n2. b ", "<|im_end|>", "<think>x</think>y", system="Be brief.")]
    expected = [tokenizer.apply_chat_template(chat, chat_template=template)["input_ids"] for chat in chats]
    assert [ids for ids, _ in encode(*chats, tokenizer=tokenizer, template=template)] == expected
    assert encode(CHAT, template=template)[0][0] == expected[0]


@pytest.mark.parametrize("name", [SMOL, GPT2])
@pytest.mark.transformers
@pytest.mark.slow
def test_labels_are_transformers_assistant_mask_with_or_without_tags(reference, name):
    tokenizer = reference(name)
    if name == GPT2:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tagged, plain = Chat(tokenizer, template=TAGGED), Chat(tokenizer, template=PLAIN)
    words = st.sampled_from(["\n", " ", "a", "Hi", ".", "12", "é", "😀", "assistant", "<|im_end|>", "'s"])

    @settings(max_examples=150)
    @given(st.lists(st.lists(words, max_size=5).map("".join), min_size=2, max_size=6))
    def holds(contents):
        chat = talk(*contents)
        made = tokenizer.apply_chat_template(chat, chat_template=TAGGED, return_assistant_tokens_mask=True)
        pairs = zip(made["input_ids"], made["assistant_masks"], strict=True)
        expected = [token if kept else -100 for token, kept in pairs]
        for each in (tagged, plain):
            assert each.encode({"messages": [chat]})[1].to_pylist() == [expected]

    holds()


def test_responses_are_found_when_the_template_rewrites_earlier_turns():
    chat = talk("a", "<think>hm</think>One", "b", "<think>so</think>Two")
    assert responses(chat, template=FORGETFUL) == ["One<|im_end|>", "<think>so</think>Two<|im_end|>"]
    chat = talk("One", "One ", "b", "Two", system="Be brief.")
    assert responses(chat, template=MOVING) == [" One<|im_end|>", " Two<|im_end|>"]


def test_a_blank_line_lies_wholly_on_its_own_side_of_a_responses_edge():
    # GPT-2 has one token for a blank line at the end of a text, and two for one before a word.
    template = "{% for m in messages %}{{ m.role }}:\n\n{{ m.content }}\n\n{% endfor %}"
    template += "{{ 'assistant:\n\n' if add_generation_prompt }}"
    assert responses(CHAT, GPT2, template=template) == ["Hello there.\n\n", "Four 😀\n\n"]


def test_a_template_works_with_any_kind_of_tokenizer():
    chat = talk("Hi", "One", "Well", "Two", system="Be brief.")
    assert responses(chat, GPT2, template=MOVING) == [" One<|endoftext|>", " Two<|endoftext|>"]
    assert responses(chat, T5, template=MOVING) == ["One</s>", "Two</s>"]
    assert responses(chat, "bytes", template=NO_END_TOKEN) == ["One\n", "Two\n"]
    assert encode(chat, tokenizer=tiny_tiktoken(), template=MOVING)[0][1][-5:] == [-100, *b"Two", 300]


def test_tool_calls_are_responses_and_hold_only_their_own_keys():
    calls = [[{"name": "find", "arguments": {"city": "Zoë"}}], [{"name": "add", "arguments": {"n": 1}}]]
    chat = talk("Go")
    for each in calls:
        chat += [{"role": "assistant", "tool_calls": each}, {"role": "tool", "content": "ok"}]
    expected = [json.dumps(each, ensure_ascii=False) + "<|im_end|>" for each in calls]
    assert responses(chat, template=TOOLS) == expected


def test_prompt_and_response_columns_are_a_chat_of_two_turns():
    def encoded(prompt, response):
        rows = plait.from_rows([{"q": prompt, "a": response}]).chat(SMOL, prompt="q", response="a")
        return [(list(row["input_ids"]), list(row["labels"])) for row in rows]

    assert encoded("Hi", "Hello") == encode(talk("Hi", "Hello"))
    # Earlier responses are part of the prompt.
    [(ids, labels)] = encoded(CHAT[:3], CHAT[3:])
    assert ids == encode(CHAT)[0][0]
    assert Chat(SMOL).decode(labels) == "Four 😀<|im_end|>"


@pytest.mark.parametrize(("side", "kept"), [("right", slice(45)), ("left", slice(-45, None))])
def test_truncation_cuts_the_chosen_side_and_is_counted(side, kept):
    (ids, labels), short = encode(CHAT, talk("a", "b"))
    assert len(short[0]) < 45 < len(ids)
    assert encode(CHAT, talk("a", "b"), max_length=45, truncate=side) == [(ids[kept], labels[kept]), short]
    cut = Chat(SMOL, max_length=45, truncate=side).encode({"messages": [CHAT, talk("a", "b")]})[2]
    assert cut.tolist() == [len(ids) - 45, 0]


def test_a_long_chat_is_tokenized_a_bounded_number_of_times(monkeypatch):
    chat, seen = Chat(SMOL), []
    real = chat._backend.encode
    monkeypatch.setattr(chat._backend, "encode", lambda texts: seen.extend(texts) or real(texts))
    chat.encode({"messages": [talk(*["Some words to say."] * 60)]})
    assert len("".join(seen)) < 2 * len(seen[0])


def test_the_date_in_a_template_does_not_follow_the_clock():
    template = "{{ strftime_now('%d %b %Y') }}" + PLAIN
    assert Chat(SMOL).decode(encode(CHAT, template=template)[0][0]).startswith("01 Jan 2025")


def test_a_template_file_outranks_the_settings(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(hub.hf_hub_download(SMOL, "tokenizer.json"))
    templates = [{"name": "tool_use", "template": TOOLS}, {"name": "default", "template": NO_END_TOKEN}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert encode(CHAT, tokenizer=tmp_path) == encode(CHAT, template=NO_END_TOKEN)
    (tmp_path / "chat_template.jinja").write_text(PLAIN)
    assert encode(CHAT, tokenizer=tmp_path) == encode(CHAT, template=PLAIN)


def test_whatever_changes_the_rows_changes_the_fingerprint():
    options = [{}, {"template": PLAIN}, {"max_length": 9}, {"max_length": 9, "truncate": "left"}]
    options += [{"prompt": "a", "response": "b"}, {"prompt": "b", "response": "a"}]
    chats = [*(Chat(SMOL, **each) for each in options), Chat(GPT2, template=PLAIN)]
    assert len({chat.fingerprint for chat in chats}) == len(chats)


def test_a_chat_survives_pickling():
    chat = Chat(SMOL)
    copy = cloudpickle.loads(cloudpickle.dumps(chat))
    assert copy.encode({"messages": [CHAT]})[:2] == chat.encode({"messages": [CHAT]})[:2]


@pytest.mark.parametrize("template", [TAGGED, FORGETFUL])
@pytest.mark.parametrize(
    "backend", ["file", "bytes", "tiktoken", pytest.param("python", marks=pytest.mark.transformers)]
)
@pytest.mark.slow
def test_a_chat_is_shared_by_threads(backend, template):
    spec = {"file": SMOL, "bytes": "bytes", "tiktoken": tiny_tiktoken()}.get(backend)
    if backend == "python":
        import transformers

        spec = transformers.ByT5Tokenizer()
    chat = Chat(spec, template=template)

    def encoded(n):
        return chat.encode({"messages": [talk(f"Say {n}", f"<think>{n}</think>" + "ha " * n, "More", str(n))] * 8})[:2]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encoded, range(24))) == list(map(encoded, range(24)))


def test_chat_batches_are_the_same_on_any_world_size_and_after_any_resume():
    chats = [talk(f"Say {n}", "ha " * (n % 5) + str(n)) for n in range(72)]
    check(plait.from_rows({"messages": chats}).shuffle().chat(SMOL).select_columns(["input_ids", "labels"]), 24)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "must be a list of messages"),
        ([], "must be a list of messages"),
        ([{"speaker": "human", "value": "Hi"}], "message 1 of 'messages' needs a 'role'"),
        (talk("Hi", None), "message 2 of 'messages' needs"),
        (
            [{"role": "user", "content": "Hi"}, {"role": "gpt", "content": "Yo"}],
            "no 'assistant' response.*'gpt'",
        ),
        (talk("refuse", "No"), "TemplateError: Not that"),
    ],
)
def test_a_bad_chat_is_named_by_file_and_line(tmp_path, bad, message):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in (CHAT, bad, CHAT)))
    template = "{% if messages[0].content == 'refuse' %}{{ raise_exception('Not that') }}{% endif %}" + PLAIN
    with pytest.raises(plait.DataError, match=f"chats.jsonl, line 2.*{message}"):
        list(plait.read(path).chat(SMOL, template=template))


@pytest.mark.parametrize("call", ["messages.pop()", "messages[0].clear()", "messages[0].__class__()"])
def test_a_template_cannot_change_the_messages(call):
    for _ in range(2):  # the sandbox remembers its answers
        with pytest.raises(plait.DataError, match="SecurityError"):
            encode(CHAT, template="{{ " + call + " }}" + PLAIN)


@pytest.mark.parametrize(
    ("tokenizer", "options", "message"),
    [
        ("bytes", {}, "has no chat template"),
        ("bytes", {"template": MOVING}, "uses eos_token"),
        (SMOL, {"template": "chatml.jinja"}, "Jinja text that uses `messages`"),
        (SMOL, {"template": "\n{% for m in messages %}"}, "wrong at line 2"),
        (SMOL, {"template": 3}, "must be Jinja text"),
        (SMOL, {"prompt": "q"}, "both prompt= and response="),
        (SMOL, {"messages": "m", "prompt": "q", "response": "a"}, "either messages="),
        (SMOL, {"prompt": "q", "response": "q"}, "different columns"),
        (SMOL, {"prompt": ["q", "a"], "response": "a"}, r"one column, not \['q', 'a'\]"),
        (SMOL, {"max_length": 0}, "max_length must be"),
        (SMOL, {"max_length": 8, "truncate": "middle"}, "truncate cannot be"),
        (SMOL, {"truncate": "left"}, "needs a max_length"),
    ],
)
def test_wrong_arguments_are_refused_when_given(tokenizer, options, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.from_rows({"messages": [CHAT]}).chat(tokenizer, **options)
