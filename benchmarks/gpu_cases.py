"""The runs by which `gpu_check.py` finds out whether training is right on a device, each in a process of its own.

Most train a tiny model twice: with default settings, and in fp32 with every fast kernel off.
"""

import json
import logging
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import drivetrain
import workloads
from bounded import SKIPPED
from job import reward

REFERENCE = {"train.fast_kernels": False, "train.compile": False, "train.precision": "fp32"}
TOLERANCE = 0.02  # of a loss: bf16 and FP8 stay well within it over these few steps
PAIRED = ("dpo", "kto", "reward")
LAYOUTS = {
    "dp": {"workers": 2},
    "shards": {"workers": 2, "shards": 2},
    "tp": {"workers": 2, "tp": 2},
    "cp": {"workers": 2, "cp": 2},
    "cp-whole": {"workers": 2, "cp": 2, "context_groups": "whole"},
    "cp-per-sample": {"workers": 2, "cp": 2, "context_groups": "per_sample"},
    "pp": {"workers": 2, "pp": 2},
    "ep": {"workers": 2, "ep": 2},
    "ep-overlap": {"workers": 2, "ep": 2, "overlap_experts": True},
    "offload": {"offload": True},
    "tp-pp": {"workers": 4, "tp": 2, "pp": 2},
    "tp-cp": {"workers": 4, "tp": 2, "cp": 2},  # more ranks than key-value heads
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 1}
    | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "n_routed_experts": 16, **_EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "gpt2": {},
}
"""Those of our decoder's that have kernels or a cache of their own, with their changes to the tiny shape."""
OTHER_TYPES = {"gemma3_text": {"sliding_window": 16}, "lfm2": {"layer_types": ["conv", "full_attention"]}}
"""Two that transformers runs, likewise: one packed, and one on padded rows."""


@dataclass(frozen=True)
class Place:
    inputs: Path  # has the models `tiny` and `tiny-moe`, and rows for each recipe
    scratch: Path
    device: str

    def settings(self, recipe: str, name: str) -> dict:
        rows = "pairs" if recipe in PAIRED else "text" if recipe == "pretrain" else "sft"
        own = {"data.max_length": 128, "data.cache": self.scratch / "cache"} if recipe == "pretrain" else {}
        if recipe == "online":
            own = {"sampling": {"samples": 4, "max_new_tokens": 20, "top_p": 0.95}, "reward.function": reward}
        return own | {
            "model.source": self.inputs / "tiny",
            "data.train": self.inputs / f"{rows}.jsonl",
            "train": {"batch_size": 8, "steps": 6, "micro_tokens": 1024, "device": self.device},
            "optim.lr": 1e-3,
            "run.dir": self.scratch / name,
        }

    def run(self, recipe: str, name: str, *changes: dict) -> list[dict]:
        return steps(getattr(drivetrain, recipe)(self.settings(recipe, name), *changes).folder)


def steps(folder: Path) -> list[dict]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def same_losses(found: list[dict], expected: list[dict]) -> str:
    gap = max(abs(one["loss"] / other["loss"] - 1) for one, other in zip(found, expected, strict=True))
    assert gap < TOLERANCE, f"the losses are {[each['loss'] for each in found]}, not {[e['loss'] for e in expected]}"
    return f"losses within {gap:.2%}"


def follows_the_reference(recipe: str, changes: dict, place: Place) -> str:
    if model := changes.get("model.source"):
        changes = changes | {"model.source": place.inputs / model}
    found = place.run(recipe, "fast", changes)
    assert found[-1]["loss"] < found[0]["loss"] or recipe in PAIRED, "the loss did not fall"
    return same_losses(found, place.run(recipe, "reference", changes, REFERENCE))


def fp8(place: Place) -> str:
    import torch

    if not find_spec("torchao") or (place.device == "cuda" and torch.cuda.get_device_capability() < (8, 9)):
        skip("FP8 needs torchao, and an Ada, Hopper or later GPU")
    return follows_the_reference("sft", {"train.precision": "fp8"}, place)


def needing(package: str, case: Callable[..., str], *arguments: object) -> str:
    if not find_spec(package):
        skip(f"{package} is not installed")
    return case(*arguments)


