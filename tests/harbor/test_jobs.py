"""Job folders in, and trajectories out. Harbor's own models judge the exports."""

import io
import json
import runpy
import zipfile

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from hypothesis import given, settings
from hypothesis import strategies as st

from environments.harbor.atif import trajectory_of
from environments.harbor.jobs import MODELS_OWN
from heldout.cli.harbor import _pack_jobs
from runs.protocol.manifest import ResultRow
from scripts import install_harbor
from teams.actions.secrets import set_secret
from tests.evidence.builders import comparison, managed_run, zipped
from tests.harbor.builders import TRAJECTORY, trial, write
from tests.pages.reading import text_of


@pytest.fixture(scope="module")
def accept():
    install_harbor.main()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(install_harbor.FOLDER)
        from harbor.models.trajectories import Trajectory

        yield Trajectory.model_validate_json


def send(client, files, query=""):
    return client.post(f"/api/v1/harbor/jobs/{query}", zipped(files, ""), content_type="application/zip")


def attempts(client, files):
    run = send(client, files).json()
    return run, client.get(f"/api/v1/runs/{run['id']}/attempts/").json()["results"]


def job(rewards, **options):
    return {
        path: content for n, reward in enumerate(rewards) for path, content in trial(f"t{n}", reward, **options).items()
    }


def test_a_missing_reward_is_an_error_and_never_a_zero(api, member):
    killed = {
        path: content[:40] if "result" in path else content for path, content in trial("a", 1, ending="z").items()
    }
    files = trial("a", 1) | trial("b", 0, "AgentTimeoutError") | trial("c", None, "RewardFileNotFoundError")
    files |= trial("d", 0, "ApiRateLimitError") | trial("e", None) | killed | {"job/result.json": b'{"stats": {}}'}
    run, rows = attempts(api(member), files)
    assert [(row["task_id"], row["attempt"], row["outcome"], row["reward"]) for row in rows] == [
        ("a@0123456789ab", 1, "passed", 1),
        ("a@0123456789ab", 2, "error", None),
        ("b@0123456789ab", 1, "failed", 0),
        *((f"{name}@0123456789ab", 1, "error", None) for name in "cde"),
    ]
    assert {row["harness"] for row in rows} == {"pi"}
    assert rows[0]["usage"] == {"turns": 2, "tool_calls": 1, "prompt_tokens": 900, "completion_tokens": 40}
    assert (run["status"], run["cost"], run["phases"]["baseline"]["pass_rate"]) == ("succeeded", None, 0.5)


def test_partial_rewards_are_scored_and_two_models_are_not_averaged(api, member):
    _, rows = attempts(api(member), trial("a", 1) | trial("a", 0.5, ending="b", model="large"))
    assert [(row["harness"], row["outcome"]) for row in rows] == [("pi (small)", "scored"), ("pi (large)", "scored")]


def test_two_jobs_give_a_self_reported_verdict_once(api, member):
    client, files = api(member), job([0] * 8, job="baseline/one") | job([1] * 8, job="evaluation/two", model="tuned")
    archive = zipped(files, "")
    first, again = (client.post("/api/v1/harbor/jobs/", archive, content_type="application/zip") for _ in range(2))
    assert (first.status_code, again.status_code, again.json()["id"]) == (201, 200, first.json()["id"])
    found = comparison(client, member.team.runs.get())
    assert (found["verdict"], found["trust"], found["transfer"]["harnesses"][0]["trained_on"]) == (
        "improved",
        "self_reported",
        None,
    )


def test_jobs_whose_limits_or_tasks_differ_are_not_compared(api, member):
    client = api(member)
    base = send(client, job([0, 0])).json()["id"]
    others = (job([1, 1]), job([1, 1], environment={"override_memory_mb": 512}), job([1, 1, 1]))
    found = [client.get(f"/api/v1/runs/{base}/compare/?with={send(client, files).json()['id']}") for files in others]
    assert [each.json()["comparison"]["reason"] for each in found] == [None, "different_settings", "different_tasks"]
    mixed = send(client, job([0], job="baseline") | job([1], job="evaluation", timeout_multiplier=4))
    assert (mixed.status_code, "different limits" in mixed.json()["detail"]) == (400, True)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"not an archive", "not a zip or tar"),
        (zipped({"notes.txt": b""}), "no finished trial"),
        (zipped({"t/result.json": b'{"task_name": "a", "trial_name": "a"}'}), "agent_info is wrong"),
        (zipped({"../result.json": b"{}"}, ""), "outside"),
    ],
    ids=["no archive", "no trial", "bad result", "bad path"],
)
def test_what_is_not_a_job_is_refused_and_leaves_no_run(api, member, body, cause):
    answer = api(member).post("/api/v1/harbor/jobs/", body, content_type="application/zip")
    assert (answer.status_code, cause in answer.json()["detail"], member.team.runs.count()) == (400, True, 0)


def test_an_imported_trial_has_a_transcript_and_exports_as_it_came(api, web, member, accept):
    set_secret(member, "KEY", "There is one.")
    upload = SimpleUploadedFile("job.zip", zipped(trial("a", 1)))
    run_url = web(member).post("/import/harbor/", {"job": upload, "phase": "evaluation"})["Location"]
    page = text_of(web(member).get(f"{run_url}attempts/1/"))
    assert "Turn 1 Calls bash command ls Tool bash a.txt Assistant Turn 2 Reasoning I saw it. [secret]" in page
    exported = accept(api(member).get(f"/api/v1{run_url}attempts/1/trajectory/").getvalue()).to_json_dict()
    assert exported["steps"][:2] == TRAJECTORY["steps"][:2]
    assert exported["agent"] == TRAJECTORY["agent"] | {"model_name": "small"}
    assert exported["final_metrics"]["total_prompt_tokens"] == 900


