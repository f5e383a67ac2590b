"""What the name of a column says about how it is padded."""

from __future__ import annotations

from collections.abc import Collection

from plait.rows.conventions import IGNORED

# A companion has a value for each token of input_ids. These are the endings of their names, and their pad values.
COMPANIONS = {"labels": IGNORED, "special_tokens_mask": 1} | dict.fromkeys(
    ("mask", "masks", "token_type_ids", "position_ids", "segment_ids"), 0
)
# Columns of these are no tokens, even in a batch where they happen to be whole numbers.
_AMOUNTS = {"advantage", "done", "entropie", "entropy", "kl", "logit", "logp", "logprob", "prob", "return", "reward"}
_AMOUNTS |= {"score", "value", "weight"}
_TOKENS = ("input_ids", "ids", "tokens", "tensor", "tensors")  # what may follow the stem of a column of tokens


def companion(name: str) -> str:
    """The ending that makes it one, if any."""
    return next((ending for ending in COMPANIONS if name == ending or name.endswith(f"_{ending}")), "")


def holds_amounts(name: str) -> bool:
    if name.endswith(_TOKENS) or name in ("input_values", "pixel_values"):
        return False
    return any(word.removesuffix("s") in _AMOUNTS for word in name.split("_"))


def mask_of(name: str) -> str:
    return name.removesuffix("input_ids") + "attention_mask" if name.endswith("input_ids") else f"{name}_mask"


def leader_of(name: str, columns: Collection[str]) -> str | None:
    """The column that a mask or another companion belongs to, as chosen_labels does to chosen_input_ids."""
    stems = [each.removesuffix("input_ids") for each in columns if each.endswith("input_ids")]
    leaders = [f"{stem}input_ids" for stem in stems if name.startswith(stem) and companion(name)]
    masked = (each for each in columns if mask_of(each) == name)
    return next(masked, max(leaders, key=len, default=None))


def followed_by(name: str, columns: Collection[str], padded: Collection[str]) -> str | None:
    """The column whose settings it takes: its leader, or the one of the `padded` that it is named after."""
    leader = leader_of(name, columns) if companion(name) else None
    if leader not in (None, "input_ids"):
        return leader
    words, endings = name.split("_"), () if name.endswith(_TOKENS) else _TOKENS
    for stem in ("_".join(words[:count]) for count in range(len(words) - 1, 0, -1)):
        for other in (stem, *(f"{stem}_{ending}" for ending in endings)):  # query_logprobs: query, or query_ids
            if other in padded and stem != "input":
                return other
    return leader
