"""The redaction of one text. A model reads the placeholders, but is not trained to predict them."""

from collections.abc import Mapping
from typing import Any

import regex

from inrole.utils.pii import credentials, numbers

# The label of each placeholder, and its description in a model card.
REDACTED_KINDS = {
    "EMAIL": "e-mail addresses",
    "PHONE": "phone numbers",
    "CARD": "card numbers",
    "IBAN": "IBANs",
    "SECRET": "credentials (API keys, secrets in URLs, and passwords, PINs and codes that are labelled as such)",
}
PLACEHOLDER = regex.compile(rf"( ?\[(?:{'|'.join(REDACTED_KINDS)})\])")
# An RE2 pattern that matches every text that `redact_pii` changes, so that Arrow can skip all other texts.
PREFILTER = f"[@＠]|{numbers.PREFILTER}|{credentials.PREFILTER}"

_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"  # those scripts put no space around an address
_LOCAL_CHARACTER = rf"[{_LETTER}.+%'\-]"
_DOMAIN_LABEL = rf"[{_LETTER}\-]++"
_TOP_LEVEL_DOMAIN = rf"[{_LETTER}--[\d_]]{{2,}}+"  # `package@1.2.0` has none
_EMAIL = regex.compile(
    rf"(?<!{_LOCAL_CHARACTER}){_LOCAL_CHARACTER}++[@＠](?:{_DOMAIN_LABEL}\.)+{_TOP_LEVEL_DOMAIN}", regex.V1
)


def redact_pii(text: str) -> str:
    """Replace each of `REDACTED_KINDS` in `text` by its placeholder, such as `[PHONE]`."""
    text = credentials.redact_url_secrets(text)  # first, because `user:password@host` also matches an address
    if "@" in text or "＠" in text:
        text = _EMAIL.sub("[EMAIL]", text)
    text = numbers.redact_ibans(text)
    text = credentials.redact_credentials(text)
    return numbers.redact_numbers(text)


def redact_values(value: Any) -> Any:
    """Apply `redact_pii` to every string and string key in `value`, which may nest mappings and lists."""
    if isinstance(value, str):
        return redact_pii(value)
    if isinstance(value, Mapping):
        return {redact_values(key): redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    return value
