"""Penalties, masks and the draw. Nothing comes to the host, so all of it can be captured.

No kernel here is specialized on a size or an address, so the first step compiles all that later ones need.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels import penalties, sampling
from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.truncation import find_limits
from quantserve_kernels.penalties import PenalizedRows
from quantserve_kernels.sampling import SamplingRows

_TOKENS = tl.constexpr(2048)  # of one program
_INFINITY = tl.constexpr(float("inf"))
_IN_ANSWER = tl.constexpr(penalties.IN_ANSWER)
_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_LEAST_TEMPERATURE = tl.constexpr(sampling.LEAST_TEMPERATURE)
_LOGITS = ["logits", "vocabulary", "stride"]


def penalize(gpu: Gpu, logits: Tensor, counts: Tensor, penalized: PenalizedRows) -> None:
    gpu.launch(
        _penalize, (penalized.rows.shape[0], ceil_div(logits.shape[1], _TOKENS.value)),
        logits, logits.shape[1], logits.stride(0), counts, penalized.rows, penalized.request_indexes,
        penalized.new_tokens, penalized.repetition, penalized.presence, penalized.frequency,
    )  # fmt: skip


def forbid(gpu: Gpu, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    gpu.launch(
        _forbid, (rows.shape[0], ceil_div(logits.shape[1], _TOKENS.value)),
        logits, logits.shape[1], logits.stride(0), rows, allowed, allowed.stride(0),
    )  # fmt: skip


def sample(gpu: Gpu, logits: Tensor, rows: SamplingRows | None) -> Tensor:
    count, vocabulary = logits.shape
    parts = ceil_div(vocabulary, _TOKENS.value)
    temperatures, keys = (None, None) if rows is None else (rows.temperature, rows.keys)
    limits = find_limits(gpu, logits, rows) if rows is not None and rows.truncates else None
    scores, winners = gpu.empty(count, parts, 2, dtype=torch.float32), gpu.empty(count, parts, dtype=torch.int32)
    tokens = gpu.empty(count, dtype=torch.int32)
    gpu.launch(_draw, (count, parts), logits, vocabulary, logits.stride(0), temperatures, keys, limits, scores, winners)
    gpu.launch(_pick, (count,), scores, winners, temperatures, tokens, PARTS=parts, LANES=power_of_two_above(parts))
    return tokens


@triton.jit(do_not_specialize=[*_LOGITS, "rows", "indexes", "new_tokens", "repetitions", "presences", "frequencies"])
def _penalize(
    logits: tl.tensor, vocabulary: tl.tensor, stride: tl.tensor, counts: tl.tensor, rows: tl.tensor, indexes: tl.tensor,
    new_tokens: tl.tensor, repetitions: tl.tensor, presences: tl.tensor, frequencies: tl.tensor,
) -> None:  # fmt: skip
    entry, token = tl.program_id(0), tl.program_id(1) * _TOKENS + tl.arange(0, _TOKENS)
    row = tl.load(rows + entry).to(tl.int64)
    if row < 0:
        return
    counts += tl.load(indexes + entry).to(tl.int64) * vocabulary + token
    is_new = token == tl.load(new_tokens + entry)
    count = tl.load(counts, token < vocabulary, other=0) + tl.where(is_new, _IN_ANSWER, 0)
    tl.store(counts, count, is_new)

    logits += row * stride + token
    values, repetition = tl.load(logits, count > 0, other=0.0), tl.load(repetitions + entry)
    values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    answered = count // _IN_ANSWER
    costs = tl.load(presences + entry) + tl.load(frequencies + entry) * answered
    tl.store(logits, tl.where(answered > 0, values - costs, values), count > 0)


@triton.jit(do_not_specialize=[*_LOGITS, "rows", "allowed", "allowed_stride"])
def _forbid(
    logits: tl.tensor, vocabulary: tl.tensor, stride: tl.tensor, rows: tl.tensor, allowed: tl.tensor,
    allowed_stride: tl.tensor,
) -> None:  # fmt: skip
    entry, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * _TOKENS + tl.arange(0, _TOKENS)
    row = tl.load(rows + entry).to(tl.int64)
    inside = (token < vocabulary) & (row >= 0)
    bits = tl.load(allowed + entry * allowed_stride + token // 8, inside, other=0).to(tl.int32)
    is_forbidden = inside & ((bits >> token % 8) & 1 == 0)
    logits += row * stride + token
    tl.store(logits, tl.load(logits, is_forbidden, other=0.0) - _INFINITY, is_forbidden)


@triton.jit(do_not_specialize=[*_LOGITS, "temperatures", "keys"])
def _draw(
    logits: tl.tensor, vocabulary: tl.tensor, stride: tl.tensor, temperatures: tl.tensor, keys: tl.tensor,
    limits: tl.tensor, scores: tl.tensor, winners: tl.tensor,
) -> None:  # fmt: skip
    """A part of a row leaves its best logit, its winner, and the winner's score measured from that logit."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _TOKENS
    token = first + tl.arange(0, _TOKENS)
    values = tl.load(logits + row * stride + token, token < vocabulary, other=-_INFINITY)
    values = tl.where(values == values, values, _INFINITY)  # a maximum would pass NaN over
    best = tl.max(values)
    score = values - tl.where(tl.abs(best) < _INFINITY, best, 0.0)
    if temperatures is not None:
        temperature = tl.load(temperatures + row)
        if temperature > 0:
            score = score / tl.maximum(temperature, _LEAST_TEMPERATURE) - tl.log(_noise(token, tl.load(keys + row)))
    if limits is not None:
        is_kept = tl.load(limits + 2 * row) - values <= tl.load(limits + 2 * row + 1)
        score = tl.where(is_kept, score, -_INFINITY)
    highest, winner = tl.max(score, 0, return_indices=True)
    part = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + 2 * part, best)
    tl.store(scores + 2 * part + 1, highest)
    tl.store(winners + part, first + winner)


@triton.jit(do_not_specialize=["temperatures"])
def _pick(
    scores: tl.tensor, winners: tl.tensor, temperatures: tl.tensor, tokens: tl.tensor, PARTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    bests = tl.load(scores + 2 * (row * PARTS + lane), lane < PARTS, other=-_INFINITY)
    best, token = tl.max(bests), _NO_TOKEN
    if tl.abs(best) < _INFINITY:
        score = bests - best
        if temperatures is not None:
            score /= tl.maximum(tl.load(temperatures + row), _LEAST_TEMPERATURE)
        score += tl.load(scores + 2 * (row * PARTS + lane) + 1, lane < PARTS, other=0.0)
        token = tl.load(winners + row * PARTS + tl.argmax(score, 0))
    tl.store(tokens + row, token)


@triton.jit
def _noise(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """As `sampling.exponential_noise`."""
    bits = _mix(_mix(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))  # where 1 - uniform would round
    return tl.where(uniform < 0.03, series, -tl.log(1 - uniform))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
