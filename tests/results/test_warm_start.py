"""A warm start from its recipe to its verified evidence, by the real job on a tiny model."""

import json
import signal
from types import SimpleNamespace

import pytest

from environments.episodes import Split, Task
from environments.splits import split_of
from recipes.definition import Example, WarmStart
from runs.models import Run
from tests.evidence.builders import comparison, exported, files_of, imported, reported_run, resigned
from tests.results.working import LIMIT, launched, sevens, team_recipe, work
from tests.support.runs import completion, make_worker
from tests.training.guessing import guessing_recipe
from tests.training.jobs import request_for, run
from training.demonstrations import inherited_examples
from training.loop import Steps
from training.warm_start import RowTrainer, SupervisedSteps
from training.workspace import JobFailure, SamplerFailure

pytestmark = pytest.mark.usefixtures("tiny_hub")

WARM = {"examples": 24, "batch_size": 4, "epochs": 2, "learning_rate": 0.01}


@pytest.fixture(autouse=True)
def worker(db):
    return make_worker(slots=8)


def output(client, run, path):
    return client.get(f"/api/v1/runs/{run.id}/outputs/{path}").getvalue()


def dataset(client, run):
    return [json.loads(line) for line in output(client, run, "warm_start/dataset.jsonl").splitlines()]


def forged(bundle, change):
    files = files_of(bundle)
    record = json.loads(files["data/manifest.json"])
    change(record["job"])
    return resigned(files | {"data/manifest.json": json.dumps(record).encode()})


def test_the_gain_of_a_warm_start_is_told_apart_from_grpos_and_is_held_to_its_evidence(
    member, client, web, tmp_path, verify
):
    done = work(launched(client, recipe=team_recipe(member, warm_start=WARM).id), tmp_path)
    found, job = comparison(client, done), done.evidence.manifest
    assert (found["verdict"], found["trust"]) == ("improved", "verified"), (done.reason, found)
    supervised, grpo = found["warm_start"]["supervised"], found["warm_start"]["grpo"]
    assert (supervised["before"], supervised["after"], supervised["verdict"]) == (
        found["baseline_score"],
        1,
        "improved",
    )
    assert (grpo["before"], grpo["after"], grpo["verdict"]) == (1, found["evaluation_score"], "inconclusive")
    phases = client.get(f"/api/v1/runs/{done.id}/").json()["phases"]
    assert {name: each["attempts"] for name, each in phases.items()} == {
        "baseline": 12,
        "training": 16,
        "evaluation": 12,
    }
    assert job["phases"]["baseline"]["adapter_sha256"] is None

    taught = {example["task_id"] for example in dataset(client, done)}
    assert [stage["kind"] for stage in job["stages"]] == ["supervised", "grpo"]
    assert len(taught) == 24 and taught == set(job["stages"][0]["task_ids"]) and taught.isdisjoint(job["held_out"])
    assert client.get(f"/api/v1/runs/{done.id}/outputs/").json()["missing"] == []
    for page in ("comparison/", "report/"):
        assert "Warm start and GRPO" in web(member).get(f"/runs/{done.id}/{page}").text
    card = client.get(f"/api/v1/runs/{done.id}/model/card/").getvalue().decode()
    assert "a supervised warm start and GRPO" in card and "| After the warm start | 100.0% |" in card

    bundle = exported(client, done, "?outputs=false")
    assert verify(bundle).findings["comparison"]["warm_start"] == found["warm_start"]
    assert comparison(client, Run(id=imported(client, bundle).json()["id"]))["warm_start"] == found["warm_start"]
    forgeries = {
        "held_out_leak": lambda job: job["stages"][0]["task_ids"].append(job["held_out"][0]),
        "missing_evidence": lambda job: job.pop("warm_start"),
        "evidence_mismatch": lambda job: job["warm_start"]["results"][0].update(outcome="failed"),
        "different_tasks": lambda job: job["warm_start"]["results"].pop(),
        "different_settings": lambda job: job["warm_start"]["conditions"]["decoding"].update(temperature=1),
    }
    for reason, change in forgeries.items():
        checked = verify(forged(exported(client, done), change))
        assert checked.status == 1 and f"the rows give {reason}" in checked.text


def test_a_runs_passed_attempts_are_learnt_without_the_tasks_that_this_recipe_holds_back(member, client, tmp_path):
    # A program that trained on every row of the file, under ids and a system prompt of its own, and with other spacing.
    events = [
        completion("training", f"row-{n}", input=[{"role": "system", "content": "Old."}, question], output="7")
        for n in range(10, 90)
        for question in [{"role": "user", "content": f"{n} - {n - 7} =" + "\n" * (n % 2)}]
    ]
    source = reported_run(member, events)
    recipe = team_recipe(member, warm_start={"source": "run", "run": str(source.id), "batch_size": 64})
    done = work(launched(client, recipe=recipe.id, settings={"tasks": 3, "steps": 1}), tmp_path)
    assert comparison(client, done)["trust"] == "verified", done.reason
    examples, splits = dataset(client, done), sevens(member).splits
    # Also those that are held out and were not scored.
    assert len(examples) == splits["training"] + splits.get("validation", 0) < 80 - 3
    assert {example["messages"][0]["content"] for example in examples} == {"?"}


