"""Decoding a column of pictures or recordings, on the rank's share of the cores."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from plait.core import Columns, Context, Op
from plait.errors import ConfigError, RowError, import_extra, wrong
from plait.io.remote import is_url
from plait.media import crops
from plait.media.cells import Undecodable, only_names_a_file
from plait.ops.calls import row_keys
from plait.ops.replace import Attempt, Failed, Fallible, without_failures
from plait.order.hashing import hashes
from plait.rows import Column, ObjectColumn, Rows
from plait.rows.arrays import SAMPLES, ArrayType, stacked_type
from plait.rows.buffers import is_list
from plait.rows.objects import StackedColumn
from plait.sources.base import Source
from plait.sources.kinds import KINDS

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())
_DRAWS = 1 + crops.DRAWS  # for each picture; the first decides the flip
_FROM_AFAR = (
    "it only names a file, and remote data may not name a file on this machine. If you trust it, map each such cell to "
    '{"path": pathlib.Path(path)}.'
)

Sides = tuple[int, int]  # height, width
DecodeFile = Callable[[Any, int, int], Any]  # (file, its row, its place in the row's list)


@dataclass(frozen=True, eq=False)
class Decode(Fallible):
    """A cell is one file or a list of files. A row fails if any of its files does."""

    given: str  # a column, or several with semicolons between them, of which each row has one
    unread: tuple[str, ...] = field(default=(), kw_only=True)  # the input's columns that `project` has left out
    kind: ClassVar[str]  # of a media folder

    def __post_init__(self) -> None:
        super().__post_init__()
        known = self.upstream.traits.columns or {}
        self.need_columns(self._among(known))
        for name in self._among(known):
            dtype = known.get(name)
            if dtype is not None and not _holds_files(dtype.value_type if is_list(dtype) else dtype):
                raise ConfigError(
                    f"{self.explain()} needs bytes, {{bytes, path}} or a list of them, but {name!r} holds "
                    f'{dtype}. For paths, map each to {{"path": pathlib.Path(path)}}.'
                )

    @cached_property
    def names(self) -> list[str]:
        """The columns that it takes the place of."""
        return [self.given] if self.given in (self.upstream.traits.columns or ()) else self.given.split(";")

    @property
    def name(self) -> str:
        """The column that it gives."""
        return self.names[0]

    def _among(self, columns: Iterable[str]) -> list[str]:
        """Those of its columns that exist, or else the first, for an error to name."""
        return [name for name in self.names if name in columns] or [self.name]

    @cached_property
    def _dtypes(self) -> list[pa.DataType | None]:
        known = self.upstream.traits.columns or {}
        return [known.get(name) for name in self._among(known)]

    @property
    def _lists(self) -> bool:
        return any(map(is_list, self._dtypes))

    @abstractmethod
    def added(self, lists: bool) -> dict[str, pa.DataType | None]:
        """The columns that it gives, for cells that are lists or are not."""

    @abstractmethod
    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        """Like an `Attempt`."""

    @abstractmethod
    def by_header(self, context: Context, rows: Rows) -> list[int]:
        """For each row, the number by which rows are brought together, as far as can be without decoding."""

    def columns(self) -> Columns | None:
        known, added = self.upstream.traits.columns, self.added(self._lists)
        if known is None:
            return None
        kept = {self._renamed(name): dtype for name, dtype in known.items()}
        return {**kept, **(dict.fromkeys(added) if any(dtype is None for dtype in self._dtypes) else added)}

    def _renamed(self, name: str) -> str:
        return self.name if name in self.names else name

    def source_of(self, name: str) -> str | None:
        return None if self.replaces or name in self.added(False) or name in self.names else name

    def project(self, names: Set[str]) -> Op:
        unread = (*self.unread, *(self.upstream.traits.columns or ()))
        return replace(self, upstream=self.upstream.project(names | {*self.names}), unread=unread)

    def thread_count(self, context: Context) -> int:
        return context.runtime.cores

    def attempt(self, context: Context) -> Attempt:
        def attempt(rows: Rows) -> tuple[Rows, dict[int, str]]:
            rows = rows.decoded()
            with context.locate_errors(rows):
                cells = self.cells(rows)
                if self.names != [self.name]:
                    rows = Rows({self._renamed(name): column for name, column in rows.columns.items()}, rows.origins)
                return self.decode(context, rows, cells, self._lists or list in map(type, cells))

        return attempt

    def cells(self, rows: Rows) -> list[Any]:
        cells, *others = (self.column(rows, name).to_list() for name in self._among(rows.columns))
        for other in others:
            cells = [second if first is None else first for first, second in zip(cells, other, strict=True)]
        return cells

    def each_file(self, context: Context, rows: Rows, cells: list[Any], decode: DecodeFile) -> list[Any]:
        """The cells, with `decode`'s result for each file."""

        def decode_file(file: Any, row: int, place: int) -> Any:
            if only_names_a_file(file):
                numbers = rows.origins.slice(row, row + 1).source.tolist()  # several, if the row is packed
                if any(_has_remote_rows(context.sources[number][1]) for number in numbers):
                    raise Undecodable(f"{file['path']!r}: {_FROM_AFAR}")
            return decode(file, row, place)

        def decode_cell(row: int) -> Any:
            cell, what = cells[row], repr(self.given)
            try:
                if type(cell) is not list:
                    return None if cell is None and self._lists else decode_file(cell, row, 0)
                results = []
                for place, file in enumerate(cell):
                    what = f"{self.given!r}[{place}]"
                    results.append(decode_file(file, row, place))
                return results
            except Undecodable as error:
                elsewhere = self._elsewhere(rows, row) if cell is None else ""
                if self.replaces:
                    return Failed(f"cannot decode {what}: {elsewhere or error}")
                raise RowError(row, f"cannot decode {what}: {elsewhere or f'{error} {self._way_on()}'}") from None

        return context.runtime.threads(context.runtime.cores).map(decode_cell, len(cells))

    def _elsewhere(self, rows: Rows, row: int) -> str:
        """For a row that lacks the file, and may have it under another suffix, as the samples of a tar shard do."""
        stem = self.name.rpartition(".")[0]
        others = [
            name
            for name in dict.fromkeys([*rows.columns, *self.unread])
            if name not in self.names and name.rpartition(".")[0] == stem and KINDS[self.kind].has(f"file.{name}")
        ]
        if all(name in rows.columns and rows.columns[name].slice(row, row + 1).to_list() == [None] for name in others):
            return ""
        choice = ";".join([*self.names, *others])
        return f'it is missing. To take whichever of these a row has, decode the column "{choice}".'

    def _way_on(self) -> str:
        if self.upstream.traits.packed:
            return "It may belong to any document in this packed row. `plait verify` names which; fix or exclude that."
        return "Fix it, or filter the row out." if self.hides_rows() else 'To go on, pass on_error="replace".'


