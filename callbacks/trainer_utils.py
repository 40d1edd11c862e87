"""Accessors for the trainer's data and model, for the evaluation callbacks."""

from typing import Any

from lightning import Trainer

from inrole.datamodules import HistoryDataModule, PersonaDataModule
from inrole.datamodules.loading.loader import BatchDataset, Loader


def get_test_dataset(trainer: Trainer) -> BatchDataset | None:
    """Return the test dataset of `trainer`, or `None` unless it has exactly one inrole loader."""
    loader = trainer.test_dataloaders
    return loader.batches if isinstance(loader, Loader) and isinstance(loader.batches, BatchDataset) else None


def get_datamodule(trainer: Any) -> PersonaDataModule | HistoryDataModule | None:
    """Return the DataModule of `trainer`, or `None` unless it is one of inrole's for a generator."""
    return trainer.datamodule if isinstance(trainer.datamodule, PersonaDataModule | HistoryDataModule) else None


def describe_test(trainer: Trainer) -> dict[str, Any]:
    """Describe how the model of `trainer` was trained and what inputs it is tested with."""
    data = get_datamodule(trainer)
    module: Any = trainer.lightning_module
    record = module.model.training_record
    is_untrained = not len(record.fingerprints) and not record.unrecorded
    held_out = data.held_out.get("test") if data else {"left_out": 0, "verified": is_untrained}
    shown = data.input_settings if data else {}
    return {"recipe": module.recipe, "shown": shown, "bounded": module.model.is_variational, "held_out": held_out}
