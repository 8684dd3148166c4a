"""Every command as a function. torch is imported only once a config has been accepted."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from drivetrain.commands.config import (
    ConvertConfig,
    EvaluateConfig,
    GenerateConfig,
    PrepareConfig,
    TaskEvaluateConfig,
    TranslateConfig,
)
from drivetrain.commands.loaded_models import loaded_config
from drivetrain.config.corpus import Documents
from drivetrain.config.hardware import FIGURES, HARDWARE, Hardware
from drivetrain.config.loading import ConfigSource, load_config
from drivetrain.config.model import ModelConfig
from drivetrain.config.recipe import SupervisedRecipeConfig
from drivetrain.config.run import Dtype
from drivetrain.errors import InputError
from drivetrain.recipes.registry import RECIPES, find_recipe
from drivetrain.results import (
    Completion,
    Evaluation,
    Migration,
    Plan,
    Prepared,
    RunResult,
    TaskEvaluation,
    Verification,
)
from drivetrain.training.recipe import Recipe

PromptLike = str | list[dict[str, Any]] | Mapping[str, Any]
StrPath = str | os.PathLike[str]
Reward = str | Callable[..., Any]
Settings = Mapping[str, Any] | None
Callbacks = Iterable[Callable[[dict[str, Any]], Any]]


def train(recipe: str | Recipe, *configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Trains a model with a recipe, or resumes the run in `run.dir`.

    The recipe is one's name, a function under `drivetrain.recipe`, or `file.py:name`. Each config is a TOML file, or a
    mapping with nested or dotted keys; later ones win. Each callback gets every line of the metrics, and one that
    returns true ends the run there. Raises `InputError` for a bad config, model or data, and `RunError` if it fails.
    """
    recipe, functions = find_recipe(recipe), [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, functions)):
        raise InputError("callbacks must be a list of functions")
    with loaded_config(recipe.config, *configs, keep=True) as config:
        from drivetrain.launch.start import train

        return train(recipe, config, partial(_call_all, functions) if functions else None)


def _call_all(functions: Callbacks, line: dict[str, Any]) -> bool:
    results = [function(line) for function in functions]
    return any(results)


