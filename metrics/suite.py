"""All scores of a set of predictions, in a form that can be resampled."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inrole.metrics import diversity, overlap
from inrole.metrics.embedding import WordVectors, embedding_scores
from inrole.metrics.ngrams import NgramCounts, count_ngrams
from inrole.metrics.persona import Judge, Personas, c_score, compute_persona_covers, encode_personas, persona_f1
from inrole.metrics.words import RaggedTokenIds, Split, encode, to_float64, tokenize

ROW_NAMES = ("dialogue", "turn", "message", "conversation", "author")  # the keys that identify an example
_BLEU_ORDERS = {f"bleu{n}": n for n in (1, 2, 3, 4)}
# The numerator and denominator columns of each score. Any other score is the mean of its own column.
_RATIOS = {
    "perplexity": ("nll", "tokens"),
    "word_perplexity": ("nll", "words"),
    "wrong_speaker_perplexity": ("wrong_speaker_nll", "wrong_speaker_tokens"),
    "hits_at_1": ("scored_hit", "ranked"),
    "hits_at_1_summed": ("hit", "ranked"),
    "hits_at_1_per_token": ("hit_per_token", "ranked"),
    "token_kl": ("audited_kl", "audited_tokens"),
}
_UNDEFINED_REASONS = {
    "cider": "its IDF needs at least two different references",
    "p_cover": "its IDF needs at least two different persona or history sentences",
    "p_cover_dhap": "its IDF needs a persona or history of at least two sentences",
}
_COUNT_COLUMNS = {"examples", "bleu_counts", *(column for pair in _RATIOS.values() for column in pair)}


class ReplyMetric:
    """Base class of a custom score, whose mean is reported as `name`."""

    name: str = ""

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[float] | Tensor:
        """Return one value for each of `rows`, which are the lines of `predictions.jsonl`."""
        raise NotImplementedError


def compute_statistic(name: str, sums: Mapping[str, Tensor]) -> Tensor:
    """Compute the score `name` from `sums`, the columns summed over any examples. Leading dimensions are kept."""
    if name in _BLEU_ORDERS:
        return overlap.bleu_from_counts(sums["bleu_counts"], _BLEU_ORDERS[name])
    numerator, denominator = _RATIOS.get(name, (name, "examples"))
    ratio = sums[numerator] / sums[denominator]
    return ratio.exp() if name in _RATIOS and name.endswith("perplexity") else ratio


@dataclass
class Scores:
    """The scores of N examples.

    Attributes:
        columns: `[N]` scores, and the counts from which corpus BLEU and the perplexities are computed, on the CPU.
        pooled: The scores of the whole set that cannot be computed from sums over examples.
        undefined: The scores that have no value on this set, each with the reason.
    """

    columns: dict[str, Tensor]
    pooled: dict[str, float] = field(default_factory=dict)
    undefined: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The scores that `compute_statistic` can compute from these columns."""
        ratios = [name for name, (numerator, _) in _RATIOS.items() if numerator in self.columns]
        bleus = _BLEU_ORDERS if "bleu_counts" in self.columns else ()
        return [*ratios, *bleus, *(name for name in self.columns if name not in _COUNT_COLUMNS)]

    def summary(self) -> dict[str, float]:
        """Every score of the whole set."""
        sums = {name: column.sum(0) for name, column in self.columns.items()}
        return {name: float(compute_statistic(name, sums)) for name in self.names} | self.pooled


def get_speaker_texts(row: Mapping[str, Any]) -> list[str]:
    """Return the persona and history texts of `row`, with which P-F1 and P-Cover compare its reply."""
    return [*(row.get("persona") or ()), *(row.get("own_history", row.get("history")) or ())]


