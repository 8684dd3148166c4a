import functools
import gc
import importlib.util
import os
import signal
import socket
from pathlib import Path
from unittest import mock

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import hypothesis
import psutil
import pytest
import torch

from drivetrain.cli.main import main
from drivetrain.engine import kernel_selection
from drivetrain.engine.engine import Engine
from drivetrain.kernels.cases import KernelSizes
from drivetrain.kernels.dispatch import using
from drivetrain.launch import rank
from tests.support import agents, tiny, vision, zoo

# For their fixtures.
pytest_plugins = ["tests.support.faults", "tests.support.hosts", "tests.support.hub", "tests.support.layouts"]

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
hypothesis.settings.load_profile("seeded")
# Each forked rank would otherwise spend seconds on these.
rank.PRELOADED += ["pytest", "hypothesis", "tests.support.zoo", "transformers.models.llama.modeling_llama", "peft"]
rank.PRELOADED += ["pyarrow.parquet", "torch._dynamo", "drivetrain.recipes.sft.train"]
if not torch.cuda.is_available():  # bitsandbytes would wake CUDA, which no fork could then use
    rank.PRELOADED += ["tests.support.quantizers"]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored

# Triton decides as it is imported whether its own functions are interpreted, and other packages import it too.
if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        importlib.import_module("triton.language")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow or processes")


def pytest_collection_modifyitems(config, items):
    if config.getoption("slow"):
        return
    for marker in ["slow"] if "processes" in config.getoption("markexpr") else ["slow", "processes"]:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise go through all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if item.get_closest_marker("cluster"):
        addresses = {a.address for each in psutil.net_if_addrs().values() for a in each if a.family == socket.AF_INET}
        if addresses != {"127.0.0.1"}:
            pytest.skip("torchrun and Ray are tested only in a network namespace with nothing but loopback")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests never write to the user's `data.cache`."""
    with mock.patch.dict(os.environ, DRIVETRAIN_CACHE=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["fused", "torch"])
def kernels(request, monkeypatch):
    """Runs a test with its device's fast kernels, and with their references."""
    if request.param == "torch":
        monkeypatch.setattr(kernel_selection, "available_kernels", lambda *arguments: [])
    device = torch.device(request.getfixturevalue("device") if "device" in request.fixturenames else "cpu")
    with using(kernel_selection.available_kernels(KernelSizes(8, 1, 1, 8, 8, False, 1), device, torch.float32)):
        yield


@pytest.fixture
def triton_device(device, monkeypatch):
    """A device on which the Triton kernels run. Where there is no GPU, that is a CPU with Triton's interpreter."""
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels of this process are built for its GPU")
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return device


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a variant's tiny model. Tests must not change it."""
    return functools.cache(lambda variant, seed=0: tiny.make_model(tmp_path_factory.mktemp(variant), variant, seed))


@pytest.fixture(scope="session")
def zoo_model(tmp_path_factory):
    """The folder of a tiny model of one of transformers' types. Tests must not change it."""
    return functools.cache(lambda kind: zoo.make_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a tiny vision-language model, with its processor. Tests must not change it."""
    return functools.cache(lambda family: vision.make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def model(model_of):
    return model_of("llama")


@pytest.fixture
def config(model, tmp_path):
    """A small SFT run: 11 rows make three steps an epoch, the last one short."""
    return {
        "model.source": model,
        "data.train": tiny.write_jsonl(tmp_path / "train.jsonl", tiny.chat_rows(11)),
        "train.batch_size": 4,
        "train.precision": "fp32",
        "train.device": "cpu",
        "optim.lr": 1e-2,
        "run.dir": tmp_path / "run",
    }


@pytest.fixture
def pair_config(config, tmp_path):
    return config | {"data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pair_rows(11))}


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return tiny.stopping_often(tiny.make_model(tmp_path_factory.mktemp("talker")))


@pytest.fixture
def online_config(config, talker):
    rollouts = {"sampling.samples": 3, "sampling.max_new_tokens": 12, "online.saved_prompts": 99}
    return (
        config
        | rollouts
        | {"model.source": talker, "reward.function": "tests.support.scorers:low_ids", "optim.lr": 1e-3}
    )


@pytest.fixture
def gradients(monkeypatch):
    """Those of each step."""
    found, update = [], Engine._update

    def recording(self, gradients, *rest):
        found.append({name: grad.clone() for name, grad in self.model.gather_to_rank0(gradients)})
        return update(self, gradients, *rest)

    monkeypatch.setattr(Engine, "_update", recording)
    return found


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return agents.make_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def agent_config(online_config, agent, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "asked.jsonl", agents.prompts(8))
    own = {"online.tools": "tests.support.agents:look", "preference.loss": "dapo", "sampling.max_new_tokens": 70}
    return online_config | own | {"model.source": agent, "data.train": rows}


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. A mapping stands for its flags. Gives the exit code, output and messages."""

    def run(*parts):
        capsys.readouterr()
        code = main(tiny.words(*parts))
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def gsm8k():
    if not (root := os.environ.get("DRIVETRAIN_TEST_DATA")):
        pytest.skip("DRIVETRAIN_TEST_DATA does not name a folder with data/gsm8k")
    return Path(root, "data", "gsm8k")
