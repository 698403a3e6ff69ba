"""Bring a plan's weights to this machine."""

from __future__ import annotations

from dataclasses import replace

from quantserve.plan import Plan, make_plan


def fetch(plan: Plan) -> Plan:
    """The same plan over local files. It asks for the commits that were checked, since a branch may have moved."""
    options = replace(plan.options, revision=plan.checkpoint.commit)
    if plan.draft and options.speculative_config:
        speculation = replace(options.speculative_config, revision=plan.draft.checkpoint.commit)
        options = replace(options, speculative_config=speculation)
    fetched = make_plan(options, download=True)
    fetched.raise_problems()
    return fetched
