"""COMET-22 and CometKiwi-22, in the format of the package unbabel-comet."""

import os
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from drivetrain.checkpoints.locate import folder_with, local_folder
from drivetrain.data.readers import hub
from drivetrain.errors import InputError, blame
from drivetrain.recipes.selfplay.scorers import encoder, stored
from drivetrain.recipes.selfplay.scorers.metric import Triple
from drivetrain.recipes.selfplay.scorers.stored import Weights, choice, reading
from drivetrain.storage import read_json

_SETTINGS, _CHECKPOINT = "hparams.yaml", "checkpoints/model.ckpt"
_UNUSED = ("layerwise_attention.dropout_", "hidden2tag.", "wordloss.")  # for training, and for tagging words
_HEAD_ROWS = 1024


class Comet:
    """A COMET model. It compares the embeddings of a triple, or as CometKiwi reads source and translation together."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import XLMRobertaModel

        with blame(name):
            folder, checkpoint = _locate(name)
            settings = _Hparams(folder / _SETTINGS)
            self.needs_reference, self.standardize = settings.needs_reference, settings.standardize
            with blame(f"its encoder {settings.encoder}"):
                config, self.tokenizer = _encoder_files(settings.encoder, folder)
            checkpoint = checkpoint or hub.download(name, [_CHECKPOINT], revision=folder.name) / _CHECKPOINT
            weights = stored.read_pickle(checkpoint, "state_dict")
            weights = {key: value for key, value in weights.items() if not key.startswith(_UNUSED)}
            self.mix = _mix(weights, config.num_hidden_layers + 1, settings.sparse)
            self.head = _head(weights, config.hidden_size * (6 if self.needs_reference else 1), settings).to(device)
            body = stored.take_part(weights, "encoder.model.")
            self.model = encoder.build(XLMRobertaModel, config, body, dtype, "pooler", add_pooling_layer=False)
            self.model.to(device)
            stored.refuse_unexpected(weights)
        self.positions, self.pad_id = config.max_position_embeddings - 2, self.tokenizer.pad_token_id

    @torch.no_grad()
    def __call__(self, triples: list[Triple]) -> list[float]:
        if not triples:
            return []
        texts = list(dict.fromkeys(text for triple in triples for text in triple[: 3 if self.needs_reference else 2]))
        rows = encoder.token_ids(self.tokenizer, texts, self.positions - 2)
        index = {text: number for number, text in enumerate(texts)}
        if not self.needs_reference:
            joined = [self._join(rows[index[each.translation]], rows[index[each.source]]) for each in triples]
            return encoder.in_batches(self._score_joined, joined, self.model).tolist()
        vectors = encoder.in_batches(self._embed, rows, self.model)
        numbers = torch.tensor([[index[text] for text in triple[:3]] for triple in triples])
        return torch.cat([self._compare(*vectors[part].unbind(1)) for part in numbers.split(_HEAD_ROWS)]).tolist()

    def _join(self, translation: list[int], source: list[int]) -> list[int]:
        """CometKiwi's input.

        `<s> translation </s></s> source </s>`. COMET cuts off the end, even if that is the whole source.
        """
        ids = [*translation, self.tokenizer.sep_token_id, *source[1:]]
        return [token for token in ids if token != self.pad_id][: self.positions]

    def _score_joined(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.head(self._mixed_layers(ids, mask)[:, 0])[:, 0]

    def _embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        """A batch's sentence embeddings."""
        # To COMET, a "<pad>" spelt out in a text is a token whose vector is zero.
        return encoder.mean_of_tokens(self._mixed_layers(ids, mask) * (ids != self.pad_id)[..., None], mask)

    def _compare(self, source: Tensor, translation: Tensor, reference: Tensor) -> Tensor:
        """Scores from the embeddings of sources, translations and references."""
        features = [translation, reference]
        for other in (reference, source):
            features += [translation * other, (translation - other).abs()]
        return self.head(torch.cat(features, dim=1))[:, 0]

    def _mixed_layers(self, ids: Tensor, mask: Tensor) -> Tensor:
        """The learned mix of all layers' hidden states: [texts, tokens, width], in fp32 like the head."""
        layers = self.model(ids, attention_mask=mask.long(), output_hidden_states=True).hidden_states
        mixed = torch.zeros_like(layers[0], dtype=torch.float32)
        for share, states in zip(self.mix, layers, strict=True):
            mixed.add_(_standardized(states, mask) if self.standardize else states, alpha=share)
        return mixed


