"""A chat's ids are those that transformers gives for its row alone, whatever the other rows and the steps before it."""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from checker import check
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import jsonl, write
from tokenizers import Tokenizer, models, pre_tokenizers

import plait

pytestmark = [pytest.mark.transformers, pytest.mark.slow]

# It prints whatever JSON it is given, as the templates of tool-calling models do.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if style is defined %}{{ style | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string else m.content | tojson }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SYSTEM = {"role": "system", "content": "Be brief."}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: id for id, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer


@pytest.fixture(scope="module")
def expected():
    """Gives each row's ids by its `id`, as transformers makes them."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())

    def ids(row):
        options = {"tools": row.get("tools"), **(row.get("chat_template_kwargs") or {})}
        return tokenizer.apply_chat_template(row["messages"], chat_template=TEMPLATE, **options)["input_ids"]

    return lambda rows: {row["id"]: ids(row) for row in rows}


def served(data):
    rows = [(row["id"], row["input_ids"]) for row in data.chat(byte_tokenizer(), template=TEMPLATE)]
    assert len(dict(rows)) == len(rows)
    return dict(rows)


def turns(*arguments, content="Go."):
    calls = [[{"type": "function", "function": {"name": "set", "arguments": each}}] for each in arguments]
    answers = [{"role": "assistant", "content": "", "tool_calls": each} for each in calls]
    return [message for answer in answers for message in ({"role": "user", "content": content}, answer)]


def numbered(chats):
    return [{"id": id, "messages": messages} for id, messages in enumerate(chats)]


RETYPED = numbered(map(turns, [{"level": 0.7, "city": "A"}, {"city": "B", "level": 3}, {"city": None}, {}]))
CLASHING = numbered([turns({"when": "noon"}), turns({"when": 12}, content=[{"type": "data", "data": "Go."}])])


class MapStyle:
    def __init__(self, rows):
        self.lines = list(map(json.dumps, rows))

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        return json.loads(self.lines[index])


def columns_of(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def with_json_type(rows):
    columns = columns_of(rows)
    ids = columns.pop("id")
    return pa.table({"id": ids} | {name: pa.array(map(json.dumps, each), pa.json_()) for name, each in columns.items()})


def in_files(rows, folder, *suffixes):
    """A file for each row, so that types are joined across files."""
    for index, row in enumerate(rows):
        suffix = suffixes[index % len(suffixes)]
        write(folder / f"{index}.{suffix}", with_json_type([row]) if suffix == "parquet" else [row])
    return plait.read(folder)


SOURCES = {
    "jsonl": lambda rows, folder: plait.read(write(folder / "a.jsonl", rows)),
    "json": lambda rows, folder: plait.read(write(folder / "a.json", rows)),
    "files": lambda rows, folder: in_files(rows, folder, "jsonl"),
    "formats": lambda rows, folder: in_files(rows, folder, "json", "jsonl", "parquet"),
    "declared": lambda rows, folder: plait.read(write(folder / "a.jsonl", rows), format_options={"json": ["messages"]}),
    "parquet": lambda rows, folder: plait.read(write(folder / "a.parquet", with_json_type(rows), block=2)),
    "table": lambda rows, folder: plait.from_rows(with_json_type(rows)),
    "list": lambda rows, folder: plait.from_rows(rows),
    "dict": lambda rows, folder: plait.from_rows(columns_of(rows)),
    "map-style": lambda rows, folder: plait.from_rows(MapStyle(rows)),
}


def with_system(row):
    row["messages"].insert(0, dict(SYSTEM))
    return row


def renamed(row):
    row["turns"] = row.pop("messages")
    return row


# None of these changes a chat.
STEPS = {
    "filter": lambda data, folder: data.filter(lambda row: True),
    "expression": lambda data, folder: data.filter(pc.field("id") >= 0),
    "map": lambda data, folder: data.map(lambda row: row),
    "batched": lambda data, folder: data.map(lambda rows: {**rows, "id": list(rows["id"])}, batched=True),
    "renamed": lambda data, folder: data.map(renamed).rename_columns({"turns": "messages"}),
    "buffer": lambda data, folder: data.shuffle_buffer(3),
    "cache": lambda data, folder: data.cache(folder),
}

scalars = st.none() | st.booleans() | st.integers(-3, 3) | st.sampled_from([3.0, 0.7, -0.0, 1e30, 10**30, 10**40])
scalars |= st.sampled_from(["", "3", "null", "2024-01-02", '"é\\\n😀'])
keys = st.sampled_from(["a", "b", "c", "", "é.x"])
anything = st.recursive(scalars, lambda each: st.lists(each, max_size=3) | st.dictionaries(keys, each), max_leaves=5)
# One type can hold all of these, so a column of them is not JSON-valued.
numbers = st.dictionaries(keys, st.sampled_from([None, 3, 3.0, 0.7]), max_size=3)
alike = st.dictionaries(keys, st.none() | st.lists(numbers, max_size=2), max_size=2)


@st.composite
def chats(draw):
    objects = draw(st.sampled_from([numbers, alike, st.dictionaries(keys, anything, max_size=3)]))
    parts = st.lists(objects.map(lambda each: {"type": "data", "data": each}), min_size=1, max_size=2)
    contents = draw(st.sampled_from([st.just("Go."), st.just("Go.") | parts]))
    tools = st.lists(objects.map(lambda each: {"name": "set", "parameters": each}), max_size=2)
    row = st.fixed_dictionaries(
        {
            "messages": st.builds(
                lambda each, content: turns(*each, content=content), st.lists(objects, min_size=1, max_size=3), contents
            ),
            "tools": st.none() | tools,
            "chat_template_kwargs": st.none() | objects.map(lambda each: {"style": [each]}),
        }
    )
    return draw(st.lists(row, min_size=1, max_size=5))


def counted(rows, start=0):
    return [{"id": id, **row} for id, row in enumerate(rows, start)]


def through(data, steps, folder):
    for index, step in enumerate(steps):
        data = STEPS[step](data, folder / f"step-{index}")
    return data


some_steps = st.lists(st.sampled_from(list(STEPS)), max_size=3)


@pytest.mark.parametrize("rows", [RETYPED, CLASHING], ids=["retyped", "clashing"])
@pytest.mark.parametrize("source", SOURCES)
def test_arguments_and_contents_reach_the_template_as_written(source, rows, expected, tmp_path):
    assert served(SOURCES[source](rows, tmp_path)) == expected(rows)


@pytest.mark.parametrize("rows", [RETYPED, CLASHING], ids=["retyped", "clashing"])
@pytest.mark.parametrize("way", ["memory", "parquet", "disk"])
def test_the_json_feature_of_datasets_gives_objects(way, rows, expected, tmp_path):
    import datasets

    loaded = datasets.Dataset.from_json(str(write(tmp_path / "a.jsonl", rows)), cache_dir=str(tmp_path / "hf"))
    assert "Json" in repr(loaded.features)
    loaded.to_parquet(tmp_path / "a.parquet")
    loaded.save_to_disk(tmp_path / "disk")
    data = {"memory": plait.from_rows(loaded), "parquet": plait.read(tmp_path / "a.parquet")}.get(way)
    data = plait.read(tmp_path / "disk") if data is None else data
    assert list(data) == rows
    assert served(data) == served(data.map(dict).cache(tmp_path / "cache")) == expected(rows)


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=10)
@given(chats(), some_steps)
def test_any_json_passes_through_any_steps(source, expected, rows, steps):
    with tempfile.TemporaryDirectory() as name:
        data = SOURCES[source](rows := counted(rows), Path(name, "data"))
        assert served(through(data, steps, Path(name))) == expected(rows)


@settings(max_examples=30)
@given(st.lists(st.tuples(chats(), st.sampled_from(list(SOURCES)), some_steps), min_size=2, max_size=3), some_steps)
def test_any_json_passes_through_a_mix(expected, sources, after):
    with tempfile.TemporaryDirectory() as name:
        parts, wanted = {}, {}
        for index, (rows, source, steps) in enumerate(sources):
            folder, rows = Path(name, str(index)), counted(rows, 10 * index)
            parts[str(index)] = through(SOURCES[source](rows, folder / "data"), steps, folder)
            wanted |= expected(rows)
        assert served(through(plait.mix(parts), after, Path(name))) == wanted


@settings(max_examples=25)
@given(chats(), st.sampled_from(list(SOURCES)), some_steps, some_steps)
def test_the_messages_that_a_function_leaves_alone_stay_as_written(expected, rows, source, before, after):
    with tempfile.TemporaryDirectory() as name:
        data = through(SOURCES[source](rows := counted(rows), Path(name, "data")), before, Path(name, "before"))
        data = through(data.map(with_system), after, Path(name, "after"))
        assert served(data) == expected([{**row, "messages": [SYSTEM, *row["messages"]]} for row in rows])


@pytest.mark.parametrize("source", ["jsonl", "json", "list"])
def test_a_sparse_filter_and_an_index_keep_chats_as_written(source, expected, tmp_path):
    rows = numbered(row["messages"] for row in RETYPED * 600)  # in several blocks
    kept = SOURCES[source](rows, tmp_path).filter(lambda row: row["id"] % 41 == 0)
    assert served(kept) == served(kept.map(dict).index().shuffle()) == expected(rows[::41])


def test_chats_are_the_same_on_any_world_size_and_after_any_resume(expected, tmp_path):
    rows = numbered(row["messages"] for row in (RETYPED * 10 + CLASHING * 10))
    parts = {"a": SOURCES["jsonl"](rows[:20], tmp_path), "b": plait.from_rows(rows[20:40]).map(dict)}
    data = plait.mix({**parts, "c": SOURCES["json"](rows[40:], tmp_path)}).chat(byte_tokenizer(), template=TEMPLATE)
    batches, wanted = check(data, 8, count=4, worlds=(2, 8)), expected(rows)
    assert [batch["input_ids"] for batch in batches] == [[wanted[id] for id in batch["id"]] for batch in batches]


def parse_arguments(row):
    for message in row["messages"]:
        for call in message.get("tool_calls") or ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return row


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_function_keeps_its_own_nulls_but_not_the_schemas(suffix, processes, expected, tmp_path):
    arguments = [{"city": None, "name": None, "level": 3}, {"level": 0.7}]
    rows = numbered(turns(json.dumps(each)) for each in arguments)
    rows[0]["messages"][1]["tool_calls"][0]["id"] = "call-1"  # the schema gives the other call a null
    wanted = numbered(map(turns, arguments))
    wanted[0]["messages"][1]["tool_calls"][0]["id"] = "call-1"
    data = plait.read(write(tmp_path / f"a.{suffix}", rows)).map(parse_arguments, processes=processes)
    assert served(data) == expected(wanted)


def moved(row):
    """Makes a new dict of the call's arguments, with one of them changed."""
    (call,) = row["messages"][1]["tool_calls"]
    call["function"]["arguments"] = {**call["function"]["arguments"], "city": "Z"}
    return row


