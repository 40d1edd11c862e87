"""Plain `nn.Module`s, the token layout, batches and decoding."""

lazy from inrole.models.base import DialogueModel, Penalty
lazy from inrole.models.generation.config import Decoding
lazy from inrole.models.hf.lora import Lora
lazy from inrole.models.hf.model import HFDialogueModel
lazy from inrole.models.inputs.batch import Batch
lazy from inrole.models.inputs.dialogue import Dialogue
lazy from inrole.models.inputs.histories import EncoderSettings, Past
lazy from inrole.models.inputs.layout import Layout
lazy from inrole.models.judges import ModelVectors, NliJudge
lazy from inrole.models.scratch.adapter import NetworkModel
lazy from inrole.models.scratch.network import Network, NetworkInputs
lazy from inrole.models.scratch.vocabulary import initialize_from_data
lazy from inrole.models.speaker.encoder import SpeakerEncoder

__all__ = [
    "Batch",
    "Decoding",
    "Dialogue",
    "DialogueModel",
    "EncoderSettings",
    "HFDialogueModel",
    "Layout",
    "Lora",
    "ModelVectors",
    "Network",
    "NetworkInputs",
    "NetworkModel",
    "NliJudge",
    "Past",
    "Penalty",
    "SpeakerEncoder",
    "initialize_from_data",
]
