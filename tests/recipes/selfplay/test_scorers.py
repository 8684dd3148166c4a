"""The neural metrics, against scores that their original packages gave. tests/metrics/record.sh records them."""

import json
import os
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from drivetrain import InputError
from drivetrain.recipes.selfplay.scorers import encoder
from drivetrain.recipes.selfplay.scorers.bleurt import Bleurt
from drivetrain.recipes.selfplay.scorers.comet import Comet
from drivetrain.recipes.selfplay.scorers.embedding import EmbeddingMetric
from drivetrain.recipes.selfplay.scorers.metric import Triple
from tests.support.paths import ROOT

RECORDED = ROOT / "tests" / "metrics" / "recorded"
SCORES = json.loads((RECORDED / "scores.json").read_text("utf-8"))
TRIPLES = [Triple(*texts) for texts in SCORES["triples"]]
KINDS = {"bleurt": Bleurt, "comet": Comet, "embedding": EmbeddingMetric}
CKPT = "checkpoints/model.ckpt"
PICKLES = [("bleurt", "pytorch_model.bin"), ("comet", CKPT), ("embedding-dense", "2_Dense/pytorch_model.bin")]


def load(variant, place=None, device="cpu", dtype=torch.float32):
    return KINDS[variant.split("-")[0]](str(place or RECORDED / variant), torch.device(device), dtype)


def recorded(variant, error=1e-5):
    return pytest.approx(SCORES["tiny"][variant], abs=error)


@pytest.fixture
def copy_of(tmp_path):
    shutil.copytree(RECORDED / "xlm-roberta", tmp_path / "xlm-roberta")
    return lambda variant: shutil.copytree(RECORDED / variant, tmp_path / variant)


def edit(path, change):
    """Applies a function, or a mapping of new values, to the settings or tensors in a file."""
    read, write = {
        ".json": (lambda: json.loads(path.read_bytes()), lambda content: path.write_text(json.dumps(content))),
        ".yaml": (lambda: yaml.safe_load(path.read_bytes()), lambda content: path.write_text(yaml.safe_dump(content))),
        ".safetensors": (lambda: load_file(path), lambda content: save_file(content, path)),
    }.get(path.suffix, (lambda: torch.load(path), lambda content: torch.save(content, path)))
    content = read()
    part = content["state_dict"] if path.suffix == ".ckpt" else content
    change(part) if callable(change) else part.update(change)
    write(content)


def refusal(variant, place):
    with pytest.raises(InputError) as caught:
        load(variant, place)
    assert str(caught.value).startswith(f"{place}: ") and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("variant", SCORES["tiny"])
def test_scores_equal_the_original_package_s(variant, device, monkeypatch):
    metric = load(variant, device=device)
    assert metric(TRIPLES) == recorded(variant)
    assert metric([]) == []
    if isinstance(metric, EmbeddingMetric):
        metric.forget()
    for budget in ("_CPU_BATCH_TOKENS", "_GPU_BATCH_TOKENS"):
        monkeypatch.setattr(encoder, budget, 40)  # less than the longest texts
    assert metric(TRIPLES[::-1])[::-1] == recorded(variant)


@pytest.mark.hub
def test_minilm_equals_sentence_transformers():
    [(name, scores)] = SCORES["hub"].items()
    assert load("embedding", name)(TRIPLES) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("variant", ["bleurt", "comet-softmax-norm", "comet-kiwi", "embedding-dense"])
def test_bf16_comes_close_without_rounding_the_scores(variant, device):
    scores = load(variant, device=device, dtype=torch.bfloat16)(TRIPLES)
    assert scores == recorded(variant, 0.05)
    assert scores != torch.tensor(scores).bfloat16().tolist()


def test_loading_is_silent_and_draws_no_random_numbers(capfd, copy_of):
    edit((folder := copy_of("embedding")) / "model.safetensors", lambda weights: weights.pop("pooler.dense.weight"))
    state = torch.get_rng_state()
    assert load("embedding", folder)(TRIPLES) == recorded("embedding")
    load("bleurt"), load("comet")
    assert torch.equal(torch.get_rng_state(), state)
    assert capfd.readouterr() == ("", "")


