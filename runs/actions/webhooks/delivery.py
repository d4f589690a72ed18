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

# MERGED targets.py: Where a webhook may point. The console sits inside a network that its users may not be allowed
# MERGED to reach.
MAX_URL = 2000
_DEFAULT_PORTS = {"http": 80, "https": 443}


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


# MERGED post.py: One signed request. `http.client` follows no redirect and uses no proxy, so it reaches the allowed
# MERGED host alone.
TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Answer:
    status: int | None
    error: str | None


def signing_secret(webhook: Webhook) -> str:
    return "whsec_" + base64.b64encode(derived_key(f"webhook {webhook.id}")).decode()


def post(delivery: Delivery) -> Answer:
    """Uses no database connection, so it can run in any thread."""
    try:
        # Checked again: the operator may have withdrawn the host since the webhook was made.
        target = allowed_target(decrypt(delivery.webhook.url_ciphertext, "The webhook's URL"))
        status = _request(target, delivery.body.encode(), _headers(delivery))
    except Refused as refusal:
        return Answer(None, refusal.message)
    except TimeoutError:
        return Answer(None, f"No answer within {TIMEOUT_SECONDS} seconds.")
    except OSError as error:
        return Answer(None, f"The connection failed: {error.strerror or type(error).__name__}.")
    except (HTTPException, UnicodeError):
        return Answer(None, "The receiver's name or answer was not valid HTTP.")
    if 300 <= status < 400:
        return Answer(status, f"The receiver answered {status}. Redirects are not followed; use the final URL.")
    return Answer(status, None if 200 <= status < 300 else f"The receiver answered {status}.")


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
    connect = HTTPSConnection if target.scheme == "https" else HTTPConnection
    connection = connect(target.host, target.port, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("POST", target.path, body, headers)
        # The body stays unread: showing it would let users read pages of the allowed host.
        with connection.getresponse() as response:
            return response.status
    finally:
        connection.close()


# MERGED outbox.py:
RETRY_AFTER = [timedelta(seconds=seconds) for seconds in (10, 60, 300, 1800, 7200, 21600, 57600)]
BATCH = 16
# If the sender dies with a message in hand, another takes it up after this long.
CLAIM = timedelta(minutes=1)


def deliver_webhooks() -> None:
    """The reconciler's duty. Safe to run twice at once; a receiver that hangs delays it by a few seconds at most."""
    announce()
    send(_claim_due())


def send(deliveries: list[Delivery]) -> None:
    if not deliveries:
        return
    pool = ThreadPoolExecutor(len(deliveries))
    answers = [pool.submit(post, delivery) for delivery in deliveries]
    # A socket's timeout covers neither the name look-up nor an answer that trickles in.
    wait(answers, TIMEOUT_SECONDS + 1)
    pool.shutdown(wait=False)
    late = Answer(None, f"No answer within {TIMEOUT_SECONDS} seconds.")
    for delivery, answer in zip(deliveries, answers, strict=True):
        _settle(delivery, answer.result() if answer.done() else late)


@transaction.atomic
def _claim_due() -> list[Delivery]:
    now = timezone.now()
    due = Delivery.objects.filter(status=DeliveryStatus.PENDING, next_try_at__lte=now).select_related("webhook")
    claimed = list(due.select_for_update(skip_locked=True, of=["self"]).order_by("next_try_at")[:BATCH])
    Delivery.objects.filter(pk__in=[delivery.pk for delivery in claimed]).update(next_try_at=now + CLAIM)
    return claimed


def _settle(delivery: Delivery, answer: Answer) -> None:
    now = timezone.now()
    if answer.error is None:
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
        response_status=answer.status,
        error=answer.error,
    )
