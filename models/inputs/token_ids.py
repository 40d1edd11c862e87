"""The two meanings of a negative token id.

In a `Row`, which has no padding, `~id` is an *unlabelled* token: the model reads it, but is not trained to predict it.
In a tensor of histories, sentences or generated replies, which has no unlabelled tokens, -1 is *padding*.
"""

from torch import Tensor

PADDING_ID = -1
MAX_CHARACTERS_PER_TOKEN = 32  # far more than any real text has, so texts can be truncated before tokenization


def mark_unlabelled(token_id: int) -> int:
    """Exclude `token_id` from the loss."""
    return ~token_id


def is_labelled(token_id: int) -> bool:
    """Whether `token_id` counts in the loss."""
    return token_id >= 0


def is_not_padding(ids: Tensor) -> Tensor:
    """The padding mask of `ids`, which are token ids or text indices: false at `PADDING_ID`."""
    return ids != PADDING_ID


def restore_token_id(token_id: int) -> int:
    """Undo `mark_unlabelled`, if it was applied to `token_id`."""
    return token_id if is_labelled(token_id) else ~token_id


def restore_token_ids(token_ids: Tensor) -> Tensor:
    """`restore_token_id` for each element of `token_ids`."""
    return token_ids.where(token_ids >= 0, ~token_ids)
