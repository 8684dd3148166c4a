"""What a round translates and trains on, and the scores without references, with a scripted translator."""

import random
from collections import Counter
from itertools import permutations

import pytest
import sacrebleu

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset
from drivetrain.recipes.selfplay.examples import ExampleBuilder, Translated
from drivetrain.recipes.selfplay.loss import ReplyKind
from drivetrain.recipes.selfplay.translation.bridging import add_only_candidates
from drivetrain.recipes.selfplay.translation.consistency import consistency
from drivetrain.recipes.selfplay.translation.languages import direction, language
from drivetrain.recipes.selfplay.translation.pairs import record
from drivetrain.recipes.selfplay.translation.prompts import Draft, TranslationRequest
from drivetrain.recipes.selfplay.translation.tree import Tree
from tests.support.paths import PHRASES

pytest.importorskip("lingua")  # `make gpu-check` collects this file on machines without it
CODES = ["eng", "deu", "fra", "ces", "ita", "spa", "por", "nld"]


class Scripted:
    """A translator whose replies name their language and their sentence's number. It records what it is asked."""

    def __init__(self, reply=lambda request: f"{request.direction.target.iso} {request.text.split()[1]}"):
        self.reply, self.asked = reply, set()

    def __call__(self, requests):
        requests = list(requests)
        self.asked.update(requests)
        return {each: Draft(self.reply(each) if each.text else "") for each in requests}


def detect(text):
    return text[:3] or None


def config_of(*settings):
    given = {"model.source": PHRASES / "shape", "model.init": "random", "data.train": "mock"}
    return load_config(SelfplayConfig, given, {"translation.instructions": "{source}: {text}\n{target}:"}, *settings)


@pytest.fixture
def dataset(tmp_path):
    def make(codes, settings, lines=20):
        for name, first in (("mono", 0), ("cold", 1000)):
            (tmp_path / name).mkdir(exist_ok=True)
            for code in codes:
                texts = "".join(f"{code} {first + number}\n" for number in range(lines))
                (tmp_path / name / f"{language(code)}.txt").write_text(texts)
        cold = {"cold.data": tmp_path / "cold"} if "cold.directions" in settings else {}
        config = config_of({"data.train": tmp_path / "mono", "translation.languages": codes}, cold, settings)
        return SelfplayDataset(config, ModelSource(config.model))

    return make


def played(data, translate):
    """The first round's examples, and each one's role and text."""
    translated, builder = [], ExampleBuilder(data.config, data)
    for sentence in data.batch(1):
        trees = [Tree(sentence.text, each, sentence.seed) for each in sentence.directions]
        add_only_candidates(trees, translate, data.bridges, detect)
        translated.append(Translated(sentence, {tree.direction: record(tree, data.config.search) for tree in trees}))
    examples, decode = builder.of_round(translated, lambda pairs: []), data.reader.renderer.tokenizer.decode
    texts = [decode(each.sequences[0].tokens, skip_special_tokens=True).replace("\n", " ") for each in examples]
    return examples, [
        (ReplyKind(each.columns["role"].item()), text) for each, text in zip(examples, texts, strict=True)
    ]


def test_a_sentence_teaches_the_new_directions_and_its_own_language(dataset):
    data = dataset(CODES[:3], {"selfplay.sentences": 3, "data.shuffle": False, "cold.directions": "en-x,x-en"})
    lessons = played(data, translate := Scripted())[1][3:]
    assert lessons[:5] == [
        (ReplyKind.BACK, "English: eng 1 German: deu 1"),
        (ReplyKind.CHOSEN, "German: deu 1 French: fra 1"),
        (ReplyKind.BACK, "French: fra 1 German: deu 1"),
        (ReplyKind.BACK, "German: deu 0 English: eng 0"),
        (ReplyKind.BACK, "French: fra 0 English: eng 0"),
    ]
    assert sorted(lessons[5:]) == [
        (ReplyKind.CHOSEN, "French: fra 0 German: deu 0"),
        (ReplyKind.CHOSEN, "German: deu 0 French: fra 0"),
    ]
    assert {each.direction.group for each in translate.asked} == {"en-x", "x-en"}


