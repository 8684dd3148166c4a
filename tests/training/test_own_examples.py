"""Each rank reads only its own examples and keeps only their scores, and the run is that of one process."""

from collections import Counter
from functools import partial
from itertools import chain
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import drivetrain
from drivetrain import InputError
from drivetrain.activity import current
from drivetrain.config.loading import load_config
from drivetrain.config.sections import PreferenceConfig
from drivetrain.data import microbatches
from drivetrain.data.corpus import indexed
from drivetrain.data.example import with_column
from drivetrain.data.row_cache.entry import Entry
from drivetrain.engine import rank_share
from drivetrain.engine.engine import Engine
from drivetrain.engine.losses import PairwiseLoss
from drivetrain.engine.scoring import with_reference
from drivetrain.recipes.pretrain.dataset import PretrainDataset
from drivetrain.recipes.registry import RECIPES
from drivetrain.training import start
from drivetrain.training.run import Run
from tests.support import corpora, tiny
from tests.support.marks import slow
from tests.support.ranks import on_ranks

TIMED = ("tokens_per_second", "mfu", "reward_accuracy")  # the last is the sign of a margin that starts at zero


@pytest.fixture
def cases(config, model_of, tmp_path):
    """A run of each kind. One of pretraining's samples has no target."""
    other, documents = model_of("qwen3", 1), corpora.documents(30)
    config |= {"train.steps": 2, "train.batch_size": 5, "train.micro_tokens": 150, "optim.lr": 1e-3, "optim.eps": 1e-4}
    pairs = {"data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pair_rows(15)), "data.split": "2,1"}
    corpus = corpora.write(tmp_path / "corpus", [*documents[:2], *[[0]] * 40, *documents[2:]])
    masks = {"train": corpus, "max_length": 16, "shuffle": False, "mask_eod": True, "isolate": True, "split": "8,2"}
    return {
        "sft": config | {"distill.teacher": other, "data.valid": config["data.train"]},
        "dpo": config | pairs | {"reference.source": other},
        "kto": config | pairs | {"reference.source": other},
        "pretrain": {key: value for key, value in config.items() if key != "data.train"}
        | {"data": masks | {"eod": 0}, "mtp.depth": 1, "distill.teacher": other},
    }


def assert_same_metrics(found, expected):
    def flat(line):
        return {
            key: value for key, value in (line | line.get("eval", {})).items() if key not in ("eval", "split", *TIMED)
        }

    for ours, theirs in zip(tiny.untimed(found), tiny.untimed(expected), strict=True):
        assert flat(ours) == pytest.approx(flat(theirs), rel=2e-4, abs=2e-5)


class Runs:
    """A job that takes some runs in turn. For each, it gives any error, and what each rank read and got scores for."""

    def __init__(self, runs):
        self.runs = runs

    def __call__(self, mesh):
        microbatches._GROUP, rank_share.PART_TOKENS, indexed._SCANNED = 1, 100, 1
        return [mesh.world.all_gather_object(self.run(*each, mesh)) for each in self.runs]

    def run(self, recipe, settings, mesh):
        reads, scored, error, current.step = Counter(), [], None, 0
        row, sample, scores, steps = Entry.example, PretrainDataset._trained, Engine._collect_scores, Run._next_batch

        def reading(function):
            return lambda self, number: reads.update([number] * in_steps) or function(self, number)

        def scoring(self, examples, counts, *rest):
            scored.extend([len(counts)] * in_steps)
            return scores(self, examples, counts, *rest)

        def next_batch(self):
            nonlocal in_steps
            in_steps = True
            return steps(self)

        def evaluate(self, function, original=Run._evaluate):
            nonlocal in_steps
            in_steps = False
            original(self, function)

        in_steps = False
        with (
            mock.patch.object(Entry, "example", reading(row)),
            mock.patch.object(PretrainDataset, "_trained", reading(sample)),
            mock.patch.object(Engine, "_collect_scores", scoring),
            mock.patch.multiple(Run, _next_batch=next_batch, _evaluate=evaluate),
        ):
            try:
                start.train(RECIPES[recipe], load_config(RECIPES[recipe].config, settings), None, mesh)
            except InputError as failure:
                error = str(failure)
        return error, mesh.dp_rank, reads, scored


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"workers": 2}, marks=pytest.mark.processes),
        slow({"workers": 4, "pp": 2}),
        slow({"workers": 4, "tp": 2}),
        slow({"workers": 4, "cp": 2}),
        slow({"workers": 6, "shards": 1}),
    ],
    ids=str,
)
def test_ranks_divide_the_reading_and_the_scores(cases, model, tmp_path, layout):
    documents = [[1] * 16] * 6 + [[1] * 8 + [9999] * 8] * 9
    bad = {"data.train": corpora.write(tmp_path / "bad", documents), "data.max_length": 16, "data.shuffle": False}
    bad |= {"model.source": model, "train.batch_size": 5, "train.steps": 2, "run.dir": tmp_path / "bad-run"}
    runs = [(name, case | {"run.dir": tmp_path / name}) for name, case in cases.items()] + [("pretrain", bad)]
    *good, failed = on_ranks(Runs([(name, case | {"parallel": layout}) for name, case in runs]), model, **layout)

    for (name, case), ranks in zip(cases.items(), good, strict=True):
        assert [error for error, *_ in ranks] == [None] * len(ranks)
        assert_same_metrics(tmp_path / name, drivetrain.train(name, case, {"run.dir": tmp_path / f"{name}-1"}).folder)
        replicas = {replica: (reads, scored) for _, replica, reads, scored in ranks}.values()
        assert all(set(reads.values()) <= {1} for reads, _ in replicas)
        read = Counter(chain(*(reads for reads, _ in replicas)))
        assert len(read) == 10 and (name == "kto" or read.total() == 10)  # kto also reads each one's predecessor
        assert {sum(each) for each in zip(*(scored for _, scored in replicas), strict=True)} == {5}
    assert len({error for error, *_ in failed}) == 1
    assert "token 96, has the token 9999" in failed[0][0] and "Step 1 is saved" in failed[0][0]


