"""Recipes on Slurm: across two nodes to a verified comparison, through a pre-emption, and as a sweep."""

import json
import re
from decimal import Decimal

import pytest

from tests.acceptance.clusters.conftest import NAME, open_site, tidied
from tests.building.own import SMALL, save_tiny_model
from tests.building.test_jobs import GRADER
from tests.support.waiting import wait_until

HOUR = 3600
pytestmark = pytest.mark.timeout(2 * HOUR)

TINY = SMALL | {
    "id": "tiny-sums",
    "model": {"folder": "tiny"},
    "environment": {"catalog": "reasoning-gym.chain_sum"},
    "grader": GRADER,
    "trainer": SMALL["trainer"] | {"checkpoint_steps": 2},
    "defaults": {"tasks": 4, "steps": 2},
}
REAL = {
    "id": "sums-135m",
    "model": {"id": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac"},
    "environment": {
        "catalog": "reasoning-gym.chain_sum",
        "settings": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2},
    },
    "prompt": {"system": "Reply with only the final answer.", "max_new_tokens": 24},
    "trainer": {"prompts_per_step": 2, "samples_per_prompt": 8},
    "defaults": {"tasks": 8, "steps": 2},
    "qualification": {"tasks": 4, "steps": 1},
}


@pytest.fixture(scope="module")
def training_site(request, consoles, tmp_path_factory):
    tiny = str(save_tiny_model(tmp_path_factory.mktemp("tiny")))
    env = {"HELDOUT_INPUT_FOLDERS": f"tiny={tiny}"}
    with open_site(consoles, getattr(request, "param", "slurm"), env, input_folders={"tiny": tiny}) as site:
        yield site


@pytest.fixture
def site(training_site):
    with tidied(training_site):
        yield training_site


@pytest.fixture(scope="module")
def tiny(training_site):
    return qualified(training_site, TINY)


def qualified(site, recipe, *options):
    saved = site.api.post("recipes/", json=recipe)
    assert saved.ok, saved.text
    done = site.stack.heldout("recipe", "qualify", recipe["id"], "--cluster", NAME, *options, timeout=HOUR)
    assert done.returncode == 0, (done.stdout, done.stderr, site.api.log(site.api.rows("runs/")[0]))
    return recipe["id"]


def verified(site, run):
    run = site.ended(run, HOUR)
    assert site.api.comparison(run)["trust"] == "verified", (run["reason"], site.api.log(run))
    return run, site.api.read(f"runs/{run['id']}/outputs/manifest.json")


def test_the_135m_model_trains_across_two_nodes_to_a_verified_comparison(site):
    recipe = qualified(site, REAL)
    options = ("--cluster", NAME, "--nodes", "2", "--spending-limit", "5", "--json")
    launched = site.stack.heldout("launch", recipe, *options)
    assert launched.returncode == 0, launched.stderr

    run, manifest = verified(site, json.loads(launched.stdout))

    print(f"\n{site.api.log(run)}\n{site.stack.heldout('show', run['id']).stdout}")
    assert manifest["provenance"]["hardware"]["processes"] == 2
    assert {phase: each["attempts"] for phase, each in run["phases"].items()} == run["plan"]
    assert (run["events"]["duplicates"], run["events"]["rejected"]) == (0, 0)
    site.assert_clean()


@pytest.mark.parametrize("training_site", ["slurm", "kubernetes"], indirect=True)
def test_a_preempted_recipe_resumes_by_itself_within_what_is_left(site, tiny):
    steps = 60
    first = site.launch(recipe=tiny, nodes=2, settings={"steps": steps}, spending_limit="5", time_limit=2000)
    site.api.wait_for_log(first, "Saved a checkpoint after step 2", HOUR)

    site.cluster.preempt(site.job_of(first))

    first = site.ended(first)
    assert (first["status"], first["reason"]) == ("stopped", "preempted"), site.api.log(first)
    second, manifest = verified(site, first["resumed_as"])
    assert Decimal(second["spending_limit"]) == 5 - Decimal(first["cost"])
    assert second["time_limit"] < 2000
    assert 2 <= manifest["provenance"]["resumed_after_step"] < steps
    assert manifest["provenance"]["hardware"]["processes"] == 2
    site.assert_clean()


def test_a_recipe_that_loses_a_node_resumes_by_itself_and_the_command_follows_it(site, tiny):
    options = ("--cluster", NAME, "--nodes", "2", "--steps", "60", "--spending-limit", "5", "--follow")
    command = site.stack.foreground("launch", tiny, *options)
    first = command.wait_for(lambda: re.search(r"/runs/([\w-]+)/", command.output))[1]
    site.api.wait_for_log(first, "Saved a checkpoint after step 2", HOUR)

    site.cluster.kill_node(1)

    first = site.ended(first)
    assert (first["status"], first["reason"]) == ("lost", "Node 2 of 2 went silent before its job had ended.")
    site.cluster.start_nodes()
    _, manifest = verified(site, first["resumed_as"])
    assert manifest["provenance"]["resumed_after_step"] >= 2
    assert command.wait(HOUR) == 0, command.output
    site.assert_clean()


def test_a_sweeps_arms_run_side_by_side(site, tiny):
    settings = {"overrides": {"learning_rate": [1e-4, 1e-3]}, "validation_tasks": 2}
    winner = site.launch(recipe=tiny, settings=settings, spending_limit="10")

    wait_until(lambda: len(site.cluster.jobs()) == 2, HOUR)
    verified(site, winner)

    arms = [run for run in site.api.rows("runs/") if "learning_rate" in run["name"] and run["id"] != winner["id"]]
    assert [run["status"] for run in arms] == ["succeeded"] * 2
    assert max(run["started_at"] for run in arms) < min(run["finished_at"] for run in arms)
    site.assert_clean()
