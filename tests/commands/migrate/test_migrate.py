"""Migrated configs mean what their sources do, account for every setting, and train."""

import json
import math
import random
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

import drivetrain
from drivetrain.checkpoints.architecture import source_spec
from drivetrain.checkpoints.source import ModelSource
from drivetrain.commands.migrate import llama_factory, megatron_flags, trainer, transzero
from drivetrain.commands.migrate.trl_settings import DEFAULTS, SCRIPT_DEFAULTS
from drivetrain.config.loading import load_config
from drivetrain.config.model import ModelConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.schedule import LrSchedule
from drivetrain.model.rope import frequencies
from drivetrain.recipes.registry import RECIPES
from tests.commands.migrate.reports import TRL, loaded, named, saved
from tests.support import megatron, tiny, vision
from tests.support.paths import ROOT
from tests.support.scripts import LLAMA

PHRASES = ROOT / "examples" / "phrases"
MOCK = "--mock-data --tokenizer-type NullTokenizer --vocab-size 100"
TOOLS = ["tools", "environment_factory", "max_tool_calling_iterations"]
AUTO = {
    "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto", "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
}  # fmt: skip


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contradictions(result):
    return [item for item in result.actions if item.startswith("Contradiction")]


def trained(result, changes=None):
    run = getattr(drivetrain, result.recipe)(saved("run.toml", result.toml), {"train.device": "cpu"}, changes or {})
    losses = [line["loss"] for line in tiny.metrics(run.folder) if line.get("loss") is not None]
    assert losses and all(map(math.isfinite, losses))
    return run


def test_a_megatron_script_trains(model):
    rng = random.Random(0)
    for name in ("web", "code"):
        rows = [{"text": tiny.sentence(rng, 20, 30)} for _ in range(20)]
        drivetrain.prepare(tiny.write_jsonl(Path(f"{name}.jsonl"), rows), tokenizer=model, output=name)
    script = f"""#!/bin/bash
        GPUS=${{GPUS:-1}}
        MOE=(--num-experts 4 --qk-layernorm --moe-ffn-hidden-size 16 --moe-aux-loss-coeff 1e-2)
        torchrun --nproc_per_node $GPUS pretrain_gpt.py {LLAMA} "${{MOE[@]}}" --save out --load out \\
            --data-path 3 web 1 code --split 8,2,0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$1" \\
            --micro-batch-size 2 --global-batch-size $((2 * 2)) --train-samples 12 --eval-iters 1 --eval-interval 2
    """
    result = drivetrain.migrate(saved("train.sh", script), variables={"1": str(model)})
    assert not named(result, "unsupported") | named(result, "unread")
    config = loaded(result)
    assert (config.train.seed, config.optim.weight_decay, config.data.weights) == (1234, 0.01, (3, 1))
    run = trained(result, {"data.cache": "cache"})
    exported = json.loads((run.model / "config.json").read_text())
    assert (run.step, exported["model_type"], exported["intermediate_size"]) == (3, "qwen3_moe", 128)
    assert exported["tie_word_embeddings"]


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_trl_with_deepspeed_trains(kind, talker):
    tiny.write_jsonl(Path("rows.jsonl"), tiny.pair_rows(8) if kind == "dpo" else tiny.chat_rows(8))
    arguments = {"model_name_or_path": str(talker), "dataset_name": "rows.jsonl", "max_steps": 2, "bf16": False}
    arguments |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "deepspeed": "ds.json"}
    if kind == "grpo":
        arguments |= {
            "reward_funcs": ["tests.support.scorers.low_ids"],
            "num_generations": 2,
            "max_completion_length": 6,
        }
    saved("ds.json", AUTO | {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}})
    result = drivetrain.migrate(command=f"trl {kind} --config {saved('a.yaml', yaml.dump(arguments))}", devices=1)
    assert (named(result, "unsupported"), result.actions) == (set(), [])
    assert loaded(result).train.batch_size == (2 if kind == "grpo" else 4)
    assert loaded(result).data.train_on == "assistant"
    assert trained(result).step == 2


