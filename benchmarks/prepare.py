"""Times `plait prepare` with one local worker and with two, from the start of the command to its end.

    python -m benchmarks.prepare [--tokenizer NAME] [--write]

It filters, tokenizes and packs the standard library's code, repeated until one core needs about 14 seconds.
The commands take turns, and each figure is the median of three runs.
--write puts the table into docs/scale.md.
"""

import argparse
import filecmp
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import plait

SECONDS, MOST_BYTES, ROUNDS, TARGET = 14, 10**9, 3, 1.6
DOCS = Path(__file__).parents[1] / "docs" / "scale.md"
CACHE = """
import sys, plait, pyarrow.compute as pc
text = plait.read("data").filter(pc.utf8_length(pc.field("text")) > 100)
text.tokenize(sys.argv[1]).pack(2048).cache("python/data")
"""


def write_corpus(folder, tokenizer):
    """Gives its bytes."""
    code = [file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    texts = [text[at : at + 3000] for text in code for at in range(0, len(text), 3000)]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    tokens = plait.from_rows({"text": texts}).tokenize(tokenizer)
    for _ in range(2):  # the first time fills the tokenizer's own cache
        began = time.perf_counter()
        list(plait.Loader(tokens, 256, format="arrow", prefetch=0))
    copies = max(2, min(round(SECONDS / (time.perf_counter() - began)), MOST_BYTES // len(lines)))
    folder.mkdir()
    for number in range(copies):
        (folder / f"{number}.jsonl").write_text(lines)
    plait.read(folder)  # scans it, for all runs alike
    return copies * len(lines)


def timed(*arguments, cwd):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-W", "ignore", *arguments], cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    tokenizer = os.path.abspath(arguments.tokenizer) if os.path.exists(arguments.tokenizer) else arguments.tokenizer
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        os.environ.update(PLAIT_CACHE=str(folder / "cache"), RAYON_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1")
        size = write_corpus(folder / "data", tokenizer)
        os.environ["HF_HUB_OFFLINE"] = "1"  # the tokenizer is here now, and the network is not what is timed
        steps = [{"filter": "utf8_length(text) > 100"}, {"tokenize": tokenizer}, {"pack": 2048}]
        (folder / "recipe.yaml").write_text(json.dumps({"source": "data", "steps": steps}))
        command = "-m", "plait", "prepare", "recipe.yaml"
        commands = {
            "python": ("`Dataset.cache`, on one core", "-c", CACHE, tokenizer),
            "1": ("`plait prepare --workers 1`", *command, "--out", "1", "--workers", "1"),
            "2": ("`plait prepare --workers 2`", *command, "--out", "2", "--workers", "2"),
        }
        runs = {title: [] for title, *_ in commands.values()}
        for out, (title, *words) in ROUNDS * list(commands.items()):
            shutil.rmtree(folder / out, ignore_errors=True)
            runs[title].append(timed(*words, cwd=folder))
        seconds = {title: statistics.median(each) for title, each in runs.items()}
        _, one, two = seconds.values()
        for file in filter(Path.is_file, (folder / "python").rglob("[!.]*")):
            inside = file.relative_to(folder / "python")
            assert all(filecmp.cmp(file, folder / out / inside, shallow=False) for out in "12"), file
    title = f"{size / 1e6:,.0f} MB of JSONL, {Path(tokenizer).name}"
    table = f"| {title} | seconds | MB/s | against one worker |\n| --- | ---: | ---: | ---: |\n" + "".join(
        f"| {name} | {each:.1f} | {size / 1e6 / each:.1f} | {one / each:.2f} |\n" for name, each in seconds.items()
    )
    print(f"{table}\nThe outputs are identical. Two workers: {one / two:.2f} times one; the target is {TARGET}.")
    if arguments.write:
        DOCS.write_text(re.sub(r"(?s)(<!-- prepare.py -->\n).*?(<!-- end -->)", rf"\1{table}\2", DOCS.read_text()))


if __name__ == "__main__":
    main()
