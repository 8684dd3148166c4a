"""Whole pretraining runs, with a teacher too."""

import json
import math
import random
import re
import runpy

import pytest
import torch
import torch.nn.functional as F

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import PretrainModelConfig
from drivetrain.data.chat.tokenizer import token_bytes
from drivetrain.data.corpus import indexed
from drivetrain.model.canonical import parameter_count
from tests.support import corpora, tiny
from tests.support.corpora import text_file
from tests.support.paths import ROOT

FIM_TOKENS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"]


@pytest.fixture
def base(config, tmp_path):
    data = {"data.train": text_file(tmp_path / "text.jsonl", 60), "data.cache": tmp_path / "cache"}
    return config | data | {"data.max_length": 16, "train.steps": 4, "run.peak_tflops": 1e-3}


def losses(result, key="loss"):
    return [line[key] for line in tiny.metrics(result.folder) if "loss" in line]


def test_a_run_equals_a_plain_loop_over_what_inspect_shows(base, model, tmp_path):
    held = [text_file(tmp_path / f"{name}.jsonl", 3, seed) for seed, name in enumerate("ab", 1)]
    config = base | {"data.valid": held, "data.test": held[0], "optim.schedule": "constant", "optim.clip": 0}
    result, oracle = drivetrain.pretrain(config), tiny.oracle(model)
    optimizer, expected = torch.optim.AdamW(oracle.parameters(), 1e-2, weight_decay=0), []
    records = drivetrain.inspect("pretrain", config, count=99)
    for batch in (records[start : start + 4] for start in range(0, len(records), 4)):
        tokens, labels = (torch.tensor([record[key] for record in batch]) for key in ("tokens", "targets"))
        (loss := F.cross_entropy(oracle(tokens).logits.mT, labels)).backward()
        optimizer.step(), optimizer.zero_grad(), expected.append(loss.item())
    assert losses(result) == pytest.approx(expected, rel=1e-5)

    _, first, *_, valid, test = tiny.metrics(result.folder)
    layers = sum(p.numel() for p in oracle.model.layers.parameters() if p.ndim == 2)
    flops = 64 * (6 * (layers + 32 * tiny.VOCAB) + 6 * 3 * 32 * 16)  # the matrices, and causal attention
    assert first["tokens_per_second"] == pytest.approx(64 / first["seconds"])
    assert first["mfu"] == pytest.approx(flops / first["seconds"] / 1e9)
    tokenizer = tiny.make_tokenizer()
    for path in held:
        texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
        stream = torch.tensor([token for text in texts for token in [*tokenizer.encode(text), 0]])
        cuts = (stream[start : start + 17] for start in range(0, len(stream) - 1, 16))
        nats = sum(F.cross_entropy(oracle(c[None, :-1]).logits[0], c[1:], reduction="sum").item() for c in cuts)
        size, loss = len("".join(texts)) - len(tokenizer.decode(stream[:1])), nats / (len(stream) - 1)
        figures = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": nats / math.log(2) / size}
        assert valid["eval"]["sets"][str(path)] == pytest.approx(figures | {"targets": len(stream) - 1}, rel=1e-4)
    assert (test["split"], test["eval"]) == ("test", valid["eval"]["sets"][str(held[0])])


@pytest.fixture
def everything(base, model_of):
    model = {"model.source": model_of("qwen2-moe"), "model.init": "random", "model.add_tokens": FIM_TOKENS}
    terms = {
        "moe": {"balance": 0.01, "z_loss": 0.001, "balance_over": "step"},
        "mtp.depth": 2,
        "fim.rate": 0.5,
        "optim.name": "muon",
    }
    terms |= {"distill": {"teacher": model_of("llama"), "alpha": 0.5}, "train.ramp": [2, 1, 5], "optim.lr": 1e-3}
    return base | model | terms | {"data": {"isolate": True, "mask_eod": True, "split": "8,1,1"}}


