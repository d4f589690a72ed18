"""What each release stored opens whole in this one. It needs the checkout's history."""

import io
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.jobs import event_line, outputs_of

RELEASES = ("0989cf7", "de35379", "d8968ba")
ROOT = Path(__file__).parents[3]
VIEWS = ("", "attempts/", "metrics/", "steps/", "comparison/", "outputs/")
PAGES = ("", "attempts/", "metrics/", "comparison/")


def released_code(release, folder):
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return os.pathsep.join(map(str, (folder, folder / "client")))


def events():
    def completed(phase, task, passed, **more):
        outcome = "passed" if passed else "failed"
        return {"kind": "task_completed", "phase": phase, "task_id": task, "outcome": outcome, "output": task, **more}

    return [
        *(completed("baseline", f"test/{n}", n < 5) for n in range(40)),
        *(completed("training", f"train/{n}", n % 3, step=n, reward=n % 3) for n in range(600)),
        *({"kind": "metric", "step": n, "values": {"loss": 1 / (n + 1)}} for n in range(300)),
        *(completed("evaluation", f"test/{n}", n < 25) for n in range(40)),
    ]


def holds(new, old):
    """Whether `new` says all that `old` did. It may have more fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items() if name != "next")
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def files_of(api, run):
    with zipfile.ZipFile(io.BytesIO(api.get(f"runs/{run['id']}/evidence/").content)) as bundle:
        return {name: bundle.read(name) for name in bundle.namelist() if "/data/" in name or "attestation" in name}


@pytest.mark.parametrize("release", RELEASES)
def test_runs_drafts_and_evidence_survive_an_upgrade(release, start_stack, browse_stack, tmp_path):
    stack = start_stack(fresh=True, env={"PYTHONPATH": released_code(release, tmp_path / "release")})
    api, migrations = stack.api, "SELECT count(*) FROM django_migrations"
    job = api.launch(command=f"echo '{event_line('a')}'; echo kept | tee result", outputs=["result"])
    ended, unfinished = api.launch(external=True), api.launch(external=True)
    for run in (ended, unfinished):
        assert api.post(f"runs/{run['id']}/events/", json=events()).json()["accepted"] == len(events())
    api.post(f"runs/{ended['id']}/finish/", json={"status": "succeeded"})
    api.comparison(job)
    draft = api.post("drafts/", json={"name": "Plan", "recipe": "arithmetic-135m", "spending_limit": "1"}).json()
    paths = [f"drafts/{draft['id']}/export/", *(f"runs/{run['id']}/{view}" for run in (job, ended) for view in VIEWS)]
    answers, sealed, applied = {path: api.read(path) for path in paths}, files_of(api, ended), stack.sql(migrations)
    assert stack.stop() == 0

    del stack.env["PYTHONPATH"]
    api = stack.start().api
    assert stack.sql(migrations) > applied
    assert [path for path, answer in answers.items() if not holds(api.read(path), answer)] == []
    assert files_of(api, ended) == sealed
    assert "kept" in api.log(job)
    assert api.get(outputs_of(api, job)["result"]["url"]).text == "kept\n"
    assert api.post(f"runs/{unfinished['id']}/events/", json=events()).json()["duplicates"] == len(events())
    api.post(f"runs/{unfinished['id']}/finish/", json={"status": "succeeded"})
    for run in (ended, unfinished):
        assert api.comparison(run)["verdict"] == "improved"
        assert stack.heldout("export", run["id"], "-o", bundle := tmp_path / f"{run['id']}.zip").returncode == 0
        assert stack.heldout("verify", bundle).returncode == 0
    page = browse_stack(stack)
    assert all(page.goto(f"/runs/{ended['id']}/{tab}").ok for tab in PAGES)
