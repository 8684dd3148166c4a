"""Translations by a finished model, greedy or by search."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from drivetrain.checkpoints.source import ModelSource
from drivetrain.commands.config import TranslateConfig
from drivetrain.commands.generate import load_decoder
from drivetrain.console import log, plural
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import explain_failures
from drivetrain.errors import InputError, blame
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.selfplay.scorers.scorer import Scorer
from drivetrain.recipes.selfplay.search_config import TreeSearchConfig
from drivetrain.recipes.selfplay.translation.languages import Direction, languages
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord
from drivetrain.recipes.selfplay.translation.prompts import PromptFormat, TranslationRequest, one_line, recorded
from drivetrain.recipes.selfplay.translation.translator import Translator, TreeSearch
from drivetrain.recipes.selfplay.translation.tree import Tree
from drivetrain.seeds import derive_seed
from drivetrain.training.monitoring.progress import display

_USUAL_BRIDGES = ("en", "fr", "es")  # for a model that records no languages
_GREEDY_GROUP = 2048  # lines between reports of progress


class Translated(NamedTuple):
    """A line for each request, and the trees of those that were searched."""

    texts: list[str]
    trees: list[TreeRecord]


class TranslateCommand:
    """A checked `translate` job. The weights load only in `load`, so bad input is refused before that."""

    def __init__(self, config: TranslateConfig, searches: bool, directions: list[Direction]) -> None:
        self.config, self.searches, self.directions = config, searches, directions
        if not searches and config.search != TreeSearchConfig():
            raise InputError("the search settings have no effect without --search")
        self.source = ModelSource(config.model, config.seed)
        self.wording = PromptFormat.chosen(config.translation, self.source, config.raw)
        with blame("translation.languages"):
            known = languages(config.translation.languages or recorded(self.source).get("languages") or _USUAL_BRIDGES)
        self.languages = sorted({*known, *(side for each in directions for side in each)})
        if searches and len(self.languages) < 3:
            raise InputError("a search passes through a third language; add one to --translation.languages")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the settings, as a worker opens the source for itself."""
        return TranslateCommand, (self.config, self.searches, self.directions)

    def asks(self, lines: Iterable[tuple[str, str]]) -> list[TranslationRequest]:
        """The checked requests, in its one direction, for texts that each come after their origin."""
        requests = []
        for place, text in lines:
            with blame(place):
                if not isinstance(text, str):
                    raise InputError(f"expected a string, not {text!r:.60}")
                requests.append(TranslationRequest(text.strip(), self.directions[0]))
                self.wording.check(requests[-1], self.source)
        return requests

    def load(self, mesh: Mesh) -> Callable[[list[TranslationRequest]], Translated]:
        """Loads the weights and any scorer, and returns the function that translates with them."""
        config, engine, search = self.config, load_decoder(self.config, self.source, mesh), None
        if self.searches:
            scorer = Scorer(config.search.scorer, mesh, engine.compute.dtype)
            search = TreeSearch(config.search, config.sampling, self.wording, self.languages, scorer)
        return partial(self._translate, engine, search)

    def _translate(self, engine: Engine, search: TreeSearch | None, requests: list[TranslationRequest]) -> Translated:
        """Translates each distinct line once. One whose tree has no sound candidate gets its greedy translation."""
        config, wanted = self.config, [each for each in dict.fromkeys(requests) if each.text]
        size = config.search.trees if search else _GREEDY_GROUP
        texts, trees, cut = dict[TranslationRequest, str](), dict[TranslationRequest, TreeRecord](), 0
        with display.get()("line", 0, len(wanted), True) as progress:
            for start in range(0, len(wanted), size):
                group, tokens = wanted[start : start + size], 0
                greedy = Translator(engine, self.wording, config.sampling)
                with explain_failures("lower --batch-size, --cache-gib or --max-new-tokens"):
                    if search:
                        roots = [Tree(each.text, each.direction, derive_seed(config.seed, each.text)) for each in group]
                        grown, tokens = search(engine, roots, config.seed)
                        trees |= zip(group, grown, strict=True)
                        texts |= {each: trees[each]["best"] for each in group if trees[each]["best"]}
                    drafts = greedy(each for each in group if each not in texts)
                texts |= {request: draft.text for request, draft in drafts.items()}
                cut += sum(not draft.stopped for draft in drafts.values())
                progress.update(start + len(group), tokens + greedy.tokens)
        if cut:
            log.warning(f"{plural(cut, 'translation')} did not end within --max-new-tokens or the model's context")
        lines = [one_line(texts.get(each, "")) for each in requests]
        return Translated(lines, [trees[each] for each in requests if each in trees])

    def job(self, requests: list[TranslationRequest], mesh: Mesh) -> Translated:
        """Loads the model and translates. Each rank runs this."""
        return self.load(mesh)(requests)
