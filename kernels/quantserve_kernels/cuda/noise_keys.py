"""The keys of the sampler's noise: BLAKE2b (RFC 7693) of 16 bytes, which are two of one block's sixteen words."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div

_ROWS = tl.constexpr(32)  # of one program
_PARAMETERS = tl.constexpr(0x01010008)  # no key, and a digest of 8 bytes
_MESSAGE_BYTES = tl.constexpr(16)
# Where each round's permutation puts the message's first word, and its second. A digit is a round, from the right.
_FIRST_PLACES = tl.constexpr(0xA0F69841D3A0)
_SECOND_PLACES = tl.constexpr(0x816C52E93D81)


def noise_keys(gpu: Gpu, counters: Tensor) -> Tensor:
    count = counters.shape[1]
    keys = gpu.empty(count, dtype=torch.int64)
    gpu.launch(_hash, (ceil_div(count, _ROWS.value),), counters, counters.stride(0), count, keys)
    return keys


@triton.jit(do_not_specialize=["counters", "stride", "count"])
def _hash(counters: tl.tensor, stride: tl.tensor, count: tl.tensor, keys: tl.tensor) -> None:
    """The state is a 4 x 4 matrix. `a` to `d` are its rows, and a lane is one of its columns."""
    row, lane = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, 4)[None, :]
    first = _load_word(counters + row, stride, row < count)[:, None]
    second = _load_word(counters + 2 * stride + row, stride, row < count)[:, None]
    lanes = tl.broadcast_to(lane, (_ROWS, 4))
    c = _by_lane(lanes, 0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1)
    b = _by_lane(lanes, 0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179)
    a = c ^ _by_lane(lanes, _PARAMETERS, 0, 0, 0)
    d = b ^ _by_lane(lanes, _MESSAGE_BYTES, 0, 0xFFFFFFFFFFFFFFFF, 0)  # and it is the last block
    start = a

    for half in tl.static_range(24):  # a round mixes the columns, and then the diagonals
        # Of the two words that each lane takes in, the message's are at these.
        first_at = (_FIRST_PLACES >> half // 2 * 4) % 16 - half % 2 * 8 - 2 * lane
        second_at = (_SECOND_PLACES >> half // 2 * 4) % 16 - half % 2 * 8 - 2 * lane
        a += b + first * (first_at == 0) + second * (second_at == 0)
        d = ((d ^ a) >> 32) | ((d ^ a) << 32)
        c += d
        b = ((b ^ c) >> 24) | ((b ^ c) << 40)
        a += b + first * (first_at == 1) + second * (second_at == 1)
        d = ((d ^ a) >> 16) | ((d ^ a) << 48)
        c += d
        b = ((b ^ c) >> 63) | ((b ^ c) << 1)
        b = tl.gather(b, (lanes + 1 + half % 2 * 2) % 4, 1)
        c = tl.gather(c, (lanes + 2) % 4, 1)
        d = tl.gather(d, (lanes + 3 - half % 2 * 2) % 4, 1)
    digest = (start ^ a ^ c).to(tl.int64, bitcast=True)
    tl.store(keys + row[:, None] + lane, digest, (row[:, None] < count) & (lane == 0))


@triton.jit
def _load_word(low: tl.tensor, stride: tl.tensor, inside: tl.tensor) -> tl.tensor:
    halves = tl.load(low, inside, other=0), tl.load(low + stride, inside, other=0)
    return halves[0].to(tl.uint32).to(tl.uint64) | (halves[1].to(tl.uint32).to(tl.uint64) << 32)


@triton.jit
def _by_lane(lanes: tl.tensor, W0: tl.constexpr, W1: tl.constexpr, W2: tl.constexpr, W3: tl.constexpr) -> tl.tensor:
    low = tl.where(lanes == 0, tl.full((1, 1), W0, tl.uint64), tl.full((1, 1), W1, tl.uint64))
    high = tl.where(lanes == 2, tl.full((1, 1), W2, tl.uint64), tl.full((1, 1), W3, tl.uint64))
    return tl.where(lanes < 2, low, high)
