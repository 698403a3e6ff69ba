"""Command lines as vLLM takes them."""

import re
import shlex
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.cli.arguments import normalize
from quantserve.cli.flags import with_options
from quantserve.cli.serve_options import ServeOptions
from quantserve.errors import OptionError
from quantserve.options import EngineOptions, Speculation
from quantserve.settings import flag_name
from quantserve.vllm_flags.table import TRANSLATED, VLLM_FLAGS

GROUPS = (EngineOptions, ServeOptions, ServerOptions, ChatOptions)
RESULTS = []


@with_options
def serve(engine: EngineOptions, own: ServeOptions, server: ServerOptions, chat: ChatOptions):
    RESULTS.append(SimpleNamespace(**vars(engine), **vars(own), **vars(server), **vars(chat)))


APP = typer.Typer()
APP.command()(serve)
COMMAND = typer.main.get_command(APP)


def parsed(line):
    COMMAND(normalize(["serve", *shlex.split(line)])[1:], standalone_mode=False)
    return RESULTS.pop()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a_b --max_model_len=10", "a_b --max-model-len 10"),
        ("--model m -tp=2 -pp 3 -qint4", "m --tensor-parallel-size 2 --pipeline-parallel-size 3 --quantization int4"),
        ("m --tensor-parallel 2 -dp 4", "m -tp 8"),
        ("m --served-model-name a b -tp 2", "m --served-model-name a --served-model-name b -tp 2"),
        ("--served-model-name a m", "m --served-model-name a"),
        ("m --api_key a b", "m --api-key a --api-key b"),
        (
            "m --max-model-len 32K --max-num-batched-tokens 1.5k",
            "m --max-model-len 32768 --max-num-batched-tokens 1500",
        ),
        ("m --max-model-len -1 --structured-outputs-config.backend xgrammar", "m"),
        ("m --max-model-len auto --kv-cache-dtype bfloat16", "m"),
        ("m --enforce-eager --no-enforce-eager --no-enable-lora --no_trust_remote_code", "m"),
        ("m --no-enable-prefix-caching --enable-prefix-caching", "m"),
        ("m --cudagraph-capture-sizes 1 2 4 --ignore-patterns a b -O.level=3 --max-logprobs 5", "m"),
        ("m --enable-reasoning --reasoning-parser deepseek_r1", "m --reasoning-parser deepseek_r1"),
        ("m --limit-mm-per-prompt image=5,video=5", "m --max-images 5"),
        ("m --reasoning-parser-plugin /app/nano_v3_reasoning_parser.py", "m"),
        ("m --tool-call-parser-plugin nemotron_toolcall_parser_no_streaming.py", "m"),
        ("m --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds 5 --mamba-ssu-algorithm simple", "m"),
        ("m --tokenizer_mode mistral --config_format mistral --load_format mistral", "m"),
        ("""m --limit-mm-per-prompt '{"image": 4, "audio": 1}'""", "m --max-images 4"),
        ("m -sc.model google/gemma-4-31B-it-assistant -sc.num_speculative_tokens 4", "m"),
        ("m -sc.model /models/gemma-4-E2B-it-assistant/ -sc.method mtp", "m"),
        ("m -sc.model nvidia/gpt-oss-120b-Eagle3-v3", "m"),
        ("m --port 8001", "m --port 8001 --grpc-port 8002"),
        ("m --limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video 0", "m --max-images 4"),
        ("""m --limit-mm-per-prompt '{"image": {"count": 0, "width": 9}}'""", "m --max-images 0"),
        ("""m -sc '{"method": "deepseek_mtp", "model": "m", "moe_backend": "triton"}'""", "m -sc.method mtp"),
        ("m --rope-theta 1e6 --hf-overrides.a 1", """m --hf-overrides '{"a": 1, "rope_theta": 1e6}'"""),
        ("m --hf-overrides.a.b=c --hf-overrides.a.d+ e,f", """m --hf-overrides '{"a": {"b": "c", "d": ["e", "f"]}}'"""),
        ("""m --rope_scaling '{"factor": 4}'""", "m --hf-overrides.rope_scaling.factor 4"),
    ],
)
def test_spellings(typed, meant):
    assert parsed(typed) == parsed(meant)


def test_values_arrive():
    got = parsed("""m -sc '{"method": "ngram"}' --speculative_config.num_speculative_tokens 3 --no-verify -dp 2""")
    assert got.speculative_config == Speculation(method="ngram", num_speculative_tokens=3)
    assert (got.model, got.verify, got.tensor_parallel_size, got.max_model_len) == ("m", False, 2, None)
    lines = ("m", "m -ep", "m --no-enable-expert-parallel")
    assert [parsed(line).enable_expert_parallel for line in lines] == [None, True, False]


@pytest.mark.parametrize("flags", ["/eagle3/small", "org/beagles-1b", "org/eagle-1b -sc.method draft_model"])
def test_an_ordinary_draft_is_not_taken_for_a_head(flags):
    assert parsed(f"m -sc.model {flags}").speculative_config.model == flags.split()[0]


