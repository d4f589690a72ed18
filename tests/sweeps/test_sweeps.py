"""How a sweep moves on and chooses. Its jobs are scripts here; tests/building/test_jobs.py runs the real one."""

from decimal import Decimal

import pytest

from environments.episodes import Reply
from recipes.actions.conclude import conclude_pending
from recipes.compile import BASELINE_PATH
from runs.actions.status import change_status
from runs.actions.workers import claim_run
from runs.models import Run, Worker
from tests.evidence.builders import ADAPTER, ScriptedJob, comparison, make_available
from tests.plans.forms import api_body_of, fields_of, submit, text_of
from tests.support.runs import QUICKSTART, finish, start

RATES = [1e-4, 3e-4, 1e-3]


class Sweep:
    def __init__(self, client, **body):
        settings = {"tasks": 30, "validation_tasks": 20, "steps": 2, "overrides": {"learning_rate": RATES}}
        launched = client.post(
            "/api/v1/runs/", {"recipe": QUICKSTART, "spending_limit": "10", "settings": settings} | body
        )
        assert launched.status_code == 201, launched.content
        self.client, self.id = client, launched.json()["id"]

    def read(self):
        return self.client.get(f"/api/v1/sweeps/{self.id}/").json()

    def run(self, part):
        found = self.read()
        return Run.objects.get(pk=(found["arms"][part] if isinstance(part, int) else found[part])["run"])

    def score_baseline(self):
        job = ScriptedJob(self.run("baseline"))
        job.outputs[BASELINE_PATH] = b"{}"
        job.deliver()

    def job(self, part, passes):
        job = ScriptedJob(self.run(part), lambda index, task: Reply(task.expected if index < passes else "-2"))
        job.outputs[BASELINE_PATH] = b"{}"
        return job

    def score(self, part, passes):
        return self.job(part, passes).deliver()


@pytest.fixture
def client(api, member):
    make_available(member)
    return api(member)


@pytest.fixture
def sweep(client):
    return Sweep(client)


def claimable():
    Worker.objects.update(slots=99)
    claimed = list(iter(lambda: claim_run(Worker.objects.get()), None))
    Run.objects.filter(pk__in=[run.id for run in claimed]).update(status="queued", worker=None)
    return len(claimed)


def test_one_baseline_then_the_arms_then_only_the_best_on_the_held_out_tasks(sweep, client, web, member):
    assert sum(run.spending_limit for run in Run.objects.filter(status="queued")) == Decimal(10)
    assert claimable() == 1
    sweep.score_baseline()
    assert claimable() == 3
    assert [file.path for file in sweep.run(2).specification.resume] == [BASELINE_PATH]
    arms = [sweep.score(0, 12), sweep.score(1, 18)]
    assert sweep.read()["chosen"] is None
    sweep.score(2, 15)

    found, winner = sweep.read(), sweep.run("winner")
    assert [arm["validation"]["passed"] for arm in (found["baseline"], *found["arms"])] == [4, 12, 18, 15]
    assert (found["chosen"], found["winner"]["overrides"], claimable()) == (str(arms[1].id), {"learning_rate": 3e-4}, 1)
    assert {file.path for file in winner.specification.resume} == {ADAPTER, "manifest.json"}
    own = comparison(client, arms[1])
    assert (own["verdict"], own["reason"], own["trust"], own["difference"]) == (
        "unavailable",
        "validation_only",
        "verified",
        None,
    )
    assert (
        client.get(f"/api/v1/runs/{arms[0].id}/compare/?with={arms[1].id}").json()["comparison"]["verdict"]
        == "unavailable"
    )
    assert client.post(f"/api/v1/runs/{arms[1].id}/reproduce/").status_code == 409

    assert comparison(client, sweep.score("winner", 25))["verdict"] == "improved"
    pages = web(member)
    assert "on 30 held-out tasks" in text_of(pages.get(f"/sweeps/{sweep.id}/"))
    assert "Improved" in text_of(pages.get("/sweeps/"))
    assert "Improved" not in text_of(pages.get(f"/runs/{arms[1].id}/"))
    again = client.post(f"/api/v1/runs/{sweep.id}/reproduce/", {"spending_limit": "10"}).json()["id"]
    assert [arm["overrides"] for arm in client.get(f"/api/v1/sweeps/{again}/").json()["arms"]] == [
        {"learning_rate": 3e-4}
    ]


