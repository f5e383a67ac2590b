"""What is measured, and the targets that it is held to.

To add a benchmark, write a function that returns a dict of figures, and list it here: by its name if it is in
probes.py, else as "module:name".
"""

from dataclasses import dataclass, field, replace

PLAIT, CEILING, PEER, BY_HAND = "plait", "ceiling", "peer", "by hand"
CORES, ONE_MORE = "the cores", "the cores and one"  # in a Run's settings, these stand for numbers


@dataclass(frozen=True)
class Run:
    """One call of benchmarks.measure, in a fresh process."""

    label: str
    measurement: str
    options: dict
    role: str = PLAIT
    environment: str | None = None  # None: the one that has plait
    settings: tuple = ({},)  # alternatives, the likeliest first; the fastest counts

    def settings_for(self, cores):
        numbers = {CORES: cores, ONE_MORE: cores + 1}
        return [{name: numbers.get(value, value) for name, value in each.items()} for each in self.settings]


@dataclass(frozen=True)
class Target:
    """A figure of one run, or its ratio to the same figure of another. Of several, the highest counts."""

    what: str
    figure: str
    of: str | tuple = PLAIT
    against: str | tuple = ()
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    runs: list
    targets: list
    unit: str | None = None  # of a speed
    before: list = field(default_factory=list)  # run once first; their figures are dropped
    once: bool = False


def speed(label, loader, role=PLAIT, environment=None, settings=({},), **options):
    return Run(label, "speed", {"loader": loader, **options}, role, environment, settings)


def each(name, *values):
    return tuple({name: value} for value in values)


def having(runs, **options):
    return [replace(run, options=run.options | options) for run in runs]


OURS, LIMIT = speed(PLAIT, "plait:load"), speed(CEILING, "ceilings:load", CEILING)
DATASETS = speed("datasets, memory-mapped", "datasets:load", PEER, "peers", each("workers", 0, CORES))
USUAL = speed("datasets, through a DataLoader", "datasets:by_data_loader", PEER, "peers", each("workers", 0, CORES))
STREAMING = speed("datasets, streaming", "datasets:streaming", PEER, "peers", each("workers", 0, CORES))
GRAIN = speed("grain", "grain:load", PEER, "peers", each("workers", 0, CORES))
GRAIN_ALONE = replace(GRAIN, settings=each("workers", 0))  # on Parquet its workers take 25 s to start
FIRST_FIT = speed("grain, first-fit", "grain:first_fit", PEER, "peers", each("workers", 0, CORES))
ZEPHON = speed("zephon", "zephon:load", PEER, "peers", each("runner", "inline", "threads"))
LITDATA = speed("litdata", "litdata:load", PEER, "peers", each("workers", 0, CORES))
LITDATA_COPY = replace(LITDATA, label="litdata, own format")
MOSAIC = speed("mosaicml-streaming, own format", "mosaic:load", PEER, "peers", each("workers", CORES, 0))
NODES = speed("torchdata.nodes, by hand", "nodes:load", BY_HAND, "peers", each("threads", 0, CORES))
WINDOWED = speed("pyarrow by hand, shuffled", "window:load", BY_HAND)
UNTHREADED = speed("plait, prefetch=0", "plait:load", prefetch=0)
FASTOKENS = speed("plait, fastokens", "plait:load", engine="fastokens")
MAP_SETTINGS = ({"workers": CORES}, {"workers": CORES, "batched": True}, {"batched": True})
CHAT_MAP = Run("datasets.map", "chats", {"loader": "with_datasets"}, PEER, "peers", MAP_SETTINGS)
FANCY = speed("memmap, one index a batch", "memmap:indexed", BY_HAND)
STACKED = speed("memmap, a slice a row", "memmap:stacked", BY_HAND)
DECODING = speed(PLAIT, "pictures:plait_decoding"), speed(CEILING, "pictures:ceiling", CEILING)
PILLOW = speed("DataLoader, Pillow", "pictures:data_loader", PEER, "peers", each("workers", CORES, ONE_MORE))
PILLOW_MAP = speed("plait, Pillow in map", "pictures:plait_with_pillow")
WEBDATASET = speed("webdataset", "pictures:webdataset", PEER, "peers", each("workers", CORES, ONE_MORE))
IMAGE_COLUMN = speed("datasets, memory-mapped", "pictures:datasets", PEER, "peers", each("workers", CORES, ONE_MORE))
SPDL = speed("SPDL, Pillow", "pictures:spdl", PEER, "peers", each("threads", CORES, ONE_MORE))
SPDL_TUNED = speed(
    "SPDL, simplejpeg by hand", "pictures:spdl", BY_HAND, "peers", SPDL.settings, decoder="with_simplejpeg"
)
STEERING = {"every ten steps": 10, "never": None}


