"""Supervised fine-tuning."""

from drivetrain.recipes.sft.config import SftConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=SftConfig,
    summary="fine-tune a model on conversations or text",
    read=Lazy("drivetrain.recipes.sft.train:read"),
    train=Lazy("drivetrain.recipes.sft.train:train"),
    fingerprints=Lazy("drivetrain.recipes.sft.train:fingerprints"),
    example="--model.source Qwen/Qwen3-0.6B --data.train chats.jsonl --lora.rank 16",
    main_settings="model.source data.train data.valid data.max_length train.epochs train.batch_size "
    "optim.lr lora.rank parallel.workers run.dir",
)
