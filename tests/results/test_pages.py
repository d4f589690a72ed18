import json

import pytest
from playwright.sync_api import expect

from runs.models import Run
from tests.evidence.builders import ScriptedJob, managed_launch, paired, reported_run
from tests.support.browser import assert_accessible, screenshot

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = {
    "adapter_config.json": json.dumps({"base_model_name_or_path": BASE}).encode(),
    "adapter_model.safetensors": b"w",
}


def launched_by(page, button):
    page.get_by_label("Spending limit").fill("5")
    page.get_by_role("button", name=button).click()
    expect(page.locator("#status")).to_contain_text("Queued")
    return Run.objects.get(pk=page.url.split("/")[-2])


@pytest.mark.slow
def test_from_a_runs_page_to_merged_weights_and_to_the_evaluation_of_a_checkpoint(browse, owner):
    job = ScriptedJob(managed_launch(owner))
    job.outputs["adapter/adapter_config.json"] = ADAPTER["adapter_config.json"]
    page = browse(owner, f"/runs/{job.deliver().id}/")
    page.get_by_role("link", name="Model", exact=True).click()
    expect(page.locator("#use")).to_contain_text("PeftModel.from_pretrained")
    assert_accessible(page)
    screenshot(page, "model")
    assert launched_by(page, "Export merged weights").config["merges"] == str(job.run.id)

    custom = reported_run(owner, paired(fixed=3), outputs={f"trained/{name}": data for name, data in ADAPTER.items()})
    page.goto(f"/runs/{custom.id}/model/")
    screenshot(page, "model-custom")
    page.get_by_role("link", name="Evaluate").click()
    expect(page.get_by_label("Base model")).to_have_value(BASE)
    assert_accessible(page)
    screenshot(page, "evaluate")
    page.get_by_label("Tasks and grader").select_option("arithmetic-135m")
    first = launched_by(page, "Evaluate")
    assert first.request["candidate"] == {"run": str(custom.id), "path": "trained"}

    page.get_by_role("link", name="Clone").click()
    expect(page.get_by_label("Candidate")).to_have_value(f"run:{custom.id}/trained")
    files = [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in ADAPTER.items()]
    page.get_by_label("Or upload its files").set_input_files(files)
    assert launched_by(page, "Evaluate").managed.job.candidate.files == first.managed.job.candidate.files
