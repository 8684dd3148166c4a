"""The policy as a function from requests to translations, and the search that is built on it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from drivetrain.engine.engine import Engine
from drivetrain.generation.request import Request
from drivetrain.recipes.selfplay.scorers.scorer import Scorer
from drivetrain.recipes.selfplay.search_config import SearchSamplingConfig, TreeSearchConfig
from drivetrain.recipes.selfplay.translation.bridging import Bridges, add_only_candidates
from drivetrain.recipes.selfplay.translation.languages import Detector, Language
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord, record
from drivetrain.recipes.selfplay.translation.prompts import Draft, PromptFormat, TranslationRequest
from drivetrain.recipes.selfplay.translation.search import Searcher
from drivetrain.recipes.selfplay.translation.tree import Tree
from drivetrain.seeds import derive_seed


class Translator:
    """Translates batches of requests with an engine. It caches, so it must not outlive the engine's weights."""

    def __init__(
        self,
        engine: Engine,
        wording: PromptFormat,
        sampling: SearchSamplingConfig,
        plain_temperature: float = 0,
        seed: int = 0,
    ) -> None:
        self.engine, self.wording, self.seed = engine, wording, seed
        self._sampled = sampling.model_copy(update={"samples": 1})
        self._plain = self._sampled.model_copy(update={"temperature": plain_temperature})
        self._cache: dict[TranslationRequest, Draft] = {}
        self.tokens = 0
        """How many it has generated."""

    def __call__(self, requests: Iterable[TranslationRequest]) -> dict[TranslationRequest, Draft]:
        wanted = list(dict.fromkeys(requests))
        new = [request for request in wanted if request not in self._cache]
        self._decode([request for request in new if request.seed is None], self._plain)
        self._decode([request for request in new if request.seed is not None], self._sampled)
        return {request: self._cache[request] for request in wanted}

    def _decode(self, requests: list[TranslationRequest], sampling: SearchSamplingConfig) -> None:
        """Generates the requests' drafts into the cache. A prompt beyond the context gets an empty, cut-off one."""
        source, encoded = self.engine.source, dict[TranslationRequest, Request]()
        for request in requests:
            if not request.text:
                self._cache[request] = Draft("")
                continue
            prompt = source.renderer.prompt(self.wording.start(request))
            if len(prompt) >= source.spec.context_length:
                self._cache[request] = Draft("", stopped=False, logprob=-float("inf"))
            else:
                seed = derive_seed(self.seed, *prompt) if request.seed is None else request.seed
                encoded[request] = Request(prompt, seed)
        groups = self.engine.generate(list(encoded.values()), sampling) if encoded else []
        for (request, given), (reply,) in zip(encoded.items(), groups, strict=True):
            text = source.renderer.reply_text(given.prompt, reply.content, continues=False).strip()
            self._cache[request] = Draft(text, reply.stopped, sum(reply.logprobs) / len(reply.logprobs))
            self.tokens += len(reply.tokens)


@dataclass
class TreeSearch:
    """The search on an engine, with all that it keeps in memory from one group of trees to the next."""

    settings: TreeSearchConfig
    sampling: SearchSamplingConfig
    wording: PromptFormat
    languages: list[Language]
    scorer: Scorer | None
    """Without one nothing is searched, and a tree gets one candidate."""
    bridges: Bridges = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.detect = Detector(self.languages)

    def __call__(self, engine: Engine, trees: list[Tree], seed: int) -> tuple[list[TreeRecord], int]:
        """The grown trees, and the tokens that they took. Nothing cached is left, so a resumed search is the same."""
        translate = Translator(engine, self.wording, self.sampling, self.settings.plain_temperature, seed)
        if self.scorer:
            judges = self.scorer.consistency, self.scorer.adequacy, self.detect
            Searcher(self.settings, self.sampling.samples, self.languages, translate, *judges, self.bridges).grow(trees)
            self.scorer.forget()
        else:
            add_only_candidates(trees, translate, self.bridges, self.detect)
        return [record(tree, self.settings) for tree in trees], translate.tokens