def test_a_text_is_embedded_once_until_it_is_forgotten():
    metric, embedded = load("embedding"), []
    metric.model.register_forward_pre_hook(lambda _, inputs: embedded.extend(inputs[0]))
    metric([Triple("x", "a", "b"), Triple("y", "b", "a")])
    metric([Triple("z", "a", "c")])
    assert len(embedded) == 3
    metric.forget()
    assert metric([Triple("", "a", "a")]) == pytest.approx([1])
    assert len(embedded) == 4


def test_pooling_settings_in_their_older_form(copy_of):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": False}
    (path := (folder := copy_of("embedding-dense")) / "1_Pooling/config.json").write_text(json.dumps(flags))
    assert load("embedding", folder)(TRIPLES) == recorded("embedding-dense")
    edit(path, {"pooling_mode_mean_tokens": True})
    assert "pooling_mode is cls with mean" in refusal("embedding", folder)


def test_kiwi_needs_no_reference():
    assert load("comet").needs_reference
    assert not (kiwi := load("comet-kiwi")).needs_reference
    assert kiwi([triple._replace(reference="") for triple in TRIPLES]) == recorded("comet-kiwi")


def test_an_older_copy_of_kiwi_says_sparsemax_and_means_softmax(copy_of):
    edit((folder := copy_of("comet-kiwi")) / "hparams.yaml", {"layer_transformation": "sparsemax"})
    edit(folder / CKPT, {"encoder.model.embeddings.position_ids": torch.arange(50)[None]})
    assert load("comet", folder)(TRIPLES) == recorded("comet-kiwi")


def test_comet_by_its_checkpoint_s_path(copy_of, tmp_path, monkeypatch):
    link = copy_of("comet") / CKPT
    link.symlink_to(link.rename(tmp_path / "blob"))  # as in the hub's cache
    monkeypatch.chdir(link.parent)
    assert load("comet", "model.ckpt")(TRIPLES) == recorded("comet")
    assert "no such file" in refusal("comet", "other.ckpt")


@pytest.mark.parametrize("variant", ["bleurt", "comet", "embedding", "embedding-dense"])
def test_hub_ids(variant, server, copy_of):
    def files(folder):
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = copy_of(variant)
    if variant == "comet":
        edit(folder / "hparams.yaml", {"pretrained_model": "org/encoder"})
    unwanted = dict.fromkeys(["modeling.py", "onnx/tokenizer.json", "onnx/config.json"], b"")
    unwanted |= {"pytorch_model.bin": b""} if variant in ("comet", "embedding") else {}
    server.repos |= {"org/metric": files(folder) | unwanted, "org/encoder": files(RECORDED / "xlm-roberta") | unwanted}
    assert load(variant, "org/metric")(TRIPLES) == recorded(variant)
    assert not server.fetched & unwanted.keys()
    assert "could be fetched from the hub" in refusal(variant, "org/absent")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(("variant", "file"), PICKLES)
def test_a_pickle_s_code_is_not_run(variant, file, copy_of, tmp_path):
    edit((folder := copy_of(variant)) / file, {"extra": Payload(tmp_path / "ran")})
    assert "could run code" in refusal(variant, folder)
    assert not (tmp_path / "ran").exists()


