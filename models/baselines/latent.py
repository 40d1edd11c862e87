"""Latent codes, and the distances between their distributions."""

import torch
from torch import Tensor, nn


def create_mlp(input_size: int, width: int, output_size: int) -> nn.Module:
    """An MLP from `input_size` to `output_size`, with one tanh layer of size `width`."""
    return nn.Sequential(nn.Linear(input_size, width), nn.Tanh(), nn.Linear(width, output_size))


def sample_gaussian(gaussian: Tensor, noise: Tensor) -> Tensor:
    """Sample from `gaussian`, `[..., 2Z]` means and log-variances, using uniform `noise` `[..., Z]`."""
    mean, log_variance = gaussian.float().chunk(2, -1)
    normal: Tensor = torch.special.ndtri(noise.clamp(1e-6, 1 - 1e-6))
    return mean + (log_variance / 2).exp() * normal


def gaussian_kl(posterior: Tensor, prior: Tensor) -> Tensor:
    """`[B]`: KL(`posterior` || `prior`), each as `[B, 2Z]` means and log-variances."""
    mean, log_variance = posterior.float().chunk(2, 1)
    prior_mean, prior_log_variance = prior.float().chunk(2, 1)
    log_ratio = log_variance - prior_log_variance
    return (log_ratio.exp() - log_ratio - 1 + (mean - prior_mean).square() * (-prior_log_variance).exp()).sum(1) / 2


def mmd(first: Tensor, second: Tensor, scale: float) -> Tensor:
    """`[B]`, whose mean is the unbiased squared maximum mean discrepancy between `first` and `second`.

    Both are `[B, D]`. The kernel is the inverse multiquadric of Tolstikhin et al. (2018), whose constant is `scale`:
    scale / (scale + squared distance).
    """

    def compute_kernel(a: Tensor, b: Tensor) -> Tensor:
        return scale / (scale + (a[:, None] - b).float().square().sum(2))

    cross_kernel = compute_kernel(first, second)
    pairs = compute_kernel(first, first) + compute_kernel(second, second) - cross_kernel - cross_kernel.T
    return (pairs.sum(1) - pairs.diagonal()) / max(1, len(first) - 1)


class GaussianCode(nn.Module):
    """A Gaussian prior given a condition, and a posterior given the reply too.

    Args:
        condition_size: The size of the condition.
        width: The size of the reply's vector, and of the hidden layers.
        code_size: Z, the size of the latent code.
    """

    def __init__(self, condition_size: int, width: int, code_size: int) -> None:
        super().__init__()
        self.prior = create_mlp(condition_size, width, 2 * code_size)
        self.posterior = create_mlp(condition_size + width, width, 2 * code_size)

    def forward(self, condition: Tensor, reply: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A code `[B, Z]`, and the KL divergence `[B]` of its distribution from the prior.

        Args:
            condition: `[B, condition_size]`.
            reply: `[B, width]` to sample from the posterior, or `None` to sample from the prior.
            noise: `[B, Z]`, uniform.
        """
        prior = self.prior(condition)
        gaussian = prior if reply is None else self.posterior(torch.cat([condition, reply], 1))
        return sample_gaussian(gaussian, noise), gaussian_kl(gaussian, prior)


class Mixture(nn.Module):
    """A mixture of Gaussians, whose component is selected by a straight-through Gumbel softmax.

    Args:
        width: The size of the condition.
        code_size: Z, the size of a sample.
        components: The number of Gaussians.
    """

    def __init__(self, width: int, code_size: int, components: int) -> None:
        super().__init__()
        self.components = components
        self.layers = create_mlp(width, width, components * (1 + 2 * code_size))

    def forward(self, condition: Tensor, noise: Tensor) -> Tensor:
        """Map `condition` `[B, D]` and uniform `noise` `[B, components + Z]` to a sample `[B, Z]`."""
        parameters = self.layers(condition).float().unflatten(1, (self.components, -1))
        gumbel = -(-noise[:, : self.components].clamp(min=1e-10).log()).log()
        soft_weights = (parameters[..., 0] + gumbel).softmax(1)
        one_hot = nn.functional.one_hot(soft_weights.argmax(1), self.components)
        weights: Tensor = one_hot + soft_weights - soft_weights.detach()
        samples = sample_gaussian(parameters[..., 1:], noise[:, None, self.components :])
        return (weights[..., None] * samples).sum(1)


def check_code_size(code: int) -> None:
    """Raise unless `code`, the size of a latent code, is positive."""
    if code < 1:
        raise ValueError(f"code must be at least 1, not {code}.")
