"""A QuantModel's spec. After a change here or in status.py, run `python -m quantserve_operator.crd`.

A field of `_PodFields` shapes the pods, so changing it makes a new revision. A field of `Spec` alone restarts nothing.
"""

from __future__ import annotations

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from quantserve.kube import Object
from quantserve_operator.record import ANYTHING, Record, about, ruled, with_rules


class SpecError(Exception):
    """A fault in a QuantModel that the CRD's rules cannot see."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def _matches(pattern: str) -> str:
    return "self.matches('" + pattern.replace("\\", "\\\\") + "')"


_HUB_ID = r"\w[\w.-]*(/[\w.-]+)?(:[\w.+-]+(/[\w.+-]+)*)?"
_ELSEWHERE = r"pvc://[a-z0-9][a-z0-9.-]*(/.*)?|file:///.+|(s3|gs|az)://[a-z0-9][a-z0-9._-]*(/[^?#]*)?"
_SOURCE_RULES = {
    _matches(f"^(hf://{_HUB_ID}|{_ELSEWHERE})$"): (
        "must be hf://OWNER/NAME, pvc://CLAIM/PATH or file:///PATH, or start with s3://, gs:// or az://"
    )
}
_OWN_FLAGS = "^--(host|port|grpc.port|api.key|model|served.model.name|device|drain.seconds|ssl.[a-z_-]+)(=|$)"
_RANK_FLAGS = (
    "^(-tp|-pp|-dp|--(tensor|pipeline|data).parallel(.size)?|--ray.address|--distributed.executor.backend)(=|$)"
)
_FIELD_FLAGS = "^(-sc|--((tokenizer.)?revision|tokenizer|speculative.config|no.verify|verify.warn.only))([=.]|$)"
_EXTRA_ARG_RULES = {
    f"!{_matches(_OWN_FLAGS)}": "the operator sets this flag itself",
    f"!{_matches(_RANK_FLAGS)}": "the operator places the ranks; use spec.parallelism",
    f"!{_matches(_FIELD_FLAGS)}": (
        "use spec.modelRevision, spec.engine.tokenizer, spec.speculative or spec.verification instead"
    ),
    f"!{_matches('^--config(=|$)')}": "a file could set any flag; list the flags themselves",
}
_SERVED_NAME_RULES = {
    _matches("^[A-Za-z0-9][A-Za-z0-9._:/-]*$"): (
        "a served name holds letters, digits and . _ : / - and begins with a letter or digit"
    )
}
_RANKS = "(has({0}.tensor) ? {0}.tensor : 1) * (has({0}.pipeline) ? {0}.pipeline : 1)"
_SHARE = r"^(0(\.[0-9]*)?|\.[0-9]+|1(\.0*)?)$"
_DECIMAL = r"^[0-9]*\.?[0-9]+([eE]-?[0-9]+)?$"

# 0.9 or "0.9". A CRD has no such union, so the field has no type: `pattern` checks a string and `minimum` a number.
Decimal = Annotated[str, BeforeValidator(str), WithJsonSchema({ANYTHING: True, "not": {"enum": [True, False]}})]
ExtraArg = Annotated[str, Field(json_schema_extra=with_rules({"maxLength": 2048, "rules": _EXTRA_ARG_RULES}))]
ServedName = Annotated[str, Field(json_schema_extra=with_rules({"maxLength": 200, "rules": _SERVED_NAME_RULES}))]


class Parallelism(Record):
    model_config = ruled(
        {
            f"!has(self.pods) || self.pods < 1 || ({_RANKS.format('self')}) % self.pods == 0": (
                "pods must divide tensor x pipeline, so that each pod holds the same number of ranks"
            )
        }
    )

    tensor: int | None = about("Ranks that share each layer.", None, minimum=1, maximum=128)
    pipeline: int | None = about("Stages that the layers are cut into.", None, minimum=1, maximum=128)
    experts: bool | None = about(
        "For a mixture of experts: true gives each tensor rank whole experts, and false a slice of every expert. "
        "By default, whichever divides the weights more evenly.",
        None,
    )
    pods: int | None = about(
        "Pods in a replica; by default the fewest that accelerator.perNode allows.", None, minimum=1
    )


class Accelerator(Record):
    type: Literal["GPU", "CPU"] = about("GPU (one for each rank) or CPU.", "GPU", stored=True)
    resource_name: str = about(
        "The extended resource that stands for one GPU.",
        "nvidia.com/gpu",
        stored=True,
        pattern="^[a-z0-9.-]+/[A-Za-z0-9._-]+$",
    )
    per_node: int = about("The most ranks that one node holds.", 8, stored=True, minimum=1, maximum=1024)
    memory: str | None = about(
        "The memory of one device, such as 80Gi or 80GB. A model that cannot fit is refused before any GPU is claimed.",
        None,
        maxLength=32,
        rules={_matches(r"^[0-9]+(\.[0-9]+)? ?[MGTmgt]i?[Bb]?$"): "must be a size with a unit, such as 80Gi or 80GB"},
    )


class Engine(Record):
    dtype: str | None = about("The type of activations.", None, enum=["auto", "float32", "bfloat16", "float16", "half"])
    kv_cache_dtype: str | None = about("The type of the KV cache.", None, enum=["auto", "fp8", "fp8_e4m3"])
    max_model_len: int | None = about("The most tokens in a prompt and its answer together.", None, minimum=2)
    max_num_seqs: int | None = about("The most requests in one step.", None, minimum=1)
    gpu_memory_utilization: Decimal | None = about(
        "The share of each GPU's memory to use, such as 0.9.",
        None,
        minimum=0,
        exclusiveMinimum=True,
        maximum=1,
        pattern=r"^(0?\.[0-9]*[1-9][0-9]*|1(\.0*)?)$",
    )
    tokenizer: str | None = about(
        "Where to take the tokenizer from, if not from the model; written like spec.model, or as a hub id.",
        None,
        maxLength=1024,
        pattern=f"^((hf://)?{_HUB_ID}|{_ELSEWHERE})$",
    )
    chat_template: str | None = about(
        "A Jinja chat template, or the path of one inside the container.", None, maxLength=65536
    )
    language_model_only: bool = about("Neither build nor read a vision tower.", False)
    extra_args: list[ExtraArg] = about(
        "Any other flags of `quantserve serve`, but none that the operator sets.", [], maxItems=64
    )


class Speculative(Record):
    model_config = ruled(
        {"(self.method == 'Draft') == has(self.model)": "method Draft needs a model, and the others take none"}
    )

    method: Literal["Draft", "MTP", "NGram"] = about(
        "What proposes tokens: a Draft model, the checkpoint's MTP head, or NGram lookup in the prompt."
    )
    model: str | None = about("The draft model, written like spec.model.", None, maxLength=1024, rules=_SOURCE_RULES)
    tokens: int | None = about("Tokens proposed in a step.", None, minimum=1, maximum=16)


class Message(Record):
    role: str = about("Who speaks: system, user or assistant.")
    content: str = about("What is said.")


class Check(Record):
    model_config = ruled({"has(self.prompt) != has(self.messages)": "a check has either a prompt or messages"})

    prompt: str | None = about("Text to continue.", None, minLength=1)
    messages: list[Message] | None = about("A conversation to answer.", None, minItems=1)
    contains: str = about("What the answer must contain.", minLength=1)
    max_tokens: int | None = about("The longest answer.", None, minimum=1)


class Verification(Record):
    mode: Literal["Enforce", "Warn", "Skip"] = about(
        "Enforce refuses a revision that fails, Warn only reports it, Skip does not look.", "Enforce"
    )
    max_bits_per_byte: Decimal | None = about(
        "The most that plain English may cost, such as 2.0.", None, minimum=0, pattern=_DECIMAL
    )
    max_kl: Decimal | None = about(
        "The most that the fast path may differ from the reference, such as 0.1.",
        None,
        alias="maxKL",
        minimum=0,
        pattern=_DECIMAL,
    )
    checks: list[Check] = about("Questions whose greedy answer must contain a given text.", [], maxItems=32)


class TextsFrom(Record):
    config_map_name: str = about(
        "A ConfigMap in this namespace. Each of its entries is a text.", maxLength=253, pattern="^[a-z0-9][a-z0-9.-]*$"
    )


class GatedVerification(Verification):
    """These fields are the operator's own business, so they shape no pod."""

    max_regression: Decimal | None = about(
        "A new revision gets no traffic if its bits per byte exceed the serving revision's by more than this share: "
        "0.05 is 5%. Changing it restarts nothing.",
        None,
        minimum=0,
        maximum=1,
        pattern=_SHARE,
    )
    texts_from: TextsFrom | None = about("The texts for maxRegression; by default a built-in English text.", None)


