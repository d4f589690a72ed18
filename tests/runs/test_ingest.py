"""Events go in as the lines a supervisor reads, and come out through the API."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runs.actions.ingest import ingest
from runs.protocol.events import EventError
from runs.protocol.parsing import parse_event
from teams.refusals import Conflict
from tests.support.runs import completion, external_run, finish


@pytest.fixture
def run(owner):
    return external_run(owner)


@pytest.fixture
def read(api, owner, run):
    client = api(owner)
    return lambda route="": client.get(f"/api/v1/runs/{run.id}/{route}").json()


def send(run, *events):
    return ingest(run.id, [event if isinstance(event, bytes) else json.dumps(event).encode() for event in events])


def started(phase, task_id, **fields):
    return {"kind": "task_started", "phase": phase, "task_id": task_id, **fields}


def test_errors_and_unfinished_attempts_stay_out_of_the_rates(run, read):
    send(
        run,
        completion("baseline", "a", reward=1),
        completion("baseline", "b", "failed", reward=0),
        completion("baseline", "c", "error", reward=0),
        completion("baseline", "d", "scored", reward=0.2),
        started("baseline", "e"),
    )
    phases = read()["phases"]
    counts = {"attempts": 4, "passed": 1, "failed": 1, "scored": 1, "errors": 1, "in_progress": 1}
    assert phases["baseline"] == counts | {"pass_rate": 0.5, "mean_reward": pytest.approx(0.4)}
    assert phases["training"] == dict.fromkeys(counts, 0) | {"pass_rate": None, "mean_reward": None}


@pytest.mark.parametrize("seed", range(3))
def test_counts_do_not_depend_on_order_batching_or_repeats(run, read, seed):
    shuffler = random.Random(seed)
    events = [started("training", task, step=task % 3) for task in range(30)]
    events += [completion("training", task, "passed" if task % 4 else "failed", step=task % 3) for task in range(24)]
    events += shuffler.sample(events, 15)
    shuffler.shuffle(events)
    while events:
        size = shuffler.randint(1, 12)
        send(run, *events[:size])
        del events[:size]
    shown = read()
    assert shown["events"] == {"accepted": 54, "duplicates": 15, "rejected": 0}
    assert [shown["phases"]["training"][name] for name in ("passed", "failed", "in_progress")] == [18, 6, 6]
    assert [(step["attempts"], step["in_progress"]) for step in read("steps/")["results"]] == [(8, 2)] * 3


def test_a_repeat_that_disagrees_is_rejected_and_changes_nothing(run, read):
    send(run, completion("baseline", 7))
    report = send(run, completion("baseline", "7", "failed"), completion("baseline", "7", "failed", attempt=2))
    assert (report.accepted, [each["index"] for each in report.rejected]) == (1, [0])
    assert [row["outcome"] for row in read("attempts/")["results"]] == ["passed", "failed"]
    assert "distinct `attempt` numbers" in read("rejections/")["results"][0]["error"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{not json", "Not JSON"),
        (b"[1]", "JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        ({"kind": "other"}, "kind"),
        ({"kind": "task_started", "task_id": "a"}, "phase: is required"),
        (completion("baseline", "é" * 129), "task_id: must be 1 to 256 bytes"),
        (completion("baseline", "a", "won"), "outcome"),
        (completion("baseline", "a", attempt=0), "attempt"),
        (completion("baseline", "a", step=2**63), "step"),
        (completion("baseline", "a", reward="high"), "reward: must be a number"),
        ({"kind": "metric", "values": {"loss": True}}, "values.loss"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_event_costs_only_itself(run, read, line, cause):
    report = send(run, completion("baseline", "before"), line, completion("baseline", "after"))
    assert (report.accepted, [each["index"] for each in report.rejected]) == (2, [1])
    assert cause in read("rejections/")["results"][0]["error"]


def test_what_postgres_refuses_is_kept_in_a_form_it_takes(run, read):
    send(run, completion("baseline", "a\0b", reward=float("nan"), output={"\ud800": [float("inf"), "x\0"]}))
    attempt = read("attempts/1/")
    assert (attempt["task_id"], attempt["outcome"], attempt["reward"]) == ("a\ufffdb", "passed", None)
    assert attempt["trace"] == {"output": {"\ufffd": ["Infinity", "x\ufffd"]}}
    assert "not a finite number" in attempt["note"]
    assert [flag["code"] for flag in read()["flags"]] == ["not_finite"]


def test_an_oversized_event_keeps_its_result_and_says_that_it_lost_its_trace(run, read):
    send(run, completion("baseline", "a", reward=1, output="x" * 2**20))
    attempt = read("attempts/1/")
    assert (attempt["reward"], attempt["trace"]) == (1, None)
    assert "trace was dropped" in attempt["note"]


def test_a_start_and_a_completion_share_one_trace(run, read):
    send(run, completion("baseline", "a", output="4"))
    send(run, started("baseline", "a", input="2 + 2"))
    assert read("attempts/1/")["trace"] == {"input": "2 + 2", "output": "4"}
    assert read()["phases"]["baseline"]["in_progress"] == 0


def test_metrics_that_are_not_finite_come_back_as_strings(run, read):
    values = [1.5, float("nan"), float("-inf")]
    send(run, *({"kind": "metric", "step": step, "values": {"loss": value}} for step, value in enumerate(values)))
    (series,) = read("metrics/")["results"]
    assert [point["value"] for point in series["points"]] == [1.5, "NaN", "-Infinity"]


def test_a_long_series_is_thinned_without_losing_a_spike_and_is_whole_on_request(run, read):
    send(run, *({"kind": "metric", "step": n, "values": {"loss": 99 if n == 1234 else n % 2}} for n in range(3000)))
    (series,) = read("metrics/?name=loss")["results"]
    assert len(series["points"]) <= 1000
    assert (1235, 1234, 99) in [(each["seq"], each["step"], each["value"]) for each in series["points"]]
    page = read(f"metrics/{series['id']}/points/?limit=1000")
    assert [point["step"] for point in page["results"]] == list(range(1000))


def test_nothing_is_added_to_sealed_evidence(run):
    finish(run)
    with pytest.raises(Conflict):
        send(run, completion("baseline", "late"))


_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
_fields = st.sampled_from(["kind", "phase", "task_id", "attempt", "step", "reward", "values", "grading", "output"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(_fields, _json, max_size=2))
def test_any_event_is_either_storable_or_refused_with_a_cause(changes):
    try:
        event = parse_event(json.dumps(completion("baseline", "a") | changes).encode())
    except EventError as error:
        assert str(error).split(":")[0].split(".")[0] in changes
    else:
        assert "\\u0000" not in json.dumps([event.task_id, event.trace()], allow_nan=False)


def test_steps_without_reward_contrast_give_a_warning(run, read):
    send(run, *({"kind": "metric", "step": step, "values": {"no_contrast_share": 1}} for step in range(10)))
    health = read("health/")
    assert health["readings"] == {"no_contrast_share": 1}
    assert [warning["code"] for warning in health["warnings"]] == ["nothing_to_learn"]


def test_one_id_in_two_environments_names_two_tasks(run, read):
    maths, words = (completion("validation", 7, environment=name, step=1) for name in ("maths", "words"))
    other_use = completion("validation", 7, environment={"CUDA": "12"}, step=1)
    report = send(run, maths, words | {"outcome": "failed"}, maths, other_use)

    assert (report.accepted, report.duplicates, report.rejected) == (3, 1, [])
    assert [each["environment"] for each in read("attempts/")["results"]] == ["maths", "words", None]
