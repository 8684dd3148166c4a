"""Pretraining reads Megatron's files, and draws the samples that Megatron draws."""

import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import drivetrain
from drivetrain import InputError
from drivetrain.config.corpus import FimConfig
from drivetrain.config.loading import load_config
from drivetrain.data.corpus.blend import choose, normalized
from drivetrain.data.corpus.fim import FimTransform
from drivetrain.data.corpus.indexed import write_index
from drivetrain.recipes.pretrain.batch_schedule import BatchSchedule
from drivetrain.recipes.pretrain.config import PretrainConfig, PretrainTrainConfig
from drivetrain.recipes.registry import RECIPES
from drivetrain.training.batch_source import total_steps
from drivetrain.training.start import read_inputs
from tests.support import corpora, tiny

GOLDEN = ["one_epoch", "epochs_last_merged", "epochs_last_separate", "blend_weighted", "blend_unweighted", "masks"]


@pytest.fixture
def megatron():
    if not (root := os.environ.get("DRIVETRAIN_TEST_DATA")):
        pytest.skip("DRIVETRAIN_TEST_DATA does not name a folder with data/megatron")
    return Path(root, "data", "megatron", "data")


@pytest.fixture
def base(tmp_path):
    model = {"model.source": corpora.shape_folder(tmp_path / "shape"), "model.init": "random"}
    return model | {"data.cache": tmp_path / "cache", "data.max_length": 8, "train.batch_size": 1}


def feed(*layers):
    return read_inputs(RECIPES["pretrain"], load_config(PretrainConfig, *layers), None)[1]


def windows(samples):
    return [[*each.whole.tokens.tolist(), int(each.whole.targets[-1])] for each in samples]


def golden_config(base, folder, golden):
    names = {"seed": "train.seed", "seq_length": "data.max_length", "weights": "data.weights", "split": "data.split"}
    names |= {"eod": "data.eod", "eod_mask_loss": "data.mask_eod", "reset_position_ids": "data.reset_positions"}
    config = base | {key: golden[name] for name, key in (names | {"reset_attention_mask": "data.isolate"}).items()}
    config |= {"data.train": [folder / name for name in golden["datasets"]], "model.shape.vocab_size": 2**18}
    return config | {"train.steps": golden["sizes"][0]}


@pytest.mark.parametrize("name", GOLDEN)
def test_every_split_has_megatrons_own_samples(base, megatron, name):
    golden = json.loads((megatron / f"golden_{name}.json").read_text())
    config = golden_config(base, megatron, golden)
    for (split, expected), size in zip(golden["splits"].items(), golden["sizes"], strict=True):
        if not expected:
            continue
        data = feed(config, {"data.eval_samples": size})
        samples = data.samples if split == "train" else getattr(data, split).sets[split][0][0]
        assert len(samples) == expected["length"]
        for index, theirs in enumerate(expected["samples"]):
            assert samples[index].tokens.tolist() == [theirs["tokens"][0], *theirs["labels"]]
            assert samples[index].tokens.tolist()[:-1] == theirs["tokens"]
    shown = drivetrain.inspect("pretrain", config, count=golden["sizes"][0])
    for record, theirs in zip(shown, golden["splits"]["train"]["samples"], strict=False):
        mask = theirs.get("loss_mask", [1] * golden["seq_length"])
        targets = [label if kept else None for label, kept in zip(theirs["labels"], mask, strict=True)]
        assert record == {"tokens": theirs["tokens"], "targets": targets}
    assert len(shown) == golden["sizes"][0]


def test_positions_and_isolation_are_megatrons(base, megatron):
    golden = json.loads((megatron / "golden_masks.json").read_text())
    data = feed(golden_config(base, megatron, golden), {"data.mask_eod": False})
    for ours, theirs in zip(data, golden["splits"]["train"]["samples"], strict=True):
        assert np.concatenate([each.positions for each in ours.sequences]).tolist() == theirs["position_ids"]
        owner = np.repeat(np.arange(len(ours.sequences)), [len(each.tokens) for each in ours.sequences])
        assert (1 - np.tril(owner[:, None] == owner)).tolist() == theirs["attention_mask"][0]


class Characters:
    """One token for each code point."""

    def get_vocab(self):
        return {"<fim_prefix>": 201, "<fim_middle>": 202, "<fim_suffix>": 203, "<fim_pad>": 204, "|": ord("|")}

    def decode(self, ids, **settings):
        return "".join(map(chr, ids))

    def encode(self, text, **settings):
        return list(map(ord, text))


