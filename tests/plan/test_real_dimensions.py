"""Published models at full size: each is planned at every tensor size, and built on the meta device."""

import math
import subprocess
import sys
from collections import defaultdict
from functools import partial

import pytest
import torch

from quantserve.collectives import Group
from quantserve.models.describe.tensors import Matrix, views
from quantserve.plan.load import load_model
from quantserve_kernels.reference import ReferenceOps
from tests.support import real_sizes
from tests.support.meta import write_sparse_meta
from tests.support.threaded_ranks import plan_for

LOAD_AND_REPORT_PEAK = """
import sys, quantserve
with quantserve.Engine(sys.argv[1], device="cpu", verify=False, max_model_len=16, max_num_seqs=1, enforce_eager=True):
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


def placed_tensors(plan):
    """The stored tensors of which every element is on some rank."""
    rectangles, whole = defaultdict(set), {}
    for view in views(tuple(rank.spec for rank in plan.ranks)):
        if isinstance(view, Matrix):
            names, shape, columns = view.stored.tensors, view.stored.shape, view.columns
        else:
            names, shape, columns = frozenset([view.name]), view.shape[:1], range(1)
        rectangles[names].add((view.rows, columns))
        whole[names] = math.prod(shape)
    covered = {names: sum(len(rows) * len(columns) for rows, columns in found) for names, found in rectangles.items()}
    return {name for names in whole if covered[names] == whole[names] for name in names}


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
        assert placed_tensors(plan) == set(plan.checkpoint.tensors)
        assert max(rank.weight_bytes for rank in plan.ranks) < 1.08 * plans[1].ranks[0].weight_bytes / tensor
        model = load_model(plan, tensor - 1, ReferenceOps(torch.device("meta"), torch.bfloat16), Group())
        assert model.stack.sublayers[-1].block.down.width == plan.model.hidden_size
        assert model.head.width == model.spec.vocab_widths[-1]
    assert [rank.spec.blocks[1].width for rank in plans[2].ranks] == mlp_at_two_ranks


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_loading_the_widest_layer_peaks_under_its_weights_and_1_5_gb(tmp_path):
    weights = plan_for(real_sizes.one_layer_of_70b(tmp_path)).ranks[0].weight_bytes
    done = subprocess.run([sys.executable, "-c", LOAD_AND_REPORT_PEAK, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert weights < int(done.stdout) * 1024 < weights + 1.5e9
