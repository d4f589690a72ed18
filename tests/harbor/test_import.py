"""Importing task folders: by page and API in this process, and by command on a running console."""

import io
import json
import subprocess
import zipfile

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from environments.adapters.harbor.adapter import harbor_task
from environments.episodes import Split
from environments.harbor.check import check_folders
from environments.harbor.task import CheckJob
from environments.host.client import HostedEnvironment
from environments.splits import scored_tasks
from runs.actions.outputs import store_output
from tests.building.own import saved
from tests.evidence.builders import zipped
from tests.harbor.builders import REWARD, read, task, trial, write
from tests.pages.reading import links, text_of
from tests.support.runs import finish, make_worker, start

SOUND = {
    path: content for n in range(4) for path, content in task({"environment/in.txt": str(n)}, f"sound-{n}").items()
}
UNSOUND = task({"tests/test.sh": f"echo '<b>'; echo 1 > {REWARD}"}, "free") | task(
    {"task.toml": "[agent]\nuser = 7"}, "user"
)
GIT = {"source": {"git_url": "https://git.example/tasks.git"}, "spending_limit": "1"}


def checked(run, folder, files):
    """What a worker would do with the run."""
    check_folders(write(folder / "source", files), CheckJob(**run.spec["job"]), folder, threads=2)
    start(run)
    for path in run.spec["outputs"]:
        store_output(run.id, path, io.BytesIO((folder / path).read_bytes()))
    return finish(run)


def test_sound_tasks_become_a_set_and_the_others_are_listed_with_reasons(api, web, member, tmp_path, monkeypatch):
    make_worker()
    client, files = web(member), SOUND | UNSOUND | task({"environment/in.txt": "0"}, "twin")
    form = {"upload": SimpleUploadedFile("chores.zip", zipped(files)), "sandbox": "bubblewrap", "spending_limit": "1"}
    url = client.post("/tasks/harbor/", form)["Location"]
    assert "This page follows the check" in text_of(client.get(url))
    checked(member.team.runs.get(), tmp_path / "tasks", files)
    page = client.get(url)
    for sentence in (
        "Used 4",
        "free Left out Doing nothing scores 1, and must score 0. The tests gave a reward of 1. <b>",
        "twin Left out It has the same instruction and files as sound-0.",
        "user Left out It needs what bubblewrap lacks: a user other than root. Use the Docker sandbox.",
    ):
        assert sentence in text_of(page)
    task_set = member.team.task_sets.get()
    assert (task_set.name, task_set.adapter, task_set.splits) == ("chores", "harbor", dict.fromkeys(Split, 1))
    assert "3 task folders were left out" in text_of(client.get(links(page, "Open the task set")[0]))
    recipe = {"environment": {"task_set": "chores"}}
    built = saved(api(member), **recipe)
    plan = built["harnesses"]
    assert (plan["sandbox"], plan["limits"]["turns"], built["prompt"]["max_new_tokens"]) == ("bubblewrap", 20, 512)
    docker = {"training": ["pi"], "evaluation": ["pi"], "sandbox": "docker", "image": "debian"}
    assert "was checked in bubblewrap" in saved(api(member), 400, **recipe, harnesses=docker)["detail"]
    monkeypatch.setenv("HELDOUT_INPUTS", str(tmp_path))
    with HostedEnvironment("harbor", "chores", {"sha256": task_set.sha256}, {"kind": "environment"}) as hosted:
        (held_out,) = scored_tasks(hosted, Split.HELD_OUT, 1)
    assert harbor_task(held_out).command == "cp in.txt out.txt"


def test_with_no_sound_task_there_is_no_set(api, member, tmp_path):
    make_worker()
    created = api(member).post("/api/v1/harbor/tasks/", GIT).json()
    assert (created["status"], created["tasks"]) == ("queued", None)
    checked(member.team.runs.get(), tmp_path, UNSOUND)
    found = api(member).get(f"/api/v1/harbor/tasks/{created['run']}/").json()
    assert (found["used"], found["task_set"], len(found["tasks"]), member.team.task_sets.count()) == (0, None, 2, 0)
    assert api(member).post(f"/api/v1/runs/{created['run']}/resume/").status_code == 409


