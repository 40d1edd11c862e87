"""torchmetrics classes. Neither the batch size nor the number of processes changes a score."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from inrole.metrics import diversity, overlap, persona
from inrole.metrics.embedding import WordVectors, embedding_scores
from inrole.metrics.ngrams import count_ngrams
from inrole.metrics.ranking import hits_at_1
from inrole.metrics.words import encode, tokenize

Texts = Sequence[str]


class _MeanMetric(Metric):
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def _accumulate_values(self, values: Tensor, count: int | None = None) -> None:
        self.total = self.total + values.sum().to(self.total)
        self.count = self.count + (values.numel() if count is None else count)

    def compute(self) -> Tensor:
        return self.total / self.count


class _CorpusMetric(Metric):
    """Stores its texts as bytes until `compute`, because torchmetrics syncs only tensor states between ranks."""

    full_state_update = False
    text_bytes: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("text_bytes", [], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        super().reset()
        # A rank without updates must also sync a uint8 tensor.
        self.text_bytes.append(torch.empty(0, dtype=torch.uint8, device=self.device))

    def _store_texts(self, *columns: Sequence[Any]) -> None:
        if any(isinstance(column, str) for column in columns):
            raise ValueError("Each argument of `update` must be a list, got a str.")
        lengths = [len(column) for column in columns]
        if len(set(lengths)) > 1:
            raise ValueError(f"The arguments of `update` must be equally long, got lengths {lengths}.")
        line = bytearray(json.dumps([list(column) for column in columns]).encode() + b"\n")
        self.text_bytes.append(torch.frombuffer(line, dtype=torch.uint8).to(self.device))

    def _get_column(self, index: int) -> list[Any]:
        lines = dim_zero_cat(self.text_bytes).cpu().numpy().tobytes().splitlines()
        return [item for line in lines for item in json.loads(line)[index]]


class Perplexity(_MeanMetric):
    """Perplexity per token, from the `log_probs` of the reference tokens."""

    def update(self, log_probs: Tensor) -> None:
        self._accumulate_values(-log_probs)

    def compute(self) -> Tensor:
        return super().compute().exp()


class WordPerplexity(Perplexity):
    """Perplexity per word, which is comparable across tokenizers. Each reference's EOS token counts as a word."""

    def update(self, log_probs: Tensor, references: Texts) -> None:  # type: ignore[override]
        self._accumulate_values(-log_probs, sum(len(tokenize(text)) + 1 for text in references))


class HitsAt1(_MeanMetric):
    """The fraction of true replies that score above all their distractors."""

    def update(self, true: Tensor, distractors: Tensor) -> None:
        self._accumulate_values(hits_at_1(true, distractors))


