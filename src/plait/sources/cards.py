"""Dataset cards: the `configs` in the header of a README.md say which files are data, and how to read them."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec

from plait.errors import ConfigError, DataError, PlaitError, suggest, wrong
from plait.formats.registry import format_for
from plait.formats.unpack import suffix_of
from plait.io.file import MIB, File
from plait.io.remote import is_url
from plait.runtime.executor import parallel_map
from plait.sources.listing import CACHE_SHARD, WILDCARD, Listing
from plait.sources.manifests import folders_below_root
from plait.sources.splits import has_keyword, is_held_out

_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_MOST_BYTES, _MOST_VALUES, _MOST_DEPTH = 16 * MIB, 10**6, 100
_LEVELS_ABOVE = 2  # a card is looked for so far above the folder that was named
_BY_GLOB = "choose the files with a glob, which does not follow the card"
_NULLS = ("null", "~", "")
# The keys with which datasets gives other rows, and which plait cannot follow, with the values that change nothing.
_UNFOLLOWED = {
    **dict.fromkeys(["<<", "columns", "usecols", "index_col", "filters", "nrows", "comment", "escapechar"], _NULLS),
    **dict.fromkeys(["skiprows", "skipfooter"], (*_NULLS, "0")),
    **dict.fromkeys(["drop_metadata", "skipinitialspace"], (*_NULLS, "false")),
    "quotechar": ('"',),
    "sample_by": ("line",),
}

_Files = dict[tuple[str, ...], dict[str, str]]  # their paths, by folder and name


class _Split(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    """Its values are all text, since YAML would take the names `no` and `2020` for a boolean and a number."""

    config_name: str
    default: str = ""
    data_dir: str = ""
    data_files: str | list[str | _Split] = ""

    def folder(self) -> list[str]:
        return [] if self.data_dir in _NULLS else _parts(self.data_dir)

    def patterns(self) -> Iterator[tuple[str, str]]:
        """Each glob, after its split."""
        for each in [self.data_files] if isinstance(self.data_files, str) else self.data_files:
            split, paths = ("train", each) if isinstance(each, str) else (each.split, each.path)
            globs = [paths] if isinstance(paths, str) else paths
            yield from ((split, path) for path in globs if path not in _NULLS)


def applied(listing: Listing, name: str | None) -> Listing:
    """The files of a config, or of the default one, of each card in the folders. A glob has only a card it asks for."""
    if listing.kind == "file" and name is None:
        return listing
    cards, done = dict(listing.cards), list[list[str]]()
    if name is not None and listing.kind == "glob" and (node := listing.store.child(listing.root, "README.md")):
        cards |= {listing.root: node.file} if node.file else {}
    folders = sorted(cards, key=lambda folder: (len(folder), folder))  # a card speaks for all that lies below it
    stated = parallel_map(_configs, [cards[folder] for folder in folders], listing.store.threads)
    for folder, configs in zip(folders, stated, strict=True):
        parts = folders_below_root(listing, folder)
        if configs and not any(parts[: len(outer)] == outer for outer in done):
            listing = _narrowed(listing, folder, cards[folder].name, *_chosen(cards[folder].name, configs, name))
            done.append(parts)
    if name is not None and not done:
        raise wrong("config", f"{listing.path} has no README.md with configs. Name its folder, or leave config= out.")
    return listing if done else _with_splits(listing)


def _with_splits(listing: Listing) -> Listing:
    """A subfolder or a glob does not follow a card, but takes its splits if it holds out files that no name shows."""

    def is_unnamed(path: str) -> bool:
        return not any(map(has_keyword, folders_below_root(listing, path)))

    splits: dict[str, list[str]] = defaultdict(list)
    if len(listing.files) > 1 and any(map(is_unnamed, listing.files)):
        with suppress(PlaitError):  # credentials may not reach the card, and a glob is the way round a broken one
            for card, files in _nearest_cards(listing):
                for config in (config for config, _ in _configs(card) if len(dict(config.patterns())) > 1):
                    for split, pattern in config.patterns():
                        for path in _matches(files, config.folder() + _parts(pattern)):
                            splits[path].append(split)
    is_hidden = any(any(map(is_held_out, names)) and is_unnamed(path) for path, names in splits.items())
    is_mixed = len(set(map(frozenset, splits.values()))) > 1
    return replace(listing, splits=dict(splits)) if is_hidden and is_mixed else listing


def _nearest_cards(listing: Listing) -> Iterable[tuple[File, _Files]]:
    """The README.md in or above each folder, each with the files below it."""
    card_in = cache(lambda folder: (node := listing.store.child(folder, "README.md")) and node.file)
    found: dict[str, tuple[File, _Files]] = {}
    for folder, named in listing.folders.items() if not is_url(listing.root) else ():  # a web server has no tree
        above, parts = listing.absolute(folder), tuple[str, ...]()
        for _ in range(len(folders_below_root(listing, folder)) + _LEVELS_ABOVE + 1):
            if card := card_in(above):
                found.setdefault(above, (card, {}))[1][parts] = named
                break
            above, name = os.path.split(above)
            parts = name, *parts
            if not (name and (above or "::" in listing.path)):  # an archive has a root, but nothing is above a bucket
                break
    return found.values()


def _configs(card: File) -> list[tuple[_Config, dict[str, Any]]]:
    """Each with all of its keys."""
    header = _HEADER.match(card.read(0, min(card.size, _MOST_BYTES)).decode("utf-8-sig", "replace"))
    if not (header and "config_name" in header[1] and "configs" in header[1]):
        return []
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        _check_size(yaml.parse(header[1], loader))
        fields = yaml.load(header[1], loader)
        entries = fields.get("configs") if isinstance(fields, dict) else None
        # Early cards listed bare names, which choose no files.
        if not entries or all(isinstance(each, str) for each in entries):
            return []
        return list(zip(msgspec.convert(entries, list[_Config]), entries, strict=True))
    except (yaml.YAMLError, ValueError) as error:
        place, cause = card.name, str(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            line = header.string.count("\n", 0, header.start(1)) + error.problem_mark.line + 1
            place, cause = f"{card.name}, line {line}", str(error.problem)
        raise DataError(f"{place}: its configs cannot be read ({cause}). Fix it, or {_BY_GLOB}.") from None


def _check_size(events: Iterator[Any]) -> None:
    """A few aliases can stand for billions of values, and deep nesting overflows the stack of the YAML library."""
    import yaml

    sizes, opened, total = dict[str, int](), list[tuple[str, int]](), 0
    for event in events:
        total += sizes.get(str(event.anchor), 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((str(event.anchor), total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        if total > _MOST_VALUES or len(opened) > _MOST_DEPTH:
            raise ValueError(f"the header has over {_MOST_VALUES:,} values, or over {_MOST_DEPTH} levels")


def _chosen(
    card: str, configs: list[tuple[_Config, dict[str, Any]]], name: str | None
) -> tuple[_Config, dict[str, Any]]:
    named = {config.config_name: (config, keys) for config, keys in configs}
    if name is not None:
        if name not in named:
            raise wrong("config", f"{card} has no config {name!r}. {suggest(name, named)}")
        return named[name]
    defaults = [
        name
        for name, (config, _) in named.items()
        if len(named) == 1 or name == "default" or config.default.lower() in ("true", "yes", "on")
    ]
    if len(defaults) != 1:
        raise wrong(
            "path",
            f"{card} has {'several default configs' if defaults else 'no default config'}, so pass config=. "
            f'{suggest("", named)} To read them all as one, pass a glob that ends in /* and split="all".',
        )
    return named[defaults[0]]


def _narrowed(listing: Listing, folder: str, card: str, config: _Config, keys: dict[str, Any]) -> Listing:
    """Without the files in `folder` that are not the config's. A glob in a card cannot lead to any other file."""
    own, called = folders_below_root(listing, folder), f"The config {config.config_name!r} of {card}"
    data_dir, hidden = config.folder(), _underscored(listing)
    listing = listing.having(listing.files | hidden) if hidden else listing
    below = {each: folders_below_root(listing, each) for each in listing.folders}
    inside = {tuple(parts[len(own) :]): each for each, parts in below.items() if parts[: len(own)] == own}
    files = {parts: listing.folders[each] for parts, each in inside.items()}
    splits, missing = dict[str, list[str]](), []
    for split, pattern in config.patterns():
        found = list(_matches(files, data_dir + _parts(pattern)))
        missing += [] if found or WILDCARD.search(pattern) else [(split, pattern)]
        for path in found:
            splits.setdefault(path, []).append(split)
    kept = set(splits if any(config.patterns()) else _matches(files, [*data_dir, "**"]))
    # A split of which nothing was downloaded is no fault. One that has lost a file is.
    present = {split for names in splits.values() for split in names}
    if listing.kind == "folder" and (lost := [pattern for split, pattern in missing if split in present]):
        raise DataError(f"{called} names {lost[0]!r}, which is missing. Restore it, or {_BY_GLOB}.")
    if not kept:
        raise ConfigError(f"{called} has none of its files in {listing.path}. Fetch them, or {_BY_GLOB}.")
    options = _format_options(called, keys, kept)
    others = {path for named in files.values() for path in named.values()} - kept
    if listing.splits and options != listing.format_options:
        raise ConfigError(f"{called} is read with other options than the rest of {listing.path}. Read them apart.")
    hint = f'{called} chooses its files and their options. A glob that ends in /*, with split="all", gives all files.'
    return replace(
        listing.without(others | (hidden.keys() - kept)),
        root=listing.root if own or splits else os.path.join(listing.root, *data_dir),
        splits={**listing.splits, **splits},
        format_options=options,
        hint=hint if others or options or hidden else listing.hint,
    )


