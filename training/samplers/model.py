"""The forward pass of a packable model, for sampling.

It is written out because, at a few tokens a pass, transformers' own spends as long in Python as in arithmetic. The
trainer does use transformers' own, so `logprob_gap` compares the two at every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

# Half the spacing of float16's smallest numbers. bfloat16 weights lose no more than this in float16.
FLOAT16_ROUNDING = 2**-25

# The linear layers behind each of a layer's four products.
_PROJECTED = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class Projection:
    """Linear layers that read the same input, as one product.

    LoRA stays apart from the base weights: merging would cost a pass over them at each step, and rounds in bfloat16.
    """

    def __init__(self, *linears: nn.Linear) -> None:
        weight = _joined([linear.weight for linear in linears])
        bias = None if linears[0].bias is None else _joined([linear.bias for linear in linears])
        self._multiply, self._dtype = _multiplier(weight, bias), weight.dtype
        self._lora: list[Tensor] = []

    def load_lora(self, *layers: LoraLayer) -> bool:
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


@dataclass(frozen=True)
class _LayerInputs:
    """What every layer needs to know about the tokens of one pass."""

    cos: Tensor
    # Negated in its first half, so that rolling a vector by half its width completes the rotation.
    sin: Tensor
    slots: Tensor
    # Added to the attention scores. It has a row for each token and each of the query heads that share a key head.
    mask: Tensor


def _norm(module: nn.Module) -> Callable[[Tensor], Tensor]:
    weight = module.weight.detach()
    return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=module.variance_epsilon)


def _linears(layer: nn.Module) -> list[list[nn.Module]]:
    return [[attrgetter(name)(layer) for name in names] for names in _PROJECTED]


class _Layer:
    def __init__(self, layer: nn.Module) -> None:
        attention = layer.self_attn
        self._projections = [Projection(*linears) for linears in _linears(layer)]
        self._before_attention, self._before_mlp = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self._activation = layer.mlp.act_fn.forward
        self._heads, self._key_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.width = attention.head_dim

    def load_lora(self, layer: nn.Module) -> bool:
        pairs = zip(self._projections, _linears(layer), strict=True)
        return sum(projection.load_lora(*adapted) for projection, adapted in pairs) > 0

    def __call__(self, hidden: Tensor, cache: Tensor, current: _LayerInputs) -> Tensor:
        into_attention, out_of_attention, into_mlp, out_of_mlp = self._projections
        attended = self._attend(into_attention(self._before_attention(hidden)), cache, current)
        hidden = out_of_attention(attended).add_(hidden)
        gate, up = into_mlp(self._before_mlp(hidden)).chunk(2, dim=1)
        return out_of_mlp(self._activation(gate).mul_(up)).add_(hidden)

    def _attend(self, projected: Tensor, cache: Tensor, current: _LayerInputs) -> Tensor:
        count, heads, key_heads = len(projected), self._heads, self._key_heads
        # Queries, then keys, then values: [head, token, width].
        by_head = projected.view(count, -1, self.width).transpose(0, 1)
        rotated = by_head[: heads + key_heads]
        if self._head_norms:
            for part, norm in zip(rotated.split([heads, key_heads]), self._head_norms, strict=True):
                part.copy_(norm(part))
        rolled = rotated.roll(self.width // 2, -1)
        rotated.mul_(current.cos).addcmul_(rolled, current.sin)
        cache.index_copy_(1, current.slots, by_head[heads:])
        keys, values = cache[None].chunk(2, dim=1)
        # Query heads that share a key head go in as extra rows, so that the cache is never copied.
        queries = by_head[:heads].reshape(1, key_heads, -1, self.width)
        attended = functional.scaled_dot_product_attention(queries, keys, values, current.mask)
        return attended.reshape(heads, count, -1).transpose(0, 1).reshape(count, -1)


class SamplingModel:
    """Made from the base model before PEFT wraps it."""

    def __init__(self, base: PreTrainedModel) -> None:
        backbone = base.base_model
        self._embedding, self._rotary, self._norm = backbone.embed_tokens, backbone.rotary_emb, _norm(backbone.norm)
        self._layers = [_Layer(layer) for layer in backbone.layers]
        self._head = Projection(base.get_output_embeddings())
        self._config, self._dtype, self.device = base.config, base.dtype, base.device

    @torch.no_grad()
    def use_adapter(self, model: PeftModel) -> bool:
        """Whether any LoRA weights have moved to new addresses."""
        pairs = zip(self._layers, model.get_base_model().base_model.layers, strict=True)
        return sum(layer.load_lora(adapted) for layer, adapted in pairs) > 0

    def empty_cache(self, slots: int) -> Tensor:
        """[layer, key heads then value heads, slot, width]"""
        shape = (len(self._layers), 2 * self._config.num_key_value_heads, slots, self._layers[0].width)
        return torch.zeros(shape, dtype=self._dtype, device=self.device)

    def hidden_states(self, cache: Tensor, tokens: Tensor, positions: Tensor, written: Tensor, seen: Tensor) -> Tensor:
        """Each token goes into its `written` slot and attends to the slots that its row of `seen` marks."""
        hidden = self._embedding(tokens)
        cos, sin = self._rotary(hidden, positions[None])
        sin[..., : sin.size(-1) // 2].neg_()
        mask = torch.zeros_like(seen, dtype=self._dtype).masked_fill_(~seen, -torch.inf)
        sharing = self._config.num_attention_heads // self._config.num_key_value_heads
        current = _LayerInputs(cos, sin, written, mask.repeat(sharing, 1))
        for layer, layer_cache in zip(self._layers, cache[:, :, : seen.size(1)], strict=True):
            hidden = layer(hidden, layer_cache, current)
        return hidden

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._head(self._norm(hidden_states)).float()
