"""What becomes of a source's rows on their way to the batch, measured on a sample of them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from plait.analysis.lengths import tokens_in_a_pass
from plait.analysis.probes import Excerpt, Tap, isolated
from plait.analysis.sieve import Failures
from plait.core import Context, Op, SourcePath
from plait.core.iterate import read_whole
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints, key_of, permutation
from plait.rows import Rows
from plait.rows.buffers import to_numpy
from plait.sources.base import Source
from plait.sources.memory import TableSource

_SPOTS, _ROWS_A_SPOT = 32, 256
SAMPLE_ROWS = _SPOTS * _ROWS_A_SPOT
_MOST_DECODED, _MOST_SAMPLED = 256 * 2**20, 16 * 2**20  # bytes


@dataclass
class Flow:
    """Counts of the rows, documents and tokens that passed one point of the pipeline."""

    rows: float = 0  # a pack's last row counts as far as it is filled
    documents: int = 0
    tokens: float | None = None
    lengths: list[Ints] = field(default_factory=list)  # of each row: in tokens, or else in characters

    def see(self, _: Context, rows: Rows) -> None:
        ids, origins = rows.columns.get("input_ids"), rows.origins
        lengths = None if ids is None else ids.lengths()
        self.rows += len(rows)
        self.documents += int((origins.start <= 0).sum())
        if origins.bounds is not None:
            lengths = np.diff(offsets_of(origins.stop - origins.start)[origins.bounds])
        if lengths is not None:
            self.tokens = (self.tokens or 0) + int(lengths.clip(0).sum())
            self.lengths.append(lengths.clip(0))
        elif "text" in rows.columns:
            texts = rows.columns["text"].to_list()
            self.lengths.append(np.array([len(text) for text in texts if isinstance(text, str)], np.int64))


@dataclass(frozen=True)
class Sample:
    rows: int  # drawn from the source, and not replaced
    row_bytes: float  # decoded
    flows: list[Flow]  # by depth: flows[0] reaches the loader, flows[1] enters the outermost mix, and so on
    unpacked: Flow  # the documents, just before they are packed or batched

    def per_row(self, depth: int, unit: str) -> float:
        """The rows, documents or tokens that each row of the source gives at a depth."""
        return float(getattr(self.flows[depth], unit) or 0) / max(1, self.rows)


def sample_of(path: SourcePath, lineage: list[Op]) -> Sample:
    first, *ops = lineage
    drawn, table = _drawn(first)
    flows: list[tuple[Flow, int | None]] = []  # each with the length of its rows, if they are packed
    unpacked, failures = Flow(), Failures()
    length: int | None = None

    def watch(so_far: Op, following: Op | None) -> Op:
        nonlocal length
        if isinstance(following, Pack) or (following is None and length is None):
            so_far = Tap(so_far, unpacked.see)
            length = None if following is None else following.packer.length
        if following is None or isinstance(following, Mix):
            flows.insert(0, (Flow(), length))
            so_far = Tap(so_far, flows[0][0].see)
        return so_far

    # A sample's last row is padded and not dropped, since it may be a large part of the sample.
    ops = [replace(each, packer=replace(each.packer, pad_id=0)) if isinstance(each, Pack) else each for each in ops]
    for _ in read_whole(watch(isolated(drawn, path, ops, failures, watch=watch), None)):
        pass
    for flow, full in flows:
        if full and flow.lengths:
            flow.rows -= 1 - int(flow.lengths[-1][-1]) / full
    if (known := tokens_in_a_pass(lineage)) and (sampled := flows[0][0].tokens):  # a sample may miss giant documents
        assert isinstance(first, Read)
        left = 1 - len(first.excluded) / int(first.source.block_rows.sum())  # the share of rows that can be drawn
        scale = known / (first.traits.size or 1) / left * len(table) / sampled
        for flow, full in flows:
            flow.tokens, flow.rows = flow.tokens and flow.tokens * scale, flow.rows * (scale if full else 1)
    rows = len(table) - len(failures.causes)  # in a run, rows like these take the places of those that fail
    return Sample(rows, table.nbytes / max(1, len(table)), [flow for flow, _ in flows], unpacked)


def _drawn(first: Op) -> tuple[Source, pa.Table]:
    """Draws all of a small source. From a large one, draws rows at evenly spaced spots, within the byte limits."""
    if not isinstance(first, Read):
        table = Rows.concat(list(read_whole(first, SAMPLE_ROWS))).arrow()
        return TableSource(table, "from_iterable"), table
    source, index, starts = first.source, first.index, first.extent.kept_starts
    edges = first.start + np.arange(_SPOTS + 1) * (first.stop - first.start) // _SPOTS
    parts, numbers, decoded = [], [edges[:0]], dict[int, pa.RecordBatch]()
    for spot in permutation(key_of("spots"), _SPOTS).tolist():
        low, high = edges[spot : spot + 2].tolist()
        if high - low > _ROWS_A_SPOT:  # then only the blocks around the middle of this range are decoded
            around = starts.searchsorted((low + high + np.array([-1, 1]) * _ROWS_A_SPOT) // 2, "right")
            low, high = max(low, int(starts[around[0] - 1])), min(high, int(starts[around[1]]))
        rows = low + permutation(key_of("rows", spot), high - low)[:_ROWS_A_SPOT]
        blocks = starts.searchsorted(rows, "right") - 1
        for block in np.unique(blocks).tolist():
            if block not in decoded:
                if sum(each.nbytes for each in decoded.values()) > _MOST_DECODED:
                    break
                decoded[block] = source.decode(block)
            within = rows[blocks == block] - starts[block]
            within = to_numpy(index.load(block).column("row"))[within] if index else within
            within = within[~first.excluded.holds(first.extent.starts[block] + within)]
            numbers.append(first.extent.starts[block] + within)
            parts.append(decoded[block].take(within))
    table = pa.Table.from_batches(parts, parts[0].schema if parts else source.schema)
    most = max(64, len(table) * _MOST_SAMPLED // max(1, table.nbytes))
    chosen = permutation(key_of("order"), len(table))[:most]
    table = table.take(chosen)
    return Excerpt(table, source, np.concatenate(numbers)[chosen]), table
