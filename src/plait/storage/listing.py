"""From what the user names (files, folders, globs, URLs) to data files in a fixed order."""

from __future__ import annotations

import glob
import os
import re
from typing import Any

from plait.errors import ConfigError
from plait.storage.local import File, LocalFile


def natural(name: str) -> list[Any]:
    return [[int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", name))], name]


def path_list(name, paths):
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(p) for p in paths]


def checked_options(options):
    return dict(options or {})


absolute = os.path.abspath


def list_files(paths, options):
    return [file for path in paths for file in _list(path)]


def _list(path: str) -> list[File]:
    if os.path.isfile(path):
        names = [path]
    else:
        pattern = os.path.join(glob.escape(path), "**") if os.path.isdir(path) else path
        names = [each for each in glob.glob(pattern, recursive=True) if os.path.isfile(each)]
        names = [each for each in names if not os.path.basename(each).startswith("_")]
    if not names:
        raise ConfigError(f"Nothing matches {path}.")
    return [LocalFile(name, os.stat(name)) for name in sorted(names, key=natural)]
