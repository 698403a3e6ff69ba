"""Products with a known answer, against which kernels are checked on the device before they serve."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantserve_kernels.weight import Weight

TOLERANCE = 0.05  # the largest error that 16-bit floats explain, in standard deviations of the result
_CHECKED_OUTPUTS = 256


@dataclass(frozen=True)
class Truth:
    outputs: Tensor  # some of a weight's rows
    weight: Weight  # and what they held before packing

    @classmethod
    def of(cls, weight: Weight) -> Truth:
        rows = weight.shape[0]
        outputs = torch.linspace(0, rows - 1, min(rows, _CHECKED_OUTPUTS), dtype=torch.float64).round().long()
        if isinstance(weight, Tensor):
            return cls(outputs, weight[outputs])
        weight = replace(weight, scales=weight.scales.float())  # torch has few ops for fp8 ones
        per_row = {name: getattr(weight, name) for name in ("codes", "scales", "zeros", "offsets", "row_scale")}
        some = {name: part[outputs] for name, part in per_row.items() if part is not None}
        return cls(outputs, replace(weight, **some))


class KnownProduct:
    """Random inputs `x`, and their product with a truth."""

    def __init__(self, truth: Truth, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        weight = truth.weight.to(device)
        matrix = weight.float() if isinstance(weight, Tensor) else weight.dequantize()
        generator = torch.Generator(device).manual_seed(0)
        self.x = torch.randn(rows, matrix.shape[1], generator=generator, device=device).to(dtype)
        self._outputs = truth.outputs
        self._expected = self.x.float() @ matrix.t()
        norms = matrix.norm(dim=1)
        self._deviation = norms.maximum(norms.mean()) + 1e-5  # float16 cannot hold smaller results

    def error(self, out: Tensor) -> float:
        """The largest, in standard deviations of the result; infinite if any output is NaN."""
        if out.isnan().any():
            return torch.inf
        return float(((out[:, self._outputs] - self._expected).abs() / self._deviation).max())
