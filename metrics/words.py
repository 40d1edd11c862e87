"""Word tokenization and encoding, identical for every metric and script."""

import string
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor

# Scripts that are written without spaces count a character as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[^\W{_UNSPACED}]+(?:'[^\W{_UNSPACED}]+)*|(?=\S)\X")
_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")

Split = Callable[[str], list[str]]

STOP_WORDS = frozenset(
    regex.findall(
        r"\S+",
        """
        i me my mine myself we us our ours you your yours he him his she her hers it its they them their theirs
        i'm i've i'd i'll you're you've it's that's he's she's we're they're don't doesn't didn't can't won't isn't
        a an the this that these those some any all each both no not nor
        am is are was were be been being do does did have has had will would can could shall should may might must
        and or but if so because as than then while
        of to in on at by for with from about into over under up down out off
        what which who whom when where why how there here very too just also
        的 了 是 在 我 你 他 她 它 们 和 也 就 都 这 那 吗 呢 吧 啊
        """,
    )
)


class RaggedTokenIds(NamedTuple):
    """Texts of different lengths as concatenated word ids, without padding.

    Attributes:
        ids: `[total words]`, indices into `vocabulary`.
        lengths: `[texts]`, the number of words in each text.
        vocabulary: The word of each id.
    """

    ids: Tensor
    lengths: Tensor
    vocabulary: Sequence[str] = ()

    @property
    def text_indices(self) -> Tensor:
        """`[total words]`: the index of the text that contains each word."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.ids))

    @property
    def offsets(self) -> Tensor:
        """`[texts]`: the index in `ids` of each text's first word."""
        return self.lengths.cumsum(0) - self.lengths

    def select_texts(self, indices: Tensor) -> RaggedTokenIds:
        """Return the texts at `indices`, which may repeat."""
        lengths = self.lengths.index_select(0, indices)
        offset_shifts = self.offsets.index_select(0, indices).sub_(lengths.cumsum(0)).add_(lengths)  # old minus new
        word_indices = offset_shifts.repeat_interleave(lengths)
        word_indices += torch.arange(len(word_indices), device=word_indices.device)
        return RaggedTokenIds(self.ids.index_select(0, word_indices), lengths, self.vocabulary)

    def concatenate_texts(self, counts: Tensor) -> RaggedTokenIds:
        """Concatenate the first `counts[0]` texts into one, the next `counts[1]` into another, and so on."""
        return self._replace(lengths=sum_by_group(self.lengths, torch.repeat_interleave(counts), len(counts)))

    def deduplicate_words(self) -> RaggedTokenIds:
        """Return each text's distinct words, sorted by id."""
        id_bound = int(self.ids.max()) + 1 if len(self.ids) else 1
        keys = (self.text_indices * id_bound + self.ids).unique()
        lengths = (keys // id_bound).bincount(minlength=len(self.lengths))
        return RaggedTokenIds(keys % id_bound, lengths, self.vocabulary)


def sum_by_group(values: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the sum of the values in each group, `[group_count, ...]`.

    Args:
        values: `[N, ...]`.
        group_indices: `[N]`, the group of each value.
        group_count: The number of groups.
    """
    return values.new_zeros(group_count, *values.shape[1:]).index_add_(0, group_indices, values)


def to_float64(values: Tensor) -> Tensor:
    """Cast `values` to float64, or to float32 on MPS, which has no float64."""
    return values.float() if values.is_mps else values.double()


def count_pairs(*sides: RaggedTokenIds) -> int:
    """Return the number of texts in each of `sides`. Raise ValueError if they differ."""
    text_counts = [len(side.lengths) for side in sides]
    if len(set(text_counts)) > 1:
        raise ValueError(f"predictions and references must be equally long, got lengths {text_counts}.")
    return text_counts[0]


def tokenize(text: str) -> list[str]:
    """Split `text` into lowercase words and punctuation marks. An apostrophe inside a word does not split it."""
    normalized = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return [word for chunk in normalized.split() for word in _WORD.findall(chunk)]


def keep_content_word(word: str) -> list[str]:
    """Return `[word]`, or `[]` for a stop word or a punctuation mark."""
    return [word] if word.lower() not in STOP_WORDS and word[0].isalnum() else []


def normalize_convai_word(word: str) -> list[str]:
    """Normalize `word` as ConvAI2 does: lowercase it, split it at punctuation, and drop English articles."""
    return [part for part in _PUNCTUATION.sub(" ", word.lower()).split() if part not in ("a", "an", "the")]


def encode(*sides: Sequence[str], split: Split = tokenize, device: torch.device | str = "cpu") -> list[RaggedTokenIds]:
    """Encode lists of texts with one shared vocabulary.

    Args:
        *sides: Lists of texts, such as predictions and references. The result has one item for each.
        split: The word tokenizer. It is called once for each distinct run of non-whitespace characters.
        device: The device of the returned tensors.
    """
    if any(isinstance(side, str) for side in sides):
        raise ValueError("Each side must be a list of texts, got a str.")
    return resplit_words(split, *_index_words([map(str.split, side) for side in sides], device))


def resplit_words(split: Split, *sides: RaggedTokenIds) -> list[RaggedTokenIds]:
    """Replace each word of `sides`, which share a vocabulary, by the zero or more words that `split` returns for it."""
    [subwords] = _index_words([map(split, sides[0].vocabulary)], sides[0].ids.device)
    return [subwords.select_texts(side.ids).concatenate_texts(side.lengths) for side in sides]


def _index_words(sides: list[Iterable[list[str]]], device: torch.device | str) -> list[RaggedTokenIds]:
    word_to_id: dict[str, int] = defaultdict(count().__next__)
    tensors = []
    for side in sides:
        ids: list[int] = []
        lengths = []
        for words in side:
            ids += map(word_to_id.__getitem__, words)
            lengths.append(len(words))
        tensors.append([torch.from_numpy(np.array(values, np.int64)).to(device) for values in (ids, lengths)])
    vocabulary = list(word_to_id)
    return [RaggedTokenIds(ids, lengths, vocabulary) for ids, lengths in tensors]
