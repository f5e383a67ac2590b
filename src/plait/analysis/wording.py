"""Numbers and long texts, written for people."""

import math


def byte_size(count: float) -> str:
    power = min(5, int(math.log10(max(1, count)) // 3))
    return f"{count / 1000**power:.{1 if power else 0}f} {['bytes', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}... ({len(text) - length:,} more characters)"