def test_llama_factory_trains(model):
    saved("data/qa.json", [{"q": row["prompt"], "a": row["completion"]} for row in tiny.chat_rows(10)])
    saved("data/dataset_info.json", {"qa": {"file_name": "qa.json", "columns": {"prompt": "q", "response": "a"}}})
    text = f"model_name_or_path: {model}\nstage: sft\ndataset: qa\ntemplate: qwen\nval_size: 0.2\nlearning_rate: 1e-3\n"
    result = drivetrain.migrate(command=f"llamafactory-cli train {saved('a.yaml', text)} lora_rank=4", devices=1)
    config = loaded(result)
    assert (config.lora.rank, config.lora.scale, config.train.recompute, config.optim.lr) == (4, 2, True, 1e-3)
    run = trained(result)
    assert run.step == 3 and (run.folder / "adapter").is_dir()

    Path("data/dataset_info.json").unlink()
    result = drivetrain.migrate("a.yaml")
    assert named(result, "unread") == {"dataset"} and "Fill in data.train" in result.actions[0]


def test_llama_factory_trains_on_images(vision_model):
    Path("data").mkdir()
    saved(
        "data/seen.json",
        [{"messages": row["messages"], "pictures": row["images"]} for row in vision.mixed_rows(Path("data"))],
    )
    columns = {"messages": "messages", "images": "pictures"}
    saved("data/dataset_info.json", {"seen": {"file_name": "seen.json", "columns": columns}})
    command = f"llamafactory-cli train --stage sft --model_name_or_path {vision_model('qwen2_5_vl')} --dataset seen"
    result = drivetrain.migrate(command=f"{command} --freeze_multi_modal_projector false --max_steps 1", devices=1)
    assert (loaded(result).vision.train, loaded(result).vision.max_pixels) == ("projector", 768 * 768)
    assert not named(result, "unsupported") and trained(result).step == 1


def test_lora_targets_keep_a_model_s_own_names():
    flags = "--use_peft --lora_target_modules qkv_proj o_proj embed_tokens"
    result = drivetrain.migrate(command=f"trl sft {TRL} {flags}", devices=1)
    assert loaded(result).lora.targets == ("o_proj", "qkv_proj") and named(result, "unsupported") == {
        "--lora_target_modules"
    }


def test_trans_zero_trains(model):
    for file in (PHRASES / "monolingual").iterdir():
        (folder := Path("dataset/monolingual", file.stem)).mkdir(parents=True)
        (folder / "merged.txt").write_text(file.read_text())
    script = f"""python main.py --mode valid --self_play_languages deu_Latn
        torchrun --nproc_per_node=1 main.py --mode RL --nas_base_path . --llm_path {model} --mcts_sample_size 2 \\
            --train_data_path {PHRASES / "parallel"} --self_play_languages deu_Latn fra_Latn eng_Latn --max_steps 2 \\
            --max_new_tokens 3 --rl_learning_rate 1e-6 --rl_loss_type sigmoid --output_dir out 2>&1 | tee log"""
    result = drivetrain.migrate(command=script)
    config = loaded(result)
    assert (config.search.scorer, config.search.width, config.selfplay.rounds) == (
        "bleurt:models/huggingface/bleurt20",
        2,
        200,
    )
    assert (config.cold.optim.lr, config.optim.lr, config.preference.loss) == (1e-4, 1e-6, "sigmoid")
    small = {
        "search.scorer": "chrf",
        "search.expansions": 1,
        "search.depth": 1,
        "selfplay": {"rounds": 1, "sentences": 2},
    }
    run = drivetrain.selfplay(saved("run.toml", result.toml), small, {"train.device": "cpu", "cold.max_rows": 4})
    assert len(tiny.metrics(run.folder / "cold-start")) == 2 and len(drivetrain.trees(run.folder)) == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("polynomial", {}),
        ("cosine_with_restarts", {}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 5, "decay_type": "linear"}),
    ],
)
def test_schedules_are_those_of_transformers(name, options):
    flags = f"--learning_rate 1e-3 --warmup_steps 0.12 --lr_scheduler_type {name} "
    flags += f"--lr_scheduler_kwargs '{json.dumps(options)}'"
    result = drivetrain.migrate(command=f"trl sft {TRL} {flags}")
    ours, optimizer = LrSchedule(loaded(result).optim, 20), torch.optim.SGD([torch.zeros(1)], 1e-3)
    theirs = transformers.get_scheduler(name, optimizer, 3, 20, options)
    assert [ours(step + 1) for step in range(20)] == pytest.approx([1e-3 * theirs.lr_lambdas[0](n) for n in range(20)])
    assert not named(result, "unsupported")


