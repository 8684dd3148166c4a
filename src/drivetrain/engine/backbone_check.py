"""The start-up check of a transformers model: each fast path is used only if it gives the model's own plain logits."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drivetrain.activity import phase
from drivetrain.console import log
from drivetrain.data.example import TokenSequence
from drivetrain.data.images.image import PlacedImage, png_bytes, read_image
from drivetrain.data.images.processor import ImageProcessor
from drivetrain.engine.plain_forward import Probe
from drivetrain.errors import DrivetrainError, InputError, first_line
from drivetrain.generation.inference_model import StaticDecoding
from drivetrain.generation.request import Request
from drivetrain.generation.static_batching import StaticBatch
from drivetrain.model.backbone import ImageFeatures
from drivetrain.model.layer_specs import AttentionSpec
from drivetrain.model.spec import PACKED, LogitTransform, ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.attention import NotPackable
from drivetrain.model.transformers_backbone.head import transformed
from drivetrain.model.vision import image_features
from drivetrain.parallel.weights import ParallelModel

TOLERANCE = 2e-4  # of a position's logits, relative to their spread. Rounding in fp32 stays well below it
_PACKABLE = ("full_attention", "sliding_attention", "attention", "mlp", "moe")
_SEEDS = (0, 1)  # rounding can tip a router's near tie on one probe, and a fault shows on all


class _Differs(Exception):
    """A way of running the model does not give its plain logits."""


class _Check:
    """Tries ways of running a model. All ranks try the same, and take one only if it passes on each."""

    def __init__(self, weights: ParallelModel, tower: bool = False) -> None:
        self.probe, self.world, self.spec = Probe(weights, tower), weights.mesh.world, weights.spec
        self.name = type(self.probe.model.causal_lm).__name__
        self._expected: dict[bytes, Tensor] = {}

    def fault(self, attempt: Callable[[int], object]) -> str | None:
        """Why an attempt, which takes a seed, fails on any rank; or None."""
        for seed in _SEEDS:
            found: tuple[str, bool] | None = None
            try:
                attempt(seed)
            except (torch.OutOfMemoryError, MemoryError, DrivetrainError):
                raise
            except (_Differs, NotPackable) as error:
                found = str(error), isinstance(error, _Differs)
            except Exception as error:  # a model's code can raise anything
                found = f"it raised {type(error).__name__}: {first_line(error):.200}", False
            found = next(filter(None, self.world.all_gather_object(found)), None)
            if not (found and found[1]):
                break
        return found[0] if found else None

    def sequences(self, seed: int) -> list[TokenSequence]:
        """Uneven sequences, two of which start alike. None has an id that the config gives a meaning."""
        assert self.spec.config
        configs = self.probe.model.causal_lm.config.to_dict(), build.text_config(self.spec.config)
        special = {v for c in configs for key, v in c.items() if key.endswith(("_id", "_index")) and type(v) is int}
        ids = np.setdiff1d(np.arange(self.spec.vocab_size), list(special))
        drawn = np.random.default_rng(seed).choice(ids, 36).tolist()
        parts = [(drawn[:12], drawn[12:19]), (drawn[:10] + drawn[19:20], drawn[20:24]), ([ids[-1]], drawn[24:])]
        return [TokenSequence.completing(*part).cut(self.spec.context_length) for part in parts]

    def expected(self, tokens: np.ndarray) -> Tensor:
        if tokens.tobytes() not in self._expected:
            self._expected[tokens.tobytes()] = self.probe.plain(tokens)
        return self._expected[tokens.tobytes()]

    def plain(self, seed: int) -> None:
        """The plain pass must run, and no token may see a later one."""
        tokens = self.sequences(seed)[0].tokens
        if not self.expected(tokens).amax(-1).isfinite().all():
            raise _Differs("its logits are not finite, so its weights may be damaged")
        half = len(tokens) // 2
        try:
            _compare(self.probe.plain(tokens[:half]), self.expected(tokens)[:half])
        except _Differs:
            raise _Differs("later tokens change the logits of earlier ones, so it is not causal") from None

    def transform(self) -> LogitTransform | None:
        """What the model does after its head, found by putting known logits in the place of the head's."""
        if self.spec.num_labels:
            return LogitTransform()
        found: list[LogitTransform] = []

        def attempt(seed: int) -> None:
            known: list[Tensor] = []

            def substitute(head: Any, inputs: Any, logits: Tensor) -> Tensor:
                values = torch.linspace(-60, 60, logits.numel(), device=logits.device)
                values[:2] = torch.tensor([2.0**-10, 2.0**30])
                known.append(values.view(logits.shape))
                return known[0].clone()

            with self.probe.model.causal_lm.get_output_embeddings().register_forward_hook(substitute):
                out = self.probe.plain(self.sequences(seed)[0].tokens[:3])
            scale, highest = out[0, 0].item() * 2**10, out[0, 1].item()
            found.append(LogitTransform(scale, highest if highest < scale * 2**29 else None))
            expected = transformed(known[0][0], found[-1])
            if (
                len(known) > 1
                or out.shape != expected.shape
                or not torch.allclose(out, expected, 1e-5, 1e-5)
                or scale <= 0
            ):
                raise _Differs("its logits are no scaled or capped output of its head")

        return None if self.fault(attempt) else self.world.broadcast_object(found[-1])

    def batched(self, spec: ModelSpec, seed: int) -> None:
        """A microbatch must give each sequence's plain logits. If packed, not even a NaN may pass between them."""
        sequences = self.sequences(seed)
        expected = [self.expected(each.tokens)[each.target_positions] for each in sequences]
        self.probe.use(spec)
        # Unlike a difference in values, this shows a path between sequences however small its weights are today.
        if spec.packs and sum(bool(x.isnan().any()) for x in self.probe.batched(sequences, poisoned=True)) > 1:
            raise NotPackable("one sequence leaks into the next")
        _compare(torch.cat(self.probe.batched(sequences)), torch.cat(expected))
        kinds = getattr(self.probe.model.causal_lm.config.get_text_config(), "layer_types", None) or ()
        if spec.packs and (other := next((kind for kind in kinds if kind not in _PACKABLE), None)):
            raise NotPackable(f"its {other} layers may choose keys in long sequences, which no short probe can show")


