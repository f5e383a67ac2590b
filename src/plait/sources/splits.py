"""Which split each file belongs to, by the conventions of Hugging Face's repositories."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import msgspec

from plait.errors import PlaitError, suggest, wrong
from plait.formats import unpack
from plait.io.store import last_part
from plait.sources.kinds import is_media
from plait.sources.listing import Listing
from plait.sources.manifests import folders_below_root, manifest

ALL = "all"

_SHARD_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/\\]*\Z")
_SHARD = re.compile(rf"(?<![^/\\])data[/\\]{_SHARD_NAME.pattern}")
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **dict.fromkeys(["holdout", "heldout"], "holdout"),
}
_LETTER = r"[^\W\d_]"
# A keyword is a word of its own, in any case. It may go on as in trainset, trainA or TrainImages.
_KEYWORD = re.compile(rf"(?<!{_LETTER})(?ai:({'|'.join(_SPLITS)})(?:set)?)(?:(?!{_LETTER})|(?<=[a-z])(?=[A-Z]))")
_NUMBERING = re.compile(r"-of-\d.*|^split=|[\W\d_]")
_NAMES_COUNT = "plait 0.2 took this split from the names of folders alone. To read the same files, list them by name."


class _Mark(NamedTuple):
    """The keywords that a file has from its own name, or from that of a folder above it."""

    words: tuple[str, ...]
    is_bare: bool  # the name says nothing else, as with test.jsonl or val2017
    has_rival: bool  # another name in the same folder is plainly that of another split

    @property
    def splits(self) -> frozenset[str]:
        return _splits(self.words)

    @property
    def is_sure(self) -> bool:
        return self.is_bare or self.has_rival


class _SavedDatasetDict(msgspec.Struct):
    splits: list[str]


def chosen(listing: Listing, split: str | None) -> Listing:
    """The files of a split. Without one it gives all, unless some of them are held out."""
    if listing.kind == "file" and split is None:
        return listing
    saved = _saved(listing)
    listing = listing.without({path for path, name in saved.items() if not name})
    declared = {path: name for path, name in saved.items() if name} or {
        path: match[1] for path in listing.files if "-of-" in path and (match := _SHARD.search(path))
    }
    declared = {path: name for path, name in declared.items() if path not in listing.splits}
    if split == ALL and ALL not in declared.values():
        return listing
    marks = _marks(listing.without(declared.keys() | listing.splits.keys()))
    if split is None:
        _refuse_several(listing, declared, marks)
        return listing
    if not declared and split not in _SPLITS:
        prefixes = {path: match[1] for path in listing.files if (match := _SHARD_NAME.match(last_part(path)))}
        declared = prefixes if split in prefixes.values() and not listing.splits else {}
    by_card = {name for names in listing.splits.values() for name in names}
    wanted = {split} if split in by_card else {name for name in by_card if _SPLITS.get(name) == split}
    picked = [path for path, names in listing.splits.items() if not wanted.isdisjoint(names)]
    picked += [path for path, name in declared.items() if name == split] or _having_keyword(listing, marks, split)
    names = by_card.union(declared.values(), *(mark.splits for mark in set(marks.values())))
    if not names:
        raise wrong("split", f"The names in {listing.path} show no splits. Leave split= out to read all of it.")
    if not picked and listing.kind != "file":  # a shell's * names the files of all splits
        raise wrong("split", f"{listing.path} has no split {split!r}. {suggest(split, sorted(names))}")
    hint = _NAMES_COUNT if _names_and_folders_count(listing, marks) else listing.hint
    return replace(listing, files={path: listing.files[path] for path in picked}, hint=hint)


def in_any(listing: Listing) -> set[str]:
    """The files that a card or a keyword puts in a split."""
    return _marks(listing).keys() | listing.splits.keys()


def twins(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are named alike for several splits, as train2017 and val2017 are, if `name` is one."""
    alike = {each: words for each in names if (words := _words(each)) and _rest(each) == _rest(name)}
    return list(alike) if len(set(map(_splits, alike.values()))) > 1 else []


def has_keyword(name: str) -> bool:
    return bool(_KEYWORD.search(name))


def is_bare(name: str) -> bool:
    """Whether a folder's name is that of a split and says nothing else."""
    return has_keyword(name) and not _rest(name)


def _refuse_several(listing: Listing, declared: dict[str, str], marks: dict[str, _Mark]) -> None:
    named = {*declared.values(), *(name for names in listing.splits.values() for name in names)}
    if not marks and len(named) < 2:
        return
    suffixes = set(map(unpack.suffix_of, marks))
    unmarked = listing.files.keys() - marks.keys() - declared.keys() - listing.splits.keys()
    others = [path for path in unmarked if unpack.suffix_of(path) in suffixes]
    # Among many documents, a few have such a word in their titles.
    if 4 * sum(not mark.is_sure for mark in marks.values()) < len(others):
        marks = {path: mark for path, mark in marks.items() if mark.is_sure}
    found = {mark.splits for mark in set(marks.values())} - {frozenset([_SPLITS.get(name, name)]) for name in named}
    everything = f'To read them all as one, pass split="{ALL}".'
    if len(named) + len(found) > 1:
        names = named.union(*found)
        example = "train" if "train" in names else min(names)
        choice = f'Choose one, as in split="{example}". {everything}'
        raise wrong("path", f"{listing.path} holds the splits {', '.join(sorted(names))}. {choice}")
    if others and (held_out := [path for path, mark in marks.items() if mark.is_bare and "train" not in mark.splits]):
        raise wrong(
            "path",
            f"{listing.files[min(held_out)].name} is named as held-out data, and {listing.files[min(others)].name} is "
            f"in no split. Choose files with a glob or a list. {everything}",
        )


