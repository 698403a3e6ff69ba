"""What will run where, and what stands in the way."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from quantserve.checkpoint import Checkpoint
from quantserve.errors import CheckpointError, Problem
from quantserve.formats.stored import StoredWeight
from quantserve.models.adapters.spec import AdapterSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.pooling.settings import PoolingSettings
from quantserve.models.vision.spec import VisionSpec
from quantserve.options import EngineOptions
from quantserve.plan.layout import RankPlan


@dataclass
class Plan:
    """With `problems` it holds only what could be learnt. `checkpoint` and `model` raise them if they are missing."""

    options: EngineOptions
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    opened: Checkpoint | None = None
    described: ModelSpec | None = None
    architecture: str | None = None
    pooling: PoolingSettings | None = None  # unless the model generates
    weights: dict[str, StoredWeight] = field(default_factory=dict)  # by module
    max_model_len: int = 0
    ranks: list[RankPlan] = field(default_factory=list)
    draft: Plan | None = None
    adapters: dict[str, AdapterSpec] = field(default_factory=dict)  # by name
    reserved_adapter: AdapterSpec | None = None  # of no files: the slots have room for one like it
    default_adapter: str | None = None  # if MODEL named an adapter. `options.model` is then its base

    def raise_problems(self) -> None:
        if self.problems:
            raise CheckpointError(self.problems)

    @property
    def checkpoint(self) -> Checkpoint:
        if self.opened is None:
            raise CheckpointError(self.problems)
        return self.opened

    @property
    def model(self) -> ModelSpec:
        if self.described is None:
            raise CheckpointError(self.problems)
        return self.described

    @property
    def task(self) -> str:
        return self.pooling.task if self.pooling else "generate"

    @property
    def adapter_slots(self) -> int:
        if self.reserved_adapter:
            return self.options.max_loras
        return min(self.options.max_loras, len(self.adapters))

    @property
    def slotted_adapters(self) -> list[AdapterSpec]:
        """Those that a slot has room for, at the start."""
        return [each for each in (*self.adapters.values(), self.reserved_adapter) if each]

    @property
    def adapter_bytes(self) -> int:
        """Of all the slots on all the ranks. Each has room for the largest adapter."""
        largest = max((adapter.elements for adapter in self.slotted_adapters), default=0)
        return self.adapter_slots * largest * self.dtype_bytes

    @property
    def formats(self) -> dict[str, int]:
        return dict(Counter(weight.format for weight in self.weights.values()).most_common())

    @property
    def parameters(self) -> int:
        """In the matrices, which hold nearly all."""
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def active_parameters(self) -> int:
        blocks = self.described.blocks if self.described else []
        return max(self.parameters - sum(block.idle_parameters for block in blocks), 0)

    @property
    def dtype(self) -> str:
        """Of activations and unquantized weights. `--dtype auto` takes no notice of the stored type."""
        options = self.options
        if options.dtype != "auto":
            return options.dtype
        if options.kernels == "reference" and options.device != "cuda":
            return "float32"
        if options.kernels == "auto" and options.device == "cpu":
            return "float16"  # only the cache has it, since the native kernels' activations are float32
        return "bfloat16"

    @property
    def dtype_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def cache_value_bytes(self) -> int:
        """Of one value of a key or a value in the KV cache."""
        return 1 if self.options.kv_cache_dtype == "fp8" else self.dtype_bytes

    @property
    def uses_triton(self) -> bool:
        options = self.options
        return options.kernels == "triton" or (options.kernels == "auto" and options.device == "cuda")

    @property
    def tensor(self) -> int:
        return self.options.tensor_parallel_size

    @property
    def pipeline(self) -> int:
        return self.options.pipeline_parallel_size

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def vision(self) -> VisionSpec | None:
        return self.model.vision