def narrow(changes: dict, place: Place) -> str:
    """Narrow optimizer state against fp32's."""
    return same_losses(place.run("sft", "narrow", changes), place.run("sft", "reference", REFERENCE))


def stored_in_nf4(place: Place) -> str:
    """A checkpoint that bitsandbytes has quantised trains as the model does that is quantised here."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    wide, stored = place.inputs / "tiny", place.scratch / "model"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32, device_map="cpu", quantization_config=nf4)
    for part in (model, AutoTokenizer.from_pretrained(wide)):
        part.save_pretrained(stored)
    found = place.run("sft", "stored", _QLORA, {"model.source": stored, "model.quantize": None})
    return same_losses(found, place.run("sft", "reference", _QLORA, REFERENCE))


def new_tokens(lora: dict, place: Place) -> str:
    """LoRA also trains the embedding's and the head's rows of added tokens."""
    result = follows_the_reference("sft", {"lora": lora, "model.add_tokens": [" and ", ". "]}, place)
    assert len(json.loads((place.scratch / "fast/config.json").read_text())["lora_tokens"]) == 2, "no rows were trained"
    return result


def distill(place: Place) -> str:
    taught = {"distill": {"teacher": place.inputs / "tiny-moe", "alpha": 0.5}}
    stored = {"distill.cache": place.scratch / "predictions"}
    drivetrain.teach("sft", place.settings("sft", "stored"), taught, stored)
    return same_losses(place.run("sft", "stored", taught, stored), place.run("sft", "reference", taught, REFERENCE))


def online(changes: dict, place: Place) -> str:
    """At the first step the policy is its own reference, so the loss is known."""
    first = place.run("online", "fast", changes)[0]
    assert abs(first["loss"] - 0.6931) < 0.01, f"the first loss is {first['loss']}, not ln 2"
    return f"first loss {first['loss']:.4f}"


def grpo(changes: dict, model: str, place: Place) -> str:
    """Decoding and training compute the same log-probabilities by different kernels."""
    lines = place.run("online", "fast", {"preference.loss": "grpo", "model.source": place.inputs / model}, changes)
    gap = max(line["sampler_gap"] for line in lines)
    assert gap < 0.02, f"the sampler's log-probabilities are {gap} from the trainer's"
    return f"sampler within {gap:.1e} of the trainer"


def roles(place: Place) -> str:
    """The samplers agree with the trainer only if every step's weights have reached them."""
    layout = {"parallel.ep": 2, "sampling": {"workers": 2, "tp": 2}, "reference.workers": 1}
    result = grpo(layout | {"optim.lr": 1e-2}, "tiny-moe", place)
    ahead = {"preference.loss": "grpo", "online.staleness": 1, "sampling.workers": 1, "reward.workers": 1}
    first, second, *_ = (line["sampler_gap"] for line in place.run("online", "ahead", ahead, {"optim.lr": 1e-2}))
    assert first < 0.02 and second > first, f"a round ahead, the sampler's gap went from {first} to {second}"
    return result


def judged(place: Place) -> str:
    """A reward model trains, and then scores a round on the engine."""
    result = follows_the_reference("reward", {"optim.lr": 1e-4}, place)
    judge = {"reward": {"function": [], "model": place.scratch / "fast"}, "run.dir": place.scratch / "grpo"}
    return f"{result}; {grpo(judge | {'preference.loss': 'gspo'}, 'tiny', place)}"


def tracked(place: Place) -> str:
    """Sampling between steps must leave training as it was."""
    held = {"data.split": "90,10", "run.eval_every": 2}
    scored = {"reward.function": reward, "sampling.max_new_tokens": 8, "run.patience": 9}
    found = place.run("sft", "tracked", held, scored)
    assert (place.scratch / "tracked/samples.jsonl").stat().st_size, "no reply was sampled"
    return same_losses(found, place.run("sft", "plain", held))


def taught_online(place: Place) -> str:
    """The samples differ between precisions, so only the fall of the divergence is checked."""
    teacher = {"preference.loss": "distill", "distill.teacher": place.inputs / "tiny-moe"}
    first, *_, last = place.run("online", "fast", teacher)
    assert 0 < last["distill"] < first["distill"], f"the divergence went from {first['distill']} to {last['distill']}"
    return f"divergence from {first['distill']:.4f} to {last['distill']:.4f}"


