"""What the trainers of sentence-transformers need before they can take their batches from a Loader.

Their own collator still makes the model's inputs, from rows of text. A mix by batch stands for their dict of datasets.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from plait.errors import ConfigError, DataError
from plait.loader.loader import Loader
from plait.plan.form import Form
from plait.rows.conventions import VALID
from plait.torch.compatibility import require
from plait.torch.hosting import last_batch, settings_of
from plait.torch.settings import LABELS, SENTENCE_TRANSFORMERS, check_settings, is_mix_label

_NAME = "dataset_name"  # the column by which the library chooses a batch's loss, prompts and routes
_BY_BATCH = 'Give the Loader a plait.mix({name: dataset, ...}, per="batch").'


def is_base_of(trainer: object) -> bool:
    return any(each.__module__.startswith("sentence_transformers.") for each in type(trainer).__mro__)


def withheld(given: Mapping[str, Any]) -> dict[str, Any]:
    """What the constructor gets in place of Loaders, since it looks into its datasets for the model card."""
    if isinstance(given.get("train_dataset"), Mapping) and has_loader(given["train_dataset"]):
        raise ConfigError(f"train_dataset takes one Loader, and not a dict of them. {_BY_BATCH}")
    nothing: dict[str, Any] = {"train_dataset": None, "eval_dataset": {}}
    return {name: each for name, each in nothing.items() if has_loader(given.get(name))}


def has_loader(dataset: Any) -> bool:
    return any(isinstance(each, Loader) for each in (dataset.values() if isinstance(dataset, Mapping) else [dataset]))


def as_datasets(datasets: Mapping[str, Any]) -> Any:
    return sys.modules["datasets"].DatasetDict(datasets)


class Features:
    """Turns one loader's batches into the inputs of the trainer's loss."""

    def __init__(self, trainer: Any, loader: Loader, use: str, name: str | None) -> None:
        """`name` is the loader's key in a dict of them. Making one checks all that is known before the first batch."""
        require("sentence_transformers", trainer, ("loss", "collect_features", "data_collator"))
        self._trainer, self._loader, self._use, self._name = trainer, loader, use, name
        self._form = Form(loader._request.pipeline)
        mix = self._form.mixes.get(())
        self._sources = list(mix.sources) if mix and mix.options.per == "batch" else []
        self._labels = getattr(trainer.data_collator, "valid_label_columns", LABELS)
        self._columns: dict[tuple[str | None, ...], list[str]] = {}
        args = trainer.args
        self._by_name = {"loss": trainer.loss, "prompts": args.prompts, "router_mapping": args.router_mapping}
        self._by_name = {key: each for key, each in self._by_name.items() if each and isinstance(each, dict)}

        check_settings(SENTENCE_TRANSFORMERS, vars(args), loader, use, False)
        if loader._collate is not None:
            raise ConfigError("This trainer's data_collator tokenizes the rows, so give the Loader no collate.")
        names = set(map(self._name_of, self._sources)) or {name}
        self._check_names(names)
        gathers = any(_gathers(self._loss_of(each)) for each in names)
        if gathers and args.world_size > 1 and settings_of(loader).last == "pad":
            raise ConfigError('gather_across_devices needs as many real rows on every rank. Use last="drop".')

    def __call__(self, batch: Any) -> dict[str, Any]:
        batch = batch.to_pydict() if isinstance(batch, pa.Table) else batch
        rows, source = last_batch(self._loader)
        name = self._name_of(source)
        if (key := (name, *batch)) not in self._columns:
            self._columns[key] = self._chosen(batch)
            self._note_in_card(name, self._columns[key])
        # Padding would repeat a row among the negatives. A rank that has nothing else runs one row of it.
        columns = {column: self._values(column, batch[column][: max(rows, 1)]) for column in self._columns[key]}
        if self._by_name and name is not None:
            columns[_NAME] = [name] * max(rows, 1)
        made = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return dict(self._trainer.data_collator(made))

    def _name_of(self, source: str | None) -> str | None:
        """A mix's batches go by their sources' names, unless the settings know only the loader's."""
        known = {name for each in self._by_name.values() for name in each}
        return source if self._sources and (source in known or self._name not in known) else self._name

    def _check_names(self, names: set[str | None]) -> None:
        mixed = {name for mix in self._form.mixes.values() for name in mix.sources} - {*self._sources, self._name}
        for setting, values in self._by_name.items():
            is_by_name = setting == "loss" or any(isinstance(each, dict) for each in values.values())
            unseen = mixed.intersection(values).difference(self._form.root.traits.columns or ())
            if (is_by_name and None in names) or (unseen and not names <= values.keys()):
                or_key = " Or put the Loader in a dict, under its name." if self._use == "eval" else ""
                raise ConfigError(
                    f"{setting} goes by the datasets {list(values)}, but this loader's batches do not each come from "
                    f"one of them. {_BY_BATCH}{or_key}"
                )
        if missing := sorted(map(str, names.difference(self._by_name.get("loss", names)))):
            raise ConfigError(f"There is no loss for {missing}, but only for {list(self._by_name['loss'])}.")

    def _loss_of(self, name: str | None) -> Any:
        loss = self._trainer.loss
        return loss[name] if isinstance(loss, dict) else loss

    def _chosen(self, batch: Mapping[str, Any]) -> list[str]:
        """The library takes every column but the label for a text to learn, so none may be there by chance."""
        columns = [name for name in batch if name != VALID and not is_mix_label(self._form, name, batch[name])]
        if reserved := sorted({_NAME, "return_loss"}.intersection(columns)):
            raise ConfigError(f"sentence-transformers reserves the columns {reserved}. Use rename_columns.")
        if not type(self._trainer.data_collator).__module__.startswith("sentence_transformers."):
            return columns
        label = next((name for name in self._labels if name in columns), None)
        if others := [name for name in columns if name != label and _is_no_text(name, batch[name][0])]:
            raise ConfigError(
                f"The columns {others} hold ids or numbers, but would be trained on as text. Keep the others with "
                f"select_columns({[name for name in columns if name not in others]}), or use rename_columns: a "
                f"label's name is one of {list(self._labels)}."
            )
        return columns

    def _values(self, column: str, values: Any) -> list[Any]:
        """Labels become Python's numbers, of which the collator makes tensors of the usual types."""
        if missing := [slot for slot, value in enumerate(values) if value is None]:
            where = next(iter(self._loader.trace()[missing[0] :]), None)
            place = f"{where['file']}, row {where['row']}" if where else "A row"
            raise DataError(f"{place} has no value in {column!r}. Leave such rows out with filter, or fill it in.")
        return list(map(_plain, values)) if column in self._labels else list(values)

    def _note_in_card(self, name: str | None, columns: list[str]) -> None:
        """The model card lists each dataset with its columns and its loss. It gets none of the rows."""
        card = self._trainer.model.model_card_data
        entries = getattr(card, f"{self._use}_datasets")
        entry = next((each for each in entries if name in (None, each.get("name"))), None)
        if entry is None:
            entries.append(entry := {"name": name})
        for each in entries:  # the card cannot be written while one of the user's lacks these
            each.update({"columns": ["unknown"], "loss": {"fullname": "unknown"}} | each)
        card.compute_dataset_metrics(SimpleNamespace(column_names=columns), entry, self._loss_of(name))
        if self._use == "train" and card.ir_model is None and {"query", "question"}.intersection(columns):
            card.ir_model = True


def _gathers(loss: Any) -> bool:
    return any(getattr(each, "gather_across_devices", False) for each in loss.modules())


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value


def _is_no_text(name: str, value: Any) -> bool:
    """The names are those that the library warns of."""
    is_number = isinstance(value, int | float) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str))
    return is_number or name == "id" or name.endswith(("_id", "_ids", "_idx"))
