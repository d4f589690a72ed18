"""Source that runs a framework's own runner, in its package, on replies that were recorded in Heldout.

Each is given `scripts`, the replies by the first user message. It runs twice, and prints the second run's seconds and
the rewards by that message.
"""

import subprocess
from pathlib import Path

MODEL = """
import json, sys, threading, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

given = json.load(sys.stdin)

class Model(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        roles = [message["role"] for message in request["messages"]]
        message = given["scripts"][request["messages"][roles.index("user")]["content"]][roles.count("assistant")]
        choice = {"index": 0, "finish_reason": "tool_calls" if message.get("tool_calls") else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        body = {"id": "a", "created": 0, "model": "scripted", "usage": usage}
        if request.get("stream"):
            calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", ()))]
            delta = message | {"tool_calls": calls}
            chunk = {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
            kind, text = "text/event-stream", f"data: {json.dumps(body | chunk)}\\n\\ndata: [DONE]\\n\\n"
        else:
            whole = {"object": "chat.completion", "choices": [choice | {"message": message}]}
            kind, text = "application/json", json.dumps(body | whole)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass

ThreadingHTTPServer.request_queue_size = 256
server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}/v1"

def report(run):
    run()
    began = time.perf_counter()
    rewards = run()
    print("\\n" + json.dumps({"seconds": time.perf_counter() - began, "rewards": rewards}), flush=True)
    os._exit(0)

import os, random
os.chdir("/package")
random.seed(0)
"""

VERIFIERS_CLASSIC = f"""{MODEL}
import asyncio
import verifiers as vf
from verifiers.types import ClientConfig

env = vf.load_environment(given["name"])
first = lambda prompt: next(message["content"] for message in prompt if message["role"] == "user")
rows = {{first(row["prompt"]): row for row in env.get_dataset() if first(row["prompt"]) in given["scripts"]}}

def run():
    client, quiet = ClientConfig(api_base_url=url, api_key_var="NO_KEY"), lambda *_: None
    done = asyncio.run(env.generate(list(rows.values()), client, "scripted", on_start=quiet, on_progress=quiet))
    return {{first(output["prompt"]): output["reward"] for output in done["outputs"]}}

report(run)
"""

VERIFIERS_TASKSET = f"""{MODEL}
import asyncio, tempfile
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig

def run():
    agent = {{"harness": {{"id": "null"}}, "runtime": {{"type": "subprocess"}}}}
    config = EvalConfig.model_validate({{
        "env": {{"taskset": {{"id": given["name"]}} | given["args"], "agent": agent}},
        "model": "scripted",
        "client": {{"type": "eval", "base_url": url, "api_key_var": "NO_KEY"}},
        "select": {{"limit": len(given["scripts"])}},
        "output_dir": tempfile.mkdtemp(),
        "push": False,
        "rich": None,
    }})
    traces = [episode.traces[0] for episode in asyncio.run(run_eval(config))]
    assert all(trace.ok for trace in traces), [trace.errors for trace in traces]
    first = lambda trace: next(message.content for message in trace.messages if message.role == "user")
    return {{first(trace): trace.reward for trace in traces}}

report(run)
"""

INSPECT = f"""{MODEL}
import tempfile
from inspect_ai import eval
from inspect_ai.scorer import value_to_float

def run():
    os.environ["LOCAL_API_KEY"] = "none"
    options = {{"model_base_url": url, "log_dir": tempfile.mkdtemp(), "display": "none"}}
    [log] = eval(given["name"], model="openai-api/local/scripted", limit=len(given["scripts"]), **options)
    assert log.status == "success", log.error
    first = lambda sample: next(message.text for message in sample.messages if message.role == "user")
    return {{first(each): value_to_float()(next(iter(each.scores.values())).value) for each in log.samples}}

report(run)
"""


def first_question(episode):
    return next(message["content"] for message in episode.messages if message["role"] == "user")


def scripts_of(episodes):
    return {first_question(episode): [reply.message for reply in episode.replies] for episode in episodes}


def copy_from(checkout, revision, path, into):
    """A file or folder of the repository, unchanged."""
    git = ["git", "-C", checkout]
    names = subprocess.check_output([*git, "ls-tree", "-r", "--name-only", revision, path], text=True).splitlines()
    assert names, f"{revision} has no {path}."
    for name in names:
        target = into / Path(name).relative_to(Path(path).parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(subprocess.check_output([*git, "show", f"{revision}:{name}"]))