@pytest.mark.parametrize("source", SOURCES)
def test_the_other_arguments_of_an_edited_call_stay_as_written(source, expected, tmp_path):
    wanted = expected(moved(row) for row in copy.deepcopy(RETYPED))
    edited = SOURCES[source](RETYPED, tmp_path / "data").map(moved)
    assert served(edited) == served(edited.shuffle_buffer(3).cache(tmp_path / "after")) == wanted
    assert served(SOURCES[source](RETYPED, tmp_path / "data").cache(tmp_path / "before").map(moved)) == wanted


def test_a_worker_builds_chats_from_columns_of_any_name(expected, tmp_path):
    given = [{"id": id, "x": each} for id, each in enumerate([{"level": 0.7, "city": "A"}, {"city": None, "level": 3}])]
    data = plait.read(write(tmp_path / "a.jsonl", given))
    built = data.map(lambda row: {"id": row["id"], "messages": turns(row["x"])}, processes=1)
    assert served(built) == expected(numbered(turns(row["x"]) for row in given))


def test_structs_gain_no_nulls_or_floats_from_a_function_or_a_mix(expected, tmp_path):
    rows = numbered(map(turns, [{"city": "A"}, {"level": 3}, {"level": 0.7}, {"city": None, "level": 1}]))
    parts = {"a.parquet": rows[:2], "b.parquet": rows[2:3], "c.jsonl": rows[3:]}
    mixed = plait.mix({name[0]: plait.read(write(tmp_path / name, each)) for name, each in parts.items()})
    changed = through(mixed, ["renamed", "buffer", "batched"], tmp_path)
    assert served(mixed) == served(changed) == served(changed.cache(tmp_path / "cache")) == expected(rows)
    (table,) = plait.Loader(mixed, 4, format="arrow")
    assert table.schema == mixed.schema


