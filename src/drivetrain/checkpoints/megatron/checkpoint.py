"""Finds a Megatron checkpoint's iteration, format and tokenizer."""

import os
import re
from pathlib import Path

from drivetrain.checkpoints.megatron import distributed, legacy
from drivetrain.checkpoints.megatron.architecture import config_of, rope_factor
from drivetrain.checkpoints.megatron.arguments import RUN_CONFIG, read_arguments
from drivetrain.checkpoints.megatron.pickles import parsing, read_archive
from drivetrain.checkpoints.megatron.weights import MTP_PREFIX
from drivetrain.checkpoints.remote_code_tokenizer import has_any_tokenizer
from drivetrain.console import plural
from drivetrain.errors import InputError

LATEST, _LATEST_STATE = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
OWN_KEY, OWN_VERSION = "drivetrain", 1
"""What a checkpoint that we have written records beside Megatron's arguments, and the version of that."""
_MARKER_FILES = (distributed.INDEX, "*.distcp", legacy.RANKS, "common.pt", RUN_CONFIG)
_ITERATION = re.compile(r"iter_(\d+)")
_SPARE_ROWS = 0.05  # the most of a vocabulary that may lie beyond its tokenizer, as a few hundred rows of Qwen's do


def find_iteration(folder: Path, number: int | None = None) -> Path | None:
    """The folder of that iteration, or of the latest. None if this is no Megatron checkpoint."""
    if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
        return None
    saved = {int(match[1]): path for path in folder.glob("iter_*") if (match := _ITERATION.fullmatch(path.name))}
    if not (saved or (folder / LATEST).exists()):
        if not any(any(folder.glob(sign)) for sign in _MARKER_FILES):
            return None
        if number is not None and folder.resolve().name != f"iter_{number:07}":
            raise InputError(f"{folder} is one iteration's folder; to choose another, name the folder above it")
        return folder
    wanted = _latest(folder, max(saved, default=0)) if number is None else number
    if not (chosen := saved.get(wanted) if isinstance(wanted, int) else folder / wanted) or not chosen.is_dir():
        others = ", ".join(map(str, sorted(saved)[-20:])) or "none"
        named = f", which {LATEST} names" if number is None else ""
        raise InputError(f"{folder} has no iteration {wanted}{named}; it has {others}")
    return chosen


def _latest(folder: Path, highest: int) -> int | str:
    """The iteration that Megatron's tracker file names, or else the highest.

    A later folder may be one that was still being written.
    """
    if (path := folder / LATEST).exists():
        with parsing(path):
            return text if (text := path.read_text("utf-8-sig").strip()) == "release" else int(text)
    if (path := folder / _LATEST_STATE).exists():
        with parsing(path):
            return int(read_archive(path)["step"].read())
    return highest


class MegatronCheckpoint:
    """One iteration of a Megatron run, in either format."""

    def __init__(self, folder: Path) -> None:
        """It reads the index and the arguments, but no weight."""
        self.folder, self.is_legacy = folder, any(folder.glob(legacy.RANKS))
        if any(folder.glob("*/.zarray")):
            raise InputError("it is in the zarr format, which is not read; save it again as torch_dist")
        self.reader = legacy.LegacyReader(folder) if self.is_legacy else distributed.TorchDistReader(folder)
        self.common = self.reader.common()
        self.args = read_arguments(self.common, folder)
        with parsing(folder):
            self.tensors = self.reader.tensors()
            self.config = config_of(self.args, self.tensors)
            self.is_ours = OWN_KEY in self.common
            """Whether we have written it, so that its vocabulary has no padding and its special ids are known."""
            if self.is_ours:
                if (version := self.common[OWN_KEY]["format_version"]) != OWN_VERSION:
                    raise InputError(f"it has our format {version!r:.20}, and this release reads {OWN_VERSION}")
                special = self.common[OWN_KEY]["special_ids"]
                self.config |= {key: special[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")}

    def tokenizer(self) -> tuple[Path, Path | None] | None:
        """The tokenizer saved beside the weights, or else the one at the recorded path; with any file of merges."""
        args = self.args
        if args.tokenizer_type.startswith(("Null", "TikToken", "Bert")):
            return None
        if has_any_tokenizer(self.folder / "tokenizer"):
            return self.folder / "tokenizer", None
        for start in (Path(), self.folder.absolute().parent, self.folder.absolute().parent.parent):
            if args.vocab_file and args.merge_file and os.path.isfile(start / args.vocab_file):  # noqa: PTH113
                return start / args.vocab_file, start / args.merge_file
            path = start / args.tokenizer_model
            if args.tokenizer_model and os.path.exists(path) and has_any_tokenizer(path):  # noqa: PTH110
                return path, None
        return None

    @property
    def unpadded_vocab_size(self) -> int:
        """The recorded number of ids, or else the least that Megatron would have padded to these rows."""
        args, rows = self.args, self.config["vocab_size"]
        multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
        return min(args.vocab_size or rows + 1 - multiple, rows - 1)

    def check_vocabulary(self, size: int, tokenizer: str, name: str) -> None:
        """Refuses a tokenizer with `size` ids if the weights cannot have been trained with it."""
        if size > (rows := self.config["vocab_size"]):
            raise InputError(f"{tokenizer} has {size:,} ids, but {name} has only {rows:,} rows for them")
        if size < (1 - _SPARE_ROWS) * self.unpadded_vocab_size:
            raise InputError(
                f"{tokenizer} has only {size:,} ids, but {name} was trained with {self.unpadded_vocab_size:,} or more; "
                "name its own with --tokenizer or model.tokenizer"
            )

    def describe(self) -> str:
        """Its format, layout and progress, for the log."""
        args = self.args
        sizes = args.tensor_model_parallel_size, args.pipeline_model_parallel_size, args.expert_model_parallel_size
        return (
            f"Megatron's {'legacy' if self.is_legacy else 'torch_dist'} format, saved at TP {sizes[0]}, PP {sizes[1]} "
            f"and EP {sizes[2]}, after {plural(args.consumed_train_samples, 'sample')}"
        )

    def cautions(self, own_factor: bool) -> list[str]:
        """Where the model that is read may differ from the one that was trained."""
        args, found = self.args, []
        if args.use_rope_scaling and args.rope_scaling_factor != rope_factor(args) and not own_factor:
            found.append(
                f"the checkpoint records a rope scaling factor of {args.rope_scaling_factor:g}, but Megatron's script "
                f"of that time always used 8, so 8 is taken. If yours passed it on, set model.rope.factor"
            )
        if any(name.startswith(MTP_PREFIX) for name in self.tensors):
            found.append("the layers of multi-token prediction are left out; the logits do not depend on them")
        if args.quick_geglu and args.bias_gelu_fusion:
            found.append("Megatron's fused activation clamped before it added the bias, and this model clamps after")
        if args.num_experts and args.moe_expert_capacity_factor:
            found.append("Megatron dropped the tokens beyond an expert's capacity, and this model drops none")
        return found
