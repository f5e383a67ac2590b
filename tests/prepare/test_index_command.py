"""plait index and plait prepare on recipes with indexes, splits, budgets and token files."""

import os
import shutil
import signal
from pathlib import Path

import pyarrow.compute as pc
import pytest
import yaml
from checker import cursors_of, history_of
from support.caches import command, contents, corpus
from support.files import output, start
from support.tokens import documents_for, encoded, put

import plait
from plait.io import disk_cache

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* was cached with ")]

IMPORT = "--import", Path(__file__).with_name("steps.py")
KEPT = [{"filter": "id >= 100"}, {"tokenize": "bytes"}]
ENDLESS, SPLIT = ["shuffle", "repeat"], {"split": {"fractions": {"a": 0.9, "b": 0.1}, "part": "a"}}
OWN = """
from pathlib import Path
import plait

@plait.register
def noted(dataset, log: Path):
    def note(row):
        with open(log, "a") as file:
            file.write(".")
        return row["id"] % 2

    return dataset.filter(note)

if __name__ == "__main__":
    print(len(plait.load(Path("r.yaml").absolute())))
"""


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus("web")
    put(Path("tokens"), encoded("megatron", documents_for("megatron", [n % 50 for n in range(900)])))


def recipe(steps=(), **more):
    document = {"global_batch_size": 4, "sources": {"web": "web"}, "steps": list(steps), **more}
    Path("r.yaml").write_text(yaml.safe_dump(document))
    return "r.yaml"


def weights(path):
    return [chain["weights"] for chain in history_of(plait.load(path).state_dict())["chains"] if chain.get("weights")]


def test_every_engine_writes_the_bytes_that_index_writes(run):
    told = run("index", recipe([SPLIT, *KEPT, {"index": "web.index"}, *ENDLESS, {"pack": 64}]))
    rows = plait.read("web").split({"a": 0.9, "b": 0.1})["a"].filter(pc.field("id") >= 100).tokenize("bytes")
    tokens = sum(len(row["input_ids"]) for row in rows)
    figures = {"rows": 3000, "kept_rows": len(rows.index("python")), "tokens": tokens}
    assert told["indexes"] == [{"source": "web", **figures, "path": os.path.abspath("web.index/_index")}]
    assert contents("web.index") == contents("python") and told["sources"]["web"]["files"] == 3


def test_a_killed_build_goes_on(run):
    watched = {"watched": {"folder": ".", "fatal_row": 2402, "victim": "command"}}
    arguments = "index", recipe([watched, {"tokenize": "bytes"}, {"index": "web.index"}]), *IMPORT
    run(*arguments, status=-signal.SIGKILL)
    assert list(Path("web.index/_work").glob("*.records"))  # the fatal row is not in the sample
    run(*arguments)
    seen = [line.split() for line in Path("rows").read_text().splitlines()]
    assert len({id for id, _ in seen}) == 3000 and len(seen) - 2 * 2000 < 3000 + 1000  # each run has a sample
    plait.read("web").map(dict).tokenize("bytes").index("python")
    assert contents("web.index") == contents("python")


def test_an_index_and_a_prepared_folder_on_s3_give_the_batches_of_local_ones(bucket):
    def first_batch(path):
        return command("peek", path, "--step", 1000, env=bucket.env)["columns"]

    for place in bucket.url, ".":
        path = recipe([*KEPT, {"index": f"{place}/web.index"}, *ENDLESS, {"pack": 64}], global_batch_size=1)
        command("index", path, "--workers", 1, env=bucket.env)
        command("prepare", path, "--out", f"{place}/out", "--workers", 1, env=bucket.env)
    assert bucket.contents("web.index/") == contents("web.index")
    Path("fetched.yaml").write_bytes(bucket.contents("out/")["recipe.yaml"])
    assert first_batch("fetched.yaml") == first_batch("out/recipe.yaml")


def test_training_finds_an_index_without_a_path(run):
    Path("train.py").write_text(OWN)
    (told,) = run("index", recipe([{"noted": "log"}, "index"]), "--import", "train.py")["indexes"]
    assert Path(told["path"]).parent == disk_cache.folder() and told["tokens"] is None
    assert output(start("import runpy; runpy.run_path('train.py', run_name='__main__')")) == "375"
    assert len(Path("log").read_text()) - 2000 - 3000 in range(1000, 2001)  # a sample twice, every row, and a check


