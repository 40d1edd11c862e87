"""The one step that modifies a loaded `transformers` model for speed."""

from torch import nn
from transformers.activations import NewGELUActivation

from inrole.models.ops.onednn_linear import apply_onednn_linear, limit_onednn_kernel_caches


def patch_model(network: nn.Module) -> None:
    """Replace layers of `network` in place by faster equivalents. Its weights and state-dict keys do not change.

    Call it before the first forward pass, since it also calls `limit_onednn_kernel_caches`.
    """
    limit_onednn_kernel_caches()
    _apply_fused_gelu(network)
    apply_onednn_linear(network)


def _apply_fused_gelu(network: nn.Module) -> None:
    """`nn.GELU("tanh")` computes the formula of `NewGELUActivation` in one kernel instead of eight."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU("tanh"))
