"""The experts' grouped matmul, against one matmul for each expert."""

import torch

from drivetrain.model.moe import _grouped_matmul


def test_an_expert_without_tokens_gets_a_gradient_of_zeros(device):
    """Some builds of CUTLASS leave an empty group's result unwritten."""
    torch.manual_seed(0)
    counts = [0, 5, 0, 131, 1, 0]
    x, weights, grad = (torch.randn(size).to(device, torch.bfloat16) for size in ((137, 64), (6, 32, 64), (137, 32)))
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    out = _grouped_matmul(x, weights.requires_grad_(), ends)
    torch.full_like(weights, torch.nan)  # the gradient is likely to get this memory
    (found,) = torch.autograd.grad(out, weights, grad)
    expected = [
        upstream.T @ own for upstream, own in zip(grad.float().split(counts), x.float().split(counts), strict=True)
    ]
    torch.testing.assert_close(found.float(), torch.stack(expected), rtol=2**-7, atol=1e-3)
