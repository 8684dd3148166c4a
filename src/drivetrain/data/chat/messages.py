"""Brings the messages of OpenAI's, ShareGPT's and other formats to the one that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from drivetrain.config.base import as_list
from drivetrain.config.limits import TOO_DEEP, check_depth
from drivetrain.errors import InputError, blame

Message = dict[str, Any]

IMAGE = "\ue000image\ue001"
"""Stands in a message's text for each of its `images`. No template touches private-use characters."""
NO_VIDEO = "and video and sound are not supported"
REASONING = ("reasoning_content", "reasoning", "thinking")
KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", "tools", "functions", "images", *REASONING}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SPEAKERS = {
    "user": "human prompter",
    "assistant": "gpt chatgpt bot chatbot model ai bard bing",
    "tool": "observation function function_response tool_response",
}
_ROLE_OF = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers.split()}
_TRAINED = (
    "weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "train", "do_train", "trainable",
    "training", "label",
)  # fmt: skip
_MASKED = ("masked", "mask", "ignore")
_ARGUMENTS = ("arguments", "args", "parameters", "input")
_FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64")
_SPEAKER, _SAID = {"role", "from"}, {"content", "value", "tool_calls"}
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_TURNS = [re.compile(rf"(?:\A\s*|{gap})(Human|User|Assistant): ?") for gap in ("\n\n", "\n")]


@dataclass(frozen=True)
class ImagePlace:
    """Stands among a message's `images` for one of the row's own."""

    index: int = -1  # which, if the message says


def messages_of(value: Any, column: str) -> list[Message]:
    """A column's messages, each with a standard role and with text as its content."""
    if not isinstance(value, list | dict):
        raise InputError(f"{column} must be a list of messages, not {value!r:.60}")
    messages = []
    for number, message in enumerate([value] if isinstance(value, dict) else value, 1):
        with blame(f"message {number} of {column}"):
            messages.append(_message(message))
    return messages


def transcript(text: str) -> list[Message] | None:
    """The turns of a text in the style of Anthropic's HH data, or None for any other."""
    for turn in _TURNS:
        before, *parts = turn.split(text)
        roles = ["assistant" if speaker == "Assistant" else "user" for speaker in parts[::2]]
        if not before and roles[:1] == ["user"] and "assistant" in roles:
            return [{"role": role, "content": said.strip()} for role, said in zip(roles, parts[1::2], strict=True)]
    return None


def cell_messages(cell: str) -> Any:
    """The messages that a CSV cell holds as JSON or as Python prints them. Any other cell stays as it is."""
    if not _MESSAGE_LIST.match(cell):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = parse(cell)
            is_chat = all(isinstance(each, dict) and each.keys() & _SAID and each.keys() & _SPEAKER for each in found)
            return found if is_chat else cell
    if re.search(r"""["'](role|from)["']:""", cell):
        raise InputError(f"{cell!r:.60} looks like messages, but is not valid JSON; save the rows as JSONL")
    return cell


def flag(value: Any) -> bool | None:
    """A yes or a no, however a file spells it. None for any other value."""
    return _FLAGS.get(str(value).strip().lower())


