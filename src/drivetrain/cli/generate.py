"""`generate` at the terminal: one prompt, a file of them, or a chat."""

import sys
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from drivetrain.cli.output import shown, typed_lines, writable, write, written_in_parts
from drivetrain.commands.config import GenerateConfig
from drivetrain.commands.generate import ROWS_AT_ONCE, GenerateCommand, as_lines, input_rows, token_count
from drivetrain.console import log
from drivetrain.data.chat.messages import Message
from drivetrain.data.readers.files import data_path
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import choose_device
from drivetrain.errors import InputError, blame
from drivetrain.generation.request import Reply
from drivetrain.launch import start, torchrun
from drivetrain.parallel.mesh import Mesh
from drivetrain.results import Completion


def reply_to_rows(config: GenerateConfig, prompt: str | None, source: str | None, destination: str | None) -> None:
    """Replies to `--prompt` or to each row of `--input`, and prints or writes the completions."""
    file = None if source is None else data_path(source)
    rows = iter([("--prompt", {"prompt": prompt})]) if file is None else input_rows(file)
    first = list(islice(rows, ROWS_AT_ONCE + 1))
    if not first:
        raise InputError(f"{file} has no rows")
    path = writable("--output", destination, source) if destination else None
    # A pipe can be read only once, and Ray's workers may not see this machine's files.
    in_parts = file is not None and len(first) > ROWS_AT_ONCE and file.is_file() and not config.launch.ray
    generator, requests, count = GenerateCommand(config), [], 0
    for count, (place, row) in enumerate(chain(first, rows), 1):
        with blame(place):
            request = generator.request(row, count - 1)
        if not in_parts:
            requests.append(request)

    if file is not None and in_parts:
        with nullcontext() if torchrun.is_nonzero_rank() else written_in_parts(path) as output:
            tokens, seconds = start.decode(partial(generator.file_job, file, count, output), config)
    else:
        completions, seconds = start.decode(partial(generator.job, requests, True), config)
        tokens = token_count(completions)
        if not torchrun.is_nonzero_rank():
            _put(completions, path, as_text=source is None)
    if not torchrun.is_nonzero_rank():
        (print if path else log.info)(f"generated {tokens} tokens in {seconds:.2f} s")


def _put(completions: list[list[Completion]], path: Path | None, as_text: bool) -> None:
    """Writes the completions, or prints them."""
    if path:
        write(path, as_lines(completions))
    elif as_text:
        print(shown("\n---\n".join(reply.text for reply in completions[0]) + "\n"), end="", flush=True)
    else:
        print(as_lines(completions), end="", flush=True)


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
