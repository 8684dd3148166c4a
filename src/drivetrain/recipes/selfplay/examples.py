"""The examples that a round's trees give, and those that each of its steps trains on."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from drivetrain.console import log, plural
from drivetrain.data.example import Example
from drivetrain.data.readers.files import FileRow, Row
from drivetrain.data.readers.row_formats import Dropped
from drivetrain.data.sampler import BatchSampler, permutation
from drivetrain.errors import RetryableError
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset, Sentence
from drivetrain.recipes.selfplay.loss import ReplyKind
from drivetrain.recipes.selfplay.translation.languages import Direction
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord
from drivetrain.seeds import derive_seed

Logprobs = Callable[[list[Example]], list[Tensor]]


class Translated(NamedTuple):
    """A sentence with its grown trees."""

    sentence: Sentence
    trees: dict[Direction, TreeRecord]


class ExampleBuilder:
    """Turns trees into training examples: translations, pairs, back-translations and replay of the cold start."""

    def __init__(self, config: SelfplayConfig, data: SelfplayDataset) -> None:
        self.config, self.data, self.replay = config, data, None
        if data.cold and config.selfplay.replay:
            size = math.ceil(config.selfplay.replay * config.train.batch_size * data.trees_per_sentence)
            self.replay = BatchSampler(data.cold.data.train, None, size, derive_seed(config.train.seed, "replay"))

    def pair_rows(self, translated: Translated, direction: Direction) -> Iterator[Row]:
        """A tree's pairs, as rows that `dpo` reads."""
        sentence = translated.sentence
        for number, pair in enumerate(translated.trees[direction]["pairs"]):
            seed, replies = derive_seed(sentence.seed, number), {side: pair[side] for side in ("chosen", "rejected")}
            row = self.data.wording.row(sentence.text, direction, seed, **replies)
            yield row | {"win_rate": pair["win_rate"], "direction": str(direction)}

    def of_round(self, translated: list[Translated], reference: Logprobs) -> list[Example]:
        """All examples of a round. The reference scores the pairs before any update, so it may be the policy."""
        examples, dropped = [], Counter[str]()
        for number, each in enumerate(translated):
            for row, roles in self._rows(each):
                convert = self.data.reader.pair if len(roles) == 2 else self.data.reader.supervised
                try:
                    example = replace(convert(FileRow(row, {}), set()), origin=each.sentence.origin)
                    examples.append(_labelled(example, roles, number, row.get("win_rate", 1.0)))
                except Dropped as reason:
                    dropped[str(reason)] += 1
        for why, count in dropped.items():
            log.warning(f"{plural(count, 'example')} of this round dropped: {why}")
        pairs = [example for example in examples if len(example.reply_sizes) == 2]
        for pair, values in zip(pairs, reference(pairs), strict=True):
            pair.columns["reference"] = values.cpu()
            if not pair.columns["reference"].isfinite().all():  # a replay of a later step would not compute it again
                raise RetryableError(f"the reference's scores are not finite, for a pair from {pair.origin}")
        return examples

    def of_step(self, examples: list[Example], step: int) -> list[Example]:
        """A step's examples: those of a batch of the round's sentences. Replay comes with them, and never alone."""
        settings, size = self.config.selfplay, self.config.train.batch_size
        number, place = divmod(step - 1, math.ceil(settings.sentences / size))
        order = permutation(settings.sentences, self.config.train.seed, "trees", number).tolist()
        chosen = set(order[place * size :][:size])
        own = [example for example in examples if example.columns["tree"].item() in chosen]
        replayed = self.replay.batch(step) if self.replay and own else []
        return own + [_labelled(example, [ReplyKind.REPLAY], -1) for example in replayed]

    def _rows(self, translated: Translated) -> Iterator[tuple[Row, list[ReplyKind]]]:
        """The rows that a sentence gives, each with the role of each of its replies."""
        preference, sentence = self.config.preference, translated.sentence
        bridged = () if self.config.selfplay.search else self.data.bridges

        def plain(text: str, direction: Direction, reply: str) -> Row:
            return self.data.wording.row(text, direction, sentence.seed, completion=reply)

        for direction, tree in translated.trees.items():
            for row in self.pair_rows(translated, direction):
                if preference.weight:
                    yield row, [ReplyKind.CHOSEN, ReplyKind.REJECTED]
                elif preference.nll_weight:
                    yield {"prompt": row["prompt"], "completion": row["chosen"]}, [ReplyKind.CHOSEN]
            # A direct translation is what the policy says already. That of a search is in the pairs.
            if tree["best"] and preference.nll_weight and direction in bridged:
                yield plain(sentence.text, direction, tree["best"]), [ReplyKind.CHOSEN]
            if tree["best"] and self.config.selfplay.back_translation:
                yield plain(tree["best"], direction.back, sentence.text), [ReplyKind.BACK]
        for text, direction, reply in self._among_translations(translated) if preference.nll_weight else ():
            yield plain(text, direction, reply), [ReplyKind.CHOSEN]

    def _among_translations(self, translated: Translated) -> Iterator[tuple[str, Direction, str]]:
        """Examples from one of a sentence's translations to another, each as a text, a direction and a reply.

        The translations stand in a seeded ring, so their examples grow with the languages, and not with their pairs.
        The pivot's is left out: the cold start's examples teach its directions better.
        """
        best = {direction.target: tree["best"] for direction, tree in translated.trees.items()}
        ring = [each for each, text in best.items() if text and each != self.data.pivot]
        ring.sort(key=lambda each: derive_seed(translated.sentence.seed, "ring", each.code))
        for source, target in zip(ring, ring[1:] + ring[:1], strict=True):
            if (direction := Direction(source, target)) in self.data.directions:
                yield best[source], direction, best[target]


def _labelled(example: Example, roles: list[ReplyKind], tree: int, win_rate: float = 1.0) -> Example:
    """The example with the columns that self-play's loss reads, and under `tree` the number of its sentence."""
    by_reply = {"role": torch.tensor(roles), "win_rate": torch.full([len(roles)], win_rate)}
    others = {"tree": torch.tensor([tree]), "reference": torch.zeros(example.target_count)}
    return replace(example, columns=by_reply | others)
