"""Runs on tokenizers 0.22, 0.23 and 1.0, and pins the same ids and fingerprints on all."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cloudpickle
import huggingface_hub as hub
import pyarrow as pa
import pytest
import tiktoken
import tokenizers
import xxhash
from checker import check
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.errors import RowError
from plait.tokenizers.tokenizer import load_tokenizer

GPT2, T5, BERT = "openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Hello, world!", "", "  naïve 中文 😀\n\n1. x", "def f(x):\n\treturn 12345", "the end<|endoftext|>"]


def on_hub(*values):
    """A case that downloads its tokenizer."""
    return pytest.param(*values, marks=pytest.mark.network)


def ids(tokenizer, texts=TEXTS, **options):
    return [list(row["input_ids"]) for row in plait.from_rows({"text": texts}).tokenize(tokenizer, **options)]


def fingerprint(tokenizer, **options):
    return load_tokenizer(tokenizer, **options).fingerprint


def file_of(name):
    try:
        return hub.hf_hub_download(name, "tokenizer.json", local_files_only=True)
    except FileNotFoundError:
        return hub.hf_hub_download(name, "tokenizer.json")


def library_ids(name, texts):
    built = tokenizers.Tokenizer.from_file(file_of(name))
    built = built.compile() if hasattr(built, "compile") else built
    return [each.ids for each in built.encode_batch(texts)]


def tiny(folder, specials=("<eos>",), config=None, model=None, **parts):
    """A small BPE tokenizer, in which a, b and c are 0, 1 and 2, "ab" is 3 and special tokens start at 5."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocabulary = {"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4}
    file = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": each, **flags} for index, each in enumerate(specials, 5)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b", "b c"], **(model or {})},
        **parts,
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def tiny_tiktoken(specials):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
    return tiktoken.Encoding("tiny", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens=specials)


@settings(max_examples=40)
@given(st.lists(st.text(), min_size=1, max_size=8), st.sampled_from([True, False, 259]))
@pytest.mark.slow
def test_bytes_are_bos_then_each_byte_plus_four_then_eos(texts, eos):
    end = [2] if eos is True else [eos] if eos else []
    assert ids("bytes", texts, eos=eos) == [[1, *(byte + 4 for byte in text.encode()), *end] for text in texts]


@pytest.mark.parametrize("spec", ["bytes", on_hub(GPT2), on_hub(BERT)])
def test_ids_do_not_depend_on_how_the_texts_are_sliced(spec, monkeypatch):
    tokenizer, texts = load_tokenizer(spec), pa.array(["", *TEXTS, "", ""], pa.large_string())
    alone = [tokenizer.encode(texts[index : index + 1])[0].as_py() for index in range(len(texts))]
    monkeypatch.setattr("plait.ops.tokenize._PIECE", 10)
    assert ids(spec, texts) == alone
    for start in range(len(texts) + 1):
        for stop in range(start, len(texts) + 1):
            encoded = tokenizer.encode(texts[start:stop])
            encoded.validate(full=True)
            assert encoded.type == pa.large_list(pa.int32())
            assert encoded.to_pylist() == alone[start:stop]


@pytest.mark.parametrize(("name", "added"), [(GPT2, [50256]), (SMOL, [2]), (T5, []), (BERT, [])])
@pytest.mark.network
def test_ids_are_the_librarys_with_one_end_token(name, added):
    expected = library_ids(name, TEXTS)
    assert ids(name) == [each + added for each in expected]
    assert ids(name, eos=False) == expected


PINNED = {
    "bytes": ("c6e45cc4", "66bf3135fae61f5f"),
    GPT2: ("2e7ebc81", "323a6d74703f69c8"),
    SMOL: ("4960e4ab", "8244b2cdb6f1ddfa"),
    T5: ("595d93ab", "84159820ed69de27"),
    BERT: ("58901ca7", "e06bb6d2a8ed0981"),
}


@pytest.mark.parametrize("spec", [spec if spec == "bytes" else on_hub(spec) for spec in PINNED])
def test_ids_and_fingerprints_are_the_same_on_every_version(spec):
    assert (xxhash.xxh32_hexdigest(json.dumps(ids(spec)).encode()), fingerprint(spec)) == PINNED[spec]


