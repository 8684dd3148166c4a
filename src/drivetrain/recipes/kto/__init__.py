"""Kahneman-Tversky optimisation, on replies that are each marked as good or bad."""

from drivetrain.recipes.kto.config import KtoConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=KtoConfig,
    summary="train a model on replies that are each marked as good or bad",
    read=Lazy("drivetrain.recipes.kto.train:read"),
    train=Lazy("drivetrain.recipes.kto.train:train"),
    workload=Lazy("drivetrain.recipes.kto.train:workload"),
    fingerprints=Lazy("drivetrain.rollouts.fingerprints:fingerprints"),
    example="--model.source runs/sft --data.train feedback.jsonl",
    main_settings="model.source data.train data.valid preference.beta preference.desirable_weight "
    "preference.undesirable_weight train.batch_size optim.lr lora.rank parallel.workers run.dir",
)
