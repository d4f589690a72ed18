"""What is particular to Kubernetes, at the adapter, with a shell script in place of Heldout's process on each node."""

import json
import sys
from dataclasses import replace
from uuid import uuid4

import pytest

from runs.runtimes.clusters import definition
from runs.runtimes.clusters.registry import scheduler_of
from runs.runtimes.clusters.scheduler import Rejected, State, Submission, Unreachable
from tests.acceptance.clusters.kubernetes_cluster import JOBS, NAMESPACE, PODS, KubernetesCluster
from tests.acceptance.clusters.stand_in_node import MISSING_IMAGE
from tests.support.waiting import wait_until

# As Heldout's own process does, it ends in good order when it is told to.
UNTIL_ENDED = "trap 'exit 0' TERM; touch $OUT/up-$HELDOUT_NODE_RANK; while sleep 0.1; do :; done"


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with KubernetesCluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


class Adapter:
    def __init__(self, cluster, **changes):
        self.cluster, given = cluster, cluster.definition | {"console_url": cluster.url} | changes
        self.scheduler = scheduler_of("test", definition.KubernetesCluster.model_validate(given))

    def submission(self, script, **changes):
        run_id = uuid4()
        self.folder = self.cluster.shared / "runs" / str(run_id)
        command = [sys.executable, "-c", "import os, sys; os.execv('/bin/sh', ['sh', '-c', sys.argv[1]])", script]
        sizes = {"nodes": 1, "gpus": 1, "cpus": 1, "memory_mb": 512, "seconds": 600, "grace_seconds": 2}
        env, folders = {"OUT": str(self.folder)}, [str(self.folder)]
        return replace(
            Submission(f"run-{run_id}", run_id, command, env, "a-token", folders=folders, **sizes), **changes
        )

    def submit(self, script, **changes):
        return self.scheduler.submit(self.submission(script, **changes))

    def start(self, nodes=2, script=UNTIL_ENDED, **changes):
        job = self.submit(script, nodes=nodes, **changes)
        wait_until(lambda: len(list(self.folder.glob("up-*"))) == nodes, what=self.cluster.logs)
        self.wait(job, lambda seen: seen.started_at and len(seen.nodes.split(",")) == nodes)
        return job

    def see(self, job):
        return next(each for each in self.scheduler.allocations() if each.id == job)

    def wait(self, job, condition=lambda seen: seen.has_ended):
        return wait_until(lambda: condition(seen := self.see(job)) and seen, what=lambda: f"{self.see(job)}")


@pytest.fixture
def adapter(kubernetes):
    yield (adapter := Adapter(kubernetes))
    kubernetes.restore()
    for each in adapter.scheduler.allocations():
        adapter.scheduler.forget(each.id)
    wait_until(lambda: not kubernetes.leftovers(), what=kubernetes.leftovers)


def test_a_job_is_made_once_and_sees_only_its_own(adapter, kubernetes):
    adapter.wait(adapter.submit("touch $OUT/of-another-team"))
    script = (
        "echo $(id -u) $$ $HELDOUT_JOB_TOKEN $HELDOUT_JOB_ID $(ls $OUT/.. /var/run/secrets) >>$OUT/$HELDOUT_NODE_RANK"
    )
    submission = adapter.submission(script, nodes=2)
    job = adapter.scheduler.submit(submission)
    assert adapter.scheduler.submit(submission) == job
    ended = adapter.wait(job)
    assert (ended.state, ended.nodes) == (State.EXITED, "node-0,node-1") and ended.started_at <= ended.ended_at
    for rank in "01":
        user, pid, *rest, _, seen = (adapter.folder / rank).read_text().split()
        assert (user, pid.isdecimal(), rest, seen) == ("10001", True, ["a-token", job], str(submission.run_id))
    assert "a-token" not in json.dumps([kubernetes.get(JOBS), kubernetes.get(PODS)])


def test_a_pod_that_waits_for_the_others_starts_nothing_and_gives_its_node_up(adapter, kubernetes):
    kubernetes.block(kubernetes.nodes[1:])
    impatient = Adapter(kubernetes, start_seconds=16)
    job = impatient.submit("touch $OUT/ran-$HELDOUT_NODE_RANK", nodes=2)
    wait_until(lambda: kubernetes.get(PODS, fieldSelector="status.phase=Failed")["items"])
    waiting = impatient.wait(job, lambda seen: "0/2 nodes are available" in seen.reason)
    assert (waiting.state, waiting.started_at, list(impatient.folder.glob("ran-*"))) == (State.WAITING, None, [])
    kubernetes.unblock()
    assert impatient.wait(job).state == State.EXITED and len(list(impatient.folder.glob("ran-*"))) == 2


