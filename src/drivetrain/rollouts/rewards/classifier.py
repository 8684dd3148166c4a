"""A Hugging Face sequence classifier as a reward: on the engine, or else whole on every rank, in transformers."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from drivetrain.activity import phase
from drivetrain.checkpoints.locate import folder_with, model_folder
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import StoredModelConfig
from drivetrain.config.text import library_errors
from drivetrain.console import log
from drivetrain.data.chat.messages import IMAGE
from drivetrain.data.chat.tokenizer import load_tokenizer
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.engine.engine import Engine
from drivetrain.errors import InputError, SaveAndAbort, blame, first_line
from drivetrain.model.classifier import SCORED_AT_EOS, label_count
from drivetrain.model.families import FAMILIES
from drivetrain.model.transformers_backbone.build import quietly
from drivetrain.parallel.dims import problems
from drivetrain.parallel.mesh import Mesh
from drivetrain.rollouts.groups import Rollout
from drivetrain.storage import read_json

FILES = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.jinja", "model*.safetensors*"]
FILES += ["adapter_*", "manifest.json"]
_BATCH_TOKENS = 4096

Encoding = tuple[tuple[int, ...], ...]
"""Token ids, and segment ids if the model takes them."""

LoadFrozen = Callable[[ModelSource], Engine]


class RewardModel:
    """A sequence classifier whose output, or one label's log-odds, is the reward. All ranks call it together."""

    def __init__(self, name: str, label: str | None, mesh: Mesh, dtype: torch.dtype, load: LoadFrozen) -> None:
        self.name, self.mesh, self.engine, unused = name, mesh, None, None
        with blame(f"reward.model {name}"):
            if source := _for_the_engine(name, mesh):
                self.tokenizer, config, positions = source.tokenizer, source.config, source.spec.context_length
                labels = config.get("id2label") or {at: f"LABEL_{at}" for at in range(source.spec.num_labels)}
            else:
                folder = folder_with(name, FILES)
                self.model, self.tokenizer = _load(folder, dtype).to(mesh.device), load_tokenizer(folder, name)
                config, labels = self.model.config.to_dict(), self.model.config.id2label
                positions = getattr(self.model.config, "max_position_embeddings", None) or 2**30
                # RoBERTa's positions start after its padding id.
                unused = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None)
            labels = {int(index): str(text) for index, text in labels.items()}
            self.label, self.engine = _label(labels, label), load(source) if source else None
        if self.label is not None:
            log.info(f"{name}: the reward is the log-odds of {labels[self.label]}")
        self.max_length = min(self.tokenizer.model_max_length, positions - (0 if unused is None else unused + 1))
        self.pad_id = config.get("pad_token_id") if (config.get("pad_token_id") or 0) >= 0 else None
        self.ending = self.tokenizer.eos_token if config.get(SCORED_AT_EOS) else ""
        self.tokenizer.truncation_side = "left"  # the end of the reply matters more than the start of the prompt

    @phase("the reward model")
    def __call__(self, rollouts: list[Rollout]) -> list[float | None]:
        """Each rollout's score. Equal texts are scored once, so they tie exactly."""
        encodings = [self._encode(rollout) for rollout in rollouts]
        distinct = sorted(set(encodings), key=lambda encoding: (-len(encoding[0]), encoding))
        scores = self._packed(self.engine, distinct) if self.engine else self._padded(distinct)
        for rollout, score in zip(rollouts, map(scores.__getitem__, encodings), strict=True):
            if isinstance(score, str) or not abs(score) < 1e30:
                raise SaveAndAbort(f"the reward model {self.name} gave {score} for a reply to {rollout.prompt.origin}")
        return [scores[encoding] for encoding in encodings]

    def _packed(self, engine: Engine, encodings: list[Encoding]) -> dict[Encoding, Any]:
        """The scores at each text's last token that is not padding, where transformers reads them."""
        examples, rows = [], engine.source.spec.vocab_size
        if beyond := [encoding for encoding in encodings if max(encoding[0], default=0) >= rows]:
            unknown = f"an error (index out of range: it has {rows:,} tokens, and its tokenizer more)"
            return dict.fromkeys(encodings, 0.0) | dict.fromkeys(beyond, unknown)
        for ids in (np.array(encoding[0] or [0], np.int32) for encoding in encodings):
            last = max(np.flatnonzero(ids != self.pad_id), default=0)
            examples.append(Example((TokenSequence.scored(ids[: last + 1]),)))
        return dict(zip(encodings, self._rewards(torch.cat(engine.scores(examples))), strict=True))

    def _padded(self, encodings: list[Encoding]) -> dict[Encoding, Any]:
        """The scores, or errors, of which each rank finds a share. The longest texts come first."""
        world, scores = self.mesh.world, dict[Encoding, Any]()
        mine = encodings[world.rank :: world.size]
        while mine:
            # Without a padding id, a decoder could not find the last token of a shorter text.
            count = 1 if self.pad_id is None else max(1, _BATCH_TOKENS // max(len(mine[0][0]), 1))
            try:
                scores |= zip(mine[:count], self._score(mine[:count]), strict=True)
            except (RuntimeError, IndexError, ValueError) as error:  # the other ranks must learn of it, to save
                scores |= dict.fromkeys(mine[:count], f"an error ({first_line(error)})")
            mine = mine[count:]
        return {encoding: score for theirs in world.all_gather_object(scores) for encoding, score in theirs.items()}

    def _encode(self, rollout: Rollout) -> Encoding:
        """Tokenises a prompt with its reply: through the classifier's chat template, as a pair, or as one text."""
        start, tokenizer, reply = rollout.prompt.start, self.tokenizer, rollout.text
        if isinstance(start, ChatRow):  # it sees no images
            start = replace(
                start, messages=[each | {"content": each["content"].replace(IMAGE, "")} for each in start.messages]
            )
        options = {"truncation": True, "max_length": self.max_length}
        if not isinstance(start, ChatRow):
            encoded = tokenizer(start.prompt + reply + self.ending, **options)
        elif tokenizer.chat_template:
            messages = [*start.messages, *rollout.messages]
            try:
                text = tokenizer.apply_chat_template(messages, tokenize=False, **start.template_args)
            except Exception as error:  # a template can fail in any way that Python can
                failure = f"failed on {rollout.prompt.origin}: {first_line(error)}"
                raise SaveAndAbort(f"the chat template of {self.name} {failure}") from error
            encoded = tokenizer(text, add_special_tokens=False, **options)
        else:
            asked = "\n\n".join(message["content"] for message in start.messages)
            texts = [asked, reply] if tokenizer.sep_token else [f"{asked}\n\n{reply}"]
            encoded = tokenizer(*texts, **options)
        return tuple(tuple(encoded[name]) for name in ("input_ids", "token_type_ids") if name in encoded)

    @torch.no_grad()
    def _score(self, encodings: list[Encoding]) -> list[float]:
        """The scores of one batch, whose first text is its longest."""
        longest, device = len(encodings[0][0]), self.mesh.device

        def padded(rows: Any, filler: int | None) -> torch.Tensor:
            return torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows], device=device)

        ids, *segments = zip(*encodings, strict=True)
        inputs = {"token_type_ids": padded(segments[0], 0)} if segments else {}
        mask = padded([[1] * len(row) for row in ids], 0)
        return self._rewards(self.model(padded(ids, self.pad_id), attention_mask=mask, **inputs).logits.float())

    def _rewards(self, logits: torch.Tensor) -> list[float]:
        if self.label is None:
            return logits[:, 0].tolist()
        others = torch.arange(logits.shape[1], device=logits.device) != self.label
        return (logits[:, self.label] - logits[:, others].logsumexp(1)).tolist()


