"""The client as a notebook uses it, against a real console."""

import math
import re
from types import SimpleNamespace

import pandas as pd
import pytest

from heldout.api import Client, types
from heldout.errors import HeldoutError
from recipes.compile import BASELINE_PATH
from runs.actions.workers import claim_run
from runs.models import Run, Worker
from teams.actions.credentials import create_token
from tests.eval_logs.test_import import LOGS
from tests.evidence.builders import ScriptedJob
from tests.support.commands import ROOT
from tests.support.runs import completion, finish, make_worker, mark_qualified, start

RESULTS = (
    "Run Tally Step Flag Preview Comparison TwoRuns ChangedTask ListedAttempt TracedAttempt Point RunSeries Findings "
    "Group TaskSet StoredTask Recipe Sweep SweepArm SweepRun"
)
ARGUMENTS = {"RecipeSettings": "RecipeSettings", "Controls": "Controls", "TaskOptions": "Options"}


@pytest.fixture
def client(stack):
    return Client(stack.url, stack.token, retry_seconds=0)


def test_the_types_name_only_what_the_api_has(client):
    schema = client.get("schema/")
    components = schema["components"]["schemas"]
    for ours, theirs in ({name: name for name in RESULTS.split()} | ARGUMENTS).items():
        assert getattr(types, ours).__annotations__.keys() <= components[theirs]["properties"].keys(), ours
    for ours, route in {"RunFilters": "runs/", "AttemptFilters": "runs/{run_id}/attempts/"}.items():
        parameters = {each["name"] for each in schema["paths"][f"/api/v1/{route}"]["get"]["parameters"]}
        assert getattr(types, ours).__annotations__.keys() <= parameters, ours


def test_rows_hold_every_point_and_attempt_and_no_invented_zero(client):
    first, second = (client.launch({"external": True})["id"] for _ in range(2))
    points = [{"kind": "metric", "step": step, "values": {"loss": 1 / step}} for step in range(1, 2101)]
    client.send_events(first, [*points, *(completion("training", n) for n in range(1001))])
    events = [{"kind": "metric", "phase": "validation", "values": {"loss": math.nan, "other": 1}}]
    events += [completion("training", "a", "error"), completion("training", "b", "failed", reward_parts={"tidy": 0.5})]
    client.send_events(second, events)

    *kept, last = client.metric_rows([first, second], "loss")
    assert [(row["step"], row["value"]) for row in kept] == [(step, 1 / step) for step in range(1, 2101)]
    assert (last["run"], last["step"], math.isnan(last["value"])) == (second, None, True)
    assert len(client.metric_rows(second)) == 2 and client.metric_rows(first, phase="validation") == []

    rows = client.attempt_rows([first, second])
    assert all(row.keys() == {*types.AttemptRow.__annotations__, "part.tidy"} for row in rows)
    assert [(row["passed"], row["reward"], row["part.tidy"]) for row in rows[-2:]] == [
        (None, None, None),
        (False, None, 0.5),
    ]
    assert pd.DataFrame(rows)["passed"].mean() == 1001 / 1002
    client.finish(first)
    assert client.annotate(first, tags=["kept"], archived=True)["archived_at"]
    assert first in [run["id"] for run in client.runs(tag="kept", archived=True)]


def test_an_empty_cell_is_not_an_answer(client):
    frame = pd.DataFrame([{"question": f"What is {n} + 0?", "answer": str(n) if n else None} for n in range(40)])
    made = client.add_task_set(frame.to_dict("records"), skip_bad_rows=True)
    assert sorted(int(task["answer"]) for task in client.tasks(made["id"])) == list(range(1, 40))
    with pytest.raises(HeldoutError, match="to_dict"):
        client.add_task_set(frame)


def test_the_command_imports_logs_with_the_client_alone(shell):
    base, trained = LOGS / "lm-eval/base", next(LOGS.glob("lm-eval/trained/samples_*"))
    assert "Name it with --score" in shell.heldout("import", trained, status=2).stderr
    assert "There is no file" in shell.heldout("import", "absent.eval", status=2).stderr
    arguments = ("import", trained, "--baseline", base, "--score", "flexible-extract")
    run = shell.json(*arguments)
    assert (run["model_label"], run["comparison"]["fixed"]) == ("base, trained", 2)
    assert shell.json(*arguments)["id"] == run["id"]


def test_the_documented_example(live_server, transactional_db, member, monkeypatch, tmp_path):
    """Its jobs are scripts, which do their work whenever the client waits."""

    def work(seconds):
        run = claim_run(Worker.objects.get())
        assert run, "The client waits for nothing."
        Run.objects.filter(pk=run.id).update(status="queued", worker=None)
        run.refresh_from_db()
        if run.managed.job.qualification:
            finish(start(run), "stopped", "user")
            mark_qualified(member, "sums")
        else:
            job = ScriptedJob(run)
            job.outputs[BASELINE_PATH] = b"{}"
            job.deliver()

    make_worker()
    for module in ("runs", "recipes"):
        monkeypatch.setattr(f"heldout.api.{module}.time", SimpleNamespace(sleep=work))
    monkeypatch.setenv("HELDOUT_URL", live_server.url)
    monkeypatch.setenv("HELDOUT_TOKEN", create_token(member, "notebook")[1])
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1], made := {})

    client, winner, sweep = made["client"], made["winner"], made["sweep"]
    assert made["curves"].shape == (20, 2)
    rates = made["attempts"].groupby("phase")["passed"].mean()
    assert (rates["baseline"], rates["evaluation"]) == (0.2, 0.8)
    assert len(client.changed_tasks(winner, "fixed")) == client.comparison(winner)["fixed"] == 70
    assert client.compare(winner, winner)["comparison"]["difference"] == 0
    assert sum(step["attempts"] for step in client.steps(sweep["chosen"]) if step["phase"] == "training") == 160
    assert "manifest.json" in [each["path"] for each in client.outputs(winner)]
    assert client.sweeps() == [client.stop_sweep(sweep["id"])]
    assert client.task_sets() == [client.task_set(made["task_set"]["id"])]
    exported = client.export_recipe("sums", tmp_path / "sums.toml")["path"]
    assert client.save_recipe(exported) == client.recipe("sums") in client.recipes()
    run = client.launch_recipe("sums", settings={"steps": 2}, spending_limit=1)
    assert client.resume(client.stop(run["id"])["id"], spending_limit=2)["resumes"] == run["id"]
