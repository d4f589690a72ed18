"""A cluster's promises, with a scripted scheduler. tests/acceptance/clusters checks them on real ones."""

import errno
import os
import subprocess
import threading
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from django.test import Client
from django.utils import timezone

from recipes.actions.endpoints import create_endpoint
from recipes.actions.launch import launch, qualify
from recipes.models import Qualification
from recipes.queries.recipes import recipe_of
from runs.actions import external
from runs.actions.launch import raise_limits
from runs.actions.status import request_stop
from runs.actions.workers import claim_run
from runs.models import ClusterJob, Run
from runs.queries.clusters import successor_of, token_of
from runs.queries.spending import spending_of
from runs.queries.workers import waiting_for
from runs.runtimes.clusters.definition import KubernetesCluster, SlurmCluster
from runs.runtimes.clusters.exchange import TICKET_VARIABLE, Ticket
from runs.runtimes.clusters.kubernetes_jobs import job_of, network_policy_of
from runs.runtimes.clusters.scheduler import NEVER_BRIEFED, Allocation, State, Unreachable
from runs.runtimes.clusters.slurm import Slurm
from runs.runtimes.folder import Ending
from runs.runtimes.processes import RUN_VARIABLE
from teams.refusals import Conflict, Refused
from tests.support.runs import QUICKSTART, SPEEDS, finish, make_worker, queued_run
from tests.support.waiting import wait_until
from workers.clusters.offers import register
from workers.clusters.reports import Reports
from workers.clusters.watcher import Watcher
from workers.node.courier import Courier
from workers.node.node import Node


class Lab:
    """A scheduler that does as it is told, and the watcher that asks it."""

    def __init__(self, folder, kind=SlurmCluster, scheduler="slurm", **more):
        # A second of one GPU costs a tenth of a cent.
        prices = {"price_per_gpu_hour": "3.60", "max_job_hours": 24}
        definition = kind(scheduler=scheduler, folder=folder, gpus_per_node=4, max_nodes=2, **prices, **more)
        self.watcher = Watcher(register("lab", definition, {"training": "runtime-1"}), definition, self)
        self.jobs, self.submissions, self.loses_answers = {}, [], False
        self.watcher.poll()

    def submit(self, submission):
        self.submissions.append(submission)
        job = Allocation(str(len(self.submissions)), submission.name, State.WAITING, "Priority")
        self.jobs[job.id] = job
        if self.loses_answers:
            raise Unreachable("It timed out.")
        return job.id

    def allocations(self):
        return list(self.jobs.values())

    def cancel(self, job_id):
        self.jobs[job_id] = replace(self.jobs[job_id], state=State.CANCELLED)

    def forget(self, job_id):
        del self.jobs[job_id]

    def holds(self, run, seconds, state=State.RUNNING):
        self.watcher.poll()
        job, now = self.jobs[ClusterJob.objects.get(run=run).job_id], timezone.now()
        start = job.started_at or now - timedelta(seconds=seconds)
        end = None if state == State.RUNNING else start + timedelta(seconds=seconds)
        self.jobs[job.id] = replace(job, state=state, started_at=start, ended_at=end)
        return self.now(run)

    def ends(self, run, seconds, state, /, **ending):
        self.holds(run, seconds)
        assert report(run, "finish", Ending(**ending).model_dump_json()).status_code == 200
        return self.holds(run, seconds, state)

    def now(self, run):
        self.watcher.poll()
        return Run.objects.get(pk=run.pk)


def report(run, operation, body=b"", token=None, **query):
    headers = {"Authorization": f"Bearer {token or token_of(run.id)}"}
    path = f"/api/v1/jobs/{run.id}/{operation}/"
    return Client().post(path, body, "application/octet-stream", headers=headers, query_params=query)


