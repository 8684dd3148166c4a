"""Online DPO and GRPO: the policy samples replies, rewards rank them, and the policy learns from that ranking."""

from dataclasses import replace

from drivetrain.checkpoints.source import ModelSource
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example, with_column
from drivetrain.planning.workload import BatchStats, RolloutStats, Workload, with_reference
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.online.losses import GrpoLoss, OnlinePairwiseLoss
from drivetrain.recipes.online.rewards.groups import best_and_worst, with_advantages
from drivetrain.recipes.online.rollouts import NO_TIME, Rollouts
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run


def read(config: OnlineConfig, source: ModelSource) -> RowDataset:
    return RowDataset.read(config, RowEncoder(source.renderer, config.data, source.spec.context_length).prompt)


def train(config: OnlineConfig, run: Run) -> None:
    settings, rollouts = config.preference, Rollouts(config, run)
    reference = run.reference(sampled=True) if settings.beta else None
    is_grpo = settings.loss == "grpo"
    loss = GrpoLoss(settings, config.sampling.temperature) if is_grpo else OnlinePairwiseLoss(settings)

    def collect(prompts: list[Example]) -> Round:
        groups = rollouts.sample(prompts)
        metrics = rollouts.score(groups)
        if is_grpo:
            shared = run.source.spec.shares_up_to != 0
            examples = with_advantages(groups, bool(reference), run.compute.micro_tokens, shared)
        else:
            examples = best_and_worst(groups)
        if reference:
            with rollouts.timed("reference"):
                examples = with_column(examples, "reference", reference.logprobs(examples, loss.temperature))
        return Round(examples, metrics)

    run.idle_reason = "the rewards tied"
    for prompts in run.steps(rollouts.evaluate):
        run.log(NO_TIME)
        current = run.round(collect, prompts)
        rollouts.check_ties(current)
        with rollouts.timed("update"):
            run.update(current.examples, loss)


def workload(config: OnlineConfig, work: Workload, sample: list[Example]) -> Workload:
    """A round in which every reply runs to its limit. GRPO may divide a prompt's replies among microbatches."""
    prompts, sampling, is_grpo = work.examples, config.sampling, config.preference.loss == "grpo"
    reply = min(sampling.max_new_tokens, config.data.max_length - (round(prompts.size) if sample else 1))
    prompt, longest = (prompts.size, prompts.longest) if sample else (config.data.max_length - reply,) * 2
    replies = sampling.samples if is_grpo else 2
    size, count = prompt + replies * reply, prompts.count
    examples = BatchStats(count, size, longest + 2 * reply, prompt + reply, replies * reply / size, prompts.spread)
    examples = replace(examples, image_values=prompts.image_values / (replies if is_grpo else 1))
    if is_grpo:
        examples = replace(examples, count=count * replies, size=size / replies, longest=longest + reply)
    rollouts = RolloutStats(count, sampling.samples, prompt, reply, sampling.batch_size, sampling.cache_gib)
    note = "Every reply runs to its limit. The time and memory of rewards are left out."
    work = replace(work, examples=examples, rollouts=rollouts, note=note)
    return with_reference(config, work) if config.preference.beta else work
