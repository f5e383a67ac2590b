"""plait through its public API, with every default but the window."""

import plait
from benchmarks.job import EOS, LENGTH, SHARES, TOKENIZER, WINDOW


def source(job, paths):
    rows = plait.read(paths, columns=None if job.form == "jsonl-wide" else [job.column])
    len(rows)  # scans the catalog now, as the peers build their indexes before the clock
    return rows.shuffle(window=WINDOW).repeat()


def dataset(job, *, engine=None):
    data = plait.mix({name: source(job, str(job.folder(name))) for name in SHARES}, SHARES)
    if job.tokenizes:
        data = data.tokenize(str(TOKENIZER), **({"engine": engine} if engine else {}))
    if job.workload == "best-fit":  # with positions and segments, since grain's packer makes them too
        return data.pack(LENGTH, method="best_fit", overflow="truncate", pad_id=EOS, boundaries=True)
    return data.pack(LENGTH) if job.packs else data


def steps(job, data, batch_size=None, state=None, **options):
    """A training loop's use of a loader: take a batch, and note the state."""
    column = "segment_ids" if job.workload == "best-fit" else "input_ids" if job.packs else "text"
    loader = plait.Loader(data, batch_size or job.batch_size, **options)
    if state is None:
        loader.seek(0)  # measures small sources now, as the peers build their indexes before the clock
    else:
        loader.load_state_dict(state)

    def batches():
        with loader:
            for batch in loader:
                loader.state_dict()
                yield batch[column]

    return batches()


def load(job, engine=None, **options):
    return steps(job, dataset(job, engine=engine), **options)


def mds(job):
    """The shards that mosaicml-streaming has written for itself."""
    data = plait.mix({name: source(job, str(job.scratch("mosaic", name))) for name in SHARES}, SHARES)
    job.warm_page_cache("mosaic")
    return steps(job, data)


def indexed(job):
    """The same tokens in the same shares. An indexed pack comes before the mix."""

    def packed(name):
        return plait.read(job.folder(name)).index().shuffle(window=WINDOW).repeat().pack(LENGTH)

    return steps(job, plait.mix({name: packed(name) for name in SHARES}, job.token_shares()))


def windows(job, batch_size=None):
    data = plait.read_tokens(job.token_file, dtype="uint16", length=LENGTH)
    return steps(job, data.shuffle(window=WINDOW).repeat(), batch_size)


def many_sources(job, count=3):
    """The usual mix from `count` sources, which share out the files and the weight of the usual three."""
    sources, weights = {}, {}
    for place, (name, share) in enumerate(SHARES.items()):
        parts, files = len(range(place, count, len(SHARES))), job.files(name)
        for part in range(parts):
            sources[f"{name}-{part}"] = source(job, files[part::parts])
            weights[f"{name}-{part}"] = share / parts
    return steps(job, plait.mix(sources, weights))


def without_repeated_words(row):
    """A cleaning function in pure Python, which holds the GIL for as long as it runs."""
    lines = (dict.fromkeys(word.lower() for word in line.split()) for line in row["text"].splitlines())
    return {"text": "\n".join(" ".join(sorted(words)) for words in lines)}


def mapped(job, processes=0):
    return steps(job, dataset(job).map(without_repeated_words, processes=processes))