def test_auto_and_contradictions_are_as_in_transformers(monkeypatch):
    for name in ("dep_version_check", "set_hf_deepspeed_config"):
        monkeypatch.setattr(f"transformers.integrations.deepspeed.{name}", lambda _: None)

    class Integration(HfTrainerDeepSpeedConfig, pytest.importorskip("accelerate.utils.deepspeed").HfDeepSpeedConfig):
        """Without DeepSpeed installed, transformers leaves out this base."""

    given = {"learning_rate": 3e-4, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 5, "max_steps": 50}
    given |= {"adam_beta2": 0.95, "weight_decay": 0.1, "max_grad_norm": 0.5, "warmup_steps": 7, "use_cpu": True}
    arguments = transformers.TrainingArguments(**given)
    saved("a.json", given | {"model_name_or_path": "m", "dataset_name": "d"})

    def filled(config):
        theirs = Integration(config)
        theirs.trainer_config_process(arguments)
        with suppress(ValueError):
            theirs.trainer_config_finalize(arguments, None, 50)
        return theirs

    result, theirs = drivetrain.migrate("a.json", saved("ds.json", AUTO), devices=1), filled(AUTO).config
    optim, params = loaded(result).optim, theirs["optimizer"]["params"]
    assert {"lr": optim.lr, "betas": list(optim.betas), "eps": optim.eps, "weight_decay": optim.weight_decay} == params
    assert (loaded(result).train.batch_size, optim.clip) == (theirs["train_batch_size"], theirs["gradient_clipping"])
    assert optim.warmup_steps == theirs["scheduler"]["params"]["warmup_num_steps"]
    assert named(result, "unsupported") == {"DeepSpeed scheduler.params.warmup_type"}

    keys = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    for config in [theirs, *(theirs | {key: 30} for key in keys)]:
        result = drivetrain.migrate("a.json", saved("ds.json", config), devices=1)
        assert len(contradictions(result)) == len(filled(config).mismatches) == (config is not theirs)
        assert loaded(result).train.batch_size == 15


