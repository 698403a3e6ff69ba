import pytest
import torch

from quantserve_kernels.cpu import NativeOps
from tests.support.low_rank import check_look_up, random_low_rank
from tests.support.native import int32, strided


@pytest.mark.parametrize(
    ("dtype", "widths"), [(torch.float16, [64, 21, 37]), (torch.bfloat16, [3]), (torch.float32, [4100])]
)
def test_each_row_takes_its_own_adapter_whatever_the_batch(processor, reference, dtype, widths):
    ops = NativeOps(dtype, 3, processor)
    layer, apply = random_low_rank(ops, 41, widths)
    slots = int32([1] * 8 + [2, -1, 3, 0, 4, 2, 1])
    x, before = strided(len(slots), 41), torch.randn(len(slots), sum(widths))
    expected = torch.stack([apply(*row) for row in zip(slots.tolist(), x, before, strict=True)])
    found, plain, alone = before.clone(), before.clone(), before[8:9].clone()
    ops.add_low_rank(x, found, layer, slots)
    reference.add_low_rank(x, plain, layer, slots)
    ops.add_low_rank(x[8:9], alone, layer, slots[8:9])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(plain, expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(alone, found[8:9])


@pytest.mark.parametrize("widths", [[320], [8] * 40], ids=["fewer than tiles", "more than are listed"])
def test_a_matmul_that_fetches_the_adapters_meanwhile_gives_the_same(widths):
    ops = NativeOps(torch.float16, 3)
    layer, _ = random_low_rank(ops, 64, widths)
    weight = ops.pack_head(torch.randn(sum(widths), 64), may_round=True)
    x, slots = torch.randn(6, 64), int32([1, 2, 3, 4, 0, -1])

    def step():
        out = ops.linear(x, weight)
        ops.add_low_rank(x, out, layer, slots)
        return out

    assert torch.equal(ops.capture(step)(), step())


def test_look_up(ops, reference):
    check_look_up(ops)
    check_look_up(reference)
