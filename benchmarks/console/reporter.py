import json
from typing import Any

from benchmarks.console.bench import Bench

Batch = list[dict[str, Any]]


class Reporter:
    """Posts batches of events to an external run of its own, one for each call. They are encoded beforehand."""

    def __init__(self, bench: Bench, batches: list[Batch]) -> None:
        self.run: str = bench.api.launch(external=True)["id"]
        self._api = bench.api
        self._bodies = iter([(json.dumps(batch).encode(), len(batch)) for batch in batches])

    def send(self) -> None:
        body, events = next(self._bodies)
        answer = self._api.post(f"runs/{self.run}/events/", data=body, headers={"Content-Type": "application/json"})
        if not answer.ok or answer.json()["accepted"] != events:
            raise RuntimeError(f"The console did not accept all {events:,} events: {answer.text[:2000]}")
