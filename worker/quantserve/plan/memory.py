"""Whether a plan fits its devices, and the smallest layout that would."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.errors import Problem
from quantserve.models.describe.model import ModelSpec
from quantserve.plan.layout import RankPlan, lay_out
from quantserve.plan.plan import Plan

CUDA_GRAPH_BYTES = 512 * 2**20  # set aside for CUDA graphs, which are captured after the cache is sized
CUDA_CONTEXT_BYTES = 512 * 2**20  # about what CUDA itself holds before we can measure
_CPU_BYTES_A_LOGIT = 8
_GPU_BYTES_A_LOGIT = 32  # there top-p sorts them
_MOST_DEVICES = 64
_USEFUL_CONTEXT = 4096  # without --max-model-len the context shrinks to the cache, but less than this is no fit
_USUAL_STEP_TOKENS = 2048


@dataclass(frozen=True)
class Fit:
    device_memory: int
    cache_tokens: int  # on the rank that has room for the fewest
    needed_tokens: int
    smallest_layout: tuple[int, int] | None  # tensor, pipeline

    @property
    def fits(self) -> bool:
        return self.cache_tokens >= self.needed_tokens


def kv_bytes_per_token(plan: Plan, elements: int) -> int:
    return elements * (1 if plan.options.kv_cache_dtype == "fp8" else plan.dtype_bytes)


def assess_fit(plan: Plan, device_memory: int, devices_per_node: int) -> Fit:
    needed = plan.options.max_model_len or min(plan.max_model_len, _USEFUL_CONTEXT)
    budget = int(device_memory * plan.options.gpu_memory_utilization)
    if plan.options.device != "cpu":
        budget -= CUDA_CONTEXT_BYTES + (0 if plan.options.enforce_eager else CUDA_GRAPH_BYTES)
    smallest = _smallest_layout(plan, budget, needed, devices_per_node)
    return Fit(device_memory, _cache_tokens(plan, plan.ranks, budget), needed, smallest)


def fit_problem(plan: Plan, fit: Fit) -> Problem:
    remedy = "Use larger devices, a shorter --max-model-len or a more quantized checkpoint"
    if plan.options.kv_cache_memory_bytes:
        remedy = f"Change --kv-cache-memory-bytes. {remedy}"
    if fit.smallest_layout:
        remedy = "Use --tensor-parallel-size {} --pipeline-parallel-size {}".format(*fit.smallest_layout)
    return Problem(
        "does_not_fit",
        f"The model does not fit: a rank's weights take up to {format_bytes(max(r.weight_bytes for r in plan.ranks))} "
        f"of {plan.options.gpu_memory_utilization:.0%} of {format_bytes(fit.device_memory)}, which leaves cache for "
        f"{fit.cache_tokens} tokens where {fit.needed_tokens} are needed. {remedy}.",
    )


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _smallest_layout(plan: Plan, budget: int, needed_tokens: int, devices_per_node: int) -> tuple[int, int] | None:
    """Tensor ranks stay within a node. Beyond it, stages serve better."""
    model = plan.model
    total = model.weight_bytes + needed_tokens * kv_bytes_per_token(plan, model.kv_elements_per_token)
    for devices in range(max(total // max(budget, 1), 1), _MOST_DEVICES + 1):
        for tensor in range(min(devices, devices_per_node, model.most_tensor_ranks), 0, -1):
            pipeline, left_over = divmod(devices, tensor)
            if left_over or pipeline > len(model.layers):
                continue
            if _cache_tokens(plan, lay_out(model, tensor, pipeline), budget) >= needed_tokens:
                return tensor, pipeline
    return None


def _cache_tokens(plan: Plan, ranks: list[RankPlan], budget: int) -> int:
    draft = plan.draft.ranks if plan.draft else []
    room = []
    for rank in ranks:
        held = [rank, *draft] if rank.spec.head else [rank]  # a draft runs beside the head
        free = (
            budget - _workspace_bytes(plan, rank.spec) - sum(r.weight_bytes + r.spec.state_bytes_per_slot for r in held)
        )
        per_token = kv_bytes_per_token(plan, sum(r.spec.kv_elements_per_token for r in held))
        cache = plan.options.kv_cache_memory_bytes or max(free, 0)
        if cache > free:
            room.append(0)
        elif per_token:
            room.append(cache // per_token)
    return min(room, default=plan.max_model_len)


def _workspace_bytes(plan: Plan, spec: ModelSpec) -> int:
    """An estimate of the largest step's activations and logits."""
    tokens = plan.options.max_num_batched_tokens or min(plan.max_model_len, _USUAL_STEP_TOKENS)
    activations = tokens * spec.workspace_elements * plan.dtype_bytes
    drafts = plan.options.speculative_config.num_speculative_tokens if plan.options.speculative_config else 0
    samples = min(plan.options.max_num_seqs * (drafts + 1), tokens) if spec.head else 0
    logit_bytes = _CPU_BYTES_A_LOGIT if plan.options.device == "cpu" else _GPU_BYTES_A_LOGIT
    return activations + logit_bytes * samples * spec.vocab_size