def test_a_runs_trajectories_are_one_zip_and_follow_the_filter(api, owner, accept):
    run = managed_run(owner, tasks=5, steps=1)
    answer = api(owner).get(f"/api/v1/runs/{run.id}/trajectories.zip?phase=baseline")
    with zipfile.ZipFile(io.BytesIO(answer.getvalue())) as archive:
        found = [accept(archive.read(name)) for name in archive.namelist()]
    assert [[step.source for step in each.steps] for each in found] == [["user", "agent"]] * 5
    assert api(owner).get(f"/api/v1/runs/{run.id}/trajectories.zip?harness=none").status_code == 409


ANYTHING = st.sampled_from([None, "", "a", "b", 1, [], ["a"], {"a": 1}, '{"x": NaN}', "[1]", "{"])
FUNCTION = st.fixed_dictionaries({"name": st.just("f") | ANYTHING}, optional={"arguments": ANYTHING})
CALLS = st.lists(st.fixed_dictionaries({"function": FUNCTION}, optional={"id": ANYTHING}), max_size=2)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "assistant", "tool", "tool", "judge", None])},
    optional={"tool_calls": CALLS | ANYTHING}
    | dict.fromkeys(["content", "tool_call_id", "reward", "reasoning"], ANYTHING),
)


@settings(derandomize=True, deadline=None)
@given(messages=st.lists(MESSAGE, max_size=6) | ANYTHING)
def test_harbor_accepts_the_trajectory_of_any_trace(accept, messages):
    row, agent = ResultRow(phase="baseline", task_id="a"), {"name": "pi", "version": "1", "model_name": None}
    assert accept(json.dumps(trajectory_of(row, {"messages": messages}, "s", agent), allow_nan=False)).steps


@pytest.mark.parametrize("exception", ["AgentTimeoutError", "ContextWindowExceededError", "AgentSafetyRefusalError"])
def test_an_agent_that_runs_out_has_failed_though_no_reward_was_given(api, member, exception):
    in_a_step = trial("c", None)
    result = json.loads(in_a_step["job/c__abc/result.json"])
    result["step_results"] = [{"step_name": "one", "exception_info": {"exception_type": exception}}]
    files = trial("a", 1) | trial("b", None, exception) | in_a_step
    files |= {"job/c__abc/result.json": json.dumps(result).encode()} | trial("d", None, "AgentSetupTimeoutError")
    run, rows = attempts(api(member), files | trial("e", None, exception, verifier={"disable": True}))
    assert [row["outcome"] for row in rows] == ["passed", "failed", "failed", "error", "error"]
    assert (run["phases"]["baseline"]["pass_rate"], rows[1]["message"]) == (1 / 3, exception)


def test_the_models_own_exceptions_are_those_of_harbors_policy(accept):
    policies = runpy.run_path(install_harbor.FOLDER / "harbor/models/trial/error_policy.py")["ERROR_POLICIES"]
    assert set(MODELS_OWN) == {name for name, policy in policies.items() if policy.reward_valid}


def test_subagents_and_continuations_are_in_the_transcript(api, web, member, accept, tmp_path):
    def trajectory(name, *steps, **fields):
        numbered = [{"step_id": n, "source": "agent"} | step for n, step in enumerate(steps, 1)]
        return {"agent": {"name": name, "version": "1"}, "steps": numbered, **fields}

    def calling(message, *references):
        return {
            "message": message,
            "observation": {"results": [{"content": "", "subagent_trajectory_ref": references}]},
        }

    nested = [trajectory("digger", {"message": "3"}, trajectory_id="d")]
    embedded = trajectory("scout", {"message": "2"}, trajectory_id="s", subagent_trajectories=nested)
    summary, other = "trajectory.summarization-1-summary.json", "subagents/a.json"
    paths = (summary, f"/logs/agent/{other}", "trajectory.json", "../../gone.json")
    parts = {
        "trajectory.json": trajectory(
            "pi",
            calling("1", {"trajectory_id": "s"}),
            calling("4", *({"trajectory_path": path} for path in paths)),
            subagent_trajectories=[embedded],
            continued_trajectory_ref="trajectory.cont-1.json",
        ),
        summary: trajectory("summariser", {"message": "4", "is_copied_context": True}, {"message": "5"}),
        other: trajectory("helper", TRAJECTORY["steps"][1] | {"step_id": 1, "message": "6"}),
        "trajectory.cont-1.json": trajectory("pi", {"message": "7"}),
    }
    files = {f"job/a__abc/agent/{name}": json.dumps(part).encode() for name, part in parts.items()}
    assert all(map(accept, files.values()))
    _pack_jobs({"": write(tmp_path, trial("a", 1) | files) / "job"}, archive := tmp_path / "job.zip")
    run = api(member).post("/api/v1/harbor/jobs/", archive.read_bytes(), content_type="application/zip").json()
    attempt = api(member).get(f"/api/v1/runs/{run['id']}/attempts/1/").json()
    replies = [each for each in attempt["trace"]["messages"] if each["role"] == "assistant"]
    assert [each["content"] for each in replies] == list("1234567")
    assert [each.get("subagent") for each in replies] == [None, "scout", "digger", None, "summariser", "helper", None]
    assert (attempt["usage"]["turns"], attempt["usage"]["tool_calls"]) == (7, 1)
    page = text_of(web(member).get(f"/runs/{run['id']}/attempts/1/"))
    assert "Assistant Subagent scout Turn 2 2" in page and "gone.json is absent or not ATIF" in page
    exported = accept(api(member).get(f"/api/v1/runs/{run['id']}/attempts/1/trajectory/").getvalue())
    assert exported.steps[1].extra == {"subagent": "scout"}
