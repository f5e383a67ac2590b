"""How far two sequences agree."""

from __future__ import annotations

import bisect
from collections.abc import Sequence


def common_prefix_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Of two strings, or two lists. Python 3.15 deprecates os.path.commonprefix."""
    most = min(len(one), len(other))
    return bisect.bisect_left(range(1, most + 1), True, key=lambda size: one[:size] != other[:size])
