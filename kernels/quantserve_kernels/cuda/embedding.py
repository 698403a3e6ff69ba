"""Look up rows of a packed weight, so that a quantized embedding stays packed and a tied head can share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.decode import STEP, weight_tile
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.matmul import weight_arguments
from quantserve_kernels.cuda.numerics import store, widen
from quantserve_kernels.cuda.packing import PackedWeight

_TOKENS = 16  # of one program


def embed_packed(gpu: Gpu, ids: Tensor, weight: PackedWeight, first_id: int, out: Tensor) -> None:
    tokens = ids.shape[0]
    gpu.launch(
        _embed_packed, (ceil_div(tokens, _TOKENS), weight.words.shape[0]),
        ids, weight.source, out, tokens, first_id, weight.shape[0], weight.columns, out.stride(0),
        *weight_arguments(gpu, weight), TOKENS=_TOKENS, IS_BFLOAT16=weight.dtype == torch.bfloat16,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "first_id", "vocabulary", "group_shift"])
def _embed_packed(
    ids: tl.tensor, source: tl.tensor, out: tl.tensor, tokens: tl.tensor, first_id: tl.tensor, vocabulary: tl.tensor,
    columns: tl.tensor, out_stride: tl.tensor, words: tl.tensor, scales: tl.tensor, row_scale: tl.tensor,
    padded_rows: tl.tensor, step_stride: tl.tensor, row_stride: tl.tensor, group_shift: tl.tensor,
    KIND: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, ADJACENT: tl.constexpr, TABLE: tl.constexpr,
    TOKENS: tl.constexpr, IS_BFLOAT16: tl.constexpr,
) -> None:  # fmt: skip
    token, step = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    n = tl.load(ids + token, token < tokens, other=0).to(tl.int64) - first_id
    is_held = (n >= 0) & (n < vocabulary)
    n = tl.where(is_held, n, 0)
    weights = weight_tile(
        words, scales, step, n, padded_rows, step_stride, row_stride, group_shift,
        KIND, BITS, SPAN, ADJACENT, TABLE, tl.bfloat16 if IS_BFLOAT16 else tl.float16,
    )  # fmt: skip
    values = tl.where(is_held[:, None], widen(weights) * tl.load(row_scale + n)[:, None], 0.0)
    k = step * STEP + tl.arange(0, STEP)
    wanted = k < columns
    if source is not None:  # each column goes back where it came from, and padding nowhere
        k = tl.load(source + k, wanted, other=-1)
        wanted = k >= 0
    store(out + token[:, None] * out_stride + k[None, :], values, (token < tokens)[:, None] & wanted[None, :])
