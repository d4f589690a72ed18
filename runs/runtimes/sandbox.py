"""What the runtimes share: the folders that a sandbox sees, and the first process of a job's PID namespace."""

from pathlib import Path
from typing import NamedTuple

from runs.runtimes.folder import RunFolder
from runs.runtimes.job import LINGER_SECONDS
from runs.runtimes.messages import Assignment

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