def test_ray_is_told_that_an_index_needs_a_shared_path(ray_cluster):
    Path("bad.jsonl").write_text("{")  # so that the command ends in an error, and its words are given
    said = command("index", recipe(["index"], sources={"a": "bad.jsonl"}), "--engine", "ray", env=ray_cluster, status=1)
    assert "this index has no path" in said and "all machines reach" in said


def test_token_files_are_scanned_once_and_need_no_index(run, monkeypatch):
    told = run("index", recipe(["index"], sources={"a": {"read_tokens": "tokens"}}))
    assert (told["sources"]["a"]["rows"], told["sources"]["a"]["tokens"], told["indexes"]) == (900, 22_950, [])
    monkeypatch.delattr("plait.sources.tokens_opening.read_header")
    assert len(plait.read_tokens("tokens")) == 900
    assert "Leave it out" in run("index", "r.yaml", "--out", "catalogs", status=1)


def test_rows_in_the_recipe_and_a_cache_after_a_mix_are_indexed():
    rows = {"from_rows": [{"input_ids": [1, 2]}, {"input_ids": [3]}]}
    told = command("index", recipe(["index"], sources={"a": rows, "b": rows}, then=[{"cache": "both"}, "index"]))
    assert [(each["source"], each["tokens"]) for each in told["indexes"]] == [("a", 3), ("b", 3), ("data", 6)]


def test_a_users_index_and_split_are_steps_like_any_other():
    Path("own.py").write_text(
        "import plait\nfor name in 'index', 'split': plait.register(name)(lambda data, rows: data.skip(rows))"
    )
    path, own = recipe([{"index": 5}, *KEPT[1:]], then=[{"split": 1}], mix={"weights": "tokens"}), "--import"
    assert command("index", path, own, "own.py")["indexes"] == []
    assert command("prepare", path, "--out", "out", own, "own.py")["sources"]["web"]["rows"] == 2995
    assert yaml.safe_load(Path("out/recipe.yaml").read_text())["sources"]["web"]["steps"] == []


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_prepared_recipe_keeps_its_weights_and_its_indexed_packs(run, method):
    pack = {"pack": {"length": 64, "labels": "next", "method": method}}
    sources = {"web": "web", "old": {"read_tokens": "tokens", "steps": [*ENDLESS, pack]}}
    mix = {"weights": "tokens", "budget": 5e5, "max_passes": {"web": 9, "old": 1}}
    run(
        "prepare",
        recipe([SPLIT, *KEPT, {"index": "web.index"}, *ENDLESS, pack], sources=sources, mix=mix),
        "--out",
        "o",
    )
    assert not Path("web.index").exists()
    before = contents(shutil.move("o", "moved"))
    assert (found := weights("moved/recipe.yaml")) and not list(disk_cache.folder().glob("index-*"))
    assert found == weights("r.yaml") and contents("moved") == before
    loader = plait.load("moved/recipe.yaml")
    assert next(iter(loader)).keys() - {"position_ids", "segment_ids"} == {"input_ids", "labels"}
    assert bool(cursors_of(loader.state_dict())) == (method == "best_fit")
    assert command("verify", "moved/recipe.yaml", "--steps", 2)["ok"]


@pytest.mark.parametrize(
    ("steps", "indexes"),
    [([*KEPT, "index"], 0), ([*KEPT, "index", {"skip": 9}, {"take": 70}], 1), ([*KEPT, "index", {"pack": 50}], 0)],
)
def test_prepare_gives_the_same_rows_and_builds_only_an_index_that_decides_them(steps, indexes):
    command("prepare", recipe(steps), "--out", "out")
    assert len(list(disk_cache.folder().glob("index-*.plait"))) == indexes
    assert list(plait.load("out/recipe.yaml", format="python")) == list(plait.load("r.yaml", format="python"))


def test_a_split_after_the_mix_is_prepared_only_if_it_keeps_its_rows():
    assert "Move it to the sources' steps" in command("prepare", recipe(then=[SPLIT]), "--out", "out", status=1)
    command("prepare", recipe(KEPT, then=[{"split": {**SPLIT["split"], "key": "id"}}]), "--out", "out")
    assert list(plait.load("out/recipe.yaml", format="python")) == list(plait.load("r.yaml", format="python"))
