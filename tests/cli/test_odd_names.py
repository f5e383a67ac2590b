"""Names and values with line breaks and escape codes stay text, wherever they are shown."""

import json
import re
import warnings
from pathlib import Path

import pytest
from support.files import jsonl, write
from support.places import archived

import plait

ODD = "x\x1b[2J\r\u2028\u202e\nFORGED\n  FORGED"


def assert_text(shown):
    assert not re.search("[\x1b\r\u2028\u202e]", shown), shown
    assert not [line for line in shown.splitlines() if line.lstrip().startswith("FORGED")], shown
    assert "FORGED" in shown


def test_errors_warnings_and_explain_escape_a_name(tmp_path):
    path = write(tmp_path / f"{ODD}.jsonl", jsonl([{ODD: 1, "text": None}]) + b"{bad\n")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        data = plait.read(path, on_error="skip")
    assert_text(str(warned[0].message))
    assert len(str(warned[0].message).splitlines()) == 2
    assert_text(plait.mix({ODD: data}).explain())
    for action in lambda: plait.read(path), lambda: list(data.tokenize("bytes")), lambda: plait.read(f"{path}s"):
        with pytest.raises(plait.PlaitError) as caught:
            action()
        assert_text(str(caught.value))
    with plait.Loader(data, 1) as loader:
        next(iter(loader))
        assert loader.trace()[0]["file"] == str(path)  # which is data, and can be opened


@pytest.mark.slow
def test_no_command_prints_a_line_that_a_name_or_a_value_wrote(cli):
    write(Path("d", f"{ODD}.jsonl"), jsonl([{ODD: ODD, "text": ODD}] * 4) + b"{bad\n")
    write(Path("t.tar"), archived("tar", {f"{ODD}.text": b"a", f"{ODD}.cls": ODD.encode()}))
    write(Path("u.tar"), archived("tar", {f"{ODD}.txt": b"a"}))
    sources = {ODD: {"path": "d", "on_error": "skip"}}
    recipe = {"global_batch_size": 2, "max_steps": 2, "sources": sources, "steps": [{"tokenize": "bytes"}]}
    for name, keys in {"r": recipe, "t": {"source": "t.tar"}, "u": {"source": "u.tar"}}.items():
        Path(f"{name}.yaml").write_text(json.dumps({"global_batch_size": 1, **keys}))
    with pytest.warns(UserWarning, match="Skipping"):
        Path("state.json").write_text(json.dumps(plait.load("r.yaml").state_dict()))
    lines = ["inspect d", "state state.json", "verify t.yaml", "trace u.yaml --step 0", "bench r.yaml --seconds 0.01"]
    commands = "verify --steps 2", "plan", "peek", "trace --step 0", "index", "prepare --out out"
    for line in [*lines, *(f"{command} r.yaml" for command in commands)]:
        result = cli(line)
        assert_text(result.out)
        assert_text(f"{result.err} (FORGED)")
