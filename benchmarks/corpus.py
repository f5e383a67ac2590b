"""Builds the corpus from the text of the standard library and of the peers' environment."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import environments
from benchmarks.job import BLOCK, CORPUS, EOS, LENGTH, MANIFEST, ROOT, TOKENIZER, WINDOW, Job

VERSION = 2  # raise it when the corpus changes, so that old ones are rebuilt
SOURCE_ROWS = {"code": 15 * WINDOW, "prose": 10 * WINDOW, "headers": 10 * WINDOW}
FILE_ROWS = 8 * BLOCK
SMALL_BYTES, SMALL_PER_DOCUMENT = 100, 5
DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
DOWNLOAD = """
import sys, huggingface_hub
for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
    huggingface_hub.hf_hub_download("openai-community/gpt2", name, local_dir=sys.argv[1])
"""


def ensure():
    """Build the corpus if it is missing or old; give its manifest."""
    if not MANIFEST.exists() or json.loads(MANIFEST.read_text())["version"] != VERSION:
        environments.install("peers")
        environments.install("tokenizers-1.0")
        print("Building the corpus", file=sys.stderr)
        shutil.rmtree(CORPUS, ignore_errors=True)
        download = ["env", "HF_HUB_DISABLE_TELEMETRY=1", environments.python("peers"), "-c", DOWNLOAD]
        subprocess.run([*download, TOKENIZER.parent], check=True)
        subprocess.run([sys.executable, "-m", "benchmarks.corpus"], cwd=ROOT, check=True)
    return json.loads(MANIFEST.read_text())


def installed_text():
    """Each source's distinct texts, one for each file."""
    standard = Path(sysconfig.get_path("stdlib"))
    paths = [
        path
        for entry in standard.iterdir()
        if entry.name not in ("site-packages", "dist-packages")
        for path in [entry, *entry.rglob("*")]
    ]
    paths += (environments.ENVS / "peers" / "lib").rglob("*")
    texts = {name: {} for name in SOURCE_ROWS}  # dicts, as ordered sets
    for path in sorted(paths):
        if path.suffix in (".py", ".pyi"):
            source = "code"
        elif path.suffix in (".h", ".hpp", ".cuh"):
            source = "headers"
        elif path.suffix in (".md", ".rst") or path.name == "METADATA":
            source = "prose"
        else:
            continue
        try:
            text = path.read_text(encoding="utf-8")
        except UnicodeDecodeError:  # Python's own tests hold files in other encodings
            continue
        texts[source][text] = None
        if source == "code":
            texts["prose"][re.sub(r"\n +", "\n", "\n\n".join(DOCSTRING.findall(text)))] = None
    return texts


def documents(texts, rng):
    """Cut texts at line ends, to log-normal lengths: mostly 1 to 5 kB with a long tail, like web pages."""
    for text in texts:
        start = 0
        while len(text) - start > 700:
            end = text.find("\n", start + int(rng.lognormal(np.log(2400), 0.9))) + 1 or len(text)
            if end - start > SMALL_BYTES * SMALL_PER_DOCUMENT:
                yield text[start:end]
            start = end


def small_rows(document):
    data = document.encode()
    starts = range(0, SMALL_BYTES * SMALL_PER_DOCUMENT, SMALL_BYTES)
    return [data[start : start + SMALL_BYTES].decode(errors="ignore") for start in starts]


def write_arrow(path, table):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=BLOCK)


