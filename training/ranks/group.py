"""A job's processes, joined through Accelerate, and how they share tensors and work.

They use gloo on the loopback, from the CPU's memory, whatever they compute on. Only tokens and an adapter travel, so
NCCL would save little. GPUs thus take the path that the tests take, and need no shared memory.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, patch_environment, reduce
from peft import PeftModel
from torch import Tensor, distributed, nn

from training.samplers.base import Completion, Decoding, Sampler

# A follower waits for as long as the leader's environment takes, and the run's own limits bound that. A process that
# dies closes its connections, which ends every wait at once.
TIMEOUT = timedelta(days=365)
# One that dies before it has connected closes nothing. The leader joins last, when the others already wait.
JOIN_TIMEOUT = timedelta(minutes=1)
LOOPBACK_INTERFACE = 1

Item = TypeVar("Item")


class Disconnected(Exception):
    """Another process is gone."""


class Group:
    """Between its calls, Accelerate and torch believe the process to be alone.

    A trainer that saw the group would split its batch and synchronise in every micro-batch, and uneven
    numbers of micro-batches would then hang.
    """

    def __init__(self, folder: Path, rank: int, count: int) -> None:
        """Returns once all have joined."""
        self._state: dict[str, Any] = {}
        self._world: distributed.ProcessGroup | None = None
        # Accelerate would leave these set. The port is never opened.
        place = {"rank": rank, "local_rank": rank, "world_size": count, "local_world_size": count, "master_port": 0}
        interface, threads = socket.if_indextoname(LOOPBACK_INTERFACE), torch.get_num_threads()
        with patch_environment(**place, gloo_socket_ifname=interface, omp_num_threads=threads), self._distributed():
            store = distributed.FileStore(str(folder / "rendezvous"), count)
            PartialState(cpu=True, backend="gloo", store=store, timeout=TIMEOUT if rank else JOIN_TIMEOUT)
            distributed.group.WORLD.set_timeout(TIMEOUT)

    def broadcast(self, value: Any = None) -> Any:
        """The leader's value."""
        with self._distributed():
            return broadcast_object_list([value])[0]

    def gather(self, value: Any) -> list[Any]:
        with self._distributed():
            return gather_object([value])

    def sum(self, tensor: Tensor) -> Tensor:
        with self._distributed():
            return reduce(tensor.cpu(), "sum")

    def close(self) -> None:
        with self._distributed():
            PartialState().destroy_process_group()

    @contextmanager
    def _distributed(self) -> Iterator[None]:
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


@dataclass
class UpdateMetrics:
    """For one process's share of a step's rows."""

    loss: float = 0.0
    # For each token, how far the sampler's log-probability is from the trainer's.
    gaps: list[float] = field(default_factory=list)
    # For each micro-batch.
    kl: list[float] = field(default_factory=list)


class Learner(Protocol):
    model: PeftModel

    def add_gradient(self, rows: Sequence[Any], tokens: int) -> UpdateMetrics:
        """`tokens` is the whole step's divisor, so the gradients of any shares add up to the step's."""


def shares_of(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    """Neighbours stay together, because they share prefixes. A share may be empty."""
    return [items[len(items) * rank // count : len(items) * (rank + 1) // count] for rank in range(count)]


def sample_seeded(
    sampler: Sampler, prompts: Sequence[Sequence[int]], decoding: Decoding, seed: int
) -> list[Completion]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return sampler.sample(prompts, decoding)


def adapter_weights(model: PeftModel) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if "lora_" in name]


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()


def shaped(values: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `flat`."""
    parts = values.to(like[0].device).split([tensor.numel() for tensor in like])
    return [part.view_as(tensor).to(tensor.dtype, copy=True) for part, tensor in zip(parts, like, strict=True)]


def gradient_of(model: PeftModel) -> Tensor:
    return flat([torch.zeros_like(each) if each.grad is None else each.grad for each in adapter_weights(model)])
