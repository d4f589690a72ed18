"""What the pages show while one chooses a model, tasks, a grader or a version, and waits for a qualification."""

import io
import re

from playwright.sync_api import expect

from environments.actions import store_grader_file
from runs.models import Run
from runs.protocol.vocabulary import Status
from tests.building.own import saved, task_set_of
from tests.building.test_api import GRADER
from tests.support.browser import screenshot
from tests.support.runs import QUICKSTART, finish, mark_qualified, start


def options_of(response, words):
    return set(re.findall(rf"<option [^>]*>({words}[^<]*)</option>", response.text))


def test_task_sets_and_graders_of_one_name_can_be_told_apart(web, member, task_set):
    other, pages = task_set_of(member, evaluation_only=True), web(member)
    for source in (GRADER, GRADER + b"\n# Changed.\n"):
        store_grader_file(member, "grade.py", io.BytesIO(source))
    builder = pages.get(f"/recipes/new/?task_set={task_set.id}")
    assert len(options_of(builder, "sums")) == len(options_of(builder, "reward in grade.py")) == 2
    assert len(options_of(pages.get("/evaluate/"), "sums")) == 2
    assert all(f">{each.sha256[:12]}<" in pages.get("/tasks/").text for each in (task_set, other))


def test_runs_on_task_sets_of_one_name_can_be_told_apart(browse, member, client, task_set):
    sets = [task_set, task_set_of(member, held_out_percent=50)]
    runs = []
    for number, each in enumerate(sets):
        recipe = saved(client, id=f"sums-{number}", environment={"task_set": str(each.id)})
        runs.append(mark_qualified(member, recipe["id"]).managed.run)
    assert runs[0].environment_label == runs[1].environment_label
    page = browse(member, "/runs/")
    for run, each in zip(runs, sets, strict=True):
        expect(page.locator(f"#run-{run.id}").get_by_text(each.sha256[:12])).to_be_visible()
    screenshot(page, "runs-on-task-sets")
    page.locator(f"#run-{runs[0].id} [data-row]").click()
    expect(page.locator(".meta").get_by_text(task_set.sha256[:12])).to_be_visible()


def test_evaluate_offers_every_version_of_a_recipe(web, member, client):
    for limit in (100, 200):
        saved(client, prompt={"max_new_tokens": limit})
    assert {each.partition(":")[0] for each in options_of(web(member).get("/evaluate/"), "sums@")} == {
        "sums@1",
        "sums@2",
    }


def test_a_copy_lets_go_of_what_was_its_models_and_its_page_shows_a_failed_qualification(browse, member, client):
    page = browse(member, f"/recipes/new/?from={QUICKSTART}")
    page.get_by_label("Model", exact=True).fill("HuggingFaceTB/SmolLM2-360M-Instruct")
    expect(page.get_by_label("Revision")).to_have_value("")
    page.get_by_role("button", name="Save and qualify").click()
    expect(page.get_by_text("learning rate 0.0002")).to_be_visible()
    expect(page.get_by_text("Qualifying", exact=True)).to_be_visible()
    page.get_by_label("Training steps").fill("7")

    finish(start(Run.objects.get()), Status.FAILED, "The model could not be downloaded.")
    expect(page.get_by_text("Did not qualify")).to_be_visible()
    expect(page.locator("#launch-preview")).to_contain_text("could not be downloaded")
    expect(page.get_by_label("Training steps")).to_have_value("7")
    screenshot(page, "recipe-that-failed")
