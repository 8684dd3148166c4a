"""The tree search and its pairs, against cases worked by hand with a scripted translator."""

import math
import random

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st

from drivetrain.commands.config import TranslateConfig
from drivetrain.config.loading import load_config
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.packing import pack
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.selfplay.config import SelfplayConfig, SelfplayPreferenceConfig, SelfplayRoundConfig
from drivetrain.recipes.selfplay.loss import ReplyKind, SelfplayLoss
from drivetrain.recipes.selfplay.scorers.lexical import chrf
from drivetrain.recipes.selfplay.scorers.scorer import Scorer
from drivetrain.recipes.selfplay.search_config import TreeSearchConfig
from drivetrain.recipes.selfplay.translation.languages import direction, find_language, languages
from drivetrain.recipes.selfplay.translation.pairs import best_text, pairs
from drivetrain.recipes.selfplay.translation.prompts import Draft
from drivetrain.recipes.selfplay.translation.search import Searcher
from drivetrain.recipes.selfplay.translation.tree import Node, Tree

pytest.importorskip("lingua")  # `make gpu-check` collects this file on machines without it
DE_FR = direction("de", "fr")


def preset(name, **changes):
    return load_config(TranslateConfig, {"model.source": "unused", "search": {"preset": name, **changes}}).search


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def tree_of(*nodes):
    """Each node is a text, a reward, and optionally its parent's place and a fault."""
    tree = Tree("x", DE_FR, 0)
    for text, reward, parent, fault in ((*node, None, None)[:4] for node in nodes):
        node = tree.add(Node(text, "sample", None if parent is None else tree.nodes[parent], fault, reward=reward))
        node.back_propagate(reward)
    return tree


def test_a_reward_reaches_the_node_and_every_ancestor():
    tree = tree_of(("a", 0.2), ("b", 0.6), ("c", 0.8, 0), ("d", 0.5, 2))
    assert [node.visits for node in (tree.root, *tree.nodes)] == [4, 3, 1, 2, 1]
    assert [node.utility for node in (tree.root, *tree.nodes)] == pytest.approx([0.525, 0.5, 0.6, 0.65, 0.5])


def test_selection_follows_the_upper_confidence_bound():
    tree = tree_of(("a", 0.9), ("b", 0.1), ("c", 0.7, 0), ("d", 0.3, 1))
    # a: 0.8 + 2 sqrt(2 ln 4 / 2); c: 0.7 + 2 sqrt(2 ln 2 / 1), and those roots are equal
    assert [node.ucb for node in tree.nodes] == pytest.approx([3.15482, 2.55482, 3.05482, 2.65482], abs=1e-5)
    assert (tree.select("leaf").text, tree.select("node").text) == ("c", "a")
    # A weak node that was visited once beats a strong one that was visited twice: 0.1 + 2.965 against 0.8 + 2.096.
    assert tree_of(("a", 0.9), ("b", 0.1), ("c", 0.7, 0)).select("leaf").text == "b"


def test_selection_takes_the_first_of_equals_and_the_best_is_the_last():
    tree = tree_of(("a", 0.5), ("b", 0.5), ("c", 0.25))
    assert (tree.select("leaf").text, tree.select("node").text, tree.best(tree.nodes).text) == ("a", "a", "b")
    tree = tree_of(("a", 0.5), ("b", 0.25), ("c", 0.5, 0))
    assert tree.best(tree.nodes).text == "c"


def listed(found):
    return [(pair.chosen, pair.rejected, pytest.approx(pair.win_rate, abs=5.1e-5)) for pair in found]


def test_the_paper_s_pairs_are_the_swaps_of_a_selection_sort():
    # Utilities in level order are a 0.3, b 0.7, c 0.5, d 0.4, e 0.9, and the root's is 0.5.
    tree = tree_of(("a", 0.2), ("b", 0.5), ("c", 0.5), ("d", 0.4, 0), ("e", 0.9, 1))
    # e swaps with a. Then b, c, d and a are in order.
    assert listed(pairs(tree, preset("paper"))) == [("e", "a", sigmoid(0.6))]
    # d with a; then c with b, but c's 0.4 is not above the root's 0.425; then a with b.
    tree = tree_of(("a", 0.3), ("b", 0.1), ("c", 0.4), ("d", 0.9))
    assert listed(pairs(tree, preset("paper"))) == [("d", "a", sigmoid(0.6))]
    tree = tree_of(("a", 0.1), ("b", 0.2), ("c", 0.8), ("d", 0.9))
    assert listed(pairs(tree, preset("paper"))) == [("d", "a", sigmoid(0.8)), ("c", "b", sigmoid(0.6))]