def test_with_megatrons_generator_infilling_gives_its_samples(base, megatron):
    golden = json.loads((megatron / "golden_fim.json").read_text())
    samples, generator = feed(golden_config(base, megatron, golden)).samples, np.random.RandomState(golden["seed"])
    infilling = FimTransform(
        FimConfig(rate=golden["fim"]["fim_rate"], spm_rate=golden["fim"]["fim_spm_rate"]), Characters(), 0
    )
    for index, theirs in enumerate(golden["splits"]["train"]["samples"]):
        ours = infilling(samples[index].tokens, generator, golden["seq_length"] + 1, False)
        assert ours.tolist() == [theirs["tokens"][0], *theirs["labels"]]


@pytest.mark.parametrize("seed", range(20))
def test_fragments_are_rearranged_apart_and_can_be_put_back(seed):
    settings = FimConfig(rate=1, fragment_rate=1, spm_rate=0, split="|", no_prefix="#")
    text = "first file|# left alone|third\0whole document\0"
    changed = FimTransform(settings, Characters(), 0)(
        np.array(list(map(ord, text))), np.random.RandomState(seed), 99, True
    )
    rearranged = "".join(map(chr, changed))
    assert rearranged.count(chr(201)) == 3 and "|# left alone|" in rearranged
    assert re.sub("\xc9(.*?)\xcb(.*?)\xca([^|\0]*)", r"\1\3\2", rearranged) == text


@pytest.mark.parametrize("name", ["web_u16", "code_i32", "sentences_u16"])
def test_an_index_is_written_as_megatron_writes_it(megatron, tmp_path, name):
    content = json.loads((megatron / f"{name}.json").read_text())
    lengths = np.array([len(sequence) for document in content["documents"] for sequence in document])
    with (tmp_path / "ours").open("wb") as file:
        write_index(file, np.dtype(content["dtype"]), lengths, np.cumsum([0, *map(len, content["documents"])]))
    assert (tmp_path / "ours").read_bytes() == (megatron / f"{name}.idx").read_bytes()


@pytest.mark.parametrize("seed", range(40))
def test_any_blend_follows_the_plain_rules(base, tmp_path, seed):
    rng = random.Random(seed)
    sources = [corpora.documents(rng.randint(10, 40), seed * 9 + n) for n in range(rng.randint(1, 4))]
    sources[0].insert(rng.randrange(9), [])  # Megatron's files can hold an empty sequence
    paths = [corpora.write(tmp_path / f"c{n}", each, rng.choice(list(corpora.CODES))) for n, each in enumerate(sources)]
    weights = rng.choice([None, [rng.choice([1, 2, 3, rng.random()]) for _ in sources]])
    length, steps, batch = rng.randint(2, 40), rng.randint(1, 60), rng.randint(1, 4)
    config = {"data": {"train": paths, "weights": weights, "max_length": length, "split": "3,1"}}
    data = feed(base, config, {"train": {"steps": steps, "batch_size": batch, "seed": seed}})
    trained = [each[: round(0.75 * len(each))] for each in sources]
    expected = corpora.plain_order(trained, weights, length, steps * batch, seed)
    found = windows(sample for step in range(1, steps + 1) for sample in data.batch(step))
    assert len(found) == steps * batch and found[: len(expected)] == expected


@pytest.mark.parametrize(
    "weights",
    [[1], [1, 1], [5, 2, 3], [1, 1, 1], [1, 1e-3, 0.37], [1] * 7, [3, 3, 2, 1, 1], [n**-2 for n in range(1, 30)]],
)
@pytest.mark.parametrize("lane", [7, 500])
def test_lanes_side_by_side_choose_as_one_loop_does(weights, lane):
    found = choose(normalized(weights), 5000, lane)
    assert found["choices"].flatten()[:5000].tolist() == corpora.plain_choices(normalized(weights), 5000)
    assert found["taken"][-1].tolist() == np.bincount(found["choices"][:-1].flatten(), minlength=len(weights)).tolist()


def test_an_unweighted_blend_goes_on_past_its_end_in_another_order(base, tmp_path):
    paths = [corpora.write(tmp_path / f"c{n}", corpora.documents(20, n)) for n in range(2)]
    data = feed(base, {"data.train": paths, "train.epochs": 2})
    first, second = (windows(data)[start:][: data.epoch_size] for start in (0, data.epoch_size))
    assert first != second and sorted(first) == sorted(second)


