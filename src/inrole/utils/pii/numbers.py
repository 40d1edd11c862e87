"""Phone numbers, card numbers and IBANs, as opposed to dates, amounts, ranges and scores."""

import regex
lazy import phonenumbers
lazy from stdnum import iban, luhn

MIN_PHONE_DIGITS = 7
MIN_CARD_DIGITS = 13
MIN_GROUPED_PHONE_DIGITS = 9  # `612 345 000` is a phone number, and `2 345 000` is an amount
MAX_ROUND_SIGNIFICANT_DIGITS = 3
PREFILTER = r"(?:\p{Nd}\P{Nd}*){6}\p{Nd}|[A-Za-z]{2}[0-9]{2}[\s-]?[A-Za-z0-9]{4}"

_DATE = (
    r"(?:19|20)\d\d(?P<iso>[./-])(?:0?\d|1[0-2])(?P=iso)[0-3]?\d"
    r"|[0-3]?\d(?P<local>[./-])[0-3]?\d(?P=local)(?:19|20)?\d\d"
)
_DASH = r" ?\p{Pd} ?"
_YEAR = r"(?:19|20)\d\d"
_HOUR = r"[0-2]?\d\.[0-5]\d"
_DECIMAL = r"[1-9]?\d\.\d+|[1-9]\d{2,8}\.\d\d?"
_ROUND_NUMBER = r"[1-9]\d{0,5}[05]0"
_SCORE = r"(?:0|[1-9]\d?)[\p{Pd}:](?:0|[1-9]\d?)"
_NOT_A_PHONE = "|".join(
    [
        rf"(?:{_DATE})(?:{_DASH}(?:{_DATE}))?",
        rf"{_YEAR} ?[\p{{Pd}}/] ?{_YEAR}|{_YEAR}(?: {_YEAR})+",
        rf"{_HOUR}{_DASH}{_HOUR}",
        rf"(?:{_DECIMAL})(?:{_DASH}(?:{_DECIMAL}))?",
        rf"{_ROUND_NUMBER}{_DASH}{_ROUND_NUMBER}",
        rf"{_SCORE}(?: {_SCORE})+",
    ]
)
_CLOCK_TIME = r"[0-2]?\d:[0-5]\d(?!\d)"
_SKIPPED = rf"(?<![\d+])(?:{_CLOCK_TIME}|(?:{_NOT_A_PHONE})(?![./-]?\d| \d{{3}}))(*SKIP)(*FAIL)"
_SEPARATOR = r"[\p{Zs}\p{Pd}./()\u2212]"
_DIGIT_RUN = regex.compile(rf"{_SKIPPED}|\(?\+?\(?\d(?:{_SEPARATOR}{{0,3}}\d)*+")

_GROUPED_AMOUNT = regex.compile(r"[1-9]\d{0,2}(?P<separator>[\p{Zs}.])\d{3}(?:(?P=separator)\d{3})*")
_AMOUNT = rf"(?:{_GROUPED_AMOUNT.pattern}|[1-9]\d{{0,8}})"
_AMOUNT_OR_RANGE = regex.compile(rf"{_AMOUNT}(?:{_DASH}{_AMOUNT})?")
_CURRENCY = r"\p{Sc}|\b(?:euros?|eur|dollars?|usd|pounds?|gbp|chf|yen|yuan|rupees?|pesos?|bucks)\b"
_CURRENCY_BEFORE = regex.compile(rf"(?<=(?:{_CURRENCY}) ?)", regex.IGNORECASE)
_CURRENCY_AFTER = regex.compile(rf"(?:,\d\d)? ?(?:{_CURRENCY})", regex.IGNORECASE)
_PHONE_LABEL_BEFORE = regex.compile(
    r"(?<=\b(?:(?:call|text|ring)(?: \w{2,4})?(?: at| on)?|(?:my|his|her|our|their) number|(?:tele)?phone|tel|mobile"
    r"|cell|fax|whatsapp)(?: number)?(?: is|'s)?[ :.]{1,3})",
    regex.IGNORECASE,
)

