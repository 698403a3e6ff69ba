"""Meta's SpinQuant and QLoRA checkpoints."""

import random
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import editing_json, random_llama
from tests.support.meta import write_meta, write_sparse_meta
from tests.support.threaded_ranks import ThreadedRanks, plan_for
from tests.support.weights import assert_rectangles_match, load_whole

RECORDED = Path(__file__).parents[1] / "fixtures" / "meta"


@contextmanager
def editing_state(folder):
    state = torch.load(folder / "consolidated.00.pth", weights_only=True)
    yield state
    torch.save(state, folder / "consolidated.00.pth")


def copy_of(kind, tmp_path):
    return Path(shutil.copytree(RECORDED / kind, tmp_path / kind))


def assert_matches_executorch(folder, tensor=1, pipeline=1):
    expected, plan = load_file(folder / "expected.safetensors"), plan_for(folder, tensor, pipeline)
    assert plan.problems == []
    found = ThreadedRanks(plan).logprobs(expected["input_ids"][0].tolist())
    torch.testing.assert_close(found, expected["logits"][0].log_softmax(-1), atol=2e-3, rtol=0)


@pytest.mark.parametrize("layout", [(1, 1), (2, 1), (3, 1), (1, 2)])
@pytest.mark.parametrize("kind", ["spinquant", "qlora"])
def test_logits_match_executorch(kind, layout):
    assert_matches_executorch(RECORDED / kind, *layout)


@pytest.mark.parametrize("kind", ["spinquant", "qlora"])
def test_another_geometry_matches_transformers(kind, tmp_path):
    model = random_llama(hidden_size=192, num_attention_heads=3, num_key_value_heads=1, intermediate_size=320)
    written, ids = write_meta(tmp_path, model, kind, group=64), list(range(5, 45))
    plan = plan_for(tmp_path, tensor=2)
    assert plan.formats == {f"meta-{kind}-int4": 14, "meta-int8": 2}
    torch.testing.assert_close(ThreadedRanks(plan).logprobs(ids), written.logprobs(ids), atol=2e-3, rtol=0)
    query = plan.weights["model.layers.0.self_attn.q_proj"]
    assert_rectangles_match(query, load_whole(query), random.Random(0))


def test_views_spare_dimensions_and_zero_points_are_read_as_torch_reads_them(tmp_path):
    folder = copy_of("qlora", tmp_path)
    with editing_state(folder) as state:
        for name in [name for name in state if name.startswith("layers.") and name.endswith(".scales")]:
            state[name.replace("scales", "zeros")] = torch.zeros_like(state[name])[..., None]
            state[name] = state[name].T.contiguous().T[..., None]
        for name in ("layers.0.attention.wq.weight", "layers.1.attention.wk.adaptor.B.weight"):
            state[name] = state[name].T.contiguous().T
        state["output.scales"] = state["output.scales"].flatten()
        state["norm.weight"] = torch.nn.Parameter(torch.cat([state["norm.weight"] * 3, state["norm.weight"]])[128:])
        state["rope.freqs"] = torch.zeros(16)
    assert_matches_executorch(folder, tensor=2)


def test_zero_points_are_subtracted(tmp_path):
    folder, module = copy_of("spinquant", tmp_path), "layers.0.attention.wv"
    with editing_state(folder) as state:
        state[f"{module}.zeros"] = torch.randint(-3, 3, state[f"{module}.scales"].shape).float()
    codes, zeros, scales = (state[f"{module}.{suffix}"] for suffix in ("weight", "zeros", "scales"))
    expected = (codes.unflatten(1, (-1, 32)) - zeros[..., None]) * scales[..., None]
    assert torch.equal(load_whole(plan_for(folder).weights["model.layers.0.self_attn.v_proj"]), expected.flatten(1))


@pytest.mark.parametrize(
    ("kind", "flag", "size"), [("spinquant", None, 256), ("spinquant", False, None), ("qlora", None, None)]
)
def test_the_rotation_follows_the_flag_or_else_the_lack_of_adaptors(kind, flag, size, tmp_path):
    folder = copy_of(kind, tmp_path)
    with editing_json(folder, "params.json") as params:
        params["quantization_args"]["spinquant"] = flag
    assert plan_for(folder).weights["model.layers.1.mlp.down_proj"].hadamard_size == size


@pytest.mark.parametrize("kind", ["spinquant", "qlora"])
def test_llama_3_2_1b_is_recognized_at_its_real_size(kind, tmp_path):
    plan = plan_for(write_sparse_meta(tmp_path, kind))
    assert (plan.problems, plan.formats) == ([], {f"meta-{kind}-int4": 112, "meta-int8": 2})
    config = plan.checkpoint.config
    assert (config["rope_scaling"]["factor"], config["eos_token_id"]) == (32, [128001, 128008, 128009])


def test_a_missing_adaptor_is_named(tmp_path):
    folder = copy_of("qlora", tmp_path)
    with editing_state(folder) as state:
        del state["layers.1.feed_forward.w2.adaptor.B.weight"]
    (problem,) = plan_for(folder).problems
    assert "layers.1.mlp.down_proj.adaptor.B.weight is missing" in problem.message


def test_a_rotation_that_we_cannot_apply_is_refused(tmp_path):
    write_meta(tmp_path, random_llama(intermediate_size=384), "qlora")
    with editing_json(tmp_path, "params.json") as params:
        params["quantization_args"]["spinquant"] = True
    assert "Hadamard" in plan_for(tmp_path).problems[0].message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dim": "128"}, "dim in params.json"),
        ({"n_heads": 0}, "n_heads in params.json"),
        ({"moe_args": {"num_experts": 16}}, "moe_args"),
        ({"no_rope_layer_interval": 4}, "no_rope_layer_interval"),
        ({"lora_args": [16]}, "lora_args"),
        ({"quantization_args": {"scheme": "int2_weight"}}, "int2_weight"),
        ({"n_kv_heads": 4}, "k_proj"),
    ],
)
def test_bad_params_are_named(change, words, tmp_path):
    folder = copy_of("qlora", tmp_path)
    with editing_json(folder, "params.json") as params:
        params.update(change)
    assert words in plan_for(folder).problems[0].message


def test_optional_params_take_metas_defaults(tmp_path):
    model = random_llama(rms_norm_eps=1e-5, rope_parameters={"rope_type": "default", "rope_theta": 500000.0})
    written, ids = write_meta(tmp_path, model, "qlora"), list(range(5, 45))
    (tmp_path / "params.json").write_text('{"dim": 256, "n_layers": 2, "n_heads": 4, "norm_eps": null}')
    found = ThreadedRanks(plan_for(tmp_path)).logprobs(ids)
    torch.testing.assert_close(found, written.logprobs(ids), atol=2e-3, rtol=0)


def test_llama_2_with_added_tokens_keeps_its_rope_base(tmp_path):
    model = random_llama(vocab_size=32001, rms_norm_eps=1e-5)
    written, ids = write_meta(tmp_path, model, "qlora"), list(range(5, 45))
    with editing_json(tmp_path, "params.json") as params:
        del params["rope_theta"]
    found = ThreadedRanks(plan_for(tmp_path)).logprobs(ids)
    torch.testing.assert_close(found, written.logprobs(ids), atol=2e-3, rtol=0)


def test_a_missing_params_file_is_named(tmp_path):
    folder = copy_of("qlora", tmp_path)
    (folder / "params.json").unlink()
    assert "no params.json" in plan_for(folder).problems[0].message
