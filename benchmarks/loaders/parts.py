"""What a user must write by hand around the peers: blocks, a tokenizer call and a packer."""

import itertools
import os
import shutil

import numpy as np
import pyarrow as pa

from benchmarks.job import BLOCK, EOS, LENGTH, SEQUENCES, SHARES, TOKENIZER


class Tokenizer:
    """gpt2, by the fastest call that the installed tokenizers has."""

    def __init__(self):
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(str(TOKENIZER))
        self.compiled = hasattr(tokenizer, "compile")
        self.encode = tokenizer.compile().encode_batch if self.compiled else tokenizer.encode_batch_fast

    def ids(self, texts):
        if self.compiled:
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in self.encode(texts)]
        return [np.array(encoding.ids, np.uint32) for encoding in self.encode(texts)]

    def joined(self, texts):
        eos = np.array([EOS], np.uint32)
        return np.concatenate([part for ids in self.ids(texts) for part in (ids, eos)])


def pack(runs):
    """Cut runs of tokens into batches."""
    size, rest = SEQUENCES * LENGTH, None
    for run in runs:
        tokens = run if rest is None else np.concatenate([rest, run])
        whole = len(tokens) // size * size
        yield from tokens[:whole].reshape(-1, SEQUENCES, LENGTH)
        rest = tokens[whole:]


def finish(job, chunks):
    """Batches from chunks of documents: lists of strings, or for token lists their joined ids."""
    if job.workload == "online":
        return pack(map_lazily(Tokenizer().joined, chunks))
    return pack(chunks) if job.packs else chunks


def map_lazily(function, iterable):
    # The built-in map calls iter() at once, which would start a loader's workers before the clock.
    for item in iterable:
        yield function(item)


def mapped_blocks(path):
    """The one column of an Arrow file, block by block, memory-mapped."""
    reader = pa.ipc.open_file(pa.memory_map(path))
    return [reader.get_batch(i).column(0) for i in range(reader.num_record_batches)]


def token_lists(block):
    values = block.values.to_numpy()
    return [values[start:end] for start, end in itertools.pairwise(block.offsets.to_pylist())]


def line_offsets(job, source, path):
    """Where each line of a JSONL file starts, and where the last one ends; indexed once and kept."""
    index = job.scratch("lines", source) / (path.rpartition("/")[2] + ".npy")
    if not index.exists():
        ends = np.flatnonzero(np.fromfile(path, np.uint8) == ord("\n")) + 1
        index.parent.mkdir(parents=True, exist_ok=True)
        np.save(index, np.append(0, ends))
    return np.load(index)


def block_readers(job, source):
    """For each block of a source, a function that decodes it into an Arrow column on the calling thread."""
    from pyarrow import json as pj
    from pyarrow import parquet as pq

    def arrow(path):
        return [lambda block=block: block for block in mapped_blocks(path)]

    def parquet(path):
        metadata = pq.read_metadata(path)

        def read(group):
            file = pq.ParquetFile(path, metadata=metadata, memory_map=True)
            return file.read_row_group(group, use_threads=False).column(0)

        return [lambda group=group: read(group) for group in range(metadata.num_row_groups)]

    def jsonl(path):
        data = pa.memory_map(path).read_buffer()
        typed = pj.ParseOptions(explicit_schema=pa.schema({"text": pa.string()}))

        def read(start, end):
            whole = pj.ReadOptions(use_threads=False, block_size=end - start)
            return pj.read_json(pa.BufferReader(data[start:end]), whole, typed).column(0)

        cuts = line_offsets(job, source, path)[::BLOCK].tolist()
        return [lambda span=span: read(*span) for span in itertools.pairwise(cuts)]

    blocks_of = {"parquet": parquet, "jsonl": jsonl}.get(job.form, arrow)
    return [reader for path in job.files(source) for reader in blocks_of(path)]


def mixed_order(sizes):
    """A shuffled mix of the sources' items, as positions in their concatenation, until one runs out."""
    rng = np.random.default_rng(0)
    total = min(size / share for size, share in zip(sizes, SHARES.values(), strict=True))
    starts = np.cumsum([0, *sizes[:-1]])
    chosen = [
        start + rng.permutation(size)[: int(total * share)]
        for start, size, share in zip(starts, sizes, SHARES.values(), strict=True)
    ]
    return rng.permutation(np.concatenate(chosen))


def mixed_blocks(job):
    """The block readers of all sources, in a shuffled mix."""
    sources = [block_readers(job, source) for source in SHARES]
    readers = list(itertools.chain(*sources))
    return [readers[i] for i in mixed_order([len(source) for source in sources])]


def prepared(job, peer, source, write):
    """A peer's own folder for a source, filled by write(folder) on first use."""
    folder = job.scratch(peer, source)
    complete = folder.with_suffix(".complete")
    if not complete.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write(str(folder))
        complete.touch()
    return str(folder)


def link_files(job, source, folder):
    """For peers that write an index beside the data."""
    for path in job.files(source):
        os.link(path, os.path.join(folder, os.path.basename(path)))


def texts_of(job, source):
    for path in job.files(source):
        for block in mapped_blocks(path):
            yield from block.to_pylist()


def chunk_of(job, column):
    """What finish() takes, from an Arrow column of documents."""
    if job.form != "tokens":
        return column.to_pylist()
    return (column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column).flatten().to_numpy()
