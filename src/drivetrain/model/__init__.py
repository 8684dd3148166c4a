"""One decoder, dense or MoE, for every family. It knows nothing of ranks.

Activations are flat, `[tokens, ...]`: a batch is its segments end to end, with no padding.
"""
