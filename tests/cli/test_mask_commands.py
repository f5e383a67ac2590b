"""Recipes and commands on masks that lie beside their pictures."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from support.files import write
from support.media import encoded, flat, number_in
from support.shards import tar

import plait


@pytest.mark.parametrize("name", ["png", "image"], ids=["shard", "folder"])
@pytest.mark.filterwarnings("ignore:.*takes its place")
def test_masks_are_served_shown_and_verified(cli, name):
    files = {f"{number}.png": flat(number) for number in range(8)}
    files |= {f"{n}.mask.png": encoded(np.full((5, 5) if n == 6 else (6, 8), n, np.uint8)) for n in range(8)}
    for file, data in ({"s.tar": tar(sorted(files.items()))} if name == "png" else files).items():
        write(Path("d", file), data)
    options = {"masks": ["mask.png"], "size": 4, "crop": "random", "scale": [0.5, 1], "on_error": "replace"}
    steps = [{"decode_images": {"column": [name], **options}}]
    Path("r.yaml").write_text(yaml.safe_dump({"global_batch_size": 8, "source": "d", "steps": steps}))

    (batch,) = plait.load("r.yaml")
    assert list(map(number_in, batch[name])) == batch["mask.png"][:, 0, 0].tolist()
    assert "int64[4, 4]" in cli("peek r.yaml").out
    (bad,) = cli("verify r.yaml --json").json["bad_records"]
    assert "cannot decode 'mask.png'" in bad["cause"]
    assert cli("report r.yaml --steps 1").code == 0 and "int64[4, 4]" in Path("report.html").read_text()
