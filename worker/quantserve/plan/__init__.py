"""Know before starting: check a checkpoint's headers, and lay its model out on ranks.

Only `load` and `reference`, which act on a plan, import torch.
"""

from quantserve.plan.layout import RankPlan
from quantserve.plan.make import make_plan
from quantserve.plan.plan import Plan

__all__ = ["Plan", "RankPlan", "make_plan"]
