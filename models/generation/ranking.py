"""The scores behind hits@1 and `Chatbot.score_replies`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

import torch
from torch import Tensor

from inrole.models.base import DialogueModel
from inrole.models.generation.candidates import CandidateScores, score_candidates
from inrole.models.inputs.batch import Batch
from inrole.models.inputs.dialogue import Dialogue

PMI_WEIGHT = 0.3  # beside a ranking head


class CandidateRanker:
    """Scores candidates by their pointwise mutual information with the context, and by any ranking head of `model`.

    The former is `log p(reply | persona, context) - log p(reply)`, which does not favour short or common replies. The
    weights of `model` must not change between calls, since `log p(reply)` is cached.
    """

    def __init__(self, model: DialogueModel) -> None:
        self.model = model
        self._priors: dict[str, float] = {}

    def __call__(self, batch: Batch, candidates: Sequence[Sequence[str]]) -> list[CandidateScores]:
        """As `score_candidates(model, batch, candidates)`, with other `scores`, and without the n-gram cache."""
        # The cache would raise a distractor that is itself in the history.
        batch = replace(batch, speaker=replace(batch.speaker, pools=[]))
        results = score_candidates(self.model, batch, candidates, with_log_probs=True)
        priors = []
        remaining = iter(candidates)
        for row_index, row in enumerate(batch.rows):
            row_candidates = list(islice(remaining, len(row.replies)))
            self._update_priors(batch, row_index, list(chain.from_iterable(row_candidates)))
            priors += [torch.tensor([self._priors[text] for text in texts]) for texts in row_candidates]
        return [self._add_mutual_information(result, prior) for result, prior in zip(results, priors, strict=True)]

    def _add_mutual_information(self, result: CandidateScores, priors: Tensor) -> CandidateScores:
        information = result.log_probs - priors
        if self.model.ranking_head is None:
            return result._replace(scores=information)
        return result._replace(scores=result.scores + PMI_WEIGHT * information)

    def _update_priors(self, batch: Batch, row_index: int, texts: list[str]) -> None:
        """Score `texts` after an empty query and no persona, as the speaker of that row."""
        model = self.model
        if model.history_layout or model.uses_speaker_ids:
            self._priors.clear()
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._priors]
        if not new_texts:
            return
        rows = model.layout.build_rows(model.tokenizer, [Dialogue([], ["", ""])], last_turn_only=True)
        empty_prompt = replace(Batch.collate(model.layout, rows), speaker=batch.speaker.select_rows([row_index]))
        [result] = score_candidates(model, empty_prompt, [new_texts], with_log_probs=True)
        self._priors.update(zip(new_texts, result.log_probs.tolist(), strict=True))
