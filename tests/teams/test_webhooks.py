"""Every request here goes to the test's own receiver."""

import re
from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from runs.actions.webhooks import delivery as outbox
from runs.actions.webhooks.delivery import deliver_webhooks
from runs.models import Run
from runs.models.webhook import Delivery, Webhook
from runs.protocol.vocabulary import Status
from tests.evidence.builders import reported_run
from tests.evidence.test_checkpoints import scored
from tests.support.runs import completion, external_run, finish, make_worker, queued_run, start


@pytest.fixture
def hook(api, owner, receiver):
    def add(**body):
        response = api(owner).post("/api/v1/webhooks/", {"url": f"{receiver.url}/T0/private?a=1", **body})
        assert response.status_code == 201, response.text
        return response.json()

    return add


@pytest.fixture
def running(owner):
    make_worker()
    return start(queued_run(owner, name="night run"))


def topics(receiver):
    deliver_webhooks()
    return [message.json["type"] for message in receiver.messages]


def retry_now():
    Delivery.objects.exclude(next_try_at=None).update(next_try_at=timezone.now())
    deliver_webhooks()


def test_an_ending_is_sent_once_and_signed(hook, receiver, running, settings):
    secret, other_secret = hook()["secret"], hook(topics=["run.stalled"])["secret"]
    assert topics(receiver) == []
    finish(running, Status.STOPPED, "spending_limit", cost=Decimal("0.99"))
    assert topics(receiver) == topics(receiver) == ["run.ended"]
    (message,) = receiver.messages
    data = Verifier(secret).verify(message.body, message.headers)["data"]
    assert message.path == "/T0/private?a=1"
    assert data["message"] == "“night run” was stopped: spending limit. Cost: $0.99."
    assert (data["run"]["url"], data["run"]["cost"]) == (f"{settings.PUBLIC_URL}/runs/{running.id}/", "0.99")
    for key, body in [(other_secret, message.body), (secret, message.body.replace(b"0.99", b"0.01"))]:
        with pytest.raises(WebhookVerificationError):
            Verifier(key).verify(body, message.headers)


def test_an_ending_carries_the_verdict_and_its_trust(api, hook, receiver, owner):
    hook()
    run, outcomes = external_run(owner), {"baseline": "failed", "evaluation": "passed"}
    events = [completion(phase, task, outcome) for phase, outcome in outcomes.items() for task in range(20)]
    api(owner).post(f"/api/v1/runs/{run.id}/events/", events)
    api(owner).post(f"/api/v1/runs/{run.id}/finish/", {"status": "succeeded"})
    assert topics(receiver) == ["run.ended"]
    data = receiver.messages[0].json["data"]
    assert "Verdict: improved (difference +1.0000, self-reported)" in data["message"]
    assert data["run"]["cost"] is None
    assert data["run"]["comparison"] == api(owner).get(f"/api/v1/runs/{run.id}/comparison/").json()


def test_nothing_is_sent_of_earlier_runs_or_other_teams(hook, receiver, running, outsider):
    finish(running)
    hook()
    finish(external_run(outsider), finished_at=timezone.now())
    assert topics(receiver) == []


def test_a_stall_is_sent_once(hook, receiver, running):
    hook()
    Run.objects.update(last_heard_at=timezone.now() - timedelta(hours=3))
    assert topics(receiver) == topics(receiver) == ["run.stalled"]
    Delivery.objects.update(created_at=timezone.now() - timedelta(hours=2))
    assert topics(receiver) == ["run.stalled"]
    Run.objects.update(last_heard_at=timezone.now() - timedelta(hours=1))
    assert topics(receiver) == ["run.stalled"] * 2


def test_each_limit_is_warned_of_once(api, hook, receiver, running, owner):
    hook()
    Run.objects.update(cost=Decimal("0.79"))
    assert topics(receiver) == []
    Run.objects.update(cost=Decimal("0.80"))
    assert topics(receiver) == topics(receiver) == ["run.near_limit"]
    api(owner).post(f"/api/v1/runs/{running.id}/limits/", {"spending_limit": "2"})
    Run.objects.update(cost=Decimal("1.70"))
    assert topics(receiver) == ["run.near_limit"] * 2


def test_a_slack_message_keeps_a_runs_name_as_text(hook, receiver, running):
    hook(shape="slack")
    finish(running, Status.FAILED, "x" * 5000, name="<!channel> *now*")
    deliver_webhooks()
    (message,) = receiver.messages
    assert b"<!channel>" not in message.body and "&lt;!channel&gt; *now*" in message.json["text"]
    text = message.json["blocks"][0]["text"]
    assert text["type"] == "plain_text" and len(text["text"]) <= 3000


