"""Checks that a run, finished or not, and every rank of it, has the inputs that it began with."""

from contextlib import suppress
from typing import Any

from drivetrain.checkpoints.compatible import compatible_source
from drivetrain.checkpoints.ranks import with_shared_hashing
from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import log
from drivetrain.errors import InputChanged, InputError
from drivetrain.parallel.group import Group
from drivetrain.parallel.mesh import Mesh
from drivetrain.training.batch_source import BatchSource, total_steps
from drivetrain.training.folder import ADVICE, RunFolder
from drivetrain.training.recipe import Recipe

# By the key among the recorded fingerprints.
_INPUTS = {
    "config": "the model's config",
    "data": "the data, the tokenizer or the chat template",
    "source": "the weights of model.source",
    "reference": "the reference model",
    "teacher": "the teacher",
    "base": "the model under the adapters",
    "reward": "the reward",
    "tools": "the code of the tools or the environment",
    "code": "the recipe's code",
}
_LOCAL_SECTIONS = {"model", "data", "reference", "distill", "run", "launch"}  # their paths may differ between nodes


class Fingerprints:
    """Hashes of a run's inputs, compared with the recorded ones. All ranks raise `InputChanged` together."""

    def __init__(self, folder: RunFolder, source: ModelSource, data: BatchSource, world: Group) -> None:
        self.folder, self.source, self.data, self.world = folder, source, data, world
        has_work = folder.record and (folder.has_saved_work or folder.finished)
        self._recorded = folder.record["fingerprints"] if has_work else {}
        self.found = {"config": source.config_fingerprint(), "data": data.fingerprint()}
        self._check_ranks_agree()
        self._compare()
        folder.check_length(total_steps(folder.config, data))

    def add_outside(self, recipe: Recipe) -> None:
        """Adds the models' weights, and the recipe's own inputs. The ranks share the hashing of the weights."""
        self.found |= with_shared_hashing(self.world, lambda: self._outside(recipe))
        self._compare()

    def add(self, what: str, source: ModelSource) -> None:
        """Adds the weights of a model that the run is about to load."""
        if what not in self.found:
            self.found[what] = with_shared_hashing(self.world, lambda: source.fingerprint)
            self._compare()

    def _outside(self, recipe: Recipe) -> dict[str, str]:
        config, source, found = self.folder.config, self.source, dict[str, str]()
        try:
            found["source"] = source.fingerprint
        except InputError:
            if not (self.folder.finished or self.folder.saved_steps()):
                raise
            with suppress(KeyError):  # a checkpoint has taken the place of these weights
                found["source"] = self._recorded["source"]
        else:
            if not config.has_cold_start:  # otherwise these are its result
                found |= {key: found["source"] for key in ("base", "reference") if key in self._recorded}
        if config.reference_settings and config.reference_settings.source:
            found["reference"] = compatible_source(source, config.reference_settings.source).fingerprint
        return found | (recipe.fingerprints(config, source, self.data) if recipe.fingerprints else {})

    def _compare(self) -> None:
        folder = self.folder
        changed = [key for key, value in self.found.items() if self._recorded.get(key, value) != value]
        if "reward" in changed and folder.may_change_reward:
            folder.has_new_reward = True
            changed.remove("reward")
        if not changed:
            return
        names = " and ".join(_INPUTS.get(key, key) for key in changed)
        message = f"{names} changed since the run in {folder.path} began, so "
        message += "its model is not the result of these inputs." if folder.finished else "it cannot be resumed."
        if changed == ["data"] and folder.is_from_first_release:
            message += " If you have changed none of them, this release reads them more faithfully; see CHANGELOG.md."
        if steps := folder.saved_steps():
            last = folder.checkpoint(steps[-1])
            message += f" To go on from its weights, give model.source {last} and a new run.dir."
        raise InputChanged(f"{message} Otherwise undo the change. {ADVICE}")

    def _check_ranks_agree(self) -> None:
        """Ranks with different inputs would wait for each other forever, or train on a mixture."""
        mine: dict[str, Any] = {_INPUTS.get(key, key): value for key, value in self.found.items()}
        mine["the config"] = self.folder.config.model_dump(exclude=_LOCAL_SECTIONS)
        mine["the last checkpoint in run.dir"] = self.folder.saved_steps()[-1:]
        first, *others = self.world.all_gather_object(mine)
        for rank, theirs in enumerate(others, 1):
            if differing := [what for what in first if theirs[what] != first[what]]:
                raise InputError(f"{differing[0]} differs between rank 0 and rank {rank}; all nodes need the same")


def set_aside(folder: RunFolder, change: InputChanged, mesh: Mesh) -> None:
    """Renames the folder of a run whose inputs have changed. Every rank calls it."""
    mesh.world.barrier()  # by now every rank has read what it needs of the folder
    if mesh.is_rank0:
        why = str(change).partition(". ")[0]
        log.info(f"{why}. That run is now in {folder.set_aside()}, and this one starts anew.")
    folder.unlock()
    mesh.world.barrier()
