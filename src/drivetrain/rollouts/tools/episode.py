"""One rollout with tools, on the first rank: its environment, its messages so far, and the calls under way."""

import copy
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from drivetrain.config.rollouts import EpisodeConfig
from drivetrain.data.chat.messages import Message
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.errors import SaveAndAbort
from drivetrain.generation.request import Reply
from drivetrain.rollouts.tools.call_format import CallFormat, Turn
from drivetrain.rollouts.tools.toolbox import Tool
from drivetrain.rollouts.tools.worker import ToolWorker
from drivetrain.user_code import describe_error

_LONGEST_TOKEN = 256  # characters. A result that is longer than this for each token of room is not even tokenised


@dataclass
class Transcript:
    """What all ranks learn of an episode."""

    messages: list[Message]  # after the prompt
    calls: int = 0
    errors: int = 0  # the calls that were malformed, raised or took too long
    cut_off: bool = False  # it had called a tool, and was out of turns or tokens


class Episode:
    """Reads each of a reply's turns, runs its calls, and turns their results into the tokens to go on after."""

    def __init__(
        self, prompt: Prompt, tools: dict[str, Tool], worker: ToolWorker, form: CallFormat, settings: EpisodeConfig
    ) -> None:
        assert isinstance(prompt.start, ChatRow)
        self.prompt, self.tools, self.worker, self.form, self.settings = prompt, tools, worker, form, settings
        self.environment, self.arguments = worker.environment, prompt.start.template_args
        self.transcript = Transcript([])
        self.failures: dict[str, str] = {}
        """What went wrong in each tool that has failed."""
        self.calls: list[tuple[str, Future[Any]]] = []
        self.deadline = 0.0
        self._turns = self._read_to = 0

    def read(self, reply: Reply) -> Turn:
        """Adds the reply's latest turn to the messages, unless it is there already."""
        start = reply.inserted[-1].stop if reply.inserted else 0
        before = self.prompt.tokens + reply.tokens[:start]
        turn = self.form.read(before, reply.tokens[start:], reply.stopped, self.arguments.get("tools", []))
        if self._read_to < len(reply.tokens):
            self.transcript.messages.append(turn.message)
            self.transcript.cut_off = bool(turn.fault or "tool_calls" in turn.message)
            self._turns, self._read_to = self._turns + 1, len(reply.tokens)
        return turn

    def start_calls(self, reply: Reply) -> None:
        """Starts the calls of a reply that has stopped, if a turn can follow them."""
        turn, self._reply = self.read(reply), reply
        if self._turns == self.settings.max_turns or len(reply.tokens) >= reply.limit:
            return
        self.deadline = time.monotonic() + self.settings.tool_timeout
        if turn.fault:
            self.calls = [("unknown", _refused(f"The tool call cannot be read: {turn.fault}"))]
        for function in (call["function"] for call in turn.message.get("tool_calls", ())):
            if tool := self.tools.get(name := function["name"]):
                self.calls.append((name, self.worker.submit(partial(tool, **copy.deepcopy(function["arguments"])))))
            else:
                self.calls.append((name if name.isidentifier() else "unknown", _refused(f"Tool {name:.80} not found.")))

    @property
    def pending(self) -> list[Future[Any]]:
        """The calls that are still worth waiting for."""
        return [future for _, future in self.calls if not future.done()] if time.monotonic() < self.deadline else []

    def answer(self) -> list[int]:
        """The tokens that the reply goes on after, or none if it is over."""
        calls, self.calls, reply = self.calls, [], self._reply
        if not calls:
            return []
        is_stuck = not all(future.done() for _, future in calls)
        results = [{"role": "tool", "name": name, "content": self._result(name, future)} for name, future in calls]
        if is_stuck:
            self.worker.interrupt()
        if is_stuck or self.environment is None:  # only an environment needs to keep its thread
            self.worker.close()
            self.worker = ToolWorker()
        room = reply.limit - len(reply.tokens)
        if sum(len(result["content"]) for result in results) > room * _LONGEST_TOKEN:
            return []
        if len(tokens := self.form.results(results, reply.tokens[-1], self.arguments)) >= room:
            return []
        self.transcript.messages += results
        return tokens

    def _result(self, name: str, future: Future[Any]) -> str:
        """A call's result as text. An error is written as TRL writes it."""
        self.transcript.calls += 1
        if not future.done():
            future.cancel()
            problem = f"The call took more than {self.settings.tool_timeout:g} s."
            self.failures.setdefault(name, f"took more than online.tool_timeout ({self.settings.tool_timeout:g} s)")
        elif (error := future.exception()) is not None:
            problem = str(error)
            if name in self.tools:
                self.failures.setdefault(name, f"raised {describe_error(error)}")
        else:
            return as_text(future.result(), f"the tool {name}").encode(errors="replace").decode()
        self.transcript.errors += 1
        return str({"error": problem})


def as_text(value: Any, source: str) -> str:
    """A result or an observation as text. It may be a list of a message's typed parts."""
    parts = value if isinstance(value, list) and all(isinstance(part, dict) for part in value) else []
    kinds = {str(part.get("type")) for part in parts}
    if "image" in kinds and any("image" in part for part in parts):
        raise SaveAndAbort(f"{source} returned an image, but an episode can only be given text")
    return "".join(str(part.get("text", "")) for part in parts) if kinds == {"text"} else str(value)


def _refused(why: str) -> Future[Any]:
    future = Future[Any]()
    future.set_exception(ValueError(why))
    return future
