"""Writes webhook messages to the outbox. They follow from the state of runs, so that no crash can lose one."""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from runs.evidence.wording import some_of
from runs.models import Run
from runs.models.webhook import Delivery, Shape, Topic, Webhook
from runs.protocol.spec import money_text
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.attention import flags_of

TEST_TOPIC = "webhook.test"
# Slack refuses a section of more than 3,000 characters, and a failed run's reason can be longer.
_SLACK_CHARACTERS = 500

# An ending waits this long for its verdict. A lost run's evidence may never be sealed.
VERDICT_WAIT = timedelta(minutes=1)
LOOK_BACK = timedelta(days=7)
# A job that prints every quarter of an hour stalls four times an hour.
BETWEEN_STALLS = timedelta(hours=1)


@dataclass(frozen=True)
class Notice:
    topic: str
    occasion: str
    sentence: str
    run: Run | None = None


def body_for(webhook: Webhook, notice: Notice) -> str:
    return json.dumps(_slack(notice) if webhook.shape == Shape.SLACK else _plain(webhook, notice))


def ending_of(run: Run) -> str:
    reason = f": {run.reason.replace('_', ' ') if run.status == 'stopped' else run.reason}" if run.reason else ""
    sentences = [f"{run.status}{reason}".rstrip(".")]
    comparison = _comparison(run)
    if comparison and comparison["difference"] is not None:
        points, trust = f"{comparison['difference']:+.4f}", str(comparison["trust"]).replace("_", "-")
        sentences.append(f"Verdict: {comparison['verdict']} (difference {points}, {trust})")
        if worse := [
            row["name"] or "" for row in comparison.get("environments") or [] if row["verdict"] == "regressed"
        ]:
            sentences.append(f"Regressed: {some_of(worse)}")
    if run.cost is not None:
        sentences.append(f"Cost: ${money_text(run.cost)}")
    return f"“{run.name}” " + ("was " if run.status in ("stopped", "lost") else "") + ". ".join(sentences) + "."


def _plain(webhook: Webhook, notice: Notice) -> dict[str, Any]:
    data = {"team": webhook.team.name, "message": notice.sentence, "run": notice.run and _summary(notice.run)}
    return {"type": notice.topic, "timestamp": timezone.now().isoformat(), "data": data}


def _summary(run: Run) -> dict[str, Any]:
    return {
        "id": str(run.id),
        "name": run.name,
        "url": _page_of(run),
        "status": run.status,
        "reason": run.reason,
        "exit_code": run.exit_code,
        "cost": _money(run.cost),
        "spending_limit": _money(run.spending_limit),
        "comparison": _comparison(run),
    }


def _slack(notice: Notice) -> dict[str, Any]:
    """A run's name and reason are users' text: they must not mention a channel, make a link or format anything."""
    sentence = notice.sentence
    if len(sentence) > _SLACK_CHARACTERS:
        sentence = sentence[:_SLACK_CHARACTERS] + "…"
    text = html.escape(sentence, quote=False)
    blocks: list[dict[str, Any]] = [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}]
    if notice.run:
        link = {"type": "mrkdwn", "text": f"<{_page_of(notice.run)}|Open the run>"}
        blocks.append({"type": "context", "elements": [link]})
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


def _comparison(run: Run) -> dict[str, Any] | None:
    return run.evidence.comparison if hasattr(run, "evidence") else None


def _money(amount: Decimal | None) -> str | None:
    return None if amount is None else money_text(amount)


def _page_of(run: Run) -> str:
    return f"{settings.PUBLIC_URL}/runs/{run.id}/"


def announce() -> None:
    now = timezone.now()
    for webhook in Webhook.objects.select_related("team"):
        notices = [notice for notice in (*_endings(webhook), *_warnings(webhook)) if notice.topic in webhook.topics]
        deliveries = [
            Delivery(
                webhook=webhook,
                run=notice.run,
                topic=notice.topic,
                occasion=notice.occasion,
                body=body_for(webhook, notice),
                next_try_at=now,
            )
            for notice in notices
        ]
        Delivery.objects.bulk_create(deliveries, ignore_conflicts=True)


def _endings(webhook: Webhook) -> Iterator[Notice]:
    if Topic.ENDED not in webhook.topics:
        return
    now = timezone.now()
    # A lost external run can report again and then succeed, which is announced too.
    told = webhook.deliveries.filter(run=OuterRef("pk"), topic=Topic.ENDED, occasion=OuterRef("status"))
    ended = _runs(webhook).filter(
        Q(concluded_at__isnull=False) | Q(status=Status.LOST) | Q(finished_at__lt=now - VERDICT_WAIT),
        ~Exists(told),
        finished_at__gte=max(webhook.created_at, now - LOOK_BACK),
    )
    for run in ended.select_related("evidence").defer("evidence__manifest").order_by("finished_at"):
        yield Notice(Topic.ENDED, run.status, ending_of(run), run)


def _warnings(webhook: Webhook) -> Iterator[Notice]:
    stalls = webhook.deliveries.filter(topic=Topic.STALLED, created_at__gt=timezone.now() - BETWEEN_STALLS)
    lately_stalled = set(stalls.values_list("run_id", flat=True))
    for run in _runs(webhook).filter(status=Status.RUNNING, concluded_at=None):
        for flag in flags_of(run):
            if flag.code == "silent" and run.id not in lately_stalled:
                yield Notice(Topic.STALLED, str(run.last_heard_at), f"“{run.name}” has stalled. {flag.message}", run)
            elif flag.code == "near_limit":
                limits = f"{run.spending_limit} {run.time_limit}"
                yield Notice(Topic.NEAR_LIMIT, limits, f"“{run.name}” is near its limit. {flag.message}", run)


def _runs(webhook: Webhook) -> QuerySet[Run]:
    return Run.objects.filter(team=webhook.team).exclude(kind=RunKind.IMPORTED)
