"""Running rows in buckets of similar length, where one padded batch would be mostly padding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

MIN_FILL_RATIO = 0.85  # a row is similar to a bucket if it has at least this fraction of the bucket's padded length
# The minimum and maximum tokens of a bucket. A smaller one makes matmuls inefficient; a larger one only costs memory.
CPU_BUCKET_TOKEN_LIMITS = (256, 2**15)
GPU_TOKENS = (2**14, 2**16)


def compute_bucket_sizes(descending_lengths: Sequence[int], on_cpu: bool = True) -> list[int]:
    """Return the row count of each bucket, for rows with `descending_lengths`. `on_cpu` selects the token limits."""
    min_tokens, max_tokens = CPU_BUCKET_TOKEN_LIMITS if on_cpu else GPU_TOKENS
    row_counts: list[int] = []
    padded_length = 0
    for length in descending_lengths:
        is_similar = length >= MIN_FILL_RATIO * padded_length
        token_limit = max_tokens if is_similar else min_tokens
        if not row_counts or padded_length * row_counts[-1] >= token_limit:
            row_counts.append(0)
            padded_length = length
        row_counts[-1] += 1
    return row_counts


def bucket_by_length(lengths: Tensor, padded_length: int) -> tuple[Tensor, list[int], list[int]]:
    """Group rows with `lengths` `[B]`, which are padded to `padded_length`.

    A GPU gets one bucket, since kernel launches cost it more than padding does.

    Returns:
        The row indices in bucket order, each bucket's row count, and each bucket's padded length.
    """
    if not lengths.is_cpu:
        return torch.arange(len(lengths), device=lengths.device), [len(lengths)], [padded_length]
    sorted_lengths, order = lengths.sort(descending=True, stable=True)
    row_counts = compute_bucket_sizes(sorted_lengths.tolist())
    bucket_lengths = [max(1, int(bucket[0])) for bucket in sorted_lengths.split(row_counts)]
    return order, row_counts, bucket_lengths


def run_in_buckets(run_bucket: Callable[[Tensor | slice, int], Tensor], lengths: Tensor, padded_length: int) -> Tensor:
    """Run a function on each bucket, and return its outputs as `[B, padded_length, D]` in the rows' original order.

    Args:
        run_bucket: Maps a bucket's row indices and its length to `[rows, length, D]`.
        lengths: `[B]`, each row's length without padding.
        padded_length: The length to which the outputs are padded with zeros.
    """
    if not lengths.is_cpu or len(lengths) < 2:
        return run_bucket(slice(None), padded_length)
    order, row_counts, bucket_lengths = bucket_by_length(lengths, padded_length)
    outputs = []
    for rows, length in zip(order.split(row_counts), bucket_lengths, strict=True):
        output = run_bucket(rows, length)
        outputs.append(nn.functional.pad(output, (0, 0, 0, padded_length - output.shape[1])))
    return torch.cat(outputs).index_select(0, order.argsort())
