"""DataModules, their readers and their samplers."""

lazy from inrole.datamodules.contrastive import ContrastiveDataModule
lazy from inrole.datamodules.history import HistoryDataModule
lazy from inrole.datamodules.persona import PersonaDataModule

__all__ = ["ContrastiveDataModule", "HistoryDataModule", "PersonaDataModule"]
