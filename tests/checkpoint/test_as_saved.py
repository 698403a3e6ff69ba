"""Checkpoints as trainers and savers leave them are the same model, or are refused with the true cause."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from quantserve import Engine
from quantserve.checkpoint import open_checkpoint
from quantserve.checkpoint.names import plain_names
from tests.support.checkpoints import LLAMA, editing_json, randomize, save, write_checkpoint
from tests.support.fixtures import TINY
from tests.support.threaded_ranks import plan_for

INDEX = "model.safetensors.index.json"
CONFIG = json.loads((TINY / "base/config.json").read_text())
TENSORS = load_file(TINY / "base/model.safetensors")


def assert_same_model(folder, tensors=TENSORS):
    plan = plan_for(folder)
    assert plan.problems == []
    assert plan.checkpoint.tensors.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert torch.equal(plan.checkpoint.read(name).float(), tensor.float())
    return plan


def assert_refused(folder, code, words):
    (problem,) = plan_for(folder).problems
    assert problem.code == code and words in problem.message, problem


def assert_computes_as(model, folder, **options):
    ids = list(range(3, 40))
    with Engine(folder, device="cpu", kernels="reference", verify=False, **options) as engine, torch.no_grad():
        assert (engine.score(ids) - model(torch.tensor([ids])).logits[0].log_softmax(-1)).abs().max() < 2e-3


@pytest.mark.parametrize("name", ["FSDPLlamaForCausalLM", "DistributedDataParallel", "LLaMAForCausalLM"])
def test_a_wrappers_name_for_the_architecture(tmp_path, name):
    save(tmp_path, CONFIG | {"architectures": [name]}, TENSORS)
    assert_same_model(tmp_path)


def test_any_other_name_is_refused_with_the_flag_that_serves_it(tmp_path):
    save(tmp_path, CONFIG | {"architectures": ["FSDPLlamaForSequenceClassification"]}, TENSORS)
    assert_refused(tmp_path, "unsupported_architecture", """--hf-overrides '{"architectures": ["LlamaForCausalLM"]}'""")
    assert plan_for(tmp_path, hf_overrides={"architectures": ["LlamaForCausalLM"]}).problems == []


def test_ministral(tmp_path):
    layers = {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 64}
    written = write_checkpoint(tmp_path, randomize(tf.MinistralForCausalLM(tf.MinistralConfig(**LLAMA, **layers))))
    assert_computes_as(written.model, tmp_path)


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "base_model.model.{}".format,
        "model.{}".format,
        lambda name: name.removeprefix("model."),
        lambda name: name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
        lambda name: name.replace("q_proj.", "q_proj.base_layer."),
    ],
)
def test_wrappers_in_the_tensors_names(tmp_path, rename):
    tensors = TENSORS | {"model.layers.0.mlp._extra_state": torch.zeros(4, dtype=torch.uint8)}
    save(tmp_path, CONFIG, {rename(name): tensor for name, tensor in tensors.items()}, shards=2)
    assert_same_model(tmp_path)


def test_a_prefix_that_every_save_repeats():
    stored = ["model.language_model.language_model.language_model.norm.weight", "model.language_model.visual.a"]
    assert list(plain_names(stored).values()) == ["model.language_model.norm.weight", "model.visual.a"]


def test_two_copies_of_a_tensor_are_not_taken_for_one(tmp_path):
    save(tmp_path, CONFIG, TENSORS | {"_orig_mod.model.norm.weight": torch.ones(128)})
    assert_refused(tmp_path, "unexpected_tensor", "_orig_mod.model.norm.weight")


def test_any_other_prefix_is_one_problem(tmp_path):
    save(tmp_path, CONFIG, {name.replace("model.", "backbone."): tensor for name, tensor in TENSORS.items()})
    assert_refused(tmp_path, "unexpected_prefix", "'backbone.'")


def test_weights_that_were_never_gathered(tmp_path):
    save(tmp_path, CONFIG, dict.fromkeys(TENSORS, torch.zeros(0)))
    assert_refused(tmp_path, "sharded_state", "zero_to_fp32.py")


@pytest.mark.parametrize(
    ("fixture", "file", "key"),
    [
        ("base", "pytorch_model.bin", "state_dict"),
        ("gptq-4bit", "gptq_model-4bit-128g.bin", None),
        ("fp8-block", "model.pt", None),
    ],
)
def test_pickled_weights(tmp_path, fixture, file, key):
    tensors = load_file(TINY / fixture / "model.safetensors")
    shutil.copy(TINY / fixture / "config.json", tmp_path)
    torch.save({key: tensors, "epoch": 1} if key else tensors, tmp_path / file)
    for other in ("training_args.bin", "optimizer.pt", "rng_state.pth"):
        (tmp_path / other).write_text("never opened")
    assert_same_model(tmp_path, tensors)


def test_pickled_shards_of_a_live_model_with_a_tied_head(tmp_path):
    model = randomize(tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA | {"tie_word_embeddings": True})))
    model.config.save_pretrained(tmp_path)
    state, index = list(model.state_dict().items()), {}
    for part in (0, 1):
        file = f"pytorch_model-0000{part + 1}-of-00002.bin"
        torch.save(dict(state[part::2]), tmp_path / file)
        index |= dict.fromkeys(dict(state[part::2]), file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    assert_computes_as(model, tmp_path)
    (tmp_path / file).unlink()
    assert_refused(tmp_path, "missing_file", file)


def test_a_pickle_with_code_is_refused_and_safetensors_come_first(tmp_path):
    save(tmp_path, CONFIG, TENSORS)
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pytorch_model.bin")
    assert_same_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_refused(tmp_path, "unsafe_pickle", "pytorch_model.bin")


@pytest.mark.parametrize("old_shards", [2, 5])
def test_an_index_from_before_quantizing(tmp_path, old_shards):
    save(tmp_path / "old", CONFIG, TENSORS, old_shards)
    tensors = load_file(TINY / "awq-gemm/model.safetensors")
    save(tmp_path, json.loads((TINY / "awq-gemm/config.json").read_text()), tensors, 2)
    shutil.copy(tmp_path / "old" / INDEX, tmp_path)
    assert [warning.code for warning in assert_same_model(tmp_path, tensors).warnings] == ["stale_index"]


def test_an_index_with_some_of_its_files_beside_other_shards(tmp_path):
    save(tmp_path, CONFIG, TENSORS, 2)
    save(tmp_path, CONFIG, TENSORS, 3)
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    first, second = plan_for(tmp_path).problems
    assert "model-00002-of-00002" in first.message and "model-00003-of-00003" in second.message


def test_a_tensor_that_went_missing_does_not_make_the_index_stale(tmp_path):
    save(tmp_path, CONFIG, TENSORS, 2)
    with editing_json(tmp_path, INDEX) as index:
        index["weight_map"]["lm_head.bias"] = "model-00001-of-00002.safetensors"
    assert_refused(tmp_path, "missing_tensor", "lm_head.bias")


def test_a_folder_around_the_model_or_without_its_links_targets(tmp_path):
    save(tmp_path / "checkpoint-500", CONFIG, TENSORS)
    assert_refused(tmp_path, "missing_file", "checkpoint-500")
    (tmp_path / "model.safetensors").symlink_to("../../blobs/0a1b")
    assert_refused(tmp_path, "missing_file", "is a link")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("saved", [{"rope_theta": 500.0}, {"rope_parameters": {"rope_theta": 500.0}}])
@pytest.mark.parametrize(
    ("options", "meant"),
    [
        ({"rope_scaling": YARN, "max_model_len": 2048}, YARN | {"rope_theta": 500.0}),
        ({"hf_overrides": {"text_config": {"rope_theta": 70.0}}}, {"rope_type": "default", "rope_theta": 70.0}),
    ],
)
def test_overrides_compute_what_transformers_does(tmp_path, saved, options, meant):
    model = randomize(tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA, rope_parameters=dict(meant))))
    written = write_checkpoint(tmp_path, model)
    with editing_json(tmp_path) as config:
        del config["rope_parameters"]
        config |= saved
    assert_computes_as(written.model, tmp_path, **options)


def test_overrides_reach_a_text_config_and_the_fingerprint(tmp_path):
    rope = {"rope_type": "linear", "factor": 2, "mrope_section": [1, 2], "rope_theta": 5}
    save(tmp_path, {"text_config": {"hidden_size": 8, "rope_parameters": rope}}, TENSORS)
    plain = open_checkpoint(str(tmp_path))
    changed = open_checkpoint(str(tmp_path), overrides={"rope_scaling": {"type": "yarn"}, "hiden_size": 9})
    assert changed.config["text_config"]["rope_parameters"] == {
        "type": "yarn",
        "mrope_section": [1, 2],
        "rope_theta": 5,
    }
    assert "Did you mean hidden_size?" in changed.warnings[0].message
    assert changed.fingerprint != plain.fingerprint