def race(name, title, unit, others, share=None, in_block=None, **options):
    """plait should be as fast as the best peer, and reach `share` of the ceiling and `in_block` of NODES."""
    peers = tuple(run.label for run in others if run.role == PEER)
    targets = [
        Target("speed against the best peer", "speed", against=peers, at_least=1),
        Target("speed against the ceiling", "speed", against=CEILING, at_least=share),
    ]
    if USUAL in others:
        targets.append(Target("speed against datasets as usually used", "speed", against=USUAL.label))
    if NODES in others:
        targets.append(Target("speed against an in-block shuffle", "speed", against=NODES.label, at_least=in_block))
    if WINDOWED in others:
        targets.append(Target("speed against a reader by hand", "speed", against=WINDOWED.label, at_least=0.9))
    if UNTHREADED in others:
        targets.append(Target("speed against prefetch=0", "speed", against=UNTHREADED.label, at_least=1))
    if FASTOKENS in others:
        targets.append(Target("speed with fastokens", "speed", FASTOKENS.label, CEILING))
    return Benchmark(name, title, having([OURS, LIMIT, *others], **{"workload": name, **options}), targets, unit)


def pictures(form, title, others):
    runs = [*DECODING, PILLOW, *others]
    targets = [
        Target("speed against a DataLoader", "speed", against=PILLOW.label, at_least=1.7),
        Target("speed against the best peer", "speed", against=tuple(run.label for run in runs if run.role == PEER)),
        Target("speed against decoding alone", "speed", against=CEILING, at_least=0.85),
        Target("memory against a DataLoader", "memory", against=PILLOW.label, at_most=1.5),
    ]
    if PILLOW_MAP in others:
        targets.append(Target("speed with the same function", "speed", PILLOW_MAP.label, PILLOW.label, at_least=1))
    return Benchmark(
        f"images-{form}", title, having(runs, workload=f"images-{form}", seconds=5), targets, "rows", PHOTOS
    )


def first_batch(label, **options):
    return Run(label, "first_batch", options)


def importing(label, modules, *role_and_environment):
    return Run(label, "importing", {"modules": modules}, *role_and_environment)


WORKLOADS = ("arrow", "parquet", "jsonl", "small", "packed", "online")
BESIDE_TRAINING = ("parquet", "jsonl", "online")
PHOTOS = [Run("writing photographs", "photos:ensure", {})]
FORMS = ("tar", "folder", "parquet")
FIRST_USE = "with read and Loader"  # a bare import loads next to nothing
STARTS = [first_batch(workload, workload=workload) for workload in WORKLOADS]
IMPORTS = [importing(PLAIT, "plait"), importing("numpy and pyarrow", "numpy,pyarrow", CEILING)]
IMPORTS.append(Run(FIRST_USE, "importing", {"modules": "plait", "names": ["read", "Loader"]}))

