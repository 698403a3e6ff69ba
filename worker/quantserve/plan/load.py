"""Build one rank's share of a planned model."""

from __future__ import annotations

from quantserve.collectives import Group
from quantserve.models.adapters.slots import AdapterSlots
from quantserve.models.describe.tensors import Matrix, matrices_of, views
from quantserve.models.run.loader import Loader
from quantserve.models.run.model import LanguageModel
from quantserve.models.run.read_ahead import reading_threads
from quantserve.plan.plan import Plan
from quantserve_kernels.ops import Ops

_DRAFT_OVERSHOOT = 64  # positions past the context's end, which drafted tokens may take


def load_model(plan: Plan, rank: int, ops: Ops, group: Group) -> LanguageModel:
    plan.raise_problems()
    loader = Loader(
        plan.checkpoint,
        ops,
        group,
        positions=plan.max_model_len + _DRAFT_OVERSHOOT,
        fp8_cache=plan.options.kv_cache_dtype == "fp8",
        adapters=AdapterSlots(ops, plan.slotted_adapters, plan.adapter_slots),
    )
    quantized = any(matrix.stored.resident_bits < 16 for matrix in matrices_of(plan.model.layers))
    spec = plan.ranks[rank].spec
    with reading_threads() as readers:
        loader.expect((view for view in views(spec) if isinstance(view, Matrix)), readers)  # experts come by groups
        return LanguageModel(spec, loader, may_round_head=quantized, vision=plan.vision)
