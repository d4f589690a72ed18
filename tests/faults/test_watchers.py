"""The processes that watch one job are killed or frozen."""

from decimal import Decimal

from tests.support.jobs import SAVES, STUBBORN, outputs_of, processes_of
from tests.support.waiting import wait_until


def test_a_job_whose_supervisor_is_killed_saves_its_state_and_is_lost(fragile, count):
    job = count(SAVES).under_way()
    job.supervisor().kill()
    run = job.ended()
    assert (run["status"], run["reason"]) == ("lost", "Its supervisor died, so the job was ended.")
    assert list(outputs_of(fragile.api, run)) == ["checkpoint"]


def test_the_limit_holds_with_the_supervisor_and_the_worker_killed(fragile, count):
    job = count(STUBBORN, grace_seconds=4).under_way()
    job.leave(8)
    with fragile.outage("worker"):
        job.supervisor().kill()
        job.wait_until_gone()
    assert job.ended()["status"] == "lost"


def test_a_job_is_killed_when_its_keeper_dies_alone_or_with_the_supervisor(fragile, count):
    # The line in the events file stands for one that the keeper had no time to read.
    unread = '{"kind": "task_started", "phase": "training", "task_id": "unread"}'
    jobs = alone, both = count(STUBBORN), count(STUBBORN)
    for job in jobs:
        job.under_way()
    watchers = [both.supervisor(), both.keeper(), alone.keeper()]
    for process in watchers:
        process.suspend()
    for job in jobs:
        next(fragile.folder.glob(f"jobs/*/{job.run['id']}/report/events.jsonl")).write_text(unread)
    for process in watchers:
        process.kill()
    for job in jobs:
        run = job.api.wait(job.run, lambda now: now["concluded_at"])
        assert (run["status"], processes_of(run)) == ("lost", [])
        assert run["phases"]["baseline"]["attempts"] >= job.run["phases"]["baseline"]["attempts"]
        assert run["phases"]["training"]["in_progress"] == 1
        assert (job.folder / "starts").read_text() == "started\n"


def test_a_silent_run_is_lost_and_holds_its_money_until_its_worker_or_an_owner_speaks(fragile, count):
    api = fragile.api
    jobs = going, finishing, released = count(), count(), count()
    supervisors = [job.under_way().freeze_supervisor() for job in jobs]
    try:
        for job in jobs:
            assert api.wait(job.run, "lost")["released_at"] is None
        assert Decimal(api.read("spending/")["reserved"]) > 2
        waiting = count()
        assert api.run(waiting.run)["waiting_for"] == "Waiting for a free slot."
        api.stop(waiting.run)
        finishing.finish()
        wait_until(lambda: list(fragile.folder.glob(f"jobs/*/{finishing.run['id']}/ending.json")))
        assert api.post(f"runs/{released.run['id']}/release/").json()["released_at"]
        # Two runs still hold their dollar each, less a cost that may round to nothing.
        assert Decimal(api.read("spending/")["reserved"]) <= 2
    finally:
        for supervisor in supervisors:
            supervisor.resume()
    assert "out of touch" in going.ended()["reason"]
    assert finishing.ended()["status"] == "succeeded"
    released.wait_until_gone()
    wait_until((fragile.folder / "undelivered" / released.run["id"] / "events").exists)
    assert api.run(released.run)["status"] == "lost"
    assert Decimal(api.read("spending/")["reserved"]) == 0
    assert not (waiting.folder / "starts").exists()


def test_the_supervisor_keeps_the_limit_if_the_keeper_is_frozen(count):
    job = count(STUBBORN, grace_seconds=0).under_way()
    keeper = job.keeper()
    job.leave(4)
    keeper.suspend()
    run = job.api.wait(job.run)
    assert (run["status"], processes_of(run)) == ("lost", [])
    assert Decimal(run["cost"]) <= Decimal(run["spending_limit"])
