"""An external run, as a program with nothing but HTTP sees it."""

import hashlib
import json
from datetime import timedelta

import pytest
from django.db.models import F
from hypothesis import given, settings
from hypothesis import strategies as st

from runs.actions import external
from runs.actions.external import mark_idle_lost
from runs.models import Run
from runs.protocol.parsing import array_elements
from teams.actions.secrets import set_secret
from tests.support.runs import completion, make_worker, queued_run

SECRET = 'hunter2-"quoted"-é'


class External:
    def __init__(self, client, **body):
        self.client = client
        self.id = client.post("/api/v1/runs/", {"external": True, **body}).json()["id"]
        self.url = f"/api/v1/runs/{self.id}/"

    def get(self, route=""):
        return self.client.get(self.url + route).json()

    def post(self, route, body=None):
        return self.client.post(self.url + route, body)

    def raw(self, route, data, content_type="application/json", method="POST", **extra):
        return self.client.generic(method, self.url + route, data, content_type, **extra)

    def finish(self, status, **fields):
        return self.post("finish/", {"status": status, **fields}).json()

    def log(self):
        return b"".join(self.client.get(self.url + "logs/").streaming_content)

    def wait_idle(self, seconds):
        earlier = {name: F(name) - timedelta(seconds=seconds) for name in ("last_heard_at", "lease_expires_at")}
        Run.objects.filter(pk=self.id).update(**earlier)
        mark_idle_lost()
        return self.get()["status"]


@pytest.fixture
def run(api, member):
    return External(api(member), idle_timeout=600)


def encoded(task_id, **fields):
    return json.dumps(completion("baseline", task_id, **fields)).encode()


def test_events_then_finish_give_a_self_reported_comparison(run):
    events = [completion("baseline", n, "failed") for n in range(10)] + [completion("evaluation", n) for n in range(10)]
    assert run.post("events/", events).json() == {"accepted": 20, "duplicates": 0, "rejected": []}
    ended = run.finish("succeeded")
    assert (ended["status"], ended["cost"], ended["verdict"]) == ("succeeded", None, "improved")
    assert run.get("comparison/")["trust"] == "self_reported"
    assert run.post("events/", events).status_code == 409
    assert run.raw("log-text/", b"late").status_code == 409
    assert run.raw("output-file/?path=late", b"x", method="PUT").status_code == 409


def test_finishing_can_be_repeated_but_not_changed(run):
    assert run.finish("failed", reason="Out of\x00memory", exit_code=3)["reason"] == "Out of\ufffdmemory"
    assert run.post("finish/", {"status": "failed"}).status_code == 200
    assert run.post("finish/", {"status": "succeeded"}).status_code == 409
    assert (run.get()["status"], run.get()["exit_code"]) == ("failed", 3)


def test_one_bad_event_never_costs_its_neighbours(run):
    good = [
        encoded("nan", reward=float("nan")),
        encoded("nul\x00", output="a\x00b \ud800"),
        encoded("big", output="x" * 3_000_000),
        encoded("bytes", output="@").replace(b"@", b"\xff\n"),
    ]
    bad = [b"[" * 5000 + b"]" * 5000, b"9" * 5000, b"null", b'{"kind": oops}', encoded("typo", outcome="pased")]
    receipt = run.raw("events/", b"[" + b",".join([*bad, *good, good[0]]) + b"]").json()
    assert (receipt["accepted"], receipt["duplicates"]) == (4, 1)
    assert [each["index"] for each in receipt["rejected"]] == [0, 1, 2, 3, 4]
    attempts = {row["task_id"]: row for row in run.get("attempts/")["results"]}
    assert set(attempts) == {"nan", "nul\ufffd", "big", "bytes"}
    assert attempts["nan"]["reward"] is None
    assert "trace was dropped" in attempts["big"]["note"]


@pytest.mark.parametrize("body", [b"", b"{}", b"[{}", b'["a]', b"[{}] x", b"[}"])
def test_a_body_that_is_not_one_array_is_refused(run, body):
    response = run.raw("events/", body)
    assert response.status_code == 400
    assert "JSON array" in response.json()["detail"]


