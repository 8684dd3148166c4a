"""The text encoder inside a neural metric: its files, read without running any of them, and its batches."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drivetrain.data import hub
from drivetrain.errors import InputError, first_line
from drivetrain.formats.storage import open_tensors

Weights = dict[str, Tensor]

TOKENIZER_FILES = ["*token*.json", "vocab.*", "merges.txt", "*.model"]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# A CPU is quickest while a batch's activations stay in its cache.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 16384


@contextmanager
def reading(what: object) -> Iterator[None]:
    """A damaged file can make a library, or the code that looks up its fields, raise any exception."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"cannot use {what}: {reason}") from error


def choice(setting: str, value: Any, supported: Sequence[Any]) -> Any:
    if value not in supported:
        raise InputError(f"{setting} is {value}; supported: {', '.join(map(str, supported))}")
    return value


def read_weights(name: str, folder: Path, part: str = "") -> Weights:
    """Those in a part of the model's folder. The hub is asked for the pickle only if it has no safetensors."""
    for file in (Path(part, file) for file in _WEIGHT_FILES):
        if not Path(name).expanduser().exists():
            hub.download(name, [file.as_posix()], revision=folder.name)
        if (path := folder / file).exists():
            if path.suffix == ".bin":
                return read_pickle(path)
            with open_tensors(path) as stored:
                return {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118 - it is no dict
    raise InputError(f"{folder / part} has neither {' nor '.join(_WEIGHT_FILES)}")


def read_pickle(path: Path, entry: str | None = None) -> Weights:
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # its message advises loading the file unsafely
        raise InputError(f"{path} is damaged, or holds objects that could run code as they load") from None
    except Exception as error:
        raise InputError(f"{path} is missing, cut short or damaged: {first_line(error)}") from None
    weights = content.get(entry) if entry and isinstance(content, dict) else content
    if not (isinstance(weights, dict) and all(type(k) is str and isinstance(v, Tensor) for k, v in weights.items())):
        raise InputError(f"{path} holds no {entry or 'named tensors'}")
    return weights


def take(weights: Weights, key: str, *size: int) -> Tensor:
    """Removes a tensor, so that those left at the end are the unexpected ones."""
    if key not in weights:
        raise InputError(f"its weights lack {key}")
    if weights[key].shape != size:
        raise InputError(f"its weight {key} has the size {list(weights[key].shape)}, not {list(size)}")
    return weights.pop(key).float()


def take_linear(weights: Weights, name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias, device="meta")
    layer.load_state_dict({k: take(weights, f"{name}.{k}", *v.shape) for k, v in layer.named_parameters()}, assign=True)
    return layer


def refuse_unexpected(keys: Any) -> None:
    if keys:
        raise InputError(f"its weights hold {min(keys)}, which its config has no place for")


def build(kind: Any, config: Any, weights: Weights, dtype: torch.dtype, unused: str = "", **options: Any) -> Any:
    """A transformers model with just these weights, but for the submodule `unused`, which they may have or lack."""
    from transformers.utils import logging

    # Old versions of transformers saved these constants.
    weights = {k: v for k, v in weights.items() if not k.endswith((".position_ids", ".token_type_ids"))}
    options |= {"config": config, "state_dict": weights, "dtype": dtype}
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # or it prints a table of what the errors below say
    try:
        with reading("its config and weights"), torch.random.fork_rng(devices=[]):
            model, report = kind.from_pretrained(
                None, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
    finally:
        logging.set_verbosity(verbosity)
    missing, unexpected = (
        [key for key in report[fault] if key.split(".")[0] != unused] for fault in ("missing_keys", "unexpected_keys")
    )
    if missing:
        raise InputError(f"its weights lack {min(missing)}")
    refuse_unexpected(unexpected)
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise InputError(f"its weight {key} has the size {list(found)}, not {list(wanted)}")
    return model


def check_vocabulary(tokens: int, config: Any) -> None:
    if tokens > config.vocab_size:
        raise InputError(f"its tokenizer has {tokens:,} tokens, and its weights only {config.vocab_size:,}")


@torch.no_grad()
def in_batches(forward: Callable[[Tensor, Tensor], Tensor], rows: list[list[int]], model: Any) -> Tensor:
    """`forward(ids, mask)` for each row of ids, in the rows' order. Rows of like length share a batch."""
    budget = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    lengths = np.array([len(row) for row in rows])
    order = np.argsort(-lengths, kind="stable")
    outputs, start = [], 0
    while start < len(rows):
        width = max(lengths[order[start]], 1)
        batch = order[start : start + max(budget // width, 1)]
        mask = np.arange(width) < lengths[batch, None]
        ids = np.full(mask.shape, model.config.pad_token_id or 0)
        ids[mask] = [token for index in batch for token in rows[index]]
        outputs.append(forward(torch.from_numpy(ids).to(model.device), torch.from_numpy(mask).to(model.device)))
        start += len(batch)
    return torch.cat(outputs)[torch.from_numpy(order.argsort())]


def mean_of_tokens(states: Tensor, mask: Tensor) -> Tensor:
    """[texts, tokens, width] to [texts, width], in fp32."""
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
