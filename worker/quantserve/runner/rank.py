"""One rank: its device, its share of the model, and the calls that the leader makes on it in turn."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantserve.collectives import Group, rendezvous
from quantserve.engine.ranks import Loaded, ReferencePart, StepSeconds, StoreAddress
from quantserve.engine.step import Step
from quantserve.errors import OutOfMemory
from quantserve.heap import trim_heap
from quantserve.models.blocks.experts.counts import CountReader
from quantserve.models.blocks.experts.faults import Reading
from quantserve.models.blocks.experts.layer import experts_among
from quantserve.models.blocks.experts.probe import ReferenceProbe, probe_experts
from quantserve.models.reference import run_reference
from quantserve.models.run.read_ahead import reading_threads
from quantserve.plan import Plan
from quantserve.plan.capacity import Capacity
from quantserve.plan.load import load_model
from quantserve.plan.memory import CUDA_CONTEXT_BYTES, set_aside_bytes
from quantserve.runner import host
from quantserve.runner.cache_toucher import CacheToucher
from quantserve.runner.device import advising, claim_gpu, dtype_on, may_cache_in_fixed_point
from quantserve.runner.rank_adapters import RankAdapters
from quantserve.runner.read_back import Wait
from quantserve.runner.runner import Runner
from quantserve.runner.stamp import stamp_of
from quantserve.runner.trials import TRIAL_ID, heaviest_chunks, prefill, trial_capacity, trial_step, warm_up_steps
from quantserve.sampling import Sampling
from quantserve_kernels.backends import create_ops

_STEP_REMEDY = "Lower --gpu-memory-utilization or --max-num-batched-tokens"
_IN_A_STEP = advising("in a step", _STEP_REMEDY)


class Rank:
    """Implements `RankCalls`."""

    def __init__(self, plan: Plan, index: int, device: str, *, neighbours: int = 1, address: str = "") -> None:
        """`neighbours` counts the ranks that share this machine's cores and memory, itself included."""
        self.is_last = index == len(plan.ranks) - 1  # the one that answers for a step
        self._plan = plan
        self._index = index
        self._share = plan.ranks[index]
        self._neighbours = neighbours
        self._address = address
        self._device = torch.device(device)
        if self._device.type == "cuda":
            claim_gpu(self._device)
            self._free_at_start, _ = torch.cuda.mem_get_info(self._device)
        threads = max(1, host.usable_cores() // neighbours)
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        with advising("starting the kernels", "Free the device"):
            dtype, fixed_point = dtype_on(self._device, plan), may_cache_in_fixed_point(plan)
            self._ops = create_ops(plan.options.kernels, self._device, dtype, threads, fixed_point=fixed_point)
        self._group = Group()
        self._count_reader: CountReader | None = None
        self._toucher = CacheToucher(self._ops)
        self._is_allocated = False

    def open_store(self) -> StoreAddress | None:
        if self._index:
            return None
        one_machine = self._neighbours == len(self._plan.ranks)
        address, self._store = rendezvous.open_store(self._address, one_machine=one_machine)
        return address

    def join(self, store: StoreAddress) -> float:
        plan = self._plan
        self._group = rendezvous.join(store, self._address, self._index, plan.tensor, plan.pipeline, self._device)
        return rendezvous.time_all_reduce(self._device)

    def stamp(self) -> str | None:
        return stamp_of(self._plan.checkpoint)

    def reference(self, stage: int, prompts: list[list[int]], hidden: np.ndarray | None) -> ReferencePart | None:
        if self._share.stage != stage or self._share.tensor_index:
            return None
        try:
            return self._reference_on(self._device, prompts, hidden)
        except OutOfMemory:
            if self._device.type == "cpu" or not self._is_allocated:
                raise
        # A kept reference disagreed, and by now the weights and the cache fill the GPU.
        return self._reference_on(torch.device("cpu"), prompts, hidden)

    def _reference_on(self, device: torch.device, prompts: list[list[int]], hidden: np.ndarray | None) -> ReferencePart:
        spec = self._plan.model.stage(self._share.layers)
        before = None if hidden is None else torch.from_numpy(hidden)
        probe = ReferenceProbe()
        with (
            advising("computing the reference output", "Free the device, or skip verification with --no-verify"),
            reading_threads() as readers,
        ):
            found = run_reference(self._plan.checkpoint, spec, prompts, before, device, probe, readers)
        return ReferencePart(
            hidden=found.hidden.numpy(),
            logprobs=[rows.numpy() for rows in found.logprobs],
            residuals={layer: rows[: len(prompts[0])].float().numpy() for layer, rows in found.residuals.items()},
            experts=probe.readings,
            pooled=None if found.pooled is None else found.pooled.numpy(),
        )

    def load(self, most_rows: int) -> Loaded:
        plan = self._plan
        with advising("loading weights", "Raise --tensor-parallel-size, or use a checkpoint with fewer bits"):
            self._model = load_model(plan, self._index, self._ops, self._group)
            self._fallbacks = self._model.fallbacks
            self._draft_model = None
            if plan.draft and self.is_last:
                self._draft_model = load_model(plan.draft, 0, self._ops, Group())
                self._fallbacks += self._draft_model.fallbacks
            self._ops.prepare(most_rows)
        trim_heap()  # what reading freed would otherwise count as used
        return Loaded(kernels=self._ops.name, fallbacks=self._fallbacks)

    def free_memory(self, wanted: Capacity) -> int:
        if self._device.type == "cuda":
            return max(0, self._profile(wanted) - set_aside_bytes(self._plan, self._share.spec, wanted))
        return max(0, host.available_memory() - self._ops.promised_bytes()) // self._neighbours

    def allocate(self, capacity: Capacity, runs_ahead: bool) -> None:
        # A CPU recording holds native kernels only: neither Gloo's collectives nor the reference's ops.
        recordable = self._device.type == "cuda" or (self._plan.tensor == 1 and not self._fallbacks)
        graphs = recordable and not (self._plan.options.enforce_eager or self._plan.pooling)
        remedy = "Lower --gpu-memory-utilization or --kv-cache-memory-bytes, or use --enforce-eager"
        with advising("allocating the KV cache and graphs", remedy):
            self._runner = self._make_runner(capacity, graphs=graphs, runs_ahead=runs_ahead)
            if self._device.type == "cuda" and not self._plan.pooling:
                for step in warm_up_steps(capacity, self._plan.vocab_size):
                    self._launch_and_wait(self._runner, step)
        self._adapters = RankAdapters(
            self._plan,
            self._index,
            self._model.adapters,
            neighbours=self._neighbours,
            forget_steps=self._runner.forget_adapted_steps,
        )
        self._capacity = capacity
        self._is_allocated = True
        if self._ops.promised_bytes():
            self._toucher.start()

    def prepare(self, step: Step) -> Callable[[], Wait]:
        """As `Runner.prepare`."""
        with _IN_A_STEP:
            launch = self._runner.prepare(step)

        def advised_launch() -> Wait:
            with _IN_A_STEP, self._toucher:
                return launch()

        return advised_launch

    def draft(self, step: Step, length: int) -> list[list[int]]:
        with advising("drafting", _STEP_REMEDY):
            return self._runner.draft(step, length)

    def on_adapters(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._adapters, method)(*arguments, **keywords)

    def time_step(self, rows: int) -> StepSeconds:
        first = prefill(1, samples=1)
        step = trial_step(self._capacity, [0, 0], Sampling(max_tokens=1, temperature=0), [first] * rows)
        began = time.perf_counter()
        self._launch_and_wait(self._runner, step)
        target = time.perf_counter() - began

        second = Step(chunks=[first._replace(start=1, end=2)] * rows)
        self._runner.draft(Step(chunks=second.chunks[:1]), 1)  # a draft model catches up, which is not timed
        began = time.perf_counter()
        drafts = self._runner.draft(second, 2)
        draft = (time.perf_counter() - began) / 2 if drafts else 0.0
        self._launch_and_wait(self._runner, Step(ended_requests=[TRIAL_ID]))
        return StepSeconds(target=target, draft=draft)

    def trace(self, tokens: list[int]) -> dict[int, np.ndarray]:
        length = len(tokens)
        capacity = replace(trial_capacity(self._capacity, length), step_tokens=length, max_model_len=length)
        residuals = {}

        def observe(layer: int, residual: Tensor) -> None:
            residuals[layer] = residual.float().cpu().numpy().copy()

        step = trial_step(capacity, tokens, Sampling(max_tokens=0), [prefill(length, samples=0)])
        launch = self._make_runner(capacity).prepare(step, observe)
        launch()
        return residuals

    def probe_experts(self, input_scales: Mapping[int, float]) -> dict[int, Reading]:
        with advising("probing the experts", "Lower --gpu-memory-utilization, or skip verification with --no-verify"):
            return probe_experts(experts_among(self._model.stack.blocks), input_scales)

    def count_experts(self) -> None:
        if self._share.tensor_index == 0:  # all of a stage's ranks route alike
            self._count_reader = CountReader(experts_among(self._model.stack.blocks), self._device)

    def expert_counts(self) -> dict[int, np.ndarray]:
        """Unlike the other methods, it may be called on any thread and during a step."""
        return self._count_reader.read() if self._count_reader else {}

    def _make_runner(self, capacity: Capacity, *, graphs: bool = False, runs_ahead: bool = False) -> Runner:
        return Runner(
            self._model,
            self._ops,
            self._group,
            capacity,
            vocab_size=self._plan.vocab_size,
            draft_model=self._draft_model,
            graphs=graphs,
            runs_ahead=runs_ahead,
            has_adapters=self._plan.adapter_slots > 0,
            pooler=self._model.pooler,
        )

    def _launch_and_wait(self, runner: Runner, step: Step) -> None:
        launch = runner.prepare(step)
        wait = launch()
        wait()

    def _profile(self, wanted: Capacity) -> int:
        """Run the most demanding step there can be, and see what memory it leaves."""
        gc.collect()
        torch.cuda.empty_cache()
        chunks = heaviest_chunks(wanted)
        if self._plan.pooling:
            chunks = [chunk._replace(samples=0) for chunk in chunks]
        longest = max(chunk.end for chunk in chunks)
        capacity = trial_capacity(wanted, longest)
        step = trial_step(capacity, [0] * longest, Sampling(max_tokens=1, min_p=0.1, logprobs=1), chunks)
        with advising("in a trial step", "Lower --max-num-batched-tokens or --max-num-seqs, or add GPUs"):
            runner = self._make_runner(capacity)
            # Its chunks are all one request's, so only the last has log-probabilities. This stands for the others'.
            sampled = sum(chunk.samples for chunk in chunks) if self._share.spec.head else 0
            reported = self._ops.empty(sampled, self._plan.vocab_size, torch.float32)
            self._launch_and_wait(runner, step)
        if vision := self._share.spec.vision:
            with advising("encoding a trial image", "Lower --max-model-len, or use --language-model-only"):
                self._model.encode_image(vision.images.largest(wanted.max_model_len))
        torch.cuda.synchronize()
        # The allocator still holds the step's peak, so the driver's count includes it.
        free, total = torch.cuda.mem_get_info(self._device)
        ours = self._free_at_start - free + CUDA_CONTEXT_BYTES
        del runner, reported
        torch.cuda.empty_cache()
        allowed = int(total * self._plan.options.gpu_memory_utilization) - ours
        return min(allowed, free)
