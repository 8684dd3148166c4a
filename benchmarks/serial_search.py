"""Trans-Zero's calls to `generate` and to its scorer: one tree at a time, with the outputs that it discards."""

import random
from statistics import fmean

import torch

from drivetrain.commands.config import TranslateConfig
from drivetrain.recipes.selfplay.scorers.embedding import EmbeddingMetric
from drivetrain.recipes.selfplay.scorers.metric import Triple
from drivetrain.recipes.selfplay.translation.languages import Direction, languages
from drivetrain.recipes.selfplay.translation.prompts import PromptFormat, TranslationRequest
from drivetrain.recipes.selfplay.translation.tree import Node, Tree


class SerialSearch:
    def __init__(
        self, model, tokenizer, scorer: EmbeddingMetric, wording: PromptFormat, config: TranslateConfig
    ) -> None:
        self.model, self.tokenizer, self.scorer, self.wording = model, tokenizer, scorer, wording
        self.settings, self.sampling = config.search, config.sampling
        self.languages, self.rng = languages(config.translation.languages), random.Random(0)
        self.calls = 0

    def generate(self, asks: list[TranslationRequest], samples: int = 0) -> list[str]:
        chats = [self.wording.start(ask).messages for ask in asks]
        inputs = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = self.model.generate(
            **inputs.to(self.model.device),
            do_sample=True,
            temperature=self.sampling.temperature if samples else self.settings.plain_temperature,
            top_k=0,
            top_p=1.0,
            max_new_tokens=self.sampling.max_new_tokens,
            num_return_sequences=samples or 1,
            pad_token_id=self.tokenizer.eos_token_id,
        )
        self.calls += 1
        texts = self.tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    def score(self, anchor: str, texts: list[str]) -> list[float]:
        """An embedding's score is the same both ways, so the peer is spared the second pass."""
        self.scorer.forget()
        return self.scorer([Triple(anchor, text, anchor) for text in texts])

    @torch.no_grad()
    def grow(self, tree: Tree) -> None:
        way, width = tree.direction, self.sampling.samples
        for text in self.generate([TranslationRequest(tree.text, way, self.rng.randrange(99))], width):
            (recon,) = self.generate([TranslationRequest(text, way.back)])
            tree.add(Node(text, recon=recon)).back_propagate(self.score(tree.text, [recon])[0])
        for expansion in range(self.settings.expansions):
            leaf, best = tree.select("leaf"), tree.best(tree.nodes)
            if leaf is best or not expansion:
                text = self.generate([TranslationRequest(leaf.recon, way, self.rng.randrange(99))], width)[0]
            else:  # which of the two is kept does not change the cost
                examples = (leaf.recon, leaf.text), (best.recon, best.text)
                text = self.generate(
                    [TranslationRequest(tree.text, way, None, examples), TranslationRequest(tree.text, way)]
                )[0]
            self.generate([TranslationRequest(text, way.back)])
            reward, recon = self.simulate(tree, text)
            tree.add(Node(text, parent=leaf, recon=recon)).back_propagate(reward)

    def simulate(self, tree: Tree, text: str) -> tuple[float, str]:
        (source, start), texts = tree.direction, [text]
        (direct,) = self.generate([TranslationRequest(text, tree.direction.back)])
        for _ in range(self.settings.depth):
            drawn = self.rng.choices(
                [each for each in self.languages if each not in tree.direction], k=self.settings.width
            )
            out = [TranslationRequest(each, Direction(start, bridge)) for each in texts for bridge in drawn]
            halfway = zip(self.generate(out), out, strict=True)
            texts, start = (
                self.generate([TranslationRequest(t, Direction(a.direction.target, source)) for t, a in halfway]),
                source,
            )
        literal, free = ([s * (s >= self.settings.floor) for s in self.score(a, texts)] for a in (tree.text, direct))
        return max(fmean(literal), fmean(free)), texts[max(range(len(texts)), key=lambda at: literal[at] + free[at])]
