import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

import drivetrain
from drivetrain.config.sections import SamplingConfig
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.generation import scheduler
from drivetrain.generation.request import Request
from drivetrain.generation.scheduler import Scheduler
from drivetrain.kernels.sampling import sample, uniforms
from tests.support import tiny
from tests.support.decoding import STOPS, decode, greedy, requests
from tests.support.marks import variants_and_kernels


@variants_and_kernels
def test_greedy_equals_transformers_while_slots_are_reused(model_of, variant, device):
    asked, plain = requests(9), tiny.oracle(model_of(variant))
    found = decode(tiny.make_engine(model_of(variant), device), asked, slots=4, temperature=0)
    assert found == {(request.seed, 0): greedy(plain, request.prompt, 20, STOPS) for request in asked}


@variants_and_kernels
def test_bf16_decoding_picks_what_fp32_finds_likeliest(model_of, variant, device):
    asked, plain = requests(40), tiny.oracle(model_of(variant))
    found = decode(tiny.make_engine(model_of(variant), device, precision="bf16"), asked, slots=24, temperature=0)
    regrets = []
    for request in asked:
        reply = found[request.seed, 0]
        scores = plain(torch.tensor([request.prompt + reply])).logits[0, len(request.prompt) - 1 : -1]
        regrets += (scores.max(1).values - scores[range(len(reply)), reply]).tolist()
    assert np.mean(np.array(regrets) == 0) > 0.9
    assert np.mean(regrets) < 0.005  # a token picked blindly would be 1.5 behind


def test_samples_depend_on_the_request_and_not_on_its_company(model, device):
    engine, asked = tiny.make_engine(model, device), requests(7)
    together = decode(engine, asked, samples=5, top_p=0.9)
    assert len({tuple(tokens) for tokens in together.values()}) > 30
    assert decode(engine, asked[::-1], slots=3, samples=5, top_p=0.9) == together
    assert decode(engine, asked, cache_tokens=100, samples=5, top_p=0.9) == together
    assert decode(engine, asked[3:4], samples=2, top_p=0.9).items() <= together.items()


def test_a_prompt_is_prefilled_once_for_all_its_samples(model, monkeypatch):
    seen, prefill = [], scheduler.prefill
    monkeypatch.setattr(
        scheduler, "prefill", lambda model, prompts: seen.extend(prompts.values()) or prefill(model, prompts)
    )
    assert len(decode(tiny.make_engine(model), requests(5), slots=3, samples=7)) == 35
    assert sorted(request.prompt for request in seen) == sorted(request.prompt for request in requests(5))


def test_a_free_slot_is_taken_at_once(model, monkeypatch):
    sizes, extend = [], Scheduler._extend
    monkeypatch.setattr(Scheduler, "_extend", lambda *a: sizes.append(len(a[1])) or extend(*a))
    decode(tiny.make_engine(model), requests(30), slots=4)
    assert sizes == sorted(sizes, reverse=True)
    assert sizes.count(4) >= len(sizes) - 20  # the last reply to start has up to 20 tokens


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_generation_follows_each_update(model, tmp_path, precision, device):
    def replies(engine):
        return [r.tokens for (r,) in engine.generate(requests(4), SamplingConfig(temperature=0, max_new_tokens=9))]

    engine, seen = tiny.make_engine(model, device, precision=precision, recompute=True), []
    for step in range(3):
        engine.forward_backward(tiny.random_examples(4, step), CrossEntropyLoss())
        engine.step()
        engine.export(tmp_path / "model")
        seen.append(replies(engine))
        fresh = tiny.make_engine(tmp_path / "model", device, precision=precision)
        assert seen[-1] == replies(fresh)
    assert seen[0] != seen[1] != seen[2]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (1.5, 7, 1), (1, 0, 0.6), (3, 0, 0.95), (0.8, 20, 0.7)]
)
@pytest.mark.usefixtures("kernels")
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, device):
    logits, count = 2 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0)), 20_000
    scores = TopKLogitsWarper(top_k or 300)(None, logits / temperature)
    expected = (TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores).softmax(1)[0]
    draws = (torch.arange(count, dtype=torch.float64, device=device) + 0.5) / count
    tokens, logprobs = sample(
        logits.to(device).expand(count, -1), draws, SamplingConfig(temperature=temperature, top_k=top_k, top_p=top_p)
    )
    shares = tokens.cpu().bincount(minlength=300) / count
    assert (shares - expected).abs().max() < 1.5 / count
    assert not shares[expected == 0].any()
    assert torch.allclose(logprobs.cpu(), (logits[0] / temperature).log_softmax(0)[tokens.cpu()], atol=1e-5)


@given(st.integers(0, 2**31), st.sampled_from([0.0, 1e-17, 0.5, 1 - 1e-16, 1.0]), st.floats(1e-9, 10))
def test_a_filtered_token_is_never_drawn(seed, draw, temperature):
    logits = 30 * torch.randn(1, 700, generator=torch.Generator().manual_seed(seed))
    token, _ = sample(
        logits, torch.tensor([draw], dtype=torch.float64), SamplingConfig(temperature=temperature, top_k=3)
    )
    assert token in logits.topk(3).indices


