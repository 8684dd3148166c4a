"""Where the tests find the repository's files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "saved"
SCORERS = Path(__file__).with_name("scorers.py")


PHRASES = ROOT / "examples" / "phrases"
FOLDERS = {"data.train": PHRASES / "monolingual", "data.valid": PHRASES / "valid", "cold.data": PHRASES / "parallel"}
EXAMPLE = PHRASES / "selfplay.toml", FOLDERS | {"model.source": PHRASES / "shape", "train.precision": "fp32"}
