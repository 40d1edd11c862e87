"""MCP's plots of the embeddings before and after pre-training."""

from typing import Any

from lightning import Callback

from inrole.callbacks.media import log_figure
from inrole.callbacks.paths import write_record_on_rank_zero
lazy from inrole.evaluation import figures

PLOTTED_USERS = 5
PLOTTED_REPLIES = 40
USERS_PER_STEP = 4  # so that a short run does not spend more time on plots than on training


class ProfilePlots(Callback):
    """Logs a PCA of five users' replies, and a histogram of the similarity of users, before and after pre-training.

    It writes `profiles.json` in the log directory, which holds no text and no names.

    Args:
        users: The maximum number of users in the histogram. A short run takes four for each of its steps.

    Attributes:
        results: The content of that file.
    """

    def __init__(self, users: int = 1000) -> None:
        if users < 2:
            raise ValueError(f"users must be at least 2, not {users}.")
        self.users = users
        self.results: dict[str, Any] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.results = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.results:  # a resumed run has it from the checkpoint
            steps = trainer.estimated_stepping_batches
            count = min(self.users, max(PLOTTED_USERS, USERS_PER_STEP * steps)) if steps > 0 else self.users
            self.results = {"count": count, "planes": {}, "similarity": {}}
            self._record_snapshot(trainer, pl_module.encoder, "before")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._record_snapshot(trainer, pl_module.encoder, "after")
        write_record_on_rank_zero(trainer, "profiles", self.results)
        log_figure(trainer, "train/utterances", figures.utterance_pca(self.results["planes"], self.results["users"]))
        log_figure(trainer, "train/user_similarity", figures.user_similarity(self.results["similarity"]))

    def _record_snapshot(self, trainer: Any, encoder: Any, phase: str) -> None:
        speakers = trainer.datamodule.sample_speakers(self.results["count"], PLOTTED_REPLIES)
        plotted_speakers = speakers[:PLOTTED_USERS]
        texts = [text for replies in plotted_speakers for text in replies]
        plane = figures.project_pca(encoder.utterance_vectors(texts))
        self.results["planes"][phase] = plane.tolist()
        self.results["similarity"][phase] = figures.compute_similarity_histogram(
            encoder.profile_vectors(speakers)
        ).tolist()
        self.results["count"] = len(speakers)
        self.results["users"] = [user for user, replies in enumerate(plotted_speakers) for _ in replies]

    def state_dict(self) -> dict[str, Any]:
        return self.results

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.results = state_dict
