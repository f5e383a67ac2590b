"""litdata, on the Parquet files, or on a copy of the Arrow ones in its own format."""

import litdata
from litdata.streaming.cache import Cache
from litdata.streaming.item_loader import ParquetLoader

from benchmarks.job import ROWS, SHARES
from benchmarks.loaders import parts


def texts(rows):
    return [row["text"] for row in rows]


def load(job, workers=0, low_memory=True):
    def parquet(name):
        def write(folder):
            parts.link_files(job, name, folder)
            litdata.index_parquet_dataset(folder)

        folder = parts.prepared(job, "litdata", name, write)
        return litdata.StreamingDataset(folder, item_loader=ParquetLoader(low_memory=low_memory), shuffle=True)

    def converted(name):
        def write(folder):
            cache = Cache(folder, chunk_bytes="64MB")
            for index, text in enumerate(parts.texts_of(job, name)):
                cache[index] = {"text": text}
            cache.done()
            cache.merge()

        return litdata.StreamingDataset(parts.prepared(job, "litdata", name, write), shuffle=True)

    sources = list(map(parquet if job.form == "parquet" else converted, SHARES))
    rows = litdata.CombinedStreamingDataset(sources, weights=list(SHARES.values()), iterate_over_all=False)
    context = "spawn" if workers and job.form == "parquet" else None  # it refuses to fork beside polars
    return litdata.StreamingDataLoader(
        rows, batch_size=ROWS, num_workers=workers, collate_fn=texts, multiprocessing_context=context
    )