def test_with_everything_a_run_resumes_exactly_and_under_another_layout(everything, tmp_path):
    whole = drivetrain.pretrain(everything)
    assert tiny.oracle(whole.model).config.num_hidden_layers == 3  # and it found no tensor that it has no use for
    assert losses(whole, "expert_load_max")[0] > 1 > losses(whole, "expert_load_min")[0]
    for name, layout in {"same": {}, "other": {"pp": 2, "ep": 2}}.items():
        drivetrain.pretrain(everything, {"run": {"dir": tmp_path / name, "stop_at": 2}})
        resumed = drivetrain.pretrain(everything, {"run.dir": tmp_path / name, "parallel": layout})
        for key in ("loss", "distill", "balance", "mtp_2", "grad_norm", "targets"):
            assert losses(resumed, key) == pytest.approx(losses(whole, key), rel=1e-5 if layout else 0)
    tiny.assert_identical(tiny.stored_weights(tmp_path / "same"), tiny.stored_weights(whole.folder))


def test_verify_checks_a_run_with_everything(everything):
    assert drivetrain.verify("pretrain", everything, {"parallel": {"tp": 2}}).error < 1e-4


def test_infilling_follows_from_the_sample_and_not_from_the_batch(everything):
    shown = drivetrain.inspect("pretrain", everything, {"train": {"ramp": None, "steps": 4}}, count=16)
    other = {"train": {"ramp": None, "steps": 2, "batch_size": 8}}
    assert shown == drivetrain.inspect("pretrain", everything, other, count=16)
    assert 2 < sum(len(tiny.make_tokenizer()) in record["tokens"] for record in shown) < 16


def test_a_shape_from_the_config_trains_on_a_corpus_without_any_tokenizer(base, tmp_path, cli):
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 8, "num_attention_heads": 2}
    config = {key: value for key, value in base.items() if key != "model.source"} | {"optim.lr": 0}
    config |= {f"model.shape.{key}": value for key, value in (shape | {"vocab_size": 100}).items()}
    paths = [corpora.write(tmp_path / name, [[5] * size] * 4) for name, size in (("a", 16), ("b", 64))]
    config |= {"data.train": json.dumps(paths), "data.weights": [3, 1], "data.valid": paths[0], "data.eod": 7}
    code, _, said = cli("pretrain", config)
    assert code == 0 and "a: 64 tokens for training, seen for 4 epochs" in said and "seen for 0.267 epochs" in said
    spreads = {name: value.std().item() for name, value in tiny.oracle(tmp_path / "run/model").named_parameters()}
    for name, spread in spreads.items():
        expected = 0 if "norm" in name else 0.005 if "o_proj" in name or "down_proj" in name else 0.02
        assert spread == pytest.approx(expected, rel=0.05), name
    assert tiny.oracle(tmp_path / "run/model").generation_config.eos_token_id == 7
    assert "⟦ 5 5" in cli("inspect", "pretrain", config)[1]


def test_each_preset_has_the_size_in_its_name():
    with pytest.raises(InputError, match="there is no preset:2m") as refusal:
        ModelSource(PretrainModelConfig(source="preset:2m"))
    names = [name for name in str(refusal.value).partition("are ")[2].split(", ") if "blank" not in name]
    assert {"preset:5m", "preset:8b", "preset:moe-7b"} < set(names)
    for name in names:
        size = float(name.replace("moe-", "")[7:-1]) * {"m": 1e6, "b": 1e9}[name[-1]]
        assert parameter_count(ModelSource(PretrainModelConfig(source=name)).spec) == pytest.approx(size, rel=0.25), (
            name
        )


def test_one_text_file_is_enough_for_a_preset_and_a_split(base, model, tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"{tiny.sentence(random.Random(n))}\n" for n in range(99)))
    config = {"model.source": "preset:5m", "model.tokenizer": model, "model.shape.num_hidden_layers": 1}
    result = drivetrain.pretrain(base, config, {"data": {"train": tmp_path / "book.txt", "split": "9,1"}})
    assert tiny.metrics(result.folder)[-1]["eval"]["loss"] < losses(result)[0]
    assert tiny.oracle(result.model).config.vocab_size == len(tiny.make_tokenizer())
    assert drivetrain.generate(result.folder, ["the"], max_new_tokens=3)[0][0].tokens


