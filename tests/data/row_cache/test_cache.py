"""The cache of tokenised rows gives what a first reading gives, and never what an earlier input gave."""

import json
import logging
import os
import shutil
import stat
import time
from datetime import datetime
from pathlib import Path

import pandas as pd
import pytest
import torch

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.console import log
from drivetrain.data.account import RowAccount
from drivetrain.data.dataset import RowEncoder, load_dataset
from drivetrain.data.ranks import reading_together
from drivetrain.data.row_cache import blocks, folder, keys
from drivetrain.data.row_cache.entry import Entry
from drivetrain.data.row_cache.records import encode
from drivetrain.errors import RetryableError
from drivetrain.model.classifier import SCORED_AT_EOS
from drivetrain.recipes.registry import RECIPES
from tests.support import tiny, vision
from tests.support.marks import slow
from tests.support.ranks import on_ranks

DAY = datetime(2025, 3, 1, 10, 30)


@pytest.fixture
def config(config, tmp_path):
    return config | {"data.cache": tmp_path / "cache"}


class Reading:
    """What a start makes of its data: the examples, the messages, and the rows that this process has converted."""

    def __init__(self, config, changes=None, recipe="sft", now=DAY, read=None):
        settings = load_config(RECIPES[recipe].config, config, changes or {})
        self.source, self.messages, self.converted = ModelSource(settings.model, 0, now, settings.vision), [], 0
        handler, examples = logging.Handler(), RowAccount.examples
        handler.emit = lambda record: self.messages.append(record.getMessage())

        def counting(account, records, convert):
            self.converted += len(records)
            return examples(account, records, convert)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RowAccount, "examples", counting)
            patch.setattr(log, "handlers", [handler])
            self.data = (read or RECIPES[recipe].read)(settings, self.source)
        self.examples = [encode(example, private=True) for example in self.data]


def prompts(settings, source):
    encoder = RowEncoder(source.renderer, settings.data, source.spec.context_length)
    return load_dataset(settings.data, encoder.converter(encoder.prompt, "prompt"), 0)


def entries(cache):
    return sorted(Path(cache).glob("rows-*/*.rows"))


def age(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


def assert_read_anew(before, config, changes=None, **options):
    """The reading differs from the one before, and is that of an empty cache."""
    after = Reading(config, changes, **options)
    fresh = Reading(config | {"data.cache": config["data.cache"].with_name("fresh")}, changes, **options)
    shutil.rmtree(config["data.cache"].with_name("fresh"))
    assert (after.examples, after.messages) == (fresh.examples, fresh.messages)
    assert after.examples != before.examples


def test_a_second_start_converts_and_goes_through_nothing_and_says_the_same(config, tmp_path, monkeypatch):
    long, empty = {"prompt": "a", "completion": "the cat " * 90}, {"prompt": "a", "completion": ""}
    tiny.write_jsonl(config["data.train"], [*tiny.chat_rows(20), long | {"note": 1}, empty, *tiny.chat_rows(20)])
    config |= {"data.max_length": 100, "data.split": "70,20,10"}
    first = Reading(config)
    for said in ("42 rows read, 41 used, 1 cut, 1 dropped", "nothing reads: note", "also in the validation data"):
        assert said in "".join(first.messages)
    second = Reading(config, {"model.source": shutil.copytree(config["model.source"], tmp_path / "copy")})
    assert (second.converted, second.examples, second.messages) == (0, first.examples, first.messages)
    assert second.source.renderer.has_turns

    monkeypatch.delattr(Entry, "example")
    settings = load_config(RECIPES["sft"].config, config)
    assert RECIPES["sft"].read(settings, ModelSource(settings.model)).fingerprint() == first.data.fingerprint()


def test_another_split_takes_the_same_rows_and_has_its_own_fingerprint(config):
    changes = {}, {"data.split": "8,3"}, {"data.split": "8,3", "train.seed": 1}, {"data.split": "8,0,3"}
    readings = [Reading(config, each) for each in changes]
    assert [each.converted for each in readings] == [11, 0, 0, 0]
    assert len({each.data.fingerprint() for each in readings}) == 4
    assert readings[1].data.trained_fingerprint == readings[3].data.trained_fingerprint


def test_each_setting_that_changes_an_example_misses(config, model, tmp_path):
    rows = [row | {"other": "a dog", "system": "be a cat"} for row in tiny.chat_rows(4)]
    tiny.write_jsonl(config["data.train"], [*rows, {"prompt": "é", "completion": "the cat " * 50}])
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }}" + tiny.TEMPLATE)
    config |= {"model.chat_template": template, "data.max_length": 120}
    before = Reading(config)
    for changes in (
        {"data.max_length": 100},
        {"data.overlong": "drop"},
        {"data.train_on": "all"},
        {"data.raw": True},
        {"data.ignore": "system"},
        {"data.encoding": "cp1252"},
        {"data.columns.system": "other"},
        {"data.train": [{"path": str(config["data.train"]), "columns": {"system": "other"}}]},
        {"data.train": [{"path": str(config["data.train"]), "max_rows": 2}]},
        {"data.train": shutil.copy(config["data.train"], tmp_path / "renamed.jsonl")},
        {"model.template_args.mood": "glad"},
        {"model.add_tokens": ["be a"]},
    ):
        assert_read_anew(before, config, changes)
    template.write_text("!" + tiny.TEMPLATE)
    assert_read_anew(before, config)


