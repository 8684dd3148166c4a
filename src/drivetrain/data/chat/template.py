"""A chat template: how it wants its messages, and which parts of a conversation it leaves out."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from drivetrain.config.text import library_errors
from drivetrain.data.chat.messages import IMAGE, KNOWN_KEYS, REASONING, Message, with_parts
from drivetrain.data.chat.tokenizer import Tokenizer, has_our_chatml
from drivetrain.data.images.processor import ImageProcessor
from drivetrain.data.readers.row_formats import ChatRow, Dropped, tools_of
from drivetrain.errors import InputError

MARK = "\ue000mark\ue001"  # private-use characters, which no template touches
_ASKED: Message = {"role": "user", "content": "?"}
_MOST_PROBES = 4096  # that are remembered
_TIME_CODES = "aAbBcdDeFHIjmMpSTxXyYzZ"
_PLAIN_TIME = re.compile(r"""strftime_now(?:\s*\(\s*("[^"\\]*"|'[^'\\]*')\s*\)|\s+is\s+(?:not\s+)?(?:un)?defined)""")


class Template:
    """A chat template, with what probing it has shown about the roles and fields that it renders."""

    def __init__(
        self, tokenizer: Tokenizer, arguments: dict[str, Any], now: datetime, processor: ImageProcessor | None = None
    ) -> None:
        self.tokenizer, self.arguments, self._clock = tokenizer, arguments, _stopped_clock(now)
        self.processor, self._now = processor, now
        self._words = set(re.findall(r"\w+", json.dumps(tokenizer.chat_template).replace("\\n", " ")))
        self._lost: dict[str, set[tuple[str, int]]] = {}

    def render(self, messages: list[Message], arguments: dict[str, Any], generate: bool = False) -> str:
        """The text of a conversation. With `generate`, it ends in the opening of a reply."""
        if self.processor:
            has_images = any(IMAGE in message["content"] for message in messages)
            if self._takes_parts and (has_images or not self._takes_text):
                messages = [
                    each if each["role"] == "tool" and IMAGE not in each["content"] else with_parts(each)
                    for each in messages
                ]
            elif has_images and has_our_chatml(self.tokenizer):
                raise InputError("chatml has no place for an image; set model.chat_template to an instruct model's id")
            elif has_images:
                messages = [
                    each | {"content": each["content"].replace(IMAGE, self.processor.token)} for each in messages
                ]
        return self._render(messages, arguments, generate)

    def _render(self, messages: list[Message], arguments: dict[str, Any], generate: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("these are chat messages, but the model has no chat template; try chatml as its template")
        with library_errors("the chat template failed"):
            arguments = self.arguments | arguments
            template = self.tokenizer.get_chat_template(tools=arguments.get("tools"))
            template = self._clock + template if "strftime_now" in template else template
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=generate, **arguments
            )

    def time_shown(self) -> list[str]:
        """Those parts of the date and time that it can print. With a format that is no literal, that is all of them."""
        given = self.tokenizer.chat_template or ""
        text = "\n".join(given.values()) if isinstance(given, dict) else given
        formats = _PLAIN_TIME.findall(text)
        is_known = len(formats) == text.count("strftime_now")
        return [
            self._now.strftime(f"%{code}") for code in _TIME_CODES if not is_known or f"%{code}" in "".join(formats)
        ]

    def adapted(self, chat: ChatRow) -> ChatRow:
        """The conversation with the roles, keys and form of tool arguments that this template knows."""
        messages, first_reply = list[Message](), chat.first_reply
        arguments = chat.template_args
        for index, given in enumerate(chat.messages):
            message, role = dict(given), given["role"]
            if (tools := tools_of(message)) and not ("tools" in message and self._has_message_tools):
                arguments = {"tools": tools} | arguments
            if (role == "developer" and not self._has_developer) or (role == "ipython" and role not in self._words):
                message["role"] = "system" if role == "developer" else "tool"
            thinks_inline = role == "assistant" and "</think>" in message["content"] and not reasoning_of(message)
            if thinks_inline and self._has_reasoning:
                thought, _, answer = message["content"].partition("</think>")
                if thought.lstrip().startswith("<think>") or "<think>" not in thought:
                    message |= {REASONING[0]: thought.lstrip().removeprefix("<think>").strip("\n")}
                    message["content"] = answer.lstrip("\n")
            if thought := reasoning_of(message):
                message |= {key: thought for key in REASONING if key in self._words}
            if "tool_calls" in message:
                message["tool_calls"] = [self._adapted_call(call) for call in message["tool_calls"]]
            if role == "developer" and messages and messages[-1]["role"] == message["role"] == "system":
                messages[-1]["content"] += f"\n\n{message['content']}"  # most templates take only one
                first_reply -= index < chat.first_reply
            else:
                messages.append(message)
        return ChatRow(messages, first_reply, arguments)

    def unread_keys(self, chat: ChatRow) -> set[str]:
        """The keys of messages that neither we nor the template read."""
        return {key for message in chat.messages for key in message} - KNOWN_KEYS - self._words

    def lost(self, messages: list[Message], arguments: dict[str, Any], generate: bool) -> set[tuple[str, int]]:
        """What leaves no trace: `tools`, and a message's `content` or `call`, each with that message's place.

        It is tried once for each sequence of roles.
        """
        outline = [(m["role"], bool(m["content"].strip()), len(m.get("tool_calls", ()))) for m in messages]
        key = repr((outline, generate, {name: name == "tools" or value for name, value in arguments.items()}))
        if key not in self._lost:
            if len(self._lost) >= _MOST_PROBES:
                self._lost.clear()
            self._lost[key] = self._probe(messages, arguments, generate)
        return self._lost[key]

    def _probe(self, messages: list[Message], arguments: dict[str, Any], generate: bool) -> set[tuple[str, int]]:
        """Renders the conversation with a mark in each part, and gives the parts whose mark is missing."""
        marks: dict[str, tuple[str, int]] = {}

        def mark(part: str, index: int) -> str:
            marks[word := f"zqmark{len(marks)}x"] = part, index
            return word

        marked = [dict(message) for message in messages]
        for index, message in enumerate(marked):
            if message["content"].strip():
                message["content"] += mark("content", index)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [_with_function(call, name=mark("call", index)) for call in calls]
        text = self.render(marked, arguments, generate)
        lost = {part for word, part in marks.items() if word not in text}
        if arguments.get("tools") and text == self.render(marked, arguments | {"tools": None}, generate):
            lost.add(("tools", 0))
        return lost

    def _adapted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """A tool call with its arguments as an object or as JSON text, whichever the template needs."""
        arguments = call["function"].get("arguments")
        if isinstance(arguments, str) and self._takes_objects:
            try:
                arguments = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                raise Dropped("a tool call's arguments are not valid JSON") from None
        elif isinstance(arguments, dict) and not self._takes_objects:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call if arguments is None else _with_function(call, arguments=arguments)

    def _shows(self, messages: list[Message]) -> bool:
        """Whether `MARK` survives the rendering of these messages."""
        return MARK in _tried(self.render, messages)

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether it reads a content's typed parts, and does not just print the list."""
        text = _tried(self._render, [{"role": "user", "content": [{"type": "text", "text": "zqmark"}]}])
        return "zqmark" in text and "'type'" not in text

    @cached_property
    def _takes_text(self) -> bool:
        """Whether it reads a content that is plain text. LLaVA's shows nothing of one."""
        text = _tried(self._render, [{"role": "user", "content": MARK}, {"role": "assistant", "content": MARK}])
        return text.count(MARK) == 2

    @cached_property
    def _has_developer(self) -> bool:
        """Whether it knows the developer role.

        Many print any role that they get, though their model has never seen this one.
        """
        return "developer" in self._words and self._shows([{"role": "developer", "content": MARK}, _ASKED])

    @cached_property
    def _has_message_tools(self) -> bool:
        """Whether it takes the tools from the system message, as Phi's does."""
        return self._shows([{"role": "system", "content": "!", "tools": MARK}, _ASKED])

    @cached_property
    def _has_reasoning(self) -> bool:
        """Whether it takes a reply's reasoning from a field."""
        return self._shows([_ASKED, {"role": "assistant", "content": "!"} | dict.fromkeys(REASONING, MARK)])

    @cached_property
    def _takes_objects(self) -> bool:
        """Whether a call's arguments are to be an object. Some templates print them as they are, and so need JSON."""
        for arguments in ({"key": "value"}, '{"key": "value"}'):
            call = {"id": "call00001", "type": "function", "function": {"name": "tool", "arguments": arguments}}
            messages: list[Message] = [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
            with suppress(InputError):
                if "{'key'" not in self.render(messages, {}):
                    return isinstance(arguments, dict)
        return True


def _tried(render: Callable[[list[Message], dict[str, Any]], str], messages: list[Message]) -> str:
    """The text of a probe, which is empty if the template refuses its messages."""
    try:
        return render(messages, {})
    except InputError:
        return ""


def _with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """A copy of a tool call, with another name or other arguments."""
    return call | {"function": call["function"] | changes}


def reasoning_of(message: Message) -> str:
    """The reasoning that a message has in a field of its own, if any."""
    return next((message[key] for key in REASONING if isinstance(message.get(key), str) and message[key].strip()), "")


def _stopped_clock(now: datetime) -> str:
    """A Jinja macro that takes the place of transformers' `strftime_now`."""
    replacements = {code: json.dumps(now.strftime(f"%{code}")) for code in _TIME_CODES}
    fields = "".join(f"|replace('%{code}', {text})" for code, text in replacements.items())
    return "{% macro strftime_now(format) %}{{ format" + fields + " }}{% endmacro %}"
