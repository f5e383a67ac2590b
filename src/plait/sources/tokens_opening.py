"""From the arguments of `read_tokens` to a source: choosing the files, scanning them, and checking that they agree."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from plait.errors import ConfigError, DataError, whole_number, wrong
from plait.formats import unpack
from plait.formats.base import FileLayout, ScanOptions
from plait.formats.ranges import sampled_digest
from plait.formats.registry import BUILT_IN
from plait.formats.tokens.blocks import Blocks
from plait.formats.tokens.boundaries import Marks, TokenOptions, boundaries_of
from plait.formats.tokens.foreign import refuse_mds
from plait.formats.tokens.headers import DTYPES, MAX_WIDTH, SUFFIXES, Header, mask_of, read_header, sidecars
from plait.io.file import File
from plait.io.remote import is_url
from plait.io.store import Node, Store, base_name
from plait.sources import listing, splits
from plait.sources.catalog import Catalog, Scan
from plait.sources.listing import Listing
from plait.sources.manifests import folders_below_root
from plait.sources.scanning import Listed, Scanner
from plait.sources.tokens import TokenFile, TokenSource

# What the tools that write token files leave beside them.
_NOTES = (".json", ".yaml", ".yml", ".txt", ".md", ".log", ".py", ".pkl", ".metadata", ".jinja", ".model")
_MEGATRON_CACHE = re.compile(r"[-_]((document|sample|shuffle|dataset)_index|(doc|sample|shuffle)_idx)\.npy$")
_SIDECAR = re.compile(r"\.(idx|csv\.gz|ds\.(index|loss|metadata))$|(^|/)labels?_mask[^/]*\.npy$")
# Words in the names of the arrays that programs save beside tokens.
_COMPANION = re.compile(
    r"(?<![a-z])(masks?|labels?|lengths|lens|offsets|boundaries|positions|(position|type|segment|doc)_ids|idx|indices)"
    r"(?![a-z])"
)
# A folder may be named for its subject, as job_positions is, so it must say no more than this.
_COMPANION_FOLDER = re.compile(
    rf"(?:.*[-_](?=mask)|(?:doc|seq|token|target)[a-z]*[-_])?{_COMPANION.pattern}[-_0-9]*", re.I
)
_NOT_TOKENS = (*_NOTES, *unpack.SUFFIXES, *(suffix for each in BUILT_IN.values() for suffix in each.suffixes))


@dataclass(frozen=True)
class TokenFiles(Listed[TokenSource]):
    other_arguments: TokenOptions
    split: str | None = None

    @property
    def key(self) -> object:
        return super().key, self.split

    def scanner(self) -> Scanner:
        return partial(_scan, options=self.other_arguments)

    def source(self, catalog: Catalog) -> TokenSource:
        parts, options = [], self.other_arguments
        for file, scan in zip(self.files, catalog.scans, strict=True):
            header, blocks = Header(*scan.layout.details["header"]), Blocks(*scan.layout.details["blocks"])
            parts.append(TokenFile(boundaries_of(file, header, options), blocks, scan.layout.digest))
        _check_agreement(parts)
        if options.eos is not None or options.bos is not None:
            _check_marks(parts, "bos" if options.eos is None else "eos")
        source = TokenSource(self.name, parts)
        if source.losses and not len(source.block_rows):
            cause = f"No file of {self.name} has {options.length:,} tokens, so it has no rows."
            raise wrong("length", f"{cause} Lower length.")
        return source


def open_tokens(paths: Any, **arguments: Any) -> TokenSource:
    return list_tokens(paths, **arguments).open()


def list_tokens(
    paths: Any, *, split: str | None = None, storage_options: Mapping[str, Any] | None = None, **arguments: Any
) -> TokenFiles:
    """It takes the arguments of `read_tokens`."""
    names, options = listing.path_list("paths", paths), _checked(**arguments)
    storage_options = listing.checked_options(storage_options)
    if split is not None and not (isinstance(split, str) and split):
        raise wrong("split", f'split must be a name such as "train", not {split!r}.')
    listings = listing.list_paths(names, storage_options, _matches)
    named = {file.url for each in listings for file in each.files.values()}
    files = listing.files_in(listings, partial(_choose, named=named, split=split))
    if not files:
        cause = f"No file of {listing.title(names)} is in the split {split!r}."
        raise wrong("split", f"{cause} Name other files, or leave it out.")
    for file in files:
        if advice := _not_tokens(base_name(file.url).lower()):
            raise ConfigError(f"{file.name} is not a plain file of tokens. {advice}, or leave it out.")
    return TokenFiles(names, files, storage_options, ScanOptions(), options, split=split)


def _matches(store: Store, path: str) -> list[Node]:
    """A Megatron prefix matches its index. Megatron keeps its own cache in a folder of the prefix's name."""
    found = listing.matches(store)
    # Credentials may cover one remote folder and nothing beside it, and a bucket's name is no prefix.
    may_be_prefix = (not found and "/" in store.root) if is_url(path) else not any(node.file for node in found)
    if may_be_prefix and "*" not in path and not path.endswith("/") and (index := store.stat(f"{store.root}.idx")):
        if found and any(node.base != "cache" for node in listing.children(store, store.root)):
            raise ConfigError(f"{path} is both a folder and a Megatron prefix. Write {path}/ or {path}.idx.")
        return [index]
    return found


