"""The recipes by name: those that ship with Drivetrain, and a user's own in a file."""

from importlib import import_module

from drivetrain.errors import InputError, blame
from drivetrain.training.recipe import Recipe
from drivetrain.user_code import import_user_object

_FOLDERS = ("sft", "dpo", "kto", "reward", "online", "selfplay", "pretrain")

RECIPES: dict[str, Recipe] = {name: import_module(f"drivetrain.recipes.{name}").RECIPE for name in _FOLDERS}


def find_recipe(given: str | Recipe) -> Recipe:
    """The recipe of that name, or the one at `file.py:name`, or the recipe itself."""
    if isinstance(given, str) and ":" in given:
        with blame(given):
            found = import_user_object(given)
    else:
        found = RECIPES.get(given) if isinstance(given, str) else given
    if not isinstance(found, Recipe):
        raise InputError(
            f"{given!s:.200} is no recipe; there are {', '.join(RECIPES)}, and functions under `drivetrain.recipe`"
        )
    return found
