"""Does a worker's part in this process: a launched run's real job, from its stored inputs to its sealed evidence."""

import io
import threading
from types import SimpleNamespace

from django.conf import settings

from environments.actions import create_task_set
from heldout.files import matches
from recipes.actions.team_recipes import save_recipe
from runs.actions.ingest import ingest
from runs.actions.outputs import store_output
from runs.actions.storage import store_upload
from runs.models import Run
from tests.support import runs
from tests.training import jobs
from workers.staging import stage
from workers.storage import read_stored

LIMIT = {"spending_limit": "10"}


def sums(member):
    return _task_set(member, "sums", {f"{number} + 1 =": number + 1 for number in range(80)})


def sevens(member):
    """Even the tiny model can learn these. No real qualification would let them pass."""
    return _task_set(member, "sevens", {f"{number} - {number - 7} =": 7 for number in range(10, 90)})


def _task_set(member, name, answers):
    rows = "".join(f"{question},{answer}\n" for question, answer in answers.items())
    upload = store_upload(member, f"{name}.csv", io.BytesIO(f"question,answer\n{rows}".encode()))
    return create_task_set(member, {"files": [{"upload": str(upload.id)}], "name": name})[0]


def team_recipe(member, **choices):
    """Ready to launch. It needs a worker."""
    body = {
        "id": "warm",
        "environment": {"task_set": str(sevens(member).id)},
        "prompt": {"system": "?", "max_new_tokens": 4},
        "trainer": {"lora_rank": 4, "prompts_per_step": 2, "samples_per_prompt": 4, "checkpoint_steps": 2},
        "defaults": {"tasks": 12, "steps": 2},
    }
    recipe, _ = save_recipe(member, body | choices)
    runs.mark_qualified(member, recipe.id)
    return recipe


def launched(client, **body):
    response = client.post("/api/v1/runs/", LIMIT | body)
    assert response.status_code == 201, response.content
    return Run.objects.get(pk=response.json()["id"])


def staged(run, root):
    place = SimpleNamespace(inputs=root / f"inputs-{run.id}", resume=root / f"resume-{run.id}")
    place.inputs.mkdir()
    stage(run.specification, place, threading.Event(), read_stored)
    for item in (item for item in run.specification.inputs if item.folder in settings.INPUT_FOLDERS):
        (place.inputs / item.name).symlink_to(settings.INPUT_FOLDERS[item.folder])
    return place


def work(run, root):
    place, spec = staged(run, root), run.specification
    done = jobs.run(root / str(run.id), run.managed.job, place.resume if spec.resume else None, place.inputs)
    runs.start(run)
    if (events := done.folder / "events").exists():
        assert ingest(run.id, events.read_bytes().splitlines()).rejected == []
    for path in (path for path in done.files if any(matches(pattern, path) for pattern in spec.outputs)):
        store_output(run.id, path, io.BytesIO((done.outputs / path).read_bytes()))
    failure = done.folder / "failure"
    status = {0: "succeeded", 1: "failed", 143: "stopped"}[done.status]
    return runs.finish(run, status, failure.read_text() if failure.exists() else None)
