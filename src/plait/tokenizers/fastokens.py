"""The backend of engine="fastokens": a faster encoder for those whom transformers keeps on tokenizers 0.23."""

from __future__ import annotations

import functools
from typing import Any

import msgspec
import numpy as np

from plait.errors import ConfigError, import_extra
from plait.tokenizers.backends import Backend, Encoded, HuggingFace
from plait.tokenizers.fingerprint import PROBES


class Fastokens(HuggingFace):
    """Encodes with fastokens, and leaves all else to tokenizers."""

    def __init__(self, reference: HuggingFace) -> None:
        vars(self).update(vars(reference))
        self._reference, self._compiled = reference, False
        file = msgspec.json.decode(self._json)
        if b'"ByteLevel"' not in msgspec.json.encode(file.get("pre_tokenizer")):
            raise ValueError("it takes only byte-level BPE, in a file that tokenizers 0.23 can read")
        file.update(post_processor=None, padding=None, truncation=None)
        library = import_extra("fastokens", "fastokens")
        self._fast = library.Tokenizer.from_json_str(msgspec.json.encode(file).decode())
        probes = [*PROBES, *(f"{token}a{token}b  {token} \n{token.upper()} {token}" for token in self.added)]
        if not all(map(np.array_equal, self.encode(probes), reference.encode(probes))):
            raise ValueError("its ids differ from those of tokenizers")

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_reference, (self._reference,)

    def encode(self, texts: list[str]) -> Encoded:
        ids, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=self._split_specials)
        return np.frombuffer(ids, "<i4"), np.diff(np.frombuffer(offsets, "<i8"))


@functools.lru_cache(maxsize=8)
def _from_reference(reference: HuggingFace) -> Fastokens:
    return Fastokens(reference)


def on_fastokens(name: str, reference: Backend) -> Backend:
    try:
        if not isinstance(reference, HuggingFace):
            raise ValueError("it needs a tokenizer.json")
        return _from_reference(reference)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f'engine="fastokens" cannot run {name}: {error}. Leave engine out.') from error
