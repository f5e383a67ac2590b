"""The commands, on a manifest of files."""

from pathlib import Path

import pytest
import yaml
from support.files import write
from support.manifests import manifest
from support.media import recorded, tone

import plait

LOAD = {"load_files": {"column": "audio", "root": "clips"}}
DECODE = {"decode_audio": {"column": "audio", "offset": "offset", "duration": "duration", "sample_rate": 4000}}


def recipe(*steps, changed=None):
    """It lies in a folder, since its paths start there."""
    rows = [{"audio": f"{n}.wav", "offset": 0.1, "duration": 0.2} | (changed or {}).get(n, {}) for n in range(12)]
    for n in range(12):
        write(Path(f"d/clips/{n}.wav"), recorded(tone(0.5)))
    manifest("d/m.jsonl", rows)
    Path("d/r.yaml").write_text(yaml.safe_dump({"global_batch_size": 4, "source": "m.jsonl", "steps": list(steps)}))


@pytest.mark.parametrize("steps", [[LOAD], [LOAD, DECODE], [LOAD, {"cache": "kept"}, DECODE]], ids=len)
def test_verify_lists_every_missing_file_and_every_path_outside(cli, steps):
    recipe(*steps, changed={2: {"audio": "gone.wav"}, 3: {"audio": "../m.jsonl"}, 9: {"audio": "lost.wav"}})
    result = cli("verify d/r.yaml")
    assert result.code == 1
    found = [line for line in result.out.splitlines() if "m.jsonl, line" in line]
    for line, words in zip(found, ["line 3.*gone.wav is missing", "line 4.*outside", "line 10.*lost.wav"], strict=True):
        assert all(each in line for each in words.split(".*"))


@pytest.mark.parametrize("first", [[], [{"cache": "kept"}]], ids=["plain", "cached"])
def test_verify_finds_the_files_beside_the_manifest_and_a_segment_past_the_end(cli, first):
    beside = {n: {"audio": f"clips/{n}.wav"} for n in range(12)}
    recipe(*first, {"load_files": "audio"}, DECODE, changed=beside | {5: beside[5] | {"offset": 0.45}})
    result = cli("verify d/r.yaml")
    assert result.code == 1 and result.out.count("passes the recording's end") == 1 and "missing" not in result.out


def test_prepare_stores_the_segments_and_notices_a_changed_recording(cli):
    recipe(LOAD, DECODE)
    assert cli("prepare d/r.yaml --out out").code == 0
    assert [len(row["audio"]) for row in plait.read("out/data")] == [800] * 12
    write(Path("d/clips/3.wav"), recorded(tone(0.5, hertz=100)))
    assert "3.wav has changed" in cli("prepare d/r.yaml --out out").err


def test_peek_trace_plan_and_inspect(cli):
    recipe(LOAD)
    assert "<WAV 0.50 s at 8,000 Hz, mono" in cli("peek d/r.yaml --step 0").out
    recipe(LOAD, DECODE)
    assert "float32[800] (0.20 s at 4,000 Hz)" in cli("peek d/r.yaml --step 0").out
    assert [piece["line"] for piece in cli("trace d/r.yaml --step 1 --json").lines] == [5, 6, 7, 8]
    assert cli("plan d/r.yaml --steps 2").code == cli("verify d/r.yaml --steps 2").code == 0
    assert 'load_files("audio")' in cli("inspect d/m.jsonl").out