def _underscored(listing: Listing) -> dict[str, File]:
    """datasets reads names that start with one _. Those of markers, a table's log and caches are still no data."""
    found = {} if listing.table_files else listing.underscored_files()
    suffixes = set(map(suffix_of, listing.files)) - {""} if found else set()
    new = (path for path in found if path not in listing.files and not CACHE_SHARD.fullmatch(os.path.basename(path)))
    return {path: found[path] for path in new if suffix_of(path) in suffixes}


def _parts(pattern: str) -> list[str]:
    return [part for part in pattern.split("/") if part not in ("", ".")]


def _matches(files: _Files, pattern: list[str]) -> Iterator[str]:
    """The paths of those files that a glob matches."""
    *above, last = [*pattern, "*"] if pattern[-1:] in ([], ["**"]) else pattern
    for folder, named in files.items():
        if _leads_to(above, folder):
            if WILDCARD.search(last):
                yield from (path for name, path in named.items() if _fits(name, last))
            elif last in named:
                yield named[last]


def _leads_to(pattern: Sequence[str], folder: Sequence[str]) -> bool:
    depths = {0}  # how much of the folder's path the pattern so far can stand for
    for part in pattern:
        if part == "**":
            depths = set(range(min(depths), len(folder) + 1))
        elif not (depths := {depth + 1 for depth in depths if depth < len(folder) and _fits(folder[depth], part)}):
            return False
    return len(folder) in depths


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _format_options(called: str, keys: dict[str, Any], paths: set[str]) -> dict[str, Any]:
    """The config's keys for its reader, as plait names them. datasets too ignores those of other formats."""
    given = {key: value for key, value in keys.items() if value not in _NULLS}
    options = {
        "separator": given.get("delimiter", given.get("sep")),
        "names": given.get("column_names", given.get("names")),
        "quoting": given["quoting"] != "3" if "quoting" in given else None,  # csv.QUOTE_NONE
        "encoding": given.get("encoding"),
        "field": given.get("field"),
    }
    if options["separator"] == r"\t":  # pandas takes it as a regular expression
        options["separator"] = "\t"
    harmless = {**_UNFOLLOWED, "header": ("infer", *(_NULLS if options["names"] else ["0"]))}
    for key, value in keys.items():
        if key in harmless and str(value).lower() not in harmless[key]:
            raise ConfigError(f"{called} sets {key!r}, which plait cannot follow. To do without it, {_BY_GLOB}.")
    options = {name: value for name, value in options.items() if value is not None}
    formats = {format_for(path, None) for path in paths} - {None} if options else set()
    return {
        name: value for name, value in options.items() if all(name in each.option_names for each in formats if each)
    }