class Canary(Record):
    percent: int = about("The share of conversations that a new revision gets.", minimum=1, maximum=99)
    seconds: int | None = about(
        "How long it gets them before it is promoted. Without this, until canary is removed.",
        None,
        minimum=1,
        maximum=10**8,
    )


class Rollout(Record):
    allow_downtime: bool = about(
        "Permit taking the only replica down, for a rollout on a full cluster or for an eviction.", False
    )
    drain_seconds: int = about("How long a retiring replica may take to finish its requests.", 300, minimum=0)
    progress_deadline_seconds: int = about(
        "How long a new revision may load before it is given up. Waiting for room does not count.", 3600, minimum=1
    )
    canary: Canary | None = about(
        "Try a new revision on a share of the traffic, and roll it back on errors or a failed replica.", None
    )


class Adapter(Record):
    model_config = ruled(
        {
            "!has(self.revision) || self.source.matches('^(hf|s3|gs|az)://')": (
                "revision applies only to an adapter from the hub (hf://) or an object store"
            )
        }
    )

    # The lengths keep the longest list within the 256 KiB of a pod's annotations.
    name: str = about("The model name that clients ask for.", maxLength=128, rules=_SERVED_NAME_RULES)
    source: str = about("What PEFT saved, written like spec.model.", maxLength=512, rules=_SOURCE_RULES)
    revision: str | None = about(
        "The hub's branch, tag or commit, or a store's digest. It is pinned when the adapter is first loaded.",
        None,
        minLength=1,
        maxLength=128,
    )