def score(
    rows: Sequence[Mapping[str, Any]],
    *,
    split: Split = tokenize,
    vectors: WordVectors | None = None,
    judge: Judge | None = None,
    training: Iterable[str] | None = None,
    device: torch.device | str = "cpu",
    metrics: Sequence[ReplyMetric] = (),
) -> Scores:
    """Compute every score that the arguments allow.

    Args:
        rows: Each has a `prediction` and a `reference`, and optionally a `persona` or a `history` as a list of texts.
        split: The word tokenizer.
        vectors: Word vectors. They add the embedding scores.
        judge: An NLI model. It adds the C-score.
        training: The training replies. They add the fraction of predictions that copy one.
        device: The device on which the scores are computed.
        metrics: Custom scores.
    """
    if not rows:
        raise ValueError("There are no predictions to score: rows is empty.")
    texts = [row["prediction"] for row in rows]
    predictions, references = encode(texts, [row["reference"] for row in rows], split=split, device=device)
    ngram_tables = count_ngrams(4, predictions, references)

    columns = {"examples": torch.ones(len(rows))}
    columns |= _compute_overlap_columns(predictions, references, ngram_tables)
    if vectors:
        for name, values in embedding_scores(predictions, references, vectors).items():
            columns[f"embedding_{name}"] = values
    if any("persona" in row or "history" in row for row in rows):
        speaker_texts = [get_speaker_texts(row) for row in rows]
        columns |= _compute_persona_columns(*encode_personas(texts, speaker_texts, split, device))
    if judge and any(row.get("persona") for row in rows):
        columns["c_score"] = c_score(texts, [row.get("persona") or () for row in rows], judge)
    if training is not None:
        columns["copied"] = diversity.copied(texts, training)
        columns["copied_long"] = columns["copied"] & (predictions.lengths.cpu() >= diversity.MIN_LONG_COPY_WORDS)
    columns["length"] = predictions.lengths
    for n in (1, 2):
        columns[f"distinct{n}_per_reply"] = diversity.distinct_per_reply(ngram_tables[n - 1], len(rows))
    columns["repeat_free"] = diversity.is_repeat_free(ngram_tables[3], len(rows))
    pooled = _compute_pooled_scores(predictions, ngram_tables)

    for metric in metrics:
        reserved_names = {*columns, *pooled, *_COUNT_COLUMNS, *_RATIOS, *_BLEU_ORDERS, *ROW_NAMES}
        columns |= _compute_custom_metric(metric, rows, reserved_names)
    undefined = {
        name: reason for name, reason in _UNDEFINED_REASONS.items() if name in columns and columns[name].isnan().any()
    }
    return Scores(
        {name: to_float64(column.cpu()) for name, column in columns.items() if name not in undefined},
        {name: float(value) for name, value in pooled.items()},
        undefined,
    )


def _compute_overlap_columns(
    predictions: RaggedTokenIds, references: RaggedTokenIds, ngram_tables: list[NgramCounts]
) -> dict[str, Tensor]:
    bleu_counts = overlap.compute_bleu_counts(predictions, references, ngram_tables)
    columns = {"bleu_counts": bleu_counts}
    for name, n in _BLEU_ORDERS.items():
        columns[f"sentence_{name}"] = overlap.bleu_from_counts(bleu_counts, n)
    lcs_lengths = overlap.compute_lcs_lengths(predictions, references)
    for name, beta in (("rouge_l", 1.2), ("rouge_l_f1", 1), ("rouge_l_recall", math.inf)):
        columns[name] = overlap.f_score(lcs_lengths, predictions.lengths, references.lengths, beta)
    columns["cider"] = overlap.cider(predictions, references, ngram_tables)
    columns["f1"] = overlap.convai_f1(predictions, references)
    return columns


def _compute_persona_columns(predictions: RaggedTokenIds, personas: Personas) -> dict[str, Tensor]:
    columns = {"p_f1": persona_f1(predictions, personas)}
    for variant, values in compute_persona_covers(predictions, personas).items():
        name = "p_cover" if variant == "msp" else f"p_cover_{variant}"
        columns[name] = values
    return columns


def _compute_pooled_scores(predictions: RaggedTokenIds, ngram_tables: list[NgramCounts]) -> dict[str, Tensor]:
    pooled = {f"distinct{n}": diversity.distinct_pooled(ngram_tables[n - 1]) for n in (1, 2)}
    pooled["distinct2_joined"] = diversity.distinct(predictions, 2, "joined")
    for n, table in enumerate(ngram_tables, 1):
        pooled[f"entropy{n}"] = diversity.entropy_from_counts(table)
    return pooled


def _compute_custom_metric(
    metric: ReplyMetric, rows: Sequence[Mapping[str, Any]], reserved_names: set[str]
) -> dict[str, Tensor]:
    name = metric.name
    class_name = type(metric).__name__
    if not name or name in reserved_names:
        raise ValueError(f"{class_name} needs a `name` that no other score has, not {name!r}.")
    values = torch.as_tensor(metric(rows), dtype=torch.float64)
    if values.shape != (len(rows),) or not values.isfinite().all():
        raise ValueError(f"{class_name} must return one finite number for each of the {len(rows):,} rows.")
    return {name: values}
