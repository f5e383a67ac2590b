"""From what the user gives `read_tokens` to token files with their sidecars."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from plait.errors import ConfigError, DataError
from plait.formats import unpack
from plait.formats.registry import BUILT_IN
from plait.formats.tokens.headers import SUFFIXES, sidecars
from plait.io.file import File
from plait.io.remote import StorageOptions, is_url, pinned
from plait.io.store import Node, Store, base_name, open_store
from plait.sources import listing

# What the tools that write token files leave beside them.
_NOTES = (".json", ".yaml", ".yml", ".txt", ".md", ".log", ".py", ".pkl", ".metadata")
_SIDECAR = re.compile(r"\.(idx|csv\.gz|ds\.(index|loss|metadata))$")
_NOT_TOKENS = (*_NOTES, *unpack.SUFFIXES, *(suffix for each in BUILT_IN.values() for suffix in each.suffixes))


def list_token_files(paths: Sequence[str], options: StorageOptions) -> list[File]:
    listed = listing.each_path(pinned(paths, options), lambda path: _list(path, options))
    named = {file.url for file, by_sidecar in listed if not by_sidecar}  # a shell's * names both X.bin and X.idx
    attached = {sidecar.url for file, _ in listed for sidecar in file.sidecars.values()}
    files = [file for file, by_sidecar in listed if file.url not in attached and not (by_sidecar and file.url in named)]
    for file in files:
        if advice := _not_tokens(base_name(file.url).lower()):
            raise ConfigError(f"{file.name} is not a plain file of tokens. {advice}, or leave it out.")
    return files


def _not_tokens(name: str) -> str | None:
    """What to do with a file whose name says that it is something else."""
    if _SIDECAR.search(name):
        return "Name the tokens that it belongs to"
    if name.endswith(_NOT_TOKENS):
        return "Decompress it" if unpack.suffix_of(name) in SUFFIXES else "Give it to plait.read"
    return None


def _list(path: str, options: StorageOptions) -> list[tuple[File, bool]]:
    """Each file, and whether the path matched only its index."""
    store = open_store(path, options)
    found = listing.matches(store)
    named = len(found) == 1 and found[0].file and "*" not in store.root
    # Credentials may cover one remote folder and nothing beside it, and a bucket's name is no prefix.
    may_be_prefix = (not found and "/" in store.root) if is_url(path) else not named
    if may_be_prefix and "*" not in path and not path.endswith("/") and (index := store.stat(f"{store.root}.idx")):
        if found:
            raise ConfigError(f"{path} is both a folder and a Megatron prefix. Write {path}/ or {path}.idx.")
        found = [index]
    matched = listing.data_files(store, path, found)
    files = dict(matched)
    for name in matched:
        if name.endswith(".idx") and (tokens := _tokens_of(store, name, matched)).file:
            files[tokens.path] = tokens.file
    for sidecar in listing.attach_sidecars(store, files, sidecars):
        files.pop(sidecar, None)
    if not named:
        files = {name: file for name, file in files.items() if not name.lower().endswith(_NOTES)}
        _refuse_strays(path, list(files.values()), in_folder=any(not node.file for node in found))
    return [(files[name], name not in matched) for name in listing.in_natural_order(files)]


def _tokens_of(store: Store, index: str, matched: dict[str, File]) -> Node:
    path = f"{index.removesuffix('.idx')}.bin"
    node = Node(path, matched[path]) if path in matched else store.child(*os.path.split(path))
    if not (node and node.file):
        raise DataError(f"{matched[index].name} has no {os.path.basename(path)} beside it. Restore it.")
    return Node(path, node.file)


def _refuse_strays(path: str, files: Sequence[File], in_folder: bool) -> None:
    """Any bytes read as tokens, so a folder or a glob must hold files of one kind."""
    examples = {os.path.splitext(base_name(file.url))[1]: file.name for file in files}
    known = [name for suffix, name in examples.items() if suffix in SUFFIXES]
    if not files or (in_folder and not known):
        raise ConfigError(
            f"{path} has no token files ({', '.join(SUFFIXES)}). Choose files of other names with a glob."
        )
    if known and len(examples) > 1:
        other = next(name for name in examples.values() if name != known[0])
        advice = "Restore the tokens that it belongs to" if _SIDECAR.search(other) else "List the files one by one"
        raise ConfigError(f"{path} holds {other} beside {known[0]}. {advice}, or choose the token files with a glob.")
