"""Add the adapters to a plan, and find the base of one that was named as the model."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from quantserve.checkpoint import Checkpoint, TensorInfo, open_adapter
from quantserve.errors import CheckpointError, Problem
from quantserve.models.adapters.read import read_adapter
from quantserve.models.adapters.spec import AdapterSpec, Change
from quantserve.models.adapters.targets import EMBEDDING, HEAD, targets_of
from quantserve.models.describe.tensors import Matrix
from quantserve.options import EngineOptions
from quantserve.plan.plan import Plan

_RESERVED_RANK = 16  # as in vLLM
_PROBLEMS_SHOWN = 4  # of one adapter. That of another base has one in every module


def with_base_of_adapter(options: EngineOptions) -> EngineOptions:
    """For options whose model is an adapter."""
    adapter = open_adapter(options.model, options.revision)
    config = adapter.config
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (base and isinstance(base, str) and isinstance(revision, str | None)):
        message = f"{options.model} is an adapter that names no base. Serve its base with --lora-modules NAME=SOURCE."
        raise CheckpointError.of("invalid_config", message)
    beside = os.path.join(os.path.dirname(os.path.abspath(os.path.expanduser(options.model))), base)
    if not os.path.exists(base) and os.path.isdir(options.model) and os.path.isdir(beside):
        base = beside  # it was relative to where the training ran
    if not options.tokenizer and any(map(adapter.files.has, ("tokenizer.json", "tokenizer.model"))):
        options = replace(options, tokenizer=options.model, tokenizer_revision=adapter.commit)
    return replace(options, model=base, revision=revision)


def add_adapter(plan: Plan, name: str, source: str, revision: str | None = None) -> None:
    try:
        plan.adapters[name], warnings = match_adapter(plan, open_adapter(source, revision))
    except CheckpointError as error:
        plan.problems += about_adapter(name, error.problems)
        return
    plan.warnings += about_adapter(name, warnings)


def match_adapter(plan: Plan, checkpoint: Checkpoint) -> tuple[AdapterSpec, list[Problem]]:
    """With its warnings. Raises CheckpointError if the plan's model cannot take it."""
    adapter = read_adapter(checkpoint, plan.model)
    _check_rank(adapter, plan.options.max_lora_rank)
    warnings = list(checkpoint.warnings)
    base = checkpoint.config.get("base_model_name_or_path")
    if isinstance(base, str) and not _may_be_one_model(base, plan.options.model):
        message = (
            f"It was trained on {base!r:.200}, and is served on {plan.options.model}. "
            "Its shapes fit, but if that is not the same model, or a quantization of it, its answers will be poor."
        )
        warnings.append(Problem("other_base", message))
    return adapter, warnings


def reserve_slots(plan: Plan) -> None:
    """--enable-lora with no adapter named: room for those that come later, on every linear layer."""
    options = plan.options
    if not options.enable_lora or options.lora_modules:
        return
    rank = options.max_lora_rank or _RESERVED_RANK
    changes = {}
    for key, target in targets_of(plan.model).items():
        if isinstance(target.view, Matrix) and key not in (EMBEDDING, HEAD):
            outputs, inputs = target.shape
            changes[key] = Change(a=_stand_in(rank, inputs), b=_stand_in(outputs, rank))
    plan.reserved_adapter = AdapterSpec(checkpoint=plan.checkpoint, changes=changes)


def about_adapter(name: str, problems: list[Problem]) -> list[Problem]:
    return [Problem(each.code, f"The adapter {name}: {each.message}") for each in folded(problems)]


def folded(problems: list[Problem]) -> list[Problem]:
    distinct = list(dict.fromkeys(problems))
    shown = distinct[:_PROBLEMS_SHOWN]
    if more := len(distinct) - len(shown):
        shown[-1] = Problem(shown[-1].code, f"{shown[-1].message} It has {more} more such problems.")
    return shown


def _stand_in(*shape: int) -> TensorInfo:
    return TensorInfo("F32", shape, file="", offset=0)


def _check_rank(adapter: AdapterSpec, most: int | None) -> None:
    if most and adapter.rank > most:
        message = f"Its rank is {adapter.rank}, over --max-lora-rank {most}. Raise that, or leave it out."
        raise CheckpointError.of("adapter_rank", message)


def _may_be_one_model(first: str, second: str) -> bool:
    """Quantizations add words to a model's name. A name with no size in it, as a folder's may be, tells nothing."""
    names = [os.path.basename(name.rstrip("/")).lower() for name in (first, second)]
    if not all(re.search(r"\d[bm]\b", name) for name in names):
        return True
    ours, theirs = (set(re.split(r"[^a-z0-9.]+", name)) for name in names)
    telling = {
        word for word in ours ^ theirs if re.fullmatch(r"instruct|chat|it|coder|[a-z]*\d\.\d+[bm]?|\d+[bm]", word)
    }
    return not telling
