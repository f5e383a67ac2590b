"""What identifies a tokenizer in saved states. After any change here, those states would be refused.

tokenizers 1.0 rewrites a file's normalizers and splitting rules into other components than 0.23 has, so
they cannot be compared as written. The tables (vocabulary, merges, added tokens) and patterns are hashed,
and the rest is known by what it does to the probes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

# Only characters that Unicode has long had, so that newer tables in a library change nothing.
PROBES = [
    "The quick brown fox isn't Jumping; THEY'RE sure it's O'Neil's camelCaseName, we'LL see.",
    "1 12 123 1234 1234567 2000 100000 3.14159 1,000 -42 x86_64 a1b2  7   89\t0 \u00b2 \u00bd \u0663\u0664",
    "  two  spaces   three\ttab\t\ttabs \n line\n\nlines\r\nreturn.\n\n    indented\n        twice  \n",
    "f(x) = {a: [b, c]}; a+b*c/d <= e_f... (\"q\") `r` ``s'' -- #t @u $v 5% ^&|~\\ http://w.org/x?y=z!?",
    "Caf\u00e9 Cafe\u0301 \u00c5NGSTR\u00d6M stra\u00dfe \ufb01n \uff21\uff22 \u201cq\u201d \u2014 it\u2019s\u2026",
    "\u4e2d\u6587\u5b57\u3002 \u3053\u3093\u306b\u3061\u306f \ud55c\uad6d\uc5b4 \U0001f600 \u20ac",
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u0391\u03b8\u03ae\u03bd\u03b1 \u0633\u0644\u0627\u0645 \u0939\u093f\u0902",
    "no\u00a0break wide\u3000space zero\u200bwidth bell\x07 " + "long" * 30,
    " ",
    "",
]


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(parts))


def tokens_of(model: dict[str, Any]) -> dict[str, int]:
    """The vocabulary of a tokenizer.json's model. Unigram's is a list of [token, score]."""
    tokens = model["vocab"]
    return tokens if isinstance(tokens, dict) else {token: index for index, (token, _) in enumerate(tokens)}


def describe_json(json: bytes, added_ids: dict[str, int]) -> object:
    """The tables of a tokenizer.json, the same whichever version wrote it."""
    file = msgspec.json.decode(json)
    model = file["model"]
    vocabulary, scores = tokens_of(model) | added_ids, b""
    if isinstance(model["vocab"], list):  # a round trip can move a double's last digit
        scores = np.array([score for _, score in model["vocab"]], "<f4").tobytes()
    tokens = sorted(vocabulary)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges") or ()]
    added = sorted(
        (each["content"], *(bool(each.get(key)) for key in ("single_word", "lstrip", "rstrip", "normalized")))
        for each in file.get("added_tokens") or ()
    )
    options = [bool(model.get(key)) for key in ("byte_fallback", "ignore_merges")]
    ids = list(map(vocabulary.get, tokens))
    patterns = [*_patterns(file.get("normalizer")), *_patterns(file.get("pre_tokenizer"))]
    return tokens, ids, scores, merges, added, options, patterns


def _patterns(rule: dict[str, Any] | None) -> Iterator[tuple[str, str | None]]:
    """The patterns of Replace and Split rules. They are hashed because the probes may never match them."""
    rule = rule or {}
    for each in rule.get("normalizers") or rule.get("pretokenizers") or ():
        yield from _patterns(each)
    for pattern in rule.get("pattern", {}).values():
        # 1.0 writes ByteLevel and Metaspace as patterns, and 0.23 does not. Those are skipped, so that both agree.
        if isinstance(pattern, dict):
            pattern = pattern["pattern"] if pattern.get("syntax") == "oniguruma" else " "
        if pattern not in (" ", "\u2581"):
            yield pattern, rule.get("content")
