"""The plan's sizes against what a rank really holds."""

import pytest
import torch

from quantserve.plan.memory import CUDA_CONTEXT_BYTES, assess_fit
from quantserve_kernels.cpu.ops import NativeOps
from tests.support.checkpoints import encode, random_llama, save
from tests.support.encoders import FORMATS
from tests.support.threaded_ranks import plan_for


@pytest.fixture(scope="module")
def llama():
    return random_llama(num_hidden_layers=1)


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_is_planned_at_the_size_that_the_cpu_packs_it_to(llama, format, tmp_path):
    stored, _, settings = encode(llama.state_dict(), format, only="down_proj")
    save(tmp_path, llama.config.to_diff_dict() | {"quantization_config": settings}, stored)
    matrix = plan_for(tmp_path).model.layers[0].sublayers[1].block.down
    packed = NativeOps(torch.bfloat16, 1).pack(matrix.stored.load(matrix.rows, matrix.columns))
    assert packed.nbytes == pytest.approx(matrix.nbytes, rel=0.07)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
@pytest.mark.parametrize(("options", "size"), [({}, 2), ({"dtype": "float32"}, 4), ({"kernels": "reference"}, 4)])
def test_floats_are_planned_in_the_type_that_is_served_and_not_the_stored_one(llama, stored, options, size, tmp_path):
    config = llama.config.to_diff_dict() | {"dtype": str(stored).removeprefix("torch.")}
    save(tmp_path, config, {name: tensor.to(stored) for name, tensor in llama.state_dict().items()})
    plan = plan_for(tmp_path, **options)
    assert plan.ranks[0].weight_bytes == pytest.approx(size * llama.num_parameters(), rel=0.01)
    assert plan.cache_value_bytes == size


@pytest.mark.parametrize(("tensor", "pipeline", "groups"), [(1, 1, 0), (2, 1, 1), (1, 2, 2), (2, 3, 4)])
def test_ranks_on_gpus_leave_room_for_nccl(tmp_path, tensor, pipeline, groups):
    model = random_llama(num_hidden_layers=3)
    save(tmp_path, model.config.to_diff_dict(), model.state_dict())
    small = {"max_num_seqs": 1, "max_model_len": 16, "enforce_eager": True, "gpu_memory_utilization": 1}
    plan = plan_for(tmp_path, tensor, pipeline, device="cuda", **small)
    taken = CUDA_CONTEXT_BYTES + groups * 2**29
    assert not assess_fit(plan, taken, 8).fits
    assert assess_fit(plan, taken + 2**26, 8).fits


def test_float32_is_refused_for_the_kernels_that_cannot_honour_it(llama, tmp_path):
    save(tmp_path, llama.config.to_diff_dict(), llama.state_dict())
    [problem] = plan_for(tmp_path, device="cuda", dtype="float32").problems
    assert "--kernels reference" in problem.message
    assert not plan_for(tmp_path, device="cuda", dtype="float32", kernels="reference").problems
