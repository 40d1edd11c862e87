"""Credentials: API keys in known formats, secrets in URLs, labelled values, and tokens that look like passwords."""

import re

import regex

_PLACEHOLDER = "[SECRET]"
MIN_REPEATED_LENGTH = 6  # a shorter secret, such as a PIN, occurs in other messages by chance

_KEY_PREFIXES = (
    r"sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|hf_|npm_|pypi-|xox[abeprs]-|xapp-|gsk_|xai-"
    r"|dop_v1_|shp(?:at|ss|ca)_|AIza|ya29\.|GOCSPX-|SG\.|eyJ"
)
_API_KEY = regex.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?s:.*?)(?:-----END [A-Z ]{0,60}-----|\Z)"
    rf"|(?<![A-Za-z0-9_-])(?:(?:{_KEY_PREFIXES})(?=[A-Za-z_.-]{{0,64}}[0-9A-Z]|[a-z]{{20}})"
    r"[A-Za-z0-9_-]{16,}+(?:\.[A-Za-z0-9_-]{6,}+)*+"
    r"|A[KS]IA[A-Z0-9]{12,}+"
    r"|[0-9]{8,10}:AA[A-Za-z0-9_-]{30,}+)"  # a Telegram bot's token
    r"|(?<=\b[Bb]earer )[A-Za-z0-9_.~+/-]{20,}+=*+"
)

_URL_VALUE = r"[^\s&#<>\"'\[]*[^\s&#<>\"'\[.,;)!?]"
_URL_SECRET = regex.compile(
    r"(?<=://[^\s/:@]{0,64}:)[^\s/\[]{1,128}(?=@[\w.-])"  # the password of `user:password@host`
    r"|[?&#;](?:[\w-]{0,24}(?:token|secret|pass(?:word|wd|code)?|pwd|api_?key|signature|credential|session_?(?:id)?)"
    rf"|(?:[\w-]{{0,24}}[_-])?(?:key|auth|code|otp|pin|pw|sig|sid|jwt))=\K{_URL_VALUE}"
    r"|(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks|chat\.whatsapp\.com)/\K[\w/-]{12,}+",
    regex.IGNORECASE,
)

