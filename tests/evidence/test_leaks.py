"""Held-out tasks that were trained on under other ids, or by the runs that the weights came from."""

import io

import pytest

from recipes.actions.launch import resume
from runs.actions.evidence.pruning import prune
from runs.actions.ingest import ingest
from runs.actions.outputs import Origin, add_late_output, store_output
from runs.actions.storage import store_upload
from tests.evidence.builders import comparison, exported, paired, reported_run
from tests.support.runs import completion, finish, make_worker, queued_run, start

WEIGHTS = {"model/model.safetensors": b"weights"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


WAYS = {
    "task": lambda text: {"grading": {"task": text}},
    "input": lambda text: {"input": text},
    "input with examples": lambda text: {"input": [user("What is 1 + 1?"), assistant("2"), user(text)]},
    "input as a row": lambda text: {"input": {"id": text[::-1], "question": text}},
    "messages": lambda text: {"messages": [{"role": "system", "content": "Be brief."}, user(text), assistant("7")]},
    "content parts": lambda text: {"messages": [user([{"type": "text", "text": text}]), assistant("7"), user("No.")]},
}


@pytest.fixture
def client(api, owner):
    return api(owner)


def held_out(way=WAYS["input"], text="What is {} doubled?"):
    return [event | way(text.format(event["task_id"].removeprefix("test-"))) for event in paired(fixed=20)]


def training(way=WAYS["input"], numbers=(7, 100, 101), text="What is {} doubled?"):
    return [completion("training", f"train-{number}", **way(text.format(number))) for number in numbers]


def leak_of(client, run):
    found = comparison(client, run)
    assert (found["verdict"], found["reason"]) in (("improved", None), ("unavailable", "held_out_leak"))
    return found["reason"] and found["detail"]


@pytest.mark.parametrize("way", WAYS)
def test_the_same_text_under_another_id_is_a_leak_however_either_side_reports_it(client, owner, way):
    for one, other in ((way, way), (way, "task"), ("input", way)):
        run = reported_run(owner, held_out(WAYS[one]) + training(WAYS[other], text=" what IS {}\n doubled ? "))
        assert "1 held-out task (such as test-7)" in leak_of(client, run)
    assert not leak_of(client, reported_run(owner, held_out(WAYS[way]) + training(WAYS[way], numbers=(100, 101))))


def test_a_question_inside_the_training_template_is_a_leak(client, owner):
    wrapped = training(text="Solve this:\nWhat is {} doubled? Box the answer.")
    assert "test-7" in leak_of(client, reported_run(owner, held_out() + wrapped))


def test_an_opening_that_tasks_share_is_no_leak(client, owner):
    assert not leak_of(client, reported_run(owner, held_out(text="Guess my word.") + training(text="Guess my word.")))

    def game(secret):
        return {"input": f"Guess my word of {int(secret) % 4 + 4} letters.", "grading": {"task": f"Secret {secret}"}}

    assert not leak_of(client, reported_run(owner, held_out(game, "{}") + training(game, range(100, 110), "{}")))


def test_the_leak_stands_in_the_bundle_and_after_the_traces_are_pruned(client, owner, verify):
    run = reported_run(owner, held_out() + training())
    prune(run, "traces")
    assert client.post(f"/api/v1/runs/{run.id}/evidence/check/").json()["reason"] == "held_out_leak"
    assert verify(exported(client, run)).findings["comparison"]["reason"] == "held_out_leak"


def carried_out(run, events, outputs=None, status="succeeded"):
    ingest(start(run).id, events)
    for path, content in (outputs or {}).items():
        store_output(run.id, path, io.BytesIO(content))
    return finish(run, status)


def test_the_text_that_a_resumed_run_trained_on_counts(client, owner):
    make_worker()
    first = carried_out(queued_run(owner), training(), status="stopped")
    assert str(first.id) in leak_of(client, carried_out(resume(owner, first, {}), held_out()))


def test_weights_that_were_stored_after_their_run_had_ended_are_known_too(client, owner):
    make_worker()
    first = carried_out(queued_run(owner), training())
    add_late_output(first.id, "model.safetensors", io.BytesIO(b"late"), Origin(4))
    again = store_upload(owner, "renamed", io.BytesIO(b"late"))
    later = queued_run(owner, inputs=[{"name": "start", "upload": str(again.id)}])
    assert str(first.id) in leak_of(client, carried_out(later, held_out()))


def test_weights_carry_their_training_through_other_runs_and_other_files_do_not(client, owner):
    make_worker()
    first = reported_run(owner, training(), outputs=WEIGHTS | {"training_args.bin": b"arguments"})
    prune(first, "traces")

    def given(run, path):
        return queued_run(owner, inputs=[{"name": "start", "run": str(run.id), "path": path}])

    merged = carried_out(given(first, "model/*"), [], {"merged/model.safetensors": b"merged"})
    assert str(first.id) in leak_of(client, carried_out(given(merged, "merged/*"), held_out()))
    assert not leak_of(client, carried_out(given(first, "training_args.bin"), held_out()))
