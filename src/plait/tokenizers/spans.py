"""Tokenizes texts, and turns spans of their characters into spans of their tokens.

tokenizers 1.0 gives no offsets. So for each edge of a span, the text that leads up to it (its "lead") is encoded too.
The edge lies where the lead's ids stop agreeing with those of the whole text. A tokenizer starts afresh at each special
token, so a lead need only start at the nearest one. In a chat, most leads are then the same few words.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np

from plait.order.grouping import offsets_of
from plait.runtime.executor import parallel_map
from plait.tokenizers.backends import Backend, Encoded, IntArray
from plait.tokenizers.sanitize import any_of

Span = tuple[int, int]  # a start and a stop
_Texts = list[tuple[str, list[Span]]]
_Lead = tuple[int, str]  # the token at which it starts, and its text


class SpanEncoder:
    def __init__(self, backend: Backend, encode: Callable[[list[str]], Encoded]) -> None:
        self._backend, self._encode_texts = backend, encode
        self._special = re.compile(any_of(backend.specials))
        self._is_special = np.zeros(max(backend.specials.values(), default=-1) + 2, bool)  # the last for all higher ids
        self._is_special[list(backend.specials.values())] = True

    def encode(self, batches: Iterable[_Texts], threads: int) -> Iterator[tuple[IntArray, list[Span]]]:
        """Each text's ids, and the tokens that overlap each of its spans that is not empty.

        Other threads only tokenize. The rest holds the GIL, and is quickest if this thread does all of it.
        """

        def tokenized(texts: _Texts) -> tuple[_Texts, list[IntArray]]:
            return texts, self._encode([text for text, _ in texts])

        for texts, wholes in parallel_map(tokenized, batches, threads):
            yield from self._located(texts, wholes)

    def _located(self, texts: _Texts, wholes: list[IntArray]) -> Iterator[tuple[IntArray, list[Span]]]:
        leads = [self._leads(text, spans, whole) for (text, spans), whole in zip(texts, wholes, strict=True)]
        distinct = list({lead for each in leads for _, lead in each})
        ids = {lead: each.tolist() for lead, each in zip(distinct, self._encode(distinct), strict=True)}
        for whole, each in zip(wholes, leads, strict=True):
            edges = [self._edge(whole, anchor, ids[lead]) for anchor, lead in each]
            yield whole, [(start, stop) for (start, _), (_, stop) in zip(edges[::2], edges[1::2], strict=True)]

    def _encode(self, texts: list[str]) -> list[IntArray]:
        ids, lengths = self._encode_texts(texts)
        ids = ids.astype(np.int32, copy=False)
        return [ids[start:stop] for start, stop in pairwise(offsets_of(lengths.astype(np.int64)).tolist())]

    def _leads(self, text: str, spans: list[Span], whole: IntArray) -> list[_Lead]:
        found = list(self._special.finditer(text))
        places = np.flatnonzero(self._is_special.take(whole, mode="clip"))
        characters, tokens = [0], [0]
        if whole[places].tolist() == [self._backend.specials[match[0]] for match in found]:
            characters += [match.start() for match in found]
            tokens += places.tolist()
        edges = [edge for start, stop in spans if start < stop for edge in (start, stop)]
        nearest = [bisect.bisect_right(characters, edge) - 1 for edge in edges]
        return [(tokens[at], text[characters[at] : edge]) for at, edge in zip(nearest, edges, strict=True)]

    def _edge(self, whole: IntArray, anchor: int, lead: list[int]) -> tuple[int, int]:
        """How many tokens end before an edge, and how many begin before it. They differ if a token straddles it."""
        there = whole[anchor : anchor + len(lead)].tolist()
        if there == lead[: len(there)]:
            return anchor + len(there), anchor + len(there)
        agreed = next(at for at, token in enumerate(there) if token != lead[at])
        # The same text may be cut otherwise: GPT-2 has one token for two line breaks at the end, and two before a
        # word. So from here on texts are compared, with a token of context since decoders strip a leading space.
        first, before = max(agreed - 1, 0), anchor + agreed
        rest = self._backend.decode(lead[first:])
        while before < len(whole) and rest.startswith(text := self._backend.decode(whole[anchor + first : before + 1])):
            before += 1
            if text == rest:
                return before, before
        return before, before + 1
