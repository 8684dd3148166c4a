"""A Hugging Face sequence classifier as a reward. It stays in memory, and every rank scores a share of the texts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from drivetrain.activity import phase
from drivetrain.checkpoints.locate import folder_with
from drivetrain.config.text import library_errors
from drivetrain.console import log
from drivetrain.data.chat.messages import IMAGE
from drivetrain.data.chat.tokenizer import load_tokenizer
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.errors import InputError, SaveAndAbort, blame, first_line
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.online.rewards.groups import Rollout

FILES = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.jinja", "model*.safetensors*"]
_BATCH_TOKENS = 4096

Encoding = tuple[tuple[int, ...], ...]
"""Token ids, and segment ids if the model takes them."""


class RewardModel:
    """A sequence classifier whose output, or one label's log-odds, is the reward. All ranks call it together."""

    def __init__(self, name: str, label: str | None, mesh: Mesh, dtype: torch.dtype) -> None:
        self.name, self.mesh = name, mesh
        with blame(f"reward.model {name}"):
            folder = folder_with(name, FILES)
            self.model = _load(folder, dtype).to(mesh.device)
            self.tokenizer = load_tokenizer(folder, name)
            self.label = _label(self.model.config, label)
        if self.label is not None:
            log.info(f"{name}: the reward is the log-odds of {self.model.config.id2label[self.label]}")
        config = self.model.config
        # RoBERTa's positions start after its padding id.
        unused = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None)
        positions = (getattr(config, "max_position_embeddings", None) or 2**30) - (0 if unused is None else unused + 1)
        self.max_length = min(self.tokenizer.model_max_length, positions)
        self.pad_id = config.pad_token_id if (config.pad_token_id or 0) >= 0 else None
        self.tokenizer.truncation_side = "left"  # the end of the reply matters more than the start of the prompt

    @phase("the reward model")
    def __call__(self, rollouts: list[Rollout]) -> list[float | None]:
        """Each rollout's score. Equal texts are scored once, so they tie exactly."""
        encodings, world = [self._encode(rollout) for rollout in rollouts], self.mesh.world
        mine = sorted(set(encodings), key=lambda encoding: (-len(encoding[0]), encoding))[world.rank :: world.size]
        scores: dict[Encoding, Any] = {}
        while mine:
            # Without a padding id, a decoder could not find the last token of a shorter text.
            count = 1 if self.pad_id is None else max(1, _BATCH_TOKENS // max(len(mine[0][0]), 1))
            try:
                scores |= zip(mine[:count], self._score(mine[:count]), strict=True)
            except (RuntimeError, IndexError, ValueError) as error:  # the other ranks must learn of it, to save
                scores |= dict.fromkeys(mine[:count], f"an error ({first_line(error)})")
            mine = mine[count:]
        scores = {encoding: score for theirs in world.all_gather_object(scores) for encoding, score in theirs.items()}
        for rollout, score in zip(rollouts, map(scores.__getitem__, encodings), strict=True):
            if isinstance(score, str) or not abs(score) < 1e30:
                raise SaveAndAbort(f"the reward model {self.name} gave {score} for a reply to {rollout.prompt.origin}")
        return [scores[encoding] for encoding in encodings]

    def _encode(self, rollout: Rollout) -> Encoding:
        """Tokenises a prompt with its reply: through the classifier's chat template, as a pair, or as one text."""
        start, tokenizer, reply = rollout.prompt.start, self.tokenizer, rollout.text
        if isinstance(start, ChatRow):  # it sees no images
            start = replace(
                start, messages=[each | {"content": each["content"].replace(IMAGE, "")} for each in start.messages]
            )
        options = {"truncation": True, "max_length": self.max_length}
        if not isinstance(start, ChatRow):
            encoded = tokenizer(start.prompt + reply, **options)
        elif tokenizer.chat_template:
            messages = [*start.messages, {"role": "assistant", "content": reply}]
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
        logits = self.model(padded(ids, self.pad_id), attention_mask=mask, **inputs).logits.float()
        if self.label is None:
            return logits[:, 0].tolist()
        others = torch.arange(logits.shape[1], device=device) != self.label
        return (logits[:, self.label] - logits[:, others].logsumexp(1)).tolist()


def _load(folder: Path, dtype: torch.dtype) -> Any:
    """Loads the classifier without running its code, and refuses one with missing weights."""
    from transformers import AutoModelForSequenceClassification
    from transformers.utils import logging

    logging.disable_progress_bar()
    with library_errors("cannot load it as a sequence classifier"):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if report["missing_keys"]:  # transformers would make them up
        raise InputError(f"it is no trained sequence classifier: its weights lack {min(report['missing_keys'])}")
    model.config.use_cache = False
    return model


def _label(config: Any, wanted: str | None) -> int | None:
    """The index of the label whose log-odds is the reward, or None for a model with one output."""
    labels = {name.lower(): index for index, name in config.id2label.items()}
    if config.num_labels == 1:
        return None
    if wanted is None and config.num_labels == 2:
        return 1
    if wanted is None or wanted.lower() not in labels:
        raise InputError(f"set reward.label to one of its labels: {', '.join(config.id2label.values()):.300}")
    return labels[wanted.lower()]
