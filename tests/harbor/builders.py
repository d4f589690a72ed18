"""Harbor task folders and job folders, as mappings from path to content."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from environments.harbor.folders import read_task

REWARD = "/logs/verifier/reward.txt"
TASK = {
    "instruction.md": "Copy in.txt to out.txt.\n",
    "task.toml": 'version = "1.0"\n[verifier]\ntimeout_sec = 120.0\n',
    "environment/Dockerfile": "FROM ubuntu:24.04\nWORKDIR /app\nCOPY in.txt .\n",
    "environment/in.txt": "plum\n",
    "tests/test.sh": f"#!/bin/sh\nif cmp -s in.txt out.txt; then echo 1; else echo 0; fi > {REWARD}\n",
    "solution/solve.sh": "#!/bin/sh\ncp in.txt out.txt\n",
}
STEPS = {
    "instruction.md": None,
    "task.toml": '[[steps]]\nname = "one"\nmin_reward = 1\n[[steps]]\nname = "two"\n',
    "steps/two/workdir/setup.sh": "echo set up > given",
    **{f"steps/{name}/instruction.md": f"Make the file {name}." for name in ("one", "two")},
    **{f"steps/{name}/solution/solve.sh": f"touch {name}" for name in ("one", "two")},
    **{f"steps/{name}/tests/test.sh": f"ls {name} | wc -l > {REWARD}" for name in ("one", "two")},
}
# Prints the status of each URL that follows it.
FETCH = """python3 -c '
import sys, urllib.request
for url in sys.argv[1:]:
    try: print(urllib.request.urlopen(url, timeout=60).status)
    except OSError as error: print(getattr(error, "code", "unreachable"))
'"""


def task(changes=None, name=""):
    """A change to None removes the file."""
    files = {path: text for path, text in (TASK | (changes or {})).items() if text is not None}
    return {
        f"{name}/{path}".lstrip("/"): text if isinstance(text, bytes) else text.encode() for path, text in files.items()
    }


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def read(folder, changes=None, **checked):
    """By default as a check stores it where the operator gives tasks no network."""
    return read_task(write(folder, task(changes)), folder, "copy").model_copy(update={"networked": False} | checked)


class _Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response_only(200)
        self.end_headers()

    do_POST = do_DELETE = do_GET


@contextmanager
def serving(host):
    """The URL of a server that answers 200."""
    with HTTPServer((host, 0), _Answer) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://{host}:{server.server_port}/"
        finally:
            server.shutdown()


TRAJECTORY = {
    "schema_version": "ATIF-v1.8",
    "agent": {"name": "pi", "version": "0.73.1"},
    "steps": [
        {"step_id": 1, "source": "user", "message": "List the files."},
        {
            "step_id": 2,
            "source": "agent",
            "message": "",
            "tool_calls": [{"tool_call_id": "c1", "function_name": "bash", "arguments": {"command": "ls"}}],
            "observation": {"results": [{"source_call_id": "c1", "content": "a.txt"}]},
        },
        {"step_id": 3, "source": "agent", "message": "There is one.", "reasoning_content": "I saw it."},
    ],
}


def trial(name, reward, exception=None, ending="abc", job="job", agent="pi", model="small", **config):
    """With a reward of None, the verifier gave none."""
    trial_name, path = f"{name}__{ending}", {"path": f"tasks/{name}"}
    config = {"task": path, "trial_name": trial_name, "agent": {"name": agent, "model_name": f"lab/{model}"}} | config
    raised = {"exception_message": "It broke.", "exception_traceback": "", "occurred_at": "2026-01-01T10:00:01"}
    result = {
        "task_name": name,
        "trial_name": trial_name,
        "trial_uri": f"file:///jobs/{trial_name}",
        "task_id": path,
        "task_checksum": "0123456789abcdef",
        "config": config,
        "agent_info": {"name": agent, "version": "0.73.1", "model_info": {"name": model, "provider": "lab"}},
        "agent_result": {"n_input_tokens": 900, "n_output_tokens": 40},
        "verifier_result": None if reward is None else {"rewards": {"reward": reward}},
        "exception_info": exception and {"exception_type": exception, **raised},
        "started_at": "2026-01-01T10:00:00Z",
        "finished_at": "2026-01-01T10:00:02Z",
    }
    files = {"config.json": config, "result.json": result, "agent/trajectory.json": TRAJECTORY}
    return {f"{job}/{trial_name}/{path}": json.dumps(content).encode() for path, content in files.items()}