class Bleu(Metric):
    """Corpus BLEU of predictions against references, with n-grams up to order `n`."""

    full_state_update = False
    counts: Tensor

    def __init__(self, n: int = 4) -> None:
        super().__init__()
        self.n = n
        self.add_state("counts", torch.zeros(2 * n + 1, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: Texts, references: Texts) -> None:
        prediction_ids, reference_ids = encode(predictions, references, device=self.device)
        ngram_tables = count_ngrams(self.n, prediction_ids, reference_ids)
        self.counts = self.counts + overlap.compute_bleu_counts(prediction_ids, reference_ids, ngram_tables).sum(0)

    def compute(self) -> Tensor:
        return overlap.bleu_from_counts(self.counts, self.n)


class SentenceBleu(_MeanMetric):
    """The mean of each pair's unsmoothed BLEU, with n-grams up to order `n`."""

    def __init__(self, n: int = 4) -> None:
        super().__init__()
        self.n = n

    def update(self, predictions: Texts, references: Texts) -> None:
        prediction_ids, reference_ids = encode(predictions, references, device=self.device)
        self._accumulate_values(overlap.sentence_bleu(prediction_ids, reference_ids, self.n))


class RougeL(_MeanMetric):
    """The mean ROUGE-L. A `beta` of 1 gives F1, and `math.inf` recall."""

    def __init__(self, beta: float = 1.2) -> None:
        super().__init__()
        self.beta = beta

    def update(self, predictions: Texts, references: Texts) -> None:
        prediction_ids, reference_ids = encode(predictions, references, device=self.device)
        self._accumulate_values(overlap.rouge_l(prediction_ids, reference_ids, self.beta))


class ConvAIF1(_MeanMetric):
    """The mean F1 of the ConvAI2 challenge."""

    def update(self, predictions: Texts, references: Texts) -> None:
        self._accumulate_values(overlap.convai_f1(*encode(predictions, references, device=self.device)))


class PersonaF1(_MeanMetric):
    """The mean P-F1 of predictions against personas, without stop words and punctuation."""

    def update(self, predictions: Texts, personas: Sequence[Texts]) -> None:
        self._accumulate_values(persona.persona_f1(*persona.encode_personas(predictions, personas, device=self.device)))


class CScore(_MeanMetric):
    """The mean C-score under the NLI model `judge`, such as `inrole.models.NliJudge()`."""

    def __init__(self, judge: persona.Judge) -> None:
        super().__init__()
        self.judge = judge

    def update(self, predictions: Texts, personas: Sequence[Texts]) -> None:
        self._accumulate_values(persona.c_score(predictions, personas, self.judge))


class Cider(_CorpusMetric):
    """The mean CIDEr-D, with the IDF of all references. It is NaN unless two references differ."""

    def update(self, predictions: Texts, references: Texts) -> None:
        self._store_texts(predictions, references)

    def compute(self) -> Tensor:
        prediction_ids, reference_ids = encode(self._get_column(0), self._get_column(1), device=self.device)
        return overlap.cider(prediction_ids, reference_ids).mean()


class EmbeddingSimilarity(_CorpusMetric):
    """The mean of one of `embedding_scores`.

    Args:
        vectors: Maps words to their vectors, such as `inrole.models.ModelVectors(name)`.
        kind: The key of `embedding_scores` to report.
    """

    def __init__(
        self, vectors: WordVectors, kind: Literal["average", "extrema", "extrema_max", "greedy"] = "average"
    ) -> None:
        super().__init__()
        self.vectors = vectors
        self.kind = kind

    def update(self, predictions: Texts, references: Texts) -> None:
        self._store_texts(predictions, references)

    def compute(self) -> Tensor:
        prediction_ids, reference_ids = encode(self._get_column(0), self._get_column(1), device=self.device)
        return embedding_scores(prediction_ids, reference_ids, self.vectors)[self.kind].mean()


class PersonaCover(_CorpusMetric):
    """The mean P-Cover, with the word weights of all personas. `variant` is as in `persona_cover`."""

    def __init__(self, variant: persona.CoverVariant = "msp") -> None:
        super().__init__()
        self.variant = variant

    def update(self, predictions: Texts, personas: Sequence[Texts]) -> None:
        self._store_texts(predictions, personas)

    def compute(self) -> Tensor:
        prediction_ids, personas = persona.encode_personas(self._get_column(0), self._get_column(1), device=self.device)
        return persona.persona_cover(prediction_ids, personas, self.variant).mean()


class _PredictionCorpusMetric(_CorpusMetric):
    def update(self, predictions: Texts) -> None:
        self._store_texts(predictions)


class Distinct(_PredictionCorpusMetric):
    """Distinct-n for n-grams of order `n`. The `variant` `joined` depends on the order of the replies."""

    def __init__(self, n: int = 1, variant: diversity.DistinctVariant = "pooled") -> None:
        super().__init__()
        self.n = n
        self.variant = variant

    def compute(self) -> Tensor:
        return diversity.distinct(encode(self._get_column(0), device=self.device)[0], self.n, self.variant).mean()


class Entropy(_PredictionCorpusMetric):
    """Entropy of the n-grams of order `n`, in nats."""

    def __init__(self, n: int = 4) -> None:
        super().__init__()
        self.n = n

    def compute(self) -> Tensor:
        return diversity.entropy(encode(self._get_column(0), device=self.device)[0], self.n)


class Copied(_PredictionCorpusMetric):
    """The fraction of predictions that repeat one of `training_replies`."""

    def __init__(self, training_replies: Iterable[str]) -> None:
        super().__init__()
        self.training_replies = list(training_replies)

    def compute(self) -> Tensor:
        return diversity.copied(self._get_column(0), self.training_replies).float().mean().to(self.device)
