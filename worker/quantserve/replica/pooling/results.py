"""From what the engine pools to what a caller gets."""

from __future__ import annotations

import numpy as np

from quantserve.errors import InvalidRequest
from quantserve.models.pooling.settings import PoolingSettings
from quantserve.plan import Plan

_DOES = {"generate": "generates text", "embed": "embeds texts", "rerank": "reranks documents"}
_ASK_BY = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


def check_task(plan: Plan, wanted: str) -> None:
    if wanted != plan.task:
        raise InvalidRequest(
            f"This model {_DOES[plan.task]}, and cannot {wanted}. Use {_ASK_BY[plan.task]} "
            f"(Engine.{plan.task} in Python), or choose a model that {_DOES[wanted]}.",
            "model",
            "wrong_task",
        )


def choose_dimensions(plan: Plan, asked: int | None) -> int:
    assert plan.pooling is not None and plan.model.pooler is not None
    width = plan.model.hidden_size * len(plan.model.pooler.modes)
    if asked is not None and not 1 <= asked <= width:
        raise InvalidRequest(f"dimensions must be from 1 to {width}, the width of this model's vectors.", "dimensions")
    return asked or min(plan.pooling.dimensions or width, width)


def as_vectors(pooled: np.ndarray, settings: PoolingSettings, dimensions: int) -> np.ndarray:
    vectors = np.ascontiguousarray(pooled[:, :dimensions])
    return unit_vectors(vectors) if settings.normalize else vectors


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def as_scores(pooled: np.ndarray, settings: PoolingSettings) -> np.ndarray:
    """In float64, where a sigmoid still tells the best documents apart."""
    logits = pooled[:, 0].astype(np.float64)
    return np.exp(-np.logaddexp(0, -logits)) if settings.sigmoid else logits
