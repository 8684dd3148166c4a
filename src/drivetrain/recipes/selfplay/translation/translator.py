"""The policy as a function from requests to translations, and the search that is built on it."""

from collections.abc import Iterable

from drivetrain.engine.engine import Engine
from drivetrain.generation.scheduler import Request
from drivetrain.recipes.selfplay.scorers.scorer import Scorer
from drivetrain.recipes.selfplay.search_config import SearchSamplingConfig, TreeSearchConfig
from drivetrain.recipes.selfplay.translation.languages import Detector, Language
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord, record
from drivetrain.recipes.selfplay.translation.prompts import Draft, PromptFormat, TranslationRequest
from drivetrain.recipes.selfplay.translation.search import Searcher
from drivetrain.recipes.selfplay.translation.tree import Tree
from drivetrain.seeds import derive_seed


class Translator:
    """It remembers what it has translated, so it must not outlive the engine's weights."""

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
        self._known: dict[TranslationRequest, Draft] = {}
        self.tokens = 0
        """How many it has generated."""

    def __call__(self, asks: Iterable[TranslationRequest]) -> dict[TranslationRequest, Draft]:
        wanted = list(dict.fromkeys(asks))
        new = [ask for ask in wanted if ask not in self._known]
        self._decode([ask for ask in new if ask.seed is None], self._plain)
        self._decode([ask for ask in new if ask.seed is not None], self._sampled)
        return {ask: self._known[ask] for ask in wanted}

    def _decode(self, asks: list[TranslationRequest], sampling: SearchSamplingConfig) -> None:
        source, requests = self.engine.source, dict[TranslationRequest, Request]()
        for ask in asks:
            if not ask.text:
                self._known[ask] = Draft("")
            elif len(prompt := source.renderer.prompt(self.wording.start(ask))) >= source.spec.context_length:
                self._known[ask] = Draft("", stopped=False, logprob=-float("inf"))
            else:
                requests[ask] = Request(prompt, derive_seed(self.seed, *prompt) if ask.seed is None else ask.seed)
        groups = self.engine.generate(list(requests.values()), sampling) if requests else []
        for (ask, request), (reply,) in zip(requests.items(), groups, strict=True):
            said = reply.tokens[: len(reply.tokens) - reply.stopped]
            text = source.renderer.reply_text(request.prompt, said, continues=False).strip()
            self._known[ask] = Draft(text, reply.stopped, sum(reply.logprobs) / len(reply.logprobs))
            self.tokens += len(reply.tokens)


class TreeSearch:
    """All that a search keeps in memory from one group of trees to the next."""

    def __init__(
        self,
        settings: TreeSearchConfig,
        sampling: SearchSamplingConfig,
        wording: PromptFormat,
        languages: list[Language],
        scorer: Scorer,
    ) -> None:
        self.settings, self.sampling, self.wording, self.languages = settings, sampling, wording, languages
        self.scorer, self.detect = scorer, Detector(languages)

    def __call__(self, engine: Engine, trees: list[Tree], seed: int) -> tuple[list[TreeRecord], int]:
        """The grown trees, and the tokens that they took. Nothing cached is left, so a resumed search is the same."""
        translate = Translator(engine, self.wording, self.sampling, self.settings.plain_temperature, seed)
        compare = self.scorer.consistency, self.scorer.adequacy
        Searcher(self.settings, self.sampling.samples, self.languages, translate, *compare, self.detect).grow(trees)
        self.scorer.forget()
        return [record(tree, self.settings) for tree in trees], translate.tokens