def test_the_original_s_pairs_come_from_a_scan():
    # Last child first: c 0.2, b 0.4, d 0.6, a 0.8. The root's utility is 0.45.
    tree = tree_of(("a", 0.8), ("b", 0.2), ("c", 0.2), ("d", 0.6, 1))
    expected = [("d", "c", sigmoid(0.4)), ("d", "b", sigmoid(0.2)), ("a", "d", sigmoid(0.2))]
    assert listed(pairs(tree, preset("original"))) == expected


def test_the_original_sums_repeats_and_swaps_past_the_wrong_language():
    # In order: c 0.1, w (0.9 + 0.9) / 2, a 0.8; the root has 0.675. w swaps with c, which then loses to a twice.
    tree = tree_of(("a", 0.8), ("w", 0.9, None, "wrong language"), ("w", 0.9, None, "wrong language"), ("c", 0.1))
    assert listed(pairs(tree, preset("original"))) == [("a", "c", sigmoid(0.7))]
    assert best_text(tree, preset("original")) == "w"  # search alone has no penalty
    repeated = tree_of(("a", 0.8), ("b", 0.5), ("b", 0.5))
    assert (best_text(repeated, preset("original")), best_text(repeated, preset("paper"))) == ("b", "a")


def test_a_source_without_a_language_halves_nothing():
    tree = tree_of(("a", 0.5), ("w", 0.9, None, "wrong language"))
    assert pairs(tree, preset("paper")) == []
    tree.has_language = False
    assert listed(pairs(tree, preset("paper"))) == [("w", "a", sigmoid(0.4))]


def test_by_default_the_best_is_paired_with_the_worst():
    tree = tree_of(("a", 0.5), ("b", 0.7), ("c", 0.3), ("d", 0.9, 2))
    assert listed(pairs(tree, TreeSearchConfig())) == [("d", "c", sigmoid(0.6))]
    assert pairs(tree_of(("a", 0.5), ("a", 0.5), ("b", 0.5)), TreeSearchConfig()) == []
    assert listed(pairs(tree_of(("a", -0.1), ("b", 0, None, "chatty")), TreeSearchConfig())) == [
        ("a", "b", sigmoid(-0.1))
    ]


@pytest.mark.parametrize("rule", ["best", "sort", "scan"])
@pytest.mark.parametrize("rank_by", ["reward", "utility"])
def test_a_faulty_candidate_never_wins(rule, rank_by):
    rng, settings, count = random.Random(0), TreeSearchConfig(pairs=rule, rank_by=rank_by), 0
    for _ in range(200):
        texts = [rng.choice(["a", "b", "c", "bad", "bad too"]) for _ in range(rng.randint(1, 8))]
        parents = [rng.choice([None, *range(at)]) for at in range(len(texts))]
        tree = tree_of(
            *((t, rng.uniform(-1, 1), p, "copied" * ("bad" in t)) for t, p in zip(texts, parents, strict=True))
        )
        found = pairs(tree, settings)
        count += len(found)
        assert all("bad" not in pair.chosen and pair.chosen != pair.rejected for pair in found)
        best = best_text(tree, settings)
        assert best is None if all("bad" in text for text in texts) else "bad" not in best
    assert count > 20


class Script:
    """Translations by their text and languages. A list is dealt out to sampled requests, one each."""

    def __init__(self, lines, scores):
        self.lines, self.scores, self.calls, self.known = lines, scores, [], {}

    def translate(self, asks):
        asks = list(dict.fromkeys(asks))
        if new := [ask for ask in asks if ask not in self.known]:
            self.calls.append(new)
        for ask in new:
            way = f"{ask.direction.source.code[:2]}>{ask.direction.target.code[:2]}"
            kind = " merged" if ask.examples else "" if ask.seed is None else " sampled"
            reply = self.lines[f"{ask.text} {way}{kind}"]
            reply = reply.pop(0) if isinstance(reply, list) else reply
            self.known[ask] = reply if isinstance(reply, Draft) else Draft(reply)
        return {ask: self.known[ask] for ask in asks}

    def compare(self, wanted, languages=None):
        return {(a, b): 1.0 if a == b else self.scores.get(f"{a} {b}") or self.scores[f"{b} {a}"] for a, b in wanted}

    def grow(self, settings, samples, among=("de", "fr", "en")):
        tree, detect = Tree("x", DE_FR, 0), lambda text: "fra" if text.startswith("y") else "eng"
        Searcher(settings, samples, languages(among), self.translate, self.compare, self.compare, detect).grow([tree])
        return tree


