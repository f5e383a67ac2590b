"""The Loader: hands over this rank's part of each global batch, and knows what it has handed over."""

from __future__ import annotations

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NoReturn

import msgspec

from plait.core.schedule import Schedule
from plait.dataset import Dataset
from plait.errors import ConfigError, PlaitError, flag, one_of, warn, whole_number
from plait.io.cancel import Cancelled
from plait.loader.advice import advise_balance, advise_lanes, advise_shuffles
from plait.loader.batches import FORMATS, Formatter
from plait.loader.cadence import Cadence
from plait.loader.changes import Moment, with_skip, with_weights
from plait.loader.chunks import EpochEnd
from plait.loader.epoch import Epoch
from plait.loader.feed import Feed, PaddingCollate
from plait.loader.history import History
from plait.loader.hosts import NOT_A_DATASET, check_host
from plait.loader.limits import check_epoch, check_lanes_have_rows, check_reach
from plait.loader.position import Position, next_epoch
from plait.loader.ranks import Rank, find_rank
from plait.loader.request import Request, batches_asked
from plait.loader.resume import resumed
from plait.loader.stages import Stages
from plait.loader.state import StateWriter, read_state
from plait.loader.stats import Served, report
from plait.ops.batches.rules import Budget
from plait.order.mixer import NEVER
from plait.runtime.runtime import Runtime

_END = object()  # in place of a batch