JSON = st.recursive(
    st.none() | st.integers() | st.text('"\\[]{},é a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\]},'), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(JSON, max_size=5), st.sampled_from([None, 2]))
def test_an_array_is_cut_where_a_json_parser_would_cut_it(values, indent):
    assert [json.loads(each) for each in array_elements(json.dumps(values, indent=indent).encode(), 5)] == values


@pytest.mark.parametrize(
    ("route", "method", "size"),
    [("events/", "POST", 65 * 2**20), ("log-text/", "POST", 17 * 2**20), ("output-file/?path=a", "PUT", 65 * 2**30)],
)
def test_sizes_are_refused_by_the_declared_length(run, route, method, size):
    response = run.raw(route, b"[]", method=method, CONTENT_LENGTH=str(size))
    assert response.status_code == 413
    assert "is limited to" in response.json()["detail"]


def test_too_many_events_are_refused_together(run):
    assert run.raw("events/", b"[" + b"1," * 100_000 + b"1]").status_code == 413
    assert run.get()["events"]["rejected"] == 0


def test_what_is_sent_twice_from_a_spool_counts_once(run):
    metric = b'{"kind": "metric", "values": {"loss": 1}}\n'
    first = metric + b"not json\n"
    for data in (first, first, first + metric):
        receipt = run.raw("events/?spool=a&offset=0", data, "application/x-ndjson").json()
        assert receipt["position"] == len(data)
    assert run.get()["events"] == {"accepted": 2, "duplicates": 0, "rejected": 1}
    for query, text in [("a&offset=0", b"one\n"), ("b&offset=0", b"two\n"), ("a&offset=0", b"one\nthree\n")]:
        run.raw(f"log-text/?spool=log-{query}", text)
    assert run.log() == b"one\ntwo\nthree\n"
    run.finish("succeeded")
    assert run.raw("log-text/?spool=log-b&offset=0", b"two\n").json() == {"position": 4}


def test_secrets_and_the_token_are_masked(run, member):
    set_secret(member, "KEY", SECRET)
    token = run.client._credentials["HTTP_AUTHORIZATION"].split()[1]
    text = f"key={SECRET} token={token}\n".encode()
    assert run.raw("log-text/?spool=s&more=true", text[:9]).json() == {"position": 4}
    run.raw("log-text/?spool=s&more=true&offset=4", text[4:])
    assert run.log() == b"key=[secret] token=[secret]\n"
    run.raw("events/", b"[" + encoded("t", output=f"<{SECRET}>") + b"," + encoded("u", outcome=SECRET) + b"]")
    seen = json.dumps([run.get("attempts/1/"), run.get("rejections/"), run.finish("failed", reason=SECRET)])
    assert "hunter2" not in seen
    assert "<[secret]>" in seen


def test_a_log_is_cut_once_at_its_limit(run, monkeypatch):
    monkeypatch.setattr(external, "MAX_LOG_BYTES", 6)
    for text in (b"abcd", b"efgh", b"ijkl"):
        assert run.raw("log-text/", text).status_code == 200
    assert run.log() == b"abcdef" + external.LOG_CUT


def test_outputs_are_replaced_removed_and_kept_inside(api, member):
    run = External(api(member), outputs=["a/**", "model.bin"])
    for path, data in [("a/b", b"old"), ("a/b", b"new"), ("a/gone", b"")]:
        assert run.raw(f"output-file/?path={path}", data, method="PUT").status_code == 200
    assert run.client.delete(run.url + "output-file/?path=a/gone").status_code == 204
    for path in ("../x", "/etc/x", ""):
        assert run.raw(f"output-file/?path={path}", b"x", method="PUT").json()["field"] == "path"
    run.finish("succeeded")
    outputs = run.get("outputs/")
    assert [(row["path"], row["sha256"]) for row in outputs["results"]] == [("a/b", hashlib.sha256(b"new").hexdigest())]
    assert outputs["missing"] == ["model.bin"]


