"""What a CUDA graph would freeze or refuse, found by tracing steps on the meta device."""

from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantserve.collectives import Group
from quantserve.engine.step import Chunk, StateSlots
from quantserve.models.describe.caches import FULL, RECURRENT
from quantserve.models.run.linear import GroupedLinear
from quantserve.models.run.loader import Loader
from quantserve.models.run.model import LanguageModel
from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.plan.capacity import Capacity
from quantserve.plan.load import load_model
from quantserve.runner.forward import Forward
from quantserve.runner.page_tables import PageTables
from quantserve.runner.rows import Rows
from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.gpu import Gpu
from tests.support.gpu_inputs import SCHEMES
from tests.support.gpu_model import TOY, random_llama
from tests.support.gpu_steps import latent_step, mamba_step, router_step, sinks_step

META = torch.device("meta")
EXPERTS = Path(__file__).parents[1] / "fixtures" / "experts"


class Hazard(Exception):
    pass


class Trace(TorchDispatchMode):
    """Records each op with its shapes and scalars. An op that needs a value fails on the meta device."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(described(op, args, kwargs))
        try:
            return op(*args, **kwargs or {})
        except (RuntimeError, NotImplementedError) as error:
            raise Hazard(f"{op} waits for the device") from error


class NoLiterals(TorchFunctionMode):
    """These copy from the host without passing through the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        indexes = function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
        by_list = indexes and any(isinstance(part, list) for part in (args[1] if type(args[1]) is tuple else args[1:2]))
        if by_list or function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            raise Hazard(f"{function.__name__} makes a host tensor")
        return function(*args, **kwargs or {})


def described(what, *arguments):
    leaves = tree_leaves(arguments)
    if any(torch.is_tensor(leaf) and not leaf.is_meta for leaf in leaves):
        raise Hazard(f"{what} takes a host tensor")
    return what, [(x.shape, x.stride(), x.storage_offset(), x.dtype) if torch.is_tensor(x) else x for x in leaves]


@dataclass(frozen=True)
class Recorder(Gpu):
    calls: list = field(default_factory=list)

    def launch(self, kernel, grid, *args, **constants):
        self.calls.append(described(kernel.fn.__name__, grid, args, constants))


class TracingOps(TritonOps):
    """Each replay traces the step afresh, and it must do just what it did when it was captured."""

    def __init__(self):
        super().__init__(META, torch.bfloat16, Recorder(META, "meta", 90, 132, 227 * 1024))
        self.replays = 0

    def trace(self, step):
        self.gpu.calls.clear()
        with NoLiterals(), Trace(self.gpu.calls):
            result = step()
        return result, list(self.gpu.calls)

    def capture(self, step):
        self.trace(step)  # as on a GPU, a first run is not recorded
        _, captured = self.trace(step)

        def replay():
            result, calls = self.trace(step)
            if calls != captured:
                raise Hazard("the step changes between runs")
            self.replays += 1
            return result

        return replay


class PackingLoader(Loader):
    """Reads a checkpoint's experts, and packs them on the CPU: the meta device has no values to pack."""

    def grouped_linear(self, *parts):
        cpu = torch.device("cpu")
        real = TritonOps(cpu, self.ops.dtype, replace(self.ops.gpu, device=cpu))
        real.bank_selector = self.ops.bank_selector
        group = Loader(self._checkpoint, real, self.group, positions=0).grouped_linear(*parts).group
        return GroupedLinear(self.ops, replace(group, banks=[on_meta(bank) for bank in group.banks]))


def on_meta(bank):
    return replace(bank, **{name: part.to(META) for name, part in vars(bank).items() if torch.is_tensor(part)})


