"""MCP's four augmentations of a history.

Each takes a `Window` and a random generator, and returns a view: indices into the history, with `MASKED_INDEX` for a
masked reply. It returns `None` if it would change nothing or mask every reply.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

Augmentation = Literal["partner", "random", "swap", "burst"]
AUGMENTED_FRACTION = 0.3  # the paper's k
MASKED_INDEX = -1


class Window(NamedTuple):
    """A history's replies: their texts, whom each answered, and whether each follows the last within t̂."""

    texts: list[str]
    partners: np.ndarray
    in_burst: np.ndarray


def _create_masked_view(masked: np.ndarray) -> np.ndarray | None:
    if masked.all() or not masked.any():
        return None
    return np.where(masked, MASKED_INDEX, np.arange(len(masked)))


def mask_partner(window: Window, rng: np.random.Generator) -> np.ndarray | None:
    """Mask all replies in `window` to one partner, who is drawn with `rng`."""
    partners = np.unique(window.partners)
    return _create_masked_view(window.partners == partners[rng.integers(len(partners))])


def mask_random(window: Window, rng: np.random.Generator) -> np.ndarray | None:
    """Mask `AUGMENTED_FRACTION` of the replies in `window`, drawn with `rng`."""
    masked_count = round(AUGMENTED_FRACTION * len(window.texts))
    return _create_masked_view(rng.permutation(len(window.texts)) < masked_count)


def swap_replies(window: Window, rng: np.random.Generator) -> np.ndarray | None:
    """Swap replies to different partners, drawn with `rng`, until `AUGMENTED_FRACTION` of `window` has moved."""
    texts = window.texts
    partners = window.partners.tolist()
    view = np.arange(len(texts))
    unmoved = rng.permutation(len(texts)).tolist()
    moved_count = 0
    while unmoved and moved_count < AUGMENTED_FRACTION * len(view):
        first = unmoved.pop()
        for second in unmoved:
            if partners[second] != partners[first] and texts[second] != texts[first]:
                unmoved.remove(second)
                view[first] = second
                view[second] = first
                moved_count += 2
                break
    return view if moved_count else None


def mask_bursts(window: Window, rng: np.random.Generator) -> np.ndarray | None:
    """Mask the later of each two consecutive replies in `window` that are at most t̂ apart. `rng` is unused."""
    return _create_masked_view(window.in_burst)


AUGMENTATIONS: dict[str, Callable[[Window, np.random.Generator], np.ndarray | None]] = {
    "partner": mask_partner,
    "random": mask_random,
    "swap": swap_replies,
    "burst": mask_bursts,
}
