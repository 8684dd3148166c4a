"""How a chat template writes tool calls and their results: reads the first from a turn, and tokenises the second."""

import re
from dataclasses import dataclass
from typing import Any

from drivetrain.data.chat.messages import Message, tool_call
from drivetrain.data.chat.render import Renderer
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.errors import InputError, first_line

Schema = dict[str, Any]

_WORD = "zqvalue"
_ESCAPE = "zqspecial{}x"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": "?", "parameters": _PARAMETERS}}


def _syntax(opening: str, closing: str, **content: Any) -> dict[str, Any]:
    """A response template for transformers' parser. A call's content is JSON, unless it is said to be another."""
    named = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}} if "<name>" in opening else {}
    calls = {"open_pattern": opening, "repeats": True, "content": "json"} | ({"close": closing} if closing else {})
    return {"start_anchor": _WORD, "fields": {"tool_calls": calls | named | content, "content": {"content": "text"}}}


def _tags(pattern: str) -> dict[str, Any]:
    """Content that has a tag for each argument. The parser gives the values the types that the tool declares."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


_SYNTAXES = [
    _syntax("<tool_call>", "</tool_call>"),  # Qwen2.5, Qwen3, Hermes, Granite and our chatml
    _syntax(  # Qwen3.5 and Qwen3-Coder
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "</tool_call>",
        **_tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    _syntax(  # GLM
        r"<tool_call>(?P<name>[\w.-]+)(?=\s*<)",
        "</tool_call>",
        **_tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    _syntax(r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]+)[^{]*?<\|message\|>", ""),  # gpt-oss
    _syntax(r"\[TOOL_CALLS\]", ""),  # Mistral
    _syntax(r'(?:<\|python_tag\|>)?(?=\{\s*"name"\s*:)', ""),  # Llama 3
]


@dataclass(frozen=True)
class Turn:
    """One of the model's turns, as a message."""

    message: Message
    fault: str = ""  # why a call in it cannot be read


class CallFormat:
    """The syntax of one chat template's calls: its tokenizer's `response_template`, or the first of ours that fits."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.tokenizer = renderer, renderer.tokenizer
        if not renderer.has_template:
            raise InputError("tools need a chat template, and the model has none; set model.chat_template to chatml")
        chat = ChatRow(_called(["probe"]), 1, {"tools": [_PROBE_TOOL]})
        if not (written := next(renderer.replies(chat, True, set()), None)):
            raise InputError(
                "the model's chat template leaves out tools or their calls; set model.chat_template to chatml or "
                "another that has them, and teach it with `drivetrain sft` first"
            )
        first, tokens = written.target_positions[0] + 1, written.tokens.tolist()
        self.end: int = tokens[-1]
        """The token that ends a turn with calls."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(filter(None, special), key=len)[::-1])) or "$^")
        self._own = getattr(self.tokenizer, "response_template", None)
        self._opening = "<tool_call>" if "<tool_call>" in renderer.decode(tokens[first:]) else None
        for syntax in [self._own] if self._own else _SYNTAXES:
            self._syntax = syntax
            calls = self.read(tokens[:first], tokens[first:], True, [_PROBE_TOOL]).message.get("tool_calls", [])
            if [(c["function"]["name"], c["function"]["arguments"]) for c in calls] == [("probe", {"key": _WORD})]:
                break
        else:
            raise InputError(
                f"the chat template writes a call as {renderer.decode(tokens[first:])!r:.200}, which cannot be read "
                "back; give the tokenizer a response_template that reads it, or set model.chat_template to chatml"
            )
        if _WORD not in renderer.decode(self.results([{"role": "tool", "name": "probe", "content": _WORD}], -1, {})):
            raise InputError("the chat template leaves out a tool's result; set model.chat_template to another")

    def read(self, before: list[int], tokens: list[int], stopped: bool, tools: list[Schema]) -> Turn:
        """A turn's text and calls. A turn that was cut off makes none, and nor does reasoning."""
        content = tokens[:-1] if stopped else tokens
        plain = {"role": "assistant", "content": self.renderer.reply_text(before, content, False)}
        thought, closed, text = self.renderer.decode(content).rpartition("</think>")
        is_thinking = "<think>" in text or (
            not closed and self.renderer.decode(before[-4:]).strip().endswith("<think>")
        )
        if is_thinking or not stopped:
            return Turn(plain)
        try:
            if self._own:
                parsed = self.tokenizer.parse_response(tokens, prefix=before, tools=tools)
            else:
                parsed = self.tokenizer.parse_response(text, self._syntax, prefix="", tools=tools)
            found = parsed.get("tool_calls") or []
            calls = [_checked(call) for each in found for call in (each if isinstance(each, list) else [each])]
        except (ValueError, TypeError, KeyError, RecursionError, InputError) as error:
            return Turn(plain, first_line(error.__cause__ or error)[:200])
        if not calls:
            return Turn(plain, "it has no name" if self._opening and self._opening in text else "")
        words = self._special.sub("", parsed.get("content") or "")
        return Turn(plain | {"content": words if self._own else thought + closed + words, "tool_calls": calls})

    def results(self, messages: list[Message], last: int, arguments: dict[str, Any]) -> list[int]:
        """The ids between a turn's `last` token and the model's next turn, with these results in them.

        They come from a made-up conversation, as many templates rewrite the earlier turns of a real one. A special
        token that a result spells out stays text.
        """
        spelled: dict[str, str] = {}

        def escaped(found: re.Match[str]) -> str:
            mark = _ESCAPE.format(len(spelled))
            spelled[mark] = found[0]
            return mark

        called = _called([message["name"] for message in messages])
        answers = [
            message | {"content": self._special.sub(escaped, message["content"]), "tool_call_id": call["id"]}
            for message, call in zip(messages, called[-1]["tool_calls"], strict=True)
        ]
        template = self.renderer.template
        chat = template.adapted(ChatRow(called + answers, 1, {"tools": [_PROBE_TOOL]} | arguments))
        ending = template.render(chat.messages[:2], chat.template_args).partition(_WORD)[2].rstrip()
        text = template.render(chat.messages, chat.template_args, generate=True).partition(_WORD)[2]
        if not text.startswith(ending):
            raise InputError("the chat template writes a call otherwise once its result follows, so no turn can go on")
        tokens, before = list[int](), self.renderer.encode(ending)
        for piece in re.split(f"({_ESCAPE.format('[0-9]+')})", text.removeprefix(ending)):
            if piece in spelled:
                tokens += self.tokenizer.encode(spelled[piece], add_special_tokens=False, split_special_tokens=True)
            else:
                tokens += self.renderer.continuation(ending, before, piece)
        return tokens[1:] if tokens[:1] == [last] else tokens


def _called(names: list[str]) -> list[Message]:
    """A question, and a turn that calls these tools. Only the last call has `_WORD` in it."""
    calls = [
        {"id": f"call{place:05}", "type": "function", "function": {"name": name, "arguments": {"key": "?"}}}
        for place, name in enumerate(names)
    ]
    calls[-1]["function"] = {"name": names[-1], "arguments": {"key": _WORD}}
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]


def _checked(found: Any) -> dict[str, Any]:
    """A parsed call in OpenAI's form."""
    if not isinstance(found, dict):
        raise InputError("it must be an object with a name and arguments")
    function = tool_call(found)["function"]
    if not (isinstance(function.get("name"), str) and isinstance(function["arguments"], dict)):
        raise InputError("it must have a name, and an object for its arguments")
    return {"type": "function", "function": {key: function[key] for key in ("name", "arguments")}}