class Loader:
    """Batches of a dataset: the same global batch at each step, on any number of ranks and after any restart.

    Iterating gives this rank's part of each batch, as a dict of columns. After a `break` it carries on, and after the
    end it starts the next epoch. `len` is the exact number of batches in this epoch, or a TypeError. A loader batches,
    splits and prefetches by itself, so do not wrap it in a DataLoader.

    Args:
        dataset: The rows.
        global_batch_size: The rows of one step over all ranks, at most 2**24. It may also be a Schedule of them, a
            Budget, or after `mix(per="batch")` a dict of them by source.
        seed: Keys every shuffle and draw.
        rank: This process's data-parallel rank. By default it comes from a running torch.distributed or JAX, or else
            from the variable RANK, or else is 0.
        world_size: The number of such ranks, at most 2**20; by default found likewise, or from WORLD_SIZE. Under `srun`
            or `mpirun` with none of these, pass 1 if each task is a run of its own. The logger "plait" says at level
            INFO where the two came from.
        lanes: The independent streams that ranks share out: best the most ranks you expect, and at most 65,536. It must
            divide the batch size, and is part of the order. By default it is the state's, or for shuffled data that can
            be divided the batch size's largest divisor up to 16, or else 1.
        steps: Ends the run at this step for good. By default it ends with the data.
        last: What becomes of a short batch at the end of finite data. "keep" splits it evenly, so a rank's part may be
            empty. "drop" leaves it out. "pad" fills it with copies of its first row, and gives every batch a boolean
            column `_valid`. One rank keeps it by default; several must choose, if one is possible.
        uneven: Allows a world size that does not divide the batch size. Parts then differ by a row.
        format: "numpy" gives an array for numbers and packed rows, a list of arrays for other lists of numbers, and a
            list for all else, as for numbers with a missing value. "torch" gives tensors in place of arrays; packed
            integers, and lists of integers whose name ends in `ids`, `labels` or `tokens`, are int64. "python" gives
            lists, and "arrow" a table.
        collate: Gets each batch last, off the training thread, and may return anything. See Pad and Flatten.
        prefetch: The groups of batches kept ready, each about 4 MB or one batch; at most 1,024. With 0, all but
            decoding is done on the caller's thread.
        memory: The bytes of decoded blocks to hold before spilling to the cache. By default it is a quarter of this
            rank's share of the job's memory.
        balance: A column of numbers, or of lists for their lengths. Each global batch is arranged so that all ranks'
            parts cost alike.
        distinct: Columns, within and across which no value comes in two rows of a global batch. True means all columns
            of text but a mix's label. A row that would clash waits for a later batch.
        measure: Whether small sources may be gone over once before the first batch, so that no row repeats early. With
            False the loader starts at once, and they stream.

    Example:
        >>> data = plait.from_rows({"n": range(8)})
        >>> [batch["n"].tolist() for batch in plait.Loader(data, 4, rank=1, world_size=2)]
        [[2, 3], [6, 7]]
    """

    def __init__(
        self,
        dataset: Dataset,
        global_batch_size: int | Schedule | Budget | Mapping[str, int],
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        steps: int | None = None,
        last: str | None = None,
        uneven: bool = False,
        format: str = "numpy",
        collate: Callable[[Any], Any] | None = None,
        prefetch: int = 2,
        memory: int | None = None,
        balance: str | None = None,
        distinct: Sequence[str] | bool = (),
        measure: bool = True,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"Loader takes a plait dataset, not {type(dataset).__name__}. See plait.from_rows.")
        if collate is not None and not callable(collate):
            raise ConfigError(f"collate must be a function, not {collate!r}.")
        if isinstance(collate, type) and issubclass(collate, PaddingCollate):
            raise ConfigError(
                "collate needs an object, and not the class: collate=plait.Pad(pad_id) or plait.Flatten()."
            )
        traits, inner = dataset._op.traits, getattr(collate, "__wrapped__", collate)
        if isinstance(inner, PaddingCollate):
            inner._check(traits)
        self._request = request = Request(
            dataset._op,
            *batches_asked(dataset._op, global_batch_size, distinct, balance),
            whole_number("seed", seed, 0),
            lanes,
            Rank(*find_rank(rank, world_size), flag("uneven", uneven)),
            None if last is None else one_of("last", last, ("keep", "drop", "pad")),
            None if steps is None else whole_number("steps", steps, 0),
            flag("measure", measure),
        )
        self._memory = None if memory is None else whole_number("memory", memory, 0)
        for size in request.rows:
            request.rank.check(size)
        self._rank_given, self._stop = world_size is not None, request.stop
        format = one_of("format", format, FORMATS)
        self._formatter = Formatter(format, traits, last == "pad", isinstance(inner, PaddingCollate))
        self._collate, self._prefetch = collate, whole_number("prefetch", prefetch, 0)
        self._waited, self._finished = 0.0, False
        self._feed: Feed | None = None
        self._finalizer: Callable[[], object] = lambda: None
        self._cadence = Cadence()

        decided, runtime = request.decide(), self._new_runtime()
        plan, lanes = request.plan(decided, False), decided.lanes
        self._draft = self._decided = history = request.history(plan, lanes, runtime)
        check_reach(history, plan.form, history.batch_sizes[-1][0])
        epoch = Epoch(Stages(plan), request.rank, request.last, runtime, history)
        check_epoch(epoch, self._stop)
        self._position = Position(epoch, 0, epoch.first_cursors(), Served(Counter()), {})
        if not plan.rules:  # or every rank plans all lanes, however many
            advise_lanes(plan, math.gcd(*request.batch_sizes), lanes, request.rank.world_size)
        elif plan.rules.balance and not plan.rules.budget:
            advise_balance(plan.parts, request.rank.world_size)
        advise_shuffles(epoch)

    @property
    def step(self) -> int:
        """The batches handed over so far, in all epochs: the number of the next one.

        Example:
            >>> plait.Loader(plait.from_rows({"n": range(8)}), 2).step
            0
        """
        return self._position.step

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0.

        Example:
            >>> plait.Loader(plait.from_rows({"n": range(8)}), 2).epoch
            0
        """
        return self._position.epoch.number

    def set_epoch(self, e: int) -> None:
        """Restarts the data in an epoch's order, and leaves `step` alone. Epochs also advance without it.

        Args:
            e: The epoch. If it is the current one, nothing changes.

        Example:
            >>> loader = plait.Loader(plait.from_rows({"n": range(8)}).shuffle(), 2)
            >>> loader.set_epoch(3)
            >>> loader.epoch, loader.step
            (3, 0)
        """
        if whole_number("epoch", e, 0) != self.epoch:
            self._move(self._position.in_epoch(int(e)))

    def seek(self, step: int) -> None:
        """Makes the next batch that of a step. It reads no rows of measured sources; of others, those up to there.

        Args:
            step: Counts from 0 through all epochs, up to the loader's `steps`. It may lie behind.

        Example:
            >>> loader = plait.Loader(plait.from_rows({"n": range(8)}), 2)
            >>> loader.seek(3)
            >>> next(iter(loader))
            {'n': array([6, 7])}
        """
        if whole_number("step", step, 0) > (step if self._stop is None else self._stop):
            raise ConfigError(f"Cannot seek to step {step}: this run ends at steps={self._stop}.")
        epoch = self._begun().epoch
        check_reach(epoch.history, epoch.form, int(step))
        self._move(self._bound_again())  # a binding remembers which keys a user's function gave
        try:
            self._move(self._position.seek(int(step)))
        except BaseException:
            self.close()
            raise

    def set_weights(self, weights: Mapping[str, float] | Schedule) -> None:
        """Gives the outermost mix new weights, from the next batch on. Every rank must call it alike, at the same step.

        Where a `shuffle_buffer` follows the mix, they begin with its next run of rows.

        Args:
            weights: `{source: weight}` or a Schedule of them. It replaces whatever was planned for later steps.

        Example:
            >>> rows = plait.from_rows({"n": [1]}).repeat()
            >>> loader = plait.Loader(plait.mix({"a": rows, "b": rows}, label="source"), 2)
            >>> loader.set_weights({"a": 0, "b": 1})
            >>> next(iter(loader))["source"]
            ['b', 'b']
        """
        here = self._begun()
        epoch = here.epoch
        moment = Moment(here.tick, epoch.start, epoch.number)
        history = with_weights(epoch.stages.plan, epoch.history, weights, moment)
        epoch.runtime.blocks.linger()
        most_steps = self._feed.sizer.most if self._feed else 1
        self._go_on_with(history)
        self._cadence.called(here.tick, self._waited, most_steps)

    def skip(self, n: int) -> None:
        """Passes over the data of the next batches. Every rank must call it alike, at the same step.

        An indexed pipeline jumps, and a streaming one goes through them when the next batch is asked for.

        Args:
            n: How many batches. `step`, `steps` and schedules do not count them. They may reach into the next epoch.

        Example:
            >>> loader = plait.Loader(plait.from_rows({"n": range(8)}), 2)
            >>> loader.skip(2)
            >>> next(iter(loader)), loader.step
            ({'n': array([4, 5])}, 1)
        """
        if whole_number("n", n, 0):
            here = self._begun()
            history = with_skip(here.epoch.history, int(n), here.tick)
            check_reach(history, here.epoch.form, here.step)
            self._go_on_with(history)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON that says what has been handed over. Cheap enough for every step, and safe from any thread.

        Example:
            >>> import json
            >>> text = json.dumps(plait.Loader(plait.from_rows({"n": range(8)}), 2).state_dict())
        """
        here = self._position
        history = here.epoch.history
        # Until the run has served or changed anything, a rank that has measured and one that has not say the same.
        if here.tick == 0 and self._draft.is_draft:
            fresh = msgspec.structs.replace(history, jumps=[])
            if history.is_draft or fresh == self._decided:
                draft = msgspec.structs.replace(self._draft, jumps=history.jumps)
                return StateWriter(draft).write(0, here.epoch.number, 0, 0, [])
        return here.state()

    def load_state_dict(self, state: Any) -> None:
        """Goes on from a saved state. One that is damaged or of another order is a StateError, and changes nothing.

        Args:
            state: Any one rank's `state_dict()`, from a run on any number of ranks, or a list of several ranks'.

        Example:
            >>> data = plait.from_rows({"n": range(8)})
            >>> first, second = plait.Loader(data, 2), plait.Loader(data, 2)
            >>> batch = next(iter(first))
            >>> second.load_state_dict(first.state_dict())
            >>> next(iter(second))
            {'n': array([2, 3])}
        """
        saved = read_state(state)
        self._stop_feed()
        self._move(resumed(self._position, saved, self._request, self._runtime()))
        if (history := self._position.epoch.history).is_draft:
            self._draft = history
        if saved.history.one_stream:
            advise_lanes(self._position.epoch.stages.plan, 1, 1, 1)

    def stats(self) -> dict[str, Any]:
        """A dict of what this rank has handed over, dropped and waited since the loader was made.

        What a streaming filter or pack drops or pads is counted by lane, so ranks that share a lane each report it.
        What a cache, a measured filter or an indexed pack drops or pads is the whole job's, for one epoch or pass.

        Returns:
            step, epoch, rows, tokens: Where the run stands, and what was served, without padding.
            sources: For each name, or "data" for a lone source: `rows`, `documents`, `tokens`, `asked_share` (now),
                `served_share` (in what the weights count), `token_share`, `passes` (the whole job's since its first
                step, estimated in a streaming pipeline) and `fastest_lane_passes` (of this rank's furthest lane).
            dropped: `bad_records` (in the files), `filtered_rows`, `documents`, `tokens`, and the whole job's
                `last_batch_rows`.
            padded: `tokens` and `rows`.
            costs: With a Budget or `balance`, the global batches' `budget_used`, `padding`, and `heaviest_rank` against
                the mean.
            replaced_rows: Those served in place of rows that failed.
            unlabeled_chats: Those that `max_length` left with no label.
            skipped_batches: The whole run's, up to this step.
            wait_seconds: The time spent waiting for batches.

        Example:
            >>> loader = plait.Loader(plait.from_rows({"n": range(5)}), 2, last="drop")
            >>> batches = list(loader)
            >>> loader.stats()["rows"], loader.stats()["dropped"]["last_batch_rows"]
            (4, 1)
        """
        here = self._position
        tick = here.epoch.history.after_skip(here.tick)
        counts = report(here.epoch, tick, here.served.total(), here.passes(), here.fastest_passes())
        skipped = {"skipped_batches": tick - here.step}
        return {"step": here.step, "epoch": here.epoch.number, **counts, **skipped, "wait_seconds": self._waited}

    def trace(self) -> list[dict[str, Any]]:
        """A dict for each piece of a document in the batch last handed over. It sees through a cache.

        Each has its `slot` in the global batch, its `source`, `file`, `row` (from 0) and `line` (from 1), and the
        `start` and `stop` of its tokens in the document.

        Example:
            >>> loader = plait.Loader(plait.from_rows({"input_ids": [[1, 2, 3], [4, 5]]}).pack(4), 1)
            >>> batch = next(iter(loader))
            >>> [(piece["row"], piece["start"], piece["stop"]) for piece in loader.trace()]
            [(0, 0, 3), (1, 0, 1)]
        """
        return self._position.served.trace()

    def close(self) -> None:
        """Ends threads and worker processes, as leaving `with` or dropping the loader does. Iterating starts them anew.

        Example:
            >>> plait.Loader(plait.from_rows({"n": range(8)}), 2).close()
        """
        self._stop_feed()
        self._position.epoch.runtime.close()

    def __iter__(self) -> Iterator[Any]:
        check_host(self._position.epoch.rank, self._rank_given)
        if self._finished and self._stop is not None and self.step >= self._stop:
            warn(f"This run has reached steps={self._stop}. To go over it again, seek(0).", stacklevel=2)
        return _Batches(self)

    def __len__(self) -> int:
        """The batches in this epoch, from its start."""
        return len(next(self._epoch_steps()))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ConfigError(
            "A Loader cannot be copied or pickled, since it has threads and a place in its run. Make another, and give "
            "it this one's state_dict()."
        )

    def __getitems__(self, indices: object) -> Any:
        """How a torch DataLoader asks for rows."""
        raise ConfigError(NOT_A_DATASET)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next(self) -> Any:
        """Moves on by one batch and gives it, or `_END`."""
        here, feed = self._position, self._feed
        if feed is None or here.tick == feed.stop or here.epoch.runtime.closed:  # as it is in a forked child
            self._request.check_ranks((here := self._begun()).epoch.history)
            self._move(here := self._bound_again() if here.epoch.runtime.closed else here)
            self._finished = self._stop is not None and here.step >= self._stop
            if self._finished:
                return _END
            start, ended = here.onward()
            if ended:
                self._move(start)
                return _END
            until, first = self._until(start), self._cadence.first_steps(start.tick)
            feed = self._feed = Feed(start, until, self._formatter, self._collate, self._prefetch, first)
        began = time.perf_counter()
        item = next(feed.items)
        self._waited += time.perf_counter() - began
        if isinstance(item, EpochEnd):
            self._move(feed.latest.in_next_epoch(item))
            return _END
        feed.handed += 1
        batch, self._position = item
        return batch

    def _begun(self) -> Position:
        """The position, once the defaults are decided. Until it is needed, a state may still come with its own."""
        here = self._position
        if here.epoch.history.is_draft:
            runtime = self._runtime()
            plan, self._decided = self._request.begin(here.epoch.history, runtime)
            history = msgspec.structs.replace(self._decided, jumps=here.epoch.history.jumps)
            epoch = replace(here.epoch, stages=Stages(plan), runtime=runtime, history=history)
            check_epoch(epoch, self._stop)
            self._move(here._replace(epoch=epoch, cursors=epoch.first_cursors()))
        return self._position

    def _epoch_steps(self) -> Iterator[range]:
        """The steps of this epoch and of each later one, up to `steps=`. A TypeError says that they are not known."""
        is_endless = self._position.epoch.pipeline.traits.endless
        here = self._position if is_endless else self._begun()
        while True:
            epoch, step_at = here.epoch, here.epoch.history.step_at
            if (end := None if is_endless else here.end()) is None and not is_endless:
                raise TypeError(
                    "This loader's length is not known until its data is read. index() or cache() the dataset."
                )
            end = min(epoch.jump[0], end or NEVER) if epoch.jump else end
            stops = [each for each in (None if end is None else step_at(end), self._stop) if each is not None]
            if not stops:
                raise TypeError("This loader is endless. Pass steps= to give it a length.")
            yield range(step_at(epoch.start), min(stops))
            if end is None or end == epoch.start or min(stops) == self._stop:
                return
            with closing(Runtime()) as runtime:  # another, so that the loader's keeps what it remembers
                epoch = next_epoch(replace(epoch, runtime=runtime), end)
                here = here._replace(epoch=epoch, tick=end, cursors=epoch.first_cursors())

    def _until(self, start: Position) -> int | None:
        """The tick at which one feed stops, if the epoch's data goes that far."""
        epoch, history = start.epoch, start.epoch.history
        stops = [epoch.jump and epoch.jump[0], epoch.next_stage, history.next_skip(start.tick), self._cadence.expected]
        stops += [self._stop and history.tick_at(self._stop)]
        return min((tick for tick in stops if tick is not None and tick > start.tick), default=None)

    def _go_on_with(self, history: History) -> None:
        here = self._position
        if history != here.epoch.history:
            check_epoch(epoch := replace(here.epoch, runtime=self._runtime(), history=history), self._stop)
            check_lanes_have_rows(epoch)
            _ = epoch.writer  # made now, so that `state_dict` stays quick however long the history grows
            self._move(here._replace(epoch=epoch))

    def _move(self, position: Position) -> None:
        self._stop_feed()
        self._position = position

    def _stop_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    def _bound_again(self) -> Position:
        return self._position._replace(epoch=replace(self._position.epoch, runtime=self._runtime()))

    def _runtime(self) -> Runtime:
        """The present one, or a new one if that has been closed."""
        epoch = self._position.epoch
        return self._new_runtime() if epoch.runtime.closed else epoch.runtime

    def _new_runtime(self) -> Runtime:
        runtime = Runtime(self._memory, self._request.rank.world_size)
        self._finalizer()
        self._finalizer = weakref.finalize(self, runtime.close)
        return runtime


class _Batches:
    """Unlike a generator, it goes on after an error, from the last batch that it handed over."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if (loader := self._loader) is not None:
            # Kept on `self`, so that nothing is freed between the last moment at which Ctrl-C is caught and the return.
            self._before = loader._position
            try:
                if (batch := loader._next()) is not _END:
                    return batch
                self._loader = None
            except BaseException as error:
                # Ctrl-C can come at any line, even after the position has moved, and can leave a lock held.
                self._loader, loader._position = loader, self._before
                loader.close()
                if isinstance(error, Cancelled):
                    raise PlaitError("This loader was closed or moved by another thread while it was read.") from None
                if isinstance(error, MemoryError):
                    raise PlaitError("Out of memory. Lower the batch size, the rows' length or a buffer.") from error
                raise
        raise StopIteration