@dataclass(frozen=True, eq=False)
class DecodeImages(Decode):
    sizes: tuple[Sides, ...]  # that it may resize a picture to
    crop: str | None
    flip: bool
    max_pixels: int
    kind = "images"

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("plait.media.images", "images")

    @property
    def with_rng(self) -> bool:
        return self.flip or self.crop == "random"

    def describe(self) -> str:
        sizes = "+".join(f"{height}x{width}" for height, width in self.sizes)
        resized = f", size={sizes}, crop={self.crop}" if sizes else ""
        return f"decode_images({self.given}{resized}{', flip' if self.flip else ''})"

    def added(self, lists: bool) -> dict[str, pa.DataType | None]:
        if not self.sizes or lists:
            return {self.name: pa.large_list(ArrayType(pa.uint8())) if lists else ArrayType(pa.uint8())}
        return {self.name: stacked_type(pa.uint8(), (*self.sizes[0], 3)) if len(self.sizes) == 1 else None}

    def by_header(self, context: Context, rows: Rows) -> list[int]:
        """Its size, as one number. A picture that cannot be opened, and so will be replaced, has the first."""
        return [height << 20 | width for height, width in self._nearest(context, rows, self.cells(rows))]

    def for_stand_in(self, context: Context, failed: Rows) -> Fallible:
        """A stand-in gets the size of its batch."""
        is_open = len(self.sizes) > 1
        return replace(self, sizes=(*self._nearest(context, failed, self.cells(failed)),)) if is_open else self

    def _nearest(self, context: Context, rows: Rows, cells: list[Any]) -> list[Sides]:
        from plait.media import images

        if self._lists or list in map(type, cells):
            raise wrong("size", f"A list of sizes needs one picture in each row, and {self.given!r} has lists.")
        found = self.each_file(context, rows, cells, lambda file, *_: images.sides_of(file, self.max_pixels))
        return [self.sizes[0] if type(each) is Failed else crops.nearest(self.sizes, *each) for each in found]

    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        from plait.media import images

        sizes = self._nearest(context, rows, cells) if len(self.sizes) > 1 else [*self.sizes] * len(rows)
        is_stacked, draws = len(set(sizes)) == 1 and not lists, self._draws(context, rows, cells)
        batch = np.empty((len(rows), *sizes[0], 3) if is_stacked else 0, np.uint8)

        def decode(file: Any, row: int, place: int) -> Any:
            first, *rest = draws[row][place]
            if not sizes:
                return images.decode(file, self.max_pixels, self.flip and first < 0.5)
            out = batch[row] if is_stacked else np.empty((*sizes[row], 3), np.uint8)
            images.decode_into(file, self.max_pixels, self.flip and first < 0.5, self.crop, rest, out)
            return out

        rows, results, failures = without_failures(rows, self.each_file(context, rows, cells, decode))
        dtype = stacked_type(pa.uint8(), batch.shape[1:]) if is_stacked else self.added(lists)[self.name]
        column = StackedColumn(batch, dtype) if is_stacked and not failures else ObjectColumn.of(results, dtype)
        return rows.with_columns({self.name: column}), failures

    def _draws(self, context: Context, rows: Rows, cells: list[Any]) -> Any:
        """Numbers in [0, 1), by row and by place in the row's list."""
        earlier = sum(isinstance(each, DecodeImages) and each.name == self.name for each in self.upstream.chain())
        keys = np.array(row_keys(context.key("images", self.name, earlier), rows, context), np.uint64)
        most = max(len(cell) if type(cell) is list else 1 for cell in cells)
        bits = hashes(keys[:, None], np.arange(most * _DRAWS)) >> 11
        return (bits * 2.0**-53).reshape(len(rows), most, _DRAWS).tolist()


