"""Random keys that are stored only as a hash, keys derived from the console's own, and encryption."""

import base64
import hashlib
import secrets

from cryptography.fernet import Fernet, InvalidToken
from django.utils.crypto import salted_hmac

from teams.refusals import Conflict


def new_key(prefix: str = "") -> str:
    return prefix + secrets.token_urlsafe(32)


def key_digest(key: str) -> str:
    # The keys hold 256 random bits, so a slow password hash would add nothing.
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def derived_key(purpose: str) -> bytes:
    """32 bytes for one purpose. All come from `SECRET_KEY`, so there is one thing to back up and give to workers."""
    return salted_hmac("heldout.derived_key", purpose, algorithm="sha256").digest()


def encrypt(text: str) -> bytes:
    """For values that must be read back, and that a copy of the database alone must not give away."""
    return _cipher().encrypt(text.encode())


def decrypt(ciphertext: bytes | memoryview, described_as: str) -> str:
    try:
        return _cipher().decrypt(bytes(ciphertext)).decode()
    except InvalidToken:
        raise Conflict(
            f"{described_as} was stored under another secret key. "
            "Give this machine the console's HELDOUT_SECRET_KEY, or enter the value again."
        ) from None


def _cipher() -> Fernet:
    return Fernet(base64.urlsafe_b64encode(derived_key("secrets")))
