"""ORIG's regularizer (Chen et al., Findings of ACL 2023)."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from inrole.losses.base import IGNORE_INDEX, TokenLoss

Divergence = Literal["forward", "reverse", "symmetric", "js", "directional"]


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q), `[...]`, from the finite log-probabilities `log_p` and `log_q`, both `[..., V]`."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def symmetric_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """(KL(p || q) + KL(q || p)) / 2, `[...]`, from `log_p` and `log_q`, both `[..., V]`."""
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1) / 2


def js_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Jensen-Shannon divergence, `[...]`, from `log_p` and `log_q`, both `[..., V]`."""
    log_mixture = torch.logaddexp(log_p, log_q) - math.log(2)
    return (kl_divergence(log_p, log_mixture) + kl_divergence(log_q, log_mixture)) / 2


def directional_kl(log_p: Tensor, log_q: Tensor, q_is_teacher: Tensor) -> Tensor:
    """KL(teacher || student), `[...]`, with no gradient for the teacher.

    Args:
        log_p: `[..., V]`, log-probabilities.
        log_q: `[..., V]`, log-probabilities.
        q_is_teacher: `[...]`, true where q is the teacher and false where p is.
    """
    q_is_teacher = q_is_teacher.unsqueeze(-1)
    log_teacher = torch.where(q_is_teacher, log_q, log_p).detach()
    log_student = torch.where(q_is_teacher, log_p, log_q)
    return kl_divergence(log_teacher, log_student)


class ConsistencyKL(TokenLoss):
    """Divergence between the next-token distributions p and q under two orders of the persona.

    Args:
        weight: The paper's gamma, for a mean over tokens. The authors' code amounts to about 200.
        divergence: `forward` is KL(p || q) and `reverse` is KL(q || p). `symmetric` is their mean, and `js` is
            Jensen-Shannon. These train both orders. `directional` is KL(teacher || student), where the teacher is
            the order that gives the reply the higher likelihood, and only the student gets a gradient.
    """

    def __init__(self, weight: float = 10.0, divergence: Divergence = "symmetric") -> None:
        super().__init__(weight)
        if divergence not in get_args(Divergence):
            raise ValueError(f"divergence must be one of {get_args(Divergence)}, got {divergence!r}.")
        self.divergence = divergence
        self.needs = ("other", "other_leads") if divergence == "directional" else ("other",)

    def forward(
        self,
        log_probs: Tensor,
        targets: Tensor | None,
        other: Tensor,
        other_leads: Tensor | None = None,
        *,
        normalized: bool = False,
    ) -> Tensor:
        """Return the divergence at each token, `[...]`.

        Args:
            log_probs: `[..., V]`, log p or its logits.
            targets: `[...]`, or None. A target of -100 has a loss of 0; other values have no effect.
            other: `[..., V]`, log q or its logits.
            other_leads: `[...]`, true where q is the teacher. Only the directional divergence requires it.
            normalized: Both inputs are log-probabilities and no target is -100, which saves two softmaxes.
        """
        if normalized:
            return self._compute_divergence(log_probs, other, other_leads)
        divergence = self._compute_divergence(log_probs.log_softmax(-1), other.log_softmax(-1), other_leads)
        return divergence if targets is None else divergence.masked_fill(targets == IGNORE_INDEX, 0)

    def _compute_divergence(self, log_p: Tensor, log_q: Tensor, other_leads: Tensor | None) -> Tensor:
        match self.divergence:
            case "forward":
                return kl_divergence(log_p, log_q)
            case "reverse":
                return kl_divergence(log_q, log_p)
            case "symmetric":
                return symmetric_kl(log_p, log_q)
            case "js":
                return js_divergence(log_p, log_q)
            case "directional":
                if other_leads is None:
                    raise ValueError("divergence='directional' requires `other_leads`, got None.")
                return directional_kl(log_p, log_q, other_leads)
