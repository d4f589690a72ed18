"""Creates, tests and deletes a team's webhooks."""

from collections.abc import Collection
from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.shortcuts import get_object_or_404
from django.utils import timezone

from runs.actions.webhooks.delivery import CLAIM, allowed_target, send, signing_secret
from runs.actions.webhooks.messages import TEST_TOPIC, Notice, body_for
from runs.models.webhook import Delivery, Shape, Topic, Webhook
from runs.queries.access import get_webhook
from teams.access import require_role
from teams.actions.audit import record
from teams.keys import encrypt
from teams.models import Membership, Role
from teams.names import MAX_NAME, clean_name
from teams.refusals import Conflict, Refused, TooOften

MAX_WEBHOOKS = 20
TESTS_A_MINUTE = 10


@transaction.atomic
def create_webhook(
    member: Membership, url: str, name: str = "", shape: str = Shape.PLAIN, topics: Collection[str] = tuple(Topic)
) -> tuple[Webhook, str]:
    """The webhook and its signing secret, which is not shown again."""
    require_role(member, Role.OWNER)
    url = url.strip()
    target = allowed_target(url)
    if not topics:
        raise Refused("Choose at least one thing to be told about.", "topics")
    if member.team.webhooks.count() >= MAX_WEBHOOKS:
        raise Conflict(f"A team can have {MAX_WEBHOOKS} webhooks. Delete one first.")
    webhook = member.team.webhooks.create(
        name=clean_name(name, required=False) or target.authority[:MAX_NAME],
        origin=target.origin,
        url_ciphertext=encrypt(url),
        shape=shape,
        topics=[topic for topic in Topic.values if topic in topics],
    )
    record(member, "webhook.create", webhook.name, origin=webhook.origin)
    return webhook, signing_secret(webhook)


@transaction.atomic
def delete_webhook(member: Membership, webhook_id: UUID) -> None:
    webhook = get_webhook(member, webhook_id)
    require_role(member, Role.OWNER)
    record(member, "webhook.delete", webhook.name, origin=webhook.origin)
    webhook.delete()


def send_test(member: Membership, webhook_id: UUID) -> Delivery:
    """Tried once and at once, since someone is waiting for the result."""
    webhook = get_webhook(member, webhook_id)
    require_role(member, Role.OWNER)
    now = timezone.now()
    if webhook.deliveries.filter(run=None, created_at__gt=now - timedelta(minutes=1)).count() >= TESTS_A_MINUTE:
        raise TooOften(f"A webhook can be tested {TESTS_A_MINUTE} times a minute. Wait a moment.")
    notice = Notice(TEST_TOPIC, "", f"A test from Heldout, sent by {member.user.username} of {member.team.name}.")
    delivery = webhook.deliveries.create(topic=notice.topic, body=body_for(webhook, notice), next_try_at=now + CLAIM)
    send([delivery])
    return get_object_or_404(webhook.deliveries, pk=delivery.pk)
