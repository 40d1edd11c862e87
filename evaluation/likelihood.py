"""Per-example log-likelihoods of the reference reply and of its distractors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from inrole.datamodules.loading.loader import BatchDataset
from inrole.metrics.ranking import hits_at_1
from inrole.metrics.suite import Scores
from inrole.metrics.words import Split
from inrole.models import Batch, DialogueModel
from inrole.models.generation.ranking import CandidateRanker
from inrole.models.inputs.layout import Row
from inrole.utils.pii import PLACEHOLDER

Measurements = dict[tuple[int, int], dict[str, float]]  # by dialogue and turn


def measure_references(model: DialogueModel, batch: Batch, log_probs: Tensor, split: Split) -> Measurements:
    """Return each reference's negative log-likelihood, token count and word count. EOS is one token and one word.

    Args:
        model: Provides the tokenizer and the EOS token.
        batch: The batch of references.
        log_probs: `[label tokens]`, the log-probability of each of `batch.labels.targets`.
        split: The word tokenizer.
    """
    lengths = batch.labels.reply_indices.bincount(minlength=len(batch.labels.prompt_end_indices)).tolist()
    reply_log_probs = log_probs.cpu().double().split(lengths)
    reply_targets = batch.labels.targets.cpu().split(lengths)
    measurements = {}
    for example, values, targets in zip(batch.examples, reply_log_probs, reply_targets, strict=True):
        ends_with_eos = targets[-1:].tolist() == [model.layout.template.stop]
        if ends_with_eos:
            word_count = len(split(PLACEHOLDER.sub("", example.reference))) + 1
        else:  # the reference was truncated
            word_count = len(split(model.tokenizer.decode(targets)))
        key = (example.dialogue, example.turn)
        measurements[key] = {"nll": -float(values.sum()), "tokens": len(targets), "words": word_count}
    return measurements


def add_columns(scores: Scores, rows: Sequence[Mapping[str, Any]], measurements: Measurements) -> None:
    """Add measurements to `scores` as columns. A missing value, as for a reply without candidates, becomes 0.

    Args:
        scores: Modified in place.
        rows: The predictions from which `scores` was computed.
        measurements: Values by dialogue and turn.
    """
    values = [measurements[row["dialogue"], row["turn"]] for row in rows]
    for name in dict.fromkeys(name for example_values in values for name in example_values):
        scores.columns[name] = torch.tensor(
            [example_values.get(name, 0) for example_values in values], dtype=torch.float64
        )


def rescore_rows(model: DialogueModel, batches: BatchDataset, rows: list[Row], split: Split) -> Measurements:
    """Run the model on `rows`, and return the result of `measure_references`.

    Args:
        model: The model to run.
        batches: Collates the rows.
        rows: The rows to score.
        split: The word tokenizer.
    """
    result: Measurements = {}
    for _, batch in batches.iter_batches(rows, scale=model.get_inference_scale()):
        result |= measure_references(model, batch, model.log_probs(batch.to(model.device)), split)
    return result


def rank_candidates(
    model: DialogueModel, batches: BatchDataset, rows: list[Row], distractors: Mapping[tuple[int, int], list[str]]
) -> Measurements:
    """Return whether each reference has a higher score than its distractors.

    There are three scores: `CandidateRanker`'s, the summed log-probability, and its mean per token.

    Args:
        model: The model to run.
        batches: Collates the rows.
        rows: The rows whose replies are ranked, if they have distractors.
        distractors: By dialogue and turn.
    """
    measurements: Measurements = {}
    rank = CandidateRanker(model)
    rows = [row for row in rows if any((row.dialogue, reply.turn) in distractors for reply in row.replies)]
    for _, batch in batches.iter_batches(rows, scale=model.get_inference_scale()):
        candidates = [
            [example.reference, *distractors[key]] if key in distractors else []
            for example, key in zip(batch.examples, batch.reply_keys, strict=True)
        ]
        for key, values in zip(batch.reply_keys, rank(batch, candidates), strict=True):
            if key not in distractors:
                continue
            scores = torch.stack([values.scores, values.log_probs, values.log_probs / values.token_counts])
            scored_hit, hit, hit_per_token = hits_at_1(scores[:, 0], scores[:, 1:]).tolist()
            measurements[key] = {"ranked": 1, "scored_hit": scored_hit, "hit": hit, "hit_per_token": hit_per_token}
    return measurements
