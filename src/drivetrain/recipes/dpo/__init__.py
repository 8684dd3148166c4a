"""Direct preference optimisation on fixed pairs."""

from drivetrain.recipes.dpo.config import DpoConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=DpoConfig,
    summary="train a model on pairs of a chosen and a rejected reply",
    read=Lazy("drivetrain.recipes.dpo.train:read"),
    train=Lazy("drivetrain.recipes.dpo.train:train"),
    workload=Lazy("drivetrain.recipes.dpo.train:workload"),
    fingerprints=Lazy("drivetrain.rollouts.fingerprints:fingerprints"),
    example="--model.source runs/sft --data.train pairs.jsonl",
    main_settings="model.source data.train data.valid preference.loss preference.beta train.batch_size "
    "optim.lr lora.rank parallel.workers run.dir",
)
