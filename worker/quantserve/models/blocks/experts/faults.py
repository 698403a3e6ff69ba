"""Hold the ranks' readings of a layer of experts against the reference's. `probe.py` takes them. No torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# Relative errors. Rounding moves an output by about 0.01, and a float32 router's weights by 1e-6.
_MOST_OUTPUT_ERROR = 0.1
_MOST_WEIGHT_ERROR = 1e-3
_NEAR_TIE = 1e-4
# An expert that training left near zero is judged by this share of the layer's usual output, not by its own.
_SMALLEST_OUTPUT = 0.01

_DAMAGED = "The checkpoint is damaged: download or quantize it again."
_NARROW_DOWN = "Try --kernels reference or fewer ranks to narrow it down."


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a block of experts makes of the probe's rows. A rank's outputs are its terms of a sum over the ranks."""

    chosen: np.ndarray  # [rows, k]
    weights: np.ndarray  # [rows, k]
    expert_outputs: np.ndarray  # [experts, some rows, sketch], whatever the router chose
    block_output: np.ndarray  # [rows, sketch]


@dataclass(frozen=True, kw_only=True)
class TrueReading(Reading):
    input_scale: float  # of the probe's rows in this layer
    margins: np.ndarray  # [rows]: how near each came to choosing other experts


def find_fault(truth: TrueReading, ranks: Mapping[int, Reading]) -> str | None:
    """Sentences about the first fault in a layer. `ranks` holds the readings of those that share it, by rank."""
    if damaged := _indices(~np.isfinite(truth.expert_outputs).all((1, 2))):
        return f"{_name(damaged)} gives NaN or infinity in the float32 reference. {_DAMAGED}"
    if not np.isfinite(truth.block_output).all() or np.isnan(truth.margins).any():
        return f"the router or the shared expert gives NaN or infinity in the float32 reference. {_DAMAGED}"
    fault = _routing_fault(truth, ranks) or _expert_fault(truth, ranks) or _sum_fault(truth, ranks)
    return fault and f"{fault} {_NARROW_DOWN}"


def expert_errors(truth: TrueReading, ranks: Mapping[int, Reading]) -> np.ndarray:
    """Each expert's relative error."""
    ours = np.sum([reading.expert_outputs for reading in ranks.values()], 0)
    sizes = np.linalg.norm(truth.expert_outputs, axis=(1, 2))
    sizes = np.maximum(sizes, _SMALLEST_OUTPUT * np.median(sizes))
    return _ratio(np.linalg.norm(ours - truth.expert_outputs, axis=(1, 2)), sizes)


def _routing_fault(truth: TrueReading, ranks: Mapping[int, Reading]) -> str | None:
    rows = truth.margins > _NEAR_TIE
    true_chosen, true_weights = _by_expert(truth, rows)
    for rank, reading in ranks.items():
        chosen, weights = _by_expert(reading, rows)
        if wrong := _indices((chosen != true_chosen).any(1)):
            found, wanted = chosen[wrong[0]].tolist(), true_chosen[wrong[0]].tolist()
            return f"rank {rank}'s router chooses experts {found} where the reference chooses {wanted}."
        errors = _ratio(abs(weights - true_weights), true_weights.max(1, keepdims=True))
        if (errors > _MOST_WEIGHT_ERROR).any():
            worst = np.unravel_index(errors.argmax(), errors.shape)
            return (
                f"rank {rank}'s router gives expert {chosen[worst]} the weight {weights[worst]:.4g} "
                f"where the reference gives {true_weights[worst]:.4g}."
            )
    return None


def _expert_fault(truth: TrueReading, ranks: Mapping[int, Reading]) -> str | None:
    errors = expert_errors(truth, ranks)
    if wrong := _indices(errors > _MOST_OUTPUT_ERROR):
        return f"{_name(wrong)} {_describe(errors[wrong[0]])}."
    return None


def _sum_fault(truth: TrueReading, ranks: Mapping[int, Reading]) -> str | None:
    rows = truth.margins > _NEAR_TIE
    ours = np.sum([reading.block_output[rows] for reading in ranks.values()], 0)
    error = _ratio(np.linalg.norm(ours - truth.block_output[rows]), np.linalg.norm(truth.block_output[rows]))
    if error > _MOST_OUTPUT_ERROR:
        return f"the router and each expert are right, but their sum, with any shared expert, {_describe(error)}."
    return None


def _by_expert(reading: Reading, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows' choices and weights in order of expert, since a near tie among the chosen may reorder them."""
    order = reading.chosen[rows].argsort(1)
    return np.take_along_axis(reading.chosen[rows], order, 1), np.take_along_axis(reading.weights[rows], order, 1)


def _ratio(error: np.ndarray | np.floating, size: np.ndarray | np.floating) -> np.ndarray:
    """NaN becomes infinity, which exceeds every limit."""
    with np.errstate(over="ignore"):
        ratio = error / np.maximum(size, np.finfo(np.float32).tiny)
    return np.where(np.isnan(ratio), np.inf, ratio)


def _indices(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(mask).tolist()


def _name(experts: list[int]) -> str:
    others = f" (like {len(experts) - 1} more)" if len(experts) > 1 else ""
    return f"expert {experts[0]}{others}"


def _describe(error: np.ndarray) -> str:
    if np.isfinite(error):
        return f"is {error:.0%} off the reference"
    return "gives NaN or infinity, which the reference does not"
