"""A filter's text as an Arrow expression. Python's parser reads it, and it is never executed."""

from __future__ import annotations

import ast
import operator
from functools import cache, lru_cache, reduce
from typing import Any

import pyarrow as pa

from plait.errors import ConfigError, suggest

_OPERATORS: dict[type, Any] = {
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: left.cast(pa.float64(), safe=False) / right,  # Arrow would round integers
}
_MOST_TERMS = 5000
_EXAMPLE = "such as: score > 0.5 and lang in ['en', 'de'] and utf8_length(text) >= 100"


def expression_of(text: Any) -> Any:
    if not isinstance(text, str):
        raise ConfigError(f"filter takes a condition as text, {_EXAMPLE}")
    return _parsed(text)


@lru_cache(maxsize=64)  # many sources may share one
def _parsed(text: str) -> Any:
    try:
        tree = ast.parse(f"({text}\n)", mode="eval").body
        if _terms(tree) > _MOST_TERMS:
            raise ConfigError(f"A filter can have {_MOST_TERMS:,} terms at most. For many values, write `x in [...]`.")
        return _built(tree)
    except ConfigError:
        raise
    except (
        SyntaxError,
        ValueError,
        TypeError,
        ArithmeticError,
        RecursionError,
        MemoryError,
        pa.ArrowException,
    ) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error) or "it is nested too deeply"
        if isinstance(error, SyntaxError) and "character" not in reason:
            reason = "invalid syntax"  # Python's own words would suggest :=
        raise ConfigError(f"Cannot read the filter {text!r:.200}: {reason}. Write one {_EXAMPLE}") from None


def _terms(node: ast.AST) -> int:
    """A list of values counts as one. In `a < b < c`, b counts twice, as it is computed twice."""
    if isinstance(node, ast.List | ast.Tuple):
        return 1
    twice = set(node.comparators[:-1]) if isinstance(node, ast.Compare) else set()
    parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
    return 1 + sum(_terms(each) * (2 if each in twice else 1) for each in parts)


@cache
def _functions() -> list[str]:
    import pyarrow.compute as pc

    return [each for each in pc.list_functions() if pc.get_function(each).kind == "scalar"]


def _built(node: ast.expr) -> Any:
    import pyarrow.compute as pc

    match node:
        case ast.Name("true" | "false" as word):
            return pc.scalar(word == "true")
        case ast.Name() | ast.Attribute() | ast.Call(ast.Name("field"), keywords=[]):
            return pc.field(*_field(node))
        case ast.Constant(None):
            raise ConfigError("To test for a missing value, write `is None` or `is not None`.")
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return pc.scalar(ast.literal_eval(node))
        case ast.UnaryOp(ast.Not(), operand):
            return ~_built(operand)
        case ast.BoolOp(joint, values):
            return reduce(_OPERATORS[type(joint)], map(_built, values))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_built(left), _built(right))
        case ast.Compare(left, signs, rights):
            return reduce(operator.and_, map(_compared, [left, *rights], signs, rights))
        case ast.Call(ast.Name(name), arguments, keywords):
            if name not in _functions() or name == "random":
                hint = "utf8_length" if name == "len" else name
                raise ConfigError(f"A filter has no function {name!r}. {suggest(hint, _functions())}")
            arity = pc.get_function(name).arity  # what follows are options, such as a pattern
            count = arity if isinstance(arity, int) else len(arguments)
            options = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
            values = [*map(_built, arguments[:count]), *map(ast.literal_eval, arguments[count:])]
            return getattr(pc, name)(*values, **options)
    raise ValueError(f"`{ast.unparse(node)}` cannot be used here")


def _compared(left: ast.expr, sign: ast.cmpop, right: ast.expr) -> Any:
    import pyarrow.compute as pc

    match left, sign, right:
        case _, ast.Is() | ast.IsNot(), ast.Constant(None):
            return _built(left).is_null() if isinstance(sign, ast.Is) else _built(left).is_valid()
        case _, ast.NotIn(), _:
            return ~_compared(left, ast.In(), right)
        case _, ast.In(), ast.List() | ast.Tuple():
            return _built(left).isin(list(ast.literal_eval(right)))
        case ast.Constant(str(part)), ast.In(), _:
            return pc.match_substring(_built(right), part)
    if type(sign) not in _OPERATORS:
        raise ValueError(f"`{ast.unparse(ast.Compare(left, [sign], [right]))}` cannot be used here")
    return _OPERATORS[type(sign)](_built(left), _built(right))


def _field(node: ast.expr) -> list[str]:
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(parent, name):
            return [*_field(parent), name]
        case ast.Call(ast.Name("field"), names) if names:
            return [str(ast.literal_eval(each)) for each in names]
    raise ValueError(f"`{ast.unparse(node)}` is not a column")
