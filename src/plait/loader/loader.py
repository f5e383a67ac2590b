"""The Loader: hands over this rank's part of each global batch, and knows what it has handed over."""

from __future__ import annotations

import math
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec

from plait.core import SourcePath
from plait.core.schedule import Schedule, scheduled_numbers
from plait.dataset import Dataset
from plait.errors import ConfigError, EarlyRepeatWarning, PlaitError, StateError, flag, one_of, whole_number
from plait.io.cancel import Cancelled
from plait.loader.advice import advise_shuffles
from plait.loader.batches import FORMATS, Formatter
from plait.loader.cadence import Cadence
from plait.loader.changes import Moment, new_history, resumed_history, with_skip, with_weights
from plait.loader.chunks import EpochEnd
from plait.loader.drift import EarlyRepeat
from plait.loader.epoch import Epoch
from plait.loader.feed import Feed, PaddingCollate
from plait.loader.history import History
from plait.loader.hosts import NOT_A_DATASET, check_host
from plait.loader.limits import check_epoch, check_reach
from plait.loader.position import Position, has_run_out, saved_cursors
from plait.loader.ranks import Rank, advise_lanes, check_saved_lanes, choose_lanes, find_rank
from plait.loader.stages import Stages
from plait.loader.state import read_state
from plait.loader.stats import Served, report
from plait.runtime.runtime import Runtime

_END = object()  # in place of a batch


