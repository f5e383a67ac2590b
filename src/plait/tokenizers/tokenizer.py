"""Documents in, Arrow lists of token ids out."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, RowError, one_of, suggest
from plait.order.grouping import offsets_of
from plait.tokenizers.backends import Backend, Encoded, Ints
from plait.tokenizers.fastokens import on_fastokens
from plait.tokenizers.fingerprint import digest
from plait.tokenizers.specs import Spec, open_spec


@dataclass(frozen=True)
class Tokenizer:
    name: str
    engine: Backend
    suffix: tuple[int, ...]  # follows every document

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.engine.fingerprint, self.engine.prefix, self.suffix)

    def encode(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        """Raises RowError for a document that the tokenizer cannot take."""
        ids, lengths = self._encode(texts, 0)
        return token_lists(ids, offsets_of(lengths.astype(np.int64)))

    def decode(self, ids: Iterable[int]) -> str:
        return decode(self.engine, ids)

    def _encode(self, texts: pa.LargeStringArray, first: int) -> Encoded:
        try:
            return self.engine.encode_documents(texts, (self.engine.prefix, self.suffix))
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            if len(texts) == 1:
                raise RowError(first, f"the tokenizer {self.name} cannot encode it: {error}") from None
            for index in range(len(texts)):
                self._encode(texts.slice(index, 1), index)
            raise


def load_tokenizer(spec: Any, *, eos: bool | int | str = True, engine: str | None = None) -> Tokenizer:
    if engine is not None:
        one_of("engine", engine, ["fastokens"])
    opened = open_spec(spec)
    runner = opened.engine if engine is None else on_fastokens(opened.name, opened.engine)
    return Tokenizer(opened.name, runner, _suffix(opened, eos))


def _suffix(spec: Spec, eos: Any) -> tuple[int, ...]:
    engine = spec.engine
    if eos is False or (eos is True and engine.suffix):
        return engine.suffix
    if eos is True:
        end = spec.token("eos_token")
        if end is None:
            listed = ", ".join(map(repr, itertools.islice(engine.specials, 8))) or "none"
            raise ConfigError(
                f"The tokenizer {spec.name} does not say which token ends a document. Name it with "
                f'eos="<token>" or eos=<id>, or pass eos=False to add none. Special tokens: {listed}.'
            )
    elif isinstance(eos, str):
        end = engine.token_id(eos)
        if end is None:
            raise ConfigError(f"eos={eos!r} is not a token of {spec.name}. {suggest(eos, engine.specials)}")
    elif hasattr(eos, "__index__") and not isinstance(eos, np.bool_):
        end = operator.index(eos)
        if not (0 <= end < 2**31 and engine.knows(end)):
            raise ConfigError(f"eos={end} is not a token id of {spec.name}.")
    else:
        raise ConfigError(f"eos must be True, False, a token or a token's id, not {eos!r}.")
    return engine.suffix if engine.suffix[-1:] == (end,) else (*engine.suffix, end)


def token_lists(values: Ints, offsets: Ints) -> pa.LargeListArray:
    """Wraps int32 values and int64 offsets without a copy, and without pa.array, which imports pandas."""
    child = pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values)])
    buffers = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.large_list(pa.int32()), len(offsets) - 1, buffers, children=[child])


def decode(engine: Backend, ids: Iterable[Any]) -> str:
    """Special tokens are shown. Ids that are no token, such as a label's -100, are left out."""
    return engine.decode([each for each in map(int, ids) if 0 <= each < 2**31 and engine.knows(each)])
