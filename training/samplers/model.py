"""The forward pass of Llama and Qwen models, for sampling on a CPU.

It is written out because, at a few tokens a pass, transformers' own spends as long in Python as in arithmetic. The
trainer does use transformers' own, so `logprob_gap` compares the two at every step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from training.encoder import Encoder
from training.weights import dense_weight

# Half the spacing of float16's smallest numbers. bfloat16 weights lose no more than this in float16.
FLOAT16_ROUNDING = 2**-25

# Given a layer's number, its scaled queries as [token, key head, query head, width], and what its cache gets as
# [token, keys or values, head, width]. The result is shaped like the queries.
Attend = Callable[[int, Tensor, Tensor], Tensor]

# The linear layers behind each of a layer's four products.
_PROJECTED = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def is_written_out(config: PreTrainedConfig) -> bool:
    """The tests compare each of these with stock code."""
    if config.model_type in ("idefics3", "qwen2_audio"):
        # They only put their features in the place of some embeddings.
        config = config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    # These change with the longest row of a batch.
    fixed_rotation = (getattr(config, "rope_parameters", None) or {}).get("rope_type") not in ("dynamic", "longrope")
    return config.model_type in ("llama", "qwen2", "qwen3") and layers <= {"full_attention"} and fixed_rotation


class Projection:
    """Linear layers that read the same input, as one product with a copy of their weights.

    LoRA stays apart from the base weights: merging would cost a pass over them at each step, and rounds in bfloat16.
    """

    def __init__(self, linears: Sequence[nn.Module], dtype: torch.dtype) -> None:
        weight = torch.cat(list(map(dense_weight, linears))).to(dtype)
        bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears]).to(dtype)
        self._multiply, self._dtype = _multiplier(weight, bias), dtype
        self._lora: list[Callable[[Tensor], Tensor]] = []

    def load_lora(self, layers: Sequence[LoraLayer]) -> None:
        [name] = layers[0].active_adapters
        down = torch.cat([layer.lora_A[name].weight for layer in layers])
        up = torch.block_diag(*(layer.lora_B[name].weight * layer.scaling[name] for layer in layers))
        self._lora = [_multiplier(weight.to(self._dtype), None) for weight in (down, up)]

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self._multiply(inputs)
        return outputs.add_(self._lora[1](self._lora[0](inputs))) if self._lora else outputs


def _multiplier(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A pass of a few tokens waits for memory, so the weights are stored in the order they will be read."""
    # An operator's Python wrapper searches its arguments at every call, which takes as long as a small product.
    if weight.dtype == torch.float32 and _fits_float16(weight):
        # Half the bytes to read. The arithmetic stays in float32.
        halved = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
        return lambda inputs: multiply(inputs, halved)
    if _has_onednn(weight.dtype):
        blocked = torch.ops.mkldnn._reorder_linear_weight(weight)
        multiply = torch.ops.mkldnn._linear_pointwise.default._op
        return lambda inputs: multiply(inputs, blocked, bias, "none", [], "")
    return lambda inputs: functional.linear(inputs, weight, bias)


def _fits_float16(weight: Tensor) -> bool:
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not torch.cpu.get_capabilities().get("avx2"):
        return False
    # In pieces that stay in the processor's cache.
    return all(rows.half().float().sub_(rows).abs_().max() <= FLOAT16_ROUNDING for rows in weight.split(128))


def _has_onednn(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _norm(module: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    weight = module.weight.to(dtype, copy=True)
    return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=module.variance_epsilon)


def _linears(layer: nn.Module) -> list[list[nn.Module]]:
    return [[attrgetter(name)(layer) for name in names] for names in _PROJECTED]


class _Layer:
    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        attention = layer.self_attn
        self._projections = [Projection(linears, dtype) for linears in _linears(layer)]
        self._before_attention = _norm(layer.input_layernorm, dtype)
        self._before_mlp = _norm(layer.post_attention_layernorm, dtype)
        self._head_norms = [_norm(norm, dtype) for name, norm in attention.named_children() if name.endswith("_norm")]
        self._activation = layer.mlp.act_fn.forward
        self._heads, self._key_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self._index, self.width = attention.layer_idx, attention.head_dim

    def load_lora(self, layer: nn.Module) -> None:
        for projection, adapted in zip(self._projections, _linears(layer), strict=True):
            projection.load_lora(adapted)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        into_attention, out_of_attention, into_mlp, out_of_mlp = self._projections
        # Queries, then keys, then values.
        by_head = into_attention(self._before_attention(hidden)).view(len(hidden), -1, self.width)
        rotated = by_head[:, : self._heads + self._key_heads]
        if self._head_norms:
            for part, norm in zip(rotated.tensor_split([self._heads], 1), self._head_norms, strict=True):
                part.copy_(norm(part))
        rolled = rotated.roll(self.width // 2, -1)
        rotated.mul_(cos).addcmul_(rolled, sin)
        queries = by_head[:, : self._heads].unflatten(1, (self._key_heads, -1)) * self.width**-0.5
        attended = attend(self._index, queries, by_head[:, self._heads :].unflatten(1, (2, -1)))
        hidden = out_of_attention(attended.flatten(1)).add_(hidden)
        gate, up = into_mlp(self._before_mlp(hidden)).chunk(2, dim=1)
        return out_of_mlp(self._activation(gate).mul_(up)).add_(hidden)


class SamplingModel:
    _embedding: Tensor

    def __init__(self, base: PreTrainedModel, dtype: torch.dtype, encoder: Encoder | None = None) -> None:
        config, self._encoder = base.config.get_text_config(), encoder
        self.dtype, self._rotary, self._key_heads = dtype, base.get_decoder().rotary_emb, config.num_key_value_heads
        self.sharing = config.num_attention_heads // self._key_heads
        self._take(base)

    def load_whole(self, model: PreTrainedModel) -> None:
        self._take(model)
        self._embedding = self._embedding.clone()

    @torch.no_grad()
    def _take(self, model: PreTrainedModel) -> None:
        backbone = model.get_decoder()
        # The old ones go first, so that both are never held.
        self._layers = []
        self._layers = [_Layer(layer, self.dtype) for layer in backbone.layers]
        # Shared with the model, since LoRA leaves it as it is.
        self._embedding = backbone.embed_tokens.weight.detach().to(self.dtype)
        self._norm = _norm(backbone.norm, self.dtype)
        self._head = Projection([model.get_output_embeddings()], self.dtype)

    def load_lora(self, model: PeftModel) -> None:
        for layer, adapted in zip(self._layers, model.get_base_model().get_decoder().layers, strict=True):
            layer.load_lora(adapted)

    def cache_shape(self, tokens: int) -> tuple[int, ...]:
        return len(self._layers), 2, self._key_heads, tokens, self._layers[0].width

    def hidden_states(self, tokens: list[int], positions: list[int], attend: Attend) -> Tensor:
        if self._encoder and (media := [token for token in tokens if token < 0]):
            ids = torch.tensor(tokens)
            hidden = self._embedding[ids.clamp(min=0)]
            hidden[ids < 0] = self._encoder.states(media)[:, 0].to(self.dtype)
        else:
            hidden = self._embedding[torch.tensor(tokens)]
        cos, sin = (each[0, :, None] for each in self._rotary(hidden, torch.tensor([positions])))
        # Rolling a vector by half its width then completes the rotation.
        sin[..., : sin.size(-1) // 2].neg_()
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, attend)
        return hidden

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._head(self._norm(hidden_states)).float()
