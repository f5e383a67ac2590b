"""The public face, against its record in samples/face.txt. A line there may be added or extended, never taken away."""

import inspect
import json
import re
from pathlib import Path

import pytest
import typer

import plait
import plait.torch
from plait import cli
from plait.recipe import registry

ROOT = Path(__file__).parent.parent
RECORD = (ROOT / "tests/samples/face.txt").read_text().splitlines()
RECIPE = """
global_batch_size: 2
max_steps: 2
sources: {NAME: {path: a.jsonl, on_error: skip}}
steps: [{tokenize: bytes}, index, repeat, {pack: 4}]
"""
COMMAND_LINES = {
    "demo": "",
    "inspect": "a.jsonl --format jsonl",
    "plan": "r.yaml",
    "peek": "r.yaml",
    "trace": "r.yaml --step 0",
    "verify": "r.yaml --steps 2",
    "bench": "r.yaml --seconds 0.01",
    "report": "r.yaml",
    "state": "state.json",
    "index": "r.yaml --workers 1",
    "prepare": "r.yaml --out prepared --workers 1",
    "cache": "",
}
# Their keys come from the data, or are recorded on another line.
NOT_ENTERED = "checks columns decoded formats kinds plan sample schema shares stats weights"


def signature(name, function):
    """Names, kinds and defaults, without annotations."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([each for each in bare if each.name != 'self'])}"


def members(name, instance):
    """What plait's own classes give an object, and not what it inherits from a framework."""
    own = {key for kind in type(instance).__mro__ if kind.__module__.startswith("plait") for key in vars(kind)}
    for key in sorted(own | set(vars(instance))):
        if key[0] != "_":
            value = getattr(instance, key)
            yield signature(f"{name}.{key}", value) if inspect.ismethod(value) else f"{name}.{key}"
    dunders = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")
    yield from (f"{name}.{key}" for key in dunders if key in own)


def keys(value):
    """Nested keys, in one line."""
    if isinstance(value, list):
        return keys(value[0]) if value else ""
    if not isinstance(value, dict):
        return ""
    return "{" + " ".join(key + ("" if key in NOT_ENTERED.split() else keys(value[key])) for key in sorted(value)) + "}"


def python_face():
    for module, lazy in (plait, []), (plait.torch, ["DataModule", "Trainer"]):
        for key in dir(module) + lazy:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
            else:
                yield name if value is plait.Dataset else signature(name, value)
    yield from (f"Format.{key}" for key in {**plait.Format.__annotations__, **vars(plait.Format)} if key[0] != "_")
    data = plait.from_rows({"n": [1]})
    loader = plait.Loader(data, 1)
    for each in (
        data,
        loader,
        plait.Flatten(),
        plait.Pad(),
        plait.microbatches([1], 1),
        plait.PromptPool(data),
        plait.RolloutStore(),
        plait.Schedule({0: {"a": 1}}),
        plait.ShuffleBuffer([], 1),
        plait.torch.SingleDatasetBatchSampler([[1]], 1),
        plait.torch.WholeState(loader),
    ):
        yield from members(type(each).__name__, each)


def recipe_face():
    """The keys that a recipe takes are those that it offers in place of a wrong one."""
    wrong = {"top": "{_: 1}", "source": "source: {path: a, _: 1}", "mix": "{sources: {a: a}, mix: {_: 1}}"}
    for place, text in {**wrong, "nested mix": "sources: {a: {sources: {b: b}, _: 1}}"}.items():
        Path("wrong.yaml").write_text(text)
        with pytest.raises(plait.ConfigError) as refused:
            plait.load("wrong.yaml")
        offered = re.findall(r"\w+", str(refused.value).partition("Choose from:")[2])
        yield f"recipe, {place}: {' '.join(sorted(offered))}"
    for kind, known in {"sources": registry.SOURCES, "steps": registry.STEPS, "collates": registry.COLLATES}.items():
        yield f"recipe, {kind}: {' '.join(sorted(known))}"
    yield f"entry points: {registry.ENTRY_POINTS}"


def command_face():
    for name, command in typer.main.get_command(cli.application()).commands.items():
        words = (each.opts[0] if each.param_type_name == "option" else each.metavar for each in command.params)
        yield f"$ plait {name} {' '.join(words)}"


def result_face(capsys):
    Path("a.jsonl").write_text('{"text": "some words"}\n{"cut\n')
    Path("r.yaml").write_text(RECIPE)
    with plait.load("r.yaml") as loader:
        next(iter(loader))
        Path("state.json").write_text(json.dumps(loader.state_dict()))
        yield f"stats(): {keys(loader.stats())}"
        yield f"trace(): {keys(loader.trace())}"
    for name, rest in COMMAND_LINES.items():
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main([name, *rest.split(), "--json"])
        yield f"{name} --json: {keys(json.loads(capsys.readouterr().out.splitlines()[0]))}"


@pytest.mark.filterwarnings("ignore:Skipping .* bad record")
def test_the_public_face_is_as_recorded(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = "".join(file.read_text() for file in Path(plait.__file__).parent.rglob("*.py"))
    variables = sorted(set(re.findall(r'environ\.get\("(\w+)"', source)))
    face = [*python_face(), *recipe_face(), *command_face(), *result_face(capsys), f"variables: {' '.join(variables)}"]
    assert face == RECORD


@pytest.mark.parametrize(
    ("kind", "pages"),
    [
        (r"(?:plait|[A-Z]\w+)\.(\w+(?:\.\w+)?)|variables:(.*)", ["api"]),
        (r"\$ (.*)|\w+ --json:(.*)", ["commands", "scale"]),
        (r"(?:recipe, .*|entry points):(.*)", ["recipes", "api"]),
    ],
    ids=["python", "commands", "recipes"],
)
def test_the_manual_names_all_of_it(kind, pages):
    word = re.compile(r"--[\w-]+|\b[A-Za-z]\w*")
    recorded = " ".join(found[found.lastindex] for line in RECORD if (found := re.match(kind, line)))
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    manual += plait.read.__doc__ if "recipes" in pages else ""  # a source takes its arguments as keys
    assert recorded and set(word.findall(recorded)) - set(word.findall(manual)) <= {"NAME"}