def test_a_tie_goes_to_the_first_and_errors_never_help(sweep):
    sweep.score_baseline()
    erring = sweep.job(0, 9)
    for event in erring.of("evaluation")[9:]:
        event |= {"outcome": "error", "reward": None}
    erring.record_digests()
    erring.deliver()
    first, _ = sweep.score(1, 10), sweep.score(2, 10)
    found = sweep.read()
    assert (found["arms"][0]["validation"]["pass_rate"], found["chosen"]) == (1, str(first.id))
    assert "listed first" in found["decision"]


def test_arms_that_are_lost_or_unsound_cannot_win_and_hold_nothing_up(sweep):
    sweep.score_baseline()
    unsound = sweep.job(0, 20)
    unsound.outputs[ADAPTER] = b"other weights"
    unsound.deliver()
    sound = sweep.score(1, 3)
    change_status(start(sweep.run(2)).id, expect=["running"], to="lost", reason="Silent.")
    conclude_pending()
    found = sweep.read()
    assert found["chosen"] == str(sound.id)
    assert [(arm["validation"] is None, bool(arm["absence"])) for arm in found["arms"]] == [
        (True, True),
        (False, False),
        (True, True),
    ]


def test_a_stopped_arm_can_be_resumed_until_the_sweep_is_decided(sweep, client):
    sweep.score_baseline()
    stopped = [finish(start(sweep.run(arm)), "stopped", "spending_limit") for arm in (0, 1)]
    resumed = client.post(f"/api/v1/runs/{stopped[0].id}/resume/").json()["id"]
    sweep.score(2, 5)
    assert sweep.read()["decision"] is None
    sweep.score(0, 6)
    assert sweep.read()["chosen"] == resumed
    assert client.post(f"/api/v1/runs/{stopped[1].id}/resume/").status_code == 409


@pytest.mark.parametrize("failing", [["baseline"], [0, 1, 2]])
def test_without_a_baseline_or_any_arm_the_rest_end_unbilled(sweep, client, failing):
    if "baseline" not in failing:
        sweep.score_baseline()
    for part in failing:
        finish(start(sweep.run(part)), "failed", "Out of memory.")
    found, winner = sweep.read(), sweep.run("winner")
    assert (found["status"], found["chosen"], winner.started_at, winner.cost) == ("failed", None, None, 0)
    assert not Run.objects.filter(released_at=None).exists()
    assert client.post(f"/api/v1/runs/{winner.id}/resume/").status_code == 409


@pytest.mark.parametrize("route", ["sweeps", "runs"])
def test_stopping_the_sweep_or_its_waiting_winner_stops_everything(sweep, client, route):
    sweep.score_baseline()
    sweep.score(0, 20)
    running = start(sweep.run(1))
    assert client.post(f"/api/v1/{route}/{sweep.id}/stop/").status_code == 200
    assert [arm["status"] for arm in sweep.read()["arms"]] == ["succeeded", "stopping", "stopped"]
    finish(running, "stopped", "user")
    found = sweep.read()
    assert (found["status"], found["chosen"], claimable()) == ("stopped", None, 0)


def test_a_sweep_waits_for_a_due_qualification_and_fails_with_it(client):
    Worker.objects.update(labels={"device": "cpu", "training": "runtime-2"})
    sweep = Sweep(client, spending_limit="1", settings={"overrides": {"learning_rate": RATES}, "tasks": 30})
    assert claimable() == 1
    assert sweep.run(0).waits_for.spending_limit == sweep.run(0).spending_limit > sweep.run("winner").spending_limit
    finish(start(Run.objects.get(status="queued", managed__is_qualification=True)), "failed", "No model.")
    conclude_pending()
    assert (sweep.read()["status"], "did not qualify" in sweep.read()["decision"]) == ("failed", True)