@pytest.mark.parametrize("name", [GPT2, T5, BERT])
@pytest.mark.network
@pytest.mark.slow
def test_a_name_a_file_a_folder_and_an_object_are_one_tokenizer(name, tmp_path):
    built = tokenizers.Tokenizer.from_file(file_of(name))
    built.save(str(tmp_path / "tokenizer.json"))  # in this version's own format
    specs = [file_of(name), tmp_path, built, *([built.compile()] if hasattr(built, "compile") else [])]
    for spec in specs:
        assert ids(spec) == ids(name)
        assert fingerprint(spec) == PINNED[name][1]


@pytest.mark.parametrize("name", [GPT2, T5, BERT])
@pytest.mark.network
@pytest.mark.transformers
@pytest.mark.slow
def test_a_transformers_tokenizer_is_the_tokenizer_of_that_name(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(file_of(name)).parent)
    tokenizer(TEXTS, truncation=True, max_length=4)  # leaves truncation switched on inside it
    assert ids(tokenizer) == ids(name)
    assert fingerprint(tokenizer) == PINNED[name][1]


@pytest.mark.network
@pytest.mark.transformers
@pytest.mark.slow
def test_a_transformers_tokenizer_keeps_its_own_rules():
    import transformers

    byt5 = transformers.ByT5Tokenizer()
    assert ids(byt5) == byt5(TEXTS)["input_ids"]
    assert ids(byt5, ["</s>"], parse_special=False) == [[*(byte + 3 for byte in b"</s>"), 1]] != ids(byt5, ["</s>"])
    assert fingerprint(byt5, parse_special=False) != fingerprint(byt5)
    splitting = transformers.AutoTokenizer.from_pretrained(Path(file_of(GPT2)).parent, split_special_tokens=True)
    assert ids(splitting, eos=False) == splitting(TEXTS)["input_ids"] != ids(GPT2, eos=False)
    assert fingerprint(splitting) != fingerprint(GPT2)


def test_an_old_tiktoken_gives_the_same_ids(monkeypatch):
    expected = ids(tiny_tiktoken({"<|endoftext|>": 300}), TEXTS)
    monkeypatch.delattr(tiktoken.Encoding, "encode_to_numpy")
    assert ids(tiny_tiktoken({"<|endoftext|>": 300}), TEXTS) == expected


def test_a_tiktoken_encoding_reads_special_tokens_in_documents_as_text():
    encoding = tiny_tiktoken({"<|endoftext|>": 300})
    texts = [*TEXTS, "abc"]
    assert ids(encoding, texts) == [[*encoding.encode_ordinary(text), 300] for text in texts]
    assert fingerprint(encoding) == "121849a3bf0b2a7d" != fingerprint(tiny_tiktoken({"<|endoftext|>": 301}))


@pytest.mark.parametrize(
    ("name", "engine"), [(GPT2, None), (GPT2, "fastokens"), (SMOL, None), (T5, None), (BERT, None)]
)
@pytest.mark.network
@pytest.mark.slow
def test_without_parse_special_a_special_tokens_text_is_ordinary_text(name, engine):
    tokenizer = load_tokenizer(name, engine=engine, parse_special=False)
    specials = {token: at for token, at in load_tokenizer(name).backend.specials.items() if "unk" not in token.lower()}
    [usual], [literal] = (ids(name, [" ".join(specials)], engine=engine, parse_special=each) for each in (True, False))
    ends = [*tokenizer.backend.prefix, *tokenizer.suffix]
    assert set(specials.values()) <= set(usual)
    assert [each for each in literal if each in specials.values()] == ends
    assert ids(name, TEXTS[:4], engine=engine, parse_special=False) == ids(name, TEXTS[:4])
    assert tokenizer.decode(usual) == load_tokenizer(name).decode(usual)
    assert tokenizer.vocabulary == load_tokenizer(name).vocabulary
    built = tokenizers.Tokenizer.from_str(tokenizers.Tokenizer.from_file(file_of(name)).to_str())
    assert (
        fingerprint(name) != tokenizer.fingerprint == fingerprint(built, eos=tokenizer.suffix[0], parse_special=False)
    )


