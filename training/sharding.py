"""Spreads a trainer's updates over a job's processes with FSDP2.

Rank 0 keeps an ordinary trainer with a whole model, which samplers, callbacks and saving use as they would alone. That
trainer takes no gradient. Every rank has a twin of it on a sharded model, and after each step of the twins their
weights are gathered into the whole model.
"""

import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from math import inf
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import torch
from torch import Tensor, distributed, nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from recipes.definition import Recipe
from training.checkpoints import StepwiseTrainer
from training.hardware import Hardware, claim_hardware
from training.launch import RENDEZVOUS, Place
from training.packing import MicroBatch
from training.policy import Policy, load_policy
from training.workspace import SCRATCH, JobFailure

# For the others to download and load the model, or to finish their part of a step.
TIMEOUT = timedelta(hours=1)
# For rank 0's next order, which takes as long as its rollouts do. The run's own limits bound that.
ORDER_TIMEOUT = timedelta(days=365)

AnyTrainer = TypeVar("AnyTrainer", bound=StepwiseTrainer)
Result = TypeVar("Result")


@cache
def _cpu_group() -> distributed.ProcessGroup:
    """For all but weights and gradients. A process that dies closes its connections, which ends any wait on it."""
    return distributed.new_group(backend="gloo", timeout=ORDER_TIMEOUT)


def _from_rank_0(value: Any = None) -> Any:
    distributed.broadcast_object_list(box := [value], src=0, group=_cpu_group())
    return box[0]


def _from_all(value: Any) -> list[Any]:
    distributed.all_gather_object(values := [None] * distributed.get_world_size(), value, group=_cpu_group())
    return values


@contextmanager
def joined(place: Place) -> Iterator[Hardware]:
    """Rank 0 runs the job inside this, and the others call `follow`."""
    hardware = replace(claim_hardware(), processes=place.count)
    # Trainer would advise starting DDP.
    logging.getLogger("transformers.training_args").addFilter(lambda record: "Torch DDP" not in record.getMessage())
    os.environ.update(place.variables)
    backend, meeting = "nccl" if hardware.device == "cuda" else "gloo", os.environ.get(RENDEZVOUS, "env://")
    distributed.init_process_group(backend, meeting, TIMEOUT, place.count, place.rank)
    for name in place.variables:
        del os.environ[name]
    marker = Path(_from_rank_0(Path.cwd() / SCRATCH / uuid4().hex))
    if place.rank == 0:
        marker.mkdir(parents=True)
    # Every process must divide a step into the same micro-batches, and those follow the GPU's size.
    if len(set(_from_all((hardware.name if hardware.device == "cuda" else "", hardware.dtype)))) > 1:
        raise JobFailure("The job's machines differ in their GPUs or number formats. Use machines of one kind.")
    if not all(_from_all(marker.exists())):
        raise JobFailure("Each process writes its part of a checkpoint, so all machines must share the working folder.")
    yield hardware
    if place.rank == 0:
        _from_rank_0(None)
    distributed.destroy_process_group()
    _cpu_group.cache_clear()


def follow(folder: Path, hardware: Hardware) -> None:
    """Does as rank 0 does with its twin, until rank 0 is done or gone. `folder` holds the model."""
    twin: Any = None
    while True:
        try:
            order = _from_rank_0()
        except RuntimeError:
            raise SystemExit(0) from None
        match order:
            case None:
                return
            case ("open", arguments):
                twin = _open_twin(folder, hardware, *arguments)
            case (method, arguments):
                getattr(twin, method)(*arguments)


def open_trainer(kind: type[AnyTrainer], policy: Policy, recipe: Recipe, **options: Any) -> AnyTrainer:
    if policy.hardware.processes == 1:
        return kind(policy, recipe, **options)
    # A twin is handed its rollouts and its weights.
    has_encoders = policy.model.config.get_text_config() is not policy.model.config
    arguments = (has_encoders, kind, recipe, options | {name: None for name in ("collect", "start") if name in options})
    leader = type(kind.__name__, (_Leader, kind), {})(policy, recipe, **options)
    _from_rank_0(("open", arguments))
    leader.lead(_open_twin(policy.folder, policy.hardware, *arguments))
    return leader


def _open_twin(
    folder: Path, hardware: Hardware, has_encoders: bool, kind: type, recipe: Recipe, options: dict[str, Any]
) -> "_Twin":
    policy = load_policy(folder, hardware, recipe.trainer.method, on_host=True, with_encoders=has_encoders)
    return type(kind.__name__, (_Twin, kind), {})(policy, recipe, **options)


