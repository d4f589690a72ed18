"""The real job, in this process, on what the console hands it: a folder's model, a sweep, and a continued adapter."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
from django.core.files.storage import default_storage

from heldout.files import matches
from recipes.compile import JobRequest
from runs.actions.ingest import ingest
from runs.actions.outputs import store_output
from runs.actions.workers import claim_run
from runs.models import Run, Worker
from tests.building.own import SMALL, save_tiny_model, saved
from tests.support.runs import finish, mark_qualified
from tests.training import jobs
from tests.training.conftest import one_thread  # noqa: F401

# A model with random weights is almost never right, so it is also paid for ending on a digit.
GRADER = {"parts": [{"kind": "numeric"}, {"kind": "format", "role": "shaping", "pattern": ".*[0-9]"}]}


def work(root, model):
    """Does a supervisor's part for each run that a worker can claim, and returns the runs."""
    done = []
    while run := claim_run(Worker.objects.get()):
        spec, handed = run.specification, root / f"{run.id}-handed"
        for name, files in [("resume", spec.resume or []), *((item.name, item.files) for item in spec.inputs)]:
            for file in files:
                (handed / name / file.path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(default_storage.path(file.key), handed / name / file.path)
        (handed / "model").symlink_to(model)
        resume = handed / "resume" if spec.resume else None
        job = jobs.run(root / str(run.id), JobRequest.model_validate(spec.job), resume, handed)
        assert job.status == 0, (job.folder / "failure").read_text()
        ingest(run.id, [json.loads(line) for line in (job.folder / "events").read_text().splitlines()])
        for path in (path for path in job.files if any(matches(pattern, path) for pattern in spec.outputs)):
            store_output(run.id, path, io.BytesIO(Path(job.outputs, path).read_bytes()))
        done.append(finish(run))
    return done


def tasks_of(run, *phases):
    return set(run.attempts.filter(phase__in=phases).values_list("task_id", flat=True))


def test_only_a_sweeps_winner_meets_the_held_out_tasks_and_its_adapter_can_be_continued(client, member, tmp_path):
    model = save_tiny_model(tmp_path / "tiny")
    saved(client, model={"folder": "tiny"}, warm_start={"examples": 4}, grader=GRADER, **SMALL)
    client.post("/api/v1/recipes/sums/qualify/")
    settings = {"overrides": {"learning_rate": [1e-3, 1e-2], "lora_rank": 8}}
    sweep_id = client.post("/api/v1/runs/", {"recipe": "sums", "spending_limit": "50", "settings": settings}).json()[
        "id"
    ]

    qualification, baseline, *arms, winner = work(tmp_path, model)
    assert winner.managed.job.model_digest == qualification.managed.qualification.report["model_digest"] is not None
    sweep = client.get(f"/api/v1/sweeps/{sweep_id}/").json()
    chosen, comparison = Run.objects.get(pk=sweep["chosen"]), winner.evidence.comparison
    assert (sweep["status"], str(winner.id), comparison["trust"], comparison["pairs"]) == (
        "succeeded",
        sweep_id,
        "verified",
        6,
    )
    held_out, validation = tasks_of(winner, "baseline", "evaluation"), tasks_of(baseline, "baseline")
    assert not held_out & validation
    for arm in arms:
        assert tasks_of(arm, "baseline", "evaluation") == validation
        assert not tasks_of(arm, "training") & (validation | held_out)
        assert arm.evidence.manifest["provenance"]["baseline_from"] == str(baseline.id)
    assert not tasks_of(winner, "training")
    assert {row["task_id"] for row in winner.evidence.manifest["warm_start"]["results"]} == held_out
    assert winner.evidence.manifest["adapter"] == chosen.evidence.manifest["adapter"]

    saved(
        client,
        id="further",
        model={"run": str(winner.id)},
        grader=GRADER,
        **SMALL | {"trainer": {"samples_per_prompt": 2}},
    )
    mark_qualified(member, "further")
    client.post("/api/v1/runs/", {"recipe": "further", "spending_limit": "50"})
    [further] = work(tmp_path, model)
    assert further.evidence.comparison["trust"] == "verified"
    assert (
        further.evidence.manifest["phases"]["baseline"]["adapter_sha256"]
        == winner.evidence.manifest["adapter"]["sha256"]
    )


@pytest.mark.slow
def test_a_recipe_whose_replies_are_cut_off_does_not_qualify_and_the_limit_that_it_names_does(client, tmp_path):
    model = save_tiny_model(tmp_path / "tiny")

    def qualified(limit):
        saved(client, model={"folder": "tiny"}, **SMALL | {"prompt": {"max_new_tokens": limit}})
        client.post("/api/v1/recipes/sums/qualify/")
        work(tmp_path, model)
        return client.get("/api/v1/recipes/sums/").json()

    refused = qualified(1)
    assert not refused["available"]
    assert "easier" not in json.dumps(refused)
    enough = re.search(r"replies were cut off.*Set prompt.max_new_tokens to (\d+)", refused["unavailable_reason"])
    assert qualified(int(enough[1]))["available"]
