"""Recipes and commands on token files."""

from pathlib import Path

import pytest
from support.tokens import EOS, LAYOUTS, documents_for, encoded, idx, put

import plait

RECIPE = "global_batch_size: 4\nsource: {read_tokens: data}\nsteps: [shuffle]\n"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inspect_counts_the_tokens(layout, cli):
    documents = documents_for(layout, [4, 6, 2])
    put(Path("data"), encoded(layout, documents))
    flags = " ".join(f"--{name} {value}" for name, value in LAYOUTS[layout].items())
    summary = cli(f"inspect data {flags} --json").json
    assert (summary["formats"], summary["rows"], summary["tokens"]) == ({layout: 1}, 3, 15)
    assert [row["input_ids"] for row in summary["sample"]] == documents
    assert "3 rows, 12 tokens, 3 dropped tokens" in cli("inspect data --dtype uint16 --length 4").out


def test_inspect_takes_a_split(cli):
    put(Path("data"), encoded("megatron", [[1, EOS]], "train") | encoded("megatron", [[EOS]], "val"))
    assert "holds the splits" in cli("inspect data").err
    assert cli("inspect data --split train --json").json["tokens"] == 2
    assert cli("inspect data --split all --dtype uint16 --json").json["tokens"] == 3


def test_inspect_takes_a_prefix_and_says_what_other_files_need(cli):
    put(Path(), encoded("megatron", [[1, EOS]]) | encoded("raw", [[50_000, 50_001]], "b") | {"c.bin": b'{"n": 1}\n'})
    assert cli("inspect a --json").json["tokens"] == 2
    assert "does not state its dtype" in cli("inspect b.bin").err
    assert cli("inspect c.bin --json").json["formats"] == {"jsonl": 1}
    assert "--eos is for token files" in cli("inspect c.bin --eos 1 --format jsonl").err


def test_the_commands_take_a_recipe_of_token_files(cli):
    put(Path("job/data"), encoded("megatron", documents_for("megatron", [5, 9] * 20)))
    Path("job/r.yaml").write_text(RECIPE)
    for command in "verify", "plan --steps 5", "peek", "report --steps 5", "prepare --out prepared --workers 1":
        result = cli(f"{command} job/r.yaml")
        assert result.code == 0, result.err
    assert "a.bin" in cli("trace job/r.yaml --step 1").out


def test_a_registered_source_keeps_the_name(cli):
    plait.register("read_tokens")(lambda name: [{"name": name}] * 4)
    Path("r.yaml").write_text(RECIPE)
    assert next(iter(plait.load("r.yaml"))) == {"name": ["data"] * 4}


@pytest.mark.parametrize(
    ("index", "cause"), [(idx([1, 1]), "ends at byte 4"), (idx([1, 1, 1], offsets=[0, 4, 4]), "end to end")]
)
def test_verify_names_every_bad_file(index, cause, cli):
    for name in "abc":
        put(Path("data"), encoded("megatron", [[1], [2], [3]], name))
    put(Path("data"), {"a.idx": index, "c.idx": index})
    Path("r.yaml").write_text(RECIPE)
    result = cli("verify r.yaml")
    faults = [line for line in result.out.splitlines() if cause in line]
    assert result.code == 1 and len(faults) == 2 and "a.idx" in faults[0] and "c.idx" in faults[1]