def test_a_whole_search_by_the_original_s_rules():
    lines = {
        "x de>fr sampled": ["y1", "y2"], "y1 fr>de": "r1", "y2 fr>de": "r2",
        # The first expansion mutates y1, whose bound is the higher.
        "r1 de>fr sampled": "y3", "y3 fr>de": "d3", "y3 fr>en": "e3", "e3 en>de": "v3",
        "v3 de>en": "f3", "f3 en>de": "w3",
        # The second reaches y2, which is not the best, and so merges. The result with examples is the likelier.
        "x de>fr merged": Draft("y4", logprob=-0.1), "x de>fr": Draft("y5", logprob=-0.2),
        "y4 fr>de": "d4", "y4 fr>en": "e4", "e4 en>de": "v4", "v4 de>en": "f4", "f4 en>de": "w4",
    }  # fmt: skip
    script = Script(lines, {"x r1": 0.6, "x r2": 0.4, "x w3": 0.7, "d3 w3": 0.9, "x w4": 0.2, "d4 w4": 0.24})
    tree = script.grow(preset("original", expansions=2), samples=2)
    shown = [(node.text, node.how, node.parent.text, node.recon, node.visits) for node in tree.nodes]
    assert shown == [
        ("y1", "sample", "x", "r1", 2), ("y2", "sample", "x", "r2", 2),
        ("y3", "mutate", "y1", "w3", 1), ("y4", "merge", "y2", "w4", 1),
    ]  # fmt: skip
    # y3 earns the better of 0.7 and 0.9. Both of y4's scores are below the floor.
    assert [node.utility for node in (tree.root, *tree.nodes)] == pytest.approx([0.475, 0.75, 0.2, 0.9, 0])
    (merge,) = (ask for call in script.calls for ask in call if ask.examples)
    assert merge.examples == (("r2", "y2"), ("w3", "y3"))
    # The scan's order is y2 0.2, y4 0, y1 0.75, y3 0.9.
    expected = [("y1", "y2", sigmoid(0.55)), ("y1", "y4", sigmoid(0.75)), ("y3", "y1", sigmoid(0.15))]
    assert listed(pairs(tree, preset("original"))) == expected


def test_a_bridge_finds_what_direct_samples_cannot():
    lines = {
        "x de>fr": "in English", "x de>fr sampled": [Draft("y cut", stopped=False)], "x de>en": "e1",
        "x de>en sampled": ["e2"], "e1 en>fr": "yab", "e2 en>fr": "yac", "yab fr>de": "r1", "yac fr>de": "r2",
    }  # fmt: skip
    script = Script(lines, {"x r1": 0.8, "x r2": 0.5, "x yab": 0.6, "x yac": 0.7})
    settings = TreeSearchConfig(bridged=2, expansions=0, depth=0, round_trip=1, direct=2, agreement=1)
    tree = script.grow(settings, samples=1)
    assert [node.fault for node in tree.nodes] == ["wrong language", "cut off", None, None]
    agreement = (2 / 3 + 1 / 2 + 0) / 3  # they share two of three letters, one of two pairs, and no triple
    rewards = [0, 0, (0.8 + 2 * 0.6 + agreement) / 4, (0.5 + 2 * 0.7 + agreement) / 4]
    assert [node.reward for node in tree.nodes] == pytest.approx(rewards)
    assert listed(pairs(tree, settings)) == [("yab", "in English", sigmoid(rewards[2]))]


def test_equal_round_trips_are_made_once_and_counted_each_time():
    lines = {"x de>fr": "y", "y fr>en": "e", "e en>de": "good", "y fr>it": "i", "i it>de": "poor"}
    script, settings = Script(lines, {"x good": 0.9, "x poor": 0.4}), {"bridged": 0, "expansions": 0, "direct": 0}
    tree = script.grow(TreeSearchConfig(**settings, agreement=0, width=7, depth=1), 0, ("de", "fr", "en", "it"))
    assert sum(map(len, script.calls)) == 5 and tree.nodes[0].recon == "good"
    assert any(tree.nodes[0].reward == pytest.approx((0.9 * n + 0.4 * (7 - n)) / 7) for n in range(1, 7))


def test_all_trees_take_each_stage_in_one_call():
    def calls(count):
        sizes = []

        def translate(asks):
            sizes.append(len(found := {ask: Draft(f"y{hash(ask)}") for ask in asks}))
            return found

        def compare(wanted, languages=None):
            return {pair: random.Random(str(pair)).random() for pair in wanted}

        trees, among = [Tree(f"x{n}", DE_FR, n) for n in range(count)], languages(["de", "fr", "en", "it", "es"])
        Searcher(preset("paper", expansions=3), 5, among, translate, compare, compare, lambda text: "fra").grow(trees)
        assert [len(tree.nodes) for tree in trees] == [8] * count
        return len(sizes)

    assert calls(20) == calls(1)


