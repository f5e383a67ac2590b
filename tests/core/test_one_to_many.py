"""The op that the architecture page builds on GroupReader keeps every promise that the page makes for it."""

import re
from pathlib import Path

import pytest
from checker import check, column
from support.files import write

import plait
from plait.analysis.plan import outlook_of
from plait.recipe import registry
from plait.recipe.parse import read_recipe

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
TEXTS = [" ".join(f"{row}.{word}" for word in range(row * 7 % 5)) for row in range(60)]


@pytest.fixture
def words(tmp_path, monkeypatch):
    write(tmp_path / "words_step.py", re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    from words_step import Words

    return lambda dataset: plait.Dataset(Words(dataset._op, "text"))


def test_it_passes_the_shared_checker(words, tmp_path):
    rows = plait.read(write(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS]))
    assert column(check(words(rows), 24), "text") == " ".join(TEXTS).split()
    assert len(check(words(rows).shuffle().repeat(), 24, count=3, worlds=(3,), lanes=4)) == 3


def test_endless_rows_that_give_nothing_are_an_error(words):
    with pytest.raises(plait.DataError, match="has given nothing"):
        words(plait.from_rows({"text": [" "]}).repeat()).head()


def test_plan_counts_passes_by_the_source_s_rows(words, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"words": words})
    write(tmp_path / "a.jsonl", [{"text": "a b c d"}] * 100)
    recipe = write(tmp_path / "r.yaml", "{global_batch_size: 8, source: a.jsonl, steps: [repeat, words]}")
    assert outlook_of(read_recipe(recipe), 25).summary["sources"]["data"]["passes"] == 0.5
