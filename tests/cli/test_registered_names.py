"""The commands do not take a user's function for the built-in one of the same name."""

from pathlib import Path

import yaml

import plait


def prepared(cli):
    """The steps that are left for training, and the rows in the cache."""
    found = cli("prepare r.yaml --out out --workers 1 --json").lines[0]
    return yaml.safe_load(Path("out/recipe.yaml").read_text())["source"]["steps"], found["sources"]["data"]["rows"]


def test_prepare_caches_a_users_shuffle_and_does_not_name_it_in_the_new_recipe(cli, recipe):
    plait.register("shuffle")(lambda dataset, rows: dataset.take(rows))
    recipe(sources=None, source="code.parquet", steps=[{"shuffle": 16}, {"shuffle_buffer": 4}])
    assert prepared(cli) == ([{"shuffle_buffer": {"size": 4}}], 16)
    assert sorted(n for batch in plait.load("out/recipe.yaml", format="python") for n in batch["n"]) == [*range(16)]
    recipe(sources=None, source="code.parquet", steps=[{"shuffle": 24}])
    assert "was made with other arguments" in cli("prepare r.yaml --out out --workers 1").err


def test_prepare_does_not_replace_a_users_shuffle_buffer(cli, recipe):
    plait.register("shuffle_buffer")(lambda dataset: dataset.take(16))
    recipe(sources=None, source="code.parquet", steps=["shuffle_buffer", "repeat"])
    assert prepared(cli) == (["repeat"], 16)


def test_a_users_step_after_the_mix_keeps_its_path_in_the_new_recipe(cli, recipe):
    folders = []

    @plait.register
    def cache(dataset, folder: Path):
        folders.append(folder.resolve())
        return dataset

    recipe(steps=[], then=[{"cache": "mine"}])
    assert cli("prepare r.yaml --out out --workers 1").code == 0
    plait.load("out/recipe.yaml").close()
    assert folders == [Path("mine").resolve()]


def test_a_users_read_is_not_scanned_as_files(cli, recipe):
    plait.register("read")(lambda rows: plait.from_rows({"n": range(rows)}))
    recipe(sources=None, source={"read": 16}, steps=[])
    assert prepared(cli) == ([], 16)
    assert cli("verify r.yaml --steps 2 --json").lines[0]["rows"] == 16
    assert "nothing to index" in cli("index r.yaml").err


def test_peek_looks_for_no_tokenizer_in_a_users_tokenize(cli, recipe):
    plait.register("tokenize")(lambda dataset: dataset.map(lambda row: {"input_ids": [row["n"]]}))
    recipe(sources=None, source="code.parquet", steps=["tokenize"])
    row = cli("peek r.yaml --json").lines[1]
    assert (row["columns"], row["decoded"]) == ({"input_ids": [1]}, {})


def test_only_the_built_in_cache_keeps_verify_from_reading_bad_data(cli, recipe):
    Path("a.jsonl").write_text('{"n": 1}\n{\n{"n": 2}\n')
    recipe(sources=None, source="a.jsonl", steps=[{"cache": "stored"}])
    assert "No row has gone through the operations" in cli("verify r.yaml").err and not Path("stored").exists()
    plait.register("cache")(lambda dataset, folder: dataset)
    assert cli("verify r.yaml --json").json["rows"] == 2
