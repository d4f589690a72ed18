"""As a user meets the gyms: the install command, the catalog, Try it, and a qualification with the real model."""

import json

import pytest
from playwright.sync_api import expect

from runs.runtimes.egress import OPEN_VARIABLE
from tests.acceptance.frameworks import kit
from tests.support.browser import screenshot

MINUTES = 20
pytestmark = pytest.mark.timeout(60 * MINUTES)


@pytest.fixture(scope="module")
def console(consoles):
    stack = consoles.make(env={OPEN_VARIABLE: ",".join(kit.MIRRORS), "HELDOUT_THREADS": "1"}).start()
    yield stack
    consoles.destroy(stack)


def install(console, *words):
    done = console.heldout("environments", "install", *words, "--spending-limit", "1", timeout=60 * MINUTES)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_entry_can_be_tried_once_its_library_is_installed(console, browse_stack):
    requirement, entry = "browsergym-miniwob==0.14.3", "browsergym.miniwob.click-button"
    before = console.api.read(f"environments/{entry}/")
    assert before["status"] == "reference" and "heldout environments install" in before["missing"][0]
    install(console, requirement)
    assert console.api.read(f"environments/{entry}/")["status"] == "runnable"
    page = browse_stack(console, f"/catalog/{entry}/")
    screenshot(page, entry)
    page.get_by_role("button", name="Try it").click()
    page.get_by_role("button", name="Play the reference move").click(timeout=60_000 * MINUTES)
    expect(page.locator("#judgement")).to_contain_text("Passed", timeout=300_000)
    screenshot(page, f"{entry}-tried")
    page.get_by_role("button", name="Leave").click()


def test_a_folder_of_data_qualifies_to_verified_evidence(console, tmp_path):
    """Its validation file is its training file, and the evidence check finds no task on both sides."""
    rows = (
        {
            "prompt": [{"role": "user", "content": f"What is {number} + 1?"}],
            "reward_spec": {"ground_truth": str(number + 1)},
        }
        for number in range(300)
    )
    (tmp_path / "sums.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    install(console, tmp_path, "--with", "skyrl-gym==0.4.0")
    settings = {"train_data": "sums.jsonl", "val_data": "sums.jsonl"}
    recipe = {
        "id": "sums",
        "environment": {"adapter": "skyrl_gym", "name": "gsm8k", "settings": settings},
        "prompt": {"max_new_tokens": 12, "brevity": True},
        "trainer": {"prompts_per_step": 1, "samples_per_prompt": 2},
        "qualification": {"tasks": 2, "steps": 1},
    }
    saved = console.api.post("recipes/", json=recipe)
    assert saved.status_code == 201, saved.text
    started = console.api.post("recipes/sums/qualify/")
    assert started.ok, started.text
    comparison, run = console.api.comparison(started.json(), 60 * MINUTES), console.api.run(started.json())
    assert (run["status"], comparison["trust"]) == ("succeeded", "verified"), console.api.log(run)[-3000:]
