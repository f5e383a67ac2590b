"""The classes of a media folder's other splits. All are numbered together, so that a class keeps its number."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from plait.errors import PlaitError
from plait.io.store import Store
from plait.sources import splits
from plait.sources.kinds import Kind
from plait.sources.listing import Listing
from plait.sources.manifests import folders_below_root


def other_classes(wholes: Sequence[Listing], parts: Sequence[Listing], kind: Kind) -> set[str]:
    """The classes that only other splits have. Each of `parts` is what is read of one of `wholes`."""
    read = [{folder for folder, named in part.folders.items() if any(map(kind.has, named))} for part in parts]
    own = {os.path.basename(folder) for folders in read for folder in folders}
    names, parents = set(own), dict[str, Store]()
    for whole, part, folders in zip(wholes, parts, read, strict=True):
        if folders and len(part.files) < len(whole.files):
            names |= _in_listing(whole, folders, kind)
        for folder in folders:
            # Class folders that the user names one by one are numbered among themselves.
            if len(own) > 1 if whole.kind == "file" else folders_below_root(whole, folder):
                parents[whole.absolute(os.path.dirname(folder))] = whole.store
    for parent, store in parents.items():
        with suppress(PlaitError):  # credentials may not reach a folder above the one that was named
            for twin in _in_each_split(store, parent):
                names |= {name for name in store.list(twin) if name not in names and _is_class(store, twin, name, kind)}
    return names - own


def _in_listing(whole: Listing, read: set[str], kind: Kind) -> set[str]:
    """The classes of the splits that were not chosen."""
    in_a_split, depths = splits.in_any(whole), {len(folders_below_root(whole, folder)) for folder in read}
    others = set()
    for folder, named in whole.folders.items():
        parts = folders_below_root(whole, folder)
        if parts and len(parts) in depths and any(path in in_a_split and kind.has(path) for path in named.values()):
            is_split = splits.has_keyword(parts[-1]) and not any(map(splits.has_keyword, parts[:-1]))
            others |= set() if is_split else {folder}
    # A card may give each split one folder, of any name.
    is_flat = len(read) == 1 and whole.splits and len(set(map(os.path.dirname, others))) == 1
    return set() if is_flat else set(map(os.path.basename, others))


def _in_each_split(store: Store, parent: str) -> Iterator[str]:
    """For a folder such as root/test or root/test/images, the same folder in each split that lies in root."""
    above, name = os.path.split(parent)
    for root, split, inner in (above, name, ""), (*os.path.split(above), name):
        is_split = splits.has_keyword(split) if inner in ("", split) else splits.is_bare(split)
        if is_split and (twins := splits.twins(split, store.list(root))):
            yield from (os.path.join(root, twin, twin if inner == split else inner).rstrip("/") for twin in twins)
            return


def _is_class(store: Store, parent: str, name: str, kind: Kind) -> bool:
    if name.startswith(("__", ".")) or kind.has(name):
        return False
    return any(kind.has(each) and not each.startswith(".") for each in store.list(os.path.join(parent, name)))
