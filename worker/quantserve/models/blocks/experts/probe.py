"""Give the router and every expert the same inputs in the reference and in the serving path.

A text reaches only some experts, and rounding in the layers before changes which. The probe's rows are seeded noise
that every float type holds exactly, so the two sides differ only by what this block does. Outputs are kept as
sketches, random projections to a few numbers, which preserve sums and relative errors.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from quantserve.models import reference
from quantserve.models.blocks.experts.faults import Reading, TrueReading
from quantserve.models.blocks.experts.layer import Experts
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.run.block import StepContext
from quantserve_kernels.grouped import Choices

# For the router and the whole block. The small rows keep a steep router out of saturation.
_ROW_SIZES = (1,) * 16 + (1 / 4,) * 8 + (1 / 16,) * 8
_EXPERT_ROWS = 16  # the first so many go through every expert
_SKETCH_WIDTH = 8
_EXPERTS_AT_ONCE = 16
_SAMPLED = 8  # experts, and rows of each one's gate
_GATE_SIZE = 1.5  # near zero an activation is linear, and a gate swapped with its up would not show


class ReferenceProbe:
    """Computes the reference's blocks. An expert takes the probe's rows with the text's, so it is read only once."""

    def __init__(self) -> None:
        self.readings: dict[int, TrueReading] = {}  # by layer

    def __call__(
        self, layer: int, weights: reference.Weights, spec: BlockSpec, x: Tensor, context: reference.Context
    ) -> Tensor:
        if not isinstance(spec, ExpertsSpec):
            return reference.block(weights, spec, x, context)
        scale = _input_scale(weights, spec)
        rows = _noise(x.shape[1]).to(x) * scale
        expert_rows = _noise(spec.input_width)[:_EXPERT_ROWS].to(x) * scale
        sketches = []

        def run_expert(index: int, routed: Tensor) -> Tensor:
            output = reference.mlp(weights, spec.expert(index), torch.cat([expert_rows, routed]))
            sketches.append(_sketch(output[:_EXPERT_ROWS]))
            return output[_EXPERT_ROWS:]

        output = reference.sparse_moe(weights, spec, torch.cat([x, rows]), run_expert)
        chosen, top_k_weights, margins = reference.top_k_router(weights, spec, rows)
        self.readings[layer] = TrueReading(
            input_scale=scale,
            chosen=chosen.cpu().numpy(),
            weights=top_k_weights.cpu().numpy(),
            margins=margins.cpu().numpy(),
            expert_outputs=np.stack(sketches),
            block_output=_sketch(output[len(x) :]),
        )
        return output[: len(x)]


def probe_experts(blocks: Mapping[int, Experts], input_scales: Mapping[int, float]) -> dict[int, Reading]:
    """The serving path's side, by layer."""
    return {layer: _read(block, input_scales[layer]) for layer, block in blocks.items()}


def _read(block: Experts, scale: float) -> Reading:
    spec, ops = block.spec, block.ops
    rows = (_noise(len(spec.router.columns)) * scale).to(ops.device, ops.dtype)
    expert_rows = (_noise(spec.input_width)[:_EXPERT_ROWS] * scale).to(ops.device, ops.dtype)
    choices, _ = block.route(rows, live=None)
    batches = torch.arange(spec.count, dtype=torch.int32, device=ops.device).split(_EXPERTS_AT_ONCE)
    return Reading(
        chosen=choices.experts.cpu().numpy().copy(),
        weights=choices.weights.cpu().numpy().copy(),
        expert_outputs=np.concatenate([_read_experts(block, experts, expert_rows) for experts in batches]),
        block_output=_sketch(block(rows, None, StepContext())),
    )


def _read_experts(block: Experts, experts: Tensor, rows: Tensor) -> np.ndarray:
    """[experts, rows, sketch]: each row chooses each expert alone. Those of other ranks give zeros."""
    chosen = experts.repeat_interleave(len(rows))[:, None]
    choices = Choices(chosen, torch.ones(chosen.shape, device=rows.device))
    outputs = block.run_experts(rows.repeat(len(experts), 1), choices)
    return _sketch(block.ops.combine(outputs, choices, block.spec.held)).reshape(len(experts), len(rows), -1)


def _input_scale(weights: reference.Weights, spec: ExpertsSpec) -> float:
    """The power of two that brings the gates' outputs to about `_GATE_SIZE`."""
    rows = _noise(spec.input_width)[:_EXPERT_ROWS].to(weights.device)
    gates = spec.gate or spec.up
    sample = [gates[index].take(range(min(_SAMPLED, spec.width))) for index in spec.held[:_SAMPLED]]
    sizes = torch.stack([weights.linear(gate, rows).square().mean().sqrt() for gate in sample])
    size = sizes.nanquantile(0.75).item()  # not the mean: some may be dead or damaged
    if not 0 < size < math.inf:
        return 1.0
    return 2.0 ** min(round(math.log2(_GATE_SIZE / size)), 8)  # more would near float16's limit


@lru_cache(2)
def _noise(hidden: int) -> Tensor:
    """Rounded to bfloat16. numpy's RandomState gives the same numbers on every machine and in every release."""
    rows = np.random.RandomState(0).standard_normal((len(_ROW_SIZES), hidden)) * np.array(_ROW_SIZES)[:, None]
    return torch.from_numpy(rows).bfloat16().float()


@lru_cache(2)
def _projection(hidden: int) -> Tensor:
    return torch.from_numpy(np.random.RandomState(1).standard_normal((hidden, _SKETCH_WIDTH))).float()


def _sketch(outputs: Tensor) -> np.ndarray:
    return (outputs.float() @ _projection(outputs.shape[1]).to(outputs.device)).cpu().numpy()
