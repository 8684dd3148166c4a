"""Brings the messages of OpenAI's, ShareGPT's and other formats to the one that chat templates take."""

import json
import re
from typing import Any

from drivetrain.config.limits import TOO_DEEP, check_depth
from drivetrain.errors import InputError, blame

Message = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking")
KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", *REASONING}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SPEAKERS = {
    "user": "human prompter",
    "assistant": "gpt chatgpt bot chatbot model ai bard bing",
    "tool": "observation function function_response tool_response",
}
_ROLE_OF = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers.split()}
_TRAINED = ("weight", "loss", "loss_mask", "loss_weight", "train", "trainable", "training", "label")
_MASKED = ("masked", "mask")
_FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def messages_of(value: Any, column: str) -> list[Message]:
    if not isinstance(value, list | dict):
        raise InputError(f"{column} must be a list of messages, not {value!r:.60}")
    messages = []
    for number, message in enumerate([value] if isinstance(value, dict) else value, 1):
        with blame(f"message {number} of {column}"):
            messages.append(_message(message))
    return messages


def transcript(text: str) -> list[Message] | None:
    """The turns of a text in the style of Anthropic's HH data, or None for any other."""
    before, *parts = _TURN.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[who], "content": said.strip()} for who, said in zip(parts[::2], parts[1::2], strict=True)]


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
    if not isinstance(message, dict) or not (message.keys() & {"role", "from"}):
        raise InputError(f"expected an object with a role and content, found {message!r:.60}")
    rest = {name: value for name, value in message.items() if value is not None}
    role, content = (
        str(rest.pop("role", rest.pop("from", None))).strip().lower(),
        rest.pop("content", rest.pop("value", None)),
    )
    calls = decoded(rest.pop("tool_calls", None) or rest.pop("function_call", None), "tool_calls")
    if role in ("function_call", "tool_call"):  # ShareGPT's are JSON in the text
        role, content, calls = "assistant", "", decoded(content, "value")
    if (role := _ROLE_OF.get(role, role)) not in _ROLES:
        raise InputError(f"unknown role {role!r:.40}; the roles are {', '.join(_ROLES)}")
    if any(rest.get(name) for name in ("images", "image", "audio", "videos")):
        raise InputError("it has an image, audio or video, and this model takes only text")
    if calls:  # templates test for the key, and print a null as "None"
        rest["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        content = "" if content is None else content
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        content = _joined(content, rest, role)
    if role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not _is_trained(rest, role):
        rest["weight"] = 0
    return {**rest, "role": role, "content": text_of(content, "content")}


def _call(call: Any) -> dict[str, Any]:
    call = decoded(call, "a tool call")
    if not (isinstance(call, dict) and isinstance(function := call.get("function", call), dict)):
        raise InputError(f"a tool call must be an object with a name and arguments, not {call!r:.60}")
    if "function" in call:
        return call
    named = {key: value for key, value in function.items() if key not in ("id", "type")}
    return {"type": "function", "function": named} | ({"id": call["id"]} if "id" in call else {})


def _joined(parts: list[dict[str, Any]], rest: Message, role: str) -> Any:
    """The text of a content's parts. Any reasoning among them moves to the message's own field."""
    texts = []
    for part in parts:
        said = next((part[key] for key in ("text", "value", "content", "thinking") if part.get(key) is not None), None)
        if part["type"] in _TEXT_PARTS:
            texts.append(text_of(said, "a text part"))
        elif part["type"] in REASONING:
            rest[REASONING[0]] = rest.get(REASONING[0], "") + text_of(said, "a reasoning part")
        elif role == "tool" and not re.search("image|audio|video", str(part["type"])):
            return parts  # a tool's own list of objects
        else:
            raise InputError(f"it has a part of the type {part['type']!r:.40}, and this model takes only text")
    return "".join(texts)


def _is_trained(rest: Message, role: str) -> bool:
    """Takes out the keys by which trainers mask a turn."""
    trained = True
    for key in (*_TRAINED, *_MASKED):
        if (value := rest.pop(key, "")) == "" or role != "assistant":
            continue
        if (said := flag(value)) is None:
            raise InputError(f"{key} is {value!r:.40}, but a turn is either trained or not: make it 0 or 1")
        trained &= said != (key in _MASKED)
    return trained
