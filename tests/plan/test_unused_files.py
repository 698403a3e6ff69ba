"""What transformers would build a model from is used, or named in a problem. Leftovers are served."""

import json
import shutil

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models

from quantserve.errors import CheckpointError
from quantserve.plan.tokenizer_choice import choose_tokenizer
from tests.support.checkpoints import editing_json
from tests.support.fixtures import TINY
from tests.support.threaded_ranks import plan_for, reference_logprobs
from tests.support.tiny_models import edit_config, random_tokens, save_tiny_model, true_logprobs


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY / "base", tmp_path / "model", ignore=shutil.ignore_patterns("expected.*"))


def assert_refused(plan, code, words):
    [problem] = plan.problems
    assert problem.code == code and words in problem.message


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_its_base_is_refused(folder, weights):
    (folder / "adapter_config.json").write_text("{}")
    assert plan_for(folder).problems == []
    (folder / weights).touch()
    assert_refused(plan_for(folder), "unmerged_adapter", "adapter_config.json")
    assert_refused(plan_for(TINY / "base", speculative_config={"model": str(folder)}), "unmerged_adapter", "draft")


@pytest.mark.parametrize(
    ("auto_map", "is_refused"),
    [
        ({"AutoModelForCausalLM": "own.LlamaForCausalLM"}, True),
        ({"AutoConfig": "own.Config"}, True),
        ({"AutoModelForCausalLM": "org/base--modeling.Model"}, True),
        ({"AutoModelForCausalLM": "modeling_yi.YiForCausalLM"}, False),
        ({"AutoModelForSequenceClassification": "own.Classifier"}, False),
        ({}, False),
    ],
)
def test_auto_map_is_refused_if_it_replaces_the_model(folder, auto_map, is_refused):
    (folder / "own.py").touch()
    edit_config(folder, auto_map=auto_map)
    if is_refused:
        assert_refused(plan_for(folder), "custom_code", "auto_map")
    else:
        assert plan_for(folder).problems == []


@pytest.mark.parametrize("auto_map", [{"AutoTokenizer": ["own.Slow", None]}, [None, "own.Fast"]])
def test_a_tokenizer_with_its_own_code_is_refused_unless_another_is_named(folder, tmp_path, auto_map):
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": auto_map}))
    assert choose_tokenizer(plan_for(folder)).folder == folder
    (folder / "own.py").touch()
    with pytest.raises(CheckpointError, match="auto_map"):
        choose_tokenizer(plan_for(folder))
    assert choose_tokenizer(plan_for(folder, tokenizer=str(tmp_path))).folder == tmp_path


def test_a_versioned_tokenizer_file_is_refused(folder):
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}))
    with pytest.raises(CheckpointError, match="fast_tokenizer_files"):
        choose_tokenizer(plan_for(folder))


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "custom_code"),
        ({"image_processor_type": "CLIPImageProcessor"}, "invalid_config"),
        ({"merge_size": 1}, "invalid_config"),
    ],
)
@pytest.mark.parametrize("file", ["preprocessor_config.json", "processor_config.json"])
def test_another_image_processor_is_refused_unless_images_are_off(tmp_path, file, settings, code):
    save_tiny_model(tmp_path, "qwen2_5_vl")
    (tmp_path / "own.py").touch()
    nested = {"image_processor": settings} if file == "processor_config.json" else settings
    (tmp_path / file).write_text(json.dumps(nested))
    assert_refused(plan_for(tmp_path), code, next(iter(settings)))
    assert plan_for(tmp_path, language_model_only=True).problems == []


def test_keys_that_name_other_files_are_refused(folder):
    edit_config(folder, transformers_weights="model.safetensors")
    assert plan_for(folder).problems == []
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert_refused(plan_for(folder), "ambiguous_files", "transformers_weights")
    edit_config(folder, remove=["transformers_weights"], configuration_files=["config.4.0.0.json"])
    assert_refused(plan_for(folder), "invalid_config", "configuration_files")


def test_of_one_file_and_shards_the_same_weights_are_read_as_in_transformers(tmp_path):
    folder, tokens = tmp_path / "both", random_tokens(8)
    save_tiny_model(tmp_path / "other", "llama", seed=1).save_pretrained(folder, max_shard_size="500KB")
    save_tiny_model(tmp_path / "single", "llama")
    shutil.copy(tmp_path / "single/model.safetensors", folder)
    truth = true_logprobs(tf.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), tokens)
    torch.testing.assert_close(reference_logprobs(plan_for(folder), tokens), truth, atol=2e-3, rtol=0)


def test_gptq_versions_that_disagree_are_refused_in_either_spelling(tmp_path):
    folder = shutil.copytree(TINY / "gptq-4bit-asym", tmp_path / "model")
    with editing_json(folder) as config:
        del config["quantization_config"]["checkpoint_format"]
        config["quantization_config"]["format"] = "gptq_v2"
    assert_refused(plan_for(folder), "invalid_config", "checkpoint_format")


def test_an_adapter_for_some_gptq_modules_is_refused(tmp_path):
    folder = shutil.copytree(TINY / "gptq-4bit", tmp_path / "model")
    with editing_json(folder) as config:
        config["quantization_config"]["dynamic"] = {"+:.*q_proj": {"adapter": {"rank": 8}}}
    assert_refused(plan_for(folder), "unsupported_format", "adapter")


def test_an_online_rotation_in_nested_settings_is_refused(tmp_path):
    folder = shutil.copytree(TINY / "ct-w4a16", tmp_path / "model")
    rotation = {"type": "hadamard", "apply": [{"location": "input"}]}
    with editing_json(folder) as config:
        inner = config["quantization_config"] | {"transform_config": {"config_groups": {"r": rotation}}}
        config["quantization_config"] = {"quant_method": "compressed-tensors", "quantization_config": inner}
    assert_refused(plan_for(folder), "unsupported_format", "hadamard")
