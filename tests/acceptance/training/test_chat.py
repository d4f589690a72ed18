"""The quickstart's real model in a chat, on a worker, from Python. The second chat runs into its limit."""

from decimal import Decimal

import pytest

from heldout.api import Client
from tests.journeys.test_recipe import HALF_THE_CORES, PATIENCE
from tests.support.jobs import processes_of
from tests.support.runs import QUICKSTART

pytestmark = pytest.mark.timeout(3 * PATIENCE)


def test_the_real_model_answers_and_a_chat_keeps_its_limit(start_stack):
    stack = start_stack(*HALF_THE_CORES, "--price-per-hour", "3.6")
    client = Client(stack.url, stack.token)
    small = {"prompts_per_step": 1, "samples_per_prompt": 4}
    client.wait(client.post(f"recipes/{QUICKSTART}/qualify/")["id"])
    body = {"recipe": QUICKSTART, "settings": {"tasks": 2, "steps": 1, "overrides": small}, "spending_limit": "5"}
    run = client.wait(client.launch(body)["id"])["id"]

    holder = client.start_chat(run, spending_limit="2", idle_timeout=10)
    first = client.chat(run, "What is 12 + 30?")
    second = client.chat(run, "And what is the capital of France?", first["conversation"])
    print(first, second, sep="\n")
    assert "Paris" in second["base"]["text"] and "Paris" in second["trained"]["text"]
    assert client.wait(holder["id"])["status"] == "succeeded"

    short = client.wait(client.start_chat(run, spending_limit="0.02")["id"])
    assert (short["status"], short["reason"]) == ("stopped", "spending_limit")
    assert 0 < Decimal(short["cost"]) <= Decimal("0.02") and not processes_of(short)
    assert len(list(client.chat_turns(run))) == 2
