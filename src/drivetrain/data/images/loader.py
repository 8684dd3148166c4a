"""Decodes images in background threads, ahead of the passes that need them, within a budget of memory."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from drivetrain.data.images.image import Image, PlacedImage
from drivetrain.data.images.processor import ImageProcessor

_BUDGET = 2**27  # values, of four bytes each
_THREADS = 4


class ImageLoader:
    """A queue of the images that this rank will need. As many of the first as fit the budget are decoded."""

    def __init__(self, processor: ImageProcessor, threads: int) -> None:
        self.processor = processor
        self._pool = ThreadPoolExecutor(min(threads, _THREADS), "images")
        self._now: dict[Image, int] = {}  # with their sizes, in the order of need
        self._later: dict[Image, int] = {}
        self._started: dict[Image, Future[dict[str, Tensor]]] = {}

    def expect(self, images: Iterable[PlacedImage], later: bool) -> None:
        """Sets the images of the passes that are about to run, or those of `later` ones."""
        wanted = {placed.image: placed.values for placed in images}
        self._now, self._later = ({}, wanted) if later else (wanted, self._later)
        self._fill()

    def take(self, image: Image) -> dict[str, Tensor]:
        """An image's tensors, which it then forgets."""
        decoded = self._decoding(image)
        self._now.pop(image, None)
        self._later.pop(image, None)
        self._fill()
        return decoded.result()

    def _decoding(self, image: Image) -> Future[dict[str, Tensor]]:
        return self._started.pop(image) if image in self._started else self._pool.submit(self.processor.tensors, image)

    def _fill(self) -> None:
        started: dict[Image, Future[dict[str, Tensor]]] = {}
        held = 0
        for image, values in (self._now | self._later).items():
            if started and held + values > _BUDGET:
                break
            started[image] = self._decoding(image)
            held += values
        for dropped in self._started.values():
            dropped.cancel()
        self._started = started
