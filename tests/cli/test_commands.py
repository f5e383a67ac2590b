"""demo, inspect, bench and cache, and what holds for every command."""

import gzip
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.mark.slow
def test_the_demo_agrees_with_itself_and_leaves_nothing(tmp_path, plait_cache):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "RANK": "3", "WORLD_SIZE": "5"}
    command = [sys.executable, "-m", "plait", "demo"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "100 of 100 global batches are identical" in done.stdout and "60.0%    60.0%" in done.stdout
    assert "Rank 0's state is" in done.stdout
    assert not [*tmp_path.iterdir(), *plait_cache.iterdir()]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_on_standard_error_only(cli, recipe, monkeypatch):
    assert cli("verify r.yaml --steps 2 --json").err == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result = cli("verify r.yaml --steps 2 --json")
    assert result.json["ok"] and "Reading every row" in result.err


def test_the_list_of_commands_has_whole_sentences(cli):
    listed = " ".join(cli("--help").out.partition("Commands:")[2].split())
    assert "..." not in listed and "resume on 3, and compare." in listed


def test_the_version_is_that_of_the_package(cli):
    assert cli("--version").out == f"plait {version('plait')}\n"


def test_inspect_describes_the_files(cli, texts):
    found = cli("inspect code.parquet --json --rows 1").json
    assert (found["formats"], found["rows"], found["blocks"]) == ({"parquet": 1}, 120, 5)
    assert (found["schema"], found["advice"]) == ({"text": "string", "n": "int64"}, [])
    assert found["sample"] == [{"text": texts["code.parquet"][0], "n": 0}]
    assert "jsonl: 2 files" in cli("inspect web").out


def test_inspect_advises_on_slow_layouts_and_bad_records(cli):
    Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n{"a"\n'))
    pq.write_table(pa.table({"a": range(1000)}), "b.parquet", row_group_size=5)
    bad, compressed = cli("inspect a.jsonl.gz --json").json["advice"]
    assert "a.jsonl.gz, line 2" in bad and "unpacked" in compressed
    assert "The blocks are small" in cli("inspect b.parquet").out


def test_json_output_is_strict(cli):
    pq.write_table(pa.table({"x": [float("nan")], "b": [b"\xff"], "t": pa.array([0], pa.date32())}), "a.parquet")
    assert cli("inspect a.parquet --json").json["sample"] == [{"x": None, "b": "b'\\xff'", "t": "1970-01-01"}]


@pytest.mark.slow
def test_bench_names_the_step_that_takes_the_time(cli, recipe):
    Path("slow.py").write_text(
        "import time, plait\n"
        "@plait.register\n"
        "def slow(dataset):\n"
        "    def nap(row):\n"
        "        time.sleep(0.02)\n"
        "        return row\n"
        "    return dataset.map(nap)\n"
    )
    recipe(steps=["shuffle", "repeat", "slow", {"tokenize": "bytes"}, {"pack": 16}], lanes=1, measure=False)
    found = cli("bench r.yaml --seconds 0.2 --import slow.py --json").json
    assert "nap" in found["limit"]
    assert found["tokens_per_second"] == pytest.approx(found["batches_per_second"] * 8 * 16)
    assert sum(step["share"] for step in found["steps"]) == pytest.approx(1)
    assert "The limit is map" in cli("bench r.yaml --seconds 0.05 --import slow").out


def test_clearing_the_cache_removes_only_plaits_files(cli, texts, plait_cache):
    cli("inspect web")
    (plait_cache / "mine.txt").write_text("mine")
    held = cli("cache --json").json
    assert held["kinds"]["catalog"]["files"] == 1 and str(plait_cache) in cli("cache show").out
    assert cli("cache clear --json").json["freed"] == held["bytes"] > 0
    assert cli("cache --json").json["bytes"] == 0 and (plait_cache / "mine.txt").exists()


@pytest.mark.parametrize("command", ["inspect {}", "peek r.yaml", "trace r.yaml --step 0", "plan r.yaml --steps 9"])
def test_users_text_is_neither_markup_nor_an_escape_sequence(cli, recipe, command):
    text = "[bold]x[end]:smile:\x1b[2J\x07\x9b"
    Path(f"{text}.jsonl").write_text(json.dumps({text: text + "[/nothing]"}) + "\n")
    recipe(sources={text: f"{text}.jsonl"}, steps=[])
    result = cli(command.format(f"{text}.jsonl"))
    assert result.code == 0 and r"[bold]x[end]:smile:\x1b[2J\x07\x9b" in result.out
    assert not {"\x1b", "\x07", "\x9b"} & set(result.out + result.err)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect nowhere", "nowhere"),
        ("peek nowhere.yaml", "Cannot read the recipe nowhere.yaml"),
        ("peek code.parquet", "is not a recipe"),
        ("verify web/0.jsonl", "If it is data"),
        ("inspect web/0.jsonl --format parquet", "is not a Parquet file"),
        ("peek r.yaml 3", "one argument too many"),
        ("peek r.yaml --step -1", "--step"),
        ("peek r.yaml --step 99999999999999999999", "no run has more"),
        ("peek r.yaml --import nowhere.py", "no such file"),
        ("peek r.yaml --import nowhere", "No module named 'nowhere'"),
        ("plan r.yaml", "pass --steps"),
        ("trace r.yaml --step 1 --state nowhere.json", "Cannot read nowhere.json"),
        ("report r.yaml --steps 2 --out nowhere/r.html", "Cannot write nowhere/r.html"),
        ("report r.yaml --steps 2 --out web", "Cannot write web: Is a folder"),
        ("cache claer", "Did you mean 'clear'"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gives_one_message_on_standard_error(cli, recipe, command, message):
    result = cli(command)
    assert result.code != 0 and result.out == ""
    assert message in result.err and "Traceback" not in result.err


def test_out_follows_a_link_and_leaves_a_pipe_alone(cli, recipe):
    Path("latest.html").symlink_to("first.html")
    assert cli("report r.yaml --steps 2 --out latest.html").code == 0
    assert Path("latest.html").is_symlink() and Path("first.html").read_text()
    os.mkfifo("pipe")
    assert "Cannot write pipe: Not a regular file" in cli("report r.yaml --steps 2 --out pipe").err
    assert Path("pipe").is_fifo() and not list(Path().glob(".*.part"))


@pytest.mark.parametrize("command", ["peek", "trace --step 0", "plan --steps 5", "verify", "bench", "report --steps 5"])
def test_a_recipe_without_batches_is_refused(cli, recipe, command):
    recipe(steps=[{"filter": "n < 0"}])
    result = cli(f"{command} r.yaml")
    assert result.code == 1 and "gives no" in result.err


@pytest.mark.parametrize("command", ["peek", "plan --steps 5", "verify", "bench --seconds 0.05", "report --steps 5"])
def test_commands_take_an_endless_iterable(cli, recipe, command):
    Path("stream.py").write_text(
        "import itertools, plait\n"
        "@plait.register\n"
        "def stream():\n"
        "    return plait.from_iterable(lambda: ({'text': str(n)} for n in itertools.count()))\n"
    )
    recipe(sources=None, source={"stream": None}, steps=[{"tokenize": "bytes"}, {"pack": 8}])
    assert cli(f"{command} r.yaml --import stream.py --json").lines
