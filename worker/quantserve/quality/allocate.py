"""Give each matrix the scheme that, within a budget of bits, leaves the least KL."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantserve.errors import OptionError
from quantserve.plan import Plan
from quantserve.plan.memory import assess_fit, format_bytes
from quantserve.quality.schemes import GROUP_SIZES, Scheme
from quantserve.quality.source import Source

_WIDTHS = (4, 5, 6, 8)  # kernels would hold any other in the next of these
# vLLM makes one matrix of these, so they must share a scheme.
_FUSED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "in_proj_z": "in_proj_qkv",
    "kv_a_proj_with_mqa": "q_a_proj",
}

Sensitivity = Mapping[str, Mapping[int | None, float]]
"""By module and group size, the KL that codes of one bit would cost. Each further bit leaves a quarter."""


@dataclass(frozen=True, kw_only=True)
class Unit:
    """Matrices that get the same scheme."""

    modules: list[str]
    size_bits: dict[Scheme, int]  # under each scheme that they may have


def find_units(source: Source) -> list[Unit]:
    together = defaultdict(list)
    for module in source.matrices:
        parent, _, name = module.rpartition(".")
        # transformers takes one scheme for all of a model's experts.
        key = "experts" if module in source.experts else f"{parent}.{_FUSED_WITH.get(name, name)}"
        together[key].append(module)
    units = []
    for modules in together.values():
        shapes = [source.matrices[module].shape for module in modules]
        groups = [size for size in GROUP_SIZES if all(inputs % size == 0 for _, inputs in shapes)]
        schemes = [Scheme(bits=bits, group_size=size) for bits in _WIDTHS for size in groups] or [Scheme(bits=8)]
        if source.embedding in modules:  # transformers cannot load a packed one
            schemes = [replace(scheme, is_packed=False) for scheme in schemes if scheme.bits == 8]
        units.append(Unit(modules=modules, size_bits={each: sum(map(each.size_bits, shapes)) for each in schemes}))
    return units


def budget_for_bits(source: Source, units: list[Unit], bits: float) -> int:
    count = sum(math.prod(weight.shape) for weight in source.matrices.values())
    if bits * count < _least_bits(units):
        least = math.ceil(100 * _least_bits(units) / count) / 100
        raise OptionError(f"--bits {bits:g} is too few: with their scales, these weights need {least:g} or more.")
    return int(bits * count)


def budget_for_memory(source: Source, units: list[Unit], served: Plan, memory: int) -> int:
    """What leaves room for the cache, as `inspect --device-memory` estimates it for `served`."""
    quantized = sum(math.prod(weight.shape) * weight.resident_bits for weight in source.matrices.values())
    other_bytes = source.model.weight_bytes - int(quantized) // 8

    def overflows(weight_bytes: int) -> bool:
        rank = replace(served.ranks[0], weight_bytes=weight_bytes)
        return not assess_fit(replace(served, ranks=[rank]), memory, devices_per_node=1).fits

    room = bisect_left(range(memory), True, key=overflows) - 1
    least = other_bytes + _least_bits(units) // 8
    if room < least:
        raise OptionError(
            f"--device-memory {format_bytes(memory)} leaves {format_bytes(max(room, 0))} for weights beside the cache "
            f"and the workspace, and at 4 bits they take {format_bytes(least)}. Give more, or a shorter "
            "--max-model-len. To serve on a CPU, add --device cpu."
        )
    return 8 * (room - other_bytes)


def allocate(units: list[Unit], sensitivity: Sensitivity, budget: int) -> dict[str, Scheme]:
    """From the smallest schemes, it keeps taking the step that removes the most KL for each bit that it adds."""
    kls = [{scheme: _kl(unit, scheme, sensitivity) for scheme in unit.size_bits} for unit in units]
    chosen = [min(unit.size_bits, key=unit.size_bits.__getitem__) for unit in units]
    spare = budget - _least_bits(units)
    while True:
        steps = [
            ((kl[now] - kl[scheme]) / added, added, index, scheme)
            for index, (unit, kl, now) in enumerate(zip(units, kls, chosen, strict=True))
            for scheme, size in unit.size_bits.items()
            if 0 < (added := size - unit.size_bits[now]) <= spare and kl[scheme] < kl[now]
        ]
        if not steps:
            return {module: scheme for unit, scheme in zip(units, chosen, strict=True) for module in unit.modules}
        _, added, index, scheme = max(steps, key=lambda step: step[0])
        chosen[index] = scheme
        spare -= added


def _kl(unit: Unit, scheme: Scheme, sensitivity: Sensitivity) -> float:
    return sum(sensitivity[module].get(scheme.group_size, 0) for module in unit.modules) / 4 ** (scheme.bits - 1)


def _least_bits(units: list[Unit]) -> int:
    return sum(min(unit.size_bits.values()) for unit in units)