def test_a_bad_token_that_only_a_later_step_reads_stops_the_run_with_its_work_saved(base, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(indexed, "_SCANNED", 10)
    path = corpora.write(tmp_path / "c", [[1] * 150, [999] + [1] * 150])
    code, _, said = cli("pretrain", base, {"data.train": path, "data.shuffle": False})
    assert code == 2 and "c, token 144, has the token 999" in said and "Step 2 is saved" in said


@pytest.mark.parametrize("recipe", ["pretrain", "sft"])
def test_a_cached_teacher_teaches_as_a_live_one(base, config, model_of, tmp_path, recipe):
    own = (base if recipe == "pretrain" else config) | {"distill.top_k": 9}
    teacher, cache = {"distill.teacher": model_of("qwen3", 1)}, {"distill.cache": tmp_path / "taught"}
    live = getattr(drivetrain, recipe)(own, teacher)
    folder = drivetrain.teach(recipe, own, teacher, cache, {"distill.top_k": 20})
    (folder / "step-000003.safetensors").unlink()
    kept = (folder / "step-000001.safetensors").stat().st_mtime_ns
    drivetrain.teach(recipe, own, teacher, cache, {"distill.top_k": 20, "parallel.workers": 1 + (recipe == "sft")})
    assert (folder / "step-000001.safetensors").stat().st_mtime_ns == kept
    cached = getattr(drivetrain, recipe)(own, cache, {"run.dir": tmp_path / "cached"})
    assert losses(cached, "distill") == pytest.approx(losses(live, "distill"), rel=1e-5)
    assert losses(live, "distill")[-1] < losses(live, "distill")[0]


def test_a_cache_for_another_run_is_refused(base, model_of, tmp_path):
    config = base | {"distill": {"teacher": model_of("qwen3", 1), "cache": tmp_path / "taught"}}
    with pytest.raises(InputError, match="holds no teacher's predictions; run `drivetrain teach`"):
        drivetrain.pretrain(config)
    drivetrain.teach("pretrain", config)
    for change, message in [
        ({"data.train": text_file(tmp_path / "other.jsonl", 60, 1)}, "for other data"),
        ({"train.seed": 1}, "for another order"),
        ({"train.batch_size": 2}, "for another order"),
        ({"data.mask_eod": True}, "for other data"),
        ({"model.add_tokens": ["<new>"]}, "for another vocabulary"),
        ({"distill.top_k": 33}, "top_k"),
        ({"distill.teacher": model_of("qwen3", 2)}, "by another teacher"),
    ]:
        for command in (drivetrain.pretrain, lambda *layers: drivetrain.teach("pretrain", *layers)):
            with pytest.raises(InputError, match=message):
                command(config, change)
    with pytest.raises(InputError, match="lacks step 5"):
        drivetrain.pretrain(config, {"train.steps": 5})
    assert not (tmp_path / "run").exists()
    assert drivetrain.pretrain(config, {"data.valid": tmp_path / "other.jsonl"}).model


def test_sft_can_balance_its_experts(config, model_of):
    plain = config | {"model.source": model_of("mixtral"), "train.steps": 12}
    watched = drivetrain.sft(plain, {"moe.z_loss": 1e-12})
    balanced = drivetrain.sft(plain, {"moe.balance": 1, "run.dir": config["run.dir"].with_name("balanced")})
    assert losses(balanced)[0] == losses(watched)[0]
    assert losses(balanced, "balance")[-1] < 0.9 * losses(watched, "balance")[-1]


@pytest.mark.parametrize("recipe", ["pretrain", "sft", "dpo", "online", "selfplay"])
def test_mock_data_times_any_recipe(config, online_config, recipe):
    own = {"online": online_config, "selfplay": config | {"selfplay.sentences": 4, "search.scorer": "chrf"}}
    mock = {"data": {"train": "mock", "max_length": 128, "max_rows": 8}, "train.steps": 1}
    if recipe == "selfplay":
        mock |= {"sampling.max_new_tokens": 4, "search": {"preset": "original", "expansions": 0}}
    line = tiny.metrics(getattr(drivetrain, recipe)(own.get(recipe, config), mock).folder)[0]
    assert line["tokens"] >= {"pretrain": 512, "sft": 450, "dpo": 800}.get(recipe, 1)


def test_a_folder_that_is_all_held_out_is_not_taken_for_mock_data(config, tmp_path):
    with pytest.raises(InputError, match="has no files to train on"):
        drivetrain.sft(config, {"data": {"train": tmp_path, "valid": config["data.train"]}})


@pytest.mark.parametrize(("sentencepiece", "text"), [(False, "the 河 runs über\n"), (True, " the cat  runs\n")])
def test_the_tokens_bytes_add_up_to_the_texts(sentencepiece, text):
    sizes = token_bytes(tokenizer := tiny.make_tokenizer(sentencepiece=sentencepiece))
    assert sum(sizes[token] for token in tokenizer.encode(f"{text}<|endoftext|>")) == len(text.encode())


def test_the_almanac_example_runs(tmp_path, monkeypatch, capsys):
    example = ROOT / "examples/almanac"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(example)
    for name in ("pretrain", "sft", "dpo"):
        recipe = getattr(drivetrain, name)
        monkeypatch.setattr(drivetrain, name, lambda *configs, run=recipe: run(*configs, {"train.steps": 2}))
    runpy.run_path(str(example / "demo.py"), run_name="__main__")
    assert re.search(
        r"after DPO: \d+ of 72 right.*distilled student: validation loss \d", capsys.readouterr().out, re.S
    )


def test_tensorboard_gets_each_step_once(base):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = base | {"run.tensorboard": True, "data.split": "9,1", "run.save_every": 2}
    drivetrain.pretrain(config, {"run.stop_at": 3})
    (config["run.dir"] / "checkpoints/step-000003").rename(config["run.dir"] / ".lost")
    result = drivetrain.pretrain(config)
    board = events.EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses(result))
    assert [event.step for event in board.Scalars("valid/bits_per_byte")] == [0, 4]


