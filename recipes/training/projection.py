"""Linear layers and their LoRA weights, arranged for passes of a few tokens without gradients."""

from collections.abc import Callable, Sequence

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional

# Half the spacing of float16's smallest numbers. bfloat16 weights lose no more than this in float16.
FLOAT16_ROUNDING = 2**-25


class Projection:
    """Linear layers that read the same input, as one product.

    LoRA stays apart from the base weights: merging would cost a pass over them at each step, and rounds in bfloat16.
    """

    def __init__(self, *linears: nn.Linear) -> None:
        weight = _joined([linear.weight for linear in linears])
        bias = None if linears[0].bias is None else _joined([linear.bias for linear in linears])
        self._multiply, self._dtype = _multiplier(weight, bias), weight.dtype
        self._lora: list[Tensor] = []

    def take(self, *layers: LoraLayer) -> bool:
        """Whether the LoRA weights have moved to new addresses, as they do when their rank changes."""
        [name] = layers[0].active_adapters
        down = torch.cat([layer.lora_A[name].weight for layer in layers]).t()
        up = torch.block_diag(*(layer.lora_B[name].weight.t() * layer.scaling[name] for layer in layers))
        moved = not self._lora or self._lora[0].shape != down.shape
        if moved:
            self._lora = [each.new_empty(each.shape, dtype=self._dtype) for each in (down, up)]
        # In place, because a CUDA graph holds these addresses.
        self._lora[0].copy_(down)
        self._lora[1].copy_(up)
        return moved

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self._multiply(inputs)
        return outputs.addmm_(inputs.mm(self._lora[0]), self._lora[1]) if self._lora else outputs


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].detach() if len(tensors) == 1 else torch.cat(list(tensors)).detach()


def _multiplier(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """On a CPU a pass of a few tokens waits for memory, so the weights are stored in the order they will be read."""
    if weight.is_cpu and weight.dtype == torch.float32 and _fits_float16(weight):
        # Half the bytes to read. The arithmetic stays in float32.
        halved = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        # The operator's Python wrapper searches its arguments at every call, which takes as long as a small product.
        multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
        return lambda inputs: multiply(inputs, halved)
    if weight.is_cpu and weight.dtype == torch.bfloat16 and _has_onednn_bfloat16():
        blocked = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, blocked, bias, "none", [], "")
    return lambda inputs: functional.linear(inputs, weight, bias)


def _fits_float16(weight: Tensor) -> bool:
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not torch.cpu.get_capabilities().get("avx2"):
        return False
    # In pieces that stay in the processor's cache.
    return all(rows.half().float().sub_(rows).abs_().max() <= FLOAT16_ROUNDING for rows in weight.split(128))


def _has_onednn_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
