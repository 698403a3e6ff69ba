"""What cannot be computed rightly is refused by name, and harmless differences change nothing."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from quantserve.checkpoint import open_checkpoint
from quantserve.errors import CheckpointError
from quantserve.formats import check_quantization, describe_weight
from tests.support.checkpoints import editing_json, editing_tensors
from tests.support.threaded_ranks import plan_for
from tests.support.weights import load_whole

TINY = Path(__file__).parents[1] / "fixtures" / "tiny"
MODULE, SHAPE = "model.layers.0.mlp.down_proj", (128, 384)
FAMILIES = ["gptq-dynamic", "awq-gemm", "bnb-nf4-double", "bnb-int8", "ct-w4a16-asym", "ct-fp8-block", "ct-nvfp4"]
FAMILIES += ["fp8-block", "modelopt-mixed"]


@pytest.fixture
def copy(tmp_path):
    def copy(name, **settings):
        folder = Path(shutil.copytree(TINY / name, tmp_path / name))
        if settings:
            (folder / "quantize_config.json").unlink(missing_ok=True)
            with editing_json(folder) as config:
                config.setdefault("quantization_config", {}).update(settings)
        return folder

    return copy


def decode(folder):
    checkpoint = open_checkpoint(str(folder))
    if problems := check_quantization(checkpoint, None)[1]:
        raise CheckpointError(problems)
    return load_whole(describe_weight(checkpoint, MODULE, SHAPE))


def transform(location):
    return {"config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("gptq-4bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-4bit", {"checkpoint_format": "gptq_p"}, "gptq_p"),
        ("gptq-4bit", {"checkpoint_format": "BitBLAS"}, "bitblas"),
        ("gptq-4bit", {"is_marlin_format": True}, "marlin"),
        ("gptq-4bit", {"pack_dtype": "int16"}, "int16"),
        ("gptq-4bit", {"rotation": "hadamard"}, "rotation 'hadamard'"),
        ("gptq-4bit", {"quant_method": "hqq"}, "hqq"),
        ("gptq-4bit", {"dynamic": {"+:(": {}}}, "invalid pattern"),
        ("awq-gemm", {"version": "gemv_fast"}, "GEMV_FAST"),
        ("awq-gemm", {"bits": 3}, "3 bits"),
        ("ct-w4a16", {"format": "marlin-24"}, "marlin-24"),
        ("ct-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        *(
            ("ct-w4a16", {"transform_config": transform(at)}, "hadamard")
            for at in ("input", "output", "q_attn", "k_cache")
        ),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt-mixed", {"quantized_layers": {MODULE: {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ("base", {"quant_method": "awq"}, "not quantized"),
    ],
)
def test_unsupported_settings_are_named(name, settings, words, copy):
    assert words in plan_for(copy(name, **settings)).problems[0].message


def test_a_transform_that_is_folded_into_the_weights_needs_nothing(copy):
    assert torch.equal(decode(copy("ct-w4a16", transform_config=transform("weight_input"))), decode(TINY / "ct-w4a16"))


def test_a_scale_for_activations_does_not_make_a_float_module_quantized(copy):
    folder = copy("base")
    with editing_tensors(folder) as tensors:
        tensors[f"{MODULE}.input_scale"] = torch.tensor(0.1)
    assert plan_for(folder).problems == []
    assert torch.equal(decode(folder), decode(TINY / "base"))


def state_with(**changes):
    state = {"quant_type": "nf4", "blocksize": 64, "shape": SHAPE} | changes
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "suffix", "value", "words"),
    [
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(384), "pre_quant_scale"),
        ("ct-w4a16", "R4_input.weight", torch.eye(32), "R4_input"),
        ("base", "weight_scale", torch.ones(128, 1), "extra tensor .*weight_scale"),
        ("base", "weight", torch.zeros(128, 48, dtype=torch.uint32), "unknown layout"),
        ("fp8-block", "weight", torch.zeros(SHAPE, dtype=torch.float8_e5m2), "F8_E5M2"),
        ("fp8-block", "weight_scale_inv", torch.ones(2, 3), "weight_scale_inv is F32"),
        ("fp8-block", "weight_scale_inv", torch.full((1, 3), torch.nan), "NaN"),
        ("ct-nvfp4", "weight_global_scale", torch.zeros(1), "global scale"),
        ("ct-w3a16", "weight_packed", torch.zeros(128, 39, dtype=torch.int32), "weight_packed is I32"),
        ("gptq-4bit", "g_idx", torch.full((384,), 6, dtype=torch.int32), "g_idx is corrupt"),
        ("gptq-4bit", "g_idx", torch.full((384,), -1, dtype=torch.int32), "g_idx is corrupt"),
        ("bnb-int8", "weight_format", torch.tensor(2, dtype=torch.uint8), "tiled layout"),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", state_with(shape=[384, 128]), r"shape \[384, 128\]"),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", state_with(blocksize=128), "blocksize"),
        ("bnb-nf4-double", "weight.quant_state.bitsandbytes__nf4", state_with(), "nested_offset"),
    ],
)
def test_an_odd_tensor_is_named(name, suffix, value, words, copy):
    folder = copy(name)
    with editing_tensors(folder) as tensors:
        tensors[f"{MODULE}.{suffix}"] = value
    with pytest.raises(CheckpointError, match=words):
        decode(folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_tensor_that_goes_missing_or_changes_shape_is_named_or_was_not_needed(name):
    checkpoint = open_checkpoint(str(TINY / name))
    intact, whole = checkpoint.tensors, decode(TINY / name)
    for tensor in describe_weight(checkpoint, MODULE, SHAPE).tensors:
        info = intact[tensor]
        for changed in (None, info.view(info.numel + 1), info.view(2, 1, info.numel), info.view(0, 0)):
            checkpoint = open_checkpoint(str(TINY / name))
            checkpoint.tensors = {key: value for key, value in (intact | {tensor: changed}).items() if value}
            try:
                assert torch.equal(load_whole(describe_weight(checkpoint, MODULE, SHAPE)), whole)
            except CheckpointError as error:
                assert (tensor if changed is None else MODULE) in str(error)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_value_in_the_settings_gives_the_right_weights_or_a_refusal(name, copy):
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            if key not in ("meta", "quantized_layers", "checkpoint_format"):
                yield node, key
                yield from places(node[key]) if isinstance(node[key], dict | list) else ()

    folder, whole, rng = copy(name), decode(TINY / name), random.Random(name)
    config = json.loads((folder / "config.json").read_text())
    for node, key in list(places(config["quantization_config"])):
        original = node[key]
        for node[key] in rng.sample([None, True, -1, 0, 7, 2.5, "", "re:(", "64", [], [[1]], {}, {"a": 1}], 3):
            (folder / "config.json").write_text(json.dumps(config))
            try:
                assert torch.equal(decode(folder), whole), (key, node[key])
            except CheckpointError as error:
                assert error.problems
        node[key] = original


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", [*FAMILIES, "gptq-v2-asym"])
def test_a_bom_crlf_and_capitals_change_nothing(name, encoding, copy):
    def capitals(pairs):
        keys = ("quant_method", "version", "format", "checkpoint_format", "type", "strategy", "bnb_4bit_quant_type")
        return {key: value.upper() if key in keys and value else value for key, value in pairs}

    folder = copy(name)
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text(), object_pairs_hook=capitals), indent=2)
        file.write_text(text, encoding, newline="\r\n")
    plan = plan_for(folder)
    assert (plan.problems, plan.warnings, plan.formats) == ([], [], plan_for(TINY / name).formats)
    assert torch.equal(decode(folder), decode(TINY / name))


@pytest.mark.parametrize("name", ["gptq-v2-asym", "modelopt-nvfp4", "awq-gemm"])
def test_settings_may_be_in_a_side_file_alone(name, copy):
    folder = copy(name)
    with editing_json(folder) as config:
        del config["quantization_config"]
    if name == "awq-gemm":
        (folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}')
    assert plan_for(folder).warnings == []
    assert torch.equal(decode(folder), decode(TINY / name))


def test_two_files_that_disagree_about_the_zero_points_are_refused(copy):
    folder = copy("gptq-v2-asym")
    with editing_json(folder, "quantize_config.json") as settings:
        settings["checkpoint_format"] = "gptq"
    with pytest.raises(CheckpointError, match=r"gptq_v2 in config\.json and gptq in quantize_config\.json"):
        decode(folder)


def test_a_wrong_exclusion_list_is_only_a_warning(copy):
    folder = copy("awq-gemm", modules_to_not_convert=["down_proj"])
    assert [warning.code for warning in plan_for(folder).warnings] == ["exclusion_list_disagrees"]
    assert torch.equal(decode(folder), decode(TINY / "awq-gemm"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gptq-4bit", {"bits": 4, "group_size": 64}),
        ("awq-gemm", {"w_bit": 4, "zero_point": True}),
        ("fp8-block", {"activation_scheme": "dynamic"}),
        ("ct-fp8-block", {"quant_method": "compressed-tensors"}),
        ("ct-w3a16", {"config_groups": {"group_0": {"weights": {"num_bits": 3}}}}),
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4"}),
        ("modelopt-fp8", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_the_barest_settings_will_do(name, settings, copy):
    folder = copy(name)
    for side_file in folder.glob("*quant*_config.json"):
        side_file.unlink()
    with editing_json(folder) as config:
        config["quantization_config"] = settings
    assert plan_for(folder).formats == plan_for(TINY / name).formats
    assert torch.equal(decode(folder), decode(TINY / name))


def test_settings_that_show_no_method_ask_for_one(copy):
    assert "Add quant_method" in plan_for(copy("base", colour="red")).problems[0].message


@pytest.mark.parametrize("name", ["input_scale", "activation_scale"])
def test_a_static_scale_for_inputs_is_accepted_and_never_used(copy, name):
    folder = copy("fp8-block", activation_scheme="static")
    with editing_tensors(folder) as tensors:
        tensors[f"{MODULE}.{name}"] = torch.tensor(torch.nan)
    plans = plan_for(folder), plan_for(TINY / "fp8-block")
    assert plans[0].problems == []
    assert len({plan.weights[MODULE].load(*map(range, SHAPE)).activations for plan in plans}) == 1


def test_a_tiled_int8_layout_is_found_before_loading(copy):
    folder = copy("bnb-int8")
    with editing_tensors(folder) as tensors:
        tensors |= {name: tensor + 2 for name, tensor in tensors.items() if name.endswith(".weight_format")}
    assert "tiled layout" in plan_for(folder).problems[0].message