def test_each_recipe_has_its_own_examples(pair_config):
    pair_config |= {"data.raw": True}
    cases = [("dpo", {"preference.loss": loss}) for loss in ("sigmoid", "sppo", "orpo")]
    cases += [("kto", {}), ("reward", {}), ("reward", {"preference.margin": 0.5})]
    first, second = ([Reading(pair_config, changes, recipe) for recipe, changes in cases] for _ in range(2))
    assert len({tuple(each.examples) for each in first}) == len(cases)
    assert [(r.converted, r.examples, r.messages) for r in second] == [(0, r.examples, r.messages) for r in first]
    assert second[-1].source.config[SCORED_AT_EOS]


@pytest.mark.parametrize("kind", ["small", "large", "first rows", "in memory"])
def test_other_content_of_the_same_size_and_time_misses(config, monkeypatch, kind):
    rows, path = [{"prompt": "a", "completion": "cat", "note": "x" * 2**16}] * 2, config["data.train"]
    if kind == "large":
        monkeypatch.setattr(keys, "ALWAYS_HASHED", 0)
        monkeypatch.setattr(keys, "_SETTLED_SECONDS", -1)
    config |= {"data.max_rows": 1} if kind == "first rows" else {"data.train": rows} if kind == "in memory" else {}
    status = tiny.write_jsonl(path, rows).stat()
    before = Reading(config)
    assert not Reading(config).converted
    assert bool(list(config["data.cache"].glob("*/checksum-*"))) == (kind == "large")
    rows[0]["completion"] = "dog"
    os.utime(tiny.write_jsonl(path, rows), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_read_anew(before, config)


def test_a_file_that_changes_as_it_is_read_is_not_kept_under_its_old_content(config, monkeypatch):
    original, take = config["data.train"].read_bytes(), blocks._Reader.take

    def changing(reader, count):
        tiny.write_jsonl(config["data.train"], tiny.chat_rows(11, seed=1))
        return take(reader, count)

    with monkeypatch.context() as patch:
        patch.setattr(blocks._Reader, "take", changing)
        before = Reading(config)
    config["data.train"].write_bytes(original)
    assert_read_anew(before, config)


def test_other_code_misses(config, monkeypatch):
    Reading(config)
    monkeypatch.setattr(keys, "_CODE", "another release")
    keys.software_key.cache_clear()
    try:
        assert Reading(config).converted == 11
    finally:
        keys.software_key.cache_clear()


@pytest.mark.parametrize(
    ("printed", "sees_minutes"),
    [
        ('{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}{% endif %}', False),
        ('{% set form = "%d %M" %}{{ strftime_now(form) }}', True),
    ],
)
def test_only_the_time_that_a_template_can_print_counts(config, tmp_path, printed, sees_minutes):
    (tmp_path / "template.jinja").write_text(printed + tiny.TEMPLATE)
    config |= {"model.chat_template": tmp_path / "template.jinja"}
    before = Reading(config)
    assert bool(Reading(config, now=DAY.replace(minute=31)).converted) == sees_minutes
    assert_read_anew(before, config, now=DAY.replace(day=2))


def test_a_changed_image_misses_and_a_missing_one_is_named(config, vision_model, tmp_path):
    tiny.write_jsonl(config["data.train"], vision.mixed_rows(tmp_path, (1, 0, 1)))
    config |= {"model.source": vision_model("llava")}
    before, again = Reading(config), Reading(config)
    assert (again.converted, again.examples, again.source.processor.used) == (0, before.examples, True)
    vision.picture(7, (40, 24)).save(tmp_path / "0-0-0.png")
    assert_read_anew(before, config)
    (tmp_path / "0-2-0.png").unlink()
    with pytest.raises(InputError, match=r"train\.jsonl:3: the image .* does not exist"):
        Reading(config)


def test_an_image_from_the_web_is_fetched_at_each_start(config, vision_model, tmp_path, monkeypatch):
    (row,) = vision.mixed_rows(tmp_path, (1,))
    monkeypatch.setattr("drivetrain.data.images.image._downloaded", lambda url: (tmp_path / "0-0-0.png").read_bytes())
    tiny.write_jsonl(config["data.train"], [row | {"images": ["https://images.invalid/a.png"]}])
    config |= {"model.source": vision_model("llava"), "vision.fetch_urls": True}
    before = Reading(config)
    vision.picture(7, (40, 24)).save(tmp_path / "0-0-0.png")
    assert_read_anew(before, config)


def test_a_value_that_only_a_pickle_could_hold_stays_out_of_the_cache(config):
    when = pd.Timestamp("2020-01-02 03:04:05.000000006")
    reading = Reading(config, {"data.train": pd.DataFrame([{"prompt": "the cat", "when": when}])}, read=prompts)
    assert repr(next(iter(reading.data)).row["when"]) == repr(when)
    assert "cannot hold a row's Timestamp" in reading.messages[0]
    assert not list(config["data.cache"].glob("*/*"))


def test_only_its_owner_can_read_it(config):
    (own := config["data.cache"] / f"rows-{os.getuid()}").mkdir(0o755, parents=True)
    Reading(config)
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir()} == {0o600}


