from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from support.pipelines import PIPELINES, STORED, UNEQUAL, Watched, expected, loader_of
from support.ranks import on_ranks, side_by_side
from torch.utils.data import DataLoader

import plait
from plait.torch import DataModule, SingleDatasetBatchSampler

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:.*not resumable")]


class Recorder(lightning.LightningModule):
    def __init__(self, estimate=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained, self.validated, self.estimate = [], [], estimate

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(batch["id"].tolist())

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        if self.estimate:  # as for a one-cycle schedule: Lightning then opens the data before it restores its loops
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer_of(folder=None, saving=None, **options):
    callbacks = [ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)] if saving else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    if dist.is_initialized():
        options |= {"strategy": "ddp", "devices": dist.get_world_size(), "plugins": [TorchElasticEnvironment()]}
    return lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, enable_checkpointing=bool(saving), **quiet, **options
    )


def fit(kind, folder=None, saving=None, resume=None, estimate=False, val=None, **options):
    model, path = Recorder(estimate), resume and folder / f"step={resume}.ckpt"
    data = DataModule(UNEQUAL.get(kind) or partial(loader_of, kind), val=val)
    trainer_of(folder, saving, **options).fit(model, datamodule=data, ckpt_path=path)
    return model.trained


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("kind", PIPELINES)
def test_a_resume_within_or_between_epochs_trains_on_the_rest(kind, estimate, tmp_path):
    whole = expected(kind, 10)
    assert fit(kind, tmp_path, {"every_n_train_steps": 1}, max_steps=10, estimate=estimate) == whole
    for step in (1, 3, 4, 5, 8):
        assert fit(kind, tmp_path, resume=step, max_steps=10, estimate=estimate) == whole[step:]


@pytest.mark.parametrize("saving", [{"every_n_epochs": 1}, {"every_n_train_steps": 2}])
@pytest.mark.parametrize("val", [None, partial(loader_of, "sized")])
@pytest.mark.parametrize("kind", PIPELINES)
def test_a_resume_in_a_run_of_epochs_trains_on_the_rest(kind, val, saving, tmp_path):
    options = {"max_epochs": 3, "val": val, "limit_train_batches": 4 if kind == "endless" else None}
    whole = expected(kind, 12)
    assert fit(kind, tmp_path, saving, **options) == whole
    for step in range(4, 12, 4) if "every_n_epochs" in saving else range(2, 12, 2):
        assert fit(kind, tmp_path, resume=step, **options) == whole[step:], step


@pytest.mark.parametrize("saving", [{"every_n_epochs": 1}, {"every_n_train_steps": 1}])
@pytest.mark.parametrize(("val", "estimate"), [(None, False), (partial(loader_of, "sized"), False), (None, True)])
@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
@pytest.mark.parametrize("kind", ["shorter", "longer"])
def test_epochs_of_unequal_length_are_trained_exactly_and_resume(kind, limit, val, estimate, saving, tmp_path):
    loader = UNEQUAL[kind]()
    whole = [batch["id"].tolist() for _ in range(3) for batch in loader]
    options = {limit: 3 if limit == "max_epochs" else len(whole), "val": val, "estimate": estimate}
    assert fit(kind, tmp_path, saving, **options) == whole
    steps = [int(path.stem.removeprefix("step=")) for path in tmp_path.glob("step=*.ckpt")]
    assert len(steps) == (3 if "every_n_epochs" in saving else len(whole))
    for step in sorted(steps)[:-1]:
        assert fit(kind, tmp_path, resume=step, **options) == whole[step:], step


@pytest.mark.parametrize("kind", UNEQUAL)
def test_each_of_unequal_epochs_ends_in_a_validation_with_the_one_loader(kind):
    model, made = Recorder(), []
    data = DataModule(UNEQUAL[kind], val=lambda: made.append(1) or loader_of("sized"))
    trainer_of(max_epochs=3, num_sanity_val_steps=0).fit(model, datamodule=data)
    assert (model.validated, made) == (3 * expected("sized", 4), [1])


