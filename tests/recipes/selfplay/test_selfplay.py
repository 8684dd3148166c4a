"""Self-play from end to end, on the example's tiny model, and the commands around it."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
import sacrebleu
import torch
from transformers import AutoTokenizer

import drivetrain
from drivetrain.config.loading import load_config
from drivetrain.errors import InputError, RunError
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.translation.translator import TreeSearch
from drivetrain.training.folder import RunFolder
from drivetrain.training.memory_checkpoint import MemoryCheckpoint
from drivetrain.training.monitoring import clock
from tests.support import tiny
from tests.support.marks import slow
from tests.support.paths import EXAMPLE, FOLDERS, PHRASES, SAVED


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    return drivetrain.selfplay(*EXAMPLE, {"run.dir": tmp_path_factory.mktemp("played"), "selfplay.rounds": 2}).folder


@pytest.fixture
def short(played, tmp_path):
    """Two rounds of three steps, from the example's cold start."""
    return FOLDERS | {
        "model.source": played / "cold",
        "data.max_rows": 8,
        "cold": {"epochs": 0, "max_rows": 8, "directions": "en-x"},
        "selfplay": {"rounds": 2, "sentences": 12, "targets": "one"},
        "search": {"scorer": "chrf", "trees": 5, "expansions": 2},
        "sampling": {"max_new_tokens": 16, "temperature": 1.0},
        "train": {"batch_size": 4, "precision": "fp32", "device": "cpu"},
        "optim.lr": 1e-3,
        "run.dir": tmp_path / "run",
    }


@pytest.fixture
def plain(short):
    """The same with no search, and each sentence in all languages."""
    own = {"search": {"trees": 5}, "sampling": {"max_new_tokens": 16}, "selfplay": {"rounds": 2, "sentences": 12}}
    return short | own | {"data.max_rows": 20, "cold": {"epochs": 0, "max_rows": 8, "directions": "en-x,x-en"}}


def evaluations(folder):
    return [line["eval"] for line in tiny.metrics(folder) if "eval" in line]


def saved_pairs(folder, number):
    return tiny.metrics(folder, f"pairs/round-{number:04}.jsonl")


def test_the_example_learns_a_pair_that_it_has_no_parallel_text_for(played):
    scores = [{name: each["chrf"] for name, each in line["groups"].items()} for line in evaluations(played)]
    assert scores[0]["x-x"] < 30 and scores[-1]["x-x"] > scores[0]["x-x"] + 30
    assert min(each[name] for each in (scores[0], scores[-1]) for name in ("en-x", "x-en")) > 90
    assert [line["step"] for line in tiny.metrics(played) if "loss" in line] == list(range(1, 41))
    assert len(tiny.metrics(played / "cold-start")) == 300 and not (played / "cold-start/checkpoints").exists()


def test_each_evaluation_names_the_weights_that_are_kept_and_searched_with(played):
    lines, settings = evaluations(played), {"precision": "fp32", "sampling.max_new_tokens": 24}
    assert [line["round"] for line in lines] == [0, 1, 2] and len({line["weights"] for line in lines}) == 3
    assert [drivetrain.trees(played, number)[0]["weights"] for number in (1, 2)] == [e["weights"] for e in lines[:2]]
    for name, line in (("cold", lines[0]), ("model", lines[-1]), ("best", max(lines, key=lambda each: each["chrf"]))):
        result = drivetrain.evaluate(played / name, PHRASES / "valid", settings=settings)
        assert result.weights == line["weights"] and len(line["directions"]) == 6
        assert {way: result.scores[way] for way in line["directions"]} == line["directions"]