def _for_the_engine(name: str, mesh: Mesh) -> ModelSource | None:
    """The classifier's source, if it is of our families and suits the layout, or is an adapter or a checkpoint."""
    settings = StoredModelConfig(source=name)
    path = model_folder(settings) / "config.json"
    config = read_json(path) if path.exists() else None
    if config is not None and not (str(config.get("model_type")) in FAMILIES and label_count(config)):
        return None
    source = ModelSource(settings)
    if not source.spec.num_labels:
        raise InputError("it is no trained sequence classifier")
    source.open()
    problem = next(problems(replace(mesh.dims, ep=mesh.dims.ep if source.spec.moe else 1), [source.spec]), None)
    if problem and config is None:
        raise InputError(problem)
    if problem:
        log.info(f"Every rank holds the reward model {name} whole, since {problem}")
    return None if problem or (source.spec.transformers and config) else source


def _load(folder: Path, dtype: torch.dtype) -> Any:
    """Loads the classifier without running its code, and refuses one with missing weights."""
    from transformers import AutoModelForSequenceClassification
    from transformers.utils import logging

    logging.disable_progress_bar()
    with quietly(), library_errors("cannot load it as a sequence classifier"):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if report["missing_keys"]:  # transformers would make them up
        raise InputError(f"it is no trained sequence classifier: its weights lack {min(report['missing_keys'])}")
    model.config.use_cache = False
    return model


def _label(labels: dict[int, str], wanted: str | None) -> int | None:
    """The index of the label whose log-odds is the reward, or None for a model with one output."""
    indices = {name.lower(): index for index, name in labels.items()}
    if len(labels) == 1:
        return None
    if wanted is None and len(labels) == 2:
        return 1
    if wanted is None or wanted.lower() not in indices:
        raise InputError(f"set reward.label to one of its labels: {', '.join(labels.values()):.300}")
    return indices[wanted.lower()]
