"""A QuantModel's spec. The CRD validates it; this gives it types and defaults."""

from __future__ import annotations

import json
from typing import Literal

from pydantic import Field

from quantserve.kube import Object
from quantserve_operator.record import Record


class SpecError(Exception):
    """A fault in a QuantModel that the CRD's rules cannot see."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Parallelism(Record):
    tensor: int | None = None
    pipeline: int | None = None
    experts: bool | None = None
    pods: int | None = None


class Accelerator(Record):
    type: Literal["GPU", "CPU"] = "GPU"
    resource_name: str = "nvidia.com/gpu"
    per_node: int = 8
    memory: str | None = None


class Engine(Record):
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    gpu_memory_utilization: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    language_model_only: bool = False
    extra_args: list[str] = Field(default_factory=list)


class Speculative(Record):
    method: Literal["Draft", "MTP", "NGram"]
    model: str | None = None
    tokens: int | None = None


class Verification(Record):
    mode: Literal["Enforce", "Warn", "Skip"] = "Enforce"
    max_bits_per_byte: str | None = None
    max_kl: str | None = Field(default=None, alias="maxKL")
    checks: list[Object] = Field(default_factory=list)


class Rollout(Record):
    allow_downtime: bool = False
    drain_seconds: int = 300
    progress_deadline_seconds: int = 3600


class Autoscaling(Record):
    min_replicas: int = 1
    max_replicas: int
    target_in_flight: int = 16
    idle_seconds: int = 300


class Cache(Record):
    claim_name: str


class SecretRef(Record):
    name: str
    key: str = "token"


class _PodFields(Record):
    model: str
    model_revision: str | None = None
    quantization: str | None = None
    parallelism: Parallelism = Parallelism()
    accelerator: Accelerator = Accelerator()
    engine: Engine = Engine()
    speculative: Speculative | None = None
    verification: Verification = Verification()
    cache: Cache | None = None
    token_secret_ref: SecretRef | None = None
    pod_template: Object = Field(default_factory=dict)


class Template(_PodFields):
    """All that shapes a replica's pods. Each different one is a revision."""

    drain_seconds: int = Rollout().drain_seconds
    restarted_at: str | None = None

    def canonical(self) -> str:
        """Defaults are left out, so that a field added by a later operator changes no revision."""
        fields = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))

    def pods_for(self, ranks: int) -> int:
        """Pods hold equal shares, so the fewest that fit is a divisor of `ranks`."""
        divisors = (pods for pods in range(1, ranks + 1) if ranks % pods == 0)
        return self.parallelism.pods or next(pods for pods in divisors if ranks // pods <= self.accelerator.per_node)


class Spec(_PodFields):
    served_names: list[str] = Field(default_factory=list)
    replicas: int = 1
    rollout: Rollout = Rollout()
    autoscaling: Autoscaling | None = None

    @property
    def stopped(self) -> bool:
        return self.autoscaling is None and self.replicas == 0

    def template(self, restarted_at: str | None) -> Template:
        shared = {name: getattr(self, name) for name in _PodFields.model_fields}
        return Template(**shared, drain_seconds=self.rollout.drain_seconds, restarted_at=restarted_at)
