"""Every public name in samples/face.txt has a docstring with its arguments and an example that runs."""

import doctest
import inspect
import os
import re
import subprocess
import sys
import tempfile
from functools import reduce
from pathlib import Path

import pytest

import plait

RECORD = (Path(__file__).parent / "samples/face.txt").read_text()
NAMES = re.findall(r"^((?:plait|[A-Z]\w+)(?:\.[A-Za-z]\w*)+)", RECORD, re.MULTILINE)
NEEDS_EXTRAS = re.compile(r"plait\.torch\.|SingleDatasetBatchSampler\.|WholeState\.|Dataset\.(chat|decode_)")
CORE = [name for name in NAMES if not NEEDS_EXTRAS.match(name)]
EXTRAS = [name for name in NAMES if NEEDS_EXTRAS.match(name)]


def find(name):
    """The object that has this name's docstring. A plain attribute has none of its own, so it gives its class."""
    first, *rest = name.split(".")
    if first == "plait":
        return reduce(getattr, rest, plait)
    if first == "Microbatches":
        owner = type(plait.microbatches([1], 1))
    else:
        owner = getattr(plait, first, None) or getattr(plait.torch, first)
    member = getattr(owner, rest[0], None)
    return member if inspect.isroutine(member) or isinstance(member, property) else owner


def gaps(name):
    """What the docstring lacks, or has too many of."""
    found, last = find(name), name.rpartition(".")[2]
    text = inspect.cleandoc(found.__doc__ or "")
    if inspect.isclass(found) and found.__name__ != last:
        return set() if f"\n    {last}: " in text else {"an entry in its class's docstring"}
    is_called = callable(found) and found is not plait.Dataset and not name.endswith("Error")
    arguments = set(inspect.signature(found).parameters) - {"self"} if is_called else set()
    section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    described = set(re.findall(r"^    \**(\w+): ", section, re.MULTILINE))
    return (arguments ^ described) | (set() if "\nExample:\n    >>> " in text else {"an example"})


def failed_examples(names):
    """Runs each docstring's example in an empty folder of its own, and prints those that fail."""
    runner, start = doctest.DocTestRunner(verbose=False), Path.cwd()
    for text, name in {find(name).__doc__: name for name in reversed(names)}.items():
        os.chdir(tempfile.mkdtemp(dir=start))
        runner.run(doctest.DocTestParser().get_doctest(text, {"plait": plait}, name, None, 0))
    assert runner.tries
    return runner.failures


@pytest.mark.parametrize("names", [CORE, pytest.param(EXTRAS, marks=pytest.mark.slow)], ids=["core", "extras"])
def test_each_docstring_has_its_arguments_and_an_example(names):
    assert names and {name: lacks for name in names if (lacks := gaps(name))} == {}


@pytest.mark.parametrize("method", ["stats", "trace"])
def test_the_keys_of_a_result_are_in_its_docstring(method):
    keys = re.findall(r"\b[a-z]\w*", re.search(rf"^{method}\(\):(.*)", RECORD, re.MULTILINE)[1])
    assert set(keys) <= set(re.findall(r"\w+", getattr(plait.Loader, method).__doc__))


def test_the_examples_run(tmp_path):
    """They get a process of their own, since some register a format or a step for good."""
    program = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_the_examples_that_need_extras_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not failed_examples(EXTRAS)


if __name__ == "__main__":
    sys.exit(bool(failed_examples(CORE)))
