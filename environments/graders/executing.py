"""The parts that run code. Each has a process of its own, inside the environment host's sandbox."""

import hashlib
import threading
import weakref
from pathlib import Path
from typing import Any

from environments.graders.grade import GraderFailed, Submission
from environments.graders.process import GraderProcess, TimedOut
from environments.graders.spec import PythonPart

MATH_PROGRAM = Path(__file__).parent / "programs" / "equivalence.py"
MATH_SECONDS = 10.0


class Executor:
    def __init__(self, files: Path) -> None:
        self._files = files
        self._processes: dict[Path, GraderProcess] = {}
        self._lock = threading.Lock()

    def equivalent(self, answer: str, expected: str) -> bool:
        try:
            return bool(self._call(MATH_PROGRAM, "equivalent", {"answer": answer, "expected": expected}, MATH_SECONDS))
        except TimedOut:
            # A tower of powers is the model's doing. As an error, it would drop out of the pass rate.
            return False

    def score(self, part: PythonPart, submission: Submission) -> float:
        value = self._call(self._checked(part), part.function, _arguments(part, submission), part.timeout_seconds)
        if value is None and part.role != "shaping":
            raise GraderFailed(f"{part.function} returned None, so it did not judge this attempt.")
        return value or 0.0

    def _checked(self, part: PythonPart) -> Path:
        path = self._files / f"{part.sha256}.py"
        if path in self._processes:
            return path
        if not (path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == part.sha256):
            raise GraderFailed(f"The file of {part.function} is missing, or is not the one that the recipe names.")
        return path

    def _call(self, path: Path, function: str, row: dict[str, Any], seconds: float) -> float | None:
        with self._lock:
            if path not in self._processes:
                self._processes[path] = GraderProcess(path)
                weakref.finalize(self, self._processes[path].stop)
            return self._processes[path].call(function, row, seconds)


def _arguments(part: PythonPart, submission: Submission) -> dict[str, Any]:
    """One row of what TRL passes."""
    prompt: Any = [dict(message) for message in submission.messages]
    completion: Any = [{"role": "assistant", "content": submission.reply}]
    if part.plain_text:
        prompt, completion = "\n\n".join(message["content"] or "" for message in prompt), submission.reply
    expected = dict.fromkeys(("answer", "solution", "ground_truth"), submission.expected)
    return {
        **expected,
        **submission.columns,
        "expected": submission.expected,
        "prompts": prompt,
        "completions": completion,
    }
