"""Tries every causal model type that transformers ships, at a tiny size, and prints the manual's table.

`make models` runs it. Each type has a process of its own, with limits on time and memory.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import signal
import tempfile
import traceback
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from drivetrain.config.sections import SamplingConfig
from drivetrain.console import quiet
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.errors import InputError, first_line
from drivetrain.generation.request import Request
from drivetrain.model.families import FAMILIES
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.mesh import Mesh
from tests.support import tiny, zoo

_SECONDS, _BYTES = 240, 12 * 2**30


def step(folder, mesh=None, **options):
    """One microbatched pass: its loss, its gradients, and the engine."""
    engine = tiny.make_engine(folder, micro_tokens=120, mesh=mesh, **options)
    loss = engine.forward_backward(tiny.random_examples(5), CrossEntropyLoss())["loss"].item()
    return loss, tiny.gradients(engine), engine


def sharded_step(folder, mesh):
    return step(folder, mesh, recompute=True)[:2]


def assert_parity(folder, loss, gradients):
    expected_loss, expected = zoo.plain_sft(folder, tiny.random_examples(5), gradients)
    assert abs(loss - expected_loss) < 1e-5, f"the loss differs by {abs(loss - expected_loss):.1e}"
    tiny.assert_gradients_match(gradients, expected)


def assert_greedy(engine, folder):
    prompts = [example.sequences[0].tokens[: 4 + 3 * at].tolist() for at, example in enumerate(tiny.random_examples(3))]
    groups = engine.generate(
        [Request(prompt, 0) for prompt in prompts], SamplingConfig(temperature=0, max_new_tokens=5)
    )
    model = zoo.oracle(folder)
    for prompt, (reply,) in zip(prompts, groups, strict=True):
        assert reply.tokens == zoo.greedy(model, prompt, len(reply.tokens)), "its greedy tokens differ"


def assert_exported(engine, folder):
    """After an update, the export gives the engine's own logprobs."""
    examples = tiny.random_examples(2, seed=1)
    engine.forward_backward(examples, CrossEntropyLoss())
    engine.step()
    engine.export(folder)
    expected = zoo.plain_logprobs(zoo.oracle(folder), examples[0].sequences[0])
    torch.testing.assert_close(engine.logprobs(examples)[0], expected, atol=1e-4, rtol=1e-4)


def _forked(job, store, workers):
    """The first rank's result. It forks the others, where a launch would spend ten seconds on imports for each type."""

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", store.as_uri(), world_size=workers, rank=rank)
        signal.alarm(_SECONDS)
        return job(Mesh.of_process_group(torch.device("cpu"), ParallelDims(workers, shards=workers)))

    for rank in range(1, workers):
        multiprocessing.get_context("fork").Process(target=run, args=(rank,)).start()
    return run(0)


def try_type(kind, workers):
    """How a type trains and decodes, or where it fails."""
    stage = "no tiny model"
    with tempfile.TemporaryDirectory() as scratch, quiet():
        try:
            folder = zoo.make_model(Path(scratch, "base"), kind)
            zoo.plain_logprobs(zoo.oracle(folder), tiny.random_examples(1)[0].sequences[0]).sum().backward()
            stage = "training"
            loss, gradients, engine = step(folder)
            assert_parity(folder, loss, gradients)
            stage = "generation"
            assert_greedy(engine, folder)
            decoding = engine._static_decoding.describe() if engine._static_decoding else "our KV cache"
            stage = "export"
            assert_exported(engine, Path(scratch, "full", "model"))
            stage = "LoRA"
            assert_exported(tiny.make_engine(folder, lora={"rank": 2}), Path(scratch, "lora", "model"))
            if workers > 1:
                stage = "two workers"
                assert_parity(folder, *_forked(partial(sharded_step, folder), Path(scratch, "store"), workers))
        except Exception as error:
            stage = "refused" if isinstance(error, InputError) and stage == "training" else stage
            return {
                "failed": stage,
                "why": f"{type(error).__name__}: {first_line(error)}",
                "trace": traceback.format_exc(),
            }
    running = engine.source.spec.transformers
    batches = (
        "padded rows" if not engine.source.spec.packs else "packed" + ", shared prefixes" * running.shares_prefixes
    )
    return {"training": batches, "head": "chunked" if running.logits else "whole", "decoding": decoding}


def _work(kind, workers, results):
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    signal.alarm(_SECONDS)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results.send(try_type(kind, workers))


def isolated(kind, workers):
    receiver, sender = multiprocessing.Pipe(False)
    process = multiprocessing.get_context("fork").Process(target=_work, args=(kind, workers, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return {"failed": "no tiny model", "why": "it ran out of time or memory"}
    finally:
        process.join()


def table(results):
    """The types in Markdown, a row for each outcome."""
    rows = defaultdict(list)
    for kind, result in sorted(results.items()):
        failed = result.get("failed")
        rows[(1, failed, "", "") if failed else (0, result["training"], result["head"], result["decoding"])].append(
            kind
        )
    lines = ["| Training | Head | Decoding | Types |", "| --- | --- | --- | --- |"]
    return "\n".join(lines + [f"| {' | '.join(key[1:])} | {', '.join(kinds)} |" for key, kinds in sorted(rows.items())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    ours = {*FAMILIES, "qwen3_5", "qwen3_5_moe", "gpt-sw3"}  # the last is saved as gpt2
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - ours))
    parser.add_argument("--workers", type=int, default=2, help="1 leaves out the sharded step")
    parser.add_argument("--output", type=Path, help="a JSON file for every result, with its traceback")
    arguments, results = parser.parse_args(), {}
    for name in ("torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils"):  # once, for all the forks
        importlib.import_module(name)
    for kind in arguments.types:
        results[kind] = result = isolated(kind, arguments.workers)
        print(kind, *(f"{value:.250}" for key, value in result.items() if key != "trace"), sep=" | ", flush=True)
        if arguments.output:
            arguments.output.write_text(json.dumps(results, indent=1))
    print(table(results))


if __name__ == "__main__":
    main()
