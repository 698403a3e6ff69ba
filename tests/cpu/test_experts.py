"""Routing, the grouped matmul and the sum of experts, against the reference backend."""

import gc
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.grouped import Choices, Member
from quantserve_kernels.routing import Routing, Scoring
from tests.cpu.test_linear import FORMATS, INT8_ROUNDING, assert_product, random_weight
from tests.support.native import int32, strided
from tests.support.weights import dense

SOFTMAX = Routing(scoring=Scoring.SOFTMAX, top_k=3, normalize=True)
SIGMOID = Routing(scoring=Scoring.SIGMOID, top_k=4, normalize=True, scale=2.5, groups=5, top_groups=2)
OUTPUTS, INPUTS = 70, 192


@pytest.mark.parametrize(
    "routing",
    [SOFTMAX, replace(SOFTMAX, normalize=False, top_k=35), SIGMOID, replace(SIGMOID, top_groups=5, normalize=False)],
)
@pytest.mark.parametrize("bias", [None, 7, -7])
def test_routing(ops, reference, routing, bias):
    logits, live = strided(9, 35) * 3, int32([5, 0, 1, 1, 1, 1, 0, 1, 1])
    bias = bias and bias + 0.1 * torch.randn(35)
    assert_close(ops.route(logits, routing, bias, live), reference.route(logits, routing, bias, live))


def test_each_expert_may_scale_its_weight(ops, reference):
    arguments = (strided(3, 35), SIGMOID, torch.randn(35), int32([1, 0, 1]), torch.randn(35))
    assert_close(ops.route(*arguments), reference.route(*arguments))


@pytest.mark.parametrize("routing", [SOFTMAX, SIGMOID])
def test_ties_go_to_the_first_and_nan_reaches_the_weights(ops, routing):
    logits = torch.zeros(3, 35)
    logits[1] = torch.nan
    logits[2, 20] = torch.nan
    experts, weights = ops.route(logits, routing, None, None)
    assert experts[:2].tolist() == [list(range(routing.top_k))] * 2
    assert weights[1:].isnan().all() and len(set(experts[2].tolist())) == routing.top_k


def test_choices_are_sorted_and_counted(ops, reference):
    chosen = torch.randint(-1, 7, (11, 3), dtype=torch.int32)
    totals = torch.ones(9, dtype=torch.int64)
    found, truth = ops.group_choices(chosen, 9, totals), reference.group_choices(chosen, 9)
    count = int((chosen >= 0).sum())
    assert torch.equal(found.starts, truth.starts) and torch.equal(found.pairs[:count], truth.pairs[:count])
    assert torch.equal(totals, 1 + chosen[chosen >= 0].bincount(minlength=9))
    with pytest.raises(RuntimeError, match="does not exist"):
        ops.group_choices(chosen, 3)


def every_format():
    """Matrix 0 is another rank's. Each of the others is in two formats, and every second has a bias."""
    formats = [*FORMATS.values(), None]
    members = []
    for index in range(1, len(formats) + 1):
        for part, (first, rows) in enumerate([(0, 37), (37, OUTPUTS - 37)]):
            settings = formats[(index + part) % len(formats)]
            weight = (
                torch.randn(rows, INPUTS).bfloat16() if settings is None else random_weight(rows, INPUTS, **settings)
            )
            bias = torch.randn(rows) * dense(weight).std() if index % 2 else None
            members.append(Member(index=index, first_output=first, weight=weight, bias=bias))
    return members


