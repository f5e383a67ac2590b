"""The values of the built-in formats' options, and the advice that leads to them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from plait.errors import ConfigError, column_names, flag, one_of
from plait.formats.inference import CELL_TYPES

_PYTHON_TYPES = {"int": "int64", "float": "float64", "str": "string"}


def option_hint(**options: Any) -> str:
    """The argument that gives these options, for a message. It is both Python and YAML."""
    entries = (
        f'"{name}": {value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)}'
        for name, value in options.items()
    )
    return f"format_options={{{', '.join(entries)}}}"


OTHER_ENCODING = f"If the file has another encoding, name it, as in {option_hint(encoding='cp1252')}."
PLAIN_QUOTES = f"If quotes are plain characters in this file, pass {option_hint(quoting=False)}."
EITHER_QUOTES = f"{PLAIN_QUOTES} If they enclose cells, pass {option_hint(quoting=True)}."
OTHER_SEPARATOR = f"If the file has another separator, name it, as in {option_hint(separator=';')}."
AS_RECORDS = 'If pandas wrote it, save it again with to_json(orient="records", lines=True).'


def _wrong(name: str, wanted: str, value: Any) -> ConfigError:
    return ConfigError(f'format_options["{name}"] must be {wanted}, not {value!r}.')


def encoding_option(options: Mapping[str, Any]) -> str | None:
    if "encoding" not in options:
        return None
    with suppress(LookupError, TypeError, ValueError):
        "a".encode(options["encoding"])
        return str(options["encoding"])
    raise _wrong("encoding", 'one of Python\'s text encodings, such as "cp1252"', options["encoding"])


def field_option(options: Mapping[str, Any]) -> str | None:
    if not isinstance(options.get("field", ""), str):
        raise _wrong("field", "the key that holds the records", options["field"])
    return options.get("field")


def json_columns(options: Mapping[str, Any]) -> list[str]:
    columns = options.get("json", [])
    return [] if columns == [] else list(column_names('format_options["json"]', columns))


def names_option(options: Mapping[str, Any]) -> list[str] | None:
    if "names" not in options:
        return None
    if isinstance(options["names"], dict) or "" in (given := column_names('format_options["names"]', options["names"])):
        raise _wrong("names", "a list with a name for each column", options["names"])
    return list(given)


def separator_option(options: Mapping[str, Any]) -> str | None:
    value = options.get("separator", ",")
    if not (isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\0\r\n'):
        raise _wrong("separator", "one ASCII character other than a quote or a line break", value)
    return options.get("separator")


def flag_option(options: Mapping[str, Any], name: str) -> bool | None:
    return flag(f'format_options["{name}"]', options[name]) if name in options else None


def decimal_option(options: Mapping[str, Any]) -> str | None:
    return one_of('format_options["decimal"]', options["decimal"], [".", ","]) if "decimal" in options else None


def hashed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a built-in format that are part of the fingerprint.

    The others only spell out what plait once assumed, so that states from that time load with them.
    """
    assumed = {"header": True, "adjacent": True, "skip_spaces": False, "decimal": "."}
    return {name: value for name, value in options.items() if name not in assumed or value != assumed[name]}


def types_option(options: Mapping[str, Any]) -> dict[str, str]:
    """For each column that is given a type, its key in `CELL_TYPES`."""
    given = options.get("types", {})
    if not isinstance(given, dict):
        raise _wrong("types", 'a dict such as {"score": "float64"}', given)
    for name, dtype in given.items():
        one_of(f'format_options["types"][{name!r}]', dtype, [*CELL_TYPES, *_PYTHON_TYPES])
    return {name: _PYTHON_TYPES.get(dtype) or dtype for name, dtype in given.items()}