def tools(changes: dict, place: Place) -> str:
    """The sampler agrees with the trainer only if each turn goes on from the right keys and values."""
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support import agents

    own = {"model.source": agents.make_agent(place.scratch / "agent"), "data.train": agents.prompts(16)}
    own |= {"online.tools": [agents.look], "sampling.max_new_tokens": 70, "preference.loss": "dapo", "train.steps": 2}
    lines = place.run("online", "fast", own, changes)
    gap = max(line["sampler_gap"] for line in lines)
    assert lines[0]["tool_calls"] > 0.5 and gap < 0.05, f"{lines[0]['tool_calls']} calls an episode, and a gap of {gap}"
    settings = {"online.tools": [agents.look], "sampling.max_new_tokens": 70, "device": place.device}
    assert drivetrain.evaluate(own["model.source"], own["data.train"], reward=reward, settings=settings).metrics[
        "tool_calls"
    ]
    return f"sampler within {gap:.1e} of the trainer"


def generate(place: Place) -> str:
    """In fp32, against transformers."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, prompts = place.inputs / "tiny", [f"Adding {n} and " * (1 + n) for n in range(20)]
    settings = {"device": place.device, "raw": True}
    found = drivetrain.generate(folder, prompts, temperature=0, max_new_tokens=20, precision="fp32", settings=settings)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder).float(), AutoTokenizer.from_pretrained(folder)
    for prompt, (reply,) in zip(prompts, found, strict=True):
        ids = tokenizer.encode(prompt)
        scores = model(torch.tensor([ids + reply.tokens])).logits[0, len(ids) - 1 : -1]
        regret = (scores.amax(1) - scores[range(len(scores)), reply.tokens]).max().item()
        assert regret < 1e-3, f"a token after {prompt!r} is {regret} behind transformers' choice"
    return f"{len(prompts)} greedy replies equal transformers'"


def selfplay(place: Place) -> str:
    if not find_spec("lingua"):
        skip("lingua-language-detector is not installed")
    example = "examples/phrases/selfplay.toml"
    short = {"train.device": place.device, "selfplay": {"rounds": 1, "sentences": 12, "passes": 1}}
    first = {"cold.steps": 150, "cold.dropout": 0, "model.dropout": 0.1, "run.dir": place.scratch / "bridged"}
    folder = drivetrain.selfplay(example, short, first).folder
    cold = steps(folder / "cold-start")
    assert cold[-1]["loss"] < cold[0]["loss"] / 2, "the cold start learned nothing"
    assert all(step["loss"] for step in steps(folder)), "a step had no bridged translation to learn from"

    from_cold = {"model.source": folder / "cold", "model.init": "pretrained", "cold.steps": None, "cold.epochs": 0}
    search = {"search.scorer": "chrf", "run.dir": place.scratch / "searched"}
    pairs = steps(drivetrain.selfplay(example, short, from_cold, search).folder)[0]["pairs"]
    assert pairs, "the search gave no pair"
    return f"a round through the pivot, and a search with {pairs} pairs"


def own_recipe(place: Place) -> str:
    """The example of a user's recipe and loss, on workers, against one process with the references."""
    hinge, settings = "examples/python/hinge.py:hinge", {"optim.lr": 1e-4}
    found = drivetrain.train(hinge, place.settings("dpo", "fast"), settings, {"parallel.workers": 2})
    return same_losses(
        found.metrics, drivetrain.train(hinge, place.settings("dpo", "plain"), settings, REFERENCE).metrics
    )


def call_by_call(place: Place) -> str:
    rows, losses = list(map(json.loads, (place.inputs / "sft.jsonl").read_text().splitlines()))[:8], []
    for changes in ({}, REFERENCE):
        with drivetrain.load(place.inputs / "tiny", {"train.device": place.device, "optim.lr": 1e-3}, changes) as model:
            losses.append([model.forward_backward(rows) | model.step() for _ in range(4)])
            assert model.generate([rows[0]["prompt"]], max_new_tokens=4)[0][0].tokens, "it generated nothing"
    return same_losses(*losses)


