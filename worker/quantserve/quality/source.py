"""Which matrices of an unquantized checkpoint are to be quantized, and what they are called once they are."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from quantserve.errors import CheckpointError, OptionError
from quantserve.formats.dense import DenseWeight
from quantserve.formats.on_load import QuantizedOnLoad
from quantserve.models.blocks.experts.spec import ExpertsSpec, experts_by_layer
from quantserve.models.describe.model import ModelSpec
from quantserve.plan import Plan, make_plan
from quantserve.plan.tokenizer_choice import choose_tokenizer
from quantserve.text.tokenizer import has_tokenizer

_EMBEDDINGS = ("model.embed_tokens", "model.language_model.embed_tokens")
HEAD = "lm_head"
FUSED_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<name>gate_up_proj|down_proj)\.(?P<index>\d+)")
_MAY_BE_UNFUSED = ("Qwen3_5MoeForConditionalGeneration",)  # transformers reads their experts in either form


@dataclass(frozen=True, kw_only=True)
class Source:
    plan: Plan
    matrices: dict[str, DenseWeight]  # by module
    experts: frozenset[str]  # the routed experts among them
    embedding: str | None  # if it is among them
    other_tokenizer: Path | None  # the folder of --tokenizer, whose files replace the model's own

    @property
    def model(self) -> ModelSpec:
        return self.plan.model


def describe_source(plan: Plan, *, with_embeddings: bool) -> Source:
    """The matrices are those that `--quantization` takes."""
    checkpoint = plan.checkpoint
    if plan.default_adapter:
        raise OptionError(f"{plan.default_adapter} is an adapter. Quantize its base, and serve the adapter over that.")
    if checkpoint.gguf_keys is not None or not checkpoint.files.has("config.json"):
        raise _unsupported(plan, "is not in transformers' layout. Name the model that it was made from")
    if not all(isinstance(weight, DenseWeight) for weight in plan.weights.values()):
        raise _unsupported(plan, "is quantized already. Name the model that it was made from")
    on_load = make_plan(replace(plan.options, quantization="int8"))
    on_load.raise_problems()
    modules = [module for module, weight in on_load.weights.items() if isinstance(weight, QuantizedOnLoad)]
    tables = _embedding_and_head(plan) if with_embeddings else []
    weights = {module: plan.weights[module] for module in modules + tables}
    return Source(
        plan=plan,
        matrices={module: weight for module, weight in weights.items() if isinstance(weight, DenseWeight)},
        experts=frozenset(module for spec in experts_by_layer(plan.model).values() for module in _experts(plan, spec)),
        embedding=tables[0] if tables else None,
        other_tokenizer=_other_tokenizer(plan),
    )


def _other_tokenizer(plan: Plan) -> Path | None:
    if not plan.options.tokenizer:
        return None
    choice = choose_tokenizer(plan)
    if choice.template_folder is None or not has_tokenizer(choice.folder):  # it is inside a GGUF
        raise OptionError(f"--tokenizer {plan.options.tokenizer} has no files to copy. Name one with a tokenizer.json.")
    return choice.folder


def _embedding_and_head(plan: Plan) -> list[str]:
    """They are the same module if they are tied."""
    assert plan.model.embedding and plan.model.head
    embedding, head = plan.model.embedding.stored.module, plan.model.head.stored.module
    if embedding not in _EMBEDDINGS or head not in (HEAD, embedding):
        found = f"{embedding} and {head}"
        raise OptionError(f"--quantize-embeddings needs {_EMBEDDINGS[0]} and {HEAD}, not {found}. Leave it out.")
    return [embedding, head]


def _experts(plan: Plan, spec: ExpertsSpec) -> list[str]:
    stored = [matrix.stored for view in (spec.gate, spec.up, spec.down) if view for matrix in view]
    for weight in stored:
        if weight.tensors != {f"{weight.module}.weight"} and plan.architecture not in _MAY_BE_UNFUSED:
            cause = f"holds a layer's experts in one tensor ({min(weight.tensors)})"
            remedy = "Serve it with --quantization, which needs no folder"
            raise _unsupported(plan, f"{cause}, which quantize cannot write for this family. {remedy}")
    return [weight.module for weight in stored]


def _unsupported(plan: Plan, why: str) -> CheckpointError:
    return CheckpointError.of("unsupported_format", f"{plan.checkpoint.name} {why}.")