# Any word may follow a password label. A code label is also an everyday word, so its value needs digits.
_PASSWORD_LABELS = (
    "pass ?word|passwd|passphrase|passcode|pwd|pw|passwort|kennwort|contraseña|mot de passe|senha|wachtwoord|hasło"
    "|lösenord|пароль|密码|密碼|パスワード|비밀번호"
)
_CODE_LABELS = (
    "code|pin|puk|otp|2fa|cvv2?|cvc2?|código|codice|clave|kod|код|пин|验证码|驗證碼|暗証番号|認証コード|인증번호"
)
_ASSIGNED_LABELS = "token|secret|key|apikey|pass|combination"  # these count only before `is`, `:` or `=`
_WORD_START = r"(?<![\p{Latin}\p{Cyrillic}])"
_WORD_END = r"(?![\p{Latin}\p{Cyrillic}])"
_PUBLIC_CODE = r"(?<!\b(?:zip|post|postal|area|country|error|exit|status|dress|source|course|of|morse|colou?r)[ -]?)"
_PASSWORD_LABEL = rf"{_WORD_START}(?:{_PASSWORD_LABELS}){_WORD_END}"
_CODE_LABEL = rf"{_WORD_START}{_PUBLIC_CODE}(?:{_CODE_LABELS}|pincode){_WORD_END}"
_ASSIGNED_LABEL = rf"{_WORD_START}(?:{_ASSIGNED_LABELS}){_WORD_END}"
_QUALIFIER = r"(?: (?:number|again|now)| (?:for|to|of|on|at|für|de|del|du|от)(?: [\p{L}'.-]{1,24}+){1,4}?)?"
_VERB = r"(?: (?:is|was|should be|will be|to|ist|lautet|es|est|é|è)|['’]s)(?: now| still| just)?(?= |:|\n)"
_ASSIGNMENT = rf"(?:{_VERB}[ :=-]{{0,4}}\n?|[\"']? ?(?:[:=：是为は]|->|[-–—](?= )){{1,2}} ?\n?)"
_QUOTED = r"(?<=[\"“„'‘`])[^\n\"”“'’`]{3,64}(?=[\"”“'’`])"
_OPEN_QUOTE = r"[\"“„'‘`]"
_NOT_REDACTED = r"(?!\S{0,128}\[[A-Z]{4,6}\])"
_TOKEN = rf"{_NOT_REDACTED}[^\s，。]{{0,127}}[^\s.,;)，。\"”'’`]"
_TOKEN_WITH_DIGIT = rf"(?=\S{{0,64}}\d)(?=\S{{4}}){_TOKEN}"
_COMPLEX_TOKEN = rf"(?=\S{{0,64}}(?:\d|[!#$%&*@^_+=][^\s!?.]|(?-i:\p{{Ll}}\p{{Lu}})))(?=\S{{4}}){_TOKEN}"
_NUMERIC_CODE = r"(?:[A-Z]{1,3}-)?\d(?:[ -]?\d){2,11}+(?![\p{Latin}%]|[.,:/]\d)"
_CODE = rf"(?:{_NUMERIC_CODE}|(?=\S{{0,64}}\p{{Latin}})(?=\S{{6}}){_TOKEN_WITH_DIGIT})"
_PREDICATE = (
    r"(?:a|an|the|my|your|his|her|our|their|it|its|this|that|not|no|on|in|at|for|to|with|too|so|very|really|also|way"
    r"|same|wrong|incorrect|invalid|right|required|needed|expired|saved|stored|set|changed|being|written|case|long"
    r"|short|weak|strong|empty|blank|different|fine|ok|what|like|something|and|or|but|if|when|i|you|we|is|be|get|log"
    r"|login|use|do|access|make|work|working)(?![\w@#$%&*])"
)
_PHRASE = rf"(?!{_PREDICATE}|\W){_TOKEN}(?: (?!(?:and|but|if|so|or|for|then|lol)\b)\w{{1,32}}+){{0,5}}"
_ANY_LABEL = re.compile(f"{_PASSWORD_LABELS}|{_CODE_LABELS}|{_ASSIGNED_LABELS}")  # `re` is faster on literals
_LABELLED = regex.compile(
    rf"{_PASSWORD_LABEL}{_QUALIFIER}(?:{_ASSIGNMENT}| ){_OPEN_QUOTE}\K{_NOT_REDACTED}{_QUOTED}"
    rf"|{_PASSWORD_LABEL}{_QUALIFIER}(?:{_ASSIGNMENT}|\??\s?)\K{_COMPLEX_TOKEN}"
    rf"|{_PASSWORD_LABEL}{_QUALIFIER}(?! to ){_ASSIGNMENT}\K{_PHRASE}"
    rf"|(?:{_CODE_LABEL}|{_ASSIGNED_LABEL}){_QUALIFIER}{_ASSIGNMENT}{_OPEN_QUOTE}?\K{_CODE}"
    rf"|{_CODE_LABEL}(?: number)?[ #\n]{{0,2}}\K{_NUMERIC_CODE}"
    rf"|(?<!\S){_CODE}(?= (?:is|as) (?:your|the|my|our) (?:[\w-]{{1,24}}+ ){{0,3}}?"
    rf"(?:{_PASSWORD_LABEL}|{_CODE_LABEL}))",
    regex.IGNORECASE,
)