def write_model(kind: str, settings: dict, place: Place) -> Path:
    """A tiny random model of one of transformers' types."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {key: value for key, value in workloads.SHAPES["tiny"].items() if key != "model_type"}
    tokenizer, model = AutoTokenizer.from_pretrained(place.inputs / "tiny"), place.scratch / "model"
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | settings, eos_token_id=tokenizer.eos_token_id)
    for part in (tokenizer, AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(model)
    return model


def transformers_model(kind: str, settings: dict, place: Place) -> str:
    """A model of one of transformers' types, on either backbone: its losses, and its sampler against its trainer."""
    model = write_model(kind, settings, place)
    trained = follows_the_reference("sft", {"model.source": model}, place)
    return f"{trained}; {grpo({'run.dir': place.scratch / 'grpo', 'train.steps': 2}, model, place)}"


def pretrain_family(kind: str, changes: dict, place: Place) -> str:
    model = write_model(kind, FAMILIES[kind], place)
    return follows_the_reference("pretrain", changes | {"model.source": model}, place)


def through_megatron(place: Place) -> str:
    """A model trains from its Megatron checkpoint as it does from its own files."""
    checkpoint = drivetrain.convert(place.inputs / "tiny-moe", place.scratch / "megatron", to="megatron")
    found = place.run("sft", "converted", {"model.source": checkpoint})
    return same_losses(found, place.run("sft", "own", {"model.source": place.inputs / "tiny-moe"}))


def with_images(family: str, place: Place) -> dict:
    """The settings for a tiny model of that type, on rows with and without images."""
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support import tiny, vision

    rows = tiny.write_jsonl(place.scratch / "rows.jsonl", vision.mixed_rows(place.scratch, (1, 0, 2, 1, 0, 1, 1, 1)))
    model = vision.make_model(place.scratch / "model", family)
    return {"model.source": model, "data.train": rows, "vision.train": "all"}


def images(family: str, place: Place) -> str:
    changes = with_images(family, place)
    trained, model = follows_the_reference("sft", changes, place), changes["model.source"]
    return f"{trained}; {grpo(changes | {'run.dir': place.scratch / 'grpo', 'train.steps': 2}, model, place)}"


def triton_attention(place: Place) -> str:
    if place.device == "cpu":
        skip("it runs only on a GPU")
    found = place.run("dpo", "fast", {"optim.lr": 1e-4, "train.attention": "triton"})
    return same_losses(found, place.run("dpo", "reference", {"optim.lr": 1e-4}, REFERENCE))


def kill_and_resume(place: Place) -> str:
    changes = {"train.steps": 60, "train.batch_size": 2, "run.save_every": 5}
    settings = json.dumps([place.settings("sft", "killed"), changes], default=str)
    program = "import json, sys, drivetrain; drivetrain.sft(*json.loads(sys.argv[1]))"
    metrics = place.scratch / "killed/metrics.jsonl"
    with subprocess.Popen([sys.executable, "-c", program, settings]) as process:
        while process.poll() is None and not (metrics.exists() and metrics.read_bytes().count(b"\n") > 17):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL, f"it ended with {process.returncode} before it could be killed"
    saved = sorted(path.name for path in (place.scratch / "killed/checkpoints").glob("step*"))
    assert saved, "there was no checkpoint to resume from"
    result = same_losses(place.run("sft", "killed", changes), place.run("sft", "whole", changes))
    return f"resumed from {saved[-1]}; {result}"


_KILLED_IN_STEP_9 = """
import math, os, sys
from drivetrain.activity import current
from drivetrain.cli.main import main
from drivetrain.training.monitoring import clock
from drivetrain.training.run import Run

def next_batch(run, original=Run._next_batch):
    run.saver.on_disk.finish()  # no copy is made during a save
    if run.step == 8 and not current.restarts:
        os.kill(os.getpid(), 9)
    return original(run)

Run._next_batch, clock.copy_interval = next_batch, lambda cost, age: 0 if math.isfinite(cost) else math.inf
sys.exit(main())
"""


def restart_from_memory(place: Place) -> str:
    """The command's rank copies its state after every step. The last step on disk is the fifth."""
    changes = {"train.steps": 12, "run.save_every": 5}
    settings = place.settings("sft", "restarted")
    flags = {f"train.{key}": value for key, value in settings.pop("train").items()} | settings | changes
    words = [word for key, value in flags.items() for word in (f"--{key}", str(value))]
    ended = subprocess.run([sys.executable, "-c", _KILLED_IN_STEP_9, "sft", *words], capture_output=True, text=True)
    assert ended.returncode == 0 and "resuming after step 8" in ended.stderr, ended.stderr
    return same_losses(steps(flags["run.dir"]), place.run("sft", "whole", changes))


