"""The rounds that have been sampled ahead of training, as a checkpoint keeps them.

The weights that drew them are gone by then. Their rewards are called again when the run resumes, except for episodes,
whose environments are gone too.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from drivetrain.data.chat.render import Renderer
from drivetrain.data.example import TokenSequence
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.generation.request import Reply
from drivetrain.rollouts.groups import Rollout, RolloutBatch
from drivetrain.rollouts.tools.episode import Transcript
from drivetrain.storage import read_versioned, write_json

AHEAD_FILE, _VERSION = "ahead.json", 1


def write_ahead(path: Path, rounds: dict[int, RolloutBatch], reward: str) -> None:
    """Writes sampled rounds, by number. `reward` is the fingerprint of the rewards that gave any scores in them."""
    records = {
        number: vars(batch) | {"groups": [list(map(_record, group)) for group in batch.groups]}
        for number, batch in rounds.items()
    }
    write_json(path, {"format_version": _VERSION, "reward": reward, "rounds": records}, indent=None)


def read_ahead(
    path: Path, prompts_of: Callable[[int], list[Prompt]], renderer: Renderer, reward: str
) -> dict[int, RolloutBatch]:
    """The rounds by number, without any that another reward has scored."""
    content, rounds = read_versioned(path, _VERSION), {}
    for number, record in content["rounds"].items():
        if content["reward"] == reward or not record["columns"]:
            paired = zip(prompts_of(int(number)), record["groups"], strict=True)
            groups = [[_rollout(prompt, each, renderer) for each in group] for prompt, group in paired]
            rounds[int(number)] = RolloutBatch(**record | {"groups": groups})
    return rounds


def _record(rollout: Rollout) -> dict[str, Any]:
    reply = vars(rollout.reply) | {"inserted": [(span.start, span.stop) for span in rollout.reply.inserted]}
    record: dict[str, Any] = {"reply": reply, "text": rollout.text}
    if rollout.transcript and isinstance(start := rollout.prompt.start, ChatRow):
        prompt = {
            "last": start.messages[-1]["content"],
            "arguments": start.template_args,
            "limit": rollout.prompt.limit,
        }
        record |= {"transcript": asdict(rollout.transcript), "notes": rollout.notes, "prompt": prompt}
    return record


def _rollout(prompt: Prompt, record: dict[str, Any], renderer: Renderer) -> Rollout:
    reply = Reply(**record["reply"] | {"inserted": tuple(range(*span) for span in record["reply"]["inserted"])})
    if "transcript" not in record:
        return Rollout(prompt, reply, record["text"])
    prompt = _as_observed(prompt, renderer, **record["prompt"])
    return Rollout(prompt, reply, record["text"], Transcript(**record["transcript"]), notes=record["notes"])


def _as_observed(prompt: Prompt, renderer: Renderer, last: str, arguments: dict[str, Any], limit: int) -> Prompt:
    """A prompt with any tools and observation that its environment added."""
    start = prompt.start
    assert isinstance(start, ChatRow)
    if (last, arguments) == (start.messages[-1]["content"], start.template_args):
        return prompt
    start = ChatRow([*start.messages[:-1], start.messages[-1] | {"content": last}], start.first_reply, arguments)
    tokens, images = renderer.prompt_with_images(start)
    return replace(prompt, sequences=(TokenSequence.completing(tokens, [], images),), start=start, limit=limit)
