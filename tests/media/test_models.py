"""Which models may be given images and audio, and what endpoints and judges are sent."""

import asyncio
import json
from decimal import Decimal

import pytest

from environments import media
from environments.episodes import Judgement, Reply, Task
from environments.graders.judge import Judge
from environments.graders.spec import GraderSpec
from recipes.definition import Prompt, find_recipe
from runs.protocol.endpoints import ChatFailed, ChatReply, ChatRequest
from runs.protocol.media import mark_of
from runs.protocol.vocabulary import Outcome
from tests.building.own import saved
from tests.endpoints.conftest import server  # noqa: F401
from tests.endpoints.test_metering import connected
from tests.support.runs import make_worker
from tests.training.multimodal import picture, tone
from training import endpoints
from training.rollouts import Group

FORMULAS = {"catalog": "formulas.read"}
CONFIGS = {
    "text": {"model_type": "llama"},
    "seeing": {"model_type": "qwen3_vl", "vision_config": {"depth": 1}},
    "hearing": {"model_type": "qwen2_audio", "audio_config": {"d_model": 1}},
    # It sees, in a way that has not been checked.
    "crossing": {"model_type": "mllama", "vision_config": {"depth": 1}},
}


@pytest.fixture
def client(api, member):
    return api(member)


@pytest.fixture
def folders(db, settings, tmp_path):
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        (tmp_path / name / "model.safetensors").write_text("weights")
    settings.INPUT_FOLDERS = {name: str(tmp_path / name) for name in CONFIGS}
    make_worker(folders=list(CONFIGS))


@pytest.mark.parametrize("name", ["text", "hearing", "crossing"])
def test_a_model_that_cannot_see_is_refused_before_anything_runs(name, client, folders):
    sentence = f"These tasks have images, which Heldout cannot give to {name}. Choose a SmolVLM, "
    assert sentence in saved(client, 400, environment=FORMULAS, model={"folder": name})["detail"]
    for sides in ({"base": name, "candidate": "seeing"}, {"base": "seeing", "candidate": name}):
        body = {side: {"folder": folder} for side, folder in sides.items()} | {"environment": "formulas-256m"}
        refused = client.post("/api/v1/runs/", body | {"spending_limit": "1"})
        assert refused.status_code == 400 and sentence in refused.json()["detail"]


def test_a_recipe_gets_a_model_that_sees_and_only_that_models_own_image_size(client, folders):
    shipped, recipe = find_recipe("formulas-256m"), saved(client, environment=FORMULAS)
    assert (recipe["model"]["id"], recipe["environment"]["media"]) == (shipped.model.id, ["image"])
    assert recipe["prompt"]["processor_options"] == shipped.prompt.processor_options
    assert not saved(client, environment=FORMULAS, model={"folder": "seeing"})["prompt"].get("processor_options")
    unsafe = {"processor_options": {"trust_remote_code": True}}
    assert "must be 'size'" in saved(client, 400, environment=FORMULAS, prompt=unsafe)["detail"]


def test_a_recipe_can_say_what_its_environment_shows(client, folders):
    environment = {"catalog": "reasoning-gym.chain_sum", "media": ["audio"]}
    assert "have audio" in saved(client, 400, environment=environment, model={"folder": "seeing"})["detail"]
    assert saved(client, environment=environment, model={"folder": "hearing"})["environment"]["media"] == ["audio"]


def test_an_endpoint_gets_the_files_and_a_tools_picture_as_the_users(monkeypatch):
    sent, sound, shot = [], tone(440), picture(0)
    monkeypatch.setattr(endpoints, "chat", lambda model, request: sent.append(request) or ChatReply(text="Yes"))
    policy = endpoints.EndpointPolicy("endpoint:api", Prompt(system="", max_new_tokens=4))
    conversation = policy.conversation([{"role": "user", "content": [sound]}], [], Group(Task("", ""), 1, 0))
    conversation.hear([{"role": "tool", "tool_call_id": "1", "content": [media.text("Clicked."), shot]}])
    asyncio.run(conversation.reply(""))
    asked, result, shown = sent[0].messages
    assert result == {"role": "tool", "tool_call_id": "1", "content": "Clicked."}
    assert [each["content"][0]["type"] for each in (asked, shown)] == ["input_audio", "image_url"]
    assert [media.content_of(each["content"]) for each in (asked, shown)] == [[sound], [shot]]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("side", [8, 600])
def test_an_image_reserves_what_it_can_be_billed_whatever_its_bytes(side, member, server):  # noqa: F811
    request = ChatRequest(messages=[{"role": "user", "content": media.inline([picture(0, side, side)])}], max_tokens=1)
    server.script = [(200, {"choices": [{"message": {"content": "7"}}]})]
    with connected(member, server) as chat:
        # With no usage in the answer, the reservation stands. A token costs a thousandth.
        assert Decimal(50) < chat("endpoint:api", request).cost < Decimal(51)


def test_a_judge_is_shown_each_picture_once_after_its_mark():
    def chat(model, request):
        sent.append(request)
        raise ChatFailed("Enough.")

    sent, shot = [], picture(0)
    opening = [{"role": "user", "content": [shot, media.text("Same?"), shot]}]
    judge = Judge(GraderSpec(parts=[{"kind": "judge", "model": "endpoint:api", "criteria": ["Is right"]}]), chat)
    task, reply = Task("Same?", "", messages=opening), Reply("Yes")
    judge.of_attempt(Judgement(Outcome.PASSED, 1, None, ""), task, [*opening, reply.message], reply)
    work, mark, file = media.content_of(sent[0].messages[-1]["content"])
    assert (work["text"].count(mark_of(shot)), mark["text"], file) == (2, mark_of(shot), shot)
