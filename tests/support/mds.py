"""MDS folders: those of the format's own writer, and others that are larger or wrong on purpose."""

import json
import shutil
import struct
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

SAMPLES = Path(__file__).parents[1] / "samples" / "mds"
CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}


def texts(start=0, stop=40):
    """The rows of the samples that are named for a codec, and of `plain` and `merged`."""
    return [{"id": n, "text": f"row {n} " + "é" * (n % 5)} for n in range(start, stop)]


def copied(name, folder):
    return Path(shutil.copytree(SAMPLES / name, folder))


def shard(columns, samples):
    """`columns` has the encoding and the size of each. A sample is a list of encoded values."""
    encodings, sizes = zip(*columns.values(), strict=True)
    settings = json.dumps({"column_encodings": encodings, "column_names": list(columns), "column_sizes": sizes})
    heads = ([len(value) for value, size in zip(each, sizes, strict=True) if size is None] for each in samples)
    bodies = [struct.pack(f"<{len(head)}I", *head) + b"".join(each) for head, each in zip(heads, samples, strict=True)]
    offsets = accumulate(map(len, bodies), initial=8 + 4 * len(samples) + len(settings))
    return struct.pack(f"<{len(samples) + 2}I", len(samples), *offsets) + settings.encode() + b"".join(bodies)


def of_texts(rows):
    samples = [[struct.pack("<q", row["id"]), row["text"].encode()] for row in rows]
    return shard({"id": ("int", 8), "text": ("str", None)}, samples)


def array(values, with_dtype=False, width=2):
    code = 8 * values.itemsize + "uif".index(values.dtype.kind)
    head = bytes([code] * with_dtype + [4 * values.ndim + width.bit_length() - 1])
    return head + np.array(values.shape, f"<u{width}").tobytes() + values.tobytes()


def compressed(data, codec):
    if codec == "snappy":
        return pa.compress(data, codec, asbytes=True)
    with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), CODECS[codec]) as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()


def write(folder, shards, codec=None):
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, data in enumerate(shards):
        name, samples = f"shard.{number:05}.mds", int.from_bytes(data[:4], "little")
        entries.append({"format": "mds", "samples": samples, "raw_data": {"basename": name, "bytes": len(data)}})
        if codec:
            name, data = f"{name}.{codec}", compressed(data, codec)
            entries[-1]["zip_data"] = {"basename": name, "bytes": len(data)}
        (folder / name).write_bytes(data)
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))
    return folder