@pytest.mark.parametrize("count", range(3, len(CODES) + 1))
def test_a_round_grows_with_the_languages_and_reaches_every_direction(dataset, count):
    sentences = 4 * count * (count - 1)
    settings = {"selfplay.sentences": sentences, "cold.directions": "en-x,x-en", "data.held_out": 0}
    data = dataset(CODES[:count], settings, lines=sentences)
    examples, lessons = played(data, translate := Scripted(lambda r: f"{r.direction.target.iso} {r.text[-12:]}"))
    assert len(translate.asked) == sentences * (count - 1)
    assert max(Counter(each.columns["tree"].item() for each in examples).values()) <= 3 * (count - 1)
    taught = {tuple(word[:-1] for word in text.split() if word.endswith(":")) for _, text in lessons}
    assert taught == set(permutations([language(code).name for code in CODES[:count]], 2))


def test_the_cold_start_s_lines_are_only_replayed(dataset):
    settings = {"selfplay": {"sentences": 12, "replay": 1.5}, "train.batch_size": 4, "cold.directions": "en-x,x-en"}
    data = dataset(CODES[:4], settings)
    examples, _ = played(data, translate := Scripted())
    assert all(int(request.text.split()[1]) < 1000 for request in translate.asked)
    step = ExampleBuilder(data.config, data).of_step(examples, 1)
    replayed = [each.sequences[0].tokens for each in step if each.columns["role"].item() == ReplyKind.REPLAY]
    assert len(replayed) == 1.5 * 4 * 3
    assert all("English" in data.reader.renderer.tokenizer.decode(tokens) for tokens in replayed)


def test_a_faulty_translation_is_on_neither_side_of_an_example(dataset):
    translate = Scripted(lambda request: f"{request.direction.target.iso.replace('fra', 'ita')} 7")
    lessons = played(dataset(CODES[:4], {"selfplay.sentences": 12}), translate)[1]
    assert lessons and not any("ita" in text for _, text in lessons)


def test_only_the_listed_directions_and_their_reverses_are_trained(dataset):
    data = dataset(CODES[:4], {"selfplay.sentences": 8, "translation.directions": "de-fr,de-cs"})
    taught = {tuple(word for word in text.split() if word.endswith(":")) for _, text in played(data, Scripted())[1]}
    assert taught == {(f"{a}:", f"{b}:") for other in ("French", "Czech") for a, b in permutations(["German", other])}


