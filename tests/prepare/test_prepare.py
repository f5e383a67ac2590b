"""plait prepare and plait index, on local cores and on a real Ray cluster."""

import gzip
import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import pyarrow.compute as pc
import pytest
import yaml
from support.caches import command, contents, corpus

import plait

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* was cached with ")]

IMPORT = "--import", Path(__file__).with_name("steps.py")
TOKENS = [{"tokenize": "bytes"}, {"pack": 64}]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus("web")


def recipe(steps=(), **more):
    document = {"global_batch_size": 4, "sources": {"web": {"path": "web"}}, "steps": list(steps), **more}
    Path("r.yaml").write_text(yaml.safe_dump(document))
    return "r.yaml"


def watched(**options):
    return {"watched": {"folder": ".", **options}}


def times_seen():
    return Counter(int(line.split()[0]) for line in Path("rows").read_text().splitlines())


def test_every_engine_writes_the_bytes_that_cache_writes(run):
    Path("code.jsonl.gz").write_bytes(gzip.compress(Path("web/part-1.jsonl").read_bytes()))
    fitted = [{"tokenize": "bytes"}, {"pack": {"length": 64, "method": "best_fit", "boundaries": True}}]
    sources = {
        "web": {"path": "web", "weight": 3},
        "code": {"path": "code.jsonl.gz", "weight": 1, "steps": [*fitted, "repeat"]},
        "plain": {"path": "web", "columns": ["id"], "weight": 0, "steps": [{"filter": "id < 900"}]},
    }
    steps = ["shuffle", "repeat", {"filter": "id > 100"}, *TOKENS]
    told = run("prepare", recipe(steps, sources=sources), "--out", "out")["sources"]
    pipelines = {
        "web": plait.read("web").filter(pc.field("id") > 100).tokenize("bytes").pack(64),
        "code": plait.read("code.jsonl.gz").tokenize("bytes").pack(64, method="best_fit", boundaries=True),
        "plain": plait.read("web", columns=["id"]).filter(pc.field("id") < 900),
    }
    for name, pipeline in pipelines.items():
        assert len(pipeline.cache(f"python/{name}")) == told[name]["rows"]
        assert contents(f"out/{name}") == contents(f"python/{name}")
        stats = plait.Loader(plait.read(f"out/{name}"), 1).stats()
        assert (told[name]["dropped"], told[name]["padded"]) == (stats["dropped"], stats["padded"])
    assert told["web"]["dropped"]["filtered_rows"] == 101 and told["code"]["padded"]["tokens"] > 0


def test_the_equal_python_pipeline_opens_a_prepared_folder():
    command("prepare", recipe([watched(), *TOKENS]), "--out", "out", *IMPORT)
    stored = plait.read("web").map(lambda row: 1 / 0).tokenize("bytes").pack(64).cache("out/web", version=1)
    assert list(stored) == list(plait.read("web").tokenize("bytes").pack(64))