def test_one_value_overrides_with_no_sweep_and_no_new_qualification(client):
    body = {"recipe": QUICKSTART, "spending_limit": "10", "settings": {"overrides": {"samples_per_prompt": 4}}}
    run = Run.objects.get(pk=client.post("/api/v1/runs/", body).json()["id"])
    assert (run.waits_for, run.managed.sweep, run.plan["training"]) == (None, None, 40 * 4 * 4)
    assert run.managed.job.tuned_recipe.trainer.samples_per_prompt == run.config["samples_per_prompt"] == 4


def test_what_cannot_be_swept_is_refused_by_field(client, member):
    two = {"temperature": [1, 2]}
    member.team.monthly_budget = 20
    member.team.save()
    cases = [
        ({"settings": {"overrides": {"learning_rate": []}}}, "settings.overrides.learning_rate"),
        ({"settings": {"overrides": {"learning_rate": [1e-4, 0.0001]}}}, "settings.overrides.learning_rate"),
        ({"settings": {"overrides": {"lora_rank": [8, 1.5]}}}, "settings.overrides.lora_rank.1"),
        ({"settings": {"overrides": {"temperature": True}}}, "settings.overrides.temperature.0"),
        ({"settings": {"overrides": {"checkpoint_steps": 1}}}, "settings.overrides.checkpoint_steps"),
        ({"settings": {"overrides": two | {"lora_rank": list(range(1, 18))}}}, "settings.overrides"),
        ({"settings": {"overrides": two, "validation_tasks": 9999}}, "settings.validation_tasks"),
        ({"settings": {"overrides": two}, "mode": "evaluate"}, "settings.overrides"),
        ({"settings": {"overrides": two}, "controls": {"seeds": 2}}, "controls"),
        ({"settings": {"overrides": two}, "spending_limit": "0.000002"}, "spending_limit"),
        ({"settings": {"overrides": two}, "spending_limit": "21"}, "spending_limit"),
    ]
    answers = [client.post("/api/v1/runs/", {"recipe": QUICKSTART, "spending_limit": "10"} | body) for body, _ in cases]
    assert [answer.json()["errors"][0]["field"] for answer in answers] == [field for _, field in cases]
    fixed = {"id": "fixed", "environment": {"catalog": "reasoning-gym.chain_sum"}, "trainer": {"open": ["lora_rank"]}}
    client.post("/api/v1/recipes/", fixed)
    refused = client.post("/api/v1/runs/", {"recipe": "fixed", "spending_limit": "10", "settings": {"overrides": two}})
    assert "fixed@1 fixes temperature. Its open settings: lora_rank." in refused.json()["detail"]
    assert not Run.objects.filter(status="queued").exists()


def test_the_page_launches_clones_and_stops_a_sweep(client, web, member):
    pages, url = web(member), f"/recipes/{QUICKSTART}/"
    assert "ambiguous" in text_of(submit(pages, url, kl_coefficient="0,1"))
    page = submit(pages, url, learning_rate="1e-4,3e-4", lora_rank="8", spending_limit="10").url
    sweep_id = page.split("/")[-2]
    clone = pages.get(f"/new/?clone={sweep_id}", follow=True)
    assert fields_of(clone)["learning_rate"] == "0.0001, 0.0003"
    assert api_body_of(clone)["settings"]["overrides"] == {"learning_rate": [1e-4, 3e-4], "lora_rank": 8}
    assert "There is no winner" in text_of(pages.post(f"{page}stop/", follow=True))


def test_words_and_switches_are_swept_like_numbers(client, web, member):
    overrides = {"loss_type": ["dapo", "cispo"], "mask_truncated_completions": [True, False], "method": "full"}
    sweep = Sweep(client, settings={"tasks": 30, "steps": 2, "overrides": overrides})
    trainer = sweep.run(2).managed.job.tuned_recipe.trainer

    assert (trainer.loss_type, trainer.mask_truncated_completions, trainer.method) == ("cispo", True, "full")
    assert sweep.run(3).name.endswith("loss_type cispo, mask_truncated_completions false")
    assert "cispo false" in text_of(web(member).get(f"/sweeps/{sweep.id}/"))
    refused = client.post("/api/v1/runs/", {"recipe": QUICKSTART, "settings": {"overrides": {"loss_type": "ppo"}}})
    assert refused.json()["detail"].startswith("Loss type must be")
