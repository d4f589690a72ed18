"""Turns logits into each request's next token, with that request's own settings and random numbers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from training.samplers.base import Request
from training.workspace import SamplerFailure

BLOCK = 256


def draw(logits: Tensor, rows: Sequence[Sequence[Request]]) -> None:
    """Adds a token to every request. Those of one row have the same temperature and top-p."""
    settings = [requests[0].decoding for requests in rows]
    temperatures = torch.tensor([[each.temperature or 1.0] for each in settings], device=logits.device)
    logprobs = (logits / temperatures).log_softmax(-1)
    requests = [request for row in rows for request in row]
    own = torch.tensor([index for index, row in enumerate(rows) for _ in row], device=logits.device)
    greedy = [not request.decoding.temperature for request in requests]
    if all(greedy):
        tokens = logprobs.argmax(-1)[own]
    else:
        chances = logprobs.exp()
        for row, each in enumerate(settings):
            if each.temperature and each.top_p < 1:
                _keep_nucleus(chances[row], each.top_p)
        tokens = _race(chances, own, requests)
        if any(greedy):
            tokens = torch.where(own.new_tensor(greedy).bool(), logprobs.argmax(-1)[own], tokens)
    chosen = logprobs[own, tokens]
    if chosen.isnan().any():
        raise SamplerFailure("The model's output is not a number. If it was being trained, lower the learning rate.")
    for request, token, logprob in zip(requests, tokens.tolist(), chosen.tolist(), strict=True):
        request.add(token, logprob)


def _race(chances: Tensor, rows: Tensor, requests: Sequence[Request]) -> Tensor:
    """The Gumbel-max trick, for a block of tokens and then within it, which takes few random numbers.

    Rounding seldom changes its winner. It often changes that of one random number laid against the cumulative sum.
    """
    if short := -chances.size(1) % BLOCK:
        chances = functional.pad(chances, (0, short))
    blocks = chances.unflatten(1, (-1, BLOCK))
    waits = np.stack([request.chance.standard_exponential(BLOCK + blocks.size(1)) for request in requests])
    speeds = torch.from_numpy(waits).to(chances.device).reciprocal_()
    block = (blocks.sum(-1)[rows] * speeds[:, BLOCK:]).argmax(-1)
    return block * BLOCK + (blocks[rows, block] * speeds[:, :BLOCK]).argmax(-1)


def _keep_nucleus(chances: Tensor, top_p: float) -> None:
    # Sorting a whole vocabulary would take longer than the model does.
    likeliest = chances.topk(min(BLOCK, len(chances))).values
    while likeliest.sum() < top_p and len(likeliest) < len(chances):
        likeliest = chances.topk(min(16 * len(likeliest), len(chances))).values
    last = (likeliest.cumsum(0)[:-1] < top_p).sum()
    chances.masked_fill_(chances < likeliest[last], 0)
