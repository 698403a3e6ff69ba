"""Choosing experts, sorting the choices and adding up the results, against the reference."""

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.grouped import Choices
from quantserve_kernels.routing import Routing, Scoring
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import ROUTERS, random_choices

ODD_ROUTERS = {
    "unnormalized": (5, Routing(scoring=Scoring.SOFTMAX, top_k=3, normalize=False)),
    "every expert": (3, Routing(scoring=Scoring.SIGMOID, top_k=3, normalize=False, scale=2)),
    "one expert": (1, Routing(scoring=Scoring.SOFTMAX, top_k=1, normalize=True)),
    "ragged groups": (15, Routing(scoring=Scoring.SIGMOID, top_k=4, normalize=True, groups=3, top_groups=2)),
    "all groups": (12, Routing(scoring=Scoring.SIGMOID, top_k=4, normalize=True, groups=3, top_groups=3)),
}


@pytest.mark.parametrize("name", ROUTERS | ODD_ROUTERS)
def test_routing(ops, reference, name):
    experts, routing = (ROUTERS | ODD_ROUTERS)[name]
    logits = torch.randn(4, experts + 1, device=ops.device)[:, :experts]
    # Below zero, where a masked expert must still lose; and so large that 16 bits would blur the ranking.
    bias = torch.randn(experts, device=ops.device) / 4 - 7 if routing.scoring is Scoring.SIGMOID else None
    live = torch.tensor([3, 1, 0, 900], dtype=torch.int32, device=ops.device)
    found, expected = ops.route(logits, routing, bias, live), reference.route(logits, routing, bias, live)
    assert torch.equal(found.experts, expected.experts)
    assert_near(found.weights, expected.weights, 1e-5)


def test_each_expert_scales_its_weight(ops, reference):
    experts, routing = ODD_ROUTERS["ragged groups"]
    operands = torch.randn(3, experts, device=ops.device), routing, None, None, torch.randn(experts, device=ops.device)
    found, expected = ops.route(*operands), reference.route(*operands)
    assert torch.equal(found.experts, expected.experts)
    assert_near(found.weights, expected.weights, 1e-5)


@pytest.mark.parametrize("name", ["unnormalized", "ragged groups"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy warns of NaN
def test_ties_and_logits_that_are_not_finite(ops, reference, name):
    experts, routing = ODD_ROUTERS[name]
    logits = torch.zeros(6, experts, device=ops.device)
    logits[1, 2:] = 1
    logits[2] = torch.nan
    logits[3, -1] = torch.nan
    logits[4, :-1] = -torch.inf
    logits[5, -1] = 1e4
    found, expected = ops.route(logits, routing, None, None), reference.route(logits, routing, None, None)
    assert torch.equal(found.experts, expected.experts)
    torch.testing.assert_close(found.weights, expected.weights, equal_nan=True)


@pytest.mark.parametrize(("tokens", "matrices", "top_k"), [(1, 19, 3), (300, 4, 2), (1500, 5, 3), (2, 1, 1)])
def test_sorting_is_stable_and_counts(ops, reference, tokens, matrices, top_k):
    chosen = random_choices(tokens, matrices, top_k, ops.device)
    chosen[1::7] = -1
    totals, expected_totals = torch.full((2, matrices), 2**40, device=ops.device)
    found = ops.group_choices(chosen, matrices, totals)
    expected = reference.group_choices(chosen, matrices, expected_totals)
    used = int(expected.starts[-1])
    assert torch.equal(found.starts, expected.starts)
    assert torch.equal(found.pairs[:used], expected.pairs[:used])
    assert torch.equal(totals, expected_totals)
    assert found.top_k == top_k


@pytest.mark.parametrize("extras", [0, 1, 2], ids=["routed", "shared", "gated"])
def test_combining_reads_only_held_experts(each_ops, reference, extras):
    ops, held = each_ops, range(2, 5)
    experts = torch.tensor([[4, 0, 2], [5, 1, 0], [-1, -1, -1]], dtype=torch.int32, device=ops.device)
    is_absent = (experts < held.start) | (experts >= held.stop)
    choices = Choices(experts, torch.rand(3, 3, device=ops.device).masked_fill(is_absent, torch.nan))
    x = strided(ops, 9, 1030)
    x[is_absent.flatten()] = torch.nan
    shared = (strided(ops, 3, 1030), torch.randn(3, 9, device=ops.device)[:, 8:])[:extras]
    assert_near(ops.combine(x, choices, held, *shared), reference.combine(x, choices, held, *shared))


@pytest.mark.parametrize(
    ("activations", "stored"),
    [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float16", "bfloat16"), ("float16", "float16")],
)
def test_a_router_rounds_nothing(device, activations, stored):
    ops = TritonOps(device, getattr(torch, activations))
    matrix = (torch.randn(9, 200, device=device) / 1e5).to(getattr(torch, stored))  # subnormal in float16
    bias = torch.randn(9, device=device) / 1e4
    for x in strided(ops, 3, 200), torch.randn(3, 200, device=device):
        logits = ops.linear(x, ops.pack_exact(matrix), bias, ops.empty(3, 9, torch.float32))
        assert_near(logits, x.double() @ matrix.double().t() + bias, 1e-5)
