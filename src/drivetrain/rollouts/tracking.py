"""Rollouts within a run: their seeds, metrics and saved samples, and the reward that an evaluation tracks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import cast

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.recipe import RewardEvalRecipeConfig
from drivetrain.config.rollouts import SavedEpisodeConfig
from drivetrain.config.sections import SamplingConfig
from drivetrain.data.dataset import examples_of
from drivetrain.data.example import Example
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.files import FileRow
from drivetrain.data.row_cache.cache import RowConverter
from drivetrain.engine.step_result import Metrics
from drivetrain.parallel.roles import Pending
from drivetrain.rollouts.generator import RolloutGenerator, in_parts
from drivetrain.rollouts.groups import RolloutBatch, RolloutGroup, describe, record
from drivetrain.rollouts.roles import RemoteSampler, RewardWorker
from drivetrain.rollouts.task import Task
from drivetrain.seeds import derive_seed
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.evaluation import Evaluate
from drivetrain.training.run import Run


class RolloutClient:
    """Samples and scores replies of a run's policy, each on the ranks of its role, and saves a few of them."""

    def __init__(self, run: Run, task: Task, settings: SamplingConfig, prompts: Iterable[Example]) -> None:
        self.run, self.saved = run, cast(SavedEpisodeConfig, task.episodes).saved_prompts
        sampling, self._reward, apart = run.roles.get("sampling"), run.roles.get("reward"), run.config.separate_roles
        self._remote = RemoteSampler(sampling, settings) if sampling else None
        if self._reward:
            self._reward.open(RewardWorker, settings)
        self.generator = RolloutGenerator(
            task, settings, cast(Iterable[Prompt], prompts), run.mesh, run.compute, run.frozen, apart
        )

    def connect(self) -> None:
        """Sends any samplers their first weights. NCCL must allocate for that before a step fills the device."""
        if self._remote:
            self._remote.send_weights(self.run.policy())

    def sample(self, prompts: Sequence[Example], number: int) -> Pending[RolloutBatch]:
        """Starts on each prompt's replies in that round, from the policy as it is now."""
        return self._sample(*self._seeded(prompts, number), self._state_before(number))

    def score(self, sampled: Pending[RolloutBatch], number: int) -> Pending[RolloutBatch]:
        """Starts on the scores of that round's replies."""
        return self._score(sampled, self._state_before(number))

    def finish(self, scored: Pending[RolloutBatch]) -> tuple[RolloutBatch, Metrics]:
        """Waits for a round's replies with their rewards, and returns them with the metrics that describe them."""
        batch = self.generator.finish(scored.result())
        return batch, self._described(batch.groups) | batch.logged

    def evaluate(self, prompts: Sequence[Example]) -> tuple[list[RolloutGroup], Metrics]:
        """Scored replies to held-out prompts, and their metrics. All evaluations have the same seeds."""
        run, state = self.run, self._state(self.run.step)

        def scored(prompts: list[Prompt], seeds: list[int]) -> RolloutBatch:
            return self.generator.finish(self._score(self._sample(prompts, seeds, state), state).result())

        size = run.config.train.batch_size if self.generator.task.episodes.environment else len(prompts)
        groups, logged = in_parts(scored, *self._seeded(prompts, 0), size)
        self.save(groups, evaluation=True)
        return groups, self._described(groups) | logged

    def save(self, groups: list[RolloutGroup], evaluation: bool = False) -> None:
        """Adds the first few groups to `samples.jsonl`."""
        for group in groups[: self.saved]:
            self.run.samples.append({"step": self.run.step, "evaluation": evaluation, **record(group)})

    def _sample(self, prompts: list[Prompt], seeds: list[int], state: SimpleNamespace) -> Pending[RolloutBatch]:
        if self._remote:
            return self._remote.sample(self.run.policy(), prompts, seeds, state)
        return Pending.of(self.generator.sample(self.run.policy(), prompts, seeds, state))

    def _score(self, sampled: Pending[RolloutBatch], state: SimpleNamespace) -> Pending[RolloutBatch]:
        if role := self._reward or (self._remote and self._remote.role):
            return role.call(RewardWorker.score, sampled, state)
        return Pending.of(self.generator.with_functions(sampled.result(), state))

    def _seeded(self, prompts: Sequence[Example], round_number: int) -> tuple[list[Prompt], list[int]]:
        key = self.run.config.train.seed, "rollout", round_number
        return cast(list[Prompt], list(prompts)), [derive_seed(*key, place) for place in range(len(prompts))]

    def _state_before(self, round_number: int) -> SimpleNamespace:
        return self._state((round_number - 1) * self.run.config.steps_per_round)

    def _state(self, done: int) -> SimpleNamespace:
        """The reward functions' `trainer_state`, after that many steps."""
        epoch = done / (self.run.data.batches_per_epoch * self.run.config.steps_per_round)
        return SimpleNamespace(global_step=done, max_steps=self.run.total_steps, epoch=epoch)

    def _described(self, groups: list[RolloutGroup]) -> Metrics:
        return describe(groups, with_entropy=self.generator.settings.temperature > 0)


class TaskDataset(RowDataset):
    """A run's rows, with the task that replies to some of them are scored on."""

    task: Task
    typical: list[Example]
    """Where the rows are prompts, the first of each kind that a reward function's checks tell apart."""
    held_out: dict[str, list[Example]]
    """Where the rows are no prompts themselves, those of `valid` and `test`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _WithRow(Example):
    """An example with its row, from which a prompt is made if it is held out."""

    row: FileRow


def read_with_eval_prompts(config: RewardEvalRecipeConfig, source: ModelSource, convert: RowConverter) -> RowDataset:
    """A recipe's rows. If it tracks a reward, the held-out ones also give prompts."""
    if not config.scores_replies:
        return RowDataset.read(config, convert)

    def with_row(row: FileRow, remarks: set[str]) -> Example:
        example = convert(row, remarks)
        return _WithRow(**{field.name: getattr(example, field.name) for field in fields(example)}, row=row)

    task = Task(config.reward, config.online, config.data, source)
    data = TaskDataset.read(config, RowConverter(with_row, convert.renderer, (convert.inputs, "row")))
    data.task, data.held_out = task, {}
    for name, examples in (("valid", data.valid), ("test", data.test)):
        rows = ((each.origin, each.row) for each in cast(Sequence[_WithRow], examples))
        data.held_out[name] = list(examples_of(f"the {name} prompts", rows, task.prompt)) if examples else []
    return data


def with_tracked_reward(config: RewardEvalRecipeConfig, run: Run, evaluate: Evaluate) -> Callable[..., Metrics]:
    """An evaluation that also scores replies to the held-out prompts, if the config has a reward."""
    if not isinstance(data := run.data, TaskDataset):
        return evaluate
    client = RolloutClient(run, data.task, config.sampling, [*data.held_out["valid"], *data.held_out["test"]])
    return lambda held: evaluate(held) | client.evaluate(data.held_out["valid" if held is data.valid else "test"])[1]
