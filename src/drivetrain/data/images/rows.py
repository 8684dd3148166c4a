"""Finds a row's images and their places in its conversation, in TRL's, LLaMA-Factory's and LLaVA's forms."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from drivetrain.config.base import as_list
from drivetrain.console import plural
from drivetrain.data.chat.messages import IMAGE, ImagePlace, Message
from drivetrain.data.images.image import read_image
from drivetrain.data.images.processor import ImageProcessor
from drivetrain.data.readers.files import Row
from drivetrain.data.readers.row_formats import ChatRow, TextRow
from drivetrain.errors import InputError

_COLUMNS = ("images", "image", "image_url", "image_path")
_TAG = "<image>"
_SEPARATOR = re.compile(r"(?<=<image>)\n|\n(?=<image>\Z)")  # LLaVA's rows have one; a template writes its own
_NAMES_IMAGE = re.compile(r"data:image/.*|.*\.(png|jpe?g|webp|gif|bmp|tiff?|avif|ppm)", re.IGNORECASE)


def with_images(item: ChatRow | TextRow, row: Row, processor: ImageProcessor | None) -> ChatRow | TextRow:
    """A row's conversation, in whose messages each `IMAGE` has an entry in `images` that is known to decode.

    The row's own images fill the empty image parts, or else the `<image>` tags; or else they open the first question.
    """
    column = next((name for name in _COLUMNS if row.get(name)), None)
    given, messages = _listed(row[column]) if column else [], item.messages if isinstance(item, ChatRow) else []
    if not (given or any("images" in message for message in messages)):
        if processor:
            _check_has_none(row, messages)
        return item
    if not processor:
        what = f"the row has {column}" if given else "a message has an image"
        why = "this model takes only text, or its folder lacks preprocessor_config.json"
        raise InputError(f"{what}, and {why}{'; data.ignore leaves a column out' * bool(given)}")
    if isinstance(item, TextRow):
        raise InputError("a row with images needs messages, or a prompt and a completion, through a chat template")

    messages = _with_places(messages, len(given))
    places = [each.index for message in messages for each in message.get("images", ()) if isinstance(each, ImagePlace)]
    if len(places) != len(given) and places:
        raise InputError(
            f"the row has {plural(len(given), 'image')}, but its messages have {plural(len(places), 'place')} for one"
        )
    if given and not places:
        raise InputError(
            f"its messages hold their own images, so those in {column} have no place; set data.ignore to it"
        )
    if sorted(places) == list(range(len(given))):
        given = [given[index] for index in places]
    waiting, folder = iter(given), getattr(row, "folder", Path())
    for message in (message for message in messages if "images" in message):
        if message["role"] == "assistant" or message["content"].count(IMAGE) != len(message["images"]):
            raise InputError("an image can be in a prompt, but not in a reply")
        values = (next(waiting) if isinstance(value, ImagePlace) else value for value in message["images"])
        message["images"] = [read_image(value, folder, processor.settings.fetch_urls) for value in values]
    return replace(item, messages=messages)


def _check_has_none(row: Row, messages: list[Message]) -> None:
    """Refuses a conversation that seems to have an image which the model would not get."""
    questions = (message["content"].strip() for message in messages if message["role"] == "user")
    if any(text.startswith(_TAG) or text.endswith(_TAG) for text in questions):
        raise InputError(f"its text has {_TAG}, but the row has no images; data.columns.images names their column")
    said = "".join(message["content"] for message in messages)
    for column, cell in row.items() if messages else ():
        for value in _listed(cell):
            value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
            if isinstance(value, bytes) or (
                isinstance(value, str) and _NAMES_IMAGE.fullmatch(value) and value not in said
            ):
                raise InputError(
                    f"{column} seems to hold an image, which the model would not see; call the column images, "
                    "or set data.columns.images or data.ignore to it"
                )


def _listed(cell: Any) -> list[Any]:
    """The images in a cell. A CSV file holds several as a list, in JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell.strip())
    return [image for image in as_list(cell) if (any(image.values()) if isinstance(image, dict) else image)]


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """Copies of the messages, with places for a row's images if their parts have none."""
    messages = [dict(message) for message in messages]
    if any("images" in message for message in messages):
        for message in (each for each in messages if each["content"].count(_TAG) == len(each.get("images", ()))):
            message["content"] = _SEPARATOR.sub("", message["content"]).replace(_TAG, "")  # left from a conversion
        return messages
    for message in (message for message in messages if message["role"] != "assistant" and _TAG in message["content"]):
        message |= {
            "images": [ImagePlace()] * message["content"].count(_TAG),
            "content": _SEPARATOR.sub("", message["content"]).replace(_TAG, IMAGE),
        }
    first = next((message for message in messages if message["role"] == "user"), None)
    if first and not any("images" in message for message in messages):
        first |= {"images": [ImagePlace()] * count, "content": IMAGE * count + first["content"]}
    return messages
