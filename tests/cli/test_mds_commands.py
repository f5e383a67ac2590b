"""The commands on MDS folders."""

import json
from pathlib import Path

from support import mds
from support.mds import SAMPLES

import plait


def write_recipe():
    Path("r.yaml").write_text(json.dumps({"source": "d", "global_batch_size": 4, "steps": ["shuffle"]}))


def test_inspect_counts_the_shards_and_their_rows(cli):
    found = cli(f"inspect {mds.copied('br', Path('d'))} --json --rows 1").json
    assert (found["formats"], found["rows"], found["sample"]) == ({"mds (brotli)": 2}, 40, mds.texts(0, 1))


def test_trace_names_the_shard_and_the_row(cli):
    mds.copied("merged", Path("d"))
    write_recipe()
    with plait.load("r.yaml", rank=0, world_size=1, format="python") as loader:
        ids = next(iter(loader))["id"]
    first = {"d/0/shard.00000.mds": 0, "d/2/shard.00000.mds.zstd": 25}
    assert [first[piece["file"]] + piece["row"] for piece in cli("trace r.yaml --step 0 --json").lines] == ids


def test_verify_finds_a_damaged_sample_and_every_missing_shard(cli):
    folder = mds.copied("plain", Path("d"))
    write_recipe()
    assert cli("verify r.yaml").code == 0
    data = (SAMPLES / "plain/shard.00002.mds").read_bytes()
    at = int.from_bytes(data[8:12], "little")
    (folder / "shard.00002.mds").write_bytes(data[:at] + b"\xff" + data[at + 1 :])
    result = cli("verify r.yaml")
    assert result.code and "shard.00002.mds, row 2: the lengths of its values" in result.out + result.err
    for number in 0, 1:
        (folder / f"shard.0000{number}.mds").unlink()
    result = cli("verify r.yaml")
    assert result.code and (result.out + result.err).count("which is missing") == 2
