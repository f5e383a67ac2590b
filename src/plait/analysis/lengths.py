"""What an index, token files or a pack tell of a source's tokens, without a row being read.

Each function takes a source's lineage: all the steps that its rows go through.
"""

from __future__ import annotations

from plait.core import Op, RowWise
from plait.ops.group_by_length import GroupByLength
from plait.ops.index import Index
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.ops.select_columns import Select
from plait.ops.shuffle_buffer import BufferedShuffle


def pack_in(lineage: list[Op]) -> Pack | None:
    return next((op for op in lineage if isinstance(op, Pack)), None)


def after_index(lineage: list[Op]) -> list[Op]:
    """The steps that follow the index, or else the source."""
    return lineage[max((at for at, op in enumerate(lineage) if isinstance(op, Index)), default=0) + 1 :]


def row_length(lineage: list[Op]) -> int | None:
    """The tokens in each row that reaches the loader, padding included, if all have the same."""
    if pack := pack_in(lineage):
        return pack.packer.length
    last = [op for op in lineage if not isinstance(op, Mix | Repeat)][-1]  # a mix's types are those of all
    return getattr((last.traits.columns or {}).get("input_ids"), "list_size", None)


def tokens_in_a_pass(lineage: list[Op]) -> int | None:
    """Those that reach the loader, but for the remainder of a pack."""
    read = lineage[0]
    if not isinstance(read, Read) or read.extent.tokens is None:
        return None
    tokens = read.tokens(served=True)
    for op in after_index(lineage):
        if isinstance(op, Pack) and op.totals:
            tokens = op.totals.tokens
        elif not (
            isinstance(op, Mix | Repeat | Select | BufferedShuffle | GroupByLength)
            or (isinstance(op, Pack) and op.packer.overflow == "split" and op.packer.tokens == "input_ids")
            or (isinstance(op, RowWise) and pack_in(op.chain()))
        ):
            return None
    return tokens
