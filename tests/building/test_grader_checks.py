"""Trying a grader on many replies, in the builder and by API."""

import pytest
from playwright.sync_api import expect

from environments.graders.executing import Executor
from heldout.api import Client
from recipes.models import GraderCheck
from runs.models import Worker
from tests.plans.forms import fields_of, text_of
from tests.support.browser import assert_accessible, screenshot
from tests.support.waiting import wait_until
from tests.tasks.files import json_lines
from tests.tasks.reward_files import written

CHECKS = "/api/v1/grader-checks/"
REPLIES = [
    {"reply": "<b>So</b> 12.", "expected": "12", "outcome": "passed"},
    {"reply": "About 12.1", "expected": "12", "outcome": "passed"},
    {"reply": "12", "expected": "12", "outcome": "failed"},
]
STARTING = 180_000


def test_text_is_graded_at_once_and_code_waits_for_a_worker(client, monkeypatch):
    monkeypatch.delattr(Executor, "_call")
    done = client.post(CHECKS, {"replies": REPLIES, "grader": {"parts": [{"kind": "numeric"}]}}).json()
    assert [each["outcome"] for each in done["results"]] == ["passed", "failed", "passed"]
    assert [done["counts"][name] for name in ("known", "agreed", "false_passes", "false_failures")] == [3, 1, 1, 1]
    math = {"replies": [REPLIES[0] | {"grader": {"parts": [{"kind": "math"}]}}]}
    assert "bubblewrap" in client.post(CHECKS, math).json()["detail"]
    Worker.objects.update(labels=Worker.objects.get().labels | {"sandbox": "bubblewrap"})
    waiting = client.post(CHECKS, math).json()
    assert (waiting["status"], waiting["counts"], GraderCheck.objects.count()) == ("working", None, 1)
    Worker.objects.update(heartbeat_at=None)
    assert client.get(f"{CHECKS}{waiting['id']}/").json()["problem"] == "Its worker has gone offline."


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"parts-0-relative_tolerance": "0.01", "model__id": ""}, "agrees with 2 of 3 known outcomes"),
        ({"parts-0-relative_tolerance": "much"}, "Relative tolerance: "),
        ({"replies": '\n{"reply": "7"}'}, "Line 2 has no expected answer"),
    ],
)
def test_the_builder_tries_the_grader_that_its_form_holds(web, member, task_set, changes, words):
    pages, query = web(member), f"?task_set={task_set.id}"
    fields = fields_of(pages.get(f"/recipes/new/{query}")) | {"replies": json_lines(REPLIES)} | changes
    assert words in text_of(pages.post(f"/grader-checks/{query}", fields))


def test_uploaded_functions_are_tried_and_played_on_a_real_worker(stack, browse_stack, tmp_path):
    files = written(tmp_path)
    page = browse_stack(stack, "/tasks/graders/")
    page.get_by_label("Python file").set_input_files([files / "my_helpers.py", files / "helper.py"])
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_text("can now use reward from helper.py")).to_be_visible()
    screenshot(page, "graders")
    page.goto("/recipes/new/?environment=reasoning-gym.chain_sum")
    page.get_by_label("Checks of my choice").check()
    page.locator("[name=parts-0-kind]").select_option("python")
    helper = page.locator("[name=parts-0-function] option", has_text="helper.py").first.get_attribute("value")
    page.locator("[name=parts-0-function]").select_option(helper)
    page.get_by_text("Try the grader on replies").click()
    page.get_by_label("Replies", exact=True).fill(json_lines(REPLIES))
    page.get_by_role("button", name="Grade the replies").click()
    expect(page.locator("#grader-check")).to_contain_text("agrees with 0 of 3", timeout=STARTING)
    expect(page.locator("#grader-check tbody tr")).to_contain_text(["3", "<b>So</b> 12.", "About 12.1"])
    assert_accessible(page)
    screenshot(page, "builder-grader-check")

    client = Client(stack.url, stack.token)
    assert client.upload_grader(files / "helper.py")["sha256"] == helper.partition(":")[0]
    sha256 = client.upload_grader(files / "uses_completion_ids.py")["sha256"]
    grader = {"parts": [{"kind": "python", "sha256": sha256, "function": "reward"}]}
    # This model has a token for each digit, and one that ends the turn.
    check = client.check_grader(REPLIES[2:], grader, {"id": "HuggingFaceTB/SmolLM2-135M-Instruct"})
    assert check["results"][0]["reward"] == 1 + 1 / 4
    client.post("recipes/", {"id": "tokens", "environment": {"catalog": "reasoning-gym.chain_sum"}, "grader": grader})
    play = f"plays/{client.post('plays/', {'recipe': 'tokens'})['id']}/"
    wait_until(lambda: client.get(play)["status"] == "ready")
    client.post(f"{play}moves/", {"reply": "0.125"})
    assert wait_until(lambda: client.get(play)["judgement"])["reward"] == 1 / 7
