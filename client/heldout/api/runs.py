"""Launching runs, following them, and fetching their files."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from http.client import HTTPResponse
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from heldout import hub
from heldout.api.requests import LARGEST_PAGE, POLL_SECONDS, Requests
from heldout.api.types import (
    Json,
    Labels,
    Limits,
    Output,
    Preview,
    Run,
    RunFilters,
)
from heldout.errors import HeldoutError
from heldout.reporting import to_json
from heldout.transport import blocks

if TYPE_CHECKING:
    from typing_extensions import Unpack

LOG_PAGE_BYTES = 8 * 1024 * 1024


def is_over(run: Json) -> bool:
    """A lost run may never be heard from again, so nobody waits for its evidence."""
    return bool(run["concluded_at"]) or run["status"] == "lost"


class Runs(Requests):
    def launch(self, body: Mapping[str, Any], *, idempotency_key: str | None = None) -> Run:
        return self.post("runs/", body, idempotency_key=idempotency_key)

    def preview(self, body: Mapping[str, Any]) -> Preview:
        """What a launch would cost, whether it fits a worker's memory, and what stands in its way."""
        return self.post("runs/preview/", body)

    def runs(self, **filters: Unpack[RunFilters]) -> list[Run]:
        """Newest first."""
        return list(self.rows("runs/", **filters))

    def run(self, run_id: str) -> Run:
        return self.get(f"runs/{run_id}/")

    def link(self, run_id: str) -> str:
        return f"{self._connection.url}/runs/{run_id}/"

    def stop(self, run_id: str) -> Run:
        return self.post(f"runs/{run_id}/stop/")

    def resume(self, run_id: str, **limits: Unpack[Limits]) -> Run:
        """A new, linked run that starts from this one's outputs."""
        return self.post(f"runs/{run_id}/resume/", limits)

    def annotate(self, run_id: str, *, archived: bool | None = None, **labels: Unpack[Labels]) -> Run:
        body = to_json({**labels, "archived": archived}).encode()
        return self.send("PATCH", f"runs/{run_id}/", body, "application/json")

    def watch(self, run_id: str) -> Iterator[Run]:
        """The run, once a second, until its evidence is sealed or it is lost."""
        while not is_over(run := self.run(run_id)):
            yield run
            time.sleep(POLL_SECONDS)
        yield run

    def wait(self, run_id: str) -> Run:
        return next(run for run in self.watch(run_id) if is_over(run))

    def log(self, run_id: str, start: int, end: int) -> Iterator[bytes]:
        """The log's bytes from `start` up to `end`, which is at most the run's `log_size`."""
        for offset in range(start, end, LOG_PAGE_BYTES):
            wanted = {"Range": f"bytes={offset}-{min(offset + LOG_PAGE_BYTES, end) - 1}"}
            yield self._transport.send("GET", f"runs/{run_id}/logs/", _whole, headers=wanted)

    def outputs(self, run_id: str) -> list[Output]:
        return list(self.rows(f"runs/{run_id}/outputs/", limit=LARGEST_PAGE))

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

    def start_chat(self, run_id: str, **limits: Any) -> Run:
        """Has a worker hold the run's base and trained model. Returns the billed run that does, which `stop` ends.

        `limits` are `spending_limit`, `time_limit` and `idle_timeout`.
        """
        return self.post(f"runs/{run_id}/chat/", limits)

    def chat(
        self,
        run_id: str,
        message: str,
        conversation: str | None = None,
        environment: str | None = None,
        files: Iterable[str | Path] = (),
    ) -> Json:
        """Waits for the `base` and the `trained` reply. Pass the answer's `conversation` to go on."""
        route = f"runs/{run_id}/chat/turns/"
        body = {"message": message, "conversation": conversation, "environment": environment}
        turn = self.post(route, {**body, "files": [self.upload(path)["id"] for path in files]})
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

        def fetch(folder: Path) -> dict[str, Any]:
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


def _whole(response: HTTPResponse) -> bytes:
    return b"".join(blocks(response))
