"""Log-probabilities with gradients, from one pass over the distinct prefixes of a batch."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from recipes.training.prefix_tree import PrefixTree


def packed_logprobs(
    model: PreTrainedModel, input_ids: Tensor, present: Tensor, scored: Tensor, temperature: float
) -> Tensor:
    """Shaped like `input_ids`, and zero outside `scored`. `present` is false on padding."""
    tree = PrefixTree()
    predictors = []
    for ids, row_present, row_scored in zip(input_ids.cpu(), present.cpu(), scored.cpu(), strict=True):
        targets = row_scored[row_present].nonzero()[:, 0].tolist()
        # The last scored token, and all that follows it, predicts nothing that counts.
        path = tree.add(ids[row_present][: max(targets, default=0)].tolist())
        predictors += [path[target - 1] for target in targets]
    device = input_ids.device
    # As numbers, or every layer would keep a converted copy of its own for the backward pass.
    mask = torch.zeros((len(tree), len(tree)), dtype=model.dtype, device=device)
    mask.masked_fill_(~tree.visibility().to(device), -torch.inf)
    hidden_states = model.base_model(
        input_ids=torch.tensor([tree.tokens], device=device),
        position_ids=torch.tensor([tree.positions], device=device),
        attention_mask=mask[None, None],
        use_cache=False,
    ).last_hidden_state[0]
    nodes, node_of_target = torch.tensor(predictors, device=device).unique(return_inverse=True)
    logits = model.get_output_embeddings()(hidden_states[nodes] / temperature)
    chosen = logits.log_softmax(-1, dtype=torch.float32)[node_of_target, input_ids[scored]]
    return chosen.new_zeros(input_ids.shape).masked_scatter(scored, chosen)
