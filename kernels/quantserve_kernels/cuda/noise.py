"""`sampling.draw` in one pass over the logits, where torch takes some thirty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div

_TOKENS = 2048


def draw(gpu: Gpu, scaled: Tensor, keys: Tensor) -> Tensor:
    rows, vocabulary = scaled.shape
    parts = ceil_div(vocabulary, _TOKENS)
    scores, tokens = gpu.empty(rows, parts, dtype=torch.float32), gpu.empty(rows, parts, dtype=torch.int64)
    gpu.launch(_draw, (rows, parts), scaled, keys, scores, tokens, vocabulary, scaled.stride(0), TOKENS=_TOKENS)
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _draw(
    scaled: tl.tensor, keys: tl.tensor, scores: tl.tensor, tokens: tl.tensor, vocabulary: tl.tensor,
    scaled_stride: tl.tensor, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = part * TOKENS + tl.arange(0, TOKENS)
    key = tl.load(keys + row)
    bits = _mix(_mix(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))  # where 1 - uniform would round
    noise = tl.where(uniform < 0.03, series, -tl.log(1 - uniform))
    logits = tl.load(scaled + row * scaled_stride + token, token < vocabulary, other=float("-inf"))
    score, winner = tl.max(logits - tl.log(noise), 0, return_indices=True)
    tl.store(scores + row * tl.num_programs(1) + part, score)
    tl.store(tokens + row * tl.num_programs(1) + part, part * TOKENS + winner)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
