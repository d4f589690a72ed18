"""Recordings from a zip to a verified comparison and a chat, on a console of its own.

The model is a tiny Qwen2-Audio with random weights, and the recordings are tones, whose pitch even it can learn.
"""

import pytest
from playwright.sync_api import expect

from heldout.api import Client
from tests.journeys.test_recipe import HALF_THE_CORES
from tests.media.files import tone, zipped
from tests.support.browser import assert_accessible, screenshot
from tests.training.multimodal import save_media_model

PATIENCE = 1800
TONES = {
    f"{hertz}.flac": (hertz, word)
    for word, first in (("low", 200), ("high", 3000))
    for hertz in range(first, first + 120)
}
RECIPE = {
    "id": "pitch",
    "environment": {"task_set": "tones"},
    "model": {"folder": "tiny"},
    "grader": {"parts": [{"kind": "wer"}]},
    "prompt": {"system": "Say it.", "max_new_tokens": 6, "brevity": True},
    "warm_start": {"examples": 64, "epochs": 12, "learning_rate": 0.01},
    "trainer": {"prompts_per_step": 2, "samples_per_prompt": 4, "learning_rate": 1e-4, "temperature": 0.2},
    "defaults": {"tasks": 32, "steps": 2},
    "qualification": {"tasks": 4, "steps": 1},
}


@pytest.mark.timeout(2 * PATIENCE)
def test_an_audio_task_completes_all_three_phases(start_stack, browse_stack, tmp_path):
    model = save_media_model("qwen2-audio", tmp_path / "tiny")
    stack = start_stack(*HALF_THE_CORES, env={"HELDOUT_INPUT_FOLDERS": f"tiny={model}"})
    api, client = stack.api, Client(stack.url, stack.token)
    table = "audio,question,answer\n" + "".join(f"{name},Pitch?,{word}\n" for name, (_, word) in TONES.items())
    sounds = {name: tone(hertz, 0.4, 22_050, "FLAC") for name, (hertz, _) in TONES.items()}
    upload = api.post("uploads/", params={"name": "tones.zip"}, data=zipped(sounds | {"tones.csv": table})).json()
    api.post("task-sets/", json={"files": [{"upload": upload["id"]}], "name": "tones"}).raise_for_status()

    refused = api.post("recipes/", json={name: value for name, value in RECIPE.items() if name != "model"})
    assert refused.status_code == 400 and "These tasks have audio" in refused.json()["detail"]
    recipe = api.post("recipes/", json=RECIPE).json()
    api.comparison(trial := api.post(f"recipes/{recipe['id']}/qualify/").json(), PATIENCE)
    assert api.read(f"recipes/{recipe['id']}/")["unavailable_reason"] is None, api.log(trial)
    comparison = api.comparison(run := api.launch(recipe=recipe["id"]), PATIENCE)
    phases = api.run(run)["phases"]
    print(phases, comparison, sep="\n")
    assert (comparison["verdict"], comparison["trust"], comparison["pairs"]) == ("improved", "verified", 32)
    # A model that heard nothing would get about half.
    assert phases["training"]["passed"] and phases["evaluation"]["passed"] >= 28

    page = browse_stack(stack, f"/runs/{run['id']}/chat/")
    page.get_by_label("Message").fill("Pitch?")
    page.get_by_label("Spending limit").fill("1")
    page.get_by_label("Audio").set_input_files(
        {"name": "a.flac", "mimeType": "audio/flac", "buffer": sounds["3050.flac"]}
    )
    page.get_by_role("button", name="Start a chat and send").click()
    expect(page.locator(".side.trained")).to_contain_text("Waiting")
    expect(page.locator(".side.trained")).not_to_contain_text("Waiting", timeout=1000 * PATIENCE)
    expect(page.locator(".side.trained")).to_contain_text("high")
    expect(page.locator(".asked audio")).to_have_count(1)
    screenshot(page, "chat-with-audio")
    assert_accessible(page)
    (low := tmp_path / "low.wav").write_bytes(tone(250, 0.4))
    assert client.chat(run["id"], "Pitch?", files=[low])["trained"]["text"] == "low"
