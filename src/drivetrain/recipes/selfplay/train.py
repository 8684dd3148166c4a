"""Translation self-play: the policy translates sentences the long way round, and learns to go directly."""

from dataclasses import replace
from functools import partial
from typing import cast

from drivetrain.checkpoints.source import ModelSource
from drivetrain.data.example import Example
from drivetrain.planning.workload import BatchStats, Workload, with_reference_pass
from drivetrain.recipes import sft
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset, Sentence
from drivetrain.recipes.selfplay.loss import SelfplayLoss
from drivetrain.recipes.selfplay.rounds import SelfplayRounds
from drivetrain.recipes.selfplay.validation import evaluate
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run


def read(config: SelfplayConfig, source: ModelSource) -> SelfplayDataset:
    if config.cold.trains:  # only the cold start trains this source
        source.set_dropout(config.sft().model.dropout, config.model.attention_dropout)
    return SelfplayDataset(config, source)


def train(config: SelfplayConfig, run: Run) -> None:
    play = SelfplayRounds(config, run)
    if play.data.cold and config.cold.trains:
        run.run_cold_start(sft.RECIPE, config.sft(), play.data.cold)
    else:
        run.export_initial_model()

    policy, loss = run.policy(), SelfplayLoss(config.preference, config.selfplay)
    reference = run.reference() if config.has_fixed_reference else policy

    def collect(batch: list[Example]) -> Round:
        translated = play.translate(cast(list[Sentence], batch))
        return Round(play.examples.of_round(translated, reference.logprobs), play.account(translated))

    run.idle_reason = "their trees gave no example"
    for sentences in run.steps(partial(evaluate, config, run, play.search.detect), each_round=True):
        examples = play.examples.of_step(run.round(collect, sentences).examples, run.step)
        run.update(examples, loss)
        play.check_progress()


def workload(config: SelfplayConfig, work: Workload, sample: list[Example]) -> Workload:
    """A step whose trees each give three replies: a translation, a back-translation, and a rejected or replayed one."""
    length = min(config.data.max_length, 2 * config.sampling.max_new_tokens)
    named = sum(len(each.split(",")) for each in config.translation.languages)
    trees = 1 if config.selfplay.targets == "one" else max(named, 3) - 1  # a run has at least three languages
    note = "This is a step on a round's examples. The time and memory of making them are left out."
    stats = BatchStats(config.train.batch_size * trees, 3 * length, 2 * length, length)
    work = with_reference_pass(config, replace(work, examples=stats, note=note))
    return work if config.has_fixed_reference else replace(work, resident=False)