def test_a_hugging_face_tokenizer_travels_to_the_workers():
    model = {"type": "WordLevel", "vocab": {"?": 0, ":": 1, "7": 2}, "unk_token": "?"}
    Path("t.json").write_text(json.dumps({"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}))
    command("prepare", recipe([{"tokenize": {"tokenizer": "t.json", "eos": False}}]), "--out", "out")
    assert list(plait.read("out/web")) == list(plait.read("web").tokenize("t.json", eos=False))


def test_the_written_recipe_trains_on_the_result_wherever_it_is_moved():
    inner = {"sources": {"old": "web", "../*": {"path": "web", "steps": [*TOKENS, {"shuffle_buffer": 9}, "repeat"]}}}
    sources = {"web": {"path": "web", "weight": 3}, "books": {**inner, "weight": 1}}
    steps = [{"shuffle": {"window": 500}}, "repeat", *TOKENS]
    then = [{"rename_columns": {"input_ids": "ids"}}]
    path = recipe(steps, sources=sources, seed=7, max_steps=9, format="python", mix={"label": "from"}, then=then)
    command("prepare", path, "--out", "out")
    shutil.move("out", "moved")

    rows = plait.read("web").tokenize("bytes").pack(64).cache("python")
    shuffled = rows.shuffle(window=500).repeat()
    books = plait.mix({"old": shuffled, "../*": rows.shuffle().repeat()})
    mixed = plait.mix({"web": shuffled, "books": books}, {"web": 3, "books": 1}, label="from")
    expected = list(plait.Loader(mixed.rename_columns({"input_ids": "ids"}), 4, seed=7, steps=9, format="python"))
    assert list(plait.load("moved/recipe.yaml")) == expected and len(expected) == 9


def test_a_lone_source_is_called_data():
    Path("r.yaml").write_text("global_batch_size: 4\nsource: web\nsteps: [shuffle, {filter: id < 8}]")
    assert command("prepare", "r.yaml", "--out", "out")["sources"]["data"]["rows"] == 8
    assert sorted(id for batch in plait.load("out/recipe.yaml") for id in batch["id"]) == list(range(8))


def test_a_killed_worker_costs_one_task(run):
    run("prepare", recipe([watched(fatal_row=1400), {"tokenize": "bytes"}]), "--out", "out", *IMPORT)
    assert len(list(Path().glob("killed-*"))) == 1
    assert {id for id, times in times_seen().items() if times > 1} <= set(range(1145, 1401))
    plait.read("web").map(dict).tokenize("bytes").cache("python")
    assert contents("out/web") == contents("python")


def test_a_killed_driver_costs_the_tasks_in_hand(run):
    arguments = "prepare", recipe([watched(fatal_row=2400, victim="command"), *TOKENS]), "--out", "out", *IMPORT
    run(*arguments, status=-signal.SIGKILL)
    assert not Path("out/recipe.yaml").exists()
    run(*arguments)
    assert len(times_seen()) == 3000 and sum(times_seen().values()) <= 3000 + 2 * 512 + 2100  # and two samples
    plait.read("web").map(dict).tokenize("bytes").pack(64).cache("python")
    assert contents("out/web") == contents("python")
    before = times_seen()
    run(*arguments)
    assert 2000 <= (times_seen() - before).total() < 3000  # the first documents, and the sample


def test_cache_and_prepare_finish_each_others_work():
    def pipeline(fn):
        return plait.read("web").filter(pc.field("id") > 9).map(fn).tokenize("bytes").pack(64)

    pipeline(dict).cache("python")
    with pytest.raises(plait.PlaitError):
        pipeline(lambda row: row if row["id"] < 2000 else None).cache("a/web")
    path = recipe([{"filter": "id > 9"}, watched(fatal_row=2400, victim="command"), *TOKENS])
    command("prepare", path, "--out", "b", "--workers", 1, *IMPORT, status=-signal.SIGKILL)
    command("prepare", path, "--out", "a", *IMPORT)
    pipeline(lambda row: row if row["id"] > 250 else None).cache("b/web", version=1)
    vouched = {name: data for name, data in contents("python").items() if name != "_documents"}
    assert contents("a/web") == contents("python") and contents("b/web") == vouched


def test_a_row_that_always_kills_its_worker_ends_the_run(run):
    said = run("prepare", recipe([watched(fatal_row=5, times=99)]), "--out", "out", *IMPORT, status=1)
    assert "A task failed" in said and "worker" in said


def test_a_failing_row_is_named_by_file_and_line(run):
    said = run("prepare", recipe([{"divided": 1004}, *TOKENS]), "--out", "out", *IMPORT, status=1)
    assert "part-1.jsonl, line 5" in said and "ZeroDivisionError" in said


def test_prepare_and_index_refuse_what_was_stored_before_the_code_was_edited():
    def edit(limit):
        step = f"lambda dataset: dataset.filter(lambda row: row['id'] % 100 < {limit})"
        Path(f"mine{limit}.py").write_text(f"import plait\nplait.register('kept')({step})")
        return recipe(["kept", {"index": "web.index"}]), "--import", f"mine{limit}.py", "--workers", 1

    for limit, status in (50, 0), (51, 1):
        said = (
            command("prepare", *edit(limit), "--out", "out", status=status),
            command("index", *edit(limit), status=status),
        )
    assert "A function before cache() has changed" in said[0] and "this row now is kept" in said[1]


def test_other_arguments_of_a_registered_step_are_refused():
    command("prepare", recipe([{"divided": -1}]), "--out", "out", *IMPORT)
    assert "other arguments" in command("prepare", recipe([{"divided": -2}]), "--out", "out", *IMPORT, status=1)
    shutil.rmtree("out/web")
    command("prepare", "r.yaml", "--out", "out", *IMPORT)
    assert plait.read("out/web").head(1)[0]["ratio"] == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "out", "--engine", "rey"], "Did you mean 'ray'"),
        (["--out", "out", "--workers", "0"], "--workers must be"),
        (["--out", "."], "a folder of its own"),
        (["--out", "mine"], "would be overwritten"),
        (["--out", "r.yaml"], "It must be a folder"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(arguments, message):
    os.mkdir("mine")
    shutil.copy(recipe(), "mine/recipe.yaml")
    before = contents(".")
    assert message in command("prepare", "r.yaml", *arguments, status=1)
    assert contents(".") == before


def test_index_saves_the_catalog_that_read_would(run, tmp_path):
    corpus("many", 300, 150)
    told = run("index", "many", "--out", "saved", PLAIT_CACHE=str(tmp_path / "other"))["sources"]["data"]
    assert (told["files"], told["rows"]) == (150, 300)
    plait.read("many").save_catalog("expected")
    assert Path("saved").read_bytes() == Path("expected").read_bytes()
    assert len(list((tmp_path / "other").glob("*.plait"))) == 1


def test_index_names_a_bad_line_and_goes_on_once_it_is_mended():
    (corpus("many", 300, 150) / "part-140.jsonl").write_text('{"id": 1}\n{"id": ')
    assert "part-140.jsonl, line 2" in command("index", "many", status=1)
    Path("many/part-140.jsonl").write_text('{"id": 1}\n')
    assert command("index", "many")["sources"]["data"]["rows"] == 299


def test_a_killed_index_keeps_its_finished_scans():
    os.mkdir("many")
    for number in range(150):
        Path(f"many/{number}.fatal").write_text(str(number))
    command("index", "many", "--workers", 1, *IMPORT, status=-signal.SIGKILL)
    Path("rows").unlink()
    assert command("index", "many", *IMPORT)["sources"]["data"]["rows"] == 150
    assert min(times_seen()) >= 64


def test_index_writes_the_catalogs_that_a_recipe_names():
    path = recipe(sources={"web": {"path": "web", "catalog": "web/catalog"}})
    for _ in range(2):  # the second time, the catalog lies among the data
        assert command("index", path)["sources"]["web"]["files"] == 3
    assert len(plait.load(path)) == 750
    command("index", recipe(sources={"a": "web/*.jsonl"}), "--out", "catalogs")
    assert len(plait.read("web/*.jsonl", catalog="catalogs/a.catalog")) == 3000


def test_index_overwrites_nothing_but_a_catalog():
    assert "is not a catalog" in command("index", "web", "--out", "web/part-0.jsonl", status=1)
    assert len(plait.read("web")) == 3000