def test_a_preset_gives_way_to_the_user_s_settings():
    given = {"model.source": "m", "data.train": "d", "search.preset": "original", "preference.beta": 0.01}
    config = load_config(SelfplayConfig, given, {"search.expansions": 3})
    assert (config.search.expansions, config.search.width, config.sampling.samples) == (3, 5, 5)
    assert (config.preference.loss, config.preference.beta, config.selfplay.reference) == ("sppo_hard", 0.01, "start")
    assert load_config(SelfplayConfig, config.model_dump()) == config


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        # The log-ratios are (0.5, -1) and (-0.5, 0.25); beta is 0.1, and the win rates are 0.6 and 0.7.
        ("sppo", (0.5 - 1) ** 2 + (-1 + 1) ** 2, (-0.5 - 2) ** 2 + (0.25 + 2) ** 2),
        ("sppo_hard", (0.5 - 5) ** 2 + (-1 + 5) ** 2, (-0.5 - 5) ** 2 + (0.25 + 5) ** 2),
        ("sigmoid", -math.log(sigmoid(0.15)), -math.log(sigmoid(-0.075))),
        ("ipo", (0.25 + 1 - 5) ** 2, (-0.5 - 0.125 - 5) ** 2),
    ],
)
def test_the_loss_by_hand(name, first, second):
    def example(roles, sizes, reference, win_rate=1.0):
        sequences = tuple(TokenSequence.completing([1, reply], [2] * size) for reply, size in enumerate(sizes))
        columns = {"role": torch.tensor(roles), "win_rate": torch.full([len(roles)], win_rate)}
        numbered = tuple(TokenSequence(s.tokens, s.targets, reply) for reply, s in enumerate(sequences))
        return Example(numbered, "", columns | {"reference": torch.tensor(reference)})

    both = [ReplyKind.CHOSEN, ReplyKind.REJECTED]
    examples = [
        example([ReplyKind.BACK], [2], [0.0, 0.0]),
        example(both, [2, 1], [-1.0, -2.5, -1.0], 0.6),
        example([ReplyKind.REPLAY], [1], [0.0]),
        example(both, [1, 2], [-2.5, -0.25, -2.0], 0.7),
    ]
    logprobs = torch.tensor([-1.0, -3.0, -1.0, -2.0, -2.0, -5.0, -3.0, -1.0, -1.0])
    settings = SelfplayPreferenceConfig(loss=name, beta=0.1, nll_weight=0.5, weight=2)
    loss = SelfplayLoss(settings, SelfplayRoundConfig(back_translation=3, replay=4))
    sums, counts = loss.sums(logprobs, pack(examples, torch.device("cpu"))), loss.counts(examples)
    total = sum(weight * sums[key].item() / counts[key] for key, weight in loss.weights.items())
    assert total == pytest.approx(2 * (first + second) / 2 + 0.5 * 6 / 3 + 3 * 4 / 2 + 4 * 5 / 1)
    assert loss.counts(examples[:1]) == {"back_nll": 2}


@given(st.text("ab cé中\n", max_size=20), st.text("ab cé中", max_size=20))
def test_chrf_is_sacrebleu_s(translation, reference):
    assert chrf(translation, reference) == pytest.approx(sacrebleu.sentence_chrf(translation, [reference]).score / 100)


@pytest.mark.parametrize(
    ("language", "tokenize", "one", "other"),
    [
        ("eng", "13a", "the cat\u2019s on the mat &amp; sits", "the cat\u2019s on a mat & sits"),
        ("zho", "zh", "猫坐在垫子上", "猫坐在垫子下"),
        ("jpn", "char", "ねこがマットにすわる", "ねこがマットでねる"),
        ("tha", "char", "แมวนั่งบนเสื่อ", "แมวนอนบนเสื่อ"),
    ],
)
def test_bleu_is_sacrebleu_s_with_each_language_s_tokenizer(language, tokenize, one, other):
    scorer = Scorer("bleu", Mesh(torch.device("cpu")), torch.float32)
    both = [sacrebleu.sentence_bleu(a, [b], tokenize=tokenize).score / 100 for a, b in ((one, other), (other, one))]
    assert scorer.consistency([(one, other)], {one: language}) == {(one, other): pytest.approx(sum(both) / 2)}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("zho-TW", "zho_Hant"),
        ("zh-Hant-HK", "zho_Hant"),
        ("zh_MO", "zho_Hant"),
        ("zho-CN", "zho_Hans"),
        ("es-419", "spa_Latn"),
        ("srp-Latn", None),
        ("pa-PK", None),
    ],
)
def test_a_region_or_script_that_changes_the_text_is_never_dropped(code, expected):
    assert getattr(find_language(code), "code", None) == expected
