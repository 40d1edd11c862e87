"""ORIG's analyses of the persona's order, as part of a test."""

from dataclasses import replace
from typing import Any

from lightning import Callback, Trainer

from inrole.callbacks.distributed import all_gather_objects, log_replicated_scores, shard_by_rank
from inrole.callbacks.generation_metrics import GenerationMetrics
from inrole.callbacks.media import log_figure
from inrole.callbacks.paths import write_record_on_rank_zero
from inrole.callbacks.trainer_utils import describe_test, get_datamodule, get_test_dataset
from inrole.evaluation.audit import Audit, AuditSettings
from inrole.evaluation.scoring import Scorer, Scoring
from inrole.models import Decoding
lazy from inrole.evaluation import figures


class OrderAudit(Callback):
    """After a test, generates each reply again under every order of its persona.

    It logs `audit/*` and two figures, and writes `audit.json` in the log directory.

    Args:
        settings: How much is audited.
        decoding: By default the test's. Sampling is turned off.
        scoring: By default the test's.

    Attributes:
        results: The content of that file.
    """

    def __init__(
        self,
        settings: AuditSettings = AuditSettings(),
        decoding: Decoding | None = None,
        scoring: Scoring | None = None,
    ) -> None:
        self.settings = settings
        self.decoding = decoding
        self.scoring = scoring
        self.results: dict[str, Any] = {}

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        dataset = get_test_dataset(trainer)
        if not dataset:
            raise ValueError("OrderAudit needs PersonaDataModule or HistoryDataModule, or one loader of theirs.")
        decoding = self.decoding or pl_module.decoding or Decoding()
        self._audit = Audit(pl_module.model, dataset, self.settings, decoding)
        test_scorers = [callback.scorer for callback in trainer.callbacks if isinstance(callback, GenerationMetrics)]
        if test_scorers and not self.scoring:
            self._scorer = test_scorers[0].without_embeddings()
        else:
            self._scorer = Scorer(replace(self.scoring or Scoring(), embeddings=None), pl_module.device)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        local_results = self._audit.run(shard_by_rank(trainer, self._audit.rows), bool(trainer.progress_bar_callback))
        all_results = all_gather_objects(trainer, local_results)
        data = get_datamodule(trainer)
        mask_private = data is None or data.mask_private
        self.results = describe_test(trainer) | self._audit.summary(all_results, self._scorer, mask_private)
        write_record_on_rank_zero(trainer, "audit", self.results)
        scalars = dict(self.results["sensitivity"])
        for name, score in self.results["scores"].items():
            scalars |= {
                f"{name}_{statistic}": score[statistic]
                for statistic in ("worst", "best", "mean", "variance")
                if statistic in score
            }
        log_replicated_scores(pl_module, {f"audit/{name}": value for name, value in scalars.items()})
        log_figure(trainer, "audit/order_scores", figures.order_scores({"model": self.results}))
        log_figure(trainer, "audit/token_kl", figures.token_kl({"model": self.results}))
