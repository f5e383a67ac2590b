"""Joins in recipes, and what the commands make of them."""

import json
from pathlib import Path

import pytest

import plait

RECIPE = """
global_batch_size: 2
source: qrels.jsonl
steps:
  - join: scores.jsonl
  - join: {other: corpus.jsonl, on: [passage, _id], index: corpus.keys}
  - join:
      other: {path: corpus.jsonl, steps: [{rename_columns: {text: negatives}}]}
      on: [others, _id]
  - filter: score > 0
"""


@pytest.fixture
def folder(cli):
    def write(name, rows):
        Path("data", name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    Path("data").mkdir()
    Path("data/r.yaml").write_text(RECIPE)
    write("qrels.jsonl", [{"passage": n, "others": [n + 1, n + 2]} for n in range(8)])
    write("scores.jsonl", [{"score": n % 2} for n in range(8)])
    write("corpus.jsonl", [{"_id": str(n), "text": f"p{n}"} for n in range(10)])
    return write


def test_a_recipe_joins_sources_that_lie_beside_it(cli, folder):
    batch = next(iter(plait.load("data/r.yaml", format="python")))
    assert (batch["text"], batch["negatives"]) == (["p1", "p3"], [["p2", "p3"], ["p4", "p5"]])
    traced = cli("trace data/r.yaml --step 1 --json").lines
    assert [(each["file"], each["row"]) for each in traced] == [("data/qrels.jsonl", 5), ("data/qrels.jsonl", 7)]
    told = cli("inspect data/corpus.keys --json").json
    assert (told["rows"], told["made_from"]["key"]) == (10, "_id")
    for command in "plan --steps 2", "peek", "verify --steps 2":
        assert cli(f"{command} data/r.yaml").code == 0


def test_verify_lists_every_missing_key(cli, folder):
    folder("corpus.jsonl", [{"_id": str(n), "text": ""} for n in range(10) if n not in (0, 8, 9)])
    result = cli("verify data/r.yaml")
    assert result.code == 1
    for line, keys in (1, "'passage' has 0"), (7, "'others' has 8"), (8, "'others' has 8, 9"):
        assert f"qrels.jsonl, line {line}: {keys}, which no row" in " ".join(result.out.split())


def test_verify_lists_every_bad_record_of_the_other_side(cli, folder):
    Path("data/scores.jsonl").write_text('{"score": 1}\n' * 6 + "{\n{\n")
    result = cli("verify data/r.yaml")
    assert result.code == 1 and all(f"scores.jsonl, line {line}: " in result.out for line in (7, 8))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[passage, _id]", "[passage, id]", "line 6: The other dataset has no column 'id'"),
        ("text: negatives", "txt: negatives", "^data/r.yaml, line 8: rename_columns"),
        ("{path: corpus.jsonl,", "{weight: 2, path: corpus.jsonl,", "line 8: .* has no `weight`"),
    ],
)
def test_a_mistake_in_a_join_is_reported_at_its_line(folder, old, new, message):
    Path("data/r.yaml").write_text(RECIPE.replace(old, new))
    with pytest.raises(plait.ConfigError, match=message):
        plait.load("data/r.yaml")
