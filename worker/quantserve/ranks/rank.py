"""One rank: its device, its share of the model, and the calls that the leader makes on it in turn."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantserve.collectives import Group, rendezvous
from quantserve.engine.blocks import BLOCK_SIZE, blocks_for
from quantserve.engine.drafters import Drafter, ModelDrafter, MtpDrafter
from quantserve.engine.forward import Forward
from quantserve.engine.runner import Runner
from quantserve.engine.step import Capacity, StepResult, Work
from quantserve.errors import OptionError, OutOfMemory
from quantserve.models.reference import run_reference
from quantserve.plan import Plan
from quantserve.plan.load import load_model
from quantserve.plan.memory import CUDA_CONTEXT_BYTES, CUDA_GRAPH_BYTES
from quantserve.ranks import host
from quantserve.ranks.capacity import Room
from quantserve.sampling import Sampling
from quantserve_kernels.backends import create_ops
from quantserve_kernels.ops import Unusable


class Rank:
    def __init__(self, plan: Plan, index: int, device: str, *, neighbours: int = 1, address: str = "") -> None:
        """`neighbours` counts the ranks that share this machine's cores and memory, itself included."""
        self._plan, self._index, self._neighbours, self._address = plan, index, neighbours, address
        self._share = plan.ranks[index]
        self._last = self._share.stage == plan.pipeline - 1
        self._device = torch.device(device)
        if self._device.type == "cuda":
            _claim_gpu(self._device)
            self._free_at_start = torch.cuda.mem_get_info(self._device)[0]
        threads = max(1, host.usable_cores() // neighbours)
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        with _advising("starting the kernels", "Free the device"):
            self._ops = create_ops(plan.options.kernels, self._device, self._dtype(), threads)
        self._group = Group()

    def open_store(self) -> rendezvous.Place | None:
        if self._index:
            return None
        one_machine = self._neighbours == len(self._plan.ranks)
        place, self._store = rendezvous.open_store(self._address, one_machine=one_machine)
        return place

    def join(self, store: rendezvous.Place) -> float:
        plan = self._plan
        self._group = rendezvous.join(store, self._address, self._index, plan.tensor, plan.pipeline, self._device)
        return rendezvous.time_all_reduce(self._device)

    def reference(self, prompts: list[list[int]]) -> Any:
        """Each prompt's log-probabilities, and the first one's stream after each layer.

        Only the first rank computes them, before its weights load and while its device still has room.
        """
        if self._index:
            return None
        with _advising("computing the reference output", "Free the device, or skip verification with --no-verify"):
            truth = run_reference(self._plan.checkpoint, self._plan.model, prompts, device=self._device)
        logprobs, layers = truth.logprobs, truth.residuals.values()
        return [rows.numpy() for rows in logprobs], [layer[: len(prompts[0])].float().numpy() for layer in layers]

    def load(self, largest_step: int) -> tuple[str, int]:
        """Returns the backend's name, and how many weights it declined."""
        plan = self._plan
        with _advising("loading weights", "Raise --tensor-parallel-size, or use a checkpoint with fewer bits"):
            self._model = load_model(plan, self._index, self._ops, self._group)
            drafts_here = plan.draft is not None and self._index == len(plan.ranks) - 1
            self._draft = load_model(plan.draft, 0, self._ops, Group()) if plan.draft and drafts_here else None
            self._ops.prepare(largest_step)
        self._fallbacks = self._model.fallbacks + (self._draft.fallbacks if self._draft else 0)
        return self._ops.name, self._fallbacks

    def measure(self, wanted: Capacity) -> Room:
        plan = self._plan
        shares = [self._share, plan.draft.ranks[0]] if plan.draft and self._draft else [self._share]
        element_bytes = 1 if plan.options.kv_cache_dtype == "fp8" else self._ops.cache_dtype.itemsize
        block_bytes = sum(share.spec.kv_elements_per_token for share in shares) * element_bytes * BLOCK_SIZE
        free = self._profile(wanted) if self._device.type == "cuda" else host.available_memory() // self._neighbours
        return Room(free, block_bytes, sum(share.spec.state_bytes_per_slot for share in shares))

    def allocate(self, capacity: Capacity, runs_ahead: bool) -> None:
        remedy = "Lower --gpu-memory-utilization or --kv-cache-memory-bytes, or use --enforce-eager"
        # A CPU recording holds native kernels only: neither Gloo's collectives nor the reference's ops.
        recordable = self._device.type == "cuda" or (self._plan.tensor == 1 and not self._fallbacks)
        graphs = recordable and not self._plan.options.enforce_eager
        with _advising("allocating the KV cache and graphs", remedy):
            self._runner = self._make_runner(capacity, graphs=graphs, runs_ahead=runs_ahead)

    def launch(self, works: Sequence[Work]) -> Callable[[], StepResult] | None:
        """Only the last rank answers for a step."""
        with _advising("in a step", "Lower --gpu-memory-utilization or --max-num-batched-tokens"):
            wait = self._runner.launch(works)
        return wait if self._index == len(self._plan.ranks) - 1 else None

    def draft(self, works: Sequence[Work], length: int) -> list[list[int]] | None:
        return self._runner.drafter.draft(works, length) if self._runner.drafter else None

    def time_step(self, rows: int) -> tuple[float, float]:
        """Seconds that the target and the drafter take for so many rows. Only for use before the first request."""
        works = [Work(0, [0], 0, [0], Sampling(1, temperature=0), 1)] * rows
        began = time.perf_counter()
        if wait := self._runner.launch(works):
            wait()
        middle = time.perf_counter()
        drafts = self.draft([replace(work, start=1) for work in works], 2)
        return middle - began, (time.perf_counter() - middle) / 2 if drafts else 0.0

    def trace(self, tokens: list[int]) -> dict[int, Any]:
        """The residual stream after each of this rank's layers, computed in a cache of its own."""
        blocks = blocks_for(len(tokens))
        runner = self._make_runner(Capacity(blocks, 1, 1, len(tokens), len(tokens)), graphs=False, runs_ahead=False)
        layers = {}

        def observe(layer: int, hidden: Tensor) -> None:
            layers[layer] = hidden.float().cpu().numpy().copy()

        runner.launch([Work(0, tokens, 0, list(range(blocks)), Sampling(0), 0)], observe)
        return layers

    def _make_runner(self, capacity: Capacity, *, graphs: bool, runs_ahead: bool) -> Runner:
        plan, ops, first = self._plan, self._ops, self._share.stage == 0
        drafter: Drafter | None = None
        if plan.draft and self._draft:
            small = Forward(self._draft, ops, capacity, graphs=graphs, recurrent=plan.draft.has_recurrent_state)
            drafter = ModelDrafter(small, ops, capacity, plan.vocab_size)
        elif self._model.mtp is not None:
            head = Forward(self._model.mtp, ops, capacity, graphs=graphs, takes_hidden=True)
            drafter = MtpDrafter(head, ops, capacity, plan.vocab_size)
        recurrent = plan.has_recurrent_state
        forward = Forward(self._model, ops, capacity, graphs=graphs, recurrent=recurrent, takes_hidden=not first)
        return Runner(
            forward,
            ops,
            self._group,
            capacity.seats,
            first=first,
            last=self._last,
            runs_ahead=runs_ahead,
            drafter=drafter,
        )

    def _profile(self, wanted: Capacity) -> int:
        """Run the most demanding step there can be, and see what memory it leaves for the cache."""
        gc.collect()
        torch.cuda.empty_cache()
        # All sequences share a few blocks and one seat: only the memory matters, not the answer.
        with_drafts = min(wanted.draft_tokens + 1, wanted.step_tokens // wanted.seats, wanted.max_model_len)
        lengths = [with_drafts] * wanted.seats
        while (spare := wanted.step_tokens - sum(lengths)) and min(lengths) < wanted.max_model_len:
            lengths[lengths.index(min(lengths))] = min(min(lengths) + spare, wanted.max_model_len)
        blocks = list(range(blocks_for(max(lengths))))
        sampling = Sampling(1, top_p=0.9, logprobs=1)
        works = [Work(0, [0] * n, 0, blocks, sampling, min(n, wanted.draft_tokens + 1)) for n in lengths]
        small = replace(wanted, blocks=len(blocks), seats=1)
        with _advising("in a trial step", "Lower --max-num-batched-tokens or --max-num-seqs, or add GPUs"):
            runner = self._make_runner(small, graphs=False, runs_ahead=False)
            runner.launch(works)
        if vision := self._share.spec.vision:
            with _advising("encoding a trial image", "Lower --max-model-len, or use --language-model-only"):
                self._model.encode_image(vision.images.largest(wanted.max_model_len))
        torch.cuda.synchronize()
        # The allocator still holds the step's peak, so the driver's count includes it.
        free, total = torch.cuda.mem_get_info(self._device)
        ours = self._free_at_start - free + CUDA_CONTEXT_BYTES
        del runner
        torch.cuda.empty_cache()
        allowed = int(total * self._plan.options.gpu_memory_utilization) - ours
        return max(0, min(allowed, free) - (0 if self._plan.options.enforce_eager else CUDA_GRAPH_BYTES))

    def _dtype(self) -> torch.dtype:
        options = self._plan.options
        if options.dtype != "auto":
            return getattr(torch, options.dtype)
        if self._device.type == "cuda":
            return torch.bfloat16 if torch.cuda.get_device_capability(self._device) >= (8, 0) else torch.float16
        return torch.float32 if options.kernels == "reference" else torch.bfloat16


def _claim_gpu(device: torch.device) -> None:
    if (device.index or 0) >= torch.cuda.device_count():
        raise OptionError(
            f"This rank needs GPU {device.index or 0}, but torch {torch.__version__} sees {torch.cuda.device_count()}. "
            "Check the driver and CUDA_VISIBLE_DEVICES, use fewer ranks, or use --device cpu."
        )
    torch.cuda.set_device(device)


@contextmanager
def _advising(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise OptionError(str(error)) from None
    except (MemoryError, RuntimeError) as error:
        # Torch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(f"Out of memory {doing}. {remedy}.") from error
        raise
