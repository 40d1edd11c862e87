"""A cache language model (Kuhn and De Mori 1990) over a speaker's history, which biases the generator's logits.

A token's bias is the weighted sum of four log-ratios, each of what the history shows to what was expected:

    phrases:  log(1 + sum over n of PHRASE_SCALES[n] * c_n / (sum of all c_n + PHRASE_SMOOTHING[n]) / p)
    words:    log((c + a) / (L * f + a)), with a = WORD_SMOOTHING * sqrt(f)
    recency:  log(1 + r / (RECENCY_SMOOTHING * f))
    shapes:   log((s / q + SHAPE_SMOOTHING) / (sum of all s + SHAPE_SMOOTHING))

p is the generator's probability of the token, and f its relative frequency in the training replies. c is its count
among the L tokens of the history, r that count with an exponential decay by age, and c_n its count after the last n
tokens. s is the count of the token's shape after the last token's shape, and q the generator's probability of that
shape. The constants maximize the likelihood of validation replies of `chitchat`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inrole.models.inputs.alternatives import encode_replies
from inrole.models.inputs.batch import Labels
from inrole.models.inputs.layout import Layout
from inrole.models.scratch.vocabulary import DataInitializedModule, TrainingData, count_training_tokens

PHRASE_WEIGHT = 0.48
PHRASE_SCALES = (0.25, 0.57)
PHRASE_SMOOTHING = (3.2, 1.8)
WORD_WEIGHT = 0.39
WORD_SMOOTHING = 100.0
RECENCY_WEIGHT = 0.11
RECENCY_SMOOTHING = 720.0
RECENCY_TOKENS = 150  # the age at which an occurrence counts 1 / e
SHAPE_WEIGHT = 0.13
SHAPE_SMOOTHING = 3.2
COUNT_SMOOTHING = 0.1  # added to each token's count in the training replies
MIN_LOG_PROB = -30.0  # keeps 1 / p finite
CONTEXT_SIZE = 2
MAX_MEMOIZED_TEXTS = 50_000


def get_token_shape(text: str) -> str:
    """The class of a token's `text`: any leading space, and then its letter case, or its first punctuation mark."""
    word = text.lstrip(" ")
    space = " " if word != text else ""
    first = word[:1]
    if first.isdigit():
        return "0"
    if not first.isalpha():
        return space + (first if first.isascii() else "non-ASCII")
    if len(word) > 1 and word.isupper():
        return space + "AA"
    return space + ("A" if first.isupper() else "a")


class NgramTable:
    """The counts of one speaker's history.

    Args:
        token_ids: `[CONTEXT_SIZE + L]`: EOS tokens, and then the replies, each with its EOS token.
        frequencies: `[V]`, each token's relative frequency in the training replies, or None if that is unknown.
        shape_ids: `[V]`, each token's shape, as an index below `shape_count`.
        shape_count: The number of shapes.
    """

    def __init__(self, token_ids: Tensor, frequencies: Tensor | None, shape_ids: Tensor, shape_count: int) -> None:
        self.token_ids = token_ids
        self.shape_ids = shape_ids
        self.vocabulary, self.indices = token_ids[CONTEXT_SIZE:].unique(return_inverse=True)
        self.unigram_bias = 0.0 if frequencies is None else _compute_unigram_bias(token_ids[CONTEXT_SIZE:], frequencies)
        shapes = shape_ids[token_ids[CONTEXT_SIZE - 1 :]]
        transitions = shapes[:-1] * shape_count + shapes[1:]
        self.shape_counts = transitions.bincount(minlength=shape_count**2).view(shape_count, shape_count)

    def compute_bias(self, log_probs: Tensor, contexts: Tensor) -> Tensor:
        """`[n, V]`: each token's bias, given the generator's `log_probs` `[n, V]` and the `contexts` `[n, 2]`."""
        probs = log_probs.clamp(min=MIN_LOG_PROB).exp_()
        bias = self._compute_shape_bias(probs, contexts[:, -1]).add_(self.unigram_bias)
        phrase_bias = self._compute_phrase_bias(probs.index_select(1, self.vocabulary), contexts)
        return bias.index_add_(1, self.vocabulary, phrase_bias)

    def _compute_phrase_bias(self, probs: Tensor, contexts: Tensor) -> Tensor:
        """`[n, U]`, for the U tokens of `vocabulary`, whose `probs` are given."""
        follows_one = contexts[:, 1:] == self.token_ids[1:-1]
        follows_two = follows_one & (contexts[:, :1] == self.token_ids[:-2])
        cache_probs = torch.zeros_like(probs)
        for is_match, scale, smoothing in zip((follows_one, follows_two), PHRASE_SCALES, PHRASE_SMOOTHING, strict=True):
            counts = torch.zeros_like(probs).index_add_(1, self.indices, is_match.to(probs.dtype))
            cache_probs += scale * counts / (counts.sum(1, keepdim=True) + smoothing)
        return PHRASE_WEIGHT * (cache_probs / probs).log1p()

    def _compute_shape_bias(self, probs: Tensor, previous_ids: Tensor) -> Tensor:
        counts = self.shape_counts[self.shape_ids[previous_ids]]
        shape_ids = self.shape_ids.expand_as(probs)
        shape_probs = probs.new_zeros(counts.shape).scatter_add_(1, shape_ids, probs)
        ratios = (counts / shape_probs + SHAPE_SMOOTHING) / (counts.sum(1, keepdim=True) + SHAPE_SMOOTHING)
        return (SHAPE_WEIGHT * ratios.log()).gather(1, shape_ids)


