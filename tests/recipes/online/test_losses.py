"""GRPO's variants and on-policy distillation, against TRL's trainers on the same replies."""

import pytest
import torch
from datasets import Dataset
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

import drivetrain
from drivetrain import InputError
from drivetrain.data.example import TokenSequence
from drivetrain.engine import model_setup
from tests.support import agents, peers, tiny, zoo
from tests.support.scorers import coarse

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = agents.prompts(4)
_SEQUENCE = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
VARIANTS = {
    "grpo": ({"beta": 0, "clip": 0.05}, {"epsilon": 0.05}),
    "grpo with KL": ({"beta": 0.3, "clip": 0.05}, {"beta": 0.3, "epsilon": 0.05}),
    "grpo by reply": (
        {"normalizer": "sequence", "scale_rewards": "batch", "mask_truncated": True, "clip": 0.05},
        {"loss_type": "grpo", "scale_rewards": "batch", "mask_truncated_completions": True, "beta": 0.04}
        | {"epsilon": 0.05},
    ),
    "dr_grpo": ({"clip": 0.005}, {"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon": 0.005}),
    "dapo": ({"clip": 0.05}, {"epsilon": 0.05, "epsilon_high": 0.28, "mask_truncated_completions": True}),
    "gspo": ({"beta": 0.1}, _SEQUENCE | {"epsilon": 3e-4, "epsilon_high": 4e-4, "beta": 0.1}),
    "cispo": ({"clip_high": 0.05}, {"loss_type": "cispo", "epsilon_high": 1.05}),
    "rloo": ({"beta": 0.5}, {"beta": 0.5}),
    "rloo without KL": ({"beta": 0}, {"beta": 0}),
}


@pytest.fixture
def run(online_config):
    shared = {"data.train": ROWS, "sampling.temperature": 0.7, "train.micro_tokens": 40}
    return lambda *changes: drivetrain.online(online_config, shared, peers.OPTIM, *changes)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_rounds_updates_equal_trls(run, talker, tmp_path, gradients, name, caplog):
    (ours, theirs), loss = VARIANTS[name], name.split()[0]
    reference = tiny.make_model(tmp_path / "other", seed=1) if loss == "rloo" and ours["beta"] else None
    settings = {"reward.function": coarse, "online.updates": 3, "train.steps": 3, "reference.source": reference}
    length = 4 if loss == "rloo" else 12  # TRL sums a reply's logprobs in fp32, and a long one's sum is off by 1e-5
    result = run(settings, {"preference": {"loss": loss} | ours, "sampling.max_new_tokens": length})
    first, last = result.metrics[0], result.metrics[2]
    assert f"The loss is {loss} (" in caplog.text
    assert (
        all(0 < first[key] < 1 for key in ("tied", "cut_off", "unscored")) and first["clipped"] == 0 < last["clipped"]
    )

    kind, trainer = (RLOOConfig, RLOOTrainer) if loss == "rloo" else (GRPOConfig, GRPOTrainer)
    sampling = {"num_generations": 3, "num_iterations": 3, "temperature": 0.7, "max_completion_length": length}
    trainer = trainer(
        tiny.oracle(talker),
        coarse,
        peers.arguments(kind, tmp_path, 12, 3, **sampling, **theirs),
        Dataset.from_list(ROWS),
    )
    trainer.eos_token_ids = [*range(0, tiny.VOCAB, 11), 2]
    if reference:
        trainer.ref_model.load_state_dict(tiny.oracle(reference).state_dict())
    peers.replay(trainer, result.folder, lambda ids: ids if loss == "rloo" else (ids, None, None))
    peers.assert_same_steps(result, gradients, trainer)


@pytest.mark.parametrize("chunked", [False, True])
def test_distillation_equals_trls(run, talker, tmp_path, gradients, monkeypatch, chunked):
    teacher = tiny.make_model(tmp_path / "teacher", "qwen2", hidden_size=48)
    if chunked:
        monkeypatch.setattr(model_setup, "logit_bytes", lambda *_: 4 * 8 * tiny.VOCAB * 3)
    result = run({"distill.teacher": teacher, "reward.function": [], "sampling.samples": 1, "train.steps": 1})
    assert "reward" not in result.metrics[0]
    settings = peers.arguments(DistillationConfig, tmp_path, 4, 1, temperature=0.7, max_completion_length=12)
    trainer = DistillationTrainer(tiny.oracle(talker), tiny.oracle(teacher), settings, Dataset.from_list(ROWS))
    peers.assert_same_steps(result, gradients, peers.replay(trainer, result.folder))


