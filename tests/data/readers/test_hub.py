"""Hub ids, through the real client and a stand-in for the hub on loopback."""

import gzip
import json

import pytest

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from drivetrain.data.readers import hub
from drivetrain.data.readers.files import read_rows
from tests.support import tiny
from tests.support.hub import COMMIT

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train_sft, path: main/train_sft-*}
  - {split: validation, path: [main/held.jsonl]}
- config_name: extra
  data_files: extra/*.csv
---
"""


def dataset(*names, card=None):
    """Each file's one row is its own name."""
    files = {name: f"text\n{name}" if name.endswith(".csv") else json.dumps({"text": name}) for name in names}
    return {name: text.encode() for name, text in (files | ({"README.md": card} if card else {})).items()}


def texts(subset, split):
    return [row["text"] for file in hub.dataset_files("org/data", subset, split) for _, row in read_rows(file)]


def test_a_card_s_subsets_and_splits(server):
    shards = ["main/train_sft-0.jsonl", "main/train_sft-1.jsonl"]
    server.repos["org/data"] = dataset(*shards, "main/held.jsonl", "extra/a.csv", "load.py", card=CARD)
    assert texts("main", "train_sft") == shards
    assert server.fetched == {"README.md", *shards}
    assert texts("main", "validation") == ["main/held.jsonl"]
    assert texts("extra", "train") == ["extra/a.csv"]
    with pytest.raises(InputError, match="subsets of org/data: main, extra"):
        texts(None, "train")
    with pytest.raises(InputError, match="no split 'train'; it has train_sft, validation"):
        texts("main", "train")


def test_splits_named_by_their_files(server):
    names = [
        "data/train-00000.jsonl",
        "my_train.csv",
        "train/a.json",
        "dev.jsonl",
        "data/test.jsonl",
        "constraints.csv",
    ]
    server.repos["org/data"] = dataset(*names, card="No metadata here.")
    assert [texts(None, split) for split in ("train", "validation", "test")] == [names[2:3], names[3:4], names[4:5]]
    assert texts("data", "train") == names[:1]
    with pytest.raises(InputError, match="no JSON, CSV or Parquet files for the split 'other'"):
        texts(None, "other")


def test_a_dataset_without_splits_is_all_for_training(server):
    server.repos["org/data"] = dataset("alpaca.json", "dataset_infos.json")
    assert texts(None, "train") == ["alpaca.json"]


def test_a_hub_model_trains_on_a_hub_dataset_and_inspect_fetches_no_weights(server, config, model):
    server.repos["org/model"] = {file.name: file.read_bytes() for file in model.iterdir()} | {"modeling.py": b"1/0"}
    server.repos["org/data"] = dataset("main/train_sft-0.jsonl", "main/held.jsonl", card=CARD)
    config |= {"model.source": "org/model", "data.train": "org/data", "data.valid": "org/data"}
    config |= {"data.hub_subset": "main", "data.hub_split": "train_sft"}
    assert len(drivetrain.inspect("sft", config)) == 1
    assert "model.safetensors" not in server.fetched
    assert [list(line)[1] for line in tiny.metrics(drivetrain.sft(config).folder)] == ["split", "loss", "split"]
    assert "modeling.py" not in server.fetched


def test_the_weights_come_from_the_config_s_commit_when_the_branch_moves(server, model):
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    server.repos["org/model"] = files
    source = ModelSource(ModelConfig(source="org/model"))
    server.main = "b" * 40
    server.repos[f"org/model@{server.main}"] = files | {"model.safetensors": b"something else"}
    assert source.fingerprint == ModelSource(ModelConfig(source=str(model))).fingerprint


def test_a_repository_that_is_no_model_is_named(server, config):
    server.repos["org/model"] = {"model.gguf": b"GGUF"}
    with pytest.raises(InputError, match=r"^org/model has no config\.json"):
        drivetrain.sft(config | {"model.source": "org/model"})


@pytest.mark.parametrize("key", ["model.source", "data.train"])
def test_an_unknown_id_is_bad_input(server, config, cli, key):
    code, _, messages = cli("sft", config | {key: "org/absent"})
    assert (code, len(messages.splitlines()), "org/absent is not a local path" in messages) == (2, 1, True)


def test_a_card_s_star_stays_in_its_folder_and_finds_compressed_files(server):
    card = "---\nconfigs:\n- data_files:\n  - {split: train, path: data/*}\n  - {split: test, path: data/test/*}\n---\n"
    server.repos["org/data"] = dataset("data/a.jsonl", "data/test/b.jsonl", card=card)
    server.repos["org/data"]["data/c.jsonl.gz"] = gzip.compress(b'{"text": "zipped"}')
    assert (texts(None, "test"), texts(None, "train")) == (["data/test/b.jsonl"], ["data/a.jsonl", "zipped"])


def test_a_gated_model_says_to_accept_its_licence_and_log_in(server):
    with pytest.raises(InputError, match=r"org/gated is gated: accept its licence .* log in"):
        ModelSource(ModelConfig(source="org/gated"))


@pytest.mark.parametrize("recipe", ["sft", "pretrain"])
def test_a_run_resumes_from_the_commit_that_it_began_with(server, config, tmp_path, recipe):
    def rows(seed):
        texts = (" ".join(row.values()) for row in tiny.chat_rows(11, seed))
        return {"train.jsonl": "\n".join(json.dumps({"text": text}) for text in texts).encode()}

    server.repos["org/data"], server.repos[f"org/data@{'b' * 40}"] = rows(0), rows(1)
    config |= {"data.train": "org/data", "data.max_length": 16, "train.steps": 2}
    first = drivetrain.inspect(recipe, config)
    run = drivetrain.train(recipe, config, {"run.stop_at": 1})
    assert json.loads((run.folder / "config.json").read_text())["data_commits"] == {"org/data": COMMIT}
    server.main = "b" * 40
    assert drivetrain.inspect(recipe, config) != first
    assert drivetrain.train(recipe, config).step == 2
    for named in ({"data.hub_revision": COMMIT}, {"data.train": [{"path": "org/data", "revision": COMMIT}]}):
        assert drivetrain.inspect(recipe, config, named) == first


def test_a_revision_is_named_if_it_is_missing_or_has_no_meaning(server, config):
    with pytest.raises(InputError, match="from the hub at the revision v2"):
        drivetrain.inspect("sft", config, {"data.train": "org/absent", "data.hub_revision": "v2"})
    with pytest.raises(InputError, match=r"train\.jsonl is no dataset on the hub"):
        drivetrain.inspect("sft", config, {"data.train": [{"path": str(config["data.train"]), "revision": "v2"}]})
