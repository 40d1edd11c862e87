"""Word vectors from a text file, as GloVe, word2vec and fastText write them."""

from collections.abc import Sequence
from io import TextIOWrapper
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from inrole.datamodules.readers import files
from inrole.datamodules.readers.statistics import ReadStatistics


class FileVectors:
    """Word vectors from the file `path`, with a word and its vector on each line. Only requested words are cached."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._vectors: dict[str, np.ndarray] = {}
        self._requested_words: set[str] = set()
        self._dimension = self._load_vectors(set())

    def __call__(self, words: Sequence[str]) -> Tensor:
        """Return `[len(words), D]`, with zeros for an unknown word. A lowercase word falls back to any other case."""
        new_words = set(words) - self._requested_words
        if new_words:
            self._load_vectors(new_words)
            self._requested_words |= new_words
        vectors = np.zeros((len(words), self._dimension), np.float32)
        for index, word in enumerate(words):
            vectors[index] = self._vectors.get(word, 0)
        if len(words) and not vectors.any():
            raise ValueError(f"{self.path} has a vector for none of the {len(words):,} words, such as {words[0]!r}.")
        return torch.from_numpy(vectors)

    def _load_vectors(self, words: set[str]) -> int:
        """Cache the vectors of `words`, and return their dimension. Without words, stop after the first vector."""
        statistics = ReadStatistics(str(self.path))
        dimension = 0
        with files.open_decompressed(self.path) as stream:
            for line in files.iter_lines(TextIOWrapper(stream, "utf-8-sig", "surrogateescape"), statistics):
                if line.isspace():
                    continue
                word = line.split(None, 1)[0]
                if dimension and word not in words and word.lower() not in words:
                    continue
                numbers = line.split()[1:]
                if not dimension and len(numbers) == 1:  # word2vec's header: the word count and the dimension
                    continue
                dimension = dimension or len(numbers)
                if len(numbers) > dimension:  # an entry of several words
                    continue
                vector = _parse_vector(numbers, dimension)
                if vector is None:
                    raise ValueError(
                        f"Cannot use {self.path}: {statistics.location} is not a word and its vector, as text."
                    )
                if not words:
                    break
                self._vectors[word] = vector
                self._vectors.setdefault(word.lower(), vector)
        if not dimension:
            raise ValueError(f"Cannot use {self.path}: it contains no word vectors.")
        return dimension


def _parse_vector(numbers: list[str], dimension: int) -> np.ndarray | None:
    """Return None unless `numbers` are `dimension` finite floats."""
    if not numbers or len(numbers) != dimension:
        return None
    try:
        vector = np.array(numbers, np.float32)
    except ValueError:
        return None
    return vector if np.isfinite(vector).all() else None
