"""What the environment check says."""

from typing import Any, Literal

from pydantic import BaseModel

Result = Literal["passed", "warning", "failed", "skipped"]

NAMES = {
    "right": "Right answers pass",
    "junk": "Empty and junk answers fail",
    "near": "Padded and cut-off answers fail",
    "constant": "A constant answer fails",
    "deterministic": "It is deterministic",
    "distinct": "It has enough distinct tasks",
    "learnable": "The base model has something to learn",
}


class Finding(BaseModel):
    key: str
    name: str
    # Only `failed` makes an environment unsound. `skipped` is not a pass: the question could not be asked.
    result: Result
    detail: str


class CheckReport(BaseModel):
    findings: list[Finding]
    distinct_tasks: int
    # False when the count stopped while new tasks were still coming.
    all_counted: bool

    @property
    def problem(self) -> str | None:
        """Why the environment is unsound, if it is."""
        return " ".join(finding.detail for finding in self.findings if finding.result == "failed") or None


class Family(BaseModel):
    """One generator of tasks, as a survey of its library found it."""

    # The settings that JSON can express, with their defaults.
    settings: dict[str, Any]
    # The library's curriculum, easiest first: for each level, the settings that it changes.
    levels: dict[str, dict[str, Any]]
    executes_replies: bool
    # At the default settings. None if the family could not give its tasks.
    check: CheckReport | None
    # Why it is kept out, if it is.
    unsound: str | None


def finding(key: str, result: Result, detail: str) -> Finding:
    return Finding(key=key, name=NAMES[key], result=result, detail=detail)
