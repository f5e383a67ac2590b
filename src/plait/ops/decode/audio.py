"""`decode_audio`."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, cast

import pyarrow as pa

from plait.core import Columns, Context, Op
from plait.errors import ConfigError, RowError, import_extra, is_number
from plait.media.cells import Undecodable
from plait.ops.decode.base import Decode
from plait.ops.replace import Attempt, without_failures
from plait.rows import Column, ObjectColumn, Rows
from plait.rows.arrays import SAMPLES, ArrayType
from plait.rows.files import ListedFile

_MOST_SECONDS = 1e9


@dataclass(frozen=True, eq=False)
class DecodeAudio(Decode):
    sample_rate: int | None
    max_seconds: float
    offset: str | None = None  # this and the next name columns of seconds
    duration: str | None = None
    drops_rates: bool = field(default=False, kw_only=True)  # a later op keeps the samples without their rates
    kind = "audio"

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("plait.media.audio", "audio")
        self._refuse_to_overwrite(self.upstream.traits.columns or {})
        self.need_columns(self._times.values())

    @property
    def _times(self) -> dict[str, str]:
        """The columns that say a segment, by their arguments."""
        given = {"offset": self.offset, "duration": self.duration}
        return {argument: name for argument, name in given.items() if name is not None}

    @cached_property
    def inputs(self) -> list[str]:
        return [*self.names, *self._times.values()]

    @property
    def header_inputs(self) -> list[str]:
        return self.inputs

    @property
    def reads_whole_files(self) -> bool:
        return not self._times

    def _refuse_to_overwrite(self, columns: Columns | dict[str, Column]) -> None:
        if name := min(self.added(False).keys() - {self.name} & columns.keys(), default=None):
            raise ConfigError(f"{self.explain()} would overwrite the column {name!r}. Rename it, or pass sample_rate.")

    def describe(self) -> str:
        times = "".join(f", {argument}={name}" for argument, name in self._times.items())
        return f"decode_audio({self.given}, sample_rate={self.sample_rate}{times})"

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
        from plait.media import audio, segments

        segment_of = self._segments(rows)

        def samples(file: Any, row: int, place: int) -> int:
            if (segment := segment_of(row, place)) == (0, None) and not isinstance(file, ListedFile):
                return audio.count_samples(file, self.sample_rate, self.max_seconds)
            return segments.count_samples(file, segment, self.sample_rate, self.max_seconds)

        found = self.each_file(context, rows, self.cells(rows), samples)
        return [each if isinstance(each, int) else len(each or ()) for each in found]

    def added(self, lists: bool) -> dict[str, pa.DataType | None]:
        samples = {self.name: pa.large_list(ArrayType(pa.float32())) if lists else SAMPLES}
        rates = {f"{self.name}_sample_rate": pa.list_(pa.int64()) if lists else pa.int64()}
        return samples if self.sample_rate else samples | rates

    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        from plait.media import audio, segments

        self._refuse_to_overwrite(rows.columns)
        segment_of = self._segments(rows)

        def decode(file: Any, row: int, place: int) -> Any:
            if (segment := segment_of(row, place)) == (0, None):
                return audio.decode(file, self.sample_rate, self.max_seconds)
            return segments.decode(file, segment, self.sample_rate, self.max_seconds)

        rows, pairs, failures = without_failures(rows, self.each_file(context, rows, cells, decode))
        added = {
            name: ObjectColumn.of(list(map(partial(_part, index), pairs)), dtype)
            for index, (name, dtype) in enumerate(self.added(lists).items())
        }
        return rows.with_columns(added), failures

    def _segments(self, rows: Rows) -> Callable[[int, int], Any]:
        """Gives a file's segment, by its row and its place in the row's list. A row may have a time for each file."""
        from plait.media.segments import Segment

        values = {name: self.column(rows, name).to_list() for name in self._times.values()}

        def seconds(name: str | None, row: int, place: int) -> float | None:
            value: Any = None if name is None else values[name][row]
            value = value.tolist() if hasattr(value, "tolist") else value
            value = value[place] if isinstance(value, list) and place < len(value) else value
            number = float(value) if isinstance(value, Decimal) else value
            if number is not None and not (is_number(number) and 0 <= number <= _MOST_SECONDS):
                raise Undecodable(f"{name!r} must be a number of seconds, 0 or more, not {value!r:.80}.")
            return number

        return lambda *at: Segment(seconds(self.offset, *at) or 0, seconds(self.duration, *at))


def _part(index: int, result: Any) -> Any:
    """The samples or the rate of a cell's file, or of each of its files."""
    return [pair[index] for pair in result] if type(result) is list else result and result[index]
