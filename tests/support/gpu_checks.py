"""Comparisons that the Triton kernels' tests share."""

import torch

# Of the largest expected value: a few roundings to the type.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-2}


def assert_near(found, expected, tolerance=None):
    assert found.shape == expected.shape
    error = (found.float() - expected.float()).abs().max() / expected.float().abs().max()
    assert error <= (tolerance or _TOLERANCE[found.dtype])  # NaN fails too


def strided(ops, rows, *shape):
    """Random activations, as a view amid NaN."""
    width = torch.Size(shape).numel()
    whole = torch.full((rows, width + 32), torch.nan, dtype=ops.dtype, device=ops.device)
    return whole[:, 16:-16].normal_().unflatten(1, shape)
