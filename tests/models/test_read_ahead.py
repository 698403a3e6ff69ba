"""Reading on threads changes no weight and no reference, whatever the order in which pieces are asked for."""

import random

import pytest
import torch

from quantserve.collectives import Group
from quantserve.errors import CheckpointError
from quantserve.models import reference_weights
from quantserve.models.describe.tensors import matrices_of
from quantserve.models.reference import run_reference
from quantserve.models.run.read_ahead import ReadAhead, reading_threads
from quantserve.options import make_options
from quantserve.plan.load import load_model
from quantserve.plan.make import make_plan
from quantserve_kernels.reference import ReferenceOps
from tests.support.checkpoints import editing_tensors
from tests.support.fixtures import TINY
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_any_order_of_reading_gives_each_pieces_own_weight():
    matrices = list(matrices_of(make_plan(make_options(TINY / "base")).model))
    halves = [matrix.take(rows) for matrix in matrices for rows in (range(8), range(8, 16))]
    asked = halves + random.Random(0).choices(halves + matrices, k=100)
    with reading_threads() as readers:
        ahead = ReadAhead(readers, halves)
        for piece in asked:
            assert torch.equal(ahead.read(piece), piece.stored.load(piece.rows, piece.columns))


def test_a_readers_error_reaches_the_caller(tmp_path):
    save_tiny_model(tmp_path, "llama")
    with editing_tensors(tmp_path) as tensors:
        name = "model.layers.1.mlp.up_proj.weight"
        tensors[name] = tensors[name].bfloat16()
        tensors[name][3, 3] = torch.nan
    plan = make_plan(make_options(tmp_path, quantization="int4"))
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj is corrupt"):
        load_model(plan, 0, ReferenceOps(torch.device("cpu"), torch.float32), Group())


@pytest.mark.parametrize("folder", [TINY / "ct-w4a16", TINY.parent / "experts" / "qwen3moe-ct-w4a16"])
def test_the_reference_of_large_matrices_is_that_of_small_ones(folder, monkeypatch):
    plan = make_plan(make_options(folder))
    prompts = [[1, 2, 3, 4, 5]]
    (plain,) = run_reference(plan.checkpoint, plan.model, prompts).logprobs
    monkeypatch.setattr(reference_weights, "_LARGE_ELEMENTS", 1)
    with reading_threads() as readers:
        (threaded,) = run_reference(plan.checkpoint, plan.model, prompts, readers=readers).logprobs
    torch.testing.assert_close(threaded, plain, atol=1e-4, rtol=0)