def decoded(value: Any, name: str) -> Any:
    """A structured value, which CSV and some Parquet files hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        check_depth(found := json.loads(value) if value else None, name)
    except RecursionError:
        raise InputError(f"{name} {TOO_DEEP}") from None
    except ValueError:
        raise InputError(f"{name} must be a list or JSON text, not {value!r:.60}") from None
    return found


def text_of(value: Any, name: str) -> str:
    """Whole numbers have one spelling. Other numbers do not: 1.10 has been read as 1.1."""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise InputError(f"{name} must be text, not {'null' if value is None else repr(value):.60}")


def _message(message: Any) -> Message:
    """One message in the form that templates take. A turn that is masked gets the weight 0."""
    if not isinstance(message, dict) or not (message.keys() & {"role", "from"}):
        raise InputError(f"expected an object with a role and content, found {message!r:.60}")
    rest = {name: value for name, value in message.items() if value is not None}
    role = str(rest.pop("role", rest.pop("from", None))).strip().lower()
    content = rest.pop("content", rest.pop("value", None))
    calls = decoded(rest.pop("tool_calls", None) or rest.pop("function_call", None), "tool_calls")
    if role in ("function_call", "tool_call"):  # ShareGPT's are JSON in the text
        role, content, calls = "assistant", "", decoded(content, "value")
    if (role := _ROLE_OF.get(role, role)) not in _ROLES:
        raise InputError(f"unknown role {role!r:.40}; the roles are {', '.join(_ROLES)}")
    if name := next((name for name in ("audio", "video", "videos") if rest.get(name)), None):
        raise InputError(f"it has {name}, {NO_VIDEO}")
    attached = [image for name in ("images", "image") for image in as_list(rest.pop(name, None) or [])]
    if calls:  # templates test for the key, and print a null as "None"
        rest["tool_calls"] = [tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        content = "" if content is None else content
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        content = _joined(content, rest, role)
    if role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not _is_trained(rest, role):
        rest["weight"] = 0
    if attached:
        rest["images"], content = attached + rest.get("images", []), IMAGE * len(attached) + text_of(content, "content")
    return {**rest, "role": role, "content": text_of(content, "content")}


def with_parts(message: Message) -> Message:
    """A message with typed parts for its content, as a vision-language model's template and TRL's rewards take it."""
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(message["content"].split(IMAGE)):
        if index:
            parts.append({"type": "image"})
        if text or IMAGE not in message["content"]:
            parts.append({"type": "text", "text": text})
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def tool_call(call: Any) -> dict[str, Any]:
    """A tool call in OpenAI's form, however the row spells it."""
    call = decoded(call, "a tool call")
    if not (isinstance(call, dict) and isinstance(function := call.get("function", call), dict)):
        raise InputError(f"a tool call must be an object with a name and arguments, not {call!r:.60}")
    arguments: Any = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), {})
    if isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # it was encoded twice
        arguments = decoded(arguments, "a tool call's arguments")
    named = {key: value for key, value in function.items() if key not in _ARGUMENTS[1:]} | {"arguments": arguments}
    if "function" in call:
        return call | {"function": named}
    named = {key: value for key, value in named.items() if key not in ("id", "type")}
    return {"type": "function", "function": named} | ({"id": call["id"]} if "id" in call else {})


def _joined(parts: list[dict[str, Any]], rest: Message, role: str) -> Any:
    """The text of a content's parts. Any reasoning and images among them move to the message's own fields."""
    texts = []
    if len(trained := {_is_trained(dict(part), role) for part in parts}) > 1:
        raise InputError("only some of its parts are masked, but a turn is either trained or not")
    if trained == {False}:
        rest["weight"] = 0
    for part in parts:
        said = next((part[key] for key in ("text", "value", "content", "thinking") if part.get(key) is not None), None)
        if part["type"] in _TEXT_PARTS:
            texts.append(text_of(said, "a text part"))
        elif part["type"] in REASONING:
            rest[REASONING[0]] = rest.get(REASONING[0], "") + text_of(said, "a reasoning part")
        elif part["type"] in _IMAGE_PARTS:
            key = next((key for key in _IMAGE_KEYS if part.get(key)), "")
            index = part["index"] if type(part.get("index")) is int else -1
            image = f"data:;base64,{part[key]}" if key == "base64" else part[key] if key else ImagePlace(index)
            rest.setdefault("images", []).append(image)
            texts.append(IMAGE)
        elif role == "tool" and not re.search("image|audio|video", str(part["type"])):
            return parts  # a tool's own list of objects
        else:
            why = NO_VIDEO if re.search("audio|video", str(part["type"])) else "and only text and images are read"
            raise InputError(f"it has a part of the type {part['type']!r:.40}, {why}")
    return "".join(texts)


def _is_trained(rest: Message, role: str) -> bool:
    """Whether a turn is trained on. It takes out the keys by which trainers mask one."""
    trained = True
    for key in [key for key in rest if key.lower() in (*_TRAINED, *_MASKED)]:
        if (value := rest.pop(key)) in ("", None) or role != "assistant":
            continue
        if (said := flag(value)) is None:
            raise InputError(f"{key} is {value!r:.40}, but a turn is either trained or not: make it 0 or 1")
        trained &= said != (key.lower() in _MASKED)
    return trained
