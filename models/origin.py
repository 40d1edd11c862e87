"""A model's `origin`: its base, and what was redacted from its training data. A model card reports both."""

from collections.abc import Mapping
from typing import Any

from inrole.utils.pii import REDACTED_KINDS

_KINDS_WITHOUT_LIST = ["EMAIL", "PHONE", "CARD"]  # what `masked` means in a file that lists no kinds


def describe_redaction(mask_private: bool | None) -> dict[str, Any]:
    """The origin that training on one data set gives. `mask_private` is `None` if it is not known."""
    return {"masked": mask_private, "redacted": list(REDACTED_KINDS) if mask_private else []}


def read_origin(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The origin in `manifest`, with defaults for the keys that older files lack."""
    origin = {"masked": None, **manifest.get("origin", {})}
    return {"redacted": _KINDS_WITHOUT_LIST if origin["masked"] else []} | origin


def merge_redaction(origin: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """`origin` after training on data with the redaction of `other` too. Only what both redacted counts."""
    states = {origin.get("masked", True), other["masked"]}
    masked: bool | None = True
    if False in states:
        masked = False
    elif None in states:
        masked = None
    kinds = [kind for kind in origin.get("redacted", REDACTED_KINDS) if kind in other["redacted"]]
    return {**origin, "masked": masked, "redacted": kinds}
