"""Online training: the policy samples replies, rewards or a teacher score them, and the policy learns from that."""

from collections.abc import Sequence
from dataclasses import replace

from drivetrain.checkpoints.compatible import compatible_source
from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import log
from drivetrain.data.example import Example, with_column
from drivetrain.engine.losses import Loss
from drivetrain.engine.reverse_kl import TeacherHead
from drivetrain.engine.scoring import with_own_columns
from drivetrain.planning.workload import BatchStats, RolloutStats, Workload, with_reference_pass
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.online.examples import (
    advantages,
    as_example,
    best_and_worst,
    by_token,
    token_weights,
    trained_parts,
)
from drivetrain.recipes.online.losses import OnlinePairwiseLoss, PolicyLoss, describe_loss
from drivetrain.recipes.online.rollouts import RolloutManager
from drivetrain.rollouts import fingerprints as task
from drivetrain.rollouts.groups import Rollout, RolloutGroup
from drivetrain.rollouts.rewards.shipped import row_answer
from drivetrain.rollouts.task import Task
from drivetrain.rollouts.tracking import TaskDataset
from drivetrain.training.batch_source import BatchSource
from drivetrain.training.rounds import Round
from drivetrain.training.run import Run


def read(config: OnlineConfig, source: ModelSource) -> TaskDataset:
    task = Task(config.reward, config.online, config.data, source)
    data = TaskDataset.read(config, task.converter)
    data.typical = data.data.one_of_each("columns", lambda prompt: (*prompt.row, bool(row_answer(prompt.row))))
    data.task = task
    return data


def train(config: OnlineConfig, run: Run) -> None:
    settings, temperature, rollouts = config.preference, config.sampling.temperature, RolloutManager(config, run)
    log.info(describe_loss(config))
    reference = run.reference(sampled=True) if settings.beta else None
    teacher = (
        run.frozen(compatible_source(run.source, name, every_id=True)) if (name := config.distill.teacher) else None
    )
    loss: Loss = OnlinePairwiseLoss(settings)
    if not settings.is_pairwise:
        loss = PolicyLoss(config, TeacherHead(teacher.source) if teacher else None)

    def with_ref_logprobs(examples: list[Example]) -> list[Example]:
        if not reference:
            return examples
        with rollouts.timed("reference"):
            return with_column(examples, "reference", reference.logprobs(examples, loss.temperature))

    def with_teacher_states(examples: list[Example]) -> Sequence[Example]:
        """A teacher's states are large, so they stay on the ranks that use them, and out of checkpoints."""
        if not (teacher and examples):
            return examples
        with rollouts.timed("reference"):
            batch = run.policy().share.placed(examples)
            return with_own_columns(batch, teacher_states=teacher.own_final_states(batch))

    def with_advantages(groups: list[RolloutGroup]) -> list[Example]:
        parts = trained_parts(groups, config, run.compute.micro_tokens, run.source.spec.shares_up_to != 0)
        examples, penalties = with_ref_logprobs(list(map(as_example, parts))), dict[Rollout, float]()
        if isinstance(loss, PolicyLoss) and loss.needs_old_logprobs:
            examples = with_column(examples, "old", run.policy().logprobs(examples, temperature))
        for part, example in zip(parts, examples, strict=True) if settings.loss == "rloo" and reference else ():
            log_ratios = (example.columns["old"] - example.columns["reference"]).split(example.reply_sizes)
            penalties |= {each: settings.beta * own.sum().item() for each, own in zip(part, log_ratios, strict=True)}
        examples = with_column(examples, "advantage", by_token(parts, advantages(groups, settings, penalties)))
        return with_column(examples, "weight", by_token(parts, token_weights(groups, parts, config)))

    def collect(prompts: list[Example]) -> Round:
        groups, metrics = rollouts.generate_and_score(prompts)
        return Round(
            with_ref_logprobs(best_and_worst(groups)) if settings.is_pairwise else with_advantages(groups), metrics
        )

    def evaluate(prompts: list[Example]) -> dict[str, float | None]:
        groups, metrics = rollouts.client.evaluate(prompts)
        if settings.loss == "distill":
            return metrics | {"loss": run.policy().evaluate(with_teacher_states(with_advantages(groups)), loss)["loss"]}
        return metrics

    run.idle_reason = rollouts.idle_reason
    rollouts.client.connect()
    last: Round | None = None
    for prompts in run.steps(evaluate):
        rollouts.begin_step()
        current = run.round(collect, prompts)
        rollouts.check_ties(current)
        if current is not last:
            last, examples = current, with_teacher_states(current.examples)
        with rollouts.timed("update"):
            run.update(examples, loss)


def fingerprints(config: OnlineConfig, source: ModelSource, data: BatchSource) -> dict[str, str]:
    """Those of the rewards, the tools and the teacher."""
    found = task.fingerprints(config, source, data)
    if config.distill.teacher:
        found["teacher"] = compatible_source(source, config.distill.teacher, every_id=True).fingerprint
    return found


def workload(config: OnlineConfig, work: Workload, sample: list[Example]) -> Workload:
    """A round in which every reply runs to its limit. A prompt's replies may be divided among microbatches."""
    prompts, sampling, takes_all = work.examples, config.sampling, not config.preference.is_pairwise
    reply = min(sampling.max_new_tokens, config.data.max_length - (round(prompts.size) if sample else 1))
    prompt, longest = (prompts.size, prompts.longest) if sample else (config.data.max_length - reply,) * 2
    replies = sampling.samples if takes_all else 2
    size, count = prompt + replies * reply, prompts.count
    examples = BatchStats(count, size, longest + 2 * reply, prompt + reply, replies * reply / size, prompts.spread)
    examples = replace(examples, image_values=prompts.image_values / (replies if takes_all else 1))
    if takes_all:
        examples = replace(examples, count=count * replies, size=size / replies, longest=longest + reply)
    rollouts = RolloutStats(count, sampling.samples, prompt, reply, sampling.batch_size, sampling.cache_gib)
    note = "Every reply runs to its limit. The time and memory of rewards are left out."
    work = replace(work, examples=examples, rollouts=None if config.sampling.workers else rollouts, note=note)
    return with_reference_pass(config, work) if config.preference.beta else work
