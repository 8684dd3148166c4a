"""A round's scored replies become pairs, or sequences with advantages. Both keep the ids as they were sampled."""

import math
import statistics
from collections.abc import Iterator

import torch

from drivetrain.data.example import Example
from drivetrain.recipes.online.config import OnlineConfig, OnlinePreferenceConfig
from drivetrain.rollouts.groups import Rollout, RolloutGroup, has_ranking, scores

_STD_FLOOR = 1e-4  # as in TRL


def best_and_worst(groups: list[RolloutGroup]) -> list[Example]:
    """A preference pair from each group that is not tied: its best reply and its worst."""
    pairs = []
    for group in filter(has_ranking, groups):
        high, low = max(scores(group)), min(scores(group))
        best, worst = (next(rollout for rollout in group if rollout.reward == reward) for reward in (high, low))
        win_rate = torch.tensor([1 / (1 + math.exp(low - high))])
        pairs.append(Example((best.sequence(0), worst.sequence(1)), best.prompt.origin, {"win_rate": win_rate}))
    return pairs


def trained_parts(groups: list[RolloutGroup], config: OnlineConfig, budget: int, shared: bool) -> list[RolloutGroup]:
    """The replies that are trained on, by example.

    A group is one example, so that its prompt is computed once, or as few as keep within the token budget. Tied groups
    matter only to a KL term or a teacher, and a round in which all are tied only to a teacher.
    """
    settings, has_teacher = config.preference, bool(config.distill.teacher)
    if not (has_teacher or any(map(has_ranking, groups))):
        return []
    kept = (_unmasked(group, settings) for group in groups if has_teacher or settings.beta or has_ranking(group))
    return [part for group in kept if group for part in _split_by_budget(group, budget, shared)]


def as_example(part: RolloutGroup) -> Example:
    """Some replies to one prompt, with the sampler's log-probabilities as the column `sampled`."""
    sequences = tuple(rollout.sequence(number) for number, rollout in enumerate(part))
    sampled = torch.tensor([logprob for rollout in part for logprob in rollout.reply.logprobs])
    return Example(sequences, part[0].prompt.origin, {"sampled": sampled})


def by_token(parts: list[RolloutGroup], values: dict[Rollout, float]) -> list[torch.Tensor]:
    """A column in which each target has its reply's value."""
    return [torch.tensor([values[each] for each in part for _ in each.reply.logprobs]) for part in parts]


def advantages(
    groups: list[RolloutGroup], settings: OnlinePreferenceConfig, penalties: dict[Rollout, float]
) -> dict[Rollout, float]:
    """Each reply's `(reward - penalty - baseline) / (std + 1e-4)`. One without a reward has 0."""
    rewards = [{r: r.reward - penalties.get(r, 0) for r in group if r.reward is not None} for group in groups]
    everything = [reward for group in rewards for reward in group.values()]
    batch_std = statistics.stdev(everything) if len(everything) > 1 else 0
    found = {rollout: 0.0 for group in groups for rollout in group}
    for group, own in zip(groups, rewards, strict=True):
        if len(own) < 2 or not (penalties or has_ranking(group)):
            continue
        std = batch_std if settings.scale_rewards == "batch" else statistics.stdev(own.values())
        scale = 1 if settings.scale_rewards == "none" else 1 / (std + _STD_FLOOR)
        if settings.baseline == "leave_one_out":  # r - mean(others) = (r - mean) * n / (n - 1)
            scale *= len(own) / (len(own) - 1)
        mean = statistics.mean(own.values())
        found |= {rollout: (reward - mean) * scale for rollout, reward in own.items()}
    return found


def token_weights(groups: list[RolloutGroup], parts: list[RolloutGroup], config: OnlineConfig) -> dict[Rollout, float]:
    """The factor for each trained reply's tokens that turns their mean into the normalizer's, over the whole round."""
    settings, trained = config.preference, [rollout for part in parts for rollout in part]
    targets, replies = _targets(trained), sum(map(len, groups))
    if settings.normalizer == "sequence":
        return {rollout: targets / (replies * _targets([rollout])) for rollout in trained}
    if settings.normalizer == "constant":
        return dict.fromkeys(trained, targets / (replies * config.sampling.max_new_tokens))
    return dict.fromkeys(trained, targets / max(sum(_targets(_unmasked(group, settings)) for group in groups), 1))


def _unmasked(group: RolloutGroup, settings: OnlinePreferenceConfig) -> RolloutGroup:
    return [rollout for rollout in group if rollout.reply.stopped or not settings.mask_truncated]


def _targets(rollouts: list[Rollout]) -> int:
    return sum(len(rollout.reply.logprobs) for rollout in rollouts)


def _split_by_budget(group: RolloutGroup, budget: int, shared: bool) -> Iterator[RolloutGroup]:
    """Splits a group into parts within the token budget.

    A part may take as many tokens again as its prompt, however small the budget: that at most doubles its size.
    Unless the prompt is `shared`, it counts again for each reply. So does one that an environment has made another.
    """
    part: RolloutGroup = []
    prompt, used = group[0].prompt.tokens, 0
    for rollout in group:
        repeated = 0 if shared and rollout.prompt.tokens == prompt else len(rollout.prompt.tokens)
        if part and used + repeated + len(rollout.reply.tokens) > max(budget - len(prompt), len(prompt)):
            yield part
            part, used = [], 0
        used += len(rollout.reply.tokens) + (repeated if part else 0)
        part.append(rollout)
    yield part
