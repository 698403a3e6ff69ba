"""Without a GPU, Humming's own Python runs on a pretend chip, and only its two CUDA kernels are stood in for."""

import json
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps, layout_selection
from quantserve_kernels.cuda.gpu import INTERPRETED
from quantserve_kernels.cuda.guard import SETTING, Guard
from quantserve_kernels.cuda.libraries import find_libraries, give_folders
from quantserve_kernels.cuda.packing import PackedWeight
from quantserve_kernels.weight import Codes, standard_table
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import BLOCK_SCHEMES, KINDS, SCHEMES, act_order, random_weight

pytestmark = pytest.mark.skipif(find_spec("humming") is None, reason="needs humming-kernels, of the dev extra")

T4 = SimpleNamespace(
    index=0, name="T4", is_ppu=False, sm_version=75, sm_major=7, sm_count=40, max_threads_per_sm=1024,
    max_threads_per_block=1024, max_registers_per_sm=65536, max_smem_size=65536, l2_cache_size=2**22,
    memory_bandwidth_gbps=320.0, tensorcore_tops={"float16": 65.0},
)  # fmt: skip


def unpack(words, bits, dtype):
    """compressed-tensors' words, which Humming takes as they are."""
    from compressed_tensors.compressors import unpack_from_int32

    shape = torch.Size([len(words), words.shape[1] * 32 // bits])
    return (unpack_from_int32(words, bits, shape).int() + 2 ** (bits - 1)).to(dtype)


def decode_floats(codes, exponent_bits, mantissa_bits, is_signed):
    return standard_table(Codes.E2M1 if exponent_bits == 2 else Codes.E4M3, 8)[codes.long()]


@pytest.fixture
def pretend_chip(monkeypatch):
    """`rows` has each launch's. `spoil` may change a result."""
    chip = SimpleNamespace(rows=[], spoil=lambda out: None)
    monkeypatch.delenv(SETTING)
    monkeypatch.setenv("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    for setting in "HUMMING_CACHE_DIR", "HUMMING_TMP_DIR":
        monkeypatch.setenv(setting, "")  # so that it is restored
        monkeypatch.delenv(setting)
    give_folders("humming")
    if not INTERPRETED:
        return chip
    from humming import config, device, ops, transform
    from humming.utils.weight import dequantize_weight

    def multiply(*, layer_config, inputs, weight, weight_scale, zero_point, outputs, locks, **unused):
        layer = config.LayerConfig(**json.loads(layer_config))
        rows, columns = layer.shape_n - layer.pad_shape_n, layer.shape_k - layer.pad_shape_k
        assert (
            outputs.is_contiguous() and outputs.dtype == inputs.dtype and inputs.shape[1] == columns
        )  # as its launcher

        def in_plain_order(scales):
            places = torch.arange(scales.numel()).view(layer.shape_n, -1)
            moved = transform.transform_humming_weight_scale(places, layer.should_apply_bs_on_c)
            groups = columns // (layer.weight_scale_group_size or columns)
            return scales.flatten()[moved.flatten().argsort()].view(places.shape)[:rows, :groups]

        words = weight[:rows, : columns * layer.b_dtype.num_bits // 32]
        zeros = None if zero_point is None else in_plain_order(zero_point)
        matrix = dequantize_weight(words, in_plain_order(weight_scale), zeros, None, layer.b_dtype, packed=True)
        chip.rows.append(len(inputs))
        chip.spoil(outputs.copy_(inputs.float() @ matrix.t()))

    monkeypatch.setattr(device, "_get_device_info_extension", lambda: SimpleNamespace(_DeviceInfo=lambda index: T4))
    monkeypatch.setattr(config.config, "_cuda_compiler_version", lambda compiler: (13, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext())
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(ops, "repack_weight", lambda inputs, **unused: inputs)
    monkeypatch.setattr(ops, "unpack_weight", unpack)
    monkeypatch.setattr(ops, "dequant_weight", decode_floats)
    monkeypatch.setattr(ops, "humming_gemm", multiply)
    return chip


@pytest.fixture
def start(device, poisoned, pretend_chip, monkeypatch):
    """Ops for which Humming takes so many times as long as our kernels."""
    monkeypatch.setattr("quantserve_kernels.cuda.ops.find_libraries", lambda gpu, guard: {"humming": "0.1"})
    monkeypatch.setattr(layout_selection, "_TIMED_ROWS", (1,))

    def start(slowdown):
        ops = TritonOps(device, torch.float16)
        ops.timed = []

        def timer(device, calls):
            ops.timed.append(calls)
            return slowdown if calls[0].func == ops.layout_selector.humming.method.run else 1

        ops.layout_selector._timer = timer
        return ops

    return start


def int4():
    return random_weight(SCHEMES["int4"], 16, 128)


@pytest.mark.parametrize("name", ["int4", "int4-g64-asym", "int8-asym", "w8a8", "nvfp4", "fp8-block", "act-order"])
def test_each_format_means_the_same_to_humming(start, name, caplog, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(layout_selection, "_CHECKED_ROWS", [2])
    ops, weight = start(0.5), random_weight((KINDS | BLOCK_SCHEMES).get(name, SCHEMES["int4"]), 72, 256)
    weight = act_order(weight, 200) if name == "act-order" else weight
    packed, x, bias = ops.pack(weight), strided(ops, 3, weight.shape[1]), torch.randn(72, device=ops.device)
    assert not isinstance(packed, PackedWeight), caplog.text
    assert not ops.selector._shapes  # which would keep our copy
    expected = x.float() @ weight.to(ops.device).dequantize().t()
    assert_near(ops.linear(x, packed, bias), expected + bias)
    assert_near(ops.linear(x, packed, None, ops.empty(3, 80)[:, 8:]), expected)


def test_what_it_cannot_hold_stays_ours_in_silence(start, caplog):
    ops = start(0.5)
    for scheme, rows in (SCHEMES["nf4"], 16), (BLOCK_SCHEMES["q4_k"], 16), (SCHEMES["int4"], 15):
        assert isinstance(ops.pack(random_weight(scheme, rows, 128)), PackedWeight)
    assert isinstance(ops.pack_embedding(int4()), PackedWeight)
    assert "Dropped" not in caplog.text


@pytest.mark.parametrize(("slowdown", "wins"), [(0.95, False), (0.85, True)])
def test_it_must_win_notably_and_is_timed_once(start, slowdown, wins):
    first = start(slowdown)
    assert [not isinstance(first.pack(int4()), PackedWeight) for _ in range(2)] == [wins] * 2
    second = start(2 if wins else 0.1)
    assert isinstance(second.pack(int4()), PackedWeight) != wins
    assert first.timed and not second.timed


@pytest.mark.skipif(not INTERPRETED, reason="plants a fault in the stand-in")
def test_every_kernel_and_every_weight_is_checked(start, pretend_chip, caplog):
    ops = start(0.5)
    ranges = json.loads(ops.pack(int4()).tuning)
    assert ranges[-1][1] > 10**6
    assert all(any(low < rows <= high for rows in pretend_chip.rows) for low, high, _ in ranges)

    pretend_chip.spoil = lambda out: out.neg_()
    assert isinstance(ops.pack(int4()), PackedWeight)
    pretend_chip.spoil = lambda out: out[100:].zero_()
    assert isinstance(start(0.5).pack(int4()), PackedWeight)  # though it is known to be faster
    assert caplog.text.count("Dropped kernel 'humming'") == 2


def test_a_library_that_cannot_start_is_only_dropped(start, monkeypatch, caplog):
    from quantserve_kernels.cuda import humming_layout

    def fail(device):
        raise RuntimeError("No suitable CUDA 13 environment found.")

    monkeypatch.setattr(humming_layout, "get_stream_k_locks_numel", fail)
    assert isinstance(start(0.5).pack(int4()), PackedWeight)
    assert "No suitable CUDA 13" in caplog.text


def test_it_is_found_unless_excluded(ops, monkeypatch):
    monkeypatch.setattr("quantserve_kernels.cuda.libraries.INTERPRETED", False)
    gpu = replace(ops.gpu, device=torch.device("cuda", 0))
    assert not find_libraries(gpu, Guard(gpu))
    monkeypatch.delenv(SETTING)
    assert find_libraries(gpu, Guard(gpu))["humming"].startswith("0.1.")