def _standardized(states: Tensor, mask: Tensor) -> Tensor:
    """COMET's layer norm, which is over all of a text's values and not token by token."""
    centred = states - encoder.mean_of_tokens(states, mask).mean(1)[:, None, None]
    return centred * (encoder.mean_of_tokens(centred.square(), mask).mean(1)[:, None, None] + 1e-12).rsqrt()


class _Hparams:
    """What `hparams.yaml` says of the network. Any setting that would need other code is refused."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"there is no {path}, so it is not a COMET model")
        with reading(path):
            found = yaml.safe_load(path.read_bytes())
            if not isinstance(found, dict):
                raise InputError(f"{path} should hold a mapping")
            kind = choice("class_identifier", found["class_identifier"], ["regression_metric", "unified_metric"])
            joint = kind == "unified_metric"
            pooling = {"sent_layer": "mix"} if joint else {"layer": "mix", "pool": "avg"}
            for key, value in ({"encoder_model": "XLM-RoBERTa", "activations": "Tanh"} | pooling).items():
                choice(key, found.get(key, value), [value])
            if joint:
                choice("input_segments", found["input_segments"], [["mt", "src"]])
            transformation = found.get("layer_transformation", "sparsemax" if joint else "softmax")
            choice("layer_transformation", transformation, ["softmax", "sparsemax", "sparsemax_patch"])
            # CometKiwi was trained by a release that used softmax whatever this setting said. Newer copies of it say
            # sparsemax_patch; older ones are known by word_weights, which no release that obeys the setting writes.
            self.sparse = transformation == "sparsemax" and not (joint and "word_weights" in found)
            self.needs_reference, self.encoder = not joint, str(found["pretrained_model"])
            self.standardize = bool(found.get("layer_norm", True))
            self.hidden_sizes = [int(size) for size in found["hidden_sizes"]]
            self.sigmoid = bool(choice("final_activation", found.get("final_activation"), [None, "Sigmoid"]))


def _locate(name: str) -> tuple[Path, Path | None]:
    """The model's folder, and its checkpoint unless that is still on the hub."""
    path = Path(name).expanduser()
    if path.suffix == ".ckpt":
        if not os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, it accepts names that are too long
            raise InputError("there is no such file")
        return path.parent.resolve().parent, path  # in the hub's cache, the file itself is a link to elsewhere
    if folder := local_folder(name):
        return folder, folder / _CHECKPOINT
    return hub.download(name, [_SETTINGS]), None


def _encoder_files(name: str, beside: Path) -> tuple[Any, Any]:
    """The encoder's config and tokenizer; its weights are the checkpoint's. A relative path may start at `beside`."""
    from transformers import XLMRobertaConfig

    folder = beside / name
    if not os.path.isdir(folder):  # noqa: PTH112 - unlike Path.is_dir, it accepts names that are too long
        folder = folder_with(name, ["config.json", *encoder.TOKENIZER_FILES])
    settings = read_json(folder / "config.json")
    choice("model_type", settings.get("model_type"), ["xlm-roberta"])
    with reading(folder / "config.json"):
        config = XLMRobertaConfig.from_dict(settings | {"use_cache": False})
    return config, encoder.read_tokenizer(folder, config)


def _mix(weights: Weights, layers: int, sparse: bool) -> list[float]:
    """Each layer's factor in the mix, with the embeddings as the first layer."""
    scores = torch.cat([stored.take(weights, f"layerwise_attention.scalar_parameters.{k}", 1) for k in range(layers)])
    shares = _sparsemax(scores) if sparse else scores.softmax(0)
    return (shares * stored.take(weights, "layerwise_attention.gamma", 1)).tolist()


def _sparsemax(scores: Tensor) -> Tensor:
    """Sparsemax, which lowers all scores alike until those above zero sum to one."""
    # For each k, the drop that makes the k highest sum to one. Any but the right k gives too small a drop.
    drops = (scores.sort(descending=True).values.cumsum(0) - 1) / torch.arange(1, len(scores) + 1)
    return (scores - drops.max()).clamp(min=0)


def _head(weights: Weights, width: int, settings: _Hparams) -> nn.Sequential:
    """The feed-forward regressor on top of the encoder."""
    layers: list[nn.Module] = []
    for number, size in enumerate([*settings.hidden_sizes, 1]):
        # COMET's numbering counts an activation and a dropout after each.
        layers += [stored.take_linear(weights, f"estimator.ff.{3 * number}", width, size), nn.Tanh()]
        width = size
    return nn.Sequential(*layers[:-1], nn.Sigmoid() if settings.sigmoid else nn.Identity())