def _having_keyword(listing: Listing, marks: dict[str, _Mark], split: str) -> list[str]:
    wanted = {mark: sorted(mark.splits) for mark in set(marks.values()) if split in {*mark.words, *mark.splits}}
    picked = [path for path, mark in marks.items() if mark in wanted]
    if torn := [path for path in picked if len(wanted[marks[path]]) > 1]:
        cause = f"{listing.files[min(torn)].name} could be in {' or '.join(wanted[marks[min(torn)]])}."
        raise wrong("split", f'{cause} Name its folder, or choose files with a glob and split="{ALL}".')
    return picked


def _names_and_folders_count(listing: Listing, marks: dict[str, _Mark]) -> bool:
    by_folder = {folder: _words("/".join(folders_below_root(listing, folder))) for folder in listing.folders}
    return any(by_folder.values()) and any(
        path in marks and marks[path].words != by_folder[folder]
        for folder, named in listing.folders.items()
        for path in named.values()
    )


def _marks(listing: Listing) -> dict[str, _Mark]:
    """The mark of each file that has one. Folders are judged from the root down, each by all the names in it."""
    files = {tuple(folders_below_root(listing, folder)): named for folder, named in listing.folders.items()}
    folders: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in files:
        for depth, name in enumerate(parts):
            folders[parts[:depth]].add(name)
    in_split = any(map(has_keyword, folders[()])) and _is_a_split(listing)

    @cache
    def media_stems(at: tuple[str, ...]) -> set[str]:
        return set(map(_stem, filter(is_media, files.get(at, ()))))

    def has_media(at: tuple[str, ...], name: str) -> bool:
        """Whether it is a picture or a recording, a field of one, or a folder of them."""
        return any(map(is_media, files.get((*at, name), ()))) if name in folders[at] else _stem(name) in media_stems(at)

    found: dict[str, _Mark] = {}
    waiting: list[tuple[tuple[str, ...], _Mark | None]] = [((), None)]
    while waiting:
        at, outer = waiting.pop()
        named = files.get(at, {})
        marks = _marks_in(folders[at], named, outer, partial(has_media, at), in_split and not at)
        waiting += [((*at, name), marks.get(name, outer)) for name in folders[at]]
        if marks or outer:
            found |= {path: mark for name, path in named.items() if (mark := marks.get(name, outer))}
    return found


def _is_a_split(listing: Listing) -> bool:
    """Whether the folder that the user named is one split of a data set, so that the folders in it are classes."""
    above, name = os.path.split(listing.absolute(listing.root))
    with suppress(PlaitError):  # credentials may not reach the folder above
        return is_bare(name) and (any(map(is_media, listing.files)) or bool(twins(name, listing.store.list(above))))
    return False


def _marks_in(
    folders: Collection[str],
    files: Collection[str],
    outer: _Mark | None,
    has_media: Callable[[str], bool],
    in_split: bool,
) -> dict[str, _Mark]:
    """The names in one folder that stand for splits. `in_split` says that the user named a split's own folder."""
    names = [*folders, *files]
    if not any(map("/".join(names).lower().__contains__, _SPLITS)):  # this spares most folders a search of every name
        return {}
    words = {name: found for name in names if (found := _words(name))}
    if outer and outer.has_rival:  # in a split, pictures and their classes may be called anything
        words = {name: found for name, found in words.items() if not has_media(name)}
    rests = {name: _rest(name if name in folders else _stem(name)) for name in words}
    bare = {name for name, rest in rests.items() if not rest and (name in folders or not has_media(name))}
    splits = {name: _splits(found) for name, found in words.items()}
    has_twins = len({(rests[name], splits[name]) for name in words}) > len(set(rests.values()))
    if outer and outer.is_sure:
        return {name: _Mark(outer.words + words[name], True, True) for name in words} if has_twins else {}
    is_plain = has_twins or bool(bare and len(set(splits.values())) > 1)
    if not is_plain:  # such as the classes test_tube, bullet_train and train, beside cat and dog
        classes = len(list(islice(filter(has_media, set(names) - words.keys()), 2)))

        def is_class(name: str) -> bool:
            if name in bare:
                return splits[name] == {"train"} and has_media(name) and (in_split or classes > 1)
            return bool(outer or (in_split and name in folders) or (classes and has_media(name)))

        words = {name: found for name, found in words.items() if not is_class(name)}
    return {name: _Mark(found, name in bare, is_plain) for name, found in words.items()}


def _words(name: str) -> tuple[str, ...]:
    return tuple(map(str.lower, _KEYWORD.findall(name)))


def _splits(words: Iterable[str]) -> frozenset[str]:
    return frozenset(_SPLITS[word] for word in words)


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return os.path.splitext(stem)[0] if suffix.lower() in unpack.SUFFIXES else stem


def _rest(name: str) -> str:
    """What a name says beside its keywords and its numbers."""
    return _NUMBERING.sub("", _KEYWORD.sub("", name)).lower()


def _saved(listing: Listing) -> dict[str, str]:
    """The split of each file in a saved `DatasetDict`; "" if the last save had no split of its folder's name."""
    read_manifest = cache(lambda folder: manifest(listing.store, folder, "dataset_dict.json", _SavedDatasetDict))
    found: dict[str, str] = {}
    for folder, named in listing.folders.items():
        above, name = os.path.split(folder)
        paths = [path for path in named.values() if path.endswith(".arrow")]
        if paths and folders_below_root(listing, folder) and (saved := read_manifest(above)):
            found |= dict.fromkeys(paths, name if name in saved.splits else "")
    return found
