"""The libraries that turn text into ids, behind one interface. None adds BOS or EOS, pads or truncates."""

from __future__ import annotations

import array
import copy
import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from plait.errors import import_extra
from plait.rows.buffers import offsets_in
from plait.tokenizers.fingerprint import PROBES, describe_json, digest, tokens_of
from plait.tokenizers.vocabulary import digests_of

IntArray = NDArray[np.integer[Any]]  # of any width
Encoded = tuple[IntArray, IntArray]  # every text's ids end to end, and the number of ids in each text
Affixes = tuple[tuple[int, ...], tuple[int, ...]]  # the ids before a document, and those after it


class Backend(ABC):
    """A backend never changes once it is made, and several threads may call it at once."""

    # What the tokenizer's own post-processor puts around a text.
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    added: dict[str, int]  # the tokens that are found in a text before it is split
    specials: dict[str, int]  # those of them that are no text

    @abstractmethod
    def encode(self, texts: list[str]) -> Encoded: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def token_id(self, token: str) -> int | None: ...

    @abstractmethod
    def _has_id(self, token_id: int) -> bool: ...

    @abstractmethod
    def describe(self) -> object:
        """The vocabulary, in a form that no library's version changes."""

    @abstractmethod
    def _tokens(self) -> dict[str, int]:
        """The tokens with their ids, spelled as in a tokenizer.json. Added ones may be missing."""

    def is_token(self, token_id: int) -> bool:
        return 0 <= token_id < 2**31 and self._has_id(token_id)

    def decode(self, ids: Iterable[Any]) -> str:
        """Special tokens are shown. Ids that are no token, such as a label's -100, are left out."""
        return self._decode(list(filter(self.is_token, map(int, ids))))

    def encode_documents(self, texts: pa.LargeStringArray, affixes: Affixes) -> Encoded:
        """Like `encode`, but as int32, and with the affixes around each text's ids."""
        return _with_affixes(self.encode(texts.to_pylist()), affixes)

    def encode_chats(self, texts: list[str]) -> Encoded:
        """Like `encode`, for text whose special tokens a template wrote."""
        return self.encode(texts)

    def literal(self, tokens: Collection[str]) -> Backend:
        """A backend whose `encode` takes the text of these added tokens as ordinary text. It is not for decoding."""
        return self

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.describe(), [each.tolist() for each in self.encode(PROBES)])

    @functools.cached_property
    def vocabulary_digests(self) -> tuple[str, str]:
        return digests_of(self._tokens(), self.added)

    def _learn_affixes(self, processed: list[int]) -> None:
        """Sets `prefix` and `suffix`, given the first probe's ids after the post-processor."""
        bare = self.encode(PROBES[:1])[0].tolist()
        starts = [at for at in range(len(processed) + 1) if processed[at : at + len(bare)] == bare]
        start = starts[0] if bare else len(processed) // 2
        self.prefix, self.suffix = tuple(processed[:start]), tuple(processed[start + len(bare) :])


def from_lists(lists: Iterable[list[int]]) -> Encoded:
    ids, lengths = array.array("I"), []
    for each in lists:
        ids.fromlist(each)
        lengths.append(len(each))
    return np.frombuffer(ids, np.int32), np.array(lengths, np.int64)


def _from_arrays(arrays: Sequence[Any], dtype: type[np.integer[Any]]) -> Encoded:
    # Not np.concatenate: it releases the GIL for every array, and beside a busy thread waits 5 ms each time.
    return np.frombuffer(b"".join(arrays), dtype), np.fromiter(map(len, arrays), np.int64, len(arrays))


def _with_affixes(encoded: Encoded, affixes: Affixes) -> Encoded:
    (ids, lengths), (prefix, suffix) = encoded, affixes
    lengths = lengths + (len(prefix) + len(suffix))
    ends = np.cumsum(lengths)
    joined, is_text = np.empty(lengths.sum(), np.int32), np.ones(lengths.sum(), bool)
    for places, tokens in (ends - lengths, prefix), (ends - len(suffix), suffix):
        for shift, token in enumerate(tokens):
            joined[places + shift], is_text[places + shift] = token, False
    joined[is_text] = ids
    return joined, lengths


