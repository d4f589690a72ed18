"""Starts a process for each further GPU of a job. It imports no training library, so that all import theirs at once.

`accelerate launch` is not used: it opens a port for the rendezvous, shows each process every GPU, and needs MPI to
start several on a CPU.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from runs.runtimes.processes import die_with_parent
from training.workspace import SCRATCH, JobFailure, SamplerFailure

COMMAND = [sys.executable, "-I", "-u", "-m", "training.ranks"]
# In a follower's folder: it is about to join the others, and why it ended.
READY, CAUSE = "ready", "cause"
EXIT_SECONDS = 30
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Followers:
    # Holds the rendezvous file, and a folder for each rank.
    folder: Path
    # By rank, from 1.
    processes: dict[int, subprocess.Popen[bytes]]

    @property
    def count(self) -> int:
        """Including the leader."""
        return len(self.processes) + 1

    def wait_until_ready(self) -> None:
        """The rendezvous itself would wait in vain for a process that has died."""
        while not (failure := self.failure(timeout=0)):
            if all((self.folder / str(rank) / READY).exists() for rank in self.processes):
                return
            time.sleep(POLL_SECONDS)
        raise failure

    def failure(self, timeout: float = EXIT_SECONDS) -> SamplerFailure | None:
        """The failure of a follower that has died. Those that only lost touch with it end without an error."""
        deadline = time.monotonic() + timeout
        while True:
            for rank, process in self.processes.items():
                if status := process.poll():
                    return SamplerFailure(f"Process {rank + 1} of {self.count} {self._cause(rank, status)}")
            if time.monotonic() >= deadline:
                return None
            time.sleep(POLL_SECONDS)

    def wait(self) -> None:
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)

    def _cause(self, rank: int, status: int) -> str:
        with suppress(OSError):
            return f"failed. {(self.folder / str(rank) / CAUSE).read_text('utf-8')}"
        return f"was killed by signal {-status}." if status < 0 else f"ended with exit status {status}."


@contextmanager
def start_followers(count: int, outputs: Path) -> Iterator[Followers]:
    """Call it before torch is imported. Each process, this one too, then sees one GPU and its share of the threads."""
    gpus, folder = _gpus(count), outputs / SCRATCH / "ranks"
    threads = int(os.environ.get("HELDOUT_THREADS") or os.cpu_count() or 1)
    os.environ.update(CUDA_VISIBLE_DEVICES=gpus[0], HELDOUT_THREADS=str(max(threads // count, 1)))
    processes = {}
    with ExitStack() as started:
        for rank in range(1, count):
            (folder / str(rank)).mkdir(parents=True)
            process = subprocess.Popen(
                [*COMMAND, str(folder), str(rank), str(count)],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpus[rank]},
                stdin=subprocess.DEVNULL,
                preexec_fn=die_with_parent,
            )
            processes[rank] = started.enter_context(process)
            started.callback(process.kill)
        yield Followers(folder, processes)


def _gpus(count: int) -> list[str]:
    """The worker names the run's GPUs. Where it names none, all processes use the CPU."""
    given = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if 0 < len(given) < count:
        raise JobFailure(f"The recipe uses {count} GPUs, and the run was given {len(given)}.")
    return given or [""] * count
