"""The families that our decoder runs: one file each."""

import importlib
import pkgutil

from drivetrain.model.families.family import Family

_MODULES = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
FAMILIES: dict[str, Family] = {each.FAMILY.model_type: each.FAMILY for each in _MODULES if hasattr(each, "FAMILY")}
"""By their `model_type`."""
