"""What becomes of a job's files on a real worker."""

import json
import sys

import pytest
import requests

from tests.support.jobs import outputs_of
from tests.support.stack import SIGN_IN_LINK, sign_in
from tests.support.waiting import wait_until

# Saves a folder, and is in the middle of the second file of its next save when Stop comes.
SAVER = """
import os, pathlib, signal, sys, time
if "HELDOUT_RESUME" in os.environ:
    root = pathlib.Path(os.environ["HELDOUT_RESUME"])
    sys.exit(print(*(path.read_text() for path in sorted(root.rglob("*")) if path.is_file())))
def save(text):
    os.makedirs("ckpt", exist_ok=True)
    pathlib.Path("ckpt/model").write_text(text)
    with open("ckpt/optimizer", "w") as file:
        file.write(text)
        file.flush()
        time.sleep(600 * (text == "new"))
save("old")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
save("new")
"""


def contents_of(api, run):
    return {path: api.get(row["url"]).text for path, row in outputs_of(api, run).items()}


@pytest.mark.parametrize("runtime", ["process", "bubblewrap"])
def test_files_that_were_not_declared_wait_on_the_worker_until_they_are_stored(stack, tmp_path, runtime):
    (tmp_path / "same.txt").write_text("code")
    (tmp_path / "edited.txt").write_text("code")
    script = """
        echo weights >model.pt; echo more >>edited.txt; echo kept >declared; echo odd >"$(printf 'caf\\351')"
        mkdir __pycache__ venv; touch __pycache__/a.pyc venv/pyvenv.cfg ~/.netrc; echo home >~/best.pt; ln -s /etc etc
        cd; mkdir -p .local/share .app .cache/pip .huggingface .local/lib/python3.12
        touch .local/share/m.pt .app/state .last .cache/pip/a .huggingface/token .local/lib/python3.12/six.py
    """
    options = ("--spending-limit", "1", "--runtime", runtime, "--output", "declared", "--output", "*.ckpt", "-f")
    done = stack.heldout("run", *options, "--code", tmp_path, "--json", "--", script)
    api, run = stack.api, json.loads(done.stdout)
    names = {"model.pt", "edited.txt", "caf\\xe9", "_home/best.pt"}
    names |= {"_home/.local/share/m.pt", "_home/.app/state", "_home/.last"}
    assert {file["path"] for file in run["unstored"]["files"]} == names
    assert all(words in done.stderr for words in (*names, "*.ckpt is missing", f"heldout store {run['id'][:8]}"))

    assert stack.heldout("store", run["id"], "*.pt").returncode == 0
    assert contents_of(api, run) == {"declared": "kept\n", "model.pt": "weights\n"}
    assert stack.heldout("store", run["id"]).returncode == 0
    assert outputs_of(api, run).keys() == names | {"declared"}
    assert api.read(f"runs/{run['id']}/unstored/")["count"] == 0
    assert api.get(f"runs/{run['id']}/evidence/").ok
    wait_until(lambda: not (stack.folder / "unstored" / run["id"]).exists())


def test_kept_files_go_when_they_are_discarded_or_their_time_is_up_or_their_run_is_deleted(stack):
    api = stack.api
    runs = [api.wait(run)["id"] for run in [api.launch(command="echo 1 >model.pt") for _ in range(3)]]
    discarded, expired, deleted = runs
    kept = [stack.folder / "unstored" / run for run in runs]
    wait_until(lambda: all([path.name for path in each.rglob("*") if path.is_file()] == ["model.pt"] for each in kept))
    assert stack.heldout("store", discarded, "--discard").returncode == 0
    assert stack.heldout("delete", deleted).returncode == 0
    stack.sql("UPDATE runs_unstoredfiles SET kept_until = now() WHERE run_id = %s", expired)
    wait_until(lambda: not any(folder.exists() for folder in kept))
    assert api.read(f"runs/{expired}/unstored/")["expired"]
    assert api.post(f"runs/{expired}/unstored/").status_code == 409


def test_resume_refuses_to_leave_a_checkpoint_on_the_worker_and_hands_it_on_once_it_is_stored(stack):
    api, session = stack.api, requests.Session()
    run = api.wait(api.launch(command='cat "$HELDOUT_RESUME/last.pt" || { echo weights >last.pt; exit 1; }'))["id"]
    sign_in(session, SIGN_IN_LINK.search(stack.heldout("adduser", "owner").stdout)[0])
    assert "store them first" in session.get(f"{stack.url}/runs/{run}/resume/").text
    refused = stack.heldout("resume", run, "-f")
    assert refused.returncode == 2 and "such as last.pt" in refused.stderr
    assert stack.heldout("store", run).returncode == 0
    again = stack.heldout("resume", run, "-f")
    assert again.returncode == 0 and "not stored" not in again.stderr


def test_a_viewer_pulls_all_but_the_outputs_that_hold_a_secret(stack, tmp_path):
    api, viewer = stack.api, stack.heldout("adduser", "puller", "--team", "default", "--role", "viewer")
    assert api.put("secrets/PULLED/", json={"value": "key-0123456789abcdef"}).ok
    script = "echo $PULLED >config.json; echo weights >model.pt"
    run = api.wait(api.launch(command=script, secrets=["PULLED"], outputs=["*"]))
    pulled = stack.heldout("pull", run["id"], "-o", tmp_path, env={"HELDOUT_TOKEN": viewer.stdout.split()[-1]})
    assert pulled.returncode == 2 and "config.json holds" in pulled.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_a_stop_in_the_middle_of_a_save_resumes_from_the_save_before(stack, tmp_path):
    api, go = stack.api, tmp_path / "go"
    run = api.launch(command=[sys.executable, "-c", SAVER, str(go)], outputs=["ckpt"], runtime="process")
    wait_until(lambda: len(outputs_of(api, run)) == 2)
    first = outputs_of(api, run)["ckpt/model"]["sha256"]
    go.touch()
    wait_until(lambda: outputs_of(api, run)["ckpt/model"]["sha256"] != first)
    api.stop(run)
    run = api.wait(run)
    assert contents_of(api, run) == {
        "ckpt/model": "old",
        "ckpt/optimizer": "old",
        "_unfinished/ckpt/model": "new",
        "_unfinished/ckpt/optimizer": "new",
    }
    assert api.log(api.wait(api.post(f"runs/{run['id']}/resume/", json={}).json())) == "old old\n"
