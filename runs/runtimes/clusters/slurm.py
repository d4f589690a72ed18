"""Slurm, through sbatch, squeue and scancel."""

import math
import re
import shlex
import subprocess
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from runs.runtimes.clusters.definition import SlurmCluster
from runs.runtimes.clusters.scheduler import (
    JOB_ID_VARIABLE,
    NODE_RANK_VARIABLE,
    TOKEN_VARIABLE,
    Allocation,
    Rejected,
    State,
    Submission,
    Unreachable,
)
from runs.runtimes.environment import LOCALE, inherited

COMMAND_SECONDS = 60
LAST_WORDS = 80
# The reason comes last, since it may hold the separator.
FIELDS = ("JobID", "Name", "State", "RestartCnt", "StartTime", "EndTime", "NodeList", "Reason")
WAITING = ("PENDING", "RESV_DEL_HOLD")
ENDED = {
    **dict.fromkeys(("COMPLETED", "FAILED", "OUT_OF_MEMORY"), State.EXITED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), State.TIMED_OUT),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), State.NODE_FAILED),
    **dict.fromkeys(("PREEMPTED", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT"), State.PREEMPTED),
    "CANCELLED": State.CANCELLED,
}
# After any of these, the controller may have taken the job all the same, or may take it later.
NO_ANSWER = re.compile(r"timed out|unable to contact|connect|zero bytes|temporarily|try again|MaxSubmit", re.IGNORECASE)


class Slurm:
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster = cluster

    def submit(self, submission: Submission) -> str:
        cluster, gpu = self._cluster, ":".join(filter(None, ("gpu", self._cluster.gpu_type, str(submission.gpus))))
        options = {
            "job-name": submission.name,
            "partition": cluster.partition,
            "nodes": submission.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": submission.cpus,
            "gres": submission.gpus and gpu,
            "mem": submission.memory_mb and f"{submission.memory_mb}M",
            "time": math.ceil(submission.seconds / 60),
            "chdir": cluster.folder,
            "output": self._output("%j"),
        }
        words = [f"--{name}={value}" for name, value in options.items() if value]
        answer = _call("sbatch", "--parsable", *cluster.options, *words, script=self._script(submission))
        return answer.strip().partition(";")[0]

    def _script(self, submission: Submission) -> str:
        """Slurm shows a job's script only to its owner and to operators."""
        variables = submission.env | {TOKEN_VARIABLE: submission.token}
        on_node = f'export {JOB_ID_VARIABLE}="$SLURM_JOB_ID" {NODE_RANK_VARIABLE}="$SLURM_NODEID"; exec "$@"'
        step = ["srun", "--export=ALL", f"--cpus-per-task={submission.cpus}", "--kill-on-bad-exit=1", "--wait=0"]
        lines = [
            "#!/bin/bash",
            *(f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items()),
            self._cluster.setup,
            f"exec {shlex.join([*step, '/bin/sh', '-c', on_node, 'sh', *submission.command])}",
        ]
        return "\n".join(lines) + "\n"

    def allocations(self) -> list[Allocation]:
        columns = ",".join(f"{field}:0|" for field in FIELDS)
        try:
            table = _call("squeue", "--me", "--all", "--states=all", "--noheader", f"--Format={columns}")
        except Rejected as error:
            raise Unreachable(str(error)) from None
        rows = (line.removesuffix("|").split("|", len(FIELDS) - 1) for line in table.splitlines())
        jobs = [dict(zip(FIELDS, row, strict=True)) for row in rows if len(row) == len(FIELDS)]
        # By name, since sites' plugins rewrite comments. Those of another cluster's runs are listed too.
        return [self._explained(_allocation(job)) for job in jobs if job["Name"].startswith("heldout-")]

    def _explained(self, allocation: Allocation) -> Allocation:
        """A job's own output is in its run's log. This file has only what kept Heldout from starting on a node."""
        if allocation.reason == "FAILED":
            with suppress(OSError):
                words = self._output(allocation.id).read_text(errors="replace").split()
                return replace(allocation, reason=" ".join(["FAILED.", *words[-LAST_WORDS:]]))
        return allocation

    def _output(self, job_id: str) -> Path:
        return self._cluster.folder / f"heldout-{job_id}.out"

    def cancel(self, job_id: str) -> None:
        _call("scancel", "--quiet", job_id)

    def forget(self, job_id: str) -> None:
        """A job that was put back in the queue would start again. Slurm forgets any other by itself."""
        self.cancel(job_id)
        self._output(job_id).unlink(missing_ok=True)


def _allocation(job: dict[str, str]) -> Allocation:
    identity, word = (job["JobID"], job["Name"]), job["State"]
    if job["RestartCnt"] != "0" and word != "COMPLETING":
        # Its times are now those of the next start.
        return Allocation(*identity, State.PREEMPTED, "requeued")
    if word in WAITING:
        return Allocation(*identity, State.WAITING, "" if job["Reason"] == "None" else job["Reason"])
    state, has_run = ENDED.get(word, State.RUNNING), job["NodeList"] and job["RestartCnt"] == "0"
    # For a job that has not ended, the end is only its deadline.
    start, end = _time(job["StartTime"]), None if state == State.RUNNING else _time(job["EndTime"])
    return Allocation(*identity, state, word, *((start, end) if has_run else (None, None)), job["NodeList"])


def _time(text: str) -> datetime | None:
    return datetime.fromtimestamp(int(text), UTC) if text.isdecimal() else None


def _call(*command: str, script: str = "") -> str:
    # sbatch hands these to the job. The worker's others hold the console's keys, and SQUEUE_* would change answers.
    environment = inherited("PATH", "HOME", "USER", "LD_LIBRARY_PATH", "SLURM_CONF*", *LOCALE)
    try:
        done = subprocess.run(
            command,
            input=script,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{command[0]} did not answer in {COMMAND_SECONDS} seconds.") from None
    except OSError as error:
        raise Unreachable(f"{command[0]} could not be started: {error.strerror}.") from None
    if done.returncode:
        words = " ".join(done.stderr.split()) or f"{command[0]} exited with code {done.returncode}."
        raise (Unreachable if done.returncode < 0 or NO_ANSWER.search(words) else Rejected)(words)
    return done.stdout