def test_an_example_template_of_vllms_is_used_if_it_is_there(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = "examples/tool_chat_template_gemma4.jinja"
    assert parsed(f"m --chat-template {path}").chat_template is None
    assert "The model's own template is used" in capsys.readouterr().err
    assert parsed("m --chat-template examples/mine.jinja").chat_template == "examples/mine.jinja"
    (tmp_path / "examples").mkdir()
    (tmp_path / path).touch()
    assert parsed(f"m --chat-template {path}").chat_template == path


def test_each_flag_without_effect_gets_one_line(capsys):
    line = "--async-scheduling m -O3 -cc.mode=3 -cc.pass_config.fuse True --block-size 64 --load-format mistral"
    assert parsed(f"""{line} -sc '{{"method": "eagle3", "model": "head"}}'""") == parsed("m")
    named = [line.partition(" has no effect")[0] for line in capsys.readouterr().err.splitlines()]
    assert named == [
        "--async-scheduling",
        "--optimization-level",
        "--compilation-config",
        "--block-size",
        "--load-format",
        "--speculative-config",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --omni --num-gpus 4", "--omni is a flag of vLLM's"),
        ("m --logits-processors a b", "--logits-processors is a flag of vLLM's"),
        ("m --kv-transfer-config.kv_role kv_both", "--kv-transfer-config is a flag of vLLM's"),
        ("m --tool-parser-plugin mine.py", "--tool-parser-plugin must be .* No code of your own"),
        ("m --hf-token=secret", "Set HF_TOKEN"),
        ("m --task reward", "--task must be one of auto, generate"),
        ("m --media-io-kwargs.image.mode L", "may set only video, audio, not 'image'"),
        ("m --limit-mm-per-prompt.images 2", "not 'images'"),
        ("m --max-model-length=secret", "Did you mean --max-model-len"),
        ("m --enforce-eager False", "--enforce-eager takes no value.*--no-enforce-eager"),
        ("m -xy", "no option -xy"),
        ("m --host.a b", "takes no JSON"),
        ("m --hf-overrides {a}", "--hf-overrides must be a JSON object"),
        ("m -dp two", "--data-parallel-size must be a whole number"),
        ("m -dp 0", "must be at least 1"),
        ("m --port 9000 --grpc-port 9000", "both 9000"),
        ("m --api-key --host 0.0.0.0", "--api-key has no value"),
        ("m --api-key -tp 2", "--api-key has no value"),
        ("m --swap-space --revision=secret", "--swap-space has no value"),
        ("m --config", "--config has no value"),
        ("m --config nowhere.yaml", "Cannot read --config nowhere.yaml"),
    ],
)
def test_refusals_name_the_flag(line, message):
    with pytest.raises(OptionError, match=message) as caught:
        parsed(line)
    assert "secret" not in str(caught.value)


def test_other_commands_take_underscores_and_one_key():
    assert normalize(["chat", "--api_key", "a_b", "why"]) == ["chat", "--api-key", "a_b", "why"]
    with pytest.raises(OptionError, match="--api-key has no value"):
        normalize(["gateway", "--api-key", "--port=1"])


def test_the_table_hides_no_setting_and_the_docs_have_it_all():
    ours = {each.name for group in GROUPS for each in fields(group)}
    assert not ours & {*VLLM_FLAGS, *TRANSLATED}
    documented = set(re.findall(r"`(--[\w-]+)", (Path(__file__).parents[2] / "docs/vllm.md").read_text()))
    assert set(map(flag_name, [*VLLM_FLAGS, *TRANSLATED])) - documented == set()


CONFIG = """\
model: org/model  # a comment
revision: 1.10
api-key: [0123, second]
served_model_name: chat
tensor-parallel-size: 2
max-model-len: "8k"
no-enable-prefix-caching: true
enforce-eager: no
verify: false
async-scheduling: true
enable-lora: false
hf-overrides: {a: 1e6}
override-generation-config: '{"top_k": 1}'
speculative-config:
  method: ngram
  num_speculative_tokens: 3
verify-checks:
  - {prompt: "2 + 2 =", contains: "4"}
"""
SAME = (
    "org/model --revision 1.10 --api-key 0123 second --served-model-name chat -tp 2 --max-model-len 8000 "
    "--no-enable-prefix-caching --no-verify --hf-overrides.a 1e6 -sc.method ngram "
    "-sc.num_speculative_tokens 3 --override-generation-config.top_k 1 "
    """--verify-checks '[{"prompt": "2 + 2 =", "contains": "4"}]'"""
)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_is_its_flags(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline=newline)
    assert parsed(f"--config {tmp_path}/c.yaml") == parsed(SAME)


def test_the_command_line_wins_over_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    got = parsed(f"other -tp 4 --api-key only --config={tmp_path}/c.yaml --verify -sc.num_speculative_tokens 5")
    assert (got.model, got.tensor_parallel_size, got.api_key, got.verify) == ("other", 4, ("only",), True)
    assert got.speculative_config == Speculation(method="ngram", num_speculative_tokens=5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nmax-model-length: 2", "line 2: .*Did you mean --max-model-len"),
        ("api-key:", "line 1: api-key has no value"),
        ("api-key: []", "line 1: api-key has no value"),
        ("port: [1, 2]", "takes one value"),
        ("enforce-eager: maybe", "true or false"),
        ("headless: true", "line 1: --headless is a flag of vLLM's"),
        ("config: other.yaml", "no flag that a file can set"),
        ("", "must map flags to values"),
        ("- port", "must map flags to values"),
        ('port: 1\napi-key: "secret', "line 2: This is not valid YAML"),
        ("hf-overrides: {a: !!python/name:os.getcwd }", "not valid YAML"),
        ("hf-overrides: &a {b: *a}", "not YAML"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(OptionError, match=message) as caught:
        parsed(f"m --config {tmp_path}/c.yaml")
    assert "secret" not in str(caught.value)