class _Leader(StepwiseTrainer):
    _reference: list[Tensor]

    def _move_model_to_device(self, *_: object) -> None:
        """The whole model stays where the sampler wants it, which may be the host's memory."""

    def lead(self, twin: "_Twin") -> None:
        self._twin, twin.whole, self._reference = twin, self.trained, []
        self.accelerator.device_placement = False
        self._order("take_weights", True)

    def _order(self, method: str, *arguments: object) -> Any:
        _from_rank_0((method, arguments))
        return getattr(self._twin, method)(*arguments)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: object = None) -> Tensor:
        # TRL logs the metrics of the mode that the model is in.
        model.train()
        step, rate = self.state.global_step, self.optimizer.param_groups[0]["lr"]
        if hasattr(self, "_collect"):
            rollouts = [replace(each, episode=None, messages=[]) for each in self._collect(self.model, step + 1)]
        else:
            rollouts, inputs = None, {name: values.cpu() for name, values in inputs.items()}
        loss, self._grad_norm = self._order("take_step", inputs, rollouts, step, rate)
        self._metrics = self._twin._metrics
        return loss

    def _get_grad_norm(self, *_: object, **__: object) -> float:
        return float(self._grad_norm)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self._order("save_shards", Path(output_dir).absolute())

    def _load_optimizer_and_scheduler(self, folder: str) -> None:
        super()._load_optimizer_and_scheduler(folder)
        self._order("take_weights", False)
        if self.optimizer.state:
            # One process wrote this checkpoint, so its optimizer is whole.
            converted = Path(self.args.output_dir, "converted").absolute()
            checkpoint.save(self.optimizer_state(), checkpoint_id=converted, no_dist=True)
            self.optimizer.state.clear()
            self._order("load_shards", converted)

    def load_shards(self, folder: Path, **_: object) -> None:
        self._order("load_shards", folder.absolute())

    def release(self) -> None:
        self._order("release")
        super().release()


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head for this module's forward pass. A trainer never calls the model's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Result]) -> Result:
        return compute()


class _Twin(StepwiseTrainer):
    _root: Any

    def __init__(self, policy: Policy, recipe: Recipe, **options: Any) -> None:
        self._hardware, self._root = policy.hardware, None
        # On rank 0, the trained weights of the whole model.
        self.whole: list[nn.Parameter] = []
        super().__init__(policy, recipe, **options)
        if self._root is None:
            # Trainer never moves a quantised model.
            self._move_model_to_device(self.model)
        self.current_gradient_accumulation_steps = 1
        self.create_optimizer()

    def _move_model_to_device(self, model: nn.Module, *_: object) -> None:
        """A layer at a time, so that no GPU ever holds all of them."""
        hardware, self._root = self._hardware, _Root(model)
        mesh = init_device_mesh(hardware.device, (hardware.processes,))
        precision = MixedPrecisionPolicy(hardware.dtype, torch.float32, cast_forward_inputs=False)
        # FSDP cannot split 4-bit weights, so with QLoRA each process has all of those.
        quantised = {parameter for parameter in model.parameters() if hasattr(parameter, "quant_state")}
        kinds = self.policy_model._no_split_modules or ()
        layers = [layer for layer in model.modules() if type(layer).__name__ in kinds]
        for module in (*reversed(layers), self._root):
            for parameter in module.parameters():
                if parameter.requires_grad and not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.float()
            fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=quantised)
            # Each loss is already divided by the whole step's size.
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)

    def _forward(self, *arguments: Any) -> Any:
        return self._root(partial(super()._forward, *arguments))

    def each(self, batches: Sequence[MicroBatch], compute: Callable[[MicroBatch], Result]) -> list[Result]:
        """Every pass needs all processes, so batches of like size run together, and the last round is filled up."""
        rank, count = distributed.get_rank(), distributed.get_world_size()
        order = sorted(range(len(batches)), key=lambda index: -batches[index].size)
        own = {index: compute(batches[index]) for index in order[rank::count]}
        if len(own) * count < len(batches):
            compute(replace(batches[order[-1]], weight=0))
        self._root.reshard()
        results = {index: result for share in _from_all(own) for index, result in share.items()}
        return [results[index] for index in range(len(batches))]

    @torch.no_grad()
    def take_weights(self, as_reference: bool) -> None:
        for index, own in enumerate(self.trained):
            whole = self.whole[index].detach() if self.whole else torch.empty(own.shape, device=own.device)
            own.copy_(distribute_tensor(whole, own.device_mesh, own.placements))
        if as_reference and getattr(self, "_reference", None):
            self._reference = [each.detach().clone() for each in self.trained]

    def take_step(self, inputs: Any, rollouts: Any, step: int, rate: float) -> tuple[Tensor, float]:
        """Returns the loss and the gradient's norm."""
        self._collect, self.state.global_step = lambda *_: rollouts, step
        loss = self.training_step(self.model, inputs)
        norm = nn.utils.clip_grad_norm_(self.trained, self.args.max_grad_norm or inf)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.model.zero_grad()
        with torch.no_grad():
            for index, own in enumerate(self.trained):
                gathered = own.full_tensor()
                if self.whole:
                    self.whole[index].copy_(gathered)
        return loss, float(norm.full_tensor() if isinstance(norm, DTensor) else norm)

    def save_shards(self, folder: Path) -> None:
        checkpoint.save(self.optimizer_state(), checkpoint_id=folder, process_group=_cpu_group())

    def load_shards(self, folder: Path, **_: object) -> None:
        super().load_shards(folder, process_group=_cpu_group())

    def release(self) -> None:
        self.__dict__.clear()
        gc.collect()
        torch.cuda.empty_cache()
