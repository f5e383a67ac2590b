"""The commands, on a run that was steered."""

import json
from itertools import islice
from pathlib import Path

import pytest

import plait

pytestmark = pytest.mark.slow

STEPS = 3000


@pytest.fixture(params=["streaming", "indexed", "indexed, excluding"])
def steered(request, recipe):
    """A run of 12 steps, whose last state is in s.json. Gives its loader at step 0."""
    first = [{"tokenize": "bytes"}, *["index"] * (request.param != "streaming"), "shuffle", "repeat"]
    recipe(steps=[*first, {"pack": 64}])
    with plait.load("r.yaml") as loader:
        list(islice(loader, 3))
        loader.set_weights({"web": 1, "code": 1})
        list(islice(loader, 2))
        loader.skip(400)
        list(islice(loader, 3))
    excluded = {"exclude": {"files": ["1.jsonl"]}} if request.param != "indexed" else {}
    sources = {"web": {"path": "web", "weight": 3, **excluded}, "code": {"path": "code.parquet", "weight": 1}}
    recipe(steps=[*first, {"pack": {"length": {0: 64, 1000: 256}}}], sources=sources, global_batch_size=16)
    with plait.load("r.yaml", format="python") as later:
        later.load_state_dict(loader.state_dict())
        list(islice(later, 4))
        Path("s.json").write_text(json.dumps(later.state_dict()))
    with plait.load("r.yaml", format="python") as replay:
        replay.load_state_dict(later.state_dict())
        replay.seek(0)
        yield replay


def test_state_lists_the_changes(cli, steered):
    changes = cli("state s.json --json").json["states"][0]["changes"]
    listed = [tuple(change.values()) for change in changes if change["change"] != "exclude"]
    weights = (3, "weights", None, {"code": 1, "web": 1})
    assert listed == [weights, (5, "skip", None, 400), (8, "batch_size", None, 16), (1000, "length", None, 256)]
    text = cli("state s.json").out
    assert "Skipped before step 5: 400 batches" in text and "Length from step 1,000: 256" in text
    assert ("Excluded from step 8: these rows of web" in text) == ("exclude" in Path("r.yaml").read_text())


def test_trace_and_peek_follow_the_state_over_a_range_of_steps(cli, steered):
    served = [(batch, steered.trace()) for batch in islice(steered, 11)]
    expected = [{"step": step, **piece} for step in range(2, 11) for piece in served[step][1]]
    assert cli("trace r.yaml --step 2-10 --state s.json --json").lines == expected
    rows = cli("peek r.yaml --step 5 --state s.json --json").lines
    assert [row["columns"]["input_ids"] for row in rows] == served[5][0]["input_ids"]
    assert cli("trace r.yaml --step 4-5").out.split()[:2] == ["step", "slot"]
    assert cli("trace r.yaml --step 5-4").code == 2


def test_plan_follows_the_state(cli, steered, request, monkeypatch):
    monkeypatch.setattr("plait.analysis.plan._CHEAP_STEPS", 10)  # so that it is worked out, and not read
    tokens = sum(len(batch["input_ids"]) * len(batch["input_ids"][0]) for batch in islice(steered, STEPS))
    plan = cli(f"plan r.yaml --tokens {tokens} --state s.json --json").json
    assert (plan["steps"], plan["tokens_per_step"]) == (STEPS, 16 * 256)
    tolerance = 1e-9 if request.node.callspec.params["steered"] == "indexed" else 0.08
    for name, served in steered.stats()["sources"].items():
        for key in "rows", "tokens", "passes":
            assert plan["sources"][name][key] == pytest.approx(served[key], rel=tolerance), (name, key)


def test_report_follows_the_state(cli, steered):
    list(islice(steered, 20))
    report = cli("report r.yaml --steps 20 --state s.json --json").json
    assert report["stats"]["sources"] == steered.stats()["sources"]
    assert "20 steps of 8 to 16 rows" in Path("report.html").read_text()


def test_verify_leaves_out_the_excluded_rows(cli, recipe):
    Path("web/2.jsonl").write_text('{"text": "fine", "n": 30}\n{"n": 31}\n')
    recipe(sources={"web": "web"})
    assert cli("verify r.yaml --steps 2").code == 1
    steps = ["repeat", {"tokenize": "bytes"}, {"pack": {"length": {0: 8, 1: 16}}}]
    recipe(sources={"web": {"path": "web", "exclude": {"rows": {"2.jsonl": [1]}}}}, steps=steps)
    assert cli("verify r.yaml --steps 2").code == 0