def test_a_sweeps_winner_is_not_scored_after_a_warm_start_on_a_held_out_question(tmp_path):
    tasks = [Task(f"Sum {number}?", "") for number in range(40)]
    scored, unscored = [task for task in tasks if split_of(task) is Split.HELD_OUT][:2]
    trained = next(task for task in tasks if split_of(task, validating=True) is Split.TRAINING)
    session = SimpleNamespace(
        settings=SimpleNamespace(sweep="winner"),
        request=SimpleNamespace(keeps_validation_apart=True),
        tasks=SimpleNamespace(
            held_out=[scored], validation=[], environment=SimpleNamespace(tasks=lambda seed: iter(tasks))
        ),
    )

    def inherit(question, text):
        said = [{"role": "user", "content": question}, {"role": "assistant", "content": "1"}]
        (tmp_path / "dataset").write_bytes(Example(task_id="a", task=text, messages=said).line())
        return inherited_examples(session, WarmStart(source="run", run="earlier"), tmp_path / "dataset")

    assert len(inherit(trained.prompt, trained.text)) == 1
    # The task's own text would be a training task's in both.
    for question in (scored.prompt.upper(), unscored.prompt):
        with pytest.raises(JobFailure, match="learnt a held-out task"):
            inherit(question, trained.text)


def test_a_run_stopped_in_either_stage_ends_with_the_very_adapters_of_an_unbroken_one(member, client, tmp_path):
    recipe = team_recipe(member, warm_start=WARM | {"epochs": 1})

    def stopped_at(callback, step, run):
        usual = callback.on_step_end

        def stop(self, args, state, control, **others):
            if state.global_step == step:
                signal.raise_signal(signal.SIGTERM)
            usual(self, args, state, control, **others)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(callback, "on_step_end", stop)
            assert work(run, tmp_path).status == "stopped"
        return Run.objects.get(pk=client.post(f"/api/v1/runs/{run.id}/resume/", LIMIT).json()["id"])

    unbroken, first = work(launched(client, recipe=recipe.id), tmp_path), launched(client, recipe=recipe.id)
    second = stopped_at(SupervisedSteps, 3, first)
    third = work(stopped_at(Steps, 1, second), tmp_path)
    assert comparison(client, third)["trust"] == "verified"
    job, wanted = third.evidence.manifest, unbroken.evidence.manifest
    assert [(stage["kind"], stage["run_id"], stage["last_step"]) for stage in job["stages"]] == [
        ("supervised", str(first.id), 3),
        ("supervised", str(second.id), 6),
        ("grpo", str(second.id), 1),
        ("resumed", str(third.id), 2),
    ]
    assert (job["adapter"], job["warm_start"]) == (wanted["adapter"], wanted["warm_start"] | {"run_id": str(second.id)})


def test_a_warm_start_keeps_its_whole_steps_when_another_process_dies(guessing, tmp_path):
    recipe = guessing_recipe().model_copy(update={"warm_start": WarmStart(examples=4, batch_size=2, epochs=2)})
    request, usual = request_for(recipe, steps=1, tasks=2), RowTrainer.add_gradient

    def die_in_the_last_step(trainer, *arguments):
        figures = usual(trainer, *arguments)
        if trainer.state.global_step == trainer.state.max_steps - 1:
            raise SamplerFailure("Process 2 of 2 was killed by signal 9.")
        return figures

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RowTrainer, "add_gradient", die_in_the_last_step)
        first = run(tmp_path / "first", request)
    second, unbroken = run(tmp_path / "second", request, first.outputs).manifest, run(tmp_path / "whole", request)
    before, after, _ = second.stages
    assert (first.status, before.run_id, after.first_step) == (1, "first", after.last_step)
    assert second.warm_start.adapter == unbroken.manifest.warm_start.adapter


@pytest.mark.slow
def test_grpo_starts_again_when_the_warm_start_that_it_continued_is_damaged(guessing, tmp_path):
    recipe = guessing_recipe().model_copy(update={"warm_start": WarmStart(examples=8)})
    first = run(tmp_path / "first", request := request_for(recipe, steps=1, tasks=2))
    (first.outputs / "warm_start/adapter/adapter_model.safetensors").write_bytes(b"half")
    stages = run(tmp_path / "second", request, first.outputs).manifest.stages
    assert [(stage.kind, stage.run_id) for stage in stages] == [("supervised", "second"), ("grpo", "second")]