@pytest.mark.parametrize("name", ["dpo", slow("kto"), slow("pretrain")])
def test_a_held_out_set_in_parts_gives_the_metrics_of_the_whole(cases, tmp_path, monkeypatch, name):
    whole, sizes, run = drivetrain.train(name, cases[name], {"run.dir": tmp_path / "whole"}), [], Engine._run_passes
    monkeypatch.setattr(rank_share, "PART_TOKENS", 40)
    monkeypatch.setattr(
        Engine, "_run_passes", lambda self, part, *rest: sizes.append(len(part)) or run(self, part, *rest)
    )
    assert_same_metrics(drivetrain.train(name, cases[name]).folder, whole.folder)
    assert sizes[0] <= 2


def test_a_reference_elsewhere_needs_only_logprobs_of_a_list(model, model_of):
    policy, reference = tiny.make_engine(model), tiny.make_engine(model_of("llama", 1), frozen=True)
    pairs, proxy = tiny.random_examples(5, replies=2), mock.Mock(["logprobs"], logprobs=reference.logprobs)
    expected = with_column(pairs, "reference", reference.logprobs(pairs))
    for found, wanted in zip(with_reference(pairs, proxy, policy), expected, strict=True):
        assert torch.equal(found.columns["reference"], wanted.columns["reference"])


@pytest.mark.slow
def test_a_teacher_s_files_without_digests_teach_the_same(cases, tmp_path):
    config = cases["pretrain"] | {"distill.cache": tmp_path / "taught"}
    folder, with_digests = drivetrain.teach("pretrain", config), drivetrain.pretrain(config)
    for path in folder.glob("step-*"):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        save_file({name: load_file(path)[name].clone() for name in ("ids", "logprobs")}, path, metadata)
    without = drivetrain.pretrain(config, {"run.dir": tmp_path / "without"})
    tiny.assert_identical(tiny.stored_weights(without.model), tiny.stored_weights(with_digests.model))


def test_a_user_s_loop_gets_lists(config):
    @drivetrain.recipe(data="conversations")
    def reordering(config, run):
        for examples in run.steps():
            examples.reverse()
            run.update(examples + examples[:1], drivetrain.loss(per="token")(lambda logprobs, batch: -logprobs))

    assert drivetrain.train(reordering, config, {"train.steps": 1}).step == 1


def losses_of_halves(folders, mesh):
    """Those of a scored batch's halves, as the guard takes them to find a bad example, and those of plain lists."""
    policy, reference = tiny.make_engine(folders[0], mesh=mesh), tiny.make_engine(folders[1], frozen=True, mesh=mesh)
    pairs, loss = tiny.random_examples(7, replies=2), PairwiseLoss(PreferenceConfig())
    batches = with_reference(pairs, reference, policy), with_column(pairs, "reference", reference.logprobs(pairs))
    return [[policy.probe(part, loss)["loss"].item() for part in (b[:3], b[3:], b[3:][:1])] for b in batches]


@pytest.mark.slow
def test_a_part_of_a_batch_stays_with_its_scores(model, model_of):
    found, expected = on_ranks(partial(losses_of_halves, (model, model_of("llama", 1))), model, workers=3)
    assert found == pytest.approx(expected, rel=1e-5)