@pytest.mark.parametrize("row_for_each_pair", [False, True])
def test_grouped_matmul_over_every_format_at_once(ops, row_for_each_pair):
    members = every_format()
    matrices = members[-1].index + 1
    chosen = (torch.arange(54, dtype=torch.int32) * 7 % matrices).view(18, 3)
    chosen[4] = -1
    x = strided(54 if row_for_each_pair else 18, INPUTS)
    group = ops.pack_group(iter(members), (OUTPUTS, INPUTS))
    found = ops.grouped_linear(x, group, ops.group_choices(chosen, matrices))
    for member in members:
        (pairs,) = torch.where(chosen.flatten() == member.index)
        ours = found[pairs, member.first_output :][:, : member.weight.shape[0]]
        ours = ours if member.bias is None else ours - member.bias
        assert_product(ours, x[pairs if row_for_each_pair else pairs // 3], dense(member.weight), INT8_ROUNDING)


@pytest.mark.parametrize(
    ("name", "width"),
    [("mxfp4", 2880), ("int4-zeros", 704), ("fp8-block", 2112), ("nvfp4", 1856), ("int8-channel", 2688)],
)
def test_published_widths_that_are_no_power_of_two(ops, name, width):
    weight, bias, x = random_weight(33, width, **FORMATS[name]), torch.randn(33), strided(3, width)
    group = ops.pack_group([Member(index=0, first_output=0, weight=weight, bias=bias)], (33, width))
    found = ops.grouped_linear(x, group, ops.group_choices(int32([[0]] * 3), 1))
    assert_product(found - bias, x, weight.dequantize(), INT8_ROUNDING)


@pytest.mark.parametrize("weight", [lambda: random_weight(40, 64), lambda: torch.randn(40, 64)], ids=["int4", "dense"])
def test_a_row_is_the_same_however_many_others_chose_its_matrix(ops, weight):
    weights = [weight() for _ in range(9)]
    group = ops.pack_group((Member(index=i, first_output=0, weight=w) for i, w in enumerate(weights)), (40, 64))
    chosen = torch.arange(9, dtype=torch.int32).repeat_interleave(torch.tensor([1, 2, 3, 0, 4, 5, 6, 7, 135]))
    chosen = chosen[torch.randperm(len(chosen))]
    x = torch.randn(len(chosen), 64)
    found = ops.grouped_linear(x, group, ops.group_choices(chosen[:, None], 9))
    for index, each in enumerate(weights):
        assert torch.equal(found[chosen == index], ops.linear(x, ops.pack(each))[chosen == index])


@pytest.mark.parametrize("extras", [0, 1, 2], ids=["routed", "shared", "gated"])
def test_combining_leaves_out_what_other_ranks_hold(ops, reference, extras):
    choices = Choices(torch.randint(-1, 6, (5, 3), dtype=torch.int32), torch.rand(5, 3))
    x = strided(15, 2100)
    x[(choices.experts.flatten() < 2) | (choices.experts.flatten() == 5)] = torch.nan
    shared = [strided(5, 2100), strided(5, 1)][:extras]
    assert_close(ops.combine(x, choices, range(2, 5), *shared), reference.combine(x, choices, range(2, 5), *shared))


def test_a_router_is_not_rounded_to_the_cache_type(processor):
    ops = NativeOps(torch.bfloat16, 1, processor)
    x, router = torch.randn(3, 64), torch.randn(8, 64)
    assert_close(ops.linear(x, ops.pack_exact(router)), x @ router.T)


def test_a_recorded_step_routes_anew_and_keeps_its_weights_alive():
    ops = NativeOps(torch.float32, 2)
    matrices = torch.randn(5, 40, 64)
    x, logits = torch.randn(2, 64), torch.randn(2, 5)
    group = [ops.pack_group((Member(index=i, first_output=0, weight=w) for i, w in enumerate(matrices)), (40, 64))]

    def step():
        choices = ops.route(logits, SOFTMAX, None, None)
        return ops.combine(ops.grouped_linear(x, group[0], ops.group_choices(choices.experts, 5)), choices, range(5))

    replay = ops.capture(step)
    ops = group = None
    gc.collect()
    logits.normal_()
    best = logits.topk(3)
    truth = torch.einsum("tj,tjnk,tk->tn", best.values.softmax(1), matrices[best.indices], x)
    assert_close(replay(), truth, atol=1e-4, rtol=1e-4)
