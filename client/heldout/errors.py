from __future__ import annotations


class HeldoutError(Exception):
    """Something that the user can put right. The message names the cause."""


class UnreachableError(HeldoutError):
    """The console gave no usable answer, even after retries."""


class FileChangedError(HeldoutError):
    """A file did not stay as it was while it was being sent."""


class ApiError(HeldoutError):
    """The console said no. `problem` holds its RFC 9457 details."""

    def __init__(self, status: int, problem: dict[str, object]) -> None:
        super().__init__(_sentences(problem) or f"The console answered with status {status}.")
        self.status = status
        self.problem = problem


def _sentences(problem: dict[str, object]) -> str:
    errors = problem.get("errors")
    parts = [part for part in errors if isinstance(part, dict)] if isinstance(errors, list) else []
    return "\n".join(str(part["detail"]) for part in parts or [problem] if part.get("detail"))
