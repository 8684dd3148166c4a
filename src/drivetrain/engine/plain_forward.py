"""A transformers model's plain forward pass in fp32, and our ways of running it, to compare with each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.images.image import PlacedImage
from drivetrain.data.packing import pack
from drivetrain.model.attention import PackedAttention
from drivetrain.model.backbone import ImageFeatures, ModelInputs
from drivetrain.model.names import VISION
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.backbone import TransformersBackbone
from drivetrain.parallel.weights import ParallelModel


class Probe:
    """A second instance of a rank's model, which borrows each block's weights in fp32 while that block runs.

    So rounding cannot hide a fault, and a way of running it that fails leaves no trace in the model that is trained.
    Where the weights are sharded, all ranks must make the same calls.
    """

    def __init__(self, weights: ParallelModel, tower: bool = False) -> None:
        self.device, self.spec = weights.mesh.device, weights.spec
        self.model = model = TransformersBackbone(self.spec, torch.float32, None, self.device, tower)
        names = {parameter: name for name, parameter in model.named_parameters()}
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        held = dict(weights.tower.state_dict(keep_vars=True) if tower and weights.tower else {})

        def borrowed(parameter: nn.Parameter) -> Tensor:
            own = VISION + names[parameter].removeprefix("causal_lm.")
            tensor = (held[own] if own in held else weights.full(names[parameter])).detach()
            return tensor if parameter in tables else _wide(tensor)  # a table is looked up first, and widened then

        def run(block: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            own = {name: borrowed(p) for name, p in block.named_parameters(remove_duplicate=False) if p in names}
            with build.swapped(block, own):
                return forward(*arguments, **keywords)

        buffers = dict(weights.stages[0].named_buffers(remove_duplicate=False))
        if tower and weights.tower:
            in_tower = weights.tower.vision.named_buffers(remove_duplicate=False)
            buffers |= {f"causal_lm.{name}": buffer for name, buffer in in_tower}
            unused = [
                path for path in build.split_parts(model.causal_lm)[1] if not any(VISION + path in n for n in held)
            ]
            build.unregister(model.causal_lm, unused)
        build.set_buffers(model, {name: _wide(buffer) for name, buffer in buffers.items()}, self.device)
        inside = {parameter for block in model.blocks for parameter in block.parameters()}
        outside = {name: parameter for name, parameter in model.named_parameters() if parameter not in inside}
        model.adopt({name: nn.Parameter(borrowed(parameter), False) for name, parameter in outside.items()})
        if hasattr(head := model.causal_lm.get_output_embeddings(), "weight"):
            head.weight = nn.Parameter(_wide(head.weight), False)
        for module in (module for module in model.modules() if isinstance(module, nn.Embedding)):
            module.register_forward_hook(lambda module, inputs, x: _wide(x) if torch.is_tensor(x) else x, prepend=True)
        for block in model.blocks:
            setattr(block, "forward", partial(run, block, block.forward))  # noqa: B010 - mypy forbids the assignment

    def release(self) -> None:
        """Frees the borrowed weights now, as the wrapped blocks keep the model until the next garbage collection."""
        for parameter in self.model.parameters():
            if not parameter.is_meta:
                parameter.data = parameter.new_empty(0)

    def use(self, spec: ModelSpec | None = None, **changes: Any) -> ModelSpec:
        """Sets the model to a spec, by default its first, with these changes to how transformers runs it."""
        spec = spec or self.spec
        assert spec.transformers
        self.model.configure(replace(spec, transformers=replace(spec.transformers, **changes)))
        return self.model.spec

    def plain(self, tokens: Sequence[int] | np.ndarray, **inputs: Tensor) -> Tensor:
        """The logits of one sequence alone, with eager attention."""
        self.use(attention="eager")
        inputs = {"input_ids": torch.tensor(np.array(tokens))[None].long()} | inputs
        return self.model.plain(**{name: x.to(self.device) for name, x in inputs.items()})[0].float()

    def batched(
        self,
        sequences: list[TokenSequence],
        encode: Callable[[Sequence[PlacedImage]], ImageFeatures | None] = lambda images: None,
        poisoned: bool = False,
    ) -> list[Tensor]:
        """Each sequence's logits at its targets, as training would get them from one microbatch.

        With `poisoned`, the sequence whose own tokens come first gets NaN for their embeddings.
        """
        spec, examples = self.model.spec, [Example((sequence,)) for sequence in sequences]
        if spec.shares_up_to is not None:
            examples = [example.unshared(spec.shares_up_to) for example in examples]
        batch = pack(examples, self.device)
        layout, first = batch.layout, min(batch.layout.leaves)
        attend, images = PackedAttention(layout, spec, self.device), encode(layout.images)
        inputs = ModelInputs(batch.tokens, batch.positions, attend, batch.target_indices, images=images, layout=layout)
        with self._poisoning(slice(layout.offsets[first], layout.offsets[first + 1]) if poisoned else slice(0)):
            hidden = self.model(inputs).hidden
            logits = (hidden if spec.num_labels else self.model.lm_head.logits(hidden)).float()
        return list(logits.split([example.target_count for example in examples]))

    @contextmanager
    def _poisoning(self, tokens: slice) -> Iterator[None]:
        def poison(table: nn.Module, inputs: Any, x: Tensor) -> None:
            x.view(-1, x.shape[-1])[tokens] = torch.nan

        with self.model.causal_lm.get_input_embeddings().register_forward_hook(poison):
            yield


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
