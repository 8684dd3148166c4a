"""Configs in which `model.source` is a loaded transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager

from drivetrain.config.loading import Config, ConfigSource, load_config


@contextmanager
def loaded_config(kind: type[Config], *layers: ConfigSource, keep: bool = False) -> Iterator[Config]:
    yield load_config(kind, *layers)