def test_a_job_says_why_it_waits_and_is_cancelled_unbilled(adapter, kubernetes):
    quotas = f"/api/v1/namespaces/{NAMESPACE}/resourcequotas"
    kubernetes.post(quotas, {"metadata": {"name": "few"}, "spec": {"hard": {"requests.nvidia.com/gpu": "3"}}})
    wait_until(lambda: kubernetes.get(f"{quotas}/few")["status"])
    reasons = {
        adapter.submit("true", gpus=4): "exceeded quota: few",
        Adapter(kubernetes, gpu_type="Another").submit("true"): "didn't match Pod's node affinity/selector",
        Adapter(kubernetes, image=MISSING_IMAGE).submit("true"): "ImagePullBackOff",
    }
    for job, words in reasons.items():
        assert adapter.wait(job, lambda seen, words=words: words in seen.reason).state == State.WAITING
        adapter.scheduler.cancel(job)
        assert ((ended := adapter.wait(job)).state, ended.started_at) == (State.CANCELLED, None)
    kubernetes.delete(f"{quotas}/few")


def test_a_cancelled_job_runs_until_its_last_process_is_gone(adapter, kubernetes):
    job = adapter.start(script=UNTIL_ENDED.replace("exit 0", "touch $OUT/told"))
    adapter.scheduler.cancel(job)
    assert (ended := adapter.wait(job)).state == State.CANCELLED and ended.ended_at
    assert (adapter.folder / "told").exists()
    assert not any(pod.process for node in kubernetes.nodes for pod in node.pods.values())


def test_each_way_to_end_is_told_apart(adapter, kubernetes):
    failed = adapter.wait(adapter.submit("echo no such module; exit 3"))
    assert failed.state == State.EXITED and "exit code 3" in failed.reason and "no such module" in failed.reason

    hasty = Adapter(kubernetes, start_seconds=4)
    assert hasty.wait(hasty.submit(UNTIL_ENDED, seconds=1)).state == State.TIMED_OUT
    unpulled = hasty.wait(Adapter(kubernetes, start_seconds=4, image=MISSING_IMAGE).submit("true", seconds=1))
    assert (unpulled.state, unpulled.started_at) == (State.EXITED, None) and "ImagePullBackOff" in unpulled.reason

    for script in (UNTIL_ENDED, UNTIL_ENDED.replace("exit 0", "")):
        kubernetes.preempt(job := adapter.start(nodes=1, script=script))
        assert (ended := adapter.wait(job)).state == State.PREEMPTED and ended.ended_at


def test_a_dead_node_ends_the_whole_job(adapter, kubernetes):
    job = adapter.start()
    kubernetes.kill_node(1)
    assert (ended := adapter.wait(job)).state == State.NODE_FAILED and ended.ended_at
    assert all(not pod.process or pod.process.poll() for node in kubernetes.nodes for pod in node.pods.values())


def test_a_job_that_its_queue_suspends_is_not_started_again(adapter, kubernetes):
    job = adapter.start(script=UNTIL_ENDED.replace("exit 0", ""), grace_seconds=10)
    kubernetes.patch(f"{JOBS}/{job}", {"spec": {"suspend": True}})
    assert adapter.wait(job).state == State.PREEMPTED


def test_a_refusal_is_told_from_silence(adapter, kubernetes):
    with pytest.raises(Rejected, match="forbidden"):
        Adapter(kubernetes, namespace="default").submit("true")
    with pytest.raises(Rejected, match="tolerations"):
        Adapter(kubernetes, pod={"tolerations": [{"operator": "Perhaps"}]}).submit("true")
    assert not kubernetes.leftovers()


def test_a_token_that_was_replaced_is_read_again(adapter, kubernetes, tmp_path):
    config = json.loads((kubernetes.folder / "worker.kubeconfig").read_text())
    token, config["users"][0]["user"] = config["users"][0]["user"]["token"], {"tokenFile": str(tmp_path / "token")}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    (tmp_path / "token").write_text("expired")
    scheduler = Adapter(kubernetes, kubeconfig=tmp_path / "kubeconfig").scheduler
    with pytest.raises(Unreachable, match="Unauthorized"):
        scheduler.allocations()
    (tmp_path / "token").write_text(token)
    assert scheduler.allocations() == []


@pytest.mark.parametrize("text", [None, "", "token: [a-secret", "current-context: absent"])
def test_a_bad_kubeconfig_is_named_and_no_other_is_tried(kubernetes, tmp_path, monkeypatch, text):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.folder / "worker.kubeconfig"))
    if text is not None:
        (tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(Unreachable, match=f"{tmp_path}/kubeconfig cannot be used") as refusal:
        Adapter(kubernetes, kubeconfig=tmp_path / "kubeconfig").scheduler.allocations()
    assert "a-secret" not in str(refusal.value)