def _given(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None, and so replace a setting."""
    return {name: value for name, value in arguments.items() if value is not None}


def sft(*configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Fine-tunes a model on conversations or text. See `train` for the arguments."""
    return train("sft", *configs, callbacks=callbacks)


def pretrain(*configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Trains a model on text or Megatron's corpora, from scratch or onward. See `train` for the arguments."""
    return train("pretrain", *configs, callbacks=callbacks)


def dpo(*configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Trains a model on pairs of a chosen and a rejected reply. See `train` for the arguments."""
    return train("dpo", *configs, callbacks=callbacks)


def kto(*configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Trains a model on replies that are each marked as good or bad. See `train` for the arguments."""
    return train("kto", *configs, callbacks=callbacks)


def reward(*configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Trains a reward model on pairs of a chosen and a rejected reply. See `train` for the arguments."""
    return train("reward", *configs, callbacks=callbacks)


def online(*configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Trains a model on its own replies, as rewards or a teacher score them. See `train` for the arguments.

    In a mapping, `reward.function`, `online.tools` and `online.environment` may also be the objects themselves.
    """
    return train("online", *configs, callbacks=callbacks)


def selfplay(*configs: ConfigSource, callbacks: Callbacks = ()) -> RunResult:
    """Teaches a model to translate from monolingual text, by tree search. See `train` for the arguments."""
    return train("selfplay", *configs, callbacks=callbacks)


def prepare(
    files: StrPath | Iterable[StrPath],
    *,
    tokenizer: StrPath,
    output: StrPath,
    column: str = "text",
    documents: Documents = "file",
    eod: int | None = None,
    overwrite: bool = False,
) -> Prepared:
    """Tokenises files or folders into Megatron's `.bin` and `.idx` at the prefix `output`.

    A row's `column` is a document, and so is each `file`, `paragraph` or `line` of plain text. Each gets `eod` after
    it, by default the tokenizer's end token.
    """
    given = {"files": [files] if isinstance(files, str | os.PathLike) else list(files), "tokenizer": tokenizer}
    choices = {"output": output, "column": column, "documents": documents, "eod": eod, "overwrite": overwrite}
    config = load_config(PrepareConfig, given, choices)
    from drivetrain.commands.prepare import prepare

    return prepare(config)


def teach(recipe: Literal["pretrain", "sft"], *configs: ConfigSource) -> Path:
    """Stores the predictions of `distill.teacher` for each step of a run, in `distill.cache`, which it returns.

    It takes the run's own config, and goes on where an earlier call stopped.
    """
    found = find_recipe(recipe)
    if not issubclass(found.config, SupervisedRecipeConfig):
        raise InputError("teach takes the recipe pretrain or sft")
    with loaded_config(found.config, *configs) as config:
        if not (config.distill.teacher and config.distill.cache):
            raise InputError("teach needs both distill.teacher and distill.cache")
        from drivetrain.commands.teach import teach
        from drivetrain.launch.start import launch

        # The layout must suit the teacher. It need not suit the student.
        of_teacher = config.model_copy(update={"model": ModelConfig(source=config.distill.teacher)})
        return launch(partial(teach, found, config), of_teacher)


def inspect(recipe: str | Recipe, *configs: ConfigSource, count: int = 3) -> list[dict[str, Any]]:
    """The first examples that a recipe would train on, in order, without loading weights.

    Each has `tokens`, and `targets` with the id to predict at each position or None. A pair has `chosen` and
    `rejected`, each of that form.
    """
    recipe = find_recipe(recipe)
    if count < 1:
        raise InputError("inspect takes a count of at least 1")
    with loaded_config(recipe.config, *configs) as config:
        from drivetrain.commands.inspect import records
        from drivetrain.training.start import first_examples

        return [record for example in first_examples(recipe, config, count)[1] for record in records(example)]


def verify(recipe: str | Recipe, *configs: ConfigSource, steps: int = 2) -> Verification:
    """Runs the first steps in fp32, under the config's layout and in one process, and writes nothing.

    Raises `RunError`, naming what differs first, unless the losses, norms and all gradients agree.
    """
    recipe = find_recipe(recipe)
    if steps < 1:
        raise InputError("verify takes at least 1 step")
    with loaded_config(recipe.config, *configs) as config:
        from drivetrain.commands.verify import verify
        from drivetrain.launch.start import launch

        return launch(partial(verify, recipe, config, steps), config)


def plan(
    recipe: str | Recipe,
    *configs: ConfigSource,
    devices: int,
    memory: float | None = None,
    hardware: str | None = None,
    figures: Mapping[str, float] | None = None,
) -> Plan:
    """Estimates the memory and speed of each layout of a run on devices with `memory` GiB each. It needs none of them.

    `hardware` names a preset: by default `h100`, or `cpu` if `train.device` says so. `figures` replaces some of its
    own, as in `{"network": 25}`. `data.train` may be left out, and any size that the config sets is kept.
    """
    recipe = find_recipe(recipe)
    if not (isinstance(devices, int) and 1 <= devices <= 2**16):
        raise InputError("plan takes 1 to 65,536 devices")
    if (name := (hardware or "h100").lower()) not in HARDWARE:
        raise InputError(f"there is no hardware preset {hardware}; there are {', '.join(HARDWARE)}")
    if unknown := [key for key in figures or {} if key not in FIGURES]:
        raise InputError(f"there is no hardware figure {unknown[0]}; there are {', '.join(FIGURES)}")
    given = {**(figures or {}), **({} if memory is None else {"memory": memory})}
    fallback = recipe.config.plan_fallback | {"data.train": "mock"}
    with loaded_config(recipe.config, *configs, fallback=fallback) as config:
        preset = HARDWARE["cpu" if config.device == "cpu" and not hardware else name]
        machine = load_config(Hardware, preset.model_dump(), given)
        from drivetrain.commands.plan import plan

        return plan(recipe, config, devices, machine)


def generate(
    model: Any,
    prompts: Iterable[PromptLike],
    *,
    samples: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    precision: Literal["auto", "fp32", "bf16"] | None = None,
    settings: Settings = None,
) -> list[list[Completion]]:
    """The completions of each prompt, in order.

    `model` is anything that `model.source` takes, a loaded transformers model included.
    A prompt is text, a list of messages, or a row such as `{"prompt": "Hello", "seed": 7}`. By default there is one
    sample of up to 256 tokens, at temperature 1, unfiltered; the model's own sampling defaults are never used.
    `settings` takes the command's other flags, as in `{"parallel.pp": 2, "raw": True}`.
    """
    if isinstance(prompts, str | Mapping):
        raise InputError("prompts must be a list of prompts")
    sampling = _given(samples=samples, temperature=temperature, top_k=top_k, top_p=top_p, max_new_tokens=max_new_tokens)
    given = _given(sampling=sampling, seed=seed, precision=precision, model=_given(source=model))
    with loaded_config(GenerateConfig, settings or {}, given) as config:
        from drivetrain.commands.generate import GenerateCommand
        from drivetrain.launch import start

        command = GenerateCommand(config)
        return start.decode(partial(command.job, command.requests(prompts), False), config)[0]


def translate(
    model: StrPath, texts: Iterable[str], *, source: str, target: str, search: bool = False, settings: Settings = None
) -> list[str]:
    """One line for each text, in order: its greedy translation, or with `search` the best of a tree of them.

    `source` and `target` are FLORES or ISO codes. `settings` takes the command's other flags, as in
    `{"search.expansions": 8}`.
    """
    if isinstance(texts, str):
        raise InputError("texts must be a list of texts")
    config = load_config(TranslateConfig, settings or {}, {"model.source": model})
    from drivetrain.commands.translate import TranslateCommand
    from drivetrain.launch import start
    from drivetrain.recipes.selfplay.translation.languages import direction

    command = TranslateCommand(config, search, [direction(source, target)])
    asks = command.asks((f"text {index}", text) for index, text in enumerate(texts))
    return start.decode(partial(command.job, asks), config).texts


def evaluate(
    model: Any,
    data: Any,
    *,
    reward: Reward | Iterable[Reward] | None = None,
    against: StrPath | None = None,
    search: bool = False,
    settings: Settings = None,
) -> Evaluation | TaskEvaluation:
    """Scores a model's replies to a task's rows by rewards, or without any its translations of parallel text.

    `reward` is what `reward.function` takes, and then `model` and `data` are what `model.source` and `data.train` do.
    `against` is a second model to compare with. It always translates greedily, so it may be the first one again to
    measure what `search` gains. `settings` takes the command's other flags, as in `{"sampling.samples": 8}`.
    """
    other = None if against is None else os.fspath(against)
    if other == "":
        raise InputError("--against needs a model")
    if reward or any(str(key).partition(".")[0] in ("reward", "online") for key in settings or ()):
        if search:
            raise InputError("search is for translation, and a reward scores a task")
        given = {"model.source": model, "data.train": data} | ({"reward.function": reward} if reward else {})
        with loaded_config(TaskEvaluateConfig, settings or {}, given) as task:
            from drivetrain.commands.evaluate_task import evaluate_task
            from drivetrain.launch import start

            return start.decode(partial(evaluate_task, task, other), task, [other] if other else [])
    config = load_config(EvaluateConfig, settings or {}, {"model.source": model})
    from drivetrain.commands.evaluate_translations import EvaluateCommand
    from drivetrain.launch import start

    return start.decode(EvaluateCommand(config, os.fspath(data), other, search).job, config, [other] if other else [])


def trees(run: StrPath, round: int | None = None) -> list[dict[str, Any]]:
    """The search trees of a self-play run's round, by default of its last; or those in a file of trees.

    Each has `source`, `target`, `text`, `best`, `nodes` and `pairs`.
    """
    from drivetrain.recipes.selfplay.tree_file import read_trees

    return [tree for _, tree in read_trees(os.fspath(run), round)]


def report(run: StrPath, *others: StrPath, output: StrPath | None = None) -> Path:
    """Writes a page from the logs of a run, or one that compares several, and returns its path. None need have ended.

    One run's page is `report.html` in its folder, and self-play's cold start gets one of its own. A comparison is
    `comparison.html` in the current folder. `output` names another file for either. Raises `InputError` if a run is no
    run folder, and `RunError` if the page cannot be written.
    """
    from drivetrain.training.reporting.destination import report

    return report([run, *others], output)


def convert(
    source: StrPath,
    destination: StrPath,
    *,
    tokenizer: StrPath | None = None,
    dtype: Dtype | None = None,
    iteration: int | None = None,
    to: Literal["huggingface", "megatron"] | None = None,
    settings: Settings = None,
) -> Path:
    """Writes a Megatron checkpoint, or a step of a run, as a Hugging Face model in a new folder, which it returns.

    With `to="megatron"` it writes any model of our families as a Megatron checkpoint, with the flags that load it in
    `flags.txt`. By default it takes the latest iteration and the recorded tokenizer, and each tensor keeps its
    type. `settings` takes the command's other flags, as in `{"model.rope.factor": 32}`.
    """
    given = _given(destination=destination, dtype=dtype, iteration=iteration, to=to)
    config = load_config(ConvertConfig, settings or {}, given, {"model": _given(source=source, tokenizer=tokenizer)})
    from drivetrain.commands.convert import convert

    return convert(config)


def migrate(
    *files: StrPath,
    command: str | None = None,
    recipe: str | None = None,
    devices: int | None = None,
    variables: Mapping[str, str] | None = None,
    launch: int = 1,
) -> Migration:
    """Turns a Megatron, transformers, TRL, LLaMA-Factory or Trans-Zero run into a config. It runs and writes nothing.

    `files` are shell scripts, YAML and JSON, and `command` is shell text. `recipe` and `devices` replace what those
    say. `variables` has values for a script's variables, and under "1", "2" and so on for its arguments. `launch`
    chooses among several training commands.
    """
    if not files and command is None:
        raise InputError("migrate needs a script, a YAML or JSON file, or a command")
    if recipe not in (None, *RECIPES) or launch < 1 or not (devices is None or 1 <= devices <= 2**16):
        names = ", ".join(RECIPES)
        raise InputError(f"migrate takes one of the recipes {names}, 1 to 65,536 devices, and a launch from 1")
    from drivetrain.commands.migrate.migrate import migrate

    return migrate([Path(file) for file in files], command, recipe, devices, dict(variables or {}), launch)
