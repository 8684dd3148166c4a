"""A run's mirror: what goes up, what comes down, and what is left alone."""

import json
import shutil
import threading
from itertools import count

import pytest

import drivetrain
from drivetrain import InputError, RunError
from drivetrain.config.loading import load_config
from drivetrain.parallel.group import Group
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.remote.path import RemotePath
from drivetrain.remote.retries import RemoteError
from drivetrain.training.folder import RunFolder
from drivetrain.training.mirror.sync import flush_mirror, restore_from_mirror
from tests.support import tiny
from tests.support.faults import incidents
from tests.support.marks import slow
from tests.support.ranks import training
from tests.training.test_run import assert_same_run

STEPS = {"train.steps": 4, "run.save_every": 1}


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory, model_of):
    """A run after 2 of its 4 steps, with its mirror, and the same run undisturbed."""
    folder = tmp_path_factory.mktemp("mirrored")
    rows = tiny.write_jsonl(folder / "train.jsonl", tiny.chat_rows(11))
    config = {"model.source": model_of("llama"), "data.train": rows, "train.batch_size": 4, "optim.lr": 1e-2}
    config |= STEPS | {"train.precision": "fp32", "train.device": "cpu"}
    drivetrain.sft(config, {"run.dir": folder / "run", "run.mirror": folder / "mirror", "run.stop_at": 2})
    drivetrain.sft(config, {"run.dir": folder / "whole"})
    return config, folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """The config of that run on a host with an empty disk. The first host's folder is `first`."""
    config, folder = stopped_once
    for name, copy in (("run", "first"), ("mirror", "mirror")):
        shutil.copytree(folder / name, tmp_path / copy)
    return config | {"run.dir": tmp_path / "run", "run.mirror": tmp_path / "mirror"}


def folder_of(*layers):
    return RunFolder(load_config(SftConfig, *layers))


def restored(*layers):
    folder = folder_of(*layers)
    try:
        restore_from_mirror(folder, Group())
    finally:
        folder.unlock()
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def listed(mirror):
    return sorted(json.loads((mirror / "mirror.json").read_text())["folders"])


def test_a_run_resumes_on_an_empty_disk_and_ends_with_the_same_mirror_as_folder(stopped, stopped_once, tmp_path):
    seen, mirror = [], tmp_path / "mirror"
    result = drivetrain.sft(stopped, callbacks=[lambda line: seen.append(line["step"])])
    assert seen == [3, 4]
    assert_same_run(result.folder, stopped_once[1] / "whole")
    assert listed(mirror) == ["checkpoints/step-000003", "checkpoints/step-000004", "model"]
    assert contents(mirror) == contents(result.folder) | {"mirror.json": (mirror / "mirror.json").read_bytes()}

    # The first host is behind now, and learns that the run has finished.
    again = drivetrain.sft(stopped, {"run.dir": tmp_path / "first"}, callbacks=[seen.append])
    assert seen == [3, 4] and again.step == 4
    assert_same_run(again.folder, result.folder)


