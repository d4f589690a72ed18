"""Validation, mixes and sampled scoring, from a recipe to its verified evidence, by the real job on a tiny model."""

import json
import signal
from collections import Counter

import pytest
import torch

from runs.evidence.task_text import key_of
from runs.models import Run
from tests.building.own import WORDS, task_set_of
from tests.evidence.builders import comparison, exported, files_of
from tests.results.test_candidate import trained, uploaded
from tests.results.test_warm_start import WARM, forged
from tests.results.working import LIMIT, launched, sevens, sums, team_recipe, work
from tests.support.runs import make_worker
from training.loop import Steps

pytestmark = pytest.mark.usefixtures("tiny_hub")

TRAINER = {"lora_rank": 4, "prompts_per_step": 2, "samples_per_prompt": 2, "checkpoint_steps": 3, "learning_rate": 1e-6}
PLAN = {"every": 2, "tasks": 6, "patience": 2}
BRIEF = {"system": "?", "max_new_tokens": 4, "brevity": True}


@pytest.fixture(autouse=True)
def worker(db):
    return make_worker(slots=8)


@pytest.fixture
def stops(monkeypatch):
    """Step 3 ruins the weights, and a run is stopped in each step that is added to this list."""
    usual, steps = Steps.collect, []

    def collect(self, model, step):
        rollouts = usual(self, model, step)
        if step == 3:
            for weight in (weight for weight in model.parameters() if weight.requires_grad):
                weight.data += torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        if step in steps:
            signal.raise_signal(signal.SIGTERM)
        return rollouts

    monkeypatch.setattr(Steps, "collect", collect)
    return steps


def peaking(member, client, steps=10, method="lora", **plan):
    recipe = team_recipe(member, warm_start=WARM, trainer=TRAINER | {"method": method}, validation=PLAN | plan)
    return launched(client, recipe=recipe.id, settings={"steps": steps})


def scores(found):
    return {point["step"]: point["score"] for point in found["validation"]["points"]}


def ids(run, phase):
    return set(run.attempts.filter(phase=phase).values_list("task_id", flat=True))


def test_a_run_that_peaks_stops_early_and_ships_its_peak(member, client, web, tmp_path, stops, verify):
    done = work(peaking(member, client), tmp_path)
    found = comparison(client, done)

    assert (found["verdict"], found["trust"], found["step"], found["look"]) == ("improved", "verified", 2, 1), found
    assert scores(found) == {2: 1, 4: 0, 6: 0} and found["validation"]["stopped_early"]
    assert client.get(f"/api/v1/runs/{done.id}/validation/").json()["chosen_step"] == 2
    assert len(ids(done, "validation")) == 6
    assert ids(done, "validation").isdisjoint({*ids(done, "evaluation"), *ids(done, "training")})
    assert not done.outputs.filter(path__contains="best-").exists()
    for page in ("comparison/", "report/"):
        assert "How the checkpoint was chosen" in web(member).get(f"/runs/{done.id}/{page}").text

    bundle = exported(client, done)
    assert verify(bundle).findings["comparison"]["validation"] == found["validation"]
    training = json.loads(files_of(bundle)["data/manifest.json"])["job"]["stages"][-1]["task_ids"]
    for change, cause in (
        (lambda job: job["selection"]["weights"].update({"2": "0" * 64}), "evidence_mismatch"),
        (lambda job: job["settings"].update(validation=PLAN | {"keep": "last"}), "evidence_mismatch"),
        (lambda job: job["settings"].update(validation=PLAN | {"patience": 3}), "missing_evidence"),
        (lambda job: job["stages"][0]["task_ids"].append(job["selection"]["task_ids"][0]), "evidence_mismatch"),
        (lambda job: job["selection"]["task_ids"].append(training[0]), "evidence_mismatch"),
    ):
        assert f"states reason as None, but the rows give {cause}" in verify(forged(bundle, change)).text


@pytest.mark.slow
def test_whole_weights_are_kept_too_and_the_last_can_be_asked_for(member, client, tmp_path, stops):
    best = work(peaking(member, client, 3, "full"), tmp_path)
    assert comparison(client, best)["evaluation_score"] == 1 and best.outputs.filter(path="model/model.safetensors")
    last = comparison(client, work(peaking(member, client, 3, keep="last"), tmp_path))
    assert (last["trust"], last["step"], last["evaluation_score"], list(scores(last))) == ("verified", 3, 0, [2, 3])


