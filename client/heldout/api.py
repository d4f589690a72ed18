"""A client for the console's REST API. Every call can be retried without happening twice."""

from __future__ import annotations

import hashlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from heldout import hub
from heldout.capture.lines import EventBuffer
from heldout.errors import HeldoutError
from heldout.files import grader_content
from heldout.reporting import event_line, to_json
from heldout.transport import FileBody, Transport, blocks, decoded, find_connection

Json = dict[str, Any]
JSON_LINES = "application/x-ndjson"
BATCH_BYTES = 4 * 1024 * 1024
BATCH_EVENTS = 5000
LOG_PAGE_BYTES = 8 * 1024 * 1024
POLL_SECONDS = 1


def is_over(run: Json) -> bool:
    """A lost run may never be heard from again, so nobody waits for its evidence."""
    return bool(run["concluded_at"]) or run["status"] == "lost"


class Client:
    """`url` and `token` default to HELDOUT_URL and HELDOUT_TOKEN, else to the file that `heldout up` wrote."""

    def __init__(
        self, url: str | None = None, token: str | None = None, *, retry_seconds: float = 60, timeout: float = 300
    ) -> None:
        self._connection = find_connection(url, token)
        self._transport = Transport(self._connection, retry_seconds, timeout)

    def get(self, path: str, **query: Any) -> Json:
        return self._transport.send("GET", _address(path, query), decoded)

    def rows(self, path: str, **query: Any) -> Iterator[Json]:
        """Every row of a list, page after page."""
        page = self.get(path, **query)
        yield from page["results"]
        while page["next"]:
            # Behind a proxy the console may not know its own address, so only the query is taken from it.
            page = self.get(f"{path}?{urlsplit(page['next']).query}")
            yield from page["results"]

    def post(self, path: str, body: Any = None, *, idempotency_key: str | None = None) -> Json:
        key = quote(idempotency_key, safe="!#$&'()*+,/:;=?@[] ") if idempotency_key else uuid.uuid4().hex
        headers = {"Content-Type": "application/json", "Idempotency-Key": key}
        return self._transport.send("POST", path, decoded, to_json({} if body is None else body).encode(), headers)

    def send(self, method: str, path: str, data: bytes | Path, content_type: str, /, **query: Any) -> Json:
        """A request whose body is bytes or a file, which is streamed."""
        send = partial(self._transport.send, method, _address(path, query), decoded)
        if isinstance(data, bytes):
            return send(data, {"Content-Type": content_type})
        with data.open("rb") as file:
            body = FileBody(file, os.fstat(file.fileno()).st_size)
            return send(body, {"Content-Type": content_type, "Content-Length": str(body.size)})

    def dependents(self, path: str) -> Json:
        """What deleting the run, recipe, task set, grader or upload at this path, such as `runs/ID/`, would touch."""
        return self.get(f"{path}dependents/")

    def delete(self, path: str, *, force: bool = False) -> None:
        """Deletes permanently. With `force`, even if ended runs depend on it."""
        self._transport.send("DELETE", _address(path, {"force": force or None}), decoded)

    def download(self, path: str, to: str | Path, *, sha256: str | None = None, **query: Any) -> Json:
        """`to` is replaced only by a whole file. Returns its path, size and SHA-256."""
        target = Path(to)
        partial_file = target.with_name(f".heldout-{uuid.uuid4().hex}.part")
        try:
            digest = self._transport.send("GET", _address(path, query), partial(_save, partial_file))
            if sha256 not in (None, digest):
                raise HeldoutError(f"What the console sent for {target} does not match its recorded SHA-256.")
            partial_file.replace(target)
        finally:
            partial_file.unlink(missing_ok=True)
        return {"path": str(target), "size": target.stat().st_size, "sha256": digest}

    def launch(self, body: Mapping[str, Any], *, idempotency_key: str | None = None) -> Json:
        return self.post("runs/", body, idempotency_key=idempotency_key)

    def preview(self, body: Mapping[str, Any]) -> Json:
        """What a launch would cost, whether it fits a worker's memory, and what stands in its way."""
        return self.post("runs/preview/", body)

    def run(self, run_id: str) -> Json:
        return self.get(f"runs/{run_id}/")

    def link(self, run_id: str) -> str:
        return f"{self._connection.url}/runs/{run_id}/"

    def stop(self, run_id: str) -> Json:
        return self.post(f"runs/{run_id}/stop/")

    def comparison(self, run_id: str) -> Json:
        return self.get(f"runs/{run_id}/comparison/")

    def validation(self, run_id: str) -> Json:
        """The validation score of each checkpoint so far, with its interval."""
        return self.get(f"runs/{run_id}/validation/")

    def attempts(self, run_id: str, **filters: Any) -> Iterator[Json]:
        """Such as `q="sys.exit", outcome="failed", ordering="-reward"`. `attempt` gives one's transcript."""
        return self.rows(f"runs/{run_id}/attempts/", **filters)

    def attempt(self, run_id: str, seq: int) -> Json:
        return self.get(f"runs/{run_id}/attempts/{seq}/")

    def export_attempts(self, run_id: str, to: str | Path, *, transcripts: bool = False, **filters: Any) -> Json:
        """As CSV if the file's name ends so, and otherwise as JSON lines."""
        kind = "csv" if Path(to).suffix.lower() == ".csv" else "jsonl"
        return self.download(f"runs/{run_id}/attempts.{kind}", to, transcripts=transcripts, **filters)

    def group(self, run_id: str, seq: int) -> Json:
        """The group of this attempt, with rewards and advantages."""
        return self.get(f"runs/{run_id}/attempts/{seq}/group/")

    def task_history(self, run_id: str, task_id: str, environment: str | None = None) -> Json:
        return self.get(f"runs/{run_id}/task/", task_id=task_id, environment=environment)

    def reward_parts(self, run_id: str) -> list[Json]:
        return self.get(f"runs/{run_id}/reward-parts/")["results"]

    def findings(self, run_id: str) -> Json:
        """`results` has signs of reward hacking, with examples. `checks` says which could be looked for."""
        return self.get(f"runs/{run_id}/findings/")

    def metrics(self, run_ids: Iterable[str], name: str, phase: str | None = None) -> list[Json]:
        """One metric of up to 50 runs: a series for each, thinned to at most 1,000 points that keep its spikes."""
        return self.get("metrics/", run=list(run_ids), name=name, phase=phase)["results"]

    def save_chart_view(self, name: str, run_ids: Iterable[str], *, replace: bool = False, **view: Any) -> Json:
        """`view` takes the Charts page's parameters, such as `smooth=0.9, group="lr"`. The answer has its `link`."""
        query = urlencode({"run": list(run_ids), **view}, True)
        return self.post("chart-views/", {"name": name, "query": query, "replace": replace})

    def chart_views(self) -> list[Json]:
        return list(self.rows("chart-views/"))

    def watch(self, run_id: str) -> Iterator[Json]:
        """The run, once a second, until its evidence is sealed or it is lost."""
        while not is_over(run := self.run(run_id)):
            yield run
            time.sleep(POLL_SECONDS)
        yield run

    def wait(self, run_id: str) -> Json:
        return next(run for run in self.watch(run_id) if is_over(run))

    def log(self, run_id: str, start: int, end: int) -> Iterator[bytes]:
        """The log's bytes from `start` up to `end`, which is at most the run's `log_size`."""
        for offset in range(start, end, LOG_PAGE_BYTES):
            wanted = {"Range": f"bytes={offset}-{min(offset + LOG_PAGE_BYTES, end) - 1}"}
            yield self._transport.send("GET", f"runs/{run_id}/logs/", _whole, headers=wanted)

    def start_chat(self, run_id: str, **limits: Any) -> Json:
        """Has a worker hold the run's base and trained model. Returns the billed run that does, which `stop` ends.

        `limits` are `spending_limit`, `time_limit` and `idle_timeout`.
        """
        return self.post(f"runs/{run_id}/chat/", limits)

    def chat(self, run_id: str, message: str, conversation: str | None = None, environment: str | None = None) -> Json:
        """Waits for the `base` and the `trained` reply. Pass the answer's `conversation` to go on."""
        route = f"runs/{run_id}/chat/turns/"
        turn = self.post(route, {"message": message, "conversation": conversation, "environment": environment})
        while turn["status"] == "waiting":
            time.sleep(POLL_SECONDS)
            turn = self.get(f"{route}{turn['id']}/")
        if not turn["trained"]:
            raise HeldoutError(f"The chat ended before it answered: {self.run(turn['chat'])['reason']}")
        return turn

    def chat_turns(self, run_id: str, conversation: str | None = None) -> Iterator[Json]:
        return self.rows(f"runs/{run_id}/chat/turns/", conversation=conversation)

    def push(self, run_id: str, repo: str, *, public: bool = False) -> Json:
        """Uploads the run's model, card and evidence to `OWNER/NAME` on the Hub. It needs `huggingface_hub`."""

        def fetch(folder: Path) -> Json:
            # An export checks all the evidence again, so the card comes after it.
            self.download(f"runs/{run_id}/evidence/", folder / "bundle", outputs=False)
            about = self.get(f"runs/{run_id}/model/hub/", repo=repo)
            (folder / "bundle").rename(folder / Path(about["bundle"]).name)
            (folder / "README.md").write_text(about["card"], encoding="utf-8")
            for file in about["files"]:
                route = f"runs/{run_id}/outputs/{quote(file['path'])}"
                self.download(route, folder / Path(file["name"]).name, sha256=file["sha256"])
            return {name: about[name] for name in ("run", "verdict", "summary")}

        return hub.push(repo, public, fetch)

    def upload(self, path: str | Path) -> Json:
        return self.send("POST", "uploads/", Path(path), "application/octet-stream", name=Path(path).name)

    def add_endpoint(self, name: str, url: str, model: str, **fields: Any) -> Json:
        """An OpenAI-compatible server. `fields` are `input_price`, `output_price` and perhaps `secret`."""
        return self.post("endpoints/", {"name": name, "url": url, "model": model, **fields})

    def upload_grader(self, path: str | Path, *others: str | Path) -> Json:
        """A file of reward functions, with the files beside it that it imports, and with `others`."""
        content = grader_content(Path(path), list(map(Path, others)))
        return self.send("POST", "graders/", content, "application/octet-stream", name=Path(path).name)

    def check_grader(
        self, replies: Iterable[Mapping[str, Any]], grader: Any = None, model: Any = None, **limits: Any
    ) -> Json:
        """Try a grader on replies, each with `reply`, `expected` and perhaps `outcome`, and wait for the results."""
        check = self.post("grader-checks/", {"replies": list(replies), "grader": grader, "model": model, **limits})
        while check["status"] == "working":
            time.sleep(POLL_SECONDS)
            check = self.get(f"grader-checks/{check['id']}/")
        if check["problem"]:
            raise HeldoutError(check["problem"])
        return check

    def send_events(self, run_id: str, events: Iterable[Mapping[str, Any]]) -> Json:
        """Report an external run's events, in batches. A rejection's `index` is its place among `events`."""
        total: Json = {"accepted": 0, "duplicates": 0, "rejected": []}
        spool, offset, first = uuid.uuid4().hex, 0, 0
        for lines in _batches(events):
            data = b"".join(lines)
            receipt = self.send("POST", f"runs/{run_id}/events/", data, JSON_LINES, spool=spool, offset=offset)
            total["accepted"] += receipt["accepted"]
            total["duplicates"] += receipt["duplicates"]
            total["rejected"] += [{**each, "index": first + each["index"]} for each in receipt["rejected"]]
            offset, first = offset + len(data), first + len(lines)
        return total

    def send_output(self, run_id: str, name: str, path: str | Path, **facts: Any) -> Json:
        """Stores a file as an output of an external run. `facts` may give `written_at` and `writing`."""
        route = f"runs/{run_id}/output-file/"
        return self.send("PUT", route, Path(path), "application/octet-stream", path=name, **facts)

    def unstored_files(self, run_id: str) -> Json:
        """What the job made that is not among its outputs, and until when its worker keeps it."""
        return self.get(f"runs/{run_id}/unstored/")

    def store_files(self, run_id: str, patterns: Iterable[str] = ()) -> Json:
        """Has the worker store those files, or all, as outputs. Waits for that, and returns what it still keeps."""
        unstored = self.post(f"runs/{run_id}/unstored/", {"patterns": list(patterns)})
        while unstored["storing"] and unstored["worker_online"]:
            time.sleep(POLL_SECONDS)
            unstored = self.unstored_files(run_id)
        return unstored

    def discard_files(self, run_id: str) -> None:
        self.delete(f"runs/{run_id}/unstored/")

    def heartbeat(self, run_id: str) -> Json:
        """`stop` in the answer is true once someone has pressed Stop."""
        return self.post(f"runs/{run_id}/heartbeat/")

    def finish(self, run_id: str, status: str = "succeeded", **fields: Any) -> Json:
        return self.post(f"runs/{run_id}/finish/", {"status": status, **fields})


def _address(path: str, query: Mapping[str, Any]) -> str:
    given = {name: str(value).lower() if isinstance(value, bool) else value for name, value in query.items()}
    text = urlencode({name: value for name, value in given.items() if value is not None}, True, errors="replace")
    return f"{path}?{text}" if text else path


def _whole(response: HTTPResponse) -> bytes:
    return b"".join(blocks(response))


def _save(path: Path, response: HTTPResponse) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for block in blocks(response):
            digest.update(block)
            file.write(block)
    return digest.hexdigest()


def _batches(events: Iterable[Mapping[str, Any]]) -> Iterator[list[bytes]]:
    lines: list[bytes] = []
    size = 0
    for event in events:
        buffer = EventBuffer()
        buffer.add(event_line(event).encode())
        lines.append(buffer.line() + b"\n")
        size += len(lines[-1])
        if size >= BATCH_BYTES or len(lines) == BATCH_EVENTS:
            yield lines
            lines, size = [], 0
    if lines:
        yield lines
