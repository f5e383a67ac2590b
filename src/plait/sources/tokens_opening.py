"""From the arguments of `read_tokens` to a source: checking them, scanning the files, and checking that they agree."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, DataError, whole_number, wrong
from plait.formats.base import FileLayout, ScanOptions
from plait.formats.ranges import sampled_digest
from plait.formats.tokens.blocks import Blocks
from plait.formats.tokens.boundaries import Marks, TokenOptions, boundaries_of
from plait.formats.tokens.headers import DTYPES, MAX_WIDTH, Header, read_header
from plait.io.file import File
from plait.sources import listing, scanning
from plait.sources.catalog import Scan
from plait.sources.tokens import TokenFile, TokenSource, schema_of
from plait.sources.tokens_listing import list_token_files

_SCANNER_VERSION = 1  # raise it when `Header` or `Blocks` changes, so that cached scans are made again


def open_tokens(
    paths: Any,
    *,
    dtype: Any = None,
    eos: Any = None,
    bos: Any = None,
    length: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    runner: scanning.Runner | None = None,
) -> TokenSource:
    names, options = listing.path_list("paths", paths), _checked(dtype, eos, bos, length)
    files = list_token_files(names, listing.checked_options(storage_options))
    key = "tokens", _SCANNER_VERSION, [listing.absolute(name) for name in names], tuple(options)
    scans = scanning.build(files, key, ScanOptions(), {}, runner, partial(_scan, options=options))
    parts = []
    for file, scan in zip(files, scans, strict=True):
        header, blocks = Header(*scan.layout.details["header"]), Blocks(*scan.layout.details["blocks"])
        parts.append(TokenFile(boundaries_of(file, header, options), blocks, scan.layout.digest))
    source = TokenSource(listing.title(names), parts, _one_schema(parts))
    if options.eos is not None or options.bos is not None:
        _check_marks(source.name, parts, "bos" if options.eos is None else "eos")
    if source.losses and not len(source.block_rows):
        raise wrong("length", f"No file of {source.name} has {length:,} tokens, so it has no rows. Lower length.")
    return source


def faults_by_file(paths: Any, storage_options: Mapping[str, Any] | None = None, **arguments: Any) -> list[str]:
    """The fault of every file that cannot be scanned. `open_tokens` stops at the first."""
    faults, options = [], _checked(**arguments)
    with suppress(DataError):  # the listing's own fault is the one that `open_tokens` has raised
        for file in list_token_files(listing.path_list("paths", paths), storage_options):
            try:
                _scan(file, options)
            except DataError as error:
                faults.append(str(error))
    return faults


def _checked(dtype: Any = None, eos: Any = None, bos: Any = None, length: Any = None) -> TokenOptions:
    given = {name: value for name, value in {"eos": eos, "bos": bos, "length": length}.items() if value is not None}
    numbers = {name: whole_number(name, value, int(name == "length")) for name, value in given.items()}
    if len(given) > 1:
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
    mask = sampled_digest(data.sidecars["loss"], b"") if "loss" in data.sidecars else None
    facts = [header.dtype, marks, options.length or header.width, blocks.rows, blocks.digest, mask]
    digest = xxhash.xxh3_64_hexdigest(json.dumps([sampled_digest(data, blocks.edges), *facts]).encode())
    layout = FileLayout(digest, b"", details={"header": header, "blocks": blocks})
    return Scan(file.url, file.size, file.stamp, header.format, [], layout)


def _one_schema(parts: Sequence[TokenFile]) -> pa.Schema:
    def described(part: TokenFile) -> str:
        file, header = part.boundaries.file, part.boundaries.header
        width = part.boundaries.options.length or header.width
        rows = f"rows of {width:,} {header.dtype} tokens" if width else f"documents of {header.dtype} tokens"
        return rows + " with a loss mask" * ("loss" in file.sidecars)

    examples = {described(part): part.boundaries.file.name for part in parts}
    if len(examples) > 1:
        both = ", but ".join(f"{name} has {rows}" for rows, name in list(examples.items())[:2])
        raise DataError(f"{both}. The files of one source must agree: read them apart, or write them alike.")
    return schema_of(parts[0].boundaries)


def _check_marks(name: str, parts: Sequence[TokenFile], argument: str) -> None:
    """`argument` is eos or bos, whichever was given. It applies to the files that have no index."""
    searched = [part for part in parts if isinstance(part.boundaries, Marks)]
    if not searched:
        how = "is a 2-D array" if parts[0].boundaries.header.width else "has an index beside it"
        raise wrong(argument, f"{parts[0].boundaries.file.name} {how}, which gives its rows. Leave {argument} out.")
    if all(part.blocks.unmarked for part in searched):
        warnings.warn(
            f"The {argument} token never occurs in {name}, so each file is one document. Check {argument} and dtype.",
            stacklevel=4,
        )
    elif argument == "eos" and any(part.boundaries.header.format == "llm.c" for part in searched):
        warnings.warn(
            f"In {name}, llm.c put the end-of-text token before each document. Pass it as bos=, not eos=.", stacklevel=4
        )