def _compare(found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape:
        raise _Differs(f"its logits have the shape {list(found.shape)}, and not {list(expected.shape)}")
    possible = expected > -1e9  # a model may rule some ids out
    error, expected = (found - expected).where(possible, 0), expected.where(possible, 0)
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp(min=1e-12)
    worst = (error.norm(dim=-1) / spread).max().item() if ((found <= -1e9) != possible).all() else math.inf
    if not worst <= TOLERANCE:
        raise _Differs(f"its logits differ by {worst:.1e}")


@contextmanager
def _checking(weights: ParallelModel, tower: bool = False) -> Iterator[_Check]:
    with phase("checking the model"), torch.inference_mode(False), torch.no_grad(), build.quietly():
        check = _Check(weights, tower)
        try:
            with build.without_kernel_packages():
                yield check
        finally:
            check.probe.release()


def checked_spec(weights: ParallelModel) -> ModelSpec:
    """The model's spec with the fastest way of running it that passes. It refuses a model for which none does."""
    with _checking(weights) as check:
        if fault := check.fault(check.plain):
            raise InputError(f"{check.name} cannot be used: {fault}")
        ways = [(PACKED, True), (PACKED, False), (check.probe.model.own_attention, False), ("eager", False)]
        for logits in dict.fromkeys((check.transform(), None)):
            faults: list[str] = []
            for attention, shares in dict.fromkeys(ways):
                spec = check.probe.use(attention=attention, shares_prefixes=shares, logits=logits)
                if not (fault := check.fault(partial(check.batched, spec))):
                    log.info(f"Checked against its plain forward pass, {check.name} runs {_describe(spec, faults)}")
                    return _with_attention_sizes(check.probe.use(spec, checked=True), check.probe)
                faults.append(fault)
        raise InputError(f"{check.name} cannot be used: in a batch of padded rows, {fault}")


def _describe(spec: ModelSpec, faults: list[str]) -> str:
    assert spec.transformers
    if not spec.packs:
        batches = f"on padded rows, since with packing {faults[-1] if len(faults) == 2 else faults[1]}"
    else:
        batches = (
            f"packed, without shared prefixes, since with those {faults[0]}"
            if faults
            else "packed, with shared prefixes"
        )
    if spec.num_labels:
        return batches
    if not (logits := spec.transformers.logits):
        return f"{batches}; its own head gives all logits, since it does more to them than scale or cap them"
    changes = [f"scaled by {logits.scale:.6g}"] * (logits.scale != 1) + [
        f"capped at {logits.cap:.6g}" for _ in [0] if logits.cap
    ]
    return f"{batches}; the head is chunked, on targets only{', with logits ' * bool(changes)}{' and '.join(changes)}"


def _with_attention_sizes(spec: ModelSpec, probe: Probe) -> ModelSpec:
    """The spec with the sizes and windows that the layers have really asked of our attention."""
    assert spec.transformers
    if not (spec.packs and (calls := probe.model.attention_calls)):
        return spec
    sizes, count = Counter(call.sizes for call in calls).most_common(1)[0]
    alike = count == len(calls) and all(call.plain for call in calls)
    fixed_rope = (spec.transformers.rope_switch or math.inf) >= spec.context_length
    running = replace(spec.transformers, kv_cache=alike and fixed_rope and spec.transformers.shares_prefixes)
    layers = tuple(replace(spec.layers[0], mixer=AttentionSpec(*sizes, call.window)) for call in calls)
    return replace(spec, layers=layers, transformers=running)


def checked_with_images(weights: ParallelModel, processor: ImageProcessor) -> ModelSpec:
    """The spec with the fastest way of running it that also passes with an image, against the model's own processor."""
    import PIL.Image

    noise = np.random.default_rng(0).integers(0, 256, (84, 140, 3), np.uint8)
    image, processor = read_image(png_bytes(PIL.Image.fromarray(noise)), Path(), False), processor.with_budget(2**14)
    text = f"What is this, then? {processor.token} It is a picture of a cat"
    tokens = processor.tokenizer.encode(processor.expanded(text, [image]), add_special_tokens=False)
    images = processor.placed(tokens, [image])
    pair = [TokenSequence.completing(tokens[:-4], tokens[-4:], images)] * 2
    with _checking(weights, tower=True) as check:
        known: dict[str, Tensor] = {}

        def plain(seed: int) -> None:
            inputs = processor.model_inputs(text, [image])
            if inputs["input_ids"][0].tolist() != tokens:
                raise _Differs("its processor gives other tokens")
            known["logits"] = check.probe.plain(tokens, **inputs)[pair[0].target_positions]
            known["features"] = image_features(check.probe.model.causal_lm, processor.tensors(image))

        def encode(images: Sequence[PlacedImage]) -> ImageFeatures:
            indices = torch.from_numpy(np.concatenate([placed.at for placed in images])).to(check.probe.device)
            return ImageFeatures(indices, known["features"].repeat(len(images), 1, 1))

        def batched(spec: ModelSpec, seed: int) -> None:
            other = check.sequences(seed)[-1]
            expected = [known["logits"], known["logits"], check.expected(other.tokens)[other.target_positions]]
            check.probe.use(spec)
            _compare(torch.cat(check.probe.batched([*pair, other], encode)), torch.cat(expected))

        faults = [check.fault(plain)]
        for spec in () if faults[0] else _ways_with_images(check):
            faults.append(check.fault(partial(batched, spec)))
            if not faults[-1]:
                if check.spec.packs and not spec.packs:
                    log.info(f"With images, {check.name} runs on padded rows, since with packing {faults[1]}")
                return spec
        raise InputError(f"{check.name} cannot be used with images: {faults[-1]}")


def _ways_with_images(check: _Check) -> list[ModelSpec]:
    spec = check.spec
    assert spec.vision
    spec = replace(spec, vision=(vision := replace(spec.vision, checked=True)))
    if not spec.packs:
        return [spec]
    kinds = dict.fromkeys((check.probe.model.own_attention, "eager"))
    padded = [check.probe.use(spec, attention=kind, shares_prefixes=False, kv_cache=False) for kind in kinds]
    return [spec, replace(spec, vision=replace(vision, bidirectional=True)), *padded]


def checked_decoding(weights: ParallelModel) -> StaticDecoding:
    """The fastest way of decoding in the model's own cache that gives its plain logits."""
    with _checking(weights) as check:

        def attempt(method: StaticDecoding, seed: int) -> None:
            rows = [sequence.tokens for sequence in check.sequences(seed)]
            expected, steps = [check.expected(tokens) for tokens in rows], 3
            ends = [(len(tokens) if method.left_padded else min(map(len, rows))) - steps for tokens in rows]
            requests = [Request(tokens[:end].tolist(), 0) for tokens, end in zip(rows, ends, strict=True)]
            check.probe.use(attention=method.attention)
            batch = StaticBatch(check.probe.model, method, requests, lambda images: None, check.probe.device)
            logits, owners = batch.start(), [0, 1, 2]
            for step, kept in enumerate(([0, 1, 1, 2], [3, 1], None)):  # rows are copied and dropped, as samples are
                _compare(logits.float(), torch.stack([expected[row][ends[row] - 1 + step] for row in owners]))
                if kept:
                    owners = [owners[index] for index in kept]
                    logits = batch.advance(kept, [int(rows[row][ends[row] + step]) for row in owners])

        for left_padded, cached in ((True, True), (False, True), (False, False)):
            for attention in dict.fromkeys((check.probe.model.own_attention, "eager")):
                method = StaticDecoding(attention, left_padded, cached)
                if not (fault := check.fault(partial(attempt, method))):
                    return method
        raise InputError(f"{check.name} cannot generate: {fault}")