def decode(model, ops, **settings):
    """Steps that differ in all that a graph's inputs can. Returns the kernels that decoding launched."""
    cache = {FULL: 100, RECURRENT: 4}
    capacity = Capacity(cache=cache, max_requests=4, step_chunks=4, step_tokens=16, max_model_len=400)
    tables = PageTables(capacity, META)
    for index in range(4):
        tables.extend(index, 0, range(25 * index, 25 * index + 25))
    forward = Forward(model, ops, capacity, {FULL: tables}, graphs=True, **settings)
    for streams, position in (3, 0), (4, 17), (3, 390):
        chunks = [Chunk(index, position, position + 1, [], 1) for index in range(streams)]
        states = [StateSlots(index, {0: index}) for index in range(streams)]
        forward.prepare(Rows.of(chunks, [position] * streams, states)).run()
    assert ops.replays == 3
    decoding = {what for what, _ in ops.gpu.calls if isinstance(what, str)}
    for lengths in (9, 1, 1), (2, 14), (1, 1, 3, 8):
        chunks = [Chunk(index, 40, 40 + length, [], 1) for index, length in enumerate(lengths)]
        states = [StateSlots(index, {length - 1: index}) for index, length in enumerate(lengths)]
        forward.prepare(Rows.of(chunks, [0] * sum(lengths), states)).run()
    assert ops.replays == 6
    return decoding


@pytest.mark.parametrize("name", ["int4", "nf4", "fp8"])
def test_a_decode_step_can_be_captured(name):
    ops = TracingOps()
    kernels = decode(random_llama(TOY, ops, SCHEMES[name]), ops)
    assert kernels == {"_embed", "_rms_norm", "_multiply", "_rope_and_cache", "_attend", "_combine", "_activate"}


def test_so_can_a_recurrent_model_and_its_mtp_head(tmp_path):
    pytest.importorskip("transformers", reason="transformers writes this checkpoint")
    from tests.support.tiny_models import save_tiny_model

    save_tiny_model(tmp_path, "qwen3_5")
    settings = {"language_model_only": True, "kv_cache_dtype": "fp8", "speculative_config": {"method": "mtp"}}
    ops = TracingOps()
    model = load_model(make_plan(make_options(str(tmp_path), **settings)), 0, ops, Group())
    assert {"_causal_conv", "_gated_delta", "_attend"} <= decode(model, ops)
    ops.replays = 0
    assert "_attend" in decode(model.mtp, ops, takes_hidden=True)


@pytest.mark.parametrize(("name", "more"), [("ct-w4a16-mixed", set()), ("gptq-4bit-actorder", {"_reorder"})])
def test_so_can_a_mixture_of_experts(name, more):
    ops, plan = TracingOps(), make_plan(make_options(str(EXPERTS / f"qwen3moe-{name}"), max_model_len=256))
    loader = PackingLoader(plan.checkpoint, ops, Group(), positions=400)
    kernels = decode(LanguageModel(plan.ranks[0].spec, loader, may_round_head=False), ops)
    assert {"_route", "_sort_pairs", "_multiply_grouped", "_combine_experts", *more} <= kernels


BLOCKS = {
    sinks_step: {"_attend", "_combine", "_clamped_swiglu"},
    latent_step: {"_rotate", "_cache_latent", "_attend", "_combine"},
    mamba_step: {"_causal_conv", "_selective_scan", "_rms_norm", "_activate"},
    router_step: {"_rms_norm", "_route"},
}


@pytest.mark.parametrize("block", BLOCKS)
def test_so_can_the_ops_of_other_blocks(block):
    ops = TracingOps()
    _, step = block(ops)
    ops.capture(step)()
    assert {what for what, _ in ops.gpu.calls if isinstance(what, str)} == BLOCKS[block]


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS)
def test_a_real_graph_of_them_follows_its_inputs(ops, block):
    x, step = block(ops)
    replay = ops.capture(step)
    x.normal_()
    assert torch.equal(replay(), step())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x, step: x.sum().item(), "waits for the device"),
        (lambda x, step: x[x > 0], "waits for the device"),
        (lambda x, step: x.cpu(), "waits for the device"),
        (lambda x, step: torch.ones(1).to(x.device), "host tensor"),
        (lambda x, step: torch.tensor([1.0], device=x.device), "host tensor"),
        (lambda x, step: x[[0]], "host tensor"),
        (lambda x, step: x + step, "changes between runs"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    ops, steps = TracingOps(), count()
    model, activate = random_llama(TOY, ops, SCHEMES["int4"]), ops.activate

    def faulty(activation, gate, x):
        fault(x, next(steps))
        return activate(activation, gate, x)

    ops.activate = faulty
    with pytest.raises(Hazard, match=message):
        decode(model, ops)
