"""Estimates the memory that a job needs from its model's configuration, with no torch, and says what would fit."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from environments.adapters.registry import adapter_named
from recipes.definition import DEFAULT_TURNS, MAX_GPUS, Recipe, round_limit

GIB = 2**30
# Bounds the memory that activations need. On a GPU, a micro-batch grows until they take this share of its memory.
MICRO_BATCH_TOKENS, GPU_SHARE = 1024, 1 / 8
# A micro-batch that is this many times larger uses gradient checkpointing.
CHECKPOINTING_FACTOR = 1.5
# For a task, or for what an environment says in a turn. Only a job sees them, so qualification tries their real length.
PROMPT_TOKENS = 512
# Of a process, apart from its tensors: Python and its libraries, or CUDA's context and kernels.
PROCESS_BYTES = GIB
# vLLM's CUDA graphs and the activations of its largest batch.
VLLM_BYTES = 3 * GIB
# An allocator holds more than it has lent.
FRAGMENTATION = 1.15
# With their scales.
BYTES_IN_4_BITS = 0.52
LEAST_TOKENS = 256
NO_FP8 = "has FP8 weights, which cannot be trained. Choose its bfloat16 release, with QLoRA if memory is short."


@dataclass(frozen=True)
class Shape:
    """Every layer is taken to be full attention and a gated MLP. Layers of other kinds are of about that size."""

    width: int
    layers: int
    queries: int
    keys: int
    inner: int
    experts: int
    active_experts: int
    vocabulary: int
    tied: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self | None:
        text = {**config, **config.get("text_config", {})}

        def size(*names: str, default: int = 0) -> int:
            return next((text[name] for name in names if isinstance(text.get(name), int) and text[name] > 0), default)

        width, heads = size("hidden_size"), size("num_attention_heads", default=1)
        head = size("head_dim", default=width // heads)
        shape = cls(
            width=width,
            layers=size("num_hidden_layers"),
            queries=heads * head,
            keys=size("num_key_value_heads", default=heads) * head,
            inner=size("moe_intermediate_size", "intermediate_size", "block_ff_dim"),
            experts=size("num_experts", "num_local_experts", "n_routed_experts"),
            active_experts=size("num_experts_per_tok", default=1),
            vocabulary=size("vocab_size"),
            tied=bool(text.get("tie_word_embeddings", True)),
        )
        return shape if width and shape.layers and shape.inner and shape.vocabulary else None

    @property
    def linear(self) -> int:
        """The weights that QLoRA keeps in 4 bits. Experts are not among them."""
        return self.layers * self.width * (2 * self.queries + 2 * self.keys + (0 if self.experts else 3 * self.inner))

    @property
    def embeddings(self) -> int:
        return self.vocabulary * self.width * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.linear + self.layers * self.experts * 3 * self.width * self.inner + self.embeddings

    def lora_parameters(self, rank: int) -> int:
        mlp = 0 if self.experts else 3 * (self.width + self.inner)
        return rank * self.layers * (4 * self.width + 2 * self.queries + 2 * self.keys + mlp)

    def activations(self, number_bytes: int) -> int:
        """What a layer keeps of one token for the backward pass. It is fitted to peaks on a CPU."""
        inner = self.inner * self.active_experts
        return (12 + 10 * number_bytes) * self.width + (4 + 6 * number_bytes) * self.queries + 6 * number_bytes * inner


def is_fp8(config: Mapping[str, Any]) -> bool:
    """Such layers have no backward pass, and transformers would fetch and run kernels from the hub for them."""
    return bool(re.search("fp8|float-quantized", str(config.get("quantization_config")).lower()))


def micro_batch_tokens(shape: Shape | None, gpu_bytes: int | None, number_bytes: int) -> int:
    """It follows the GPU's size and not what is free, so that a run is repeatable."""
    if not (shape and gpu_bytes):
        return MICRO_BATCH_TOKENS
    return max(MICRO_BATCH_TOKENS, int(GPU_SHARE * gpu_bytes / (shape.layers * shape.activations(number_bytes))))


@dataclass(frozen=True)
class Machine:
    # Of each GPU, or of the whole machine if it trains on its CPU.
    memory: int
    is_gpu: bool
    has_vllm: bool
    # 2 for bfloat16, 4 for float32.
    number_bytes: int


