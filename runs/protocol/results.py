"""One attempt as evidence holds it, and the digest that a job and the evidence check both compute."""

import hashlib
from typing import Any

from pydantic import BaseModel

from runs.protocol.digests import digest_of
from runs.protocol.events import Grading, Usage
from runs.protocol.vocabulary import Outcome, Phase


class ResultRow(BaseModel):
    phase: Phase
    task_id: str
    attempt: int = 1
    step: int | None = None
    harness: str | None = None
    group: str | None = None
    source: str | None = None
    # None while the attempt is unfinished.
    outcome: Outcome | None = None
    reward: float | None = None
    grading: Grading | None = None
    usage: Usage | None = None


def reply_digest(reply: Any) -> str:
    return hashlib.sha256(reply.encode()).hexdigest() if isinstance(reply, str) else digest_of(reply)


class ResultsDigest:
    """The sum of the rows' SHA-256 hashes, modulo 2^256, so that neither order nor count needs memory."""

    def __init__(self) -> None:
        self.attempts = 0
        self._sum = 0

    def add(self, row: ResultRow) -> None:
        grading = row.grading or Grading()
        # The reward goes in as text of 17 significant digits, which other languages can reproduce exactly.
        reward = None if row.reward is None else f"{row.reward + 0.0:.16e}"
        identity = [row.phase, row.task_id, row.attempt, row.step, row.harness, row.group]
        judged = [grading.task, grading.expected, grading.answer, grading.truncated, grading.reply_sha256]
        self._sum = (self._sum + int(digest_of([*identity, row.outcome, reward, *judged]), 16)) % 2**256
        self.attempts += 1

    def hexdigest(self) -> str:
        return f"{self._sum:064x}"
