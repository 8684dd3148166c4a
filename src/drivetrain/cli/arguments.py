"""The command line's grammar. Any flag that a command does not define itself is a config key."""

import argparse
from typing import Any, NoReturn, get_args

from drivetrain import __version__
from drivetrain.cli.reference import help_text
from drivetrain.commands.config import (
    ConvertConfig,
    EvaluateConfig,
    GenerateConfig,
    TaskEvaluateConfig,
    TranslateConfig,
)
from drivetrain.config.base import ConfigSection
from drivetrain.config.corpus import Documents
from drivetrain.config.hardware import FIGURES, HARDWARE, Hardware
from drivetrain.config.loading import flag_value, keys
from drivetrain.config.run import Dtype
from drivetrain.config.sections import SamplingConfig
from drivetrain.errors import InputError
from drivetrain.recipes.registry import RECIPES, find_recipe
from drivetrain.training.recipe import Recipe

_COMMANDS = {  # each one's summary, and the arguments of an example
    "prepare": (
        "tokenise text into Megatron's .bin and .idx files",
        "books/ --tokenizer HuggingFaceTB/SmolLM2-135M --output corpus/books",
    ),
    "teach": (
        "store a teacher's predictions for a run that distils it",
        "sft student.toml --distill.teacher Qwen/Qwen3-8B --distill.cache predictions/",
    ),
    "inspect": ("show the first training examples, with their targets marked", "sft sft.toml --count 5"),
    "verify": (
        "check that a layout gives the gradients of one process",
        "sft sft.toml --parallel.tp 2 --parallel.pp 2",
    ),
    "plan": (
        "estimate which layouts of some devices fit, and which is fastest",
        "sft --model.source Qwen/Qwen3-8B --devices 8 --memory 80",
    ),
    "generate": ("sample replies; with no prompt, chat", 'runs/sft --prompt "Who are you?" --temperature 0'),
    "translate": (
        "translate a file, standard input or what you type, line by line",
        "runs/selfplay --from de --to fr --input de.txt --output fr.txt",
    ),
    "evaluate": (
        "score a model's replies to a task by rewards, or its translations of parallel text",
        "runs/online --data problems.jsonl --reward exact_answer --against runs/sft",
    ),
    "trees": ("show saved search trees, with their pairs", "runs/selfplay --round 1"),
    "report": ("write a run's report.html, or one page that compares several runs", "runs/sft runs/sft-lora"),
    "convert": (
        "write a Megatron checkpoint, or a step of a run, as a Hugging Face model, or the other way",
        "checkpoints/llama llama-hf",
    ),
    "migrate": (
        "turn a Megatron, TRL, DeepSpeed, LLaMA-Factory or Trans-Zero run into a config",
        "train.sh --output train.toml",
    ),
}
_MAIN_SETTINGS = {
    "generate": "sampling.samples sampling.temperature sampling.top_k sampling.top_p sampling.max_new_tokens seed "
    "system raw precision parallel.workers",
    "translate": "translation.languages search.scorer search.expansions sampling.max_new_tokens seed precision "
    "parallel.workers",
    "evaluate": "translation.languages translation.directions scorers max_rows search.scorer sampling.max_new_tokens "
    "precision parallel.workers",
}
_MAIN_TASK_SETTINGS = (
    "sampling.samples sampling.temperature sampling.max_new_tokens online.tools online.environment reward.model "
    "pass_threshold data.max_rows"
)
_DECODING: dict[str, type[ConfigSection]] = {
    "generate": GenerateConfig,
    "translate": TranslateConfig,
    "evaluate": EvaluateConfig,
}
_SHORT_FLAGS = {name.replace("_", "-"): f"sampling.{name}" for name in SamplingConfig.model_fields}
_SHORT_FLAGS |= {name: f"translation.{name}" for name in ("languages", "directions")}
_SHORT_FLAGS |= {name.replace("_", "-"): f"online.{name}" for name in ("tools", "environment", "max_turns")}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parse(words: list[str]) -> argparse.Namespace:
    """The command's arguments. Their `overrides` holds the config flags, and `recipe` the recipe if there is one."""
    recipes = dict(RECIPES)
    if words and ":" in words[0] and not words[0].startswith("-"):
        recipes[words[0]] = find_recipe(words[0])
    parser, commands = _parsers(recipes, "--help-all" in words)
    if not words or words[0] not in commands:
        parser.parse_args(words or ["--help"])
    command = commands[words[0]]
    end = words.index("--") if words[0] == "migrate" and "--" in words else len(words)
    rest, flags = _separate(words[1:end], command)
    arguments = command.parse_intermixed_args(rest, argparse.Namespace(command=words[0], pasted=words[end + 1 :]))
    if words[0] in ("trees", "report", "prepare", "migrate") and flags:
        advice = "; another trainer's command line goes after --" if words[0] == "migrate" else ""
        command.error(f"unrecognized argument: --{flags[0][0]}{advice}")
    if wrong := [name for name in ("first", "count") if getattr(arguments, name, 1) < 1]:
        raise InputError(f"--{wrong[0]} must be at least 1")
    kind = ConvertConfig if words[0] == "convert" else _DECODING.get(words[0], ConfigSection)
    short_flags = _SHORT_FLAGS if words[0] in _DECODING else {}
    if words[0] == "evaluate":
        sections = {short_flags.get(flag, flag).partition(".")[0] for flag, _ in flags}
        arguments.is_task = bool(arguments.reward or sections & {"reward", "online"})
        if arguments.is_task:
            kind = TaskEvaluateConfig
            short_flags = short_flags | dict.fromkeys(("max-rows", "max_rows"), "data.max_rows")
    if "configs" in arguments:
        arguments.recipe = recipes.get(words[0]) or find_recipe(arguments.recipe)
        kind = arguments.recipe.config
    fields, arguments.overrides = dict(keys(kind)), {}
    for flag, text in flags:
        key = short_flags.get(flag, flag)
        key = key.replace("-", "_") if key.replace("-", "_") in fields else key
        # A switch needs no value. Nor does an unknown key, which has a better error coming.
        if text is None and key in fields and fields[key].annotation not in (bool, bool | None):
            raise InputError(f"--{key} needs a value")
        arguments.overrides[key] = flag_value(kind, key, "true" if text is None else text)
    return arguments


