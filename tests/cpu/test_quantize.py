"""The native int4 quantizer and unpacker give the bits that torch's do."""

import pytest
import torch

from quantserve.formats import decoding
from quantserve.formats.on_load.decode import _quantize_int4
from quantserve_kernels.cpu.quantize import quantize_int4, unpack_nibbles


def test_codes_and_scales_are_torchs(processor):
    sizes = 2.0 ** torch.randint(-140, 100, (2100, 1))  # down to subnormals, whose reciprocals overflow
    values = (torch.randn(2100, 32) * sizes).bfloat16()
    values[0] = 0
    values[1] = values[1].abs()
    values[2] = -values[2].abs()
    values[3] = torch.arange(-16, 16) / 2  # halves, which round to even
    values[4] = torch.tensor([3.0, -3.0]).repeat(16)  # a tie for the largest
    codes, scales = quantize_int4(values, processor)
    true_codes, true_scales = _quantize_int4(values.float())
    assert torch.equal(codes, true_codes)
    assert torch.equal(scales, true_scales)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale(processor, value):
    values = torch.randn(2, 32).bfloat16()
    values[1, 17] = value
    _, scales = quantize_int4(values, processor)
    assert scales.isfinite().flatten().tolist() == [True, False]


@pytest.mark.parametrize("width", [1, 64, 131])
def test_nibbles_are_unpacked_as_torch_does(processor, width, monkeypatch):
    packed = torch.randint(256, (width, 3), dtype=torch.uint8).T
    monkeypatch.setattr(decoding, "native", None)
    assert torch.equal(unpack_nibbles(packed, processor), decoding.unpack(packed, 4))
