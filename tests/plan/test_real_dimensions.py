"""Published models at full size: each is planned at every tensor size, and built on the meta device."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from quantserve.collectives import Group
from quantserve.plan.layout import lay_out
from quantserve.plan.load import load_model
from quantserve_kernels.reference import ReferenceOps
from tests.support import real_sizes
from tests.support.encoders import Format, ct_packed, fp8
from tests.support.meta import write_sparse_meta
from tests.support.placement import placed_tensors
from tests.support.real_experts import EXPERTS, LINEARS, MODELS
from tests.support.threaded_ranks import plan_for

LOAD_AND_REPORT_PEAK = """
import sys, quantserve
with quantserve.Engine(sys.argv[1], device="cpu", verify=False, max_model_len=16, max_num_seqs=1, enforce_eager=True):
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


@pytest.mark.parametrize(
    ("write", "options", "mlp_at_two_ranks"),
    [
        (real_sizes.qwen1_5_14b_gptq, {}, [54 * 128, 53 * 128]),
        (real_sizes.llama_3_8b, {"quantization": "bitsandbytes"}, [7168, 7168]),
        (real_sizes.qwen2_5_vl_72b_bnb, {}, [14784, 14784]),
        (real_sizes.qwen3_5_27b_nvfp4, MTP, [8704, 8704]),
        (partial(write_sparse_meta, kind="spinquant"), {}, [4096, 4096]),
        (partial(write_sparse_meta, kind="qlora"), {}, [4096, 4096]),
    ],
)
def test_every_tensor_is_placed(tmp_path, write, options, mlp_at_two_ranks):
    write(tmp_path)
    plans = {tensor: plan_for(tmp_path, tensor, **options) for tensor in (1, 2, 4, 8)}
    for tensor, plan in plans.items():
        assert plan.problems == []
        assert placed_tensors(plan.ranks) == set(plan.checkpoint.tensors)
        assert max(rank.weight_bytes for rank in plan.ranks) < 1.08 * plans[1].ranks[0].weight_bytes / tensor
        model = load_model(plan, tensor - 1, ReferenceOps(torch.device("meta"), torch.bfloat16), Group())
        assert model.stack.sublayers[-1].block.down.width == plan.model.hidden_size
        assert model.head.width == model.spec.vocab_widths[-1]
    assert [rank.spec.blocks[1].width for rank in plans[2].ranks] == mlp_at_two_ranks


# A model, a format that it is published in, and the modules that have that format.
RELEASES = [
    ("Granite-3.1-1B-A400M", None, LINEARS),
    ("Mixtral-8x7B", "gptq", LINEARS),
    ("Mixtral-8x7B", "awq", LINEARS),
    ("MiniMax-M2", "fp8-block", LINEARS),
    ("Qwen3-30B-A3B", "fp8-block", LINEARS),
    ("Qwen3-30B-A3B", "gptq", LINEARS),
    ("Qwen3-235B-A22B", "fp8-block", LINEARS),
    ("Qwen3-235B-A22B", "modelopt-nvfp4", LINEARS),
    ("Qwen3-Next-80B-A3B", "fp8-block", LINEARS),
    ("Qwen3.5-35B-A3B", None, LINEARS),
    ("Qwen3.5-35B-A3B", "fp8-block", LINEARS),
    ("Qwen3.5-397B-A17B", "modelopt-nvfp4", EXPERTS),
    ("GLM-4.5", "fp8-by-row", LINEARS),
    ("GLM-4.5", "fp8-block", LINEARS),
    ("GLM-4.5-Air", "int4-in-32s", LINEARS),
]
MORE_FORMATS = {
    "fp8-by-row": Format(fp8(None, "compressed-tensors").settings, fp8((1, 1 << 14), "compressed-tensors").encode),
    "int4-in-32s": ct_packed(group=32),
}


def plan_release(folder, name, tensor, by_expert):
    has_mtp = name.startswith(("GLM", "Qwen3.5", "Qwen3-Next"))
    plan = plan_for(folder, tensor, enable_expert_parallel=by_expert, **MTP if has_mtp else {})
    assert plan.problems == []
    return plan


@pytest.mark.parametrize(("name", "format", "only"), RELEASES, ids=[f"{name} {format}" for name, format, _ in RELEASES])
def test_every_expert_is_placed_by_slices_and_by_experts(tmp_path, name, format, only):
    MODELS[name].write(tmp_path, MORE_FORMATS.get(format, format), only, every_layer=False)
    for by_expert in (False, True):
        plan = plan_release(tmp_path, name, 8, by_expert)
        whole = plan.model.blocks[-1]
        for tensor in (1, 2, 4, 8):
            ranks = lay_out(plan.model, tensor, 1)
            assert placed_tensors(ranks) == set(plan.checkpoint.tensors)
            shares = [rank.spec.blocks[-1] for rank in ranks]
            if by_expert:
                assert {(len(share.held), share.width) for share in shares} == {(whole.count // tensor, whole.width)}
            else:
                assert {len(share.held) for share in shares} == {whole.count}
                assert sum(share.width for share in shares) == whole.width
            assert sum(share.down.nbytes for share in shares) == pytest.approx(whole.down.nbytes)


@pytest.mark.parametrize(
    ("name", "slices"),
    [
        ("Qwen3-30B-A3B", [256, 256, 128, 128]),
        ("Qwen3.5-35B-A3B", [64] * 8),
        ("Qwen3-235B-A22B", [256] * 4 + [128] * 4),
    ],
)
def test_widths_that_are_no_multiple_of_an_fp8_block_for_each_rank(tmp_path, name, slices):
    """Slices must be unequal or cut blocks, so the plan divides the experts unless it is told not to."""
    MODELS[name].write(tmp_path, "fp8-block", every_layer=False)
    tensor = len(slices)
    for by_expert, widths in ((False, slices), (None, [sum(slices)] * tensor)):
        plan = plan_for(tmp_path, tensor, enable_expert_parallel=by_expert, language_model_only=True)
        assert [rank.spec.blocks[-1].width for rank in plan.ranks] == widths
        model = load_model(plan, tensor - 1, ReferenceOps(torch.device("meta"), torch.bfloat16), Group())
        assert model.stack.sublayers[-1].block.down.group.shape == (plan.model.hidden_size, widths[-1])


@pytest.mark.parametrize(("name", "billions"), [("Granite-3.1-1B-A400M", 1.33), ("Mixtral-8x7B", 46.7)])
def test_with_every_layer_the_ranks_hold_the_published_number_of_weights(tmp_path, name, billions):
    MODELS[name].write(tmp_path)
    for tensor in (1, 2, 4, 8):
        held = [rank.weight_bytes for rank in plan_release(tmp_path, name, tensor, None).ranks]
        assert held == pytest.approx([2e9 * billions / tensor] * tensor, rel=0.015)


def test_an_index_as_large_as_that_of_370_000_tensors(tmp_path):
    """Qwen3.5-397B has so many in NVFP4. Blanks stand in for them, since they take long to plan."""
    MODELS["Granite-3.1-1B-A400M"].write(tmp_path, every_layer=False)
    with open(tmp_path / "model.safetensors.index.json", "a") as index:
        index.write(" " * 42_000_000)
    assert plan_for(tmp_path).problems == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_loading_the_widest_layer_peaks_under_its_weights_and_1_5_gb(tmp_path):
    weights = plan_for(real_sizes.one_layer_of_70b(tmp_path)).ranks[0].weight_bytes
    done = subprocess.run([sys.executable, "-c", LOAD_AND_REPORT_PEAK, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert weights < int(done.stdout) * 1024 < weights + 1.5e9
