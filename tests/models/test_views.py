"""A view, and the reader behind it, gives the rows that were asked for or refuses."""

import pytest

from quantserve.models.describe.tensors import Vector
from tests.support.checkpoints import editing_tensors, random_llama, write_checkpoint
from tests.support.encoders import gptq
from tests.support.fixtures import TINY
from tests.support.threaded_ranks import plan_for

NO_SLICES = [range(0, 8, 2), range(7, -1, -1), range(-1, 4), range(5, 3), range(4, 10**6)]


def down_proj(name, **options):
    return plan_for(TINY / name, **options).model.blocks[1].down


def test_a_view_is_taken_relative_to_its_parent():
    vector = Vector(name="bias", shape=(128,), rows=range(128))
    assert vector.take(range(10, 20)).take(range(2, 5)).rows == range(12, 15)
    with pytest.raises(IndexError):
        vector.take(range(10, 20)).take(range(5, 11))  # within the tensor, but not within the view


@pytest.mark.parametrize("span", NO_SLICES, ids=str)
def test_a_view_refuses_what_is_no_slice(span):
    matrix, vector = down_proj("base"), Vector(name="bias", shape=(128,), rows=range(128))
    for take in (matrix.take, vector.take, lambda columns: matrix.take_inputs([columns], 0)):
        with pytest.raises(IndexError, match="not a run of consecutive"):
            take(span)


@pytest.mark.parametrize("module", ["model.embed_tokens", "model.layers.0.input_layernorm"])
def test_a_bias_that_nothing_would_add_is_a_problem(tmp_path, module):
    write_checkpoint(tmp_path, random_llama(), gptq())
    with editing_tensors(tmp_path) as tensors:
        weight = tensors[f"{module}.weight"]
        tensors[f"{module}.bias"] = weight.new_ones(len(weight))
    [problem] = plan_for(tmp_path).problems
    assert problem.code == "unexpected_tensor" and f"{module}.bias" in problem.message
