"""A KV cache that preallocates room for new tokens, so that it is not copied at every step."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

CACHE_GROWTH_TOKENS = 64


class _PreallocatedCacheLayer(DynamicLayer):
    """A cache layer whose keys and values `[B, heads, T, d]` are views of the start of longer buffers."""

    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor | None = None, values: Tensor | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if keys is not None and values is not None:
            self._initialize_buffers(keys, values)

    def _initialize_buffers(self, keys: Tensor, values: Tensor) -> None:
        # These buffers are full, so the first update reallocates them and does not modify the caller's tensors.
        self.keys = self.key_buffer = keys
        self.values = self.value_buffer = values
        self.is_initialized = True

    def truncate_tokens(self, length: int) -> None:
        """Make the cache hold the first `length` tokens of its buffers."""
        self.keys = self.key_buffer[:, :, :length]
        self.values = self.value_buffer[:, :, :length]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self._initialize_buffers(key_states[:, :, :0], value_states[:, :, :0])
        length = self.keys.shape[2]
        self.key_buffer = _append_to_buffer(self.key_buffer, length, key_states)
        self.value_buffer = _append_to_buffer(self.value_buffer, length, value_states)
        self.truncate_tokens(length + key_states.shape[2])
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        self.key_buffer = self.key_buffer.index_select(0, indices)
        self.value_buffer = self.value_buffer.index_select(0, indices)
        self.truncate_tokens(self.keys.shape[2])


def _append_to_buffer(buffer: Tensor, length: int, states: Tensor) -> Tensor:
    """Store `states` after the first `length` tokens of `buffer`. Return it, or a larger copy if they do not fit."""
    batch_size, head_count, capacity, head_size = buffer.shape
    new_length = length + states.shape[2]
    if new_length > capacity:
        larger_buffer = buffer.new_empty(batch_size, head_count, new_length + CACHE_GROWTH_TOKENS, head_size)
        larger_buffer[:, :, :length] = buffer[:, :, :length]
        buffer = larger_buffer
    buffer[:, :, length:new_length] = states
    return buffer


def create_preallocated_cache(layers: Iterable[tuple[Any, ...]] | None = None) -> Cache:
    """Return a cache that continues from the keys and values in `layers` without modifying them, or an empty one."""
    if layers is None:
        return Cache(layer_class_to_replicate=_PreallocatedCacheLayer)
    return Cache(layers=[_PreallocatedCacheLayer(keys, values) for keys, values, *_ in layers])