class Bytes(Backend):
    """Id 0 is padding, 1 is BOS and 2 is EOS. The id of a UTF-8 byte is its value plus 4."""

    prefix = (1,)

    def __init__(self) -> None:
        self.specials = self.added = {}

    def encode(self, texts: list[str]) -> Encoded:
        data, lengths = _from_arrays([text.encode() for text in texts], np.uint8)
        return data + np.uint8(4), lengths

    def encode_documents(self, texts: pa.LargeStringArray, affixes: Affixes) -> Encoded:
        offsets = offsets_in(texts)
        data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        if data.max(initial=0) > 244:  # adding 4 could wrap around
            raise ValueError("it is not UTF-8")
        return _with_affixes((data + np.uint8(4), np.diff(offsets)), affixes)

    def _decode(self, ids: list[int]) -> str:
        marks = (b"<pad>", b"<s>", b"</s>", b"<3>")
        return b"".join(marks[i] if i < 4 else bytes([i - 4]) for i in ids).decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        data = token.encode(errors="replace")
        return data[0] + 4 if len(data) == 1 and token.isascii() else None

    def _has_id(self, token_id: int) -> bool:
        return token_id < 260

    def describe(self) -> object:
        return "bytes"

    def _tokens(self) -> dict[str, int]:
        return {chr(byte): byte + 4 for byte in range(256)}


class _Outline(msgspec.Struct):
    """The small parts of a tokenizer.json; decoding skips over the vocabulary."""

    class Model(msgspec.Struct):
        dropout: float | None = None

    model: Model
    added_tokens: list[dict[str, Any]] = []
    role_to_token: dict[str, Any] | None = None


