"""Whole runs with images: the recipes, the tower's settings, resuming, exports and the report."""

import json
import re
import runpy
import sys
import threading

import peft
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

import drivetrain
from drivetrain.commands import verify
from drivetrain.data.images import loader
from drivetrain.data.images.processor import ImageProcessor
from drivetrain.errors import InputError
from tests.support import tiny, vision, zoo
from tests.support.marks import slow
from tests.support.paths import ROOT
from tests.support.ranks import losses


@pytest.fixture
def rows(tmp_path):
    return vision.mixed_rows(tmp_path, (1, 0, 2, 1, 0, 1, 1, 1))


@pytest.fixture
def seeing(config, vision_model, rows, tmp_path):
    return config | {
        "model.source": vision_model("qwen2_5_vl"),
        "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
    }


def for_recipe(recipe, seeing, rows, tmp_path):
    if recipe == "dpo":
        sides = {"chosen": [vision.answer("yes the cat")], "rejected": [vision.answer("no")]}
        pairs = [{"prompt": row["messages"][:1], "images": row["images"], **sides} for row in rows]
        return seeing | {"data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)}
    rollouts = {"sampling.samples": 3, "sampling.max_new_tokens": 6, "reward.function": "tests.support.scorers:low_ids"}
    return seeing | rollouts | {"preference.loss": "grpo", "optim.lr": 1e-3} if recipe == "online" else seeing


def plain(model, folder, row, tmp_path):
    with torch.no_grad():
        return vision.plain_logprobs(model, vision.processor(folder), row, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("recipe", ["sft", "dpo", "online"])
def test_a_recipe_trains_the_language_model_and_exports_the_tower_as_it_was(
    seeing, vision_model, rows, tmp_path, family, recipe
):
    folder = vision_model(family)
    result = getattr(drivetrain, recipe)(
        for_recipe(recipe, seeing, rows, tmp_path) | {"model.source": folder, "train.precision": "bf16"}
    )
    before, after = (load_file(each / "model.safetensors") for each in (folder, result.model))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    engine = tiny.make_engine(result.model, frozen=True)
    found = engine.logprobs(vision.examples_of(engine.source, rows[2:3], tmp_path))[0]
    torch.testing.assert_close(
        found, plain(zoo.oracle(result.model), result.model, rows[2], tmp_path), atol=1e-5, rtol=0
    )


def test_the_tower_has_a_rate_of_its_own(seeing):
    settings = {"vision.train": "projector", "vision.lr": 1e-3, "optim.lr": 0, "train.steps": 1}
    before = load_file(seeing["model.source"] / "model.safetensors")
    after = load_file(drivetrain.sft(seeing | settings).model / "model.safetensors")
    moved = {name: (after[name] - before[name]).abs().max().item() for name in before}
    assert all(step == pytest.approx(1e-3 if "merger" in name else 0, abs=1e-5) for name, step in moved.items())


@pytest.mark.parametrize("family", ["idefics3", slow("gemma3")])
@pytest.mark.parametrize("train", ["none", "projector", "all"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_and_we_read_the_adapter_with_any_trained_tower(seeing, vision_model, rows, tmp_path, family, train):
    folder, adapter = vision_model(family), seeing["run.dir"] / "adapter"
    result = drivetrain.sft(seeing | {"model.source": folder, "lora.rank": 2, "vision.train": train})
    merged = plain(zoo.oracle(result.model), folder, rows[2], tmp_path)
    adapted = peft.PeftModel.from_pretrained(zoo.oracle(folder), adapter)
    torch.testing.assert_close(plain(adapted, folder, rows[2], tmp_path), merged, atol=1e-5, rtol=0)
    for source in (adapter, seeing["run.dir"] / "checkpoints" / "step-000002"):
        engine = tiny.make_engine(source, frozen=True)
        found = engine.logprobs(vision.examples_of(engine.source, rows[2:3], tmp_path))[0]
        torch.testing.assert_close(found, merged, atol=1e-5, rtol=0)


@pytest.mark.parametrize("offload", [False, True])
def test_with_lora_the_reference_keeps_the_tower_as_it_began(seeing, rows, tmp_path, offload):
    """So it has weights of its own, which can be offloaded."""
    settings = for_recipe("dpo", seeing, rows, tmp_path) | {"lora.rank": 2, "train.batch_size": 8, "train.steps": 2}
    settings["reference.offload"] = offload
    drivetrain.dpo(settings | {"vision.train": "all", "vision.lr": 1e-3, "optim.lr": 0})
    first, second = losses(seeing["run.dir"])
    assert first == pytest.approx(0.6931, abs=1e-4) and second < first - 1e-3


@pytest.mark.parametrize("stored", ["paths", "bytes"])
def test_a_run_resumes_exactly_within_a_round(seeing, vision_model, rows, tmp_path, stored):
    settings = for_recipe("online", seeing, rows, tmp_path) | {"online.updates": 2, "vision.train": "projector"}
    if stored == "bytes":  # and the features that sampling has left in the cache must be those that training makes
        settings |= {"model.source": vision_model("idefics3"), "vision.train": "none"}
        settings["data.train"] = [
            row | {"images": [(tmp_path / name).read_bytes() for name in row["images"]]} for row in rows
        ]
    whole = drivetrain.online(settings | {"run.dir": tmp_path / "whole"})
    drivetrain.online(settings | {"run.stop_at": 1})
    tiny.assert_identical(
        *(load_file(each.model / "model.safetensors") for each in (drivetrain.online(settings), whole))
    )


def test_a_run_resumes_under_another_layout_but_not_with_another_image(seeing, rows, tmp_path):
    seeing |= {"vision.train": "all", "optim.eps": 1e-4, "train.steps": 4}
    drivetrain.sft(seeing | {"run.dir": tmp_path / "whole"})
    drivetrain.sft(seeing | {"run.stop_at": 2})
    path = tmp_path / rows[0]["images"][0]
    original = path.read_bytes()
    vision.picture(99, (40, 24)).save(path)
    with pytest.raises(InputError, match="the data, the tokenizer or the chat template changed"):
        drivetrain.sft(seeing)
    path.write_bytes(original)
    drivetrain.sft(seeing | {"parallel.tp": 2})
    assert losses(seeing["run.dir"]) == pytest.approx(losses(tmp_path / "whole"), abs=1e-5)


def test_verify_with_images(seeing, rows, tmp_path):
    settings = for_recipe("online", seeing, rows, tmp_path) | {"parallel.pp": 2, "vision.train": "all"}
    assert drivetrain.verify("online", settings).error < 1e-4


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_verify_s_stand_in_takes_the_same_images(seeing, vision_model, monkeypatch, family):
    monkeypatch.setattr(verify, "_BYTES_PER_PARAMETER", 10**12)
    assert drivetrain.verify("sft", seeing | {"model.source": vision_model(family), "vision.train": "all"}).error < 1e-4


def test_the_tower_s_layers_must_fit_the_first_stage(cli, seeing, vision_model):
    code, _, messages = cli("sft", seeing | {"model.source": vision_model("qwen3_vl"), "parallel.pp": 4})
    assert code == 2 and "images enter 2 layers, but the first of" in messages


def test_the_report_shows_thumbnails_and_a_reward_gets_typed_parts(seeing, rows, tmp_path):
    seen = []

    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return [len(completion[0]["content"]) for completion in completions]

    drivetrain.online(
        for_recipe("online", seeing, rows, tmp_path) | {"reward.function": reward, "online.saved_prompts": 4}
    )
    assert rows[2]["messages"][:1] in seen
    lines = tiny.metrics(seeing["run.dir"], "samples.jsonl")
    assert sorted(len(line.get("thumbnails", ())) for line in lines) == sorted(len(row["images"]) for row in rows)
    page = (seeing["run.dir"] / "report.html").read_text()
    assert all(f"data:image/jpeg;base64,{each}" in page for line in lines for each in line.get("thumbnails", ()))


def test_inspect_marks_images(cli, seeing):
    settings = {key: seeing[key] for key in ("model.source", "data.train")} | {"data.shuffle": False}
    _, text, _ = cli("inspect", "sft", settings, "--count", 1)
    assert "<|vision_start|>⟨image: 0-0-0.png, 40x24, 15 tokens⟩<|vision_end|>what is" in text
    record = json.loads(cli("inspect", "sft", settings, "--count", 1, "--json")[1])
    assert [(each["size"], each["end"] - each["start"]) for each in record["images"]] == [([40, 24], 15)]


def test_generate_reads_paths_from_its_file_and_pil_images_from_python(cli, seeing, rows, tmp_path):
    folder, flags = seeing["model.source"], ["--temperature", 0, "--max-new-tokens", 4, "--precision", "fp32"]
    code, output, _ = cli("generate", folder, "--input", seeing["data.train"], *flags)
    from_file = [json.loads(line)["completions"][0]["tokens"] for line in output.splitlines()]
    prompts = [row | {"images": [PIL.Image.open(tmp_path / name) for name in row["images"]]} for row in rows]
    groups = drivetrain.generate(folder, prompts, temperature=0, max_new_tokens=4, precision="fp32")
    assert code == 0 and from_file == [group[0].tokens for group in groups] and from_file[0] != from_file[3]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_max_pixels_is_the_exported_processor_s_budget_too(seeing, vision_model, rows, tmp_path, family):
    folder = vision_model(family)
    result = drivetrain.sft(seeing | {"model.source": folder, "vision.max_pixels": 300})
    sources = vision.source_of(folder), vision.source_of(folder, max_pixels=300)
    usual, small = (vision.examples_of(source, rows[:1], tmp_path)[0].sequences[0] for source in sources)
    assert len(small.images[0].at) <= 4 < len(usual.images[0].at)
    picture = PIL.Image.open(tmp_path / rows[0]["images"][0])
    exported = vision.plain_inputs(vision.processor(result.model), rows[0]["messages"], [picture])["input_ids"]
    assert exported[0, :-1].tolist() == small.tokens.tolist()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_a_reference_takes_the_budget_that_the_policy_was_exported_with(seeing, vision_model, rows, tmp_path, family):
    base = vision_model(family)
    first = {"model.source": base, "vision.max_pixels": 300, "optim.lr": 0, "run.dir": tmp_path / "first"}
    second = {"model.source": drivetrain.sft(seeing | first).model, "reference.source": base}
    result = drivetrain.dpo(for_recipe("dpo", seeing, rows, tmp_path) | second)
    assert result.metrics[0]["loss"] == pytest.approx(0.6931, abs=1e-4)


def test_images_are_decoded_once_ahead_of_their_step_off_the_main_thread_and_within_a_budget(
    seeing, tmp_path, monkeypatch
):
    rows, decoded, held = vision.mixed_rows(tmp_path, [1] * 24, seed=1), [], []
    tensors, take = ImageProcessor.tensors, loader.ImageLoader.take

    def watched_take(self, image):
        held.append((image in self._started, len(self._started)))
        return take(self, image)

    monkeypatch.setattr(
        ImageProcessor, "tensors", lambda *given: decoded.append(threading.current_thread()) or tensors(*given)
    )
    monkeypatch.setattr(loader.ImageLoader, "take", watched_take)
    monkeypatch.setattr(loader, "_BUDGET", 6 * 16 * 16 * 3)
    settings = {"model.source": vision.make_model(tmp_path / "llava", "llava")}
    drivetrain.sft(seeing | settings | {"data.train": tiny.write_jsonl(tmp_path / "many.jsonl", rows)})
    assert len(decoded) == 24 and threading.main_thread() not in decoded
    assert all(was_ready for was_ready, _ in held) and max(count for _, count in held) == 6  # more than a step's 4


def test_the_notebook_engine_takes_images(vision_model, rows, tmp_path):
    folder, row = vision_model("gemma3"), rows[2]
    given = row | {"images": [PIL.Image.open(tmp_path / name) for name in row["images"]]}
    with drivetrain.load(folder, {"train.precision": "fp32"}) as engine:
        torch.testing.assert_close(
            engine.logprobs([given])[0], plain(zoo.oracle(folder), folder, row, tmp_path), atol=1e-5, rtol=0
        )
        assert len(engine.generate([given], max_new_tokens=2)) == 1


def test_the_shapes_example_runs(vision_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py", str(vision_model("llava"))])
    monkeypatch.setattr(drivetrain, "sft", lambda *configs, run=drivetrain.sft: run(*configs, {"train.steps": 3}))
    runpy.run_path(str(ROOT / "examples/shapes/demo.py"), run_name="__main__")
    assert re.search(r"unseen pictures: \d+% before, and \d+% after", capsys.readouterr().out)