@pytest.mark.parametrize("estimate", [False, True])
def test_a_resume_loads_the_state_before_it_asks_for_the_length(estimate, tmp_path):
    fit("sized", tmp_path, {"every_n_train_steps": 2}, max_steps=2)
    loader = Watched()
    trainer_of(max_epochs=1).fit(Recorder(estimate), datamodule=DataModule(loader), ckpt_path=tmp_path / "step=2.ckpt")
    assert loader.calls[:2] == ["load_state_dict", "len"]


def test_accumulated_batches_are_counted(tmp_path):
    options = {"max_steps": 4, "accumulate_grad_batches": 3}
    fit("endless", tmp_path, {"every_n_train_steps": 2}, **options)
    assert fit("endless", tmp_path, resume=2, **options) == expected("endless", 12)[6:]


@pytest.mark.parametrize("kind", PIPELINES)
def test_a_checkpoint_from_within_a_step_resumes_at_the_start_of_that_step(kind, tmp_path):
    class Saving(Recorder):
        def training_step(self, batch):
            self.trainer.save_checkpoint(tmp_path / f"step={len(self.trained)}-during.ckpt")
            return super().training_step(batch)

        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(tmp_path / f"step={len(self.trained)}-after.ckpt")

    options = {"max_epochs": 2, "accumulate_grad_batches": 3, "limit_train_batches": 4 if kind == "endless" else None}
    trainer_of(**options).fit(Saving(), datamodule=DataModule(loader_of(kind)))
    for name, start in ("2-during", 0), ("3-during", 3), ("3-after", 3), ("5-after", 4), ("7-during", 7):
        assert fit(kind, tmp_path, resume=name, **options) == expected(kind, 8)[start:], name


@pytest.mark.parametrize("automatic", [True, False])
def test_a_checkpoint_after_an_exception_counts_no_batch_whose_gradients_are_lost(automatic, tmp_path):
    class Failing(Recorder):
        def training_step(self, batch):
            if len(self.trained) == 3:
                raise MemoryError
            loss = super().training_step(batch)
            if not automatic and len(self.trained) % 2 == 0:
                self.optimizers().step()
            return loss

    model, trainer = Failing(), trainer_of(max_epochs=2, accumulate_grad_batches=2 if automatic else 1)
    model.automatic_optimization = automatic
    trainer.callbacks.append(OnExceptionCheckpoint(tmp_path, "step=1"))
    with pytest.raises(MemoryError):
        trainer.fit(model, datamodule=DataModule(loader_of("sized")))
    assert fit("sized", tmp_path, resume=1, max_epochs=2, accumulate_grad_batches=2) == expected("sized", 8)[2:]


def test_a_second_fit_carries_on_and_a_checkpoint_after_it_is_exact(tmp_path):
    model, data = Recorder(), DataModule(loader_of("endless"))
    for trainer in trainer_of(max_steps=2), trainer_of(max_steps=3):
        trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(tmp_path / "step=3.ckpt")
    assert model.trained + fit("endless", tmp_path, resume=3, max_steps=5) == expected("endless", 7)


def test_the_loaders_steps_end_the_fit():
    model, trainer = Recorder(), trainer_of(max_epochs=50)
    trainer.fit(model, datamodule=DataModule(loader_of("sized", steps=6)))
    assert model.trained == expected("sized", 6)
    assert trainer.current_epoch <= 3


@pytest.mark.parametrize("kind", ["sized", "unsized"])
def test_every_validation_is_the_same_whole_pass(kind):
    model, trainer = Recorder(), trainer_of(max_epochs=3, num_sanity_val_steps=2)
    data = DataModule(loader_of("sized"), val=loader_of(kind), predict=loader_of(kind))
    trainer.fit(model, datamodule=data)
    assert model.validated == expected(kind, 2) + 3 * expected(kind, 4)
    assert trainer.predict(model, datamodule=data) == expected(kind, 4)


