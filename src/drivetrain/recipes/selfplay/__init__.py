"""Translation self-play, with its tree search and metrics."""

from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.training.recipe import Lazy, Recipe

RECIPE = Recipe(
    config=SelfplayConfig,
    summary="teach a model to translate from monolingual text",
    read=Lazy("drivetrain.recipes.selfplay.train:read"),
    train=Lazy("drivetrain.recipes.selfplay.train:train"),
    workload=Lazy("drivetrain.recipes.selfplay.train:workload"),
    example="--model.source Qwen/Qwen3-0.6B --data.train monolingual/ --data.valid parallel/",
    main_settings="model.source data.train data.valid translation.languages cold.data selfplay.rounds "
    "selfplay.sentences selfplay.replay optim.lr run.dir",
)