def test_translations_are_those_of_transformers_whatever_the_model_s_sampling_defaults(played, tmp_path):
    folder = shutil.copytree(played / "model", tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", do_sample=True, temperature=5.0, repetition_penalty=9.0)
    german, french = ((PHRASES / f"valid/{code}.txt").read_text().splitlines() for code in ("deu_Latn", "fra_Latn"))
    model, tokenizer, expected = tiny.oracle(played / "model"), AutoTokenizer.from_pretrained(folder), []
    for text in german:
        prompt = torch.tensor([tokenizer.encode(f"German: {text}\nFrench:")])
        said = model.generate(prompt, do_sample=False, max_new_tokens=24)[0, prompt.shape[1] :]
        expected.append(tokenizer.decode(said, skip_special_tokens=True).strip())
    settings = {"precision": "fp32", "sampling.max_new_tokens": 24}
    assert drivetrain.translate(folder, german, source="de", target="fra_Latn", settings=settings) == expected
    found = evaluations(played)[-1]["directions"]["deu_Latn-fra_Latn"]["chrf"]
    assert found == pytest.approx(sacrebleu.corpus_chrf(expected, [french]).score)


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ({"workers": 2}, {}),
        pytest.param(
            {"tp": 2, "pp": 2},
            {"selfplay": {"rounds": 1, "reference": "start"}, "search.expansions": 1, "lora.rank": 2},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_layout_gives_the_pairs_and_losses_of_one_process(short, tmp_path, layout, more):
    alone = drivetrain.selfplay(short, more).folder
    spread = drivetrain.selfplay(short, more, {"parallel": layout, "run.dir": tmp_path / "spread"}).folder
    for number in (1,) if more else (1, 2):
        assert saved_pairs(alone, number) == saved_pairs(spread, number) != []
    assert evaluations(alone)[0] == evaluations(spread)[0]
    for one, other in zip(*([m for m in tiny.metrics(f) if "loss" in m] for f in (alone, spread)), strict=True):
        assert one["loss"] == other["loss"] or one["loss"] == pytest.approx(other["loss"], rel=1e-3)
    assert (spread / "adapter").exists() == bool(more)


def test_without_a_search_two_workers_give_the_translations_and_losses_of_one(plain, tmp_path):
    alone = drivetrain.selfplay(plain)
    spread = drivetrain.selfplay(plain, {"parallel.workers": 2, "run.dir": tmp_path / "spread"})
    for number in (1, 2):
        found, expected = ([tree["best"] for tree in drivetrain.trees(run.folder, number)] for run in (spread, alone))
        assert found == expected and len(found) == 24
    found, expected = ([line["loss"] for line in run.metrics if "loss" in line] for run in (spread, alone))
    assert found == pytest.approx(expected, rel=1e-4) and evaluations(alone.folder)[0] == evaluations(spread.folder)[0]


def test_dropout_reaches_the_rounds_after_a_cold_start_which_can_have_its_own(plain, tmp_path):
    def first_losses(name, settings):
        cold = {"cold": {"steps": 1, "optim": {"lr": 0}}, "selfplay.rounds": 1, "run.stop_at": 1}
        folder = drivetrain.selfplay(plain, cold, settings, {"run.dir": tmp_path / name}).folder
        return tiny.metrics(folder / "cold-start")[0]["loss"], tiny.metrics(folder)[1]["loss"]

    neither, both = first_losses("neither", {}), first_losses("both", {"model.dropout": 0.3})
    assert both[0] > neither[0] and both[1] != neither[1]
    assert first_losses("rounds", {"model.dropout": 0.3, "cold.dropout": 0}) == (neither[0], both[1])


def test_without_references_the_best_model_is_the_most_consistent(plain, capsys):
    del plain["data.valid"]
    run = drivetrain.selfplay(plain, {"data.max_rows": 100, "selfplay.rounds": 3, "optim.lr": 2e-3})
    lines = evaluations(run.folder)
    best, settings = max(lines, key=lambda line: line["round_trip"]), {"sampling.max_new_tokens": 24}
    chosen, cold = (drivetrain.evaluate(run.folder / n, PHRASES / "valid", settings=settings) for n in ("best", "cold"))
    assert chosen.weights == best["weights"] and chosen.scores["all"]["chrf"] > cold.scores["all"]["chrf"]
    assert "chrf" not in best and best["agreement"] > lines[0]["agreement"]
    assert "The validation round trip went from" in capsys.readouterr().err
    assert "Round trip" in (run.folder / "report.html").read_text()


@pytest.mark.slow
def test_a_separate_reference_is_the_cold_start_s_model(short, tmp_path):
    more = {"selfplay": {"rounds": 1, "reference": "start"}, "cold": {"epochs": 1, "optim": {"lr": 1e-3}}}
    alone = drivetrain.selfplay(short, more)
    apart = drivetrain.selfplay(short, more, {"reference.workers": 1, "run.dir": tmp_path / "apart"})
    for found, expected in zip(*([m for m in run.metrics if "loss" in m] for run in (apart, alone)), strict=True):
        assert (found["loss"], found["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=1e-4)


def test_transformers_backbone_gives_the_pairs_and_losses_of_our_decoder(short, tmp_path):
    short |= {"selfplay": {"rounds": 1, "sentences": 12}}
    ours = drivetrain.selfplay(short).folder
    theirs = drivetrain.selfplay(short, {"model.implementation": "transformers", "run.dir": tmp_path / "other"}).folder
    assert saved_pairs(ours, 1) == saved_pairs(theirs, 1) != []
    found, expected = ([line["loss"] for line in tiny.metrics(each) if "loss" in line] for each in (theirs, ours))
    assert found == pytest.approx(expected, rel=1e-3)


def test_verify_and_inspect_take_self_play(short):
    assert drivetrain.verify("selfplay", short, {"parallel.cp": 2}).steps == 2 and not short["run.dir"].exists()
    with pytest.raises(RunError, match="nothing to compare"):
        drivetrain.verify("selfplay", short, {"sampling.max_new_tokens": 1, "cold.steps": 1})
    assert any(drivetrain.inspect("selfplay", short, {"cold.steps": 1})[0]["targets"])
    tokenizer, shown = AutoTokenizer.from_pretrained(short["model.source"]), drivetrain.inspect("selfplay", short)
    assert [re.sub(":.*", "", tokenizer.decode(each["tokens"])).split() for each in shown] == [
        ["German", "English"], ["German", "French"], ["English", "German"],
    ]  # fmt: skip


class Killed(BaseException):
    pass


def die(*arguments):
    raise Killed


@pytest.mark.parametrize("more", [{}, slow({"selfplay.reference": "start", "lora.rank": 2})])
def test_a_run_resumes_in_the_cold_start_in_a_search_and_between_updates(short, tmp_path, monkeypatch, more):
    config = short | more | {"cold.steps": 3, "cold.optim.lr": 1e-4, "run.save_every": 2}
    config["cold"] = {key: value for key, value in short["cold"].items() if key != "epochs"}
    whole, grow, sizes = drivetrain.selfplay(config, {"run.dir": tmp_path / "whole"}).folder, TreeSearch.__call__, []

    def dying(self, engine, trees, seed):
        sizes.append(len(trees))
        if len(sizes) in (2, 7):
            raise Killed
        return grow(self, engine, trees, seed)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("drivetrain.engine.engine.Engine.export", die)
        drivetrain.selfplay(config)
    monkeypatch.setattr(TreeSearch, "__call__", dying)
    with pytest.raises(Killed):
        drivetrain.selfplay(config)
    with (short["run.dir"] / "trees/round-0001.jsonl").open("a") as file:
        file.write('{"weights": "torn')
    with pytest.raises(InputError, match=r"search.expansions was 2 and is now 3"):
        drivetrain.selfplay(config, {"search.expansions": 3})
    assert drivetrain.selfplay(config, {"run.stop_at": 1}).model is None
    with pytest.raises(Killed):
        drivetrain.selfplay(config)
    resumed = drivetrain.selfplay(config).folder

    assert sizes == [5, 5, 5, 2, 5, 5, 2, 2]  # only the groups that were cut short are grown again
    assert tiny.untimed(resumed) == tiny.untimed(whole)
    for file in (
        "model/model.safetensors",
        "trees/round-0002.jsonl",
        "pairs/round-0001.jsonl",
        "samples.jsonl",
    ):
        assert (resumed / file).read_bytes() == (whole / file).read_bytes()


def test_without_a_search_a_run_resumes_while_translating_and_between_updates(plain, tmp_path, monkeypatch):
    whole, grow, sizes = drivetrain.selfplay(plain, {"run.dir": tmp_path / "whole"}).folder, TreeSearch.__call__, []

    def dying(self, engine, trees, seed):
        sizes.append(len(trees))
        if len(sizes) == 3:
            raise Killed
        return grow(self, engine, trees, seed)

    monkeypatch.setattr(TreeSearch, "__call__", dying)
    with pytest.raises(Killed):
        drivetrain.selfplay(plain)
    assert drivetrain.selfplay(plain, {"run.stop_at": 2}).model is None
    resumed = drivetrain.selfplay(plain).folder
    assert sizes == [4] * 13  # a sentence's two trees stay together, and one group is grown twice
    assert tiny.untimed(resumed) == tiny.untimed(whole) and not (resumed / "pairs").exists()
    for file in ("model/model.safetensors", "trees/round-0001.jsonl", "trees/round-0002.jsonl"):
        assert (resumed / file).read_bytes() == (whole / file).read_bytes()


def test_a_run_of_the_first_release_goes_on_as_it_began(tmp_path, monkeypatch):
    """Every later release must pass this with the saved files as they are. They end in the middle of a round."""
    monkeypatch.chdir(shutil.copytree(SAVED / "selfplay", tmp_path / "saved"))
    with pytest.raises(InputError, match=r'selfplay\.targets was "one" and is now "all"'):
        drivetrain.selfplay("selfplay.toml", {"selfplay.targets": "all"})
    drivetrain.selfplay("selfplay.toml", {"run.stop_at": 4})
    found, expected = drivetrain.selfplay("selfplay.toml").metrics, tiny.metrics(tmp_path / "saved", "whole.jsonl")
    assert [line["loss"] for line in found] == pytest.approx([line["loss"] for line in expected], rel=1e-4)


def test_a_run_of_the_first_release_keeps_its_search_and_its_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED / "selfplay", tmp_path / "saved"))
    given = {"model.source": "source", "data.train": "text", "run.dir": "run"}
    record = Path("run/config.json")
    record.write_text(record.read_text().replace('"lr": 0.001', '"lr": 1e-06'))  # that release's default
    old, new = (RunFolder(load_config(SelfplayConfig, given, {"run.dir": name})).config for name in ("run", "new"))
    assert (old.selfplay.search, old.optim.lr) == (True, 1e-6) and (new.selfplay.search, new.optim.lr) == (False, 2e-5)


def test_the_interval_between_saves_counts_on_no_copy_in_memory(short, monkeypatch):
    """Nearly all of its steps are within a round, which such a copy cannot hold."""
    has_copy = []
    monkeypatch.setattr(MemoryCheckpoint, "cost", lambda *arguments: 0.001)
    monkeypatch.setattr(clock, "save_interval", lambda *arguments: has_copy.append(arguments[-1]) or 1000)
    drivetrain.selfplay(short, {"train.steps": 2, "search.expansions": 0})
    assert has_copy == [False, False]


def test_a_start_that_saved_no_work_leaves_no_model_to_be_taken_for_the_cold_start(short, played, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(TreeSearch, "__call__", die)
        drivetrain.selfplay(short)
    change = {"model.source": played / "model", "cold.steps": 1, "cold.optim.lr": 0, "train.steps": 1}
    folder = drivetrain.selfplay(short, change).folder
    assert evaluations(folder)[0]["weights"] == evaluations(played)[-1]["weights"] and (folder / "cold").exists()


def test_a_round_without_pairs_is_reported_and_survived(short, cli, monkeypatch):
    grow, calls = TreeSearch.__call__, iter(range(99))

    def barren_at_first(self, *arguments):
        trees, tokens = grow(self, *arguments)
        return [tree | {"pairs": [], "best": None} for tree in trees] if next(calls) < 3 else trees, tokens

    monkeypatch.setattr(TreeSearch, "__call__", barren_at_first)
    flat = {f"{k}.{n}": v for k, table in short.items() if isinstance(table, dict) for n, v in table.items()}
    code, _, said = cli("selfplay", {k: v for k, v in short.items() if not isinstance(v, dict)} | flat)
    assert code == 0 and "round 1 gave no pairs" in said and "round 1 changed nothing" in said
    assert "round 2 gave" not in said and "round 2 changed nothing" not in said
    assert [line["loss"] is None for line in tiny.metrics(short["run.dir"]) if "loss" in line] == [True] * 3 + [
        False
    ] * 3


def test_a_run_that_learns_nothing_fails_and_one_that_changes_no_translation_says_so(short, model, tmp_path, capsys):
    with pytest.raises(RunError, match="nothing was learned: in 2 rounds"):
        drivetrain.selfplay(short, {"model.source": model, "sampling.max_new_tokens": 2})
    assert {node["fault"] for tree in drivetrain.trees(short["run.dir"]) for node in tree["nodes"]} <= {
        "cut off",
        "empty",
    }
    drivetrain.selfplay(short, {"optim.lr": 1e-7, "selfplay.rounds": 1, "run.dir": tmp_path / "timid"})
    assert "round 1 changed the weights, but not one translation" in capsys.readouterr().err


@pytest.mark.parametrize("chat", [False, True])
def test_dpo_on_the_saved_pairs_takes_the_same_step(short, talker, tmp_path, chat):
    """The rest of self-play's loss is turned off. A random model has only faulty candidates, so it takes the preset."""
    shared = {"model.source": talker if chat else short["model.source"], "optim.lr": 1e-3, "train.steps": 1}
    shared |= {"preference": {"loss": "sppo", "nll_weight": 0.5}, "train.precision": "fp32", "train.batch_size": 99}
    own = {
        "selfplay": {"back_translation": 0, "replay": 0, "passes": 1},
        "search.preset": "paper" if chat else "default",
    }
    folder = drivetrain.selfplay(short, shared, own, {"search.depth": 0}).folder
    rows = {"data.train": folder / "pairs", "run.dir": tmp_path / "dpo"}
    ours, theirs = tiny.metrics(folder)[1], tiny.metrics(drivetrain.dpo(shared, rows).folder)[0]
    for key in ("loss", "grad_norm", "chosen_nll", "tokens"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-4)


def test_the_cold_start_reads_the_original_s_rows(short, tmp_path):
    rows = [
        {"instruction": "Translate.", "input": "Hund", "output": "dog"},
        {"context": "Translate.", "input": "Katze", "output": "cat"},
        {"translation": {"deu_Latn": "Baum", "fra_Latn": "arbre"}},
    ]
    cold = {"data": tiny.write_jsonl(tmp_path / "cold.jsonl", rows), "steps": 1, "directions": "all"}
    folder = drivetrain.selfplay(short, {"cold": cold, "train.steps": 1, "translation.directions": "en-de"}).folder
    tokenizer = AutoTokenizer.from_pretrained(folder / "cold")
    targets = sum(len(tokenizer.encode(reply)) + 1 for reply in ("dog", "cat", " Baum", " arbre"))
    assert tiny.metrics(folder / "cold-start")[0]["targets"] == targets
    trained = ["deu_Latn-eng_Latn", "deu_Latn-fra_Latn", "eng_Latn-deu_Latn", "fra_Latn-deu_Latn"]
    assert list(evaluations(folder)[0]["directions"]) == trained


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"translation.languages": "en,de"}, "through a third language, but there are only deu_Latn and eng_Latn"),
        ({"translation.languages": "en,de,xx"}, "translation.languages: unknown language code 'xx'"),
        ({"translation.languages": "en,de,it"}, "data.train has no text in ita_Latn"),
        ({"translation.languages": "en,de,it", "translation.directions": "en-x"}, "data.valid has no sentence in both"),
        ({"translation.instructions": "{text} in {language}"}, "an instruction needs"),
        (
            {"translation.instructions": "{text} {target}" + " x" * 300, "data.max_length": 999},
            "valid:1: with its instruction it has",
        ),
        ({"selfplay.pivot": "it"}, "selfplay.pivot: ita_Latn is not among the run's languages"),
        ({"search.direct": 1}, "direct compares two languages"),
        ({"search.scorer": "meteor"}, "expected one of embedding"),
        ({"search.scorer": "comet:./missing"}, "the scorer comet:./missing"),
        ({"selfplay.rounds": 2, "train.steps": 5}, "not both"),
        ({"reference.offload": True}, "the reference settings need"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(short, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        drivetrain.selfplay(short, change)
    assert not short["run.dir"].exists()


def test_translate_writes_a_line_for_each_line(played, cli, tmp_path, monkeypatch):
    text = "\ufeffThe dog sleeps in the garden.\r\n\r\n  The cat\u2028plays.\r\nThe dog sleeps in the garden."
    (source := tmp_path / "in.txt").write_bytes(text.encode())
    command = "translate", played / "cold", {"from": "en", "to": "de", "max-new-tokens": 24}
    assert cli(*command, {"input": source, "output": tmp_path / "out.txt"})[:2] == (0, "")
    lines = (written := (tmp_path / "out.txt").read_text()).splitlines()
    assert len(lines) == 4 and [lines[0], lines[1], lines[3]] == ["Der Hund schläft im Garten.", "", lines[0]]

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert cli(*command)[:2] == (0, written)
    monkeypatch.setattr("sys.stdin", typed := io.StringIO("The dog sleeps in the garden.\n" + "x " * 300 + "\n\n"))
    typed.isatty = lambda: True
    code, shown, said = cli(*command)
    assert (code, shown) == (0, f"{lines[0]}\n\n") and "the model takes 255" in said

    for flags, message in (({"output": source}, "overwrite the input"), ({"to": "eng"}, "both English")):
        code, _, said = cli(*command, {"input": source} | flags)
        assert code == 2 and message in said


def test_search_beats_greedy_decoding_and_its_trees_can_be_seen(played, cli, tmp_path):
    cold, quick = played / "cold", {"search.scorer": "chrf", "max-new-tokens": 24}
    flags = quick | {"data": PHRASES / "valid", "against": cold, "directions": "de-fr,en-de", "scorers": "bleu"}
    code, shown, _ = cli("evaluate", cold, "--search", "--json", flags)
    assert code == 0 and json.loads(shown)["intervals"]["x-x"]["chrf"][0] > 50
    table = cli("evaluate", cold, "--search", flags)[1]
    assert re.search(r"\nx→x +\d+\.\d +\+\d\d\.\d \[\+\d+\.\d, \+\d+\.\d\]\*", table) and "chrF2|nrefs:1" in table
    assert re.search("BLEU +sentence_bleu", table)

    (source := tmp_path / "in.txt").write_text("Der Hund schläft im Garten.\n[red]\x1b[2J 42\n")
    flags = quick | {"from": "de", "to": "fr", "input": source, "trees": tmp_path / "trees.jsonl"}
    assert cli("translate", cold, "--search", flags)[1].startswith("Le chien dort dans le jardin.\n")
    shown = cli("trees", tmp_path / "trees.jsonl")[1]
    assert "[bridge, best] Le chien dort" in shown and "chosen" in shown and "[red]\\x1b[2J 42" in shown
    assert cli("trees", played, {"round": 1, "count": 2})[1].count("── ") == 2
    assert "has the trees of rounds 1 to 2" in cli("trees", played, {"round": 3})[2]
