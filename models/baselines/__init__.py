"""The baselines of MCP's table, each after its paper, and the blocks that they share."""

from inrole.models.baselines.dhap import DHAP
from inrole.models.baselines.gpmn import GPMN
from inrole.models.baselines.mmi import AntiLM, BidirectionalMMI
from inrole.models.baselines.per_cvae import PerCVAE
from inrole.models.baselines.persona_wae import PersonaWAE
from inrole.models.baselines.recosa import ReCoSa
from inrole.models.baselines.seq2seq import Seq2Seq
from inrole.models.baselines.speaker import SpeakerModel
from inrole.models.baselines.vhred import VHRED

__all__ = [
    "DHAP",
    "GPMN",
    "VHRED",
    "AntiLM",
    "BidirectionalMMI",
    "PerCVAE",
    "PersonaWAE",
    "ReCoSa",
    "Seq2Seq",
    "SpeakerModel",
]
