"""zephon, which reads Parquet and JSONL but not Arrow."""

from zephon import Pipeline
from zephon.build_index import build_index
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.job import ROWS, SHARES, WINDOW
from benchmarks.loaders import parts


def load(job, runner="inline"):
    def dataset(name):
        def write(folder):
            parts.link_files(job, name, folder)
            build_index(job.form, folder, progress=False)

        return Dataset.from_path(name, parts.prepared(job, "zephon", name, write))

    sources = [dataset(name) for name in SHARES]
    work = StaticMixtureWorkSource(sources, SHARES, shuffle_block_size=WINDOW, exhausted_policy="redistribute")
    # A fetch decodes every block that it touches, so the default of 64 rows is many times slower.
    pipeline = Pipeline(work).fetch(max_batch=WINDOW).batch(ROWS).options(runner=runner, shutdown_mode="hard")
    return parts.map_lazily(lambda batch: [record.payload["text"] for record in batch.records], pipeline)
