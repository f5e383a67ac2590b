"""Finds a tokenizer's files: in a folder, in the Hugging Face cache, or on the Hub."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from plait.errors import ConfigError, import_extra
from plait.io.failures import reply_of

ACCEPTED = '"bytes", a Hugging Face name, a tokenizer.json or its folder, a tokenizer object or a tiktoken encoding'


class TokenizerFiles:
    """A tokenizer.json and the settings beside it. Each is fetched only when something asks for it."""

    def __init__(self, spec: str | os.PathLike[str]) -> None:
        self.name = os.fspath(spec)
        path = Path(spec).expanduser()
        self._repo = None
        if not self.name:  # Path would take it for the working folder
            raise ConfigError(f"The tokenizer '' does not exist. A tokenizer is {ACCEPTED}.")
        if path.is_file():
            self.main = path
        elif (path / "tokenizer.json").is_file():
            self.main = path / "tokenizer.json"
        elif path.is_dir():
            raise ConfigError(f"The folder {self.name} has no tokenizer.json. Pass a tokenizer object instead.")
        elif isinstance(spec, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", spec):
            self._repo = spec
            found = _cached(spec, "tokenizer.json") or _download(spec, "tokenizer.json", "main")
            if found is None:
                raise ConfigError(
                    f"{spec!r} is not a file, and Hugging Face gives no tokenizer.json by that name. "
                    f"Check the name, your login and HF_HUB_OFFLINE. A tokenizer is {ACCEPTED}."
                )
            self.main = found
        else:
            raise ConfigError(f"The tokenizer {self.name!r} does not exist. A tokenizer is {ACCEPTED}.")

    @property
    def is_local(self) -> bool:
        return self._repo is None

    def chat_templates(self) -> dict[str, str]:
        """Those that have files of their own, by name."""
        if not (default := self._find("chat_template.jinja")):
            return {}
        paths = {"default": default, "tool_use": self._find("additional_chat_templates/tool_use.jinja")}
        return {name: path.read_text("utf-8") for name, path in paths.items() if path}

    def json(self, file: str) -> dict[str, Any]:
        path = self._find(file)
        try:
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Any]) if path else {}
        except (OSError, msgspec.DecodeError) as error:
            raise ConfigError(f"{path} cannot be read: {error}. Fix it or remove it.") from error

    def _find(self, file: str) -> Path | None:
        path = self.main.parent / file
        if path.is_file():
            return path
        if self._repo is None:
            return None
        snapshot = self.main.parent  # <repo>/snapshots/<commit>: the other files must be of the same commit
        if (snapshot.parents[1] / ".no_exist" / snapshot.name / file).exists():
            return None
        return _download(self._repo, file, snapshot.name)


def _cached(repo: str, file: str) -> Path | None:
    # This reads the cache's documented layout itself, because importing the Hub's code for it takes 0.2 s.
    cache = import_extra("huggingface_hub.constants", "tokenizers").HF_HUB_CACHE
    folder = Path(cache) / f"models--{repo.replace('/', '--')}"
    try:
        path = folder / "snapshots" / (folder / "refs" / "main").read_text().strip() / file
    except OSError:
        return None
    return path if path.is_file() else None


def _download(repo: str, file: str, revision: str) -> Path | None:
    """None if the Hub has no such file, or denies access to it.

    Any other failure is an error: a rank that went on without the file could tokenize unlike the others.
    """
    hub = import_extra("huggingface_hub", "tokenizers")
    try:
        return Path(hub.hf_hub_download(repo, file, revision=revision))
    except Exception as error:
        if reply_of(error).status in (401, 403, 404) or hub.constants.HF_HUB_OFFLINE:
            return None
        raise ConfigError(
            f"{file} of {repo!r} could not be downloaded: {error}",
            "Without a network, set HF_HUB_OFFLINE=1 or pass the tokenizer's folder.",
        ) from error
