"""Overlap and entailment between N replies and their speakers' personas or histories."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from inrole.metrics.overlap import word_f1
from inrole.metrics.words import (
    RaggedTokenIds,
    Split,
    encode,
    keep_content_word,
    resplit_words,
    sum_by_group,
    to_float64,
    tokenize,
)

CoverVariant = Literal["msp", "dhap", "percvae"]
# Maps M replies and M persona sentences to `[M]`: 1 for entailment, 0 for neutral and -1 for contradiction.
Judge = Callable[[Sequence[str], Sequence[str]], Tensor]


class Personas(NamedTuple):
    """N lists of sentences, with each distinct sentence stored once.

    Attributes:
        sentences: The distinct sentences.
        sentence_indices: `[counts.sum()]`, the concatenated lists, as indices into `sentences`.
        counts: `[N]`, the number of sentences in each list.
    """

    sentences: RaggedTokenIds
    sentence_indices: Tensor
    counts: Tensor


def encode_personas(
    predictions: Sequence[str],
    personas: Sequence[Sequence[str]],
    split: Split = tokenize,
    device: torch.device | str = "cpu",
) -> tuple[RaggedTokenIds, Personas]:
    """Encode replies and their personas with one vocabulary.

    Args:
        predictions: N replies.
        personas: For each reply, the sentences of its speaker's persona or history.
        split: The word tokenizer.
        device: The device of the returned tensors.
    """
    if len(predictions) != len(personas):
        raise ValueError(f"predictions and personas must be equally long, got {len(predictions)} and {len(personas)}.")
    sentence_lists = [split_persona(persona) for persona in personas]
    sentence_to_index: dict[str, int] = {}
    indices = [sentence_to_index.setdefault(text, len(sentence_to_index)) for texts in sentence_lists for text in texts]
    counts = [len(texts) for texts in sentence_lists]
    encoded, sentences = encode(predictions, list(sentence_to_index), split=split, device=device)
    return encoded, Personas(sentences, encoded.ids.new_tensor(indices), encoded.ids.new_tensor(counts))


def split_persona(persona: Sequence[str]) -> list[str]:
    """Return the non-blank sentences of `persona`. A string is split into lines."""
    return [text for text in (persona.split("\n") if isinstance(persona, str) else persona) if text.strip()]


def persona_f1(predictions: RaggedTokenIds, personas: Personas) -> Tensor:
    """`[N]`: P-F1, the F1 between the word sets of `predictions` and `personas`, without stop words and punctuation."""
    predictions, sentences = resplit_words(keep_content_word, predictions, personas.sentences)
    persona_texts = sentences.select_texts(personas.sentence_indices).concatenate_texts(personas.counts)
    return word_f1(predictions.deduplicate_words(), persona_texts.deduplicate_words())


def persona_cover(predictions: RaggedTokenIds, personas: Personas, variant: CoverVariant = "msp") -> Tensor:
    """`[N]`: P-Cover, the weight of the words that a reply shares with its best sentence.

    | Variant | A word's weight | The sum is divided by |
    |---|---|---|
    | `msp` | IDF over the distinct sentences of all personas | the reply's words |
    | `dhap` | IDF over this persona's sentences | nothing |
    | `percvae` | `1 / (1 + ln(1 + 1e6 / rank^1.07))`, ranked over those sentences | the shared words |

    All values are NaN if the IDF is undefined, which is when it is always over a single sentence.

    Args:
        predictions: N replies, from `encode_personas`.
        personas: Their personas, from the same call.
        variant: A row of the table above.
    """
    if variant not in get_args(CoverVariant):
        raise ValueError(f"P-Cover's variant must be one of {get_args(CoverVariant)}, got {variant!r}.")
    return compute_persona_covers(predictions, personas)[variant]


def compute_persona_covers(predictions: RaggedTokenIds, personas: Personas) -> dict[CoverVariant, Tensor]:
    """Return every variant of `persona_cover(predictions, personas)`. Finding the shared words is most of the cost."""
    vocabulary_size = len(predictions.vocabulary)
    distinct_sentences = personas.sentences.deduplicate_words()
    sentences = distinct_sentences.select_texts(personas.sentence_indices)
    sentence_to_reply = torch.repeat_interleave(personas.counts)
    word_to_sentence = sentences.text_indices

    # One entry for each word of a persona sentence that also occurs in the reply.
    keys = sentence_to_reply[word_to_sentence] * vocabulary_size + sentences.ids
    is_shared = torch.isin(keys, predictions.text_indices * vocabulary_size + predictions.ids)
    word_ids = sentences.ids[is_shared]
    sentence_indices = word_to_sentence[is_shared]
    reply_indices = sentence_to_reply[sentence_indices]

    def score_best_sentence(word_weights: Tensor) -> Tensor:
        scores = sum_by_group(word_weights, sentence_indices, len(sentence_to_reply))
        return scores.new_zeros(len(personas.counts)).scatter_reduce_(0, sentence_to_reply, scores, "amax")

    document_frequency = distinct_sentences.ids.bincount(minlength=vocabulary_size)
    corpus_idf = (len(distinct_sentences.lengths) / to_float64(document_frequency[word_ids])).log()
    msp = score_best_sentence(corpus_idf / predictions.lengths[reply_indices])

    _, key_indices, key_counts = keys[is_shared].unique(return_inverse=True, return_counts=True)
    persona_idf = (to_float64(personas.counts[reply_indices]) / key_counts[key_indices]).log()
    dhap = score_best_sentence(persona_idf)

    # Words of equal frequency share a rank.
    ranks = 1 + vocabulary_size - torch.searchsorted(document_frequency.sort().values, document_frequency, right=True)
    zipf_weights = 1 / (1 + (1e6 / to_float64(ranks[word_ids]) ** 1.07).log1p())
    percvae = score_best_sentence(zipf_weights / sentence_indices.bincount()[sentence_indices])

    # An IDF over one sentence is 0 for every word, so it would score a perfect copy as 0.
    if len(distinct_sentences.lengths) == 1:
        msp.fill_(math.nan)
    if len(sentence_to_reply) and personas.counts.max() == 1:
        dhap.fill_(math.nan)
    return {"msp": msp, "dhap": dhap, "percvae": percvae}


def c_score(predictions: Sequence[str], personas: Sequence[Sequence[str]], judge: Judge) -> Tensor:
    """`[N]`: C-score (Madotto et al. 2019), the persona sentences that a reply entails minus those it contradicts.

    Args:
        predictions: N replies.
        personas: For each reply, the sentences of its persona.
        judge: An NLI model. It maps M replies and M sentences to `[M]`: 1, 0 or -1.
    """
    reply_indices = []
    sentences = []
    for index, (_, persona) in enumerate(zip(predictions, personas, strict=True)):
        for sentence in split_persona(persona):
            reply_indices.append(index)
            sentences.append(sentence)
    labels = judge([predictions[index] for index in reply_indices], sentences).long()
    return sum_by_group(labels, labels.new_tensor(reply_indices), len(predictions))
