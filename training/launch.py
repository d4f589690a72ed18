"""Divides a job's GPUs, and starts a process for each training GPU through torchrun.

It imports torch only to launch, because a process must choose its GPU before torch first looks.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import heldout
from recipes.compile import JOB_COMMAND
from recipes.definition import RecipeRuntime
from recipes.runtime import SAMPLING_GPUS, samples_with_vllm
from runs.runtimes.environment import cuda_variables, find_gpus, inherited
from runs.runtimes.processes import die_with_parent, send
from training.workspace import JobFailure

# On one machine, the file through which the processes find each other.
RENDEZVOUS = "HELDOUT_RENDEZVOUS"
# Accelerate would split each batch if it saw these, and vLLM would try to join the trainers' group.
TORCHRUN_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *("GROUP_*", "ROLE_*", "MASTER_*", "TORCHELASTIC_*"),
)
MPI_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
LOOPBACK_INTERFACE = 1


@dataclass(frozen=True)
class Place:
    """Where a process stands among those of its job. Rank 0 runs the job, and the others only compute updates."""

    rank: int = 0
    count: int = 1
    # What torchrun told it.
    variables: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"Process {self.rank + 1} of {self.count}"


def processes_to_start(runtime: RecipeRuntime) -> int:
    """1 if this process is to do the work, because it is alone or torchrun has started it."""
    if "RANK" in os.environ or runtime.gpus == 1:
        return 1
    # Only node 0 samples.
    is_sampling = os.environ.get("NODE_RANK", "0") == "0"
    gpus = _gpus()
    if 0 < len(gpus) < runtime.gpus:
        raise JobFailure(f"The recipe uses {runtime.gpus} GPUs, and the run was given {len(gpus)}.")
    return runtime.training_gpus(has_vllm=is_sampling and bool(gpus) and samples_with_vllm())


def needs_torchrun(count: int) -> bool:
    return count > 1 or ("RANK" not in os.environ and _nodes() > 1)


def _nodes() -> int:
    return int(os.environ.get("NNODES", 1))


def take_place() -> Place:
    """Shows this process one GPU and its share of the threads. The GPUs that no process takes are vLLM's."""
    told = inherited(*TORCHRUN_VARIABLES, *MPI_VARIABLES) if "RANK" in os.environ else {}
    for name in told:
        del os.environ[name]
    local_rank, local_count = int(told.get("LOCAL_RANK", 0)), int(told.get("LOCAL_WORLD_SIZE", 1))
    if gpus := _gpus():
        if len(gpus) < local_count:
            raise JobFailure(f"This machine has {local_count} processes of the job, and {len(gpus)} GPUs for them.")
        spare = gpus[local_count:] if samples_with_vllm() else []
        os.environ.update({"CUDA_VISIBLE_DEVICES": gpus[local_rank], SAMPLING_GPUS: ",".join(spare)})
    if told:
        # torchrun gives each a session of its own, which a signal to the job's group would miss.
        die_with_parent()
        threads = int(os.environ.get("HELDOUT_THREADS") or os.cpu_count() or 1)
        os.environ["HELDOUT_THREADS"] = str(max(threads // local_count, 1))
    return Place(int(told.get("RANK", 0)), int(told.get("WORLD_SIZE", 1)), told)


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" not in os.environ and (found := find_gpus()):
        os.environ.update(cuda_variables([gpu["id"] for gpu in found]))
    return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu not in ("", "-1")]


def launch(count: int) -> int:
    """Runs this machine's part of the job in that many processes. Returns the exit status of the first that failed."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    # It would log a stop as a failure.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    usual = signal.signal(signal.SIGTERM, _pass_on)
    with tempfile.TemporaryDirectory() as folder:
        meeting = _meet_on_a_cluster() if _nodes() > 1 else _meet_on_this_machine(folder)
        # Given SIGTERM, torchrun would kill a process that takes over 30 seconds to finish its step and save.
        options = ["--signals-to-handle=SIGINT", f"--log-dir={folder}", "--no-python"]
        try:
            run(parse_args([f"--nproc-per-node={count}", *meeting, *options, sys.executable, *JOB_COMMAND[1:]]))
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                who = Place(rank, count) if _nodes() == 1 else f"Process {rank + 1}"
                heldout.fail(f"{who} was killed by signal {-failure.exitcode}.")
            return int(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)
        finally:
            signal.signal(signal.SIGTERM, usual)
    return 0


def _meet_on_this_machine(folder: str) -> list[str]:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = socket.if_indextoname(LOOPBACK_INTERFACE)
    # torch's TCP store listens on every interface, so files take its place.
    os.environ.update({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", RENDEZVOUS: f"file://{folder}/group"})
    store = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agents"]
    return [*store, "--local-addr=127.0.0.1"]


def _meet_on_a_cluster() -> list[str]:
    given = ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
    return [f"--{name.lower().replace('_', '-')}={os.environ[name]}" for name in given]


def _pass_on(*_: object) -> None:
    if not (children := psutil.Process().children()):
        sys.exit(128 + signal.SIGTERM)
    send(children, signal.SIGTERM)


def fail_unless_explained(sentence: str) -> None:
    """When one process fails, the others fail for want of it. The first reason is the cause."""
    file = Path(os.environ.get("HELDOUT_FAILURE", os.devnull))
    if not (file.exists() and file.stat().st_size):
        heldout.fail(sentence)
