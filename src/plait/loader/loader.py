"""The Loader: hands over this rank's part of each global batch, and knows what it has handed over."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from plait.core.protocols import Cursors
from plait.dataset import Dataset
from plait.errors import ConfigError, flag, one_of, whole_number
from plait.loader.batches import FORMATS, Formatter
from plait.loader.epoch import End
from plait.loader.feed import Entry, Feed
from plait.loader.hosts import NOT_A_DATASET, check_host
from plait.loader.ranks import Rank, advise_lanes, find_rank
from plait.loader.stats import Counters, Passes, losses_between, passes_before, passes_in, report, tally_of, trace_of
from plait.loader.timeline import Job, Timeline, restored
from plait.tools.pad import Pad


class Loader:
    """Batches of a dataset: the same global batch at each step, on any number of ranks and after any restart.

    Args:
        global_batch_size: rows in a step, over all ranks.
        rank, world_size: the data-parallel ones. Left out, they come from torch.distributed, JAX, or the
            variables RANK and WORLD_SIZE.
        lanes: the independent streams that ranks share out; best the most ranks you expect. Part of the order.
        steps: ends the run at this step.
        last: "keep", "drop" or "pad" a short batch at the end of finite data.
        uneven: allows a world size that does not divide the batch.
        format: "numpy", "torch", "python" or "arrow".
        collate: applied to each batch last, off the training thread.
        prefetch: how many runs of batches are kept ready; 0 does all but decoding on the caller's thread.
        memory: bytes of decoded blocks to hold before spilling to the cache.
    """

    def __init__(
        self,
        dataset: Dataset,
        global_batch_size: int,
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
        if collate is Pad:
            raise ConfigError("collate needs a Pad, and not the class: collate=plait.Pad(pad_id).")
        pipeline = dataset._step
        job = Job(
            pipeline,
            whole_number("global_batch_size", global_batch_size),
            whole_number("seed", seed, 0),
            lanes,
            Rank(*find_rank(rank, world_size), flag("uneven", uneven)),
            None if last is None else one_of("last", last, ("keep", "drop", "pad")),
            None if memory is None else whole_number("memory", memory, 0),
        )
        job.rank.check(job.batch_size)
        self._rank_given = world_size is not None
        self._stop = None if steps is None else whole_number("steps", steps, 0)
        self._formatter = Formatter(one_of("format", format, FORMATS), pipeline.traits.packed, last == "pad")
        self._collate, self._prefetch = collate, whole_number("prefetch", prefetch, 0)
        self._tally: Counters = Counter()
        self._waited = 0.0
        self._passes: Passes = {}  # in earlier epochs
        self._feed: Feed | None = None
        self._close_feed: Callable[[], object] = lambda: None
        self._entry: Entry | None = None  # of the chunk being handed over
        self._latest: Callable[[], list[dict[str, Any]]] = list
        self._told_finished = False
        self._timeline = self._checked(Timeline(job, job.setup(lanes)))
        self._step = 0
        self._until = self._stop  # the step at which this iteration ends, if the data goes that far
        advise_lanes(pipeline, job.batch_size, self._timeline.setup.lanes, job.rank.world_size)

    @property
    def step(self) -> int:
        """The batches handed over so far, in all epochs: the number of the next one."""
        return self._step

    @property
    def epoch(self) -> int:
        return self._timeline.number

    def set_epoch(self, e: int) -> None:
        """Starts epoch `e`, unless it is the current one."""
        if whole_number("epoch", e, 0) != self.epoch:
            self._leave_epoch(self._now().with_epoch(int(e)), self._cursors())

    def seek(self, step: int) -> None:
        """Makes the next batch that of `step`. Constant time if the pipeline is indexed; else it reads on."""
        if whole_number("step", step, 0) > (step if self._stop is None else self._stop):
            raise ConfigError(f"Cannot seek to step {step}: this run ends at steps={self._stop}.")
        self._go_to(self._now().seek(int(step)))

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON that says what has been handed over. Cheap enough for every step."""
        timeline = self._timeline
        epoch = timeline.epoch
        lanes = (0, []) if epoch.indexed else (epoch.lanes.start, self._cursors().tolist())
        return timeline.writer.write(self._step, timeline.number, timeline.start, *lanes)

    def load_state_dict(self, state: Any) -> None:
        """Goes on from one state, or from the list of all ranks' states of a run of any size."""
        self._go_to(self._checked(restored(self._timeline.job, state)))

    def stats(self) -> dict[str, Any]:
        """What this rank has handed over, dropped and waited since the loader was made."""
        timeline = self._timeline
        tally = self._tally + self._unsettled() + Counter({"wait_seconds": self._waited})
        counts = report(timeline.job.pipeline, timeline.epoch, self._step, self._cursors(), tally, self._passes)
        return {"step": self._step, "epoch": self.epoch, **counts}

    def trace(self) -> list[dict[str, Any]]:
        """The documents behind the batch last handed over: slot, source, file, row, line, start and stop."""
        return self._tracer()()

    def close(self) -> None:
        """Ends threads and worker processes and frees their memory. Iterating again starts them anew."""
        self._move(self._now())

    def __iter__(self) -> Iterator[Any]:
        check_host(self._timeline.job.rank, self._rank_given)
        if self._told_finished and self._stop is not None and self._step >= self._stop:
            warnings.warn(f"This run has reached steps={self._stop}. To go over it again, seek(0).", stacklevel=2)
        return _Batches(self)

    def __len__(self) -> int:
        """The batches in this epoch, from its start."""
        timeline = self._timeline
        known = timeline.epoch.end is not None or timeline.job.pipeline.traits.endless
        ends = [end for end in (timeline.epoch.end, self._until) if end is not None]
        if not known:
            raise TypeError("This loader's length is not known until its data is read. cache() the dataset.")
        if not ends:
            raise TypeError("This loader is endless. Pass steps= to give it a length.")
        return max(0, min(ends) - timeline.start)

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
        if self._until is not None and self._step >= self._until:
            finished = self._told_finished = self._stop is not None and self._step >= self._stop
            self._move(self._now() if finished else self._now().next_epoch())
            raise StopIteration
        feed = self._feed
        if feed is None or feed.pid != os.getpid():
            feed = self._start()
        began = time.perf_counter()
        try:
            item = next(feed.items)
        except BaseException:
            self.close()  # iterating again starts from the last batch handed over
            raise
        self._waited += time.perf_counter() - began
        if isinstance(item, End):
            self._tally.update(losses_between(self._timeline.epoch, self._cursors(), item.cursors))
            self._tally["last_batch_rows"] += item.dropped_rows
            self._leave_epoch(self._now().next_epoch(), item.cursors)
            raise StopIteration
        batch, entry, padding = item
        if entry is not self._entry:
            self._tally.update(self._unsettled())
            self._entry = entry
        if padding is not None:
            self._tally.update(padded_tokens=padding[0], dropped_tokens=padding[1])
        self._step += 1
        feed.handed += 1
        return batch

    def _start(self) -> Feed:
        self.close()
        timeline = self._timeline
        options = self._until, self._formatter, self._collate, self._prefetch
        self._feed = Feed(timeline.bind(), self._step, timeline.cursors, *options)
        self._close_feed = weakref.finalize(self, self._feed.close)
        return self._feed

    def _cursors(self) -> Cursors:
        if self._entry is None:
            return self._timeline.cursors
        ledger = self._entry.ledger
        cursors: Cursors = ledger.cursors[self._step - ledger.first_step]
        return cursors

    def _now(self) -> Timeline:
        return self._timeline if self._entry is None else self._timeline.at(self._step, self._cursors())

    def _unsettled(self) -> Counters:
        if self._entry is None:
            return Counter()
        ledger, whole = self._entry
        steps = self._step - ledger.first_step
        return whole if steps == len(ledger.parts) else tally_of(self._timeline.epoch, ledger, steps)

    def _tracer(self) -> Callable[[], list[dict[str, Any]]]:
        """Traces the batch last handed over, even after the loader has moved on."""
        if self._entry is None:
            return self._latest
        ledger = self._entry.ledger
        return partial(trace_of, self._timeline.epoch, ledger, self._step - ledger.first_step - 1)

    def _leave_epoch(self, timeline: Timeline, cursors: Cursors) -> None:
        read = passes_in(self._timeline.epoch, self._step, cursors)
        self._passes = {path: passes + self._passes.get(path, 0.0) for path, passes in read.items()}
        self._move(timeline)

    def _go_to(self, timeline: Timeline) -> None:
        if timeline.start != self._timeline.start:
            self._passes = passes_before(timeline.job.pipeline, timeline.epoch)
        self._move(timeline)

    def _move(self, timeline: Timeline) -> None:
        self._tally.update(self._unsettled())
        self._latest = self._tracer()
        self._close_feed()
        self._feed, self._entry = None, None
        self._timeline, self._step = timeline, timeline.step
        jump = timeline.next_jump
        self._until = min((end for end in (self._stop, jump and jump[0]) if end is not None), default=None)

    def _checked(self, timeline: Timeline) -> Timeline:
        job, epoch = timeline.job, timeline.epoch
        if job.last is None and job.rank.world_size > 1:
            traits = job.pipeline.traits
            unknown = (epoch.bound.size is None or traits.scheduled) and not traits.endless
            reached = self._stop is None or epoch.end is None or epoch.mixes_batches or self._stop >= epoch.end
            if unknown or (epoch.short_rows and reached):
                raise ConfigError(
                    'The data can end in a short batch. On several ranks, choose what happens to it: last="keep" '
                    '(a rank\'s part may be empty), last="drop", or last="pad" (adds a _valid column).'
                )
        return timeline


class _Batches:
    """Unlike a generator, it does not fall silent after an error."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self._loader is None:
            raise StopIteration
        try:
            return self._loader._next()
        except StopIteration:
            self._loader = None
            raise
