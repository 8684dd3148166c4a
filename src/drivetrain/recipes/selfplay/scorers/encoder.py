"""The text encoder inside a neural metric: its model, its tokenizer and its batches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.chat.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from drivetrain.errors import InputError
from drivetrain.model.transformers_backbone.build import quietly
from drivetrain.recipes.selfplay.scorers.stored import Weights, reading, refuse_unexpected

TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "s*.model"]
# A CPU is quickest while a batch's activations stay in its cache.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 8192


def build(kind: Any, config: Any, weights: Weights, dtype: torch.dtype, unused: str = "", **options: Any) -> Any:
    """A transformers model with just these weights, but for the submodule `unused`, which they may have or lack."""
    from transformers.utils import logging

    # Old versions of transformers saved these constants.
    weights = {k: v for k, v in weights.items() if not k.endswith((".position_ids", ".token_type_ids"))}
    options |= {"config": config, "state_dict": weights, "dtype": dtype, "output_loading_info": True}
    logging.disable_progress_bar()
    # Quietly, or it prints a table of what the errors below say.
    with quietly(), reading("its config and weights"), torch.random.fork_rng(devices=[]):
        model, report = kind.from_pretrained(None, ignore_mismatched_sizes=True, **options)
    missing, unexpected = (
        [key for key in report[fault] if key.split(".")[0] != unused] for fault in ("missing_keys", "unexpected_keys")
    )
    if missing:
        raise InputError(f"its weights lack {min(missing)}")
    refuse_unexpected(unexpected)
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise InputError(f"its weight {key} has the size {list(found)}, not {list(wanted)}")
    return model


def read_tokenizer(folder: Path, config: Any) -> Tokenizer:
    """The folder's tokenizer, once it is known to fit the model."""
    if not has_tokenizer(folder):
        raise InputError(f"{folder} has no tokenizer files")
    tokenizer = load_tokenizer(folder, str(folder))
    check_vocabulary(len(tokenizer), config)
    return tokenizer


def token_ids(tokenizer: Tokenizer, texts: list[str], longest: int) -> list[list[int]]:
    """Each text's ids, cut to the longest allowed."""
    unwanted = {"return_attention_mask": False, "return_token_type_ids": False}
    return tokenizer(texts, truncation=True, max_length=longest, **unwanted)["input_ids"]


def check_vocabulary(tokens: int, config: Any) -> None:
    if tokens > config.vocab_size:
        raise InputError(f"its tokenizer has {tokens:,} tokens, and its weights only {config.vocab_size:,}")


@torch.no_grad()
def in_batches(forward: Callable[..., Tensor], rows: list[list[int]], model: Any, *extras: list[int]) -> Tensor:
    """`forward(ids, mask, *extras)` for each row, in order. Rows of like length share a batch."""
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
        inputs = ids, mask, *([extra[index] for index in batch] for extra in extras)
        outputs.append(forward(*(torch.as_tensor(each, device=model.device) for each in inputs)))
        start += len(batch)
    return torch.cat(outputs)[torch.from_numpy(order.argsort())]


def mean_of_tokens(states: Tensor, mask: Tensor) -> Tensor:
    """Mean pooling over unmasked tokens: [texts, tokens, width] to [texts, width], in fp32."""
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
