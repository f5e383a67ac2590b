"""Which split each file belongs to, by the conventions of Hugging Face's repositories.

What lies in a split's folder belongs to it. These names are not held out: classes of pictures or recordings; source
files such as `test_a.py`; a few among many different names, where numbered shards are one name; and, where no other
split shows, a subject, a title, or a name such as `squad_dev.jsonl` in the folder `train` that the user gave.
"""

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
from plait.formats.registry import format_for
from plait.formats.tokens.headers import SUFFIXES
from plait.io.store import last_part
from plait.sources.kinds import KINDS, is_media
from plait.sources.listing import Listing
from plait.sources.manifests import folders_below_root, manifest

ALL = "all"

_SHARD_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/\\]*\Z")
_SHARD = re.compile(rf"(?<![^/\\])data[/\\]{_SHARD_NAME.pattern}")
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "devtest"], "test"),
    **dict.fromkeys(["holdout", "heldout"], "holdout"),
}
_STARTS = {*_SPLITS, "hold", "held"}
_LETTER = r"[^\W\d_]"
# A keyword is a word of its own, in any case. Names may be run together, as in trainset, trainA or ClimateTrain.
_KEYWORD = re.compile(
    rf"(?:(?<!{_LETTER})|(?=[A-Z][a-z]))(?ai:({'|'.join(_SPLITS).replace('dout', 'd[-_ ]?out')})(?:set)?)"
    rf"(?:(?!{_LETTER})|(?<=[a-z])(?=[A-Z]))"
)
_NUMBERING = re.compile(r"-of-\d.*|^split=|[\W\d_]")
_FILLER = re.compile(r"(data|sets?|splits?|files|shards?|parts?|samples|examples|images|imgs|audio)*")
# A title, or a subject such as dev_docs or the class test_tube. A folder's name is given with a slash.
_TOPIC = re.compile(r".*\s.*|dev[\W_].*|test(ing)?[\W_].*/", re.IGNORECASE)
_CODE = re.compile(r".*\.(py[ix]?|ipynb|[jt]sx?|java|kt|scala|go|rs|[ch](pp)?|cc|cu|rb|php|swift|lua|sh|ya?ml)")
_DOCUMENT = re.compile(r"\.(txt|md|rst|html?)\Z")
_SERIAL = re.compile(r"[0-9a-f-]{8,}|\d+")
_EVERYTHING = f'To read them all as one, pass split="{ALL}".'
_NAMES_COUNT = "plait 0.2 took this split from the names of folders alone. To read the same files, list them by name."


class _Mark(NamedTuple):
    """The keywords that a file has from its own name, or from that of a folder above it."""

    words: tuple[str, ...]
    is_bare: bool  # the name says nothing else, as with test.jsonl or val2017
    has_rival: bool  # another name in the same folder is plainly that of another split
    is_firm: bool = False  # it says little else, as test_data does, or it is a_test beside a
    is_topic: bool = False  # it may be a title or a subject, and so counts only beside another split

    @property
    def splits(self) -> frozenset[str]:
        return _splits(self.words)

    @property
    def is_sure(self) -> bool:
        return self.is_bare or self.has_rival


class _SavedDatasetDict(msgspec.Struct):
    splits: list[str]


def chosen(listing: Listing, split: str | None, format: str | None = None) -> Listing:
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
    if marks and format in (None, *KINDS) and _are_lists(listing, marks, format):
        if format and split is None:
            return listing
        name, kind = listing.files[min(marks)].name, next(k for k in KINDS if any(map(KINDS[k].has, listing.files)))
        raise wrong(
            "path" if split is None else "split",
            f"{name} may list the files of a split, and split= does not follow lists. To get the files that a list "
            "names, read it by name and call load_files. To get all of them, held-out ones too, pass "
            f'format="{kind}" and split="{ALL}".',
        )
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
        rest = " Choose files of no split with a glob or a list." if _in_none(listing, declared, marks) else ""
        raise wrong("split", f"{listing.path} has no split {split!r}. {suggest(split, sorted(names))}{rest}")
    hint = _NAMES_COUNT if _names_and_folders_count(listing, marks) else listing.hint
    return replace(listing, files={path: listing.files[path] for path in picked}, hint=hint)


def in_any(listing: Listing) -> set[str]:
    """The files that a card or a keyword puts in a split."""
    return _marks(listing).keys() | listing.splits.keys()


