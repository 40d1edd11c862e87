"""Attention: over a memory, and in a Transformer layer."""

import torch
from torch import Tensor, nn


def compute_attention_weights(queries: Tensor, keys: Tensor, padding_mask: Tensor) -> Tensor:
    """`[B, Q, K]`: scaled dot-product attention weights, which are 0 in a row whose keys are all padding.

    Args:
        queries: `[B, Q, D]`.
        keys: `[B, K, D]`.
        padding_mask: `[B, K]`, false at padding.
    """
    scores: Tensor = (queries * keys.shape[2] ** -0.5) @ keys.mT
    scores = scores.masked_fill(~padding_mask[:, None], torch.finfo(scores.dtype).min)
    has_keys = padding_mask.any(1)[:, None, None]
    return scores.softmax(-1) * has_keys


def read_memory(queries: Tensor, memory: Tensor, padding_mask: Tensor, values: Tensor | None = None) -> Tensor:
    """`[B, Q, D]`: the attention-weighted sum of a memory's values.

    Args:
        queries: `[B, Q, D]`.
        memory: `[B, K, D]`, the keys.
        padding_mask: `[B, K]`, false at padding.
        values: `[B, K, D]`; by default `memory`.
    """
    return compute_attention_weights(queries, memory, padding_mask) @ (memory if values is None else values)


def encode_positions(position_ids: Tensor, width: int) -> Tensor:
    """Sinusoidal encodings of size `width` for `position_ids`: `[...]` to `[..., width]`."""
    angles = position_ids[..., None] * 1e-4 ** torch.linspace(0, 1, width // 2, device=position_ids.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


class MultiHeadAttention(nn.Module):
    """Attention of size `width` with `heads` heads. `pairs` projects keys and values, so that they can be cached."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"heads is {heads}, which does not divide the width of {width}.")
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.pairs = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def forward(self, states: Tensor, key_values: Tensor, attention_mask: Tensor) -> Tensor:
        """`[B, Q, D]`.

        Args:
            states: `[B, Q, D]`, from which the queries are projected.
            key_values: `[B, K, 2D]`, the output of `pairs`.
            attention_mask: Broadcastable to `[B, Q, K]`, true where a query attends to a key.
        """
        queries = self._split_heads(self.query(states))
        keys, values = map(self._split_heads, key_values.chunk(2, 2))
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, attention_mask[:, None])
        result: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return result

    def _split_heads(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, 2, (self.heads, -1)).transpose(1, 2)


class TransformerLayer(nn.Module):
    """A pre-norm Transformer layer.

    Args:
        width: The hidden size.
        heads: The number of attention heads.
        decoder: Add cross-attention over a memory.
    """

    def __init__(self, width: int, heads: int, decoder: bool = False) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3 if decoder else 2))
        self.own = MultiHeadAttention(width, heads)
        self.cross = MultiHeadAttention(width, heads) if decoder else None
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.dropout = nn.Dropout(0.1)

    def forward(self, states: Tensor, padding_mask: Tensor) -> Tensor:
        """As an encoder: `states` `[B, T, D]` and `padding_mask` `[B, T]` to `[B, T, D]`."""
        normed = self.norms[0](states)
        attended = self.own(normed, self.own.pairs(normed), padding_mask[:, None])
        return self._feed_forward(states + self.dropout(attended))

    def decode(self, states: Tensor, kv_cache: Tensor, memory: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """As a decoder. Return `[B, U, D]` and the extended KV cache.

        Args:
            states: `[B, U, D]`.
            kv_cache: `[B, P, 2D]`, the output of `own.pairs` for the earlier tokens.
            memory: `[B, K, 2D]`, the output of `cross.pairs` for the context.
            padding_mask: `[B, K]`, false at the memory's padding.
        """
        assert self.cross
        normed = self.norms[0](states)
        past_length = kv_cache.shape[1]
        kv_cache = torch.cat([kv_cache, self.own.pairs(normed)], 1)
        causal_mask = padding_mask.new_ones(1, states.shape[1], kv_cache.shape[1]).tril(past_length)
        states = states + self.dropout(self.own(normed, kv_cache, causal_mask))
        states = states + self.dropout(self.cross(self.norms[2](states), memory, padding_mask[:, None]))
        return self._feed_forward(states), kv_cache

    def _feed_forward(self, states: Tensor) -> Tensor:
        result: Tensor = states + self.dropout(self.mlp(self.norms[1](states)))
        return result