@pytest.mark.parametrize("stride", [11, slow(1)])
def test_whenever_an_upload_is_cut_off_the_mirror_has_a_whole_state(
    stopped, stopped_once, tmp_path, monkeypatch, stride
):
    """The run has finished, and its uploads stop for good after each number of writes in turn."""
    whole = shutil.copytree(stopped_once[1] / "whole", tmp_path / "whole")
    tiny.edit_json(whole / "config.json", started=folder_of(stopped, {"run.dir": tmp_path / "first"}).record["started"])
    sources, real, steps = {2: tmp_path / "first", 3: whole, 4: whole}, RemotePath._request, []

    def cut_off(self, verb, *arguments):
        if verb in ("write", "delete") and next(writes) >= allowed:
            raise RemoteError("the host is lost")
        return real(self, verb, *arguments)

    monkeypatch.setattr(RemotePath, "_request", cut_off)
    for allowed in count(stride - 1, stride):
        writes, mirror = count(), shutil.copytree(tmp_path / "mirror", tmp_path / f"mirror-{allowed}")
        try:
            flush_mirror(folder_of(stopped, {"run.dir": whole, "run.mirror": mirror}), Group())
            is_done = True
        except (RunError, InputError):
            is_done = False
        folder = restored(stopped, {"run.dir": tmp_path / f"run-{allowed}", "run.mirror": mirror})
        (step,) = folder.saved_steps()
        steps.append((step, folder.finished))
        assert contents(folder.checkpoint(step)) == contents(sources[step] / f"checkpoints/step-{step:06}")
        assert tiny.metrics(folder.path)[-1]["step"] >= step and not incidents(folder.path)
        assert not folder.finished or contents(folder.model) == contents(whole / "model")
        if is_done:
            break
    assert steps == sorted(steps) and {(4, False), (4, True)} <= set(steps)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(stopped, tmp_path):
    def spoil(step):
        file = tmp_path / "mirror" / f"checkpoints/step-{step:06}" / "model-00000.safetensors"
        file.write_bytes(file.read_bytes()[:-4] + b"lost")

    spoil(2)
    assert restored(stopped).saved_steps() == [1]
    assert "step-000002 is damaged" in (tmp_path / "run" / "incidents.jsonl").read_text()
    spoil(1)
    for _ in range(2):
        with pytest.raises(InputError, match="has no intact checkpoint"):
            restored(stopped, {"run.dir": tmp_path / "other"})


@pytest.mark.parametrize("name", ["../outside.jsonl", "/outside.jsonl", "trees/../../outside", ".lock", "a\\..\\b", ""])
@pytest.mark.parametrize("part", ["record", "folder", "file"])
def test_an_index_cannot_name_a_place_outside_the_run_folder(stopped, tmp_path, name, part):
    index = json.loads((file := tmp_path / "mirror" / "mirror.json").read_text())
    last = index["folders"]["checkpoints/step-000002"]
    if part == "record":
        index["records"].append(name)
    elif part == "folder":
        index["folders"][name] = last
    else:
        last["files"][name] = last["files"]["manifest.json"]
    file.write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"mirror\.json is damaged"):
        restored(stopped)
    assert not (tmp_path / "run").exists()


def test_another_run_s_mirror_and_other_files_are_left_alone(stopped, stopped_once, tmp_path):
    before, first = contents(tmp_path / "mirror"), {"run.dir": tmp_path / "first"}
    whole = shutil.copytree(stopped_once[1] / "whole", tmp_path / "whole")
    refusals = [
        ({"optim.lr": 1}, "holds a run with another config: optim.lr was"),
        ({"optim.lr": 1, "run.on_change": "new"}, "holds a run with another config"),
        ({"optim.lr": 1, "run.on_change": "new"} | first, "is the earlier run's mirror"),
        ({"run.dir": whole}, "is the mirror of another run"),
        ({"run.mirror": whole}, "run.mirror holds other files"),
        ({"run.mirror": "s3:/bucket/run"}, "neither a path nor a URL"),
        ({"train.steps": 6}, "train.steps was 4 and is now 6"),
        ({"run.mirror": tmp_path}, "must not be inside one another"),
        ({"run.mirror": "https://example.invalid/run"}, "storage that can be listed and written"),
    ]
    for settings, message in refusals:
        with pytest.raises(InputError, match=message):
            drivetrain.sft(stopped, settings)
    assert contents(tmp_path / "mirror") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "mirror", "whole"]


def test_a_damaged_checkpoint_is_restored_from_the_mirror_and_never_replaces_its_copy(stopped, stopped_once, tmp_path):
    first, seen, before = {"run.dir": tmp_path / "first"}, [], contents(tmp_path / "mirror" / "checkpoints")
    for file in (tmp_path / "first").glob("checkpoints/*/*.safetensors"):
        file.unlink()
    flush_mirror(folder_of(stopped, first), Group())
    assert contents(tmp_path / "mirror" / "checkpoints") == before
    result = drivetrain.sft(stopped, first, callbacks=[lambda line: seen.append(line["step"])])
    assert seen == [3, 4]
    assert_same_run(result.folder, stopped_once[1] / "whole")