def resume_from_mirror(place: Place) -> str:
    """A run whose folder is lost goes on from its mirror, and does not take its first steps again."""
    mirror = {"run.mirror": (place.scratch / "mirror").absolute().as_uri()}
    first = place.run("sft", "mirrored", mirror, {"run.stop_at": 3})
    shutil.rmtree(place.scratch / "mirrored")
    resumed = place.run("sft", "mirrored", mirror)
    assert resumed[:3] == first, "the first steps have other metrics or times"
    return same_losses(resumed, place.run("sft", "whole"))


def extend(place: Place) -> str:
    """At a constant rate, a finished run that gets more steps equals one that had them all along."""
    constant = {"optim": {"schedule": "constant", "warmup_steps": 0}}
    place.run("sft", "extended", constant, {"train.steps": 3})
    return same_losses(place.run("sft", "extended", constant), place.run("sft", "whole", constant))


def out_of_memory(place: Place) -> str:
    """With 60% of the memory that its microbatch takes, a run makes that smaller by itself."""
    import torch

    rows = 512 if place.device == "cuda" else 4
    large = {"data.train": "mock", "data.max_length": 512, "train.steps": 2}
    large |= {"train.batch_size": rows, "train.micro_tokens": 512 * rows}
    expected = place.run("sft", "roomy", large)
    if place.device == "cpu":
        skip("only a GPU's memory can be limited")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.6 * torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1])
    result = same_losses(place.run("sft", "tight", large), expected)
    assert "out of memory" in (place.scratch / "tight/incidents.jsonl").read_text(), "the memory never ran out"
    return result


def offloaded(changes: dict, place: Place) -> str:
    """The gradients reach the host whole, so the first step's norm is that of a run that keeps them on the device."""
    changes = changes | {"train.precision": "bf16"}
    found, expected = place.run("sft", "host", changes, {"parallel.offload": True}), place.run("sft", "device", changes)
    assert abs(found[0]["grad_norm"] / expected[0]["grad_norm"] - 1) < TOLERANCE, "the gradients' norms differ"
    return same_losses(found, expected)


def family_layout(kind: str, parallel: dict, place: Place) -> str:
    return layout(parallel, place, {"model.source": write_model(kind, (FAMILIES | OTHER_TYPES)[kind], place)})


def images_layout(family: str, parallel: dict, place: Place) -> str:
    return layout(parallel, place, with_images(family, place))


def layout(parallel: dict, place: Place, changes: dict | None = None) -> str:
    """`verify` compares every gradient in fp32. The runs then compare the default precision and kernels."""
    model = {"model.source": place.inputs / "tiny-moe", "train.steps": 3} | (changes or {})
    error = drivetrain.verify("sft", place.settings("sft", "unused"), model, {"parallel": parallel}).error
    split = place.run("sft", "split", model, {"parallel": parallel})
    return f"gradients within {error:.0e}; {same_losses(split, place.run('sft', 'alone', model))}"


def skip(why: str) -> None:
    print(why)
    sys.exit(SKIPPED)


