"""The classes of a media folder's other splits. All are numbered together, so that a class keeps its number.

A split that shares no class with the others, such as an unlabelled `test/images`, does not count.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from plait.errors import PlaitError
from plait.io.store import Store, by_folder
from plait.sources import splits
from plait.sources.kinds import Kind
from plait.sources.listing import Listing
from plait.sources.manifests import folders_below_root


def other_classes(wholes: Sequence[Listing], parts: Sequence[Listing], kind: Kind) -> set[str]:
    """The classes that only other splits have. Each of `parts` is what is read of one of `wholes`."""
    read = [{folder for folder, named in part.folders.items() if any(map(kind.has, named))} for part in parts]
    own = {os.path.basename(folder) for folders in read for folder in folders}
    groups, parents = list[set[str]](), dict[str, Store]()
    for whole, part, folders in zip(wholes, parts, read, strict=True):
        if folders and len(part.files) < len(whole.files):
            groups += _in_listing(whole, part, kind)
        for folder in folders:
            # Class folders that the user names one by one are numbered among themselves.
            if len(own) > 1 if whole.kind == "file" else folders_below_root(whole, folder):
                parents[whole.absolute(os.path.dirname(folder))] = whole.store
    for parent, store in parents.items():
        with suppress(PlaitError):  # credentials may not reach a folder above the one that was named
            for twin in _in_each_split(store, parent):
                groups.append({name for name in store.list(twin) if name in own or _is_class(store, twin, name, kind)})
    # A split that shares no class with these, as an unlabelled test/images does not, has no part in their numbers.
    names = set(own)
    while linked := [group for group in groups if group & names and group - names]:
        names.update(*linked)
    return names - own


def _in_listing(whole: Listing, part: Listing, kind: Kind) -> Iterable[set[str]]:
    """The classes of each split that was not chosen."""
    groups = defaultdict[str, set[str]](set)
    for folder in by_folder(filter(kind.has, splits.in_any(whole) - part.files.keys())):
        if folders_below_root(whole, folder):
            groups[os.path.dirname(folder)].add(os.path.basename(folder))
    return groups.values()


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
