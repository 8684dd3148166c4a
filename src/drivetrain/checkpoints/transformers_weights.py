"""The files of a model that transformers builds, read and written under the names and layouts that it stores.

transformers renames, stacks and splits tensors as it loads. Its own table of those conversions is applied here to one
group of tensors at a time, so that the whole model is never in memory.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.checkpoints.tensor_files import TensorFiles
from drivetrain.config.text import library_errors
from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes, transformers_names
from drivetrain.model.families import FAMILIES
from drivetrain.model.names import EMBEDDING, VISION
from drivetrain.model.places import Place, joined, places_of
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build


@dataclass
class _Group:
    """Stored tensors from which transformers makes one or more of the model's."""

    first: str  # the first of those
    converter: Any  # None for one tensor that is at most renamed and transposed
    sources: list[tuple[str, str]] = field(default_factory=list)  # each one's key, and the pattern that it matched
    targets: dict[str, Tensor] = field(default_factory=dict)  # on the meta device
    transposed: bool = False

    def turned(self, tensor: Tensor) -> Tensor:
        """Without a converter, the stored tensor as the model has it, or the reverse."""
        return tensor.mT.contiguous() if self.transposed else tensor


def state_places(spec: ModelSpec) -> dict[str, Place]:
    """Each canonical tensor's place in the state dict of transformers' model, named as in `transformers_names`."""
    shapes = canonical_shapes(spec)
    whole = {name: Place(name, size) for name, size in shapes.items()}
    if spec.transformers:
        return whole
    ours = {name: size for name, size in shapes.items() if not name.startswith(VISION)}
    return whole | places_of(ours, FAMILIES[spec.family], stacked=True)


class StoredLayout:
    """Which stored tensors make each entry of a model's state dict."""

    def __init__(self, spec: ModelSpec, stored: dict[str, Tensor] | None = None) -> None:
        """`stored` has the files' tensors on the meta device. By default they are what transformers would save."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.model = copy.copy(build.skeleton(build.current_config(spec)))
        state = self.model.state_dict()
        if stored is None:
            names = transformers_names(spec)
            stored = loading.revert_weight_conversion(self.model, {own[0]: state[own[0]] for own in names.values()})
        transforms, prefix = get_model_conversion_mapping(self.model), self.model.base_model_prefix
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        groups: dict[str, _Group] = {}
        self.spare: dict[str, Tensor] = {}
        """The stored tensors that transformers does not load."""
        for key in sorted(stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                groups.setdefault(name, _Group(name, by_pattern.get(pattern))).sources.append((key, pattern))
            else:
                self.spare[key] = stored[key]
        self.model._weight_conversions = [each for each in transforms if each.was_used()]
        for group in groups.values():
            group.targets = self.convert(group, stored.__getitem__)
            if _transposes_to_fit(group.converter):  # transformers would not undo that as it saves
                group.converter, group.transposed = None, stored[group.sources[0][0]].shape != state[group.first].shape
        self.groups = {name: group for group in groups.values() for name in group.targets}

    def convert(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """A group's entries of the state dict, from its stored tensors."""
        if group.converter is None:
            return {group.first: group.turned(read(group.sources[0][0]))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.sources:
            converter.add_tensor(group.first, key, pattern, partial(read, key))
        with library_errors(f"the weights do not make {group.first}"):
            made = converter.convert(group.first, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def groups_of(self, spec: ModelSpec) -> dict[str, list[str]]:
        """For each canonical tensor, names that it shares with those that `stored` needs together with it."""
        names = transformers_names(spec)
        return {
            name: [place.stored, *(self.groups[each].first for each in names[place.stored] if each in self.groups)]
            for name, place in state_places(spec).items()
        }

    def stored(self, tensors: Iterable[tuple[str, Tensor]], spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
        """Canonical tensors as the files had them. A group's wait until all of them have come."""
        from transformers.core_model_loading import revert_weight_conversion

        names, waiting = transformers_names(spec), defaultdict[str, dict[str, Tensor]](dict)
        for canonical, tensor in joined(tensors, state_places(spec)):
            for name in [name for name in names[canonical] if name in self.groups] or names[canonical][:1]:
                group = self.groups.get(name)
                if group and group.converter is None:
                    yield group.sources[0][0], group.turned(tensor)
                    continue
                first = group.first if group else name
                waiting[first][name] = tensor
                if not group or len(waiting[first]) == len(group.targets):
                    yield from revert_weight_conversion(self.model, waiting.pop(first)).items()


def _transposes_to_fit(converter: Any) -> bool:
    """Whether all that it does is to transpose a stack's matrices, unless they have the model's shape already."""
    operations = converter.operations if converter else []
    return [vars(each) for each in operations] == [{"dim0": 1, "dim1": 2, "check_dims": True}]


class TransformersWeights:
    """The weights in such a folder. Every tensor is accounted for from the files' headers, before any is read."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.files = TensorFiles(folder)
        self.layout, self.spec, self._names = StoredLayout(spec, self.files.headers), spec, transformers_names(spec)
        self.spare = self.layout.spare
        tied = [self._entry(name) for name in self._names[EMBEDDING][:2] if name in self.layout.groups]
        if spec.tied_embeddings and len(tied) == 2 and not torch.equal(*tied):  # transformers keeps both too
            self.spec = replace(spec, tied_embeddings=False)
            self._names = transformers_names(self.spec)

        parameters = dict(self.layout.model.named_parameters(remove_duplicate=False))
        self._places = state_places(self.spec)
        for canonical, place in self._places.items():
            name, size = self._stored_as(canonical), place.shape
            if name is None:
                if self._names[place.stored][0] in parameters:
                    raise InputError(f"the weights lack {self._names[place.stored][0]}")
                continue
            found = self.layout.groups[name].targets[name]
            if found.shape != size:
                raise InputError(f"{name} has the shape {list(found.shape)}, but config.json implies {list(size)}")
            if name in parameters and parameters[name].is_floating_point() and not found.is_floating_point():
                raise InputError(f"{name} is stored as {found.dtype}; such quantised weights are not read")

    def read(self, name: str) -> Tensor:
        place = self._places[name]
        if not (entry := self._stored_as(name)):
            return build.initial_buffers(build.current_config(self.spec), torch.float32)[self._names[place.stored][0]]
        group = self.layout.groups[entry]
        if group.converter is None:
            return place.within(group.turned(self.files.read(group.sources[0][0], place.expert)))
        own = ".experts." + name.partition(".experts.")[2]  # files may have each expert's matrices apart
        if place.expert is not None and (key := next((key for key, _ in group.sources if key.endswith(own)), None)):
            return self.files.read(key)
        return place.view(self._entry(entry))

    def dtype(self, name: str) -> torch.dtype:
        stored = self._stored_as(name)
        return self.layout.groups[stored].targets[stored].dtype if stored else torch.float32

    def stored_factor(self, name: str) -> int:
        return 1

    def scheme(self, name: str) -> str | None:
        """The value of `model.quantize` in which a tensor is stored, if there is one."""
        entry = self._stored_as(name)
        return self.files.scheme(self.layout.groups[entry].sources[0][0]) if entry else None

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def _stored_as(self, canonical: str) -> str | None:
        """The first of a canonical tensor's entries that the files make."""
        return next((name for name in self._names[self._places[canonical].stored] if name in self.layout.groups), None)

    def _entry(self, name: str) -> Tensor:
        return self.layout.convert(self.layout.groups[name], self.files.read)[name]
