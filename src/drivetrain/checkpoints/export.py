"""Writes a folder that transformers loads, and one that PEFT does."""

import copy
import secrets
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.checkpoints import remote_code_tokenizer
from drivetrain.checkpoints.compressed import NamedTensors, quantization_config
from drivetrain.checkpoints.export_plan import ExportPlan, Share
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.checkpoints.model_card import Training, write_card
from drivetrain.checkpoints.peft.rope import write_rope
from drivetrain.checkpoints.peft.writing import write_adapter
from drivetrain.checkpoints.public_names import remove_local_paths
from drivetrain.checkpoints.quantized_base import record_scheme
from drivetrain.checkpoints.ranks import on_all_ranks
from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.tokenizer_files import ODD_TEXT, check_ids, unreadable, write_tokenizer
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import RopeConfig
from drivetrain.data.chat.tokenizer import Tokenizer
from drivetrain.data.ranks import ALONE, Ranks
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.implementation import exported_config
from drivetrain.model.names import EMBEDDING, HEAD
from drivetrain.storage import partial_path, publish, write_json

Fetch = Callable[[list[list[str]], Mapping[str, torch.dtype]], NamedTensors]
"""A function that gives this rank's canonical tensors, from each rank's names and the types that are wide enough."""


@dataclass(frozen=True)
class ExportSettings:
    """How a trained model is exported."""

    dtype: str = "float32"
    merged: bool = True
    """With LoRA, whether the merged model is written as well as the adapter."""
    training: Training | None = None
    """What the model card says of the training."""

    @classmethod
    def of(cls, training: Training) -> "ExportSettings":
        """Those that a run's config asks for."""
        return cls(training.config.run.export_dtype, training.config.run.export_merged, training)


def export_model(
    destination: Path, source: ModelSource, tensors: NamedTensors, dtype: str | None, training: Training | None = None
) -> None:
    """`export_together` in one process, from all the canonical tensors in their order."""
    export_together(destination, source, lambda wanted, dtypes: tensors, dtype, training, ALONE)


def export_together(
    destination: Path, source: ModelSource, fetch: Fetch, dtype: str | None, training: Training | None, ranks: Ranks
) -> None:
    """Writes the weights, with a card and the source's config, tokenizer and stop tokens. Every rank must call it.

    The folder appears once it is whole, and if any rank cannot write, all raise that. With no dtype, each tensor keeps
    the one that it has in the source.
    """
    plan, folder = ExportPlan(source, dtype), partial_path(destination)
    together = partial(on_all_ranks, ranks, destination)

    def begin() -> str:
        publishing.enter_context(publish(destination)).mkdir()
        _write_description(folder, source, dtype, training)
        plan.write_index(folder)
        (mark := folder / f".{secrets.token_hex(8)}").touch()
        return mark.name

    def write() -> None:
        tensors = iter(fetch([share.names for share in shares], plan.dtypes))
        try:
            plan.write(folder, shares[ranks.rank], tensors)
        except OSError:
            deque(tensors if ranks.size > 1 else (), 0)  # the others still need this rank's shards
            raise
        deque(tensors, 0)

    def commit() -> None:
        with publishing.pop_all():
            if ranks.rank == 0:
                mark.unlink()

    with ExitStack() as publishing:
        mark = folder / together(lambda: ranks.rank == 0 and begin())[0]
        # A client may save to a folder that only rank 0's host has.
        sees_it = together(mark.exists)
        unassigned = iter(plan.shares(sum(sees_it)))
        shares = [next(unassigned) if sees else Share() for sees in sees_it]
        together(write)
        together(commit)


def _write_description(folder: Path, source: ModelSource, dtype: str | None, training: Training | None) -> None:
    """Writes all of a model's folder but its weights."""
    dtype = dtype or str(source.weights.dtype(EMBEDDING) if source.weights else torch.float32).removeprefix("torch.")
    config = _config(source) | {"dtype": dtype, "torch_dtype": dtype}
    if source.spec.qat:
        config["quantization_config"] = quantization_config(source.spec, config)
    write_json(folder / "config.json", config)
    _write_tokenizer(folder, source)
    remove_local_paths(folder)
    write_card(folder, source, training)


def write_tokenizer_files(folder: Path, source: ModelSource) -> None:
    """Writes the tokenizer and the generation config into a folder of their own."""
    write_json(folder / "config.json", exported_config(source.config))  # transformers chooses its class by this
    _write_tokenizer(folder, source)
    (folder / "config.json").unlink()
    remove_local_paths(folder)


