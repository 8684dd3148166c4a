"""BLEURT-20 and its distilled versions, in the format of the package bleurt-pytorch."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drivetrain.checkpoints.locate import folder_with
from drivetrain.errors import InputError, blame
from drivetrain.recipes.selfplay.scorers import encoder, stored
from drivetrain.recipes.selfplay.scorers.metric import Triple
from drivetrain.recipes.selfplay.scorers.stored import Weights, choice, reading
from drivetrain.storage import read_json

_ARCHITECTURE = (
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act",
    "max_position_embeddings", "type_vocab_size", "layer_norm_eps",
)  # fmt: skip
_SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]")


class Bleurt:
    """A BLEURT model, which scores a translation against its reference."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        with blame(name):
            folder = folder_with(name, ["config.json", "tokenizer_config.json", "spm.model"])
            kind, config = _architecture(folder / "config.json")
            self.tokenizer = _SentencePieceTokenizer(folder)
            encoder.check_vocabulary(len(self.tokenizer.model), config)
            weights = stored.read_weights(name, folder)
            # In bf16, scores near 1 would come in steps of 1/256, and many would tie.
            self.head = nn.Sequential(
                stored.take_linear(weights, "bleurt.pooler.dense", config.hidden_size, config.hidden_size),
                nn.Tanh(),
                stored.take_linear(weights, "classifier", config.hidden_size, 1),
            ).to(device)
            self.model = encoder.build(kind, config, _encoder_part(weights), dtype, add_pooling_layer=False).to(device)
            stored.refuse_unexpected(weights)

    def __call__(self, triples: list[Triple]) -> list[float]:
        if not triples:
            return []
        start, end = self.tokenizer.special["[CLS]"], self.tokenizer.special["[SEP]"]
        room = self.model.config.max_position_embeddings - 3
        rows, boundaries = [], []
        for triple in triples:
            reference, translation = self.tokenizer(triple.reference), self.tokenizer(triple.translation)
            # The longer text is cut first, and the translation on a tie.
            reference = reference[: max(room - len(translation), (room + 1) // 2)]
            rows.append([start, *reference, end, *translation[: room - len(reference)], end])
            boundaries.append(len(reference) + 2)
        return encoder.in_batches(self._score, rows, self.model, boundaries).tolist()

    def _score(self, ids: Tensor, mask: Tensor, boundaries: Tensor) -> Tensor:
        """A batch's scores. `boundaries` has the position at which each translation starts."""
        segments = torch.arange(ids.shape[1], device=ids.device) >= boundaries[:, None]
        states = self.model(ids, attention_mask=mask.long(), token_type_ids=segments.long()).last_hidden_state
        return self.head(states[:, 0].float())[:, 0]


class _SentencePieceTokenizer:
    """BLEURT's tokenizer. It uses SentencePiece itself, as transformers' conversions split some texts differently."""

    def __init__(self, folder: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        path = folder / "spm.model"
        if not path.exists():
            raise InputError("it has no spm.model; the English BLEURTs before BLEURT-20 are not supported")
        settings = stored.optional_json(folder / "tokenizer_config.json")
        for key in ("do_lower_case", "split_by_punct"):
            choice(key, settings.get(key, False), [False])
        with reading(path):
            self.model = SentencePieceProcessor(model_file=str(path))
            ids = {token: self.model.piece_to_id(token) for token in _SPECIAL_TOKENS}
            self.special = {token: index for token, index in ids.items() if self.model.id_to_piece(index) == token}
        if not {"[CLS]", "[SEP]"} <= self.special.keys():
            raise InputError(f"{path} lacks [CLS] or [SEP]")
        self._at_special = re.compile(f"({'|'.join(map(re.escape, self.special))})")

    def __call__(self, text: str) -> list[int]:
        parts = ([self.special[p]] if p in self.special else self.model.encode(p) for p in self._at_special.split(text))
        return [token for part in parts for token in part]


def _architecture(path: Path) -> tuple[Any, Any]:
    """The class and config of the same network in transformers. RemBERT is BERT with narrower embeddings."""
    import transformers

    settings = read_json(path)
    choice("model_type", settings.get("model_type"), ["bleurt"])
    with reading(path):
        shared = {key: settings[key] for key in _ARCHITECTURE} | {"use_cache": False}
        if (width := settings.get("embedding_size")) is None:
            return transformers.BertModel, transformers.BertConfig(**shared)
        no_ids = {"bos_token_id": None, "eos_token_id": None}  # its defaults may lie outside the vocabulary
        return transformers.RemBertModel, transformers.RemBertConfig(input_embedding_size=width, **shared, **no_ids)


def _encoder_part(weights: Weights) -> Weights:
    """Takes the encoder's weights, under transformers' names."""
    part = stored.take_part(weights, "bleurt.")
    return {key.replace("embedding_projection", "embedding_hidden_mapping_in"): value for key, value in part.items()}
