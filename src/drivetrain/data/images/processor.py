"""A model's own processor from transformers: the tokens that stand for an image, and the tower's input."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from drivetrain.config.text import library_errors
from drivetrain.config.vision import VisionConfig
from drivetrain.data.chat.tokenizer import Tokenizer
from drivetrain.data.images.image import Image, PlacedImage
from drivetrain.errors import InputError
from drivetrain.storage import read_json, write_json

FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]


@dataclass(frozen=True)
class _Layout:
    """What the processor makes of any image of one size."""

    text: str
    placeholders: int
    values: int
    grid: tuple[int, int] | None


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILES[:2])


class ImageProcessor:
    """Prepares images as the model's processor does. It always resizes with Pillow, so that all machines agree."""

    def __init__(
        self, folder: Path, model_type: str, tokenizer: Tokenizer, placeholder: int, mrope: bool, settings: VisionConfig
    ) -> None:
        """`placeholder` is the id of the tokens that an image's features replace."""
        self.folder, self.model_type, self.tokenizer, self.settings = folder, model_type, tokenizer, settings
        self.placeholder, self.mrope = placeholder, mrope
        self.used = False
        """Whether any text has had an image."""
        self._layouts: dict[tuple[int, int], _Layout] = {}
        self._takes_several = False  # whether that has been checked

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return str(self._processor.image_token)

    @property
    def budget(self) -> int | None:
        """`vision.max_pixels`, or else the value of it that the processor's own `size` amounts to."""
        images = self._processor.image_processor
        if self.settings.max_pixels or not (longest := images.size and images.size.get("longest_edge")):
            return self.settings.max_pixels
        if tile := getattr(images, "max_image_size", None):
            return None if longest % tile["longest_edge"] else longest**2
        return longest if hasattr(images, "merge_size") else None

    def with_budget(self, max_pixels: int) -> "ImageProcessor":
        settings = self.settings.model_copy(update={"max_pixels": max_pixels})
        return ImageProcessor(self.folder, self.model_type, self.tokenizer, self.placeholder, self.mrope, settings)

    def expanded(self, text: str, images: Sequence[Image]) -> str:
        """A rendered conversation, with each image's token replaced by all that stands for that image."""
        first, *rest = text.split(self.token)
        if len(rest) != len(images):
            raise InputError(
                f"the chat template gives {self.token} {len(rest)} times for {len(images)} of its images. Either the "
                "text holds that token too, or the template shows no images; model.chat_template sets another"
            )
        if len(images) > 1 and not self._takes_several:
            self._check_several(images[:2])
        self.used = True
        return first + "".join(self._layout(image).text + after for image, after in zip(images, rest, strict=True))

    def placed(self, tokens: list[int], images: Sequence[Image]) -> tuple[PlacedImage, ...]:
        """The images with their placeholders among the ids of an `expanded` text."""
        at, layouts = np.flatnonzero(np.array(tokens) == self.placeholder), list(map(self._layout, images))
        ends = np.cumsum([layout.placeholders for layout in layouts])
        if ends[-1] != len(at):
            token = self.tokenizer.convert_ids_to_tokens(self.placeholder)
            raise InputError(f"its text holds {token}, which only an image may give")
        each = zip(images, np.split(at, ends[:-1]), layouts, strict=True)
        return tuple(PlacedImage(image, own, layout.values, layout.grid) for image, own, layout in each)

    def tensors(self, image: Image) -> dict[str, Tensor]:
        """The tower's inputs for an image. Any thread may call it."""
        return self._processed([image])[0]

    def model_inputs(self, text: str, images: Sequence[Image]) -> dict[str, Tensor]:
        """The inputs of the model's plain forward pass, made wholly by its own processor."""
        pictures = [self._within_budget(image.open()) for image in images]
        return dict(self._processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"))

    def write(self, destination: Path) -> None:
        """Writes the processor's files, with the budget of `vision.max_pixels` where they have a place for one."""
        for name in (name for name in FILES if (self.folder / name).is_file()):
            content = _without_code(read_json(self.folder / name))
            own = content if name == FILES[0] else content.get("image_processor")
            if own and self.settings.max_pixels and (size := self._size(self._processor.image_processor)):
                own["size"] = size
                for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                    own |= {key: size[edge]} if key in own else {}
            write_json(destination / name, content)

    def _layout(self, image: Image) -> _Layout:
        if image.size not in self._layouts:
            with library_errors(f"the model's processor cannot take the image ({image.describe()})"):
                tensors, (text,) = self._processed([image])
            count, grid = self.tokenizer.encode(text, add_special_tokens=False).count(self.placeholder), None
            if not count:
                raise InputError(
                    f"the model's processor gives no placeholder tokens for the image ({image.describe()})"
                )
            if self.mrope:
                rows, columns = (
                    tensors["image_grid_thw"][0, 1:] // self._processor.image_processor.merge_size
                ).tolist()
                grid = rows, columns
            self._layouts[image.size] = _Layout(text, count, max(map(Tensor.numel, tensors.values())), grid)
        return self._layouts[image.size]

    def _check_several(self, images: Sequence[Image]) -> None:
        """Refuses a processor that treats an image otherwise beside another, since each is prepared alone here."""
        alone = [self._layout(image).text for image in images]
        with library_errors("the model's processor cannot take several images"):
            _, together = self._processed(images)
        if together != alone:
            raise InputError(
                f"it has several images, which the processor of a {self.model_type} model prepares otherwise than a "
                "single one. That is not supported, so keep to one image a row"
            )
        self._takes_several = True

    def _processed(self, images: Sequence[Image]) -> tuple[dict[str, Tensor], list[str]]:
        """The tensors of one row's images, and the text that stands for each."""
        processor, pictures = self._processor, [self._within_budget(image.open()) for image in images]
        options = processor._merge_kwargs(tokenizer_init_kwargs={}, return_tensors="pt")["images_kwargs"]
        found, texts = processor._process_images([pictures], **options)
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}, texts

    def _within_budget(self, picture: Any) -> Any:
        """The picture scaled down to `vision.max_pixels`, unless the processor takes that budget itself."""
        import PIL.Image

        budget = self.settings.max_pixels
        if not budget or picture.width * picture.height <= budget or self._size(self._processor.image_processor):
            return picture
        scale = math.sqrt(budget / (picture.width * picture.height))
        return picture.resize([max(1, int(side * scale)) for side in picture.size], PIL.Image.Resampling.BICUBIC)

    def _size(self, images: Any) -> dict[str, int] | None:
        """The image processor's `size` for the budget. Qwen's counts pixels, and Idefics's the side that it tiles."""
        if not (budget := self.settings.max_pixels):
            return None
        if tile := getattr(images, "max_image_size", None):
            side = tile["longest_edge"]
            return {"longest_edge": max(1, math.isqrt(budget) // side) * side}
        if hasattr(images, "merge_size") and images.size.get("shortest_edge"):
            return {"shortest_edge": min(images.size["shortest_edge"], budget), "longest_edge": budget}
        return None

    @functools.cached_property
    def _processor(self) -> Any:
        """transformers' processor, without its parts for video and sound, which need other packages."""
        from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        with library_errors(f"cannot load the processor in {self.folder}"):
            kind = PROCESSOR_MAPPING[CONFIG_MAPPING[self.model_type]]
            images = AutoImageProcessor.from_pretrained(self.folder, backend="pil", trust_remote_code=False)
            if size := self._size(images):
                images.size = type(images.size)(**size)
            parts = dict.fromkeys(kind.get_attributes())
            parts |= {"image_processor": images, "tokenizer": copy.deepcopy(self.tokenizer)}
            stored = read_json(path) if (path := self.folder / FILES[1]).is_file() else {}
            settings = {key: value for key, value in _without_code(stored).items() if key != "processor_class"}
            unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
            return unchecked(**settings | parts)


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "auto_map"}
