"""The grader parts that run code. Each has a process of its own, inside the environment host's sandbox."""

import hashlib
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from environments.graders.grade import GraderFailed, Submission, with_system_prompt
from environments.graders.spec import PythonPart
from runs.protocol.media import text_in

CALLER = Path(__file__).parent / "programs" / "caller.py"
LOAD_SECONDS = 180.0
WITHOUT_NETWORK = ("unshare", "--user", "--net", "--")

MATH_PROGRAM = Path(__file__).parent / "programs" / "equivalence.py"
MATH_SECONDS = 10.0
# Outside training the state never changes, so that a schedule cannot make the evaluation differ from the baseline.
EVALUATION_STATE = {"global_step": 0, "max_steps": 1, "epoch": 0.0, "num_train_epochs": 1}
# There is one reward process, so it is the main one.
MAIN_PROCESS = {"is_world_process_zero": True, "is_local_process_zero": True}

Score = float | GraderFailed


class TimedOut(GraderFailed):
    pass


class GraderProcess:
    """Calls reward functions in a child process, which is replaced when it hangs or dies."""

    def __init__(self, file: Path, host_has_network: bool) -> None:
        self._file, self._host_has_network = file.absolute(), host_has_network
        self._child: subprocess.Popen[bytes] | None = None
        self._home: tempfile.TemporaryDirectory[str] | None = None
        # A file that cannot be loaded is not tried again for every attempt.
        self._broken: str | None = None

    def call(self, request: dict[str, Any], seconds: float) -> list[float | None] | None:
        """A score for each row, or None if the function takes one row at a time."""
        if self._broken:
            raise GraderFailed(self._broken)
        if self._child is None:
            self._start()
        return self._ask(request, seconds, request["function"])

    def stop(self) -> None:
        if child := self._child:
            import psutil

            with suppress(psutil.Error):
                for descendant in psutil.Process(child.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
            with suppress(OSError), child:
                child.kill()
        if self._home:
            self._home.cleanup()
        self._child = self._home = None

    def _start(self) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="grader-", ignore_cleanup_errors=True)
        # None of the job's secrets.
        variables = {"PATH": os.environ.get("PATH", os.defpath)}
        variables |= {"HOME": self._home.name, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-s", "-B", str(CALLER)]
        if self._host_has_network:
            # The host may reach its environment's server. A grader may reach nothing.
            command = [*WITHOUT_NETWORK, *command]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=self._home.name, env=variables)
        try:
            self._ask({"load": str(self._file)}, LOAD_SECONDS, "Loading the grader")
        except GraderFailed as failure:
            self._broken = str(failure)
            self.stop()
            raise GraderFailed(self._broken) from None

    def _ask(self, request: dict[str, Any], seconds: float, subject: str) -> list[float | None] | None:
        child = self._child
        assert child and child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps({**request, "seconds": seconds}).encode() + b"\n")
            child.stdin.flush()
            if not select.select([child.stdout], [], [], seconds)[0]:
                self.stop()
                raise TimedOut(f"{subject} took longer than {seconds:g} s.")
            response = json.loads(child.stdout.readline())
        except (OSError, ValueError):
            self.stop()
            raise GraderFailed(f"{subject} ended its process, with code {child.returncode}.") from None
        if "error" in response:
            raise GraderFailed(f"{subject} failed: {response['error']}")
        return response["scores"]


