"""Plan a model that embeds or reranks."""

from __future__ import annotations

from dataclasses import replace

from quantserve.errors import CheckpointError, Problem
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Head, Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.pooling.settings import PoolingSettings
from quantserve.models.pooling.spec import PoolerSpec
from quantserve.plan.plan import Plan
from quantserve.plan.tokenizer_choice import choose_tokenizer

_LAST = ("lasttoken",)


def as_language_model(config: Config) -> Config:
    """A decoder's family is known by the class that has its usual head."""
    names = config.items("architectures", str, [])
    if config.has("model_type") and all(name.endswith(("Model", "ForSequenceClassification")) for name in names):
        return config.without("architectures")
    return config


def wanted_head(settings: PoolingSettings | None) -> Head:
    if settings is None or settings.answers:
        return "language"
    return "classifier" if settings.task == "rerank" else "none"


def with_pooler(plan: Plan, model: ModelSpec, inventory: Inventory) -> ModelSpec:
    settings = plan.pooling
    assert settings is not None
    _check_options(plan)
    if settings.task == "embed":
        pooler = PoolerSpec(modes=settings.modes or _guess_modes(plan, model))
    elif settings.answers:
        pooler = _answer_pooler(plan, model, settings.answers)
    else:
        pooler = model.pooler or PoolerSpec(
            modes=_LAST, score=inventory.matrix("score", 1, model.hidden_size, quantize=False)
        )
    return replace(model, head=None, pooler=pooler)


def _guess_modes(plan: Plan, model: ModelSpec) -> tuple[str, ...]:
    pooled = "the mean of its tokens" if model.is_encoder else "its last token"
    message = (
        f"{plan.options.model} has no modules.json to say how it pools, so a text's vector is {pooled}. "
        "If it was trained otherwise, save it with sentence-transformers."
    )
    plan.warnings.append(Problem("pooling_guessed", message))
    return ("mean",) if model.is_encoder else _LAST


def _answer_pooler(plan: Plan, model: ModelSpec, answers: tuple[int | str, ...]) -> PoolerSpec:
    """Of the head it keeps only the answers' rows."""
    assert model.head is not None
    if model.logit_scale != 1 or model.logit_soft_cap:
        message = f"{plan.architecture} scales its logits, so it cannot rerank by them. Choose another model."
        raise CheckpointError.of("unsupported_architecture", message)
    rows = []
    for answer in answers:
        token = answer if isinstance(answer, int) else _token_id(plan, answer)
        if token is None or token >= model.vocab_size:
            message = f"The model has no token {answer!r:.80} to rerank by. Choose another model, or --tokenizer."
            raise CheckpointError.of("invalid_config", message)
        rows.append(model.head.take(range(token, token + 1)))
    return PoolerSpec(modes=_LAST, score=rows[0], against=rows[1] if len(rows) > 1 else None)


def _token_id(plan: Plan, name: str) -> int | None:
    tokenizer = choose_tokenizer(plan).tokenizer
    return tokenizer.token_id(name) if tokenizer else None


def _check_options(plan: Plan) -> None:
    options = plan.options
    given = {
        "--lora-modules": options.lora_modules,
        "--speculative-config": options.speculative_config,
        "--verify-checks": options.verify_checks,
    }
    for flag, value in given.items():
        if value:
            message = f"{flag} is for a model that generates text, but {options.model} {plan.task}s. Leave it out."
            plan.problems.append(Problem("invalid_option", message))
