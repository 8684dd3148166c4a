"""What generation is asked for, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from drivetrain.data.example import NO_TARGET, TokenSequence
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
    logprobs: list[float] = field(default_factory=list)  # of the tokens that were sampled
    stopped: bool = False
    inserted: tuple[range, ...] = ()  # where its tokens were not sampled, but came from tools
    drawn: int = field(default=0, compare=False)  # its tokens, with those that the host has yet to read

    @property
    def key(self) -> tuple[int, int]:
        return self.request, self.sample

    def sequence(self, request: Request) -> TokenSequence:
        """The prompt and this reply, whose sampled tokens are the targets."""
        sequence = TokenSequence.completing(request.prompt, self.tokens, request.images)
        for span in self.inserted:
            sequence.targets[len(request.prompt) - 1 :][span.start : span.stop] = NO_TARGET
        return sequence

    def continued(self, tokens: list[int]) -> "Reply":
        """A reply that goes on after this one's stop token and these further tokens."""
        span = range(len(self.tokens), len(self.tokens) + len(tokens))
        grown = replace(self, tokens=self.tokens + tokens, logprobs=self.logprobs.copy())
        return replace(grown, stopped=False, inserted=(*self.inserted, span), drawn=span.stop)

    @property
    def content(self) -> list[int]:
        """The tokens without any stop token."""
        return self.tokens[:-1] if self.stopped else self.tokens

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) == self.limit


OnToken = Callable[[Reply], None] | None
"""A function that gets a reply each time that it has grown."""


class Turns(Protocol):
    """Whatever answers a reply's turns, such as its tools."""

    def exchange(self, stopped: list[Reply], busy: bool) -> dict[tuple[int, int], list[int]] | None:
        """Hands over this rank's replies that have stopped, and takes the answers that are ready. It is a collective.

        An answer, under its reply's key, has the tokens to go on after, or none if the reply is over. `busy` says that
        this rank has something to decode. None says that no rank has, and that no answer is still to come.
        """
