"""The work that every loader is given, and where its data lies."""

import json
import mmap
import os
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".bench"
CORPUS = HOME / "corpus"
TOKENIZER = CORPUS / "gpt2" / "tokenizer.json"
MANIFEST = CORPUS / "manifest.json"

USUAL_CORES = 2  # the published figures and the targets are for so many
SHARES = {"code": 0.6, "prose": 0.3, "headers": 0.1}
BLOCK = 1_000  # rows
WINDOW = 16 * BLOCK  # plait pools at least a block for each of its 16 lanes, so a smaller one would mislead
ROWS = 256  # strings in a batch
SEQUENCES, LENGTH = 8, 2048  # a packed batch
EOS = 50_256
PHOTOS, PICTURES, SIDE = 16_000, 64, 224  # in the corpus, in a batch, and their pixels each way

# The files that each workload reads. The first five give strings, the next five packed tokens, and the rest pictures.
FORMS = {
    "arrow": "arrow",
    "parquet": "parquet",
    "jsonl": "jsonl",
    "jsonl-wide": "jsonl-wide",
    "small": "small",
    "packed": "tokens",
    "best-fit": "tokens",
    "windows": "bin",
    "online": "arrow",
    "jsonl-online": "jsonl",
    **{name: name for name in ("images-tar", "images-folder", "images-parquet")},
}


def cores():
    """Those that this process is pinned to. It inherits them from `python -m benchmarks`."""
    return len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Job:
    workload: str
    size: str = "full"  # or "warm-up", or "tenfold"

    @property
    def form(self):
        return FORMS[self.workload]

    @property
    def column(self):
        return "input_ids" if self.form == "tokens" else "text"

    @property
    def tokenizes(self):
        return self.workload in ("online", "jsonl-online")

    @property
    def decodes(self):
        return self.workload.startswith("images")

    @property
    def packs(self):
        return self.form in ("tokens", "bin") or self.tokenizes

    @property
    def batch_size(self):
        return SEQUENCES if self.packs else ROWS

    def folder(self, source, form=None):
        return CORPUS / self.size / (form or self.form) / source

    def files(self, source, form=None):
        return sorted(map(str, self.folder(source, form).glob("part-*")))

    @property
    def token_file(self):
        """All three sources' tokens, as uint16 with no header."""
        return self.folder("code", "bin") / "part-0000.bin"

    def scratch(self, peer, source):
        """Where a peer keeps its index or its own copy of a source."""
        return CORPUS / self.size / peer / self.form / source

    def warm_page_cache(self, peer=None):
        """Touch every page of the files, and of a peer's copy of them: some hosts evict within minutes."""
        job = replace(self, size="full")  # the tenfold files are links to these
        folders = [job.folder(name) for name in SHARES] + [job.scratch(peer, name) for name in SHARES if peer]
        if self.decodes:  # some peers read the folder, whatever the workload
            folders = [job.folder("photos"), *job.folder("photos", "images-folder").iterdir()]
        for path in (path for folder in folders for path in folder.glob("*") if path.is_file() and path.stat().st_size):
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                data[:: mmap.PAGESIZE]

    def first_pass(self):
        """The rows, or the tokens, that the mix serves before its first source runs out."""
        if self.decodes:
            return PHOTOS
        sources = json.loads(MANIFEST.read_text())[self.size]
        count = "small_rows" if self.form == "small" else "rows"
        rows = min(sources[name][count] / share for name, share in SHARES.items())
        if not self.packs:
            return int(rows)
        kept = "truncated_tokens" if self.workload == "best-fit" else "tokens"
        return int(sum(rows * share * sources[n][kept] / sources[n]["rows"] for n, share in SHARES.items()))

    def token_shares(self):
        """Each source's tokens in the mix of documents, as weights for a mix of packed rows."""
        sources = json.loads(MANIFEST.read_text())["full"]
        return {name: share * sources[name]["tokens"] / sources[name]["rows"] for name, share in SHARES.items()}

    def steps_to(self, percent):
        """The packed batches in that share of the first pass."""
        return self.first_pass() * percent // (100 * SEQUENCES * LENGTH)