@dataclass(frozen=True)
class Workload:
    shape: Shape
    recipe: Recipe
    # Of the longest sequence.
    tokens: int
    trains: bool = True

    def weights(self, machine: Machine) -> float:
        """As they are loaded."""
        quantised = self.shape.linear if self.recipe.trainer.method == "qlora" else 0
        return quantised * BYTES_IN_4_BITS + (self.shape.parameters - quantised) * machine.number_bytes

    def trainer_bytes(self, machine: Machine, processes: int) -> float:
        """Of one training process, without its sampler."""
        shape, settings, number = self.shape, self.recipe.trainer, machine.number_bytes
        if not self.trains:
            return PROCESS_BYTES + self.weights(machine)
        is_full = settings.method == "full"
        trained = shape.parameters if is_full else shape.lora_parameters(settings.lora_rank)
        # In float32: the weights, their gradients, Adam's two moments and the KL term's reference.
        state = trained * (20 if settings.kl_coefficient else 16) / processes
        frozen = 0 if is_full else self.weights(machine) / (1 if settings.method == "qlora" else processes)
        if processes > 1:
            # FSDP gathers the embeddings and two layers at a time.
            gathered = shape.embeddings + 2 * (shape.parameters - shape.embeddings) / shape.layers
            working = gathered * (number + 4 * is_full)
        else:
            # Autocast's copy of the trained weights, and the head's gradient before it is added.
            working = trained * (number % 4) + is_full * shape.vocabulary * shape.width * 4
        if teacher := self.recipe.distillation:
            # TRL's tiles of both models' logits take the last part.
            frozen += (teacher.parameters or 0) * number + GIB
        return PROCESS_BYTES + state + frozen + FRAGMENTATION * (working + self._activations(machine))

    def _activations(self, machine: Machine) -> float:
        shape, layer = self.shape, self.shape.activations(machine.number_bytes)
        limit = micro_batch_tokens(shape, machine.memory if machine.is_gpu else None, machine.number_bytes)
        unchecked = min(CHECKPOINTING_FACTOR * limit, self.tokens * self.recipe.trainer.attempts_per_step)
        # With checkpointing: each layer's input, and one layer's activations with their gradients.
        checked = self.tokens * (shape.layers * shape.width * 4 + 2 * layer)
        logits = GIB if machine.is_gpu else 128 * 12 * shape.vocabulary
        return max(unchecked * shape.layers * layer, checked) + logits

    def sampler_bytes(self, machine: Machine) -> float:
        """With a cache for one sequence. A sampler takes more where there is more, and is then faster."""
        shape, number = self.shape, machine.number_bytes
        cache = self.tokens * shape.layers * 2 * shape.keys * number
        return shape.parameters * number + cache + (VLLM_BYTES if machine.has_vllm else 0)

    def needed(self, machine: Machine) -> int:
        """On the fullest GPU, or on the whole of a machine that has none."""
        processes = self.recipe.runtime.training_gpus(machine.is_gpu and machine.has_vllm)
        trainer, sampler = self.trainer_bytes(machine, processes), self.sampler_bytes(machine)
        if sampling_gpus := self.recipe.runtime.gpus - processes:
            return int(max(trainer, (sampler - VLLM_BYTES) / sampling_gpus + VLLM_BYTES))
        if processes > 1:
            # Rank 0's whole model.
            sampler += 4 * self.shape.parameters if self.recipe.trainer.method == "full" else self.weights(machine)
        if self.trains and self.recipe.trainer.method == "full" and not machine.is_gpu:
            # Saving and checking whole weights copy them in the host's memory, of which malloc returns little.
            sampler += 12 * self.shape.parameters
        return int(sampler + trainer * (1 if machine.is_gpu else processes))

    def remedies(self, machine: Machine) -> Iterator[str]:
        """Single changes, each of which would make it fit."""

        def fits(part: str, **changes: object) -> bool:
            changed = getattr(self.recipe, part).model_copy(update=changes)
            return (
                replace(self, recipe=self.recipe.model_copy(update={part: changed})).needed(machine) <= machine.memory
            )

        if method := next((name for name in ("lora", "qlora") if fits("trainer", method=name)), None):
            yield f"set trainer.method to {method}"
        tokens = round_limit(self.tokens) // 2
        while tokens >= LEAST_TOKENS and replace(self, tokens=tokens).needed(machine) > machine.memory:
            tokens //= 2
        if tokens >= LEAST_TOKENS:
            yield f"set prompt.max_episode_tokens to {tokens}"
        more = range(self.recipe.runtime.gpus + 1, MAX_GPUS + 1) if machine.is_gpu else ()
        if gpus := next((count for count in more if fits("runtime", gpus=count)), None):
            yield f"set runtime.gpus to {gpus}"


def longest_sequence(
    recipe: Recipe, context: int | None, opening: int = PROMPT_TOKENS, response: int = PROMPT_TOKENS
) -> int:
    """With every turn taken and every reply at its limit. `response` is what an environment says in a turn."""
    return max(_longest(each, context, opening, response) for each in recipe.by_environment(guards=False).values())


def _longest(recipe: Recipe, context: int | None, opening: int, response: int) -> int:
    prompt, plan, adapter = recipe.prompt, recipe.harnesses, adapter_named(recipe.environment.adapter)
    is_question = adapter.replies == "answer" or adapter.judge == "grader"
    turns = plan.limits.turns if plan else 1 if is_question else prompt.max_turns or DEFAULT_TURNS
    likely = opening + turns * prompt.max_new_tokens + (turns - 1) * response
    # A tool's output can be of any length, so an episode may well reach its own limit.
    stated = None if is_question else prompt.max_episode_tokens
    return min(filter(None, (stated or likely, prompt.max_episode_tokens, context)))
