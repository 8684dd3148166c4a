"""Checks that a resumed run, and every rank, has the inputs that the run began with."""

from typing import Any

from drivetrain.config.commands import TrainingConfig
from drivetrain.errors import InputError
from drivetrain.parallel.group import Group
from drivetrain.run.folder import RunFolder

# By the key among the recorded fingerprints.
_INPUTS = {
    "config": "the model's config",
    "data": "the data, the tokenizer or the chat template",
    "reference": "the reference model",
    "teacher": "the teacher",
    "base": "the model under the adapters",
}
_SHARED_SECTIONS = {
    "train", "optim", "parallel", "preference", "lora", "sampling", "online", "reward", "translation", "search",
    "selfplay", "cold", "fim", "mtp", "moe",
}  # fmt: skip


class Fingerprints:
    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder, self.step, self.found = folder, step, dict[str, str]()
        self._recorded = folder.record["fingerprints"] if folder.record and folder.has_saved_work else {}

    def add(self, what: str, fingerprint: str) -> None:
        self.found[what] = fingerprint
        if self._recorded.get(what, fingerprint) != fingerprint:
            raise InputError(
                f"{_INPUTS[what]} changed since the run in {self.folder.path} began, so it cannot be resumed. "
                "Undo the change, or choose another run.dir"
            )

    def check_ranks_agree(self, config: TrainingConfig, world: Group) -> None:
        """Ranks with different inputs would wait for each other forever, or train on a mixture."""
        mine: dict[str, Any] = {_INPUTS[key]: value for key, value in self.found.items()}
        mine |= {"the config": config.model_dump(include=_SHARED_SECTIONS), "the last checkpoint in run.dir": self.step}
        first, *others = world.collect(mine)
        for rank, theirs in enumerate(others, 1):
            if differing := [what for what in first if theirs[what] != first[what]]:
                raise InputError(f"{differing[0]} differs between rank 0 and rank {rank}; all nodes need the same")
