"""The engine on several gloo ranks, and on fake tensors."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import tiny
from drivetrain.config.sections import Preference
from drivetrain.data.example import with_column
from drivetrain.losses import Likelihood, Pairwise
from drivetrain.parallel.mesh import Mesh


def one_step(folders, count, mesh=None):
    policy, reference = (tiny.make_engine(folder, micro_tokens=100, mesh=mesh) for folder in folders)
    pairs = tiny.random_examples(count, replies=2)
    pairs = with_column(pairs, "reference", reference.logprobs(pairs))
    metrics = policy.forward_backward(pairs, Pairwise(Preference(nll_weight=0.5)))
    return {name: value.item() for name, value in metrics.items()}, tiny.gradients(policy)


def rank_main(rank, size, scratch, folders, count):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(scratch / "store"), size), rank=rank, world_size=size)
    torch.save(one_step(folders, count, Mesh.of_process_group(torch.device("cpu"))), scratch / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize(("variant", "size", "count"), [("llama", 2, 5), ("qwen2-moe", 3, 7), ("mixtral", 3, 1)])
def test_ranks_give_one_process_s_loss_and_gradients(model_of, tmp_path, variant, size, count):
    folders = model_of(variant), model_of(variant, 1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["drivetrain.engine.engine", "transformers.models.auto.modeling_auto"])
    ranks = [context.Process(target=rank_main, args=(rank, size, tmp_path, folders, count)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * size

    metrics, gradients = one_step(folders, count)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(size)]
    for found_metrics, found_gradients in results:
        assert found_metrics == pytest.approx(metrics, abs=1e-5)
        tiny.assert_gradients_match(found_gradients, gradients)
        tiny.assert_identical(found_gradients, results[0][1])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_dense_step_reads_no_tensor_s_value(model, precision):
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = tiny.make_engine(model, micro_tokens=90, precision=precision, model={"init": "random"})
        metrics = engine.forward_backward(tiny.random_examples(5), Likelihood()) | engine.step()
    assert metrics["loss"].shape == metrics["grad_norm"].shape == ()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["qwen3", "qwen2-moe"])
def test_a_step_never_waits_for_the_gpu(model_of, variant):
    engine, pairs = tiny.make_engine(model_of(variant), "cuda", 130, "bf16"), tiny.random_examples(5, replies=2)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            scored = with_column(pairs, "reference", engine.logprobs(pairs))
            metrics = engine.forward_backward(scored, Pairwise(Preference())) | engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert metrics["grad_norm"].item() > 0
