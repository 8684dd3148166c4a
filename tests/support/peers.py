"""TRL's trainers as oracles: their losses and gradients on the rows or the rollouts of one of our runs."""

from itertools import cycle

import pytest
from transformers import TrainerCallback

from tests.support import tiny

OPTIM = {"optim": {"schedule": "constant", "clip": 0, "eps": 1.0, "lr": 0.1}, "data.shuffle": False}
"""With so large an epsilon, AdamW does not blow rounding errors up from one step to the next."""


def arguments(kind, folder, batch, steps, **more):
    """TRL's settings that equal `OPTIM`."""
    return kind(
        str(folder / "trl"), per_device_train_batch_size=batch, max_steps=steps, learning_rate=0.1, adam_epsilon=1.0,
        lr_scheduler_type="constant", max_grad_norm=0, bf16=False, use_cpu=True, gradient_checkpointing=False,
        save_strategy="no", report_to="none", disable_tqdm=True, **more,
    )  # fmt: skip


def train(trainer):
    """Each step's loss and gradients."""
    losses, gradients, step = [], [], trainer.training_step

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, model, **rest):
            gradients.append({name: grad.clone() for name, grad in tiny.oracle_gradients(model).items()})

    def recording(*arguments):
        losses.append(step(*arguments))
        return losses[-1]

    trainer.training_step = recording
    trainer.add_callback(Recorder())
    trainer.train()
    return [loss.item() for loss in losses], gradients


def assert_same_steps(result, gradients, trainer):
    losses, expected = train(trainer)
    assert [line["loss"] for line in result.metrics] == pytest.approx(losses, rel=1e-5, abs=1e-6)
    for found, wanted in zip(gradients, expected, strict=True):
        tiny.assert_gradients_match(found, wanted, 1e-5)


def replay(trainer, folder, returns=lambda ids: ids):
    """Has a trainer take the replies of our run's first round in the place of its own."""
    replies = {}
    for line in (line for line in tiny.metrics(folder, "samples.jsonl") if line["step"] == 1):
        prompt = trainer.processing_class.apply_chat_template(line["prompt"], add_generation_prompt=True)["input_ids"]
        replies[tuple(prompt)] = cycle([each["tokens"] for each in line["completions"]])
    trainer._generate_single_turn = lambda prompts, *a, **k: returns([next(replies[tuple(p)]) for p in prompts])
    return trainer
