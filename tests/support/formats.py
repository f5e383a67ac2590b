"""Small formats of the kinds that users register."""

import os

import numpy as np
import pyarrow as pa

import plait
from plait.formats.base import FileFormat, FileLayout, Sidecar, Unit
from plait.formats.ranges import full_digest


class Bytes(plait.Format):
    """A row for each byte that `read` is given."""

    name, suffixes = "bytes", (".raw",)

    def read(self, file):
        yield pa.table({"byte": list(file.read())})


class Ids(FileFormat):
    """X.ids holds uint16 values, X.ends the row at which each block ends, and an optional X.tag a label."""

    name, suffixes, option_names = "ids", (".ids",), ("offset", "scale")

    def sidecars(self, name):
        stem = os.path.splitext(name)[0]
        return {"ends": Sidecar(f"{stem}.ends"), "tag": Sidecar(f"{stem}.tag", required=False)}

    def scan(self, file, options):
        ends = np.frombuffer(b"".join(file.sidecars["ends"].chunks()), "<u4").tolist()
        units = [Unit(end - start, 2 * start, 2 * (end - start)) for start, end in zip([0, *ends], ends, strict=False)]
        schema = pa.schema({"id": pa.int64(), "tag": pa.string()}).serialize().to_pybytes()
        details = {"scale": options.format_options.get("scale", 1)}
        return FileLayout(full_digest(file), FileLayout.pack(units), schema, details=details)

    def decode(self, file, layout, unit, schema):
        ids = np.frombuffer(file.read(unit.offset, unit.length), "<u2").astype(np.int64)
        ids = ids * layout.details["scale"] + layout.format_options.get("offset", 0)
        tag = file.sidecars["tag"].head().decode() if "tag" in file.sidecars else None
        yield pa.record_batch({"id": ids, "tag": pa.array([tag] * len(ids), pa.string())})


def ids_files(stem, ids, block=10, tag=None):
    """The contents of a data file and its sidecars, by name."""
    ends = [*range(block, len(ids), block), len(ids)]
    files = {f"{stem}.ids": np.array(ids, "<u2").tobytes(), f"{stem}.ends": np.array(ends, "<u4").tobytes()}
    return files if tag is None else {**files, f"{stem}.tag": tag.encode()}
