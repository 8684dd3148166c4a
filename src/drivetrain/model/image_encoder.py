"""Turns a batch's images into the features of its tokens."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.images.image import Image, PlacedImage
from drivetrain.data.images.loader import ImageLoader
from drivetrain.data.packing import to_device
from drivetrain.errors import InputError
from drivetrain.model.backbone import ImageFeatures
from drivetrain.model.vision import Tower

_CACHE_BYTES, _CACHE_IMAGES = 2**28, 4096

FeatureCache = OrderedDict[tuple[str, torch.dtype], Tensor]
"""The latest features of a tower that does not change, by their image's digest and their type."""


class ImageEncoder:
    """A tower with the loader that feeds it. It takes one image at a time, so features depend on nothing else."""

    def __init__(self, tower: Tower, loader: ImageLoader, cache: FeatureCache | None, dtype: torch.dtype) -> None:
        """With a cache, sampling, the reference and the policy all use one pass of an image through the tower."""
        self.tower, self.loader, self.cache, self.dtype = tower, loader, cache, dtype

    def expect(self, images: Iterable[PlacedImage], later: bool = False) -> None:
        """Starts decoding the images of the passes that are about to run, or those of `later` ones."""
        self.loader.expect(
            (each for each in images if (each.image.digest, self.dtype) not in (self.cache or ())), later
        )

    def __call__(self, images: Sequence[PlacedImage], held: range | None = None) -> ImageFeatures | None:
        """The features for a batch's tokens, or for the range of them that this rank holds."""
        encoded: dict[Image, Tensor] = {}
        indices, values = [], []
        for placed in images:
            start, stop = np.searchsorted(placed.at, (held.start, held.stop)) if held else (0, len(placed.at))
            if start == stop:
                continue
            if placed.image not in encoded:
                encoded[placed.image] = self._features(placed.image)
            if (count := len(encoded[placed.image])) != len(placed.at):
                raise InputError(
                    f"the tower gives {count} features for an image ({placed.image.describe()}) that has "
                    f"{len(placed.at)} placeholders, so the processor's settings do not fit this model"
                )
            indices.append(placed.at[start:stop] - (held.start if held else 0))
            values.append(encoded[placed.image][start:stop])
        return (
            ImageFeatures(to_device(np.concatenate(indices), values[0].device), torch.cat(values)) if values else None
        )

    def _features(self, image: Image) -> Tensor:
        if self.cache is None:
            return self.tower(self.loader.take(image))
        if (key := (image.digest, self.dtype)) not in self.cache:
            with torch.inference_mode(False), torch.no_grad():  # training may use what sampling has left
                self.cache[key] = self.tower(self.loader.take(image))
            room = _CACHE_BYTES - sum(features.nbytes for features in self.cache.values())
            while len(self.cache) > 1 and (room < 0 or len(self.cache) > _CACHE_IMAGES):
                room += self.cache.popitem(last=False)[1].nbytes
        self.cache.move_to_end(key)
        return self.cache[key]
