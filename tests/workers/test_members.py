"""A member's code runs in a sandbox, however it is launched."""

import re
from decimal import Decimal

import pytest

from runs.models import Run
from runs.protocol.vocabulary import Status
from tests.plans.forms import submit
from tests.support.runs import COMMAND, finish, make_worker, queued_run, start
from workers.host import assignment_of

TRAINING_SCRIPT = """
import os, sys, torch
for path in sys.argv[1:]:
    assert not os.path.exists(path), path
model = torch.nn.Linear(1, 1)
for batch in torch.utils.data.DataLoader(torch.ones(4, 1), num_workers=1):
    model(batch).sum().backward()
torch.save(model.state_dict(), "model.pt")
"""


def test_a_members_default_run_trains_and_sees_nothing_of_the_console(stack):
    private = [stack.folder / name for name in ("secret_key", "connection.json", "storage", "sockets")]
    assert all(path.exists() for path in private)
    api = stack.add_user("sandboxed")
    run = api.wait(api.launch(command=["python", "-c", TRAINING_SCRIPT, *map(str, private)], outputs=["model.pt"]))
    assert run["status"] == "succeeded", api.log(run)
    assert [row["path"] for row in api.rows(f"runs/{run['id']}/outputs/")] == ["model.pt"]


@pytest.mark.parametrize(
    ("opened", "allowed"), [("", {"owner"}), ("operator", {"owner", "member"}), ("1", {"owner", "member", "outsider"})]
)
def test_who_may_use_a_plain_process(api, owner, member, outsider, settings, opened, allowed):
    settings.ALLOW_PROCESS_RUNTIME = opened
    for each in (owner, member, outsider):
        may = each.user.username in allowed
        assert queued_run(each).specification.runtime == ("process" if may else "bubblewrap")
        for asked in ({"runtime": "process"}, {"code": {"git_url": "/srv/repository"}}):
            assert api(each).post("/api/v1/runs/", COMMAND | asked).status_code == (201 if may else 403)


def test_resuming_and_cloning_never_take_a_members_code_out_of_the_sandbox(api, web, owner, member):
    for author, other in ((owner, member), (member, owner)):
        ended = finish(start(queued_run(author)), Status.STOPPED, "user")
        resumed = api(other).post(f"/api/v1/runs/{ended.id}/resume/", {}).json()
        assert Run.objects.get(pk=resumed["id"]).specification.runtime == "bubblewrap"
        cloned = submit(web(other), f"/new/?clone={ended.id}")
        assert Run.objects.get(pk=re.search("[0-9a-f-]{36}", cloned.url)[0]).specification.runtime == "bubblewrap"
    private = finish(start(queued_run(owner, code={"git_url": "/srv/repository"})))
    assert api(member).post(f"/api/v1/runs/{private.id}/resume/", {}).status_code == 403


def test_a_sandbox_shares_no_cache_with_a_plain_process_and_may_reach_the_workers_hub(owner, member, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://hub.internal:8090")
    worker = make_worker(price_per_hour=Decimal(1))
    plain, confined = (assignment_of(start(queued_run(each)), worker, 0) for each in (owner, member))
    assert not plain.cache.is_relative_to(confined.cache)
    assert "hub.internal:8090" in confined.open_hosts
