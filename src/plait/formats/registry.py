"""The known formats, and telling which one a file is."""

from __future__ import annotations

import re
from collections.abc import Mapping

from plait.errors import ConfigError, DataError
from plait.formats.arrow import Arrow
from plait.formats.base import HEAD_BYTES, Contents, FileFormat, Format
from plait.formats.csv import Csv
from plait.formats.dialect import looks_like_table
from plait.formats.json_array import JsonArray
from plait.formats.jsonl import SPACE, JsonLines, load
from plait.formats.parquet import Parquet
from plait.formats.plugin import PluginFormat
from plait.formats.records import BOM, TextFormat
from plait.formats.text import Text

_TABLES = Csv("csv", ",", (".csv",)), Csv("tsv", "\t", (".tsv", ".tab"))
CODECS: dict[str, FileFormat] = {
    codec.name: codec for codec in (JsonLines(), JsonArray(), Parquet(), Arrow(), *_TABLES, Text())
}

_LFS = b"version https://git-lfs.github.com/spec/"
_FOREIGN = re.compile(
    rb"PK\x03\x04|%PDF-|\x89PNG|\xff\xd8\xff|\x80[\x02-\x05]|\x04\x22\x4d\x18|.{257}ustar[ \0]", re.DOTALL
)


def register(format: type[Format]) -> None:
    if not (isinstance(format, type) and issubclass(format, Format)) or format.__abstractmethods__:
        raise ConfigError(f"register_format takes a subclass of Format that has a read method, not {format!r}.")
    name = getattr(format, "name", None)
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{format.__name__}.name must be a string, not {name!r}.")
    if not isinstance(format.suffixes, tuple | list) or not all(
        re.fullmatch(r"\.\w+", str(s)) for s in format.suffixes
    ):
        raise ConfigError(f'{format.__name__}.suffixes must be a tuple such as (".orc",), not {format.suffixes!r}.')
    if not isinstance(format.magic, tuple | list) or not all(isinstance(m, bytes) and m for m in format.magic):
        raise ConfigError(f'{format.__name__}.magic must be a tuple such as (b"ORC",), not {format.magic!r}.')
    codec = PluginFormat(format())
    for other in CODECS.values():
        if isinstance(other, PluginFormat) and other.name == name and other.origin == codec.origin:
            continue  # the same class, from a notebook's cell that ran again
        for taken in {name} & {other.name} | set(codec.suffixes) & set(other.suffixes):
            raise ConfigError(f"{taken!r} already belongs to the format {other.name!r}. Choose another.")
    CODECS[name] = codec


def detect(file: Contents, suffix: str, format: str | None, codecs: Mapping[str, FileFormat]) -> FileFormat:
    """Signatures and clear JSON outweigh the suffix; the suffix outweighs guesses."""
    head = file.head()
    if head.startswith(_LFS) and len(head) < 1024:
        raise DataError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if format not in (None, "json", "jsonl"):
        return codecs[str(format)]
    named = codecs[format] if format else next((c for c in codecs.values() if suffix in c.suffixes), None)
    if not format:
        for codec in codecs.values():
            if head.startswith(codec.magic) and (isinstance(codec, PluginFormat) or b"\0" in head):
                return codec
    if isinstance(named, PluginFormat):
        return named
    declares_types = named is not None and not isinstance(named, TextFormat)
    if _FOREIGN.match(head) or (head.count(b"\0") * 10 > len(head) * (1 if named else 0) and head[:1] != b"{"):
        if named and declares_types:
            return named
        raise DataError(
            f"{file.name} is not in a format that plait knows ({', '.join(codecs)}; text in UTF-8, or in UTF-16 "
            "with a byte-order mark). Convert it, leave it out with a glob, or use register_format()."
        )

    text = head.removeprefix(BOM).lstrip(SPACE)
    json_named = named is not None and named.name in ("json", "jsonl")
    if re.match(rb'\[\s*\{\s*["}]', text) or (json_named and re.match(rb"\[\s*\]\s*\Z", text)):
        return codecs["json"]
    if _has_objects(text, cut=len(head) >= HEAD_BYTES):
        return codecs["jsonl"]
    if json_named and re.match(rb'\{[ \t]*\r?\n\s*"', text):
        raise DataError(
            f"{file.name} is a JSON object that spans several lines. Save the rows as an array of objects, "
            "or as one object a line."
        )
    if named and not (declares_types or json_named):
        return named
    if not format and not text.startswith((b"{", b"[")) and looks_like_table(head):
        return codecs["csv"]
    if json_named:
        return codecs["json" if text.startswith(b"[") and named is codecs["json"] else "jsonl"]
    return named or codecs["text"]


def _has_objects(text: bytes, cut: bool) -> bool:
    """Whether at least half of the first lines are JSON objects."""
    lines = [line for line in text.split(b"\n", 40)[:-1] if line.strip(SPACE)]
    if not lines and cut:  # a line longer than the head
        return bool(re.match(rb'\{\s*"[^"]*"\s*:', text))
    return 2 * sum(map(_is_object, lines or [text])) >= max(len(lines), 1)


def _is_object(line: bytes) -> bool:
    try:
        return line.lstrip(SPACE).startswith(b"{") and load(line, 256) is not None
    except ValueError:
        return bool(re.fullmatch(rb'\s*\{\s*"[^"]*"\s*:.*\}\s*', line))  # it is JSON, if bad JSON
