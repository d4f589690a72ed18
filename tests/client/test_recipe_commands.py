"""`launch`, `evaluate` and `reproduce` against a real web server. A script stands in for the minutes of training."""

import json

import pytest

from environments.episodes import Reply
from runs.models import Run
from teams.actions.credentials import create_token
from tests.evidence.builders import ScriptedJob, make_available, trained
from tests.support.runs import QUICKSTART

LIMIT = ["--spending-limit", "10"]


@pytest.fixture
def shell(offline, live_server, transactional_db, member):
    make_available(member)
    offline.env |= {"HELDOUT_URL": live_server.url, "HELDOUT_TOKEN": create_token(member, "tests")[1]}
    return offline


def followed(shell, *args, after=trained, status=0):
    process = shell.start(*args, *LIMIT)
    run_id = shell.run_id_of(process)
    ScriptedJob(Run.objects.get(pk=run_id), after).deliver()
    return run_id, shell.end(process, status).stdout


def test_launch_passes_on_settings_and_controls(shell):
    run = shell.json("launch", QUICKSTART, *LIMIT, "--steps", "3", "--no-traces", "--seeds", "2", "--random-rewards")
    assert run["request"]["settings"] == {"steps": 3, "traces": False}
    assert Run.objects.filter(status="queued").count() == 3


def test_evaluate_scores_the_base_model_only(shell):
    _, printed = followed(shell, "evaluate", QUICKSTART, "--tasks", "20", "-f", "--json")
    assert [tally["attempts"] for tally in json.loads(printed)["phases"].values()] == [20, 0, 0]


def test_reproduce_names_the_tasks_that_differ(shell):
    run_id, printed = followed(shell, "launch", QUICKSTART, "--tasks", "40", "--steps", "2", "--fail-unless-improved")
    assert "improved (verified)" in printed
    shell.heldout("export", run_id, "-o", "bundle.zip")
    _, printed = followed(shell, "reproduce", "bundle.zip", "--fail-unless-same", "--json")
    assert json.loads(printed)["agreement"]["phases"]["evaluation"]["same_outcome"] == 40

    def one_worse(index, task):
        return Reply("77") if index == 3 else trained(index, task)

    _, printed = followed(shell, "reproduce", "bundle.zip", "--fail-unless-same", after=one_worse, status=5)
    rows = [" ".join(line.split()) for line in printed.splitlines()]
    assert "evaluation 40 39 39 0 0" in rows
    assert rows[-1] == "evaluation What is 3 + 3? score 1, answer 6 score 0, answer 77"
