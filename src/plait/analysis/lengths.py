"""What an index, token files or a pack tell of a source's tokens, without a row being read.

Each function takes a source's lineage: all the steps that its rows go through.
"""

from __future__ import annotations

from plait.core import RowWise, Step
from plait.steps.group_by_length import GroupByLength
from plait.steps.index import Index
from plait.steps.mix import Mix
from plait.steps.pack import Pack
from plait.steps.read import Read
from plait.steps.repeat import Repeat
from plait.steps.select_columns import Select
from plait.steps.shuffle_buffer import BufferedShuffle


def pack_in(lineage: list[Step]) -> Pack | None:
    return next((step for step in lineage if isinstance(step, Pack)), None)


def after_index(lineage: list[Step]) -> list[Step]:
    """The steps that follow the index, or else the source."""
    return lineage[max((at for at, step in enumerate(lineage) if isinstance(step, Index)), default=0) + 1 :]


def row_length(lineage: list[Step]) -> int | None:
    """The tokens in each row that reaches the loader, padding included, if all have the same."""
    if pack := pack_in(lineage):
        return pack.packer.length
    last = [step for step in lineage if not isinstance(step, Mix | Repeat)][-1]  # a mix's types are those of all
    return getattr((last.traits.columns or {}).get("input_ids"), "list_size", None)


def tokens_in_a_pass(lineage: list[Step]) -> int | None:
    """Those that reach the loader, but for the remainder of a pack."""
    read = lineage[0]
    if not isinstance(read, Read) or read.extent.tokens is None:
        return None
    tokens = read.tokens(served=True)
    for step in after_index(lineage):
        if isinstance(step, Pack) and step.totals:
            tokens = step.totals.tokens
        elif not (
            isinstance(step, Mix | Repeat | Select | BufferedShuffle | GroupByLength)
            or (isinstance(step, Pack) and step.packer.overflow == "split" and step.packer.tokens == "input_ids")
            or (isinstance(step, RowWise) and pack_in(step.chain()))
        ):
            return None
    return tokens
