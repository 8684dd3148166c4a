"""Reward models, KTO, the reference-free losses, GRPO's variants and distillation, under layouts.

`verify` compares every gradient with those of one process, which also takes other microbatches.
"""

import pytest

import drivetrain
from tests.support import tiny

LAYOUTS = [{"tp": 2, "cp": 2}, {"pp": 2, "ep": 2}, {"workers": 3}, {"workers": 4, "pp": 2, "shards": 1}]
CASES = {
    "reward": ("reward", {"preference": {"center_rewards": 0.1, "margin": 0.5}}),
    "reward-lora": ("reward", {"lora.rank": 2}),
    "kto": ("kto", {"reference.source": "other"}),
    "orpo": ("dpo", {"preference.loss": "orpo"}),
    "simpo": ("dpo", {"preference.loss": "simpo"}),
    "gspo-teacher-judge": ("online", {"preference.loss": "gspo", "distill.teacher": "other", "reward.model": "judge"}),
    "distill": ("online", {"preference.loss": "distill", "distill.teacher": "other"}),
    "rloo": ("online", {"preference.loss": "rloo", "online.updates": 2, "reference.source": "other"}),
}
QUICK = [("reward", 0), ("reward-lora", 1), ("gspo-teacher-judge", 0), ("kto", 2)]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=() if (name, number) in QUICK else pytest.mark.slow, id=f"{name}-{number}")
        for name in CASES
        for number, layout in enumerate(LAYOUTS)
    ],
)
def test_a_layout_gives_the_gradients_of_one_process(pair_config, model_of, tmp_path, name, layout):
    recipe, changes = CASES[name]
    models = {"other": model_of("qwen3", 1)}
    if "reward.model" in changes:
        models["judge"] = drivetrain.reward(pair_config, {"run.dir": tmp_path / "judge"}).model
    settings = {key: models.get(str(value), value) for key, value in changes.items()}
    settings |= {"model.source": tiny.make_model(tmp_path / "model", "qwen3-moe"), "train.batch_size": 9}
    if recipe == "online":
        settings |= {"reward.function": "tests.support.scorers:low_ids", "sampling.max_new_tokens": 6}
    assert drivetrain.verify(recipe, pair_config, settings, {"parallel": layout, "optim.lr": 1e-3}).error < 1e-5
