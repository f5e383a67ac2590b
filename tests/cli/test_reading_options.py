"""`config`, `split` and `format_options` in the commands and in recipes."""

from pathlib import Path

import pytest
from support.files import write

import plait

OPTIONS = '--split train --format tsv --format-options {"names":["text","label"],"quoting":False}'
ROWS = [{"text": '"Great"', "label": 1}, {"text": "dull", "label": 0}]


@pytest.fixture
def sst(cli):
    write(Path("sst/train.txt"), '"Great"\t1\ndull\t0\n')
    write(Path("sst/dev.txt"), "so so\t0\n")
    source = "{path: sst, split: train, format: tsv, format_options: {names: [text, label], quoting: false}}"
    write(Path("r.yaml"), f"global_batch_size: 2\nformat: python\nsource: {source}")


def test_inspect_index_and_a_recipe_read_the_same_rows(cli, sst):
    shown = cli(f"inspect sst {OPTIONS} --json").json
    assert shown["sample"] == ROWS
    for _ in "new", "again":
        saved = cli(f"index sst {OPTIONS} --out sst/train.catalog --workers 1 --json").json
        assert saved["sources"]["data"]["fingerprint"] == shown["fingerprint"]
    assert list(plait.read("sst", split="train", catalog="sst/train.catalog")) == ROWS
    Path("sst/train.catalog").unlink()
    assert list(plait.load("r.yaml")) == [{"text": ['"Great"', "dull"], "label": [1, 0]}]
    assert cli("verify r.yaml --json").json["ok"]


def test_a_config_is_chosen_in_commands_and_recipes(cli):
    write(Path("d/README.md"), "---\nconfigs: [{config_name: a, data_dir: a}, {config_name: b, data_dir: b}]\n---\n")
    write(Path("d/a/0.jsonl"), ROWS[:1]), write(Path("d/b/0.jsonl"), ROWS[1:])
    write(Path("r.yaml"), "global_batch_size: 1\nformat: python\nsource: {path: d, config: b}")
    assert "pass config=" in cli("inspect d").err
    assert cli("inspect d --config b --json").json["sample"] == ROWS[1:]
    assert cli("index d --config b --workers 1 --json").json["sources"]["data"]["rows"] == 1
    assert list(plait.load("r.yaml")) == [{"text": ["dull"], "label": [0]}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect sst --format-options names", "is not a JSON object"),
        ("inspect sst --split trian", "Did you mean 'train'"),
        ("inspect sst --format tsv --dtype uint16", "have no --format"),
        ("index r.yaml --split train", "--split is for files"),
    ],
)
def test_wrong_options_are_refused(cli, sst, line, message):
    result = cli(line)
    assert result.code
    assert message in result.err


def test_inspect_gives_the_advice_that_saves_the_rows(cli):
    write(Path("a.csv"), "text\ntea\ncafé\n".encode("cp1252"))
    assert '{"encoding": "cp1252"}' in cli("inspect a.csv --json").json["advice"][0]
    assert cli('inspect a.csv --json --format-options {"encoding":"cp1252"}').json["sample"][1] == {"text": "café"}
