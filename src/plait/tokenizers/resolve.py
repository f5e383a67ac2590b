"""Turns whatever a user calls a tokenizer into a backend and its settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from plait.errors import ConfigError, PlaitError
from plait.tokenizers import backends
from plait.tokenizers.files import ACCEPTED, TokenizerFiles
from plait.tokenizers.settings import SWITCHES, Settings

# Usual names of the token that ends a document or a turn. If no setting names the EOS and the tokenizer has
# exactly one of these, that one is taken.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>"),
    *("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>"),
)


@dataclass(frozen=True)
class ResolvedTokenizer:
    name: str
    backend: backends.Backend
    setting: Callable[[str], Any] = lambda key: None  # as `Settings.get`
    fallback_token: Callable[[str], Any] = lambda role: None

    def token(self, role: str) -> int | None:
        """The id of the token that plays a role such as "eos_token", if the tokenizer says."""
        value = self.setting(role)
        if value is None and isinstance(self.backend, backends.HuggingFace):
            value = self.backend.roles.get(role)
        if value is None and role == "eos_token":
            endings = [token for token in _ENDINGS if token in self.backend.specials]
            value = endings[0] if len(endings) == 1 else None
        if value is None and role in ("bos_token", "eos_token"):
            value = self.fallback_token(role)
        if isinstance(value, int):
            return value if self.backend.is_token(value) else None
        return None if value is None else self.backend.token_id(str(value))

    def text(self, role: str) -> str | None:
        """The text of the token that plays a role, for a chat template to write."""
        value = self.setting(role)
        if isinstance(value, str) or (role == "bos_token" and self.setting("chat_template")):
            return value if isinstance(value, str) else None  # a model with a template may have no BOS on purpose
        token_id = self.token(role)
        affix = {"bos_token": self.backend.prefix, "eos_token": self.backend.suffix}.get(role)
        if token_id is None and affix:
            token_id = affix[0]
        return next((token for token, each in self.backend.specials.items() if each == token_id), None)


def resolve(spec: Any) -> ResolvedTokenizer:
    if isinstance(spec, str) and spec == "bytes":
        return ResolvedTokenizer("bytes", backends.Bytes(), {"eos_token": 2}.get)
    if isinstance(spec, str | os.PathLike):
        files = TokenizerFiles(spec)
        with _loading(files.name):
            settings = Settings(files)
            backend = backends.from_json(settings.tokenizer_json(), bool(settings.get("split_special_tokens")))
        return ResolvedTokenizer(files.name, backend, settings.get, settings.fallback_token)
    name = str(getattr(spec, "name_or_path", "") or type(spec).__name__)
    if isinstance(spec, type):
        raise ConfigError(f"{spec.__name__} is a class. Pass a tokenizer made from it.")
    if hasattr(spec, "encode_single_token"):
        return ResolvedTokenizer(spec.name, backends.from_tiktoken(spec))
    if hasattr(spec, "special_tokens_map"):  # transformers
        setting = (
            {key: getattr(spec, key, None) for key in ("chat_template", *SWITCHES)} | spec.special_tokens_map
        ).get
        if not hasattr(spec, "backend_tokenizer"):
            return ResolvedTokenizer(name, backends.PythonTokenizer(spec), setting)
        split = bool(setting("split_special_tokens"))
        return _from_json(name, lambda: spec.backend_tokenizer.to_str().encode(), split, setting)
    if hasattr(spec, "to_str"):
        split = bool(getattr(spec, "encode_special_tokens", False))
        return _from_json(name, lambda: spec.to_str().encode(), split)
    if name == "CompiledTokenizer":  # of tokenizers 1.0; only its pickle holds its tokenizer.json
        return _from_json(name, lambda: spec.__reduce__()[1][0], False)
    raise ConfigError(f"A tokenizer is {ACCEPTED}, not {spec!r:.80}.")


def _from_json(name: str, json: Callable[[], bytes], split_specials: bool, *lookups: Any) -> ResolvedTokenizer:
    with _loading(name):
        return ResolvedTokenizer(name, backends.from_json(json(), split_specials), *lookups)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except PlaitError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ConfigError(f"{name} cannot be used as a tokenizer.json: {error}.") from error
