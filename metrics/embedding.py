"""Similarity of word vectors between N predictions and their references (Liu et al. 2016)."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from inrole.metrics.words import RaggedTokenIds, count_pairs, sum_by_group

# Maps n words to `[n, D]`, with zeros for a word that is unknown.
WordVectors = Callable[[Sequence[str]], Tensor]

MAX_BATCH_WORDS = 2**13  # on each side, padding included


def embedding_scores(
    predictions: RaggedTokenIds, references: RaggedTokenIds, vectors: WordVectors
) -> dict[str, Tensor]:
    """Return four `[N]` scores. Unknown words are skipped, and a pair with no known word on one side scores 0.

    `average` is the cosine of the summed vectors. `extrema` is that of each dimension's value of largest magnitude, and
    `extrema_max` that of its signed maximum, as in DHAP. `greedy` is each word's best cosine on the other side,
    averaged over the words and then over both directions.

    Args:
        predictions: N encoded replies.
        references: N references, encoded with the same vocabulary.
        vectors: Maps n words to `[n, D]`, with zeros for an unknown word.
    """
    pair_count = count_pairs(predictions, references)
    embeddings = vectors(predictions.vocabulary).to(predictions.ids.device, torch.float32)
    is_known = embeddings.any(1)
    predictions = _keep_known_words(predictions, is_known)
    references = _keep_known_words(references, is_known)
    scores = {name: embeddings.new_zeros(pair_count) for name in ("average", "extrema", "extrema_max", "greedy")}
    for indices in _iter_length_buckets(predictions, references):
        prediction_vectors, prediction_mask = _pad_vectors(predictions, indices, embeddings)
        reference_vectors, reference_mask = _pad_vectors(references, indices, embeddings)
        pooled_references = _pool_vectors(reference_vectors, reference_mask)
        for name, pooled in _pool_vectors(prediction_vectors, prediction_mask).items():
            scores[name][indices] = torch.cosine_similarity(pooled, pooled_references[name])
        prediction_vectors = nn.functional.normalize(prediction_vectors, dim=2)
        reference_vectors = nn.functional.normalize(reference_vectors, dim=2)
        precision = _greedy_matching(prediction_vectors, reference_vectors, prediction_mask)
        recall = _greedy_matching(reference_vectors, prediction_vectors, reference_mask)
        scores["greedy"][indices] = (precision + recall) / 2
    return scores


def _keep_known_words(texts: RaggedTokenIds, is_known: Tensor) -> RaggedTokenIds:
    keep_mask = is_known[texts.ids]
    return RaggedTokenIds(texts.ids[keep_mask], sum_by_group(keep_mask.long(), texts.text_indices, len(texts.lengths)))


def _iter_length_buckets(predictions: RaggedTokenIds, references: RaggedTokenIds) -> Iterator[Tensor]:
    """Yield the indices of pairs of similar length, without the pairs that have an empty side."""
    has_empty_side = predictions.lengths.minimum(references.lengths) == 0
    lengths = predictions.lengths.maximum(references.lengths).masked_fill(has_empty_side, 0)
    lengths, order = lengths.sort(descending=True)
    pair_count = int(lengths.count_nonzero())
    start = 0
    while start < pair_count:
        end = min(pair_count, start + max(1, MAX_BATCH_WORDS // int(lengths[start])))
        yield order[start:end]
        start = end


def _pad_vectors(texts: RaggedTokenIds, indices: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return vectors `[n, T, D]` and a padding mask `[n, T]`. Padding repeats the last word, to keep the extrema."""
    lengths = texts.lengths[indices, None]
    columns = torch.arange(int(lengths.max()), device=indices.device)
    word_indices = texts.offsets[indices, None] + columns.minimum(lengths - 1)
    return embeddings[texts.ids[word_indices]], columns < lengths


def _pool_vectors(vectors: Tensor, padding_mask: Tensor) -> dict[str, Tensor]:
    minimum = vectors.amin(1)
    maximum = vectors.amax(1)
    return {
        "average": (vectors * padding_mask[..., None]).sum(1),
        "extrema": torch.where(-minimum > maximum, minimum, maximum),
        "extrema_max": maximum,
    }


def _greedy_matching(queries: Tensor, keys: Tensor, padding_mask: Tensor) -> Tensor:
    """The mean over `queries` of the maximum cosine with `keys`. Both are unit vectors, `[n, T, D]`."""
    max_cosines = torch.cat([(chunk @ keys.mT).amax(2) for chunk in queries.split(1024, 1)], 1)
    return (max_cosines * padding_mask).sum(1) / padding_mask.sum(1)
