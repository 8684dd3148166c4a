"""Translation self-play: the policy searches for its own best translations, and learns to give them at once."""

from dataclasses import replace
from typing import cast

from drivetrain.checkpoints.source import ModelSource
from drivetrain.data.example import Example
from drivetrain.planning.workload import BatchStats, Workload, with_reference
from drivetrain.recipes import sft
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset, Sentence
from drivetrain.recipes.selfplay.loss import SelfplayLoss
from drivetrain.recipes.selfplay.rounds import SelfplayRounds
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run


def read(config: SelfplayConfig, source: ModelSource) -> SelfplayDataset:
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
        sentences = cast(list[Sentence], batch)
        trees = play.search_trees(sentences)
        return Round(play.examples.of_round(sentences, trees, reference.logprobs), play.account(sentences, trees))

    run.idle_reason = "their trees gave no example"
    for sentences in run.steps(play.evaluate, each_round=True):
        examples = play.examples.of_step(run.round(collect, sentences).examples, run.step)
        run.update(examples, loss)
        play.check_progress()


def workload(config: SelfplayConfig, work: Workload, sample: list[Example]) -> Workload:
    """A step on pairs, each of a sentence and two translations."""
    length = min(config.data.max_length, 2 * config.sampling.max_new_tokens)
    note = "This is a step on pairs. The time and memory of the search and its scorer are left out."
    work = replace(work, examples=BatchStats(config.train.batch_size, 2 * length, 2 * length, length), note=note)
    work = with_reference(config, work)
    return work if config.has_fixed_reference else replace(work, resident=False)