class Loader:
    """Batches of a dataset: the same global batch at each step, on any number of ranks and after any restart.

    Args:
        global_batch_size: rows in a step, over all ranks, or a Schedule of them.
        rank, world_size: the data-parallel ones. Left out, they come from torch.distributed, JAX, or the
            variables RANK and WORLD_SIZE.
        lanes: the independent streams that ranks share out; best the most ranks you expect. Part of the order.
        steps: ends the run at this step.
        last: "keep", "drop" or "pad" a short batch at the end of finite data.
        uneven: allows a world size that does not divide the batch.
        format: "numpy", "torch", "python" or "arrow".
        collate: applied to each batch last, off the training thread.
        prefetch: how many groups of batches are kept ready; 0 does all but decoding on the caller's thread.
        memory: bytes of decoded blocks to hold before spilling to the cache.
    """

    def __init__(
        self,
        dataset: Dataset,
        global_batch_size: int | Schedule,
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
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"Loader takes a plait dataset, not {type(dataset).__name__}. See plait.from_rows.")
        if collate is not None and not callable(collate):
            raise ConfigError(f"collate must be a function, not {collate!r}.")
        if isinstance(collate, type) and issubclass(collate, PaddingCollate):
            raise ConfigError(
                "collate needs an object, and not the class: collate=plait.Pad(pad_id) or plait.Flatten()."
            )
        if isinstance(inner := getattr(collate, "__wrapped__", collate), PaddingCollate):
            inner._check(dataset._op.traits)
        pipeline, sizes = dataset._op, scheduled_numbers("global_batch_size", global_batch_size)
        self._batch_sizes = [size for _, size in sizes.values]
        seed = whole_number("seed", seed, 0)
        ours = Rank(*find_rank(rank, world_size), flag("uneven", uneven))
        last = None if last is None else one_of("last", last, ("keep", "drop", "pad"))
        self._memory = None if memory is None else whole_number("memory", memory, 0)
        for size in self._batch_sizes:
            ours.check(size)
        self._rank_given, self._lanes_given = world_size is not None, lanes is not None
        self._stop = None if steps is None else whole_number("steps", steps, 0)
        self._formatter = Formatter(one_of("format", format, FORMATS), pipeline.traits.packed, last == "pad")
        self._collate, self._prefetch = collate, whole_number("prefetch", prefetch, 0)
        self._waited, self._finished = 0.0, False
        self._feed: Feed | None = None
        self._warned: set[SourcePath] = set()  # of early repeats
        self._finalizer: Callable[[], object] = lambda: None
        self._cadence = Cadence()

        lanes, runtime = choose_lanes(pipeline, self._batch_sizes, lanes), self._new_runtime(ours)
        # What the arguments ask for. After a load, the position's history also has what came before.
        self._asked = new_history(pipeline, seed, lanes, sizes, last == "drop", runtime)
        check_reach(self._asked, pipeline, self._asked.batch_sizes[-1][0])
        epoch = Epoch(Stages(pipeline), ours, last, runtime, self._asked)
        check_epoch(epoch, self._stop)
        self._position = Position(epoch, 0, epoch.first_cursors(), Served(Counter()), {})
        advise_lanes(pipeline, math.gcd(*self._batch_sizes), lanes, ours.world_size)
        advise_shuffles(epoch)

    @property
    def step(self) -> int:
        """The batches handed over so far, in all epochs: the number of the next one."""
        return self._position.step

    @property
    def epoch(self) -> int:
        return self._position.epoch.number

    def set_epoch(self, e: int) -> None:
        """Starts epoch `e`, unless it is the current one."""
        if whole_number("epoch", e, 0) != self.epoch:
            self._move(self._position.in_epoch(int(e)))

    def seek(self, step: int) -> None:
        """Makes the next batch that of `step`. Constant time if the pipeline is indexed; else it reads on."""
        if whole_number("step", step, 0) > (step if self._stop is None else self._stop):
            raise ConfigError(f"Cannot seek to step {step}: this run ends at steps={self._stop}.")
        check_reach(self._position.epoch.history, self._position.epoch.pipeline, int(step))
        self._move(self._bound_again())  # a binding remembers which keys a user's function gave
        try:
            self._move(self._position.seek(int(step)))
        except BaseException:
            self.close()
            raise

    def set_weights(self, weights: Mapping[str, float] | Schedule) -> None:
        """Gives the outermost mix new weights, from the next batch on. Every rank must call it at the same step."""
        here, epoch = self._position, self._position.epoch
        moment = Moment(here.tick, epoch.start, epoch.number)
        history = with_weights(epoch.stages.pipeline, epoch.history, weights, moment)
        epoch.runtime.blocks.linger()
        most_steps = self._feed.sizer.most if self._feed else 1
        self._go_on_with(history)
        self._cadence.called(here.tick, self._waited, most_steps)

    def skip(self, n: int) -> None:
        """Passes over the data of the next `n` batches, which `step` does not count. Every rank must call it."""
        here = self._position
        if whole_number("n", n, 0):
            history = with_skip(here.epoch.history, int(n), here.tick)
            check_reach(history, here.epoch.pipeline, here.step)
            self._go_on_with(history)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON that says what has been handed over. Cheap enough for every step, and safe from any thread."""
        return self._position.state()

    def load_state_dict(self, state: Any) -> None:
        """Goes on from one state, or from the list of all ranks' states of a run of any size."""
        saved, now, asked = read_state(state), self._position.epoch, self._asked
        if not self._lanes_given:
            asked = msgspec.structs.replace(asked, lanes=saved.history.lanes)
        pipeline, start = now.stages.pipeline, saved.epoch_start
        history = resumed_history(pipeline, saved.history, asked, Moment(saved.tick, start, saved.epoch))
        check_saved_lanes(pipeline, self._batch_sizes, history.lanes)
        epoch = Epoch(
            now.stages, now.rank, now.last, self._runtime(), history, saved.epoch, start, max(start, saved.tick - 1)
        )
        if epoch.mixes_batches and epoch.short_rows and saved.history.drop_last != asked.drop_last:
            old, new = ('"drop"' if each.drop_last else '"keep" or "pad"' for each in (saved.history, asked))
            raise StateError(f'With per="batch", `last` decides the order. It was {old}, and is now {new}.')
        cursors = saved_cursors(saved, epoch)
        if has_run_out(epoch, saved.tick, cursors):
            epoch = replace(epoch, history=history.with_jump(saved.tick, saved.epoch + 1))
        check_epoch(epoch, self._stop)
        self._move(self._position.at(epoch, saved.tick, cursors))

    def stats(self) -> dict[str, Any]:
        """What this rank has handed over, dropped and waited since the loader was made."""
        here = self._position
        tick = here.epoch.history.after_skip(here.tick)
        counts = report(here.epoch, tick, here.served.total(), here.passes(), here.fastest_passes())
        skipped = {"skipped_batches": tick - here.step}
        return {"step": here.step, "epoch": here.epoch.number, **counts, **skipped, "wait_seconds": self._waited}

    def trace(self) -> list[dict[str, Any]]:
        """The documents behind the batch last handed over: slot, source, file, row, line, start and stop."""
        return self._position.served.trace()

    def close(self) -> None:
        """Ends threads and worker processes and frees their memory. Iterating again starts them anew."""
        self._stop_feed()
        self._position.epoch.runtime.close()

    def __iter__(self) -> Iterator[Any]:
        check_host(self._position.epoch.rank, self._rank_given)
        if self._finished and self._stop is not None and self.step >= self._stop:
            warnings.warn(f"This run has reached steps={self._stop}. To go over it again, seek(0).", stacklevel=2)
        return _Batches(self)

    def __len__(self) -> int:
        """The batches in this epoch, from its start."""
        return self._length_of(self._position.epoch)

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
            self._move(here := self._bound_again() if here.epoch.runtime.closed else here)
            self._finished = self._stop is not None and here.step >= self._stop
            if self._finished:
                return _END
            start, ended = here.onward()
            if ended:
                self._move(start)
                return _END
            until, first = self._until(start), self._cadence.first_steps(start.tick)
            feed = self._feed = Feed(start, until, self._formatter, self._collate, self._prefetch, self._warned, first)
        began = time.perf_counter()
        while isinstance(item := next(feed.items), EarlyRepeat):
            self._warned.add(item.path)
            warnings.warn(item.message, EarlyRepeatWarning, stacklevel=3)
        self._waited += time.perf_counter() - began
        if isinstance(item, EpochEnd):
            self._move(feed.latest.in_next_epoch(item))
            return _END
        feed.handed += 1
        batch, self._position = item
        return batch

    def _epoch_steps(self) -> Iterator[range]:
        """The steps of this epoch and of each later one, up to `steps=`. The loader must have a length."""
        epoch = self._position.epoch
        while True:
            first = epoch.history.step_at(epoch.start)
            steps = range(first, first + self._length_of(epoch))
            yield steps
            end = epoch.last_stage.end
            if epoch.jump and (end is None or epoch.jump[0] <= end):
                end, number = epoch.jump
            else:
                number = epoch.number + 1
            if end is None or end == epoch.start or (self._stop is not None and steps.stop >= self._stop):
                return
            with closing(Runtime()) as runtime:  # another, so that the loader's keeps what it remembers
                epoch = replace(epoch, runtime=runtime, number=number, start=end, since=end)

    def _length_of(self, epoch: Epoch) -> int:
        epoch = epoch.last_stage
        if epoch.end is None and not epoch.pipeline.traits.endless:
            raise TypeError("This loader's length is not known until its data is read. index() or cache() the dataset.")
        step_at = epoch.history.step_at
        ends = [step_at(end) for end in (epoch.end, epoch.jump and epoch.jump[0]) if end is not None]
        ends += [] if self._stop is None else [self._stop]
        if not ends:
            raise TypeError("This loader is endless. Pass steps= to give it a length.")
        return max(0, min(ends) - step_at(epoch.start))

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
        return self._new_runtime(epoch.rank) if epoch.runtime.closed else epoch.runtime

    def _new_runtime(self, rank: Rank) -> Runtime:
        runtime = Runtime(self._memory, rank.world_size)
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
                raise
        raise StopIteration