@pytest.mark.parametrize(
    ("codes", "settings", "pivot", "bridged"),
    [
        (CODES[:3], {}, "en", ["de-fr", "fr-de"]),
        (CODES[:3], {"cold.directions": "de-all,all-de"}, "de", ["en-fr", "fr-en"]),
        (CODES[:3], {"cold.directions": "en-x,x-en,de-fr"}, "en", ["fr-de"]),
        (CODES[:3], {"cold.directions": "all"}, "en", []),
        (CODES[:3], {"selfplay.pivot": "fr"}, "fr", ["de-en", "en-de"]),
        (CODES[1:4], {}, None, []),
        (CODES[1:4], {"cold.directions": "cs-all,all-cs"}, "cs", ["de-fr", "fr-de"]),
    ],
)
def test_the_pivot_follows_the_cold_start(dataset, codes, settings, pivot, bridged):
    assert dataset(codes, settings).bridges == {direction(*each.split("-")): language(pivot) for each in bridged}


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_has_each_sentence_once_but_for_those_held_out(dataset, seed):
    rng = random.Random(seed)
    lines, wanted = 2 * rng.randint(2, 60), 3 * rng.randint(0, 6)
    held = min(wanted // 3, lines // 10)
    settings = {"data": {"held_out": wanted, "shuffle": seed % 2 == 0}, "train.seed": seed}
    data = dataset(CODES[:3], settings | {"selfplay.sentences": 6 * (lines - held)}, lines)
    kept, used = {request.text for request in data.held_out}, Counter(each.text for each in data.batch(1))
    assert len(kept) == 3 * held and len(data.held_out) == 6 * held and data.batches_per_epoch == 0.5
    assert used == {f"{code} {n}": 2 for code in CODES[:3] for n in range(lines) if f"{code} {n}" not in kept}


@pytest.mark.parametrize(
    ("settings", "searches"),
    [
        ({}, False),
        ({"search.trees": 9, "preference.nll_weight": 2, "sampling.max_new_tokens": 9}, False),
        ({"selfplay.search": False, "search.expansions": 2}, False),
        ({"selfplay.search": True}, True),
        ({"search.expansions": 2}, True),
        ({"search.preset": "paper"}, True),
        ({"preference.beta": 0.5}, True),
        ({"sampling.samples": 4}, True),
        ({"selfplay.reference": "start"}, True),
        ({"preference.nll_weight": 0, "selfplay.back_translation": 0}, True),
    ],
)
def test_a_setting_that_needs_the_search_turns_it_on(settings, searches):
    config = config_of(settings)
    assert config.selfplay.search == searches
    assert load_config(SelfplayConfig, config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 2e-5),
        ({"lora.rank": 2}, 2e-4),
        ({"selfplay.search": True, "preference.weight": 0}, 2e-5),
        ({"selfplay.search": True}, 1e-6),
        ({"search.preset": "paper", "lora.rank": 2}, 1e-5),
        ({"optim.lr": 1e-6}, 1e-6),
    ],
)
def test_the_default_rate_is_that_of_sft_unless_pairs_are_trained_on(settings, rate):
    assert config_of(settings).optim.lr == rate


def test_a_search_setting_is_refused_where_the_search_is_off():
    with pytest.raises(InputError, match=r"search\.width has no effect with selfplay\.search = false"):
        config_of({"selfplay.search": False, "search.width": 3})


@pytest.mark.parametrize("preset", ["paper", "original"])
def test_the_presets_search_one_direction_for_each_sentence_and_hold_none_out(dataset, preset):
    data = dataset(CODES[:3], {"search.preset": preset, "selfplay.sentences": 6})
    assert [each.directions for each in data.batch(1)] == [(each,) for each in data.directions] and not data.held_out


def test_consistency_is_sacrebleu_s_chrf_and_a_copy_earns_none():
    de_fr, texts = direction("de", "fr"), ["deu Ein Hund läuft.", "deu Zwei Kinder spielen."]
    table = {
        "deu-fra": {texts[0]: "fra Un chien court.", texts[1]: "fra Des enfants."},
        "fra-deu": {"fra Un chien court.": "deu Ein Hund rennt.", "fra Des enfants.": "deu Kinder."},
        "deu-eng": {texts[0]: "eng A dog runs.", texts[1]: "eng Two children play."},
        "eng-fra": {"eng A dog runs.": "fra Un chien court.", "eng Two children play.": "fra Deux enfants jouent."},
    }
    requests, bridges = [TranslationRequest(text, de_fr) for text in texts], {de_fr: language("en")}
    translate = Scripted(lambda r: table[f"{r.direction.source.iso}-{r.direction.target.iso}"][r.text])
    there, back, through = (list(table[name].values()) for name in ("deu-fra", "fra-deu", "eng-fra"))
    assert consistency(requests, translate, bridges, detect) == {
        "round_trip": pytest.approx(sacrebleu.corpus_chrf(back, [texts]).score),
        "agreement": pytest.approx(sacrebleu.corpus_chrf(there, [through]).score),
    }
    copies = Scripted(lambda request: request.text)
    assert consistency(requests, copies, bridges, detect) == {"round_trip": 0, "agreement": 0}
    assert list(consistency(requests, translate, {}, detect)) == ["round_trip"]
