"""Names of authors and conversations that contain PII, such as `WhatsApp Chat with +44 7700 900456`.

Inside the library such a name is a *hashed name*, which is the same on every machine, so that a model can look its
speaker up. Hashing all phone numbers would reverse it, so outputs contain a *pseudonym*, which is keyed.
"""

import hashlib
import hmac
import logging
import secrets

import regex
from filelock import FileLock

from inrole.utils.atomic_io import get_cache_directory, write_atomically
from inrole.utils.pii.redaction import redact_pii

HASH_BYTES = 7
PSEUDONYM_BYTES = 6

_HASHED_NAME = regex.compile(rf"(?s)(?P<redacted>.*)#(?P<hash>[a-p]{{{2 * HASH_BYTES}}})")
_UUID = regex.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Hashes are written in letters, because a run of digits would look like a phone number.
_HEX_TO_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
_LETTERS_TO_HEX = str.maketrans("abcdefghijklmnop", "0123456789abcdef")

log = logging.getLogger(__name__)


def is_private_name(name: str) -> bool:
    """Whether `name` contains PII, or is the hashed form of a name that does."""
    return is_hashed_name(hash_private_name(name))


def is_hashed_name(name: str) -> bool:
    return bool(_HASHED_NAME.fullmatch(name))


def compute_name_hash(name: str) -> bytes:
    """The hash of `name`, which is the same for a name and its hashed form."""
    if match := _HASHED_NAME.fullmatch(name):
        return bytes.fromhex(match["hash"].translate(_LETTERS_TO_HEX))
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=HASH_BYTES).digest()


def hash_private_name(name: str) -> str:
    """`name` if it contains no PII, and otherwise its redacted form followed by its hash."""
    if is_hashed_name(name) or _UUID.fullmatch(name) or (redacted := redact_pii(name)) == name:
        return name
    return f"{redacted}#{compute_name_hash(name).hex().translate(_HEX_TO_LETTERS)}"


def strip_name_hash(name: str) -> str:
    match = _HASHED_NAME.fullmatch(name)
    return match["redacted"] if match else name


def pseudonymize_name(name: str, key: bytes) -> str:
    """Replace the hash of a hashed `name` by its HMAC under `key`. Any other name is returned unchanged."""
    if not is_hashed_name(name):
        return name
    digest = hmac.digest(key, compute_name_hash(name), "sha256")[:PSEUDONYM_BYTES]
    return f"{strip_name_hash(name)}#{digest.hex().translate(_HEX_TO_LETTERS)}"


def load_pseudonym_key() -> bytes:
    """The user's random key, which is created in the cache directory on first use."""
    path = get_cache_directory() / "pseudonyms.key"
    try:
        if not path.exists():
            with FileLock(path.with_suffix(".lock"), mode=0o600):
                if not path.exists():
                    with write_atomically(path) as temporary_path:
                        temporary_path.write_bytes(secrets.token_bytes(32))
        return path.read_bytes()
    except OSError as error:
        log.warning("Pseudonyms will differ in the next run, because %s cannot be used: %s.", path, error)
        return secrets.token_bytes(32)
