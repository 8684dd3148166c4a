"""Large models on one GPU: the settings that `plan` chooses, taken by the real engine on fake tensors."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import drivetrain
from drivetrain.checkpoints import initial_weights
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.data.example import Example, TokenSequence
from drivetrain.engine import model_setup, narrow_state, offload
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings, logit_bytes
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.kernels import attention, softmax
from drivetrain.parallel.dims import ParallelDims
from drivetrain.recipes.pretrain.config import PretrainConfig
from tests.support.fakes import fake_rank

QLORA = {"lora.rank": 16, "model.quantize": "nf4"}
NARROW = {"optim.state": "int8", "optim.master_weights": False}


def counted(config, memory, monkeypatch):
    """The peak GiB of loading and a step, on a GPU with that memory. Weights are read into the host's."""
    source, train = ModelSource(config.model), config.train
    rows = np.random.default_rng(0).integers(0, 999, (train.batch_size, config.data.max_length + 1))
    examples = [Example((TokenSequence.completing([], row.tolist()),)) for row in rows]
    with fake_rank(ParallelDims()) as (mesh, ledger):
        monkeypatch.setattr(offload, "host_like", lambda x: ledger.host_tensor(x.shape, x.dtype))
        monkeypatch.setattr(
            initial_weights, "initial_value", lambda _, size, *__: ledger.host_tensor(size, torch.float)
        )
        monkeypatch.setattr(model_setup, "logit_bytes", lambda *_: logit_bytes("cuda", memory * 2**30))
        for sizes in (narrow_state._CHUNK, softmax._BLOCK_LOGITS):
            monkeypatch.setitem(sizes, "cpu", sizes["cuda"])
        monkeypatch.setattr(attention, "widens_backward", lambda *_: False)
        compute = ComputeSettings(mesh.device, "bf16", train.micro_tokens, train.recompute, kernels=())
        further = ("recompute_layers", "offload_activations", "mlp_tile")
        compute = replace(compute, **{key: getattr(train, key) for key in further if getattr(train, key)})
        lora = config.lora if config.lora.rank else None
        engine = Engine(source, compute, LrSchedule(config.optim, 10), mesh=mesh, lora=lora)
        engine.step(engine.forward_backward(examples, CrossEntropyLoss()))
    return ledger.peak / 2**30


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("preset", "settings", "length", "memory"),
    [
        pytest.param("8b", QLORA | {"model.shape.num_hidden_layers": 3}, 4096, 7, id="short"),
        slow("8b", QLORA, 2048, 10, id="8b-qlora"),
        slow("70b", QLORA, 2048, 48, id="70b-qlora"),
        slow("8b", NARROW, 2048, 80, id="8b-full"),
        slow("8b", QLORA, 350_000, 80, id="8b-350000"),
        slow("8b", QLORA | {"model.quantize": "int8"}, 8192, 24, id="8b-int8"),
    ],
)
def test_it_fits_and_the_estimate_is_within_15_percent(monkeypatch, preset, settings, length, memory):
    """A fake device has no CUDA context and no allocator, so the estimate's allowance for those is added."""
    given = {"model.source": f"preset:{preset}", "data": {"train": "mock", "max_length": length}, "train.batch_size": 2}
    (layout,) = drivetrain.plan("pretrain", given, settings, devices=1, memory=memory, hardware="h100").layouts
    peak = counted(load_config(PretrainConfig, given, settings, layout.settings), memory, monkeypatch)
    estimated, runtime = layout.peak - layout.memory["runtime"], layout.memory["runtime"]
    print(f"estimated {estimated:.1f} GiB, counted {peak:.1f}, runtime {runtime:.1f}; {layout.flags}")
    assert peak + runtime <= memory
    assert estimated == pytest.approx(peak, rel=0.15)
