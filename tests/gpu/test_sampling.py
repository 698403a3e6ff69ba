import struct
from dataclasses import replace
from hashlib import blake2b

import pytest
import torch

from quantserve_kernels.cuda.truncation import find_limits
from quantserve_kernels.penalties import PenalizedRows
from quantserve_kernels.sampling import NO_TOKEN, SamplingRows

# Temperature, top-k, top-p and min-p.
SETTINGS = [
    (0.7, 20, 0.95, 0),
    (1, 0, 0.9, 0),
    (1.5, 0, 0.5, 0.05),
    (1, 1, 1, 0),
    (2, 300, 1, 0),
    (1, 10**6, 0.8, 0),
    (1, 0, 1e-9, 0),
    (1, 0, 1, 0.1),
    (1, 0, 1, 1),
    (1, 0, 1, 0),
    (1e-9, 5, 0.9, 0),
]


def sampling_rows(settings, device, truncates=True):
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float32).t().contiguous().to(device)
    keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),), device=device)
    return SamplingRows(temperature, top_k.int(), top_p, min_p, keys, truncates)


def kept_by_definition(logits, temperature, top_k, top_p, min_p):
    """In float64. A token is judged by those that are strictly better, so ties stay together."""
    values, inverse, counts = (-logits.double()).unique(return_inverse=True, return_counts=True)
    weights = ((values[0] - values) / max(temperature, 1e-6)).exp()
    kept = counts.cumsum(0) - counts < (top_k or torch.inf)
    masses = weights * counts * kept
    kept &= (masses.cumsum(0) - masses < top_p * masses.sum()) | (top_p == 1)
    return (kept & (weights >= min_p))[inverse] & logits.isfinite()


@pytest.mark.parametrize("kind", ["peaked", "tied", "masked"])
def test_truncation_keeps_exactly_the_right_tokens(ops, kind):
    logits = 3 * torch.randn(len(SETTINGS), 9001, device=ops.device)[:, 1:]
    if kind == "tied":
        logits.round_()
    if kind == "masked":  # fewer are left than top-k asks for, and one by a huge bias
        logits[:, 7:], logits[:, 0] = -torch.inf, -1e30
    limits = find_limits(ops.gpu, logits, sampling_rows(SETTINGS, ops.device))
    kept = (limits[:, :1] - logits <= limits[:, 1:]) & logits.isfinite()
    for row, settings in enumerate(SETTINGS):
        assert torch.equal(kept[row], kept_by_definition(logits[row], *settings)), settings


@pytest.mark.parametrize("vocabulary", [100, 2100, pytest.param(151936, marks=pytest.mark.gpu)])
def test_the_same_keys_draw_the_same_tokens_as_the_reference(ops, reference, vocabulary):
    settings = [*SETTINGS[:3], (0, 5, 0.5, 0), *SETTINGS[-2:]]
    logits = torch.randn(len(settings), vocabulary, device=ops.device)
    logits[1, :-50] = -torch.inf
    logits[3, [5, 6, -1]] = logits[5, [5, 6, -1]] = 1000.0  # greedy takes the first; a tiny temperature draws
    rows = sampling_rows(settings, ops.device)
    for each in rows, replace(rows, truncates=False), None:
        assert torch.equal(ops.sample(logits, each), reference.sample(logits, each))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
def test_a_row_with_no_finite_maximum_gets_no_token(ops):
    logits = torch.randn(4, 2100, device=ops.device)
    logits[0, 7], logits[1, -1], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    for rows in sampling_rows(SETTINGS[:4], ops.device), None:
        assert ops.sample(logits, rows).tolist() == [NO_TOKEN] * 4


def test_noise_keys_are_hashlibs(ops, reference):
    counters = torch.randint(-(2**31), 2**31, (5, 32), dtype=torch.int32)[1:, :29]
    messages = [struct.pack("<4i", *column) for column in counters.T.tolist()]
    truth = [int.from_bytes(blake2b(each, digest_size=8).digest(), "little", signed=True) for each in messages]
    assert ops.noise_keys(counters.to(ops.device)).tolist() == truth
    assert reference.noise_keys(counters.to(ops.device)).tolist() == truth


def test_penalties(ops, reference):
    logits = torch.randn(4, 2101, device=ops.device)[:, 1:]
    logits[2, 2099] = torch.nan
    counts = torch.randint(6, (5, 2100), dtype=torch.int32, device=ops.device)

    def entries(count):
        indexes = {"rows": [2, 0, -1], "request_indexes": [1, 4, 3], "new_tokens": [2099, NO_TOKEN, 7]}
        costs = {"repetition": [1.3, 1.0, 2.0], "presence": [0.5, -1.0, 1.0], "frequency": [0.0, 0.3, 1.0]}
        tensors = {name: torch.tensor(values[:count], dtype=torch.int32) for name, values in indexes.items()}
        tensors |= {name: torch.tensor(values[:count]) for name, values in costs.items()}
        return PenalizedRows(**{name: tensor.to(ops.device) for name, tensor in tensors.items()})

    expected, expected_counts = logits.clone(), counts.clone()
    reference.penalize(expected, expected_counts, entries(2))
    ops.penalize(logits, counts, entries(3))
    torch.testing.assert_close(logits, expected, equal_nan=True)
    assert torch.equal(counts, expected_counts)


@pytest.mark.parametrize("backend", ["ops", "reference"])
def test_forbidding(request, device, backend):
    logits = torch.randn(3, 2102, device=device)[:, 1:]
    logits[2, 3] = torch.nan
    allowed = torch.zeros(3, 264, dtype=torch.uint8, device=device)
    allowed[0, 1], allowed[0, 262], allowed[2] = 0b101, 0b10000, 255
    expected = logits.clone()
    expected[2, [token for token in range(2101) if token not in (3, 8, 10, 2100)]] = -torch.inf
    request.getfixturevalue(backend).forbid(logits, torch.tensor([2, -1, 0], dtype=torch.int32, device=device), allowed)
    torch.testing.assert_close(logits, expected, equal_nan=True)
