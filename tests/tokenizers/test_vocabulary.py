"""A tokenizer's vocabulary says whose tokens it makes."""

import json
import pickle
from pathlib import Path

import huggingface_hub as hub
import pytest
import tiktoken
import tokenizers
from support.chats import PLAIN, tokenizer_in

from plait.tokenizers.chat import Chat
from plait.tokenizers.tokenizer import load_tokenizer

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
BASE, TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


def vocabulary(spec, **options):
    return load_tokenizer(spec, **{"eos": False, **options}).vocabulary


def edited(folder, renamed, added=()):
    """The small tokenizer with some tokens renamed, and some added."""
    path = tokenizer_in(folder, None) / "tokenizer.json"
    file = json.loads(path.read_text())
    tokens = file["model"]["vocab"] | {"<unused>": 134}
    tokens = file["model"]["vocab"] = {renamed.get(token, token): at for token, at in tokens.items()}
    for each in file["added_tokens"]:
        each["content"] = renamed.get(each["content"], each["content"])
    file["added_tokens"] += [
        {**file["added_tokens"][0], "content": each, "id": tokens.get(each, 135)} for each in added
    ]
    path.write_text(json.dumps(file))
    return folder


@pytest.mark.parametrize(
    ("renamed", "added", "agrees"),
    [
        ({}, ["more"], True),
        ({}, ["!"], True),
        ({"<stop>": "STOP"}, [], True),
        ({"<unused>": "<think>"}, ["<think>"], True),
        ({"a": "b", "b": "a"}, [], False),
        ({"a": "é"}, [], False),
    ],
)
def test_only_added_and_special_tokens_may_differ(tmp_path, renamed, added, agrees):
    base, other = vocabulary(edited(tmp_path / "base", {})), vocabulary(edited(tmp_path / "other", renamed, added))
    assert base.agrees_with(other) == other.agrees_with(base) == agrees


def test_a_chat_has_its_tokenizers_vocabulary_which_is_a_small_value(tmp_path):
    made = Chat(tokenizer_in(tmp_path, PLAIN)).vocabulary
    assert {made} == {vocabulary(tmp_path, eos="<end>"), pickle.loads(pickle.dumps(made))}
    assert made.name == str(tmp_path)
    assert not made.agrees_with(vocabulary("bytes"))


@pytest.mark.network
@pytest.mark.slow
def test_a_tuned_model_agrees_with_its_base_and_with_no_other():
    assert Chat(TUNED).vocabulary.agrees_with(vocabulary(BASE))
    others = [vocabulary(each) for each in (BASE, GPT2, T5, "bytes")]
    assert [sum(map(each.agrees_with, others)) for each in others] == [1, 1, 1, 1]


@pytest.mark.network
@pytest.mark.slow
def test_gpt2_is_one_vocabulary_as_an_object_in_tiktoken_and_in_fastokens():
    file = hub.hf_hub_download(GPT2, "tokenizer.json")
    tokens = json.loads(Path(file).read_bytes())["model"]["vocab"]
    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    byte_of = dict(zip(tokens, shown + [byte for byte in range(256) if byte not in shown], strict=False))
    ranks = {bytes(map(byte_of.get, token)): at for token, at in tokens.items() if at < 50256}
    encoding = tiktoken.Encoding("gpt2", pat_str=".", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256})
    forms = [
        vocabulary(encoding),
        vocabulary(tokenizers.Tokenizer.from_file(file)),
        vocabulary(GPT2, engine="fastokens"),
    ]
    assert all(map(vocabulary(GPT2).agrees_with, forms))


@pytest.mark.network
@pytest.mark.transformers
@pytest.mark.slow
def test_a_transformers_tokenizer_has_the_vocabulary_of_its_name():
    import transformers

    for name in TUNED, T5:
        made = transformers.AutoTokenizer.from_pretrained(Path(hub.hf_hub_download(name, "tokenizer.json")).parent)
        made.add_tokens(["one more"])
        assert vocabulary(made).agrees_with(vocabulary(name))
    assert vocabulary(transformers.ByT5Tokenizer()).agrees_with(vocabulary(transformers.ByT5Tokenizer(extra_ids=3)))
    assert not vocabulary(transformers.ByT5Tokenizer()).agrees_with(vocabulary("bytes"))
