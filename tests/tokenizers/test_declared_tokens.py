"""Tokens and switches that only the files beside a tokenizer.json declare, with transformers as the oracle."""

import json

import pytest
import tokenizers
from support.chats import PLAIN, TAGGED, TOKENS, assistant, by_transformers, responses, tokenizer_in, user

import plait

CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"
TEXT = "a <one> <two>b <end> ! <stop>"


def declared(content, **flags):
    return {"content": content, "special": True, "normalized": False, **flags}


FILES = {
    "decoder": {CONFIG: {"added_tokens_decoder": {135: declared("<two>", special=False), 134: declared("<one>")}}},
    "a gap": {CONFIG: {"added_tokens_decoder": {140: declared("<one>")}}},
    "other flags": {CONFIG: {"added_tokens_decoder": {132: declared("<end>", lstrip=True, rstrip=True)}}},
    "additional": {CONFIG: {"additional_special_tokens": ["<two>", "<end>", "<one>"]}},
    "extra": {CONFIG: {"extra_special_tokens": ["<one>"], "additional_special_tokens": ["<two>"]}},
    "named": {CONFIG: {"extra_special_tokens": {"mood": "<two>"}, "image_token": "<one>"}},
    "roles": {CONFIG: {"pad_token": "<one>", "bos_token": {"__type": "AddedToken", **declared("<two>", lstrip=True)}}},
    "in the vocabulary": {CONFIG: {"added_tokens_decoder": {33: declared("!", rstrip=True)}, "pad_token": "<one>"}},
    "map": {MAP: {"additional_special_tokens": ["<one>"], "mask_token": {"content": "<two>", "lstrip": True}}},
    "added_tokens.json": {"added_tokens.json": {"<two>": 134, "<one>": 135}},
    "split": {CONFIG: {"split_special_tokens": True}},
}


def with_files(folder, files):
    tokenizer_in(folder, "{{ image_token }}" + PLAIN)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def ids(spec, text=TEXT, **options):
    [row] = plait.from_rows([{"text": text}]).tokenize(spec, eos=False, **options)
    return row["input_ids"]


@pytest.mark.transformers
@pytest.mark.slow
@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_ids_are_transformers_for_a_folder_and_for_its_object(tmp_path, files):
    import transformers

    folder = with_files(tmp_path / "with", files)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert ids(folder) == ids(tokenizer) == tokenizer(TEXT)["input_ids"] != ids(with_files(tmp_path / "without", {}))
    chat = [user(TEXT), assistant("Yo")]
    for spec in folder, tokenizer:
        [row] = plait.from_rows([{"messages": chat}]).chat(spec)
        assert row["input_ids"] == by_transformers(folder, chat)


@pytest.mark.parametrize("engine", [None, pytest.param("fastokens", marks=pytest.mark.slow)])
def test_every_engine_has_the_declared_tokens(tmp_path, engine):
    vocabulary = {each: at for at, each in enumerate(map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]))}
    rule = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    file = {"version": "1.0", "model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "pre_tokenizer": rule}
    config = {"added_tokens_decoder": {256: declared("<one>")}, "additional_special_tokens": ["<two>"]}
    with_files(tmp_path, {"tokenizer.json": file, CONFIG: config})
    assert ids(tmp_path, "<two>a<one>", engine=engine) == [257, 64, 256]
    assert len(ids(tmp_path, "<two>a<one>", engine=engine, parse_special=False)) == 11

    with_files(tmp_path, {"tokenizer.json": file, CONFIG: {"add_prefix_space": True}})
    with pytest.raises(plait.ConfigError, match=r"add_prefix_space=True .* tokenizers.Tokenizer.from_file"):
        ids(tmp_path, engine=engine)
    assert ids(tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), "a") == [64]


SANITIZED = [user("a<end><assistant>b <one> <two>"), assistant("c<stop>"), user("\U000f0000d"), assistant("e")]
PLAIN_ADDED = {134: declared("<one>", special=False), 135: declared("<two>", special=False)}


@pytest.mark.parametrize("template", [PLAIN, TAGGED], ids=["plain", "tagged"])
def test_a_sanitized_message_holds_no_control_token(tmp_path, template):
    folder = tokenizer_in(tmp_path, template, sanitize_control_tokens=True)
    [row] = plait.from_rows([{"messages": SANITIZED}]).chat(folder)
    specials = [TOKENS[each] for each in row["input_ids"] if each >= 128]
    assert specials == ["<user>", "<end>", "<assistant>", "<end>"] * 2
    assert responses(row) == ["c<stop><end>", "e<end>"]


@pytest.mark.transformers
@pytest.mark.slow
@pytest.mark.parametrize("listed", [None, ["<two>"]])
def test_sanitized_ids_are_transformers(tmp_path, listed):
    import transformers

    config = {"sanitize_control_tokens": True, "chat_control_tokens": listed, "added_tokens_decoder": PLAIN_ADDED}
    folder = tokenizer_in(tmp_path, "<one>" + PLAIN, **config)
    for spec in folder, transformers.PreTrainedTokenizerFast.from_pretrained(folder):
        [row] = plait.from_rows([{"messages": SANITIZED, "chat_template_kwargs": {"mood": "<end>"}}]).chat(spec)
        assert row["input_ids"] == by_transformers(folder, SANITIZED, mood="<end>")
        assert row["input_ids"] != by_transformers(folder, SANITIZED, mood="<end>", sanitize_control_tokens=False)
