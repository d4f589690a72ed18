"""From `heldout harness` on a worker's host to the page, the API and the review of a launch."""

import json

import pytest

from environments.harnesses.definition import HarnessPlan
from environments.harnesses.offer import advertised, sandbox_labels
from recipes.definition import find_recipe
from recipes.plans import managed
from tests.support.browser import assert_accessible, screenshot
from tests.support.commands import HELDOUT, run_command, shell_environment
from tests.support.runs import make_worker

RECIPE = "harnesses-135m"


@pytest.fixture
def heldout(harnesses, tmp_path):
    return lambda *args: run_command(HELDOUT, "harness", *args, env=shell_environment(tmp_path / "data"))


def blockers_of(client):
    preview = client.post("/api/v1/runs/preview/", {"recipe": RECIPE, "spending_limit": "1.00"}, format="json")
    return json.dumps(preview.json()["blockers"])


def test_an_added_harness_is_checked_and_shown_with_its_worker(heldout, own_definition, api, browse, viewer):
    broken = own_definition("console.log('<b>No model</b>')", "broken")
    done = heldout("install", own_definition(), broken)
    assert done.returncode == 1, done.stderr
    assert "own is qualified in bubblewrap" in done.stdout and "broken failed its check" in done.stdout
    offers, labels = advertised()
    worker = make_worker(harnesses=offers)
    # The acceptance tests leave Harbor's library among the shared programs.
    assert labels.keys() - sandbox_labels("docker").keys() == {"harness own in bubblewrap"}

    rows = {row["name"]: row for row in api(viewer).get("/api/v1/harnesses/").json()["results"]}
    qualified = {name: [each["qualified"] for each in rows[name]["installations"]] for name in ("own", "broken", "pi")}
    assert qualified == {"own": [["bubblewrap"]], "broken": [[]], "pi": [[]]}
    assert (rows["own"]["shipped"], rows["own"]["installations"][0]["worker"]) == (False, str(worker.id))
    assert rows["own"]["prompt_tokens"] > 0

    page = browse(viewer, "/workers/harnesses/")
    page.click("#harness-broken summary")
    assert "Qualified in bubblewrap" in page.inner_text("#harness-own")
    assert "<b>No model</b>" in page.inner_text("#harness-broken")
    assert_accessible(page)
    screenshot(page, "harnesses")

    assert heldout("install", "--no-check", own_definition("// Changed.")).returncode == 0
    assert advertised()[1] == {}
    assert "installed, not checked" in next(
        line for line in heldout("list").stdout.splitlines() if line.startswith("own")
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("pi", 'extends = "pi"', "is a shipped harness"),
        ("mine", "title = ", "is not TOML"),
        ("mine", 'extends = "other"', "not a shipped harness"),
        ("mine", 'extends = "pi"\npackage = { version = "latest" }', "package.version"),
        ("mine", 'extends = "pi"\nfiles = { "../x" = "" }', "files"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(heldout, harnesses, tmp_path, name, text, cause):
    (path := tmp_path / f"{name}.toml").write_text(text)
    done = heldout("install", path)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert not (harnesses / "definitions").exists()


def test_a_recipe_waits_for_a_worker_with_its_harnesses(api, member):
    labels = {"device": "cpu", "training": "runtime-1", "harness pi-minimal in bubblewrap": "qualified"}
    make_worker(labels=labels)
    assert "heldout harness install claude-code-minimal mini-swe-agent-minimal" in blockers_of(api(member))


def test_a_harness_whose_prompt_does_not_fit_the_model_is_refused_in_the_review(api, member, monkeypatch):
    assert "does not fit" not in blockers_of(api(member))
    plan = HarnessPlan(training=["pi"], evaluation=["pi", "kimi-code"])
    monkeypatch.setattr(managed, "recipe_named", lambda *_: find_recipe(RECIPE).model_copy(update={"harnesses": plan}))
    blockers = blockers_of(api(member))
    assert "Kimi Code does not fit" in blockers and "8,192" in blockers and "Pi does not fit" not in blockers
