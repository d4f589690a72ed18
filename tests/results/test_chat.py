"""A chat with a run's two models: the real job behind its real gateway, and who may spend on it."""

from decimal import Decimal

import pytest

from recipes.actions.chats import next_question, store_answer
from recipes.models import Chat, ChatTurn
from recipes.side_by_side import Answer, ChatJob, SideReply
from runs.models import Run
from runs.protocol.endpoints import GATEWAY_VARIABLE
from teams.actions.secrets import set_secret
from tests.evidence.builders import exported, imported, managed_run
from tests.results.working import LIMIT, launched, staged, sums, team_recipe, work
from tests.support import runs
from tests.training.tiny import CPU
from training import side_by_side
from workers.supervisor.gateway import Gateway


def start(client, run, status=201, **body):
    response = client.post(f"/api/v1/runs/{run.id}/chat/", LIMIT | body)
    assert response.status_code == status, response.content
    return Run.objects.get(pk=response.json()["id"]) if status == 201 else response.json()["detail"]


def ask(client, run, message="12 - 5 =", status=201, **body):
    response = client.post(f"/api/v1/runs/{run.id}/chat/turns/", {"message": message, **body})
    assert response.status_code == status, response.content
    return response.json()


def turns(client, run, **query):
    return client.get(f"/api/v1/runs/{run.id}/chat/turns/", query).json()["results"]


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.slow(but_first=1)
def test_each_side_replies_as_it_did_when_scored_and_the_job_ends_when_idle(
    method, transactional_db, member, client, tiny_hub, tmp_path, monkeypatch
):
    runs.make_worker(slots=8)
    trainer = {"method": method, "prompts_per_step": 2, "samples_per_prompt": 4}
    warm_start = {"examples": 24, "batch_size": 4, "epochs": 3, "learning_rate": 0.01}
    recipe = team_recipe(member, trainer=trainer, warm_start=warm_start, defaults={"tasks": 2, "steps": 1})
    done = work(launched(client, recipe=recipe.id), tmp_path)
    before = done.attempts.filter(phase="baseline").earliest("seq")
    after = done.attempts.get(phase="evaluation", task_id=before.task_id)
    holder = start(client, done, idle_timeout=1)
    first = ask(client, done, before.grading["task"])
    ask(client, done, conversation=first["conversation"])

    gateway = Gateway(Run.objects.select_related("chat").get(pk=holder.id), None, None)
    monkeypatch.setenv(GATEWAY_VARIABLE, gateway.url)
    monkeypatch.setenv("HELDOUT_INPUTS", str(staged(holder, tmp_path).inputs))
    monkeypatch.setattr(side_by_side, "claim_hardware", lambda: CPU)
    with gateway:
        side_by_side.serve(ChatJob.model_validate(holder.specification.job))
        gateway.shutdown()

    first, second = turns(client, done, conversation=first["conversation"])
    scored = [attempt.trace.content["output"] for attempt in (before, after)]
    assert [first["base"]["text"], first["trained"]["text"]] == scored
    assert scored[0] != scored[1] == "7"
    assert second["status"] == "answered"
    assert "Start a chat" in ask(client, done, status=409)["detail"]


def test_a_conversation_outlasts_its_chat_and_each_side_continues_its_own_replies(owner, client, api, web, viewer):
    run = managed_run(owner, tasks=2, steps=1)
    set_secret(owner, "KEY", "a long secret")
    holder = runs.start(start(client, run))
    assert start(client, run) == holder
    first = ask(client, run, "Is a long secret\0 safe?")
    more = {"conversation": first["conversation"]}
    halved = ask(client, run, "Half", **more)
    for turn, side in ((first, "base"), (first, "trained"), (halved, "base")):
        store_answer(holder, Answer(turn=turn["id"], side=side, reply=SideReply(text=f"{side}: a long secret")))
    runs.finish(holder, "stopped", "spending_limit")
    assert client.post(f"/api/v1/runs/{holder.id}/resume/").status_code == 409
    assert client.delete(f"/api/v1/runs/{holder.id}/").status_code == 204

    kept = turns(api(viewer), run)
    assert [turn["status"] for turn in kept] == ["answered", "unanswered"]
    assert kept[1]["base"]["text"] == "base: [secret]" and "long secret" not in str(kept)
    page = web(viewer).get(f"/runs/{run.id}/chat/", more).text
    assert "trained: [secret]" in page and "the chat ended first" in page and "<textarea" not in page
    again = start(client, run)
    ask(client, run, "Next", **more)
    for side, messages in next_question(again.id, close=True).messages.items():
        assert [each["content"] for each in messages] == [kept[0]["message"], f"{side}: [secret]", "Next"]
    assert not Chat.objects.get(run=again).closed


def test_a_chat_reserves_its_limit_and_goes_with_its_run(member, client, web, django_capture_on_commit_callbacks):
    run = managed_run(member, tasks=2, steps=1)
    member.team.monthly_budget = Decimal(15)
    member.team.save()
    assert "monthly budget" in start(client, run, 409, spending_limit="20")
    assert "Idle timeout" in start(client, run, 400, idle_timeout=3601)
    # A page that showed a chat under way has no limit on it, and must not start one.
    page = web(member).post(f"/runs/{run.id}/chat/", {"message": "Kept <b>"})
    assert page.status_code == 400 and "Kept &lt;b&gt;" in page.text and not Chat.objects.exists()
    holder = start(client, run)
    assert client.post("/api/v1/runs/", runs.COMMAND | LIMIT | {"runtime": "bubblewrap"}).status_code == 409
    ask(client, run)
    assert ask(client, run, status=400, environment="other")["field"] == "environment"
    assert ask(client, run, status=400, conversation=str(run.id))["field"] == "conversation"

    assert client.delete(f"/api/v1/runs/{run.id}/?force=true").status_code == 409
    assert client.post(f"/api/v1/runs/{holder.id}/stop/").status_code == 200
    with django_capture_on_commit_callbacks(execute=True):
        assert client.delete(f"/api/v1/runs/{run.id}/?force=true").status_code == 204
    assert not ChatTurn.objects.exists()


def test_in_a_mix_a_conversation_keeps_the_prompt_that_it_began_with(member, client, web, tiny_hub, tmp_path):
    runs.make_worker(slots=8)
    guard = {"task_set": sums(member).name, "prompt": {"system": "+?", "max_new_tokens": 3}}
    done = work(launched(client, recipe=team_recipe(member, guards=[guard]).id), tmp_path)
    assert '<option value="sums">' in web(member).get(f"/runs/{done.id}/chat/").text
    holder = start(client, done)
    assert holder.specification.job["prompts"]["sums"]["system"] == "+?"
    first = ask(client, done, environment="sums")
    assert ask(client, done, conversation=first["conversation"])["environment"] == "sums"
    assert ask(client, done)["environment"] == "sevens"


def test_a_worker_is_never_given_an_imported_model(member, client, api, outsider):
    run = imported(api(outsider), exported(client, managed_run(member, tasks=2, steps=1))).json()
    assert "imported run has no chat" in start(api(outsider), Run.objects.get(pk=run["id"]), 409)
