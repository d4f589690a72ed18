"""The client commands, against a real console and worker."""

import fcntl
import json
import os
import pty
import shutil
import struct
import subprocess
import termios
import zipfile
from contextlib import suppress

import pytest

from tests.support.commands import ROOT
from tests.support.runs import completion

LIMIT = ["--spending-limit", "$1.00"]
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b"


def external(stack, events=(), log=b"", **body):
    run = stack.api.launch(external=True, **body)
    stack.api.post(f"runs/{run['id']}/events/", json=list(events))
    stack.api.post(f"runs/{run['id']}/log-text/", data=log)
    return run["id"]


def finish(stack, run_id, status="succeeded", **fields):
    assert stack.api.post(f"runs/{run_id}/finish/", json={"status": status, **fields}).ok


def test_the_shell_example_from_launch_to_verified_bundle(shell, stack):
    shutil.copy(ROOT / "examples/report.sh", shell.folder)
    done = shell.heldout("run", *LIMIT, "--output", "results.txt", "--fail-unless-improved", "--", "sh", "report.sh")
    assert done.stdout.startswith("Scoring the baseline\n")
    for fact in ("57.5% (23/40)", "100.0% (40/40)", "improved (self reported)", "17 fixed"):
        assert fact in done.stdout
    link = next(line for line in done.stderr.splitlines() if line.startswith("http"))
    bundle = shell.folder / shell.heldout("export", link).stdout.strip()
    assert stack.heldout("verify", bundle).returncode == 0
    shell.json("export", link, "-o", "tables/attempts.csv")
    assert len((shell.folder / "tables/attempts.csv").read_text().splitlines()) == 81
    assert "recipe" in shell.heldout("reproduce", bundle, *LIMIT, status=2).stderr

    assert [file["path"] for file in shell.json("pull", link, "-o", ".")["files"]] == ["results.txt"]
    shell.write("results.txt", "mine")
    assert "--force" in shell.heldout("pull", link, "-o", ".", status=2).stderr
    shell.heldout("pull", link, "./*.txt", "-o", ".", "--force")
    assert (shell.folder / "results.txt").read_text().startswith("baseline 1 passed\n")


