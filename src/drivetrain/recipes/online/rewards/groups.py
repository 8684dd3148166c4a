"""A prompt's scored replies become a pair, or sequences with advantages. Both keep the ids as they were sampled."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from drivetrain.data.chat.messages import IMAGE
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.generation.request import Reply

_STD_FLOOR = 1e-4  # as in TRL
_THUMBNAILS = 4  # of a prompt's images


@dataclass
class Rollout:
    """One sampled reply to a prompt, with its text and its reward."""

    prompt: Prompt
    reply: Reply
    text: str
    reward: float | None = None  # None if no scorer applied to it
    parts: dict[str, float | None] = field(default_factory=dict)  # each scorer's, before its weight
    notes: dict[str, Any] = field(default_factory=dict)  # what a reward function logged about it

    def sequence(self, number: int) -> TokenSequence:
        """The prompt and the reply, as the reply with that number of an example."""
        sequence = TokenSequence.completing(self.prompt.tokens, self.reply.tokens, self.prompt.sequences[0].images)
        return replace(sequence, reply=number)


RolloutGroup = list[Rollout]


def scores(group: RolloutGroup) -> list[float]:
    """The rewards of the rollouts that have one."""
    return [rollout.reward for rollout in group if rollout.reward is not None]


def has_ranking(group: RolloutGroup) -> bool:
    """Whether a group's rewards differ. Weighted sums that differ only by rounding are tied."""
    rewards = scores(group) or [0]
    return not math.isclose(max(rewards), min(rewards), rel_tol=1e-12, abs_tol=1e-12)


def best_and_worst(groups: list[RolloutGroup]) -> list[Example]:
    """A preference pair from each group that is not tied: its best reply and its worst."""
    pairs = []
    for group in filter(has_ranking, groups):
        high, low = max(scores(group)), min(scores(group))
        best, worst = (next(rollout for rollout in group if rollout.reward == reward) for reward in (high, low))
        win_rate = torch.tensor([1 / (1 + math.exp(low - high))])
        pairs.append(Example((best.sequence(0), worst.sequence(1)), best.prompt.origin, {"win_rate": win_rate}))
    return pairs


def with_advantages(groups: list[RolloutGroup], keep_tied: bool, budget: int, shared: bool = True) -> list[Example]:
    """GRPO's examples, in which each token has the advantage `(r - mean) / (std + 1e-4)` of its reply.

    A group is one example, so that its prompt is computed once, or as few as keep within the token budget. Tied groups
    matter only to a KL term. If they are left out, the advantages shrink so that the mean over the remaining tokens is
    the mean over all.
    """
    if not any(map(has_ranking, groups)):
        return []
    kept = [group for group in groups if keep_tied or has_ranking(group)]
    share, examples = _reply_tokens(kept) / _reply_tokens(groups), []
    for group in kept:
        rewards = scores(group) if has_ranking(group) else []
        mean = statistics.mean(rewards) if rewards else 0
        scale = share / (statistics.stdev(rewards) + _STD_FLOOR) if rewards else 0.0
        for part in _split_by_budget(group, budget, shared):
            advantages = [0.0 if r.reward is None else (r.reward - mean) * scale for r in part for _ in r.reply.tokens]
            sampled = [logprob for rollout in part for logprob in rollout.reply.logprobs]
            columns = {"advantage": torch.tensor(advantages), "sampled": torch.tensor(sampled)}
            sequences = tuple(rollout.sequence(number) for number, rollout in enumerate(part))
            examples.append(Example(sequences, group[0].prompt.origin, columns))
    return examples


def describe(groups: list[RolloutGroup]) -> dict[str, float | None]:
    """The metrics of a batch of rollouts."""
    rollouts = [rollout for group in groups for rollout in group]
    values: dict[str, list[float]] = {
        "reward": scores(rollouts),
        "reward_std": [statistics.stdev(each) for each in map(scores, groups) if len(each) > 1],
        "unscored": [rollout.reward is None for rollout in rollouts],
        "tied": [not has_ranking(group) for group in groups],
        "reply_length": [len(rollout.reply.tokens) for rollout in rollouts],
        "cut_off": [not rollout.reply.stopped for rollout in rollouts],
    }
    for name in rollouts[0].parts if len(rollouts[0].parts) > 1 else ():
        values[f"reward/{name}"] = [part for rollout in rollouts if (part := rollout.parts[name]) is not None]
    return {name: float(statistics.mean(each)) if each else None for name, each in values.items()}


def record(group: RolloutGroup) -> dict[str, Any]:
    """A group as a line of `samples.jsonl`."""
    prompt, replies = group[0].prompt, []
    for rollout in group:
        said = {"text": rollout.text, "tokens": rollout.reply.tokens, "stopped": rollout.reply.stopped}
        replies.append(rollout.notes | said | {"reward": rollout.reward, "rewards": rollout.parts})
    given = prompt.as_given
    if isinstance(prompt.start, ChatRow) and not isinstance(given, str):
        given = [{"role": m["role"], "content": m["content"].replace(IMAGE, "<image>")} for m in prompt.start.messages]
    images = (
        {"thumbnails": [placed.image.thumbnail() for placed in prompt.images[:_THUMBNAILS]]} if prompt.images else {}
    )
    return {"row": prompt.origin, "prompt": given, **images, "completions": replies}


def _reply_tokens(groups: list[RolloutGroup]) -> int:
    return sum(len(rollout.reply.tokens) for group in groups for rollout in group)


def _split_by_budget(group: RolloutGroup, budget: int, shared: bool) -> list[RolloutGroup]:
    """Splits a group into parts within the token budget.

    A part may take as many tokens again as its prompt, however small the budget: that at most doubles its size.
    Unless the prompt is `shared`, it counts again for each reply.
    """
    prompt = len(group[0].prompt.tokens)
    parts: list[RolloutGroup] = [[]]
    for rollout in group:
        repeated = 0 if shared else prompt * len(parts[-1])
        if parts[-1] and _reply_tokens([parts[-1], [rollout]]) + repeated > max(budget - prompt, prompt):
            parts.append([])
        parts[-1].append(rollout)
    return parts
