"""The known formats: registering one, and looking one up. A registered name or suffix wins over a built-in one."""

from __future__ import annotations

import re
from collections.abc import Mapping

from plait.errors import ConfigError
from plait.formats.arrow import Arrow
from plait.formats.base import FileFormat, Format
from plait.formats.csv import Csv
from plait.formats.json_array import JsonArray
from plait.formats.jsonl import JsonLines
from plait.formats.mds import Mds
from plait.formats.parquet import Parquet
from plait.formats.plugin import PluginFormat
from plait.formats.tar import Tar
from plait.formats.text import Text
from plait.formats.unpack import suffix_of

Formats = Mapping[str, FileFormat]  # by name

_TABLES = Csv("csv", ",", (".csv",)), Csv("tsv", "\t", (".tsv", ".tab"))
BUILT_IN: Formats = {
    each.name: each for each in (JsonLines(), JsonArray(), Parquet(), Arrow(), *_TABLES, Text(), Tar(), Mds())
}
REGISTERED: dict[str, FileFormat] = {}


def register(cls: type[Format | FileFormat]) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Format | FileFormat)) or cls.__abstractmethods__:
        raise ConfigError(
            "register_format takes a subclass of Format that has a read method, or of FileFormat that has scan and "
            f"decode, not {cls!r}."
        )
    name = getattr(cls, "name", None)
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{cls.__name__}.name must be a string, not {name!r}.")
    if not isinstance(cls.suffixes, tuple | list) or not all(re.fullmatch(r"\.\w+", str(s)) for s in cls.suffixes):
        raise ConfigError(f'{cls.__name__}.suffixes must be a tuple such as (".orc",), not {cls.suffixes!r}.')
    if not isinstance(cls.magic, tuple | list) or not all(isinstance(m, bytes) and m for m in cls.magic):
        raise ConfigError(f'{cls.__name__}.magic must be a tuple such as (b"ORC",), not {cls.magic!r}.')
    if not isinstance(cls.option_names, tuple | list) or not all(isinstance(n, str) for n in cls.option_names):
        raise ConfigError(f'{cls.__name__}.option_names must be a tuple such as ("sheet",), not {cls.option_names!r}.')
    format = cls()
    if isinstance(format, Format):
        format = PluginFormat(format)
    else:
        format.provider = "FileFormat"
    format.suffixes, format.magic = tuple(suffix.lower() for suffix in format.suffixes), tuple(format.magic)
    for other in REGISTERED.values():
        if other.name == name and _class_name(other) == _class_name(format):
            continue  # the same class, from a notebook's cell that ran again
        if taken := {name, *format.suffixes} & {other.name, *other.suffixes}:
            raise ConfigError(f"{min(taken)!r} already belongs to the format {other.name!r}. Choose another.")
    REGISTERED[name] = format


def _class_name(format: FileFormat) -> str:
    cls = type(format.format if isinstance(format, PluginFormat) else format)
    return f"{cls.__module__}.{cls.__qualname__}"


def format_for(file_name: str, name: str | None, registered: Formats = REGISTERED) -> FileFormat | None:
    """The format called `name`, or without one the format that the file's suffix belongs to."""
    if name is not None:
        return registered.get(name) or BUILT_IN.get(name)
    suffix = suffix_of(file_name)
    return next((each for each in (*registered.values(), *BUILT_IN.values()) if suffix in each.suffixes), None)
