"""Which split each file belongs to, by the conventions of Hugging Face's repositories."""

from __future__ import annotations

import functools
import os
import re
import warnings
from collections.abc import Iterable

import msgspec

from plait.errors import suggest, wrong
from plait.io.file import File
from plait.io.store import last_part
from plait.sources.manifests import Listing

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # of a folder of pictures or recordings
_SHARD_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/\\]*\Z")
_SHARD = re.compile(rf"(?<![^/\\])data[/\\]{_SHARD_NAME.pattern}")
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_KEYWORD = re.compile(rf"(?<![^-._ 0-9/])({'|'.join(_SPLITS)})(?![^-._ 0-9/])")


class _SavedDatasetDict(msgspec.Struct):
    splits: list[str]


def chosen(listing: Listing, split: str | None) -> dict[str, File]:
    """The files of a split. Without one it gives all, unless a folder beyond doubt holds several."""
    if listing.kind == "file" and split is None:
        return listing.files
    saved = _saved(listing)
    files = {path: file for path, file in listing.files.items() if saved.get(path) != ""} if saved else listing.files
    declared = {path: name for path, name in saved.items() if name}
    declared = declared or {path: match[1] for path in files if "-of-" in path and (match := _SHARD.search(path))}
    in_folders, in_names = dict[str, list[str]](), dict[str, list[str]]()
    for named in listing.folders.values():
        if words := _KEYWORD.findall("/".join(listing.parts(next(iter(named.values())))[:-1])):
            in_folders |= {path: words for path in named.values() if path in files}
        if any(map("/".join(named).__contains__, _SPLITS)):  # this spares most folders a search of every name
            in_names |= {
                path: each for name, path in named.items() if path in files and (each := _KEYWORD.findall(name))
            }
    if split is None:
        if len(names := set(declared.values())) > 1 and listing.kind == "folder":
            raise wrong("path", f"{_choice(listing, names)} To read them all, give a list of their files.")
        if len(names := names or _splits((in_names | in_folders).values())) > 1:
            warnings.warn(f"{_choice(listing, names)} All are read now, as one.", stacklevel=1)
        return files
    if not (declared or in_folders):
        prefixes = {path: match[1] for path in files if (match := _SHARD_NAME.match(last_part(path)))}
        declared = prefixes if split in set(prefixes.values()) - _SPLITS.keys() else {}
    if declared:
        names, picked = set(declared.values()), [path for path, name in declared.items() if name == split]
    else:
        found = in_folders or in_names
        names, picked = (
            _splits(found.values()),
            [p for p, words in found.items() if split in {*words, *_splits([words])}],
        )
        for path in sorted(in_names.keys() - found.keys()):
            if split in {*in_names[path], *_splits([in_names[path]])}:
                warnings.warn(
                    f"{files[path].name} is left out of {split!r}, since folders name the splits of {listing.path}. "
                    "To read it, choose files with a glob in place of split=.",
                    stacklevel=1,
                )
                break
        for path in picked:
            if len(both := sorted(_splits([found[path]]))) > 1:
                raise wrong("split", f"{files[path].name} could be in {' or '.join(both)}. Choose files with a glob.")
    if not names:
        raise wrong("split", f"The names in {listing.path} show no splits. Leave split= out to read all of it.")
    if not picked and listing.kind != "file":  # a shell's * names the files of all splits
        raise wrong("split", f"{listing.path} has no split {split!r}. {suggest(split, sorted(names))}")
    return {path: files[path] for path in picked}


def check_metadata(files: dict[str, File], chosen: dict[str, File]) -> None:
    """Raises if a split has lost the metadata file above its pictures or recordings, and with it their columns."""
    for path in sorted(files.keys() - chosen.keys()):
        if (name := os.path.basename(path)).lower() in METADATA and any(
            each.startswith(path.removesuffix(name)) for each in chosen
        ):
            raise wrong(
                "split",
                f"{files[path].name} lies above the splits, and split= cannot choose among its rows. Give each split "
                "a folder with its own metadata file, or leave split= out and filter the rows.",
            )


def _splits(keywords: Iterable[list[str]]) -> set[str]:
    return {_SPLITS[word] for words in keywords for word in words}


def _choice(listing: Listing, names: set[str]) -> str:
    example = "train" if "train" in names else min(names)
    return f'{listing.path} holds the splits {", ".join(sorted(names))}. Choose one, as in split="{example}".'


def _saved(listing: Listing) -> dict[str, str]:
    """The split of each file in a saved `DatasetDict`; "" if the last save had no split of its folder's name."""
    manifest = functools.cache(lambda folder: listing.manifest(folder, "dataset_dict.json", _SavedDatasetDict))
    found: dict[str, str] = {}
    for folder, named in listing.folders.items():
        above, name = os.path.split(folder)
        paths = [path for path in named.values() if path.endswith(".arrow")]
        if paths and len(listing.parts(paths[0])) > 1 and (saved := manifest(above)):
            found |= dict.fromkeys(paths, name if name in saved.splits else "")
    return found
