"""Runs a command, and turns its failure into one message and an exit code."""

import argparse
import io
import json
import os
import sys
import time

from drivetrain import api
from drivetrain.activity import NVML_CHECK, current
from drivetrain.cli.arguments import parse
from drivetrain.commands.config import GenerateConfig, TranslateConfig
from drivetrain.config.hardware import FIGURES
from drivetrain.config.loading import load_config
from drivetrain.console import log, output, printable
from drivetrain.errors import DrivetrainError, Hang, InputError, Interrupted
from drivetrain.remote.urls import without_credentials
from drivetrain.results import Evaluation


def main(words: list[str] | None = None) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    current.command = words is None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if words is None:  # Weights & Biases records the command line
        words, sys.argv[1:] = sys.argv[1:], map(without_credentials, sys.argv[1:])
    try:
        arguments = parse(words)
        _COMMANDS.get(arguments.command, _train)(arguments)
        sys.stdout.flush()
    except DrivetrainError as error:
        _let_the_first_rank_speak()
        log.error(without_credentials(str(error)))
        if isinstance(error, Hang) and current.command:
            os._exit(error.exit_code)
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        if not (isinstance(interrupt, Interrupted) or int(os.environ.get("LOCAL_RANK", 0))):
            log.error("interrupted; a training run resumes from its last checkpoint when you run it again")
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _let_the_first_rank_speak() -> None:
    """Under torchrun, ranks mostly fail alike. Once one has said why and left, torchrun ends the rest."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("LOCAL_RANK", 0)):
        time.sleep(10)


def _verify(arguments: argparse.Namespace) -> None:
    api.verify(arguments.recipe, *arguments.configs, arguments.overrides, steps=arguments.steps)


def _plan(arguments: argparse.Namespace) -> None:
    figures = {key: value for key in FIGURES if (value := getattr(arguments, key)) is not None}
    machine = {"devices": arguments.devices, "memory": arguments.memory, "hardware": arguments.hardware}
    plan = api.plan(arguments.recipe, *arguments.configs, arguments.overrides, figures=figures, **machine)
    from drivetrain.cli.plan import show_plan

    show_plan(plan, arguments.count, arguments.json)


def _teach(arguments: argparse.Namespace) -> None:
    api.teach(arguments.recipe, *arguments.configs, arguments.overrides)


def _prepare(arguments: argparse.Namespace) -> None:
    given = {key: getattr(arguments, key) for key in ("tokenizer", "output", "column", "documents", "eod", "overwrite")}
    api.prepare(arguments.files, **given)


def _train(arguments: argparse.Namespace) -> None:
    if current.command:
        os.environ.setdefault(NVML_CHECK, "1")
    api.train(arguments.recipe, *arguments.configs, arguments.overrides)


def _inspect(arguments: argparse.Namespace) -> None:
    if arguments.json:
        for record in api.inspect(arguments.recipe, *arguments.configs, arguments.overrides, count=arguments.count):
            print(json.dumps(record))
        return
    config = load_config(arguments.recipe.config, *arguments.configs, arguments.overrides)
    from drivetrain.commands.inspect import marked
    from drivetrain.training.start import first_examples

    source, examples = first_examples(arguments.recipe, config, arguments.count)
    for example in examples:
        output.print(marked(example, source))


def _generate(arguments: argparse.Namespace) -> None:
    config = load_config(GenerateConfig, {"model.source": arguments.model}, arguments.overrides)
    from drivetrain.cli.generate import chat, reply_to_rows

    if arguments.prompt is not None or arguments.input is not None:
        reply_to_rows(config, arguments.prompt, arguments.input, arguments.output)
    elif arguments.output or config.sampling.samples > 1:
        raise InputError("--output and --samples need --prompt or --input")
    else:
        chat(config)


def _translate(arguments: argparse.Namespace) -> None:
    config = load_config(TranslateConfig, {"model.source": arguments.model}, arguments.overrides)
    from drivetrain.cli.translate import translate

    translate(config, arguments)


def _evaluate(arguments: argparse.Namespace) -> None:
    if arguments.is_task:
        from drivetrain.cli.evaluate import evaluate_task

        return evaluate_task(arguments)
    if arguments.output:
        raise InputError("--output saves the replies to a task, so it needs --reward")
    choices = {"against": arguments.against, "search": arguments.search, "settings": arguments.overrides}
    result = api.evaluate(arguments.model, arguments.data, **choices)
    from drivetrain.cli.scores import show_scores

    assert isinstance(result, Evaluation)
    show_scores(result, arguments)


def _trees(arguments: argparse.Namespace) -> None:
    from drivetrain.cli.trees import show_trees

    show_trees(arguments.run, arguments.round, arguments.first, arguments.count)


def _report(arguments: argparse.Namespace) -> None:
    print(printable(str(api.report(*arguments.runs, output=arguments.output))))


def _convert(arguments: argparse.Namespace) -> None:
    given = {key: getattr(arguments, key) for key in ("tokenizer", "dtype", "iteration", "to")}
    folder = api.convert(arguments.source, arguments.destination, settings=arguments.overrides, **given)
    if arguments.to == "megatron":
        print((folder / "flags.txt").read_text("utf-8"), end="")


def _migrate(arguments: argparse.Namespace) -> None:
    from drivetrain.cli.migrate import migrate

    migrate(arguments)


_COMMANDS = {
    "inspect": _inspect, "verify": _verify, "generate": _generate, "translate": _translate, "evaluate": _evaluate,
    "trees": _trees, "report": _report, "teach": _teach, "prepare": _prepare, "convert": _convert, "migrate": _migrate,
    "plan": _plan,
}  # fmt: skip
