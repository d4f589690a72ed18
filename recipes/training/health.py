"""What a step's rollouts say about whether training can work."""

from collections import defaultdict
from statistics import fmean

from recipes.training.rollouts import Rollout


def has_contrast(groups: list[list[Rollout]]) -> bool:
    return any(len({rollout.judgement.reward for rollout in group} - {None}) > 1 for group in groups)


def health_of(rollouts: list[Rollout], sampling_seconds: float) -> dict[str, float]:
    """Errors are left out, so a step of nothing but errors has no figures."""
    rewards: dict[int, list[float]] = defaultdict(list)
    for rollout in rollouts:
        if rollout.judgement.reward is not None:
            rewards[rollout.group].append(rollout.judgement.reward)
    played = [rollout for rollout in rollouts if rollout.rows]
    rows = [row for rollout in played for row in rollout.rows]
    sampled = [logprob for row in rows for logprob, own in zip(row.logprobs, row.loss_mask, strict=True) if own]
    if not (rewards and sampled):
        return {}
    return {
        "reward": fmean(reward for group in rewards.values() for reward in group),
        "no_contrast_share": fmean(len(set(group)) == 1 for group in rewards.values()),
        "truncation_rate": fmean(each.cut_off for each in played),
        "completion_length": len(sampled) / len(played),
        "turns": sum(len(row.prompt_lengths) for row in rows) / len(played),
        # The expected surprise at a sampled token is the entropy, and every sampler can supply it.
        "entropy": -fmean(sampled),
        "tokens_per_second": len(sampled) / sampling_seconds,
    }