_UNLABELLED_TOKEN = regex.compile(r"(?<![^\s\"'`(])(?![@#/~$<])[!#-&*-~]{8,}+")
_NOT_A_PASSWORD = regex.compile(r"://|^www\.|[\[\]{}<>,;:\\|]|\.[A-Za-z][A-Za-z0-9]{1,4}\b|^[\w.-]*=")
_CHARACTER_CLASS_RUN = regex.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[!#$%&*@^]+")
MIN_PASSWORD_CLASS_RUNS = 5  # `Tr0ub4dor&3` has 7, and `iPhone11Pro` has 4

# A turn that mentions a credential, and a later message that consists of its value. The first is valid for RE2 too.
REQUEST_PREFILTER = rf"(?i:{_PASSWORD_LABELS}|\b(?:code|pin|otp|cvv|cvc)\b|код|验证码)"
_PASSWORD_QUESTION = regex.compile(
    rf"(?:\b(?:what|whats|send|give|tell|need)\b[^\n.?]{{0,40}}{_PASSWORD_LABEL}"
    rf"|{_PASSWORD_LABEL}[^\n.?]{{0,30}}[?？])",
    regex.IGNORECASE,
)
_ANSWER_START = r"^(?:(?:oh|ok|sure|yes|yeah|yep),? )?"
_ANSWER_VERB = r"(?:it['’]?s|it is|should be):? "
_CODE_ANSWER = regex.compile(
    rf"{_ANSWER_START}(?:{_ANSWER_VERB}\K{_CODE}|(?:try |use )?\K{_CODE}(?=[.!]?$))", regex.I | regex.M
)
_WORD_ANSWER = regex.compile(
    rf"{_ANSWER_START}(?:{_ANSWER_VERB}\K{_PHRASE}|\K(?!{_PREDICATE}|\W)(?=\S{{7}}){_TOKEN}$)", regex.I | regex.M
)

_LABELS_OF_DIGITS = f"(?i:{_CODE_LABELS}|{_ASSIGNED_LABELS})"
PREFILTER = (
    rf"(?i:{_PASSWORD_LABELS}|bearer|\.com/)|(?s:{_LABELS_OF_DIGITS}.*\p{{Nd}}|\p{{Nd}}.*{_LABELS_OF_DIGITS})"
    rf"|://|[?&#;]\S+=|{_KEY_PREFIXES}|A[KS]IA|PRIVATE KEY|[A-Z][!-~]*[0-9]|[0-9][!-~]*[A-Z]"
)


def redact_url_secrets(text: str) -> str:
    """Replace the passwords, tokens and signatures in the URLs of `text`."""
    return _URL_SECRET.sub(_PLACEHOLDER, text) if "=" in text or "/" in text else text


def redact_credentials(text: str) -> str:
    """Replace the API keys, labelled credentials and password-like tokens in `text`."""
    text = _API_KEY.sub(_PLACEHOLDER, text)
    if _ANY_LABEL.search(text.lower()):
        text = _LABELLED.sub(_PLACEHOLDER, text)
    return _UNLABELLED_TOKEN.sub(_redact_password_like, text)


def _redact_password_like(match: regex.Match[str]) -> str:
    token: str = match[0].rstrip(".,;?")
    has_all_classes = token.lower() != token != token.upper() and any(map(str.isdigit, token))
    if not has_all_classes or _NOT_A_PASSWORD.search(token):
        return match[0]
    # Words, identifiers and paths change their character class only at separators.
    run_count = max(len(_CHARACTER_CLASS_RUN.findall(part)) for part in regex.split(r"[-_./+]", token))
    return _PLACEHOLDER + match[0][len(token) :] if run_count >= MIN_PASSWORD_CLASS_RUNS else match[0]


def redact_answer(text: str, request: str) -> str:
    """Replace a bare credential in `text`, which answers a `request` that matches `REQUEST_PREFILTER`."""
    text = _CODE_ANSWER.sub(_PLACEHOLDER, text)
    return _WORD_ANSWER.sub(_PLACEHOLDER, text) if _PASSWORD_QUESTION.search(request) else text


def find_removed_secrets(original: str, redacted: str) -> set[str]:
    """The tokens of `original` that `redacted` lacks, and that are distinctive enough to be redacted anywhere."""
    if _PLACEHOLDER not in redacted:
        return set()
    tokens = regex.findall(r"[!#-&*+\--9@-Z^_a-z~]++", original)
    stripped = (token.strip(".!") for token in tokens)
    distinctive = (token for token in stripped if len(token) >= MIN_REPEATED_LENGTH and regex.search(r"\d", token))
    return {token for token in distinctive if token not in redacted}
