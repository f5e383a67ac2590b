"""trace, peek and state."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest

import plait


def tokens(text):
    return [1, *(byte + 4 for byte in text.encode()), 2]


def rebuilt(pieces, texts):
    rows = {}
    for piece in pieces:
        ids = tokens(texts[piece["file"]][piece["row"]])
        rows.setdefault(piece["slot"], []).extend(ids[piece["start"] : piece["stop"]])
    return list(rows.values())


def train(steps, world_size=1, state=None):
    """Each step's global input_ids. Leaves each rank's state in rank-N.json."""
    parts, states = [], []
    for rank in range(world_size):
        with plait.load("r.yaml", rank=rank, world_size=world_size, format="python") as loader:
            if state:
                loader.load_state_dict(state)
            parts.append([batch["input_ids"] for batch in islice(loader, steps)])
            states.append(loader.state_dict())
            Path(f"rank-{rank}.json").write_text(json.dumps(states[-1]))
    return [[row for part in step for row in part] for step in zip(*parts, strict=True)], states


@pytest.mark.parametrize("step", [0, 17, 1003])
@pytest.mark.slow
def test_the_traced_pieces_rebuild_the_global_batch(cli, recipe, texts, step):
    pieces = cli(f"trace r.yaml --step {step} --json").lines
    assert rebuilt(pieces, texts) == train(step + 1)[0][step]
    assert all(piece["row"] >= 20 and piece["file"].startswith(piece["source"]) for piece in pieces)
    assert {piece["line"] - piece["row"] for piece in pieces if piece["source"] == "web"} == {1}


@pytest.mark.slow
def test_trace_follows_a_states_changed_weights_and_batch_size(cli, recipe, texts):
    before, states = train(5)
    sources = {"web": {"path": "web", "weight": 1}, "code": {"path": "code.parquet", "weight": 4}}
    recipe(sources=sources, global_batch_size=16)
    after, _ = train(4, world_size=2, state=states)
    later, _ = train(1, state=[json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1)])
    train(4, world_size=2, state=states)
    for step in (2, 5, 8, 9):
        pieces = cli(f"trace r.yaml --step {step} --json --state rank-0.json rank-1.json").lines
        assert rebuilt(pieces, texts) == [*before, *after, *later][step]
    assert rebuilt(cli("trace r.yaml --step 9 --json --state rank-0.json").lines, texts) == later[0]


@pytest.mark.slow
def test_trace_of_a_prepared_recipe_names_the_documents(cli, recipe, texts):
    assert cli("prepare r.yaml --out out --workers 1").code == 0
    shutil.rmtree("web")
    batch = next(islice(plait.load("out/recipe.yaml", format="python"), 5, None))
    texts = {str(Path(file).absolute()): each for file, each in texts.items()}
    assert rebuilt(cli("trace out/recipe.yaml --step 5 --json").lines, texts) == batch["input_ids"]


def test_steps_count_on_through_epochs(cli, recipe, texts):
    recipe(sources=None, source="code.parquet", steps=[])
    for step, first in {14: 112, 15: 0, 31: 8}.items():
        assert [piece["row"] for piece in cli(f"trace r.yaml --step {step} --json").lines] == [*range(first, first + 8)]
    assert "code.parquet" in cli("trace r.yaml --step 3").out


def test_peek_decodes_the_batch(cli, recipe, texts):
    recipe(steps=[{"tokenize": "bytes"}], collate={"pad": 0}, format="torch")
    rows, pieces = cli("peek r.yaml --step 2 --json").lines, cli("trace r.yaml --step 2 --json").lines
    expected = [f"<s>{texts[piece['file']][piece['row']]}</s>" for piece in pieces]
    assert [row["decoded"]["input_ids"] for row in rows] == expected
    assert [row["sources"] for row in rows] == [[piece["source"]] for piece in pieces]
    assert all(text in cli("peek r.yaml --step 2").out for text in expected[:2])


def test_peek_decodes_cached_and_ready_made_tokens(cli, recipe):
    recipe(sources=None, source="code.parquet", steps=[{"tokenize": "bytes"}, {"pack": 16}, {"cache": "packed"}])
    assert cli("peek r.yaml --json").lines[0]["decoded"] == {"input_ids": "<s>code.parquet 0 "}
    recipe(sources=None, source={"from_rows": [{"input_ids": tokens("hi")}]}, steps=[])
    assert cli("peek r.yaml --json").lines[0]["decoded"] == {}
    assert "<s>hi</s>" in cli("peek r.yaml --tokenizer bytes").out


def test_state_shows_and_merges_the_ranks_parts(cli, recipe):
    recipe(measure=False)  # so that its lanes have cursors
    expected, _ = train(7)
    train(6, world_size=2)
    part = cli("state rank-1.json --json").json
    assert not part["whole"]
    assert (part["states"][0]["step"], part["states"][0]["lanes_held"]) == (6, [4, 7])
    assert cli("state rank-1.json --out all.json").code == 1
    assert not Path("all.json").exists()

    assert "code 25.0%, web 75.0%" in cli("state rank-1.json rank-0.json --out all.json").out
    assert train(1, world_size=4, state=json.loads(Path("all.json").read_text()))[0] == expected[6:]


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[]", b"[1]", b'{"format": 1}', b"[" * 100_000], ids=len)
def test_a_file_that_is_no_state_is_named(cli, content):
    Path("s.json").write_bytes(content)
    result = cli("state s.json")
    assert result.code == 1 and result.err.startswith("StateError: s.json")


@pytest.mark.slow
@pytest.mark.parametrize("index", [[], ["index"]], ids=["cached rows", "packed in training"])
def test_a_prepared_mix_without_weights_keeps_its_shares_and_needs_no_measuring(cli, recipe, index):
    steps = [{"filter": "n >= 60"}, {"tokenize": "bytes"}, *index, "shuffle", "repeat", {"pack": 64}]
    recipe(sources={"web": "web", "code": "code.parquet"}, steps=steps)
    assert cli("prepare r.yaml --out out --workers 1").code == 0
    before, after = (
        cli(f"plan {file} --steps 100 --json").lines[0]["sources"] for file in ("r.yaml", "out/recipe.yaml")
    )
    assert after["code"]["share"] == pytest.approx(before["code"]["share"], abs=0.005)
    assert after["code"]["passes"] == pytest.approx(after["web"]["passes"], rel=0.02)
    assert not any(source["measured"] for source in after.values())