def test_an_iterable_keeps_its_nulls(expected):
    assert served(plait.from_iterable(lambda: iter(RETYPED))) == expected(RETYPED)


def test_structs_in_parquet_lose_the_nulls_of_their_schema(expected, tmp_path):
    rows = numbered(map(turns, [{"city": "A"}, {"level": 3}]))
    assert served(plait.read(write(tmp_path / "a.parquet", rows))) == expected(rows)


def test_nan_a_byte_order_mark_and_crlf_change_nothing(expected, tmp_path):
    rows = numbered(map(turns, [{"b": float("nan"), "a": 3}, {"a": float("inf"), "b": None}]))
    path = write(tmp_path / "a.jsonl", b"\xef\xbb\xbf" + jsonl(rows).replace(b"\n", b"\r\n \r\n"))
    assert served(plait.read(path)) == served(plait.read(path).cache(tmp_path / "cache")) == expected(rows)


def test_the_saved_cache_of_format_2_gives_chats_as_written(expected, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "samples" / "cache-v2", tmp_path / "sample")
    assert served(plait.read(folder)) == expected(RETYPED)


def test_a_column_of_objects_that_a_map_makes_a_call_of_is_as_written(expected, tmp_path):
    given = [{"level": 0.7, "city": "A"}, {"city": "B", "level": 3}, {"city": None}, {}]
    data = plait.read(write(tmp_path / "a.jsonl", [{"id": id, "args": each} for id, each in enumerate(given)]))
    assert served(data.map(lambda row: {"id": row["id"], "messages": turns(row["args"])})) == expected(RETYPED)