_COMPILED, _MOE = {"train.compile": True}, {"model.source": "tiny-moe"}
_LORA = {"lora": {"rank": 8, "dropout": 0.1}, "optim.lr": 1e-2}
_QLORA = {"lora.rank": 8, "optim.lr": 1e-2, "model.quantize": "nf4"}
_LONG = {"train.offload_activations": True, "train.mlp_tile": 256}
_INT8 = {"model.quantize": "int8"}
CASES: dict[str, dict[str, Callable[[Place], str]]] = {
    "recipes": {
        "sft": partial(follows_the_reference, "sft", {}),
        "sft-compiled": partial(follows_the_reference, "sft", _COMPILED),
        "lora-compiled": partial(follows_the_reference, "sft", _COMPILED | _LORA | {"train.recompute": True}),
        "lora-tokens": partial(new_tokens, {"rank": 8}),
        "lora-head": partial(new_tokens, {"rank": 8, "targets": "lm_head"}),
        "moe-compiled": partial(follows_the_reference, "sft", _COMPILED | _MOE),
        "fp8": fp8,
        "qlora-compiled": partial(needing, "bitsandbytes", follows_the_reference, "sft", _QLORA | _COMPILED),
        "qlora-int8-moe": partial(needing, "bitsandbytes", follows_the_reference, "sft", _QLORA | _MOE | _INT8),
        "qlora-grpo": partial(needing, "bitsandbytes", grpo, _QLORA, "tiny"),
        "narrow": partial(needing, "bitsandbytes", narrow, {"optim.state": "int8", "optim.master_weights": False}),
        "bf16-moments": partial(narrow, {"optim.state": "bf16"}),
        "bitsandbytes-checkpoint": partial(needing, "bitsandbytes", stored_in_nf4),
        **{
            f"qat-{scheme}": partial(needing, "compressed_tensors", follows_the_reference, "sft", {"train.qat": scheme})
            for scheme in ("int4", "int8", "fp8")
        },
        "out-of-memory": out_of_memory,
        "offloaded-tiled": partial(follows_the_reference, "sft", _LONG | _COMPILED),
        "pretrain": partial(follows_the_reference, "pretrain", {"optim.name": "muon", "mtp.depth": 1}),
        "distill": distill,
        "dpo": partial(follows_the_reference, "dpo", {"optim.lr": 1e-4}),
        "orpo": partial(follows_the_reference, "dpo", {"optim.lr": 1e-4, "preference.loss": "orpo"}),
        "simpo": partial(follows_the_reference, "dpo", {"optim.lr": 1e-4, "preference.loss": "simpo"}),
        "tracked": tracked,
        "rloo": partial(grpo, {"preference.loss": "rloo"}, "tiny"),
        "kto": partial(follows_the_reference, "kto", {"optim.lr": 1e-4}),
        "reward": judged,
        "online": partial(online, {}),
        "online-distill": taught_online,
        "tools": partial(tools, {}),
        "grpo-compiled": partial(grpo, _COMPILED, "tiny"),
        "grpo-moe": partial(grpo, {}, "tiny-moe"),
        "generate": generate,
        "selfplay": selfplay,
        "triton-attention": triton_attention,
        "own-recipe": own_recipe,
        "load": call_by_call,
        **{kind: partial(transformers_model, kind, settings) for kind, settings in (FAMILIES | OTHER_TYPES).items()},
        "dropout": partial(pretrain_family, "gpt2", {"model.dropout": 0.1, "model.attention_dropout": 0.1}),
        "expert-bias": partial(pretrain_family, "deepseek_v3", {"moe.bias_rate": 0.01}),
        "megatron": through_megatron,
        "images": partial(images, "qwen3_vl"),
        "images-gemma": partial(images, "gemma3"),
    },
    "resume": {"kill": kill_and_resume, "memory": restart_from_memory, "mirror": resume_from_mirror, "extend": extend},
    "layouts": {name: partial(layout, parallel) for name, parallel in LAYOUTS.items()}
    | {
        "deltanet-tp-cp": partial(family_layout, "qwen3_5_text", {"tp": 2, "cp": 2}),
        "latent-tp-ep": partial(family_layout, "deepseek_v3", {"tp": 2, "ep": 2}),
        "sinks-cp-ep": partial(family_layout, "gpt_oss", {"cp": 2, "ep": 2, "context_groups": "whole"}),
        "transformers-shards": partial(family_layout, "lfm2", {"workers": 2}),
        "offload-narrow": partial(offloaded, {"optim.master_weights": False}),
        "offload-muon": partial(offloaded, {"optim.name": "muon"}),
        "images-pp-ep": partial(images_layout, "qwen3_vl_moe", {"pp": 2, "ep": 2}),
    }
    | {"muon-shards": partial(layout, {"workers": 2}, changes={"optim.name": "muon"})}
    | {"grpo-tp-ep": partial(grpo, {"parallel": {"workers": 4, "tp": 2, "ep": 2}}, "tiny-moe")}
    | {"tools-pp-ep": partial(tools, {"parallel": {"pp": 2, "ep": 2}}), "roles": roles},
}

if __name__ == "__main__":
    part, name, inputs, scratch, device = sys.argv[1:]
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("drivetrain").setLevel(logging.INFO)
    print(CASES[part][name](Place(Path(inputs), Path(scratch), device)))
