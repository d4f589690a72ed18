import io
import zipfile

import pytest
from django.core.files.storage import default_storage
from django.core.files.uploadedfile import SimpleUploadedFile

from runs.actions.storage import store
from runs.models import Output, Run
from teams.actions.secrets import set_secret
from tests.plans.forms import api_body_of, fields_of, submit, text_of
from tests.support.runs import finish, make_worker, queued_run, start

PAGE = "/new/"
LEAST = {"command": "python train.py", "spending_limit": "5"}


def archive():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zipped:
        zipped.writestr(zipfile.ZipInfo("train.py"), "print(1)")
    return SimpleUploadedFile("code.zip", content.getvalue())


def inputs(*rows):
    fields = {f"inputs-{index}-{name}": value for index, row in enumerate(rows) for name, value in row.items()}
    return fields | {"inputs-TOTAL_FORMS": len(rows)}


def run_with_output(member):
    run = start(queued_run(member, name="earlier"))
    Output.objects.create(run=run, **store("outputs", "checkpoints/1.pt", io.BytesIO(b"weights")).model_dump())
    return finish(run)


def test_the_form_says_what_heldout_leaves_to_the_program(web, member):
    text = text_of(web(member).get(PAGE))
    assert "An algorithm label (RLHF, PPO, GRPO) only describes the run." in text
    assert "Your program saves and reloads its own state. Resuming a run hands it the earlier run's outputs" in text


def test_every_field_reaches_the_run_and_survives_a_clone(web, member):
    make_worker(folders=["datasets"])
    earlier, client = run_with_output(member), web(member)
    set_secret(member, "HF_TOKEN", "a-long-secret")
    typed = {
        "command": "python train.py \\\r\n  --prompt 'two words'",
        "setup_command": "pip install . && echo done",
        "code": "git",
        "git_url": "https://example.org/lab/rl.git",
        "git_ref": "main",
        "runtime": "docker",
        "image": "python:3.12",
        "gpus": "2",
        "memory_mb": "16,384",
        "disk_mb": "2048",
        "grace_seconds": "2m",
        "env": '# From .env\r\nexport LR=1e-5\r\nNOTE="a\\nb"',
        "secrets": ["HF_TOKEN"],
        "outputs": "checkpoints/**\r\n./lr=0.1,bs=8.pt",
        "config": "lr = 1e-5\r\nmodel: small\r\nwarm = True",
        "spending_limit": "$5",
        "time_limit": "8h",
        "environment": "textarena.wordle",
        "model_label": "my-model",
        "algorithm_label": "PPO",
        "task_target": "1,000",
        "final_step": "0",
        "tags": 'night, "lr=1,bs=8"',
    }
    rows = inputs(
        {"name": "data", "source": "folder:datasets"},
        {},
        {"name": "start", "source": f"run:{earlier.id}", "path": "checkpoints/**"},
        {"file": SimpleUploadedFile("my tasks.jsonl", b"{}")},
    )
    response = submit(client, PAGE, **typed, **rows)
    run = Run.objects.exclude(pk=earlier.pk).get()
    spec = run.specification
    assert response.url == f"/runs/{run.id}/"
    assert spec.command == ["python", "train.py", "--prompt", "two words"]
    assert spec.setup_command == ["sh", "-c", "pip install . && echo done"]
    assert (spec.code.git_url, spec.code.git_ref, spec.image) == (typed["git_url"], "main", "python:3.12")
    assert (spec.runtime, spec.gpus, spec.memory_mb, spec.disk_mb, spec.grace_seconds) == (
        "docker",
        2,
        16384,
        2048,
        120,
    )
    assert (spec.env, spec.secrets) == ({"LR": "1e-5", "NOTE": "a\nb"}, ["HF_TOKEN"])
    assert spec.outputs == ["checkpoints/**", "lr=0.1,bs=8.pt"]
    assert [(each.name, each.folder, [file.path for file in each.files]) for each in spec.inputs] == [
        ("data", "datasets", []),
        ("start", None, ["checkpoints/1.pt"]),
        ("my_tasks", None, ["my tasks.jsonl"]),
    ]
    assert run.config == {"lr": 1e-5, "model": "small", "warm": True}
    assert (run.spending_limit, run.time_limit, run.task_target, run.final_step) == (5, 28800, 1000, 0)
    assert (run.environment_label, run.model_label, run.algorithm_label) == ("Wordle", "my-model", "PPO")
    assert run.tags == ["night", "lr=1,bs=8"]

    submit(client, f"{PAGE}?clone={run.id}")
    assert Run.objects.exclude(pk__in=[earlier.pk, run.pk]).get().request == run.request


