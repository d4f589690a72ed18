"""A job's processes, joined through Accelerate.

They talk over gloo on the loopback, from the CPU's memory, whatever they compute on. Only tokens and an adapter travel,
so NCCL would save little, and GPUs thus take the path that the tests take, with no need of shared memory.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, patch_environment, reduce
from torch import Tensor, distributed

# A follower waits for as long as the leader's environment takes, and the run's own limits bound that. A process that
# dies closes its connections, which ends every wait at once.
PATIENCE = timedelta(days=365)
# One that dies before it has connected closes nothing. The leader joins last, when the others already wait.
JOINING = timedelta(minutes=1)
LOOPBACK_INTERFACE = 1


class Disconnected(Exception):
    """Another process is gone."""


class Group:
    """Between its calls, Accelerate and torch believe the process to be alone.

    A trainer that saw the group would split its batch and meet the others in every pass, which uneven passes hang.
    """

    def __init__(self, folder: Path, rank: int, count: int) -> None:
        """Returns once all have joined."""
        self._state: dict[str, Any] = {}
        self._world: distributed.ProcessGroup | None = None
        # Accelerate would leave these set. The port is never opened.
        place = {"rank": rank, "local_rank": rank, "world_size": count, "local_world_size": count, "master_port": 0}
        interface, threads = socket.if_indextoname(LOOPBACK_INTERFACE), torch.get_num_threads()
        with patch_environment(**place, gloo_socket_ifname=interface, omp_num_threads=threads), self._together():
            store = distributed.FileStore(str(folder / "rendezvous"), count)
            PartialState(cpu=True, backend="gloo", store=store, timeout=PATIENCE if rank else JOINING)
            distributed.group.WORLD.set_timeout(PATIENCE)

    def broadcast(self, value: Any = None) -> Any:
        """The leader's value."""
        with self._together():
            return broadcast_object_list([value])[0]

    def gather(self, value: Any) -> list[Any]:
        with self._together():
            return gather_object([value])

    def sum(self, tensor: Tensor) -> Tensor:
        with self._together():
            return reduce(tensor.cpu(), "sum")

    def close(self) -> None:
        with self._together():
            PartialState().destroy_process_group()

    @contextmanager
    def _together(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        except RuntimeError as error:
            raise Disconnected(str(error)) from error
        finally:
            self._swap()

    def _swap(self) -> None:
        """Each library keeps one state for the whole process."""
        shared = PartialState._shared_state
        other, self._state = self._state, dict(shared)
        shared.clear()
        shared.update(other)
        self._world, distributed.group.WORLD = distributed.group.WORLD, self._world
