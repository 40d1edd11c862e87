"""Scoring options, and the trivial baselines that any model should beat."""

import heapq
import random
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch

from inrole.evaluation.records import Row, hash_test_data
from inrole.evaluation.vector_file import FileVectors
from inrole.metrics.embedding import WordVectors
from inrole.metrics.meteor import Meteor
from inrole.metrics.overlap import sentence_bleu
from inrole.metrics.persona import Judge
from inrole.metrics.suite import ReplyMetric, Scores, get_speaker_texts, score
from inrole.metrics.words import Split, encode, tokenize
lazy from inrole.models.judges import DEFAULT_JUDGE, BertScore, ModelVectors, NliJudge

DEFINITIONS_VERSION = (
    1  # increment it when a score of the same texts changes, so that old and new runs are not compared
)
SPLITS: dict[str, Split] = {"words": tokenize, "spaces": str.split}
VARIANTS = "bleu:corpus,unsmoothed|rouge_l:beta1.2|cider:d|distinct:pooled|p_cover:msp"
MAX_CONSTANT_CANDIDATES = 300  # candidates for the constant reply; each is scored against all others


@dataclass(frozen=True)
class Scoring:
    """How replies are scored.

    Args:
        tokenisation: `words` lower-cases and splits off punctuation, in any script. `spaces` takes text as it is.
        embeddings: A text file of word vectors, or a Hugging Face model's name. It adds the embedding scores.
        judge: An NLI model's name or directory, or `default`. It adds the C-score.
        judge_reads: Which of the pair is the premise. ORIG's judge takes the persona first.
        wrong_speaker: A test also scores the true replies under someone else's persona or history.
        candidates: A test ranks the candidates for each reply, where the data has them. On a message log, the
            candidates are the speaker's other replies.
        metrics: Custom scores.
        max_ranked: How many replies of a message log are ranked.
        meteor: Adds METEOR. `stems` matches identical words and their stems. `wordnet` also matches synonyms, and
            needs nltk's copy of WordNet.
        bertscore: An encoder's Hugging Face name or directory. It adds BERTScore.
        bertscore_layer: The layer whose hidden states BERTScore compares. By default the last.
    """

    tokenisation: Literal["words", "spaces"] = "words"
    embeddings: str | None = None
    judge: str | None = None
    judge_reads: Literal["reply_first", "persona_first"] = "reply_first"
    wrong_speaker: bool = True
    candidates: bool = True
    metrics: list[ReplyMetric] | None = None
    max_ranked: int = 500
    meteor: Literal["stems", "wordnet"] | None = None
    bertscore: str | None = None
    bertscore_layer: int | None = None

    def __post_init__(self) -> None:
        if self.meteor not in (None, "stems", "wordnet"):
            raise ValueError(f"meteor must be 'stems', 'wordnet' or None, got {self.meteor!r}.")
        if self.bertscore_layer is not None and not self.bertscore:
            raise ValueError(f"bertscore_layer={self.bertscore_layer} needs a model in `bertscore`.")


class Scorer:
    """Loads the word vectors and the models that `scoring` names, and computes scores on `device`."""

    def __init__(self, scoring: Scoring = Scoring(), device: torch.device | str = "cpu") -> None:
        self.device = device
        self.split = SPLITS[scoring.tokenisation]
        self.metrics = scoring.metrics or []
        self.judge: Judge | None = None
        self.vectors: WordVectors | None = None
        self._signature: dict[str, Any] = {
            "tokenisation": scoring.tokenisation,
            "variants": VARIANTS,
            "definitions": DEFINITIONS_VERSION,
            "embeddings": scoring.embeddings,
            "judge": None,
            "meteor": None,
            "bertscore": None,
        }
        if scoring.embeddings and Path(scoring.embeddings).is_file():
            path = Path(scoring.embeddings)
            self.vectors = FileVectors(path)
            self._signature["embeddings"] = f"{path.name} ({path.stat().st_size} bytes)"
        elif scoring.embeddings:
            self.vectors = ModelVectors(scoring.embeddings)
        if scoring.judge:
            name = DEFAULT_JUDGE if scoring.judge == "default" else scoring.judge
            self.judge = NliJudge(name, scoring.judge_reads == "reply_first", device)
            self._signature["judge"] = f"{name} ({scoring.judge_reads})"
        self._library_metrics: list[Meteor | BertScore] = []
        if scoring.meteor:
            self._library_metrics.append(Meteor(scoring.meteor == "wordnet", self.split))
        if scoring.bertscore:
            self._library_metrics.append(BertScore(scoring.bertscore, scoring.bertscore_layer, device))
        self._signature |= {metric.name: metric.signature for metric in self._library_metrics}

    def without_embeddings(self) -> Self:
        """Return a copy that shares this scorer's judge and has no word vectors, METEOR or BERTScore."""
        scorer = copy(self)
        scorer.vectors = None
        scorer._library_metrics = []
        scorer._signature = self._signature | {"embeddings": None, "meteor": None, "bertscore": None}
        return scorer

    def __call__(self, rows: Sequence[Row], training: Iterable[str] | None = None) -> Scores:
        """Score `rows`. The replies in `training` add the fraction of predictions that copy one."""
        return score(
            rows,
            split=self.split,
            vectors=self.vectors,
            judge=self.judge,
            training=training,
            device=self.device,
            metrics=[*self._library_metrics, *self.metrics],
        )

    def build_signature(self, rows: Sequence[Row], decoding: Any = None) -> dict[str, Any]:
        """Return the signature of the scores of `rows`. Scores are comparable if it differs at most in `decoding`."""
        return {
            "data": hash_test_data(rows),
            "count": len(rows),
            **self._signature,
            "decoding": decoding.describe_options() if decoding else None,
        }

    def score_trivial_baselines(self, rows: Sequence[Row], training: Iterable[str] = ()) -> dict[str, dict[str, Any]]:
        """Score three baselines that need no model: a constant reply, the query, and a sentence of the speaker.

        Args:
            rows: The test examples.
            training: The training replies, from which the constant is selected. If empty, the queries are used.
        """
        rng = random.Random(0)
        queries = [row["query"] for row in rows]
        constant = self._find_best_constant(_sample_texts(training, rng) or _sample_texts(queries, rng))
        replies = {"constant reply": [constant] * len(rows), "echo the query": queries}
        if any(map(get_speaker_texts, rows)):
            replies["copy a sentence"] = [rng.choice(sorted(get_speaker_texts(row)) or [""]) for row in rows]
        baselines: dict[str, dict[str, Any]] = {}
        for name, texts in replies.items():
            baseline_rows = [row | {"prediction": text} for row, text in zip(rows, texts, strict=True)]
            baselines[name] = {"scores": self(baseline_rows).summary()}
        baselines["constant reply"]["reply"] = constant
        return baselines

    def _find_best_constant(self, texts: list[str]) -> str:
        """Return the text with the highest mean BLEU-1 against the other `texts`."""
        [encoded] = encode([text[:1000] for text in texts], split=self.split)
        indices = torch.arange(len(texts))
        prediction_indices, reference_indices = torch.cartesian_prod(indices, indices).T
        scores = sentence_bleu(encoded.select_texts(prediction_indices), encoded.select_texts(reference_indices), 1)
        scores = scores.view(len(texts), len(texts)).fill_diagonal_(0)
        return texts[int(scores.sum(1).argmax())]


def _sample_texts(texts: Iterable[str], rng: random.Random) -> list[str]:
    """Sample `texts` uniformly in one pass, without storing them all."""
    return heapq.nsmallest(MAX_CONSTANT_CANDIDATES, texts, key=lambda _: rng.random())
