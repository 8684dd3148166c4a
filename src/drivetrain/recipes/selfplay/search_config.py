"""How translations are asked for, and searched for."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from drivetrain.config.base import ConfigSection, Name, OneOrMore
from drivetrain.config.sections import SamplingConfig
from drivetrain.recipes.selfplay.presets import with_preset

SCORERS = {
    "embedding": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "bleurt": "lucadiliello/BLEURT-20",
    "comet": "Unbabel/wmt22-comet-da",
    "cometkiwi": "Unbabel/wmt22-cometkiwi-da",
    "chrf": None,
    "bleu": None,
}
"""Each kind, with its default model."""
_CROSS_LINGUAL = ("embedding", "cometkiwi")


def _known_scorer(name: str) -> str:
    """Checks `KIND` or `KIND:MODEL`, and puts the kind in lower case."""
    kind, colon, model = name.partition(":")
    kind = kind.lower()
    if kind not in SCORERS or (colon and not (model and SCORERS[kind])):
        raise ValueError(f"expected one of {', '.join(SCORERS)}, and for another model KIND:MODEL; not {name!r:.80}")
    return kind + colon + model


def _has_places(instruction: str) -> str:
    """Checks an instruction's placeholders."""
    places = set(re.findall(r"\{(\w+)\}", instruction))
    if not {"text", "target"} <= places <= {"text", "target", "source"}:
        raise ValueError("an instruction needs {text} and {target}, and may have {source}, but no other such place")
    return instruction


ScorerName = Annotated[str, AfterValidator(_known_scorer)]
Count = Annotated[int, Field(ge=0, le=1000)]
Codes = Annotated[tuple[Name, ...], OneOrMore]


class TranslationConfig(ConfigSection):
    """The `translation` section: the languages, and how a translation is asked for."""

    languages: Codes = ()
    """FLORES or ISO codes, as in `deu_Latn,fr,eng`; by default all that the data has. `translate` takes its bridge
    languages from these, or else from those that the model was trained on."""
    directions: Codes = ()
    """Such as `de-fr`, `en-x`, `x-en` or `x-x`, where `x` is each language but English; by default all. One that is
    listed twice takes twice as many turns."""
    instructions: Annotated[tuple[Annotated[str, AfterValidator(_has_places)], ...], OneOrMore] = ()
    """Prompts with `{source}`, `{target}` and `{text}`. The first is for evaluation and simulation; samples and
    training take any. By default those that the model was trained with, or else a built-in one."""
    varied: bool = False
    """Where the built-in instruction is used, adds five rewordings of it."""


class SearchSamplingConfig(SamplingConfig):
    """The `sampling` section of a search for translations."""

    samples: Count = 2
    """Direct samples that a tree starts with."""
    temperature: Annotated[float, Field(ge=0.01)] = 0.5
    """That of samples and mutations."""


class TreeSearchConfig(ConfigSection):
    """The `search` section: the tree search over translations."""

    preset: Literal["default", "paper", "original"] = "default"
    """Other defaults, for the rules of the Trans-Zero paper or of its code."""
    greedy: bool = True
    """Whether a tree starts with the plain translation, beside its samples."""
    bridged: Count = 3
    """Translations through a bridge language that a tree starts with. With any, faulty nodes are expanded so too."""
    expansions: Count = 2
    """Nodes that are added to a tree after its first."""
    selection: Literal["leaf", "node"] = "leaf"
    """What is expanded: the leaf that descending by UCB reaches, or the node with the highest UCB."""
    merge: Literal["examples", "likelier"] = "examples"
    """`likelier` also translates without the two examples, and keeps the likelier of the results."""
    plain_temperature: NonNegativeFloat = 0.0
    """That of simulations and merges; 0 is greedy."""
    width: Annotated[int, Field(ge=1, le=100)] = 2
    """Bridge languages that are drawn at each level of a simulation."""
    depth: Annotated[int, Field(ge=0, le=4)] = 0
    """Round trips in a simulation. With 0 it is one direct back-translation."""
    simulate_first: bool = True
    """Whether a tree's first nodes are simulated too. If not, they get one direct back-translation."""
    free: bool = False
    """With a `depth`, also compares round trips with the direct back-translation, and takes the better mean. A stable
    mistranslation then scores well."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.25
    """With a `depth`, a round trip that scores less counts as 0."""
    scorer: ScorerName = "embedding"
    """`embedding`, `chrf`, `bleu`, `bleurt`, `comet` or `cometkiwi`. `KIND:MODEL` names another folder or hub id."""
    round_trip: NonNegativeFloat = 0.5
    """The weight, in a reward, of how well the source comes back."""
    direct: NonNegativeFloat | None = None
    """The weight of the similarity to the source. It needs `embedding` or `cometkiwi`, and is then 1 by default."""
    agreement: NonNegativeFloat = 0.5
    """The weight of the mean chrF with the tree's other candidates."""
    faults: Literal["reject", "halve"] = "reject"
    """`reject`: a candidate that is empty, cut off, chatty, copied or in the wrong language never wins. `halve` checks
    only the language, and halves the value of a wrong one."""
    rank_by: Literal["reward", "utility"] = "reward"
    """A candidate's value: its own reward, or the mean over it and all nodes below it."""
    duplicates: Literal["mean", "sum"] = "mean"
    """How the values of equal texts are merged."""
    pairs: Literal["best", "sort", "scan"] = "best"
    """The best against the worst, the swaps of a selection sort (the paper), or a scan (its code)."""
    trees: PositiveInt = 512
    """How many advance together. `selfplay` saves its trees after each such group, with or without a search."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.direct and self.scorer.partition(":")[0] not in _CROSS_LINGUAL:
            raise ValueError(f"direct compares two languages, which only {' and '.join(_CROSS_LINGUAL)} can")
        if not any(self.weights):
            raise ValueError("round_trip, direct and agreement are all 0")
        if self.merge == "likelier" and not self.plain_temperature:
            raise ValueError('merge = "likelier" needs a plain_temperature above 0')
        return self

    @property
    def weights(self) -> tuple[float, float, float]:
        """The weights, in a reward, of the round trip, the direct similarity and the agreement."""
        usual = float(self.scorer.partition(":")[0] in _CROSS_LINGUAL)
        return self.round_trip, usual if self.direct is None else self.direct, self.agreement


class SearchCommandConfig(ConfigSection):
    """The config of a command that can search for translations."""

    translation: TranslationConfig = TranslationConfig()
    search: TreeSearchConfig = TreeSearchConfig()
    sampling: SearchSamplingConfig = SearchSamplingConfig()

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, given: Any) -> Any:
        return with_preset(given, cls.model_fields)

    @model_validator(mode="after")
    def _has_first_nodes(self) -> Self:
        if not (self.search.greedy or self.search.bridged or self.sampling.samples):
            raise ValueError("a tree needs a first node: set search.greedy, search.bridged or sampling.samples")
        return self
