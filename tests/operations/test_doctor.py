import json
import shutil

import pytest
from django.utils import timezone

from recipes.regrade import regrader
from runs.actions.evidence import recheck
from runs.models import Run, Worker
from teams.keys import encrypt
from teams.models import Secret
from tests.evidence.builders import managed_run
from tests.support.runs import queued_run, start


def results(printed):
    return {finding["name"]: finding["result"] for finding in json.loads(printed)}


def test_a_running_console_passes(stack):
    found = results(stack.heldout("doctor", "--json").stdout)
    assert {found[name] for name in ("database", "storage", "secret key", "broker", "web server", "address")} == {
        "passed"
    }
    assert not list((stack.folder / "storage").glob("doctor*"))


def test_a_stopped_console_is_told_from_a_mistyped_folder_and_neither_is_started(new_stack, tmp_path):
    stack = new_stack(fresh=True)
    refused = stack.heldout("doctor")
    assert (refused.returncode, "No console has its data" in refused.stderr, stack.folder.exists()) == (1, True, False)

    (stack.folder / "postgres").mkdir(parents=True)
    (stack.folder / "secret_key").write_text("k" * 50)
    (stack.folder / "secret_key").chmod(0o644)
    stack.folder.chmod(0o755)
    examined = stack.heldout("doctor")
    assert examined.returncode == 1
    for said in ("failed   database     The embedded Postgres is not running", "skipped  storage", "chmod 600"):
        assert said in examined.stdout
    assert stack.processes() == []


@pytest.mark.slow
def test_each_fault_is_found_and_hides_no_other(heldout, owner, settings, temporary_storage):
    run = managed_run(owner, tasks=20)
    Secret.objects.create(team=owner.team, name="KEY", ciphertext=encrypt("a value"))
    names = ("storage", "evidence", "secret key", "workers", "lost runs", "address")
    before = results(heldout("doctor", "--json")[1])
    assert {before[name] for name in names} == {"passed"}

    shutil.rmtree(temporary_storage / "runs")
    recheck(run, regrader)
    lost = start(queued_run(owner))
    Run.objects.filter(pk=lost.pk).update(status="lost", finished_at=timezone.now())
    Worker.objects.update(draining=True)
    settings.SECRET_KEY, settings.PUBLIC_URL = "another key", "http://heldout.example"
    status, printed = heldout("doctor", "--json")
    assert (status, [results(printed)[name] for name in names]) == (1, ["failed"] * 3 + ["warning"] * 3)
    assert str(run.id) in printed
    assert str(lost.id) in printed


def test_a_host_that_a_worker_would_refuse_fails_before_any_run(heldout, marked_storage, settings, tmp_path):
    settings.SECRET_KEY = "another key"
    found = results(heldout("doctor", "--json", "--data-dir", tmp_path / "not yet")[1])
    assert (found["storage"], found["data folder"]) == ("failed", "warning")


def test_bubblewrap_is_advised_only_where_it_is_missing(heldout, marked_storage, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    assert "install bubblewrap" in heldout("doctor")[1]
    (tmp_path / "bwrap").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    printed = heldout("doctor")[1]
    assert ("install bubblewrap" in printed, "cannot make namespaces" in printed) == (False, True)


def test_torch_is_asked_about_a_gpu(heldout, marked_storage, monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "0, GPU-absent, Test card, 81559"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-absent")
    status, printed = heldout("doctor", "--json")
    assert (status, results(printed)["training"]) == (1, "failed")
    assert "cannot use the GPU" in printed
