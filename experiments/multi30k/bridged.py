"""Plain bridged training, the baseline: the control's epoch, with translations through English for the true ones."""

import argparse
from itertools import permutations
from pathlib import Path

import drivetrain

NAMES = {"deu_Latn": "German", "fra_Latn": "French", "ces_Latn": "Czech"}
ENGLISH = "eng_Latn"


def translate(model: Path, texts: list[str], source: str, target: str) -> list[str]:
    settings = {"sampling": {"max_new_tokens": 64, "batch_size": 256}}
    return drivetrain.translate(model, texts, source=source, target=target, settings=settings)


def made_up_rows(model: Path, monolingual: Path) -> list[dict[str, str]]:
    """Each sentence gets its other languages through English. Its sides other than English teach each other."""
    texts = {path.stem: path.read_text("utf-8").splitlines() for path in sorted(monolingual.glob("*.txt"))}
    others, rows = [code for code in texts if code != ENGLISH], []
    for source, sentences in texts.items():
        english = sentences if source == ENGLISH else translate(model, sentences, source, ENGLISH)
        sides = {code: sentences if code == source else translate(model, english, ENGLISH, code) for code in others}
        for one, other in permutations(others, 2):
            pairs = zip(sides[one], sides[other], strict=True)
            rows += [{"prompt": f"{NAMES[one]}: {a}\n{NAMES[other]}:", "completion": f" {b}"} for a, b in pairs]
    return rows


def train(runs: Path, folder: Path, rounds: int, seed: int) -> None:
    """Each round starts from the last one's model. A round that has finished is not taken again."""
    model = runs / "selfplay" / "cold"
    for number in range(1, rounds + 1):
        if not (result := folder / f"round-{number}" / "model").exists():
            rows = made_up_rows(model, runs / "data" / "monolingual")
            own = {"model.source": model, "data.train": [runs / "data" / "parallel.jsonl", rows]}
            own |= {"train.seed": 100 * seed + number, "run.dir": result.parent}
            drivetrain.sft(Path(__file__).with_name("control.toml"), own)
        model = result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="has data/, and the cold start in selfplay/cold/")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