def test_without_shuffling_the_samples_are_the_file(base, tmp_path):
    stream = sum(documents := corpora.documents(9), [])  # noqa: RUF017
    data = feed(base, {"data.train": corpora.write(tmp_path / "c", documents), "data.shuffle": False})
    assert windows(data) == [stream[start : start + 9] for start in range(0, len(stream) - 8, 8)]


@pytest.mark.parametrize("seed", range(5))
def test_packed_documents_are_whole_and_seen_once_an_epoch(base, tmp_path, seed):
    documents = corpora.documents(60, seed, longest=20)
    halves = [half for document in documents for half in (document[:3], document[3:])]
    path = corpora.write(tmp_path / "c", [*halves, [7] * 64 + [0]], bounds=[*range(0, 121, 2), 121])
    data = feed(base, {"data": {"train": path, "max_length": 31, "pack_documents": True}, "train.seed": seed})
    samples = [bytes(data.samples[index].tokens.tolist()) for index in range(data.epoch_size)]
    pieces = Counter(piece for sample in samples for piece in re.findall(rb"[^\0]*\0|[^\0]+", sample))
    assert max(map(len, samples)) == 32
    assert pieces == Counter(map(bytes, [*(d for d in documents if len(d) > 1), [7] * 32, [7] * 31, [7, 0]]))


def test_a_whole_validation_set_predicts_each_token_once_and_a_sampled_one_repeats(base, tmp_path):
    held = corpora.documents(4, 1)
    config = base | {"data.train": corpora.write(tmp_path / "a", corpora.documents(9))}
    config |= {"data.valid": corpora.write(tmp_path / "b", held)}
    targets = [token for sample in feed(config).valid for token in sample.whole.targets.tolist()]
    assert targets == [token for document in held for token in document][1:]
    assert windows(feed(config, {"data.eval_samples": 30}).valid) == corpora.plain_order([held], None, 8, 30, 0)


def test_a_listed_blend_equals_the_same_in_the_config(base, tmp_path):
    a, b, c = (corpora.write(tmp_path / name, corpora.documents(20, n)) for n, name in enumerate("abc"))
    given = {"data": {"train": [a, b], "weights": [0.7, 0.3], "valid": [b, c], "valid_weights": [1, 3]}}
    (tmp_path / "blend.txt").write_bytes(f"\ufeff# web\r\n0.7 {a}\r\n\r\n0.3\t{b}\r\n".encode())
    (tmp_path / "blend.json").write_text(
        json.dumps({"train": f"0.7 {a} 0.3 {b}", "valid": [1, b, "3", c], "test": None})
    )
    expected = feed(base, given)
    assert windows(feed(base, {"data.blend": tmp_path / "blend.txt"})) == windows(expected)
    listed = feed(base, {"data.blend": tmp_path / "blend.json"})
    assert (windows(listed), windows(listed.valid)) == (windows(expected), windows(expected.valid))
    (tmp_path / "blend.txt").write_text(f"0.7 {a} {b}")
    with pytest.raises(InputError, match=r"blend\.txt: give a weight before every prefix"):
        feed(base, {"data.blend": tmp_path / "blend.txt"})


def test_the_batch_grows_as_megatrons_does():
    batches = BatchSchedule(PretrainTrainConfig(batch_size=8, ramp=(2, 2, 18), steps=9), 0)
    assert [len(batches.of(step)) for step in range(1, 10)] == [2, 2, 2, 4, 4, 6, 8, 8, 8]
    for samples in range(1, 60):
        batches = BatchSchedule(PretrainTrainConfig(batch_size=8, ramp=(2, 2, 18)), samples)
        steps = [batches.of(step) for step in range(1, batches.steps + 1)]
        assert all(steps) and [index for step in steps for index in step] == list(range(samples))