class Executor:
    def __init__(self, files: Path, system_prompt: str = "", host_has_network: bool = False) -> None:
        self._files, self._system_prompt, self._host_has_network = files, system_prompt, host_has_network
        self._processes: dict[Path, GraderProcess] = {}
        self._lock = threading.Lock()

    def equivalent(self, answer: str, expected: str) -> bool:
        request = {"function": "equivalent", "rows": [{"trl": {"answer": answer, "expected": expected}}]}
        try:
            return self._call(MATH_PROGRAM, request, MATH_SECONDS) == [1]
        except TimedOut:
            # A tower of powers is the model's doing. As an error, it would drop out of the pass rate.
            return False

    def scores(self, part: PythonPart, group: Sequence[Submission]) -> list[Score]:
        """One call for the whole group. A reply on which the function fails costs the others nothing."""
        together = self._together(part, group)
        if isinstance(together, list):
            return together
        if len(group) == 1:
            return [together or GraderFailed(f"{part.function} gave no score.")]
        alone = [score for submission in group for score in self.scores(part, [submission])]
        sound = [place for place, score in enumerate(alone) if not isinstance(score, GraderFailed)]
        if together is None or len(sound) < 2:
            return alone
        # A score may depend on the rest of the group, so those that were given alone do not stand.
        again = together if len(sound) == len(group) else self._together(part, [group[place] for place in sound])
        if again is not None:
            for index, place in enumerate(sound):
                alone[place] = again[index] if isinstance(again, list) else again
        return alone

    def _together(self, part: PythonPart, group: Sequence[Submission]) -> list[Score] | GraderFailed | None:
        """None if the function takes one attempt at a time."""
        request = {
            "function": part.function,
            "rows": [{"trl": self._trl_row(part, each), "verl": _verl_row(each)} for each in group],
            "trainer_state": MAIN_PROCESS | dict(group[0].trainer_state or EVALUATION_STATE),
        }
        try:
            values = self._call(self._checked(part), request, part.timeout_seconds * len(group))
        except GraderFailed as failure:
            return failure
        unjudged = GraderFailed(f"{part.function} returned None, so it did not judge this attempt.")
        for_none: Score = 0.0 if part.role == "shaping" else unjudged
        return None if values is None else [for_none if value is None else value for value in values]

    def _checked(self, part: PythonPart) -> Path:
        for path in (self._files / f"{part.sha256}{suffix}" for suffix in (".py", ".zip")):
            if path in self._processes:
                return path
            if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == part.sha256:
                return path
        raise GraderFailed(f"The file of {part.function} is missing, or is not the one that the recipe names.")

    def _call(self, path: Path, request: dict[str, Any], seconds: float) -> list[float | None] | None:
        with self._lock:
            if path not in self._processes:
                self._processes[path] = GraderProcess(path, self._host_has_network)
                weakref.finalize(self, self._processes[path].stop)
            return self._processes[path].call(request, seconds)

    def _trl_row(self, part: PythonPart, submission: Submission) -> dict[str, Any]:
        prompt: Any = [dict(message) for message in submission.messages]
        # The import moves the column that holds the question into the prompt.
        question = dict.fromkeys(("question", "problem"), text_in(prompt[-1]["content"])) if prompt else {}
        if part.with_system_prompt:
            prompt = with_system_prompt(prompt, self._system_prompt)
        completion: Any = [{"role": "assistant", "content": submission.reply}]
        if part.plain_text:
            prompt, completion = "\n\n".join(text_in(message["content"]) for message in prompt), submission.reply
        return {
            **question,
            **dict.fromkeys(("answer", "solution", "ground_truth"), submission.expected),
            **submission.columns,
            "expected": submission.expected,
            "prompts": prompt,
            "completions": completion,
            "completion_ids": submission.token_ids,
        }


def _verl_row(submission: Submission) -> dict[str, Any]:
    """From a dataset in verl's own layout, or else from the nearest that the task has."""
    columns = submission.columns
    reward_model, extra_info, answer = (columns.get(name) for name in ("reward_model", "extra_info", "answer"))
    truths = (
        reward_model.get("ground_truth") if isinstance(reward_model, dict) else None,
        columns.get("ground_truth"),
        # As text, this column is a worked solution, from which the import took the expected answer.
        None if isinstance(answer, str) else answer,
        submission.expected,
    )
    return {
        "data_source": columns.get("data_source"),
        "solution_str": submission.reply,
        "ground_truth": next(truth for truth in truths if truth is not None),
        "extra_info": {**(extra_info if isinstance(extra_info, dict) else columns), "num_turns": None},
    }
