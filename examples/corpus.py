"""Real text that every Python has, so that the examples download nothing."""

import ast
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = ["asyncio", "email", "logging", "unittest"]


def functions(package):
    """The documented functions of a package in the standard library: name, summary and code."""
    for path in sorted((LIBRARY / package).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (doc := ast.get_docstring(node)):
                node.body = node.body[1:] or [ast.Pass()]
                yield {"name": node.name, "summary": doc.splitlines()[0], "code": ast.unparse(node)}


def write_text(folder):
    """Writes prose.jsonl and code.jsonl, each with a `text` column."""
    sources = {
        "prose": [text for topic in topics.values() for text in topic.split("\n\n")],
        "code": [function["code"] for package in PACKAGES for function in functions(package)],
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, texts in sources.items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