RACES = [
    race("arrow", "Rows, Arrow", "rows", [DATASETS, USUAL, GRAIN, LITDATA_COPY, MOSAIC, NODES, UNTHREADED], in_block=1),
    race("parquet", "Rows, Parquet", "rows", [LITDATA, STREAMING, ZEPHON, GRAIN_ALONE, NODES, WINDOWED], seconds=2.5),
    race("jsonl", "Rows, JSONL", "rows", [GRAIN, STREAMING, ZEPHON, NODES, WINDOWED], seconds=2.5),
    race("small", "100-byte rows", "rows", [DATASETS, USUAL, GRAIN, NODES], in_block=1),
    race("packed", "Packed token lists", "tokens", [DATASETS, USUAL, GRAIN, NODES]),
    Benchmark(
        "indexed",
        "Packed token lists, indexed",
        having([speed(PLAIT, "plait:indexed"), LIMIT, DATASETS], workload="packed"),
        [
            Target("speed against the best peer", "speed", against=DATASETS.label, at_least=2),
            Target("speed against the ceiling", "speed", against=CEILING, at_least=0.6),
        ],
        "tokens",
    ),
    race("online", "Online, tokenizers 1.0", "tokens", [DATASETS, GRAIN], share=0.75, seconds=5),
    race(
        "online-0.23",
        "Online, tokenizers 0.23",
        "tokens",
        [FASTOKENS, replace(DATASETS, settings=each("workers", 0))],  # the tokenizer has both cores busy
        share=0.9,
        workload="online",
        tokenizers="0.23",
        seconds=10,
    ),
    pictures("tar", "Pictures, tar shards", [WEBDATASET]),
    pictures("folder", "Pictures, a folder", [PILLOW_MAP, SPDL, SPDL_TUNED]),
    pictures("parquet", "Pictures, Parquet", [IMAGE_COLUMN]),
]

SHARED = {
    f"{'endless' if endless else 'finite'} {method}": {"endless": endless, "method": method}
    for method in ("concat", "best_fit")
    for endless in (False, True)
}
PLANNED = {way: {"way": way} for way in ("best-fit", "concat after a mix", "grouping", "a mix by tokens")}
PLANNED["best-fit on 16 lanes"] = {"way": "best-fit", "lanes": 16}