def test_a_mistake_loses_neither_the_fields_nor_the_files(web, member):
    client = web(member)
    files = {"code": "upload", "archive": archive(), **inputs({"name": "d", "file": SimpleUploadedFile("d.txt", b"x")})}
    refused = submit(client, PAGE, **LEAST | {"spending_limit": "1,5"}, **files)
    assert refused.status_code == 400
    assert "“1,5” is ambiguous" in text_of(refused)
    assert not Run.objects.exists()

    client.post(PAGE, fields_of(refused) | {"spending_limit": "1.5"})
    spec = Run.objects.get().specification
    assert spec.command == ["python", "train.py"]
    assert default_storage.open(spec.code.archive.key).read() == archive().read()
    assert default_storage.open(spec.inputs[0].files[0].key).read() == b"x"


def test_a_double_click_with_an_archive_launches_once(web, member):
    client = web(member)
    fields = fields_of(client.get(PAGE)) | LEAST | {"code": "upload"}
    first, second = (client.post(PAGE, fields | {"archive": archive()}) for _ in range(2))
    assert first.url == second.url == f"/runs/{Run.objects.get().id}/"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"command": " "}, "Enter the command to run."),
        ({"command": "echo 'open"}, "a quote that is never closed"),
        ({"code": "upload"}, "Choose a zip or tar archive."),
        ({"code": "upload", "archive": SimpleUploadedFile("train.py", b"print(1)")}, "train.py is not a zip or tar"),
        ({"code": "git"}, "Enter the repository's URL."),
        ({"code": "git", "git_url": "https://me:key@example.org/r.git"}, "must not hold a user or password"),
        ({"runtime": "docker"}, "The docker runtime needs an image"),
        ({"env": "A=1\nB"}, "Line 2 is not of the form NAME=value."),
        ({"env": "A=1\nA=2"}, "Line 2 sets A a second time."),
        ({"env": "A=1 # why"}, "Line 1 is ambiguous"),
        ({"env": "HELDOUT_EVENTS=x"}, "is set by Heldout"),
        ({"config": "lr = 0,5"}, "“0,5” could be a number or text"),
        ({"config": "{'lr': 1}"}, "cannot be read as JSON"),
        ({"config": '{"a":' + "[" * 150 + "]" * 150 + "}"}, "nested"),
        ({"outputs": "../secrets"}, "inside the run's folder"),
        ({"secrets": ["GONE"]}, "The team has no secret named GONE."),
        ({"environment": "officeqa"}, "OfficeQA is for evaluation only"),
        (inputs({"name": "data"}), "Choose a file, or another source."),
        (inputs({"source": "folder:data"}), "Name this input."),
        (inputs({"name": "a", "source": "run:nonsense"}), "Select a valid choice."),
        (inputs(*[{"name": "a", "source": "folder:data"}] * 2), "Two inputs have the same name."),
    ],
)
def test_a_mistake_is_named(web, member, changes, cause):
    response = submit(web(member), PAGE, **LEAST | {"name": "kept"} | changes)
    assert response.status_code == 400
    assert cause in text_of(response)
    assert fields_of(response)["name"] == "kept"
    assert not Run.objects.exists()


def test_the_preview_shows_a_call_that_works_and_stores_nothing(web, api, member):
    make_worker()
    client = web(member)
    fields = fields_of(client.get(PAGE)) | {"command": 'echo "it\'s $HOME"', "spending_limit": "3.60"}
    response = client.post(f"{PAGE}preview/", fields | {"code": "upload", "archive": archive()})
    assert "The spending limit lasts 1h" in text_of(response)
    assert not Run.objects.exists() and not member.team.uploads.exists()
    assert api(member).post("/api/v1/runs/", api_body_of(response)).status_code == 201


def test_an_evaluation_only_environment_opens_in_the_mode_that_launches(web, member):
    submit(web(member), f"{PAGE}?environment=officeqa", **LEAST)
    assert Run.objects.get().request["mode"] == "evaluate"


def test_an_external_run_is_created_and_cloned(web, member):
    client = web(member)
    submit(client, f"{PAGE}?kind=external", name="On Slurm", idle_timeout="2h")
    run = Run.objects.get()
    assert (run.kind, run.status, run.idle_timeout, run.cost) == ("external", "running", 7200, None)
    submit(client, f"{PAGE}?clone={run.id}")
    assert Run.objects.exclude(pk=run.pk).get().request == run.request


def test_another_team_gets_no_plain_process_and_none_of_this_teams_things(web, member, viewer, outsider):
    run, client = run_with_output(member), web(outsider)
    page = client.get(PAGE)
    assert fields_of(page)["runtime"] == "bubblewrap"
    assert str(run.id) not in page.text
    assert submit(client, PAGE, **LEAST, runtime="process").status_code == 400
    assert submit(client, PAGE, **LEAST, **inputs({"name": "a", "source": f"run:{run.id}"})).status_code == 400
    for query in (f"clone={run.id}", "clone=x", "draft=x", "environment=x"):
        assert client.get(f"{PAGE}?{query}").status_code == 404
    assert web(viewer).get(PAGE).status_code == 403
