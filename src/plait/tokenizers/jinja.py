"""The Jinja that chat templates are written for. It is sandboxed, since templates are downloaded."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from plait.errors import ConfigError

EDGE = "\ufdd0plait-edge\ufdd0"  # of a {% generation %} block. Unicode reserves U+FDD0 for such private use.
# Templates that print today's date get this one, or a resumed run would see other tokens.
_TODAY = datetime.datetime(2025, 1, 1)
_DICT_ATTRIBUTES = frozenset(dir(dict))


@functools.lru_cache(maxsize=32)
def compiled(source: str) -> jinja2.Template:
    """Kept here and not by the caller, since compiled templates cannot be pickled."""
    template = _Sandbox().from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which each render would copy key by key
    return template


def variables_in(source: str) -> set[str]:
    try:
        return jinja2.meta.find_undeclared_variables(compiled(source).environment.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"The chat template is wrong at line {error.lineno}: {error.message}") from error


def literals_in(source: str) -> str:
    """The template's own text and its strings, with a null character between them."""
    tree = compiled(source).environment.parse(source)
    strings = [node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str)]
    return "\0".join(strings + [node.data for node in tree.find_all(jinja2.nodes.TemplateData)])


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's own checks of attributes take most of a render's time. This makes the same choices with less work."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_refuse, strftime_now=lambda form: _TODAY.strftime(form))
        self._safe: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if self._safe.get((type(obj), attribute)) and type(value := getattr(obj, attribute, None)) in (int, bool, str):
            return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr  # all that Jinja's answer depends on
        if key not in self._safe:
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]


class _Generation(jinja2.ext.Extension):
    """Writes EDGE at both ends of {% generation %} ... {% endgeneration %}."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("mark"), [], [], body, lineno=line)

    def mark(self, caller: Callable[[], str]) -> str:
        return EDGE + caller().replace(EDGE, "") + EDGE


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
