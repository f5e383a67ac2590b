"""What states and caches know a filter and a table by. The pinned values hold on every pyarrow and Python."""

from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from checker import history_of, numbered

import plait

x, text = pc.field("x"), pc.field("text")


def chain_of(dataset):
    return history_of(plait.Loader(dataset, 1).state_dict())["chains"][0]


def recorded(expression):
    return chain_of(numbered(1).map(dict).filter(expression))["steps"].removeprefix("read map filter(")[:-1]


def fingerprint(values):
    return chain_of(plait.from_rows({"x": values}))["data"][-16:]


EXPRESSIONS = [
    ((x >= 1e-7) & ~(text == 'é"'), r'((x >= 1e-07) and invert((text == "\u00e9\"")))'),
    ((pc.field("meta", "a b") != -3) | (x == True), '((meta.field("a b") != -3) or (x == true))'),  # noqa: E712
    (
        x.cast(pa.float64()) / 2 + 1 < x * x - 0.5,
        "(add_checked(divide_checked(cast(x, to_type=float64(null)), 2), 1) "
        "< subtract_checked(multiply_checked(x, x), 0.5))",
    ),
    (x.is_null() | x.is_valid() | x.is_nan(), "((is_null(x, nan_is_null=false) or is_valid(x)) or is_nan(x))"),
    (text.isin(["en", None, "de"]), 'is_in(text, null_matching_behavior=0, value_set=["de", "en", string(null)])'),
    (x.isin(range(1000)), "is_in(x, null_matching_behavior=0, value_set=[#5f68f49e9efa1f4f])"),
    (x.isin([date(2020, 1, 2)]), "is_in(x, null_matching_behavior=0, value_set=[date32(#adfc9d1d18308af6)])"),
    (pc.match_substring(text, "a", ignore_case=True), 'match_substring(text, ignore_case=true, pattern="a")'),
    (
        pc.utf8_length(pc.utf8_slice_codeunits(text, 1, 5)) <= 3,
        "(utf8_length(utf8_slice_codeunits(text, start=1, step=1, stop=5)) <= 3)",
    ),
    (pc.round(x, 1) > Decimal("1.50"), "(round(x, ndigits=1, round_mode=8) > decimal:2(#4bbf3cc0e6f6e751))"),
    (x > datetime(2020, 1, 2, tzinfo=timezone.utc), "(x > timestamp:us:UTC(#ef93f3c84a86ef62))"),
    (pc.struct_field(x, "raw") == b"\xff", '(struct_field(x, field_ref=".raw") == binary(#9e3b7f88cec68c34))'),
]


@pytest.mark.parametrize(("expression", "words"), EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_the_words_for_an_expression_are_as_released(expression, words):
    assert recorded(expression) == words


def test_expressions_that_keep_other_rows_have_other_words():
    expressions = [
        *(x > value for value in (1, 1.0, "1", b"1", b"2", True, 0.1, 0.1 + 1e-16, Decimal("1.0"), Decimal("0.10"))),
        *(x > pa.scalar(1, kind) for kind in (pa.timestamp("s"), pa.timestamp("ms"), pa.date32())),
        *(pc.field(*names) > 1 for names in (["a.b"], ["a", "b"], ["b", "a"])),
        *(x.cast(kind) > 1 for kind in (pa.int32(), pa.float32())),
        *(pc.index_in(x, pa.array(values)) > 0 for values in ([1, 2], [2, 1])),
        *(x.is_null(nan_is_null=flag) for flag in (False, True)),
        *(text.isin(values) for values in ([], ["a, b"], ["a", "b"], ["a" * 999], ["a" * 998])),
        pc.scalar(1) > x,
    ]
    assert len(set(map(recorded, expressions))) == len(expressions)


def test_the_order_of_a_set_changes_nothing():
    assert recorded(x.isin(range(100))) == recorded(x.isin([*range(99, -1, -1), 5]))
    rows = plait.from_rows({name: [0] for name in "abcdefgh"})
    assert chain_of(rows.select_columns(set("abcdefgh"))) == chain_of(rows.select_columns(list("abcdefgh")))


@pytest.mark.parametrize("expression", [pc.field(0) > 1, pc.is_in(pc.field("id"), pa.chunked_array([[1], [2]]))])
def test_an_expression_that_cannot_be_recorded_is_refused_at_once(expression):
    with pytest.raises(plait.ConfigError, match=r"could not record.*by name"):
        numbered(3).filter(expression)


def union(number, word):
    return pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([number, 0]), pa.array(["", word])])


COLUMNS = {
    "null": ([None, None], [None, 0], "d65d883a7979a222"),
    "bool": ([True, None, False], [False, None, True], "d80ce6797d30e284"),
    "float": ([0.5, None], [None, 0.5], "a39f13b25f82e650"),
    "bytes": ([b"a", b"bc"], [b"ab", b"c"], "2d8f50befd6ad094"),
    "date": ([date(2020, 1, 2)], [date(2020, 1, 3)], "efd6049903cdd398"),
    "time": ([datetime(2020, 1, 2, 3)], [datetime(2020, 1, 2, 4)], "6135ae2ce35d64cf"),
    "decimal": ([Decimal("1.5"), None], [Decimal("1.6"), None], "99fe93495328d951"),
    "dict": (
        [{"b": 1, "a": [{"z": "x", "y": True}]}, None],
        [{"b": 1, "a": [{"z": "x", "y": False}]}, None],
        "d1c66a7190c3628f",
    ),
    "fixed": (*(pa.array([each, None], pa.binary(2)) for each in (b"ab", b"ac")), "71bd4c299cf94046"),
    "map": (
        *(pa.array([{"k": each}, None, {}], pa.map_(pa.string(), pa.int8())) for each in (1, 2)),
        "2098a9e8949dd1b0",
    ),
    "view": (*(pa.array([[each], None, []], pa.list_view(pa.int8())) for each in (1, 2)), "620a11b405a1682a"),
    "dictionary": (*(pa.array(["a", None, each]).dictionary_encode() for each in "ab"), "e562ddb7086c5a14"),
    "runs": (*(pc.run_end_encode(pa.array([1, 1, None, each])) for each in (1, 2)), "5fcc882b56fc9e5f"),
    "union": (union(1, "a"), union(1, "b"), "5a72e9ac389caa71"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_the_fingerprint_of_each_type_is_as_released_and_follows_the_values(name):
    values, edited, pinned = COLUMNS[name]
    assert fingerprint(values) == pinned != fingerprint(edited)
    if isinstance(values, pa.Array):
        assert fingerprint(pa.concat_arrays([edited, values])[len(edited) :]) == pinned


def test_the_order_of_a_struct_s_fields_changes_no_fingerprint():
    fields = [("a", pa.int64()), ("b", pa.string())]
    one, other = (pa.array([{"a": 1, "b": "x"}], pa.struct(each)) for each in (fields, fields[::-1]))
    assert fingerprint(one) == fingerprint(other)
