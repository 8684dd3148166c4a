"""`translate` at the terminal: a file, standard input, or lines as they are typed."""

import argparse
import sys
from functools import partial

from drivetrain.cli.output import shown, typed_lines, writable, write
from drivetrain.commands.config import TranslateConfig
from drivetrain.commands.translate import TranslateCommand
from drivetrain.console import log
from drivetrain.data.readers.files import data_path, plain_lines, read_lines
from drivetrain.engine.hardware import choose_device
from drivetrain.errors import InputError
from drivetrain.launch import start, torchrun
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.selfplay.translation.languages import direction
from drivetrain.recipes.selfplay.tree_file import as_lines
from drivetrain.remote.urls import without_credentials


def translate(config: TranslateConfig, arguments: argparse.Namespace) -> None:
    """Runs the command, with all its files checked before the model loads."""
    wanted, name = direction(arguments.source, arguments.target), arguments.input
    if arguments.trees and not arguments.search:
        raise InputError("--trees needs --search")
    if name is None and torchrun.world_size():
        raise InputError("under torchrun the workers cannot share standard input; give --input")
    if name is None and sys.stdin.isatty() and not (arguments.output or arguments.trees):
        return _translate_typed(TranslateCommand(config, arguments.search, [wanted]))

    origin = "standard input" if name is None else without_credentials(name)
    lines = list(plain_lines(sys.stdin.buffer, origin) if name is None else read_lines(data_path(name)))
    output = arguments.output and writable("--output", arguments.output, name)
    trees = arguments.trees and writable("--trees", arguments.trees, name)
    if output and trees and output.resolve() == trees.resolve():
        raise InputError("--output and --trees name the same file")
    command = TranslateCommand(config, arguments.search, [wanted])
    requests = command.asks((f"{origin}:{number}", line) for number, line in enumerate(lines, 1))
    result = start.decode(partial(command.job, requests), config)
    if torchrun.is_nonzero_rank():
        return
    text = "".join(f"{line}\n" for line in result.texts)
    if output:
        write(output, text)
    else:
        print(shown(text), end="")
    if trees:
        write(trees, as_lines(result.trees))


def _translate_typed(command: TranslateCommand) -> None:
    """Translates each line as it is typed."""
    if not start.runs_here(command.config):
        raise InputError("typed lines are translated in one process; with several workers, give --input")
    translator = command.load(Mesh(choose_device(command.config.device)))
    for text in typed_lines("> " if sys.stdout.isatty() else "", "Type a line to translate. Ctrl-D ends."):
        try:
            print(shown(translator(command.asks([("this line", text)])).texts[0]), flush=True)
        except InputError as error:
            log.warning(str(error))
