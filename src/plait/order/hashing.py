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
    x = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN) + np.asarray(key, np.uint64)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def permutation(key: int | Keys, size: int) -> Ints:
    """A uniform permutation of range(size); keys of shape [n, 1] give n of them."""
    return np.argsort(hashes(key, np.arange(size)), axis=-1)
