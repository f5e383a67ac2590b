"""Finding a document that is too long for its pack before the first batch, wherever the lengths are known."""

from __future__ import annotations

from plait.errors import DataError, located
from plait.ops.filter import Filter
from plait.ops.overflow import Overflow
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.plan.form import Form
from plait.sources.index import LENGTH


def check_documents_fit(form: Form) -> None:
    """For overflow="raise". Where it cannot tell, the error comes when the document is read."""
    for path, read in form.reads.items():
        lineage = form.lineage(path)
        pack = next((op for op in lineage if isinstance(op, Pack)), None)
        if pack is None or pack.packer.overflow != "raise" or not form.is_drawn(path):
            continue
        is_filtered = any(isinstance(op, Filter) for op in lineage[: lineage.index(pack)])
        if not is_filtered and (pack.by_index or read.measures.get(pack.packer.measure or "") == LENGTH):
            _check(read, pack)


def _check(read: Read, pack: Pack) -> None:
    extent, length = read.extent, pack.packer.length
    fitting, too_long = Overflow("drop", length).totals(extent, read.data())
    assert extent.tokens is not None
    for at in (fitting < extent.tokens).nonzero()[0].tolist():
        block = extent.blocks[at]
        rows, lengths = extent.rows(block, extent.index and extent.index.load(block)), extent.lengths(block)
        if (found := (lengths > length) & ~read.excluded.holds(rows)).any():
            (place,) = read.source.places([int(rows[found][0])])
            others = f" `plait verify` lists all {too_long:,} that do not fit." if too_long > 1 else ""
            raise located(DataError, place, pack.packer.too_long(int(lengths[found][0])) + others)
