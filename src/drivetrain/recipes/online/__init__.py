"""Online DPO and GRPO, on the policy's own replies."""

from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=OnlineConfig,
    summary="train a model on its own replies, as rewards rank them (online DPO or GRPO)",
    read=Lazy("drivetrain.recipes.online.train:read"),
    train=Lazy("drivetrain.recipes.online.train:train"),
    workload=Lazy("drivetrain.recipes.online.train:workload"),
    fingerprints=Lazy("drivetrain.recipes.online.rewards.fingerprint:fingerprints"),
    example="--model.source runs/sft --data.train prompts.jsonl --reward.function rewards.py:correct",
    main_settings="model.source data.train reward.function preference.loss sampling.samples "
    "sampling.max_new_tokens train.batch_size optim.lr parallel.workers run.dir",
)
