"""Pretraining on text or Megatron's corpora."""

from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=PretrainConfig,
    summary="train a model on text or Megatron's corpora, from scratch or onward",
    read=Lazy("drivetrain.recipes.pretrain.train:read"),
    train=Lazy("drivetrain.recipes.pretrain.train:train"),
    workload=Lazy("drivetrain.recipes.pretrain.train:workload"),
    fingerprints=Lazy("drivetrain.recipes.distill.teacher:fingerprints"),
    example="--model.source preset:30m --model.tokenizer HuggingFaceTB/SmolLM2-135M --data.train books/",
    main_settings="model.source model.tokenizer data.train data.split data.max_length train.steps "
    "train.batch_size optim.lr parallel.workers run.dir",
)