def test_a_task_that_no_sandbox_can_hold_costs_no_other_and_a_small_set_only_evaluates(api, member, tmp_path):
    make_worker()
    api(member).post("/api/v1/harbor/tasks/", GIT)
    clash = task({"environment/Dockerfile": "FROM a\nCOPY in.txt /app/a\nCOPY in.txt /app/a/b"}, "clash")
    nul = task({"task.toml": '[environment.env]\nA = "\\u0000"'}, "nul")
    run = checked(member.team.runs.get(), tmp_path, clash | nul | task(name="sound"))
    found = api(member).get(f"/api/v1/harbor/tasks/{run.id}/").json()["tasks"]
    assert ["could not be put in a sandbox" in (each["reason"] or "") for each in found] == [True, True, False]
    assert saved(api(member), environment={"task_set": "tasks"})["environment"]["evaluation_only"]


def test_tasks_that_differ_only_in_their_image_are_not_twins(tmp_path):
    bare = {"environment/Dockerfile": None, "environment/in.txt": None}
    one, two = (read(tmp_path, bare | {"task.toml": f'[environment]\ndocker_image = "{name}"'}) for name in "ab")
    assert one.content_digest != two.content_digest


def test_another_team_may_import_but_gets_none_of_the_workers_reach(api, outsider):
    client = api(outsider)
    assert client.post("/api/v1/harbor/tasks/", GIT | {"source": {"git_url": "/srv/tasks"}}).status_code == 403
    assert client.post("/api/v1/harbor/tasks/", GIT | {"sandbox": "docker"}).status_code == 201
    spec = outsider.team.runs.get().specification
    assert spec.code.confined and not spec.job["may_build"]
    own = {"command": ["true"], "runtime": "process", "rollout_runtime": "bubblewrap", "spending_limit": "1"}
    assert client.post("/api/v1/runs/", own).status_code == 400


@pytest.mark.parametrize(
    "change",
    [
        *({"path": "../x"}, {"image": "debian"}, {"private": True}, {"source": {}}, {"may_build": True}),
        *({"sandbox": "e2b", "secrets": [name]} for name in ("LD_PRELOAD", "E2B_API_KEY", "UNSET_KEY")),
    ],
)
def test_a_bad_import_is_refused(api, member, change):
    assert api(member).post("/api/v1/harbor/tasks/", GIT | change).status_code == 400


def test_the_commands_import_from_git_and_from_a_job_and_export_trajectories(stack, tmp_path):
    repository = write(tmp_path / "chores", task(name="some/sound") | task({"tests/test.sh": ""}, "some/silent"))
    (repository / "report.json").symlink_to(outside := tmp_path / "outside")
    identity = ["-c", "user.name=Tests", "-c", "user.email=tests@example.com"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Add tasks"]):
        subprocess.run(["git", *arguments], cwd=repository, check=True)
    done = stack.heldout("harbor", "tasks", repository.as_uri(), "--path", "some", "--spending-limit", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "some/silent  Its solution gets no reward" in done.stdout
    assert "1 of 2 tasks can be used" in done.stdout
    assert not outside.exists()

    write(tmp_path, trial("a", 0, job="base") | trial("a", 1, job="tuned"))
    run = json.loads(
        stack.heldout("harbor", "job", tmp_path / "tuned", "--baseline", tmp_path / "base", "--json").stdout
    )
    assert [run["phases"][phase]["pass_rate"] for phase in ("baseline", "evaluation")] == [0, 1]
    stack.heldout("harbor", "trajectories", run["id"], "--outcome", "passed", "-o", tmp_path / "out.zip")
    assert zipfile.ZipFile(tmp_path / "out.zip").namelist() == ["evaluation-2.json"]