def test_another_job_s_checkpoint_under_a_listed_name_is_not_resumed_from(stopped, stopped_once, tmp_path):
    theirs, ours = stopped_once[1] / "whole/checkpoints/step-000003", tmp_path / "mirror/checkpoints/step-000002"
    shutil.copytree(theirs, ours, dirs_exist_ok=True)
    index = json.loads((file := tmp_path / "mirror" / "mirror.json").read_text())
    for name, stored in index["folders"]["checkpoints/step-000002"]["files"].items():
        stored["size"] = (ours / name).stat().st_size
    file.write_text(json.dumps(index))
    assert restored(stopped).saved_steps() == [1]


def test_a_restore_deletes_nothing_of_another_run_and_a_user_s_files_stay_at_home(stopped, tmp_path):
    first = shutil.copytree(tmp_path / "first", tmp_path / "run")
    shutil.rmtree(first / "checkpoints")
    (first / "best").mkdir()
    tiny.edit_json(first / "config.json", optim={"lr": 5})
    with pytest.raises(InputError, match=r"run holds a run with another config: optim\.lr was 5"):
        restored(stopped)
    assert (first / "best").exists()
    (tmp_path / "first" / "customers.jsonl").write_text("{}")
    flush_mirror(folder_of(stopped, {"run.dir": tmp_path / "first"}), Group())
    assert not (tmp_path / "mirror" / "customers.jsonl").exists()


def test_a_result_without_its_checkpoint_is_progress_and_a_shorter_run_changes_nothing(stopped, stopped_once, tmp_path):
    ended = shutil.copytree(tmp_path / "first", tmp_path / "ended")
    shutil.copytree(stopped_once[1] / "whole/model", ended / "model")
    flush_mirror(folder_of(stopped, {"run.dir": ended}), Group())
    before = contents(tmp_path / "first")
    with pytest.raises(InputError, match=r"train\.steps was 4 and is now 3"):
        restored(stopped, {"run.dir": tmp_path / "first", "train.steps": 3})
    assert contents(tmp_path / "first") == before
    assert restored(stopped, {"run.dir": tmp_path / "first"}).finished


def test_a_job_that_another_has_taken_over_stops_writing(stopped, tmp_path):
    first, second = folder_of(stopped, {"run.dir": tmp_path / "first"}), restored(stopped)
    for folder in (first, second):
        folder.mirror.begin(folder.started.isoformat())
    before = contents(tmp_path / "mirror")
    shutil.copytree(first.checkpoint(2), first.checkpoint(3))
    with pytest.raises(RunError, match="another job has taken over"):
        flush_mirror(first, Group())
    assert contents(tmp_path / "mirror") == before


def test_training_outruns_a_slow_upload_and_outlasts_a_failing_one(stopped, stopped_once, tmp_path, monkeypatch):
    real, uploading, last_step = RemotePath.upload, threading.Event(), threading.Event()

    def slow_then_failing(self, source):
        if "step-000003" in str(self):
            uploading.set()
            assert last_step.wait(60) and source.exists()
        if "/model/" in str(self):
            raise RemoteError("the bucket is full")
        real(self, source)

    def on_step(line):
        if line["step"] == 4:
            assert uploading.wait(60)
            last_step.set()

    with monkeypatch.context() as patch, pytest.raises(RunError, match="its mirror is behind: the bucket is full"):
        patch.setattr(RemotePath, "upload", slow_then_failing)
        drivetrain.sft(stopped, {"run.keep": 1}, callbacks=[on_step])
    assert_same_run(tmp_path / "run", stopped_once[1] / "whole")
    drivetrain.sft(stopped, {"run.keep": 1})
    assert listed(tmp_path / "mirror") == ["checkpoints/step-000004", "model"]
    for folder in ("run", "mirror"):
        assert [path.name for path in (tmp_path / folder / "checkpoints").iterdir()] == ["step-000004"]


