import hashlib
import io
import json
from pathlib import Path

import pytest

from environments.actions import save_task_set
from environments.task_sets.options import Options
from heldout.cli.tasks import OPTIONS, report_lines
from runs.models import Run
from teams.actions.credentials import create_token
from tests.support.commands import HELDOUT, run_command, shell_environment
from tests.support.runs import queued_run
from tests.support.untidy import untidy_csv
from tests.tasks.files import as_csv, sums, uploaded

SETS = "/api/v1/task-sets/"
PAIRS = sums(range(30))
REWARD = b"def helper(text): ...\ndef reward(completions, **kwargs):\n    return [1.0]\nraise SystemExit\n"


def grader_from(client, source):
    return client.post("/api/v1/graders/?name=mine.py", source, content_type="application/octet-stream")


def test_importing_the_same_tasks_again_renews_the_suggested_grader(api, member, temporary_storage):
    client = api(member)
    body = {"files": uploaded(client, as_csv(PAIRS), "quiz.csv")}
    made = client.post(SETS, body).json()
    kept = member.team.task_sets.get()
    member.team.task_sets.update(report=kept.report | {"grader": {"parts": [{"kind": "exact"}]}})
    assert client.post(SETS, body).json() == made
    assert member.team.task_sets.get().report == kept.report


def test_a_set_is_previewed_imported_once_browsed_and_deleted(
    api, member, temporary_storage, django_capture_on_commit_callbacks
):
    client = api(member)
    body = {"files": uploaded(client, untidy_csv(PAIRS), "quiz.csv")}
    preview = client.post(f"{SETS}preview/", body).json()
    assert (preview["mapping"]["prompt"], preview["duplicates"]["count"]) == (["question"], 1)
    assert client.get(SETS).json()["results"] == []
    first, again = client.post(SETS, body), client.post(SETS, body)
    made = first.json()
    assert (first.status_code, again.status_code, again.json()) == (201, 200, made)
    assert (made["name"], made["tasks"], made["sha256"]) == ("quiz", 30, preview["sha256"])
    url = f"{SETS}{made['id']}/"
    assert hashlib.sha256(client.get(f"{url}file/").getvalue()).hexdigest() == made["sha256"]

    tasks, following = [], f"{url}tasks/?limit=7"
    while following:
        page = client.get(following).json()
        tasks, following = tasks + page["results"], page["next"]
    assert [(task["prompt"], task["answer"]) for task in tasks] == PAIRS
    assert len(client.get(f"{url}tasks/?split=held_out").json()["results"]) == made["splits"]["held_out"]
    assert [task["answer"] for task in client.get(f"{url}tasks/?q=IS 17").json()["results"]] == ["34"]
    assert client.get(f"{url}tasks/?cursor=5").status_code == 400

    with django_capture_on_commit_callbacks(execute=True):
        assert client.delete(url).status_code == 204
    assert not list(temporary_storage.glob("teams/*/environments/*"))
    actions = [row["action"] for row in client.get("/api/v1/audit-log/").json()["results"]]
    assert {"task_set.create", "task_set.delete"} <= set(actions)


def test_a_bad_row_beyond_the_preview_stops_the_import(api, member, monkeypatch):
    monkeypatch.setattr("environments.actions.PREVIEW_ROWS", 20)
    client = api(member)
    body = {"files": uploaded(client, as_csv([*PAIRS, ("Last?", "")]))}
    preview = client.post(f"{SETS}preview/", body).json()
    assert (preview["complete"], preview["rows"], preview["error"], preview["sha256"]) == (False, 20, None, None)
    problem = client.post(SETS, body).json()
    assert (problem["field"], problem["detail"][:20]) == ("options.skip_bad_rows", "Row 32 has no answer")
    assert client.post(SETS, body | {"options": {"skip_bad_rows": True}}).json()["report"]["bad_rows"]["count"] == 1


def test_another_teams_upload_cannot_be_read(api, member, outsider):
    problem = api(outsider).post(f"{SETS}preview/", {"files": uploaded(api(member), as_csv(PAIRS))}).json()
    assert problem["field"] == "files.0.upload"