def sampled(folder, model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    for line in tiny.metrics(folder, "samples.jsonl"):
        prompt = tokenizer.apply_chat_template(line["prompt"], add_generation_prompt=True)["input_ids"]
        yield from (TokenSequence.completing(prompt, each["tokens"]) for each in line["completions"])


@pytest.mark.parametrize("kind", ["gemma2", "phi"])
def test_a_teacher_beside_a_reward_adds_its_divergence(run, talker, zoo_model, tmp_path, gradients, kind):
    """One teacher caps its logits, and the other's head has a bias."""
    settings = {"preference": {"loss": "grpo", "beta": 0}, "train.steps": 1}
    run(settings)
    both = run(settings, {"distill": {"teacher": zoo_model(kind), "weight": 0.5}, "run.dir": tmp_path / "both"})
    student, teacher, terms = tiny.oracle(talker), zoo.oracle(zoo_model(kind)), []
    for sequence in sampled(both.folder, talker):
        ids = torch.tensor(sequence.tokens[None]).long()
        own, theirs = ((m(ids).logits[0, sequence.target_positions] / 0.7).log_softmax(1) for m in (student, teacher))
        terms.append((own.exp() * (own - theirs.detach())).sum(1))
    (divergence := torch.cat(terms).mean()).backward()
    assert both.metrics[0]["distill"] == pytest.approx(divergence.item(), rel=1e-5)
    expected = {name: gradients[0][name] + 0.5 * grad for name, grad in tiny.oracle_gradients(student).items()}
    tiny.assert_gradients_match(gradients[1], expected)


def test_the_entropy_estimates_that_of_the_policy(run, talker):
    result, model, exact = run({"sampling.samples": 64, "train.steps": 1}), tiny.oracle(talker), []
    for sequence in sampled(result.folder, talker):
        logits = model(torch.tensor(sequence.tokens[None]).long()).logits[0, sequence.target_positions]
        exact.append(torch.distributions.Categorical(logits=logits.detach() / 0.7).entropy())
    assert result.metrics[0]["entropy"] == pytest.approx(torch.cat(exact).mean().item(), abs=0.06)


def test_distillation_resumes_within_a_round_and_nears_its_teacher(run, model_of, tmp_path):
    settings = {"distill.teacher": model_of("qwen3"), "reward.function": [], "online.updates": 2, "train.steps": 6}
    settings |= {"data.valid": agents.prompts(9)[4:], "lora.rank": 4, "optim": {"eps": 1e-8, "lr": 2e-2}}
    whole = run(settings, {"run.dir": tmp_path / "whole"})
    run(settings, {"run.stop_at": 3})
    tiny.assert_identical(tiny.stored_weights(run(settings).model), tiny.stored_weights(whole.model))
    assert whole.metrics[-1]["eval"]["loss"] < 0.9 * whole.metrics[0]["eval"]["loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"preference.loss": "distill"}, "needs distill.teacher"),
        ({"preference.loss": "ipo", "distill.teacher": "x"}, "not with ipo"),
        ({"preference.loss": "distill", "distill.teacher": "x", "preference.beta": 0.1}, "beta has no effect"),
        ({"preference.mask_truncated": True}, "mask_truncated has no effect on sigmoid"),
        ({"preference": {"loss": "cispo", "clip": 0.1}}, "clip has no effect on cispo"),
        ({"preference.loss": "rloo", "sampling.samples": 1}, "at least 2"),
        ({"reward.function": []}, "give reward.function"),
        ({"online.max_turns": 2}, "max_turns has no effect"),
    ],
)
def test_settings_that_contradict_the_loss_are_refused(run, changes, message):
    with pytest.raises(InputError, match=message):
        run(changes)
