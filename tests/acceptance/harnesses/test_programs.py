"""Every shipped harness, freshly installed, in a real sandbox and behind the real proxy."""

import time

import pytest
from transformers import AutoTokenizer

from environments.harbor.suite.generator import generate
from environments.harnesses.check import scripted_policy
from environments.harnesses.definition import shipped_harnesses
from recipes.definition import find_recipe
from tests.support.harnesses import harness_folder_with, play
from training.chat import Chat
from training.download import download_model


@pytest.fixture(params=shipped_harnesses())
def name(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_HARNESSES", str(harness_folder_with(tmp_path, request.param)))
    return request.param


@pytest.fixture(scope="module")
def chat():
    recipe = find_recipe("harnesses-135m")
    return Chat(AutoTokenizer.from_pretrained(download_model(recipe.model)), recipe.prompt)


def test_it_solves_a_task_and_its_prompt_is_as_long_as_it_declares(name, chat):
    prompts = []

    async def policy(call):
        if call.tools:
            prompts.append(len(chat.prompt_ids(call.messages, call.tools)))
        return await scripted_policy(call)

    began = time.monotonic()
    [played] = play(name, policy, [generate("sort_lines", "1")])
    assert (played.judgement.outcome, played.judgement.reward) == ("passed", 1), played.judgement.reason
    print(
        f"{name}: {prompts[0]:,} prompt tokens, {len(played.capture.sequences)} rows, {time.monotonic() - began:.0f} s"
    )
    assert prompts[0] == pytest.approx(shipped_harnesses()[name].prompt_tokens, rel=0.05)


def test_an_outage_of_the_policy_is_an_error(name):
    async def failing(call):
        raise ConnectionError("The engine is down.")

    [played] = play(name, failing)
    assert (played.judgement.outcome, played.judgement.reward) == ("error", None)
    assert "The engine is down." in played.judgement.reason
