"""Whatever befalls a cluster's job, its run ends in a true status, within its limit, and leaves nothing behind."""

import json
from datetime import datetime
from decimal import Decimal

import pytest

from tests.acceptance.clusters.conftest import NAME
from tests.support.jobs import SAVES, STUBBORN, event_line, outputs_of, processes_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(900)

# At $3.60 an hour.
NODE_SECOND = Decimal("0.001")
READY = 'echo "ready on $NODE_RANK"'
IDLE = "sleep 600 & wait"
ALL_REDUCE = """
import os, torch, torch.distributed as distributed
distributed.init_process_group("gloo")
total = torch.tensor([distributed.get_rank() + 1.0])
distributed.all_reduce(total)
print(f"rank {distributed.get_rank()} of {distributed.get_world_size()} has {total.item():g} and {os.environ['KEY']}")
if distributed.get_rank() == 1:
    open("result.txt", "w").write(open(os.environ["HELDOUT_INPUTS"] + "/data/data.txt").read().upper())
distributed.destroy_process_group()
"""


def ready(site, command, nodes=2, **body):
    run = site.launch(command=command, nodes=nodes, **{"grace_seconds": 5, **body})
    for rank in range(nodes):
        site.api.wait_for_log(run, f"ready on {rank}")
    return run


def billed_seconds(run):
    return (datetime.fromisoformat(run["finished_at"]) - datetime.fromisoformat(run["started_at"])).total_seconds()


def test_a_script_runs_across_two_nodes_under_torchrun(site, tmp_path):
    (tmp_path / "train.py").write_text(ALL_REDUCE)
    (tmp_path / "data.txt").write_text("given")
    assert site.api.put("secrets/KEY/", json={"value": "a-secret-of-the-team"}).ok
    options = ["--cluster", NAME, "--nodes", "2", "--spending-limit", "1", "--secret", "KEY", "--json"]
    options += ["--input", "data=data.txt", "--output", "result.txt"]
    started = site.stack.heldout("run", *options, "--", "torchrun", "train.py", cwd=tmp_path)
    assert started.returncode == 0, started.stderr

    run = site.ended(json.loads(started.stdout))

    log = site.api.log(run)
    assert run["status"] == "succeeded", (run["reason"], log)
    assert "rank 0 of 2 has 3" in log and "rank 1 of 2 has 3" in log
    assert "a-secret-of-the-team" not in log
    assert site.api.get(f"runs/{run['id']}/outputs/result.txt").text == "GIVEN"
    assert Decimal(run["cost"]) == pytest.approx(2 * NODE_SECOND * Decimal(billed_seconds(run)), abs=Decimal("1e-5"))
    assert run["provenance"]["cluster_job"] == site.job_of(run)
    site.assert_clean()


def test_no_process_of_a_job_holds_the_consoles_keys(site):
    run = ready(site, f"{READY}; {IDLE}", nodes=1)
    [job, *_] = processes_of(run)
    node = next(each for each in job.parents() if "workers.node" in each.cmdline())

    for process in (job, node):
        held = " ".join(f"{name}={value}" for name, value in process.environ().items())
        assert not any(word in held for word in ("DATABASE_URL", "REDIS_URL", "SECRET_KEY", "HELDOUT_DATA_DIR"))
    token = node.environ()["HELDOUT_JOB_TOKEN"]
    assert token not in job.environ().values()
    headers = {"Authorization": f"Bearer {token}"}
    assert site.api.post(f"jobs/{run['id']}/outputs/", headers=headers).status_code == 200
    assert site.api.get(f"runs/{run['id']}/", headers=headers).status_code == 401
    site.api.stop(run)
    site.ended(run)
    assert site.api.post(f"jobs/{run['id']}/outputs/", headers=headers).status_code == 401


