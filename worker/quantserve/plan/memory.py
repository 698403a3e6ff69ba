"""What a plan's caches cost, whether it fits its devices, and the smallest layout that would."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from quantserve.errors import Problem
from quantserve.models.describe.caches import BLOCK_SIZE, FULL, RECURRENT, CacheKind
from quantserve.models.describe.model import ModelSpec
from quantserve.plan.capacity import (
    DECODE_GRAPH_ROWS,
    GRAPH_ROWS,
    CacheCosts,
    Capacity,
    fit_capacity,
    needed_context,
    wanted_capacity,
)
from quantserve.plan.layout import RankPlan, lay_out
from quantserve.plan.plan import Plan

CUDA_CONTEXT_BYTES = 512 * 2**20  # about what CUDA itself holds before we can measure
DRAFT_STATE_SLOTS = 2  # a draft model's state after a request's known tokens, and after its guesses

_CUDA_GRAPH_BYTES = 512 * 2**20
_NCCL_GROUP_BYTES = 512 * 2**20  # an allowance for one communicator's buffers; `serve` measures them
_STATE_BYTES = 4  # recurrent state is float32
_COUNT_BYTES = 4  # of a token's count for penalties
_CPU_BYTES_A_LOGIT = 8
_GPU_BYTES_A_LOGIT = 16  # the logits, and the copies that sampling and log-probabilities make
_GRAPH_BYTES_A_LOGIT = 12  # the logits, and the copies that top-p and gathering them from shards make
_MOST_DEVICES = 64


@dataclass(frozen=True, kw_only=True)
class Fit:
    device_memory: int
    capacity: Capacity
    needed_tokens: int
    smallest_layout: tuple[int, int] | None  # tensor, pipeline

    @property
    def fits(self) -> bool:
        return self.capacity.max_model_len >= self.needed_tokens

    @property
    def cache_tokens(self) -> int:
        return self.capacity.cache_tokens


def kv_bytes_per_token(plan: Plan, spec: ModelSpec) -> int:
    paged = [elements for kind, elements in spec.cache_elements.items() if not kind.recurrent]
    return sum(paged) * plan.cache_value_bytes


def state_bytes(spec: ModelSpec) -> int:
    return spec.cache_elements.get(RECURRENT, 0) * _STATE_BYTES


def cache_costs(plan: Plan, ranks: list[RankPlan]) -> list[CacheCosts]:
    costs = []
    for rank in ranks:
        groups: Counter[CacheKind] = Counter()
        for kind, elements in rank.spec.cache_elements.items():
            if kind.recurrent:
                groups[kind] = state_bytes(rank.spec)
                continue
            slides = kind.window is not None and kind.window < plan.max_model_len
            slides = slides and not plan.model.needs_whole_prompts
            groups[kind if slides else FULL] += elements * plan.cache_value_bytes * BLOCK_SIZE
        draft_state = 0
        if draft := _draft_on(plan, rank, ranks):
            # It may fall any way behind its target, so it needs pages that no window frees.
            groups[FULL] += kv_bytes_per_token(plan, draft.spec) * BLOCK_SIZE
            draft_state = DRAFT_STATE_SLOTS * state_bytes(draft.spec)
        costs.append(CacheCosts(groups=dict(groups), draft_state=draft_state))
    return costs


def wanted_by(plan: Plan, costs: list[CacheCosts]) -> Capacity:
    """The capacity that a plan would have if memory were no limit."""
    image_tokens = 0
    if plan.vision and plan.model.looks_ahead:
        image_tokens = plan.vision.images.most_tokens
    return wanted_capacity(
        plan.options,
        plan.max_model_len,
        costs,
        image_tokens=image_tokens,
        short_context=plan.model.short_context,
        whole_prompts=plan.model.needs_whole_prompts,
        has_streams=plan.pooling is None,
    )


def set_aside_bytes(plan: Plan, spec: ModelSpec, wanted: Capacity) -> int:
    """What a GPU allocates beside its cache, and no trial step shows: graphs, and the counts for penalties."""
    if plan.options.device == "cpu":
        return 0
    graphs = 0
    if not (plan.options.enforce_eager or plan.pooling):
        activations = min(wanted.most_rows, GRAPH_ROWS) * spec.workspace_elements * plan.dtype_bytes
        graphs = _CUDA_GRAPH_BYTES + activations  # the graphs' pool has its own copy of them
        if spec.head:
            graphs += min(wanted.step_chunks, DECODE_GRAPH_ROWS) * spec.vocab_size * _GRAPH_BYTES_A_LOGIT
    counts = wanted.max_requests * spec.vocab_size * _COUNT_BYTES if spec.head else 0
    return graphs + counts


def assess_fit(plan: Plan, device_memory: int, devices_per_node: int) -> Fit:
    return Fit(
        device_memory=device_memory,
        capacity=_estimate_capacity(plan, plan.ranks, device_memory),
        needed_tokens=needed_context(plan.options, plan.max_model_len),
        smallest_layout=_smallest_layout(plan, device_memory, devices_per_node),
    )


def fit_problem(plan: Plan, fit: Fit) -> Problem:
    remedy = "Use larger devices, a shorter --max-model-len or a more quantized checkpoint"
    if plan.options.kv_cache_memory_bytes:
        remedy = f"Change --kv-cache-memory-bytes. {remedy}"
    if fit.smallest_layout:
        remedy = "Use --tensor-parallel-size {} --pipeline-parallel-size {}".format(*fit.smallest_layout)
    weights = format_bytes(max(rank.weight_bytes for rank in plan.ranks))
    usable = format_bytes(fit.device_memory)
    if plan.options.device != "cpu":
        usable = f"{plan.options.gpu_memory_utilization:.0%} of {usable}"
    return Problem(
        "does_not_fit",
        f"The model does not fit: a rank's weights take up to {weights} of {usable}, which leaves cache for "
        f"{fit.capacity.max_model_len} tokens where {fit.needed_tokens} are needed. {remedy}.",
    )


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _smallest_layout(plan: Plan, device_memory: int, devices_per_node: int) -> tuple[int, int] | None:
    """Tensor ranks stay within a node. Beyond it, stages serve better."""
    model = plan.model
    needed = needed_context(plan.options, plan.max_model_len)
    fewest = max(model.weight_bytes // device_memory, 1)
    for devices in range(fewest, _MOST_DEVICES + 1):
        for tensor in range(min(devices, devices_per_node, model.most_tensor_ranks), 0, -1):
            pipeline, left_over = divmod(devices, tensor)
            if left_over or pipeline > len(model.uncut_runs):
                continue
            ranks = lay_out(model, tensor, pipeline)
            if _estimate_capacity(plan, ranks, device_memory).max_model_len >= needed:
                return tensor, pipeline
    return None


def _estimate_capacity(plan: Plan, ranks: list[RankPlan], device_memory: int) -> Capacity:
    """What `serve` would decide, if its ranks measured the memory that we expect them to."""
    options = plan.options
    costs = cache_costs(plan, ranks)
    wanted = wanted_by(plan, costs)
    usable = device_memory
    if options.device != "cpu":
        usable = int(device_memory * options.gpu_memory_utilization) - CUDA_CONTEXT_BYTES
        usable -= _nccl_groups(ranks) * _NCCL_GROUP_BYTES
    free_bytes = []
    for rank in ranks:
        taken = rank.weight_bytes + _workspace_bytes(plan, rank.spec, wanted) + set_aside_bytes(plan, rank.spec, wanted)
        taken += rank.spec.rope_bytes(plan.max_model_len)
        # Tensor ranks each hold one of an adapter's two factors whole.
        taken += plan.adapter_bytes * len(rank.layers) // len(plan.model.layers)
        if draft := _draft_on(plan, rank, ranks):
            taken += draft.weight_bytes
        free_bytes.append(usable - taken)
    return fit_capacity(wanted, costs, free_bytes, options)


def _nccl_groups(ranks: list[RankPlan]) -> int:
    """The most that a rank is in: one of all ranks, and with stages, its own stage's and one for each neighbour."""
    stages = ranks[-1].stage + 1
    if len(ranks) == 1:
        return 0
    if stages == 1:
        return 1
    neighbours = min(stages - 1, 2)
    return 1 + neighbours if len(ranks) == stages else 2 + neighbours


def _workspace_bytes(plan: Plan, spec: ModelSpec, wanted: Capacity) -> int:
    """An estimate of the largest step's activations and logits."""
    tokens = min(wanted.most_rows, wanted.max_requests * wanted.max_model_len)
    activations = tokens * spec.workspace_elements * plan.dtype_bytes
    if not spec.head:
        return activations
    logit_bytes = _CPU_BYTES_A_LOGIT if plan.options.device == "cpu" else _GPU_BYTES_A_LOGIT
    return activations + wanted.step_chunks * spec.vocab_size * logit_bytes


def _draft_on(plan: Plan, rank: RankPlan, ranks: list[RankPlan]) -> RankPlan | None:
    """A draft model runs whole on the last rank."""
    if plan.draft and plan.draft.ranks and rank is ranks[-1]:
        return plan.draft.ranks[0]
    return None
