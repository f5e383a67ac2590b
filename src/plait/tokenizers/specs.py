"""Turns whatever a user calls a tokenizer into an engine and its settings."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from plait.errors import ConfigError, PlaitError
from plait.tokenizers import backends
from plait.tokenizers.files import SPECS, Files

# Names for the end of a document or of a turn. With no settings to ask, only a lone one can be trusted.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>"),
    *("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>"),
)


@dataclass(frozen=True)
class Spec:
    name: str
    engine: backends.Backend
    setting: Callable[[str], Any] = lambda key: None  # "chat_template", or a role such as "eos_token"
    last_resort: Callable[[str], Any] = lambda role: None

    def token(self, role: str) -> int | None:
        """The id of the token that plays a role such as "eos_token", if the tokenizer says."""
        value = self.setting(role)
        if value is None and isinstance(self.engine, backends.HuggingFace):
            value = self.engine.roles.get(role)
        if value is None and role == "eos_token":
            endings = [token for token in _ENDINGS if token in self.engine.specials]
            value = endings[0] if len(endings) == 1 else None
        if value is None and role in ("bos_token", "eos_token"):
            value = self.last_resort(role)
        if isinstance(value, int):
            return value if 0 <= value < 2**31 and self.engine.knows(value) else None
        return None if value is None else self.engine.token_id(str(value))

    def text(self, role: str) -> str | None:
        """That token as a chat template writes it."""
        value = self.setting(role)
        if isinstance(value, str) or (role == "bos_token" and self.setting("chat_template")):
            return value if isinstance(value, str) else None  # a model with a template may have no BOS on purpose
        token_id = self.token(role)
        if token_id is None and (frame := {"bos_token": self.engine.prefix, "eos_token": self.engine.suffix}.get(role)):
            token_id = frame[0]
        return next((token for token, each in self.engine.specials.items() if each == token_id), None)


def open_spec(spec: Any) -> Spec:
    if isinstance(spec, str) and spec == "bytes":
        return Spec("bytes", backends.Bytes(), {"eos_token": 2}.get)
    if isinstance(spec, str | os.PathLike):
        files = Files(spec)
        engine = _build(files.name, files.main.read_bytes, False)
        return Spec(files.name, engine, files.setting, files.last_resort)
    name = str(getattr(spec, "name_or_path", "") or type(spec).__name__)
    if isinstance(spec, type):
        raise ConfigError(f"{spec.__name__} is a class. Pass a tokenizer made from it.")
    if hasattr(spec, "encode_single_token"):
        return Spec(spec.name, backends.from_tiktoken(spec))
    if hasattr(spec, "special_tokens_map"):  # transformers
        settings = {**spec.special_tokens_map, "chat_template": spec.chat_template}
        if not hasattr(spec, "backend_tokenizer"):
            return Spec(name, backends.PythonTokenizer(spec), settings.get)
        split = bool(getattr(spec, "split_special_tokens", False))
        return Spec(name, _build(name, lambda: spec.backend_tokenizer.to_str().encode(), split), settings.get)
    if hasattr(spec, "to_str"):
        split = bool(getattr(spec, "encode_special_tokens", False))
        return Spec(name, _build(name, lambda: spec.to_str().encode(), split))
    if name == "CompiledTokenizer":  # it gives up its tokenizer.json only to be pickled
        return Spec(name, _build(name, lambda: spec.__reduce__()[1][0], False))
    raise ConfigError(f"A tokenizer is {SPECS}, not {spec!r:.80}.")


def _build(name: str, json: Callable[[], bytes], split_specials: bool) -> backends.Backend:
    try:
        return backends.from_json(json(), split_specials)
    except PlaitError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ConfigError(f"{name} cannot be used as a tokenizer.json: {error}.") from error
