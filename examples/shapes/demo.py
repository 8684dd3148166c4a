"""Teaches SmolVLM to find a circle among other shapes, and scores it on unseen pictures.

Another vision-language model may be given as its argument.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import drivetrain

BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
QUESTION = "Where is the circle: top left, top right, bottom left or bottom right?"


def picture(corner: str, rng: random.Random) -> Image.Image:
    """A circle in that corner, and a square or a triangle in each of the others."""
    image = Image.new("RGB", (256, 256), "white")
    pen = ImageDraw.Draw(image)
    for name, (column, row) in CORNERS.items():
        place = 64 + 128 * column + rng.randint(-12, 12), 64 + 128 * row + rng.randint(-12, 12), rng.randint(30, 48)
        pen.regular_polygon(place, 60 if name == corner else rng.choice([3, 4]), fill=rng.choice(COLOURS))
    return image


def write_rows(path: Path, count: int) -> list[dict]:
    """Rows with equally many of each answer. An image's path counts from the folder of its file."""
    rng, rows = random.Random(path.stem), []
    path.parent.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        corner, name = list(CORNERS)[index % 4], f"{path.stem}-{index}.png"
        picture(corner, rng).save(path.with_name(name))
        rows.append({"image": name, "prompt": QUESTION, "completion": f"{corner.capitalize()}."})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [row | {"image": path.with_name(row["image"])} for row in rows]


def accuracy(model: Path | str, rows: list[dict]) -> float:
    """The share of replies that name the right corner and no other, in whatever words around it."""
    groups = drivetrain.generate(model, rows, temperature=0, max_new_tokens=12, settings={"vision.max_pixels": 512**2})
    named = [[corner for corner in CORNERS if corner in group[0].text.lower().replace("-", " ")] for group in groups]
    return sum(found == [row["completion"].lower().rstrip(".")] for found, row in zip(named, rows, strict=True)) / len(
        rows
    )


if __name__ == "__main__":
    write_rows(Path("runs/shapes/data/train.jsonl"), 48)
    unseen = write_rows(Path("runs/shapes/data/unseen.jsonl"), 32)
    base = sys.argv[1] if len(sys.argv) > 1 else BASE
    before = accuracy(base, unseen)
    after = accuracy(drivetrain.sft(Path(__file__).with_name("sft.toml"), {"model.source": base}).model, unseen)
    print(f"Right on {len(unseen)} unseen pictures: {before:.0%} before, and {after:.0%} after. Guessing gets 25%.")
