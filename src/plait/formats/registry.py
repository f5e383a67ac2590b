"""The known formats, and telling which one a file is."""

from __future__ import annotations

from plait.errors import ConfigError, DataError
from plait.formats.arrow import Arrow
from plait.formats.base import Codec, Contents, Format
from plait.formats.jsonl import JsonLines
from plait.formats.outside import Outside
from plait.formats.parquet import Parquet

CODECS: dict[str, Codec] = {codec.name: codec for codec in (JsonLines(), Parquet(), Arrow())}


def register_format(format: type[Format]) -> type[Format]:
    CODECS[format.name] = Outside(format())
    return format


def detect(file: Contents, suffix: str, format: str | None, codecs: dict[str, Codec]) -> Codec:
    if format:
        return codecs[format]
    head = file.head()
    return next((codec for codec in codecs.values() if head.startswith(codec.magic)), codecs["jsonl"])
