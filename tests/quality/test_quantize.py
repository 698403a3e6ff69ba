"""`quantserve quantize`. transformers and compressed-tensors judge what it writes."""

import errno
import json
import math
import shutil
from bisect import bisect_left

import pytest
import torch
import transformers as tf

from quantserve import Engine
from quantserve.cli import quantize as command
from quantserve.models.blocks.experts.spec import experts_by_layer
from quantserve.models.reference import run_reference
from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.plan.memory import assess_fit
from quantserve.quality import folder, quantize
from quantserve.quality.passages import Passage, Passages
from quantserve.quality.split import split_passages
from tests.support.fixtures import GGUF, TINY, mean_kl, median_kl
from tests.support.tiny_models import HYBRID, auto_class, edit_tensors, random_tokens, true_logprobs
from tests.support.tokenizers import save_tokenizer
from tests.support.weights import load_whole

TOKENS = random_tokens(24)


@pytest.fixture(autouse=True)
def short_built_in_texts(monkeypatch, text):
    monkeypatch.setattr(command, "BUILT_IN_TEXT", text)
    monkeypatch.setattr(command, "SENSITIVITY_TEXT", text)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


def plan_of(model, **options):
    plan = make_plan(make_options(model, **options))
    assert not plan.problems and {warning.code for warning in plan.warnings} <= {
        "no_image_processor",
        "no_vision_tower",
    }
    return plan


def assert_transformers_agrees(model):
    kind = auto_class(tf.AutoConfig.from_pretrained(model).model_type)
    loaded, report = kind.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    truth = true_logprobs(loaded, TOKENS)
    plan = plan_of(model)
    (ours,) = run_reference(plan.checkpoint, plan.model, [TOKENS]).logprobs
    if experts_by_layer(plan.model):  # transformers rounds their weights to the type of their scales
        assert median_kl(truth, ours) < 1e-4
    else:
        assert (ours - truth).abs().max() < 2e-3
    return truth


def kls(run, baseline, text, *candidates):
    return [each["kl"] for each in run("compare", baseline, *candidates, "--text", text, "--json").json["candidates"]]


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_a_plain_scheme_gives_the_weights_of_loading_with_it(run, tiny, out, scheme, monkeypatch):
    monkeypatch.setattr(folder, "_SHARD_BYTES", 300_000)
    done = run("quantize", tiny, out, "--quantization", scheme)
    assert done.status == 0 and "Mean KL" in done.out
    written = plan_of(out)
    for module, weight in plan_of(tiny, quantization=scheme).weights.items():
        assert torch.equal(load_whole(written.weights[module]), load_whole(weight))
    assert len(list(out.glob("*.safetensors"))) > 1
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert_transformers_agrees(out)


@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_calibration_lowers_the_kl_on_unseen_text(run, tiny, out, scheme, tmp_path, prose):
    (tmp_path / "seen").write_text(prose[:2500])
    (tmp_path / "unseen").write_text(prose[5000:5500])
    done = run("quantize", tiny, out, "-q", scheme, "--text", tmp_path / "seen", "--window", 128)
    assert "kept out of calibration" in done.out
    calibrated, plain = kls(run, tiny, tmp_path / "unseen", out, scheme)
    assert calibrated < 0.8 * plain


def test_bits_are_spent_within_the_budget_and_served_at_their_width(run, tiny, out):
    assert run("quantize", tiny, out, "--bits", 5.5).status == 0
    weights = [weight for weight in plan_of(out).weights.values() if "int" in weight.format]
    count = sum(math.prod(weight.shape) for weight in weights)
    assert 5.4 < sum(math.prod(weight.shape) * weight.resident_bits for weight in weights) / count <= 5.5
    formats = {weight.module.removeprefix("model.layers.0."): weight.format for weight in weights}
    assert {"compressed-tensors-int5", "compressed-tensors-int6"} <= set(formats.values())
    assert formats["self_attn.q_proj"] == formats["self_attn.v_proj"]  # or vLLM could not join them
    with Engine(out, verify=False, device="cpu") as engine:
        assert mean_kl(assert_transformers_agrees(out), engine.score(TOKENS)) < 0.01


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_can_be_quantized_too(run, save_model, tmp_path, out, text, tied):
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    assert run("quantize", model, out, "--bits", 6, "--quantize-embeddings", "--text", text).status == 0
    plan = plan_of(out)
    assert plan.model.tied == tied and plan.model.weight_bytes < 6.1 / 8 * plan.parameters
    with Engine(out, verify=False, device="cpu") as engine:
        assert mean_kl(assert_transformers_agrees(out), engine.score(TOKENS)) < 0.01


@pytest.mark.parametrize("kind", ["kimi_k25", "gemma4_edge", "nemotron_h"])
def test_each_kind_of_block_is_measured_and_calibrated(run, save_model, tmp_path, out, kind, text):
    text.write_text(text.read_text()[:80])
    settings = {"vocab_size_per_layer_input": 416} if kind == "gemma4_edge" else {}
    model = save_model(tmp_path / "model", kind, **settings)
    assert run("quantize", model, out, "--bits", 5.5, "--text", text).status == 0
    assert_transformers_agrees(out)


