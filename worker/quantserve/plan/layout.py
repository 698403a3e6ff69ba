"""Cut a model into pipeline stages and tensor shards."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.models.describe.layer import LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.split import split_by_size

# For one cached value of a layer: 131,072 tokens in 16 bits, or 64 requests' states in 32.
_USUAL_KV_BYTES = 131072 * 2
_USUAL_STATE_BYTES = 64 * 4


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    stage: int
    tensor_index: int
    layers: range
    spec: ModelSpec  # this rank's share
    weight_bytes: int


def lay_out(model: ModelSpec, tensor: int, pipeline: int) -> list[RankPlan]:
    """Rank `stage * tensor + index` is a stage's tensor rank `index`."""
    ranks = []
    for stage, layers in enumerate(cut_stages(model, pipeline)):
        whole = model.stage(layers)
        for index in range(tensor):
            spec = whole.shard(index, tensor)
            rank = RankPlan(stage=stage, tensor_index=index, layers=layers, spec=spec, weight_bytes=spec.weight_bytes)
            ranks.append(rank)
    return ranks


def cut_stages(model: ModelSpec, pipeline: int) -> list[range]:
    """Each stage's layers, so that the heaviest stage holds the fewest bytes of weights and cache."""
    runs = model.uncut_runs
    sizes = [sum(model.layers[index].weight_bytes for index in run) for run in runs]
    # The embedding and the vision tower go with the first layer, and the heads with the last.
    for end in (0, -1):
        sizes[end] = model.stage(runs[end]).weight_bytes
    for place, run in enumerate(runs):
        sizes[place] += sum(_usual_cache_bytes(model.layers[index]) for index in run)
    return [range(runs[share[0]].start, runs[share[-1]].stop) for share in split_by_size(sizes, pipeline)]


def _usual_cache_bytes(layer: LayerSpec) -> int:
    """By weights alone the middle stages would get more layers, and then run out of cache first."""
    total = 0
    for block in layer.blocks:
        if kind := block.cache_kind:
            total += block.cache_elements * (_USUAL_STATE_BYTES if kind.recurrent else _USUAL_KV_BYTES)
    return total