@pytest.mark.cluster
def test_weights_and_biases_gets_the_metrics(base, monkeypatch):
    wandb, logged = pytest.importorskip("wandb"), []
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    log = wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, values: logged.append(values) or log(run, values))
    result = drivetrain.pretrain(base, {"run.wandb": "tests"})
    wandb.teardown()
    assert [(line["step"], line["train/loss"]) for line in logged] == list(enumerate(losses(result), 1))
    assert b"train/grad_norm" in next(result.folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe.balance": 0.1}, "has no experts"),
        ({"fim.rate": 0.5}, "lacks <fim_prefix>, <fim_middle>, <fim_suffix>, <fim_pad> for fim"),
        ({"fim.spm_rate": 1}, "set fim.rate too"),
        ({"mtp.weight": 1}, "set mtp.depth too"),
        ({"optim.momentum": 0.5}, "momentum is Muon's"),
        ({"model.shape.num_attention_heads": 64, "model.init": "random"}, "too small for 64 attention heads"),
        ({"train.steps": 10**13}, "does not fit in memory"),
        ({"data.eod": 400}, "data.eod is 400"),
        ({"data.train": "missing/web"}, "missing/web"),
        ({"model.shape.hidden_size": 8}, 'set init to "random"'),
        ({"model.shape.num_experts": 8, "model.init": "random"}, "a llama model has no num_experts"),
        ({"train.ramp": [1, 2, 9]}, "misses batch_size"),
        ({"mtp.depth": 1, "lora.rank": 2}, "cannot train the new layers"),
        ({"distill.alpha": 0.5}, "set distill.teacher or distill.cache"),
    ],
)
def test_a_setting_that_cannot_work_gets_one_message(base, cli, monkeypatch, change, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, _, said = cli("pretrain", base, change)
    assert code == 2 and message in said.splitlines()[-1]
    assert not base["run.dir"].exists()
