"""The gated delta rule: S <- aS + k b(v - aS'k)', and the output S'q, for a decay a and a writing strength b.

Queries and keys are scaled to unit length first, and the queries also by the root of their width.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drivetrain.data.packing import to_device
from drivetrain.kernels.dispatch import enabled

CHUNK = 64  # tokens


class Chunks:
    """Sequences that lie end to end, the longest first, cut into chunks.

    All first chunks come first, then all second ones, and so on. So each round advances the first few sequences.
    """

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device, self.size = np.array(lengths), device, min(CHUNK, lengths[0])
        self.rounds = [int((self.lengths > start).sum()) for start in range(0, lengths[0], self.size)]

    @cached_property
    def bounds(self) -> Tensor:
        return to_device(np.concatenate([[0], self.lengths.cumsum()]), self.device)

    @cached_property
    def places(self) -> Tensor:
        """Each token's place among the chunks' tokens."""
        sequence = np.arange(len(self.lengths)).repeat(self.lengths)
        position = np.arange(len(sequence)) - (self.lengths.cumsum() - self.lengths)[sequence]
        chunk = np.concatenate([[0], np.cumsum(self.rounds)])[position // self.size] + sequence
        return to_device(chunk * self.size + position % self.size, self.device)

    def spread(self, x: Tensor) -> Tensor:
        """[chunks, heads, size, ...] in fp32. The zeros that fill a chunk leave the state as it is."""
        padded = x.new_zeros(sum(self.rounds) * self.size, *x.shape[1:]).index_copy(0, self.places, x)
        return padded.unflatten(0, (-1, self.size)).transpose(1, 2).float().contiguous()


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, start: Tensor | None, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """The outputs, and each sequence's last state.

    q, k and v are [tokens, heads, width], `log_decay` and `beta` are [tokens, heads], and the states are
    [sequences, heads, key width, value width] in fp32. Without `start` they begin at zero.
    """
    if not enabled("fla"):
        inputs = q, k, v, log_decay, beta, start, chunks
        if torch.is_grad_enabled():  # its steps would keep several times as much as all the rest of a layer
            return checkpoint(_chunked, *inputs, use_reentrant=False, preserve_rng_state=False)
        return _chunked(*inputs)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, state = chunk_gated_delta_rule(
        q=q[None],
        k=k[None],
        v=v[None],
        g=log_decay[None],
        beta=beta[None],
        initial_state=start,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=chunks.bounds,
    )
    return out[0], state


def delta_step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """The output for one more token of each sequence. The states are updated in place."""
    q, k = _unit(q.float()).unsqueeze(2) * q.shape[2] ** -0.5, _unit(k.float()).unsqueeze(2)
    states.mul_(log_decay.exp()[..., None, None])
    states.addcmul_(k.mT, (v.unsqueeze(2) - k @ states) * beta[..., None, None])
    return (q @ states).squeeze(2).to(v.dtype)


def _chunked(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, start: Tensor | None, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """The chunkwise form of Yang et al. (2024). Only the states pass from chunk to chunk; all else is batched."""
    dtype, widths = v.dtype, [k.shape[2], v.shape[2]]
    q, k, v, log_decay, beta = map(chunks.spread, (q, k, v, log_decay.unsqueeze(2), beta.unsqueeze(2)))
    q, k = _unit(q) * widths[0] ** -0.5, _unit(k)
    causal = torch.ones(chunks.size, chunks.size, dtype=torch.bool, device=q.device).tril()
    # The decay between two tokens is summed over just those, as a difference of two long sums would lose digits.
    between = log_decay.expand(-1, -1, -1, chunks.size).tril(-1).cumsum(2).exp() * causal
    from_start, to_end = log_decay.cumsum(2).exp(), between[:, :, -1:].mT
    # What each token writes is `written - read @ state`, for the state at the start of its chunk.
    system, sides = (k @ k.mT) * between * beta, torch.cat([k * from_start, v], 3) * beta
    read, written = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True).split(widths, 3)

    state = v.new_zeros(chunks.rounds[0], v.shape[1], *widths) if start is None else start
    parts = (read, written, q * from_start, (q @ k.mT) * between, k * to_end, from_start[:, :, -1:])
    outs, finished = [], []
    for reads, writes, queries, scores, keys, decay in zip(*(x.split(chunks.rounds) for x in parts), strict=True):
        if len(reads) < len(state):
            state, done = state.split([len(reads), len(state) - len(reads)])
            finished.append(done)
        values = writes - reads @ state
        outs.append(queries @ state + scores @ values)
        state = decay * state + keys.mT @ values
    out = torch.cat(outs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return out.to(dtype), torch.cat([state, *reversed(finished)])


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
