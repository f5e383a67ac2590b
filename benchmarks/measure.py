"""Takes one measurement in this process and prints it as JSON. Run it alone to profile:

python -m benchmarks.measure speed loader=plait:load workload=arrow
"""

import importlib
import json
import sys
from pathlib import Path

from benchmarks import environments
from benchmarks.job import Job

RESULT = "result: "  # marks our line among whatever a peer prints


def parse(word):
    name, _, value = word.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def main(measurement, *words):
    options = dict(map(parse, words))
    environments.enter(options.pop("tokenizers", "1.0" if Job(options.get("workload")).tokenizes else None))
    if source := options.pop("source", None):
        environments.use_plait(source)
    if measurement == "speed":
        bytes(16 * 2**20)  # as plait does, so that for peers and ceilings too glibc keeps freed memory for reuse
    module, _, name = measurement.rpartition(":")
    module = module or ("speed" if name == "speed" else "probes")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    figures = function(**options)
    if source and not Path(imported := importlib.import_module("plait").__file__).is_relative_to(source):
        raise RuntimeError(f"plait was imported from {imported}, and not from {source}.")
    print("\n" + RESULT + json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