def test_the_variable_replaces_only_the_default(config, tmp_path, monkeypatch):
    monkeypatch.setenv("DRIVETRAIN_CACHE", str(tmp_path / "other"))
    Reading(config)
    assert not entries(tmp_path / "other")
    Reading({key: value for key, value in config.items() if key != "data.cache"})
    assert entries(tmp_path / "other")


def test_a_run_does_without_a_cache_that_it_cannot_use(config):
    expected, found = Reading(config), Reading(config, {"data.cache": config["data.train"] / "cache"})
    assert "set data.cache to another folder" in found.messages[0]
    assert (found.examples, found.messages[1:]) == (expected.examples, expected.messages)


def test_the_least_recently_used_go_first_and_never_one_in_use(config):
    cache, names = config["data.cache"], []
    for length in (300, 301, 302):
        Reading(config, {"data.max_length": length})
        (newest,) = set(entries(cache)) - set(names)
        names.append(newest)
    live = Reading(config, {"data.max_length": 302})
    for path in cache.glob("*/facts-*"):
        path.unlink()
    (left := newest.with_name("killed.partial")).touch()
    (busy := newest.with_name("writing.partial")).touch()
    (single_use := newest.with_name("once-0.rows")).touch()
    for hours, path in enumerate([single_use, *names, left], 2):
        age(path, hours)
    folder._touch(next(each for each in folder._open_entries if each.path == newest))  # as its thread would

    folder.RowFolder(cache, 2.5 * newest.stat().st_size / 2**30 + 4096 / 2**30).evict()
    assert [path.exists() for path in (*names, left, busy)] == [True, False, True, False, True]
    assert not single_use.exists()
    Reading(config, {"data.cache_gib": 0})
    assert [path.exists() for path in names] == [False, False, True]
    shutil.rmtree(cache)
    assert list(map(encode, live.data)) == live.examples


def test_an_open_entry_is_kept_in_use(config):
    live, (path,) = Reading(config), entries(config["data.cache"])
    age(path, 2)
    folder.touch_open_entries()
    folder.RowFolder(config["data.cache"], 0).evict()
    assert path.exists() and live.examples


def test_a_damaged_entry_is_built_again(config):
    expected, (path,) = Reading(config), entries(config["data.cache"])
    whole, version = path.read_bytes(), path.stat().st_size - 24
    flipped = (whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :] for at in (len(whole) - 60, version))
    for content in (b"", whole[:-1], whole[1:], *flipped):
        entries(config["data.cache"])[0].write_bytes(content)
        assert Reading(config).examples == expected.examples
    (path,) = entries(config["data.cache"])
    path.write_bytes(whole[:200] + bytes([whole[200] ^ 1]) + whole[201:])
    with pytest.raises(RetryableError, match="are damaged"):  # as it is sent to another host
        list(folder.RowFolder(config["data.cache"], 1).open(path.name).pieces())
    assert not path.exists()
    path.write_bytes(whole[:200] + bytes([whole[200] ^ 1]) + whole[201:])
    with pytest.raises(RetryableError, match="are damaged; the next start tokenises them again"):
        Reading(config)
    assert Reading(config).examples == expected.examples


@pytest.mark.slow
def test_a_run_resumes_with_another_cache(config, tmp_path):
    drivetrain.sft(config, {"run.stop_at": 1})
    assert drivetrain.sft(config, {"data.cache": tmp_path / "other", "data.cache_gib": 1}).step == 3


