"""The searches of self-play's rounds, and its evaluation."""

import hashlib
import time
from collections import Counter
from typing import cast

from drivetrain.console import log, plural
from drivetrain.engine.step_result import Metrics
from drivetrain.errors import SaveAndAbort
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset, Sentence
from drivetrain.recipes.selfplay.examples import ExampleBuilder
from drivetrain.recipes.selfplay.scorers.scorer import Scorer
from drivetrain.recipes.selfplay.translation.evaluation import GROUPS, Scores
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord
from drivetrain.recipes.selfplay.translation.prompts import one_line
from drivetrain.recipes.selfplay.translation.translator import Translator, TreeSearch
from drivetrain.recipes.selfplay.translation.tree import Tree
from drivetrain.recipes.selfplay.tree_file import TreeFile, as_lines
from drivetrain.seeds import derive_seed
from drivetrain.storage import publish
from drivetrain.training.monitoring.progress import display
from drivetrain.training.run import Run

_USUALLY_CUT = 0.02  # greedy decoding repeats itself now and then, whatever the limit


class SelfplayRounds:
    """Searches each round's trees, saves them, and keeps an account of what they gave."""

    def __init__(self, config: SelfplayConfig, run: Run) -> None:
        self.config, self.run, self.data = config, run, cast(SelfplayDataset, run.data)
        scorer = Scorer(config.search.scorer, run.mesh, run.compute.dtype)
        self.search = TreeSearch(config.search, config.sampling, self.data.wording, self.data.languages, scorer)
        self.examples = ExampleBuilder(config, self.data)

    def check_progress(self) -> None:
        """Ends a run whose last step has come without any update."""
        run = self.run
        if run.step == run.total_steps and not run.policy().updates and not self.config.cold.trains:
            raise SaveAndAbort(
                f"nothing was learned: in {plural(run.round_number, 'round')}, no tree gave an example. `drivetrain "
                f"trees {run.folder.path}` shows them. If all candidates are faulty, the model needs a cold start "
                "or more sampling.max_new_tokens, in a new run.dir"
            )

    def search_trees(self, sentences: list[Sentence]) -> list[TreeRecord]:
        """A tree for each sentence. Those that an earlier attempt has saved are not searched again."""
        policy, number, began = self.run.policy(), self.run.round_number, time.perf_counter()
        run, size, weights = self.run, self.config.search.trees, policy.digest()
        file = TreeFile(run.folder.of_round("trees", number) if run.is_writer else None)
        trees = run.mesh.world.broadcast_object(file.resume(weights, len(sentences), size))
        resumed = f", of which {len(trees):,} were saved" * bool(trees)
        log.info(f"round {number}: searching {plural(len(sentences), 'tree')} with the weights {weights}{resumed}")
        if long := [each for each in sentences if len(each.sequences[0].tokens) >= run.source.spec.context_length]:
            log.warning(f"{plural(len(long), 'sentence')} beyond the model's context, first at {long[0].origin}")
        with display.get()("tree", len(trees), len(sentences), True) as progress:
            while group := sentences[len(trees) :][:size]:
                run.check_for_stop()
                roots = [Tree(sentence.text, sentence.direction, sentence.seed) for sentence in group]
                grown, tokens = self.search(policy, roots, derive_seed(self.config.train.seed, "plain", number))
                grown = [{"weights": weights, "origin": s.origin} | tree for s, tree in zip(group, grown, strict=True)]
                file.extend(grown)
                trees += grown
                progress.update(len(trees), tokens)
        run.log({"search_seconds": time.perf_counter() - began})
        return trees

    def account(self, sentences: list[Sentence], trees: list[TreeRecord]) -> Metrics:
        """Saves the round's pairs, and says what the search found."""
        number = self.run.round_number
        rows = [row for each in zip(sentences, trees, strict=True) for row in self.examples.pair_rows(*each)]
        if self.run.is_writer:
            with publish(self.run.folder.of_round("pairs", number)) as path:
                path.write_text(as_lines(rows), "utf-8")
        faults = Counter(node["fault"] for tree in trees for node in tree["nodes"])
        nodes, sound = faults.total(), faults.pop(None, 0)
        found = ", ".join(f"{count:,} {fault}" for fault, count in faults.most_common()) or "none faulty"
        if rows:
            log.info(f"round {number}: {plural(len(rows), 'pair')} from {plural(nodes, 'candidate')} ({found})")
        else:
            log.warning(f"round {number} gave no pairs, from {plural(nodes, 'candidate')} ({found})")
        return {"round": number, "pairs": len(rows), "faulty": 1 - sound / nodes}

    def evaluate(self, _: object) -> Metrics:
        """Scores greedy translations of the held-out lines, and warns of a round that has changed nothing."""
        policy, number, held = self.run.policy(), self.run.round_number, self.data.cases
        asks = [case.request for case in held]
        drafts = Translator(policy, self.data.wording, self.config.sampling)(asks)
        texts = [one_line(drafts[ask].text) for ask in asks]
        table = Scores(held, texts, self.search.detect, {}).table()
        for at in (at for at, case in enumerate(held) if not at or case.direction != held[at - 1].direction):
            shown = {"direction": str(held[at].direction), "text": held[at].source, "translation": texts[at]}
            self.run.samples.append({"step": self.run.step, "evaluation": True, **shown})

        names = {"weights": policy.digest(), "translations": hashlib.sha256(ascii(texts).encode()).hexdigest()[:12]}
        if (cut := sum(not drafts[ask].stopped for ask in asks)) > _USUALLY_CUT * len(asks):
            advice = "sampling.max_new_tokens may be too low"
            log.warning(f"{cut:,} of the {len(asks):,} translations were cut off; {advice}")
        period = self.config.steps_per_round
        earlier = [line for line in self.run.metrics.lines if "eval" in line and not line["step"] % period]
        for line in earlier[-1:] if self.run.step == self.run.total_steps or not self.run.step % period else ():
            if line["eval"]["weights"] == names["weights"]:
                log.warning(f"round {number} changed nothing: the weights are those of step {line['step']}")
            elif line["eval"]["translations"] == names["translations"]:
                what = f"round {number} changed the weights, but not one translation since step {line['step']}"
                log.warning(f"{what}; optim.lr may be too low")
        groups = {name: table.pop(name) for name in GROUPS if name in table}
        return {"round": number, **names, **groups.pop("all"), "groups": groups, "directions": table}
