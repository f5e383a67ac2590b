"""What decoding pictures and recordings have in common: cells, their errors, and threads."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import pyarrow as pa

from plait.core import Columns, Context, Op
from plait.errors import ConfigError, RowError
from plait.io.remote import REQUESTS, is_url
from plait.media.cells import Undecodable, only_names_a_file
from plait.ops.join import joins_behind
from plait.ops.load_files import LoadFiles
from plait.ops.read import Read, reads_in
from plait.ops.replace import Attempt, Failed, Fallible
from plait.rows import Rows
from plait.rows.buffers import is_list
from plait.rows.files import FileColumn, file_columns, files_in
from plait.sources.base import Source
from plait.sources.kinds import KINDS

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())
_FROM_AFAR = (
    "it only names a file, and remote data may not name a file on this machine. Call load_files on the column first, "
    "with the root= that such files lie in."
)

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
                    f"{dtype}. If those are paths, call load_files({name!r}) first."
                )

    @cached_property
    def names(self) -> list[str]:
        """The columns that it takes the place of."""
        return [self.given] if self.given in (self.upstream.traits.columns or ()) else self.given.split(";")

    @property
    def name(self) -> str:
        """The column that it gives."""
        return self.names[0]

    @cached_property
    def inputs(self) -> list[str]:
        """All the columns that it looks at."""
        return self.names

    @property
    def header_inputs(self) -> list[str]:
        """Those that `by_header` looks at."""
        return self.names

    @property
    def reads_whole_files(self) -> bool:
        return True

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

    @cached_property
    def _may_lack_files(self) -> bool:
        """Whether None stands for a row without files, as in a manifest. Elsewhere it is a sample that has lost one."""
        ops = (getattr(op, "read", op) for _, chain in self.upstream.walk() for op in chain)
        return self._lists or any(
            isinstance(op, LoadFiles) or (isinstance(op, Read) and op.source.listed) for op in ops
        )

    @cached_property
    def _joined(self) -> list[Source]:
        """The sources from which a join may bring its cells."""
        sides = [join.side for name in self.names for join, _ in joins_behind(self.upstream, name)]
        return [read.source for side in sides for op in (side, *side.all_sides()) for read in reads_in(op).values()]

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
        return replace(self, upstream=self.upstream.project(names | {*self.inputs}), unread=unread)

    def thread_count(self, context: Context) -> int:
        return context.runtime.cores

    def attempt(self, context: Context) -> Attempt:
        def attempt(rows: Rows) -> tuple[Rows, dict[int, str]]:
            rows = self._fetched(rows.decoded()) if self.reads_whole_files else rows.decoded()
            with context.locate_errors(rows):
                cells = self.cells(rows)
                if self.names != [self.name]:
                    rows = Rows({self._renamed(name): column for name, column in rows.columns.items()}, rows.origins)
                return self.decode(context, rows, cells, self._lists or list in map(type, cells))

        return attempt

    def _fetched(self, rows: Rows) -> Rows:
        """Remote files are fetched first, on more threads than could decode. A missing one fails as it is decoded."""
        for name, column in file_columns(rows.columns).items():
            if name in self.inputs and (files := [file for file in column.files() if file.remote]):
                rows = rows.with_columns({name: column.loaded(files)[0]})
        return rows

    def cells(self, rows: Rows) -> list[Any]:
        columns = (self.column(rows, name) for name in self._among(rows.columns))
        cells, *others = (list(each.cells) if isinstance(each, FileColumn) else each.to_list() for each in columns)
        for other in others:
            cells = [second if first is None else first for first, second in zip(cells, other, strict=True)]
        return cells

    def each_file(self, context: Context, rows: Rows, cells: list[Any], decode: DecodeFile) -> list[Any]:
        """The cells, with `decode`'s result for each file."""

        def decode_file(file: Any, row: int, place: int) -> Any:
            if only_names_a_file(file):
                numbers = rows.origins.slice(row, row + 1).source.tolist()  # several, if the row is packed
                if any(map(_has_remote_rows, [*self._joined, *(context.sources[each][1] for each in numbers)])):
                    raise Undecodable(f"{file['path']!r}: {_FROM_AFAR}")
            return decode(file, row, place)

        def decode_cell(row: int) -> Any:
            cell, what = cells[row], repr(self.given)
            try:
                if type(cell) is not list:
                    return None if cell is None and self._may_lack_files else decode_file(cell, row, 0)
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

        waits = any(file.remote for cell in cells for file in files_in(cell))  # for a header or a segment
        return context.runtime.threads(REQUESTS if waits else context.runtime.cores).map(decode_cell, len(cells))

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