def test_a_failed_message_is_tried_again_under_the_same_id(api, hook, receiver, running, owner):
    url = f"/api/v1/webhooks/{hook()['id']}/deliveries/"
    finish(running)
    receiver.status = 503
    assert topics(receiver) == topics(receiver) == ["run.ended"]
    receiver.status = 200
    retry_now()
    (delivery,) = api(owner).get(url).json()["results"]
    assert (delivery["status"], delivery["tries"], delivery["error"]) == ("delivered", 2, None)
    assert [message.headers["webhook-id"] for message in receiver.messages] == [delivery["id"]] * 2


def test_a_redirect_is_not_followed_and_trying_ends(hook, receiver, running):
    hook()
    finish(running)
    receiver.status = 307
    for _ in range(10):
        retry_now()
    assert [message.path for message in receiver.messages] == ["/T0/private?a=1"] * 8
    assert Delivery.objects.get().status == "failed"


def test_a_receiver_that_hangs_does_not_hold_the_sender(hook, receiver, running, monkeypatch):
    hook()
    finish(running)
    receiver.answering.clear()
    monkeypatch.setattr(outbox, "WAIT_SECONDS", 0.1)
    deliver_webhooks()
    delivery = Delivery.objects.get()
    assert delivery.status == "pending" and delivery.error.startswith("No answer")


def test_a_host_that_the_operator_withdraws_gets_no_more(hook, receiver, running, settings):
    hook()
    finish(running)
    settings.WEBHOOK_HOSTS = []
    assert topics(receiver) == []
    assert "has not allowed" in Delivery.objects.get().error


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://localhost:{port}/", "has not allowed"),
        ("http://user:word@127.0.0.1:{port}/", "username or password"),
        ("ftp://127.0.0.1:{port}/", "starting with https://"),
        ("127.0.0.1:{port}", "starting with https://"),
        ("http://127.0.0.1:{port}x/", "not valid"),
        ("http://127.0.0.1:{port}/a\r\nb", "Percent-encode"),
    ],
)
def test_only_the_allowed_host_as_written_is_accepted(api, owner, receiver, url, cause):
    refused = api(owner).post("/api/v1/webhooks/", {"url": url.format(port=receiver.server_port)})
    assert refused.json()["field"] == "url" and cause in refused.json()["detail"]
    assert not Webhook.objects.exists()


def test_an_allowed_name_does_not_allow_its_other_ports(api, owner, receiver, settings):
    settings.WEBHOOK_HOSTS = ["127.0.0.1"]
    assert api(owner).post("/api/v1/webhooks/", {"url": receiver.url}).status_code == 400


def test_the_pages_add_test_and_delete_a_webhook_and_hide_its_path(api, web, owner, receiver):
    browser = web(owner)
    made = browser.post(
        "/team/webhooks/", {"url": f"{receiver.url}/T0/private", "shape": "plain", "topics": "run.ended"}
    )
    secret, page = re.search(r"whsec_[\w+/=]+", made.text)[0], f"/team/webhooks/{Webhook.objects.get().id}/"
    tested = browser.post(f"{page}test/", follow=True)
    assert "The test was delivered" in tested.text
    assert Verifier(secret).verify(receiver.messages[0].body, receiver.messages[0].headers)["type"] == "webhook.test"
    later = tested.text + browser.get("/team/webhooks/").text + api(owner).get("/api/v1/webhooks/").text
    assert secret not in later and "T0/private" not in later + str(list(Webhook.objects.values()))
    browser.post(f"{page}delete/")
    assert not Webhook.objects.exists()


def test_tests_are_tried_once_and_limited(api, hook, owner, receiver):
    url, caller = f"/api/v1/webhooks/{hook()['id']}/test/", api(owner)
    receiver.status = 500
    answers = [caller.post(url) for _ in range(11)]
    assert (answers[0].json()["status"], answers[0].json()["response_status"]) == ("failed", 500)
    assert answers[-1].status_code == 429 and len(receiver.messages) == 10


def test_an_ending_and_its_report_have_the_last_checkpoints_score(api, web, hook, receiver, owner):
    hook()
    run = reported_run(
        owner, scored("baseline", 30) + scored("evaluation", 80, step=1) + scored("evaluation", 21, step=2)
    )
    assert topics(receiver) == ["run.ended"]
    assert "difference -0.0900" in receiver.messages[0].json["data"]["message"]
    assert re.search(r"Evaluation</dt><dd>21(\.0)?%", web(owner).get(f"/runs/{run.id}/report/").text)
