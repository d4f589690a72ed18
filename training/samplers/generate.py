"""Sampling by transformers' own `generate`, for models that cannot be packed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from trl.trainer.utils import pad

from training.samplers.base import Completion, Decoding, Request, WaveSampler, Weights

BATCH = 32
# With padding. `generate` takes all of a batch's prompts in one pass.
BATCH_TOKENS = 16_384


class GenerateSampler(WaveSampler):
    """It runs the trainer's own model, which PEFT changes in place."""

    name = "generate"

    def __init__(self, base: PreTrainedModel) -> None:
        super().__init__(getattr(base.config, "max_position_embeddings", None) or 2**31)
        self._model = base
        # `generate` fills whatever a call leaves unset from these, such as the model's suggested top-p.
        base.generation_config = GenerationConfig(eos_token_id=base.generation_config.eos_token_id)

    def _load(self, model: Weights) -> None:
        self._model = model

    @torch.no_grad()
    def _sample(self, requests: list[Request]) -> list[Completion]:
        prompts, decoding = [each.prompt for each in requests], requests[0].decoding
        size = min(max(BATCH_TOKENS // max(map(len, prompts), default=1), 1), BATCH)
        batches = (prompts[start : start + size] for start in range(0, len(prompts), size))
        return [completion for batch in batches for completion in self._sample_batch(batch, decoding)]

    def _sample_batch(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Completion]:
        rows = [torch.tensor(prompt, device=self._model.device) for prompt in prompts]
        stop_ids = sorted(decoding.stop_ids)
        sampling = {"do_sample": True, "temperature": decoding.temperature, "top_k": 0} if decoding.temperature else {}
        output = self._model.generate(
            input_ids=pad(rows, padding_value=stop_ids[0], padding_side="left"),
            attention_mask=pad([torch.ones_like(row) for row in rows], padding_side="left"),
            max_new_tokens=decoding.max_new_tokens,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
            return_dict_in_generate=True,
            output_scores=True,
            **sampling,
        )
        tokens = output.sequences[:, -len(output.scores) :]
        steps = [scores.log_softmax(-1).gather(1, tokens[:, [step]]) for step, scores in enumerate(output.scores)]
        return [_until_stop(*row, decoding) for row in zip(tokens, torch.cat(steps, dim=1), strict=True)]


def _until_stop(tokens: Tensor, logprobs: Tensor, decoding: Decoding) -> Completion:
    ids = tokens.tolist()
    length = next((index + 1 for index, token in enumerate(ids) if token in decoding.stop_ids), len(ids))
    return decoding.completion(ids[:length], logprobs[:length].tolist())
