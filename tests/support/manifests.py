"""Manifests, and a count of the files that `load_files` opens."""

from pathlib import Path

from support.files import jsonl, write

import plait
from plait.io.roots import Root


def manifest(path, rows):
    write(Path(path), jsonl(rows))
    return plait.read(path)


def opened_files(monkeypatch):
    """A fixture's body: the names of the local files, as they are opened."""
    names, original = [], Root.open
    monkeypatch.setattr(Root, "open", lambda root, file: names.append(file.parts[-1]) or original(root, file))
    return names