def test_an_upload_is_stored_once_and_only_whole(api, member, temporary_storage):
    def upload(**extra):
        return api(member).generic("POST", "/api/v1/uploads/?name=data.csv", b"a,b\n", **extra)

    assert upload().json()["id"] == upload().json()["id"]
    assert [row["name"] for row in api(member).get("/api/v1/uploads/").json()["results"]] == ["data.csv"]
    assert upload(HTTP_TRANSFER_ENCODING="chunked").status_code == 411
    assert upload(content_type="multipart/form-data; boundary=x").status_code == 400
    assert len([path for path in temporary_storage.rglob("*") if path.is_file()]) == 1


def test_silence_makes_a_run_lost_until_it_speaks(run):
    assert run.wait_idle(500) == "running"
    assert run.wait_idle(200) == "lost"
    assert "600 seconds" in run.get()["reason"]
    assert run.post("events/", [completion("baseline", 1)]).json()["accepted"] == 1
    assert (run.get()["status"], run.get()["reason"], run.get()["finished_at"]) == ("running", None, None)
    assert run.wait_idle(700) == "lost"
    assert run.finish("succeeded")["status"] == "succeeded"
    assert run.wait_idle(700) == "succeeded"


def test_a_lost_run_that_was_archived_is_listed_again_when_it_speaks(run):
    assert run.wait_idle(700) == "lost"
    assert run.client.patch(run.url, {"archived": True}).json()["archived_at"]
    run.post("heartbeat/")
    assert [row["status"] for row in run.client.get("/api/v1/runs/").json()["results"]] == ["running"]


def test_a_heartbeat_keeps_a_run_but_does_not_hide_its_silence(run):
    run.wait_idle(500)
    assert run.post("heartbeat/").json() == {"status": "running", "stop": False}
    assert run.wait_idle(500) == "running"
    assert [flag["code"] for flag in run.get()["flags"]] == ["silent"]


@pytest.mark.parametrize("silence", [0, 700])
def test_stop_reaches_a_run_and_outweighs_its_own_word(run, silence):
    run.wait_idle(silence)
    run.post("stop/")
    assert run.post("heartbeat/").json() == {"status": "stopping", "stop": True}
    ended = run.finish("succeeded")
    assert (ended["status"], ended["reason"], ended["verdict"]) == ("stopped", "user", "unavailable")


def test_an_owner_can_close_a_run_that_never_comes_back(run, api, owner):
    run.wait_idle(700)
    assert api(owner).post(run.url + "release/").json()["concluded_at"]
    assert run.post("events/", []).status_code == 409
    assert run.get()["status"] == "lost"


def test_the_last_rank_ends_the_run_and_the_first_failure_explains_it(run):
    assert run.finish("interrupted", rank=0, ranks=3)["status"] == "running"
    assert run.finish("failed", rank=2, ranks=3, reason="No memory.", exit_code=9)["status"] == "running"
    assert run.post("finish/", {"status": "failed", "rank": 3, "ranks": 3}).status_code == 400
    ended = run.finish("failed", rank=1, ranks=3, reason="A peer left.", exit_code=1)
    assert (ended["status"], ended["reason"], ended["exit_code"]) == ("failed", "Rank 2: No memory.", 9)


@pytest.mark.parametrize("restart", [0, 1])
def test_a_requeued_job_goes_on_in_its_run(run, restart):
    run.finish("succeeded", rank=0, ranks=2)
    assert run.finish("interrupted", rank=1, ranks=2)["status"] == "lost"
    assert run.finish("succeeded", rank=1, ranks=2, restart=restart)["status"] == "running"
    assert run.finish("succeeded", rank=0, ranks=2, restart=restart)["status"] == "succeeded"


def test_only_members_report_and_only_for_external_runs(run, api, member, viewer, outsider):
    make_worker()
    on_a_worker = f"/api/v1/runs/{queued_run(member).id}/"
    for route, body in [("events/", []), ("log-text/", "x"), ("heartbeat/", {}), ("finish/", {"status": "failed"})]:
        assert api(viewer).post(run.url + route, body).status_code == 403
        assert api(outsider).post(run.url + route, body).status_code == 404
        assert api(member).post(on_a_worker + route, body).status_code == 409
    assert api(member).put(on_a_worker + "output-file/?path=a", "x").status_code == 409
    assert api(member).delete(on_a_worker + "output-file/?path=a").status_code == 409