def twins(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that stand for several splits, if `name` is one. They are alike, or one is a bare split."""
    found = list(filter(has_keyword, names))
    alike = found if any(map(is_bare, found)) else [each for each in found if _rest(each) == _rest(name)]
    return alike if len({_splits(_words(each)) for each in alike}) > 1 else []


def is_held_out(name: str) -> bool:
    return has_keyword(name) and "train" not in _splits(_words(name))


def has_keyword(name: str) -> bool:
    return bool(_KEYWORD.search(name))


def is_bare(name: str) -> bool:
    """Whether a folder's name is that of a split and says nothing else."""
    return has_keyword(name) and not _rest(name)


def _are_lists(listing: Listing, marks: dict[str, _Mark], format: str | None) -> bool:
    """Whether only notes on pictures or recordings have keywords, as testing_list.txt has in Speech Commands."""
    if any(map(is_media, marks)) or not (format or all(path.endswith(".txt") for path in marks)):
        return False
    media = sum(map(is_media, listing.files))
    return bool(media and (format or media > 4 * len(marks) or all("list" in last_part(path) for path in marks)))


def _in_none(listing: Listing, declared: dict[str, str], marks: dict[str, _Mark]) -> list[str]:
    """The files of no split that could be read as one with those of a split."""
    suffixes = set(map(unpack.suffix_of, [*marks, *declared]))
    rest = listing.files.keys() - marks.keys() - declared.keys() - listing.splits.keys()
    if any(map(_holds_rows, suffixes)):
        suffixes.update(filter(_holds_rows, set(map(unpack.suffix_of, rest))))
    return [path for path in rest if unpack.suffix_of(path) in suffixes]


def _holds_rows(suffix: str) -> bool:
    return suffix in SUFFIXES or format_for(f"a{suffix}", None) is not None


def _not_by_chance(listing: Listing, marks: dict[str, _Mark], others: list[str]) -> dict[str, _Mark]:
    """Programs have their tests, and among many documents a few have a keyword in their titles."""
    if 2 * len(list(filter(_CODE.fullmatch, listing.files))) > len(listing.files):
        return {path: mark for path, mark in marks.items() if mark.is_sure}
    doubtful = {path for path, mark in marks.items() if not (mark.is_sure or mark.is_firm)}
    if not doubtful:
        return marks
    # Numbered shards count as one name, so that no count of them hides squad_dev.jsonl.
    names = len({_SERIAL.sub("", path) for path in others})
    in_train = _SPLITS.get(last_part(listing.root)) == "train"
    topics = {path for path in doubtful if marks[path].is_topic or in_train or (names > 2 and _DOCUMENT.search(path))}
    chance = topics if 4 * len(topics) < len(others) else set()
    if 20 * len({_SERIAL.sub("", path) for path in doubtful - topics}) < names:
        chance = chance | (doubtful - topics)
    return {path: mark._replace(is_topic=path in topics) for path, mark in marks.items() if path not in chance}


def _refuse_several(listing: Listing, declared: dict[str, str], marks: dict[str, _Mark]) -> None:
    named = {*declared.values(), *(name for names in listing.splits.values() for name in names)}
    if not marks and len(named) < 2 and not any(map(is_held_out, named)):
        return
    others = _in_none(listing, declared, marks)
    marks = _not_by_chance(listing, marks, others)
    found = {mark.splits for mark in set(marks.values())} - {frozenset([_SPLITS.get(name, name)]) for name in named}
    other = listing.files[min(others)].name if others else ""
    if len(named) + len(found) > 1:
        names = named.union(*found)
        choice = f'Choose one, as in split="{"train" if "train" in names else min(names)}"'
        if other and (named or all(mark.is_sure for mark in marks.values())):
            choice += f", which leaves out files of no split, such as {other}"
        elif other:
            choice = f"{other} is in none of them, so choose files with a glob or a list"
        raise wrong("path", f"{listing.path} holds the splits {', '.join(sorted(names))}. {choice}. {_EVERYTHING}")
    held_out = [path for path, name in declared.items() if is_held_out(name)]
    held_out += [path for path, mark in marks.items() if not (mark.is_topic or "train" in mark.splits)]
    if other and held_out:
        raise wrong(
            "path",
            f"{listing.files[min(held_out)].name} is named as held-out data, and {other} is in no split. Choose files "
            f"with a glob or a list. {_EVERYTHING}",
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
    if not any(map("/".join(names).lower().__contains__, _STARTS)):  # this spares most folders a search of every name
        return {}
    words = {
        name: found for name in names if (found := _words(name)) and (name in folders or not _CODE.fullmatch(name))
    }
    if outer and outer.has_rival:  # in a split, pictures and their classes may be called anything
        words = {name: found for name, found in words.items() if not has_media(name)}
    rests = {name: _rest(name if name in folders else _stem(name)) for name in words}
    bare = {name for name, rest in rests.items() if not rest and (name in folders or not has_media(name))}
    splits = {name: _splits(found) for name, found in words.items()}
    has_twins = len({(rests[name], splits[name]) for name in words}) > len(set(rests.values()))
    if outer and outer.is_sure:
        return {name: _Mark(outer.words + words[name], True, True) for name in words} if has_twins else {}
    is_plain = has_twins or bool(bare and len(set(splits.values())) > 1)
    brief = {
        name for name, rest in rests.items() if _FILLER.fullmatch(rest) and (name in folders or not has_media(name))
    }
    if not is_plain:  # such as the classes test_tube, bullet_train and train, beside cat and dog
        classes = len(list(islice(filter(has_media, set(names) - words.keys()), 2)))

        def is_class(name: str) -> bool:
            if name in bare:
                return splits[name] == {"train"} and has_media(name) and (in_split or classes > 1)
            return bool(outer or (in_split and name in folders) or (classes and has_media(name) and name not in brief))

        words = {name: found for name, found in words.items() if not is_class(name)}
    usual = {_rest(name if name in folders else _stem(name)) for name in names if name not in rests} if words else ()
    firm = {name for name in words if name in brief or (rests[name] in usual and " " not in name)}
    topics = {name for name in words.keys() - firm if _TOPIC.fullmatch(name + "/" * (name in folders))}
    return {name: _Mark(found, name in bare, is_plain, name in firm, name in topics) for name, found in words.items()}


def _words(name: str) -> tuple[str, ...]:
    return tuple(_NUMBERING.sub("", word).lower() for word in _KEYWORD.findall(name))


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
