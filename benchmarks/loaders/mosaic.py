"""mosaicml-streaming, on a copy of the Arrow files in its own format."""

import sys
import types

from torch.utils.data import DataLoader

from benchmarks.environments import ENVS
from benchmarks.job import ROWS, SHARES, WINDOW
from benchmarks.loaders import parts

sys.path.append(str(ENVS / "mosaic"))
# These hold sample data sets only, and import torchvision.
for unused in ("vision", "text", "multimodal"):
    sys.modules[f"streaming.{unused}"] = types.ModuleType(unused)

import streaming  # noqa: E402


def load(job, workers=0):
    def stream(name):
        def write(folder):
            with streaming.MDSWriter(out=folder, columns={"text": "str"}) as writer:
                for text in parts.texts_of(job, name):
                    writer.write({"text": text})

        return streaming.Stream(local=parts.prepared(job, "mosaic", name, write), proportion=SHARES[name])

    rows = streaming.StreamingDataset(
        streams=[stream(name) for name in SHARES], batch_size=ROWS, shuffle=True, shuffle_block_size=WINDOW
    )
    return DataLoader(rows, ROWS, num_workers=workers, collate_fn=lambda rows: [row["text"] for row in rows])
