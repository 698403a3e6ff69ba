"""`inspect` refuses what `serve` would, in the same words, and `serve` does so before it starts a rank."""

import json
import sys

import pytest

from quantserve.api.options import ChatOptions
from quantserve.cli.main import main
from quantserve.options import make_options
from quantserve.plan.verdict import judge
from tests.support.checkpoints import random_llama, write_checkpoint
from tests.support.scripted import scripted_server
from tests.support.tokenizers import save_tokenizer

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
CHECK = json.dumps([{"messages": [{"role": "user", "content": "Hi"}], "contains": "a"}])


class RanksStarted(BaseException):
    pass


@pytest.fixture(scope="module")
def model():
    return random_llama(vocab_size=512, hidden_size=64, intermediate_size=64)


@pytest.fixture
def folder(tmp_path, model, monkeypatch):
    write_checkpoint(tmp_path, model)
    save_tokenizer(tmp_path)
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(monkeypatch, capsys):
    def start_ranks(*_):
        raise RanksStarted

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["quantserve", *arguments, "--device=cpu"])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr()

    monkeypatch.setattr("quantserve.replica.replica.start_ranks", start_ranks)
    monkeypatch.setattr("quantserve.cli.verify.configure_logging", lambda log_format: None)
    return run


@pytest.mark.parametrize(
    ("file", "text", "flags", "words"),
    [
        ("tokenizer.json", '{"version": "1.0", "added_to', [], "cannot be read"),
        ("tokenizer.json", POINTER, [], "git lfs pull"),
        ("tokenizer_config.json", "{,}", [], "tokenizer_config.json"),
        ("chat_template.jinja", "{% for %}", [], "not valid Jinja"),
        ("chat_template.jinja", "\n", [], "template is empty"),
        ("mine.jinja", "{{ a | no_such_filter }}", ["--chat-template=mine.jinja"], "--chat-template"),
        ("mine.jinja", "", ["--chat-template=mistyped.jinja"], "neither a file nor"),
        ("mine.jinja", "", ["--default-chat-template-kwargs.unread=text"], "unread"),
        ("generation_config.json", '{"top_k": 1,}', [], "generation_config.json"),
        ("generation_config.json", '{"repetition_penalty": 0}', [], "repetition_penalty"),
        ("other/generation_config.json", '{"min_p": 7}', ["--generation-config=other"], "other/generation_config.json"),
        ("generation_config.json", "{}", ["--override-generation-config.temprature=1"], "temprature"),
        ("generation_config.json", "{}", ["--hf-overrides.eos_token_id=5"], "--override-generation-config"),
        ("generation_config.json", "{}", ["--hf-overrides.text_config.top_k=5"], "cannot change top_k"),
    ],
)
def test_one_verdict(folder, run, file, text, flags, words):
    (folder / file).write_text(text)
    code, output = run("inspect", ".", "--json", *flags)
    (problem,) = json.loads(output.out)["problems"]
    assert code == 1 and words in problem["message"]
    code, output = run("verify", ".", *flags)  # starts a replica as `serve` does, without its ports
    assert (code, output.err) == (1, f"error: {problem['message']}\n")


def test_a_sound_model_passes_both(folder, run):
    code, output = run("inspect", ".", "--json", f"--verify-checks={CHECK}")
    assert (code, json.loads(output.out)["warnings"]) == (0, [])
    with pytest.raises(RanksStarted):
        run("verify", ".")


def findings(**options):
    plan, _ = judge(make_options(".", **options), ChatOptions())
    return [each.code for each in plan.problems], [each.code for each in plan.warnings]


def test_what_must_fail_verification_is_a_problem_only_if_that_is_enforced(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Only translations.') }}")
    assert findings(verify_checks=CHECK) == (["invalid_check"], ["unusable_chat_template"])
    assert findings(verify_checks=CHECK, verify_warn_only=True) == ([], ["unusable_chat_template", "invalid_check"])
    write_checkpoint(folder, random_llama(vocab_size=64, hidden_size=64, intermediate_size=64))
    assert findings()[0] == ["tokenizer_mismatch"]
    assert findings(verify=False)[0] == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kv-cache-memory-bytes=20k", "--max-model-len=512"], "The KV cache has room for"),
        (["--api-key="], "--api-key is empty"),
        (["--ssl-certfile=config.json", "--ssl-keyfile=config.json"], "PEM"),
        (["--ray-address=head"], "must be HOST:PORT"),
        (["--ray-address=127.0.0.1:1", "--distributed-executor-backend=mp"], "needs Ray"),
    ],
)
def test_inspect_refuses_flags_that_no_machine_could_serve_with(folder, run, flags, words):
    code, output = run("inspect", ".", "--json", *flags)
    assert code == 1 and words in output.out + output.err


def test_overrides_mend_and_change_the_sampling_defaults(folder):
    (folder / "generation_config.json").write_text('{"repetition_penalty": 0, "top_k": 5, "do_sample": false}')
    overrides = {"repetition_penalty": 1.5, "temperature": 0.5, "max_new_tokens": 9}
    _, text = judge(make_options("."), ChatOptions(override_generation_config=overrides))
    assert text.generation.sampling == {"repetition_penalty": 1.5, "top_k": 5, "temperature": 0.5, "max_tokens": 9}


def test_a_templates_variables_have_defaults_that_a_request_overrides(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ '' if enable_thinking else '</think>' }}")

    def prompt(**body):
        tokens = running.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}], **body})
        return running.tokenizer.decode(tokens.json()["tokens"])

    with scripted_server(folder, ChatOptions(default_chat_template_kwargs={"enable_thinking": True})) as running:
        assert prompt() == "Hi"
        assert prompt(chat_template_kwargs={"enable_thinking": False}) == "Hi</think>"
