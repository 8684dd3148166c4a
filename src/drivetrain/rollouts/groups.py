"""A prompt's sampled replies with their rewards, as metrics and as saved samples."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

from drivetrain.data.chat.messages import IMAGE, Message
from drivetrain.data.example import TokenSequence
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.generation.request import Reply, Request
from drivetrain.rollouts.tools.episode import Transcript

_THUMBNAILS = 4  # of a prompt's images


@dataclass(eq=False)
class Rollout:
    """One sampled reply to a prompt, with its text and its reward."""

    prompt: Prompt
    reply: Reply
    text: str  # of an episode, its last turn's
    transcript: Transcript | None = None  # only an episode has one
    environment: Any = None  # on the first rank, until the reward functions have seen it
    reward: float | None = None  # None if no scorer applied to it
    parts: dict[str, float | None] = field(default_factory=dict)  # each scorer's, before its weight
    notes: dict[str, Any] = field(default_factory=dict)  # what a reward function logged about it

    def sequence(self, number: int) -> TokenSequence:
        """The prompt and the reply, as the reply with that number of an example."""
        request = Request(self.prompt.tokens, self.reply.seed, images=self.prompt.sequences[0].images)
        return replace(self.reply.sequence(request), reply=number)

    @property
    def messages(self) -> list[Message]:
        """What follows the prompt: the reply, or an episode's turns and the results of its calls."""
        return self.transcript.messages if self.transcript else [{"role": "assistant", "content": self.text}]


RolloutGroup = list[Rollout]
Column = list[float | None]
"""One scorer's value for each rollout of a batch."""


@dataclass(frozen=True)
class RolloutBatch:
    """Some prompts' rollouts on their way from the sampler through the rewards, with the scores so far."""

    groups: list[RolloutGroup]
    columns: dict[str, Column] = field(default_factory=dict)  # by scorer
    logged: dict[str, float] = field(default_factory=dict)  # by the reward functions
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group]

    def timed(self, phase: str, began: float) -> "RolloutBatch":
        """The batch, with the time since `began` added to a phase's."""
        return replace(self, seconds=self.seconds | {phase: self.seconds.get(phase, 0) + time.perf_counter() - began})


def scores(group: RolloutGroup) -> list[float]:
    """The rewards of the rollouts that have one."""
    return [rollout.reward for rollout in group if rollout.reward is not None]


def has_ranking(group: RolloutGroup) -> bool:
    """Whether a group's rewards differ. Weighted sums that differ only by rounding are tied."""
    rewards = scores(group) or [0]
    return not math.isclose(max(rewards), min(rewards), rel_tol=1e-12, abs_tol=1e-12)


def describe(groups: list[RolloutGroup], with_entropy: bool) -> dict[str, float | None]:
    """The metrics of a batch of rollouts."""
    rollouts = [rollout for group in groups for rollout in group]
    values: dict[str, list[float]] = {
        "reward": scores(rollouts),
        "reward_std": [statistics.stdev(each) for each in map(scores, groups) if len(each) > 1],
        "unscored": [rollout.reward is None for rollout in rollouts],
        "tied": [not has_ranking(group) for group in groups],
        "reply_length": [len(rollout.reply.logprobs) for rollout in rollouts],
        "cut_off": [not rollout.reply.stopped for rollout in rollouts],
    }
    if not any(rollout.parts for rollout in rollouts):
        values = {name: values[name] for name in ("reply_length", "cut_off")}
    if with_entropy:
        values["entropy"] = [-logprob for rollout in rollouts for logprob in rollout.reply.logprobs]
    if transcripts := [rollout.transcript for rollout in rollouts if rollout.transcript]:
        values |= {
            "tool_calls": [each.calls for each in transcripts],
            "tool_errors": [each.errors for each in transcripts],
        }
    for name in rollouts[0].parts if len(rollouts[0].parts) > 1 else ():
        values[f"reward/{name}"] = [part for rollout in rollouts if (part := rollout.parts[name]) is not None]
    return {name: statistics.fmean(each) if each else None for name, each in values.items()}


def record(group: RolloutGroup) -> dict[str, Any]:
    """A group as a line of `samples.jsonl`."""
    prompt, replies = group[0].prompt, []
    for rollout in group:
        said: dict[str, Any] = {"text": rollout.text, "tokens": rollout.reply.tokens, "stopped": rollout.reply.stopped}
        said |= {"messages": rollout.messages} if rollout.transcript else {}
        if rollout.prompt.tokens != prompt.tokens:  # its environment has added something else
            said["prompt"] = _shown(rollout.prompt)
        replies.append(rollout.notes | said | {"reward": rollout.reward, "rewards": rollout.parts})
    images = (
        {"thumbnails": [placed.image.thumbnail() for placed in prompt.images[:_THUMBNAILS]]} if prompt.images else {}
    )
    return {"row": prompt.origin, "prompt": _shown(prompt), **images, "completions": replies}


def _shown(prompt: Prompt) -> str | list[Message]:
    """A prompt as it is saved."""
    if isinstance(given := prompt.as_given, str) or not isinstance(prompt.start, ChatRow):
        return given
    return [{"role": m["role"], "content": m["content"].replace(IMAGE, "<image>")} for m in prompt.start.messages]