def _compute_unigram_bias(token_ids: Tensor, frequencies: Tensor) -> Tensor:
    """`[V]`: the terms for words and for recency, which do not depend on the context."""
    counts = token_ids.bincount(minlength=len(frequencies))
    smoothing = WORD_SMOOTHING * frequencies.sqrt()
    word_ratios = (counts + smoothing) / (len(token_ids) * frequencies + smoothing)
    ages = torch.arange(len(token_ids), device=token_ids.device).flip(0)
    decays = (-ages / RECENCY_TOKENS).exp().to(frequencies.dtype)
    recent_counts = torch.zeros_like(frequencies).index_add_(0, token_ids, decays)
    recency_ratios = 1 + recent_counts / (RECENCY_SMOOTHING * frequencies)
    return WORD_WEIGHT * word_ratios.log() + RECENCY_WEIGHT * recency_ratios.log()


def apply_ngram_tables(
    tables: Sequence[NgramTable | None], rows: Tensor, contexts: Tensor, logits: Tensor, weight: float = 1.0
) -> Tensor:
    """Return the log-probabilities `[n, V]` with the bias.

    Args:
        tables: The result of `NgramCache.build_tables`.
        rows: `[n]`, each token's index into `tables`. Equal ones are adjacent.
        contexts: `[n, CONTEXT_SIZE]`, the preceding tokens of the reply, padded on the left with the EOS token.
        logits: `[n, V]`, the generator's.
        weight: Multiplies the bias.
    """
    log_probs = logits.log_softmax(-1)
    distinct_rows, counts = rows.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    for row, row_log_probs, row_contexts in zip(
        distinct_rows.tolist(), log_probs.split(sizes), contexts.split(sizes), strict=True
    ):
        table = tables[row]
        if table is not None:
            row_log_probs.add_(table.compute_bias(row_log_probs, row_contexts), alpha=weight)
    return log_probs.log_softmax(-1)


def get_target_contexts(labels: Labels, eos_token_id: int) -> Tensor:
    """`[N, CONTEXT_SIZE]`: the tokens before each target in `labels`, or `eos_token_id` before a reply's start."""
    offsets = labels.get_target_offsets()
    columns = [labels.targets.roll(lag).where(offsets >= lag, eos_token_id) for lag in range(CONTEXT_SIZE, 0, -1)]
    return torch.stack(columns, 1)


class NgramCache(DataInitializedModule):
    """Builds the tables of histories. It has no trained weights, and takes no part in a training step.

    Args:
        reply_count: How many of a speaker's latest replies are counted.
        vocabulary_size: The number of the generator's logits.
        tokenizer, layout: The generator's.
    """

    optional = True
    frequencies: Tensor

    def __init__(self, reply_count: int, vocabulary_size: int, tokenizer: Any, layout: Layout) -> None:
        super().__init__()
        self.reply_count = reply_count
        self.tokenizer = tokenizer
        self.layout = layout
        self.register_buffer("frequencies", torch.zeros(vocabulary_size))
        self._ids_by_text: dict[str, np.ndarray] = {}  # consecutive rows and turns have nearly the same history

    @property
    def is_initialized(self) -> bool:
        return bool(self.frequencies.any())

    def initialize_from_data(self, data: TrainingData) -> None:
        template = self.layout.template
        counts = count_training_tokens(data, self.tokenizer, len(self.frequencies), template.stop, template.reply_lead)
        self.frequencies.copy_((counts + COUNT_SMOOTHING) / (counts + COUNT_SMOOTHING).sum())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_ids_by_text": {}}  # a pickled model holds no history

    def build_tables(self, histories: Sequence[Sequence[str]]) -> list[NgramTable | None]:
        """A table for each of `histories`, or None for an empty one."""
        frequencies = self.frequencies if self.is_initialized else None
        device = self.frequencies.device
        shape_ids = self._shape_ids.to(device)
        shape_count = int(self._shape_ids.max()) + 1
        start = np.full(CONTEXT_SIZE, self.layout.template.stop)
        tables: dict[int, NgramTable] = {}
        for history in histories:
            if history and id(history) not in tables:
                token_ids = np.concatenate([start, *self._encode_texts(history[-self.reply_count :])])
                history_ids = torch.from_numpy(token_ids).to(device)
                tables[id(history)] = NgramTable(history_ids, frequencies, shape_ids, shape_count)
        return [tables.get(id(history)) for history in histories]

    @cached_property
    def _shape_ids(self) -> Tensor:
        """`[V]`, on the CPU. The EOS token has a shape of its own."""
        vocabulary_size = len(self.frequencies)
        texts = self.tokenizer.batch_decode(
            [[token_id] for token_id in range(len(self.tokenizer))], clean_up_tokenization_spaces=False
        )
        texts += [""] * (vocabulary_size - len(texts))
        shapes = [get_token_shape(text) for text in texts[:vocabulary_size]]
        shapes[self.layout.template.stop] = "EOS"
        return torch.from_numpy(np.unique(shapes, return_inverse=True)[1])

    def _encode_texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        if len(self._ids_by_text) > MAX_MEMOIZED_TEXTS:
            self._ids_by_text = {}
        ids_by_text = self._ids_by_text
        new_texts = [text for text in texts if text not in ids_by_text]
        for text, reply_ids in zip(new_texts, encode_replies(self.layout, self.tokenizer, new_texts), strict=True):
            token_ids = np.array([*reply_ids, self.layout.template.stop])
            ids_by_text[text] = token_ids[token_ids >= 0]  # without PII placeholders
        return [ids_by_text[text] for text in texts]
