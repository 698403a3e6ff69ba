"""generation_config.json: which ids end an answer, and that no key is passed over in silence."""

import json
import shutil

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from quantserve.api.options import ChatOptions
from quantserve.errors import CheckpointError
from quantserve.options import TextOptions
from quantserve.text.generation import load_generation_defaults
from quantserve.text.tokenizer import load_tokenizer
from tests.support.fixtures import TINY
from tests.support.scripted import HELLO, scripted_server
from tests.support.tiny_models import edit_config

MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|other|>"]
END_OF_TEXT, _, END_OF_TURN, OTHER_MARK, WORD = range(5)
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }} <|im_end|>\n{% endfor %}<|im_start|>"


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(TINY / "base", tmp_path / "model", ignore=shutil.ignore_patterns("expected.*"))
    names = [*MARKS, *sorted(pre_tokenizers.ByteLevel.alphabet())][:256]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": MARKS[END_OF_TEXT]}))
    return folder


def defaults_with(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return load_generation_defaults(folder, load_tokenizer(folder))


@pytest.mark.parametrize("stale", [WORD, OTHER_MARK])
@pytest.mark.parametrize("listed", [[END_OF_TEXT], [END_OF_TEXT, WORD + 1], None])
def test_the_end_ids_are_those_of_transformers(folder, stale, listed):
    edit_config(folder, eos_token_id=[END_OF_TEXT, stale])
    (folder / "generation_config.json").unlink()
    if listed:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    truth = tf.AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id
    assert load_generation_defaults(folder, load_tokenizer(folder)).stop_token_ids == set(truth)


def test_the_tokenizers_end_mark_counts_too_but_no_word_does(folder):
    edit_config(folder, eos_token_id=[OTHER_MARK, WORD])
    assert defaults_with(folder, eos_token_id=END_OF_TURN).stop_token_ids == {END_OF_TURN, END_OF_TEXT}
    assert defaults_with(folder).stop_token_ids == {OTHER_MARK, END_OF_TEXT}


@pytest.mark.parametrize(
    ("template", "in_a_chat"),
    [(TEMPLATE, {END_OF_TEXT, END_OF_TURN}), (TEMPLATE.replace("<|im_end|>", ""), {END_OF_TEXT})],
)
def test_the_mark_that_ends_the_templates_turn_ends_a_chat_and_no_completion(folder, template, in_a_chat):
    defaults_with(folder, eos_token_id=END_OF_TEXT)
    with scripted_server(folder, ChatOptions(chat_template=template)) as running:
        running.engine.script = [END_OF_TEXT]
        running.http.post("/v1/chat/completions", json={"messages": HELLO})
        running.http.post("/v1/completions", json={"prompt": [WORD]})
        chat, completion = (request.sampling.stop_token_ids for request in running.engine.requests)
    assert (chat, completion) == (in_a_chat, {END_OF_TEXT})


def test_a_sampling_key_that_is_not_applied_is_refused_wherever_we_would_sample(folder):
    with pytest.raises(CheckpointError, match="typical_p"):
        defaults_with(folder, typical_p=0.5, temperature=0.7)


def test_numbers_may_be_written_as_text_or_with_a_point(folder):
    defaults = defaults_with(folder, eos_token_id=["7", 8.0, -1], temperature="0.7", top_k="20", max_new_tokens=7.0)
    assert defaults.stop_token_ids == {7, 8, END_OF_TEXT}
    assert defaults.sampling == {"temperature": 0.7, "top_k": 20, "max_tokens": 7}
    assert type(defaults.sampling["max_tokens"]) is int


def test_a_model_that_asks_for_no_sampling_is_greedy(folder):
    assert defaults_with(folder, do_sample=False, temperature=0.7).sampling == {"temperature": 0}


def test_config_json_stands_in_for_a_missing_file(folder):
    edit_config(folder, do_sample=True, temperature=0.3)
    assert defaults_with(folder).sampling == {}
    (folder / "generation_config.json").unlink()
    truth = tf.AutoModelForCausalLM.from_pretrained(folder).generation_config.temperature
    assert load_generation_defaults(folder, None).sampling == {"temperature": truth}


def test_a_stop_string_is_used_if_it_is_a_mark(folder):
    assert END_OF_TURN in defaults_with(folder, stop_strings=["<|im_end|>"]).stop_token_ids


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", -1),
        ("temperature", "warm"),
        ("temperature", float("nan")),
        ("top_p", [0.9]),
        ("top_k", 2.5),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
        ("do_sample", "maybe"),
        ("stop_strings", ["User:"]),
        ("suppress_tokens", ["<eoi>"]),
        ("bad_words_ids", [[5, 6]]),
    ],
)
def test_what_cannot_be_used_is_named_unless_the_defaults_come_from_elsewhere(folder, key, value):
    with pytest.raises(CheckpointError, match=key):
        defaults_with(folder, **{key: value})
    load_generation_defaults(folder, None, TextOptions(generation_config="vllm"))


@pytest.mark.parametrize("value", ["<|im_end|>", 7.5, True, [[7]]])
def test_an_end_id_that_is_none_is_always_named(folder, value):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": value}))
    with pytest.raises(CheckpointError, match="eos_token_id"):
        load_generation_defaults(folder, None, TextOptions(generation_config="vllm"))


def test_a_file_that_spells_out_transformers_defaults_is_served(folder):
    defaults = defaults_with(folder, **tf.GenerationConfig._get_default_generation_params())
    assert defaults.sampling["temperature"] == 0


@pytest.mark.filterwarnings("ignore")
def test_every_key_that_makes_transformers_change_the_logits_is_used_or_refused(folder):
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    prompt = torch.tensor([[5, 6]])

    def processors(settings):
        config = tf.GenerationConfig(eos_token_id=END_OF_TEXT, max_length=9, **settings)
        model._prepare_special_tokens(config, device="cpu")
        return model._get_logits_processor(config, 2, prompt, device="cpu", model_kwargs={})

    unchanged, found = defaults_with(folder, do_sample=True), set()
    keeps_the_order_of_tokens = {"renormalize_logits", "remove_invalid_values"}
    for key in vars(tf.GenerationConfig()).keys() - keeps_the_order_of_tokens:
        for value in (True, 3, 0.5, [5, 2], [[5]], [[[5], 1.0]], {"bias": 2.0}):
            settings = {"do_sample": True, key: value}
            try:
                if not processors(settings):
                    continue
            except Exception:  # not a value of this key's type
                continue
            found.add(key)
            try:
                assert defaults_with(folder, **settings) != unchanged, f"{key} = {value} is passed over"
            except CheckpointError as error:
                assert key in str(error)
    assert {"temperature", "suppress_tokens", "bad_words_ids", "typical_p", "watermarking_config"} <= found
