"""Replies to prompts."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from drivetrain.activity import phase
from drivetrain.checkpoints.description import notes
from drivetrain.checkpoints.source import ModelSource
from drivetrain.commands.config import GenerateConfig
from drivetrain.config.recipe import DecodingConfig
from drivetrain.config.sections import TrainConfig
from drivetrain.console import log
from drivetrain.data.images.rows import with_images
from drivetrain.data.notices import collected_warnings
from drivetrain.data.readers import row_formats
from drivetrain.data.readers.files import Row, read_rows
from drivetrain.data.readers.in_memory import plain_row
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings, explain_failures
from drivetrain.errors import InputError, blame
from drivetrain.generation.request import OnToken, Reply, Request
from drivetrain.parallel.mesh import Mesh
from drivetrain.planning.local import frozen_compute
from drivetrain.remote.path import DataPath
from drivetrain.results import Completion
from drivetrain.seeds import derive_seed
from drivetrain.storage import writing
from drivetrain.training.monitoring.progress import display

ROWS_AT_ONCE = 8192
"""An input file with more rows is read, answered and written in parts."""
_REPLIES_PER_REPLICA = 1024  # in a part at least, so that its last few replies are a small share of its time


def decoding_compute(config: DecodingConfig, source: ModelSource, mesh: Mesh) -> ComputeSettings:
    """The precision and other compute settings of a model that only decodes."""
    return frozen_compute(TrainConfig(device=config.device, precision=config.precision), source.spec, mesh)


def load_decoder(config: DecodingConfig, source: ModelSource, mesh: Mesh) -> Engine:
    """Loads an engine that can only generate, and logs how it will."""
    compute = decoding_compute(config, source, mesh)
    log.info(next(notes(source)))
    with explain_failures("the model does not fit; parallel.pp, tp and ep split it over several devices"):
        engine = Engine(source, compute, mesh=mesh)
        model = engine.convert_to_inference()
    log.info(f"{engine.compute.describe(source.spec)}{model.describe()}")
    if mesh.world.size > 1:
        log.info(mesh.dims.describe())
    return engine


@contextmanager
def reply_progress(total: int, mesh: Mesh) -> Iterator[OnToken]:
    """Shows how many of `total` replies are done, and yields the callback that counts them."""
    done = 0
    with display.get()("reply", 0, total, True) as progress:

        def on_token(reply: Reply) -> None:
            nonlocal done
            if reply.done and not reply.inserted:  # the other decoders are taken to be as far as this one
                done = min(done + mesh.dims.decoding_replicas, total)
                progress.update(done, len(reply.tokens) * mesh.dims.decoding_replicas)

        yield on_token


class GenerateCommand:
    """A checked `generate` job. The weights load only in `load`, so a bad prompt is refused before that."""

    def __init__(self, config: GenerateConfig, source: ModelSource | None = None) -> None:
        self.config = config
        self.source = source or ModelSource(config.model, config.seed, vision=config.vision)
        self.raw = config.raw or not self.source.renderer.has_template

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the settings, as a worker opens the source for itself."""
        return GenerateCommand, (self.config,)

    def request(self, row: Row, place: int) -> Request:
        """Tokenises and checks a row's prompt. Unless the row has a seed, that follows from its index, `place`."""
        system = row.get("system") or row.get("system_prompt") or self.config.system
        start = row_formats.prompt(row | {"system": system}, self.raw)
        start = with_images(start, row, self.source.processor)
        (prompt, images), context = self.source.renderer.prompt_with_images(start), self.source.spec.context_length
        if not 0 < len(prompt) < context:
            raise InputError(f"the prompt has {len(prompt):,} tokens; the model takes 1 to {context - 1:,}")
        seed = row.get("seed")
        if seed is None or not (digits := str(seed).strip()):
            return Request(prompt, derive_seed(self.config.seed, place), images=images)
        if not digits.isdecimal() or len(digits) > 20:
            raise InputError(f"seed must be a whole number of up to 20 digits, not {seed!r:.40}")
        return Request(prompt, int(digits), images=images)

    def requests(self, prompts: Iterable[Any]) -> list[Request]:
        """A request for each prompt, which is text, a list of messages or a row."""
        requests = []
        for index, prompt in enumerate(prompts):
            with blame(f"prompt {index}"):
                row = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
                requests.append(self.request(plain_row(row), index))
        return requests

    def load(self, mesh: Mesh) -> Engine:
        return load_decoder(self.config, self.source, mesh)

    def complete(self, engine: Engine, requests: list[Request], on_token: OnToken = None) -> list[list[Completion]]:
        """The completions of each request. `on_token` gets a reply each time that it has grown."""
        with explain_failures("lower sampling.batch_size, sampling.cache_gib or the number of new tokens"):
            groups = engine.generate(requests, self.config.sampling, on_token)
        return [[self.completion(requests[reply.request], reply) for reply in group] for group in groups]

    def completion(self, request: Request, reply: Reply) -> Completion:
        """A reply so far, with its text."""
        renderer = self.source.renderer
        text = renderer.decode_after(request.prompt, reply.content) if self.raw else renderer.decode(reply.content)
        return Completion(text, list(reply.tokens), reply.stopped)

    def job(self, requests: list[Request], shown: bool, mesh: Mesh) -> tuple[list[list[Completion]], float]:
        """Loads the model, and returns the completions and the seconds that they then took. Each rank runs this."""
        engine, began = self.load(mesh), time.perf_counter()
        with reply_progress(len(requests) * self.config.sampling.samples, mesh) as on_token:
            completions = self.complete(engine, requests, on_token if shown else None)
            return completions, time.perf_counter() - began

    def file_job(self, source: DataPath, count: int, output: Path | None, mesh: Mesh) -> tuple[int, float]:
        """`job` for a file of `count` rows, a part at a time. Rank 0 writes the lines, and gives their tokens."""
        engine, began = self.load(mesh), time.perf_counter()
        tokens, written, samples = 0, 0, self.config.sampling.samples
        replies = max(ROWS_AT_ONCE, _REPLIES_PER_REPLICA * mesh.dims.decoding_replicas)
        with reply_progress(count * samples, mesh) as on_token:
            for requests in self._parts(source, max(1, replies // samples), mesh):
                completions = self.complete(engine, requests, on_token)
                tokens, written = tokens + token_count(completions), written + len(completions)
                if output and mesh.is_rank0:
                    with writing(output), output.open("a", encoding="utf-8") as file:
                        file.write(as_lines(completions))
                del completions  # so that only one part's are ever held
        if written != count:
            raise InputError(f"{source} has changed as it was read: it had {count:,} rows, and then {written:,}")
        return tokens, time.perf_counter() - began

    def _parts(self, source: DataPath, size: int, mesh: Mesh) -> Iterator[list[Request]]:
        """The requests of a file, that many at a time. Each rank tokenises some of them."""
        rows, world = enumerate(input_rows(source)), mesh.world
        while True:
            with phase("reading prompts"), collected_warnings():  # the first reading has given those
                own = {}
                for index, (place, row) in islice(rows, size):
                    if index % world.size == world.rank:
                        with blame(place):
                            own[index] = self.request(row, index)
                requests = dict(chain.from_iterable(map(dict.items, world.all_gather_object(own))))
            if not requests:
                return
            yield [requests[index] for index in sorted(requests)]


def input_rows(source: DataPath) -> Iterator[tuple[str, Row]]:
    return ((place, row) for place, row in read_rows(source) if not row.repeats_header)


def as_lines(completions: list[list[Completion]]) -> str:
    """The lines of `--output` for some rows."""
    return "".join(json.dumps({"completions": list(map(asdict, group))}) + "\n" for group in completions)


def token_count(completions: list[list[Completion]]) -> int:
    return sum(len(each.tokens) for group in completions for each in group)
