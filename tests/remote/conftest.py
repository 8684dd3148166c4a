from tests.data.corpus.test_samples import base, megatron  # noqa: F401 - fixtures
from tests.support.stores import memory, short_pauses, web  # noqa: F401