def write_part(job, source, number, texts, ids):
    """Write the same documents in every form."""

    def path(form, suffix):
        job.folder(source, form).mkdir(parents=True, exist_ok=True)
        return str(job.folder(source, form) / f"part-{number:04}.{suffix}")

    table = pa.table({"text": texts})
    write_arrow(path("arrow", "arrow"), table)
    pq.write_table(table, path("parquet", "parquet"), compression="zstd", row_group_size=BLOCK)
    with open(path("jsonl", "jsonl"), "w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    small = [row for text in texts for row in small_rows(text)]
    write_arrow(path("small", "arrow"), pa.table({"text": small}))
    write_arrow(path("tokens", "arrow"), pa.table({"input_ids": pa.array(ids, pa.list_(pa.int32()))}))


def link_tenfold(source):
    """Ten hard links to each file: to a loader, ten times the data, yet all of it in the page cache."""
    for form in ("arrow", "parquet"):
        folder = Job(form, "tenfold").folder(source)
        folder.mkdir(parents=True)
        for number, file in enumerate(map(Path, Job(form).files(source) * 10)):
            (folder / f"part-{number:04}{file.suffix}").hardlink_to(file)


def ensure_wide():
    """Copy the JSONL files with an id, a score and nested metadata beside each text, unless that is done."""
    for size, source in itertools.product(("warm-up", "full"), SOURCE_ROWS):
        folder = Job("jsonl-wide", size).folder(source)
        if folder.exists():
            continue
        print(f"Writing {folder.relative_to(ROOT)}", file=sys.stderr)
        draft, ids = folder.with_suffix(".part"), itertools.count()
        draft.mkdir(parents=True, exist_ok=True)
        for path in map(Path, Job("jsonl", size).files(source)):
            with path.open("rb") as lines, (draft / path.name).open("wb") as file:
                for line, number in zip(lines, ids, strict=False):
                    metadata = {"url": f"https://example.org/{source}/{number}", "language": "en", "bytes": len(line)}
                    fields = {"id": number, "score": number % 997 / 997, "metadata": metadata}
                    file.write(json.dumps(fields).encode().removesuffix(b"}") + b", " + line.removeprefix(b"{"))
        draft.rename(folder)  # last, so that a broken copy is redone


def write_token_file(size):
    target = Job("windows", size).token_file
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        for path in (path for source in SOURCE_ROWS for path in Job("packed", size).files(source)):
            for chunk in pa.ipc.open_file(path).read_all().column(0).chunks:
                chunk.flatten().to_numpy().astype(np.uint16).tofile(file)


def build():
    from benchmarks.loaders.parts import Tokenizer

    tokenizer, rng = Tokenizer(), np.random.default_rng(0)
    manifest = {"version": VERSION, "full": {}, "tenfold": {}, "text": {}}
    for source, files in installed_text().items():
        texts = list(documents(files, rng))
        ids = [
            np.append(document, EOS).astype(np.int32)
            for start in range(0, len(texts), BLOCK)
            for document in tokenizer.ids(texts[start : start + BLOCK])
        ]
        # A machine has less text than ten windows, so it is dealt again and again, each time reshuffled.
        rows = SOURCE_ROWS[source]
        order = np.concatenate([rng.permutation(len(texts)) for _ in range(rows // len(texts) + 1)])[:rows]
        for size, parts in (
            ("full", order.reshape(-1, FILE_ROWS)),
            ("warm-up", order[: 2 * BLOCK].reshape(2, BLOCK)),
        ):
            for number, part in enumerate(parts):
                write_part(Job("arrow", size), source, number, [texts[i] for i in part], [ids[i] for i in part])
        link_tenfold(source)

        sizes = np.array([len(text.encode()) for text in texts])
        lengths = np.array([len(document) for document in ids])[order]
        counts = {
            "rows": rows,
            "small_rows": rows * SMALL_PER_DOCUMENT,
            "tokens": int(lengths.sum()),
            "truncated_tokens": int(lengths.clip(max=LENGTH).sum()),
        }
        manifest["full"][source] = counts
        manifest["tenfold"][source] = {name: 10 * count for name, count in counts.items()}
        manifest["text"][source] = {
            "bytes": int(sizes[order].sum()),
            "distinct_bytes": int(sizes.sum()),
            "median_bytes": int(np.median(sizes)),
        }
    for size in "warm-up", "full":
        write_token_file(size)
    MANIFEST.write_text(json.dumps(manifest, indent=1))  # last, so that a broken build is redone


if __name__ == "__main__":
    environments.enter("1.0")
    build()