@pytest.fixture
def lab(db, tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def run(owner, lab):
    return queued_run(owner, cluster="lab", nodes=2, gpus=2)


@pytest.fixture
def recipe_run(owner, lab):
    qualification = finish(qualify(owner, recipe_of(owner.team, QUICKSTART), {"cluster": "lab"}), status="stopped")
    Qualification.objects.create(managed=qualification.managed, passed=True, checks=[], report=SPEEDS)
    return launch(owner, {"recipe": QUICKSTART, "cluster": "lab", "nodes": 2, "spending_limit": "1.00"})


def test_a_run_waits_for_free_and_pays_for_every_gpu_of_its_allocation(lab, run):
    assert claim_run(make_worker(gpus=[{"id": str(number)} for number in range(4)])) is None
    lab.watcher.poll()
    waiting = lab.now(run)
    assert (waiting.status, waiting.cost) == ("queued", 0)
    assert waiting_for(waiting) == "Waiting in the queue of lab, as job 1: Priority."
    assert [(each.nodes, each.gpus, each.seconds) for each in lab.submissions] == [(2, 2, 250)]

    ended = lab.ends(run, 100, State.EXITED, seconds=1, exit_code=0)

    assert (ended.status, ended.cost) == ("succeeded", Decimal("0.4"))
    assert (spending_of(run.team).reserved, lab.jobs) == (0, {})


def test_a_scheduler_that_is_late_does_not_raise_the_bill_above_the_limit(lab, run):
    lab.holds(run, 300)

    assert lab.jobs["1"].state == State.CANCELLED
    report(run, "finish", Ending(lost="Node 1 of 2 went silent.").model_dump_json())
    ended = lab.now(run)
    assert (ended.status, ended.reason, ended.cost) == ("stopped", "spending_limit", 1)


def test_a_lost_answer_is_looked_for_and_a_second_job_gets_no_briefing(lab, run):
    lab.loses_answers = True
    assert "is being looked for" in waiting_for(lab.now(run))
    lab.watcher.poll()
    assert len(lab.submissions) == 1

    lab.jobs["2"] = replace(lab.jobs["1"], id="2")
    lab.holds(run, 1)

    assert "2" not in lab.jobs
    assert [report(run, "briefing", job_id=job_id).status_code for job_id in "12"] == [200, 409]


def test_a_stop_withdraws_a_job_even_if_its_answer_was_lost(lab, run, owner):
    lab.loses_answers = True
    lab.watcher.poll()

    request_stop(owner, run)

    assert (lab.now(run).cost, lab.jobs["1"].state) == (0, State.CANCELLED)


def test_a_token_opens_only_its_own_runs_reports_and_only_until_the_end(lab, run, owner):
    other = queued_run(owner, cluster="lab")
    lab.holds(run, 1)

    assert report(other, "outputs", token=token_of(run.id)).status_code == 401
    assert report(run, "file", key=f"runs/{other.id}/outputs/any").status_code == 400
    for _ in range(2):
        assert report(run, "log", b"once\n", spool="node-1/log").json() == {"position": 5}
    assert lab.ends(run, 2, State.EXITED).log_size == 5
    assert report(run, "outputs").status_code == 401


@pytest.mark.parametrize(
    ("state", "reported", "status", "reason"),
    [
        (State.PREEMPTED, {}, "succeeded", None),
        (State.PREEMPTED, {"failure": "It got SIGTERM."}, "stopped", "preempted"),
        (State.EXITED, {"failure": "It broke."}, "failed", "It broke."),
        (State.TIMED_OUT, {"stopped": "preempted"}, "stopped", "spending_limit"),
        (State.CANCELLED, {"stopped": "preempted"}, "failed", "Its job, 1, was cancelled at the scheduler."),
    ],
)
def test_the_scheduler_says_why_a_job_was_ended(lab, run, state, reported, status, reason):
    ended = lab.ends(run, 10, state, **reported)

    assert (ended.status, ended.reason, successor_of(ended)) == (status, reason, None)


def test_a_preempted_recipe_goes_on_until_too_little_of_its_limit_is_left(lab, recipe_run, client, owner):
    lab.holds(recipe_run, 300)
    assert report(recipe_run, "store_output", b"weights", path="checkpoints/step-2/adapter").status_code == 200
    first = lab.ends(recipe_run, 300, State.PREEMPTED, stopped="preempted")

    second = Run.objects.get(pk=successor_of(first))
    assert (second.spending_limit, second.parent, second.specification.nodes) == (Decimal("0.4"), first, 2)
    assert [file.path for file in second.specification.resume] == ["checkpoints/step-2/adapter"]
    assert spending_of(first.team).committed == 1
    client.force_login(owner.user)
    assert f'<a href="/runs/{second.id}/">It goes on in a new run' in client.get(f"/runs/{first.id}/").text
    assert successor_of(lab.ends(second, 170, State.PREEMPTED, stopped="preempted")) is None


def test_a_recipe_that_keeps_losing_nodes_or_was_stopped_is_not_resumed(lab, recipe_run, owner):
    run, losses = recipe_run, 1
    while successor := successor_of(lab.ends(run, 5, State.NODE_FAILED, lost="Silent.")):
        run, losses = Run.objects.get(pk=successor), losses + 1
    assert losses == 3

    request_stop(owner, run := lab.holds(launch(owner, recipe_run.request), 5))
    ended = lab.ends(run, 5, State.PREEMPTED, stopped="preempted")
    assert (ended.reason, successor_of(ended)) == ("user", None)


def test_what_waits_for_a_preempted_qualification_waits_for_its_successor(lab, owner):
    qualification = qualify(owner, recipe_of(owner.team, QUICKSTART), {"cluster": "lab"})
    waiting = launch(owner, {"recipe": QUICKSTART, "cluster": "lab", "spending_limit": "1.00"})

    ended = lab.ends(qualification, 5, State.PREEMPTED, stopped="preempted")

    waiting = lab.now(waiting)
    assert (waiting.status, waiting.waits_for_id) == ("queued", successor_of(ended))


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"cluster": "other"}, "cluster", "The clusters are lab"),
        ({"cluster": None, "nodes": 2}, "nodes", "only on a cluster"),
        ({"nodes": 3}, "nodes", "at most 2 nodes"),
        ({"gpus": 8}, "gpus", "a node of lab has 4"),
        ({"image": "python"}, "runtime", "no docker runtime"),
        ({"spending_limit": "0.04"}, "spending_limit", "Allow at least $0.044"),
        ({"spending_limit": "100"}, "time_limit", "at most 24 hours"),
    ],
)
def test_what_a_cluster_could_never_run_is_refused(lab, owner, body, field, words):
    with pytest.raises(Refused) as refusal:
        queued_run(owner, **{"cluster": "lab"} | body)

    assert refusal.value.field == field
    assert words in refusal.value.message


