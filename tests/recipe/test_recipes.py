import json
import subprocess
import sys
from importlib import metadata
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tokenizers

import plait
from plait.recipe import registry
from plait.recipe.parse import read_recipe

ROWS = [
    {
        "text": f"doc {n} " + "x" * (n % 13),
        "n": n,
        "lang": ["en", "de", None][n % 3],
        "meta": {"a b": n % 4, "k": n % 2},
    }
    for n in range(60)
]
ONE = "global_batch_size: 4\nsource: a.jsonl\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.chdir(tmp_path)
    for name, rows in {"a": ROWS, "b": ROWS[::-2]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(text, **options):
    Path("r.yaml").write_text(text, encoding="utf-8")
    return plait.load("r.yaml", **{"format": "python", **options})


def assert_same(loader, dataset, batch_size=4, **options):
    with loader, plait.Loader(dataset, batch_size, format="python", **options) as equal:
        batches = list(islice(loader, 9))
        assert batches and batches == list(islice(equal, 9))
        assert loader.state_dict() == equal.state_dict()


@pytest.mark.slow
def test_a_recipe_equals_its_python_pipeline():
    recipe = """
global_batch_size: 16
seed: 7
sources:
  web: {path: a.jsonl, weight: 0.75}
  code: {path: b.jsonl, weight: 25e-2}
steps: [shuffle, repeat, {tokenize: bytes}, {pack: 64}]
"""
    web, code = (plait.read(f"{name}.jsonl").shuffle().repeat().tokenize("bytes").pack(64) for name in "ab")
    assert_same(load(recipe), plait.mix({"web": web, "code": code}, {"web": 0.75, "code": 0.25}), 16, seed=7)


def test_nested_mixes_schedules_and_a_sources_own_steps():
    recipe = """
global_batch_size: 4
lanes: 2
max_steps: 7
steps: &shared [{select_columns: text}, {shuffle: {window: null}}, repeat]
sources:
  no:
    sources: {x: a.jsonl, 2024: {from_rows: {text: [p, q]}}}
    mix: {temperature: 2, method: random}
    then: [{shuffle_buffer: 8}]
  own:
    path: [b.jsonl, a.jsonl]
    columns: [lang]
    steps: [{skip: 3}, {rename_columns: {lang: text}}, *shared]
mix:
  label: source
  weights: {0: {no: 1, own: 0}, 3: {no: 1, own: 2}}
"""

    def shared(dataset):
        return dataset.select_columns("text").shuffle(window=None).repeat()

    inner = {"x": shared(plait.read("a.jsonl")), "2024": shared(plait.from_rows({"text": ["p", "q"]}))}
    own = plait.read(["b.jsonl", "a.jsonl"], columns=["lang"]).skip(3).rename_columns({"lang": "text"})
    sources = {"no": plait.mix(inner, temperature=2, method="random").shuffle_buffer(8), "own": shared(own)}
    schedule = plait.Schedule({0: {"no": 1, "own": 0}, 3: {"no": 1, "own": 2}})
    assert_same(load(recipe), plait.mix(sources, schedule, label="source"), lanes=2, steps=7)


def test_cache_grouping_and_padding():
    steps = "{tokenize: bytes}, {select_columns: [input_ids]}, {cache: c}, shuffle, {group_by_length: {batches: 4}}"
    loader = load(ONE + f"steps: [{steps}]\n" + "collate: {pad: {pad_id: 0, side: left}}")
    tokens = plait.read("a.jsonl").tokenize("bytes").select_columns("input_ids").cache("c")
    assert_same(loader, tokens.shuffle().group_by_length(batches=4), collate=plait.Pad(0, side="left"))


def test_every_step_but_map_can_be_named():
    methods = {name for name in vars(plait.Dataset) if not name.startswith("_")}
    assert methods - set(registry.STEPS) == {"map", "head", "schema", "explain", "save_catalog"}


@pytest.mark.parametrize("name", ["sub", "run [1]"])
def test_paths_are_relative_to_the_recipe(name):
    shards = Path(name, "pre/x/model")
    shards.mkdir(parents=True)
    table = pa.table({"sample_id": ["1"], "text": ["blt"]})
    with pa.ipc.new_file(shards / "x.chunk.00.jsonl.shard_00.arrow", table.schema) as writer:
        writer.write_table(table)
    (shards / "x.chunk.00.jsonl.shard_00.arrow.complete").touch()
    Path(name, "a.jsonl").write_text('{"text": "beside"}\n')
    Path(name, "r.yaml").write_text("""
global_batch_size: 2
sources:
  glob: "a.*"
  blt: {read_blt: {chunks: x.chunk.00.jsonl, preprocess_dir: pre, entropy_model: model}}
steps: [{select_columns: text}]
then: [{cache: stored}]
""")
    (batch,) = plait.load(Path(name, "r.yaml"))
    assert sorted(batch["text"]) == ["beside", "blt"] and Path(name, "stored").is_dir()


def test_chat_with_a_tokenizer_beside_the_recipe():
    Path("sub").mkdir()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hi": 1, "yo": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save("sub/tokenizer.json")
    Path("sub/r.yaml").write_text("""
global_batch_size: 1
source: {from_rows: [{q: hi, a: yo}]}
steps:
  - chat:
      tokenizer: tokenizer.json
      prompt: q
      response: a
      template: "{% for m in messages %}{{ m.content }} {% endfor %}"
""")
    (batch,) = plait.load("sub/r.yaml", format="python")
    assert (batch["input_ids"], batch["labels"]) == ([[1, 2]], [[-100, 2]])


def test_a_recipe_can_leave_its_sources_unmeasured():
    text, data = ONE + "max_steps: 5\nsteps: [shuffle, repeat, {tokenize: bytes}, {pack: 8}]\n", plait.read("a.jsonl")
    assert_same(
        load(text + "measure: false"), data.shuffle().repeat().tokenize("bytes").pack(8), steps=5, measure=False
    )
    assert list(load(text + "measure: false")) != list(load(text))


def test_arguments_take_the_place_of_the_recipes_options():
    assert_same(
        load(ONE + "seed: 1\nsteps: [shuffle]", seed=2, steps=3), plait.read("a.jsonl").shuffle(), seed=2, steps=3
    )
    with pytest.raises(plait.ConfigError, match=r"^A Loader has no option 'sede'. Did you mean 'seed'"):
        load(ONE, sede=1)
    with pytest.raises(plait.ConfigError, match=r"^seed must be"):
        load(ONE + "seed: 1", seed=-1)


@pytest.mark.parametrize(
    ("condition", "keeps"),
    [
        ("n > 5 and not n >= 9 or n == 20", lambda row: row["n"] in (6, 7, 8, 20)),
        ("-1 < n - 3 <= 2 * 2", lambda row: 2 < row["n"] <= 7),
        ("n / 2 == 1.5", lambda row: row["n"] == 3),
        ("lang in ['de', 'fr']", lambda row: row["lang"] == "de"),
        ("lang not in ['de'] and lang is not None", lambda row: row["lang"] == "en"),
        ("lang is None", lambda row: row["lang"] is None),
        ("'5 x' in text", lambda row: "5 x" in row["text"]),
        ("utf8_length(text) > 15", lambda row: len(row["text"]) > 15),
        ("starts_with(text, 'DOC 1', ignore_case=True)", lambda row: row["text"].startswith("doc 1")),
        ("meta.k == 1 and field('meta', 'a b') != 3", lambda row: row["n"] % 4 == 1),
    ],
)
def test_filters_mean_what_they_say(condition, keeps):
    loader = load(ONE + f"steps: [{{filter: {json.dumps(condition)}}}]")
    assert [n for batch in loader for n in batch["n"]] == [row["n"] for row in ROWS if keeps(row)]


def test_a_filter_shares_its_state_with_the_equal_arrow_expression():
    expression = (pc.field("n") > 5) & (pc.field("lang") == "en")
    assert_same(load(ONE + "steps:\n- filter: n > 5 and lang == 'en'"), plait.read("a.jsonl").filter(expression))


@pytest.mark.parametrize(
    "line",
    [
        "steps: [{filter: \"__import__('os').mkdir('ran')\"}]",
        "steps: [{filter: \"open('ran', 'w')\"}]",
        "seed: !!python/object/apply:os.mkdir [ran]",
        "steps: [{os.mkdir: ran}]",
    ],
)
def test_a_recipe_runs_no_code(line):
    with pytest.raises(plait.ConfigError, match="line 3"):
        load(ONE + line)
    assert not Path("ran").exists()


MIX = "global_batch_size: 4\nsources:\n  a:\n    path: a.jsonl\n"
BOMB = "seed:\n- &0 [1, 1]\n" + "".join(f"- &{n + 1} [*{n}, *{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (ONE + "sead: 1", 3, "Did you mean 'seed'"),
        (ONE + "seed: seven", 3, "whole number"),
        (ONE + "seed: 1\nseed: 2", 4, "given twice"),
        (ONE + "steps: 100", 3, "max_steps"),
        (ONE + "max_steps: -1", 3, "whole number"),
        (ONE + "last: dorp", 3, "Did you mean 'drop'"),
        (ONE + "then: [repeat]", 3, "no key 'then'"),
        (ONE + "steps:\n- shuffle\n- tokenise: bytes", 5, "Did you mean 'tokenize'"),
        (ONE + "steps:\n- map: f", 4, "@plait.register"),
        (ONE + "steps:\n- pack", 4, "needs 'length'"),
        (ONE + "steps:\n- pack: 8", 4, "tokenize first"),
        (ONE + "steps:\n- pack:\n    length: 8\n    metod: concat", 6, "Did you mean 'method'"),
        (ONE + "steps:\n- pack:\n    length: 8\n    method: bestfit", 6, "Did you mean 'best_fit'"),
        (ONE + "steps:\n- pack:\n  length: 8", 4, "A step is"),
        (ONE + "steps:\n- filter: n >", 4, "Cannot read the filter"),
        (ONE + "steps:\n- filter: n = 1", 4, "invalid syntax. Write one"),
        (ONE + "steps:\n- filter: lnag == 'en'", 4, "lnag"),
        (ONE + "steps:\n- filter: len(text) > 3", 4, "Did you mean 'utf8_length'"),
        (ONE + "collate:\n  pad:\n    side: up", 5, "side cannot be"),
        (ONE + "steps: [shuffle\nseed: 1", 4, "not YAML"),
        (MIX + "    wieght: 1", 5, "Did you mean 'weight'"),
        (MIX + "    weight: lots", 5, "finite number"),
        (MIX + "    on_error: skipp", 5, "Did you mean 'skip'"),
        (MIX + "    weight: 1\n  b: b.jsonl", 6, "none for"),
        (MIX + "    weight: 1\nmix: {weights: {a: 1}}", 6, "not both"),
        (MIX + "  b:\n    paht: b.jsonl", 6, "Did you mean 'path'"),
        (MIX + "  b:\n    read: b.jsonl", 6, "no key 'read'"),
        (MIX + "  b: nowhere.jsonl", 5, "nowhere.jsonl"),
        (MIX + "  b: *.jsonl", 5, "needs quotes"),
        (MIX + "  b:", 5, "path"),
        (MIX + "mix:\n  until: frist", 6, "Did you mean 'first'"),
        (MIX + "mix:\n  weights: {5: {a: 1}}", 6, "step 0"),
        ("source: a.jsonl", 1, "needs a global_batch_size"),
        ("source:\n  from_rows: [{a: 1}]\n  weight: 1", 3, "has no weight"),
        ("- a", 1, "key: value"),
        pytest.param(BOMB, 17, "over 100,000 values", id="aliases"),
        ("seed:\xa07\n" + ONE, 1, "U+00A0 (no-break space)"),
        (ONE + "seed:\xa07", 3, "U+00A0"),
        (ONE + "seed\xa0: 7", 3, "U+00A0"),
        (ONE + "steps:\u2003\n- shuffle", 3, "U+2003 (em space)"),
        (ONE + "steps:\n-\xa0shuffle\n- repeat", 4, "U+00A0"),
        (ONE + "steps:\n\u2013 shuffle\n- repeat", 4, "U+2013 (en dash)"),
        (ONE + "steps: [{take:\u202f5}]", 3, "U+202F"),
        (MIX + "\xa0\xa0b: b.jsonl", 5, "U+00A0"),
        (MIX + "    storage_options: {anon\u200b: true}", 5, "U+200B (zero width space)"),
        ("seed\uff1a7\n" + ONE, 1, "U+FF1A (fullwidth colon)"),
        (ONE + "\ufeffseed: 7", 3, "U+FEFF"),
        (ONE + "s\u0435ed: 7", 3, "U+0435 (cyrillic small letter ie). Did you mean 'seed'"),
        (ONE + "seed: 7\x1b\nlanes: 1", 3, "U+001B"),
        (ONE + "steps:\n- filter: n\xa0> 3", 4, "U+00A0"),
    ],
)
def test_a_mistake_gets_its_line_and_the_nearest_right_name(text, line, words):
    with pytest.raises(plait.ConfigError) as caught:
        load(text)
    assert str(caught.value).startswith(f"r.yaml, line {line}: ") and words in str(caught.value)


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\xfd", b"seed: &a [*a]", b"[" * 2000], ids=len)
@pytest.mark.slow
def test_a_file_that_is_no_recipe_is_named(content):
    Path("r.yaml").write_bytes(content)
    with pytest.raises(plait.ConfigError, match=r"r\.yaml"):
        plait.load("r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_loads(encoding):
    Path("r.yaml").write_bytes(ONE.replace("\n", "\r\n").encode(encoding))
    assert len(plait.load("r.yaml")) == 15


def test_text_may_hold_the_characters_that_are_refused_around_keys():
    rows = "[{a: 1\xa0000}, {a: '\xa0x:\xa0'}, {a: note\uff1ax \u2013 y}]"
    batch = next(iter(load(f"global_batch_size: 3  #\xa0\nsource:\n  from_rows: {rows}")))
    assert batch["a"] == ["1\xa0000", "\xa0x:\xa0", "note\uff1ax \u2013 y"]


@pytest.mark.slow
def test_a_long_recipe_may_have_many_sources_that_share_steps():
    sources = "".join(f"  s{n}: {{<<: *one, steps: *steps}}\n" for n in range(1000))
    steps = "steps: &steps [shuffle, repeat, {filter: n > 1}, {tokenize: bytes}, {pack: 64}, {shuffle_buffer: 9}]"
    Path("r.yaml").write_text(f"{steps}\nsources:\n  a: &one {{path: a.jsonl, columns: [n, text]}}\n{sources}")
    assert len(read_recipe("r.yaml").sources) == 1001


def test_yaml_merges_share_options():
    recipe = "global_batch_size: 4\nsources:\n  a: &a {path: a.jsonl, columns: [n]}\n  b: {<<: *a, path: b.jsonl}"
    assert_same(load(recipe), plait.mix({name: plait.read(f"{name}.jsonl", columns=["n"]) for name in "ab"}))


def test_registered_sources_steps_and_collates_ignore_case():
    @plait.register
    def Counting(stop, start=0):
        return plait.from_rows({"n": range(start, stop)})

    @plait.register("Times")
    def multiply(dataset, factor):
        return dataset.map(lambda row: {"n": row["n"] * factor})

    @plait.register
    def total(batch, plus):
        return sum(batch["n"]) + plus

    recipe = "global_batch_size: 2\nsource: {counting: {start: 1, stop: 5}}\nsteps: [{TIMES: 10}]\ncollate: {total: 1}"
    assert list(load(recipe)) == [31, 71]
    assert len(Counting(3)) == 3 and multiply.__name__ == "multiply"
    with pytest.raises(plait.ConfigError, match=r"line 3: .*Did you mean 'times'"):
        load(ONE + "steps: [{tims: 2}]")


def test_registering_refuses_duplicates_and_sets_no_globals():
    modules = [sys.modules[__name__], plait, registry]
    before = [set(vars(module)) for module in modules]
    plait.register("mine")(lambda dataset: dataset.take(4))
    assert [set(vars(module)) for module in modules] == before
    for name in ("MINE", "path", "Weight", "steps", "sources", "mix", "then"):
        with pytest.raises(plait.ConfigError, match="already"):
            plait.register(name)(lambda dataset: dataset)
    assert len(load(ONE + "steps: [mine]")) == 1


def test_a_registered_step_that_misbehaves_is_named():
    plait.register("forgets")(lambda dataset: None)
    plait.register("breaks")(lambda dataset: 1 / 0)
    with pytest.raises(plait.ConfigError, match="line 3: forgets must return a plait dataset"):
        load(ONE + "steps: [forgets]")
    with pytest.raises(plait.ConfigError, match="line 3: breaks failed") as caught:
        load(ONE + "steps: [breaks]")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_installed_package_is_imported_only_when_a_recipe_names_it(tmp_path, monkeypatch):
    Path("plait_plugin.py").write_text("def first(dataset, n):\n    return dataset.take(n)\n")
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text("[plait.recipes]\nFirst = plait_plugin:first\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(plait.ConfigError, match="Did you mean 'first'"):
        load(ONE + "steps: [frist]")
    assert "plait_plugin" not in sys.modules
    assert len(load(ONE + "steps: [{first: 8}]")) == 2


def test_a_registered_name_wins_over_a_built_in_source_step_or_collate():
    plait.register("from_rows")(lambda stop: plait.from_rows({"n": range(stop)}))
    plait.register("Filter")(lambda dataset, word: dataset.skip(len(word)))
    plait.register("map")(lambda dataset: dataset.take(2))
    plait.register("pad")(lambda batch: sum(batch["n"]))
    recipe = "global_batch_size: 2\nsource: {from_rows: 9}\nsteps: [{filter: a b c}, map]\ncollate: pad"
    assert list(load(recipe)) == [5 + 6]


def test_an_entry_point_wins_over_a_built_in_and_they_are_listed_once(tmp_path, monkeypatch):
    Path("plait_skipper.py").write_text("def skip(dataset, n):\n    return dataset.take(n)\n")
    Path("skipper-1.dist-info").mkdir()
    Path("skipper-1.dist-info/METADATA").write_text("Name: skipper\nVersion: 1\n")
    Path("skipper-1.dist-info/entry_points.txt").write_text("[plait.recipes]\nskip = plait_skipper:skip\n")
    recipe = ONE + "steps: [{skip: 8}, shuffle, {select_columns: n}]"
    assert len(load(recipe)) == 13
    monkeypatch.syspath_prepend(tmp_path)
    listings, real = [], metadata.entry_points
    monkeypatch.setattr(metadata, "entry_points", lambda **keys: listings.append(keys) or real(**keys))
    assert len(load(recipe)) == 2
    assert listings.count({"group": "plait.recipes"}) == 1


def test_importing_plait_loads_no_parser_or_terminal_library():
    code = "import sys, plait; plait.load, plait.register; print({'yaml', 'typer', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_registered_functions_path_is_relative_to_the_recipe():
    @plait.register
    def words(file: Path):
        return plait.from_rows({"word": file.read_text().split()})

    Path("sub").mkdir()
    Path("sub/words.txt").write_text("a b")
    Path("sub/r.yaml").write_text("global_batch_size: 2\nsource: {words: words.txt}")
    assert list(plait.load("sub/r.yaml")) == [{"word": ["a", "b"]}]


def test_registered_classes_serve_as_sources_steps_and_collates():
    @plait.register()
    class Prompts:
        def __init__(self, count):
            self.count = count

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            return {"n": index}

    @plait.register
    class Skipping:
        def __init__(self, n):
            self.n = n

        def __call__(self, dataset):
            return dataset.filter(lambda row: row["n"] >= self.n)

    @plait.register
    class Scaled:
        def __init__(self, by):
            self.factor = 1 / by

        def __call__(self, batch):
            return [n * self.factor for n in batch["n"]]

    recipe = "global_batch_size: 2\nsource: {prompts: 5}\nsteps: [{skipping: 2}]\ncollate: {scaled: %d}"
    assert list(load(recipe % 2)) == [[1, 1.5], [2]]
    with pytest.raises(plait.ConfigError, match="line 4: scaled failed: ZeroDivisionError"):
        load(recipe % 0)


def test_a_recipe_says_schedules_and_exclusions(tmp_path):
    (tmp_path / "web").mkdir()
    for name in "web/0", "web/1", "web/2", "code":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name} {number}\n" for number in range(50)))
    (tmp_path / "recipe.yaml").write_text("""
global_batch_size: {0: 4, 8: 8, unit: rows}
sources:
  web: {path: web, exclude: {files: [1.txt], rows: {./web/2.txt: [17, 40]}}}
  2024: code.txt
steps: [{tokenize: bytes}, index, shuffle, repeat, {pack: {length: {0: 8, 3: 16}}}]
mix:
  weights: {unit: tokens, 0: {web: 1, 2024: 0}, 2e2: {web: 1, 2024: 1}}
""")
    web = plait.read(tmp_path / "web").exclude(files=[tmp_path / "web/1.txt"], rows={"2.txt": [17, 40]})
    sources = {
        name: rows.tokenize("bytes").index().shuffle().repeat().pack(plait.Schedule({0: 8, 3: 16}))
        for name, rows in {"web": web, "2024": plait.read(tmp_path / "code.txt")}.items()
    }
    weights = plait.Schedule({0: {"web": 1, "2024": 0}, 200: {"web": 1, "2024": 1}}, unit="tokens")
    ours = plait.Loader(
        plait.mix(sources, weights), plait.Schedule({0: 4, 8: 8}, unit="rows"), steps=9, format="python"
    )
    loaded = plait.load(tmp_path / "recipe.yaml", steps=9, format="python")
    assert list(loaded) == list(ours) and loaded.state_dict() == ours.state_dict()
