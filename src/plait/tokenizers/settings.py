"""What transformers takes from the files beside a tokenizer.json, and does to the tokenizer as it loads it."""

from __future__ import annotations

import functools
from typing import Any

import msgspec

from plait.errors import ConfigError
from plait.tokenizers.files import TokenizerFiles
from plait.tokenizers.fingerprint import tokens_of

Token = dict[str, Any]  # as in a tokenizer.json's "added_tokens"

SWITCHES = ("split_special_tokens", "sanitize_control_tokens", "chat_control_tokens")

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CLASSES_WITHOUT_RULES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# Other classes put these settings in place of the file's. Each has its component, and its name there.
_RULES = {
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
}


class _Outline(msgspec.Struct):
    added_tokens: list[Token] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


class Settings:
    def __init__(self, files: TokenizerFiles) -> None:
        self._files, self._json = files, files.main.read_bytes()
        self._outline = msgspec.json.decode(self._json, type=_Outline)
        config = files.json("tokenizer_config.json")
        # Beside an older config, two more files count. Where the config names no token and the tokenizer has just
        # one, as GPT-2 does, the Hub is not asked for them.
        has_choices = files.is_local or len(self._outline.added_tokens) > 1 or any("_token" in key for key in config)
        self._is_old = "added_tokens_decoder" not in config and has_choices
        self._config = config | (files.json("special_tokens_map.json") if self._is_old else {})
        self._listed = _list_in(config) or _list_in(self._config)

    def get(self, key: str) -> Any:
        """The chat templates, one of the SWITCHES, or the text of the token for a role such as "eos_token"."""
        if key == "chat_template":
            return self._files.chat_templates() or self._config.get(key)
        return self._config.get(key) if key in SWITCHES else _content(self._named.get(key))

    def fallback_token(self, role: str) -> Any:
        """The token's id or text, for a role that tokenizer_config.json leaves to a class in transformers."""
        token_id = self._files.json("config.json").get(f"{role}_id")
        return (
            token_id if isinstance(token_id, int) else _content(self._files.json("special_tokens_map.json").get(role))
        )

    def tokenizer_json(self) -> bytes:
        """The file, with the tokens that only the settings declare."""
        self._refuse_other_rules()
        present = {each["content"]: each for each in self._outline.added_tokens}
        unchanged = {content: _with_flags(each) for content, each in present.items()}
        changes = {each["content"]: each for each in self._declared() if each != unchanged.get(each["content"])}
        for each in [*self._named.values(), *self._listed]:
            token = _with_flags({"content": each, "special": True} if isinstance(each, str) else each)
            if token["content"] and token["content"] not in present:
                changes.setdefault(token["content"], token)
        for content in changes.keys() & set(map(_content, self._named.values())):
            changes[content]["special"] = True
        if not changes:
            return self._json
        file = msgspec.json.decode(self._json)
        ids = tokens_of(file["model"]) | {each["content"]: each["id"] for each in self._outline.added_tokens}
        new = [content for content in changes if content not in ids]
        ids |= {content: at for at, content in enumerate(new, max(ids.values()) + 1)}  # whatever ids were declared
        added = [{**each, "id": ids[content]} for content, each in (present | changes).items()]
        return msgspec.json.encode(file | {"added_tokens": sorted(added, key=lambda each: each["id"])})

    @functools.cached_property
    def _named(self) -> dict[str, str | Token]:
        """The tokens that have a role, in the order in which new ones get their ids."""
        named = {key: self._config.get(key) for key in [*_ROLES, *self._config] if key.endswith("_token")}
        for key in "model_specific_special_tokens", "extra_special_tokens":
            if isinstance(self._config.get(key), dict):
                named |= self._config[key]
        tokens = {key: each for key, each in named.items() if isinstance(each, str | dict)}
        return {key: each if isinstance(each, str) else {**each, "special": True} for key, each in tokens.items()}

    def _declared(self) -> list[Token]:
        """The tokens that the settings list by id."""
        tokens = {int(at): each for at, each in (self._config.get("added_tokens_decoder") or {}).items()}
        if self._is_old:
            special = set(map(_content, [*self._named.values(), *self._listed]))
            taken = {each["id"] for each in self._outline.added_tokens}
            listed = self._files.json("added_tokens.json").items()
            tokens = {at: {"content": text, "special": text in special} for text, at in listed if at not in taken}
        return [_with_flags(tokens[at]) for at in sorted(tokens)]

    def _refuse_other_rules(self) -> None:
        if self._config.get("tokenizer_class") in _CLASSES_WITHOUT_RULES:
            return
        for key, (part, name) in _RULES.items():
            rule, wanted = getattr(self._outline, part) or {}, self._config.get(key)
            if "prepend_scheme" in rule:
                rule = {"add_prefix_space": rule["prepend_scheme"] != "never"}
            if isinstance(wanted, bool) and rule.get(name) is (not wanted):
                raise ConfigError(
                    f"{self._files.name} has {key}={wanted} in tokenizer_config.json, and the opposite in "
                    "tokenizer.json. Pass AutoTokenizer.from_pretrained(...) to follow transformers, or "
                    "tokenizers.Tokenizer.from_file(...) to follow tokenizer.json."
                )


def _list_in(config: dict[str, Any]) -> list[str | Token]:
    """The special tokens that have no role."""
    lists = (config.get(key) for key in ("extra_special_tokens", "additional_special_tokens"))
    return next((each for each in lists if each and isinstance(each, list)), [])


def _with_flags(token: Token) -> Token:
    defaults = {"normalized": not token.get("special")}
    return {"content": token["content"], **{flag: bool(token.get(flag, defaults.get(flag))) for flag in _FLAGS}}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
