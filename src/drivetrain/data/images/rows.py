"""Finds a row's images and their places in its conversation, in TRL's, LLaMA-Factory's and LLaVA's forms."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from drivetrain.config.base import as_list
from drivetrain.console import plural
from drivetrain.data.chat.messages import IMAGE, Message
from drivetrain.data.images.image import read_image
from drivetrain.data.images.processor import ImageProcessor
from drivetrain.data.readers.files import Row
from drivetrain.data.readers.row_formats import ChatRow, TextRow
from drivetrain.errors import InputError

_COLUMNS = ("images", "image", "image_url", "image_path")
_TAG = "<image>"


def with_images(item: ChatRow | TextRow, row: Row, processor: ImageProcessor | None) -> ChatRow | TextRow:
    """A row's conversation, in whose messages each `IMAGE` has an entry in `images` that is known to decode.

    The row's own images fill the empty image parts, or else the `<image>` tags; or else they open the first question.
    """
    column = next((name for name in _COLUMNS if row.get(name)), None)
    given, messages = _listed(row[column]) if column else [], item.messages if isinstance(item, ChatRow) else []
    if not (given or any("images" in message for message in messages)):
        questions = (message["content"].strip() for message in messages if message["role"] == "user")
        if processor and any(text.startswith(_TAG) or text.endswith(_TAG) for text in questions):
            raise InputError(f"its text has {_TAG}, but the row has no images; data.columns.images names their column")
        return item
    if not processor:
        what = f"the row has {column}" if given else "a message has an image"
        raise InputError(f"{what}, and this model takes only text{'; data.ignore leaves a column out' * bool(given)}")
    if isinstance(item, TextRow):
        raise InputError("a row with images needs messages, or a prompt and a chat template; data.raw must be off")

    messages = _with_places(messages, len(given))
    places = sum(message.get("images", []).count(None) for message in messages)
    if places != len(given) and places:
        raise InputError(
            f"the row has {plural(len(given), 'image')}, but its messages have {plural(places, 'place')} for one"
        )
    if given and not places:
        raise InputError(
            f"its messages hold their own images, so those in {column} have no place; set data.ignore to it"
        )
    waiting, folder = iter(given), getattr(row, "folder", Path())
    for message in (message for message in messages if "images" in message):
        if message["role"] == "assistant" or message["content"].count(IMAGE) != len(message["images"]):
            raise InputError("an image can be in a prompt, but not in a reply")
        values = (next(waiting) if value is None else value for value in message["images"])
        message["images"] = [read_image(value, folder, processor.settings.fetch_urls) for value in values]
    return replace(item, messages=messages)


def _listed(cell: Any) -> list[Any]:
    """The images in a cell. A CSV file holds several as a JSON list."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return [image for image in as_list(cell) if image]


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """Copies of the messages, with places for a row's images if their parts have none."""
    messages = [dict(message) for message in messages]
    if any("images" in message for message in messages):
        return messages
    for message in (message for message in messages if message["role"] != "assistant" and _TAG in message["content"]):
        message |= {
            "images": [None] * message["content"].count(_TAG),
            "content": message["content"].replace(_TAG, IMAGE),
        }
    first = next((message for message in messages if message["role"] == "user"), None)
    if first and not any("images" in message for message in messages):
        first |= {"images": [None] * count, "content": IMAGE * count + first["content"]}
    return messages