def test_a_run_that_would_call_an_endpoint_is_refused(lab, owner, monkeypatch):
    monkeypatch.setenv("HELDOUT_ENDPOINT_HOSTS", "127.0.0.1:9")
    prices = {"input_price": "1", "output_price": "1"}
    create_endpoint(owner, {"name": "api", "url": "http://127.0.0.1:9/v1", "model": "m", **prices})
    sides = {"candidate": "endpoint:api", "base": "endpoint:api", "environment": QUICKSTART}

    with pytest.raises(Refused) as refusal:
        launch(owner, sides | {"cluster": "lab", "spending_limit": "1.00"})

    assert any("so it cannot call api" in problem.message for problem in refusal.value.problems)


def test_a_member_gets_no_plain_process_and_a_submitted_limit_is_final(lab, run, owner, member):
    with pytest.raises(Refused, match="for owners"):
        queued_run(member, cluster="lab", runtime="process")
    raise_limits(owner, run, spending_limit=Decimal(2))
    lab.watcher.poll()

    assert lab.submissions[0].seconds == 500
    with pytest.raises(Conflict, match="scheduler has this run's deadline"):
        raise_limits(owner, run, spending_limit=Decimal(3))


def test_a_members_pod_cannot_write_the_cache_that_recipes_load(db, tmp_path, owner, member):
    pods = {"namespace": "runs", "image": "heldout", "volume_claim": "runs", "console_url": "http://127.0.0.1:9"}
    lab = Lab(tmp_path, KubernetesCluster, "kubernetes", kubeconfig=tmp_path / "unread", **pods)
    runs = [queued_run(member, cluster="lab"), qualify(owner, recipe_of(owner.team, QUICKSTART), {"cluster": "lab"})]

    briefings = [report(lab.holds(run, 1), "briefing", job_id=str(job)).json() for job, run in enumerate(runs, 1)]

    command, recipe = (briefing["assignment"]["cache"] for briefing in briefings)
    assert [briefing["assignment"]["spec"]["runtime"] for briefing in briefings] == ["process", "process"]
    assert [each.folders[1] for each in lab.submissions] == [command, recipe]
    assert command != recipe


def courier_of(lab, run):
    ticket = Ticket.model_validate_json(lab.submissions[-1].env[TICKET_VARIABLE])
    return Courier(ticket, token_of(run.id), "1", Reports(ClusterJob.objects.get(run=run)))


@pytest.fixture
def saved(lab, owner):
    """A run whose job has ended, with a checkpoint that is still in the cluster's folder."""
    run = lab.holds(queued_run(owner, cluster="lab", outputs=["model.pt"]), 5)
    courier = courier_of(lab, run)
    courier.report()
    lead = courier.folder.lead
    courier.folder.claim("1", 0)
    lead.provenance.write_text("{}")
    (lead.work / "model.pt").write_text("weights")
    lead.end(Ending(seconds=5, exit_code=0))
    return lab.holds(run, 5, State.EXITED)


