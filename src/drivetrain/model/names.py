"""The canonical names that mean the same in every model."""

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE = "score.weight"
MTP_PREFIX = "model.ahead."
VISION = "vision."
"""The prefix of all that is not the language model's. The rest of such a name is transformers' own."""
