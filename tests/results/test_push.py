"""`heldout push`, with the Hub's real client and a stand-in for its server."""

import hashlib
import json
import re
import runpy
import sys

import pytest
from huggingface_hub import ModelCard

from teams.actions.secrets import set_secret
from tests.evidence.builders import ADAPTER, files_of, managed_run
from tests.results.test_using import shell
from tests.results.working import launched, team_recipe, work
from tests.support import model_hub
from tests.support.commands import run_command
from tests.support.runs import make_worker

__all__ = ["shell"]
REPO = "lab/sevens"


@pytest.fixture
def hub():
    with model_hub.serving() as server:
        yield server


@pytest.fixture
def push(shell, hub, tmp_path):
    shell.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
    shell.env |= {"HF_HUB_OFFLINE": "0"}

    def run_push(run, *options, status=0, token=model_hub.TOKEN):
        command = (sys.executable, "-m", "heldout", "push", run.id, REPO, *options)
        done = run_command(*command, env=shell.env | {"HF_TOKEN": token}, cwd=shell.folder)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stderr if status else done.stdout

    return run_push


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.slow(but_first=1)
def test_what_arrives_is_private_verifies_and_answers_by_its_cards_code(
    method, push, hub, member, client, verify, tiny_hub, tmp_path, monkeypatch, capsys
):
    make_worker(slots=8)
    trainer = {"method": method, "prompts_per_step": 2, "samples_per_prompt": 4}
    warm_start = {"examples": 24, "batch_size": 4, "epochs": 3, "learning_rate": 0.01}
    done = work(launched(client, recipe=team_recipe(member, trainer=trainer, warm_start=warm_start).id), tmp_path)
    pushed = json.loads(push(done, "--json"))
    files = hub.repos[REPO]["files"]
    assert hub.repos[REPO]["private"] and (pushed["url"], pushed["files"]) == (f"{hub.url}/{REPO}", sorted(files))

    verified = verify(files["evidence.zip"])
    assert verified.status == 0 and pushed["summary"] in verified.text, verified.text
    signed = json.loads(files_of(files["evidence.zip"])["data/manifest.json"])["outputs"]
    weights = {hashlib.sha256(files[name]).hexdigest() for name in files.keys() - {"README.md", "evidence.zip"}}
    assert weights <= {output["sha256"] for output in signed}
    # A folder of the repository's name stands in for its download.
    (tmp_path / REPO).mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / REPO / name).write_bytes(content)
    card = ModelCard.load(tmp_path / REPO / "README.md")
    assert pushed["summary"] in card.text
    (tmp_path / "use.py").write_text(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    runpy.run_path("use.py")
    assert capsys.readouterr().out == "7\n"


def test_a_repository_is_public_only_when_that_is_asked_for(push, hub, shell, member):
    run = managed_run(member, tasks=2, steps=1)
    assert "pip install huggingface_hub" in shell.heldout("push", run.id, REPO, status=2).stderr
    assert "Set HF_TOKEN" in push(run, token="", status=2)
    assert "Invalid credentials" in push(run, token="hf_wrong", status=2)
    for private, options, files, words in (
        (False, [], {}, "is public"),
        (True, ["--public"], {}, "is private"),
        (True, [], {"config.json": b"{}"}, "another model"),
    ):
        hub.repos[REPO] = {"private": private, "files": dict(files)}
        assert words in push(run, *options, status=2)
        assert hub.repos[REPO]["files"] == files and not hub.blobs
    hub.repos.clear()
    push(run, "--public")
    assert not hub.repos[REPO]["private"]
    assert "**Improved" not in hub.repos[REPO]["files"]["README.md"].decode()


def test_neither_a_secret_nor_changed_weights_are_pushed(push, hub, owner, client, temporary_storage):
    run = managed_run(owner, tasks=2, steps=1)
    route = f"/api/v1/runs/{run.id}/model/hub/"
    assert client.get(route, {"repo": "../x"}).json()["field"] == "repo"
    for value, place in (("Training.", "run.log"), (run.name, "README.md")):
        set_secret(owner, "KEY", value)
        assert place in client.get(route, {"repo": REPO}).json()["detail"]
    set_secret(owner, "KEY", "another secret")
    (temporary_storage / run.outputs.get(path=ADAPTER).key).write_bytes(b"weights of seed 9")
    assert "has not passed the check" in push(run, status=2)
    assert not hub.repos
