"""Quantize each matrix when the forward pass first reaches it, on inputs that the quantized matrices before it gave."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantserve.errors import CheckpointError
from quantserve.formats.decoding import finite
from quantserve.formats.dense import DenseWeight
from quantserve.models.describe.tensors import Matrix
from quantserve.models.reference_weights import Weights
from quantserve.quality.forward import final_states
from quantserve.quality.passages import Passage
from quantserve.quality.rounding import hessian_of, plan_feedback, round_to_nearest, round_with_feedback
from quantserve.quality.schemes import Scheme
from quantserve.quality.source import Source
from quantserve_kernels.weight import QuantWeight

Save = Callable[[str, QuantWeight], None]


@torch.inference_mode()
def calibrate(
    source: Source, schemes: Mapping[str, Scheme], passages: Sequence[Passage], device: torch.device, save: Save
) -> None:
    """`save` is given each module of `schemes` once."""
    weights = _Quantizing(checkpoint=source.plan.checkpoint, device=device, source=source, schemes=schemes, save=save)
    hidden = final_states(weights, source.model, passages, after_layer=weights.held.clear)
    assert source.model.head is not None
    if not source.model.tied:
        weights.quantize(source.model.head.stored.module, hidden)


def read_whole(weight: DenseWeight, device: torch.device) -> Tensor:
    values = weight.load(*map(range, weight.shape)).to(device)
    finite(torch.stack(values.aminmax()), weight.module)
    return values


@dataclass(frozen=True, kw_only=True)
class _Quantizing(Weights):
    source: Source
    schemes: Mapping[str, Scheme]
    save: Save
    held: dict[str, QuantWeight] = field(default_factory=dict)  # this layer's, since a matrix may be used in parts
    latest: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # inputs and their Hessian, which q, k, v share

    def embed(self, table: Matrix, input_ids: Tensor) -> Tensor:
        self.quantize(table.stored.module, None)
        return super().embed(table, input_ids)

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        self.quantize(matrix.stored.module, x)
        return super().linear(matrix, x)

    def quantize(self, module: str, inputs: Tensor | None) -> None:
        if module in self.held or module not in self.schemes:
            return
        scheme = self.schemes[module]
        values = read_whole(self.source.matrices[module], self.device)
        if inputs is None:
            weight = round_to_nearest(values, scheme)
        else:
            feedback = plan_feedback(self._hessian(module, inputs), scheme.group_size)
            weight = round_with_feedback(values, scheme, feedback)
        for expert in self.source.experts.intersection(self.held):  # they take turns, and may be very many
            del self.held[expert]
        self.held[module] = weight
        self.save(module, weight)

    def _hessian(self, module: str, inputs: Tensor) -> Tensor:
        if not self.latest or self.latest[0][0] is not inputs:
            self.latest[:] = [(inputs, hessian_of(inputs))]
        hessian = self.latest[0][1]
        if not hessian.diagonal().isfinite().all():
            message = f"The inputs of {module} are not finite, so the model is damaged. Try `quantserve verify`."
            raise CheckpointError.of("corrupt_tensor", message)
        return hessian

    def _rows(self, matrix: Matrix, rows: range) -> Tensor:
        if weight := self.held.get(matrix.stored.module):
            part = slice(rows.start, rows.stop)
            return replace(weight, codes=weight.codes[part], scales=weight.scales[part]).dequantize()
        return super()._rows(matrix, rows)
