"""`generate` at the terminal: one prompt, a file of them, or a chat."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from drivetrain.cli.output import shown, typed_lines, writable, write
from drivetrain.commands.config import GenerateConfig
from drivetrain.commands.generate import GenerateCommand
from drivetrain.console import log
from drivetrain.data.chat.messages import Message
from drivetrain.data.readers.files import Row, data_path, read_rows
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import choose_device
from drivetrain.errors import InputError, blame
from drivetrain.generation.request import Reply
from drivetrain.launch import start, torchrun
from drivetrain.parallel.mesh import Mesh


def reply_to_rows(config: GenerateConfig, prompt: str | None, source: str | None, destination: str | None) -> None:
    """Replies to `--prompt` or to each row of `--input`, and prints or writes the completions."""
    rows = [("--prompt", {"prompt": prompt})] if source is None else _rows(source)
    if not rows:
        raise InputError(f"{source} has no rows")
    path = writable("--output", destination, source) if destination else None
    generator, requests = GenerateCommand(config), []
    for index, (place, row) in enumerate(rows):
        with blame(place):
            requests.append(generator.request(row, index))

    completions, seconds = start.decode(partial(generator.job, requests, True), config)
    if torchrun.is_nonzero_rank():
        return
    closing = f"generated {sum(len(each.tokens) for group in completions for each in group)} tokens in {seconds:.2f} s"

    lines = "".join(json.dumps({"completions": list(map(asdict, group))}) + "\n" for group in completions)
    if path:
        write(path, lines)
        print(closing)
        return
    print(lines if source else shown("\n---\n".join(reply.text for reply in completions[0]) + "\n"), end="", flush=True)
    log.info(closing)


def _rows(name: str) -> list[tuple[str, Row]]:
    return [(place, row) for place, row in read_rows(data_path(name)) if not row.repeats_header]


def chat(config: GenerateConfig) -> None:
    """Replies to each line of standard input, in one conversation."""
    if not start.runs_here(config):
        raise InputError("a chat runs in one process; with several workers, give --prompt or --input")
    generator, history = GenerateCommand(config), list[Message]()
    engine = generator.load(Mesh(choose_device(config.device)))
    greeting = "Type a message. /clear forgets the conversation; /exit or Ctrl-D ends it."
    for turn, text in enumerate(typed_lines("> " if sys.stdin.isatty() else "", greeting)):
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            history = []
        elif text.strip():
            try:
                history = _answer(generator, engine, [*history, {"role": "user", "content": text}], turn)
            except InputError as error:
                log.warning(f"{error}; /clear starts a new conversation")


def _answer(generator: GenerateCommand, engine: Engine, messages: list[Message], turn: int) -> list[Message]:
    """Prints a reply as it grows, and returns the conversation with it.

    Ctrl-C ends the reply, not the chat. A base model continues each line alone.
    """
    request = generator.request({"prompt": messages[-1]["content"] if generator.raw else messages}, turn)
    printed = ""

    def show(reply: Reply) -> None:
        nonlocal printed
        text = generator.completion(request, reply).text
        if reply.done or not text.endswith("\ufffd"):  # a character can span several tokens
            print(shown(text[len(printed) :]), end="", flush=True)
            printed = text

    with suppress(KeyboardInterrupt):
        generator.complete(engine, [request], show)
    print(flush=True)
    return [*messages, {"role": "assistant", "content": printed}]