def test_uniforms_are_even_and_unrelated():
    draws = uniforms(*np.meshgrid(np.arange(300), np.arange(300)))
    assert np.abs(np.sort(draws.ravel()) - np.linspace(0, 1, draws.size)).max() < 0.006
    for shifted in (np.roll(draws, 1, 0), np.roll(draws, 1, 1)):
        assert abs(np.corrcoef(draws.ravel(), shifted.ravel())[0, 1]) < 0.012


def test_every_stop_token_counts_and_sampling_defaults_do_not(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=STOPS)
    (before,) = drivetrain.generate(folder, ["the cat"], samples=20, temperature=1.3, max_new_tokens=12)
    assert len({completion.tokens[-1] for completion in before if completion.stopped}) > 3
    for completion in before:
        assert not set(completion.tokens[:-1]) & set(STOPS)
        assert completion.stopped == (completion.tokens[-1] in [*STOPS, 2])
        assert completion.stopped or len(completion.tokens) == 12
    tiny.edit_json(folder / "generation_config.json", do_sample=False, temperature=0.1, top_k=1, repetition_penalty=9)
    assert drivetrain.generate(folder, ["the cat"], samples=20, temperature=1.3, max_new_tokens=12) == [before]


def test_a_row_s_seed_makes_it_independent_of_its_place(model):
    first, second, third, fourth = drivetrain.generate(
        model, [{"prompt": "a", "seed": 5}] * 2 + ["a"] * 2, max_new_tokens=8
    )
    assert first == second
    assert third != fourth
    assert drivetrain.generate(model, ["a"], max_new_tokens=8, seed=1) != drivetrain.generate(
        model, ["a"], max_new_tokens=8
    )


def test_the_context_limits_prompts_and_replies(model, cli):
    short = {"model.context_length": 40}
    ((reply,),) = drivetrain.generate(model, ["a"], max_new_tokens=10**12, temperature=0, settings=short)
    assert 0 < len(reply.tokens) < 40
    code, _, messages = cli("generate", model, short, "--prompt", "a b " * 40)
    assert (code, "the model takes 1 to 39" in messages) == (2, True)


def test_files_in_and_out(model, tmp_path, cli):
    rows = [{"prompt": "the cat " * 9}, {"prompt": [{"role": "user", "content": "a"}]}, {"prompt": "a"}]
    flags = {"input": tiny.write_jsonl(tmp_path / "in.jsonl", rows), "output": tmp_path / "out.jsonl", "samples": 2}
    code, printed, _ = cli("generate", model, flags, {"temperature": 0, "max-new-tokens": 6, "precision": "fp32"})
    lines = [json.loads(line)["completions"] for line in flags["output"].read_text().splitlines()]
    tokenizer, plain = AutoTokenizer.from_pretrained(model), tiny.oracle(model)
    for text, completions in zip(["the cat " * 9, "a", "a"], lines, strict=True):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        tokens = greedy(plain, prompt["input_ids"], 6, [0, 2])
        assert completions == [{"text": tokenizer.decode(tokens), "tokens": tokens, "stopped": False}] * 2
    assert code == 0
    assert re.fullmatch(r"generated 36 tokens in \d+\.\d+ s\n", printed)


def test_chat_remembers_until_it_is_cleared(model, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n\nwhy\n/clear\nthe cat\n/exit\nunread\n"))
    code, printed, _ = cli("generate", model, {"temperature": 0, "max-new-tokens": 5})
    history = [{"role": "user", "content": "the cat"}]
    first = drivetrain.generate(model, [history], temperature=0, max_new_tokens=5)[0][0].text
    history += [{"role": "assistant", "content": first}, {"role": "user", "content": "why"}]
    second = drivetrain.generate(model, [history], temperature=0, max_new_tokens=5)[0][0].text
    assert (code, printed) == (0, f"{first}\n{second}\n{first}\n")


@pytest.mark.usefixtures("kernels")
def test_damaged_weights_are_reported_and_not_sampled(model):
    engine = tiny.make_engine(model)
    engine.model.stages[0].norm.weight.data[0] = torch.nan
    for temperature in (0, 1):
        with pytest.raises(drivetrain.RunError, match="not finite"):
            decode(engine, requests(2), temperature=temperature, top_p=0.9)


@pytest.mark.hub
def test_greedy_text_equals_transformers_on_smollm():
    questions = ["What is the capital of France?", "Write a haiku about rain.", "Say hi.", "Is 91 a prime? Explain."]
    found = drivetrain.generate(tiny.SMOLLM, questions, samples=2, temperature=0, max_new_tokens=40, precision="fp32")
    tokenizer, plain = AutoTokenizer.from_pretrained(tiny.SMOLLM), tiny.oracle(tiny.SMOLLM)
    for question, completions in zip(questions, found, strict=True):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        expected = greedy(plain, prompt["input_ids"], 40, [2])
        for completion in completions:
            assert (completion.tokens, completion.text) == (
                expected,
                tokenizer.decode(expected, skip_special_tokens=True),
            )


@pytest.mark.parametrize("variant", ["llama", "qwen2"])
@pytest.mark.usefixtures("kernels")
def test_prompts_with_a_common_start_decode_as_they_do_alone(model_of, variant):
    engine, start = tiny.make_engine(model_of(variant)), list(range(20, 31))
    asked = [Request(start + request.prompt[: request.seed], request.seed) for request in requests(9)]
    assert decode(engine, asked, slots=4) == {key: v for each in asked for key, v in decode(engine, [each]).items()}