def check_tokenizer(source: ModelSource) -> None:
    """Checks before training that the export will give the ids that are trained on.

    Where it may not, each text is tried.
    """
    with tempfile.TemporaryDirectory() as name:
        write_json(Path(name, "config.json"), exported_config(source.config))
        reader = _write_tokenizer(Path(name), source, generation=False)

    def check(text: str, ids: list[int]) -> None:
        if reader and reader.encode(text, add_special_tokens=False, verbose=False) != ids:
            raise unreadable(reader, text)

    if reader and source.settings.pretrains:  # a corpus has every kind of text
        check_ids(reader, source.tokenizer, ODD_TEXT)
    elif reader:
        source.renderer.check, source.renderer.exported_tokenizer = check, reader


def export_adapted(
    destination: Path,
    source: ModelSource,
    lora: LoraConfig,
    trained: dict[str, Tensor],
    settings: ExportSettings,
    ranks: Ranks = ALONE,
) -> None:
    """Writes a LoRA run's adapter, and unless the settings say otherwise, the model with it merged in.

    The base is read again, as training may have rounded its copy, and each rank reads the part that it writes. Random
    weights are stored nowhere that an adapter could name, so with those there is only the merged model.
    """
    beside = adapter_beside(destination)
    source.open()
    if source.weights:
        write = partial(_export_adapter, beside, source, lora, trained, settings.training)
        on_all_ranks(ranks, beside, lambda: ranks.rank == 0 and write())
    if not settings.merged:
        return
    changes, result = source.adapter_weights(trained, lora), copy.copy(source)
    if changes.unties:
        result.config = copy.deepcopy(source.config)
        result.untie()

    def merged(wanted: list[list[str]], dtypes: object) -> Iterator[tuple[str, Tensor]]:
        read, initial, sizes = source.reader(), source.initial, canonical_shapes(result.spec)
        for name in wanted[ranks.rank]:
            if name in (EMBEDDING, HEAD):
                yield name, changes.merged(name, initial.merged(name, changes.replaced(name, initial.unmerged(name))))
            else:
                yield name, changes.merged(name, changes.replaced(name, read(name, sizes[name])))

    export_together(destination, result, merged, settings.dtype, settings.training, ranks)


def _export_adapter(
    destination: Path, source: ModelSource, lora: LoraConfig, trained: dict[str, Tensor], training: Training | None
) -> None:
    """Writes a PEFT folder for the run's adapter, together with any that it started from."""
    under = source.as_adapter() or source
    assert under.weights and lora.rank
    changes, local = under.adapter_weights(trained, lora), Path(under.base.source).expanduser().exists()
    settings = {"base_model_name_or_path": str(under.base_folder.absolute()) if local else under.base.source}
    own = {"revision": under.base.revision, "r": lora.rank, "lora_alpha": lora.scale * lora.rank}

    def before(name: str) -> Tensor:
        return changes.replaced(name, under.initial.unmerged(name))

    with publish(destination) as folder:
        folder.mkdir()
        stack = [*under.adapters, changes]
        write_adapter(folder, stack, before, under.weights, settings | own | {"lora_dropout": lora.dropout})
        if source.settings.rope != RopeConfig() or under.has_own_rope:
            write_rope(folder, source.config)
        if under.quantize:
            record_scheme(folder, under.quantize)
        _write_tokenizer(folder, source)
        remove_local_paths(folder)
        write_card(folder, under, training, is_adapter=True)


def _config(source: ModelSource) -> dict[str, Any]:
    """The exported `config.json`, with the end token that was trained among its own."""
    config, end = exported_config(source.config), source.end_token
    if source.spec.unused_layers and not source.spare:  # or a server would look for their weights
        config.pop("num_mtp_layers", None)
        config["num_nextn_predict_layers"] = 0
    listed = source.special_ids("eos_token_id")
    if end is None or end == listed or (isinstance(listed, list) and end in listed):
        return config
    return config | {"eos_token_id": [end, *listed] if isinstance(listed, list) else end}


def _write_tokenizer(folder: Path, source: ModelSource, generation: bool = True) -> Tokenizer | None:
    """Writes the tokenizer and the generation config, which names the stop tokens too.

    It returns what `write_tokenizer` does.
    """
    if generation and not source.spec.num_labels:
        stops = source.stop_tokens[0] if len(source.stop_tokens) == 1 else source.stop_tokens or None
        special = {key: source.special_ids(key) for key in ("bos_token_id", "pad_token_id")}
        special = {key: value for key, value in special.items() if value is not None}
        # With this mark, transformers would rebuild the generation config from config.json.
        settings = {key: value for key, value in (source.generation or special).items() if key != "_from_model_config"}
        write_json(folder / "generation_config.json", settings | {"eos_token_id": stops})
        if source.has_tokenizer and source.processor:
            source.processor.write(folder)
    if source.has_tokenizer:
        files, end = source.tokenizer_files, source.end_token
        return write_tokenizer(
            folder, source.tokenizer, files, source.has_new_template, end, bool(source.spec.num_labels)
        )
    if source.remote_code_tokenizer:
        remote_code_tokenizer.copy(source.remote_code_tokenizer, folder)
    return None
