"""Bring a plan's weights to this machine."""

from __future__ import annotations

import logging

from quantserve.checkpoint import fetch_checkpoint
from quantserve.errors import CheckpointError, Problem
from quantserve.plan.plan import Plan

log = logging.getLogger(__name__)


def fetch_weights(plan: Plan) -> None:
    """Download the planned commits, the draft's too, and point the plan at this machine's files.

    The plan may have been made on another machine. Raises CheckpointError if it has problems, or if the files
    here are damaged or are not the planned ones. New warnings are logged, and added to the plan's.
    """
    plan.raise_problems()
    _warn(plan, fetch_checkpoint(plan.checkpoint))
    if plan.draft is None:
        return
    try:
        warnings = fetch_checkpoint(plan.draft.checkpoint)
    except CheckpointError as error:
        raise CheckpointError(_about_draft(plan.draft, error.problems)) from None
    _warn(plan, _about_draft(plan.draft, warnings))


def _warn(plan: Plan, warnings: list[Problem]) -> None:
    for warning in warnings:
        if warning not in plan.warnings:
            log.warning("%s", warning.message)
            plan.warnings.append(warning)


def _about_draft(draft: Plan, problems: list[Problem]) -> list[Problem]:
    return [Problem(each.code, f"The draft model {draft.options.model}: {each.message}") for each in problems]
