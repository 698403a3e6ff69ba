"""Recorded steps, recycled memory and the thread pool."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from quantserve_kernels.activations import Activation
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.cpu.processor import ISA_VARIABLE
from tests.support.native import int32


def make_step(ops, rows, layers=6, width=64):
    """A stack of gated layers, and its input."""
    x, norm, wanted = torch.randn(rows, width), torch.ones(width), int32([rows - 1, 0])
    weights = [ops.pack_head(torch.randn(2 * width, width), may_round=True) for _ in range(layers)]

    def step():
        residual = hidden = ops.rms_norm(x, norm, 1e-5)
        for weight in weights:
            both = ops.linear(hidden, weight)
            gated = ops.activate(Activation.SILU, both[:, :width], both[:, width:])
            hidden = ops.add_rms_norm(gated, residual, norm, 1e-5)
        return ops.take_rows(hidden, wanted)[:, 3:]

    return step, x


def test_replays_follow_their_inputs_and_share_memory():
    ops = NativeOps(torch.float32, 2)
    steps = [make_step(ops, rows) for rows in (3, 200, 1, 40)]
    replays = [ops.capture(step) for step, _ in steps]
    for (step, x), replay in zip(steps * 2, replays * 2, strict=True):
        x.normal_()
        assert torch.equal(replay(), step())
    assert len({replay().untyped_storage().data_ptr() for replay in replays[1:]}) == 1


def test_a_deeper_step_needs_no_more_memory():
    def arena_bytes(layers):
        ops = NativeOps(torch.float32, 1)
        return ops.capture(make_step(ops, 16, layers)[0])().untyped_storage().nbytes()

    assert arena_bytes(40) == arena_bytes(4)


def test_a_replay_keeps_its_operands_alive():
    ops = NativeOps(torch.float32, 2)
    step = make_step(ops, 5)[0]
    wanted, replay = step(), ops.capture(step)
    del ops, step
    gc.collect()
    reused = [torch.full((size,), torch.nan) for size in (64, 320) * 50]
    assert torch.equal(replay(), wanted) and reused


def test_a_failed_recording_leaves_the_ops_usable():
    ops, x = NativeOps(torch.float32, 1), torch.ones(1, 2)
    with pytest.raises(ValueError, match="power of two"):
        ops.capture(lambda: ops.hadamard(x, 3))
    assert torch.equal(ops.hadamard(x, 1), x)


TORCH_OPS = {
    "arithmetic": lambda x: x * 2,
    "in place": lambda x: x.add_(1),
    "assignment": lambda x: x.__setitem__(0, 1.0),
    "joining": lambda x: torch.cat([x, x]),
    "gathering": lambda x: x[[1, 0]],
    "filling": lambda x: torch.zeros(2, 4),
    "reading a value": lambda x: x[0, 0].item(),
    "conversion": lambda x: x.to(torch.bfloat16),
    "a reshape that copies": lambda x: x[:, :3].reshape(-1),
    "a flatten that copies": lambda x: x[:, :3].flatten(),
    "contiguous": lambda x: x[:, :3].contiguous(),
}


@pytest.mark.parametrize("inference", [False, True])  # in which torch does not take composite ops apart
@pytest.mark.parametrize("name", TORCH_OPS)
def test_a_torch_op_in_a_recorded_step_is_an_error(name, inference):
    ops, x = NativeOps(torch.float32, 1), torch.ones(2, 4)
    with torch.inference_mode(inference), pytest.raises(RuntimeError, match="a replay would skip"):
        ops.capture(lambda: TORCH_OPS[name](ops.hadamard(x, 1)))


@pytest.mark.parametrize("inference", [False, True])
def test_views_may_be_recorded(inference):
    ops, x = NativeOps(torch.float32, 1), torch.randn(2, 8)

    def step():
        heads, _ = ops.hadamard(x, 2).float().contiguous().unflatten(1, (4, 2)).split([4, 0], 1)
        return ops.hadamard(heads.flatten(1).chunk(2, 1)[1][:, :2], 2)

    with torch.inference_mode(inference):
        assert torch.equal(ops.capture(step)(), step())


def test_recording_does_not_import_torchs_compiler():
    code = """
import sys, torch
from quantserve_kernels.cpu import NativeOps
ops = NativeOps(torch.float32, 1)
ops.capture(lambda: ops.empty(2, 2)[0])
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_activations_are_recycled_only_after_their_last_view():
    ops = NativeOps(torch.float32, 1)
    view = ops.empty(512, 512)[:, :7]
    address = view.data_ptr()
    other = ops.empty(512, 512)
    assert other.data_ptr() != address
    del view
    assert ops.empty(500, 512).data_ptr() == address


def test_threads_may_share_ops_or_have_their_own():
    shared = NativeOps(torch.float32, 3)
    steps = [make_step(ops, 30)[0] for ops in (shared, shared, NativeOps(torch.float32, 2))]

    def repeats(step, wanted):
        return all(torch.equal(step(), wanted) for _ in range(30))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(repeats, steps, [step() for step in steps]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_threads():
    step = make_step(NativeOps(torch.float32, 3), 30)[0]
    wanted = step().tolist()
    if (child := os.fork()) == 0:
        right = False
        try:
            right = step().tolist() == wanted
        finally:
            os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="watches threads through Linux's /proc")
def test_idle_threads_sleep_and_end_with_their_ops():
    def state(thread):
        with open(f"/proc/self/task/{thread}/stat") as status:
            return status.read().rpartition(")")[2].split()[0]

    def eventually(condition):
        return any(time.sleep(0.01) or condition() for _ in range(500))

    before = set(os.listdir("/proc/self/task"))
    ops = NativeOps(torch.float32, 4)
    workers = set(os.listdir("/proc/self/task")) - before
    make_step(ops, 30)[0]()
    assert len(workers) == 3 and eventually(lambda: all(state(thread) == "S" for thread in workers))
    del ops
    gc.collect()
    assert eventually(lambda: workers.isdisjoint(os.listdir("/proc/self/task")))


def test_a_path_can_be_forced(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    assert NativeOps(torch.float32, 1).processor.isa == "portable"
    monkeypatch.setenv(ISA_VARIABLE, "altivec")
    with pytest.raises(ValueError, match=r"cannot run altivec.*portable"):
        NativeOps(torch.float32, 1)