def _choose(found: Listing, named: Container[str], split: str | None) -> Listing:
    """An index stands for its tokens, unless those are among the `named` URLs too, as after a shell's *."""
    refuse_mds(found.files.values())
    implied = {}
    for path, index in found.files.items():
        if path.endswith(".idx") and (tokens := f"{path.removesuffix('.idx')}.bin") not in found.files:
            if not ((node := found.store.child(*os.path.split(tokens))) and node.file):
                raise DataError(f"{index.name} has no {os.path.basename(tokens)} beside it. Restore it.")
            implied[tokens] = node.file
    found = found.having(found.files | implied).with_sidecars(sidecars)
    if found.kind != "file":
        notes = {path for path in found.files if path.lower().endswith(_NOTES) or _MEGATRON_CACHE.search(path)}
        _refuse_strays(found := found.without(notes))
    found = splits.chosen(found, split)
    return found.without({path for path, file in implied.items() if file.url in named})


def _refuse_strays(found: Listing) -> None:
    """Any bytes read as tokens, so a folder or a glob must hold files of one kind."""
    examples = {os.path.splitext(base_name(file.url))[1]: file.name for file in found.files.values()}
    known = [name for suffix, name in examples.items() if suffix in SUFFIXES]
    if not examples or (found.has_whole_folders and not known):
        raise ConfigError(
            f"{found.path} has no token files ({', '.join(SUFFIXES)}). Choose files of other names with a glob."
        )
    if known and len(examples) > 1:
        other = next(name for name in examples.values() if name != known[0])
        advice = "Restore the tokens that it belongs to" if _SIDECAR.search(other) else "List the files one by one"
        raise ConfigError(
            f"{found.path} holds {other} beside {known[0]}. {advice}, or choose the token files with a glob."
        )
    by_word = {bool(_COMPANION.search(base_name(file.url).lower())): file.name for file in found.files.values()}
    if len(by_word) < 2:
        by_word = {
            any(map(_COMPANION_FOLDER.fullmatch, folders_below_root(found, folder))): found.files[
                min(named.values())
            ].name
            for folder, named in found.folders.items()
        }
    if len(by_word) > 1:
        raise ConfigError(
            f"{found.path} holds {by_word[True]} beside {by_word[False]}, and its path says that it is not tokens. "
            "Choose the token files with a glob. If it is tokens, list the files one by one."
        )


def _not_tokens(name: str) -> str | None:
    """What to do with a file whose name says that it is something else."""
    if _SIDECAR.search(name):
        return "Name the tokens that it belongs to"
    if _MEGATRON_CACHE.search(name):
        return "Name the Megatron prefix that it indexes"
    if name.endswith(_NOT_TOKENS):
        return "Decompress it" if unpack.suffix_of(name) in SUFFIXES else "Give it to plait.read"
    return None


def _checked(dtype: Any = None, eos: Any = None, bos: Any = None, length: Any = None) -> TokenOptions:
    given = {name: value for name, value in {"eos": eos, "bos": bos, "length": length}.items() if value is not None}
    numbers = {name: whole_number(name, value, int(name == "length")) for name, value in given.items()}
    if len(given) > 1 and ("length" in given or numbers["eos"] != numbers["bos"]):
        raise ConfigError(f"{' and '.join(given)} each decide where rows end. Pass only one of them.")
    if numbers.get("length", 0) > MAX_WIDTH:
        raise wrong("length", f"length can be {MAX_WIDTH:,} at most, not {length:,}.")
    if dtype is None:
        return TokenOptions(None, **numbers)
    with suppress(TypeError, ValueError, SyntaxError):
        if np.dtype(dtype).name in DTYPES and np.dtype(dtype).isnative:
            return TokenOptions(np.dtype(dtype).name, **numbers)
    raise wrong("dtype", f'dtype must be a little-endian integer type of NumPy, such as "uint16", not {dtype!r}.')


def _scan(file: File, options: TokenOptions) -> Scan:
    data = file.for_scan()
    header = read_header(data, options.dtype)
    boundaries = boundaries_of(data, header, options)
    blocks = boundaries.scan()
    # The digest is part of the state format. A dtype counts the same whether it was given or stated.
    marks = [options.eos, options.bos] if isinstance(boundaries, Marks) else None
    # OLMo's masks have no part in it, since states were saved on its tokens before their masks were read.
    mask = sampled_digest(data.sidecars["loss"], b"") if "loss" in data.sidecars else None
    facts = [header.dtype, marks, boundaries.width, blocks.rows, blocks.digest, mask]
    digest = xxhash.xxh3_64_hexdigest(json.dumps([sampled_digest(data, blocks.edges), *facts]).encode())
    layout = FileLayout(digest, b"", details={"header": header, "blocks": blocks})
    return Scan(file.url, file.size, file.stamp, header.format, [], layout)


def _check_agreement(parts: Sequence[TokenFile]) -> None:
    def described(part: TokenFile) -> str:
        width, dtype = part.boundaries.width, part.boundaries.header.dtype
        rows = f"rows of {width:,} {dtype} tokens" if width else f"documents of {dtype} tokens"
        return f"{rows} with a loss mask" if mask_of(part.boundaries.file) else rows

    examples = {described(part): part.boundaries.file.name for part in parts}
    if len(examples) > 1:
        both = ", but ".join(f"{name} has {rows}" for rows, name in list(examples.items())[:2])
        raise DataError(f"{both}. The files of one source must agree: read them apart, or write them alike.")


def _check_marks(parts: Sequence[TokenFile], argument: str) -> None:
    """`argument` is eos or bos, whichever was given. It applies to the files that have no index."""
    searched = [(each, blocks) for each, blocks, _ in parts if isinstance(each, Marks)]
    if not searched:
        how = "is a 2-D array" if parts[0].boundaries.header.width else "has an index beside it"
        raise wrong(argument, f"{parts[0].boundaries.file.name} {how}, which gives its rows. Leave {argument} out.")
    longest = max((each for each, _ in searched), key=lambda each: each.size)
    if longest.size and all(blocks.unmarked for _, blocks in searched):
        raise longest.absence()
