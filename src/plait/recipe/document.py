"""YAML in which every value knows its line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from plait.errors import ConfigError, suggest

_TAG = "tag:yaml.org,2002:"
_MOST_VALUES = 1_000_000  # counted with every alias expanded


class _YamlLoader(yaml.SafeLoader):
    """YAML 1.2's scalars. By the older rules, 1e-3 is text, `no` is false and 010 is eight."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012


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
            raise self.error(f"{getattr(error, 'problem', error)}. A recipe holds plain data.") from None

    def items(self) -> list[Value]:
        return [Value(self.file, node.start_mark.line + 1, node) for node in self.node.value]

    def entries(self, what: str, keys: Iterable[str] | None = None) -> dict[str, Value]:
        if not self.is_dict:
            raise self.error(f"{what} must be `key: value` pairs, not {self.plain()!r:.80}.")
        found = {key.value: Value(self.file, key.start_mark.line + 1, node) for key, node in self.node.value}
        if keys is not None:
            refuse_others(found, what, keys)
        return found

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.file}, line {self.line}: {message}")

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
            raise culprit.error(str(error)) from error.__cause__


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
        _check(root, {})
    except OSError as error:
        raise ConfigError(f"Cannot read the recipe {file}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        advice = ""
        if file.suffix.lower() not in (".yaml", ".yml", ".json", ""):
            advice = " If it is data, give it to plait.read or `plait inspect`, or name it in a recipe."
        elif error.context == "while scanning an alias":
            advice = " A glob that starts with * needs quotes."
        raise ConfigError(f"{file}, line {line}: this is not YAML: {error.problem}{began}.{advice}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{file} is not a recipe: it is not text in UTF-8 or UTF-16.") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply, or an alias in it holds itself.") from None
    return root


def _check(value: Value, sizes: dict[int, int]) -> int:
    """Refuses doubled keys, applies `<<` merges, and counts the values."""
    node = value.node
    if id(node) in sizes or isinstance(node, yaml.ScalarNode):
        return sizes.get(id(node), 1)
    children = node.value if value.is_list else [child for _, child in node.value]
    size = 1 + sum(_check(Value(value.file, each.start_mark.line + 1, each), sizes) for each in children)
    if size > _MOST_VALUES:
        raise value.error(f"this holds over {_MOST_VALUES:,} values. Put data in files of its own.")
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
