"""One meaning for the columns of all the sources of a mix, and the columns of tokens that some sources then need."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from plait.core import Meaning, Op, Traits
from plait.errors import ConfigError, RowError, wrong
from plait.ops.per_token import Array, label_dtype, lists_of, numbers_in, values_in
from plait.order.grouping import ranges
from plait.rows import Rows
from plait.rows.buffers import is_list
from plait.rows.conventions import BOUNDARIES, IGNORED, are_unshifted


def joint_meaning(sources: Mapping[str, Op], share_batches: bool = True) -> Meaning:
    """Refuses sources whose tokens or labels do not go together."""
    traits = {name: source.traits for name, source in sources.items()}
    makers = [(name, each.meaning.maker) for name, each in traits.items() if each.meaning.maker]
    for (name, ours), (other, theirs) in pairwise(makers):
        if ours is not theirs and not ours.vocabulary.agrees_with(theirs.vocabulary):
            raise wrong(
                other,
                f"{name!r} has the tokens of {ours.vocabulary.name} and {other!r} those of {theirs.vocabulary.name}, "
                "so one id would mean two things. Give both the same tokenizer, or leave their tokens out with "
                "select_columns.",
            )
    by_labels = {each.meaning.labels: name for name, each in traits.items()}
    for name, each in traits.items():
        has_tokens = each.meaning.labels == "chat" or "input_ids" in (each.columns or ())
        if "next" in by_labels and each.meaning.labels != "next" and has_tokens:
            raise _not_shifted(name, by_labels["next"])
        if "chat" in by_labels and _lacks_labels(each) and each.meaning.padded and not each.meaning.boundaries:
            raise wrong(
                name,
                f"{by_labels['chat']!r} has labels, so {name!r} needs them too, but nothing marks its padding. Pack "
                'it with boundaries=True, or both with labels="next". With columns=["input_ids"], neither has labels.',
            )
    if share_batches and all(each.packed for each in traits.values()):
        refuse_partly_labelled(sources)
    return Meaning(
        makers[0][1] if makers else None,
        max(by_labels, key=["before", "given", "chat", "next"].index),
        max((each.meaning.boundaries for each in traits.values()), key=[False, None, True].index),
        any(each.meaning.padded for each in traits.values()),
    )


def refuse_partly_labelled(sources: Mapping[str, Op]) -> None:
    """Beside chats, a source gets its tokens as labels. Other labels may be anything, such as a tag for each token."""
    traits = {name: source.traits for name, source in sources.items()}
    labelled = [name for name, each in traits.items() if is_list((each.columns or {}).get("labels"))]
    lacking = [name for name, each in traits.items() if _lacks_labels(each)]
    if labelled and lacking and all(each.meaning.labels != "chat" for each in traits.values()):
        raise wrong(
            lacking[0],
            f"{labelled[0]!r} has labels and {lacking[0]!r} has none. To train on all its tokens, give it "
            'map(lambda row: {**row, "labels": row["input_ids"]}). With pack(columns=["input_ids"]), neither has any.',
        )


def shift_checks(sources: Mapping[str, Op]) -> dict[str, Callable[[Rows], None]]:
    """Beside labels="next", only the rows can show whether a user's function has shifted a source's labels."""
    shifted = [name for name, source in sources.items() if source.traits.meaning.labels == "next"]

    def check(name: str, rows: Rows) -> None:
        if {"input_ids", "labels"} <= rows.columns.keys():
            with suppress(RowError):  # whatever uses such columns says where they are
                ids, labels = (
                    values_in(numbers_in(key, rows.decoded().columns[key])) for key in ("input_ids", "labels")
                )
                if len(ids) == len(labels) and are_unshifted(ids, labels):
                    raise _not_shifted(name, shifted[0])

    return {name: partial(check, name) for name in sources if shifted and name not in shifted}


def _not_shifted(name: str, shifted: str) -> ConfigError:
    return wrong(name, f'{shifted!r} is packed with labels="next", so pack {name!r} with that too.')


def _lacks_labels(traits: Traits) -> bool:
    return traits.columns is not None and "input_ids" in traits.columns and "labels" not in traits.columns


def shared_columns(sources: Mapping[str, Op]) -> dict[str, list[str]]:
    """For each source, the columns that its tokens get if they lack them, since another source has them."""
    traits = {name: source.traits for name, source in sources.items()}
    shared = ["loss_mask"] if any("loss_mask" in (each.columns or ()) for each in traits.values()) else []
    if len({bool(each.meaning.boundaries) for each in traits.values()}) > 1:
        shared += BOUNDARIES
    chats = {name for name, each in traits.items() if each.meaning.labels == "chat"}
    return {name: ["labels", *shared] if chats and name not in chats else shared for name in sources}


def completed(rows: Rows, names: list[str]) -> Rows:
    """With those of these columns that they lack: a row is one document, and all of it is trained."""
    if not (missing := [name for name in names if name not in rows.columns]) or "input_ids" not in rows.columns:
        return rows
    rows = rows.decoded()
    try:
        lengths = (tokens := numbers_in("input_ids", rows.columns["input_ids"])).lengths()
    except RowError:  # whatever uses such tokens says where they are
        return rows

    def values(name: str) -> Array:
        if name == "position_ids":
            return ranges(0 * lengths, lengths).astype(np.int32)
        if name != "labels":
            return np.ones(lengths.sum(), np.uint8 if name == "loss_mask" else np.int32)
        labels = values_in(tokens).astype(label_dtype(tokens.item_dtype))
        for marker in {*BOUNDARIES, "loss_mask"} & rows.columns.keys():  # each is 0 at some tokens that are no targets
            labels[values_in(numbers_in(marker, rows.columns[marker])) == 0] = IGNORED
        return labels

    return rows.with_columns({name: lists_of(values(name), lengths) for name in missing})
