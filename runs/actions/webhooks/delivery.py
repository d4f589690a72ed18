"""Sends the outbox's messages, signed, and only to hosts that the operator allows.

The console sits inside a network that its users may not be allowed to reach.
"""

import base64
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import timedelta
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from django.conf import settings
from django.db import transaction
from django.db.models import F
from django.utils import timezone
from standardwebhooks import Webhook as Signer

from runs.actions.webhooks.messages import announce
from runs.models.webhook import Delivery, DeliveryStatus, Webhook
from teams.keys import decrypt, derived_key
from teams.refusals import Refused

MAX_URL = 2000
_DEFAULT_PORTS = {"http": 80, "https": 443}

TIMEOUT_SECONDS = 5
# A socket's timeout covers neither the name look-up nor an answer that trickles in.
WAIT_SECONDS = TIMEOUT_SECONDS + 1
_TIMED_OUT = f"No answer within {TIMEOUT_SECONDS} seconds."

RETRY_AFTER = [timedelta(seconds=seconds) for seconds in (10, 60, 300, 1800, 7200, 21600, 57600)]
BATCH = 16
# If the sender dies while sending, another retries after this long.
CLAIM = timedelta(minutes=1)


@dataclass(frozen=True)
class Target:
    scheme: str
    host: str
    port: int
    path: str

    @property
    def authority(self) -> str:
        return self._bracketed + ("" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}")

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def is_allowed(self) -> bool:
        return bool({self.authority, f"{self._bracketed}:{self.port}"} & set(settings.WEBHOOK_HOSTS))

    @property
    def _bracketed(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host


def allowed_target(url: str) -> Target:
    """Decided from the text alone. The sender connects to these very parts, and never reads the URL again."""
    target = _parse(url)
    if not target.is_allowed:
        allowed = ", ".join(settings.WEBHOOK_HOSTS) or "none"
        raise Refused(
            f"The operator has not allowed webhooks to {target.authority}. "
            f"The hosts in HELDOUT_WEBHOOK_HOSTS are: {allowed}.",
            "url",
        )
    return target


def _parse(url: str) -> Target:
    if len(url) > MAX_URL:
        raise Refused(f"A URL can have at most {MAX_URL:,} characters.", "url")
    if not (url.isascii() and url.isprintable()) or " " in url:
        raise Refused("A URL cannot hold spaces or letters outside ASCII. Percent-encode them.", "url")
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise Refused("The URL's host or port is not valid.", "url") from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise Refused("Enter a whole URL, starting with https:// or http://.", "url")
    if "@" in parts.netloc:
        raise Refused("The URL cannot hold a username or password. Check the signature instead.", "url")
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return Target(parts.scheme, parts.hostname, _DEFAULT_PORTS[parts.scheme] if port is None else port, path)


@dataclass(frozen=True)
class Result:
    status: int | None
    error: str | None


def signing_secret(webhook: Webhook) -> str:
    return "whsec_" + base64.b64encode(derived_key(f"webhook {webhook.id}")).decode()


def post(delivery: Delivery) -> Result:
    """Uses no database connection, so it can run in any thread."""
    try:
        # Checked again: the operator may have withdrawn the host since the webhook was made.
        target = allowed_target(decrypt(delivery.webhook.url_ciphertext, "The webhook's URL"))
        status = _request(target, delivery.body.encode(), _headers(delivery))
    except Refused as refusal:
        return Result(None, refusal.message)
    except TimeoutError:
        return Result(None, _TIMED_OUT)
    except OSError as error:
        return Result(None, f"The connection failed: {error.strerror or type(error).__name__}.")
    except (HTTPException, UnicodeError):
        return Result(None, "The receiver's name or answer was not valid HTTP.")
    if 300 <= status < 400:
        return Result(status, f"The receiver answered {status}. Redirects are not followed; use the final URL.")
    return Result(status, None if 200 <= status < 300 else f"The receiver answered {status}.")


def _headers(delivery: Delivery) -> dict[str, str]:
    now = timezone.now()
    return {
        "Content-Type": "application/json",
        "User-Agent": "Heldout",
        "webhook-id": str(delivery.id),
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Signer(signing_secret(delivery.webhook)).sign(str(delivery.id), now, delivery.body),
    }


def _request(target: Target, body: bytes, headers: dict[str, str]) -> int:
    """`http.client` follows no redirect and uses no proxy, so it reaches only the allowed host."""
    connect = HTTPSConnection if target.scheme == "https" else HTTPConnection
    connection = connect(target.host, target.port, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("POST", target.path, body, headers)
        # The body stays unread: showing it would let users read pages of the allowed host.
        with connection.getresponse() as response:
            return response.status
    finally:
        connection.close()


def deliver_webhooks() -> None:
    """Run by the reconciler. Safe to run twice at once; a receiver that hangs delays it by a few seconds at most."""
    announce()
    send(_claim_due())


def send(deliveries: list[Delivery]) -> None:
    if not deliveries:
        return
    pool = ThreadPoolExecutor(len(deliveries))
    futures = [pool.submit(post, delivery) for delivery in deliveries]
    wait(futures, WAIT_SECONDS)
    pool.shutdown(wait=False)
    late = Result(None, _TIMED_OUT)
    for delivery, future in zip(deliveries, futures, strict=True):
        _record_result(delivery, future.result() if future.done() else late)


@transaction.atomic
def _claim_due() -> list[Delivery]:
    now = timezone.now()
    due = Delivery.objects.filter(status=DeliveryStatus.PENDING, next_try_at__lte=now).select_related("webhook")
    claimed = list(due.select_for_update(skip_locked=True, of=["self"]).order_by("next_try_at")[:BATCH])
    Delivery.objects.filter(pk__in=[delivery.pk for delivery in claimed]).update(next_try_at=now + CLAIM)
    return claimed


def _record_result(delivery: Delivery, result: Result) -> None:
    now = timezone.now()
    if result.error is None:
        status, next_try_at = DeliveryStatus.DELIVERED, None
    elif delivery.run_id and delivery.tries < len(RETRY_AFTER):
        status, next_try_at = DeliveryStatus.PENDING, now + RETRY_AFTER[delivery.tries]
    else:
        status, next_try_at = DeliveryStatus.FAILED, None
    Delivery.objects.filter(pk=delivery.pk).update(
        status=status,
        next_try_at=next_try_at,
        tries=F("tries") + 1,
        last_tried_at=now,
        response_status=result.status,
        error=result.error,
    )