class Autoscaling(Record):
    model_config = ruled({"self.minReplicas <= self.maxReplicas": "minReplicas must not exceed maxReplicas"})

    min_replicas: int = about("The fewest replicas. With 0 an idle model sleeps.", 1, stored=True, minimum=0)
    max_replicas: int = about("The most replicas.", minimum=1, maximum=1000)
    target_in_flight: int = about("Requests in flight for each replica.", 16, stored=True, minimum=1)
    idle_seconds: int = about("How long a replica must have been unneeded before it goes.", 300, stored=True, minimum=1)


class Cache(Record):
    claim_name: str = about(
        "A PersistentVolumeClaim in this namespace; ReadWriteMany if pods are on several nodes.",
        pattern="^[a-z0-9][a-z0-9.-]*$",
    )


class SecretRef(Record):
    name: str = about("The Secret's name.", minLength=1)
    key: str = about("The entry that holds the token.", "token", stored=True)


def _strings(description: str) -> Object:
    return {"description": description, "type": "object", "additionalProperties": {"type": "string"}}


def _objects(description: str, **limits: int) -> Object:
    return {"description": description, "type": "array", "items": {"type": "object", ANYTHING: True}, **limits}


# It stays plain JSON, to be merged into pods. builders/policy.py checks it.
_POD_TEMPLATE = {
    "type": "object",
    "properties": {
        "metadata": {
            "description": "Labels and annotations for the pods.",
            "type": "object",
            "properties": {"labels": _strings("Added labels."), "annotations": _strings("Added annotations.")},
        },
        "spec": {
            "description": "Fields of a pod's spec, such as tolerations, nodeSelector, volumes and imagePullSecrets.",
            "type": "object",
            ANYTHING: True,
            "properties": {
                "containers": _objects(
                    "One entry, merged into the worker container: image, resources, env, volumeMounts.", maxItems=1
                ),
                "initContainers": _objects("Init containers and sidecars."),
                "volumes": _objects("Added volumes."),
            },
        },
    },
}


