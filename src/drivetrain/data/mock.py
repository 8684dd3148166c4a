"""Made-up data, for timing a recipe before there is any."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from drivetrain.data.readers.files import FileRow
from drivetrain.seeds import derive_seed, random_bits

MOCK_ROWS = 1024
_WORDS = ("the", "a", "is", "of", "and", "to", "in", "it", "no", "yes", "red", "dog", "cat", "over", "what", "why")


def is_mock(name: str) -> bool:
    return name == "mock" and not Path(name).exists()


def mock_ids(count: int, below: int, *keys: int | str) -> np.ndarray:
    return (random_bits(derive_seed("mock", *keys), np.arange(count)) % np.uint64(below)).astype(np.int32)


def mock_text(words: int, *keys: int | str) -> str:
    """Made-up text of that many words. Most tokenizers have a token for each of these words."""
    return " ".join(_WORDS[index] for index in mock_ids(words, len(_WORDS), *keys))


def mock_rows(length: int) -> Iterator[tuple[str, FileRow]]:
    """Made-up rows. Each suits every recipe, and fills the length, an eighth of it with the prompt."""
    for number in range(1, MOCK_ROWS + 1):
        prompt, chosen, rejected = (mock_text(n, number, i) for i, n in enumerate((length // 8 + 1, length, length)))
        row = {"prompt": prompt, "completion": chosen, "chosen": chosen, "rejected": rejected}
        yield f"mock:{number}", FileRow(row, row)
