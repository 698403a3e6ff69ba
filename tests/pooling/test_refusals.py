"""What cannot be served as it was trained is refused from its headers."""

import shutil

import pytest

from quantserve.checkpoint.files import side_files_among
from quantserve.errors import OptionError
from quantserve.options import TextOptions, make_options
from quantserve.plan.verdict import judge
from quantserve.quality.model import open_model
from quantserve.vllm_flags.carry import carry_over
from tests.support.pooling import add_modules, edit_json, save_cross_encoder, save_decoder, save_encoder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("saved")), "Pooling")


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def planned(folder, chat_template=None, **options):
    return judge(make_options(**carry_over({"model": folder, **options})), TextOptions(chat_template))[0]


def problems(folder, **options):
    return " ".join(problem.message for problem in planned(folder, **options).problems)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "position_embedding_type", "relative_key"),
        ("config.json", "is_decoder", True),
        ("config.json", "hidden_act", "mish"),
        ("config.json", "num_attention_heads", 5),
        ("1_Pooling/config.json", "pooling_mode", "attention"),
        ("1_Pooling/config.json", "include_prompt", "no"),
        ("sentence_bert_config.json", "query_length", 32),
        ("sentence_bert_config.json", "max_seq_length", "long"),
        ("sentence_bert_config.json", "modality_config", {"message": {}}),
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 8}}),
        ("config_sentence_transformers.json", "default_prompt_name", "absent"),
        ("config_sentence_transformers.json", "prompts", {"query": 1}),
    ],
)
def test_a_setting(folder, file, key, value):
    edit_json(folder / file, **{key: value})
    assert f"{file}: {key} is " in problems(folder)


def test_modules(folder):
    (folder / "modules.json").write_bytes(b"\xef\xbb\xbf" + (folder / "modules.json").read_bytes() + b"\r\n")
    assert not problems(folder)
    (folder / "1_Pooling/config.json").unlink()
    assert "1_Pooling/config.json, which is missing" in problems(folder)
    assert "Pooling, Dense" in problems(add_modules(folder, "Pooling", "Dense"))
    (folder / "modules.json").write_text('{"type": 1}')
    assert "not a list of modules" in problems(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runner": "generate"}, "cannot generate"),
        ({"lora_modules": {"a": "nowhere"}}, "--lora-modules is for a model that generates"),
        ({"speculative_config": {"method": "ngram"}}, "--speculative-config is for a model that generates"),
        ({"chat_template": "{{ messages }}"}, "Leave --chat-template out"),
        ({"max_model_len": 65}, "positions end at 64"),
        ({"convert": "classify"}, "has 2 labels"),
    ],
)
def test_an_option(saved, options, cause):
    assert cause in problems(saved, **options)


def test_a_classifier_that_is_no_reranker(tmp_path):
    assert "has 3 labels" in problems(save_cross_encoder(tmp_path, num_labels=3))
    assert not problems(tmp_path, convert="embed")


def test_vllms_flags_choose_a_decoders_task(tmp_path):
    save_decoder(tmp_path)
    for options, task in [
        ({}, "generate"),
        ({"runner": "pooling"}, "embed"),
        ({"task": "embed"}, "embed"),
        ({"task": "score"}, "rerank"),
        ({"runner": "pooling", "convert": "classify"}, "rerank"),
    ]:
        plan = planned(tmp_path, **options)
        assert (plan.task, plan.problems) == (task, [])
    assert "roles query and document" in problems(tmp_path, convert="classify", chat_template="{{ messages[0] }}")
    with pytest.raises(OptionError, match="--task must be one of"):
        planned(tmp_path, task="reward")


def test_compare_and_quantize_need_a_head(saved):
    with pytest.raises(OptionError, match="embeds, but this command"):
        open_model(make_options(saved))


def test_the_files_that_are_read_are_downloaded(saved):
    names = {str(path.relative_to(saved)) for path in saved.rglob("*.json")}
    assert set(side_files_among([*names, "onnx/config.json"])) == names
