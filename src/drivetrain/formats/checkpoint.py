"""A checkpoint: safetensors shards under canonical names, and a JSON manifest with their checksums."""

from pathlib import Path

from torch import Tensor

from drivetrain.errors import InputError
from drivetrain.formats.storage import checksum, open_tensors, publish, read_versioned, write_json, write_shards

FORMAT_VERSION = 1

State = dict[str, dict[str, Tensor]]
"""Groups such as `model` and `exp_avg`, each of canonical tensors."""


def save_checkpoint(destination: Path, step: int, state: State) -> None:
    with publish(destination) as folder:
        folder.mkdir()
        tensors = {group: write_shards(folder, group, views.items()) for group, views in state.items()}
        checksums = {file.name: checksum(file) for file in sorted(folder.iterdir())}
        manifest = {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums, "tensors": tensors}
        write_json(folder / "manifest.json", manifest)


def load_checkpoint(folder: Path, state: State) -> int:
    """Fills the state's tensors, and returns the step."""
    manifest = read_versioned(folder / "manifest.json", FORMAT_VERSION)
    if missing := {"step", "sha256", "tensors"} - manifest.keys():
        raise InputError(f"{folder / 'manifest.json'} lacks {', '.join(sorted(missing))}")
    for file, expected in manifest["sha256"].items():
        if not (folder / file).is_file() or checksum(folder / file) != expected:
            raise InputError(f"{folder / file} is missing or damaged; delete {folder} to resume from an earlier step")
    for group, views in state.items():
        files = manifest["tensors"].get(group, {})
        if differing := sorted(files.keys() ^ views.keys()):
            raise InputError(f"{folder} does not match the model: only one of them has {group} of {differing[0]}")
        for name, view in views.items():
            with open_tensors(folder / files[name]) as file:
                tensor = file.get_tensor(name)
            if tensor.shape != view.shape:
                raise InputError(f"{folder} does not match the model: {name} has the shape {list(tensor.shape)}")
            view.copy_(tensor)
    return manifest["step"]
