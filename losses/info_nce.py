"""The contrastive loss of MCP's first stage (Huang et al., Findings of EMNLP 2022)."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from inrole.losses.base import PairLoss

MIN_TEMPERATURE = 0.01  # a trainable temperature would otherwise decrease without bound once the pairs are separated


def compute_cosines(anchors: Tensor, candidates: Tensor) -> Tensor:
    """Return the cosine similarities `[N, M]` of `anchors` `[N, D]` and `candidates` `[M, D]`.

    They are computed in at least float32, because dividing by the temperature magnifies rounding errors.
    """
    with torch.autocast(anchors.device.type, enabled=False):
        dtype = torch.promote_types(anchors.dtype, torch.float32)
        return nn.functional.normalize(anchors.to(dtype)) @ nn.functional.normalize(candidates.to(dtype)).T


def info_nce_loss(logits: Tensor, offset: int = 0) -> Tensor:
    """Return `-log(exp(positive logit) / sum(exp(logits)))` for each query, `[..., N]`.

    Args:
        logits: `[..., N, M]`, cosine over temperature for each query and candidate, or `-inf` for a masked candidate.
        offset: The positive of query i is candidate `offset + i`.
    """
    return -logits.log_softmax(-1).diagonal(offset, -2, -1)


def find_false_negatives(labels: Tensor, offset: int, pair_count: int) -> Tensor:
    """Return a mask `[pair_count, M]` of the other pairs that share a label with each local pair.

    Args:
        labels: `[M, K]`, the labels of the pairs of all ranks.
        offset: Index of the first local pair.
        pair_count: Number of local pairs.
    """
    local_labels = labels[offset : offset + pair_count]
    shares_label = (local_labels[:, None, :, None] == labels[:, None]).flatten(2).any(2)
    return shares_label.diagonal_scatter(shares_label.new_zeros(pair_count), offset)


def find_same_user_candidates(users: Tensor, offset: int, pair_count: int, side: int) -> Tensor:
    """Return a mask `[pair_count, M]` of the other pairs whose candidate belongs to a user of each local pair.

    Args:
        users: `[M, 2]`, the user ids of the anchors and the positives of all ranks.
        offset: Index of the first local pair.
        pair_count: Number of local pairs.
        side: 0 if the candidates are the anchors, 1 if they are the positives.
    """
    is_same_user = (users[offset : offset + pair_count, :, None] == users[:, side]).any(1)
    return is_same_user.diagonal_scatter(is_same_user.new_zeros(pair_count), offset)


def compute_pair_accuracy(anchors: Tensor, positives: Tensor, labels: Tensor) -> Tensor:
    """Return the fraction of anchors that are closer to their own positive than to any true negative.

    Args:
        anchors: `[N, D]`.
        positives: `[N, D]`.
        labels: `[N, K]`. Pairs that share a label are not negatives of each other.
    """
    cosines = compute_cosines(anchors.detach(), positives.detach())
    is_top_candidate = (cosines >= cosines.diagonal()[:, None]) & ~find_false_negatives(labels, 0, len(labels))
    return (is_top_candidate.sum(1) == 1).float().mean()


class InfoNCE(PairLoss):
    """`-log( exp(cos(a, p) / t) / sum of exp(cos(a, p') / t) )`, where p' runs over the batch's positives.

    The paper's form is `InfoNCE(temperature=1, symmetric=False, mask=False)`.

    Args:
        weight: Coefficient of this loss's mean over pairs in the total loss.
        temperature: t, or its initial value if it is trained.
        learn_temperature: Train t, with a minimum of 0.01.
        symmetric: Average with the loss of finding each positive's anchor.
        mask: Exclude the pairs that share a label with the anchor's: a user, a text or a partner. Without it, only
            the anchor's and the positive's own `users` are excluded, as in the paper's equation 2.
        all_ranks: Gather negatives from every rank. Each call is then a collective operation.
    """

    def __init__(
        self,
        weight: float = 1.0,
        temperature: float = 0.05,
        learn_temperature: bool = False,
        symmetric: bool = True,
        mask: bool = True,
        all_ranks: bool = True,
    ) -> None:
        super().__init__(weight)
        if not temperature >= MIN_TEMPERATURE:
            raise ValueError(f"temperature must be at least {MIN_TEMPERATURE}, got {temperature}.")
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)), requires_grad=learn_temperature)
        self.symmetric = symmetric
        self.mask = mask
        self.all_ranks = all_ranks

    def forward(
        self, anchors: Tensor, positives: Tensor, labels: Tensor | None = None, users: Tensor | None = None
    ) -> Tensor:
        """Return the loss of each pair, `[N]`.

        Args:
            anchors: `[N, D]`, the first embedding of each pair.
            positives: `[N, D]`, the second embedding of each pair.
            labels: `[N]` or `[N, K]`. With `mask`, pairs that share a label are not negatives of each other.
            users: `[N, 2]`, the user id of each anchor and of each positive. Unused if `labels` are masked.
        """
        if self.mask and labels is not None:
            users = None  # the labels include them
        if labels is not None and labels.ndim == 1:
            labels = labels[:, None]
        pair_count = len(anchors)
        candidates = torch.stack([anchors, positives], 1)
        offset = 0
        is_padding = None
        if self.all_ranks and dist.is_available() and dist.is_initialized():
            # Every rank pads to one size, so with `max_pair_count` the host need not wait for the other ranks' counts.
            padded_size = self.max_pair_count or _get_max_pair_count(anchors)
            offset = dist.get_rank() * padded_size
            candidates = _all_gather_padded(candidates, padded_size)
            is_padding = _all_gather_padded(anchors.new_ones(pair_count, dtype=torch.long), padded_size) == 0
            labels = None if labels is None else _all_gather_padded(labels, padded_size)
            users = None if users is None else _all_gather_padded(users, padded_size)

        cosines = [compute_cosines(anchors, candidates[:, 1])]
        if self.symmetric:
            cosines.append(compute_cosines(positives, candidates[:, 0]))
        logits = torch.stack(cosines) / self.log_temperature.exp().clamp(min=MIN_TEMPERATURE)  # [directions, N, M]

        if is_padding is not None:
            logits = logits.masked_fill(is_padding, -math.inf)
        if self.mask and labels is not None:
            logits = logits.masked_fill(find_false_negatives(labels, offset, pair_count), -math.inf)
        if users is not None:
            sides = (1, 0) if self.symmetric else (1,)
            is_same_user = torch.stack([find_same_user_candidates(users, offset, pair_count, side) for side in sides])
            logits = logits.masked_fill(is_same_user, -math.inf)
        return info_nce_loss(logits, offset).mean(0)


def _get_max_pair_count(anchors: Tensor) -> int:
    """Return the largest `len(anchors)` of any rank. It synchronizes the host with the device."""
    local_count = anchors.new_full((1,), len(anchors), dtype=torch.long)
    return int(_all_gather_padded(local_count, 1).max())


def _all_gather_padded(rows: Tensor, padded_size: int) -> Tensor:
    """Concatenate the `rows` of all ranks, with gradients. Each rank's are zero-padded to `padded_size`."""
    rows_before = dist.get_rank() * padded_size
    rows_after = dist.get_world_size() * padded_size - rows_before - len(rows)
    padded = nn.functional.pad(rows, [0, 0] * (rows.ndim - 1) + [rows_before, rows_after])
    gathered: Tensor = _AllReduceSum.apply(padded)
    return gathered


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.forward(ctx, gradient)