class HuggingFace(Backend):
    """A tokenizer.json on tokenizers 0.22 to 1.0. It is built from the JSON, so a user's edits cannot reach it."""

    def __init__(self, json: bytes, split_specials: bool) -> None:
        self._json, self._split_specials = json, split_specials
        outline = msgspec.json.decode(json, type=_Outline)
        if outline.model.dropout:
            raise ValueError("its BPE dropout draws at random, so no run could be repeated; turn it off")
        library = import_extra("tokenizers", "tokenizers")
        built = library.Tokenizer.from_str(json.decode())
        self._compiled = hasattr(built, "compile")
        if self._compiled:
            # 0.23 reads this variable by itself. Worker processes set it, or each would use every core.
            if (threads := os.environ.get("RAYON_NUM_THREADS", "")).isdecimal() and int(threads):
                library.set_max_threads(int(threads))
            built.padding = built.truncation = None
            built = built.compile()
        else:
            built.no_padding()
            built.no_truncation()
            built.encode_special_tokens = split_specials
        self._built = built
        self.added = {each["content"]: built.token_to_id(each["content"]) for each in outline.added_tokens}
        marked = [each["content"] for each in outline.added_tokens if each.get("special")]
        self.specials = {token: self.added[token] for token in marked}
        self.roles = outline.role_to_token or {}
        self._learn_affixes(built.encode(PROBES[0]).ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (self._json, self._split_specials)

    def encode(self, texts: list[str]) -> Encoded:
        if not self._compiled:
            return from_lists(each.ids for each in self._built.encode_batch_fast(texts, add_special_tokens=False))
        return self._encode_compiled(texts, ((), ()))

    def encode_documents(self, texts: pa.LargeStringArray, affixes: Affixes) -> Encoded:
        if not self._compiled:
            return super().encode_documents(texts, affixes)
        return self._encode_compiled(texts.to_pylist(), affixes)

    def _encode_compiled(self, texts: list[str], affixes: Affixes) -> Encoded:
        """Adds the affixes as it joins the ids: tokenizers 1.0 is so fast that a second pass would be noticed."""
        encodings = self._built.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=self._split_specials
        )
        prefix, gap = affixes[0], np.array(affixes[1] + affixes[0], np.int64)
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings)) + len(gap)
        ids, at = np.empty(int(lengths.sum()) + len(prefix), np.int32), len(prefix)
        ids[:at] = prefix
        # The ids come as int64 copies. Joining a few documents at a time keeps those in the processor's cache.
        for start in range(0, len(encodings), 16):
            arrays: list[Any] = [np.from_dlpack(each.ids_dlpack) for each in encodings[start : start + 16]]
            joined = np.frombuffer(gap.tobytes().join([*arrays, b""]), np.int64)
            ids[at : at + len(joined)] = joined
            at += len(joined)
        return ids[: len(ids) - len(prefix)], lengths

    def literal(self, tokens: Collection[str]) -> Backend:
        # To skip them is not enough, since a model such as T5's also has "</s>" among its own pieces. So they get names
        # that no text holds, which keeps all ids in place. Those that the model needs are just no longer added tokens.
        file = msgspec.json.decode(self._json)
        model = file["model"]
        merged = (
            merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)
            for merge in model.get("merges") or ()
        )
        needed = {model.get("unk_token"), *merged, *(token for token in tokens_of(model) if len(token) == 1)} & {
            *tokens
        }
        names = {token: f"\ufdd0{token}\ufdd0" for token in tokens if token not in needed}
        kept = [each for each in file.get("added_tokens", ()) if each["content"] not in needed]
        file["added_tokens"] = [each | {"content": names.get(each["content"], each["content"])} for each in kept]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(token, token): at for token, at in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
        file.pop("role_to_token", None)
        return from_json(msgspec.json.encode(file), False)

    def _decode(self, ids: list[int]) -> str:
        return str(self._built.decode(ids, skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._built.token_to_id(token)
        return found

    def _has_id(self, token_id: int) -> bool:
        return self._built.id_to_token(token_id) is not None

    def describe(self) -> object:
        return describe_json(self._json, self.added), self._split_specials

    def _tokens(self) -> dict[str, int]:
        return tokens_of(msgspec.json.decode(self._json)["model"])


@functools.lru_cache(maxsize=8)
def from_json(json: bytes, split_specials: bool) -> HuggingFace:
    return HuggingFace(json, split_specials)


class Tiktoken(Backend):
    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.specials = {token: encoding.encode_single_token(token) for token in sorted(encoding.special_tokens_set)}
        self.added = self.specials
        # Before 0.11, encode_to_numpy is missing, or makes special tokens of a document's text.
        probe, to_numpy = " ".join(self.specials), getattr(encoding, "encode_to_numpy", None)
        self._has_arrays = to_numpy and list(to_numpy(probe, disallowed_special=())) == encoding.encode_ordinary(probe)

    def encode(self, texts: list[str]) -> Encoded:
        if not self._has_arrays:
            return from_lists(map(self._encoding.encode_ordinary, texts))
        arrays = [self._encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]
        return _from_arrays(arrays, np.uint32)

    def encode_chats(self, texts: list[str]) -> Encoded:
        return from_lists(self._encoding.encode(text, allowed_special="all") for text in texts)

    def _decode(self, ids: list[int]) -> str:
        return str(self._encoding.decode(ids))

    def token_id(self, token: str) -> int | None:
        try:
            return int(self._encoding.encode_single_token(token))
        except KeyError:
            return None

    def _has_id(self, token_id: int) -> bool:
        try:
            return self._encoding.decode_single_token_bytes(token_id) is not None
        except KeyError:
            return False

    def describe(self) -> object:
        tokens = self._encoding.token_byte_values()  # sorted
        return tokens, list(map(self._encoding.encode_single_token, tokens)), self.specials

    def _tokens(self) -> dict[str, int]:
        # A byte-level tokenizer.json spells the bytes that Latin-1 cannot show with the letters from U+0100 on.
        letters = {byte: 256 + at for at, byte in enumerate([*range(33), *range(127, 161), 173])}
        tokens, token_id = self._encoding.token_byte_values(), self._encoding.encode_single_token
        return {token.decode("latin-1").translate(letters): token_id(token) for token in tokens}


from_tiktoken = functools.lru_cache(maxsize=8)(Tiktoken)


class PythonTokenizer(Backend):
    """A transformers tokenizer that has no tokenizer.json, such as ByT5's."""

    # This is a user's code, which may keep state between calls, on the object or on its class.
    _lock = threading.RLock()
    _is_literal = False

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._vocabulary: dict[str, int] = dict(sorted(tokenizer.get_vocab().items()))
        self._ids = frozenset(self._vocabulary.values())
        self.specials = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        self.added = self.specials | tokenizer.get_added_vocab()
        with self._lock:
            self._learn_affixes(self._tokenizer.encode(PROBES[0], verbose=False))

    def encode(self, texts: list[str]) -> Encoded:
        with self._lock:
            return from_lists(self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)

    def literal(self, tokens: Collection[str]) -> Backend:
        made = PythonTokenizer(self._tokenizer)
        made._tokenizer.split_special_tokens = made._is_literal = True
        return made

    def _decode(self, ids: list[int]) -> str:
        with self._lock:
            return str(self._tokenizer.decode(ids))

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def _has_id(self, token_id: int) -> bool:
        return token_id in self._ids

    def describe(self) -> object:
        return (self._vocabulary, "literal") if self._is_literal else self._vocabulary

    def _tokens(self) -> dict[str, int]:
        return self._vocabulary