def test_parse_special_leaves_other_added_tokens_and_a_recipe_can_say_it(tmp_path):
    file = json.loads((tiny(tmp_path, ["ab", "ca", "cc"]) / "tokenizer.json").read_text())
    for token, at in zip(file["added_tokens"], (3, 5, 6), strict=True):
        token.update(id=at, special=at != 6)
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    assert ids(tmp_path, ["ab ca cc"], eos="ca") == [[3, 5, 6, 5]]
    (tmp_path / "a.jsonl").write_text('{"text": "ab ca cc"}')
    steps = "[{tokenize: {tokenizer: tokenizer.json, eos: ca, parse_special: false}}]"
    (tmp_path / "recipe.yaml").write_text(f"global_batch_size: 1\nsource: a.jsonl\nsteps: {steps}")
    [batch] = plait.load(tmp_path / "recipe.yaml", format="python")
    assert batch["input_ids"] == [[3, 2, 0, 6, 5]]


def test_bytes_and_tiktoken_never_parse_special_tokens():
    for spec in "bytes", tiny_tiktoken({"<|endoftext|>": 300}):
        assert ids(spec, parse_special=False) == ids(spec)
        assert fingerprint(spec, parse_special=False) == fingerprint(spec)


def test_whatever_changes_the_ids_changes_the_fingerprint(tmp_path):
    def replace(kind, old, new):
        return {"normalizer": {"type": "Replace", "pattern": {kind: old}, "content": new}}

    changes = [
        {},
        {"specials": ["<eos>", "<more>"]},
        {"model": {"merges": ["b c", "a b"]}},
        {"model": {"vocab": {"a": 1, "b": 0, "c": 2, "ab": 3, "bc": 4}}},
        {"normalizer": {"type": "Lowercase"}},
        replace("String", "cab", "a"),
        replace("String", "cab", "b"),
        replace("Regex", "cab+", "a"),
        {
            "pre_tokenizer": {
                "type": "Split",
                "pattern": {"String": "cc"},
                "behavior": "Removed",
                "invert": False,
            }
        },
    ]
    found = [fingerprint(tiny(tmp_path, **change)) for change in changes]
    found += [fingerprint(tiny(tmp_path), eos=eos) for eos in (False, "c")]
    assert len(set(found)) == len(found)
    assert fingerprint(tmp_path, eos=5) == fingerprint(tmp_path, eos="<eos>") == found[0]


@pytest.mark.network
@pytest.mark.slow
def test_a_state_resumes_with_the_same_tokenizer_from_elsewhere_and_with_no_other(tmp_path):
    def loader(spec, **options):
        return plait.Loader(plait.from_rows({"text": TEXTS}).tokenize(spec, **options), 1, format="python")

    with loader(GPT2) as saved:
        next(iter(saved))
        state, rest = saved.state_dict(), list(saved)
    with loader(shutil.copy(file_of(GPT2), tmp_path)) as moved:
        moved.load_state_dict(state)
        assert list(moved) == rest
    for other in (loader(SMOL), loader(GPT2, eos=False)):
        with other, pytest.raises(plait.StateError):
            other.load_state_dict(state)


@pytest.mark.network
def test_tokenized_batches_are_the_same_on_any_world_size_and_after_any_resume():
    texts = [f"{TEXTS[index % 5]} {index}" for index in range(96)]
    check(plait.from_rows({"text": texts}).shuffle().tokenize(GPT2), 24)


@pytest.mark.network
def test_a_named_end_token_is_added_once():
    assert ids(T5, ["a"], eos="</s>") == ids(T5, ["a"], eos=1) == ids(T5, ["a"]) == [[3, 9, 1]]
    assert ids(BERT, ["a"], eos="[MASK]") == [[101, 1037, 102, 103]]
    assert ids(SMOL, ["a"], eos="<|endoftext|>") == ids(SMOL, ["a"], eos=0) == [[81, 0]]


def test_the_settings_beside_a_file_name_its_end_token(tmp_path):
    specials = ["</s>", "<|im_end|>", "<stop>"]
    with pytest.raises(plait.ConfigError, match=r"eos=<id>.*'<stop>'"):
        ids(tiny(tmp_path, specials))
    assert ids(tmp_path, ["ab"], eos=False) == [[3]]
    (tmp_path / "config.json").write_text('{"eos_token_id": 6}')
    assert ids(tmp_path, ["ab"]) == [[3, 6]]
    for token in ("<stop>", {"content": "<stop>"}):
        assert ids(tiny(tmp_path, specials, config={"eos_token": token}), ["ab"]) == [[3, 7]]


