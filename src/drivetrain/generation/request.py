"""What generation is asked for, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

from drivetrain.data.images.image import PlacedImage


@dataclass(frozen=True)
class Request:
    """A prompt to sample replies to."""

    prompt: list[int]  # shorter than the model's context
    seed: int
    limit: int | None = None  # its longest reply, if that is less than the settings allow
    images: tuple[PlacedImage, ...] = ()

    @property
    def shift(self) -> int:
        """From a reply's token's index to its position. Under M-RoPE, an image takes fewer positions than tokens."""
        return sum(max(placed.grid) - len(placed.at) for placed in self.images if placed.grid)


@dataclass
class Reply:
    """One sample of one request, which grows as it is decoded."""

    request: int
    sample: int
    seed: int
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    drawn: int = field(default=0, compare=False)  # its tokens, with those that the host has yet to read

    @property
    def content(self) -> list[int]:
        """The tokens without any stop token."""
        return self.tokens[:-1] if self.stopped else self.tokens

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) == self.limit


OnToken = Callable[[Reply], None] | None
"""A function that gets a reply each time that it has grown."""
