"""What is particular to Slurm: its commands, its own ways to end a job, and its record of an allocation."""

from datetime import datetime

import pytest

from tests.acceptance.clusters.conftest import open_site, tidied
from tests.acceptance.clusters.test_lifecycle import IDLE, READY, ready
from tests.runtimes.test_gpus import CARDS, LISTING
from tests.support.jobs import SAVES, outputs_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(900)

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


@pytest.fixture(scope="module")
def slurm_site(consoles):
    with open_site(consoles, "slurm") as site:
        yield site


@pytest.fixture
def site(slurm_site):
    with tidied(slurm_site):
        yield slurm_site
    slurm_site.cluster.wrap("sbatch", 'real "$@"')


def jobs_named(site, run, fields="%i"):
    words = ("--noheader", "--states=all", f"--name=heldout-{run['id']}", f"--format={fields}")
    return site.cluster.slurm("squeue", *words).splitlines()


def test_the_bill_is_slurms_own_record_of_the_allocation(site):
    run = site.ended(site.launch(command="sleep 3", nodes=2, spending_limit="0.50"))

    [(start, end, limit)] = map(str.split, jobs_named(site, run, "%S %e %l"))
    seconds = (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
    assert float(run["cost"]) == pytest.approx(seconds * 2 * 3.60 / 3600)
    # $0.50 buys 250 seconds of two nodes, and Slurm counts in minutes.
    assert limit == "5:00"


@pytest.mark.parametrize("first", ['real "$@"', "true"], ids=["it arrived", "it did not"])
def test_a_submission_whose_answer_is_lost_makes_one_job(site, tmp_path, first):
    once = f'if mkdir {tmp_path}/tried; then {first} >/dev/null; echo "{TIMED_OUT}" >&2; exit 1; fi'
    site.cluster.wrap("sbatch", f'{once}; real "$@"')

    run = site.ended(site.launch(command="echo executed"))

    assert run["status"] == "succeeded"
    assert len(jobs_named(site, run)) == site.api.log(run).count("executed") == 1


def test_a_second_job_for_the_same_run_never_starts_the_command(site, tmp_path):
    site.cluster.wrap(
        "sbatch", f'cat >{tmp_path}/script; for _ in 1 2; do id=$(real "$@" <{tmp_path}/script); done; echo $id'
    )

    run = site.ended(site.launch(command=f"echo executed >>{tmp_path}/executions; sleep 5"))

    assert run["status"] == "succeeded"
    assert len(jobs_named(site, run)) == 2
    assert (tmp_path / "executions").read_text() == "executed\n"
    site.assert_clean()


def test_a_job_that_slurm_refuses_fails_for_free_with_its_words(site):
    site.cluster.wrap("sbatch", 'real "$@" --partition=gone')

    run = site.ended(site.launch(command="true"))

    assert (run["status"], run["cost"]) == ("failed", "0.00")
    assert "Invalid partition name" in run["reason"]


def test_a_node_on_which_heldout_cannot_start_says_why(site):
    site.cluster.wrap("sbatch", 'sed "s/workers.node/not_installed/" | real "$@"')

    run = site.ended(site.launch(command="true"))

    assert run["status"] == "failed"
    assert "No module named not_installed" in run["reason"]
    site.assert_clean()


def test_a_job_that_an_administrator_cancels_fails_and_keeps_its_checkpoint(site):
    run = ready(site, f"{SAVES}; {READY}; {IDLE}", outputs=["checkpoint"])

    site.cluster.slurm("scancel", job := site.job_of(run))

    run = site.ended(run)
    assert (run["status"], run["reason"]) == ("failed", f"Its job, {job}, was cancelled at the scheduler.")
    assert list(outputs_of(site.api, run)) == ["checkpoint"]
    site.assert_clean()


def test_a_job_of_higher_priority_preempts_a_run(site):
    run = ready(site, f"{SAVES}; {READY}; {IDLE}", outputs=["checkpoint"])

    site.cluster.slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    run = site.ended(run)
    assert (run["status"], run["reason"]) == ("stopped", "preempted")
    assert list(outputs_of(site.api, run)) == ["checkpoint"]
    site.assert_clean()


def test_files_that_no_output_declares_are_kept_until_they_are_asked_for(site):
    run = site.ended(site.launch(command='echo $NODE_RANK >"$HOME/notes"; echo weights >model.pt', nodes=2))
    site.assert_clean()

    assert site.stack.heldout("store", run["id"]).returncode == 0

    wait_until(lambda: outputs_of(site.api, run).keys() == {"model.pt", "_home/notes", "_home/node-1/notes"})
    wait_until(lambda: not list(site.cluster.shared.glob("unstored/*")), what="the stored files to go")


def test_runs_that_share_nodes_get_and_pay_for_gpus_of_their_own(consoles, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = --list-gpus ] && echo "{LISTING}" || echo "{CARDS}"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    with open_site(consoles, "slurm", gpu_type="scripted", gpus_per_node=2, setup=f"PATH={tmp_path}:$PATH") as site:
        runs = [ready(site, f'echo "GPU $CUDA_VISIBLE_DEVICES."; {READY}; {IDLE}', gpus=1) for _ in range(2)]

        assert [site.api.log(run).count(f"GPU {number}.") for number, run in enumerate(runs)] == [2, 2]
        assert site.api.run(runs[0])["price_per_hour"] == "7.20"
        both = site.launch(command="echo GPUs $CUDA_VISIBLE_DEVICES", gpus=2)
        site.api.wait(both, lambda now: now["waiting_for"].endswith(": Resources."))
        for run in runs:
            site.api.stop(run)
        assert "GPUs 0,1" in site.api.log(site.ended(both))


def test_a_member_runs_in_a_sandbox_that_shows_no_other_run(consoles):
    with open_site(consoles, "slurm-files", runtimes=["process", "bubblewrap"]) as site:
        member = site.stack.add_user("ada")
        run = site.ended(member.launch(cluster="lab", command=f"ls {site.cluster.shared}/runs || echo hidden"))

        assert (run["status"], run["provenance"]["runtime"]) == ("succeeded", "bubblewrap")
        assert "hidden" in site.api.log(run)
