"""How shards are named: lists in braces, and the files that other tools leave beside tars."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import product

from plait.errors import ConfigError
from plait.formats.registry import BUILT_IN, format_for
from plait.io.file import File

_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")
_MOST_PATHS = 10**6
_SHARD = re.compile(r"(.*)\.(tar(\.\w+)?|tgz)", re.IGNORECASE)


def expanded(path: str) -> list[str]:
    """The paths that `{008..011}` and `{a,b}` stand for, as in a shell. Any other brace is a plain character."""
    pieces = _BRACES.split(path)
    ends = {i: piece.split("..") for i, piece in enumerate(pieces) if i % 2 and "," not in piece}
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ends.values()) > _MOST_PATHS:
        raise ConfigError(f"{path} stands for over {_MOST_PATHS:,} paths. Check its ranges, or use a glob.")
    choices = [
        _numbers(*ends[i]) if i in ends else each.split(",") if i % 2 else [each] for i, each in enumerate(pieces)
    ]
    return list(map("".join, product(*choices)))


def _numbers(first: str, last: str) -> list[str]:
    width = max(len(first), len(last)) if any(re.match("0.", end) for end in (first, last)) else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


def beside_shards(files: Sequence[File], format: str | None) -> set[str]:
    """Where Energon, DALI and img2dataset would keep their notes on the tars among these files.

    They are not `Sidecar`s, since they are never read, and have no part in the fingerprint.
    """
    shards = (_SHARD.fullmatch(file.url) for file in files if file.size and ".t" in file.url.lower())
    return {
        url
        for shard in shards
        if shard and shard[2].lower() != "tar.idx" and format_for(shard[0], format) is BUILT_IN["tar"]
        for url in (f"{shard[0]}.idx", f"{shard[1]}.idx", f"{shard[1]}.parquet", f"{shard[1]}_stats.json")
    }
