"""Memories with a slot for each of a speaker's sentences."""

import torch
from torch import Tensor, nn

from inrole.models.baselines.attention import read_memory
from inrole.models.inputs.token_ids import is_not_padding
from inrole.models.scratch.network import TiedEmbedding


def compute_rarity(tokens: Tensor) -> Tensor:
    """`1 / (1 + ln(1 + tf))` of `tokens`, or 0 for padding. Zipf's law gives tf, as BPE ids follow frequency."""
    frequency = 1e6 / (tokens.clamp(min=0) + 1.0) ** 1.07
    return is_not_padding(tokens) / (1 + frequency.log1p())


def embed_bags(words: TiedEmbedding, texts: Tensor) -> Tensor:
    """`[n, D]`: for each of `texts` `[n, T]`, the sum of its embeddings in `words`, weighted by `compute_rarity`."""
    sums = nn.functional.embedding_bag(
        texts.clamp(min=0), words.weight, mode="sum", per_sample_weights=compute_rarity(texts)
    )
    return sums * words.weight.shape[1] ** 0.5  # type: ignore[no-any-return]


class MemoryNetwork(nn.Module):
    """Each hop adds what it retrieves to the query. Its values are the next hop's keys (Sukhbaatar et al. 2015).

    Args:
        width: The size of a query and of a memory slot.
        hops: The number of hops.
    """

    def __init__(self, width: int, hops: int) -> None:
        super().__init__()
        if hops < 1:
            raise ValueError(f"hops must be at least 1, not {hops}.")
        self.hops = hops
        self.views = nn.Linear(width, (hops + 1) * width, bias=False)

    def forward(self, query: Tensor, memory: Tensor, padding_mask: Tensor) -> Tensor:
        """Map `query` `[B, D]`, `memory` `[B, L, D]` and `padding_mask` `[B, L]` to `[B, D]`."""
        views = torch.tanh(self.views(memory)).chunk(self.hops + 1, 2)
        query = query[:, None]
        for hop in range(self.hops):
            query = query + read_memory(query, views[hop], padding_mask, views[hop + 1])
        return query[:, 0]
