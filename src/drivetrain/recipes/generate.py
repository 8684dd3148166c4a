"""Replies to prompts."""

from collections.abc import Iterator
from functools import cached_property

from drivetrain.config.sections import GenerateConfig, Train
from drivetrain.console import log
from drivetrain.data import rows
from drivetrain.data.files import Row
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import choose_compute, explain_failures
from drivetrain.errors import InputError
from drivetrain.formats.source import Source
from drivetrain.generation.scheduler import Reply, Request
from drivetrain.generation.view import describe_decoding
from drivetrain.parallel.grid import Grid
from drivetrain.results import Completion
from drivetrain.seeds import derive_seed


class Generator:
    """The weights load on first use, so a bad prompt is refused before that."""

    def __init__(self, config: GenerateConfig) -> None:
        self.config = config
        self.source = Source(config.model, config.seed)
        self.raw = config.raw or not self.source.renderer.has_template

    @cached_property
    def engine(self) -> Engine:
        settings = Train(device=self.config.device, precision=self.config.precision)
        compute = choose_compute(settings, self.source.shape, Grid())
        with explain_failures("the model does not fit on this device"):
            engine = Engine(self.source, compute)
            engine.only_generate()
        log.info(f"{compute.describe(self.source.shape)}{describe_decoding(engine.model)}")
        return engine

    def request(self, row: Row, place: int) -> Request:
        start = rows.prompt(row | {"system": row.get("system") or self.config.system}, self.raw)
        prompt, context = self.source.renderer.prompt(start), self.source.shape.context_length
        if not 0 < len(prompt) < context:
            raise InputError(f"the prompt has {len(prompt):,} tokens; the model takes 1 to {context - 1:,}")
        seed = row.get("seed")
        if seed in (None, ""):
            return Request(prompt, derive_seed(self.config.seed, place))
        if not str(seed).isdecimal() or len(str(seed)) > 20:
            raise InputError(f"seed must be a whole number of up to 20 digits, not {seed!r:.40}")
        return Request(prompt, int(str(seed)))

    def stream(self, requests: list[Request]) -> Iterator[Reply]:
        """Yields a reply each time that it has grown by a token."""
        with explain_failures("lower sampling.batch_size or the number of new tokens"):
            yield from self.engine.generate(requests, self.config.sampling)

    def completion(self, request: Request, reply: Reply) -> Completion:
        renderer, said = self.source.renderer, reply.tokens[: len(reply.tokens) - reply.stopped]
        text = renderer.decode_after(request.prompt, said) if self.raw else renderer.decode(said)
        return Completion(text, list(reply.tokens), reply.stopped)

    def collect(self, requests: list[Request], replies: list[Reply]) -> list[list[Completion]]:
        """Finished replies, by request and then sample."""
        completions: list[list[Completion]] = [[] for _ in requests]
        for reply in sorted(replies, key=lambda reply: reply.sample):
            completions[reply.request].append(self.completion(requests[reply.request], reply))
        return completions
