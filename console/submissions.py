"""A request that arrives twice, by a double click, a reload or a client's retry, is carried out once."""

import base64
import json
import time
from datetime import timedelta

from cryptography.fernet import Fernet, InvalidToken
from django.utils import timezone
from django.utils.crypto import salted_hmac

from teams.keys import key_digest
from teams.models import Submission
from teams.refusals import Conflict

# Longer than a session, and so than any form that could still be sent.
RETENTION = timedelta(days=30)
WAIT_SECONDS = 30
POLL_SECONDS = 0.05


class Once:
    """Inside the block, `earlier` is the answered submission with this content, or None for the first.

    The first one calls `keep` if it succeeded. Otherwise the same request may be tried again. The content must hold
    something random that the console does not store, since the key to the kept answer is made from it.
    """

    def __init__(self, *content: object) -> None:
        secret = salted_hmac("heldout.submission", json.dumps(content, sort_keys=True), algorithm="sha256")
        self._cipher = Fernet(base64.urlsafe_b64encode(secret.digest()))
        self._digest = key_digest(secret.hexdigest())
        self.earlier: Submission | None = None

    def __enter__(self) -> "Once":
        Submission.objects.filter(created_at__lt=timezone.now() - RETENTION).delete()
        deadline = time.monotonic() + WAIT_SECONDS
        # No transaction can span the request, which may have to commit and then wait for a worker.
        while time.monotonic() < deadline:
            submission, is_first = Submission.objects.get_or_create(digest=self._digest)
            if is_first or submission.location is not None:
                self.earlier = None if is_first else submission
                return self
            time.sleep(POLL_SECONDS)
        raise Conflict(
            "This was already sent, and has not been answered yet. Check for its result before you repeat it."
        )

    def __exit__(self, *error: object) -> None:
        Submission.objects.filter(digest=self._digest, location=None).delete()

    def keep(self, location: str, page: bytes | None = None) -> None:
        Submission.objects.filter(digest=self._digest).update(
            location=location, page=page and self._cipher.encrypt(page)
        )

    def earlier_page(self, max_seconds: int | None = None) -> bytes | None:
        try:
            return self._cipher.decrypt(bytes((self.earlier and self.earlier.page) or b""), max_seconds)
        except InvalidToken:
            return None
