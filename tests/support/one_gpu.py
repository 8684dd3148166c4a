"""Large models that must fit one GPU, and a step of the real engine with the settings that `plan` chooses for each."""

from dataclasses import dataclass, replace

import numpy as np

import drivetrain
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.data.example import Example, TokenSequence
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.recipes.pretrain.config import PretrainConfig

QLORA = {"lora.rank": 16, "model.quantize": "nf4"}


@dataclass(frozen=True)
class Case:
    preset: str
    settings: dict
    length: int
    memory: float  # GiB
    batch_size: int = 2

    @property
    def given(self):
        data = {"data.train": "mock", "data.max_length": self.length, "train.batch_size": self.batch_size}
        return {"model.source": f"preset:{self.preset}"} | data | self.settings

    def layout(self):
        (layout,) = drivetrain.plan("pretrain", self.given, devices=1, memory=self.memory, hardware="h100").layouts
        return layout

    def take_step(self, layout, mesh, kernels=None):
        config = load_config(PretrainConfig, self.given, layout.settings)
        train, lora = config.train, config.lora if config.lora.rank else None
        rows = np.random.default_rng(0).integers(0, 999, (self.batch_size, self.length + 1))
        examples = [Example((TokenSequence.completing([], row.tolist()),)) for row in rows]
        compute = ComputeSettings(mesh.device, "bf16", train.micro_tokens, train.recompute, kernels=kernels)
        further = ("recompute_layers", "offload_activations", "mlp_tile")
        compute = replace(compute, **{key: getattr(train, key) for key in further if getattr(train, key)})
        engine = Engine(ModelSource(config.model), compute, LrSchedule(config.optim, 10), mesh=mesh, lora=lora)
        planned = engine.compute
        engine.step(engine.forward_backward(examples, CrossEntropyLoss()))
        assert engine.compute == planned, "it ran out of memory, and tried again"


CASES = {
    "8b-qlora": Case("8b", QLORA, 2048, 10),
    "8b-int8": Case("8b", QLORA | {"model.quantize": "int8"}, 8192, 24),
    "8b-full": Case("8b", {"optim.state": "int8", "optim.master_weights": False}, 2048, 80),
    "8b-350000": Case("8b", QLORA, 350_000, 80, batch_size=1),
    "70b-qlora": Case("70b", QLORA, 2048, 48),
}
