"""What users try first must work, or say what to do."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from support.pipelines import expected, loader_of, numbered
from support.ranks import on_ranks
from torch.utils.data import DataLoader, IterableDataset

import plait

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Wrapped(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        self.inner = [batch["id"].tolist() for batch in loader_of("sized")]
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_lightning_is_refused_a_bare_loader_but_a_step_may_read_one():
    model, trainer = Model(), lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True)
    with pytest.raises(plait.ConfigError, match="DataModule"):
        trainer.fit(model, loader_of("sized"))
    trainer.fit(model, DataLoader([0]))
    assert model.inner == expected("sized", 4)


def test_the_stock_trainer_is_pointed_to_plaits(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    with pytest.raises(plait.ConfigError, match=r"plait\.torch\.Trainer"):
        transformers.Trainer(torch.nn.Linear(1, 1), args, train_dataset=loader_of("sized")).train()


def test_a_data_loaders_workers_do_not_repeat_the_batches():
    class Refused(Wrapped):
        def __iter__(self):  # caught in the worker: a DataLoader that has failed takes ten seconds to end
            with pytest.raises(plait.ConfigError, match="inside a torch DataLoader"):
                next(super().__iter__())
            yield "refused"

    workers = DataLoader(Refused(loader_of("sized")), None, num_workers=2, multiprocessing_context="fork")
    assert list(workers) == ["refused", "refused"]


def split_again():
    from accelerate import DataLoaderConfiguration

    for dispatch in False, True:
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        batches = accelerator.prepare(DataLoader(Wrapped(loader_of("sized"))))
        if accelerator.is_main_process or not dispatch:  # only rank 0 reads when it dispatches
            with pytest.raises(plait.ConfigError, match="inside a torch DataLoader"):
                next(iter(batches))
    return True


def test_accelerate_does_not_split_a_wrapped_loader_again():
    assert on_ranks(2, split_again) == [True, True]


def test_a_loader_made_before_the_ranks_does_not_give_each_the_same_rows(monkeypatch):
    early, meant = plait.Loader(numbered(4), 4), plait.Loader(numbered(4), 4, world_size=1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(plait.ConfigError, match="before the job had its 2 ranks"):
        iter(early)
    assert len(list(meant)) == 1


def test_padding_is_counted_on_its_way_to_a_device():
    data = plait.from_rows({"input_ids": [[1], [1, 2, 3]]})
    loader = plait.Loader(data, 2, format="torch", collate=plait.torch.to_device("meta", collate=plait.Pad(0)))
    [batch] = loader
    assert (batch["input_ids"].is_meta, loader.stats()["padded"]["tokens"]) == (True, 2)
