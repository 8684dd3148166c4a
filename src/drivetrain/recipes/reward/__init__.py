"""A reward model, trained on pairs."""

from drivetrain.recipes.reward.config import RewardModelConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=RewardModelConfig,
    summary="train a reward model on pairs of a chosen and a rejected reply",
    read=Lazy("drivetrain.recipes.reward.train:read"),
    train=Lazy("drivetrain.recipes.reward.train:train"),
    workload=Lazy("drivetrain.planning.workload:on_pairs"),
    example="--model.source runs/sft --data.train pairs.jsonl --data.split 95,5",
    main_settings="model.source data.train data.valid preference.margin preference.center_rewards train.batch_size "
    "optim.lr lora.rank parallel.workers run.dir",
)
