"""Which sources a loader measures by itself, and the record of that in a state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from plait.core import RowWise, SourcePath, name_of
from plait.errors import ConfigError, PlaitError, StateError
from plait.ops.filter import Filter
from plait.ops.group_by_length import GroupByLength
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.repeat import Repeat
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.plan.form import Form
from plait.plan.needs import Needs
from plait.sources.index import RowIndex
from plait.sources.row_set import RowSet

if TYPE_CHECKING:
    from plait.prepare.measuring import Measure

# With this many documents in each lane, the lanes' tokens differ by about 1% even if they are dealt by rows.
_ROWS_A_LANE, _FEWEST_LANES = 10_000, 16
_BYTES_A_LANE = 256 * 10**6


class Measurement(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a source was measured when its run began. States hold it."""

    fingerprint: str
    before_chance: bool = False  # only as far as the first op that draws random numbers
    passed_over: str = ""  # the rows that were excluded then
    indexed_pack: bool = False  # its pack cuts the tokens by position, as after index()


@dataclass(frozen=True)
class Measured:
    record: Measurement
    needs: Needs
    index: RowIndex


class Measuring(NamedTuple):
    """Who measures."""

    rank: int
    world_size: int
    allowed: bool


def is_to_be_measured(needs: Needs, lanes: int | None) -> bool:
    """The limits on its size grow with the `lanes`. With None there are none."""
    read, spender = needs.read, needs.spender
    if lanes is None:
        return read.stop > read.start and bool(needs.filters or needs.unknown())
    is_small = 0 < read.stop - read.start < _ROWS_A_LANE * max(_FEWEST_LANES, lanes)
    if not is_small or (isinstance(spender, Pack) and spender.by_index):
        return False
    lacks_bulk = needs.deals_by_bulk and lanes > 1 and (bool(needs.filters) or read.extent.tokens is None)
    return lacks_bulk or _is_required(needs) or any(need.kind == "size" for need in needs.unknown())


def _is_required(needs: Needs) -> bool:
    """Whether rows would repeat early without it. Otherwise it only spares the ranks work."""
    has_filter = bool(needs.filters) or any(need.kind == "verdict" for need in needs.needs)
    has_lengths = [need for need in needs.needs if need.kind == "length" and need.after]
    return (has_filter and (needs.is_counted or bool(has_lengths))) or any(need.known is None for need in has_lengths)


def measure_anew(form: Form, path: SourcePath, needs: Needs, lanes: int | None, by: Measuring) -> Measured | None:
    """None if the source is left to stream. One with a weight of 0 is, wherever another would stop the run."""
    try:
        return _measured(form, path, needs, lanes, by)
    except PlaitError:
        if needs.is_drawn:
            raise
        return None


def _measured(form: Form, path: SourcePath, needs: Needs, lanes: int | None, by: Measuring) -> Measured | None:
    from plait.prepare.measuring import bytes_to_measure

    passed_over, most = needs.read.excluded, lanes and _BYTES_A_LANE * max(_FEWEST_LANES, lanes)
    if most and (size := bytes_to_measure(needs.pipeline(), _measures(needs))) > most:
        if not _is_required(needs):
            return None
        raise ConfigError(
            f"{name_of(path)!r} has so few rows that some would repeat early unless plait measures them first, but "
            f"that would read {size / 10**9:,.1f} GB. Call index() after its last filter and tokenize, best with a "
            "path that `plait index` has filled. Or, to start at once and accept the repeats, pass "
            "Loader(measure=False)."
        )
    if index := _index(needs, passed_over, by):
        record = Measurement(index.fingerprint, False, str(passed_over), _suits_indexed_pack(form, path, needs))
        return Measured(record, needs, index)
    steady = Needs(form, path, before_chance=True)
    is_shorter = (len(steady.needs), len(steady.filters)) != (len(needs.needs), len(needs.filters))
    if is_shorter and is_to_be_measured(steady, lanes) and (index := _index(steady, passed_over, by)):
        return Measured(Measurement(index.fingerprint, True, str(passed_over)), steady, index)
    return None


def measure_again(form: Form, path: SourcePath, record: Measurement, by: Measuring) -> Measured:
    """For a run that has begun."""
    if not by.allowed:
        raise StateError(
            f"This run's order rests on the measurements of {name_of(path)!r}, so it cannot go on with measure=False."
        )
    needs = Needs(form, path, record.before_chance)
    index = _index(needs, RowSet.parse(record.passed_over), by)
    if index is None or index.fingerprint != record.fingerprint:
        raise StateError(
            f"The operations of {name_of(path)!r} keep other rows, or give them other lengths, than when this run "
            "began, so it would repeat some rows and skip others. Restore the functions, and whatever they use."
        )
    return Measured(record, needs, index)


def _index(needs: Needs, passed_over: RowSet, by: Measuring) -> RowIndex | None:
    from plait.prepare.measuring import measure

    return measure(needs.pipeline(), _measures(needs), passed_over=passed_over, rank=by.rank, world_size=by.world_size)


def _measures(needs: Needs) -> list[Measure]:
    from plait.prepare.measuring import Measure

    return [Measure(name, need.after, need.kind, need.column) for name, need in needs.columns().items()]


def _suits_indexed_pack(form: Form, path: SourcePath, needs: Needs) -> bool:
    """An indexed pack is the quickest to seek in, but it is chosen only where it can follow every change to a run."""
    pack, chain, lineage = needs.spender, form.chains[path], form.lineage(path)
    if not isinstance(pack, Pack) or pack not in chain or needs.deals_by_bulk:
        return False
    before, after = chain[1 : chain.index(pack)], lineage[chain.index(pack) + 1 :]

    def keeps_time(op: object) -> bool:
        if isinstance(op, Mix):
            return op.options.by == "rows" and all(source.traits.endless for source in op.sources.values())
        return isinstance(op, RowWise | BufferedShuffle | GroupByLength)

    if (pack.method, pack.packer.overflow) != ("concat", "split") or not all(
        isinstance(op, RowWise | Filter | Repeat) for op in before
    ):
        return False
    if pack.traits.endless:
        return all(map(keeps_time, after)) and not (path and pack.traits.resized)
    return pack.traits.shuffled and all(isinstance(op, RowWise) for op in after)  # it can then have several lanes