def test_a_checkpoint_that_is_pruned_while_it_goes_up_still_arrives(stopped, tmp_path, monkeypatch):
    folder = folder_of(stopped, {"run.dir": tmp_path / "first", "run.mirror": tmp_path / "new", "run.keep": 1})
    shutil.rmtree(folder.checkpoint(1))
    real, lock, arrived = RemotePath.upload, threading.Lock(), []

    def overtaken(self, source):
        with lock:
            if "step-000002" in str(self) and not folder.checkpoint(3).exists():
                shutil.copytree(folder.checkpoint(2), folder.checkpoint(3))
                folder.prune()
        real(self, source)
        arrived.extend(listed(tmp_path / "new") if self.name == "mirror.json" else ())

    monkeypatch.setattr(RemotePath, "upload", overtaken)
    flush_mirror(folder, Group())
    assert "checkpoints/step-000002" in arrived
    assert folder.saved_steps() == [3] and listed(tmp_path / "new") == ["checkpoints/step-000003"]


@pytest.mark.slow
def test_a_longer_run_and_a_replaced_best_model_are_followed(stopped, tmp_path, memory):
    config = stopped | {"run.mirror": memory, "data.valid": stopped["data.train"], "run.keep_best": True}
    config |= {"lora.rank": 2, "train.steps": 2}
    drivetrain.sft(config)
    longer = drivetrain.sft(config, {"train.steps": 3, "run.dir": tmp_path / "second"}).folder
    names = {each.name for each in RemotePath.of(memory).iterdir() if each.is_dir()}
    assert names == {"checkpoints", "model", "adapter", "model-2", "model-2-adapter", "best", "best-adapter"}
    behind = restored(config, {"train.steps": 3})
    for name in names - {"checkpoints"}:
        assert contents(behind.path / name) == contents(longer / name)


def test_credentials_are_nowhere_and_may_be_rotated(config, web, cli, tmp_path):
    shutil.copy(config["data.train"], web.folder / "rows.jsonl")
    said = ""
    for secret, more in (("hidden-1", {"run.stop_at": 1}), ("hidden-2", {})):
        web.allows = lambda authorization, query, secret=secret: query == f"sig={secret}"
        web.failures = [503] * 6
        url = f"http://me:{secret}@{web.host}/rows.jsonl?sig={secret}"
        urls = {"data.train": url, "data.valid": url, "run.mirror": f"file://{tmp_path}/mirror?token={secret}"}
        code, out, err = cli("sft", config | urls | more)
        assert code == 0, err
        said += out + err
    assert "Trying again" in said and "resuming after step 1" in said and "hidden-" not in said
    assert not [name for name, content in contents(tmp_path).items() if b"hidden-" in content]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "layout"), [("selfplay", {}), ("online", {}), ("sft", {"workers": 2})])
def test_other_recipes_and_layouts_resume_on_one_empty_disk_after_another(config_of, tmp_path, recipe, layout):
    config, train = config_of(recipe, layout) | {"run.timeout": 600}, getattr(drivetrain, recipe)
    whole = train(config, {"run.dir": tmp_path / "whole"})
    for stop in (4, 11, None):
        settings = {"run.dir": tmp_path / f"until-{stop}", "run.mirror": tmp_path / "mirror", "run.stop_at": stop}
        last = train(config, settings)
    tiny.assert_identical(tiny.stored_weights(last.model), tiny.stored_weights(whole.model))
    assert [line.get("loss") for line in last.metrics] == [line.get("loss") for line in whole.metrics]
    assert last.metrics[:4] == tiny.metrics(tmp_path / "until-4")[:4]  # with their times, so they were not taken again
    assert contents(last.folder).keys() == contents(tmp_path / "mirror").keys() - {"mirror.json"}


@pytest.mark.slow
def test_a_job_that_is_asked_to_stop_mirrors_its_last_step_first(config, tmp_path):
    with training(config | {"run.mirror": tmp_path / "mirror", "parallel.workers": 2}) as (launcher, _):
        launcher.terminate()
        assert launcher.wait(300) == 143, launcher.stderr.read()
    assert listed(tmp_path / "mirror") == [f"checkpoints/step-{tiny.metrics(config['run.dir'])[-1]['step']:06}"]
