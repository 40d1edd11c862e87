"""Word overlap between N predictions and their references."""

import math

import torch
from torch import Tensor

from inrole.metrics.ngrams import NgramCounts, count_ngrams
from inrole.metrics.words import (
    RaggedTokenIds,
    count_pairs,
    normalize_convai_word,
    resplit_words,
    sum_by_group,
    to_float64,
)

CIDER_SIGMA = 6


def compute_bleu_counts(
    predictions: RaggedTokenIds, references: RaggedTokenIds, ngram_tables: list[NgramCounts]
) -> Tensor:
    """Return BLEU's sufficient statistics, `[N, 2n + 1]`, which can be summed over pairs.

    The columns are the reference length, then the clipped matches and the predicted k-grams for each k <= n.

    Args:
        predictions: N encoded replies.
        references: N references, encoded with the same vocabulary.
        ngram_tables: `count_ngrams(n, predictions, references)`.
    """
    columns = [references.lengths]
    for k, table in enumerate(ngram_tables):
        clipped_matches = sum_by_group(torch.minimum(*table.counts), table.text_indices, len(references.lengths))
        predicted_counts = (predictions.lengths - k).clamp(min=0)
        columns += [clipped_matches, predicted_counts]
    return torch.stack(columns, 1)


def bleu_from_counts(counts: Tensor, n: int) -> Tensor:
    """BLEU-`n` from the `counts` of `compute_bleu_counts`: brevity penalty times the precisions' geometric mean."""
    counts = to_float64(counts[..., : 2 * n + 1])
    reference_length = counts[..., 0]
    clipped_matches = counts[..., 1::2]
    predicted_counts = counts[..., 2::2].clamp(min=1)
    brevity_penalty = (1 - reference_length / predicted_counts[..., 0]).clamp(max=0).exp()
    precisions = clipped_matches / predicted_counts
    return brevity_penalty * precisions.log().mean(-1).exp()


def bleu(predictions: RaggedTokenIds, references: RaggedTokenIds, n: int = 4) -> Tensor:
    """Corpus BLEU (Papineni et al. 2002), unsmoothed.

    Args:
        predictions: N encoded replies.
        references: N references, encoded with the same vocabulary.
        n: The highest n-gram order.
    """
    counts = compute_bleu_counts(predictions, references, count_ngrams(n, predictions, references))
    return bleu_from_counts(counts.sum(0), n)


def sentence_bleu(predictions: RaggedTokenIds, references: RaggedTokenIds, n: int = 4) -> Tensor:
    """`[N]`: BLEU of each pair, unsmoothed, so 0 without a shared n-gram.

    Args:
        predictions: N encoded replies.
        references: N references, encoded with the same vocabulary.
        n: The highest n-gram order.
    """
    counts = compute_bleu_counts(predictions, references, count_ngrams(n, predictions, references))
    return bleu_from_counts(counts, n)


def cider(
    predictions: RaggedTokenIds, references: RaggedTokenIds, ngram_tables: list[NgramCounts] | None = None
) -> Tensor:
    """`[N]`: CIDEr-D (Vedantam et al. 2015). All values are NaN if no two references differ in an n-gram.

    Args:
        predictions: N encoded replies.
        references: N references, encoded with the same vocabulary. They define the IDF, so pass the whole set.
        ngram_tables: `count_ngrams(4, predictions, references)`, if it is already computed.
    """
    pair_count = count_pairs(predictions, references)
    has_idf = torch.zeros((), dtype=torch.bool, device=references.ids.device)
    similarities = []
    for table in ngram_tables or count_ngrams(4, predictions, references):
        document_frequency = sum_by_group((table.counts[1] > 0).long(), table.ngram_ids, table.distinct_count)
        has_idf |= ((document_frequency > 0) & (document_frequency < pair_count)).any()
        idf = (pair_count / to_float64(document_frequency.clamp(min=1))).log()
        similarities.append(_clipped_tfidf_cosine(table, idf, pair_count))
    # The difference in the number of bigrams, as in COCO's script.
    length_difference = to_float64(predictions.lengths.clamp(min=1) - references.lengths.clamp(min=1))
    length_penalty = (-(length_difference**2) / (2 * CIDER_SIGMA**2)).exp()
    scores = 10 * torch.stack(similarities).mean(0) * length_penalty
    return scores.where(has_idf, math.nan)


