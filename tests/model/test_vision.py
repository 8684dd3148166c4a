"""Vision-language models against transformers, which sees one row at a time through its own processor."""

import json
import shutil
from functools import partial

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from drivetrain.config.sections import PreferenceConfig, SamplingConfig
from drivetrain.data.example import Example, TokenSequence, with_column
from drivetrain.data.packing import pack
from drivetrain.engine.losses import CrossEntropyLoss, PairwiseLoss
from drivetrain.engine.step_plan import own_microbatches
from drivetrain.errors import InputError
from drivetrain.generation.request import Request
from tests.support import tiny, vision, zoo
from tests.support.ranks import on_ranks

MORE = [pytest.param(family, marks=pytest.mark.slow) for family in vision.MORE_FAMILIES]
IMPLEMENTATIONS = ["auto", "transformers"]


def step(folder, rows, pictures, implementation, mesh=None, micro_tokens=150, train="all", **options):
    """The loss, the gradients, and how many images each rank has had."""
    model, settings = {"implementation": implementation}, {"train": train}
    engine = tiny.make_engine(folder, "cpu", micro_tokens, mesh=mesh, model=model, vision=settings, **options)
    examples = vision.examples_of(engine.source, rows, pictures)
    loss = engine.forward_backward(examples, CrossEntropyLoss())["loss"].item()
    own = sum(len(e.images) for batch in own_microbatches(engine.model, examples, micro_tokens)[1] for e in batch)
    return loss, tiny.gradients(engine), engine.mesh.world.all_gather_object(own)


def assert_parity(folder, rows, pictures, implementation, loss, gradients):
    model, processor = zoo.oracle(folder), vision.processor(folder)
    expected = -torch.cat([vision.plain_logprobs(model, processor, row, pictures) for row in rows]).mean()
    source = vision.source_of(folder, implementation)
    expected, expected_gradients = vision.canonical_gradients(model, expected, gradients, source)
    assert loss == pytest.approx(expected, abs=1e-5)
    tiny.assert_gradients_match(gradients, expected_gradients)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("family", [*vision.FAMILIES, *MORE])
def test_loss_and_gradients_of_a_mixed_batch(vision_model, tmp_path, family, implementation):
    job = vision_model(family), vision.mixed_rows(tmp_path), tmp_path, implementation
    loss, gradients, _ = step(*job, micro_tokens=4096)
    assert any(name.startswith("vision.") and gradient.any() for name, gradient in gradients.items())
    assert_parity(*job, loss, gradients)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_processor_that_prepares_several_images_otherwise_takes_only_one(vision_model, tmp_path, implementation):
    """LLaVA-OneVision cuts an image into tiles only if it is alone in its row."""
    folder = vision_model("llava_onevision")
    job = folder, vision.mixed_rows(tmp_path, (1, 0, 1, 1)), tmp_path, implementation
    assert_parity(*job, *step(*job)[:2])
    with pytest.raises(InputError, match="it has several images, which the processor of a llava_onevision model"):
        step(folder, vision.mixed_rows(tmp_path, (1, 2)), tmp_path, implementation)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_transposed_experts_are_read_and_exported_as_qwen3_vl_has_them(vision_model, tmp_path, implementation):
    """Its published stacks are [experts, inputs, outputs], and transformers turns them as it loads."""
    folder = shutil.copytree(vision_model("qwen3_vl_moe"), tmp_path / "base")
    tensors = load_file(folder / "model.safetensors")
    published = {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}
    assert published["model.language_model.layers.0.mlp.experts.down_proj"].shape == (4, 16, 64)
    save_file(published, folder / "model.safetensors")
    job = folder, vision.mixed_rows(tmp_path), tmp_path, implementation
    assert_parity(*job, *step(*job)[:2])

    engine = tiny.make_engine(folder, model={"implementation": implementation})
    assert (engine.source.spec.transformers is None) == (implementation == "auto")
    engine.export(tmp_path / "run" / "model")
    tiny.assert_identical(load_file(tmp_path / "run" / "model" / "model.safetensors"), published)