def test_a_length_in_samples_sets_the_order_and_leaves_out_a_short_batch(base, tmp_path):
    path = corpora.write(tmp_path / "c", documents := corpora.documents(9))
    (tmp_path / "blend.json").write_text(json.dumps({"train": f"1.0 {path}"}))
    for count in range(10, 60):
        data = feed(base, {"data.blend": tmp_path / "blend.json", "train": {"samples": count, "batch_size": 4}})
        assert windows(data) == corpora.plain_order([documents], None, 8, count, 0)[: count // 4 * 4]
        assert total_steps(data.config, data) == count // 4


def test_a_training_folder_leaves_out_what_is_held_out_in_it(base, model, tmp_path):
    (folder := tmp_path / "all").joinpath("test").mkdir(parents=True)
    for name, token in (("a", 1), ("b", 2), ("valid", 3), ("test/c", 4)):
        corpora.write(folder / name, [[token] * 30])
        (folder / f"{name}.txt").write_text(str(token) * 30)
    config = base | {"data.train": folder, "data.valid": folder / "valid", "data.test": folder / "test"}
    assert {token for window in windows(feed(config)) for token in window} == {1, 2}
    (folder / "b.idx").unlink()
    with pytest.raises(InputError, match=r"cannot read .*b\.idx"):
        feed(config)
    for index in list(folder.rglob("*.idx")):
        index.unlink()
    (folder / "README.md").write_text("5")
    data = feed(config, {"model.source": model, "data.valid": folder / "valid.txt"})
    assert set(tiny.make_tokenizer().decode([t for window in windows(data) for t in window if t])) == {"1", "2"}


def edit(path, at, data):
    content = bytearray(path.read_bytes())
    content[at : at + len(data) or None] = data
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tokens, index: os.truncate(tokens, 50), r"c\.bin is cut short: it has 50 bytes"),
        (lambda tokens, index: edit(tokens, 10**6, b"ab"), r"c\.bin is longer than its index says"),
        (lambda tokens, index: tokens.unlink(), r"cannot read .*c\.bin: No such file"),
        (lambda tokens, index: index.unlink(), r"cannot read .*c\.idx: No such file"),
        (lambda tokens, index: os.truncate(index, 0), r"c\.idx is not a Megatron index"),
        (lambda tokens, index: os.truncate(index, 100), r"c\.idx is damaged: it has 100 bytes"),
        (lambda tokens, index: edit(index, 17, b"\x09"), r"c\.idx is damaged: .* token type 9"),
        (lambda tokens, index: edit(index, 18, b"\xff" * 8), r"c\.idx is damaged: .* its header promises"),
        (lambda tokens, index: edit(index, 38, b"\xff" * 4), r"c\.idx is damaged: sequence 1 has an impossible"),
        (lambda tokens, index: edit(index, -8, b"\x01" * 8), r"c\.idx is damaged: its documents"),
        (lambda tokens, index: edit(tokens, 20, b"\x64\0"), r"c\.bin has the token 100, which is outside"),
    ],
)
def test_damage_is_refused_by_name_even_after_a_good_start(base, tmp_path, damage, message):
    config = base | {"data.train": corpora.write(tmp_path / "c", corpora.documents(20))}
    feed(config)
    damage(tmp_path / "c.bin", tmp_path / "c.idx")
    with pytest.raises(InputError, match=message):
        feed(config)


def test_no_changed_byte_of_an_index_gives_a_traceback_or_other_samples(base, tmp_path):
    config = base | {"data.train": corpora.write(tmp_path / "c", corpora.documents(5))}
    expected, good, rng = windows(feed(config)), (tmp_path / "c.idx").read_bytes(), random.Random(0)
    for at in range(len(good)):
        if at != 17:  # another token type of the same size is just as plausible
            (tmp_path / "c.idx").write_bytes(good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :])
            os.utime(tmp_path / "c.idx", ns=(at, at))
            try:
                assert windows(feed(config)) == expected
            except InputError as error:
                assert re.search(r"c\.(idx|bin)", str(error))


def test_a_split_with_no_tokens_is_refused_by_name(base, tmp_path):
    with pytest.raises(
        InputError, match=r'the test split of .*c has no tokens: data\.split is "969,30,1", and it has 40'
    ):
        feed(base, {"data.train": corpora.write(tmp_path / "c", corpora.documents(40)), "data.split": "969,30,1"})


def test_offsets_stay_exact_past_four_gibibytes(base, tmp_path):
    tail, lengths = corpora.documents(3, longest=99), [2**31 - 1] * 3
    lengths += map(len, tail)
    (tmp_path / "c.idx").write_bytes(corpora.index_bytes(lengths, range(7), "uint16"))
    with (tmp_path / "c.bin").open("wb") as file:  # what it skips takes no room
        file.seek(2 * sum(lengths[:3]))
        file.write(np.array([token for each in tail for token in each], "uint16").tobytes())
    config = {"data": {"train": tmp_path / "c", "split": "1,1", "max_length": 2**16}, "train.steps": 1}
    assert windows(feed(base, config).valid) == [[token for each in tail for token in each]]
    data = feed(base, config, {"data": {"split": None, "shuffle": False}, "train.steps": 98305})
    last = data.samples[98304]
    assert last.origin.endswith(f"token {98304 * 2**16:,}")
    assert last.tokens.tolist()[: sum(lengths[3:]) - 3] == [token for each in tail for token in each][3:]
