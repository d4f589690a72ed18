"""The base class of the runtimes, and what they share: a sandbox's mounts and its first process."""

import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from heldout.capture.log import Log
from runs.protocol.spec import WORKER_PYTHON
from runs.runtimes.folder import Assignment, RunFolder

# What a finished command leaves running, such as a `tee`, gets this long to end by itself before SIGTERM.
LINGER_SECONDS = 1
_AFTER_SETUP = """{setup} || {{
  code=$?
  [ -s "$HELDOUT_FAILURE" ] || echo "The set-up command exited with code $code." >"$HELDOUT_FAILURE"
  exit $code
}}
exec "$@"
"""

ROOT = "/heldout"
# A namespace ends with its first process. A wrapper script usually dies at once on SIGTERM, which would take the
# trainer with it in the middle of a checkpoint. So this goes first: it passes SIGTERM to all, and outlives them.
# SIGUSR2 ends it at once, since the kernel keeps SIGKILL from a first process unless another process sent it.
_FIRST_PROCESS = f"""
stop() {{ [ -n "$stopping" ] || {{ stopping=1; kill -TERM -1 2>/dev/null; }}; }}
others() {{ kill -0 -1 2>/dev/null; }}
linger() {{ tenths=$(($1 * 10)); while [ $tenths -gt 0 ] && others; do sleep 0.1; tenths=$((tenths - 1)); done; }}
grace=$1; stopping=; shift
"$@" &
job=$!
trap 'interrupted=1; stop' TERM
trap 'exit 137' USR2
exec 2>/dev/null
while interrupted=; wait $job; code=$?; [ -n "$interrupted" ] && kill -0 $job 2>/dev/null; do :; done
[ -z "$interrupted" ] || {{ wait $job; late=$?; [ $late = 127 ] || code=$late; }}
linger {LINGER_SECONDS}; stop; linger $grace
exit $code
"""


class Job(ABC):
    """`prepare`, `start` and `wait` are called in turn by one thread, and the others by another, at any time."""

    def __init__(self, assignment: Assignment, folder: RunFolder, secrets: dict[str, str]) -> None:
        self.assignment = assignment
        self.spec = assignment.spec
        self.folder = folder
        self.secrets = secrets

    def prepare(self, log: Log) -> dict[str, Any]:
        """The slow part of starting. Returns what belongs in the run's provenance."""
        return {}

    @abstractmethod
    def start(self, stdout: int, stderr: int) -> None: ...

    @abstractmethod
    def wait(self) -> int:
        """The command's exit code, which is 128 + N after signal N, as in a shell."""

    @abstractmethod
    def terminate(self) -> None:
        """Sends each process SIGTERM, once. It is called again and again until the job is gone."""

    @abstractmethod
    def is_over_memory(self) -> bool: ...

    def hidden_disk_usage(self) -> int:
        """Bytes that the job holds outside the run's folder."""
        return 0

    def command(self, python: str) -> list[str]:
        """One shell runs the set-up and then becomes the command, so both share a sandbox and its limits."""
        command = _with_python(self.spec.command, python)
        if not self.spec.setup_command:
            return command
        script = _AFTER_SETUP.format(setup=shlex.join(_with_python(self.spec.setup_command, python)))
        return ["/bin/sh", "-c", script, "sh", *command]


def _with_python(command: list[str], python: str) -> list[str]:
    return [python, *command[1:]] if command[0] == WORKER_PYTHON else command


class Mount(NamedTuple):
    source: Path
    target: str
    writable: bool = False


class Layout:
    def __init__(self, assignment: Assignment, folder: RunFolder) -> None:
        self._assignment = assignment
        self._folder = folder

    def seen_as(self, path: Path) -> str:
        if path == self._assignment.cache:
            return f"{ROOT}/cache"
        return "/tmp" if path == self._folder.temporary else f"{ROOT}/{path.relative_to(self._folder.root)}"

    def mounts(self) -> list[Mount]:
        folder, assignment = self._folder, self._assignment
        readable = (folder.inputs, folder.resume, folder.client, folder.job_file)
        mounts = [Mount(path, self.seen_as(path), True) for path in (*folder.writable, assignment.cache)]
        mounts += [Mount(path, self.seen_as(path), False) for path in readable if path.exists()]
        for name, source in assignment.folders.items():
            (folder.inputs / name).mkdir(exist_ok=True)
            mounts.append(Mount(source, self.seen_as(folder.inputs / name), False))
        return mounts


def under_first_process(command: list[str], grace_seconds: int) -> list[str]:
    return ["/bin/sh", "-c", _FIRST_PROCESS, "sh", str(grace_seconds), *command]
