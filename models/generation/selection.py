"""Generating `best_of` candidates for a reply, and selecting among them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain

import torch
from torch import Tensor, nn

from inrole.metrics.diversity import find_long_copies
from inrole.metrics.overlap import convai_f1
from inrole.metrics.words import encode
from inrole.models.base import DialogueModel, PrefillOutput
from inrole.models.generation.candidates import score_candidates
from inrole.models.generation.config import Decoding
from inrole.models.inputs.batch import Batch
from inrole.models.speaker.conditioner import RETRIEVAL_POOL_SIZE
from inrole.models.speaker.encoder import SpeakerEncoder


def generate_best_replies(prefill_output: PrefillOutput, decoding: Decoding) -> list[list[str]]:
    """Return `decoding.num_return_sequences` texts for each reply of `prefill_output`, the best first.

    A candidate that is empty, truncated or a long copy from the speaker's history comes after all that are not.
    """
    model = prefill_output.model
    batch = prefill_output.batch
    count = decoding.candidate_count
    sequences = prefill_output.generate_ids(replace(decoding, num_return_sequences=count))
    candidates = [list(texts) for texts in batched(map(model.decode_tokens, sequences), count, strict=True)]
    if not decoding.selects:
        return candidates

    is_truncated = torch.tensor([len(token_ids) >= decoding.max_new_tokens for token_ids in sequences]).view(-1, count)
    pools = _get_reply_pools(batch)
    scores = compute_selection_scores(model, batch, candidates, decoding)
    selected = []
    for texts, reply_scores, is_incomplete, pool in zip(candidates, scores, is_truncated, pools, strict=True):
        is_copy = find_long_copies(texts, pool)
        keys = [(bool(is_copy[i]), not texts[i], bool(is_incomplete[i]), -float(reply_scores[i])) for i in range(count)]
        ranking = sorted(range(count), key=keys.__getitem__)
        selected.append([texts[index] for index in ranking[: decoding.num_return_sequences]])
    return selected


def compute_selection_scores(
    model: DialogueModel, batch: Batch, candidates: list[list[str]], decoding: Decoding
) -> Tensor:
    """`[R, K]`: the weighted sum of the scores that `model` has for the K `candidates` of each reply of `batch`."""
    total = torch.zeros(len(candidates), decoding.candidate_count)
    encoder = model.speaker.encoder if model.speaker else None
    has_profile = torch.zeros(len(candidates), dtype=torch.bool)
    if encoder and decoding.profile_weight and batch.speaker.pools:
        start = 0
        for row, pool in zip(batch.rows, batch.speaker.pools, strict=True):  # a row's replies share one profile
            replies = slice(start, start + len(row.replies))
            texts = list(chain.from_iterable(candidates[replies]))
            similarities = compute_profile_similarity(encoder, texts, pool[-RETRIEVAL_POOL_SIZE:])
            total[replies] += decoding.profile_weight * similarities.view_as(total[replies])
            has_profile[replies] = bool(pool)
            start = replies.stop

    if decoding.consensus_weight:
        total += decoding.consensus_weight * compute_consensus(candidates)

    has_ranking = bool(model.ranking_head and decoding.ranking_weight)
    has_score = has_profile | bool(has_ranking or decoding.consensus_weight)
    # A reply that has no other score is selected by its likelihood.
    likelihood_weights = [decoding.likelihood_weight or float(not flag) for flag in has_score]
    if has_ranking or any(likelihood_weights):
        for index, values in enumerate(score_candidates(model, batch, candidates, any(likelihood_weights))):
            if has_ranking:
                total[index] += decoding.ranking_weight * values.scores
            if likelihood_weights[index]:
                total[index] += likelihood_weights[index] * values.log_probs / values.token_counts
    return total


def compute_consensus(candidates: Sequence[Sequence[str]]) -> Tensor:
    """`[R, K]`: the mean word F1 of each of `candidates` with the K - 1 others for the same reply."""
    [words] = encode(list(chain.from_iterable(candidates)))
    text_indices = torch.arange(len(words.lengths)).view(len(candidates), -1)
    count = text_indices.shape[1]
    first, second = torch.triu_indices(count, count, offset=1)  # F1 is symmetric, so each pair is scored once
    first_texts = words.select_texts(text_indices[:, first].flatten())
    second_texts = words.select_texts(text_indices[:, second].flatten())
    pair_scores = convai_f1(first_texts, second_texts).float().view(len(candidates), -1)
    totals = torch.zeros(text_indices.shape).index_add_(1, first, pair_scores).index_add_(1, second, pair_scores)
    return totals / (count - 1)


def compute_profile_similarity(encoder: SpeakerEncoder, texts: Sequence[str], history: Sequence[str]) -> Tensor:
    """`[len(texts)]`: the cosine of each text's vector from `encoder` with the mean profile of all of `history`."""
    if not history:
        return torch.zeros(len(texts))
    window = encoder.settings.history
    windows = [history[max(0, end - window) : end] for end in range(len(history), 0, -window)]
    weights = torch.tensor([float(len(replies)) for replies in windows])
    profile = nn.functional.normalize(weights @ encoder.profile_vectors(windows), dim=0)
    return encoder.utterance_vectors(texts) @ profile


def _get_reply_pools(batch: Batch) -> list[list[str]]:
    pools = batch.speaker.pools or [[]] * len(batch.rows)
    return [pool for row, pool in zip(batch.rows, pools, strict=True) for _ in row.replies]
