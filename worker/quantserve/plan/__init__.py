"""Know before starting: check a checkpoint's headers, and lay its model out on ranks.

Only `load`, which acts on a plan, imports torch.
"""

from quantserve.plan.layout import RankPlan
from quantserve.plan.make import make_plan
from quantserve.plan.plan import Plan

__all__ = ["Plan", "RankPlan", "make_plan"]
