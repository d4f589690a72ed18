import json
import signal
from pathlib import Path

import requests

from tests.operations.test_metrics import BEARER, TOKEN, samples
from tests.support.stack import is_alive

COUNTS_UNTIL_TOLD = 'n=0; until [ -e "$GO" ]; do n=$((n+1)); echo "line $n"; sleep 0.2; done; echo "last $n"'
PARTS = ("postgres", "redis", "web", "worker")


def assert_no_line_is_lost(log):
    *lines, last = [line for line in log.splitlines() if line.startswith(("line ", "last "))]
    assert lines == [f"line {n + 1}" for n in range(int(last.split()[1]))]


def test_a_job_goes_on_through_a_restart_and_through_one_that_fails(start_stack, tmp_path):
    stack = start_stack(
        env={"HELDOUT_LOG_FORMAT": "json", "HELDOUT_METRICS_TOKEN": TOKEN, "HELDOUT_WEB_PROCESSES": "2"}
    )
    run = stack.api.launch(command=COUNTS_UNTIL_TOLD, env={"GO": str(tmp_path / "go")})
    stack.api.wait_for_log(run, "line 1")
    before = [stack.pid(part) for part in PARTS]

    (tmp_path / "django_filters.py").write_text("raise ImportError('half installed')")
    assert "half installed" in stack.heldout("restart", env={"PYTHONPATH": str(tmp_path)}).stderr
    assert all(map(is_alive, before))

    restarted = stack.heldout("restart")
    assert restarted.returncode == 0, restarted.stderr
    assert (stack.process.poll(), any(map(is_alive, before))) == (None, False)
    assert stack.api.run(run)["status"] == "running"
    # The new supervisors pass on to jobs any signal that the worker ignores.
    ignored = Path(f"/proc/{stack.pid('worker')}/status").read_text().partition("SigIgn:")[2].split()[0]
    assert not int(ignored, 16) >> (signal.SIGUSR1 - 1) & 1

    # What an operator watches is back too, from both web processes.
    assert {requests.get(f"{stack.url}/readyz").status_code for _ in range(20)} == {200}
    assert (
        samples(requests.get(f"{stack.url}/metrics", headers=BEARER).text)["http_requests_total", "GET", "ready", "200"]
        == 20
    )
    logs = [
        json.loads(line)
        for part in ("web", "worker")
        for line in (stack.folder / f"logs/{part}.log").read_text().splitlines()
    ]
    assert "gunicorn.error" in {line["logger"] for line in logs}
    assert run["id"] in {line.get("run") for line in logs}

    # The new web server cannot be started without its log.
    (stack.folder / "logs/web.log").unlink()
    (stack.folder / "logs/web.log").mkdir()
    stack.process.send_signal(signal.SIGUSR1)
    assert stack.process.wait(180) == 1
    (stack.folder / "logs/web.log").rmdir()
    assert "No `heldout up` is ready" in stack.heldout("restart").stderr

    stack.start()
    (tmp_path / "go").touch()
    assert stack.api.wait(run)["status"] == "succeeded"
    assert_no_line_is_lost(stack.api.log(run))
    assert stack.stop() == 0
    assert stack.processes() == []
