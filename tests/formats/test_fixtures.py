"""Checkpoints that each format's own library wrote, against the logits that it gave."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantserve.checkpoint import open_checkpoint
from quantserve.formats import check_quantization, describe_weight, kv_scale_tensors, kv_scales
from quantserve.models import reference_weights
from quantserve.models.reference import run_reference
from quantserve.models.run.read_ahead import Readers
from quantserve_kernels.weight import QuantWeight
from tests.support import fixtures
from tests.support.pretend_cuda import DEVICE, pretend_cuda
from tests.support.threaded_ranks import plan_for
from tests.support.weights import assert_rectangles_match, dense, load_whole, transformers_model

TINY = Path(__file__).parents[1] / "fixtures" / "tiny"
FIXTURES = sorted(path.name for path in TINY.iterdir())


@pytest.mark.parametrize("name", FIXTURES)
def test_decoded_weights_give_the_makers_logits(name):
    checkpoint = pickle.loads(pickle.dumps(open_checkpoint(str(TINY / name))))
    assert checkpoint.problems == []
    assert check_quantization(checkpoint, None) == (None, [], [])

    model, weights = transformers_model(checkpoint)
    expected = load_file(TINY / name / "expected.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=2e-4, rtol=0)

    used = {name for weight in weights for name in weight.tensors}
    used |= {name for layer in (0, 1) for name in kv_scale_tensors(checkpoint, f"model.layers.{layer}.self_attn")}
    assert {name for name in checkpoint.tensors if "norm" not in name} == used
    for weight in weights[1:8]:
        assert_rectangles_match(weight, load_whole(weight), random.Random(0))


@pytest.mark.parametrize("name", [name for name in FIXTURES if name != "base"])
def test_a_gpu_unpacks_the_same_weights_and_is_sent_them_packed(name, monkeypatch):
    checkpoint = open_checkpoint(str(TINY / name))
    shape = 128, checkpoint.config["intermediate_size"]
    weight = describe_weight(checkpoint, "model.layers.0.mlp.down_proj", shape)
    rows, columns = range(5, 120), range(3, shape[1] - 7)
    expected = dense(weight.load(rows, columns))
    were_there = []
    move = QuantWeight.to
    monkeypatch.setattr(QuantWeight, "to", lambda own, to: were_there.append(own.codes.is_cuda) or move(own, to))
    with pretend_cuda(computes=True):
        found = dense(weight.load_onto(rows, columns, DEVICE))
        assert found.is_cuda and torch.equal(found.cpu(), expected)
    assert were_there == [True]


def test_the_reference_on_a_gpu_reads_on_several_threads(monkeypatch):
    monkeypatch.setattr(reference_weights, "_LARGE_ELEMENTS", 1)
    plan = plan_for(TINY / "awq-gemm")
    ids, truth = fixtures.expected("awq-gemm")
    with pretend_cuda(computes=True), ThreadPoolExecutor(2) as executor:
        found = run_reference(plan.checkpoint, plan.model, [ids], None, DEVICE, None, Readers(executor, 2))
    torch.testing.assert_close(found.logprobs[0], truth, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "module", "shape", "format", "group_size"),
    [
        ("base", "mlp.down_proj", (128, 384), "bfloat16", 1),
        ("gptq-dynamic", "self_attn.v_proj", (64, 128), "gptq-int8", 32),
        ("gptq-4bit-channel", "mlp.down_proj", (128, 384), "gptq-int4", 1),
        ("bnb-nf4-mixed", "self_attn.q_proj", (128, 128), "bfloat16", 1),
        ("bnb-nf4-straddle", "mlp.down_proj", (128, 300), "bitsandbytes-nf4", 4),
        ("ct-mxfp4", "mlp.down_proj", (128, 384), "compressed-tensors-mxfp4", 32),
        ("fp8-block", "mlp.down_proj", (128, 384), "fp8", 128),
        ("modelopt-mixed", "mlp.down_proj", (128, 384), "modelopt-nvfp4", 16),
        ("modelopt-mixed", "self_attn.o_proj", (128, 128), "modelopt-fp8", 1),
    ],
)
def test_each_module_is_named_for_its_own_tensors(name, module, shape, format, group_size):
    weight = describe_weight(open_checkpoint(str(TINY / name)), f"model.layers.0.{module}", shape)
    assert (weight.format, weight.group_size) == (format, group_size)


@pytest.mark.parametrize(
    ("name", "dtype", "group_size"),
    [
        ("ct-w8a8", torch.int8, None),
        ("ct-fp8-block", torch.float8_e4m3fn, 128),
        ("ct-fp8-static-kv", torch.float8_e4m3fn, None),
        ("fp8-block", torch.float8_e4m3fn, 128),
        ("modelopt-fp8", torch.float8_e4m3fn, None),
    ],
)
def test_activation_schemes_are_carried(name, dtype, group_size):
    checkpoint = open_checkpoint(str(TINY / name))
    scheme = (
        describe_weight(checkpoint, "model.layers.0.mlp.down_proj", (128, 384)).load(range(8), range(384)).activations
    )
    assert (scheme.dtype, scheme.group_size) == (dtype, group_size)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("ct-fp8-static-kv", "k_scale", "v_scale"), ("modelopt-fp8-kv", "k_proj.k_scale", "v_proj.v_scale")],
)
def test_kv_scales_are_found_under_either_name(name, key, value):
    attention, stored = "model.layers.1.self_attn", load_file(TINY / name / "model.safetensors")
    expected = stored[f"{attention}.{key}"].item(), stored[f"{attention}.{value}"].item()
    assert kv_scales(open_checkpoint(str(TINY / name)), attention) == expected
    assert kv_scales(open_checkpoint(str(TINY / "base")), attention) is None
