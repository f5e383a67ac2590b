"""The index of a join's keys, on each engine and on S3."""

import json
from pathlib import Path

import pytest
import yaml
from support.caches import command, contents, corpus

import plait

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus("web", 600)
    Path("picks.jsonl").write_text("".join(json.dumps({"id": n * 7 % 600}) + "\n" for n in range(300)))


def recipe(**document):
    Path("r.yaml").write_text(yaml.safe_dump({"global_batch_size": 4, **document}))
    return "r.yaml"


def test_every_engine_writes_the_key_index_that_join_writes(run):
    steps = [{"join": {"other": "web", "on": "id", "index": "keys"}}, {"tokenize": "bytes"}, {"index": "index"}]
    told = run("index", recipe(source="picks.jsonl", steps=steps))
    assert list(told["sources"]) == ["data", "join1"] and [each["rows"] for each in told["indexes"]] == [600, 300]
    plait.read("picks.jsonl").join(plait.read("web"), on="id", index="own keys").tokenize("bytes").index("own")
    assert (contents("keys"), contents("index")) == (contents("own keys"), contents("own"))
    with pytest.raises(plait.ConfigError, match=r"(?s)made from another pipeline.*key then: id"):
        plait.read("web").join(plait.read("web"), on="text", index="keys")


def test_a_prepared_recipe_still_finds_the_other_side_of_a_join_after_its_mix():
    join = {"join": {"other": {"path": "web", "steps": [{"rename_columns": {"text": "body"}}]}, "on": "id"}}
    command("prepare", recipe(sources={"a": "picks.jsonl"}, then=[join]), "--out", "out", "--workers", 1)
    first, second = (next(iter(plait.load(path, format="python"))) for path in ("r.yaml", "out/recipe.yaml"))
    assert first == second and first["body"][1].startswith("7:")


def test_both_sides_and_the_key_index_may_lie_on_s3(bucket, monkeypatch):
    monkeypatch.setattr("plait.ops.join.side._SMALL_BYTES", 0)
    for file in *Path("web").iterdir(), Path("picks.jsonl"):
        bucket.put(str(file), file.read_bytes())
    web, picks = (plait.read(f"{bucket.url}/{name}", storage_options=bucket.options) for name in ("web", "picks.jsonl"))
    rows = list(plait.read("web"))
    assert list(web.select_columns("id").join(web)) == rows
    for _ in "built", "opened":
        data = picks.join(web, on="id", index=f"{bucket.url}/keys", storage_options=bucket.options)
        assert list(data) == [rows[n * 7 % 600] for n in range(300)]
