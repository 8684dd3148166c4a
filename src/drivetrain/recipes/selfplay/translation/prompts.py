"""A request for a translation, and the one way in which it is worded for decoding and for training."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.data.readers.files import Row
from drivetrain.data.readers.row_formats import ChatRow, TextRow
from drivetrain.errors import InputError, blame
from drivetrain.recipes.selfplay.search_config import TranslationConfig
from drivetrain.recipes.selfplay.translation.languages import Direction, Language

RECORD = "translation"
"""The key of a model's config under which self-play leaves its instructions and languages."""

_BUILT_IN = (
    "Translate from {source} to {target}. Give only the translation.\n{source}: {text}\n{target}:",
    "Put this {source} text into {target}.\n{text}\nTranslation:",
    "What is the {target} for the following {source} text?\n{text}\nAnswer:",
    "{source}: {text}\nThe same in {target}:",
    "Here is a text in {source}:\n{text}\nWrite it in {target}:",
    "You translate {source} into {target}, and add nothing.\nText: {text}\nYour translation:",
)
_PLACE = re.compile(r"\{(source|target|text)\}")


class TranslationRequest(NamedTuple):
    """A text to translate, and how."""

    text: str
    direction: Direction
    seed: int | None = None  # with one it is sampled, and without it is translated plainly
    examples: tuple[tuple[str, str], ...] = ()  # texts with their translations, which are shown first


class Draft(NamedTuple):
    """The model's reply to a request."""

    text: str
    stopped: bool = True  # False if it was cut off
    logprob: float = 0.0  # the mean over its tokens


Translate = Callable[[Iterable[TranslationRequest]], dict[TranslationRequest, Draft]]


class PromptFormat:
    """The instructions that ask for a translation, and whether they go without the chat template (`raw`)."""

    def __init__(self, instructions: tuple[str, ...], raw: bool) -> None:
        self.instructions, self.raw = instructions, raw

    @classmethod
    def chosen(cls, settings: TranslationConfig, source: ModelSource, raw: bool) -> "PromptFormat":
        """The format that the settings give, or else the one that the model was trained with, or a built-in one."""
        record, built_in = recorded(source), _BUILT_IN if settings.varied else _BUILT_IN[:1]
        instructions = settings.instructions or record.get("instructions") or built_in
        return cls(tuple(instructions), raw or bool(record.get("raw")) or not source.renderer.has_template)

    def record(self, languages: list[Language]) -> dict[str, Any]:
        """What the exported model's config keeps under `RECORD`."""
        return {"instructions": list(self.instructions), "languages": list(map(str, languages)), "raw": self.raw}

    def prompt(self, text: str, direction: Direction, seed: int | None = None) -> str:
        """The instruction, filled in. A seed chooses among the instructions."""
        values = {"source": direction.source.name, "target": direction.target.name, "text": text}
        return _PLACE.sub(lambda place: values[place[1]], self.instructions[(seed or 0) % len(self.instructions)])

    def row(self, text: str, direction: Direction, seed: int | None, **replies: str) -> Row:
        """A row as `sft` and `dpo` read it. Without a chat template, a space keeps the reply apart from the prompt."""
        prompt = self.prompt(text, direction, seed)
        gap = " " if self.raw and not prompt[-1].isspace() else ""
        return {"prompt": prompt} | {name: gap + reply if reply else "" for name, reply in replies.items()}

    def start(self, request: TranslationRequest) -> ChatRow | TextRow:
        """What the model continues for a request: any examples, and then its prompt."""
        shown = [self.row(text, request.direction, request.seed, reply=reply) for text, reply in request.examples]
        prompt = self.prompt(request.text, request.direction, request.seed)
        if self.raw:
            return TextRow("".join(f"{row['prompt']}{row['reply']}\n\n" for row in shown) + prompt)
        turns = [turn for row in shown for turn in (("user", row["prompt"]), ("assistant", row["reply"]))]
        return ChatRow([{"role": role, "content": content} for role, content in (*turns, ("user", prompt))])

    def check(self, request: TranslationRequest, source: ModelSource) -> None:
        """Refuses a request that leaves no room for a reply in the model's context."""
        length, context = len(source.renderer.prompt(self.start(request))), source.spec.context_length
        if length >= context:
            raise InputError(f"with its instruction it has {length:,} tokens; the model takes {context - 1:,}")


def recorded(source: ModelSource) -> dict[str, Any]:
    """What self-play left in a model's config, once it is checked. It is empty for any other model."""
    record = source.config.get(RECORD)
    if not isinstance(record, dict):
        return {}
    with blame(f"{RECORD} in the config.json of {source.name}"):
        load_config(TranslationConfig, {key: record[key] for key in ("instructions", "languages") if key in record})
    return record


def one_line(text: str) -> str:
    """A text with its lines joined, so that output stays aligned with input."""
    return " ".join(filter(None, map(str.strip, text.splitlines())))
