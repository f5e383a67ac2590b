"""YAML in which every value knows its line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from plait.errors import ConfigError, character_name, suggest
from plait.redact import redacted

_TAG = "tag:yaml.org,2002:"
# With its aliases expanded, a recipe may have so many values and characters, and ten more for each character written.
_MOST_VALUES, _MOST_CHARACTERS = 100_000, 4_000_000

# Spaces that YAML takes for letters, and characters of no width. Text that is copied from a page brings them.
_BLANK = "[\xa0\xad\u034f\u061c\u1680\u180e\u2000-\u200f\u202a-\u202f\u205f-\u206f\u2800\u3000\u3164\ufeff]"
_AT_START, _AT_END = re.compile(f"[-:]?({_BLANK})"), re.compile(f"({_BLANK})$")
# Where a key or an item may begin, there are also look-alikes of the colon and of the dash.
_IN_KEY = re.compile(f"[^ :]*:({_BLANK})|[a-z_]+([\u02d0\u2236\ua789\ufe55\uff1a])|([\u2010-\u2015\u2022\u2212]) ")


class _LookAlike(Exception):
    """Its arguments are the line and the character."""


class _YamlLoader(yaml.SafeLoader):
    """YAML 1.2's scalars. By the older rules, 1e-3 is text, `no` is false and 010 is eight."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012

    def fetch_plain(self) -> None:
        """Checks unquoted text, since the error that a look-alike causes may come lines later, or never."""
        may_be_key = self.allow_simple_key
        super().fetch_plain()
        token: Any = self.tokens[-1]
        if found := _AT_START.match(token.value) or (may_be_key and _IN_KEY.match(token.value)):
            raise _LookAlike(token.start_mark.line + 1, "".join(found.groups("")))
        if found := _AT_END.search(token.value):
            raise _LookAlike(token.end_mark.line + 1, found[1])


for _type, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9](_?[0-9])*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)|\.nan",
    "merge": r"<<",
}.items():
    _YamlLoader.add_implicit_resolver(_TAG + _type, re.compile(rf"({_pattern})\Z"), None)


@dataclass(frozen=True)
class Value:
    file: Path
    line: int
    node: yaml.Node

    @property
    def is_dict(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def plain(self) -> Any:
        try:
            return _YamlLoader("").construct_document(self.node)
        except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
            raise self.error(f"{_problem(error)}. A recipe holds plain data.") from None

    def shown(self) -> str:
        return f"{redacted(self.plain())!r:.80}"

    @property
    def length(self) -> int:
        """Its characters as it is written, with aliases as they stand."""
        return int(self.node.end_mark.index - self.node.start_mark.index)

    def items(self) -> list[Value]:
        return [Value(self.file, node.start_mark.line + 1, node) for node in self.node.value]

    def entries(self, what: str, keys: Iterable[str] | None = None) -> dict[str, Value]:
        if not self.is_dict:
            raise self.error(f"{what} must be `key: value` pairs, not {self.shown()}.")
        found = {key.value: Value(self.file, key.start_mark.line + 1, node) for key, node in self.node.value}
        if keys is not None:
            refuse_others(found, what, keys)
        return found

    def error(self, message: str, *more_lines: str) -> ConfigError:
        return ConfigError(f"{self.file}, line {self.line}: {message}", *more_lines)

    @contextmanager
    def locate_errors(self, parts: Mapping[str, Value] | None = None, only_parts: bool = False) -> Iterator[None]:
        """Gives a ConfigError the line of the part that it is about. These blocks must not be nested.

        If that is no part, it gets this value's line, or with `only_parts` no line at all.
        """
        try:
            yield
        except ConfigError as error:
            culprit = (parts or {}).get(error._subject or "", self)
            if only_parts and culprit is self:
                raise
            raise culprit.error(*str(error).split("\n")) from error.__cause__


def refuse_others(entries: Mapping[str, Value], what: str, keys: Iterable[str]) -> None:
    known = list(keys)
    for key, value in entries.items():
        if key not in known:
            raise value.error(f"{what} has no key {key!r}. {suggest(key, known)}")


def read_document(file: Path) -> Value:
    try:
        with file.open("rb") as stream:
            node = yaml.compose(stream, _YamlLoader)
        if node is None:
            raise ConfigError(f"The recipe {file} is empty.")
        root = Value(file, node.start_mark.line + 1, node)
        _check(root, {}, 10 * root.length)
    except OSError as error:
        raise ConfigError(f"Cannot read the recipe {file}: {error.strerror}.") from None
    except _LookAlike as found:
        line, character = found.args
        raise ConfigError(
            f"{file}, line {line}: this has {character_name(character)}, which YAML takes for a letter. Type the line "
            "again, or put quotes around text that is meant to have it."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        advice = ""
        if file.suffix.lower() not in (".yaml", ".yml", ".json", ""):
            advice = " If it is data, give it to plait.read or `plait inspect`, or name it in a recipe."
        elif error.context == "while scanning an alias":
            advice = " A glob that starts with * needs quotes."
        raise ConfigError(f"{file}, line {line}: this is not YAML: {_problem(error)}{began}.{advice}") from None
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode" and error.character:  # it is text, but for a control character
            data = file.read_bytes()
            text = data.decode(json.detect_encoding(data), "replace")
            line, name = text.count("\n", 0, error.position) + 1, character_name(chr(error.character))
            raise ConfigError(f"{file}, line {line}: this has {name}, which YAML does not allow. Delete it.") from None
        raise ConfigError(f"{file} is not a recipe: it is not text in UTF-8 or UTF-16.") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply, or an alias in it holds itself.") from None
    return root


def _problem(error: Exception) -> str:
    """PyYAML's words, without the name of an alias or a tag. That may be a password which lacks its quotes."""
    return re.sub(
        r"(alias|tag|tag handle) '(?!tag:yaml).*",
        r"\1. Text that starts with * or ! needs quotes",
        str(getattr(error, "problem", error)),
    )


def _check(value: Value, sizes: dict[int, tuple[int, int]], extra: int) -> tuple[int, int]:
    """Refuses doubled keys, applies `<<` merges, and counts the values and the characters."""
    node = value.node
    if isinstance(node, yaml.ScalarNode):
        return 1, len(node.value)
    if id(node) in sizes:
        return sizes[id(node)]
    children = node.value if value.is_list else [child for pair in node.value for child in pair]
    found = [_check(Value(value.file, each.start_mark.line + 1, each), sizes, extra) for each in children]
    size = 1 + sum(values for values, _ in found), sum(characters for _, characters in found)
    for count, most, noun in zip(size, (_MOST_VALUES, _MOST_CHARACTERS), ("values", "characters"), strict=True):
        if count > most + extra:
            raise value.error(f"with its aliases, this holds over {most:,} {noun}. Put data in files of its own.")
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            here = replace(value, line=key.start_mark.line + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise here.error("a key must be a name or a number.")
            if key.value in seen:
                raise here.error(f"{key.value!r} is given twice.")
            seen.add(key.value)
        _YamlLoader("").flatten_mapping(node)
    sizes[id(node)] = size
    return size
