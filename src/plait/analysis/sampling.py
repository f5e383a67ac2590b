"""What a pass over a source gives on its way to the batch, worked out from a sample of its rows."""

from __future__ import annotations

from collections import Counter, deque
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from plait.analysis.probes import Excerpt, Failures, isolated, tapped
from plait.core import Context, Op, SourcePath
from plait.core.iterate import read_whole
from plait.ops.filter import Filter
from plait.ops.load_files import LoadFiles
from plait.ops.mix import Mix
from plait.ops.overflow import Overflow
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.order.grouping import groups
from plait.order.hashing import Ints, key_of, permutation
from plait.plan.plan import Plan
from plait.rows import Rows
from plait.runtime.runtime import Runtime
from plait.sources.memory import TableSource

_MOST_ROWS, _FEWEST_ROWS, _FEWEST_SPOTS, _MOST_BYTES = 8192, 64, 32, 16 * 2**20


class Sample(NamedTuple):
    # The rows, documents and tokens of a pass. The first reach the loader, the second the outermost mix, and so on.
    flows: list[dict[str, float]]
    row_bytes: float  # decoded
    lengths: Ints  # of the documents, just before they are packed or batched: in tokens, or else in characters


def sample_of(plan: Plan, path: SourcePath) -> Sample:
    head, *running = plan.form.lineage(path)
    pack = next((op for op in running if isinstance(op, Pack)), None)
    table, numbers = _drawn(head, 256 if any(isinstance(op, LoadFiles) for op in running) else _MOST_ROWS)
    seen, lengths, failures = list[tuple[Counter[str], Pack | None]](), [numbers[:0]], Failures()
    packed_by: Pack | None = None

    def watch(so_far: Op, following: Op | None) -> Op:
        nonlocal packed_by
        if isinstance(following, Pack) or (following is None and pack is None):
            so_far, packed_by = tapped(so_far, lambda _, rows: lengths.append(_lengths(rows))), pack
        if following is None or isinstance(following, Mix):
            seen.insert(0, (counts := Counter[str](), packed_by))
            so_far = tapped(so_far, lambda _, rows: counts.update(_counts(rows)))
        return so_far

    # A sample's last row is padded and not dropped, since it may be a large part of the sample.
    given = plan.given.lineage(path)[1:]
    ops = [replace(op, packer=replace(op.packer, pad_id=0)) if isinstance(op, Pack) else op for op in given]
    source = Excerpt(table, head.source, numbers) if isinstance(head, Read) else TableSource(table, "from_iterable")
    deque(read_whole(watch(isolated(source, path, ops, failures, watch=watch), None)), 0)

    by_rows = by_tokens = 1.0  # how many such samples make a pass
    if isinstance(head, Read):  # in a run, rows that work take the places of those that fail
        by_rows = by_tokens = (head.stop - head.start) * live_share(head) / max(1, len(table) - len(failures.causes))
        if head.extent.tokens is not None and not any(isinstance(op, Filter) for op in running):
            by_tokens = _by_known_tokens(head, pack, numbers, seen[0][0]["tokens"]) or by_rows
    flows = []
    for counts, packed in seen:
        flow = {unit: count * (by_tokens if unit == "tokens" else by_rows) for unit, count in counts.items()}
        flows.append(flow | _packed(packed, counts, by_tokens) if packed else flow)
    return Sample(flows, table.nbytes / max(1, len(table)), np.concatenate(lengths))


def live_share(read: Read) -> float:
    """The share of its rows that are not excluded."""
    return 1 - len(read.excluded) / max(1, int(read.source.block_rows.sum()) - len(read.passed_over))


def _drawn(head: Op, most_rows: int) -> tuple[pa.Table, Ints]:
    """Rows from evenly spaced spots, in a random order, and their numbers. Of an iterable, its first rows."""
    if not isinstance(head, Read):
        first = Rows.concat(list(read_whole(head, _MOST_ROWS)))
        return first.arrow(), first.origins.row
    extent, size, parts = head.extent, head.stop - head.start, [np.empty(0, np.int64)]
    count = int(np.clip(_MOST_BYTES // max(1, head.source.row_bytes), _FEWEST_ROWS, most_rows))
    spots = size if size <= count else min(count, max(_FEWEST_SPOTS, 2 * count * len(extent.blocks) // size))
    evenly = head.start + ((np.arange(spots) + 0.5) * size / spots).astype(np.int64)
    for block, where in groups(extent.kept_starts.searchsorted(evenly, "right") - 1) if size else ():
        rows = extent.rows(block, extent.index and extent.index.load(block))
        parts.append(_shuffled(rows)[: count * len(where) // spots])
    numbers = _shuffled(np.concatenate(parts))
    if not len(numbers := numbers[~head.excluded.holds(numbers)]):
        return head.source.schema.empty_table(), numbers
    with closing(Runtime()) as runtime:
        drawn = replace(head, by_file=False).fetcher(Context(runtime)).rows(0 * numbers, numbers)
        most = max(_FEWEST_ROWS, len(drawn) * _MOST_BYTES // max(1, drawn.nbytes))  # they may have been compressed
        return drawn.slice(0, most).arrow(keep_text=True), numbers[:most]


def _shuffled(numbers: Ints) -> Ints:
    return numbers[permutation(key_of("sample"), len(numbers))]


def _by_known_tokens(read: Read, pack: Pack | None, numbers: Ints, served: int) -> float | None:
    """A sample may miss giant documents. None if the ops make other lengths than the known ones."""
    extent, overflow, sampled = read.extent, pack.packer.counting if pack else Overflow(), 0
    for block, where in groups(extent.starts.searchsorted(numbers, "right") - 1) if len(numbers) else ():
        rows = extent.rows(block, extent.index and extent.index.load(block))
        sampled += int(overflow.kept(extent.lengths(block)[rows.searchsorted(numbers[where])]).sum())
    if not served or served != sampled:
        return None
    return int(read.without_excluded(overflow.totals(extent, read.data())[0], overflow).sum()) / served


def _packed(pack: Pack, counts: Counter[str], scale: float) -> dict[str, float]:
    """The rows of a pass. An index tells them, and their tokens."""
    length, totals = pack.packer.length, pack.by_index
    if totals is None:  # the last of the sample's rows is padded, where a run would fill it
        full = counts["tokens"] / length
        return {"rows": scale * (full if pack.method == "concat" else max(full, counts["rows"] - 0.5))}
    rows = (totals.rows or 0) / totals.times if totals.times else totals.tokens / length
    return {"rows": rows, "tokens": rows * length - totals.losses["padded_tokens"] / (totals.times or 1)}


def _counts(rows: Rows) -> dict[str, int]:
    origins = rows.origins
    counts = {"rows": len(rows), "documents": int((origins.start <= 0).sum())}
    if origins.bounds is not None:
        return counts | {"tokens": int((origins.stop - origins.start).sum())}
    return counts | {"tokens": int(_lengths(rows).sum())} if "input_ids" in rows.columns else counts


def _lengths(rows: Rows) -> Ints:
    if "input_ids" in rows.columns:
        return rows.columns["input_ids"].lengths().clip(0)
    texts = rows.columns["text"].to_list() if "text" in rows.columns else []
    return np.array([len(text) for text in texts if isinstance(text, str)], np.int64)
