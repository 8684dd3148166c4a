"""The one way from text to token ids, for training and for generation."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from drivetrain.config import limits
from drivetrain.data.chat.messages import Message
from drivetrain.data.chat.template import MARK, Template, reasoning_of
from drivetrain.data.chat.tokenizer import Tokenizer, start_tokens
from drivetrain.data.example import TokenSequence
from drivetrain.data.images.image import Image, PlacedImage
from drivetrain.data.images.processor import ImageProcessor
from drivetrain.data.prefixes import common_length
from drivetrain.data.readers.row_formats import ChatRow, Dropped, TextRow
from drivetrain.errors import InputError

_CONTROL = re.compile(r"\s*(<\|[^\s|]+\|>|<start_of_turn>|(<s>\s*)?\[/?INST\])")  # the marks of the usual templates


class Renderer:
    """Turns conversations and text into token ids and targets.

    Each reply is trained after exactly the ids from which it would be generated.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        template_args: dict[str, Any],
        now: datetime | None = None,
        processor: ImageProcessor | None = None,
    ) -> None:
        """Some templates print today's date. A resumed run passes the time at which it began as `now`."""
        self.tokenizer, self.vocab_size, self.processor = tokenizer, vocab_size, processor
        self.template = Template(tokenizer, template_args, now or datetime.now(), processor)
        self.has_template = bool(tokenizer.chat_template)
        self.has_turns = False
        """Whether anything has gone through the template, and so ends as a turn does."""
        self.endings: set[int] = set()
        """The tokens that tool calls have ended with."""
        self.has_plain_pairs = False
        """Whether a pair for a reward model was plain text, which ends in the end token."""
        self.exported_tokenizer: Tokenizer | None = None
        """The tokenizer that `check` compares with."""
        self.check: Callable[[str, list[int]], None] | None = None
        """A hook that is given each text with its ids."""
        self._start = start_tokens(tokenizer)
        added = tokenizer.added_tokens_decoder.items()
        self._added = {index for index, token in added if token.special and token.content.strip()}

    @contextmanager
    def recording_usage(self, usage: set[str | int]) -> Iterator[None]:
        """Adds to `usage` what the rendering within this has set, for `add_usage` in another process or run."""
        before = self._take_usage()
        try:
            yield
        finally:
            usage |= self._take_usage()
            self.add_usage(before)

    def add_usage(self, usage: set[str | int]) -> None:
        self.has_turns |= "turns" in usage
        self.has_plain_pairs |= "plain pairs" in usage
        self.endings |= {token for token in usage if isinstance(token, int)}
        if self.processor:
            self.processor.used |= "images" in usage

    def _take_usage(self) -> set[str | int]:
        """Clears what rendering has set, and returns it: names for the flags, and the ids of `endings`."""
        has_images = bool(self.processor and self.processor.used)
        flags = {"turns": self.has_turns, "plain pairs": self.has_plain_pairs, "images": has_images}
        usage: set[str | int] = {*(name for name, is_set in flags.items() if is_set), *self.endings}
        self.has_turns, self.has_plain_pairs, self.endings = False, False, set()
        if self.processor:
            self.processor.used = False
        return usage

    def prompt(self, item: ChatRow | TextRow) -> list[int]:
        """The ids from which a reply is generated."""
        return self.prompt_with_images(item)[0]

    def prompt_with_images(self, item: ChatRow | TextRow) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """The ids from which a reply is generated, and the images among them."""
        item = self.as_written(item)
        if isinstance(item, TextRow):
            return self._started(self.encode(item.prompt)), ()
        chat, self.has_turns = self.template.adapted(item), True
        if missing := self._missing(chat.messages, chat.template_args):
            raise Dropped(f"the chat template leaves out {missing}; model.chat_template sets another")
        return self._context(self.template.render(chat.messages, chat.template_args, generate=True), chat.messages)[1:]

    def whole(self, item: ChatRow | TextRow) -> list[int]:
        """The ids of a whole conversation as `apply_chat_template` gives them, or of plain text with its end token."""
        item = self.as_written(item)
        if isinstance(item, TextRow):
            text, end = item.prompt + item.completion, self.tokenizer.eos_token or ""
            return self._started(self.encode(text if item.templated else text.removesuffix(end) + end))
        chat = self.template.adapted(item)
        if lost := self.template.lost(chat.messages, chat.template_args, generate=False):
            what = {"tools": "the tools", "call": "a tool call", "content": "a message"}[min(lost)[0]]
            raise Dropped(f"the chat template leaves out {what}; model.chat_template sets another")
        return self.encode(self.template.render(chat.messages, chat.template_args))

    def _context(self, text: str, messages: list[Message]) -> tuple[str, list[int], tuple[PlacedImage, ...]]:
        """The messages' text with all that stands for their images, its ids, and the images among those."""
        images: list[Image] = [image for message in messages for image in message.get("images", ())]
        if not (images and self.processor):
            return text, self.encode(text), ()
        tokens = self.encode(text := self.processor.expanded(text, images))
        return text, tokens, self.processor.placed(tokens, images)

    def replies(self, item: ChatRow | TextRow, last_only: bool, remarks: set[str]) -> Iterator[TokenSequence]:
        """One sequence per reply, whose targets are the reply and the token that ends it."""
        item = self.as_written(item)
        if isinstance(item, TextRow):
            if (item.prompt + item.completion).strip():
                yield self._plain(item)
            return
        chat, self.has_turns = self.template.adapted(item), True
        trainable = islice(enumerate(chat.messages), max(chat.first_reply, 1), None)
        turns = [index for index, turn in trainable if turn["role"] == "assistant" and turn.get("weight") != 0]
        for index in turns[-1:] if last_only else turns:
            try:
                context, reply = self._turn(chat.messages[: index + 1], chat.template_args, remarks)
            except Dropped as reason:
                remarks.add(f"{reason}, so that turn is not trained")
                continue
            context, prompt, images = self._context(context, chat.messages[:index])
            tokens = self._ended(self.continuation(context, prompt, reply))
            if "tool_calls" in chat.messages[index]:
                self.endings.add(tokens[-1])
            yield TokenSequence.completing(prompt, tokens, images)

    def as_written(self, item: ChatRow | TextRow) -> ChatRow | TextRow:
        """The item, or as plain text a lone prompt that is in the template already, with its reply."""
        if isinstance(item, TextRow):
            return replace(item, templated=self._is_templated(item.prompt or item.completion))
        system = "".join(message["content"] for message in item.messages if message["role"] == "system")
        turns = [message for message in item.messages if message["role"] != "system"]
        is_lone = [message["role"] for message in turns] in (["user"], ["user", "assistant"])
        if not is_lone or any("images" in message for message in item.messages):
            return item
        prompt, reply = turns[0]["content"], "".join(message["content"] for message in turns[1:])
        if self._is_templated(prompt):
            if system.strip() not in prompt:
                raise InputError(
                    "the prompt is in the chat template already, so the system message has no place; "
                    "put it in the prompt, or set data.ignore to its column"
                )
            if turns[1:] and not reply.strip():
                raise Dropped("the reply is empty")
            return TextRow(prompt, reply, templated=True)
        if (control := _CONTROL.match(prompt)) and self.has_template and len(_CONTROL.findall(prompt)) > 1:
            raise InputError(
                f"the prompt starts with {control[1]}, as if it were in another model's chat template; take that out, "
                "or set data.raw to use the text as it is"
            )
        return item

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def decode_after(self, prompt: list[int], tokens: list[int]) -> str:
        """The text of tokens that follow a prompt.

        Decoded alone, the first word of a continuation can lose its space.
        """
        before, whole = self.decode(prompt[-4:]), self.decode(prompt[-4:] + tokens)
        return whole[len(before) :] if whole.startswith(before) else self.decode(tokens)

    def reply_text(self, prompt: list[int], tokens: list[int], continues: bool) -> str:
        """A reply's text, without the special tokens that a reward model would take for its own template's."""
        words = [token for token in tokens if token not in self._added]
        return self.decode_after(prompt, words) if continues else self.decode(words)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token that the template puts after a reply, or else the end-of-text token."""
        if self.has_template:
            probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
            ending = self.encode(self.template.render(probe, {}).rpartition(MARK)[2])
            added = self.tokenizer.added_tokens_decoder
            for tokens in (self._added, {index for index, token in added.items() if token.content.strip()}):
                if found := [token for token in ending if token in tokens]:
                    return found[0]
        return self.tokenizer.eos_token_id

    def _plain(self, item: TextRow) -> TokenSequence:
        """The sequence of text that goes through no template, with one end token after it."""
        prompt = self.encode(item.prompt)
        completion = self.continuation(item.prompt, prompt, item.completion)
        self.has_turns |= item.templated
        end = self.end_of_turn if item.templated else self.tokenizer.eos_token_id
        last = max((at for at, token in enumerate(completion[-4:]) if self.decode([token]).strip()), default=0)
        last += max(len(completion) - 4, 0)
        if completion and completion[last] in (end, self.tokenizer.eos_token_id):  # perhaps with a line break after it
            del completion[last + 1 :]
        else:
            completion.append(_required(end))
        if not prompt:
            return TokenSequence.completing([], self._started(completion))
        return TokenSequence.completing(self._started(prompt), completion)

    def _is_templated(self, text: str) -> bool:
        start, end = self._frame
        return bool(start and text.lstrip().startswith(start)) or bool(end and text.rstrip().endswith(end))

    @cached_property
    def _frame(self) -> tuple[tuple[str, ...], str]:
        """The special tokens that the template puts before a prompt, and the text that it puts after one."""
        try:
            before, _, after = self.template.render([{"role": "user", "content": MARK}], {}, True).partition(MARK)
            starts = [self.decode([token]) for token in self.encode(before) if token in self._added]
        except InputError:
            return (), ""
        plain = self.tokenizer.bos_token  # alone, that is no sign of a template
        openings = [start for start in starts if start != plain or start in after]
        marked = any(token in self._added for token in self.encode(after)) or "[/INST]" in after
        return (*openings, *(f"{plain}{each}" for each in openings if plain)), after.strip() if marked else ""

    def _missing(self, context: list[Message], arguments: dict[str, Any]) -> str | None:
        """What a reply's context has lost, if it is more than the words beside a tool call."""
        for part, index in sorted(self.template.lost(context, arguments, generate=True)):
            if part != "content":
                return {"tools": "the tools", "call": "a tool call"}[part]
            if "tool_calls" not in context[index]:
                return f"a message of the role {context[index]['role']}"
        return None

    def _turn(self, messages: list[Message], arguments: dict[str, Any], remarks: set[str]) -> tuple[str, str]:
        """The context and the text of the last message. It is dropped if it cannot be trained as it is meant."""
        *before, message = messages
        if not (message["content"].strip() or "tool_calls" in message):
            raise Dropped("with an empty reply")
        if message["content"].lstrip().startswith("<think>") and "</think>" not in message["content"]:
            raise Dropped("with a think block that never closes")
        if before[-1]["role"] == "user" and not any(each["content"].strip() for each in before):
            raise Dropped("with an empty prompt")
        if missing := self._missing(before, arguments):
            raise Dropped(f"with {missing} that the chat template leaves out")
        lost = {part for part, index in self.template.lost(messages, arguments, False) if index == len(before)}
        if "call" in lost or (lost and "tool_calls" not in message):
            what = "a tool call" if "call" in lost else "a reply"
            raise Dropped(f"with {what} that the chat template leaves out")
        if lost:
            remarks.add("with text beside a tool call that the chat template leaves out")

        end = "" if self.end_of_turn is None else self.decode([self.end_of_turn])
        if end and message["content"].rstrip().endswith(end):  # the template adds it
            message = message | {"content": message["content"].rstrip().removesuffix(end)}
        context = self.template.render(before, arguments, generate=True)
        reply = _with_reasoning(context, self._reply_text([*before, message], arguments, context), message)
        if reply is None:
            raise Dropped("with reasoning that the chat template or its arguments rule out")
        if reasoning_of(message).strip() not in reply:
            remarks.add("with reasoning that the chat template leaves out")
        return context, reply

    def _reply_text(self, messages: list[Message], arguments: dict[str, Any], context: str) -> str:
        """The text that the template adds to the context for the last message."""
        whole = self.template.render(messages, arguments)
        if whole.startswith(context):
            return whole[len(context) :]
        # The template writes the context otherwise once a reply follows: it moves the system prompt, say, or opens
        # a thinking block only for generation. So mark the end of the context, and compare what comes after the mark.
        marked = [*messages[:-2], {**messages[-2], "content": messages[-2]["content"] + MARK}, messages[-1]]
        _, found, opening = self.template.render(marked[:-1], arguments, generate=True).rpartition(MARK)
        _, found_again, turn = self.template.render(marked, arguments).rpartition(MARK)
        if not (found and found_again):
            raise InputError("the chat template leaves out the message before a reply, so the reply cannot be found")
        for start in (opening, opening.rstrip().removesuffix("<think>")):
            if turn.startswith(start) and (start == opening or start != opening.rstrip()):
                return turn[len(start) :]
        opening_ids, turn_ids = self.encode(opening), self.encode(turn)
        shared = common_length(np.array(opening_ids), np.array(turn_ids))
        return self.decode_after(turn_ids[:shared], turn_ids[shared:])

    def continuation(self, context: str, context_ids: list[int], text: str) -> list[int]:
        """The ids of text that follows a context, whose own ids must stay as they are."""
        joined = self.encode(context + text)
        if joined[: len(context_ids)] == context_ids:
            return joined[len(context_ids) :]
        # A token spans the boundary. Encoding after some other character keeps SentencePiece from adding a space.
        for anchor in "\n0":
            start, joined = self.encode(anchor), self.encode(anchor + text)
            if joined[: len(start)] == start:
                return joined[len(start) :]
        return self.encode(text)

    def _ended(self, reply: list[int]) -> list[int]:
        """A reply's ids up to its end token, which is added if it is missing.

        Nothing after the end-of-turn token is generated, so nothing after it is a target.
        """
        last_word = next((token for token in reversed(reply) if self.decode([token]).strip()), None)
        for end in (self.end_of_turn, last_word if last_word in self._added else None):  # tool calls may end otherwise
            if end in reply:
                return reply[: len(reply) - reply[::-1].index(end)]
        return [*reply, _required(self.end_of_turn)]

    def _started(self, tokens: list[int]) -> list[int]:
        """The ids with the start token in front, if the tokenizer uses one."""
        return tokens if tokens[:1] == self._start else self._start + tokens

    def encode(self, text: str) -> list[int]:
        """The ids of a text, checked against the model's vocabulary."""
        if len(text) > limits.MAX_TOKENISED:
            raise InputError(f"the text has {len(text):,} characters, and the limit is {limits.MAX_TOKENISED:,}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text holds half of a surrogate pair, {text[error.start]!a}") from None
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if (highest := max(tokens, default=0)) >= self.vocab_size:
            token = self.decode([highest])
            raise InputError(f"the token {token!r} has id {highest}, but the model has {self.vocab_size} tokens")
        if self.check and MARK not in text:
            self.check(text, tokens)
        return tokens


def _with_reasoning(context: str, reply: str, message: Message) -> str | None:
    """The reply with its reasoning, or None if that cannot go in.

    Some templates drop it, or open or close its block in the prompt.
    """
    thought, closed, answer = message["content"].rpartition("</think>")
    thought = thought.lstrip().removeprefix("<think>").lstrip("\n")
    if not context.rstrip().endswith("<think>"):
        if "</think>" in reply:
            return None if context.rstrip().endswith("</think>") else reply
        return None if thought.strip() and thought.strip() not in reply else reply
    if "</think>" in reply:  # the prompt has opened the block, so the reply must not open it again
        return reply.lstrip().removeprefix("<think>").lstrip("\n") if reply.lstrip().startswith("<think>") else reply
    if closed:
        return f"{thought}</think>{answer.removesuffix(answer.lstrip())}{reply.lstrip()}"
    return f"{reasoning_of(message).strip()}\n</think>\n\n{reply.lstrip()}"


def _required(token: int | None) -> int:
    if token is None:
        raise InputError("the tokenizer has no end-of-text token with which to end a reply")
    return token
