"""Large fp32 matmuls in oneDNN on AMD CPUs, where it uses AVX-512 and MKL, torch's default, does not.

torch dispatches an fp32 matmul to oneDNN only if `fp32_precision` allows rounding to bf16, and oneDNN rounds only on a
CPU with AMX. The setting is changed for one matmul at a time, since attention's many small matmuls are faster in MKL.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MIN_MATMUL_OPS = 2**21  # the number of multiplications from which oneDNN's speed outweighs its call overhead
MAX_CACHED_KERNELS = 32
_MATMUL_SETTINGS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def limit_onednn_kernel_caches() -> None:
    """Set the capacity of oneDNN's and torch's kernel caches in the environment, unless the user has set it.

    Each holds 1,024 kernels by default, one for each shape, also for GELU on any CPU. Our shapes change with each
    batch, so stale kernels fill and fragment the heap by gigabytes. The variables are read once, when the process
    creates its first oneDNN kernel, so a later call has no effect.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(MAX_CACHED_KERNELS))
    os.environ.setdefault("LRU_CACHE_CAPACITY", str(MAX_CACHED_KERNELS))


@cache
def is_onednn_faster() -> bool:
    """Whether this is an AMD CPU with AVX-512."""
    capabilities = torch.cpu.get_capabilities()
    return "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


@contextmanager
def _enable_onednn_matmul() -> Iterator[None]:
    if _MATMUL_SETTINGS.fp32_precision != "none":  # set by the user, or by another thread that will reset it
        yield
        return
    _MATMUL_SETTINGS.fp32_precision = "bf16"
    try:
        yield
    finally:
        _MATMUL_SETTINGS.fp32_precision = "none"


@cache
def _keeps_fp32() -> bool:
    """Whether the lowest mantissa bit survives a oneDNN matmul. Only the CPU's lack of AMX prevents rounding."""
    limit_onednn_kernel_caches()  # the probe is the first oneDNN matmul, and may run without `patch_model`
    identity = torch.eye(128, dtype=torch.float32, device="cpu")
    probe = identity * (1 + 2**-23)
    with _enable_onednn_matmul():
        return torch.equal(probe @ identity, probe)


def _should_use_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        inputs.is_cpu
        and not torch.compiler.is_compiling()
        and is_onednn_faster()
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.shape[:-1].numel() * weight.numel() >= MIN_MATMUL_OPS
        and not torch.is_autocast_enabled("cpu")
        and _MATMUL_SETTINGS.fp32_precision in ("none", "bf16")
        and _keeps_fp32()
    )


@contextmanager
def select_matmul_backend(inputs: Tensor, weight: Tensor) -> Iterator[bool]:
    """Route fp32 matmuls to oneDNN on an AMD CPU with AVX-512, and yield True if oneDNN is enabled.

    That requires `inputs @ weight.T` to need at least `MIN_MATMUL_OPS` multiplications.
    """
    use_onednn = _should_use_onednn(inputs, weight)
    with _enable_onednn_matmul() if use_onednn else nullcontext():
        yield use_onednn


class _OneDNNLinearFunction(torch.autograd.Function):
    """`inputs @ weight.T + bias`, with oneDNN enabled in the backward pass too."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight_needs_grad = ctx.needs_input_grad[1]
        ctx.save_for_backward(inputs if weight_needs_grad else None, weight)
        with _enable_onednn_matmul():
            return nn.functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        inputs_need_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        grad_weight = None
        with _enable_onednn_matmul():
            if weight_needs_grad:  # with the weight's own strides, or autograd would copy the gradient
                grad_weight = grad_output.T @ inputs if weight.is_contiguous() else (inputs.T @ grad_output).T
            grad_inputs = grad_output @ weight if inputs_need_grad else None
            grad_bias = grad_output.sum(0) if bias_needs_grad else None
        return grad_inputs, grad_weight, grad_bias


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _should_use_onednn(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    output: Tensor = _OneDNNLinearFunction.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias)
    return output.view(*inputs.shape[:-1], -1)


class _OneDNNLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _apply_linear(input, self.weight, self.bias)


class _OneDNNConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return _apply_linear(x, self.weight.T, self.bias)


def apply_onednn_linear(network: nn.Module) -> None:
    """Make the linear layers of `network` use oneDNN, if `is_onednn_faster`. Their weights and names do not change."""
    if not is_onednn_faster():
        return
    replacements: dict[type, type[nn.Module]] = {nn.Linear: _OneDNNLinear, Conv1D: _OneDNNConv1D}
    for layer in network.modules():
        if type(layer) in replacements:
            layer.__class__ = replacements[type(layer)]
