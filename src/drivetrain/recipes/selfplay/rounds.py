"""The translations of self-play's rounds."""

import time
from collections import Counter
from itertools import accumulate, chain
from typing import cast

from drivetrain.console import log, plural
from drivetrain.engine.step_result import Metrics
from drivetrain.errors import SaveAndAbort
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset, Sentence
from drivetrain.recipes.selfplay.examples import ExampleBuilder, Translated
from drivetrain.recipes.selfplay.scorers.scorer import Scorer
from drivetrain.recipes.selfplay.translation.translator import TreeSearch
from drivetrain.recipes.selfplay.translation.tree import Tree
from drivetrain.recipes.selfplay.tree_file import TreeFile, as_lines
from drivetrain.seeds import derive_seed
from drivetrain.storage import publish
from drivetrain.training.monitoring.progress import display
from drivetrain.training.run import Run


class SelfplayRounds:
    """Grows each round's trees, saves them, and keeps an account of what they gave."""

    def __init__(self, config: SelfplayConfig, run: Run) -> None:
        self.config, self.run, self.data = config, run, cast(SelfplayDataset, run.data)
        scorer = Scorer(config.search.scorer, run.mesh, run.compute.dtype) if config.selfplay.search else None
        data = self.data
        self.search = TreeSearch(config.search, config.sampling, data.wording, data.languages, scorer, data.bridges)
        self.examples = ExampleBuilder(config, data)

    def check_progress(self) -> None:
        """Ends a run whose last step has come without any update."""
        run = self.run
        if run.step == run.total_steps and not run.policy().updates and not self.config.cold.trains:
            raise SaveAndAbort(
                f"nothing was learned: in {plural(run.round_number, 'round')}, no tree gave an example. `drivetrain "
                f"trees {run.folder.path}` shows them. If all candidates are faulty, the model needs a cold start "
                "or more sampling.max_new_tokens, in a new run.dir"
            )

    def translate(self, sentences: list[Sentence]) -> list[Translated]:
        """Each sentence with its trees. Those that an earlier attempt has saved are not grown again."""
        run, policy, number, began = self.run, self.run.policy(), self.run.round_number, time.perf_counter()
        groups, weights = _groups(sentences, self.config.search.trees), policy.digest()
        ends = list(accumulate(len(each) for each in groups))
        file = TreeFile(run.folder.of_round("trees", number) if run.is_writer else None)
        trees = run.mesh.world.broadcast_object(file.resume(weights, ends))
        resumed = f", of which {len(trees):,} were saved" * bool(trees)
        work = f"searching {plural(ends[-1], 'tree')}"
        if not self.config.selfplay.search:
            work = f"making {plural(ends[-1], 'translation')}"
        log.info(f"round {number}: {work} with the weights {weights}{resumed}")
        if long := [each for each in sentences if len(each.sequences[0].tokens) >= run.source.spec.context_length]:
            log.warning(f"{plural(len(long), 'sentence')} beyond the model's context, first at {long[0].origin}")
        with display.get()("tree", len(trees), ends[-1], True) as progress:
            for group in groups[sum(end <= len(trees) for end in ends) :]:
                run.check_for_stop()
                origins, roots = zip(*group, strict=True)
                grown, tokens = self.search(policy, list(roots), derive_seed(self.config.train.seed, "plain", number))
                grown = [{"weights": weights, "origin": at} | tree for at, tree in zip(origins, grown, strict=True)]
                file.extend(grown)
                trees += grown
                progress.update(len(trees), tokens)
        run.log({"search_seconds": time.perf_counter() - began})
        in_order = iter(trees)
        return [Translated(each, {direction: next(in_order) for direction in each.directions}) for each in sentences]

    def account(self, translated: list[Translated]) -> Metrics:
        """Says what the round's trees hold, and saves the pairs of a search."""
        number, trees = self.run.round_number, chain.from_iterable(each.trees.values() for each in translated)
        faults = Counter(node["fault"] for tree in trees for node in tree["nodes"])
        nodes, sound = faults.total(), faults.pop(None, 0)
        found = ", ".join(f"{count:,} {fault}" for fault, count in faults.most_common()) or "none faulty"
        metrics: Metrics = {"round": number, "faulty": 1 - sound / nodes}
        if not self.config.selfplay.search:
            (log.info if sound else log.warning)(f"round {number}: {plural(sound, 'sound translation')} ({found})")
            return metrics

        rows = [row for each in translated for way in each.trees for row in self.examples.pair_rows(each, way)]
        if self.run.is_writer:
            with publish(self.run.folder.of_round("pairs", number)) as path:
                path.write_text(as_lines(rows), "utf-8")
        if rows:
            log.info(f"round {number}: {plural(len(rows), 'pair')} from {plural(nodes, 'candidate')} ({found})")
        else:
            log.warning(f"round {number} gave no pairs, from {plural(nodes, 'candidate')} ({found})")
        return metrics | {"pairs": len(rows)}


def _groups(sentences: list[Sentence], size: int) -> list[list[tuple[str, Tree]]]:
    """New trees, each after its origin, in groups of up to `size`. A sentence's trees stay together."""
    groups: list[list[tuple[str, Tree]]] = []
    for sentence in sentences:
        if not groups or len(groups[-1]) + len(sentence.directions) > size:
            groups.append([])
        groups[-1] += [(sentence.origin, Tree(sentence.text, each, sentence.seed)) for each in sentence.directions]
    return groups
