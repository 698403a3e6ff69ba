"""From options to a plan, gathering every problem on the way."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from quantserve.checkpoint import open_checkpoint
from quantserve.checkpoint.names import check_prefix
from quantserve.errors import CheckpointError, Problem
from quantserve.formats import check_quantization
from quantserve.models.architectures import find_architecture, is_encoder
from quantserve.models.blocks.experts.spec import experts_by_layer
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.shared_keys import check_shared_keys
from quantserve.models.pooling.settings import read_pooling
from quantserve.options import EngineOptions, Speculation
from quantserve.plan.adapters import add_adapter, reserve_slots, with_base_of_adapter
from quantserve.plan.layout import lay_out
from quantserve.plan.plan import Plan
from quantserve.plan.pooling import as_language_model, wanted_head, with_pooler
from quantserve.plan.vocabulary import check_draft_vocabulary

_REPEATS_SHOWN = 4


def make_plan(options: EngineOptions) -> Plan:
    """A checkpoint's faults end in the plan's `problems`, and are never raised."""
    plan = _plan_model(options)
    if plan.opened is None and plan.problems[0].code == "is_adapter":
        plan = _plan_under_adapter(options)
    if plan.described is not None and plan.pooling is None:
        for name, source in options.adapter_sources.items():
            add_adapter(plan, name, source)
        reserve_slots(plan)
    return plan


def _plan_under_adapter(options: EngineOptions) -> Plan:
    try:
        plan = _plan_model(with_base_of_adapter(options))
    except CheckpointError as error:
        return Plan(options, problems=error.problems)
    if plan.described is None:
        whose = f"{options.model} is an adapter of {plan.options.model}."
        remedy = "Or serve another copy of that, with --lora-modules NAME=SOURCE."
        plan.problems = [Problem(each.code, f"{whose} {each.message} {remedy}") for each in plan.problems]
    elif plan.pooling:
        message = f"{options.model} is an adapter of a model that {plan.task}s. Merge it into that with PEFT."
        plan.problems.append(Problem("invalid_option", message))
    else:
        plan.default_adapter = options.model
        add_adapter(plan, options.model, options.model, options.revision)
    return plan


def _plan_model(options: EngineOptions) -> Plan:
    plan = Plan(options)
    try:
        _describe(plan)
    except CheckpointError as error:
        plan.problems += error.problems
    if plan.described is not None:
        _choose_length(plan)
        _place_ranks(plan)
    speculation = options.speculative_config
    if speculation and speculation.method == "draft_model":
        _plan_draft(plan, speculation)
    if plan.uses_triton and plan.dtype == "float32":
        cause = "The GPU kernels multiply 16-bit floats, so they cannot honour --dtype float32."
        plan.problems.append(Problem("invalid_option", f"{cause} Leave --dtype out, or add --kernels reference."))
    plan.problems, plan.warnings = _fold_repeats(plan.problems), _fold_repeats(plan.warnings)
    return plan


def _describe(plan: Plan) -> None:
    options = plan.options
    checkpoint = plan.opened = open_checkpoint(options.model, options.revision, options.hf_overrides)
    quantize, problems, warnings = check_quantization(checkpoint, options.quantization)
    plan.problems += [*checkpoint.problems, *problems]
    plan.warnings += [*checkpoint.warnings, *warnings]

    source = "The config made of the GGUF's keys" if checkpoint.gguf_keys else "config.json"
    config = Config(checkpoint.config, f"{source} with --hf-overrides" if options.hf_overrides else source)
    encodes = is_encoder(config)
    plan.pooling = read_pooling(checkpoint, config, is_encoder=encodes, runner=options.runner, convert=options.convert)
    if encodes and plan.pooling is None:
        message = f"{options.model} is an encoder, which cannot generate text. Serve it with --runner auto."
        raise CheckpointError.of("invalid_option", message)
    if plan.pooling and not encodes:
        config = as_language_model(config)
    architecture = find_architecture(config, checkpoint.tensors)
    plan.architecture = architecture.NAMES[0]
    check_shared_keys(config, reads_per_layer_config=getattr(architecture, "READS_PER_LAYER_CONFIG", False))
    wants_mtp = options.speculative_config is not None and options.speculative_config.method == "mtp"
    inventory = Inventory(
        checkpoint,
        quantize,
        float_bits=8 * plan.dtype_bytes,
        vision=not (options.language_model_only or plan.pooling),
        mtp=wants_mtp and not plan.pooling,
        expert_parallel=options.enable_expert_parallel,
        head=wanted_head(plan.pooling),
    )
    try:
        model = architecture.describe(config, inventory)
    except ValueError:
        if not config.problems:  # a bad value's stand-in may not fit the good ones
            raise
    if config.problems:  # the tensors were then held against made-up sizes
        raise CheckpointError(config.problems)
    if any(problem.code == "unsupported_format" for problem in problems):  # every matrix would say so again
        return
    check_prefix(checkpoint.tensors, model.embedding.stored.module)
    if plan.pooling:
        model = with_pooler(plan, model, inventory)

    inventory.report_unused()
    plan.described, plan.weights = model, inventory.weights
    plan.problems += inventory.problems
    plan.warnings += inventory.warnings
    if inventory.wants_mtp and model.mtp is None:
        message = (
            f"--speculative-config asks for the MTP head, but {options.model} holds none that quantserve runs. "
            'Use a draft model or {"method": "ngram"}.'
        )
        plan.problems.append(Problem("no_mtp_head", message))


def _choose_length(plan: Plan) -> None:
    limit = plan.model.max_positions
    trained = plan.pooling and plan.pooling.max_length
    plan.max_model_len = plan.options.max_model_len or min(trained or limit, limit)
    if plan.max_model_len > limit:
        message = (
            f"--max-model-len is {plan.max_model_len}, but this model's positions end at {limit} "
            f"(max_position_embeddings in config.json). Choose {limit} or less."
        )
        plan.problems.append(Problem("context_too_long", message))


def _place_ranks(plan: Plan) -> None:
    if plan.options.enable_expert_parallel and not experts_by_layer(plan.model):
        message = (
            f"--enable-expert-parallel (parallelism.experts in a QuantModel) has no effect: {plan.architecture} "
            "has no experts. Leave it out."
        )
        plan.warnings.append(Problem("no_experts", message))
    narrowest = min(plan.model.blocks, key=lambda block: block.most_ranks)
    runs = plan.model.uncut_runs
    limits = (
        ("--tensor-parallel-size", plan.tensor, narrowest.most_ranks, f"{narrowest.shared_units} to share"),
        ("--pipeline-parallel-size", plan.pipeline, len(runs), _stage_units(runs)),
    )
    problems = [
        Problem("invalid_layout", f"{flag} is {asked}, but there are only {most} {what}. Use 1 to {most}.")
        for flag, asked, most, what in limits
        if asked > most
    ]
    plan.problems += problems
    if not problems:
        plan.ranks = lay_out(plan.model, plan.tensor, plan.pipeline)


def _stage_units(runs: list[range]) -> str:
    together = " and ".join(f"{run[0]} to {run[-1]}" for run in runs if len(run) > 1)
    if not together:
        return "layers to share"
    return f"runs of layers to share, since layers {together} must stay on one stage"


def _plan_draft(plan: Plan, speculation: Speculation) -> None:
    options = replace(
        plan.options,
        model=speculation.model or "",
        revision=speculation.revision,
        quantization=speculation.quantization,
        hf_overrides=None,
        tokenizer=None,
        tokenizer_revision=None,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        enable_expert_parallel=None,
        max_model_len=None,
        language_model_only=True,
        speculative_config=None,
        lora_modules=(),
        runner="generate",
        convert="auto",
    )
    draft = _plan_model(options)
    if plan.options.quantization and not (speculation.quantization or draft.problems):
        # A draft pays by being small, and rounding it cannot change the output. A quantized one refuses this.
        rounded = _plan_model(replace(options, quantization=plan.options.quantization))
        draft = draft if rounded.problems else rounded
    plan.draft = draft
    draft.max_model_len = plan.max_model_len  # past its own limit a draft only guesses worse
    for found, ours in ((draft.problems, plan.problems), (draft.warnings, plan.warnings)):
        ours += [Problem(each.code, f"The draft model {options.model}: {each.message}") for each in found]
    if plan.described and draft.described:
        check_draft_vocabulary(plan, draft)


def _fold_repeats(problems: list[Problem]) -> list[Problem]:
    """A fault that every layer or expert shares is told a few times, and then counted."""
    alike = defaultdict(list)
    for problem in dict.fromkeys(problems):
        alike[problem.code, re.sub(r"\.\d+\b", ".N", problem.message)].append(problem)
    folded = []
    for (code, _), group in alike.items():
        folded += group[:_REPEATS_SHOWN]
        if more := len(group[_REPEATS_SHOWN:]):
            folded[-1] = Problem(code, f"{folded[-1].message} The same holds in {more} more places.")
    return folded
