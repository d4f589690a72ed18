"""One job's spool folder. It holds everything that a later `heldout sync` needs, and no token."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import socket
import time
import uuid
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import IO, Any

from heldout.capture.log import Spool
from heldout.errors import HeldoutError
from heldout.reporting import to_json
from heldout.transport import data_dir

# SLURM_NTASKS is left out: a batch script has it too, and runs only once.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
RESTART_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


@dataclass(frozen=True)
class Placement:
    """Which job a process belongs to, so that ranks and restarts find one run without talking to each other."""

    # None when nothing else can belong to this run.
    key: str | None = None
    rank: int = 0
    ranks: int = 1
    restart: int = 0


class SpoolFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log, self.printed, self.appended = (Spool(path / name) for name in ("log", "printed", "appended"))
        # The job appends to this spool's only segment itself, so its events outlive the wrapper.
        self.events_file = self.appended.path / "0"
        self.failure_file = path / "failure"
        # Locked by the wrapper, which also touches it to tell other hosts that it lives.
        self.heartbeat_file = path / "pulse"
        self.copies = path / "outputs"

    @classmethod
    def create(cls, root: Path) -> SpoolFolder:
        # Names sort by age, so that a restart is delivered after what it restarts.
        folder = cls(root / f"{time.time_ns():020d}-{uuid.uuid4().hex[:12]}")
        folder.path.mkdir(mode=0o700)
        for spool in (folder.log, folder.printed, folder.appended):
            spool.path.mkdir()
        folder.events_file.touch()
        return folder

    def describe(self, body: dict[str, Any], placement: Placement) -> None:
        place = {"host": socket.gethostname(), "work": str(Path.cwd()), "name": self.path.name}
        self.write("job", {"body": body, "placement": asdict(placement), **place})

    @cached_property
    def job(self) -> dict[str, Any]:
        job = self.read("job")
        if job is None:
            raise HeldoutError(f"{self.path} is not a spool: it has no job.json.")
        return job

    @property
    def placement(self) -> Placement:
        return Placement(**self.job["placement"])

    def read(self, name: str) -> Any:
        path = self.path / f"{name}.json"
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise HeldoutError(f"{path} is damaged: {error}.") from None

    def write(self, name: str, value: Any) -> None:
        temporary = self.path / f"{name}.{uuid.uuid4().hex}"
        temporary.write_text(json.dumps(value), encoding="ascii")
        temporary.replace(self.path / f"{name}.json")

    def remove(self) -> None:
        # First, so that what a crash leaves here is not taken for a job.
        (self.path / "job.json").unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)


def spool_root() -> Path:
    return Path(os.environ.get("HELDOUT_SPOOL_DIR") or data_dir() / "unsent").expanduser().absolute()


def find_placement(launch: Any, key: str | None, ranks: int | None) -> Placement:
    job = key or _slurm_job()
    if job is None:
        if ranks not in (None, 1):
            raise HeldoutError("Outside Slurm, ranks find each other by a shared --job-key.")
        return Placement()
    rank, size = next(((_number(own), _number(all_)) for own, all_ in RANK_VARIABLES if _set(own, all_)), (None, 1))
    ranks = ranks or size
    rank = 0 if ranks == 1 else _number("RANK") if rank is None and _set("RANK") else rank
    if rank is None or rank >= ranks:
        raise HeldoutError(f"With {ranks} ranks, each needs the variable RANK set to a number from 0 to {ranks - 1}.")
    # One allocation may run several commands, and each is a run of its own. A key from the user overrides that.
    digest = hashlib.sha256(to_json([job, None if key else launch], sort_keys=True).encode()).hexdigest()
    return Placement(f"here-{digest[:40]}", rank, ranks, sum(_number(name) for name in RESTART_VARIABLES))


def claim_run_key(root: Path, placement: Placement) -> tuple[str, IO[bytes]]:
    """The same command, started twice side by side, makes two runs. The key is held until the file is closed."""
    (root / ".seats").mkdir(exist_ok=True)
    keys = (f"{placement.key}-{number}" for number in count())
    return next((key, lock) for key in keys if (lock := try_lock(root / ".seats" / key)))


def try_lock(path: Path) -> IO[bytes] | None:
    """None if another process holds it. Closing the file releases it, and so does the end of the process."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        # Some cluster file systems offer no locks, and a job must run on them all the same.
        pass
    return file


def _slurm_job() -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return f"slurm {os.environ.get('SLURM_CLUSTER_NAME', '')} {job}" if job else None


def _set(*names: str) -> bool:
    return all(os.environ.get(name, "").isdecimal() for name in names)


def _number(name: str) -> int:
    return int(os.environ[name]) if _set(name) else 0
