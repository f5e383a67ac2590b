"""Loaders in Lightning, as a data module.

Lightning's own support for stateful loaders is not enough: it takes the state a batch ahead where there is no length,
and does not always load it. A data module's state is always saved, and is loaded before the length is asked for.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.errors import ConfigError, StateError
from plait.loader.loader import Loader
from plait.torch.distributed import merge_across_ranks, require_loader
from plait.torch.hosting import FromStart, check_ranks, epochs_ahead, has_length, has_sizes_by_content, rest_of_epoch

# Lightning comes as two packages whose classes do not mix.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback, LightningDataModule
else:
    from pytorch_lightning import Callback, LightningDataModule

LoaderOrFactory = Loader | Callable[[], Loader]


class DataModule(LightningDataModule):  # type: ignore[misc, unused-ignore]
    """Loaders for Lightning, with the training loader's state in each checkpoint.

    Each argument is a function that makes a Loader, since Lightning starts its ranks inside `fit`. A Loader will do
    where the ranks exist already.

    With `limit_train_batches`, each epoch goes on where the last one stopped. A `training_step` that takes
    `dataloader_iter` must draw one batch from it. A checkpoint that is saved after an exception or a signal holds one
    rank's state, which is enough.

    Epochs may differ in length, so for a loader that has a `len` it sets `reload_dataloaders_every_n_epochs=1`, though
    it makes no loader again. With `max_epochs`, Lightning's `estimated_stepping_batches` still multiplies one epoch's
    length.

    Args:
        train: For training.
        val: For validation, which is the same whole pass each time. On several ranks, use `last="pad"` and leave out
            the rows whose `_valid` is false.
        test: Likewise, for testing.
        predict: Likewise, for prediction.

    Example:
        >>> datamodule = plait.torch.DataModule(lambda: plait.Loader(data, 8, format="torch"))  # doctest: +SKIP
        >>> lightning.Trainer(max_steps=100).fit(model, datamodule=datamodule)  # doctest: +SKIP
    """

    def __init__(
        self,
        train: LoaderOrFactory | None = None,
        *,
        val: LoaderOrFactory | None = None,
        test: LoaderOrFactory | None = None,
        predict: LoaderOrFactory | None = None,
    ) -> None:
        super().__init__()
        for name, maker in {"train": train, "val": val, "test": test, "predict": predict}.items():
            if maker is not None and not callable(maker):
                require_loader(f"DataModule's {name}", maker)
            if maker is not None and name != "train":  # Lightning runs a loop wherever it finds its hook
                setattr(self, f"{name}_dataloader", partial(self._from_start, name, maker))
        self._train = train
        self._training: _ResumableBatches | None = None
        self._evaluations: dict[str, FromStart] = {}
        self._fitting = False

    def setup(self, stage: str) -> None:
        self._fitting = stage == "fit"
        self._evaluations.clear()
        if self._fitting:
            loader = self._loader(self._train) if self._training is None else self._training.loader
            self._training = _ResumableBatches(loader, self.trainer)
            trainer: Any = self.trainer
            others = [each for each in trainer.callbacks if not isinstance(each, _WholeSteps)]
            trainer.callbacks = [_WholeSteps(self._training), *others]

    def teardown(self, stage: str) -> None:
        if self._fitting and self._training is not None:
            self._training.put_back()

    def train_dataloader(self) -> Any:
        if self._training is None:
            raise ConfigError("This DataModule is not set up. Pass it to trainer.fit(datamodule=...).")
        if has_length(self._training.loader):
            self._training.follow_lengths()
        return self._training

    def state_dict(self) -> dict[str, Any]:
        if self._training is None:
            return {}
        step = self._training.unfinished_step()
        trained, state = (step.trained, step.state) if step else (self._training.trained, self._training.state())
        # After an exception or a signal, the other ranks may never come to save.
        is_alone = self.trainer is not None and self.trainer.interrupted
        return {"format": 1, "trained": trained, "loader": state if is_alone else merge_across_ranks(state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._fitting or self._training is None:
            return
        if state_dict.get("format") != 1:
            raise StateError(f"This is not a DataModule's state that this plait reads: {state_dict!r:.80}")
        self._training.load(state_dict["loader"], state_dict["trained"])
        self._training.step_start = None

    def _from_start(self, name: str, maker: LoaderOrFactory) -> FromStart:
        if name not in self._evaluations:  # Lightning asks again in each epoch
            self._evaluations[name] = FromStart(self._loader(maker))
        return self._evaluations[name]

    def _loader(self, maker: LoaderOrFactory | None) -> Loader:
        loader = require_loader("DataModule", maker() if callable(maker) else maker)
        ranks = getattr(self.trainer, "distributed_sampler_kwargs", None) or {"num_replicas": 1, "rank": 0}
        advice = "Give the DataModule a function that makes the loader; with a mesh, see data_parallel."
        check_ranks(loader, ranks["num_replicas"], ranks["rank"], advice)
        return loader


class _StepStart(NamedTuple):
    """Where the data stood before the first batch of an optimizer step."""

    global_step: int
    trained: int
    trained_in_epoch: int
    state: dict[str, Any]


class _WholeSteps(Callback):  # type: ignore[misc, unused-ignore]
    """A checkpoint has no gradients. So one that is saved within an optimizer step must count none of its batches."""

    def __init__(self, batches: _ResumableBatches) -> None:
        self._batches = batches

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.accumulate_grad_batches > 1 and has_sizes_by_content(self._batches.loader):
            raise ConfigError(
                "accumulate_grad_batches weighs all batches alike, but this loader's differ in size. Set it to 1 and "
                "make the batches larger, split by plait.microbatches if need be. Where only the last batches of an "
                'epoch are short, last="drop" will do.'
            )
        # A module that steps its optimizers without Lightning's wrappers leaves global_step at 0.
        if module.automatic_optimization or trainer.global_step > 0:
            self._batches.begin_step()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if trainer.is_last_batch:  # Lightning cannot go back into an epoch that it has ended
            self._batches.step_start = None

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if step := self._batches.unfinished_step():
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            progress["total"] = dict.fromkeys(progress["total"], step.trained)
            progress["current"] = dict.fromkeys(progress["current"], step.trained_in_epoch)
            progress["is_last_batch"] = False


class _ResumableBatches:
    """The training batches. It keeps the latest few states, so as to have the one that Lightning has reached."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        self.loader, self._trainer = loader, trainer
        # Each state goes with the count of batches that Lightning will have trained on by then.
        self._states = deque([(self.trained, loader.state_dict())], maxlen=4)
        self.step_start: _StepStart | None = None

    @property
    def trained(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    def state(self) -> dict[str, Any]:
        state = dict(self._states).get(self.trained)
        if state is None:
            raise StateError(
                f"Lightning counts {self.trained} batches, but the DataModule has given {self._states[-1][0]}. "
                "Resume only from checkpoints that were saved with it, and take one batch in each training_step."
            )
        return state

    def unfinished_step(self) -> _StepStart | None:
        start = self.step_start
        return start if start and start.global_step == self._trainer.global_step else None

    def begin_step(self) -> None:
        """Called before each batch. It notes the place, unless the batch goes on with an optimizer step."""
        in_epoch = self._trainer.fit_loop.epoch_loop.batch_progress.current.processed
        if in_epoch == 0 or self.unfinished_step() is None:
            state = dict(self._states).get(self.trained)  # none if the trainer has gone on to other data
            self.step_start = _StepStart(self._trainer.global_step, self.trained, in_epoch, state) if state else None

    def load(self, state: dict[str, Any], trained: int) -> None:
        self.loader.load_state_dict(state)
        self._states.clear()
        self._states.append((trained, state))

    def put_back(self) -> None:
        """Undoes the batches that Lightning took ahead and did not use."""
        if len(self._states) > 1 and self._states[-1][0] != self.trained:
            self.load(self.state(), self.trained)

    def follow_lengths(self) -> None:
        """Lightning would take every epoch to be as long as the first."""
        self._trainer.reload_dataloaders_every_n_epochs = 1
        # After a resume from an epoch's last batch, it begins the next epoch only if its count has reached the length.
        # That is by then the next epoch's length.
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        if progress.is_last_batch and progress.total.completed < progress.total.processed:
            progress.current.completed = max(progress.current.completed, len(self))

    def __len__(self) -> int:
        return len(next(epochs_ahead(self.loader), self.loader))

    def __iter__(self) -> Iterator[Any]:
        self.put_back()
        step = self.loader.step
        for batch in rest_of_epoch(self.loader):
            self._states.append((self._states[-1][0] + 1, self.loader.state_dict()))
            yield batch
            self.state()  # raises if Lightning's count differs from ours, now and not at the next checkpoint
        if self.loader.step == step:  # the run has reached steps=, and Lightning would go on with empty epochs
            self._trainer.should_stop = True

    # The data module has the state. Without these two, Lightning warns that a resume is unreliable.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
