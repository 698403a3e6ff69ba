"""Files that llama.cpp wrote, of every architecture that is served, against transformers' logits."""

import math
import pickle
import random
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from quantserve import Engine
from quantserve.checkpoint import open_checkpoint
from quantserve.checkpoint.files import LocalFiles
from quantserve.checkpoint.gguf.families import all_families
from quantserve.errors import InvalidRequest
from quantserve_kernels.cpu import NativeOps
from tests.support.fixtures import EXACT, GGUF, GGUF_FAMILIES, QUICK, expected, mean_kl, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for, reference_logprobs, step_inputs
from tests.support.weights import assert_rectangles_match, load_whole

QUANTIZED = {folder.name: folder for folder in sorted(GGUF.iterdir()) if (folder / "expected.safetensors").exists()}
FOLDERS = QUANTIZED | {folder.name: folder for folder in sorted(GGUF_FAMILIES.iterdir())}
SMALL = {"max_num_seqs": 2, "max_model_len": 64, "kv_cache_memory_bytes": 2**22}


def file_of(name):
    return min(FOLDERS[name].glob("*.gguf"))


def truth_of(name):
    return expected(name, FOLDERS[name].parent)


def kl(plan, truth, found):
    has_experts = any("experts" in module for module in plan.weights)
    return median_kl(truth, found) if has_experts else mean_kl(truth, found)


def test_no_architecture_is_served_without_a_file_from_the_converter():
    covered = {open_checkpoint(str(file_of(name))).gguf_keys["general.architecture"] for name in FOLDERS}
    assert covered == all_families().keys()


@pytest.mark.parametrize("name", FOLDERS)
def test_the_reference_and_two_ranks_of_either_kernels(name):
    ids, truth = truth_of(name)
    plan = pickle.loads(pickle.dumps(plan_for(file_of(name), 2)))
    assert (reference_logprobs(plan, ids) - truth).abs().max() < 2e-3
    assert (ThreadedRanks(plan).logprobs(ids) - truth).abs().max() < 2e-3
    native = ThreadedRanks(plan, NativeOps(torch.float16, 1))
    assert not any(model.fallbacks for model in native.models)
    assert kl(plan, truth, native.logprobs(ids)) <= 0.01


@pytest.mark.parametrize("name", QUANTIZED)
def test_through_the_engine(name):
    ids, truth = truth_of(name)
    with Engine(file_of(name), **EXACT, **QUICK, **SMALL) as engine:
        assert (engine.score(ids) - truth).abs().max() < 2e-3
    with Engine(file_of(name), device="cpu", **QUICK, **SMALL, max_num_batched_tokens=23) as engine:
        assert kl(engine._replica.plan, truth, engine.score(ids)) <= 0.01
        assert engine._replica.engine.stats.kernel_fallbacks == 0


def test_verification_passes_with_stacked_experts():
    with Engine(file_of("gpt-oss"), device="cpu", **SMALL) as engine:
        assert engine._replica.report.summary()["passed"]


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline", "expert_parallel"),
    [
        ("llama-every-type", 3, 2, None),
        ("qwen3moe-q4_k_m-split", 2, 2, True),
        ("qwen3moe-q4_k_m-split", 2, 1, False),
        ("qwen3.5-moe-fused", 3, 2, False),
        ("gpt-oss", 3, 1, True),
        ("gpt-oss", 2, 2, False),
        ("deepseek-v3", 2, 2, True),
    ],
)
def test_other_layouts(name, tensor, pipeline, expert_parallel):
    ids, truth = truth_of(name)
    plan = plan_for(file_of(name), tensor, pipeline, enable_expert_parallel=expert_parallel)
    assert (ThreadedRanks(plan).logprobs(ids) - truth).abs().max() < 2e-3


@pytest.mark.parametrize("name", ["qwen3.5-moe-fused", "glm4-moe"])
def test_the_mtp_head(name):
    ids, _ = truth_of(name)
    ranks = ThreadedRanks(plan_for(file_of(name), 2, speculative_config={"method": "mtp"}))
    hidden = ranks.hidden(ids, [len(ids) - 1])

    def predict(model):
        cache = model.mtp.new_cache(dict.fromkeys(model.mtp.cache_kinds, 2))
        return model.mtp.logits(model.mtp.forward(step_inputs(ids[1:], 0, len(hidden)), cache, hidden))

    truth = load_file(FOLDERS[name] / "expected.safetensors")["mtp_logits"][0]
    torch.testing.assert_close(ranks.on_stage(0, predict), truth, atol=1e-3, rtol=0)


def test_longropes_short_factors():
    ids, _ = truth_of("phi3")
    truth = load_file(FOLDERS["phi3"] / "expected.safetensors")["short_logits"][0].log_softmax(-1)
    assert (reference_logprobs(plan_for(file_of("phi3")), ids[: len(truth)]) - truth).abs().max() < 2e-3


def test_a_file_of_floats_is_quantized_while_loading():
    ids, truth = truth_of("llama-f16-biases-fused")
    plan = plan_for(file_of("llama-f16-biases-fused"), 2, quantization="int8")
    assert plan.formats.keys() == {"int8", "float16"}
    assert 0 < mean_kl(truth, ThreadedRanks(plan).logprobs(ids)) <= 0.01


@pytest.mark.parametrize("name", ["llama-every-type", "qwen35-q4_k_m", "deepseek-v3"])
def test_any_rectangle_is_that_part_of_the_matrix(name):
    for weight in plan_for(file_of(name)).weights.values():
        assert_rectangles_match(weight, load_whole(weight), random.Random(0), count=2)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("llama-q4_k_m", "self_attn.q_proj"),
        ("qwen35-q4_k_m", "linear_attn.in_proj_z"),
        ("qwen3moe-q4_k_m-split", "mlp.experts.stacked_up_proj"),
        ("deepseek-v3", "self_attn.kv_b_proj"),
    ],
)
def test_half_of_the_rows_take_half_of_the_bytes(monkeypatch, name, module):
    weight = plan_for(file_of(name)).weights[f"model.layers.0.{module}"]
    sizes, plain_open = [], LocalFiles.open

    @contextmanager
    def counting_open(files, file):
        with plain_open(files, file) as read_into:
            yield lambda offset, buffer: (sizes.append(len(buffer)), read_into(offset, buffer))

    monkeypatch.setattr(LocalFiles, "open", counting_open)
    weight.load(range(weight.shape[0] // 2, weight.shape[0]), range(weight.shape[1]))
    assert sum(sizes) == pytest.approx(math.prod(weight.shape) * weight.bits_per_weight / 8 / 2)


def test_an_image_is_refused_with_the_reason():
    message = {"role": "user", "content": [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]}
    engine = Engine(file_of("qwen35-q4_k_m"), **EXACT, **QUICK, **SMALL)
    with engine, pytest.raises(InvalidRequest, match="does not read mmproj files"):
        engine.chat([message])