def test_what_a_recipe_or_a_run_uses_is_kept(api, member):
    client = api(member)
    used, ran = (client.post(SETS, {"files": uploaded(client, as_csv(pairs))}).json() for pairs in (PAIRS, PAIRS[1:]))
    file = grader_from(client, REWARD).json()
    assert file["functions"] == ["reward"]
    grader = {"parts": [{"kind": "python", "sha256": file["sha256"], "function": "reward"}]}
    recipe = client.post("/api/v1/recipes/", {"id": "own", "environment": {"task_set": used["id"]}, "grader": grader})
    assert recipe.status_code == 201, recipe.content
    run, stored = queued_run(member), member.team.task_sets.get(id=ran["id"]).as_stored_file().model_dump()
    Run.objects.filter(id=run.id).update(spec=run.spec | {"inputs": [{"name": "tasks", "files": [stored]}]})
    for url in (f"{SETS}{used['id']}/", f"{SETS}{ran['id']}/", f"/api/v1/graders/{file['id']}/"):
        assert client.delete(url).status_code == 409
        assert client.get(f"{url}file/").getvalue()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"x = 1\ndef reward(completions:\n", "line 2"),
        (b"def reward(text): ...", "no function that takes completions"),
        (REWARD.decode().encode("utf-16"), "not Python in UTF-8"),
    ],
)
def test_a_file_that_is_no_grader_is_refused(api, member, source, words):
    assert words in grader_from(api(member), source).json()["detail"]


def test_check_needs_no_server(tmp_path):
    (tmp_path / "quiz.xlsx").write_bytes(untidy_csv([*PAIRS, ("Bond?\x1b[2J", "007"), ("Last?", "")]))

    def check(*options):
        return run_command(
            HELDOUT, "tasks", "check", "quiz.xlsx", *options, env=shell_environment(tmp_path / "no"), cwd=tmp_path
        )

    refused = check()
    assert (refused.returncode, "31 from 33 rows" in refused.stdout) == (2, True)
    assert "Row 40 has no answer in the column answer" in refused.stderr
    assert "--skip-bad-rows" in refused.stderr
    done = check("--skip-bad-rows", "--json", "--out", "tasks.jsonl")
    assert (done.returncode, json.loads(done.stdout)["tasks"]) == (0, 31)
    assert json.loads((tmp_path / "tasks.jsonl").read_text().splitlines()[-1])["answer"] == "007"
    assert not (tmp_path / "no").exists()


def test_the_commands_upload_and_list(live_server, transactional_db, member, tmp_path):
    env = shell_environment(tmp_path, HELDOUT_URL=live_server.url, HELDOUT_TOKEN=create_token(member, "cli")[1])
    (tmp_path / "train.csv").write_text(as_csv(PAIRS[:20]))
    (tmp_path / "test.csv").write_text(as_csv(PAIRS[19:]))
    (tmp_path / "mine.py").write_bytes(REWARD)

    def tasks(*words):
        return run_command(HELDOUT, "tasks", *words, env=env, cwd=tmp_path)

    made = tasks("upload", "train.csv", "test.csv", "--name", "sums")
    assert "Overlap with held-out tasks, left out: 1" in made.stderr
    assert tasks("ls").stdout.splitlines()[1].split() == [made.stdout.strip(), "30", "11", "sums"]
    assert tasks("grader", "mine.py").stdout.strip() == hashlib.sha256(REWARD).hexdigest()


def test_a_set_that_the_released_version_stored_opens_unchanged(api, web, member):
    stored = json.loads(Path(__file__).with_name("released_set.json").read_text())
    content, report = stored["tasks"].encode(), stored["report"]
    made = save_task_set(member, "old", "tasks.jsonl", io.BytesIO(content), splits=report["splits"], report=report)
    url = f"{SETS}{made.id}/"
    assert (api(member).get(url).json()["report"], api(member).get(f"{url}file/").getvalue()) == (report, content)
    assert {task["answer"] for task in api(member).get(f"{url}tasks/").json()["results"]} == {'["UK", "Britain"]'}
    assert "Town 3?" in web(member).get(f"/tasks/{made.id}/").text
    assert "Prompt    question" in report_lines(report)


def test_the_command_has_every_option_and_the_api_names_the_one_to_give(api, member):
    assert set(OPTIONS) == set(Options.model_fields)
    body = {"files": uploaded(api(member), "question,answer,image\nA?,1,a.png\n")}
    assert api(member).post(SETS, body).json()["field"] == "options.text_only"
    assert api(member).post(SETS, body | {"options": {"text_only": True}}).status_code == 201
