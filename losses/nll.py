"""Negative log-likelihood of the reply."""

from torch import Tensor

from inrole.losses.base import IGNORE_INDEX, TokenLoss


class ReplyNLL(TokenLoss):
    """`-log p(token | earlier tokens, context, persona)` at each reply token, including the EOS token.

    Args:
        weight: Coefficient of this loss's mean over tokens in the total loss.
        smoothing: Label smoothing: the probability mass that is distributed uniformly over the vocabulary.
    """

    def __init__(self, weight: float = 1.0, smoothing: float = 0.0) -> None:
        super().__init__(weight)
        if not 0 <= smoothing < 1:
            raise ValueError(f"smoothing must be in [0, 1), got {smoothing}.")
        self.smoothing = smoothing

    def forward(self, log_probs: Tensor, targets: Tensor, *, normalized: bool = False) -> Tensor:
        """Return the loss of each token, `[...]`, as `cross_entropy` does with `reduction="none"`.

        Args:
            log_probs: `[..., V]`, log-probabilities or logits.
            targets: `[...]`, token ids. A target of -100 has a loss of 0.
            normalized: `log_probs` are log-probabilities and no target is -100, which saves a softmax.
        """
        if normalized:
            return self._compute_nll(log_probs, targets)
        is_ignored = targets == IGNORE_INDEX
        losses = self._compute_nll(log_probs.log_softmax(-1), targets.masked_fill(is_ignored, 0))
        return losses.masked_fill(is_ignored, 0)

    def _compute_nll(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        nll = -log_probs.gather(-1, targets.unsqueeze(-1)).squeeze(-1)
        if self.smoothing:
            return nll.lerp(-log_probs.mean(-1), self.smoothing)
        return nll
