"""Counting the n-grams of many texts at once, with one sort for each n."""

from typing import NamedTuple

import torch
from torch import Tensor

from inrole.metrics.words import RaggedTokenIds, count_pairs


class NgramCounts(NamedTuple):
    """Sparse counts, with E entries: one for each n-gram and each text index at which any side contains it.

    Attributes:
        ngram_ids: `[E]`, the id of each entry's n-gram.
        text_indices: `[E]`, the index of each entry's text.
        counts: `[sides, E]`, the occurrences of that n-gram in that text on each side.
        distinct_count: The number of distinct n-grams. All `ngram_ids` are below it.
    """

    ngram_ids: Tensor
    text_indices: Tensor
    counts: Tensor
    distinct_count: int


def count_ngrams(max_n: int, *sides: RaggedTokenIds) -> list[NgramCounts]:
    """Return the counts for each n from 1 to `max_n`. No n-gram crosses the end of a text.

    Args:
        max_n: The highest n-gram order.
        *sides: Equally long lists of texts with one vocabulary, such as predictions and references.
    """
    if max_n < 1:
        raise ValueError(f"The n-gram order n must be at least 1, got {max_n}.")
    side_count = len(sides)
    # With the sides of each text adjacent, stable sorts keep an n-gram's occurrences in the order of the texts.
    texts = _interleave_texts(sides)
    interleaved_indices = texts.text_indices.int()
    word_text_indices = interleaved_indices // side_count
    word_side_indices = (interleaved_indices % side_count).byte()
    is_last_word = _mark_changes(interleaved_indices).roll(-1)
    next_word_ids = texts.ids.int().roll(-1).masked_fill_(is_last_word, -1)
    id_bound = int(texts.ids.max()) + 1 if len(texts.ids) else 1

    # Each occurrence of an n-gram has the position of its first word, and a key that equal n-grams share.
    positions = torch.arange(len(texts.ids), dtype=torch.int32, device=texts.ids.device)
    keys = texts.ids
    tables = []
    for n in range(1, max_n + 1):
        keys, order = keys.sort(stable=True)
        positions = positions.index_select(0, order)
        text_indices = word_text_indices.index_select(0, positions)
        is_new_ngram = _mark_changes(keys)
        is_new_entry = is_new_ngram | _mark_changes(text_indices)
        ngram_ids = is_new_ngram.cumsum(0).sub_(1)
        entry_starts = is_new_entry.nonzero().flatten()
        entry_count = len(entry_starts)
        bins = is_new_entry.cumsum(0).sub_(1).add_(word_side_indices.index_select(0, positions), alpha=entry_count)
        tables.append(
            NgramCounts(
                ngram_ids=ngram_ids.index_select(0, entry_starts),
                text_indices=text_indices.index_select(0, entry_starts).long(),
                counts=bins.bincount(minlength=side_count * entry_count).view(side_count, entry_count),
                distinct_count=int(is_new_ngram.count_nonzero()),
            )
        )
        if n < max_n:  # the key of an (n + 1)-gram encodes the n-gram's id and the next word's
            appended_ids = next_word_ids.index_select(0, positions + (n - 1))
            extendable = (appended_ids >= 0).nonzero().flatten()
            positions = positions.index_select(0, extendable)
            keys = ngram_ids.mul_(id_bound).add_(appended_ids).index_select(0, extendable)
    return tables


def _interleave_texts(sides: tuple[RaggedTokenIds, ...]) -> RaggedTokenIds:
    """Return text 0 of each side, then text 1 of each side, and so on."""
    text_count = count_pairs(*sides)
    texts = RaggedTokenIds(torch.cat([side.ids for side in sides]), torch.cat([side.lengths for side in sides]))
    indices = torch.arange(len(sides) * text_count, device=texts.ids.device)
    return texts.select_texts(indices.view(len(sides), text_count).T.flatten())


def _mark_changes(values: Tensor) -> Tensor:
    """Return a mask of the first element of each run of equal, non-negative `values`."""
    return torch.cat([values[:1] >= 0, values[1:] != values[:-1]])
