"""Output distributions that favour the speaker's own tokens."""

import torch
from torch import Tensor

from inrole.models.inputs.token_ids import is_not_padding

EPSILON = 1e-30  # keeps logarithms finite


def mix_copy_distribution(logits: Tensor, gate: Tensor, attention: Tensor, source_ids: Tensor) -> Tensor:
    """`[B, U, V]`: the log-probabilities of a pointer-generator mixture.

    Args:
        logits: `[B, U, V]`, over the vocabulary.
        gate: `[B, U, 2]`, the logits of generating and of copying.
        attention: `[B, U, K]`, weights over the source tokens.
        source_ids: `[B, K]`, the tokens that can be copied, padded with -1.
    """
    has_source = is_not_padding(source_ids).any(1)[:, None, None]
    copy_probability = gate.float().softmax(2)[..., 1:] * has_source
    token_ids = source_ids.clamp(min=0)[:, None].expand_as(attention)
    probabilities = logits.softmax(2) * (1 - copy_probability)
    probabilities.scatter_add_(2, token_ids, attention * copy_probability)
    return probabilities.add_(EPSILON).log()


def mix_vocabulary_partitions(logits: Tensor, gate: Tensor, is_persona_token: Tensor) -> Tensor:
    """`[B, U, V]`: the logits of a mixture of two softmaxes, over the persona's tokens and over all others.

    Args:
        logits: `[B, U, V]`.
        gate: `[B, U, 2]`, the logits of the other tokens' total probability and of the persona's.
        is_persona_token: `[B, V]`.
    """
    with torch.autocast(logits.device.type, enabled=False):
        partitions = torch.stack([~is_persona_token, is_persona_token], 1).float()
        logits = logits - logits.detach().amax(2, keepdim=True)
        partition_sums = logits.exp() @ partitions.mT
        offsets = gate.float().log_softmax(2) - (partition_sums + EPSILON).log()
        return logits.baddbmm(offsets, partitions)


def to_multi_hot(texts: Tensor, vocabulary_size: int) -> Tensor:
    """`[n, vocabulary_size]`: which tokens each of `texts` `[n, T]` contains."""
    column_count = vocabulary_size + 1  # the last column collects the padding
    multi_hot = texts.new_zeros(len(texts), column_count, dtype=torch.bool)
    return multi_hot.scatter_(1, texts % column_count, True)[:, :-1]