@pytest.mark.parametrize(
    ("sizes", "devices", "expected"),
    [
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}, None, 8),
        ({"train_micro_batch_size_per_gpu": 2}, 4, 4),
        ({"gradient_accumulation_steps": 2}, 4, 4),
        ({}, 2, 2),
    ],
)
def test_deepspeed_s_own_batch_settings_stand_alone(sizes, devices, expected):
    zero = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    result = drivetrain.migrate(saved("ds.json", {"train_batch_size": 64} | sizes | zero), devices=devices)
    config = tomllib.loads(result.toml)
    assert (config["train"]["batch_size"], config["parallel"]) == (64, {"workers": expected, "offload": True})
    assert not contradictions(result) and result.actions[0].startswith("Fill in model.source")


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        ("torchrun --nproc-per-node 4 --nnodes=2", 8),
        ("CUDA_VISIBLE_DEVICES=0,1,2 python -m torch.distributed.run --standalone --nproc_per_node gpu", 3),
        ("deepspeed --num_gpus 2 --num_nodes 3", 6),
        ("deepspeed --include a:0,1@b:4", 3),
        ("accelerate launch --config_file accelerate.yaml", 5),
        ("accelerate launch --num_processes 2 --config_file accelerate.yaml", 2),
        ("srun -n 16 python -u", 16),
        ("deepspeed", None),
        ("torchrun --nproc_per_node $GPUS", None),
    ],
)
def test_launchers_tell_the_devices(launcher, devices):
    saved("accelerate.yaml", "distributed_type: MULTI_GPU\nnum_processes: 5\n")
    result = drivetrain.migrate(command=f"{launcher} dpo.py {TRL} --per_device_train_batch_size 2")
    config = loaded(result)
    assert (config.parallel.workers, config.train.batch_size) == (devices, 2 * (devices or 1))
    assert any("--devices" in item for item in result.actions) == (devices is None)


def test_megatron_s_default_architecture_is_a_gpt2_with_dropout_and_a_mixture_is_unsupported():
    flags = f"--num-layers 2 --hidden-size 32 --num-attention-heads 4 --train-iters 5 --fp16 --made-up 3 {MOCK}"
    result = drivetrain.migrate(command=flags)
    model = loaded(result).model
    assert named(result, "unsupported") == {"--fp16", "--made-up"}
    assert (model.shape.model_type, model.dropout, model.attention_dropout) == ("gpt2", 0.1, 0.1)
    result = drivetrain.migrate(command=f"{flags} --swiglu")
    parts = "position-embedding-type normalization disable-bias-linear fp16 made-up"
    assert named(result, "unsupported") == {f"--{part}" for part in parts.split()}
    assert any("another architecture" in item for item in result.actions)


@pytest.mark.parametrize("variant", ["gpt2", "deepseek", "glm", "qwen3-moe-sparse"])
def test_the_flags_that_convert_prints_migrate_to_the_same_architecture(tmp_path, variant):
    changes = {"num_experts_per_tok": 4} if variant in ("deepseek", "glm") else {}
    model = tiny.make_model(tmp_path / "model", variant, **changes)
    flags = (drivetrain.convert(model, tmp_path / "saved", to="megatron") / "flags.txt").read_text()
    flags = flags.replace("\\\n", "") + " --mock-data --train-iters 2 --seq-length 16 --global-batch-size 2 --lr 1e-3"
    flags, expected = flags.replace("\n", " "), source_spec(ModelConfig(source=str(model)))
    for command in (flags, f"{flags} --load None"):
        result = drivetrain.migrate(command=command)
        assert not named(result, "unsupported") and not contradictions(result)
        found = ModelSource(loaded(result).model).spec
        assert (found.layers, found.norm, found.vocab_size) == (expected.layers, expected.norm, expected.vocab_size)
        torch.testing.assert_close(*(frequencies(each.rope, each.rotary_dim) for each in (found, expected)))


def test_deepseek_s_own_flags():
    flags = (
        f"{LLAMA} {MOCK} --train-iters 5 --multi-latent-attention --qk-layernorm --norm-epsilon 1e-6 --num-experts 8 "
    )
    flags += "--moe-router-score-function sigmoid --moe-layer-freq '([0]*1+[1]*1)' --moe-router-enable-expert-bias"
    config = loaded(drivetrain.migrate(command=f"{flags} --moe-router-bias-update-rate 0.01"))
    assert (config.model.shape.first_k_dense_replace, config.moe.bias_rate) == (1, 0.01)
    assert loaded(drivetrain.migrate(command=flags.removesuffix("--moe-router-enable-expert-bias"))).moe.bias_rate == 0
    assert "--moe-layer-freq" in named(drivetrain.migrate(command=f"{flags} --moe-layer-freq [1,0]"), "unsupported")


