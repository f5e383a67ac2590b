"""Keys and permutations from plait's own hash: NumPy does not promise its generators' streams."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import xxhash

Ints = npt.NDArray[np.int64]
Keys = npt.NDArray[np.uint64]

GOLDEN = 0x9E3779B97F4A7C15  # the golden ratio's fraction, in 64-bit fixed point


def key_of(*parts: int | str) -> int:
    """A 64-bit key. Parts are framed, so (1, 23), (12, 3) and ("1", 23) all differ."""
    framed = "".join(f"{len(part)}:{part}" if isinstance(part, str) else f"{int(part)};" for part in parts)
    return xxhash.xxh3_64_intdigest(framed.encode("utf-8", "surrogatepass"))


def hashes(key: int | Keys, counters: Ints) -> Keys:
    """SplitMix64's output at each counter. For one key, different counters never collide."""
    x: Keys = (counters + 1).astype(np.uint64) * np.uint64(GOLDEN) + np.asarray(key, np.uint64)
    x ^= x >> 30
    x *= 0xBF58476D1CE4E5B9
    x ^= x >> 27
    x *= 0x94D049BB133111EB
    x ^= x >> 31
    return x


def permutation(key: int | Keys, size: int) -> Ints:
    """A uniform permutation of range(size); keys of shape [n, 1] give n of them."""
    # Each hash carries its index in its low bits: sorting values is three times as fast as an argsort.
    indices, low = np.arange(size), np.uint64((1 << (size - 1).bit_length()) - 1)
    keys = hashes(key, indices)
    keys &= ~low
    keys |= indices.view(np.uint64)
    keys.sort()
    keys &= low
    return keys.view(np.int64)