def test_a_tokenizers_own_padding_and_truncation_are_neither_used_nor_changed(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 2,
        "pad_type_id": 0,
        "pad_token": "c",
    }
    tiny(tmp_path, truncation=truncation, padding=padding)
    built = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    before = built.to_str()
    for spec in [tmp_path, built, *([built.compile()] if hasattr(built, "compile") else [])]:
        assert ids(spec, ["a b a b", "a"]) == [[0, 1, 0, 1, 5], [0, 5]]
        assert fingerprint(spec) == fingerprint(tiny(tmp_path / "plain"))
    assert built.to_str() == before


def test_editing_a_tokenizer_later_does_not_reach_the_dataset(tmp_path):
    built = tokenizers.Tokenizer.from_file(str(tiny(tmp_path) / "tokenizer.json"))
    dataset = plait.from_rows({"text": ["cc"]}).tokenize(built)
    built.add_tokens(["cc"])
    assert [list(row["input_ids"]) for row in dataset] == [[2, 2, 5]]
    assert ids(built, ["cc"]) == [[6, 5]]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (None, {}, "A tokenizer is"),
        (7, {}, "A tokenizer is"),
        ("", {}, "does not exist"),
        (tokenizers.Tokenizer, {}, "is a class"),
        ("missing/tokenizer.json", {}, "does not exist"),
        (Path("missing"), {}, "does not exist"),
        (Path(__file__).parent, {}, "has no tokenizer.json"),
        (__file__, {}, "cannot be used as a tokenizer.json"),
        on_hub(GPT2, {"eos": "<|endoftxt|>"}, r"Did you mean '<\|endoftext\|>'"),
        on_hub(GPT2, {"eos": 50257}, "not a token id"),
        on_hub(GPT2, {"eos": -1}, "not a token id"),
        ("bytes", {"eos": 260}, "not a token id"),
        ("bytes", {"eos": None}, "eos must be"),
        ("bytes", {"parse_special": "no"}, "parse_special must be"),
        ("bytes", {"eos": 2.0}, "eos must be"),
        (GPT2, {"engine": "fasttokens"}, "Did you mean 'fastokens'"),
        ("bytes", {"engine": "fastokens"}, "needs a tokenizer.json"),
        on_hub(T5, {"engine": "fastokens"}, "only byte-level BPE"),
        on_hub(BERT, {"engine": "fastokens"}, "only byte-level BPE"),
    ],
)
@pytest.mark.slow
def test_wrong_arguments_are_refused_when_given(spec, options, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.from_rows({"text": TEXTS}).tokenize(spec, **options)


def test_a_tokenizer_that_draws_at_random_is_refused(tmp_path):
    with pytest.raises(plait.ConfigError, match="dropout"):
        ids(tiny(tmp_path, model={"dropout": 0.1}))


@pytest.mark.transformers
def test_a_document_that_cannot_be_encoded_is_named(tmp_path):
    import transformers

    class Picky(transformers.ByT5Tokenizer):
        def _tokenize(self, text):
            if text == "bad":
                raise ValueError("no token for it")
            return super()._tokenize(text)

    (tmp_path / "docs.jsonl").write_text('{"text": "a"}\n{"text": "bad"}\n{"text": "b"}\n')
    with pytest.raises(plait.DataError, match=r"docs.jsonl, line 2.*no token for it"):
        list(plait.read(tmp_path / "docs.jsonl").tokenize(Picky()))


@pytest.mark.parametrize("name", [GPT2, SMOL])
@pytest.mark.network
@pytest.mark.slow
def test_fastokens_gives_the_same_ids_and_fingerprint(name):
    source = Path(json.decoder.__file__).read_text("utf-8")
    texts = TEXTS + source.split("\n\n")
    texts += Path(statistics.__file__).read_text("utf-8").split("\n\n")  # prose, with numbers and formulas
    assert ids(name, texts, engine="fastokens") == ids(name, texts)
    assert fingerprint(name, engine="fastokens") == PINNED[name][1]


@pytest.mark.parametrize("kind", ["bytes", on_hub("file"), "tiktoken", on_hub("fastokens")])
def test_a_tokenizer_survives_pickling_and_is_shared_by_threads(kind):
    spec = {"bytes": "bytes", "tiktoken": tiny_tiktoken({"<|endoftext|>": 300})}.get(kind, GPT2)
    tokenizer = load_tokenizer(spec, engine="fastokens" if kind == "fastokens" else None)
    copy = cloudpickle.loads(cloudpickle.dumps(tokenizer))
    batches = [pa.array(TEXTS * size, pa.large_string()) for size in range(1, 30)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(copy.encode, batches)) == list(map(tokenizer.encode, batches))
    assert copy.fingerprint == tokenizer.fingerprint
    assert TEXTS[2] in copy.decode([-100, *copy.encode(batches[0])[2].as_py()])


@pytest.mark.transformers
def test_a_python_tokenizer_is_called_by_one_thread_at_a_time():
    import transformers

    class Stateful(transformers.ByT5Tokenizer):
        def _tokenize(self, text):
            self.text = text
            time.sleep(0.001)  # lets another thread in
            return super()._tokenize(self.text)

    texts = [f"text {number}" for number in range(40)]
    tokenizer = cloudpickle.loads(cloudpickle.dumps(load_tokenizer(Stateful())))
    with ThreadPoolExecutor(4) as pool:
        encoded = pool.map(lambda text: tokenizer.encode(pa.array([text], pa.large_string()))[0].as_py(), texts)
    assert list(encoded) == transformers.ByT5Tokenizer()(texts)["input_ids"]


@pytest.mark.parametrize("bad", [0, 1, 36, 99])
def test_the_first_of_several_bad_documents_is_the_one_named(bad):
    documents = [b"a"] * bad + [b"\xff"] + [b"b", b"\xff"] * (bad % 2)
    with pytest.raises(RowError, match="not UTF-8") as caught:
        load_tokenizer("bytes").encode(pa.array(documents, pa.large_binary()).view(pa.large_string()))
    assert caught.value.index == bad


@pytest.mark.network
def test_sources_that_name_one_tokenizer_share_it():
    assert load_tokenizer(GPT2).backend is load_tokenizer(file_of(GPT2), eos=False).backend


@pytest.fixture
def with_hub():
    """Tokenizes in a fresh process whose Hub is a local server that answers everything with one status."""
    requests, statuses = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(statuses[-1])

        do_GET = do_HEAD

    def run(name, status, **environment):
        statuses.append(status)
        script = f"import plait; print(plait.from_rows([{{'text': 'a'}}]).tokenize({name!r}).head(1))"
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True), requests

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


