"""The layer that scores how well a whole reply fits its context."""

import torch
from torch import Tensor, nn

from inrole.models.inputs.batch import Labels

# AdamW moves a weight by about the learning rate a step, so a gain on the output raises the head's learning rate.
MAX_GAIN = 20.0
MAX_GAIN_WIDTH = 768  # above this width, the gain falls in proportion, so that a step moves the score no further


def pool_replies(states: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    """The mean and the last of each reply's hidden states, both `[R, D]`. The last one has read the whole reply.

    Args:
        states: `[N, D]`, the hidden states that predict the targets.
        labels: The replies that the targets belong to.
    """
    states = states.float()
    token_counts = labels.sum_per_reply(torch.ones_like(labels.targets))
    means = labels.sum_per_reply(states) / token_counts.clamp(min=1)[:, None]
    return means, states[token_counts.cumsum(0) - 1]


class RankingHead(nn.Module):
    """A linear layer over a reply's mean and last hidden states, which have the size `width`.

    The states pass through tanh first. A few of their dimensions are hundreds of times larger than the others in
    GPT-2, and would otherwise dominate the score and its gradient.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = MAX_GAIN * min(1, MAX_GAIN_WIDTH / width)
        self.weight = nn.Parameter(torch.randn(1, 2 * width) * 0.01 / self.gain)

    def forward(self, states: Tensor, labels: Labels) -> Tensor:
        """`[R]`: the score of each reply in `labels`, from the `states` `[N, D]` that predict its targets."""
        features = torch.cat(pool_replies(states.float().tanh(), labels), 1)
        return self.gain * (features * self.weight).sum(1)
