"""Telling a file's format from `format=`, its suffix and its first bytes.

Compression, Parquet, Arrow, tar and JSON are known by their content, whatever the suffix says. Other text goes by its
suffix; without one, it is a table only if it clearly has a header and columns. A file named like tokens is plain text
only with `format="text"`. With `format=` no other format is tried, except that "json" and "jsonl" each accept both.
"""

from __future__ import annotations

import re
from contextlib import suppress

import pyarrow as pa

from plait.errors import DataError
from plait.formats import unpack
from plait.formats.base import FileFormat, ScanOptions
from plait.formats.dialect import looks_like_table
from plait.formats.jsonl import INDENTED, SPACE, load
from plait.formats.options import encoding_option, option_hint
from plait.formats.records import BOM
from plait.formats.registry import BUILT_IN, Formats
from plait.io.file import HEAD_BYTES, File
from plait.io.store import base_name

_JSON = BUILT_IN["json"], BUILT_IN["jsonl"]  # each is read under the name or suffix of the other too
_LFS = b"version https://git-lfs.github.com/spec/"
_FOREIGN = re.compile(
    rb"PK\x03\x04|%PDF-|\x89PNG|\xff\xd8\xff|\x80[\x02-\x05]|\x04\x22\x4d\x18|.{257}ustar[ \0]", re.DOTALL
)


def detect(file: File, named: FileFormat | None, options: ScanOptions, registered: Formats) -> tuple[FileFormat, File]:
    """A file's format, and the file as that format is to see it.

    `named` is the format that `format=` gives, and else the one that the suffix gives. Signatures and clear JSON
    outweigh a built-in suffix, and any suffix outweighs guesses. Only a text format's files are converted.
    """
    forced = options.format is not None
    binary = named if named and not named.is_text else None
    has_suffix = binary and base_name(file.url).lower().endswith(binary.suffixes)
    if binary and binary.end_magic and has_suffix and file.tail().endswith(binary.end_magic):
        return binary, file
    data = unpack.decompressed(file, binary)
    refuse_lfs_pointer(file, data.head())
    # A binary format without a signature may begin like any other.
    is_certain = named and (forced or named.provider != "built-in" or (binary and not binary.magic))
    format = named if is_certain else _by_signature(data.head(), registered)
    if format and not format.is_text:
        return format, data

    text = unpack.as_plain_text(data, encoding_option(options.format_options))
    if format and format not in _JSON:
        return format, text
    if "field" in options.format_options and named in (None, *_JSON):
        return BUILT_IN["json"], text
    format = _by_text(text, named, forced, registered)
    return format, text if format.is_text else data


def refuse_lfs_pointer(file: File, head: bytes) -> None:
    if head.startswith(_LFS) and len(head) < 1024:
        raise DataError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def _by_signature(head: bytes, registered: Formats) -> FileFormat | None:
    candidates = [*{**BUILT_IN, **registered}.values(), *BUILT_IN.values()]
    candidates.sort(key=lambda each: each is BUILT_IN["tar"])  # a registered format may be a kind of tar
    # Text can begin with "PAR1" too, so a built-in signature counts only in a head that is binary.
    matching = (each for each in candidates if each.has_signature(head))
    return next((each for each in matching if each.provider != "built-in" or b"\0" in head), None)


def _by_text(file: File, named: FileFormat | None, forced: bool, registered: Formats) -> FileFormat:
    """Chooses among the built-in formats, for a file that has no known signature."""
    head = file.head()
    if _FOREIGN.match(head) or (head.count(b"\0") * 10 > len(head) * (1 if named else 0) and head[:1] != b"{"):
        if named and not named.is_text:
            return named
        if not named and _is_arrow(head):
            return BUILT_IN["arrow"]
        raise DataError(
            f"{file.name} is not in a format that plait knows ({', '.join({**BUILT_IN, **registered})}). Convert it, "
            "leave it out with a glob, or use register_format(). If it is UTF-16 text without a byte-order mark, "
            f"pass {option_hint(encoding='utf-16-le')}. If it is big-endian, "
            f"pass {option_hint(encoding='utf-16-be')}."
        )
    text = head.removeprefix(BOM).lstrip(SPACE)
    json_named = named in _JSON
    if re.match(rb'\[\s*\{\s*["}]', text) or (json_named and re.match(rb"\[\s*\]\s*\Z", text)):
        return BUILT_IN["json"]
    if _has_objects(text, cut=len(head) >= HEAD_BYTES):
        return BUILT_IN["jsonl"]
    if json_named and INDENTED.match(text):
        return BUILT_IN["jsonl"]
    if named and named.is_text and not json_named:
        return named
    if not forced and not text.startswith((b"{", b"[")) and looks_like_table(head):
        return BUILT_IN["csv"]
    if json_named:
        return BUILT_IN["json" if text.startswith(b"[") and named is BUILT_IN["json"] else "jsonl"]
    return named or BUILT_IN["text"]


def _is_arrow(head: bytes) -> bool:
    """Streams from before Arrow 0.15 have no signature."""
    with suppress(pa.ArrowException, OSError, EOFError):
        return pa.ipc.read_schema(pa.py_buffer(head)) is not None
    return False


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