def test_code_in_settings_is_not_run(copy_of, tmp_path):
    (folder := copy_of("comet")).joinpath("hparams.yaml").write_text(
        f"!!python/object/apply:os.mkdir ['{tmp_path}/ran']"
    )
    assert "cannot use" in refusal("comet", folder)
    (folder := copy_of("embedding")).joinpath("own.py").write_text(f"import os; os.mkdir('{tmp_path}/ran')")
    edit(folder / "config.json", {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}})
    assert "needs code" in refusal("embedding", folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("variant", "file"),
    [
        *PICKLES,
        *(("bleurt", file) for file in ("config.json", "spm.model")),
        *(("comet", file) for file in ("hparams.yaml", "../xlm-roberta/config.json")),
        *(("embedding", file) for file in ("modules.json", "config.json", "model.safetensors", "tokenizer.json")),
        ("embedding", "1_Pooling/config.json"),
    ],
)
def test_damaged_and_missing_files(variant, file, copy_of):
    path = (folder := copy_of(variant)) / file
    if file == "tokenizer.json":
        (folder / "sentencepiece.bpe.model").unlink(missing_ok=True)
    for content in (path.read_bytes()[: path.stat().st_size // 3], b"", b"[1]", b"\xff\xfe\x00junk", None):
        path.unlink() if content is None else path.write_bytes(content)
        assert path.stem in refusal(variant, folder).removeprefix(f"{folder}: ")


@pytest.mark.parametrize(
    ("variant", "file", "key"),
    [
        ("bleurt", "pytorch_model.bin", "classifier.bias"),
        ("bleurt", "pytorch_model.bin", "bleurt.encoder.layer.1.output.dense.bias"),
        ("comet", CKPT, "layerwise_attention.gamma"),
        ("comet", CKPT, "estimator.ff.3.weight"),
        ("comet", CKPT, "encoder.model.encoder.layer.1.output.dense.bias"),
        ("embedding", "model.safetensors", "encoder.layer.1.output.dense.bias"),
        ("embedding-dense", "4_Dense/pytorch_model.bin", "linear.bias"),
    ],
)
def test_weights_that_do_not_fit(variant, file, key, copy_of):
    path, name = (folder := copy_of(variant)) / file, key.removeprefix("bleurt.").removeprefix("encoder.model.")
    edit(path, {f"{key}_2": torch.zeros(1)})
    assert f"its weights hold {name}_2" in refusal(variant, folder)
    edit(path, lambda weights: weights.update({key: weights.pop(f"{key}_2").repeat(3)}))
    assert f"its weight {name} has the size [3]" in refusal(variant, folder)
    edit(path, lambda weights: weights.pop(key))
    assert f"its weights lack {name}" in refusal(variant, folder)


@pytest.mark.parametrize(
    ("variant", "file", "key", "value"),
    [
        ("bleurt", "config.json", "model_type", "bert"),
        ("bleurt", "tokenizer_config.json", "do_lower_case", True),
        ("comet", "hparams.yaml", "class_identifier", "xcomet_metric"),
        ("comet", "hparams.yaml", "encoder_model", "XLM-RoBERTa-XL"),
        ("comet", "hparams.yaml", "pool", "max"),
        ("comet", "hparams.yaml", "layer", 1),
        ("comet", "hparams.yaml", "layer_transformation", "entmax"),
        ("comet", "hparams.yaml", "activations", "Sigmoid"),
        ("comet", "hparams.yaml", "final_activation", "Tanh"),
        ("comet-kiwi", "hparams.yaml", "sent_layer", 1),
        ("comet-kiwi", "hparams.yaml", "input_segments", ["mt", "src", "ref"]),
        ("embedding", "1_Pooling/config.json", "pooling_mode", "lasttoken"),
        ("embedding", "1_Pooling/config.json", "include_prompt", False),
        ("embedding", "sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("embedding", "sentence_bert_config.json", "tokenizer_args", {"model_max_length": 9}),
        ("embedding", "config_sentence_transformers.json", "truncate_dim", 4),
        ("embedding-dense", "2_Dense/config.json", "activation_function", "own.Activation"),
        ("embedding-dense", "2_Dense/config.json", "module_input_name", "token_embeddings"),
    ],
)
def test_other_settings_are_refused_by_name(variant, file, key, value, copy_of):
    edit((folder := copy_of(variant)) / file, {key: value})
    assert f"{key} is {value}; supported: " in refusal(variant, folder)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.LSTM", "own.Dense"])
def test_other_modules_are_refused_by_name(kind, copy_of):
    edit((folder := copy_of("embedding")) / "modules.json", lambda modules: modules.append({"type": kind, "path": "2"}))
    assert kind.removeprefix("sentence_transformers.models.") + ";" in refusal("embedding", folder)


def test_a_tokenizer_with_more_tokens_than_the_model(copy_of):
    edit((folder := copy_of("bleurt")) / "config.json", {"vocab_size": 10})
    assert "its weights only 10" in refusal("bleurt", folder)
