"""Made the folders beside it, once, with mosaicml-streaming 0.13.0 in an environment of its own."""

import io
import sys
import types
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image

# These hold sample data sets only, and import torchvision and transformers.
for unused in ("vision", "text", "multimodal"):
    sys.modules[f"streaming.{unused}"] = types.ModuleType(unused)

from streaming import MDSWriter  # noqa: E402
from streaming.base.util import merge_index  # noqa: E402

HERE = Path(__file__).resolve().parent
NUMBERS = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
NUMBERS.remove("float8")


def write(name, columns, rows, **options):
    with MDSWriter(out=str(HERE / name), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)


def values(n):
    """By their encodings."""
    return {
        "bytes": b"\0\xff" * n,
        "str": "é" * n,
        "int": -(2**40) * n,
        **dict.fromkeys(NUMBERS, n + 1),
        "str_int": 10 ** (15 * n),
        "str_float": [0.1, 1e-300, float("inf")][n],
        "str_decimal": Decimal(["1.50", "-1E+400", "NaN"][n]),
        "json": [{"b": 3, "a": [0.5, None]}, {"b": "é"}, 7][n],
        "pkl": {"n": n},
        "ndarray": np.arange(n + 1, dtype=["uint8", "int16", "uint8"][n]),
        "ndarray:int32": np.arange([1, 300, 2][n], dtype="int32"),
        "ndarray:float32": np.full([(2, 3), (4,), (1, 2, 1)][n], n, "float32"),
        "ndarray:uint16:3": np.arange(3, dtype="uint16") + n,
        "ndarray:int8:2,2": np.eye(2, dtype="int8") * n,
    }


def pictures(mode):
    image = Image.new("RGB", (4, 2), "white")
    image.putpixel((1, 0), (0, 0, 0))
    Image.new("L", (4, 2), 200).save(grey := io.BytesIO(), "JPEG", optimize=True)
    image, jpeg = image.convert(mode), grey.getvalue()
    png = image.convert("L")
    return {"pil": image, "png": png, "jpeg": jpeg, "list[pil]": [image] * 2, "list[png]": [png], "jpeg_array": [jpeg]}


def texts(start, stop):
    return [{"id": n, "text": f"row {n} " + "é" * (n % 5)} for n in range(start, stop)]


TEXTS = {"id": "int", "text": "str"}
write("encodings", {name: name for name in values(0)}, map(values, range(3)))
write("pictures", {name: name for name in pictures("L")}, map(pictures, ["RGB", "L", "1", "RGBA", "CMYK", "YCbCr"]))
write("plain", TEXTS, texts(0, 40), size_limit=700, hashes=["xxh64"])
for codec in "br", "bz2", "gz:6", "snappy", "zstd:7":
    write(codec.partition(":")[0], TEXTS, texts(0, 40), size_limit=1000, compression=codec)
for part, rows in enumerate([texts(0, 25), [], texts(25, 40)]):
    write(f"merged/{part}", TEXTS, rows, compression="zstd" if part else None)
merge_index([str(HERE / f"merged/{part}/index.json") for part in range(3)], str(HERE / "merged"), keep_local=True)
# As llm-foundry writes tokens now, and as it once did.
tokens = np.arange(48).reshape(6, 8)
write("tokens", {"tokens": "ndarray:int32"}, ({"tokens": row.astype("int32")} for row in tokens), compression="zstd")
write("token-bytes", {"tokens": "bytes"}, ({"tokens": row.astype("int64").tobytes()} for row in tokens))