# Only a checksum tells a card number with these separators from a list of numbers.
_LIST_OF_GROUPS = regex.compile(r"(?<!\d)\d{3,8}+(?:[\s,;_|\p{Pd}]{1,3}+\d{3,8}+(?!\d))++")
_LIST_SEPARATOR = regex.compile(r"[\t\r\n,;_|]")
_CARD_GROUPINGS = ((4, 4, 4, 4, 3), (4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (8, 8))
_IBAN_CANDIDATE = regex.compile(r"(?<![A-Z0-9])[A-Z]{2}[0-9]{2}(?:[\s-]?[A-Z0-9]){11,30}", regex.IGNORECASE)
_IBAN_GROUP_END = regex.compile(r"(?<=[A-Z0-9])(?![A-Z0-9])", regex.IGNORECASE)


def redact_ibans(text: str) -> str:
    """Replace each IBAN in `text` that has its country's length and a valid mod 97 checksum."""
    position = 0
    parts = []
    for candidate in _IBAN_CANDIDATE.finditer(text, overlapped=True):
        if candidate.start() < position:
            continue
        lengths = (end.start() for end in _IBAN_GROUP_END.finditer(candidate[0]))
        length = next((length for length in lengths if _is_iban(candidate[0][:length])), None)
        if length:
            parts += [text[position : candidate.start()], "[IBAN]"]
            position = candidate.start() + length
    return "".join([*parts, text[position:]])


def _is_iban(text: str) -> bool:
    return bool(iban.is_valid(regex.sub(r"\s", "", text), check_country=False))


def redact_numbers(text: str) -> str:
    """Replace card numbers, and each run of 7 digits or more in `text` that has no other likely meaning."""
    text = _LIST_OF_GROUPS.sub(_redact_listed_cards, text)
    return _DIGIT_RUN.sub(_redact_digit_run, text)


def _redact_listed_cards(match: regex.Match[str]) -> str:
    text: str = match[0]
    groups = list(regex.finditer(r"\d+", text))
    digits = [group[0] for group in groups]
    position = 0
    parts = []
    for index, group in enumerate(groups):
        if group.start() < position or not (count := _count_card_groups(digits[index : index + 5])):
            continue
        end = groups[index + count - 1].end()
        if _LIST_SEPARATOR.search(text, group.start(), end):
            parts += [text[position : group.start()], "[CARD]"]
            position = end
    return "".join([*parts, text[position:]])


def _count_card_groups(groups: list[str]) -> int:
    """How many of the first `groups` form a card number that passes the Luhn check, or 0."""
    for grouping in _CARD_GROUPINGS:
        selected = groups[: len(grouping)]
        if tuple(map(len, selected)) != grouping or all(regex.fullmatch(_YEAR, group) for group in selected):
            continue
        if luhn.is_valid(_to_ascii_digits("".join(selected))):
            return len(grouping)
    return 0


def _redact_digit_run(match: regex.Match[str]) -> str:
    run: str = match[0]
    if run.count(". ") != 1 or run.lstrip("(").startswith(("+", "0")):
        return _redact_span(match.string, *match.span())
    # A single full stop ends a sentence, as in `in 2019. 300 people`.
    start, end = match.span()
    boundary = start + run.index(". ")
    return f"{_redact_span(match.string, start, boundary)}. {_redact_span(match.string, boundary + 2, end)}"


def _redact_span(text: str, start: int, end: int) -> str:
    run = text[start:end]
    digits = _to_ascii_digits(run)
    is_counting = digits in "0123456789876543210" and not regex.search(r"\d\d", run)
    if len(digits) < MIN_PHONE_DIGITS or is_counting:
        return run
    number = run.lstrip("(")
    is_international = number.startswith("+") and _is_possible_international(digits)
    if not is_international and not _PHONE_LABEL_BEFORE.match(text, start):
        has_currency = bool(_CURRENCY_BEFORE.match(text, start) or _CURRENCY_AFTER.match(text, end))
        if _is_amount(number.removeprefix("+"), digits, has_currency):
            return run
    is_card = len(digits) >= MIN_CARD_DIGITS and not number.startswith(("+", "0"))
    unclosed_parenthesis = "(" if run.count("(") > run.count(")") else ""
    return unclosed_parenthesis + ("[CARD]" if is_card else "[PHONE]")


def _is_amount(number: str, digits: str, has_currency: bool) -> bool:
    if has_currency and _AMOUNT_OR_RANGE.fullmatch(number):
        return True
    is_grouped = bool(_GROUPED_AMOUNT.fullmatch(number))
    if is_grouped and len(digits) < MIN_GROUPED_PHONE_DIGITS and digits.endswith("000"):
        return True
    is_round = len(digits.rstrip("0")) <= MAX_ROUND_SIGNIFICANT_DIGITS and not digits.startswith("0")
    return is_round and (is_grouped or number.isdigit())


def _is_possible_international(digits: str) -> bool:
    try:
        return phonenumbers.is_possible_number(phonenumbers.parse(f"+{digits}"))
    except phonenumbers.NumberParseException:
        return False


def _to_ascii_digits(text: str) -> str:
    digits = "".join(filter(str.isdecimal, text))
    return digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)
