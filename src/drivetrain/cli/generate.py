"""`generate` at the terminal: one prompt, a file of them, or a chat."""

import json
import os
import sys
import time
from dataclasses import asdict
from itertools import count
from pathlib import Path

from drivetrain.config.sections import GenerateConfig
from drivetrain.console import log, printable
from drivetrain.data.files import read_rows
from drivetrain.data.rows import Message
from drivetrain.errors import InputError, RunError, blame
from drivetrain.generation.scheduler import Reply
from drivetrain.recipes.generate import Generator
from drivetrain.run.progress import Progress


def reply_to_rows(config: GenerateConfig, prompt: str | None, source: str | None, destination: str | None) -> None:
    rows = [("--prompt", {"prompt": prompt})] if source is None else list(read_rows(Path(source).expanduser()))
    if not rows:
        raise InputError(f"{source} has no rows")
    path = _writable(destination, source) if destination else None
    generator, requests = Generator(config), []
    for index, (place, row) in enumerate(rows):
        with blame(place):
            requests.append(generator.request(row, index))

    _ = generator.engine  # loading is not timed
    began, replies = time.perf_counter(), list[Reply]()
    with Progress("reply", 0, len(requests) * config.sampling.samples, quiet=True) as progress:
        for reply in generator.stream(requests):
            if reply.done:
                replies.append(reply)
                progress.update(len(replies), len(reply.tokens))
    completions = generator.collect(requests, replies)
    closing = f"generated {sum(len(reply.tokens) for reply in replies)} tokens in {time.perf_counter() - began:.2f} s"

    lines = "".join(json.dumps({"completions": list(map(asdict, group))}) + "\n" for group in completions)
    if path:
        try:
            path.write_text(lines)
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}") from error
        print(closing)
        return
    print(
        lines if source else _shown("\n---\n".join(reply.text for reply in completions[0]) + "\n"), end="", flush=True
    )
    log.info(closing)


def chat(config: GenerateConfig) -> None:
    generator, history = Generator(config), list[Message]()
    _ = generator.engine
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401 - importing it gives `input` line editing

        log.info("Type a message. /clear forgets the conversation; /exit or Ctrl-D ends it.")
    for turn in count():
        try:
            text = input("> " if interactive else "")
        except (EOFError, KeyboardInterrupt):
            return
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            history = []
        elif text.strip():
            try:
                history = _answer(generator, [*history, {"role": "user", "content": text}], turn)
            except InputError as error:
                log.warning(f"{error}; /clear starts a new conversation")


def _answer(generator: Generator, messages: list[Message], turn: int) -> list[Message]:
    """Prints the reply as it grows. Ctrl-C ends the reply, not the chat. A base model continues each line alone."""
    request = generator.request({"prompt": messages[-1]["content"] if generator.raw else messages}, turn)
    printed = ""
    try:
        for reply in generator.stream([request]):
            text = generator.completion(request, reply).text
            if reply.done or not text.endswith("\ufffd"):  # a character can span several tokens
                print(_shown(text[len(printed) :]), end="", flush=True)
                printed = text
    except KeyboardInterrupt:
        pass
    print(flush=True)
    return [*messages, {"role": "assistant", "content": printed}]


def _shown(text: str) -> str:
    return printable(text) if sys.stdout.isatty() else text


def _writable(destination: str, source: str | None) -> Path:
    path = Path(destination).expanduser()
    if source and path.exists() and path.samefile(Path(source).expanduser()):
        raise InputError(f"--output {path} would overwrite the input")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write --output {path}: it must be a file in a writable folder")
    return path