def test_megatron_s_lengths_and_layout():
    flags = "--global-batch-size 8 --micro-batch-size 2 --rampup-batch-size 4 4 40 --train-samples 840 "
    flags += (
        "--lr-warmup-samples 20 --lr-decay-samples 440 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    )
    result = drivetrain.migrate(command=f"{LLAMA} {MOCK} {flags}", devices=8)
    config = loaded(result)
    assert (config.batches, config.optim.warmup_steps, config.optim.decay_steps) == (10 + 100, 5, 10 + 50)
    assert (config.model.shape.vocab_size, config.data.eod, config.parallel.shards) == (256, 99, 1)
    assert not contradictions(result)
    for devices, message in ((12, "global batch of 8"), (6, "6 devices")):
        assert message in contradictions(drivetrain.migrate(command=f"{LLAMA} {MOCK} {flags}", devices=devices))[0]


def test_a_megatron_checkpoint_is_the_source_and_is_not_written_over():
    saved("out/latest_checkpointed_iteration.txt", "10")
    config = loaded(drivetrain.migrate(command=f"{LLAMA} {MOCK} --save out --load out/"))
    assert (config.model.source, config.model.init, config.run.dir) == ("out/", "pretrained", "out-drivetrain")


def test_a_deepspeed_config_that_the_script_writes_is_read():
    script = f"""B=8\ncat <<EOT > ds.json\n{{"train_batch_size": $B, "gradient_clipping": 0.3}}\nEOT
        deepspeed --num_gpus 2 pretrain_gpt.py {LLAMA} {MOCK} --deepspeed --deepspeed_config ds.json"""
    config = loaded(drivetrain.migrate(command=script))
    assert (config.train.batch_size, config.optim.clip) == (8, 0.3)
    assert contradictions(drivetrain.migrate(command=script + " --global-batch-size 4"))


def test_rewards_keep_their_weights():
    flags = "--reward_model_name_or_path judge --reward_funcs a.b.c --reward_weights 2 3 --missing_eos_penalty 0.5"
    reward = loaded(drivetrain.migrate(command=f"python online_dpo.py {TRL} {flags}")).reward
    assert (reward.function, reward.model, reward.weights) == (("a.b:c", "no_stop_penalty"), ("judge",), (3, 0.5, 2))


@pytest.mark.parametrize(
    ("program", "names"),
    [
        (f"python pretrain_gpt.py {LLAMA}", [*megatron_flags.DEFAULTS, "load", "split", "num_experts", "data_path"]),
        ("trl grpo", [*DEFAULTS["GRPOTrainer"], *SCRIPT_DEFAULTS, *trainer.DEFAULTS, "use_peft"]),
        ("trl grpo --loss_type cispo", [*DEFAULTS["GRPOTrainer"], "epsilon_high", *TOOLS]),
        ("trl dpo", [*DEFAULTS["DPOTrainer"], *trainer.DEFAULTS, "loss_weights", "report_to", "fsdp"]),
        ("trl rloo", [*DEFAULTS["RLOOTrainer"], "epsilon_high", "reward_clip_range"]),
        ("trl kto", [*DEFAULTS["KTOTrainer"], "train_sampling_strategy", "dataset_name"]),
        ("trl reward --use_peft", [*DEFAULTS["RewardTrainer"], *SCRIPT_DEFAULTS, "center_rewards_coefficient"]),
        ("trl distillation", [*DEFAULTS["DistillationTrainer"], "teacher_model_name_or_path", *TOOLS]),
        ("python cpo.py --max_steps 5", [*DEFAULTS["CPOTrainer"], "alpha"]),
        ("python gkd.py --max_steps 5", [*DEFAULTS["GKDTrainer"], "teacher_model_name_or_path", "seq_kd"]),
        ("llamafactory-cli train", [*list(llama_factory.DEFAULTS)[1:], *trainer.DEFAULTS, "dataset", "val_size"]),
        ("lmf train --stage kto --val_size 0.1", [*list(llama_factory.DEFAULTS)[1:], "early_stopping_steps"]),
        ("lmf train --stage dpo --pref_loss orpo", [*list(llama_factory.DEFAULTS)[1:], "pref_ftx", "ref_model"]),
        ("python main.py --llm_path m --mode RL", [*list(transzero.DEFAULTS)[1:], *trainer.DEFAULTS]),
    ],
    ids=lambda value: value[:22] if isinstance(value, str) else "",
)  # fmt: skip
def test_every_setting_is_reported_and_the_config_loads_or_says_why(program, names):
    rng, written = random.Random(0), 0
    for _ in range(80):
        chosen = rng.sample([*names, "unheard_of"], 3)
        values = ["1", "1", "1", "1", "2", "0", "0.5", "$X", "$X", "None", "", "-1", "text", "'\"] #\n'", "1 2"]
        try:
            result = drivetrain.migrate(command=program + "".join(f" --{n} {rng.choice(values)}" for n in chosen))
        except drivetrain.InputError as error:
            assert any(f"--{name} should be" in str(error) for name in chosen)
            continue
        written += 1
        assert {f"--{name}" for name in chosen} <= {each.name for each in result.settings if each.given}
        assert all(f"--{name}" in result.toml for name in chosen)
        assert all(each.note or each.outcome == "unread" for each in result.settings)
        config = tomllib.loads(result.toml)
        if not any(item.startswith(("Fill in", "The config is refused")) for item in result.actions):
            load_config(RECIPES[result.recipe].config, config)
    assert written > 20


def test_megatron_s_time_limit_is_carried():
    flags = f"{LLAMA} {MOCK} --train-iters 2 --micro-batch-size 1 --exit-duration-in-mins 230 --exit-signal-handler"
    result = drivetrain.migrate(command=f"python pretrain_gpt.py {flags}")
    assert (loaded(result).run.time_limit, named(result, "unsupported")) == (230 * 60, set())


def test_llama_factory_s_wsd_decays_over_two_thirds_or_is_left_to_do():
    flags = "--stage sft --model_name_or_path m --dataset d --learning_rate 1e-3 --warmup_steps 10 "
    flags += """--lr_scheduler_type warmup_stable_decay --lr_scheduler_kwargs '{"decay_type": "linear"}'"""
    result = drivetrain.migrate(command=f"llamafactory-cli train {flags} --max_steps 101", devices=1)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    theirs = transformers.get_wsd_schedule(optimizer, 10, 61, num_stable_steps=30, decay_type="linear").lr_lambdas[0]
    ours = LrSchedule(load_config(OptimConfig, tomllib.loads(result.toml)["optim"]), 101)
    assert [ours(step + 1) for step in range(101)] == pytest.approx([1e-3 * theirs(step) for step in range(101)])
    assert "--lr_scheduler_type" not in named(result, "unsupported")
    assert "--lr_scheduler_type" in named(drivetrain.migrate(command=f"llamafactory-cli train {flags}"), "unsupported")


def test_lora_keeps_the_other_trainer_s_default_rate():
    assert loaded(drivetrain.migrate(command=f"trl sft {TRL} --use_peft", devices=1)).optim.lr == 2e-5


def test_migrate_and_convert_agree_about_a_checkpoint_s_rope_factor(model, tmp_path):
    old = megatron.checkpoint(tmp_path / "old", model, use_rope_scaling=True, rope_scaling_factor=32.0)
    command = f"pretrain_gpt.py {LLAMA} {MOCK} --train-iters 9 --global-batch-size 4 "
    command += "--use-rope-scaling --rope-scaling-factor 32"
    assert loaded(drivetrain.migrate(command=f"{command} --load {old}", devices=1)).model.rope.factor == 8
    assert loaded(drivetrain.migrate(command=command, devices=1)).model.rope.factor == 32
