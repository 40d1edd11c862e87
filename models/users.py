"""A trained embedding for each speaker."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from inrole.models.scratch.vocabulary import DataInitializedModule, TrainingData
from inrole.utils.pii.pseudonyms import compute_name_hash, is_private_name

SPEAKER_DROPOUT = 0.1  # the fraction of training replies that use only the shared embedding
PRIVATE_HASH_FLAG = 2**60  # flags the hash of a name such as a phone number, which brute force would reverse


class Users(DataInitializedModule):
    """The most frequent authors of the training data each get an embedding. All others share one.

    They are looked up by a hash of their name, so a model serves any log, in whatever order that lists them.

    Args:
        users: The number of authors that get their own embedding.
        width: The embedding size.
    """

    known: Tensor

    def __init__(self, users: int, width: int) -> None:
        super().__init__()
        if users < 1:
            raise ValueError(f"users must be at least 1, not {users}.")
        self.shared = nn.Parameter(torch.randn(width) * 0.1)
        self.own = nn.Parameter(torch.zeros(users, width))  # added to it, so that a rare user stays close
        self.register_buffer("known", torch.zeros(users, dtype=torch.long))

    @property
    def is_initialized(self) -> bool:
        return bool(self.known.any())

    def initialize_from_data(self, data: TrainingData) -> None:
        top_authors = data.count_training_authors().most_common(len(self.known))
        if not top_authors:
            raise ValueError("This network knows speakers by name, so it needs a message log, in HistoryDataModule.")
        self.known[-len(top_authors) :] = _hash_names(name for name, _ in top_authors).sort().values

    @torch.no_grad()
    def erase_private_speakers(self) -> int:
        """Erase the hashes and embeddings of speakers whose names would be redacted. Return their number."""
        is_private = self.known >= PRIVATE_HASH_FLAG
        self.known[is_private] = 0
        self.own[is_private] = 0
        count = int(is_private.sum())
        # The private hashes sorted last, so rolling the zeros to the front keeps `known` sorted.
        self.known = self.known.roll(count)
        self.own.data = self.own.roll(count, 0)
        return count

    def forward(self, authors: Iterable[str | None]) -> Tensor:
        """`[B, D]`: the embedding of each of `authors`."""
        keys = _hash_names(authors).to(self.known.device)
        # A stored hash is marked by the redaction rules that its model was trained with, so try both forms.
        keys = torch.stack([keys, keys ^ PRIVATE_HASH_FLAG])
        indices = torch.searchsorted(self.known, keys).clamp(max=len(self.known) - 1)
        matches = self.known[indices] == keys
        embedding_indices = indices[0].where(matches[0], indices[1])
        is_known = matches.any(0)
        if self.training:
            is_known &= torch.rand(len(is_known), device=keys.device) >= SPEAKER_DROPOUT
        return self.shared + nn.functional.embedding(embedding_indices, self.own) * is_known[:, None]


def _hash_names(names: Iterable[str | None]) -> Tensor:
    return torch.tensor([-1 if name is None else _hash_name(name) for name in names])


def _hash_name(name: str) -> int:
    """Always positive, since 0 marks an unused embedding."""
    return 1 + int.from_bytes(compute_name_hash(name)) + (PRIVATE_HASH_FLAG if is_private_name(name) else 0)
