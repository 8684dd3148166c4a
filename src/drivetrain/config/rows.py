"""Tells rows that are given from Python from the names of data sources. It imports neither datasets nor pandas."""

import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from drivetrain.errors import InputError, first_line

Column = Literal[
    "messages", "conversations", "prompt", "completion", "instruction", "input", "output", "text",
    "chosen", "rejected", "win_rate", "system", "tools", "label", "margin", "images",
]  # fmt: skip

ROW_KEYS = ("data.train", "data.valid", "data.test", "cold.data")
"""The keys whose value may be rows, if only to be refused as such."""
IN_MEMORY = " (in memory)"
"""The end of the name that stands for rows in messages and in `config.json`."""

_SOURCE_KEYS = {"path", "subset", "split", "revision", "columns", "max_rows"}


class InMemoryRows:
    """A list of rows, a `datasets.Dataset` or a DataFrame in a config. It is pickled with it, and never recorded."""

    def __init__(self, rows: Any, key: str) -> None:
        self.name, self.is_table = key + IN_MEMORY, not isinstance(rows, list | tuple)
        if is_instance(rows, "datasets", "Dataset"):
            rows = _unformatted(rows)
        self.rows = rows

    def __repr__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        try:
            return vars(self) | {"rows": pickle.dumps(self.rows, pickle.HIGHEST_PROTOCOL)}
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise InputError(f"{self.name} cannot be sent to the workers: {first_line(error)}") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, rows=pickle.loads(state["rows"]))


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` without an import: a module that nobody has imported has no instances."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in names)


def wrap_rows(value: Any, key: str) -> Any:
    """The value of a key in `ROW_KEYS`, with any rows in it wrapped, so that they are not read as settings."""
    if not isinstance(value, list | tuple) or (value and _is_row(value[0])):
        return _wrap_source(value, key)
    return [_wrap_source(source, f"{key}[{index}]") for index, source in enumerate(value)]


def _wrap_source(source: Any, key: str) -> Any:
    if is_instance(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits = ", ".join(map(str, source))
        raise InputError(f'{key} is a {type(source).__name__}; give one of its splits ({splits}), as in data["train"]')
    if is_instance(source, "datasets", "IterableDataset"):
        raise InputError(
            f"{key} is an IterableDataset, which may have no end or another order each time; "
            "give a Dataset, or list(data.take(N))"
        )
    if isinstance(source, Mapping):
        return {**source, "path": _wrap_source(source["path"], key)} if "path" in source else source
    is_table = is_instance(source, "datasets", "Dataset") or is_instance(source, "pandas", "DataFrame")
    if is_table or (isinstance(source, list | tuple) and not (source and isinstance(source[0], str | os.PathLike))):
        return InMemoryRows(source, key)
    is_container = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if is_container and not isinstance(source, str | list | tuple) and not hasattr(source, "model_fields_set"):
        raise InputError(
            f"{key} cannot be a {type(source).__name__}; give a path, a list of rows, a datasets.Dataset or a "
            "pandas DataFrame"
        )
    return source


def _is_row(entry: object) -> bool:
    """Whether a list's entry is a row. A table that describes a source has a `path` and none of the usual columns."""
    if not isinstance(entry, Mapping) or entry.keys() <= _SOURCE_KEYS:
        return False
    return "path" not in entry or not entry.keys().isdisjoint((*get_args(Column), "input_ids"))


def _unformatted(dataset: Any) -> Any:
    """A `Dataset` that gives plain rows with the same columns. A transform is applied once, for all ranks."""
    settings = dataset.format
    if settings["type"] == "custom":
        return [dataset[index] for index in range(len(dataset))]
    columns = dataset.column_names if settings["output_all_columns"] else settings["columns"]
    return dataset.with_format(None, columns=columns)
