"""Which split each file belongs to, by the conventions of Hugging Face's repositories."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable
from functools import cache

import msgspec

from plait.errors import suggest, wrong
from plait.io.store import last_part
from plait.sources.listing import Listing
from plait.sources.manifests import folders_below_root, manifest

_SHARD_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/\\]*\Z")
_SHARD = re.compile(rf"(?<![^/\\])data[/\\]{_SHARD_NAME.pattern}")
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_KEYWORD = re.compile(rf"(?<![^-._ 0-9/])({'|'.join(_SPLITS)})(?![^-._ 0-9/])")

_Keywords = dict[str, list[str]]  # by the path of each file that has any


class _SavedDatasetDict(msgspec.Struct):
    splits: list[str]


def chosen(listing: Listing, split: str | None) -> Listing:
    """The files of a split. Without one it gives all, unless a folder beyond doubt holds several."""
    if listing.kind == "file" and split is None:
        return listing
    saved = _saved(listing)
    listing = listing.without({path for path, name in saved.items() if not name})
    files = listing.files
    declared = {path: name for path, name in saved.items() if name}
    declared = declared or {path: match[1] for path in files if "-of-" in path and (match := _SHARD.search(path))}
    in_folders, in_names = _keywords(listing)
    if split is None:
        if len(names := set(declared.values())) > 1 and listing.kind == "folder":
            raise wrong("path", f"{_choice(listing, names)} To read them all, give a list of their files.")
        if len(names := names or _splits((in_names | in_folders).values())) > 1:
            warnings.warn(f"{_choice(listing, names)} All are read now, as one.", stacklevel=1)
        return listing
    if not (declared or in_folders):
        prefixes = {path: match[1] for path in files if (match := _SHARD_NAME.match(last_part(path)))}
        declared = prefixes if split in set(prefixes.values()) - _SPLITS.keys() else {}
    if declared:
        names, picked = set(declared.values()), [path for path, name in declared.items() if name == split]
    else:
        found = in_folders or in_names
        names, picked = _splits(found.values()), _having_keyword(found, split)
        if passed_over := set(_having_keyword(in_names, split)) - found.keys():
            warnings.warn(
                f"{files[min(passed_over)].name} is left out of {split!r}, since folders name the splits of "
                f"{listing.path}. To read it, choose files with a glob in place of split=.",
                stacklevel=1,
            )
        for path in picked:
            if len(both := sorted(_splits([found[path]]))) > 1:
                raise wrong("split", f"{files[path].name} could be in {' or '.join(both)}. Choose files with a glob.")
    if not names:
        raise wrong("split", f"The names in {listing.path} show no splits. Leave split= out to read all of it.")
    if not picked and listing.kind != "file":  # a shell's * names the files of all splits
        raise wrong("split", f"{listing.path} has no split {split!r}. {suggest(split, sorted(names))}")
    return listing.having({path: files[path] for path in picked})


def _keywords(listing: Listing) -> tuple[_Keywords, _Keywords]:
    """Those in the names of each file's folders, and those in its own name."""
    in_folders, in_names = _Keywords(), _Keywords()
    for folder, named in listing.folders.items():
        if words := _KEYWORD.findall("/".join(folders_below_root(listing, folder))):
            in_folders |= dict.fromkeys(named.values(), words)
        if any(map("/".join(named).__contains__, _SPLITS)):  # this spares most folders a search of every name
            in_names |= {path: words for name, path in named.items() if (words := _KEYWORD.findall(name))}
    return in_folders, in_names


def _having_keyword(found: _Keywords, split: str) -> list[str]:
    return [path for path, words in found.items() if split in {*words, *_splits([words])}]


def _splits(keywords: Iterable[list[str]]) -> set[str]:
    return {_SPLITS[word] for words in keywords for word in words}


def _choice(listing: Listing, names: set[str]) -> str:
    example = "train" if "train" in names else min(names)
    return f'{listing.path} holds the splits {", ".join(sorted(names))}. Choose one, as in split="{example}".'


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