def test_qwen_s_files_in_the_form_in_which_they_were_published(tmp_path):
    """The language model's keys are at the top of the config, and the budget has keys of its own."""
    folder = vision.make_model(tmp_path / "model", "qwen2_5_vl")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (folder / "config.json").write_text(json.dumps(text | config))
    images = json.loads((folder / "preprocessor_config.json").read_text())
    del images["size"]
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"min_pixels": 256, "max_pixels": 700}))
    job = folder, vision.mixed_rows(tmp_path), tmp_path, "auto"
    assert_parity(*job, *step(*job)[:2])
    sources = vision.source_of(folder), vision.source_of(folder, max_pixels=300)
    sizes = [len(vision.examples_of(source, job[1][:1], tmp_path)[0].images[0].at) for source in sources]
    assert sources[0].spec.transformers is None and sizes == [8, 2]


@pytest.mark.parametrize("family", [*vision.FAMILIES, *MORE])
def test_a_rank_without_an_image(vision_model, tmp_path, family):
    job = vision_model(family), vision.mixed_rows(tmp_path, (2, 0, 0, 0)), tmp_path, "auto"
    loss, gradients, images = on_ranks(partial(step, *job, recompute=True), job[0], workers=2)
    assert sorted(images) == [0, 2]
    assert_parity(*job, loss, gradients)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_vl", {"tp": 2, "pp": 2}),
        ("qwen2_5_vl", {"cp": 2, "workers": 4, "shards": 2}),
        ("gemma3", {"workers": 2, "shards": 1}),
        pytest.param("qwen3_5", {"tp": 2, "cp": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", {"pp": 2, "ep": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_vl_moe", {"tp": 2, "ep": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_vl_moe", {"pp": 2, "cp": 2, "ep": 2}, marks=pytest.mark.slow),
        pytest.param("internvl", {"tp": 2, "pp": 2}, marks=pytest.mark.slow),
        pytest.param("mistral3", {"tp": 2, "cp": 2}, marks=pytest.mark.slow),
        pytest.param("idefics3", {"tp": 2, "cp": 2}, marks=pytest.mark.slow),
        pytest.param("llava", {"pp": 2, "interleave": 2, "workers": 4}, marks=pytest.mark.slow),
    ],
)
def test_every_axis(vision_model, tmp_path, family, layout):
    job = vision_model(family), vision.mixed_rows(tmp_path), tmp_path, "auto"
    assert_parity(*job, *on_ranks(partial(step, *job), job[0], **layout)[:2])


@pytest.mark.parametrize(("family", "ours"), [(family, family != "gemma3") for family in vision.FAMILIES])
def test_images_are_packed_and_go_to_our_decoder_where_it_can(vision_model, tmp_path, family, ours):
    engine = tiny.make_engine(vision_model(family))
    engine.logprobs(vision.examples_of(engine.source, vision.mixed_rows(tmp_path), tmp_path))
    spec = engine.model.spec
    assert (spec.transformers is None, spec.packs, spec.shares_up_to) == (ours, True, None)
    assert spec.vision.bidirectional == (family == "gemma3")


@pytest.mark.parametrize(
    ("train", "parts"), [("none", set()), ("projector", {"connector"}), ("all", {"connector", "vision_model"})]
)
def test_what_is_trained(vision_model, tmp_path, train, parts):
    job = vision_model("idefics3"), vision.mixed_rows(tmp_path), tmp_path, "auto"
    loss, gradients, _ = step(*job, train=train)
    assert {name.split(".")[2] for name in gradients if name.startswith("vision.")} == parts
    assert_parity(*job, loss, gradients)


def pair_rows(folder):
    rows = vision.mixed_rows(folder)
    sides = {"chosen": [vision.answer("yes the cat")], "rejected": [vision.answer("no")]}
    return [{"prompt": row["messages"][:1], "images": row["images"], **sides} for row in rows]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("train", ["none", "all"])
def test_a_pair_s_image_goes_through_the_tower_once(vision_model, tmp_path, family, train):
    folder, rows = vision_model(family), pair_rows(tmp_path)
    engine, calls = tiny.make_engine(folder, vision={"train": train}), []
    pairs = vision.examples_of(engine.source, rows, tmp_path, "pair")
    engine.model.tower.register_forward_hook(lambda *_: calls.append(1))
    found = engine.logprobs(pairs)
    engine.forward_backward(with_column(pairs, "reference", found), PairwiseLoss(PreferenceConfig()))
    assert len(calls) == 5 * (1 if train == "none" else 2)  # a frozen tower's features serve both passes
    model, processor = zoo.oracle(folder), vision.processor(folder)
    for row, logprobs in zip(rows, found, strict=True):
        expected = [vision.plain_logprobs(model, processor, row, tmp_path, side) for side in ("chosen", "rejected")]
        torch.testing.assert_close(logprobs, torch.cat(expected), atol=1e-5, rtol=0)


def test_equal_placeholders_are_shared_only_for_the_same_image(vision_model, tmp_path):
    rows = vision.mixed_rows(tmp_path)
    one, other = vision.examples_of(vision.source_of(vision_model("llava")), [rows[0], rows[3]], tmp_path)
    start = one.sequences[0].target_positions[0]
    assert (one.sequences[0].tokens[:start] == other.sequences[0].tokens[:start]).all()
    assert len(pack([one, other], torch.device("cpu")).layout.images) == 2
    assert len(pack([one, one], torch.device("cpu")).layout.images) == 1


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("family", [*vision.FAMILIES, *MORE])
def test_greedy_replies(vision_model, tmp_path, family, implementation):
    folder, rows = vision_model(family), vision.mixed_rows(tmp_path)
    engine = tiny.make_engine(folder, model={"implementation": implementation}, frozen=True)
    prompts = vision.examples_of(engine.source, rows, tmp_path, "prompt")
    requests = [Request(prompt.tokens, 0, images=prompt.sequences[0].images) for prompt in prompts]
    sampling, model, processor = (
        SamplingConfig(temperature=0, max_new_tokens=5),
        zoo.oracle(folder),
        vision.processor(folder),
    )
    groups = engine.generate(requests, sampling)
    assert engine.generate([requests[0], requests[3]], sampling)[1][0].tokens == groups[3][0].tokens
    for row, (reply,) in zip(rows, groups, strict=True):
        pictures = [PIL.Image.open(tmp_path / name) for name in row["images"]]
        inputs = vision.plain_inputs(processor, row["messages"][:1], pictures, generate=True)
        # transformers cannot go on after a placeholder that has no image.
        ordinary = [*reply.tokens, model.config.image_token_id].index(model.config.image_token_id) + 1
        assert reply.tokens[:ordinary] == zoo.greedy(
            model, inputs["input_ids"][0].tolist(), len(reply.tokens[:ordinary]), **inputs
        )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_the_sampler_agrees_with_the_trainer_even_on_a_sampled_placeholder(
    vision_model, tmp_path, family, implementation
):
    engine = tiny.make_engine(vision_model(family), model={"implementation": implementation})
    prompts = vision.examples_of(engine.source, vision.mixed_rows(tmp_path), tmp_path, "prompt")
    requests = [Request(each.tokens, seed, images=each.sequences[0].images) for seed, each in enumerate(prompts)]
    replies = [
        reply for group in engine.generate(requests, SamplingConfig(samples=8, max_new_tokens=30)) for reply in group
    ]
    assert any(engine.source.spec.vision.placeholder in reply.tokens for reply in replies)
    asked = [(requests[reply.request], reply) for reply in replies]
    examples = [Example((TokenSequence.completing(r.prompt, reply.tokens, r.images),)) for r, reply in asked]
    sampled = torch.tensor([value for reply in replies for value in reply.logprobs])
    torch.testing.assert_close(torch.cat(engine.logprobs(examples)), sampled, atol=1e-4, rtol=0)
