"""Online DPO, GRPO and its variants, and distillation, on the policy's own replies."""

from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=OnlineConfig,
    summary="train a model on its own replies, as rewards rank them or a teacher scores them, with or without tools",
    read=Lazy("drivetrain.recipes.online.train:read"),
    train=Lazy("drivetrain.recipes.online.train:train"),
    workload=Lazy("drivetrain.recipes.online.train:workload"),
    fingerprints=Lazy("drivetrain.recipes.online.train:fingerprints"),
    example="--model.source runs/sft --data.train prompts.jsonl --reward.function rewards.py:correct",
    main_settings="model.source data.train reward.function preference.loss sampling.samples "
    "sampling.max_new_tokens train.batch_size optim.lr parallel.workers run.dir",
)