def test_a_read_that_fails_on_the_shared_folder_loses_nothing(lab, saved, monkeypatch):
    def fail(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as broken:
        broken.setattr(Path, "read_bytes", fail)
        courier = courier_of(lab, saved)
        with pytest.raises(OSError, match="Stale"):
            courier.finish()
    courier.finish()

    assert (lab.now(saved).status, saved.outputs.get().path) == ("succeeded", "model.pt")


def test_a_job_keeps_its_files_if_the_secret_key_has_changed(lab, saved, settings):
    settings.SECRET_KEY = "another"

    courier_of(lab, saved).finish()

    ended = lab.now(saved)
    assert "secret key has changed" in ended.reason
    assert [file["path"] for file in ended.unstored.files] == ["model.pt"]


def test_a_jobs_log_and_outputs_have_limits(lab, run, monkeypatch, settings):
    monkeypatch.setattr(external, "MAX_LOG_BYTES", 6)
    monkeypatch.setattr(external, "MAX_OUTPUTS", 2)
    settings.DISK_MB = 1
    lab.holds(run, 1)

    for offset in (0, 10):
        assert report(run, "log", b"0123456789", offset=offset).json() == {"position": offset + 10}
    assert lab.now(run).log_size == 6 + len(external.LOG_CUT)
    files = [("a", 2**20), ("b", 2**20 + 1), ("b", 1), ("c", 1), ("a", 2**20 + 1)]
    answers = [report(run, "store_output", bytes(size), path=path).status_code for path, size in files]
    assert answers == [200, 413, 200, 413, 200]


def test_a_slurm_job_is_found_whatever_its_comment(tmp_path, monkeypatch):
    job = {"JobID": "7", "Name": "heldout-a", "Comment": "site|billing", "State": "RUNNING", "RestartCnt": "0"}
    job |= {"StartTime": "1", "EndTime": "2", "NodeList": "n1", "Reason": "None"}
    edits = "".join(f"s/{field}:0/{value}/;" for field, value in job.items())
    row = f'echo "${{5#--Format=}}" | sed "{edits}s/,//g"'
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{row}\n{row.replace('heldout-a', 'other')}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    found = Slurm(SlurmCluster(scheduler="slurm", folder=tmp_path, price_per_gpu_hour="1")).allocations()

    assert [(each.id, each.state) for each in found] == [("7", State.RUNNING)]


def test_a_runs_network_policy_admits_only_its_own_pods(lab, run, tmp_path):
    pods = {"namespace": "runs", "image": "heldout", "volume_claim": "runs", "console_url": "http://127.0.0.1:9"}
    where = {"kubeconfig": tmp_path / "unread", "folder": tmp_path}
    cluster = KubernetesCluster(scheduler="kubernetes", price_per_gpu_hour="1", **where, **pods)
    lab.watcher.poll()
    labels = {"heldout/run": str(run.id)}

    policy = network_policy_of(lab.submissions[0], labels)["spec"]

    own = {"matchLabels": job_of(lab.submissions[0], cluster, labels)["spec"]["template"]["metadata"]["labels"]}
    assert policy == {"podSelector": own, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": own}]}]}


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_recipe_whose_job_got_no_orders_is_tried_three_times(lab, recipe_run, is_forgotten):
    run, reasons = recipe_run, []
    while run:
        lab.watcher.poll()
        courier = courier_of(lab, run)
        courier.folder.claim("1", 0)
        courier.folder.give_up()
        if is_forgotten:
            lab.jobs.clear()
            ClusterJob.objects.update(submitted_at=timezone.now() - timedelta(days=1))
            assert lab.now(run).status == "queued"
        else:
            lab.holds(run, 5, State.EXITED)
        courier.finish()
        ended = lab.now(run)
        reasons.append((ended.status, ended.reason))
        run = Run.objects.filter(pk=successor_of(ended)).first()

    assert reasons == [("failed", NEVER_BRIEFED)] * 3


def test_a_recipe_whose_job_cannot_start_on_its_nodes_is_not_resumed(lab, recipe_run):
    courier_of(lab, lab.holds(recipe_run, 5, State.EXITED)).finish()

    ended = lab.now(recipe_run)
    assert (ended.status, successor_of(ended)) == ("failed", None)


def test_a_file_that_another_node_was_writing_is_marked(lab, owner):
    run = lab.holds(queued_run(owner, cluster="lab", nodes=2, outputs=["*.bin"]), 5)
    courier = courier_of(lab, run)
    courier.report()
    folder, ended = courier.folder, threading.Event()
    folder.claim("1", 1)
    (folder.lead.work / "whole.bin").write_text("weights")
    (half := folder.lead.work / "half.bin").write_text("wei")
    node = Node(folder, 1, folder.orders().briefing, threading.Event())
    watch = threading.Thread(target=node.note_open_files, args=[ended])
    env = {RUN_VARIABLE: str(run.id)}
    with half.open("a") as file, subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=file, env=env):
        watch.start()
        try:
            wait_until(lambda: folder.open_inodes()[0])
        finally:
            ended.set()
            watch.join()

    courier.finish()

    assert dict(run.outputs.values_list("path", "writing")) == {"half.bin": True, "whole.bin": False}