def test_fused_experts_beside_a_tower_are_written_one_by_one(run, save_model, tmp_path, out, text):
    text.write_text(text.read_text()[:80])
    model = save_model(tmp_path / "model", "qwen3_5_moe", **HYBRID)
    original = auto_class("qwen3_5_moe").from_pretrained(model)
    original.save_pretrained(model, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in plan_of(model).checkpoint.tensors)
    assert run("quantize", model, out, "--bits", 8.4, "--text", text).status == 0
    assert median_kl(true_logprobs(original, TOKENS), assert_transformers_agrees(out)) < 0.005


def test_device_memory_gives_the_largest_model_that_inspect_finds_to_fit(run, tiny, out):
    def fits(model, memory):
        return run("inspect", model, "--device-memory", memory, "--device", "cpu").status == 0

    int8 = plan_of(tiny, quantization="int8", device="cpu")
    memory = bisect_left(range(10**8), True, 1, key=lambda memory: assess_fit(int8, memory, 1).fits) - 100_000
    assert run("quantize", tiny, out, "--device-memory", memory, "--device", "cpu").status == 0
    assert fits(out, memory) and not fits(out, memory - 20_000)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "exactly one of"),
        (["--bits", 5, "-q", "int4"], "exactly one of"),
        (["-q", "nf4"], "cannot hold --quantization nf4"),
        (["--bits", 3], "need 4.13 or more"),
        (["--device-memory", "1Mi"], "at 4 bits they take"),
        (["-q", "int4", "--text", "no/such/file"], "Cannot read no/such/file"),
        (["-q", "int4", "--window", 100_000], "16384"),
    ],
)
def test_bad_flags_leave_nothing(run, tiny, out, flags, message):
    done = run("quantize", tiny, out, *flags)
    assert done.status == 1 and message in done.err
    assert not list(out.parent.glob("*"))


def test_a_stores_url_is_not_taken_for_a_folder(run, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run("quantize", tiny, "s3://models/out", "-q", "int4")
    assert done.status == 1 and "upload that" in done.err and not (tmp_path / "s3:").exists()


def test_what_cannot_be_written_is_refused_by_name(run, save_model, tmp_path, out):
    for model, message in [
        (TINY / "gptq-4bit", "quantized already"),
        (GGUF / "llama-q4_k_m" / "model.gguf", "not in transformers' layout"),
        (save_model(tmp_path / "fused", "gpt_oss"), "experts in one tensor"),
        (save_model(tmp_path / "odd", intermediate_size=100), "down_proj has 100 inputs"),
    ]:
        done = run("quantize", model, out, "-q", "int4")
        assert done.status == 1 and message in done.err


@pytest.mark.parametrize("flags", [["-q", "int4"], ["--bits", 5], ["-q", "int4", "--text", __file__]])
def test_weights_that_are_not_finite_are_refused(run, tiny, tmp_path, out, flags):
    damaged = shutil.copytree(tiny, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight"][3].fill_(torch.inf))
    done = run("quantize", damaged, out, *flags, "--calibration-tokens", 1, "--window", 32)
    assert done.status == 1 and "NaN or infinity" in done.err and not out.exists()


def test_a_model_without_a_tokenizer_is_written_but_not_compared(run, out):
    out.mkdir(parents=True)
    assert "no tokenizer files" in run("quantize", TINY / "base", out, "-q", "int4").out
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == "compressed-tensors"


def test_the_folder_gets_the_tokenizer_that_was_named_and_nothing_of_the_models_own(run, tiny, tmp_path, out):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "chat_template.jinja").write_text("The model's own")
    save_tokenizer(tmp_path / "words", sentencepiece=True)
    (tmp_path / "words" / "generation_config.json").write_text("{}")
    assert run("quantize", model, out, "-q", "int8", "--tokenizer", tmp_path / "words").status == 0
    written, named = (tf.AutoTokenizer.from_pretrained(each) for each in (out, tmp_path / "words"))
    assert (written.get_vocab(), written.chat_template) == (named.get_vocab(), named.chat_template)
    assert (out / "generation_config.json").read_text() == (tiny / "generation_config.json").read_text()


@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_nothing_is_overwritten(run, tiny, out, when, monkeypatch):
    def occupy(*_):
        out.mkdir(parents=True, exist_ok=True)
        (out / "config.json").write_text("mine")
        return {}

    if when == "before":
        occupy()
    monkeypatch.setattr(quantize, "make_config", occupy)
    assert run("quantize", tiny, out, "-q", "int4").status == 1
    assert [path.read_text() for path in out.parent.glob("*/*")] == ["mine"]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_run_that_is_cut_short_leaves_nothing(run, tiny, out, fault, monkeypatch):
    def fail(*_):
        assert list(out.parent.glob(".*/*")) and not out.exists()
        raise fault

    monkeypatch.setattr(folder, "_SHARD_BYTES", 100_000)
    monkeypatch.setattr(quantize, "make_config", fail)
    assert run("quantize", tiny, out, "-q", "int4").status != 0
    assert not list(out.parent.iterdir())


def test_no_held_out_passage_is_calibrated_on():
    distinct = Passages(Passage(ids=[index] * 100) for index in range(1000))
    calibration, unseen = ({passage.ids[0] for passage in part} for part in split_passages(distinct, 5000))
    assert len(calibration) == 50 and len(unseen) == 41 and not calibration & unseen
    assert min(calibration) < 50 and max(calibration) > 950
    assert split_passages(Passages([Passage(ids=[1] * 100)] * 20), 5000)[1] == []
