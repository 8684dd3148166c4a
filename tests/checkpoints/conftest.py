"""The checkpoints that real Megatron has written."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def real():
    if not (root := os.environ.get("DRIVETRAIN_TEST_DATA")):
        pytest.skip("DRIVETRAIN_TEST_DATA does not name a folder with data/megatron")
    return Path(root, "data", "megatron", "checkpoints")
