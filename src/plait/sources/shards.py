"""A source of tar shards. Its rows say where their members lie, and a rank reads only those of the rows it serves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from plait.errors import DataError
from plait.formats import tar
from plait.formats.options import option_hint
from plait.formats.ranges import read_each
from plait.formats.registry import BUILT_IN
from plait.io.file import FileChanged
from plait.order.grouping import offsets_of
from plait.rows import Column, ObjectColumn, SpanColumn, column_of
from plait.sources.base import Fetcher, Place
from plait.sources.files import FileSource

_RECORD = msgspec.msgpack.Decoder(tuple[int, tar.Sample])  # the shard's number, and the sample


class SamplePlace(Place):
    key = ""

    def __str__(self) -> str:
        return f"{super().__str__()} (key {self.key!r})"


class ShardSource(FileSource):
    by_reference = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._late_format = BUILT_IN["tar"]
        if isinstance(self._scans, list):  # a large saved catalog was checked when it was made
            self._refuse_parted_samples()

    def _refuse_parted_samples(self) -> None:
        """Shards may use the same keys, but then for samples that have a field in common."""
        seen: dict[str, tuple[int, list[str]]] = {}
        for index, scan in enumerate(self._scans):
            for key, fields in scan.layout.details.get("probes", ()):
                other, known = seen.setdefault(key, (index, fields))
                if other != index and set(known).isdisjoint(fields):
                    raise DataError(
                        f"The sample {key!r} has its {known[0]!r} in {self._files[other].name} and its {fields[0]!r} "
                        f"in {self._files[index].name}. Write each sample into one shard. If these are two samples, "
                        f"pass {option_hint(adjacent=True)}."
                    )

    def advice_on_state(self) -> str:
        if not any(scan.layout.details.get("regrouped") for scan in self._scans):
            return ""
        return (
            " Up to 0.2, plait left out links, and made several rows of a sample whose members lie apart. To go on "
            f"with those rows, pass {option_hint(adjacent=True)}."
        )

    def streamed(self, window_rows: int, lanes: int) -> FileSource:
        """A compressed shard cannot be read member by member, so its blocks hold their samples."""
        return FileSource.streamed(self.eager(), window_rows, lanes) if self.cached_bytes else self

    def decoder(self, threads: int) -> Fetcher | None:
        return Fetcher(self._fetch, self.row_bytes, threads) if self._late_format else None

    def prepare_load(self, block: int) -> bool:
        if self._late_format is None:
            return super().prepare_load(block)
        return not self._catalog.remote  # the records come from the catalog

    def load(self, block: int) -> pa.RecordBatch:
        if self._late_format is None:
            return self.decode(block)
        shard, samples = self._samples(block)
        records = [msgspec.msgpack.encode((shard, sample)) for sample in samples]
        return pa.record_batch({"record": pa.array(records, pa.binary())})

    def _samples(self, block: int) -> tuple[int, list[tar.Sample]]:
        shard, unit, _, _ = self._locate(block)
        return shard, tar.samples_in(self._scans[shard].layout, unit)

    def _fetch(self, records: Column, schema: pa.Schema, threads: int) -> list[Column]:
        def read_one(wanted: tar.Range) -> Any:
            return self._read(wanted.shard, lambda: tar.read_range(self._unpacked[wanted.shard], wanted))

        def read_all(ranges: list[tar.Range]) -> list[list[bytes]]:
            shards = sorted({each.shard for each in ranges})
            # Checked first, or every thread that comes to a new shard would check it again.
            read_each(self._check, [each for each in shards if each in self._unchecked], self.remote, threads)
            return read_each(read_one, ranges, self.remote, threads)

        assert isinstance(records, SpanColumn)
        samples = list(map(_RECORD.decode, records.views())) if len(records) else []
        columns = tar.values_of(samples, schema, read_all, self._files, self._options.max_line_bytes)
        by_name = dict(zip(schema.names, columns, strict=True))
        for row, (shard, _) in enumerate(samples):
            for name, value in self._constants.of(shard, by_name).items():
                by_name[name][row] = value
        return [
            ObjectColumn.of(values, dtype) if dtype == pa.binary() else column_of(tar.array_of(values, dtype))
            for values, dtype in zip(columns, schema.types, strict=True)
        ]

    def _check(self, index: int) -> None:
        """A remote shard is held to a saved catalog by samples, since scanning it again would fetch all of it."""
        file, scan = self._files[index], self._scans[index]
        if not file.remote or scan.transforms or scan.stamp == file.stamp:
            return super()._check(index)
        if tar.digest_of(file, scan.layout.details) != scan.layout.digest:
            raise FileChanged(file.name)
        self._unchecked.discard(index)

    def places(self, rows: Sequence[int]) -> list[Place]:
        starts, samples = offsets_of(self.block_rows), lru_cache(1)(self._samples)
        places = [SamplePlace(*place) for place in super().places(rows)]
        for place, row, block in zip(places, rows, np.searchsorted(starts, rows, "right") - 1, strict=True):
            place.key = samples(block)[1][row - starts[block]].key
        return list(places)
