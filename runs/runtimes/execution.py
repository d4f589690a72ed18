"""One job from its preparation to its exit, on a thread, so that nothing slow can delay a deadline."""

import json
import logging
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from heldout.capture.log import Log
from runs.runtimes.capture import Capture
from runs.runtimes.code import place_client, place_code
from runs.runtimes.files import open_inside
from runs.runtimes.folder import RunFolder, write_whole
from runs.runtimes.masking import Masker
from runs.runtimes.messages import Assignment, JobError
from runs.runtimes.registry import job_class

MAX_REASON_CHARACTERS = 2000
# More than the longest secret, so that cutting the sentence cannot leave half of one unmasked.
MAX_FAILURE_BYTES = 256 * 1024
LAST_OUTPUT_SECONDS = 30
logger = logging.getLogger(__name__)


class Execution:
    def __init__(
        self,
        assignment: Assignment,
        folder: RunFolder,
        log: Log,
        secrets: dict[str, str],
        on_output: Callable[[], None] = lambda: None,
        on_exit: Callable[[], None] = lambda: None,
    ) -> None:
        self.job = job_class(assignment.spec.runtime)(assignment, folder, secrets)
        self.masker = Masker(secrets.values())
        self.capture = Capture(folder, log, self.masker, on_output)
        self.started = False
        self.exited = threading.Event()
        self.exit_code: int | None = None
        self._error: str | None = None
        self._folder = folder
        self._log = log
        self._on_exit = on_exit
        self._cancelled = False
        self._starting = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def cancel(self) -> None:
        """Once this returns, the job has either started or never will."""
        with self._starting:
            self._cancelled = True

    def close(self) -> None:
        """Call when the last process is gone."""
        if self.started:
            self.exited.wait(LAST_OUTPUT_SECONDS)
        self.capture.close()

    def failure(self) -> str | None:
        """Why a job that ended by itself has failed, if it has."""
        if self._error is None and self.exit_code == 0:
            return None
        sentence = self._error or self._own_words() or _exit_sentence(self.exit_code or 0)
        return self.masker.sentence(sentence).strip()[:MAX_REASON_CHARACTERS]

    def _run(self) -> None:
        try:
            self._prepare()
            with self._starting:
                if self._cancelled:
                    return
                self.job.start(self.capture.stdout, self.capture.stderr)
                self.started = True
            self.exit_code = self.job.wait()
        except JobError as error:
            self._error = str(error)
        except Exception as error:
            logger.exception("Run %s could not be executed.", self.job.assignment.run_id)
            self._error = f"The worker could not execute the job: {error}."
        finally:
            self.exited.set()
            self._on_exit()

    def _prepare(self) -> None:
        assignment, folder = self.job.assignment, self._folder
        folder.job_file.write_text(json.dumps(assignment.spec.job))
        place_client(folder)
        code = place_code(assignment, folder, self.job.secrets)
        found = {"code": code, **self.job.prepare(self._log)}
        write_whole(folder.provenance, json.dumps(_provenance(assignment) | found))

    def _own_words(self) -> str:
        file = open_inside(self._folder.report, self._folder.failure_file.name)
        if file is not None:
            with file, suppress(OSError):
                return file.read(MAX_FAILURE_BYTES).decode(errors="replace").strip()
        return ""


def _exit_sentence(code: int) -> str:
    name = next((f" ({number.name})" for number in signal.Signals if code == 128 + number), "")
    return f"The command exited with code {code}{name}."


def _provenance(assignment: Assignment) -> dict[str, Any]:
    described = {"name": True, "origin": True, "files": {"__all__": {"path", "sha256", "size"}}}
    return {
        "worker": assignment.worker,
        "runtime": assignment.spec.runtime,
        "gpus": assignment.gpu_ids,
        "inputs": [item.model_dump(include=described) for item in assignment.spec.inputs],  # type: ignore[arg-type]
    }
