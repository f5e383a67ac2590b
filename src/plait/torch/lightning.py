"""Loaders in Lightning, as a data module.

Lightning's own support for stateful loaders is not enough: it keeps rank 0's state only, takes that state a batch
ahead where there is no length, and does not always load it. A data module's state is always saved and loaded.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from plait.errors import ConfigError, PlaitError, StateError
from plait.loader.loader import Loader
from plait.torch.distributed import checked, joined
from plait.torch.hosting import FromStart, check_ranks, rest_of_epoch

# Lightning comes as two packages whose classes do not mix.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import LightningDataModule
else:
    from pytorch_lightning import LightningDataModule

Maker = Loader | Callable[[], Loader]


class DataModule(LightningDataModule):
    """Each argument is a Loader or, since Lightning starts its ranks late, a function that makes one."""

    def __init__(
        self,
        train: Maker | None = None,
        *,
        val: Maker | None = None,
        test: Maker | None = None,
        predict: Maker | None = None,
    ) -> None:
        super().__init__()
        self._makers = {"train": train, "val": val, "test": test, "predict": predict}
        for name, maker in self._makers.items():
            if maker is not None and not callable(maker):
                checked(f"DataModule's {name}", maker)
        self._training: _Training | None = None
        self._fitting = False

    def setup(self, stage: str) -> None:
        self._fitting = stage == "fit"
        if self._fitting:
            progress = self._trainer().fit_loop.epoch_loop.batch_progress
            loader = self._loader("train") if self._training is None else self._training.loader
            self._training = _Training(loader, self._trainer(), progress.total.processed)

    def teardown(self, stage: str) -> None:
        if self._fitting and self._training is not None:
            self._training.settle()

    def train_dataloader(self) -> Any:
        return self._training

    def val_dataloader(self) -> Any:
        return [] if self._fitting and self._makers["val"] is None else FromStart(self._loader("val"))

    def test_dataloader(self) -> Any:
        return FromStart(self._loader("test"))

    def predict_dataloader(self) -> Any:
        return FromStart(self._loader("predict"))

    def state_dict(self) -> dict[str, Any]:
        if self._training is None:
            return {}
        return {"format": 1, "trained": self._training.trained, "loader": joined(self._training.state())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._fitting or self._training is None:
            return
        if state_dict.get("format") != 1:
            raise StateError(f"This is not a DataModule's state that this plait reads: {state_dict!r:.80}")
        self._training.loader.load_state_dict(state_dict["loader"])
        self._training = _Training(self._training.loader, self._trainer(), state_dict["trained"])

    def _trainer(self) -> Any:
        if self.trainer is None:
            raise ConfigError("This DataModule has no trainer yet. Pass it to trainer.fit(datamodule=...).")
        return self.trainer

    def _loader(self, name: str) -> Loader:
        maker = self._makers[name]
        if maker is None:
            raise ConfigError(f"This DataModule has no loader for that. Give it {name}=.")
        loader = checked(f"DataModule's {name}", maker() if callable(maker) else maker)
        ranks = self._trainer().distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        advice = "Give the DataModule a function that makes the loader; with a mesh, see data_parallel."
        check_ranks(loader, ranks["num_replicas"], ranks["rank"], advice)
        return loader


class _Training:
    """The training batches. It keeps the latest few states, so as to have the one that Lightning has reached."""

    def __init__(self, loader: Loader, trainer: Any, trained: int) -> None:
        self.loader, self._trainer = loader, trainer
        self._offset = loader.step - trained  # the loader's step less Lightning's count of batches
        self._states = deque([(loader.step, loader.state_dict())], maxlen=4)

    @property
    def trained(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    def state(self) -> dict[str, Any]:
        state = dict(self._states).get(self.trained + self._offset)
        if state is None:
            raise PlaitError(
                f"Lightning has trained up to step {self.trained + self._offset}, but the loader is at step "
                f"{self.loader.step}. A DataModule needs each training_step to take one batch."
            )
        return state

    def settle(self) -> None:
        """Puts back what Lightning took ahead and did not use."""
        if len(self._states) > 1:
            self.loader.load_state_dict(state := self.state())
            self._states = deque([(self.loader.step, state)], maxlen=4)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.loader.step != self.trained + self._offset:
            self.settle()
        step = self.loader.step
        for batch in rest_of_epoch(self.loader):
            self._states.append((self.loader.step, self.loader.state_dict()))
            yield batch
        if self.loader.step == step:  # the run has reached steps=, and Lightning would go on with empty epochs
            self._trainer.should_stop = True

    # The data module has the state. Without these two, Lightning warns that a resume is unreliable.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
