"""Where each canonical tensor lies among a family's stored ones, which may be fused, stacked or transposed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from drivetrain.model.families.family import Family, replaced

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
STACKED = {
    r"\.experts\.\d+\.(gate|up)_proj\.weight": ".experts.gate_up_proj",
    r"\.experts\.\d+\.down_proj\.weight": ".experts.down_proj",
}
"""The names that transformers gives to experts in memory. Some files have them too."""


@dataclass(frozen=True)
class Place:
    """A canonical tensor's place in a stored one."""

    stored: str
    shape: tuple[int, ...]  # the stored tensor's
    expert: int | None = None  # its index in a stack
    rows: tuple[int, int, int] | None = None  # a slice, if it shares the rows with others
    transposed: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether the stored tensor is the canonical one."""
        return self.expert is None and self.rows is None and not self.transposed

    def view(self, stored: Tensor) -> Tensor:
        """The canonical tensor, as a view of the stored one."""
        return self.within(stored if self.expert is None else stored[self.expert])

    def within(self, matrix: Tensor) -> Tensor:
        """Likewise, given only its expert's part of a stack."""
        return self.own_rows(matrix.T if self.transposed else matrix)

    def own_rows(self, matrix: Tensor) -> Tensor:
        """Its rows of a matrix that has one for each output of the stored one."""
        return matrix if self.rows is None else matrix[slice(*self.rows)]


def places_of(shapes: Mapping[str, tuple[int, ...]], family: Family, stacked: bool = False) -> dict[str, Place]:
    """The place of each canonical tensor in a family's files, or in those that have its experts `stacked`."""
    members: dict[str, dict[int | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in shapes:
        stored = family.stored_name(name)
        if stacked and not (family.interleaved or family.transposed):
            stored = replaced(name, STACKED) if _EXPERT.search(name) else stored
        match = None if _EXPERT.search(stored) else _EXPERT.search(name)
        members[stored][int(match[1]) if match else None].append(name)

    places = {}
    for stored, by_expert in members.items():
        turned, mixed = (bool(each and re.search(each, stored)) for each in (family.transposed, family.interleaved))
        for expert, parts in by_expert.items():
            total, start = sum(shapes[name][0] for name in parts), 0
            shape = (total, *shapes[parts[0]][1:])[:: -1 if turned else 1]
            shape = shape if expert is None else (len(by_expert), *shape)
            for turn, name in enumerate(parts):
                rows = (turn, total, len(parts)) if mixed else (start, start + shapes[name][0], 1)
                places[name] = Place(stored, shape, expert, rows if len(parts) > 1 else None, turned)
                start += shapes[name][0]
    return {name: places[name] for name in shapes}


def joined(tensors: Iterable[tuple[str, Tensor]], places: Mapping[str, Place]) -> Iterator[tuple[str, Tensor]]:
    """Canonical tensors as stored ones, each as soon as all its parts have come. One with no place stays as it is."""
    missing, waiting = Counter(place.stored for place in places.values()), dict[str, Tensor]()
    for name, tensor in tensors:
        if (place := places.get(name)) is None or place.is_whole:
            yield place.stored if place else name, tensor
            continue
        whole = waiting[place.stored] if place.stored in waiting else tensor.new_empty(place.shape)
        if whole.itemsize < tensor.itemsize:  # an adapter may have been merged into some parts only
            whole = whole.to(tensor.dtype)
        place.view(whole).copy_(tensor)
        waiting[place.stored], missing[place.stored] = whole, missing[place.stored] - 1
        if not missing[place.stored]:
            yield place.stored, waiting.pop(place.stored)
