"""What AutoRound's three fixtures leave out: other widths, patterns, experts, and what is refused."""

import shutil

import pytest
import torch

from quantserve.checkpoint import open_checkpoint
from quantserve.formats import check_quantization, describe_weight
from tests.support import encoders
from tests.support.checkpoints import editing_json, editing_tensors, encode, save
from tests.support.fixtures import EXPERTS, TINY, expected
from tests.support.threaded_ranks import ThreadedRanks, plan_for
from tests.support.weights import load_whole

V1, V2, AWQ = "auto_round:auto_gptq", "auto_round", "auto_round:auto_awq"
MODULE = "model.layers.0.mlp.down_proj"


def relabelled(source, folder, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "quantize_config.json").unlink(missing_ok=True)
    with editing_json(folder) as config:
        changed = config["quantization_config"] | settings
        config["quantization_config"] = {key: value for key, value in changed.items() if value is not None}
    return folder


def round_trip(folder, format, columns, **settings):
    """A matrix as it is described, and the weights that it should hold."""
    stored, truth, _ = encode({f"{MODULE}.weight": torch.randn(64, columns)}, format)
    stored.pop(f"{MODULE}.g_idx", None)
    save(folder, {"quantization_config": {"quant_method": "auto-round", **settings}}, stored)
    checkpoint = open_checkpoint(str(folder))
    assert check_quantization(checkpoint, None) == (None, [], [])
    return describe_weight(checkpoint, MODULE, (64, columns)), truth[f"{MODULE}.weight"]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("packing", [V1, V2])
def test_every_width(bits, packing, tmp_path):
    symmetric = packing == V1
    format = encoders.gptq(bits, 32, symmetric, version=1 if symmetric else 2)
    weight, truth = round_trip(tmp_path, format, 128, bits=bits, group_size=32, sym=symmetric, packing_format=packing)
    assert weight.format == f"autoround-int{bits}"
    torch.testing.assert_close(load_whole(weight), truth)


@pytest.mark.parametrize("key", [MODULE, r".*mlp\.down_proj.*", "down_proj$", "mlp"])
@pytest.mark.parametrize(("format", "packing"), [(encoders.gptq(group=128), V1), (encoders.awq(group=128), AWQ)])
def test_extra_config_gives_a_group_size_that_the_shapes_do_not(key, format, packing, tmp_path):
    # 192 columns in two groups are 96 + 96 by the checkpoint's own size, and 128 + 64 by this module's.
    extra = {"self_attn": {"group_size": 96}, key: {"group_size": 128, "bits": None}}
    weight, truth = round_trip(tmp_path, format, 192, bits=4, group_size=96, packing_format=packing, extra_config=extra)
    torch.testing.assert_close(load_whole(weight), truth)


@pytest.mark.parametrize(("name", "packing"), [("qwen3moe-awq", AWQ), ("qwen3moe-gptq-4bit", V1)])
def test_experts(name, packing, tmp_path):
    relabelled(EXPERTS / name, tmp_path, quant_method="auto-round", packing_format=packing, sym=packing == V1)
    with editing_tensors(tmp_path) as tensors:
        for order in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[order]
    ids, truth = expected(name, EXPERTS)
    assert (ThreadedRanks(plan_for(tmp_path, 2)).logprobs(ids) - truth).abs().max() < 2e-3


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("w4", {"data_type": "mx_fp", "packing_format": "auto_round:llm_compressor"}, "data_type 'mx_fp'"),
        ("w4", {"extra_config": {"mlp": {"bits": 8, "data_type": "fp8"}}}, "data_type 'fp8'"),
        ("w4", {"act_bits": 8}, "activations of 8 bits"),
        ("w4", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("w4", {"packing_format": "auto_round:mlx"}, "packing_format 'auto_round:mlx'"),
        ("w4", {"packing_format": V2}, f'Set "packing_format": "{V1}"'),
        ("w4", {"extra_config": {"(": {"bits": 8}}}, "invalid pattern"),
        ("w4", {"extra_config": {"mlp": 8}}, "must be a JSON object"),
        ("w2-asym", {"packing_format": None}, "no packing_format"),
        ("w4-asym", {"extra_config": {MODULE: {"bits": 8}}}, "8 bits in AWQ's packing"),
    ],
)
def test_refusals(name, settings, words, tmp_path):
    assert words in plan_for(relabelled(TINY / f"autoround-{name}", tmp_path, **settings)).problems[0].message


def test_a_module_that_is_left_in_floats_may_say_so(tmp_path):
    extra = {"model.layers.1.mlp.down_proj": {"bits": 16, "data_type": "float"}}
    assert plan_for(relabelled(TINY / "autoround-w4", tmp_path, extra_config=extra)).problems == []


@pytest.mark.parametrize("flag", ["auto-round", "auto_round", "int4", "int8"])
def test_the_flag_may_name_what_is_there(flag):
    assert check_quantization(open_checkpoint(str(TINY / "autoround-w4")), flag) == (None, [], [])
