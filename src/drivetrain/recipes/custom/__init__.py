"""A user's own recipes and losses: `drivetrain.recipe` and `drivetrain.loss`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from pydantic import create_model

from drivetrain.code_fingerprint import code_parts, hash_parts
from drivetrain.config.base import ConfigSection
from drivetrain.config.recipe import PreferenceOptimConfig, ReferenceRecipeConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.errors import InputError
from drivetrain.recipes.registry import RECIPES
from drivetrain.training.recipe import Lazy, Recipe


def recipe(
    *, data: Literal["conversations", "pairs"], settings: Mapping[str, bool | int | float | str] | None = None
) -> Callable[[Callable[[Any, Any], None]], Recipe]:
    """A decorator that makes a recipe of a function `train(config, run)`, under that function's name.

    `data` says whether rows are read as `sft` or as `dpo` reads them. `settings` has the recipe's own keys, with their
    defaults: `{"margin": 1.0}` is set by `--settings.margin`, and read as `config.settings.margin`.
    """
    if data not in ("conversations", "pairs"):
        raise InputError(f'a recipe\'s data is "conversations" or "pairs", not {data!r:.40}')

    def decorate(train: Callable[[Any, Any], None]) -> Recipe:
        if train.__name__ in RECIPES:
            raise InputError(f"there is already a recipe {train.__name__}; give the function another name")
        fields: dict[str, Any] = {key: (type(default), default) for key, default in (settings or {}).items()}
        own = create_model("Settings", __base__=ConfigSection, **fields)
        optim = PreferenceOptimConfig if data == "pairs" else OptimConfig
        config = create_model("Config", __base__=ReferenceRecipeConfig, optim=(optim, optim()), settings=(own, own()))
        config.recipe = train.__name__
        return Recipe(
            config=config,
            summary=(train.__doc__ or "a recipe of your own").strip().partition("\n")[0],
            read=Lazy(f"drivetrain.recipes.custom.train:read_{data}"),
            train=train,
            workload=Lazy("drivetrain.planning.workload:on_pairs_with_reference") if data == "pairs" else None,
            fingerprints=_CodeFingerprint(train),
            main_settings=" ".join(
                ["model.source data.train optim.lr run.dir", *(f"settings.{key}" for key in fields)]
            ),
        )

    return decorate


def loss(*, per: Literal["example", "token"]) -> Callable[[Callable[[Any, Any], Any]], Any]:
    """A decorator that makes a loss of a function `f(logprobs, batch)`, which gives a value per example or per token.

    `logprobs` has one value for each target token of a microbatch. The loss is the values' mean over the whole step.
    """
    from drivetrain.recipes.custom.train import FunctionLoss

    return partial(FunctionLoss, per=per)


def with_column(examples: list[Any], name: str, values: list[Any]) -> list[Any]:
    """The examples, each with one of these tensors as a column. A loss finds them end to end in `batch.columns`."""
    from drivetrain.data.example import with_column

    if name == "teacher_ids":
        raise InputError("the column teacher_ids is distillation's own; choose another name")
    return with_column(examples, name, values)


class _CodeFingerprint:
    """`Recipe.fingerprints` for a user's function. A worker's copy of that has no source, so it gets the hash."""

    def __init__(self, train: Callable[..., None] | str) -> None:
        self._train = train

    def __call__(self, *inputs: Any) -> dict[str, str]:
        return {"code": self._train if isinstance(self._train, str) else hash_parts(code_parts(self._train))}

    def __reduce__(self) -> tuple[Any, ...]:
        return _CodeFingerprint, (self()["code"],)