def test_waiting_is_free_and_says_why_and_a_stop_withdraws_the_job(site):
    site.cluster.block()
    run = site.launch(command="true")
    job = site.job_of(run)

    waiting = site.api.wait(run, lambda now: f"as job {job}: " in now["waiting_for"])
    assert (waiting["status"], waiting["cost"], waiting["started_at"]) == ("queued", "0.00", None)
    site.api.stop(run)

    run = site.ended(run)
    assert (run["status"], run["reason"], run["cost"]) == ("stopped", "user", "0.00")
    site.assert_clean()


def test_stop_gives_the_grace_period_and_leaves_nothing(site):
    saves = f'if [ "$NODE_RANK" = 0 ]; then {SAVES}; else {STUBBORN} fi; {READY}; {IDLE}'
    run = ready(site, saves, outputs=["checkpoint"])

    site.api.stop(run)

    run = site.ended(run)
    assert (run["status"], run["reason"]) == ("stopped", "user")
    assert list(outputs_of(site.api, run)) == ["checkpoint"]
    site.assert_clean()


def test_a_job_ends_itself_within_its_limit_with_the_console_down(site):
    """What it reports meanwhile arrives when the console is back, once."""
    report = f"echo '{event_line('late')}' | sed s/late/late$NODE_RANK/"
    later = f"save() {{ {report}; echo saved >checkpoint; }}; trap save TERM"
    run = ready(site, f"{later}; {READY}; while :; do sleep 1; done", spending_limit="0.12", outputs=["checkpoint"])

    with site.stack.outage("web"), site.stack.outage("postgres"):
        wait_until(lambda: not site.cluster.jobs(), what="the job to end itself")
        assert processes_of(run) == []

    run = site.ended(run)
    assert (run["status"], run["reason"]) == ("stopped", "spending_limit")
    # The bill is capped at the limit, so only one below it shows that the nodes were given back in time.
    assert 80 * NODE_SECOND <= Decimal(run["cost"]) < Decimal("0.12")
    assert run["events"]["rejected"] == 0
    assert run["phases"]["baseline"]["attempts"] == 2
    assert list(outputs_of(site.api, run)) == ["checkpoint"]
    assert site.api.log(run).count("ready on") == 2
    site.assert_clean()


def test_a_job_outlives_a_restart_of_the_console(site):
    run = ready(site, f"{READY}; until [ -e go-on ]; do sleep 1; done; echo '{event_line('a')}'; rm -f go-on", nodes=1)

    assert site.stack.stop() == 0
    site.stack.start()
    (site.cluster.shared / "runs" / run["id"] / "node-0/work/go-on").touch()

    run = site.ended(run)
    assert (run["status"], run["phases"]["baseline"]["attempts"]) == ("succeeded", 1)
    site.assert_clean()


def test_one_nodes_failure_ends_the_others_and_is_the_reason(site):
    run = site.ended(site.launch(command=f'[ "$NODE_RANK" = 0 ] || exit 3; {IDLE}', nodes=2))

    assert (run["status"], run["exit_code"]) == ("failed", 3)
    assert run["reason"] == "Node 2 of 2: The command exited with code 3."
    site.assert_clean()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_node_loses_the_run_and_nothing_that_it_saved(site, rank):
    run = ready(site, f"echo saved >checkpoint; {READY}; {IDLE}", outputs=["checkpoint"])

    site.cluster.kill_node(rank)

    run = site.ended(run)
    assert run["status"] == "lost", run["reason"]
    assert "node" in run["reason"].lower()
    assert list(outputs_of(site.api, run)) == ["checkpoint"]
    site.assert_clean()


def test_a_preempted_command_is_stopped_and_never_started_again(site):
    run = ready(site, f"{SAVES}; {READY}; {IDLE}", outputs=["checkpoint"])

    site.cluster.preempt(site.job_of(run))

    run = site.ended(run)
    assert (run["status"], run["reason"], run["resumed_as"]) == ("stopped", "preempted", None)
    assert list(outputs_of(site.api, run)) == ["checkpoint"]
    assert site.api.log(run).count("ready on") == 2
    site.assert_clean()
