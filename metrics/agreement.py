"""Agreement between raters."""

from torch import Tensor

from inrole.metrics.words import to_float64


def fleiss_kappa(ratings: Tensor) -> Tensor:
    """Fleiss' κ (1971) of categorical `ratings` `[items, raters]`. It is NaN for one rater or one category."""
    rater_count = ratings.shape[1]
    counts = to_float64((ratings[..., None] == ratings.unique()).sum(1))  # [items, categories]
    observed = ((counts * (counts - 1)).sum(1) / (rater_count * (rater_count - 1))).mean()
    chance = (counts.sum(0) / counts.sum()).square().sum()
    return (observed - chance) / (1 - chance)