def test_the_best_checkpoint_and_the_patience_outlast_resuming(member, client, tmp_path, stops):
    # Between validations, just before one, and just before the one that ends the run.
    stops += [3, 4, 6]
    run = work(peaking(member, client), tmp_path)
    peak = run.evidence.manifest["selection"]["weights"]["2"]
    for _ in stops:
        assert run.status == "stopped", run.reason
        run = work(Run.objects.get(pk=client.post(f"/api/v1/runs/{run.id}/resume/", LIMIT).json()["id"]), tmp_path)

    found = comparison(client, run)
    assert (found["verdict"], found["trust"], scores(found)) == ("improved", "verified", {2: 1, 4: 0, 6: 0}), found
    assert run.outputs.get(path="adapter/adapter_model.safetensors").sha256 == peak and not ids(run, "training")


def mix(member, **choices):
    sums(member), task_set_of(member, "words", WORDS)
    game = {"catalog": "reasoning-gym.chain_sum", "prompt": {"system": "=", "max_new_tokens": 3}}
    lists = {
        "environment": None,
        "environments": [{"task_set": str(sevens(member).id), "weight": 3}, game],
        "guards": [{"task_set": "words", "prompt": BRIEF}],
    }
    return team_recipe(member, **lists, prompt=BRIEF, trainer=TRAINER, validation={"tasks": 3}, **choices)


def test_a_mix_trains_by_weight_and_scores_every_environment_several_times(member, client, tmp_path, verify):
    recipe = mix(member, warm_start=WARM | {"epochs": 3}, evaluation={"attempts": 3, "temperature": 0.3})
    done = work(launched(client, recipe=recipe.id, settings={"steps": 4}), tmp_path)
    found = comparison(client, done)

    assert (found["trust"], found["pairs"], found["sampling"]) == ("verified", 24, {"attempts": 3, "temperature": 0.3})
    rows = {row["name"]: row for row in found["environments"]}
    assert {name: row["guard"] for name, row in rows.items()} == {"sevens": False, "chain_sum": False, "words": True}
    assert rows["sevens"]["verdict"] == "improved" and [each["k"] for each in rows["sevens"]["pass_at_k"]] == [1, 2, 3]
    assert all(check["result"] == "passed" for check in found["checks"]), found["checks"]

    def counts(phase):
        return Counter(done.attempts.filter(phase=phase).values_list("environment", flat=True))

    assert (counts("training"), counts("validation")) == ({"sevens": 12, "chain_sum": 4}, {"sevens": 9, "chain_sum": 9})
    prompts = done.attempts.values_list("environment", "trace__content__messages__0__content").distinct()
    assert set(prompts) == {("sevens", "?"), ("chain_sum", "="), ("words", "?")}
    assert verify(exported(client, done)).status == 0
    guarded = done.attempts.filter(environment="words").values_list("task_id", flat=True)
    assert done.look.keys.exists() and not done.look.keys.filter(key__in=[key_of("id", each) for each in guarded])


def test_a_mix_qualifies_each_environment_and_a_sweep_shows_only_its_winner_the_guard(member, client, tmp_path):
    recipe = mix(member, qualification={"tasks": 2, "steps": 1})
    asked = client.post(f"/api/v1/recipes/{recipe.id}/qualify/").json()
    checks = work(Run.objects.get(pk=asked["id"]), tmp_path).managed.qualification.checks
    assert {check["name"].partition(":")[0] for check in checks} > {"sevens", "chain_sum", "words"}

    recipe = mix(member, id="swept")
    winner = launched(client, recipe=recipe.id, settings={"tasks": 3, "steps": 1, "validation_tasks": 3})
    for part in winner.managed.sweep.parts.exclude(run=winner).order_by("run__created_at"):
        assert not work(Run.objects.get(pk=part.pk), tmp_path).attempts.filter(environment="words")
    found = comparison(client, work(Run.objects.get(pk=winner.pk), tmp_path))
    assert (found["trust"], len(found["environments"]), list(scores(found))) == ("verified", 3, [1]), found


def test_a_checkpoint_is_evaluated_on_several_sets_at_once(member, client, tmp_path):
    sums(member), task_set_of(member, "words", WORDS)
    trained("lora", tmp_path / "lora")
    settings = {"tasks": 6, "system": "?", "max_new_tokens": 4, "attempts": 2}
    run = launched(
        client, candidate=uploaded(member, tmp_path / "lora"), environment=["sums", "words"], settings=settings
    )
    found = comparison(client, work(run, tmp_path))

    assert (found["trust"], found["sampling"]) == ("verified", {"attempts": 2, "temperature": 0.6}), found
    assert [(row["name"], row["pairs"]) for row in found["environments"]] == [("sums", 6), ("words", 6)]
