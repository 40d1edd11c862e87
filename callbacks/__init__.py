"""Lightning callbacks for evaluation, logging and checkpointing."""

from inrole.callbacks.estimate import TimeEstimate
from inrole.callbacks.generation_metrics import GenerationMetrics
from inrole.callbacks.history_length import HistoryLength
from inrole.callbacks.latest import LatestCheckpoint
from inrole.callbacks.matching import UserMatching
from inrole.callbacks.memory import ReuseMemory
from inrole.callbacks.order_audit import OrderAudit
from inrole.callbacks.profile_plots import ProfilePlots
from inrole.callbacks.vectors import VectorWriter

__all__ = [
    "GenerationMetrics",
    "HistoryLength",
    "LatestCheckpoint",
    "OrderAudit",
    "ProfilePlots",
    "ReuseMemory",
    "TimeEstimate",
    "UserMatching",
    "VectorWriter",
]
