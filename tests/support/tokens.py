"""Writing token files in every layout."""

import gzip
import io
import struct
from itertools import accumulate, pairwise

import numpy as np

EOS = 9
# For each layout, the arguments that it needs in order to give documents.
LAYOUTS = {
    "megatron": {},
    "datatrove": {},
    "olmo": {"dtype": "uint16"},
    "numpy": {"eos": EOS},
    "raw": {"dtype": "uint16", "eos": EOS},
    "llm.c": {"bos": EOS},
}


def documents_for(layout, lengths, seed=0):
    """Random documents, each with its end-of-text token where the layout has it."""
    tokens = np.random.default_rng(seed).integers(10, 2**16, sum(lengths)).tolist()
    bodies = [tokens[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]
    return [[EOS, *body] if layout == "llm.c" else [*body, EOS] for body in bodies]


def npy(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, **options)
    return file.getvalue()


def idx(lengths, firsts=None, itemsize=2, offsets=None):
    """A Megatron index. `firsts` has each document's first sequence, and then the number of sequences."""
    lengths = np.array(lengths, "<i4")
    firsts = np.arange(len(lengths) + 1) if firsts is None else firsts
    offsets = (lengths.cumsum() - lengths) * itemsize if offsets is None else offsets
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {2: 8, 4: 4}[itemsize], len(lengths), len(firsts))
    return header + lengths.tobytes() + np.array(offsets, "<i8").tobytes() + np.array(firsts, "<i8").tobytes()


def encoded(layout, documents, name="a"):
    """The files' bytes by their names, those of the tokens first."""
    tokens = np.array([token for document in documents for token in document], "<u2")
    lengths = list(map(len, documents))
    if layout == "megatron":
        return {f"{name}.bin": tokens.tobytes(), f"{name}.idx": idx(lengths)}
    if layout == "datatrove":
        ends = np.cumsum(lengths, dtype="<u8").tobytes()
        return {f"{name}.ds": tokens.tobytes(), f"{name}.ds.index": ends, f"{name}.ds.metadata": b"gpt2|2\n"}
    if layout == "olmo":
        spans = pairwise(accumulate(lengths, initial=0))
        table = "".join(f'{start},{end},"an,\nid",source.json.gz,7\r\n' for start, end in spans)
        return {f"{name}.npy": tokens.tobytes(), f"{name}.csv.gz": gzip.compress(table.encode(), 1, mtime=0)}
    if layout == "numpy":
        return {f"{name}.npy": npy(tokens)}
    header = struct.pack("<3i1012x", 20240520, 1, len(tokens)) if layout == "llm.c" else b""
    return {f"{name}.bin": header + tokens.tobytes()}


def put(folder, files):
    """Gives the first file's path."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files))


def ids(dataset):
    return [row["input_ids"] for row in dataset]
