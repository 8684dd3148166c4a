"""The settings for images."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from drivetrain.config.base import ConfigSection


class VisionConfig(ConfigSection):
    """The `vision` section: how a vision-language model reads images, and which part of its tower is trained."""

    train: Literal["none", "projector", "all"] = "none"
    """What is trained beside the language model: nothing, the projector, or the whole tower too. LoRA has no part in
    this: these weights are trained in full."""
    lr: NonNegativeFloat | None = None
    """Their peak learning rate, which follows `optim.schedule`; by default `optim.lr`."""
    max_pixels: PositiveInt | None = None
    """An image's budget, as width times height. A larger one is scaled down. By default it is the processor's."""
    fetch_urls: bool = False
    """Downloads images that rows give as web addresses. Without it, such a row is refused."""

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if self.lr is not None and self.train == "none":
            raise ValueError('lr has no effect while train is "none"; set it to "projector" or "all"')
        return self

    @property
    def frozen(self) -> "VisionConfig":
        """The settings for another model that reads the same images."""
        return VisionConfig(max_pixels=self.max_pixels, fetch_urls=self.fetch_urls)