@pytest.mark.parametrize("kind", PIPELINES)
def test_a_search_for_the_learning_rate_uses_up_no_data(kind, tmp_path):
    model, data = Recorder(), DataModule(loader_of(kind))
    model.lr, trainer = 0.1, trainer_of(max_steps=6, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, datamodule=data, num_training=5, update_attr=False)
    model.trained.clear()
    trainer.fit(model, datamodule=data)
    assert model.trained == expected(kind, 6)


def test_a_checkpoint_without_the_state_does_not_start_the_data_anew(tmp_path):
    trainer_of(tmp_path, {"every_n_train_steps": 2}, max_steps=2).fit(Recorder(), DataLoader([{"id": 0}] * 4))
    with pytest.raises(plait.StateError, match="saved with it"):
        fit("endless", tmp_path, resume=2, max_steps=9)


def test_a_checkpoint_holds_the_loaders_plain_state(tmp_path):
    fit("endless", tmp_path, {"every_n_train_steps": 3}, max_steps=3)
    loader = loader_of("endless")
    loader.seek(3)
    saved = torch.load(tmp_path / "step=3.ckpt", weights_only=True)["DataModule"]
    assert saved == {"format": 1, "trained": 3, "loader": loader.state_dict()}


def test_a_stored_state_of_format_1_goes_on_with_the_same_batches(tmp_path):
    fit("unsized", tmp_path, {"every_n_train_steps": 3}, max_steps=3)
    path = tmp_path / "step=3.ckpt"
    torch.save({**torch.load(path, weights_only=True), "DataModule": STORED["DataModule"]}, path)
    assert fit("endless", tmp_path, resume=3, max_steps=5) == STORED["after"]


def distributed_fit(folder, resume):
    with pytest.raises(plait.ConfigError, match="function that makes the loader"):
        trainer_of(max_steps=1).fit(Recorder(), datamodule=DataModule(loader_of("sized", rank=0, world_size=1)))
    saving, steps = (None, 7) if resume else ({"every_n_train_steps": 3}, 3)
    return {kind: fit(kind, folder / kind, saving, resume, max_steps=steps) for kind in PIPELINES}


def test_a_checkpoint_of_2_ranks_goes_on_with_the_same_batches_on_3(tmp_path):
    runs = on_ranks(2, distributed_fit, tmp_path, None), on_ranks(3, distributed_fit, tmp_path, 3)
    for kind in PIPELINES:
        assert [batch for ranks in runs for batch in side_by_side(r[kind] for r in ranks)] == expected(kind, 7)


def test_lightning_sets_the_samplers_epoch():
    model, sampler = Recorder(), SingleDatasetBatchSampler([range(8), range(4)], 4)
    first = list(sampler)
    trainer_of(max_epochs=2).fit(model, DataLoader([{"id": row} for row in range(12)], batch_sampler=sampler))
    assert (sampler.epoch, model.trained) == (1, first + list(sampler))


def test_a_dataset_in_place_of_a_loader_is_refused():
    with pytest.raises(plait.ConfigError, match="not Dataset"):
        DataModule(PIPELINES["sized"]())


def test_batches_that_vary_in_size_are_trained_and_resumed_but_not_accumulated(tmp_path):
    def loader():
        return plait.Loader(plait.from_rows({"id": range(1, 13)}).shuffle(), plait.Budget(24, by="id"), format="torch")

    def trained(path=None, **options):
        trainer_of(max_epochs=2, **options).fit(model := Recorder(), datamodule=DataModule(loader), ckpt_path=path)
        return model.trained

    plain = loader()
    whole = [batch["id"].tolist() for _ in range(2) for batch in plain]
    assert trained(folder=tmp_path, saving={"every_n_train_steps": 1}) == whole and len(set(map(len, whole))) > 1
    assert trained(tmp_path / "step=2.ckpt") == whole[2:]
    with pytest.raises(plait.ConfigError, match="weighs all batches alike"):
        trained(accumulate_grad_batches=2)
