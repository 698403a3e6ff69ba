"""Cut a model into pipeline stages and tensor shards."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.split import split_evenly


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
    for stage, layers in enumerate(split_evenly(len(model.layers), pipeline)):
        for index in range(tensor):
            spec = model.stage(layers).shard(index, tensor)
            rank = RankPlan(stage=stage, tensor_index=index, layers=layers, spec=spec, weight_bytes=spec.weight_bytes)
            ranks.append(rank)
    return ranks
