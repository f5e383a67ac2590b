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

from plait.errors import ConfigError, RowError, first_bad_row, one_of, suggest
from plait.order.grouping import offsets_of
from plait.rows.buffers import to_arrow
from plait.tokenizers.backends import Backend, Encoded
from plait.tokenizers.fastokens import on_fastokens
from plait.tokenizers.fingerprint import digest
from plait.tokenizers.resolve import ResolvedTokenizer, resolve
from plait.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: Backend
    original: Backend  # which has the special tokens even if `backend` does not
    suffix: tuple[int, ...]  # follows every document

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.backend.fingerprint, self.backend.prefix, self.suffix)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.name, self.original.vocabulary_digests)

    def encode(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        """Raises RowError for a document that the tokenizer cannot take. Threads may call it at once."""
        try:
            ids, lengths = self._encode(texts)
        except RowError as error:
            found = first_bad_row(len(texts), lambda count: self._encode(texts[:count]), RowError)
            # If no document fails again, the error was transient. It is still raised, but names no row.
            raise (found[1] if found else error.__cause__ or error) from None
        return pa.LargeListArray.from_arrays(to_arrow(offsets_of(lengths.astype(np.int64))), to_arrow(ids))

    def decode(self, ids: Iterable[int]) -> str:
        return self.original.decode(ids)

    def _encode(self, texts: pa.LargeStringArray) -> Encoded:
        """A failure is blamed on the last document, which is right for the shortest prefix that fails."""
        try:
            return self.backend.encode_documents(texts, (self.backend.prefix, self.suffix))
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            raise RowError(len(texts) - 1, f"the tokenizer {self.name} cannot encode it: {error}") from error


def load_tokenizer(
    spec: Any, *, eos: bool | int | str = True, engine: str | None = None, parse_special: bool = True
) -> Tokenizer:
    if engine is not None:
        one_of("engine", engine, ["fastokens"])
    resolved = resolve(spec)
    backend = original = resolved.backend
    if not parse_special:
        backend = backend.literal(backend.specials)
    if engine is not None:
        backend = on_fastokens(resolved.name, backend)
    return Tokenizer(resolved.name, backend, original, _suffix(resolved, eos))


def _suffix(resolved: ResolvedTokenizer, eos: Any) -> tuple[int, ...]:
    name, backend = resolved.name, resolved.backend
    if eos is False or (eos is True and backend.suffix):
        return backend.suffix
    if eos is True:
        end = resolved.token("eos_token")
        if end is None:
            listed = ", ".join(map(repr, itertools.islice(backend.specials, 8))) or "none"
            raise ConfigError(
                f"The tokenizer {name} does not say which token ends a document. Name it with "
                f'eos="<token>" or eos=<id>, or pass eos=False to add none. Special tokens: {listed}.'
            )
    elif isinstance(eos, str):
        end = backend.token_id(eos)
        if end is None:
            raise ConfigError(f"eos={eos!r} is not a token of {name}. {suggest(eos, backend.specials)}")
    elif hasattr(eos, "__index__") and not isinstance(eos, np.bool_):
        end = operator.index(eos)
        if not backend.is_token(end):
            raise ConfigError(f"eos={end} is not a token id of {name}.")
    else:
        raise ConfigError(f"eos must be True, False, a token or a token's id, not {eos!r}.")
    return backend.suffix if backend.suffix[-1:] == (end,) else (*backend.suffix, end)
