"""Cases that run only with `--slow`."""

import pytest


def slow(*values, id=None):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)
