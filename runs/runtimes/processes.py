"""Process control: finding and ending all of a run's processes, even detached ones, and starting quickly."""

import ctypes
import fcntl
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import psutil

RUN_VARIABLE = "HELDOUT_RUN_ID"
_UNSHARE = [shutil.which("unshare") or "unshare", "--pid", "--kill-child", "--mount-proc", "--propagation=slave"]
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def adopt_orphans() -> None:
    """From now on a descendant whose parent exits becomes our child, even after `setsid` and with no environment."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Call between fork and exec. The kernel then kills the child when the thread that started it ends."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def signal_at_exit(target: int, number: signal.Signals) -> None:
    """Has the kernel signal a process, or with a negative id a process group, when this one ends, even by SIGKILL."""
    if sys.platform == "linux":
        # Both ends stay open for our whole life. Whichever the kernel closes first, it tells the owner of the other.
        for end in os.pipe():
            fcntl.fcntl(end, fcntl.F_SETOWN, target)
            fcntl.fcntl(end, fcntl.F_SETSIG, number)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def pid_namespace() -> list[str]:
    """The arguments that start a command in a PID namespace, or none where the host forbids that.

    When the command ends, the kernel kills all else in the namespace. It keeps the caller's files, network and user.
    """
    # Only root can make one without a user namespace around it.
    for words in (_UNSHARE, [*_UNSHARE, "--map-current-user"]):
        with suppress(OSError):
            if subprocess.run([*words, "true"], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
                return words
    return []


def reap() -> None:
    """Collect the adopted children that have exited. In a container, nothing else may ever do so."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def descendants() -> list[psutil.Process]:
    return [process for process in psutil.Process().children(recursive=True) if _is_alive(process)]


def marked(run_id: UUID) -> list[psutil.Process]:
    """The processes that carry the run's id in their environment, and their descendants."""
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process not in found and process.environ().get(RUN_VARIABLE) == str(run_id):
                found |= {process, *process.children(recursive=True)}
    return [process for process in found if process.pid != os.getpid() and _is_alive(process)]


def send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def kill_all(run_id: UUID, *, own: bool) -> bool:
    """Returns once none is left, and says whether there was any. With `own`, the caller's descendants go too."""
    found = False
    # A process can fork between the scan and the signal, so it takes an empty scan to be sure.
    while processes := (own and descendants()) or [process for process in marked(run_id) if _is_ours(process)]:
        found = True
        send(processes, signal.SIGKILL)
        time.sleep(0.005)
    return found


def _is_ours(process: psutil.Process) -> bool:
    try:
        process.send_signal(0)
    except psutil.Error:
        return False
    return True


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie as soon as its first thread has exited.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


@contextmanager
def freeze_gc() -> Iterator[None]:
    """Wraps a process's large imports. What they load is never freed, so the garbage collector can skip it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
