"""Retrieval metrics: of a user by their profile, or of a reply among candidates. A tie counts as a miss."""

from torch import Tensor, nn


def match_ranks(probes: Tensor, gallery: Tensor) -> Tensor:
    """`[n]`: the 1-based rank of `gallery[i]` among the gallery by cosine with `probes[i]`."""
    scores = nn.functional.normalize(probes) @ nn.functional.normalize(gallery).T
    return (~(scores < scores.diagonal()[:, None])).sum(1)


def hits_at_1(true: Tensor, distractors: Tensor) -> Tensor:
    """`[N]`: whether the score `true` `[N]` exceeds all `distractors` `[N, K]`. Pad those with `-inf`."""
    return (distractors < true[:, None]).all(1)