def with_faults(config, tmp_path):
    """Configs whose first fault is that of a row, or that of the file. Each has later ones of both kinds."""
    lines, wrong = (
        list(map(json.dumps, tiny.chat_rows(60))),
        json.dumps({"prompt": "a", "completion": "b", "weight": 3}),
    )
    for name, faults in (("row", {22: wrong, 25: "{", 40: wrong}), ("file", {25: "{", 26: wrong})):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(faults.get(at, line) for at, line in enumerate(lines)))
        yield config | {"data.train": tmp_path / f"{name}.jsonl"}


def refusal(config):
    with pytest.raises(InputError) as caught:
        Reading(config)
    return str(caught.value)


@pytest.fixture
def varied(config):
    odd = [{"prompt": "a", "completion": ""}, {"prompt": "a", "completion": "the cat " * 90}]
    tiny.write_jsonl(config["data.train"], [*tiny.chat_rows(30), *odd, *tiny.chat_rows(40, 1), *odd])
    return config | {"data.max_length": 100, "data.split": "9,1"}


def test_several_processes_give_the_examples_and_errors_of_one(varied, tmp_path, monkeypatch):
    faulty = list(with_faults(varied, tmp_path))
    expected, refusals = Reading(varied, {"data.cache": tmp_path / "alone"}), list(map(refusal, faulty))
    assert ["row.jsonl:23: " in refusals[0], "file.jsonl:26: " in refusals[1]] == [True, True]
    monkeypatch.setattr(blocks, "FORK_AFTER_SECONDS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found = Reading(varied)
    assert (found.converted, found.examples, found.messages) == (0, expected.examples, expected.messages)
    assert found.source.renderer.has_turns
    assert list(map(refusal, faulty)) == refusals
    assert not list(varied["data.cache"].glob("*/*.partial"))


class ReadOnRanks:
    """A job that reads under each list of caches, which has one for each rank."""

    def __init__(self, config, layouts, faulty, forks):
        self.config, self.layouts, self.faulty, self.forks = config, layouts, faulty, forks

    def __call__(self, mesh):
        blocks.FORK_AFTER_SECONDS, found = 0 if self.forks else 1e9, []
        torch.set_num_threads(1 + self.forks * (mesh.world.rank == 1))
        with reading_together(mesh.world):
            for changes in self.layouts:
                reading = Reading(self.config, changes[mesh.world.rank])
                own = reading.converted, reading.examples, reading.data.fingerprint(), reading.messages
                found.append(mesh.world.all_gather_object(own))
            return found, [mesh.world.all_gather_object(refusal(each)) for each in self.faulty]


@pytest.mark.parametrize("forks", [pytest.param(False, marks=pytest.mark.processes), slow(True)])
def test_ranks_share_the_work_whichever_of_them_share_a_cache(varied, model, tmp_path, forks):
    layouts = [[{"data.cache": tmp_path / name} for name in names] for names in ("aaa", "aaa", "bcb", "dad")]
    layouts.append([{"data.cache": tmp_path / "e"}] * 2 + [{"data.cache": varied["data.train"] / "unusable"}])
    faulty = list(with_faults(varied, tmp_path))
    found, refusals = on_ranks(ReadOnRanks(varied, layouts, faulty, forks), model, workers=3)
    expected = Reading(varied)
    for ranks in found:
        assert [own[1:3] for own in ranks] == [(expected.examples, expected.data.fingerprint())] * 3
        assert ranks[0][3] == expected.messages
    assert refusals == [[refusal(each)] * 3 for each in faulty]
    assert [len(entries(tmp_path / name)) for name in "abcd"] == [1] * 4
    assert not list(tmp_path.glob("*/rows-*/*.partial"))
    shared, again, apart, copied, _ = ([own[0] for own in ranks] for ranks in found)
    assert again == copied == [0, 0, 0]
    assert forks or (shared == apart and sum(shared) == 74 and min(shared) > 10)


def test_a_reader_s_warning_is_given_again(config, tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"No," she said\tthe cat\n')
    first, second = (Reading(config, {"data.train": tmp_path / "a.tsv"}) for _ in range(2))
    assert "text follows a closing quote" in first.messages[0]
    assert (second.converted, second.messages) == (0, first.messages)


def test_prompts_are_cached_with_their_tools(agent_config, tmp_path):
    agent_config |= {"data.cache": tmp_path / "cache"}
    first, second = (Reading(agent_config, recipe="online") for _ in range(2))
    assert (second.converted, second.examples) == (0, first.examples)
    assert_read_anew(first, agent_config, {"online.tools": []}, recipe="online")