def test_run_uploads_the_folder_as_git_sees_it(shell, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text(".env\n")
    shell.write(".gitignore", b"\xef\xbb\xbf*.log\r\n!keep.log\r\n/data/\r\n")
    for name in (".env", "a.log", "keep.log", "data/x", "src/data/é 1", "lib/b.py", "lib/b.so", "venv/pyvenv.cfg"):
        shell.write(name, name)
    shell.write("lib/.gitignore", "*.so")
    subprocess.run(["git", "init", "-q", shell.folder / "lib"], check=True)
    shell.write(
        "job", '#!/bin/sh\nfind . ! -type d | LC_ALL=C sort; cat link "$HELDOUT_INPUTS"/t/x; echo "$A$*"'
    ).chmod(0o755)
    (shell.folder / "link").symlink_to(shell.folder / "keep.log")
    command = [
        "run",
        *LIMIT,
        "--idempotency-key",
        tmp_path,
        "--env",
        "A==",
        "--input",
        "t=data/x",
        "--",
        "./job",
        "--",
        "-f",
    ]
    run = shell.json(*command)
    files = [".gitignore", "job", "keep.log", "lib/.gitignore", "lib/b.py", "link", "src/data/é 1"]
    expected = "".join(f"./{name}\n" for name in files) + "keep.logdata/x=-- -f\n"
    assert shell.heldout("logs", "-f", run["id"]).stdout == expected
    os.utime(shell.folder / "job", (0, 0))
    assert shell.json(*command)["id"] == run["id"]


def test_outside_a_repository_gitignore_still_counts(offline):
    for name, text in {".gitignore": "secret*\n", "secret.txt": "", "a/b.py": "", "a/secret": ""}.items():
        offline.write(name, text)
    offline.python("from heldout.cli.packing import *; pack(Path(), Path('../code.zip'))")
    assert zipfile.ZipFile(offline.folder / "../code.zip").namelist() == [".gitignore", "a/b.py"]


def test_credentials_stay_behind_unless_they_are_named(shell):
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAA\n"
    private = [".env", "a/.env.local", "PROD.ENV", ".netrc", ".aws/config", "id_ed25519", "gcp-credentials.json"]
    for name in (*private, ".env.example", "env.py", "keys.py", "tokenizer.json", "test.env"):
        shell.write(name, "A=1")
    shell.write("deploy", key)
    shell.write("robot.json", json.dumps({"private_key": key}))
    shell.write("ca.pem", "-----BEGIN CERTIFICATE-----")
    done = shell.heldout("run", *LIMIT, "--include", "./test.env", "-f", "--", "find . -type f | LC_ALL=C sort")
    arrived = [line[2:] for line in done.stdout.splitlines() if line.startswith("./")]
    assert arrived == [".env.example", "ca.pem", "env.py", "keys.py", "test.env", "tokenizer.json"]
    assert all(name in done.stderr for name in (*private, "deploy", "robot.json", "--include"))


def test_a_data_folder_among_the_code_is_left_out(offline):
    for name in ("train.py", "d/secret_key", "d/connection.json", "d/addresses.json", "d/storage/a"):
        offline.write(name, "")
    done = offline.python("from heldout.cli.packing import *; pack(Path(), Path('../code.zip'))")
    assert "/d is not code" in done.stderr
    assert zipfile.ZipFile(offline.folder / "../code.zip").namelist() == ["train.py"]


def test_code_that_cannot_travel_is_refused_by_name(shell):
    (shell.folder / "data").symlink_to(shell.folder.parent)
    assert "data is a link to" in shell.heldout("run", *LIMIT, "--", "true", status=2).stderr
    (shell.folder / "data").unlink()
    os.truncate(shell.write("model.bin", ""), 3 * 2**30)
    assert "the largest file is model.bin" in shell.heldout("run", *LIMIT, "--", "true", status=2).stderr
    shell.write(".gitignore", "*.bin")
    assert "needs git" in shell.heldout("run", *LIMIT, "--", "true", env={"PATH": ""}, status=2).stderr


def test_stop_and_resume(shell, stack):
    line = 'if [ -e "$HELDOUT_RESUME/state" ]; then echo resumed; exit 3; fi; touch state; echo saved; exec sleep 600'
    run = shell.json("run", *LIMIT, "--no-code", "--output", "state", "--", line)
    stack.api.wait_for_log(run, "saved")
    assert shell.heldout("stop", "-f", run["id"]).stdout == f"{run['id'][:8]} stopped by a user\n"
    resumed = shell.json("resume", run["id"], "--time-limit", "1h30m", "-f", status=1)
    assert (resumed["resumes"], resumed["exit_code"], resumed["time_limit"]) == (run["id"], 3, 5400)
    assert shell.json("logs", resumed["id"])["text"].startswith("resumed\n")
    shell.heldout("logs", "-f", resumed["id"], status=1)


def test_completion_is_not_improvement(shell, stack):
    run_id = external(stack, [completion(phase, 1, "error") for phase in ("baseline", "evaluation")])
    finish(stack, run_id)
    shown = shell.heldout("show", run_id, "--fail-unless-improved", status=3).stdout
    assert "not known" in shown
    assert ["baseline", "1", "-", "-", "1", "0"] in [line.split() for line in shown.splitlines()]
    assert shell.json("show", run_id, "-f")["comparison"]["verdict"] != "improved"


def test_a_regression_in_one_environment_fails_the_gate(shell, stack):
    rates = {"maths": (300, 0.2, 0.6), "instructions": (50, 0.8, 0.2)}
    events = [
        completion(phase, f"gate-{task}", "passed" if task < rate * tasks else "failed", environment=name)
        for name, (tasks, *sides) in rates.items()
        for phase, rate in zip(("baseline", "evaluation"), sides, strict=True)
        for task in range(tasks)
    ]
    run_id = external(stack, events)
    finish(stack, run_id)
    shown = shell.heldout("show", run_id, "--fail-unless-improved", status=3).stdout
    assert "instructions: regressed, 0.8 to 0.2 on 50 tasks" in shown and "maths: improved" in shown


def test_ls_filters_and_keeps_text_as_text(shell, stack, tmp_path):
    ids = [external(stack, name=f"{ESCAPES}\nrun {n}", tags=[tmp_path.name]) for n in range(3)]
    finish(stack, ids[0], "failed", reason=ESCAPES)
    assert [run["id"] for run in shell.json("ls", "--tag", tmp_path.name, "-n", "2")] == ids[:0:-1]
    listed = shell.heldout("ls", "--tag", tmp_path.name, "--status", "failed").stdout
    assert [line.split()[:2] for line in listed.splitlines()] == [["ID", "STATUS"], [ids[0][:8], "failed"]]
    assert not set("\x1b\x07\x9b") & set(listed + shell.heldout("show", ids[0]).stdout)


def test_a_terminal_gets_a_progress_bar_and_a_harmless_log(shell, stack):
    log = f"{ESCAPES}\x1b[32mgreen\x1b[0m\n".encode()
    run_id = external(stack, [completion("baseline", 1)], log, task_target=4)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    process = shell.start("logs", "-f", run_id, stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    while b"baseline [#####---------------] 1/4" not in screen:
        screen += os.read(ours, 4096)
    finish(stack, run_id)
    with suppress(OSError):
        while more := os.read(ours, 4096):
            screen += more
    os.close(ours)
    shell.end(process)
    assert b"\x1b[32mgreen" in screen
    assert not any(part in screen for part in (b"\x1b]", b"\x07", b"\x1b[2J", "\x9b".encode()))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["launch", "nope", *LIMIT], "There is no recipe 'nope'"),
        (["evaluate", "arithmetic-135m", "--tasks", "0", *LIMIT], "Tasks must be"),
        (["run", "--", "true"], "Set a spending limit"),
        (["show", "0000-0000"], "no run whose id starts"),
        (["reproduce", "absent.zip"], "absent.zip: No such file"),
        (["run", "--here", *LIMIT, "--", "true"], "cannot go with --here"),
    ],
)
def test_a_refusal_is_one_sentence_and_json_on_request(shell, words, cause):
    done = shell.heldout(words[0], "--json", *words[1:], status=2)
    [sentence] = done.stderr.splitlines()
    assert cause in sentence
    assert json.loads(done.stdout)["detail"] in sentence


def test_an_ambiguous_amount_is_not_guessed(offline):
    assert "thousands or decimals" in offline.heldout("launch", "x", "--spending-limit", "1,500", status=2).stderr


def test_the_connection_comes_from_the_environment_or_the_local_file(offline, stack, no_console):
    assert "HELDOUT_URL and HELDOUT_TOKEN" in offline.heldout("ls", status=2).stderr
    assert "Cannot reach the console" in offline.heldout("ls", env=no_console, status=4).stderr
    assert stack.heldout("ls").returncode == 0
    local = {"HELDOUT_DATA_DIR": str(stack.folder)}
    assert "revoked" in offline.heldout("ls", env=local | {"HELDOUT_TOKEN": "wrong"}, status=2).stderr
    elsewhere = local | {"HELDOUT_URL": no_console["HELDOUT_URL"]}
    assert "goes only there" in offline.heldout("ls", env=elsewhere, status=2).stderr


def test_the_commands_load_without_posix_modules(offline):
    windows = "import heldout, sys; sys.modules['fcntl'] = None"
    assert "sync" in offline.heldout("--help", program=["-c", f"{windows}; import heldout.__main__"]).stdout