@dataclass(frozen=True, eq=False)
class DecodeAudio(Decode):
    sample_rate: int | None
    max_seconds: float
    drops_rates: bool = field(default=False, kw_only=True)  # a later op keeps the samples without their rates
    kind = "audio"

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("plait.media.audio", "audio")
        self._refuse_to_overwrite(self.upstream.traits.columns or {})

    def _refuse_to_overwrite(self, columns: Columns | dict[str, Column]) -> None:
        if name := min(self.added(False).keys() - {self.name} & columns.keys(), default=None):
            raise ConfigError(f"{self.explain()} would overwrite the column {name!r}. Rename it, or pass sample_rate.")

    def describe(self) -> str:
        return f"decode_audio({self.given}, sample_rate={self.sample_rate})"

    def project(self, names: Set[str]) -> Op:
        drops_rates = not self.sample_rate and self.name in names and f"{self.name}_sample_rate" not in names
        return replace(cast(DecodeAudio, super().project(names)), drops_rates=drops_rates)

    def attempt(self, context: Context) -> Attempt:
        attempt, seen, column = super().attempt(context), set[int](), f"{self.name}_sample_rate"

        def at_one_rate(rows: Rows) -> tuple[Rows, dict[int, str]]:
            done, failures = attempt(rows)
            with context.locate_errors(done):
                for row, cell in enumerate(done.columns[column].to_list()):
                    rates = seen.union(filter(None, cell if type(cell) is list else [cell]))
                    if len(rates) > 1:
                        raise RowError(
                            row,
                            f"{self.name!r} has recordings at {min(rates):,} Hz and at {max(rates):,} Hz. Pass "
                            f"sample_rate to decode_audio, or keep the column {column!r}.",
                        )
                    seen.update(rates)
            return done, failures

        return at_one_rate if self.drops_rates else attempt

    def by_header(self, context: Context, rows: Rows) -> list[int]:
        """The length of its list: the samples of a recording, or the number of recordings."""
        from plait.media import audio

        def samples(file: Any, *_: int) -> int:
            return audio.count_samples(file, self.sample_rate, self.max_seconds)

        found = self.each_file(context, rows, self.cells(rows), samples)
        return [each if isinstance(each, int) else len(each or ()) for each in found]

    def added(self, lists: bool) -> dict[str, pa.DataType | None]:
        samples = {self.name: pa.large_list(ArrayType(pa.float32())) if lists else SAMPLES}
        rates = {f"{self.name}_sample_rate": pa.list_(pa.int64()) if lists else pa.int64()}
        return samples if self.sample_rate else samples | rates

    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        from plait.media import audio

        self._refuse_to_overwrite(rows.columns)
        results = self.each_file(
            context, rows, cells, lambda file, *_: audio.decode(file, self.sample_rate, self.max_seconds)
        )
        rows, pairs, failures = without_failures(rows, results)
        added = {
            name: ObjectColumn.of(list(map(partial(_part, index), pairs)), dtype)
            for index, (name, dtype) in enumerate(self.added(lists).items())
        }
        return rows.with_columns(added), failures


def _part(index: int, result: Any) -> Any:
    """The samples or the rate of a cell's file, or of each of its files."""
    return [pair[index] for pair in result] if type(result) is list else result and result[index]


_remote = WeakKeyDictionary[Source, bool]()


def _has_remote_rows(source: Any) -> bool:
    """Whether any came from another machine, even by way of a local cache."""
    if not isinstance(source, Source):  # an iterable
        return False
    if source not in _remote:
        outermost = (file.rpartition("::")[2].removeprefix("file://") for file, *_ in source.file_rows())
        _remote[source] = any(map(is_url, outermost))
    return _remote[source]


def _holds_files(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype):
        return any(field.name in ("bytes", "path") for field in dtype)
    if pa.types.is_dictionary(dtype):
        return _holds_files(dtype.value_type)
    return dtype in _BYTES or pa.types.is_fixed_size_binary(dtype)
