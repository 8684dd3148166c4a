"""Scores a model's translations of parallel text, and compares them with another model's."""

from drivetrain.checkpoints.digest import bit_sum, digest
from drivetrain.commands.config import EvaluateConfig
from drivetrain.commands.generate import decoding_compute
from drivetrain.commands.translate import TranslateCommand
from drivetrain.config.model import ModelConfig
from drivetrain.errors import InputError, blame
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.selfplay.scorers.metric import Metric
from drivetrain.recipes.selfplay.scorers.scorer import Scorer
from drivetrain.recipes.selfplay.search_config import TreeSearchConfig
from drivetrain.recipes.selfplay.translation.corpus import references
from drivetrain.recipes.selfplay.translation.evaluation import Scores, cases
from drivetrain.recipes.selfplay.translation.languages import Detector, directions, languages
from drivetrain.remote.urls import Url, is_url
from drivetrain.results import Evaluation


class EvaluateCommand:
    """A checked `evaluate` job. It reads the data and opens the models at once, to refuse bad input early."""

    def __init__(self, config: EvaluateConfig, data: str, against: str | None, searches: bool) -> None:
        self.config, settings = config, config.translation
        with blame("translation.languages"):
            wanted = languages(settings.languages)
        if len(wanted) == 1:
            raise InputError("translation.languages needs at least two languages")
        data = Url(data) if is_url(data) else data
        rows = references((data,), wanted, config.max_rows)
        among = wanted or sorted({each for row in rows for each in row.texts})
        with blame("translation.directions"):
            chosen = directions(settings.directions, among)
        if not (settings.directions or wanted):
            chosen = [each for each in chosen if any(row.has(each) for row in rows)]
        if not chosen:
            raise InputError(f"{data} has no sentence in two languages")
        self.cases, self.models = cases(rows, chosen, data), [TranslateCommand(config, searches, chosen)]
        if against is not None:
            other = config.model_copy(update={"model": ModelConfig(source=against), "search": TreeSearchConfig()})
            self.models.append(TranslateCommand(other, False, chosen))
        for model in self.models:
            for case in self.cases:
                with blame(rows[case.row].origin):
                    model.wording.check(case.request, model.source)

    def job(self, mesh: Mesh) -> Evaluation:
        """Translates with each model in turn, and scores the results. Each rank runs this."""
        first, requests = self.models[0], [case.request for case in self.cases]
        dtype, detect = decoding_compute(self.config, first.source, mesh).dtype, Detector(first.languages)
        scorers: dict[str, Metric] = {name: Scorer(name, mesh, dtype) for name in self.config.scorers}
        ours, *others = (Scores(self.cases, each.job(requests, mesh).texts, detect, scorers) for each in self.models)
        names = [digest(bit_sum(model.source.tensors())) if mesh.is_rank0 else "" for model in self.models]
        if not others:
            return Evaluation(names[0], ours.table(), ours.signatures)
        against = Evaluation(names[1], others[0].table(), others[0].signatures)
        return Evaluation(names[0], ours.table(), ours.signatures, against, ours.intervals(others[0], self.config.seed))