def _clipped_tfidf_cosine(table: NgramCounts, idf: Tensor, pair_count: int) -> Tensor:
    """`[N]`: `min(p, r) · r / (|p| |r|)` for the TF-IDF vectors p and r of each prediction and its reference."""
    prediction, reference = table.counts * idf[table.ngram_ids]
    dot_product = sum_by_group(prediction.minimum(reference) * reference, table.text_indices, pair_count)
    prediction_squares = sum_by_group(prediction**2, table.text_indices, pair_count)
    reference_squares = sum_by_group(reference**2, table.text_indices, pair_count)
    return torch.where(dot_product > 0, dot_product / (prediction_squares * reference_squares).sqrt(), 0)


def compute_lcs_lengths(predictions: RaggedTokenIds, references: RaggedTokenIds) -> Tensor:
    """`[N]`: the length of the longest common subsequence of each pair of `predictions` and `references`.

    The dynamic-programming tables of all pairs advance together, one row (prediction word) per step. `cells` is the
    concatenation of their current rows.
    """
    count_pairs(predictions, references)
    # With the longest prediction first, the unfinished pairs are always a prefix.
    order = predictions.lengths.argsort(descending=True)
    prediction_lengths = predictions.lengths[order]
    row_widths = references.lengths[order] + 1
    row_ends = row_widths.cumsum(0)
    pair_indices = torch.repeat_interleave(row_widths)
    row_starts = (row_ends - row_widths)[pair_indices]
    columns = torch.arange(len(pair_indices), device=order.device) - row_starts

    prediction_offsets = predictions.offsets[order][pair_indices]
    reference_offsets = references.offsets[order][pair_indices]
    shifted_reference_ids = torch.cat([references.ids.new_zeros(1), references.ids])
    reference_ids = shifted_reference_ids[reference_offsets + columns].masked_fill(columns == 0, -1)

    # Starting at `row_starts` keeps each pair's values above those of earlier pairs, so one cummax serves all.
    cells = row_starts.clone()
    steps = torch.arange(int(prediction_lengths[0]) if len(order) else 0, device=order.device)
    unfinished_counts = torch.searchsorted(-prediction_lengths, -steps)
    for step, end in enumerate(row_ends[unfinished_counts - 1].tolist()):
        is_match = predictions.ids[prediction_offsets[1:end] + step] == reference_ids[1:end]
        cells[1:end] = torch.maximum(cells[1:end], cells[: end - 1] + is_match).cummax(0).values
    return torch.empty_like(order).scatter_(0, order, (cells - row_starts)[row_ends - 1])


def f_score(matches: Tensor, prediction_lengths: Tensor, reference_lengths: Tensor, beta: float = 1.0) -> Tensor:
    """`[N]`: `(1 + beta^2) P R / (R + beta^2 P)`, or 0 without a match.

    Args:
        matches: `[N]`, the number of matching words.
        prediction_lengths: `[N]`. The precision P is `matches / prediction_lengths`.
        reference_lengths: `[N]`. The recall R is `matches / reference_lengths`.
        beta: The weight of recall. `math.inf` gives the recall.
    """
    alpha = 0 if beta == math.inf else 1 / (1 + beta**2)
    weighted_lengths = alpha * to_float64(prediction_lengths) + (1 - alpha) * to_float64(reference_lengths)
    return torch.where(matches > 0, matches / weighted_lengths, 0)


def rouge_l(predictions: RaggedTokenIds, references: RaggedTokenIds, beta: float = 1.2) -> Tensor:
    """`[N]`: ROUGE-L (Lin 2004).

    Args:
        predictions: N encoded replies.
        references: N references, encoded with the same vocabulary.
        beta: The weight of recall. The default is that of the COCO scripts; 1 gives F1 and `math.inf` recall.
    """
    return f_score(compute_lcs_lengths(predictions, references), predictions.lengths, references.lengths, beta)


def word_f1(predictions: RaggedTokenIds, references: RaggedTokenIds) -> Tensor:
    """`[N]`: the F1 between the word multisets of `predictions` and `references`."""
    counts = compute_bleu_counts(predictions, references, count_ngrams(1, predictions, references))
    return f_score(counts[:, 1], predictions.lengths, references.lengths)


def convai_f1(predictions: RaggedTokenIds, references: RaggedTokenIds) -> Tensor:
    """`[N]`: ConvAI2's F1 of `predictions` against `references`. It ignores case, punctuation and English articles."""
    return word_f1(*resplit_words(normalize_convai_word, predictions, references))