BENCHMARKS = [
    *RACES,
    Benchmark(
        "mds",
        "Rows, MDS",
        having([speed(PLAIT, "plait:mds"), MOSAIC], workload="arrow"),
        [Target("speed against mosaicml-streaming", "speed", against=MOSAIC.label, at_least=1)],
        "rows",
        before=having([replace(MOSAIC, settings=({},))], workload="arrow"),  # it writes the shards
    ),
    Benchmark("jsonl-online", "Online, from JSONL", having([OURS], workload="jsonl-online", seconds=5), [], "tokens"),
    *(
        Benchmark(
            f"windows-{rows}",
            f"Token windows, {rows} a batch",
            having([speed(PLAIT, "plait:windows"), FANCY, STACKED], workload="windows", batch_size=rows),
            [
                Target("speed against one index a batch", "speed", against=FANCY.label),
                Target("speed against a slice a row", "speed", against=STACKED.label, at_least=1),
            ],
            "tokens",
        )
        for rows in (8, 256)
    ),
    Benchmark(
        "indexing",
        "Building an index",
        [Run(PLAIT, "indexing:building", {"workload": "online"}), *having([LIMIT], workload="online", seconds=5)],
        [Target("speed against tokenizing alone", "speed", against=CEILING, at_least=0.8)],
        "tokens",
    ),
    Benchmark(
        "partition",
        "Partitioning into 24 parts",
        [Run(PLAIT, "partition:passes", {})],
        [Target("blocks read, over those of the source", "ratio", at_most=1)],
        once=True,
    ),
    Benchmark(
        "parts",
        "A mix of 24 parts",
        [Run(way, "partition:training", {"way": way}) for way in ("whole", "parquet", "cache", "folders")],
        [],
        "rows",
    ),
    Benchmark(
        "checking",
        "Checking a stored index or cache",
        [Run(PLAIT, "indexing:checking", {})],
        [Target("time beyond that of its sample", "seconds", at_most=1)],
    ),
    Benchmark(
        "billions",
        "10 billion documents",
        [Run(PLAIT, "indexing:billions", {})],
        [Target("time to a late batch", "seconds", at_most=2), Target("peak memory", "memory", at_most=1e9)],
        before=[Run("scanning", "indexing:billions", {})],
    ),
    Benchmark(
        "share",
        "One rank of 8, indexed",
        [Run(label, "indexing:share", options) for label, options in SHARED.items()],
        [Target(f"text tokenized, over its share: {label}", "ratio", label, at_most=1.3) for label in SHARED],
        once=True,
    ),
    Benchmark(
        "planning",
        "Planning over measurements",
        [Run(label, "indexing:planning", options) for label, options in PLANNED.items()],
        [Target(f"speed of {label}", "speed", label, at_least=500_000) for label in PLANNED],
        "rows",
    ),
    Benchmark(
        "images-share",
        "Pictures, one rank of 8",
        [Run(form, "photos:shares", {"workload": f"images-{form}"}) for form in FORMS],
        [
            Target("bytes read, over its share", "ratio", FORMS, at_most=1.3),
            Target("bytes read by a scan", "scanned", "tar", at_most=0.05),
        ],
        before=PHOTOS,
        once=True,
    ),
    Benchmark(
        "segments",
        "Segments of a ten-minute FLAC",
        [Run(PLAIT, "manifests:segments", {}), Run("soundfile", "manifests:segments", {"by_hand": True}, BY_HAND)],
        [
            Target("CPU time against a seek by hand", "seconds", PLAIT, "soundfile", at_most=1.5),
            Target("bytes against a seek by hand", "bytes", PLAIT, "soundfile", at_most=1.5),
        ],
    ),
    Benchmark(
        "manifest-share",
        "A manifest's files, one rank of 8",
        [Run(PLAIT, "manifests:one_rank", {})],
        [Target("bytes read, over its share", "ratio", at_most=1.3)],
        once=True,
    ),
    Benchmark(
        "compressed",
        "Compressed shards, one rank of 8",
        [Run(PLAIT, "compressed:one_rank", {})],
        [
            Target("bytes unpacked, over its share", "ratio", at_most=1.5),
            Target("bytes added to the cache", "bytes", at_most=0),
        ],
        once=True,
    ),
    *(
        Benchmark(
            f"steering-{rows}",
            f"`set_weights`, steps of {rows} rows",
            [Run(label, "steering:every", {"steps": steps, "rows": rows}) for label, steps in STEERING.items()],
            [
                Target("speed against none", "speed", *STEERING),
                Target("blocks decoded, against none", "blocks", *STEERING),
            ],
            "tokens",
        )
        for rows in (64, 1024)
    ),
    Benchmark(
        "changes",
        "After 1,000 changes",
        [Run(PLAIT, "steering:after_many", {})],
        [
            Target("size of the state", "state_bytes", at_most=250_000),
            Target("time of `state_dict()`", "state_seconds", at_most=0.001),
            Target("time of the first after a change", "first_state_seconds"),
            Target("time of a resume", "seconds", at_most=1),
        ],
    ),
    Benchmark(
        "steady",
        "Parquet, a longer run",
        having([OURS, WINDOWED], workload="parquet", size="tenfold", seconds=6),
        [Target("speed against a reader by hand", "speed", against=WINDOWED.label, at_least=0.9)],
        "rows",
    ),
    Benchmark(
        "best-fit",
        "Whole documents",
        having([OURS, FIRST_FIT], workload="best-fit"),
        [
            Target("speed against first-fit", "speed", against=FIRST_FIT.label, at_least=10),
            Target("fill against first-fit", "fill", against=FIRST_FIT.label),
        ],
        "tokens",
    ),
    Benchmark(
        "chat",
        "Chats, tokenizers 0.23",
        having([Run(PLAIT, "chats", {"loader": "with_plait"}), CHAT_MAP], tokenizers="0.23"),
        [Target("speed against datasets.map", "speed", against=CHAT_MAP.label, at_least=1)],
        "tokens",
        before=[Run("writing chats", "write_chats", {"tokenizers": "0.23"})],
    ),
    Benchmark(
        "sources",
        "200 sources",
        having(
            [speed(f"{count} sources", "plait:many_sources", count=count) for count in (200, 3)],
            workload="arrow",
            size="tenfold",
            seconds=8,
        ),
        [Target("speed against 3", "speed", "200 sources", "3 sources", at_least=0.5)],
        "rows",
    ),
    Benchmark(
        "processes",
        "`map` in 2 processes",
        having(
            [speed(f"processes={count}", "plait:mapped", processes=count) for count in (2, 1)],
            workload="arrow",
            seconds=4,
        ),
        [Target("speed against 1", "speed", "processes=2", "processes=1", at_least=1.6)],
        "rows",
    ),
    Benchmark(
        "tenfold",
        "Ten times the data",
        having(
            [speed("ten times", "plait:load", size="tenfold", like="full"), speed("once", "plait:load")],
            workload="parquet",
            seconds=10,  # so that both read the same number of rows
        ),
        [
            Target("speed", "speed", "ten times", "once", at_least=0.9),
            Target("peak memory", "memory", "ten times", "once", at_most=1.2),
        ],
        "rows",
    ),
    Benchmark(
        "resume",
        "Resume at 90% of a pass",
        [
            first_batch("at 90%", workload="packed", percent=90),
            first_batch("at 1%", workload="packed", percent=1),
            first_batch("cold start", workload="packed"),
            Run("grain", "grain_resume", {"percent": 90}, PEER, "peers"),
        ],
        [
            Target("time against 1%", "seconds", "at 90%", "at 1%", at_most=1.5),
            Target("time against a cold start", "seconds", "at 90%", "cold start", at_most=1),
            Target("time against grain", "seconds", "at 90%", "grain"),
        ],
        before=[Run("saving states", "save_states", {"percents": [1, 90]})],
    ),
    Benchmark(
        "first-batch",
        "First batch",
        STARTS,
        [Target("time, on the slowest workload", "seconds", WORKLOADS, at_most=1)],
        before=STARTS,  # to cache the catalogs
    ),
    Benchmark("new-epoch", "A new epoch, 2 processes", [Run(PLAIT, "new_epoch", {})], [Target("time", "seconds")]),
    Benchmark(
        "import",
        "`import plait`",
        [*IMPORTS, importing("grain", "grain", PEER, "peers")],
        [
            Target("time", "seconds"),
            Target("time against its base", "seconds", FIRST_USE, "numpy and pyarrow", at_most=2),
            Target("time against grain", "seconds", FIRST_USE, "grain"),
        ],
        before=IMPORTS,  # to compile the modules
    ),
    Benchmark(
        "training",
        "Beside a training step",
        [Run(workload, "beside_training", {"workload": workload}) for workload in BESIDE_TRAINING],
        [
            Target("time spent waiting", "waiting", BESIDE_TRAINING, at_most=0.01),
            Target("slowdown of the step", "slowdown", BESIDE_TRAINING, at_most=0.05),
        ],
    ),
    Benchmark(
        "ranks",
        "One rank of 64",
        [
            Run("64 times one rank", "rank_cost", {"rank": 37, "world_size": 64}),
            Run("the whole job", "rank_cost", {"rank": 0, "world_size": 1}),
        ],
        [
            Target("CPU time", "cpu_seconds", "64 times one rank", "the whole job", at_most=1.3),
            Target("bytes read", "bytes", "64 times one rank", "the whole job", at_most=1.3),
        ],
    ),
    Benchmark(
        "leaks",
        "36,000 steps",
        [Run(PLAIT, "long_run", {})],
        [
            Target("growth of peak memory", "growth", at_most=0.1),
            Target("threads added", "threads", at_most=0),
            Target("open files added", "files", at_most=0),
        ],
        once=True,
    ),
]

# What --against measures: the timed workloads that 0.2 can run too, and one that no peer is given.
WIDE = Benchmark("jsonl-wide", "Rows, wide JSONL", having([OURS], workload="jsonl-wide", seconds=2.5), [], "rows")
LEFT_OUT = ("share", "planning", "leaks", "mds", "part", "checking", "segments", "manifest")
COMPARED = [*(benchmark for benchmark in BENCHMARKS if not benchmark.name.startswith(LEFT_OUT)), WIDE]
