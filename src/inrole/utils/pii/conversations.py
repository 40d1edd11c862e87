"""The redaction of many turns at once, which also finds the credentials that only other turns identify."""

from collections.abc import Callable
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from inrole.utils.pii import credentials
from inrole.utils.pii.pseudonyms import hash_private_name
from inrole.utils.pii.redaction import PREFILTER, redact_pii

SECRETS_PER_PATTERN = 256  # RE2 refuses a pattern above its memory limit


def redact_turns(texts: pa.Array, parents: np.ndarray) -> pa.Array:
    """Apply `redact_pii`, then redact the answers to requests for a credential, then repeats of any credential.

    Args:
        texts: The text of each turn.
        parents: For each turn, the index of the turn that it answers, or -1.
    """
    secrets: set[str] = set()

    def record_secrets(original: str, redacted: str) -> str:
        secrets.update(credentials.find_removed_secrets(original, redacted))
        return redacted

    def redact_text(index: int, text: str) -> str:
        return record_secrets(text, redact_pii(text))

    def redact_answer(index: int, text: str) -> str:
        return record_secrets(text, credentials.redact_answer(text, texts[parents[index]].as_py()))

    texts = _map_selected(texts, _match_pattern(texts, PREFILTER), redact_text)
    is_request = _match_pattern(texts, credentials.REQUEST_PREFILTER)
    texts = _map_selected(texts, (parents >= 0) & is_request[parents], redact_answer)
    for group in batched(sorted(secrets, key=lambda secret: (-len(secret), secret)), SECRETS_PER_PATTERN, strict=False):
        texts = _redact_repeats(texts, group)
    return texts


def redact_texts(texts: list[str], parents: list[int]) -> list[str]:
    """`redact_turns` for lists."""
    return list(redact_turns(pa.array(texts, pa.large_string()), np.array(parents, np.int64)).to_pylist())


def hash_private_names(names: pa.Array) -> pa.Array:
    """Apply `hash_private_name` to each of `names`."""
    return _map_selected(names, _match_pattern(names, PREFILTER), lambda _, name: hash_private_name(name))


def _redact_repeats(texts: pa.Array, secrets: tuple[str, ...]) -> pa.Array:
    alternatives = "|".join(map(regex.escape, secrets))
    pattern = regex.compile(rf"(?<![A-Za-z0-9])(?:{alternatives})(?![A-Za-z0-9])")
    return _map_selected(texts, _match_pattern(texts, alternatives), lambda _, text: pattern.sub("[SECRET]", text))


def _match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def _map_selected(texts: pa.Array, selected: np.ndarray, function: Callable[[int, str], str]) -> pa.Array:
    indices = np.flatnonzero(selected)
    if not len(indices):
        return texts
    results = map(function, indices.tolist(), texts.take(indices).to_pylist(), strict=True)
    return pc.replace_with_mask(texts, pa.array(selected), pa.array(results, texts.type))
