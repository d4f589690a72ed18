"""The plain runtime: a child process with the worker's rights, which the kernel ends with its keeper."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from heldout.capture.log import MEBIBYTE, Log
from runs.runtimes import processes
from runs.runtimes.egress import hosts_variables
from runs.runtimes.environment import (
    ENVIRONMENTS,
    INDEX,
    PRIVATE_VARIABLE,
    PROXIES,
    SAMPLER,
    cuda_variables,
    host_variables,
    inherited,
    job_environment,
    rollout_variables,
    vllm_variables,
    worker_model_cache,
)
from runs.runtimes.folder import JobError
from runs.runtimes.interpreter import place_python
from runs.runtimes.job import Job, under_first_process

# The first process is a shell, which starts the command with Ctrl-C ignored. A script may need that to end a child.
_EXECUTE = """
import os, signal, sys
for number in signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(number, signal.SIG_DFL)
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    with open(os.environ["HELDOUT_FAILURE"], "w") as failure:
        failure.write(f"The command {sys.argv[1]!r} could not be started: {error.strerror}.")
    sys.exit(127)
"""


class ProcessJob(Job):
    child: subprocess.Popen[bytes]
    _has_namespace = True
    _terminated = False

    def prepare(self, log: Log) -> dict[str, Any]:
        place_python(self.folder)
        for name, path in self.assignment.folders.items():
            (self.folder.inputs / name).symlink_to(path)
        return {}

    def start(self, stdout: int, stderr: int) -> None:
        models = worker_model_cache() if self.assignment.shares_models else {}
        base = host_variables(str(self.folder.programs)) | inherited(*PROXIES, *SAMPLER, *ENVIRONMENTS) | models
        base |= vllm_variables() | rollout_variables(self.spec, self.folder)
        base |= inherited(*INDEX) | hosts_variables(self.assignment)
        base[PRIVATE_VARIABLE] = str(self.assignment.private)
        environment = job_environment(self.assignment, self.folder, self.secrets, base)
        environment |= cuda_variables(self.assignment.gpu_ids)
        namespace = processes.pid_namespace()
        self._has_namespace = bool(namespace)
        command = [*namespace, *self.namespace_command()] if namespace else self.command(sys.executable)
        self.spawn(command, environment, stdout, stderr)
        # All that the kernel can do for a job without a namespace.
        processes.signal_at_exit(-self.child.pid, signal.SIGKILL)

    def namespace_command(self) -> list[str]:
        command = [sys.executable, "-I", "-S", "-c", _EXECUTE, *self.command(sys.executable)]
        return under_first_process(command, self.spec.grace_seconds)

    def spawn(
        self, command: list[str], environment: dict[str, str], stdout: int, stderr: int, pass_fds: Sequence[int] = ()
    ) -> None:
        try:
            self.child = subprocess.Popen(
                command,
                cwd=self.folder.work,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=pass_fds,
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
            )
        except OSError as error:
            raise JobError(f"The command {command[0]!r} could not be started: {error.strerror}.") from None

    def wait(self) -> int:
        # Waiting for any child also clears away the orphans that the keeper has adopted.
        while (exited := os.wait())[0] != self.child.pid:
            pass
        self.child.returncode = code = os.waitstatus_to_exitcode(exited[1])
        return code if code >= 0 else 128 - code

    def terminate(self) -> None:
        if self._has_namespace:
            with suppress(psutil.Error):
                processes.send(psutil.Process(self.child.pid).children(), signal.SIGTERM)
        elif not self._terminated:
            self._terminated = True
            processes.send(processes.descendants(), signal.SIGTERM)

    def is_over_memory(self) -> bool:
        return self.spec.memory_mb is not None and uses_more_memory(processes.descendants(), self.spec.memory_mb)


def uses_more_memory(members: list[psutil.Process], megabytes: int) -> bool:
    limit = megabytes * MEBIBYTE
    # Resident size is quick to read but counts shared pages once for each process.
    return _memory(members, exact=False) > limit and _memory(members, exact=True) > limit


def _memory(members: list[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in members:
        with suppress(psutil.Error):
            usage = process.memory_full_info() if exact else process.memory_info()
            total += getattr(usage, "pss", usage.rss)
    return total