@pytest.mark.network
@pytest.mark.slow
def test_a_cached_tokenizer_loads_with_no_request(with_hub):
    load_tokenizer(GPT2)
    done, requests = with_hub(GPT2, 404)
    assert "50256" in done.stdout, done.stderr
    assert requests == []


@pytest.mark.slow
def test_an_unknown_name_says_what_a_tokenizer_can_be(with_hub, tmp_path):
    done, requests = with_hub("nobody/nothing", 404, HF_HUB_CACHE=str(tmp_path))
    assert "ConfigError: 'nobody/nothing' is not a file" in done.stderr
    assert requests


@pytest.mark.slow
def test_a_failed_request_never_leads_to_a_guessed_end_token(with_hub, tmp_path):
    repo = tmp_path / "models--some--model"
    (repo / "snapshots").mkdir(parents=True)
    tiny(repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    failed, _ = with_hub("some/model", 400, HF_HUB_CACHE=str(tmp_path))
    assert "ConfigError: tokenizer_config.json of 'some/model' could not be downloaded" in failed.stderr
    absent, _ = with_hub("some/model", 404, HF_HUB_CACHE=str(tmp_path))
    assert "[0, 5]" in absent.stdout, absent.stderr


@pytest.mark.network
def test_the_limit_on_threads_holds_on_tokenizers_1_too():
    if not hasattr(tokenizers, "get_max_threads"):
        pytest.skip("tokenizers 0.23 reads the variable by itself")
    script = """
import plait, tokenizers
plait.from_rows({"text": ["a"]}).tokenize("openai-community/gpt2")
print(tokenizers.get_max_threads())
"""
    environment = {**os.environ, "RAYON_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\n"
