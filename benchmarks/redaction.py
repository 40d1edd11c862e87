"""False negatives and false positives of redaction on a log, and its speed.

Misses are measured by appending generated secrets to the log's messages. What is redacted in the log as it stands is
printed, so that false positives can be told from real PII.
"""

import random
import string
import sys
import time
from argparse import Namespace
from collections import Counter
from typing import Any

import numpy as np
import phonenumbers
import pyarrow as pa
from measure import resolve_corpus
from stdnum import iban, luhn

from inrole.datamodules.readers import read_messages
from inrole.utils.pii import PLACEHOLDER
from inrole.utils.pii.conversations import redact_texts, redact_turns

SECRETS_PER_KIND = 1000
# Model-written. They include wordings that the patterns were not written for.
PASSWORD_TEMPLATES = (
    *("the password is {}", "wifi pw: {}", "my netflix password's {}", "Password {}", "try {} as the password"),
    *("it's {} for the wifi", "login with ana and {}", "new pass: {}"),
)
CODE_TEMPLATES = (
    *("your code is {}", "{} is your login code", "PIN {}", "the door code's {}", "use code {} to verify"),
    *("otp: {}", "they texted me {}", "code for the gate: {}"),
)


def draw_text(rng: random.Random, alphabet: str, length: int) -> str:
    return "".join(rng.choices(alphabet, k=length))


def generate_phone_number(rng: random.Random) -> str:
    """A mobile number of any region, in national or international format."""
    while True:
        region = rng.choice(sorted(phonenumbers.SUPPORTED_REGIONS))
        if number := phonenumbers.example_number_for_type(region, phonenumbers.PhoneNumberType.MOBILE):
            number.national_number = (number.national_number or 0) // 1000 * 1000 + rng.randrange(1000)
            formats = (phonenumbers.PhoneNumberFormat.NATIONAL, phonenumbers.PhoneNumberFormat.INTERNATIONAL)
            return phonenumbers.format_number(number, rng.choice(formats))


def generate_secrets(rng: random.Random, words: list[str]) -> dict[str, tuple[str, str]]:
    """For each kind, a template and a secret."""
    card = "4" + draw_text(rng, string.digits, 14)
    card += luhn.calc_check_digit(card)
    account = draw_text(rng, string.ascii_uppercase, 4) + draw_text(rng, string.digits, 14)
    alphanumeric = string.ascii_letters + string.digits
    word = rng.choice(words)
    passwords = (word + draw_text(rng, string.digits, 2), f"{word.title()}1!", draw_text(rng, alphanumeric, 12))
    return {
        "email": ("{}", f"{word}.{draw_text(rng, string.digits, 2)}@example.org"),
        "phone": ("{}", generate_phone_number(rng)),
        "card": ("{}", rng.choice(" -,\t\n").join(card[start : start + 4] for start in range(0, 16, 4))),
        "iban": ("{}", iban.format(f"GB{iban.calc_check_digits(f'GB00{account}')}{account}")),
        "api_key": ("{}", rng.choice(("sk-proj-", "ghp_", "hf_", "AIza")) + draw_text(rng, alphanumeric, 36)),
        "url_secret": (f"https://example.org/j?{rng.choice(('token', 'pwd'))}={{}}", draw_text(rng, alphanumeric, 12)),
        "password": (rng.choice(PASSWORD_TEMPLATES), rng.choice(passwords)),
        "code": (rng.choice(CODE_TEMPLATES), draw_text(rng, string.digits, rng.choice((4, 6)))),
    }


def count_misses(texts: list[str], seed: int) -> Counter[str]:
    rng = random.Random(seed)
    words = sorted({word.lower() for text in texts for word in text.split() if word.isalpha() and len(word) > 5})
    misses: Counter[str] = Counter()
    for _ in range(SECRETS_PER_KIND):
        for kind, (template, secret) in generate_secrets(rng, words).items():
            [redacted] = redact_texts([f"{rng.choice(texts)} {template.format(secret)}"], [-1])
            misses[kind] += secret in redacted
    return misses


def run_benchmark(options: Namespace) -> dict[str, Any]:
    texts = read_messages(resolve_corpus(options, "chitchat"))["text"].to_pylist()
    start = time.perf_counter()
    redacted = redact_turns(pa.array(texts, pa.large_string()), np.arange(len(texts)) - 1).to_pylist()
    seconds = time.perf_counter() - start
    changed = [(text, result) for text, result in zip(texts, redacted, strict=True) if text != result]
    for text, result in changed:
        print(PLACEHOLDER.findall(result), repr(text[:200]), file=sys.stderr)
    figures = {"messages": len(texts), "changed_messages": len(changed), "seconds": seconds}
    figures |= {f"missed_{kind}": count / SECRETS_PER_KIND for kind, count in count_misses(texts, options.seed).items()}
    return {"ratios": {}, "figures": figures}