class _PodFields(Record):
    model: str = about(
        "The checkpoint: hf://OWNER/NAME, pvc://CLAIM/PATH, file:///PATH inside the container, or s3://BUCKET/PATH, "
        "gs://BUCKET/PATH or az://CONTAINER/PATH with credentials from podTemplate's env or a workload identity. "
        "A path may be a GGUF file. Where there are several GGUFs, add the quantization, as in hf://OWNER/NAME:Q4_K_M.",
        maxLength=1024,
        rules=_SOURCE_RULES,
    )
    model_revision: str | None = about(
        "The hub's branch, tag or commit. Each revision of this QuantModel pins it to one commit. "
        "For an object store, the digest that inspect reported.",
        None,
        minLength=1,
        maxLength=256,
    )
    quantization: str | None = about(
        "int4, int8, nf4, fp4 or fp8 quantizes an unquantized checkpoint while loading. The other values only assert "
        "what the checkpoint holds. By default it is served as it is stored.",
        None,
        enum=["int4", "int8", "nf4", "fp4", "fp8", "bitsandbytes", "awq", "gptq", "compressed-tensors", "modelopt"],
    )
    parallelism: Parallelism = about(
        "How one replica is cut into ranks, tensor x pipeline of them. Without either, it is the smallest layout that "
        "fits accelerator.memory, or else one rank.",
        Parallelism(),
    )
    accelerator: Accelerator = about("What each rank computes on.", Accelerator(), stored={})
    engine: Engine = about("Flags of `quantserve serve`.", Engine())
    speculative: Speculative | None = about("Speculative decoding. It changes speed, never output.", None)
    verification: Verification = Verification()
    cache: Cache | None = about("Download the checkpoint once, into a volume that every pod shares.", None)
    token_secret_ref: SecretRef | None = about("The Secret that holds a hub token, for gated and private models.", None)
    pod_template: Annotated[Object, WithJsonSchema(_POD_TEMPLATE)] = about(
        "A pod template, merged into worker pods. It grants no privileges, host mounts or ServiceAccount unless the "
        "chart's workers.allow does.",
        {},
    )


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
    """What to serve, and how. Only model is required."""

    model_config = ruled(
        {
            "!has(self.modelRevision) || self.model.matches('^(hf|s3|gs|az)://')": (
                "modelRevision applies only to a model from the hub (hf://) or an object store"
            ),
            "!has(self.adapters) || !has(self.servedNames) || self.adapters.all(a, !(a.name in self.servedNames))": (
                "an adapter's name must not be among servedNames, which are the base's"
            ),
            "!has(self.parallelism) || !has(self.parallelism.pods) || self.accelerator.type == 'CPU' || "
            f"{_RANKS.format('self.parallelism')} <= self.parallelism.pods * self.accelerator.perNode": (
                "a pod would need more GPUs than accelerator.perNode; raise parallelism.pods or leave it out"
            ),
        }
    )

    verification: GatedVerification = about("What a revision must prove before it gets traffic.", GatedVerification())
    adapters: list[Adapter] = about(
        "LoRA adapters to serve on this model. Changing them restarts nothing.", [], maxItems=256, key="name"
    )
    served_names: list[ServedName] = about(
        "The names that clients ask for; by default metadata.name. NAME@NAMESPACE always works too.",
        [],
        maxItems=16,
        unique=True,
    )
    replicas: int = about(
        "Copies of the model, each a group of pods. 0 stops it. Ignored when autoscaling is set.",
        1,
        stored=True,
        minimum=0,
        maximum=1000,
    )
    rollout: Rollout = about("How replicas are replaced.", Rollout())
    autoscaling: Autoscaling | None = about(
        "Scale on requests in flight. When set, spec.replicas is neither read nor written.", None
    )

    @property
    def stopped(self) -> bool:
        return self.autoscaling is None and self.replicas == 0

    def template(self, restarted_at: str | None) -> Template:
        shared = {name: getattr(self, name) for name in _PodFields.model_fields}
        own = {name: getattr(self.verification, name) for name in Verification.model_fields}
        shared["verification"] = Verification(**own)
        return Template(**shared, drain_seconds=self.rollout.drain_seconds, restarted_at=restarted_at)