def _separate(words: list[str], command: argparse.ArgumentParser) -> tuple[list[str], list[tuple[str, str | None]]]:
    """Splits off the config flags, each with its value if it has one."""
    own: list[str] = []
    flags: list[tuple[str, str | None]] = []
    words = words[::-1]
    while words:
        word = words.pop()
        name, equals, value = word.partition("=")
        if action := command._option_string_actions.get(name):
            # Joined, so that a prompt may start with a dash.
            own.append(f"{word}={words.pop()}" if words and not equals and action.nargs != 0 else word)
        elif not name.startswith("--"):
            own.append(word)
        elif equals or (words and not words[-1].startswith("--")):
            flags.append((name[2:], value if equals else words.pop()))
        else:
            flags.append((name[2:], None))
    return own, flags


def _parsers(recipes: dict[str, Recipe], all_settings: bool) -> tuple[_Parser, dict[str, _Parser]]:
    """The main parser, and each command's."""
    own = "A recipe of your own runs as `drivetrain FILE.py:NAME`."
    parser = _Parser(prog="drivetrain", description="Trains language models, from one CPU to many GPUs.", epilog=own)
    parser.add_argument("--version", action="version", version=f"drivetrain {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    described = _COMMANDS | {name: (recipe.summary, recipe.example) for name, recipe in recipes.items()}

    def add(name: str, usage: str, epilog: str) -> argparse.ArgumentParser:
        summary, example = described[name]
        return subparsers.add_parser(
            name,
            help=summary.replace("%", "%%"),
            description=f"{summary}\n\nexample:\n  drivetrain {name} {example or 'CONFIG.toml'}",
            usage=f"drivetrain {name} {usage}".replace("%", "%%"),
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def add_with_settings(name: str, usage: str, kind: type[ConfigSection], main: str) -> argparse.ArgumentParser:
        settings = help_text(kind, None if all_settings else main.split())
        if name == "evaluate":
            on_a_task = help_text(TaskEvaluateConfig, None if all_settings else _MAIN_TASK_SETTINGS.split())
            settings = f"with a reward, {on_a_task}\n\nfor translation, {settings}"
        for flag, key in _SHORT_FLAGS.items() if name in _DECODING else ():
            settings = settings.replace(f"--{key}", f"--{flag}")
        command = add(name, usage, settings)
        command.add_argument("--help-all", action="help", help="show this with every setting")
        return command

    overrides = "[CONFIG.toml ...] [--section.key VALUE ...]"
    configs: dict[str, Any] = {"nargs": "*", "metavar": "CONFIG.toml", "help": "later files win, and then flags"}
    for name, recipe in recipes.items():
        add_with_settings(name, overrides, recipe.config, recipe.main_settings).add_argument("configs", **configs)

    def add_about_recipe(name: str, flags: str, names: str = "") -> argparse.ArgumentParser:
        command = add(name, f"RECIPE {overrides} {flags}", "It takes the recipe's own settings.")
        command.add_argument("recipe", metavar="RECIPE", help=names or f"{', '.join(RECIPES)} or FILE.py:NAME")
        command.add_argument("configs", **configs)
        return command

    inspect = add_about_recipe("inspect", "[--count N] [--json]")
    inspect.add_argument("--count", type=int, default=3, metavar="N", help="how many examples (3)")
    inspect.add_argument("--json", action="store_true", help="print ids, one object a line")
    verify = add_about_recipe("verify", "[--steps N]")
    verify.add_argument("--steps", type=int, default=2, metavar="N", help="how many steps to compare (2)")

    plan = add_about_recipe("plan", "--devices N [--memory GIB] [--hardware NAME]")
    plan.add_argument("--devices", type=int, required=True, metavar="N", help="how many, over all nodes")
    plan.add_argument("--memory", type=float, metavar="GIB", help="on each device; by default the preset's")
    plan.add_argument("--hardware", metavar="NAME", help=f"a preset (h100): {', '.join(HARDWARE)}")
    for figure in FIGURES:
        meaning = Hardware.model_fields[figure].description
        plan.add_argument(f"--{figure.replace('_', '-')}", type=float, metavar="X", help=meaning)
    plan.add_argument("--count", type=int, default=5, metavar="N", help="how many layouts to show (5)")
    plan.add_argument("--json", action="store_true", help="print one JSON object, with all of them")

    add_about_recipe("teach", "", "pretrain or sft")

    prepare = add("prepare", "FILE... --tokenizer NAME --output PREFIX", "")
    prepare.add_argument("files", nargs="+", metavar="FILE", help="text, JSONL, CSV or Parquet, or a folder of them")
    prepare.add_argument("--tokenizer", required=True, metavar="NAME", help="a hub id or folder")
    prepare.add_argument("--output", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    prepare.add_argument("--column", default="text", metavar="NAME", help="the column that has the text (text)")
    prepare.add_argument("--documents", default="file", choices=get_args(Documents), help="in plain text (file)")
    prepare.add_argument("--eod", type=int, metavar="ID", help="ends each document (the tokenizer's end token)")
    prepare.add_argument("--overwrite", action="store_true", help="replace files that are at the prefix")

    def add_about_model(name: str, flags: str) -> argparse.ArgumentParser:
        command = add_with_settings(name, f"MODEL {flags} [settings]", _DECODING[name], _MAIN_SETTINGS[name])
        command.add_argument("model", metavar="MODEL", help="a hub id, or a model's, run's or checkpoint's folder")
        return command

    generate = add_about_model("generate", "[--prompt TEXT | --input FILE --output FILE]")
    prompts = generate.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", metavar="TEXT", help="reply to this")
    prompts.add_argument("--input", metavar="FILE", help="reply to each row's prompt")
    generate.add_argument("--output", metavar="FILE", help="write JSON lines here")

    searching: dict[str, Any] = {"action": "store_true", "help": "search a tree of translations for each line"}
    translate = add_about_model("translate", "--from CODE --to CODE [--input FILE --output FILE] [--search]")
    translate.add_argument("--from", dest="source", required=True, metavar="CODE", help="a FLORES or ISO code")
    translate.add_argument("--to", dest="target", required=True, metavar="CODE", help="likewise")
    translate.add_argument("--input", metavar="FILE", help="a text file; by default standard input")
    translate.add_argument("--output", metavar="FILE", help="write a line here for each line of the input")
    translate.add_argument("--search", **searching)
    translate.add_argument("--trees", metavar="FILE", help="with --search, save the trees here")

    evaluate = add_about_model("evaluate", "--data PATH [--reward FUNCTION] [--against MODEL] [--output FILE] [--json]")
    evaluate.add_argument("--data", required=True, metavar="PATH", help="rows with prompts, or parallel text")
    evaluate.add_argument(
        "--reward", action="append", metavar="FUNCTION", help="as reward.function; repeat it for more"
    )
    evaluate.add_argument("--against", metavar="MODEL", help="compare with this model, which translates greedily")
    evaluate.add_argument("--output", metavar="FILE", help="save a task's replies here, and not in runs/evaluate/")
    evaluate.add_argument("--search", **searching)
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    trees = add("trees", "RUN [--round N] [--first N] [--count N]", "")
    trees.add_argument("run", metavar="RUN", help="a self-play run's folder, or a file of trees")
    trees.add_argument("--round", type=int, metavar="N", help="by default the last")
    trees.add_argument("--first", type=int, default=1, metavar="N", help="the first tree to show (1)")
    trees.add_argument("--count", type=int, default=3, metavar="N", help="how many (3)")

    report = add("report", "RUN [RUN ...] [--output FILE]", "")
    report.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder; the run need not have ended")
    report.add_argument("--output", metavar="FILE", help="by default RUN/report.html, or for several comparison.html")

    flags = "[--tokenizer NAME] [--dtype float32|bfloat16] [--iteration N] [--to megatron]"
    convert = add("convert", f"SOURCE DESTINATION {flags}", "It also takes a recipe's --model settings.")
    convert.add_argument(
        "source", metavar="SOURCE", help="Megatron's or a run's folder, one checkpoint in it, or any model"
    )
    convert.add_argument("destination", metavar="DESTINATION", help="a new or empty folder")
    convert.add_argument("--tokenizer", metavar="NAME", help="a hub id, folder, vocab.json or SentencePiece model")
    convert.add_argument("--dtype", choices=get_args(Dtype), help="by default each tensor keeps its own")
    convert.add_argument("--iteration", type=int, metavar="N", help="by default the latest")
    convert.add_argument("--to", choices=("huggingface", "megatron"), help="the format to write; by default the first")

    migrate = add("migrate", "[FILE...] [options] [-- COMMAND...]", "Scripts and commands are read, and never run.")
    migrate.add_argument("files", nargs="*", metavar="FILE", help="a shell script, or YAML or JSON settings")
    migrate.add_argument("--output", metavar="FILE", help="write the config here; by default it is printed")
    migrate.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    migrate.add_argument("--recipe", choices=RECIPES, help="by default it follows from the settings")
    migrate.add_argument("--devices", type=int, metavar="N", help="how many the run used, over all machines")
    variable = "a value for a script's $NAME or, as in 1=VALUE, its argument; repeat it for more"
    migrate.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=variable)
    migrate.add_argument("--launch", type=int, default=1, metavar="N", help="which training command of several (1)")
    return parser, dict(subparsers.choices)
