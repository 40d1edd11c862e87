"""MCP's cleaning (Huang et al., Findings of EMNLP 2022). The paper gives neither its patterns nor its word list."""

from collections import Counter
from collections.abc import Iterable

import regex

MIN_WORDS = 5
MAX_WORDS = 100
_REMOVED = regex.compile(
    r"(?:https?://|www\.)\S+"
    r"|#[^#\n]{0,30}\p{Han}[^#\n]{0,30}#|(?<!\w)#\w+"  # Weibo closes its hashtags
    r"|[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\u200d\ufe0f\u20e3]"
    r"|\b(?:(?:mother)?fuck\w*|(?:bull)?shit(?:s|ty)?|bitch(?:es)?|cunts?|assholes?|bastards?|(?:god)?damn)\b"
    r"|[他她你] ?妈 ?的|[傻煞] ?[逼屄比]|卧 ?槽|操 ?你 ?妈|草 ?泥 ?马",
    regex.IGNORECASE,
)
_WORD = regex.compile(r"\p{Han}{1,2}|[^\s\p{Han}]*[^\W\p{Han}][^\s\p{Han}]*+|[^\s\p{Han}]++(*SKIP)(*FAIL)")
_LATIN = regex.compile(r"\p{Latin}")
_OTHER_SCRIPT = regex.compile(r"[^\P{L}\p{Latin}\p{Common}]")


def apply_paper_cleaning(texts: Iterable[str], dropped: Counter[str]) -> list[str]:
    """Remove hashtags, URLs, emoji and profanity from `texts`. A rejected text becomes "" and counts in `dropped`."""
    cleaned = []
    for original in texts:
        text = " ".join(_REMOVED.sub(" ", original).split())
        reason = _get_drop_reason(text)
        if reason:
            dropped[reason] += 1
        cleaned.append("" if reason else text)
    return cleaned


def _get_drop_reason(text: str) -> str | None:
    word_count = len(_WORD.findall(text))
    if word_count < MIN_WORDS:
        return f"under {MIN_WORDS} words"
    if word_count > MAX_WORDS:
        return f"over {MAX_WORDS} words"
    if _LATIN.search(text) and _OTHER_SCRIPT.search(text):
        return "mixed scripts"
    return None
